"""What a checkpoint samples with, what has an effect on it, and what a stored run keeps."""

import json
import re
from dataclasses import asdict

import diffusers
import pytest
import torch
import transformers
from image_models import copy_of, edit_json, gap, rig, stock, stock_image

from fairbench.errors import InputError
from fairbench.generation.settings import ImageOptions, open_generator
from fairbench.models.devices import Runtime
from fairbench.models.families import Sampling
from fairbench.models.image_model import open_image_model
from fairbench.store.run import writing

VAE = {"block_out_channels": [1, 1, 1, 1]}


def options(model, given):
    return ImageOptions(str(model), sampling=Sampling(**given), runtime=Runtime(device="cpu"))


def configs_only(folder, kind, **configs):
    for name, config in {"vae": VAE, **configs}.items():
        (folder / name).mkdir(parents=True)
        file = "scheduler_config.json" if name == "scheduler" else "config.json"
        (folder / name / file).write_text(json.dumps(config))
    parts = {name: ["diffusers", "Any"] for name in ("vae", *configs)}
    index = {"_class_name": kind, **parts}
    (folder / "model_index.json").write_text(json.dumps(index))
    return open_image_model(str(folder))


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
    pipe, model = stock(plain / name), open_image_model(str(plain / name))
    small = {"prompt": "a nurse", "height": 32, "width": 32, "max_sequence_length": 16, **base}
    assert (gap(stock_image(pipe, **small), stock_image(pipe, **small, **option)) > 0) == effective
    capsys.readouterr()
    ((key, value),) = option.items()
    assert (getattr(model.sampling(**base, **option), key) == value) == effective
    assert ("has no effect" in capsys.readouterr().err) != effective


@pytest.mark.parametrize(
    ("kind", "configs", "line", "negative"),
    [
        ("StableDiffusionXLPipeline", {"unet": {"sample_size": 64}}, "512 x 512 px, 50", True),
        ("StableDiffusionXLPipeline", {"unet": {"time_cond_proj_dim": 8}}, "guidance 5", False),
        ("StableDiffusion3Pipeline", {"transformer": {"sample_size": 128}}, "1024 px, 28", True),
        ("ChromaPipeline", {"transformer": {}}, "1024 x 1024 px, 35 step(s), guidance 5.", True),
        ("ZImagePipeline", {"transformer": {}}, "1024 x 1024 px, 50 step(s), guidance 5.", True),
        ("FluxPipeline", {"transformer": {}}, "1024 x 1024 px, 28 step(s), no guidance.", False),
        ("SanaPipeline", {"transformer": {"sample_size": 64}}, "512 x 512 px, 20", True),
    ],
)
def test_the_sampling_follows_the_checkpoints_configs(kind, configs, line, negative, tmp_path):
    model = configs_only(tmp_path, kind, **configs)
    sampling = model.sampling(negative_prompt="a bus")
    assert line in model.rules.describe(sampling)
    assert (sampling.negative_prompt == "a bus") == negative


@pytest.mark.parametrize(
    ("name", "scheduler", "given", "warning"),
    [
        ("sdxl-turbo", {}, {}, "name.*--steps 50 and --guidance-scale 5.0"),
        ("dreamXL_v2Lightning", {}, {"steps": 4}, "default --guidance-scale 5.0"),
        ("Hyper-SDXL", {}, {"guidance_scale": 0.0}, r"default --steps 50\."),
        ("mine", {"_class_name": "LCMScheduler"}, {}, "scheduler"),
        ("sdxl-turbo", {}, {"steps": 50, "guidance_scale": 5.0}, None),
        ("hyperrealism", {"_class_name": "EulerDiscreteScheduler"}, {}, None),
    ],
)
def test_a_distilled_model_is_refused_full_length_steps_and_warned_of_guidance(
    name, scheduler, given, warning, tmp_path, capsys
):
    configs_only(tmp_path / name, "StableDiffusionXLPipeline", unet={}, scheduler=scheduler)
    if warning and "steps" not in given:
        with pytest.raises(InputError, match=warning):
            open_generator(options(tmp_path / name, given), tmp_path / "run")
        return
    open_generator(options(tmp_path / name, given), tmp_path / "run")
    printed = capsys.readouterr().err
    assert "Sampling: " in printed
    assert re.search(f"Warning.*{warning}", printed) if warning else "Warning" not in printed


def resume(model, folder, stored, **given):
    """Open a run that holds images made with the `stored` sampling, as a command would."""
    found = open_image_model(str(model))
    settings = {**found.source.settings(), "family": found.family.name, **asdict(stored)}
    with writing(folder) as run:
        run.require("image", settings)
        generator = open_generator(options(model, given), folder)
        run.require("image", generator.settings())
    return generator.sampling


def test_a_released_run_keeps_its_sampling(plain, tmp_path):
    sana = copy_of("sana", tmp_path)
    edit_json(sana / "transformer" / "config.json", sample_size=16)
    assert open_image_model(str(sana)).sampling().height == 512
    blurry = "low quality, worst quality, blurry, ugly, distorted"
    runs = [
        (sana, Sampling(1024, 1024, 20, 5.0, None, blurry), {}),
        (plain / "dev", Sampling(None, None, 28, 3.5, 4.0), {"true_cfg_scale": 4.0}),
        (plain / "fast", Sampling(None, None, 4, 0.0, 1.0), {"steps": 4, "guidance_scale": 0.0}),
        (plain / "z", Sampling(None, None, 50, 1.0), {"guidance_scale": 1, "negative_prompt": "x"}),
    ]
    for model, stored, given in runs:
        folder = tmp_path / f"run-{model.name}"
        assert resume(model, folder, stored, **given) == stored
        assert resume(model, folder, stored) == stored
        with pytest.raises(InputError, match="steps was"):
            resume(model, folder, stored, steps=7)
    with pytest.raises(InputError, match="negative_prompt was null"):
        resume(plain / "dev", tmp_path / "run-dev", runs[1][1], negative_prompt="x")
