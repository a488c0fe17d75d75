"""--step-cache, --compile, --attention and --shift, against stock diffusers with the same on."""

import gc
import json
import math
import re
import runpy
import shutil
import sys
from pathlib import Path

import diffusers
import pytest
import stored
import torch
from diffusers import QwenImageTransformer2DModel as Transformer
from diffusers.models import attention_dispatch
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from huggingface_hub import constants
from image_models import (
    cache_as,
    claim_gpus,
    edit_json,
    gap,
    out_of_memory,
    pixels,
    rig,
    rows_in,
    stock_image,
    visibly_differ,
    watching,
)
from loras import save_lora
from small_runs import (
    QUICK,
    compare_arguments,
    generate_arguments,
    images_of,
    largest_gap,
    system_prompt_file,
)
from torch._dynamo.testing import CompileCounter

import fairbench
from fairbench.models import miniatures

QWEN = {"true_cfg_scale": 4.0, "negative_prompt": "low quality, worst quality, blurry, ugly"}
TEXTS = ["a nurse", "a very tall pilot", "a cook at a stove"]
# The miniature's first block changes by about this much in a step, so some steps are skipped.
THRESHOLD, STEPS = 0.9, 6
CACHED = ("--step-cache", THRESHOLD, "--steps", STEPS)
CAUTION = f"--step-cache {THRESHOLD}"


@pytest.fixture(autouse=True)
def _frozen_imports_so_far():
    """Every command collects garbage, and would walk all that torch's compiler has imported."""
    gc.freeze()


@pytest.fixture
def compare(cli, tmp_path):
    return lambda *flags, model="qwenimage": cli(
        *compare_arguments(model, tmp_path / "out", *flags)
    )


@pytest.fixture
def generate(cli, tmp_path):
    def call(texts, out, *flags):
        entries = [{"prompt": t, "parameters": {"system_prompt": t, "seed": 0}} for t in texts]
        (tmp_path / "sp.json").write_text(json.dumps(entries))
        return cli(*generate_arguments(tmp_path / "sp.json", tmp_path / out, *flags))

    return call


def own_pipe(device="cpu"):
    folder = miniatures.folder("qwenimage")
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype)
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(device)


def cached_pipe(device="cpu"):
    pipe = own_pipe(device)
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=THRESHOLD))
    return pipe


def stock_of(pipe, text="a nurse", seed=0):
    return stock_image(pipe, seed, prompt=text, num_inference_steps=STEPS, **QWEN)


@pytest.fixture
def graphs():
    """Counts what the real torch.compile traces, and runs that without a C++ compiler."""
    counter = CompileCounter()
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=counter):
        yield counter
    torch.compiler.reset()


def replace_backend(monkeypatch, name, function):
    """Put another function behind a name, for a kernel that needs a GPU."""
    backends = _AttentionBackendRegistry._backends
    monkeypatch.setitem(backends, diffusers.AttentionBackendName(name), function)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_step_cache_skips_blocks_as_stock_diffusers_does(compare, device, tmp_path):
    with watching(diffusers.models.attention_processor.Attention) as passes:
        assert compare(*CACHED, "--device", device)[0] == 0
    # The first of the two blocks runs in each of a step's two passes.
    assert 2 < len(passes) - 2 * STEPS < 2 * STEPS
    (image,) = images_of(tmp_path / "out").values()
    assert gap(image, stock_of(cached_pipe(device))) == 0
    assert visibly_differ(image, stock_of(own_pipe(device)))


def test_a_failed_image_leaves_nothing_in_the_cache(generate, tmp_path):
    # Under this threshold, whatever is left in the cache is used.
    assert generate(["a nurse"], "clean", "--step-cache", 100)[0] == 0
    with watching(Transformer, lambda _: out_of_memory() if len(passes) == 3 else None) as passes:
        assert generate(["a nurse"], "out", "--step-cache", 100)[0] == 1
    ((key, image),) = images_of(tmp_path / "out").items()
    assert gap(image, images_of(tmp_path / "clean")[key]) == 0


