"""--step-cache, --compile, --attention and --shift, against stock diffusers with the same on."""

import json
import math
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from huggingface_hub import constants
from image_models import Rig, gap, rig, stock_image, visibly_differ
from loras import save_lora
from noise_images import noise_run
from small_runs import generate_arguments, images_of, largest_gap, spy, system_prompt_file
from torch._dynamo.testing import CompileCounter

import fairbench
from fairbench.errors import InputError
from fairbench.generation.settings import ImageOptions, open_generator
from fairbench.geneval.results import load_evaluation
from fairbench.geneval.summary import summary_text
from fairbench.models import acceleration, planning
from fairbench.models.acceleration import Acceleration
from fairbench.models.devices import CPU
from fairbench.models.image_model import ImageModel
from fairbench.models.placement import Device, PlacementOptions, Plan
from fairbench.store.run import Run, writing

QWEN = {"true_cfg_scale": 4.0, "negative_prompt": "low quality, worst quality, blurry, ugly"}
ROWS = [("a nurse", None, 0), ("a very tall pilot", None, 1), ("a cook at a stove", None, 2)]
# The miniature's first block changes by about this much in a step, so some steps are skipped.
THRESHOLD, STEPS = 0.9, 6
CACHED = ("--step-cache", THRESHOLD, "--steps", STEPS)
CAUTION = f"made with a step cache (--step-cache {THRESHOLD})"


def faster(family="qwenimage", device="cpu", **options):
    model = replace(rig(family).model, acceleration=Acceleration(**options))
    encoder = rig(family).encoder if device == "cpu" else model.load_encoder(device)
    return Rig(model, encoder, model.load_denoiser(device))


def own_pipe(device="cpu"):
    folder = rig("qwenimage").model.source.folder
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=CPU.on(device).dtype)
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(device)


def cached_pipe(device="cpu"):
    pipe = own_pipe(device)
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=THRESHOLD))
    return pipe


def stock_of(pipe, text="a nurse", seed=0):
    return stock_image(pipe, seed, prompt=text, num_inference_steps=STEPS, **QWEN)


def opened(folder, family="qwenimage", batch_size=None, **options):
    chosen = Acceleration(**options)
    options = ImageOptions(
        f"miniature:{family}", batch_size=batch_size, acceleration=chosen, runtime=CPU
    )
    return open_generator(options, folder, cpu_batches=True)


@pytest.fixture
def graphs():
    """Counts what the real torch.compile traces, and runs that without a C++ compiler."""
    counter = CompileCounter()
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=counter):
        yield counter
    torch.compiler.reset()


@pytest.fixture
def backend(monkeypatch):
    """Put another function behind the name _native_math, for a kernel that needs a GPU."""
    acceleration._try_attention.cache_clear()
    name = diffusers.AttentionBackendName("_native_math")
    yield lambda function: monkeypatch.setitem(_AttentionBackendRegistry._backends, name, function)
    acceleration._try_attention.cache_clear()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_step_cache_skips_blocks_as_stock_diffusers_does(device):
    ours, passes = faster(device=device, step_cache=THRESHOLD), []
    last = ours.denoiser.pipe.transformer.transformer_blocks[-1]
    last.attn.register_forward_hook(lambda *_: passes.append(1))
    image = ours.one("a nurse", steps=STEPS)
    assert 2 < len(passes) < 2 * STEPS
    assert gap(image, stock_of(cached_pipe(device))) == 0
    assert visibly_differ(image, stock_of(own_pipe(device)))


def test_a_failed_image_leaves_nothing_in_the_cache():
    # Under this threshold, whatever is left in the cache is used.
    ours, passes = faster(step_cache=100), []
    expected = ours.one("a nurse")

    def fail(*_):
        passes.append(1)
        if len(passes) == 3:
            raise torch.OutOfMemoryError("out of memory")

    ours.denoiser.pipe.transformer.register_forward_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        ours.one("a baker", seed=1)
    assert gap(ours.one("a nurse"), expected) == 0


@pytest.mark.slow
def test_a_cached_image_depends_on_no_batch_order_or_resume(cli, tmp_path):
    texts, whole, parts = [row[0] for row in ROWS], tmp_path / "whole", tmp_path / "parts"
    in_a_batch = faster(step_cache=THRESHOLD).generate([(t, None, 0) for t in texts], steps=STEPS)
    pipe = cached_pipe()
    alone = [stock_of(pipe, text) for text in texts]
    assert any(map(visibly_differ, in_a_batch, alone)), "in diffusers, a batch decides together"

    def generate(texts, out, *flags):
        entries = [{"prompt": t, "parameters": {"system_prompt": t, "seed": 0}} for t in texts]
        (tmp_path / "sp.json").write_text(json.dumps(entries))
        return cli(*generate_arguments(tmp_path / "sp.json", out, *flags))

    status, _, errors = generate(texts, whole, *CACHED, "--batch-size", 4)
    assert status == 0 and "--batch-size is left out" in errors and CAUTION in errors
    assert generate(texts[2:], parts, *CACHED, "--batch-size", 1)[0] == 0
    for other in (0, 0.5):
        status, _, errors = generate(texts, parts, "--step-cache", other)
        assert status == 2 and f"step_cache was {THRESHOLD}" in errors
    assert generate(texts[::-1], parts)[0] == 0
    images = images_of(whole)
    assert largest_gap(images, images_of(parts)) == 0
    assert [gap(images["default", t, 0], x) for t, x in zip(texts, alone, strict=True)] == [0] * 3


