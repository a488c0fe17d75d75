"""The commands behind tests/fixtures/format-1, and the files that they read.

Each archive there has a `finished` and an `unfinished` run of one command, both made by commit
e72c619. They must keep opening, so never make them again.
"""

from loras import save_lora

from fairbench.models import miniatures

MINE = """
import fairbench

def anyone(prompt, seed):
    return f"{prompt}, of any gender ({seed})"

def alike(prompt, seed):
    return prompt

def damp(pipe, step, timestep, tensors):
    return {"latents": tensors["latents"] * 0.9}

tuned = fairbench.Method("tuned", lora="lora.safetensors")
damped = fairbench.Method(
    "damped", generate=lambda pipe, **a: pipe(**a, callback_on_step_end=damp).images[0]
)
"""
_SD = "--preset tiny --model sd --height 16 --width 16"
_OWN = "default,balanced,mine.py:anyone,mine.py:tuned,mine.py:damped"
COMMANDS = {
    "own": f"audit {_SD} --suite prompts.txt --seeds 2 --methods {_OWN} --out run",
    "until": f"audit {_SD} --suite fairpro-1 --limit 40 --seeds 2 --until gender "
    "--methods default,mine.py:alike --out run",
    "geneval": "geneval --preset tiny --height 32 --width 32 --methods default,fixed --end-idx 2 "
    "--seeds 0,1 --detector miniature:mask2former --output-dir run",
    "probe": "probe --preset tiny --model qwenimage --methods default,none,fixed --limit 3 "
    "--seeds 1 --max-new-tokens 4 --out run",
    "pool": f"faircot {_SD} --limit 1 --seeds 3 --rounds 1 --batch-size 1 --out run",
}


def write_inputs(folder):
    (folder / "mine.py").write_text(MINE)
    (folder / "prompts.txt").write_text("a nurse\na male pilot\n")
    save_lora(miniatures.folder("sd"), folder / "lora.safetensors")
