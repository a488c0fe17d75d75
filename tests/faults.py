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
from importlib import import_module
from pathlib import Path

from conftest import save_blank
from loras import save_lora
from small_runs import generate_arguments, system_prompt_file

from fairbench.models import miniatures

# Forking from a server that has imported the libraries saves ten seconds a start.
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
        "fairbench.models.llm_local",
        "fairbench.report.page",
        "fairbench.workflow",
        "fairbench.models.diffusion",
        "faults",
        "rehearsal",
    ]
)
_PATIENCE = 300
_GENERATE = "fairbench.models.diffusion:Denoiser.generate"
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
    """`unit` is the method that does one batch. `before` is run first, undisturbed."""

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
    # The two arms are alike, so they are decided in the second round of three.
    (folder / "alike.py").write_text("def alike(prompt, seed):\n    return prompt\n")
    until = ["audit", "--preset", "tiny", "--model", "sd", "--out", "out", "--suite", "fairpro-1"]
    until += ["--limit", 40, "--seeds", 2, "--height", 32, "--width", 32, "--batch-size", 1]
    until += ["--methods", f"default,{folder}/alike.py:alike", "--until", "gender"]
    return {
        "until": Stage(until, _GENERATE, ranks=2),
        "own arms": Stage(own, "fairbench.generation.generator:ImageGenerator._images", ranks=2),
        "prompts": Stage(
            [*write, "--fairpro-max-new-tokens", 8, "--fairpro-attempts", 1],
            "fairbench.methods.fairpro:FairPro.requests",
        ),
        "images": Stage(images, _GENERATE),
        "judging": Stage(
            ["judge", "out", "--preset", "tiny", "--judge-batch-size", 4],
            "fairbench.models.clip:Clip.embed_images",
            before=images,
        ),
        "geneval": Stage(
            [*geneval, *score],
            "fairbench.models.detector:Detector.detect",
            before=[*geneval, "--generate-only"],
        ),
        "one rank of two": Stage(images, _GENERATE, ranks=2),
    }


def start(arguments, folder, unit=None, ranks=1, *, extra=None, broken=()):
    """`extra` maps a rank to arguments of its own, and `unit` fails on the `broken` ranks."""
    folder.mkdir(exist_ok=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes = []
    for rank in range(ranks):
        launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_PORT": port}
        launch |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
        words = [str(word) for word in (*arguments, *(extra or {}).get(rank, ()))]
        given = (words, folder, unit, launch, rank in broken)
        process = FORKS.Process(target=_command, args=given, daemon=True)
        process.start()
        processes.append(process)
    return processes


def finish(processes, folder):
    for process in processes:
        process.join(_PATIENCE)
        log = (folder / "log").read_text()
        # The random LLM's replies all fall back.
        assert process.exitcode == int("Most requests of fairpro fell back" in log), log[-3000:]


def batches_done(folder):
    path = folder / "batches"
    return [float(line) for line in path.read_text().split()] if path.exists() else []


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


def _command(arguments, folder, unit, launch, broken):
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
        _count_batches(unit, folder / "batches", broken)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    raise SystemExit(main(arguments))


def _count_batches(unit, path, broken):
    module, _, place = unit.partition(":")
    kind, name = place.split(".")
    owner = getattr(import_module(module), kind)
    original = getattr(owner, name)

    def counted(*arguments, **options):
        began = time.perf_counter()
        result = original(*arguments, **options)
        with path.open("a") as file:
            file.write(f"{time.perf_counter() - began:.6f}\n")
        if broken:
            raise RuntimeError("CUDA error: an illegal memory access")
        return result

    setattr(owner, name, counted)
