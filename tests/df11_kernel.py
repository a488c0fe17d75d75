"""The real dfloat11 package with a stand-in for its CUDA kernel, and compressing a miniature."""

import ctypes
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import diffusers
import pytest
import torch
from safetensors.torch import load_file

from fairbench.images import df11
from fairbench.images.sizes import DF11_FOLDER

# Each block's weights, by its signs and mantissas.
_ORIGINALS = {}


def bf16_transformer(folder):
    kind = diffusers.QwenImageTransformer2DModel
    return kind.from_pretrained(folder / "transformer", dtype=torch.bfloat16)


def linear_layers(block):
    return {name: m for name, m in block.named_modules() if isinstance(m, torch.nn.Linear)}


def compress(package, folder, **options):
    transformer = bf16_transformer(folder)
    patterns = {r"transformer_blocks\.\d+": list(linear_layers(transformer.transformer_blocks[0]))}
    package.compress_model(transformer, patterns, str(folder / DF11_FOLDER), **options)
    return folder


def forget_package():
    for name in [name for name in sys.modules if name.partition(".")[0] == "dfloat11"]:
        del sys.modules[name]


def import_with_stand_in():
    """The package, with a kernel that looks up the blocks that `remember` has seen."""

    def decode(grid, block, shared_mem, args):
        weights = _ORIGINALS[ctypes.string_at(args[2], args[8])]
        ctypes.memmove(args[5], weights.data_ptr(), weights.nbytes)

    def raw_module(path):
        assert ".entry decode" in Path(path).read_text()
        return SimpleNamespace(get_function=lambda name: decode)

    cuda = SimpleNamespace(Device=lambda index: nullcontext())
    forget_package()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", SimpleNamespace(RawModule=raw_module, cuda=cuda))
        return df11.import_package("cpu")


def remember(folder):
    stored = load_file(folder / DF11_FOLDER / "model.safetensors")
    for number, block in enumerate(bf16_transformer(folder).transformer_blocks):
        key = stored[f"transformer_blocks.{number}.sign_mantissa"].numpy().tobytes()
        _ORIGINALS[key] = torch.cat([m.weight.flatten() for m in linear_layers(block).values()])