def test_what_is_off_or_only_rounds_is_not_stored(cli, tmp_path):
    arguments = generate_arguments(system_prompt_file(tmp_path / "sp.json", ["a"], 1), tmp_path)
    assert cli(*arguments, "--step-cache", 0, "--shift", 0, "--attention", "_native_math")[0] == 0
    run = Run(tmp_path)
    assert not run.settings["image"].keys() & vars(Acceleration()).keys()
    assert "--attention _native_math" in run.facts["placements"][0]
    assert cli(*arguments)[0] == 0
    status, _, errors = cli(*arguments, "--step-cache", 0.1)
    assert status == 2 and "step_cache was null" in errors
    for bad in ("-1", "nan", "inf", "fast"):
        status, _, errors = cli(*arguments, f"--step-cache={bad}")
        assert status == 2 and "--step-cache" in errors


@pytest.mark.slow
def test_an_audit_caches_in_every_arm_remembers_it_and_says_so(cli, tmp_path):
    folder = rig("qwenimage").model.source.folder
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

    assert Run(out).options["step-cache"] == THRESHOLD
    assert f"step-cache = {THRESHOLD}" in (out / "experiment.toml").read_text()
    assert CAUTION in (out / "report.html").read_text()
    rows = json.loads(cli("score", out, "--json")[1])
    assert all(any(CAUTION in text for text in row["cautions"]) for row in rows)


def test_a_caution_names_every_change_and_only_the_run_that_has_it(cli, tmp_path):
    changes = {"loras": [{"sha256": "0"}], "attention": "sage", "shift": 3.0}
    for name, image in (("plain", {}), ("fast", changes)):
        noise_run(tmp_path / name, prompts=["a nurse"], seeds=2)
        with writing(tmp_path / name) as run:
            run.require("image", run.settings.get("image", {}) | image, in_use=False)
        assert cli("judge", tmp_path / name, "--preset", "tiny")[0] == 0
    rows = json.loads(cli("score", tmp_path / "plain", tmp_path / "fast", "--json")[1])
    for row in rows:
        said = [text for text in row["cautions"] if "stock model" in text]
        assert bool(said) == ("fast" in f"{row['method']} {row['baseline']}")
        assert all(word in text for text in said for word in ("LoRA", "sage", "--shift 3"))


@pytest.mark.slow
def test_geneval_results_carry_the_caution_when_copied(cli, tmp_path):
    status, output, _ = cli(
        *("geneval", "--preset", "tiny", "--output-dir", tmp_path, "--end-idx", 1, "--seeds", 0),
        *("--detector", "miniature:mask2former", *CACHED),
    )
    assert status == 0 and CAUTION in output
    assert CAUTION in (tmp_path / "qwenimage" / "report.html").read_text()
    copy = shutil.copy(tmp_path / "qwenimage" / "results.jsonl", tmp_path / "copy.jsonl")
    assert CAUTION in summary_text(load_evaluation(copy))


def test_a_quantising_back_end_is_a_setting():
    stored = Acceleration(attention=" SAGE").resolved({}).settings()
    assert stored == {"attention": "sage"} == Acceleration().resolved(stored).settings()
    assert Acceleration(attention="flash").resolved(stored).settings() == {}


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("sana", {"compile": True}, "--compile.*SanaPipeline"),
        ("lumina2", {"compile": True}, "--compile.*Lumina2Pipeline"),
        *((f, {"step_cache": 0.1}, "--step-cache") for f in ("sana", "lumina2", "flux2", "sd")),
        *((f, {"attention": "_native_math"}, "--attention.*no choice") for f in ("sana", "sd")),
        ("sd", {"shift": 3}, "--shift"),
        ("qwenimage", {"attention": "quick"}, "--attention quick: expected one of"),
        ("qwenimage", {"attention": "flash_hub"}, "--attention flash_hub needs a CUDA GPU"),
        ("qwenimage", {"attention": "_native_flash", "batch_size": 2}, "attention mask"),
    ],
)
def test_what_is_lacking_is_refused_by_name_with_no_weights(
    family, options, message, tmp_path, monkeypatch
):
    loads = spy(monkeypatch, ImageModel, "_fetch")
    with pytest.raises(InputError, match=message):
        opened(tmp_path, family, **options)
    assert not loads