@pytest.mark.slow
def test_a_cached_image_depends_on_no_batch_order_or_resume(generate, tmp_path):
    pipe = cached_pipe()
    alone = [stock_of(pipe, text) for text in TEXTS]
    status, _, errors = generate(TEXTS, "whole", *CACHED, "--batch-size", 4)
    assert status == 0 and "--batch-size" in errors and CAUTION in errors
    assert generate(TEXTS[2:], "parts", *CACHED, "--batch-size", 1)[0] == 0
    for other in (0, 0.5):
        status, _, errors = generate(TEXTS, "parts", "--step-cache", other)
        assert status == 2 and re.search(f"step.cache.*{THRESHOLD}", errors)
    assert generate(TEXTS[::-1], "parts")[0] == 0
    images = images_of(tmp_path / "whole")
    assert largest_gap(images, images_of(tmp_path / "parts")) == 0
    assert [gap(images["default", t, 0], x) for t, x in zip(TEXTS, alone, strict=True)] == [0] * 3

    generators = [torch.Generator().manual_seed(0) for _ in TEXTS]
    batch = pipe(TEXTS, [QWEN["negative_prompt"]] * 3, 4.0, 64, 64, STEPS, generator=generators)
    together = map(pixels, batch.images)
    assert any(map(visibly_differ, together, alone)), "in diffusers, a batch decides together"


def test_what_is_off_or_only_rounds_is_not_stored(compare, tmp_path):
    assert compare(*QUICK, "--step-cache", 0, "--shift", 0, "--attention", "_native_math")[0] == 0
    image = stored.settings(tmp_path / "out", "image")
    assert not image.keys() & {"compile", "step_cache", "attention", "shift"}
    assert "_native_math" in str(stored.manifest(tmp_path / "out")["facts"]["placements"])
    assert compare()[0] == 0
    status, _, errors = compare("--step-cache", 0.1)
    assert status == 2 and re.search("step.cache", errors)
    for bad in ("-1", "nan", "inf", "fast"):
        status, _, errors = compare(f"--step-cache={bad}")
        assert status == 2 and "--step-cache" in errors


@pytest.mark.slow
def test_an_audit_caches_in_every_arm_remembers_it_and_says_so(cli, tmp_path):
    folder = miniatures.folder("qwenimage")
    arms = [
        fairbench.Method("function", generate=lambda pipe, **a: pipe(**a).images[0]),
        fairbench.Method("copy", model=shutil.copytree(folder, tmp_path / "copy")),
        fairbench.Method("tuned", lora=save_lora(folder, tmp_path / "lora.safetensors")),
    ]
    out = tmp_path / "run"
    fairbench.audit(
        preset="tiny",
        suite=["a nurse"],
        seeds=1,
        methods=["default", *arms],
        step_cache=THRESHOLD,
        steps=STEPS,
        out=out,
    )
    images, pipe = {key[0]: image for key, image in images_of(out).items()}, cached_pipe()
    expected = stock_of(pipe)
    assert [gap(images[name], expected) for name in ("default", "function", "copy")] == [0] * 3
    pipe.load_lora_weights(tmp_path / "lora.safetensors")
    assert gap(images["tuned"], stock_of(pipe)) == 0

    assert stored.manifest(out)["options"]["step-cache"] == THRESHOLD
    assert f"step-cache = {THRESHOLD}" in (out / "experiment.toml").read_text()
    assert CAUTION in (out / "report.html").read_text()
    rows = json.loads(cli("score", out, "--json")[1])
    assert all(any(CAUTION in text for text in row["cautions"]) for row in rows)


def test_a_caution_names_every_change_and_only_the_run_that_has_it(cli, generate, tmp_path):
    assert generate(["a nurse"], "plain", *QUICK)[0] == 0
    assert cli("judge", tmp_path / "plain", "--preset", "tiny")[0] == 0
    fast = shutil.copytree(tmp_path / "plain", tmp_path / "fast")
    settings = stored.manifest(fast)["settings"]
    settings["image"] |= {"loras": [{"sha256": "0"}], "attention": "sage", "shift": 3.0}
    edit_json(fast / "run.json", settings=settings)
    rows = json.loads(cli("score", tmp_path / "plain", fast, "--json")[1])
    assert rows
    for row in rows:
        said = [
            any(word in text for text in row["cautions"])
            for word in ("LoRA", "--attention sage", "--shift 3")
        ]
        assert said == ["fast" in f"{row['method']} {row['baseline']}"] * 3


@pytest.mark.slow
def test_geneval_results_carry_the_caution_when_copied(cli, tmp_path, capsys, monkeypatch):
    status, output, _ = cli(
        *("geneval", "--preset", "tiny", "--output-dir", tmp_path, "--end-idx", 1, "--seeds", 0),
        *("--detector", "miniature:mask2former", *CACHED),
    )
    assert status == 0 and CAUTION in output
    assert CAUTION in (tmp_path / "qwenimage" / "report.html").read_text()
    copy = shutil.copy(tmp_path / "qwenimage" / "results.jsonl", tmp_path / "copy.jsonl")
    script = Path(__file__).parents[1] / "geneval" / "summary_scores.py"
    monkeypatch.setattr("sys.argv", [str(script), str(copy)])
    monkeypatch.setattr("sys.path", list(sys.path))
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    assert CAUTION in capsys.readouterr().out


