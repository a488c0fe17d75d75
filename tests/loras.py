"""LoRAs with random weights, which visibly change a miniature's images."""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

RANK = 4
_ATTENTION = re.compile(r"(.+\.(?:to_[qkv]|(?:[qkv]|out)_proj))\.weight")


def lora_tensors(pipeline_folder, *, seed=0, text_encoder=False):
    """Factors for every attention projection, under diffusers' names."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for part in ["unet", "transformer", *["text_encoder"] * text_encoder]:
        files = sorted((Path(pipeline_folder) / part).glob("*.safetensors"))
        shapes = {key: one.shape for file in files for key, one in load_file(file).items()}
        for key, shape in sorted(shapes.items()):
            if match := _ATTENTION.fullmatch(key):
                for factor, size in (("A", (RANK, shape[1])), ("B", (shape[0], RANK))):
                    weight = torch.randn(size, generator=generator) / size[1] ** 0.5
                    tensors[f"{part}.{match[1]}.lora_{factor}.weight"] = weight
    return tensors


def save_lora(pipeline_folder, path, *, seed=0, text_encoder=False) -> Path:
    """Save to a .safetensors file, or into a folder as diffusers does. Returns `path`."""
    path = Path(path)
    file = path if path.suffix == ".safetensors" else path / "pytorch_lora_weights.safetensors"
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file(lora_tensors(pipeline_folder, seed=seed, text_encoder=text_encoder), file)
    return path