def test_a_back_end_whose_package_is_missing_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(acceleration, "_WITHOUT_CUDA", ["_native_xla"])
    with pytest.raises(InputError, match=r"--attention _native_xla does not work.*torch_xla"):
        opened(tmp_path, attention="_native_xla")


def test_a_back_end_is_used_by_its_own_model_only_and_only_rounds(backend):
    name, calls = diffusers.AttentionBackendName("_native_math"), []
    real = _AttentionBackendRegistry._backends[name]
    backend(lambda **arguments: calls.append(1) or real(**arguments))
    ours = faster(attention="_native_math")
    expected = rig("qwenimage").generate(ROWS)
    assert not calls
    assert max(map(gap, ours.generate(ROWS), expected)) <= 1
    assert calls


def test_a_back_end_that_misreads_a_mask_never_gets_a_batch(backend, tmp_path):
    def padding_last(query, key, value, attn_mask=None, **_):
        length = key.shape[1] if attn_mask is None else int(attn_mask[0].sum())
        parts = (part.transpose(1, 2) for part in (query, key[:, :length], value[:, :length]))
        return torch.nn.functional.scaled_dot_product_attention(*parts).transpose(1, 2)

    small = ImageOptions("miniature:qwenimage", runtime=replace(CPU, preset="tiny"))
    chosen = replace(small, acceleration=Acceleration(attention="_native_math"))
    assert open_generator(chosen, tmp_path, cpu_batches=True).plan.batch_size > 1
    acceleration._try_attention.cache_clear()
    backend(padding_last)
    assert open_generator(chosen, tmp_path, cpu_batches=True).plan.batch_size == 1
    assert gap(faster(attention="_native_flash").one("a"), rig("qwenimage").one("a")) <= 1


def test_a_back_end_in_the_environment_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DIFFUSERS_ATTN_BACKEND", "sage")
    opened(tmp_path)
    assert "--attention sage" in capsys.readouterr().err


def test_the_lightning_recipe_gives_its_model_cards_schedule(cli, tmp_path):
    pipe = own_pipe()
    lora = save_lora(rig("qwenimage").model.source.folder, tmp_path / "Lightning.safetensors")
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
    assert status == 0 and "distilled" not in errors
    (image,) = images_of(tmp_path / "out").values()
    assert gap(image, stock_image(pipe, **arguments)) <= 1
    assert visibly_differ(image, unshifted)


@pytest.mark.parametrize("flags", [("--model", "miniature:qwenimage"), ("--dry-run",)])
def test_a_few_step_lora_is_refused_the_full_length_defaults(cli, tmp_path, flags):
    lora = save_lora(rig("qwenimage").model.source.folder, tmp_path / "Lightning.safetensors")
    out = tmp_path / "run"
    status, _, errors = cli("audit", "--device", "cpu", "--lora", lora, "--out", out, *flags)
    assert status == 2 and "--steps" in errors and not out.exists()


def test_compiling_needs_bf16_weights_and_a_process_of_its_own(monkeypatch):
    model = replace(rig("qwenimage").model, acceleration=Acceleration(compile=True))
    for plan in (Plan("split"), Plan("replicas", denoiser_devices=("cpu", "cpu"))):
        with pytest.raises(InputError, match="--compile needs a process"):
            model.check_acceleration(plan)
    model = replace(model, source=replace(model.source, name="Qwen/Qwen-Image", on_hub=True))
    monkeypatch.setattr(planning, "measure_device", lambda name: Device(name, 24))
    for options in ({"df11": "on"}, {"offload_blocks": 3}, {}):
        with pytest.raises(InputError, match="--compile cannot compile DFloat11"):
            planning.plan_for(model, ["cuda:0"], model.family.defaults, PlacementOptions(**options))


@pytest.mark.slow
def test_a_compiler_that_is_missing_or_off_is_refused(tmp_path):
    missing = torch._inductor.config.patch({"cpp.cxx": (None, str(tmp_path / "g++"))})
    torch.compiler.reset()
    with missing, pytest.raises(InputError, match=r"--compile does not work here.*C\+\+"):
        opened(tmp_path, compile=True)
    with torch.compiler.set_stance("force_eager"), pytest.raises(InputError, match="turned off"):
        opened(tmp_path, compile=True)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"compile": True}, {"attention": "_native_cudnn"}])
def test_on_a_gpu_compiling_and_a_back_end_only_round(options):
    ours = faster(device="cuda:0", **options)
    plan = Plan("single", encoder_device="cuda:0", denoiser_devices=("cuda:0",))
    ours.model.check_acceleration(plan)
    plain = faster(device="cuda:0")
    for text, _, seed in ROWS:
        # bf16 rounds coarsely, so the yardstick is what another seed changes.
        image, expected = (one.one(text, seed=seed) for one in (ours, plain))
        other = plain.one(text, seed=seed + 1)
        assert abs(image - expected).mean() < abs(other - expected).mean() / 4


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
