"""What a checkpoint samples with, what has an effect on it, and what a stored run keeps."""

import json
import re

import diffusers
import pytest
import stored
import torch
import transformers
from image_models import copy_of, edit_json, gap, opened, printed_sampling, rig, stock, stock_image
from small_runs import compare_arguments

VAE = {"block_out_channels": [1, 1, 1, 1]}
SIZE = ("--height", 32, "--width", 32)


def configs_only(folder, kind, **configs):
    for name, config in {"vae": VAE, **configs}.items():
        (folder / name).mkdir(parents=True)
        file = "scheduler_config.json" if name == "scheduler" else "config.json"
        (folder / name / file).write_text(json.dumps(config))
    parts = {name: ["diffusers", "Any"] for name in ("vae", *configs)}
    index = {"_class_name": kind, **parts}
    (folder / "model_index.json").write_text(json.dumps(index))
    return opened(folder)


def flux(embeds):
    sd = stock(rig("sd").model.source.folder)
    t5 = transformers.T5Config(
        vocab_size=len(sd.tokenizer), d_model=16, d_ff=16, num_layers=1, num_heads=1
    )
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=0,
        num_attention_heads=1,
        attention_head_dim=12,
        axes_dims_rope=(4, 4, 4),
        joint_attention_dim=16,
        pooled_projection_dim=sd.text_encoder.config.hidden_size,
        guidance_embeds=embeds,
    )
    return diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        diffusers.AutoencoderKL.from_config(sd.vae.config, shift_factor=0.0),
        *(sd.text_encoder, sd.tokenizer, transformers.T5EncoderModel(t5).eval(), sd.tokenizer),
        transformer,
    )


def z_image():
    qwen, vae = rig("qwenimage").encoder.tokenizer, rig("sd").denoiser.pipe.vae
    narrow = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
    config = transformers.Qwen3Config(
        vocab_size=len(qwen), num_attention_heads=1, num_key_value_heads=1, **narrow
    )
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=24,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=1,
        n_kv_heads=1,
        cap_feat_dim=16,
        axes_dims=[8, 8, 8],
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.zeros_(token)
    return diffusers.ZImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        diffusers.AutoencoderKL.from_config(vae.config, shift_factor=0.0),
        *(transformers.Qwen3Model(config), qwen, transformer),
    )


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("plain")
    for name, pipe in (("dev", flux(True)), ("fast", flux(False)), ("z", z_image())):
        pipe.save_pretrained(root / name)
    return root


@pytest.mark.parametrize(
    ("name", "base", "option", "effective"),
    [
        ("dev", {}, {"true_cfg_scale": 4.0}, False),
        ("dev", {}, {"negative_prompt": "a bus"}, False),
        ("dev", {"negative_prompt": "a bus"}, {"true_cfg_scale": 9.0}, True),
        ("dev", {}, {"guidance_scale": 9.0}, True),
        ("fast", {}, {"guidance_scale": 9.0}, False),
        ("z", {"guidance_scale": 1.0}, {"negative_prompt": "a bus"}, True),
        ("z", {"guidance_scale": 0.0}, {"negative_prompt": "a bus"}, False),
    ],
)
def test_an_option_is_kept_exactly_if_it_changes_the_stock_image(
    name, base, option, effective, plain, capsys
):
    pipe, model = stock(plain / name), opened(plain / name)
    small = {"prompt": "a nurse", "height": 32, "width": 32, "max_sequence_length": 16, **base}
    assert (gap(stock_image(pipe, **small), stock_image(pipe, **small, **option)) > 0) == effective
    capsys.readouterr()
    ((key, value),) = option.items()
    assert (getattr(model.sampling(**base, **option), key) == value) == effective
    assert (f"--{key.replace('_', '-')}" in capsys.readouterr().err) != effective


