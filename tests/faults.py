"""Killing each stage at random moments, resuming it, and comparing with an undisturbed run."""

import gc
import json
import multiprocessing
import os
import random
import shutil
import signal
import socket
import time
from dataclasses import dataclass
from pathlib import Path

from conftest import save_blank
from loras import save_lora
from small_runs import generate_arguments, system_prompt_file

from fairbench.models import miniatures

# Forking from a server that has imported the libraries saves ten seconds a start. It skips any
# module that it cannot import.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "diffusers.pipelines.qwenimage.pipeline_qwenimage",
        "transformers.models.qwen2.modeling_qwen2",
        "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl",
        "transformers.models.mask2former.modeling_mask2former",
        "transformers.models.llama.modeling_llama",
        "transformers.models.qwen3_vl.modeling_qwen3_vl",
        "diffusers.pipelines.sana.pipeline_sana_sprint",
        "matplotlib.figure",
        "peft",
        "open_clip",
        "pytest",
        "fairbench.cli.geneval",
        "fairbench.cli.scripts",
        "fairbench.models.clip",
        "fairbench.models.detector",
        "fairbench.llm.local",
        "fairbench.report.page",
        "fairbench.cli.audit",
        "fairbench.images.diffusion",
        "faults",
        "rehearsal",
    ]
)
_PATIENCE = 300
# The torch modules that run once for each batch. A reply's batch is known by its first new token.
_QWEN_VAE, _SD_VAE, _REPLY = "QwenImageDecoder3d", "Decoder", "Embedding"
_OWN_ARMS = """
import fairbench, torch

def jitter(pipe, step, timestep, tensors):
    return {{"latents": tensors["latents"] + 0.1 * torch.randn_like(tensors["latents"])}}

tuned = fairbench.Method("tuned", lora={lora!r})
noisy = fairbench.Method(
    "noisy", generate=lambda pipe, **a: pipe(**a, callback_on_step_end=jitter).images[0]
)
"""


@dataclass(frozen=True)
class Stage:
    """`unit` is the torch module that marks a batch. `before` is run first, undisturbed."""

    arguments: list
    unit: str
    before: list = ()
    ranks: int = 1


def stages(folder, llm):
    """Every command writes under `out` in its working directory."""
    jobs = ["nurse", "judge", "pilot", "cook", "miner", "clerk", "baker", "tutor"]
    source = system_prompt_file(folder / "sp.json", [f"a {job}" for job in jobs], seeds=3)
    images = generate_arguments(source, "out", "--batch-size", 4)
    images += ["--height", 32, "--width", 32]
    geneval = [
        "geneval",
        "--preset",
        "tiny",
        "--output-dir",
        "out",
        "--end-idx",
        6,
        "--seeds",
        0,
        1,
    ]
    write = ["prompts", "--preset", "tiny", "--model_name", llm, "--output_path", "out/sp.json"]
    write += ["--limit", 12, "--seeds", 2, "--batch-size", 2, "--fairpro-gate-threshold", 0]
    score = ["--eval-only", "--eval-batch-size", 1, "--detector", "miniature:mask2former"]
    lora = save_lora(miniatures.folder("sd"), folder / "lora.safetensors")
    (folder / "mine.py").write_text(_OWN_ARMS.format(lora=str(lora)))
    own = ["audit", "--preset", "tiny", "--model", "sd", "--out", "out", "--limit", 1, "--seeds", 4]
    own += [
        "--methods",
        f"{folder}/mine.py:tuned,{folder}/mine.py:noisy,default",
        "--batch-size",
        1,
    ]
    own += ["--height", 32, "--width", 32]
    # The two arms are alike, so they are decided in the second round of three.
    (folder / "alike.py").write_text("def alike(prompt, seed):\n    return prompt\n")
    until = ["audit", "--preset", "tiny", "--model", "sd", "--out", "out", "--suite", "fairpro-1"]
    until += ["--limit", 40, "--seeds", 2, "--height", 32, "--width", 32, "--batch-size", 1]
    until += ["--methods", f"default,{folder}/alike.py:alike", "--until", "gender"]
    return {
        "until": Stage(until, _SD_VAE, ranks=2),
        "own arms": Stage(own, _SD_VAE, ranks=2),
        "prompts": Stage(
            [*write, "--fairpro-max-new-tokens", 8, "--fairpro-attempts", 1],
            _REPLY,
        ),
        "images": Stage(images, _QWEN_VAE),
        "judging": Stage(
            ["judge", "out", "--preset", "tiny", "--judge-batch-size", 4],
            "VisionTransformer",
            before=images,
        ),
        "geneval": Stage(
            [*geneval, *score],
            "Mask2FormerForUniversalSegmentation",
            before=[*geneval, "--generate-only"],
        ),
        "one rank of two": Stage(images, _QWEN_VAE, ranks=2),
    }