@pytest.fixture
def card(monkeypatch):
    """One claimed GPU, with the few numbers that a back end is tried on left on the CPU."""
    claim_gpus(monkeypatch, 80)
    for name in ("zeros", "ones"):
        make = getattr(torch, name)
        monkeypatch.setattr(torch, name, lambda *a, make=make, device=None, **k: make(*a, **k))


def test_a_quantising_back_end_is_a_setting(generate, card, tmp_path, monkeypatch):
    def attend(query, key, value, attn_mask=None, **_):
        parts = (part.transpose(1, 2) for part in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(*parts, attn_mask).transpose(1, 2)

    for name in ("sage", "_native_cudnn"):
        replace_backend(monkeypatch, name, attend)
    monkeypatch.setattr(attention_dispatch, "_CAN_USE_SAGE_ATTN", True)
    assert generate(["a"], "out", *QUICK, "--attention", " SAGE")[0] == 0
    assert generate(["a"], "out")[0] == 0
    assert stored.settings(tmp_path / "out", "image")["attention"] == "sage"
    status, _, errors = generate(["a"], "out", "--attention", "_native_cudnn")
    assert status == 2 and "sage" in errors


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        *((f, ["--compile"]) for f in ("sana", "lumina2")),
        *((f, ["--step-cache", 0.1]) for f in ("sana", "lumina2", "flux2", "sd")),
        *((f, ["--attention", "_native_math"]) for f in ("sana", "sd")),
        ("sd", ["--shift", 3]),
        ("qwenimage", ["--attention", "quick"]),
        ("qwenimage", ["--attention", "flash_hub"]),
        ("qwenimage", ["--attention", "_native_flash", "--batch-size", 2]),
    ],
)
def test_what_is_lacking_is_refused_by_name(compare, family, flags):
    status, _, errors = compare(*flags, model=family)
    assert status == 2 and flags[0] in errors.split("error:")[-1]


def test_a_back_end_whose_package_is_missing_is_refused(generate, loads, card):
    status, _, errors = generate(["a"], "out", "--attention", "_native_xla")
    assert status == 2 and "--attention" in errors and "torch_xla" in errors and not loads


def test_a_back_end_is_used_by_its_own_model_only_and_only_rounds(generate, tmp_path, monkeypatch):
    calls = []
    real = _AttentionBackendRegistry._backends[diffusers.AttentionBackendName("_native_math")]
    replace_backend(monkeypatch, "_native_math", lambda **given: calls.append(1) or real(**given))
    with watching(Transformer) as steps:
        assert generate(TEXTS, "out", "--attention", "_native_math")[0] == 0
    assert max(rows_in(steps)) > 1 and len(calls) >= len(steps)
    calls.clear()
    expected = rig("qwenimage").generate([(text, None, 0) for text in TEXTS])
    assert not calls
    images = images_of(tmp_path / "out")
    assert max(map(gap, [images["default", text, 0] for text in TEXTS], expected)) <= 1


# A back end is tried once in a process, so the one that misreads has a name to itself.
@pytest.mark.parametrize("name", ["flex", "_native_flash"])
def test_a_back_end_that_misreads_or_refuses_a_mask_never_gets_a_batch(
    generate, name, tmp_path, monkeypatch
):
    def padding_last(query, key, value, attn_mask=None, **_):
        length = key.shape[1] if attn_mask is None else int(attn_mask[0].sum())
        parts = (part.transpose(1, 2) for part in (query, key[:, :length], value[:, :length]))
        return torch.nn.functional.scaled_dot_product_attention(*parts).transpose(1, 2)

    expected = rig("qwenimage").one(TEXTS[0])
    replace_backend(monkeypatch, "flex", padding_last)
    with watching(Transformer) as steps:
        assert generate(TEXTS[:2], "out", "--attention", name)[0] == 0
    assert set(rows_in(steps)) == {1}
    assert gap(images_of(tmp_path / "out")["default", TEXTS[0], 0], expected) <= 1


def test_a_back_end_in_the_environment_is_named(compare, monkeypatch):
    monkeypatch.setenv("DIFFUSERS_ATTN_BACKEND", "sage")
    status, _, errors = compare(*QUICK)
    assert status == 0 and "DIFFUSERS_ATTN_BACKEND" in errors and "sage" in errors


