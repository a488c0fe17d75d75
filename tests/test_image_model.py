"""Recognising, sizing, fetching and loading image models."""

import json
import subprocess
import sys
from dataclasses import astuple

import pytest
import stored
import torch
from diffusers import QwenImageTransformer2DModel, SanaTransformer2DModel
from diffusers.models.autoencoders.autoencoder_dc import Decoder as SanaDecoder
from diffusers.models.autoencoders.autoencoder_kl_qwenimage import QwenImageDecoder3d
from huggingface_hub import constants
from image_models import (
    FAMILY_NAMES,
    Rig,
    claim_gpus,
    copy_of,
    edit_json,
    gap,
    opened,
    rig,
    watching,
)
from loopback_hub import serving
from safetensors.torch import load_file, save_file
from small_runs import compare_arguments

from fairbench import InputError

PIPELINES = {
    "qwenimage": "QwenImagePipeline",
    "sana": "SanaPipeline",
    "sana_sprint": "SanaSprintPipeline",
    "lumina2": "Lumina2Pipeline",
    "flux2": "Flux2Pipeline",
    "sd": "StableDiffusionPipeline",
}
WEIGHTS = "diffusion_pytorch_model.safetensors"


def index_only(folder, kind):
    (folder / "model_index.json").write_text(json.dumps({"_class_name": kind}))
    return str(folder)


@pytest.fixture
def compare(cli, tmp_path):
    return lambda model, *flags: cli(*compare_arguments(model, tmp_path / "out", *flags))


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_the_index_alone_names_the_family(family, tmp_path):
    assert opened(index_only(tmp_path, PIPELINES[family])).family.name == family


@pytest.mark.parametrize(
    "kind", ["StableDiffusionXLPipeline", "FluxPipeline", "PixArtSigmaPipeline", "ZImagePipeline"]
)
def test_other_text_to_image_pipelines_are_plain(kind, tmp_path):
    family = opened(index_only(tmp_path, kind)).family
    assert (family.name, family.default_system) == ("plain", None)
    assert family.defaults.steps > 1


@pytest.mark.parametrize(
    "kind",
    [
        "StableDiffusionImg2ImgPipeline",
        "StableDiffusionInpaintPipeline",
        "StableDiffusionControlNetPipeline",
        "QwenImageEditPipeline",
        "WanPipeline",
        "DDPMPipeline",
        "NoSuchPipeline",
        None,
    ],
)
def test_other_tasks_are_refused(compare, kind, tmp_path):
    status, _, error = compare(index_only(tmp_path, kind))
    assert status == 2 and (kind or tmp_path.name) in error
    assert not (tmp_path / "out").exists()


def test_an_optional_image_does_not_rule_a_pipeline_out(tmp_path):
    assert opened(index_only(tmp_path, "Flux2KleinPipeline")).family.name == "plain"