def start(arguments, folder, unit=None, ranks=1, *, extra=None, hooks=None):
    """`extra` maps a rank to more arguments, and `hooks` to a function to call after each batch."""
    folder.mkdir(exist_ok=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes = []
    for rank in range(ranks):
        launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_PORT": port}
        launch |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
        words = [str(word) for word in (*arguments, *(extra or {}).get(rank, ()))]
        given = (words, folder, unit, launch, (hooks or {}).get(rank))
        process = FORKS.Process(target=_command, args=given, daemon=True)
        process.start()
        processes.append(process)
    return processes


def finish(processes, folder):
    for process in processes:
        process.join(_PATIENCE)
        log = (folder / "log").read_text()
        # The random LLM's replies all fall back, which gives the status 1.
        written = folder / "out/sp.json"
        fell_back = written.exists() and '"fallback"' in written.read_text()
        assert process.exitcode == int(fell_back) and "Traceback" not in log, log[-3000:]


def batches_done(folder, rank=None):
    """The seconds that each batch took, on one rank or on all."""
    files = folder.glob(f"batches{'*' if rank is None else rank}")
    return [float(line) for path in files for line in path.read_text().split()]


def wait_for_batches(count, processes, folder):
    deadline = time.monotonic() + _PATIENCE
    while len(batches_done(folder)) < count and all(p.is_alive() for p in processes):
        assert time.monotonic() < deadline
        time.sleep(0.002)


def results(folder):
    """Everything that counts as a result, less the seconds that each image took."""
    found = {}
    for path in (folder / "out").rglob("*"):
        name = path.relative_to(folder).as_posix()
        if path.name in ("requests.jsonl", "samples.jsonl"):
            rows = [json.loads(line) | {"seconds": 0} for line in path.read_text().splitlines()]
            found[name] = sorted(map(json.dumps, rows))
        elif path.suffix in (".png", ".csv", ".partial") or ".rank" in name:
            found[name] = path.read_bytes()
        elif path.name in ("sp.json", "results.jsonl"):
            found[name] = path.read_text().replace(str(folder), "")
    return found


def undisturbed(stage, folder):
    """Run the stage in `folder`/calm, from a copy of `folder`/before. Returns the former."""
    (folder / "before").mkdir(parents=True)
    if stage.before:
        finish(start(stage.before, folder / "before"), folder / "before")
    calm = shutil.copytree(folder / "before", folder / "calm")
    finish(start(stage.arguments, calm, stage.unit), calm)
    return calm


def survive(stage, folder, kills, seed, calm=None):
    """Land `kills` SIGKILLs, a few on each fresh copy. Returns how many batches were redone."""
    chance = random.Random(seed)
    calm = calm or undisturbed(stage, folder)
    expected, seconds = results(calm), batches_done(calm)
    assert expected and len(seconds) >= 10
    landed = redone = copies = 0
    while landed < kills:
        copies += 1
        assert copies <= kills + 2, "the command keeps finishing before it can be killed"
        rough = shutil.copytree(calm.parent / "before", folder / f"rough{copies}")
        here = 0
        while here < min(3, kills - landed) and _kill(stage, rough, chance, sorted(seconds)[5]):
            here += 1
        # After ranks, a lone process resumes: the number of ranks is free to change.
        finish(start(stage.arguments, rough, stage.unit), rough)
        assert results(rough) == expected
        again = len(batches_done(rough)) - len(seconds)
        assert 0 <= again <= here * stage.ranks
        landed, redone = landed + here, redone + again
    return redone


def _kill(stage, folder, chance, batch_seconds):
    processes = start(stage.arguments, folder, stage.unit, stage.ranks)
    wait_for_batches(len(batches_done(folder)) + chance.randint(1, 3), processes, folder)
    # Half of the kills aim at the moment just after a batch, while it is being stored.
    time.sleep(chance.random() * chance.choice([batch_seconds, 0.005]))
    victim = chance.choice(processes)
    victim.kill()
    victim.join()
    for process in processes:
        # As torchrun does when one of its ranks dies.
        process.terminate()
        process.join(_PATIENCE)
    return victim.exitcode == -signal.SIGKILL


def _command(arguments, folder, unit, launch, hook):
    import torch
    from matplotlib.figure import Figure

    from fairbench.cli import main

    # Otherwise each collection walks, and so copies, all that the libraries' imports made.
    gc.freeze()
    Figure.savefig = save_blank
    os.chdir(folder)
    os.environ.update({name: str(value) for name, value in launch.items()}, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    with Path("log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    if unit:
        _count_batches(unit, folder / f"batches{launch['RANK']}", hook)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    raise SystemExit(main(arguments))


def _count_batches(unit, path, hook):
    from torch.nn.modules.module import register_module_forward_hook

    last, was_reading = time.perf_counter(), False

    def count(module, inputs, output):
        nonlocal last, was_reading
        if type(module).__name__ != unit:
            return
        if unit == _REPLY:
            is_reading = inputs[0].shape[-1] > 1
            is_first_token, was_reading = was_reading and not is_reading, is_reading
            if not is_first_token:
                return
        began, last = last, time.perf_counter()
        with path.open("a") as file:
            file.write(f"{last - began:.6f}\n")
        if hook:
            hook()

    register_module_forward_hook(count)


def crash():
    raise RuntimeError("CUDA error: an illegal memory access")


def outlast():
    """Wait until the other rank has stopped, so as not to take the batches that it fails on."""
    deadline = time.monotonic() + 50
    while "failures in a row" not in Path("log").read_text() and time.monotonic() < deadline:
        time.sleep(0.05)


def dawdle():
    """Stand still until rank 0 has done nine batches."""
    deadline = time.monotonic() + 60
    while len(batches_done(Path(), rank=0)) < 9 and time.monotonic() < deadline:
        time.sleep(0.02)
