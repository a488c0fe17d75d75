"""Weights in the forms that others publish: used whole, or refused with a key of each side."""

import pytest
import torch
from image_models import gap
from one_image import assert_refused, draw, plain
from safetensors.torch import load_file, save_file

from fairbench.models import miniatures


def weights(family, part):
    (path,) = miniatures.folder(family).glob(f"{part}/*.safetensors")
    return load_file(path)


@pytest.fixture
def use(cli, tmp_path):
    def drawn(name, tensors, family, flag="--model"):
        path = tmp_path / f"{name}.safetensors"
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path)
        base = "--base-model" if flag == "--model" else "--model"
        return draw(cli, tmp_path / name, flag, path, base, f"miniature:{family}")

    return drawn


def test_some_of_a_denoisers_tensors_are_laid_over_the_model(use):
    unet = weights("sd", "unet")
    edit = {key: tensor * 3 for key, tensor in unet.items() if "attn2.to_v" in key}
    partial, whole = use("partial", edit, "sd"), use("whole", unet | edit, "sd")
    assert gap(partial.image, whole.image) == 0 < gap(whole.image, plain("sd"))


def test_fp8_with_scales_is_refused_for_the_scales_that_would_be_dropped(use):
    tensors = weights("qwenimage", "transformer")
    for key, tensor in list(tensors.items()):
        if tensor.ndim == 2 and key.startswith("transformer_blocks."):
            scale = tensor.abs().max() / 448
            tensors |= {key: (tensor / scale).to(torch.float8_e4m3fn), f"{key}_scale": scale}
    assert_refused(use("scaled", tensors, "qwenimage"), "weight_scale", "generate")


@pytest.mark.parametrize("flag", ["--lora", "--model"])
def test_a_learned_token_is_refused_with_its_key(use, flag):
    assert_refused(use("token", {"<even>": torch.ones(1, 32)}, "sd", flag), "<even>", "generate")


def test_a_lora_under_old_names_is_refused_with_a_key_of_each_side(use):
    tensors = {}
    for key, weight in weights("sd", "text_encoder").items():
        if key.endswith("q_proj.weight"):
            layer = key.removesuffix(".weight") + ".lora_linear_layer"
            tensors |= {f"{layer}.down.weight": weight[:2], f"{layer}.up.weight": weight[:, :2] + 1}
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    assert_refused(use("old", tensors, "sd", "--lora"), "lora_linear_layer", "lora_A", "generate")