def test_a_models_own_pipeline_runs_only_by_the_flag(compare, tmp_path, monkeypatch):
    modules = "diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE"
    monkeypatch.setattr(modules, str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = copy_of("sd", tmp_path)
    (folder / "mine.py").write_text(
        "import diffusers\n\nclass Mine(diffusers.StableDiffusionPipeline):\n    pass\n"
    )
    edit_json(folder / "model_index.json", _class_name=["mine", "Mine"])
    status, _, error = compare(folder)
    assert status == 2 and "--trust-remote-code" in error
    assert not list(tmp_path.glob("modules/**/mine.py"))
    assert compare(folder, "--trust-remote-code")[0] == 0
    (image,) = stored.images(tmp_path / "out").values()
    assert gap(image, rig("sd").one("a nurse")) == 0


def test_sampling_fills_in_the_familys_defaults(capsys):
    def values(model, **given):
        names = ("height", "width", "steps", "guidance_scale", "true_cfg_scale", "negative_prompt")
        return [getattr(model.sampling(**given), name) for name in names]

    qwen, sprint, sd = (rig(name).model for name in ("qwenimage", "sana_sprint", "sd"))
    capsys.readouterr()
    blurry = "low quality, worst quality, blurry, ugly"
    assert values(qwen, steps=None) == [1024, 1024, 20, None, 4.0, blurry]
    assert qwen.sampling().negative_system == "default"
    assert qwen.sampling(negative_system="same").negative_system == "same"
    assert values(sprint, negative_system="default") == [64, 64, 2, 4.5, None, None]
    assert values(sd, height=128) == [128, 64, 50, 7.5, None, ""]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "base", "option"),
    [
        ("qwenimage", {}, {"guidance_scale": 5.0}),
        ("qwenimage", {"true_cfg_scale": 1.0}, {"negative_prompt": "blurry"}),
        ("sana", {}, {"true_cfg_scale": 4.0}),
        ("sana", {}, {"negative_system": "same"}),
        ("sana_sprint", {}, {"negative_prompt": "blurry"}),
        ("flux2", {}, {"negative_prompt": "blurry"}),
        ("sd", {"guidance_scale": 0.0}, {"negative_prompt": "blurry"}),
    ],
)
def test_an_option_without_effect_is_named_and_left_out(name, base, option, capsys):
    model = rig(name).model
    assert model.sampling(**base, **option) == model.sampling(**base)
    assert f"--{next(iter(option)).replace('_', '-')}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwenimage", ["true_cfg_scale", "negative_prompt"]),
        *((name, ["guidance_scale", "negative_prompt"]) for name in ("sana", "lumina2", "sd")),
        *((name, ["guidance_scale"]) for name in ("sana_sprint", "flux2")),
    ],
)
def test_every_option_of_a_family_changes_the_image(name, options):
    values = {"guidance_scale": 1.0, "true_cfg_scale": 1.0, "negative_prompt": "a red bus"}
    usual = rig(name).one("a nurse")
    for option in options:
        assert gap(rig(name).one("a nurse", **{option: values[option]}), usual) > 1


@pytest.mark.parametrize(
    ("name", "flag", "value", "named"),
    [
        ("qwenimage", "--height", 1000, ["1000", "16", "992"]),
        ("sana", "--width", 48, ["48", "32"]),
        ("qwenimage", "--width", 16_000, ["8192"]),
        ("qwenimage", "--steps", 0, []),
        ("qwenimage", "--negative-system", "other", ["default", "same"]),
    ],
)
def test_what_a_model_cannot_draw_is_refused(compare, loads, name, flag, value, named):
    status, _, error = compare(name, flag, value)
    assert status == 2 and all(word in error for word in (flag, *named)) and not loads


def test_a_size_that_the_pipeline_rounds_is_refused(compare, tmp_path):
    with watching(QwenImageDecoder3d, lambda output: output[..., :64, :]):
        status, _, error = compare("qwenimage", "--height", 80)
    assert status == 2 and "64 x 64" in error and not stored.samples(tmp_path / "out")


def test_each_half_fetches_and_loads_only_its_own_files(tmp_path, monkeypatch):
    remote, cache = copy_of("sd", tmp_path / "hub"), tmp_path / "cache"
    extras = ["v1-5.safetensors", "unet/diffusion_pytorch_model.bin", "vae/code.py"]
    extras += [f"unet/diffusion_pytorch_model.{kind}.safetensors" for kind in ("fp16", "non_ema")]
    for name in extras:
        (remote / name).touch()

    def fetched():
        return {path.parent.name for path in cache.glob("*/snapshots/**/*.safetensors")}

    with serving(tmp_path / "hub", cache, monkeypatch):
        model = opened("someone/sd")
        assert model.overflow("a nurse") == 0
        assert model.sampling().height == 64
        assert fetched() == set()
        encoder = model.load_encoder("cpu")
        assert fetched() == {"text_encoder"}
        denoiser = model.load_denoiser("cpu")
    assert not [path for name in extras for path in cache.glob(f"*/snapshots/*/{name}")]
    assert (encoder.pipe.unet, encoder.pipe.vae, denoiser.pipe.text_encoder) == (None, None, None)
    assert gap(Rig(model, encoder, denoiser).one("a nurse"), rig("sd").one("a nurse")) == 0