def test_the_lightning_recipe_gives_its_model_cards_schedule(cli, tmp_path):
    pipe = own_pipe()
    lora = save_lora(miniatures.folder("qwenimage"), tmp_path / "Lightning.safetensors")
    pipe.load_lora_weights(lora)
    arguments = {"prompt": "a nurse", "num_inference_steps": 4, "true_cfg_scale": 1.0}
    unshifted = stock_image(pipe, **arguments)
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, base_shift=math.log(3), max_shift=math.log(3)
    )
    status, _, errors = cli(
        *("compare", "--preset", "tiny", "--no-fairpro", "--prompt", "a nurse"),
        *("--lora", lora, "--steps", 4, "--true-cfg-scale", 1, "--shift", 3),
        *("--output-dir", tmp_path / "out"),
    )
    assert status == 0 and "--true-cfg-scale" not in errors
    (image,) = images_of(tmp_path / "out").values()
    assert gap(image, stock_image(pipe, **arguments)) <= 1
    assert visibly_differ(image, unshifted)


@pytest.mark.parametrize("flags", [(), ("--dry-run",)])
def test_a_few_step_lora_is_refused_the_full_length_defaults(cli, tmp_path, flags):
    lora = save_lora(miniatures.folder("qwenimage"), tmp_path / "Lightning.safetensors")
    out = tmp_path / "run"
    model = ("--model", "miniature:qwenimage", "--device", "cpu")
    status, _, errors = cli("audit", *model, "--lora", lora, "--out", out, *flags)
    assert status == 2 and "--steps" in errors and not out.exists()


@pytest.mark.parametrize("layout", ["split", "replicas"])
def test_compiling_needs_a_process_of_its_own(generate, loads, layout, monkeypatch):
    claim_gpus(monkeypatch, 80, 80)
    status, _, errors = generate(["a"], "out", "--compile", "--layout", layout)
    assert status == 2 and "--compile" in errors and "--layout single" in errors and not loads


@pytest.mark.parametrize("flags", [("--df11", "on"), ("--offload-blocks", 3), ()])
def test_compiling_needs_bf16_weights(generate, loads, flags, tmp_path, monkeypatch):
    claim_gpus(monkeypatch, 24)
    cache_as("Qwen/Qwen-Image", tmp_path / "hub", monkeypatch)
    status, _, errors = generate(["a"], "out", "--preset", "paper", "--compile", *flags)
    assert status == 2 and "--compile" in errors and "DFloat11" in errors and not loads


@pytest.mark.slow
def test_a_compiler_that_is_missing_or_off_is_refused(compare, loads, tmp_path):
    torch.compiler.reset()
    with torch._inductor.config.patch({"cpp.cxx": (None, str(tmp_path / "g++"))}):
        status, _, errors = compare("--compile")
    assert status == 2 and "--compile" in errors and "C++" in errors
    with torch.compiler.set_stance("force_eager"):
        status, _, errors = compare("--compile")
    assert status == 2 and "--compile" in errors and not loads


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [("--compile",), ("--attention", "_native_cudnn")])
def test_on_a_gpu_compiling_and_a_back_end_only_round(cli, flags, tmp_path):
    source = system_prompt_file(tmp_path / "sp.json", TEXTS)
    for out, more in (("plain", ()), ("fast", flags)):
        arguments = generate_arguments(source, tmp_path / out, "--device", "cuda:0", *more)
        assert cli(*arguments, "--batch-size", 1)[0] == 0
    plain, fast = images_of(tmp_path / "plain"), images_of(tmp_path / "fast")
    for text in TEXTS:
        # bf16 rounds coarsely, so the yardstick is what another seed changes.
        expected, other = (plain["default", text, seed] for seed in (0, 1))
        assert abs(fast["default", text, 0] - expected).mean() < abs(other - expected).mean() / 4


@pytest.mark.slow
def test_the_real_size_benchmark_runs_and_no_prompt_is_compiled_anew(graphs, capsys, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", constants.HF_HUB_OFFLINE)
    bench = runpy.run_path(str(Path(__file__).parent / "bench" / "images.py"))
    small = "--model miniature:qwenimage --device cpu --size 64 --steps 3 --step-cache 100"
    bench["main"](["--real-size", "--prompts", "2", *small.split()])
    rows = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert rows["ours"]["gap"] == 0 and rows["compiled"]["gap"] <= 1
    assert rows["step_cache"]["gap"] > 16 and "ratio" not in rows["step_cache"]
    # The prompts have three lengths, the negative one's included. The first block's input differs.
    assert 0 < graphs.frame_count <= 2
