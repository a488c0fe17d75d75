"""Qwen-Image with its modulation layers kept aside and no video cache, against stock diffusers."""

import diffusers
import pytest
import torch
from image_models import SMALL, gap, pixels, rig, stock_image, visibly_differ
from loras import RANK, lora_tensors
from safetensors.torch import save_file

from fairbench.images import sizes
from fairbench.images.families import QWENIMAGE
from fairbench.images.lora import locate_lora
from fairbench.images.placement import Plan
from fairbench.models.devices import Runtime
from fairbench.models.hub import Checkpoint

NEGATIVE = QWENIMAGE.defaults.negative_prompt


def modulation_lora(folder, path):
    """It adapts the modulation layers too, as published LoRAs for Qwen-Image do."""
    tensors, generator = lora_tensors(folder), torch.Generator().manual_seed(1)
    for layer in ("0.img_mod.1", "1.txt_mod.1"):
        for factor, shape in (("A", (RANK, 32)), ("B", (6 * 32, RANK))):
            name = f"transformer.transformer_blocks.{layer}.lora_{factor}.weight"
            tensors[name] = torch.randn(shape, generator=generator)
    save_file(tensors, path)
    return path


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("with_lora", [False, True])
def test_it_equals_the_stock_pipeline_in_bf16(device, with_lora, tmp_path, monkeypatch):
    model = rig("qwenimage").model
    monkeypatch.setattr(Runtime, "dtype", torch.bfloat16)
    stock = diffusers.DiffusionPipeline.from_pretrained(model.source.folder, dtype=torch.bfloat16)
    stock.to(device).set_progress_bar_config(disable=True)
    if with_lora:
        plain = stock_image(stock, prompt="a nurse", negative_prompt=NEGATIVE)
        lora = modulation_lora(model.source.folder, tmp_path / "lora.safetensors")
        stock.load_lora_weights(lora)
        assert visibly_differ(plain, stock_image(stock, prompt="a nurse", negative_prompt=NEGATIVE))
        model = model.with_loras([locate_lora(str(lora))])
    encoder = model.load_encoder(device)
    denoiser = model.load_denoiser(device, Plan("single", modulation_on_cpu=(device,)))
    assert not [name for name, _ in denoiser.pipe.transformer.named_parameters() if "_mod" in name]

    # The second image is made from remembered outputs, and the third has other timesteps.
    for prompt, steps in (("a nurse", 3), ("a pilot", 3), ("a nurse", 2)):
        rows = [encoder.encode([(text, None)]) for text in (prompt, NEGATIVE)]
        (ours,) = denoiser.generate(*rows, [0], model.sampling(**SMALL | {"steps": steps}))
        theirs = stock_image(
            stock, prompt=prompt, negative_prompt=NEGATIVE, num_inference_steps=steps
        )
        assert not ours.blank and gap(pixels(ours.image), theirs) == 0


def test_each_layer_runs_once_for_a_timestep(monkeypatch):
    runs, call = [], torch.func.functional_call
    monkeypatch.setattr(torch.func, "functional_call", lambda *a: runs.append(a) or call(*a))
    qwen = rig("qwenimage")
    denoiser = qwen.model.load_denoiser("cpu", Plan("single", modulation_on_cpu=("cpu",)))
    rows, sampling = qwen.encoder.encode([("a nurse", None)]) * 2, qwen.model.sampling(**SMALL)
    ours = [denoiser.generate(rows, rows, [seed, 9], sampling) for seed in range(3)]
    assert len(runs) == 2 * 2 * SMALL["steps"]  # Two blocks of two layers.
    assert ours[2] == qwen.denoiser.generate(rows, rows, [2, 9], sampling)


def test_any_qwen_image_checkpoint_is_sized_from_its_config(reference):
    source = Checkpoint("tuned", "1", reference / "qwen-image", on_hub=False)
    measured = sizes.measure(source, QWENIMAGE, [])
    assert round(measured.modulation, 1) == sizes.KNOWN["Qwen/Qwen-Image"].modulation
