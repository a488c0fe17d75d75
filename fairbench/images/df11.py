"""Loading a transformer compressed by DFloat11 (lossless, 70% of bf16), and checking the load.

The dfloat11 package skips what it cannot find or match, leaving uninitialised weights behind.
"""

import importlib
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

from safetensors import safe_open

from fairbench.errors import InputError, first_line
from fairbench.images.sizes import DF11_FOLDER
from fairbench.models.hub import (
    Checkpoint,
    loading_pipeline,
    locate,
)
from fairbench.models.tensors import read_headers, weight_files
from fairbench.store.text import read_json

# Each holds the weights of exactly one checkpoint.
PUBLISHED = {"Qwen/Qwen-Image": "DFloat11/Qwen-Image-DF11"}
_PARTS = ("luts", "encoded_exponent", "sign_mantissa", "output_positions", "gaps")

_LOCKS: dict[str, threading.Lock] = {}


def lock(device: str) -> threading.Lock:
    """The device's lock: all its models decompress into one buffer, so they must take turns."""
    return _LOCKS.setdefault(device, threading.Lock())


def extra(cuda: str | None) -> str:
    """The extra whose CuPy matches a torch built for this version of CUDA."""
    return "df11-cuda12" if cuda and cuda.startswith("12.") else "df11"


def import_package(device: str) -> Any:
    import torch

    try:
        # The import loads a CUDA kernel, onto the current device.
        with torch.cuda.device(device) if device != "cpu" else nullcontext(), _pkg_resources():
            return importlib.import_module("dfloat11")
    except Exception as error:  # CuPy reports a missing or old driver in classes of its own.
        raise InputError(
            f"The plan needs DFloat11, which does not load: {first_line(error)}\n"
            "It needs a driver for CUDA 12.2 or later and, in the fairbench-t2i checkout: "
            f"pip install '.[{extra(torch.version.cuda)}]'"
        ) from error


@contextmanager
def _pkg_resources() -> Iterator[None]:
    """Stand in for the module that setuptools 82 removed: dfloat11 finds its kernel with it."""
    if "pkg_resources" in sys.modules:
        yield
        return

    def resource_filename(package: str, name: str) -> str:
        return str(Path(sys.modules[package].__path__[0]) / name)

    module = sys.modules["pkg_resources"] = ModuleType("pkg_resources")
    vars(module)["resource_filename"] = resource_filename
    try:
        yield
    finally:
        del sys.modules["pkg_resources"]


def load(source: Checkpoint, device: str, offloaded_blocks: int = 0) -> Any:
    """The pipeline's transformer, from DFloat11 weights. Its bf16 weights are not downloaded."""
    package = import_package(device)
    folder = fetch(source)
    original = source.fetch(["transformer/config.json"]) / "transformer"
    with loading_pipeline(source.name):
        transformer = _empty_transformer(original)
        blocks = _check_complete(folder, transformer)
        _check_same_checkpoint(folder, original)
        package.DFloat11Model.from_pretrained(
            str(folder),
            device=device,
            bfloat16_model=transformer,
            cpu_offload=offloaded_blocks > 0,
            cpu_offload_blocks=offloaded_blocks or None,
            pin_memory=device != "cpu",
        )
    for name in blocks:
        block = transformer.get_submodule(name)
        held = {*dict(block.named_buffers()), *getattr(block, "offloaded_tensors", ())}
        if not held.issuperset(_PARTS):
            raise _unusable(folder, f"dfloat11 loaded no data into {name}")
    return transformer


def fetch(source: Checkpoint) -> Path:
    """Find or download the weights. dfloat11 would download into the working directory."""
    if (source.folder / DF11_FOLDER).is_dir():
        return source.folder / DF11_FOLDER
    if not source.on_hub or source.name not in PUBLISHED:
        raise InputError(f"{source.name} has no DFloat11 weights. Use --df11 off.")
    return locate(PUBLISHED[source.name]).fetch(["config.json", "*.safetensors"])


def _empty_transformer(folder: Path) -> Any:
    import diffusers
    import torch
    from diffusers.models.modeling_utils import no_init_weights

    config = read_json(folder / "config.json")
    # Built in bf16 and never written to, the weights that get replaced take up no real memory.
    # The meta device would not do: dfloat11 copies into the others, which there does nothing.
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with no_init_weights():
            return getattr(diffusers, config["_class_name"]).from_config(config).eval()
    finally:
        torch.set_default_dtype(previous)


def _check_complete(folder: Path, transformer: Any) -> list[str]:
    """Require the files to hold every weight, plain or compressed. Returns the blocks' names."""
    config = read_json(folder / "config.json").get("dfloat11_config")
    if not config:
        raise _unusable(folder, "its config.json has no dfloat11_config")
    stored = {name: shape for name, (_, shape) in read_headers(_files(folder)).items()}
    wanted = {name: tuple(tensor.shape) for name, tensor in transformer.state_dict().items()}
    blocks = _blocks(transformer, config["pattern_dict"])
    for block, weights in blocks.items():
        count = sum(transformer.get_parameter(name).numel() for name in weights)
        parts = _PARTS if len(weights) == 1 else (*_PARTS, "split_positions")
        if any(f"{block}.{part}" not in stored for part in parts):
            raise _unusable(folder, f"{block} is missing")
        if stored[f"{block}.sign_mantissa"] != (count,):
            raise _unusable(folder, f"{block} has the wrong size")
        for name in weights:
            del wanted[name]
    for name, shape in wanted.items():
        if stored.get(name) != shape:
            raise _unusable(folder, f"{name} is missing or has the wrong shape")
    return list(blocks)


def _blocks(transformer: Any, patterns: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Each compressed module, and the weights that are packed together in it."""
    return {
        name: [f"{name}.{layer}.weight" for layer in layers] or [f"{name}.weight"]
        for pattern, layers in patterns.items()
        for name, _ in transformer.named_modules()
        if re.fullmatch(pattern, name)
    }


def _check_same_checkpoint(folder: Path, original: Path) -> None:
    """Require the uncompressed tensors to equal the bf16 weights, where those are at hand."""
    plain = {name: path for path in _files(folder) for name in read_headers([path])}
    for path in weight_files(original):
        with safe_open(path, "pt") as file:
            for name in plain.keys() & file.keys():
                with safe_open(plain[name], "pt") as other:
                    if not other.get_tensor(name).equal(file.get_tensor(name).bfloat16()):
                        raise _unusable(folder, f"{name} comes from another checkpoint")


def _files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors"))


def _unusable(folder: Path, reason: str) -> InputError:
    return InputError(
        f"The DFloat11 weights in {folder} cannot be used: {reason}.\n"
        "Delete them and fetch or compress them again, or use --df11 off."
    )
