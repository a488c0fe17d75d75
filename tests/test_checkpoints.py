"""Checkpoints as people have them: damaged, in one variant, in one file, or something else."""

import re
import shutil
from itertools import count

import pytest
import stored
import torch
from huggingface_hub import constants
from image_models import edit_json, gap
from loopback_hub import serving
from one_image import SIDE, assert_refused, copy_of, draw, plain
from safetensors.torch import load_file, save_file
from small_runs import generate_arguments, system_prompt_file

from fairbench.images.image_model import open_image_model
from fairbench.models import miniatures

LORA = {f"transformer.attn.to_q.lora_{side}.weight": torch.ones(2, 2) for side in "AB"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path / "hub", tmp_path / "cache", monkeypatch):
        yield tmp_path / "hub"


def rewrite(folder, change):
    (path,) = folder.glob("*.safetensors")
    save_file(change(load_file(path)), path, {"format": "pt"})


def as_variant(folder, variant, part="*", scale=None):
    """Rename the plain weights or, with a `scale`, put other weights beside them."""
    for path in folder.glob(f"{part}/*model.safetensors"):
        other = path.with_suffix(f".{variant}.safetensors")
        if scale:
            save_file({key: value * scale for key, value in load_file(path).items()}, other)
        else:
            path.rename(other)


@pytest.fixture
def load(cli, tmp_path):
    """Draw with a model, in a new run folder each time."""
    runs = (tmp_path / f"run{number}" for number in count())
    return lambda model, *flags: draw(cli, next(runs), "--model", model, *flags)


def same_image(drawn, family):
    assert drawn.status == 0, drawn.error
    return gap(drawn.image, plain(family)) == 0


@pytest.mark.parametrize("part", ["text_encoder", "transformer", "vae"])
@pytest.mark.parametrize(
    "change",
    [
        lambda t: {f"other.{key}x": value for key, value in t.items()},
        lambda t: {key: value[:1].clone() for key, value in t.items()},
    ],
    ids=["keys", "shapes"],
)
def test_a_component_with_wrong_weights_is_refused_by_name(load, part, change, tmp_path):
    folder = copy_of("qwenimage", tmp_path)
    rewrite(folder / part, change)
    assert_refused(load(folder), part, "qwenimage")


def test_an_encoder_may_lack_only_what_its_job_does_not_use(cli, tmp_path):
    folder = copy_of("qwenimage", tmp_path)
    unused = re.compile("visual|lm_head")
    rewrite(folder / "text_encoder", lambda t: {k: t[k] for k in t if not unused.search(k)})
    source = system_prompt_file(tmp_path / "sp.json", ["a nurse"], seeds=1)
    flags = ("--model", folder, "--height", SIDE, "--width", SIDE)
    assert cli(*generate_arguments(source, tmp_path / "run", *flags))[0] == 0
    assert gap(stored.images(tmp_path / "run")["default", "a nurse", 0], plain("qwenimage")) == 0
    # `compare` can use the encoder as its LLM.
    assert_refused(draw(cli, tmp_path / "compared", "--model", folder), "lm_head")


def test_tensors_under_their_older_names_still_load(load, tmp_path):
    folder = copy_of("sd", tmp_path)
    attention = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    for part, pattern, name in [
        ("vae", "|".join(attention), lambda match: attention[match[0]]),
        ("text_encoder", "^(text_model.)?", "text_model."),
        ("safety_checker", "^(vision_model.)+", "vision_model.vision_model."),
    ]:
        (path,) = (folder / part).glob("*.safetensors")
        tensors = {re.sub(pattern, name, key): value for key, value in load_file(path).items()}
        save_file(tensors, path, {"format": "pt"})
    drawn = load(folder)
    assert same_image(drawn, "sd")
    assert not re.search("query|proj_attn|text_model|vision_model", drawn.error)


def test_unused_weights_are_refused(load, tmp_path):
    folder = copy_of("qwenimage", tmp_path)
    edit_json(folder / "transformer" / "config.json", num_layers=1)
    assert_refused(load(folder), "transformer_blocks.1")


def test_the_only_variant_loads_without_the_flag(load, tmp_path):
    folder = copy_of("sd", tmp_path)
    as_variant(folder, "fp16", "[tu]*")
    drawn = load(folder)
    assert same_image(drawn, "sd") and "fp16" in drawn.error
    assert stored.settings(tmp_path / "run0", "image")["variant"] == "fp16"