@pytest.mark.parametrize(
    ("kind", "configs", "numbers", "negative"),
    [
        ("StableDiffusionXLPipeline", {"unet": {"sample_size": 64}}, [512, 512, 50, 5], True),
        ("StableDiffusionXLPipeline", {"unet": {"time_cond_proj_dim": 8}}, [50, 5], False),
        (
            "StableDiffusion3Pipeline",
            {"transformer": {"sample_size": 128}},
            [1024, 1024, 28, 7],
            True,
        ),
        ("ChromaPipeline", {"transformer": {}}, [1024, 1024, 35, 5], True),
        ("ZImagePipeline", {"transformer": {}}, [1024, 1024, 50, 5], True),
        ("FluxPipeline", {"transformer": {}}, [1024, 1024, 28], False),
        ("SanaPipeline", {"transformer": {"sample_size": 64}}, [512, 512, 20, 5], True),
    ],
)
def test_the_printed_size_steps_and_guidance_follow_the_checkpoints_configs(
    kind, configs, numbers, negative, tmp_path
):
    model = configs_only(tmp_path, kind, **configs)
    printed = printed_sampling(model, negative_prompt="a bus")
    assert list(map(float, re.findall(r"\d+(?:\.\d+)?", printed))) == numbers
    assert (model.sampling(negative_prompt="a bus").negative_prompt == "a bus") == negative


def test_sana_takes_the_size_that_it_was_trained_at(tmp_path):
    sana = copy_of("sana", tmp_path)
    edit_json(sana / "transformer" / "config.json", sample_size=16)
    assert opened(sana).sampling().height == 512


@pytest.mark.parametrize(
    ("name", "scheduler", "given", "expected", "named"),
    [
        ("sdxl-turbo", "DDIM", (), 2, ["--steps", "--guidance-scale"]),
        ("dreamXL_v2Lightning", "DDIM", ("--steps", 4), 0, ["--guidance-scale"]),
        ("Hyper-SDXL", "DDIM", ("--guidance-scale", 0), 2, ["--steps"]),
        ("mine", "LCM", (), 2, ["--steps", "--guidance-scale"]),
        ("sdxl-turbo", "DDIM", ("--steps", 50, "--guidance-scale", 7.5), 0, []),
        ("hyperrealism", "EulerDiscrete", (), 0, []),
    ],
)
def test_a_distilled_model_is_refused_full_length_steps_and_warned_of_guidance(
    cli, name, scheduler, given, expected, named, tmp_path
):
    model, kind = copy_of("sd", tmp_path).rename(tmp_path / name), f"{scheduler}Scheduler"
    edit_json(model / "model_index.json", scheduler=["diffusers", kind])
    spacing = {"_class_name": kind, "timestep_spacing": "leading"}
    edit_json(model / "scheduler" / "scheduler_config.json", **spacing)
    size = ("--height", 16, "--width", 16)
    status, _, error = cli(*compare_arguments(model, tmp_path / "o", *size, *given, preset="paper"))
    assert status == expected
    assert [flag for flag in ("--steps", "--guidance-scale") if flag in error] == named


@pytest.mark.slow
def test_a_run_keeps_the_sampling_that_it_began_with(cli, plain, tmp_path):
    def compare(*flags):
        return cli(*compare_arguments(plain / "dev", tmp_path, *flags))

    assert compare(*SIZE, "--steps", 1, "--guidance-scale", 9, "--true-cfg-scale", 4)[0] == 0
    before = stored.settings(tmp_path, "image")
    assert (before["height"], before["steps"], before["guidance_scale"]) == (32, 1, 9)
    assert compare("--seed", 1)[0] == 0 == compare("--true-cfg-scale", 4)[0]
    assert [image.shape for image in stored.images(tmp_path).values()] == [(32, 32, 3)] * 2
    for flags, name in ((("--steps", 7), "steps"), (("--negative-prompt", "x"), "negative")):
        status, _, error = compare("--true-cfg-scale", 4, *flags)
        assert status == 2 and name in error
    assert stored.settings(tmp_path, "image") == before