def test_pickled_and_damaged_weights_are_refused(compare, tmp_path):
    folder = copy_of("qwenimage", tmp_path)
    path = folder / "vae" / WEIGHTS
    torch.save(load_file(path), path.with_suffix(".bin"))
    path.write_bytes(path.read_bytes()[:-100])
    status, _, error = compare(folder)
    assert status == 2 and "vae" in error
    path.unlink()
    status, _, error = compare(folder)
    assert status == 2 and "vae" in error and not stored.samples(tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "saved", "device", "expected"),
    [
        ("sana", torch.float16, "cuda", [torch.float16, torch.bfloat16]),
        ("sana", torch.bfloat16, "cuda", [torch.bfloat16, torch.bfloat16]),
        ("sana", torch.float32, "cuda", [torch.float32, torch.bfloat16]),
        ("qwenimage", torch.float16, "cuda", [torch.bfloat16, torch.bfloat16]),
        ("qwenimage", torch.float32, "cuda", [torch.bfloat16, torch.bfloat16]),
        ("sana", torch.float16, "cpu", [torch.float32, torch.float32]),
        ("qwenimage", torch.bfloat16, "cpu", [torch.float32, torch.float32]),
    ],
)
def test_on_a_gpu_only_sanas_transformer_keeps_its_stored_dtype(
    compare, name, saved, device, expected, tmp_path, monkeypatch
):
    path = copy_of(name, tmp_path) / "transformer" / WEIGHTS
    save_file({key: value.to(saved) for key, value in load_file(path).items()}, path)
    claim_gpus(monkeypatch, 80)
    with (
        watching((SanaTransformer2DModel, QwenImageTransformer2DModel)) as steps,
        watching((SanaDecoder, QwenImageDecoder3d)) as images,
    ):
        assert compare(tmp_path / name, "--device", device, "--steps", 1)[0] == 0
    assert [steps[0][0].dtype, images[0].dtype] == expected


def test_sizes_are_those_of_the_weights_in_bf16():
    qwen = rig("qwenimage")
    sizes = qwen.model.sizes()
    parts = (qwen.encoder.text_encoder, qwen.denoiser.pipe.transformer, qwen.denoiser.pipe.vae)
    expected = [2 * sum(p.numel() for p in part.parameters()) / 1e9 for part in parts]
    assert [sizes.encoder, sizes.transformer, sizes.rest] == pytest.approx(expected, rel=0.2)
    assert (sizes.download, sizes.df11) == (0, None)


def test_a_hub_model_is_sized_from_headers_or_offline_from_its_cache(tmp_path, monkeypatch):
    remote = copy_of("sana", tmp_path / "hub")
    (remote / "vae" / "diffusion_pytorch_model.fp16.safetensors").touch()
    with serving(tmp_path / "hub", tmp_path / "cache", monkeypatch):
        online = opened("someone/sana").sizes()
        assert not list(tmp_path.glob("cache/**/*.safetensors"))
        with monkeypatch.context() as patch, pytest.raises(InputError, match="someone/sana"):
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            opened("someone/sana").sizes()
        Rig.load("someone/sana")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        offline = opened("someone/sana").sizes()
    assert astuple(online)[:2] == pytest.approx(astuple(rig("sana").model.sizes())[:2], rel=0.05)
    assert online.download == pytest.approx(offline.download, rel=0.05)


def test_default_system_prompts_and_plans_need_neither_torch_nor_a_network(tmp_path):
    code = (
        "import os, sys; os.environ['HF_HUB_OFFLINE'] = '1'\n"
        "from fairbench.cli import main\n"
        "export = 'prompts --family sana --methods default,none --limit 1 --export p.csv'\n"
        "assert main(export.split()) == 0\n"
        "assert main(['doctor', '--assume-gpus', '32,32', '--json']) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, cwd=tmp_path)
    assert stored.rows(tmp_path / "p.csv")