@pytest.mark.slow
def test_the_flag_chooses_among_variants_and_a_run_remembers_it(cli, load, tmp_path):
    folder = copy_of("sd", tmp_path)
    as_variant(folder, "bf16", "unet", scale=0.5)
    assert same_image(load(folder), "sd")
    assert "variant" not in stored.settings(tmp_path / "run0", "image")
    assert not same_image(load(folder, "--variant", "bf16"), "sd")
    assert draw(cli, tmp_path / "run1", "--model", folder).status == 0
    assert stored.settings(tmp_path / "run1", "image")["variant"] == "bf16"
    assert_refused(load(folder, "--variant", "fp16"), "fp16", "bf16")
    as_variant(folder, "fp16", "unet")
    assert_refused(load(folder), "--variant", "bf16", "fp16")


@pytest.mark.slow
def test_a_fetched_model_runs_offline_and_an_incomplete_one_is_refused(cli, load, hub, monkeypatch):
    folder, cache = copy_of("sd", hub), hub.with_name("cache")
    as_variant(folder, "bf16", "vae", scale=0.5)
    as_variant(folder, "fp16", "unet")
    fetch = ("doctor", "--download", "--preset", "tiny", "--model", "someone/sd")
    fetch += ("--methods", "default", "--out", hub / "unused")
    assert cli(*fetch)[0] == 0
    (cached,) = cache.glob("models--someone--sd/snapshots/*")
    assert list(cached.rglob("*fp16*")) and not list(cached.rglob("*bf16*"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def without(pattern):
        """Draw while these files of the cache are hidden."""
        paths = list(cached.glob(pattern))
        hidden = [path.rename(hub / path.name) for path in paths]
        drawn = load("someone/sd")
        for path, place in zip(paths, hidden, strict=True):
            place.rename(path)
        return drawn

    assert_refused(without("scheduler/*"), "someone/sd")
    # Older clients kept no listing of the repository.
    unlisted = shutil.ignore_patterns("trees")
    old = shutil.copytree(cache, hub / "old", symlinks=True, ignore=unlisted)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(old))
    cached = old / cached.relative_to(cache)
    assert same_image(load("someone/sd"), "sd")
    for lost in ("vae/*.safetensors", "tokenizer/tokenizer.json", "text_encoder/*"):
        assert_refused(without(lost), "someone/sd", lost.split("/")[0])


@pytest.mark.parametrize(
    "file", ["style.safetensors", "flux-Q4.gguf", "v1-5.ckpt", "config.json", "notes.txt"]
)
def test_what_is_no_pipeline_is_named_as_a_file_a_folder_and_a_repository(load, file, hub):
    (folder := hub / "oddity").mkdir(parents=True)
    (folder / file).write_text("{}")
    if file.endswith(".safetensors"):
        save_file(LORA, folder / file)
    for model, name in {folder / file: file, folder: "oddity", "someone/oddity": "oddity"}.items():
        drawn = load(model)
        assert_refused(drawn, name)
        assert "network" not in drawn.error


def test_wrong_names_are_refused_by_name(cli, load, hub, monkeypatch):
    folder = copy_of("sd", hub)
    shutil.copytree(folder / "unet", hub / "lone")
    for model in (folder / "unet", hub / "lone", hub):
        assert_refused(load(model), model)
    (hub / "someone").mkdir()
    write = ("prompts", "--preset", "tiny", "--limit", 1, "--output-path", hub / "sp.json")
    for llm in (hub / "lone", folder, "someone/sd", hub / "sdd", "someone/nothing", "someone/typo"):
        if llm == "someone/typo":  # Now it reads as a path too.
            monkeypatch.chdir(hub)
        status, _, error = cli(*write, "--model-name", llm)
        assert status == 2 and str(llm) in error and "network" not in error


# From diffusers' names to the original ones, for a UNet of two levels with one layer each.
_UNET = [
    (r"^time_embedding.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
    ("^conv_in", "input_blocks.0.0"),
    ("^conv_norm_out", "out.0"),
    ("^conv_out", "out.2"),
    (r"(?<=resnets.\d.)norm1", "in_layers.0"),
    (r"(?<=resnets.\d.)conv1", "in_layers.2"),
    (r"(?<=resnets.\d.)norm2", "out_layers.0"),
    (r"(?<=resnets.\d.)conv2", "out_layers.3"),
    ("time_emb_proj", "emb_layers.1"),
    ("conv_shortcut", "skip_connection"),
    (r"down_blocks.(\d).resnets.0", lambda m: f"input_blocks.{2 * int(m[1]) + 1}.0"),
    ("down_blocks.0.attentions.0", "input_blocks.1.1"),
    ("down_blocks.0.downsamplers.0.conv", "input_blocks.2.0.op"),
    (r"mid_block.resnets.(\d)", lambda m: f"middle_block.{2 * int(m[1])}"),
    ("mid_block.attentions.0", "middle_block.1"),
    (r"up_blocks.(\d).resnets.(\d)", lambda m: f"output_blocks.{2 * int(m[1]) + int(m[2])}.0"),
    (r"up_blocks.1.attentions.(\d)", lambda m: f"output_blocks.{2 + int(m[1])}.1"),
    ("up_blocks.0.upsamplers.0", "output_blocks.1.1"),
    ("^", "model.diffusion_model."),
]
_VAE = [
    ("conv_norm_out", "norm_out"),
    ("conv_shortcut", "nin_shortcut"),
    (r"mid_block.resnets.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
    ("mid_block.attentions.0", "mid.attn_1"),
    ("group_norm", "norm"),
    ("to_out.0", "proj_out"),
    ("to_([qkv])", r"\1"),
    (r"up_blocks.(\d)", lambda m: f"up.{3 - int(m[1])}"),
    ("down_blocks", "down"),
    ("resnets", "block"),
    ("samplers.0", "sample"),
    ("^", "first_stage_model."),
]
_CLIP = [("^(text_model.)?", "cond_stage_model.transformer.text_model.")]


def original_tensors():
    tensors = {}
    for part, renames in (("unet", _UNET), ("vae", _VAE), ("text_encoder", _CLIP)):
        (path,) = (miniatures.folder("sd") / part).glob("*.safetensors")
        for key, tensor in load_file(path).items():
            for pattern, replacement in renames:
                key = re.sub(pattern, replacement, key)
            tensors[key] = tensor
    return tensors


@pytest.mark.slow
def test_a_single_file_gives_the_image_of_its_folder(load, tmp_path, monkeypatch):
    configs, path = copy_of("sd", tmp_path), tmp_path / "merge.safetensors"
    for weights in configs.rglob("*.safetensors"):
        weights.unlink()
    save_file(original_tensors(), path)
    assert same_image(load(path, "--base-model", configs), "sd")
    assert stored.settings(tmp_path / "run0", "image")["base_model"] == "sd"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    assert_refused(load(path), "stable-diffusion-v1-5", "--base-model")


@pytest.mark.parametrize(
    ("part", "lost"),
    [("unet", "attn2.to_k"), ("vae", "decoder.conv_in"), ("text_encoder", "final_layer_norm")],
)
def test_a_single_file_that_lacks_weights_is_refused(load, part, lost, tmp_path):
    path = tmp_path / "merge.safetensors"
    save_file({key: value for key, value in original_tensors().items() if lost not in key}, path)
    assert_refused(load(path, "--base-model", "miniature:sd"), "merge.safetensors", part)


def test_a_denoiser_alone_takes_the_rest_from_a_named_base(load, tmp_path):
    path = tmp_path / "tuned.safetensors"
    tensors = original_tensors()
    save_file({key: tensors[key] * 0.5 for key in tensors if key.startswith("model.")}, path)
    assert_refused(load(path), "tuned.safetensors", "--base-model")
    drawn = load(path, "--base-model", "miniature:sd")
    assert not same_image(drawn, "sd")
    assert re.search("tuned.safetensors.*text_encoder, vae.*miniature:sd", drawn.error)


def test_every_form_of_a_checkpoint_is_planned_at_its_size(hub):
    """The commands round a miniature's size to 0.0 GB, so this asks the planner's source."""

    def sizes(model, **options):
        return open_image_model(str(model), **options).sizes()

    folder, usual = copy_of("sd", hub), sizes("miniature:sd")
    as_variant(folder, "fp16", "[tu]*")
    assert sizes(folder) == usual
    as_variant(folder, "bf16", "vae", scale=0.5)
    assert sizes("someone/sd").rest == pytest.approx(usual.rest, rel=0.2)
    save_file(original_tensors(), path := hub / "merge.safetensors")
    assert sizes(path, base_model="miniature:sd").encoder == pytest.approx(usual.encoder, rel=0.1)
