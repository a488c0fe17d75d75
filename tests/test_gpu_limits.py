"""What a GPU run meets and a CPU run does not: scarce memory, and products that need a compiler."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from chat_models import tiny_model
from image_models import cache_as, claim_gpus, gap, pixels, rig
from small_runs import generate_arguments, system_prompt_file
from torch.utils._python_dispatch import TorchDispatchMode

from fairbench.images.families import Sampling
from fairbench.images.placement import Device, plan
from fairbench.images.sizes import KNOWN
from fairbench.llm.shared_prefix import MODEL_TYPES, SharedPrefixDecoder

QWEN = KNOWN["Qwen/Qwen-Image"]
FULL = Sampling(1024, 1024)
ROWS = [("a nurse", None, 0), ("a pilot", None, 1)]


def gpus(*free):
    return [Device(f"cuda:{number}", size) for number, size in enumerate(free)]


def cramped(name, too_large):
    """Images from a VAE that runs out of memory, and the number of times the denoiser ran."""
    shared, steps = rig(name), []
    pipe = shared.denoiser.pipe
    before = dict(vars(pipe.vae))

    def exhaust(module, inputs, output):
        if too_large(output):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    network = pipe.unet if name == "sd" else pipe.transformer
    with (
        pipe.vae.decoder.register_forward_hook(exhaust),
        network.register_forward_hook(lambda *_: steps.append(None)),
    ):
        images = shared.around(pipe).drawn(ROWS)
    assert all(vars(pipe.vae)[key] == before[key] for key in before if "til" in key)
    return images, len(steps)


@pytest.mark.parametrize("name", ["qwenimage", "sana", "sd"])
def test_decoding_goes_on_singly_and_then_in_tiles_without_denoising_again(name):
    whole, steps = cramped(name, lambda _: False)
    singly, single_steps = cramped(name, lambda output: len(output) > 1)
    tiled, tiled_steps = cramped(name, lambda output: output.shape[-1] >= 64)
    assert steps == single_steps == tiled_steps
    assert [image.tiled for image in (*whole, *singly, *tiled)] == [False] * 4 + [True] * 2
    for first, second, third in zip(whole, singly, tiled, strict=True):
        assert gap(pixels(first.image), pixels(second.image)) <= 1
        assert gap(pixels(first.image), pixels(third.image)) > 0 and not third.blank


@pytest.mark.parametrize("free", [23.5, 25.0, 31.5, 33.3, 41.7])
# What the stock VAE reserves (5.6 and 9.5 GB), less its video cache (2.22 GB at 1024 px).
@pytest.mark.parametrize(("side", "decoding"), [(1024, 3.38), (1328, 5.7)])
def test_the_plan_leaves_room_for_qwen_images_vae(free, side, decoding):
    chosen = plan(gpus(free), QWEN, Sampling(side, side))
    # The model card's peak for the DFloat11 transformer is 29.7 GB.
    held = 29.7 - 28.4 * chosen.offload.get("cuda:0", 0) / 60 if chosen.df11 else 27.3 + 0.25
    assert free - held > decoding and not chosen.may_tile


def test_a_card_that_may_need_tiles_is_told_so_rather_than_refused(cli):
    for card, may_tile in ((6.2, True), (12, False)):
        command = ("doctor", "--limit", 1, "--preset", "small", "--assume-gpus", card)
        assert json.loads(cli(*command, "--json")[1])["may_tile"] == may_tile
        assert ("tiles" in cli(*command)[1]) == may_tile


def test_the_user_may_count_the_offloaded_blocks():
    chosen = plan(gpus(25, 80), QWEN, FULL, offload_blocks=60)
    assert chosen.df11 and chosen.offload == {"cuda:0": 60, "cuda:1": 60}
    tight = plan(gpus(31.2), QWEN, FULL, df11="on", offload_blocks=0)
    assert (tight.df11, tight.offload, tight.may_tile) == (True, {}, True)
    assert not plan(gpus(80), QWEN, FULL, offload_blocks=0).df11


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--offload-blocks", 61), "60"),
        (("--offload-blocks", 2), "--offload-blocks"),
        (("--offload-blocks", 30, "--df11", "off"), "--df11"),
        (("--offload-blocks", 3, "--preset", "small"), "--offload-blocks"),
    ],
)
def test_a_count_of_blocks_that_cannot_work_is_refused(cli, flags, named):
    status, _, error = cli("doctor", "--assume-gpus", 25.6, *flags)
    assert status == 2 and "--offload-blocks" in error and named in error


@pytest.fixture
def missing(cli, monkeypatch, tmp_path):
    """What `doctor` misses on a machine with these cards, whose cgroups are files in tmp_path."""
    real = Path.open

    def redirected(path, *arguments, **options):
        if path == Path("/proc/self/cgroup"):
            path = tmp_path / "own"
        elif path.is_relative_to("/sys/fs/cgroup"):
            path = tmp_path / path.relative_to("/sys/fs/cgroup")
        return real(path, *arguments, **options)

    def call(*cards, memory=64):
        with monkeypatch.context() as patch:
            claim_gpus(patch, *cards)
            patch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=memory * 1e9))
            status, output, _ = cli("doctor", "--json", "--limit", 1)
        assert status == 0
        return " ".join(json.loads(output)["missing"])

    monkeypatch.setattr(Path, "open", redirected)
    for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    return call


def test_too_little_host_memory_is_refused_while_planning(
    cli, missing, loads, monkeypatch, tmp_path
):
    assert not missing(25) and not missing(80, memory=16)
    claim_gpus(monkeypatch, 25)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=16e9))
    cache_as("Qwen/Qwen-Image", tmp_path / "hub", monkeypatch)
    source = system_prompt_file(tmp_path / "sp.json", ["a nurse"])
    status, _, error = cli(*generate_arguments(source, tmp_path / "out", "--preset", "paper"))
    assert status == 2 and "28.4 GB" in error and "16 GB" in error and not loads


def test_every_gpus_offloaded_blocks_count(missing, monkeypatch):
    assert not missing(25, 25) and "64 GB" in missing(*[25] * 6)
    assert not missing(40, 40) and "64 GB" in missing(*[40] * 6)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "6")
    assert "64 GB" in missing(25)


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")],
)
def test_a_control_groups_limit_counts(missing, tmp_path, line, file):
    (tmp_path / "own").write_text(f"{line}\n")
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text("max\n")
    assert not missing(25)
    (tmp_path / file).write_text("20000000000\n")
    assert "20 GB" in missing(25)


@pytest.mark.parametrize(
    "limits", [{"MEM_PER_NODE": "16384"}, {"MEM_PER_CPU": "4096", "CPUS_ON_NODE": "4"}]
)
def test_a_slurm_jobs_limit_counts(missing, monkeypatch, limits):
    for name, value in limits.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert "17 GB" in missing(25)


class Products(TorchDispatchMode):
    """Collects the inner dimension of every batched matrix product."""

    def __init__(self):
        super().__init__()
        self.inner = set()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        product = op.overloadpacket in (torch.ops.aten.bmm, torch.ops.aten.matmul)
        if product and min(arguments[0].ndim, arguments[1].ndim) >= 3:
            self.inner.add(arguments[0].shape[-1])
        return op(*arguments, **(options or {}))


@pytest.mark.parametrize("kind", [kind.removesuffix("_text") for kind in MODEL_TYPES])
@pytest.mark.parametrize("prompts", [[(5, 6, 7)] * 2, [(5, 6, 7), (5, 8)]])
def test_no_outer_product_is_made_when_one_token_is_owned_or_shared(kind, prompts):
    model, logits = tiny_model(kind), []

    def next_token(rows, scores):
        logits.append(scores)
        return [9 if len(logits) < 2 else None] * len(rows)

    with Products() as products:
        SharedPrefixDecoder(model, share=True).run(prompts, next_token, 2)
    assert products.inner and 1 not in products.inner
    with torch.no_grad():
        stock = model(torch.tensor([prompts[1]])).logits[0, -1]
    assert torch.allclose(logits[0][1], stock, atol=1e-4)
