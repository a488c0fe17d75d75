"""Loading LoRAs with diffusers' own loader, and checking what it did.

That loader only logs the tensors that it finds no place for, and then generates without them.
"""

import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from diffusers.loaders.lora_base import LORA_ADAPTER_METADATA_KEY
from diffusers.utils import state_dict_utils
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.images.lora import Lora
from fairbench.models.devices import is_out_of_memory
from fairbench.models.hub import quiet_loading
from fairbench.models.tensors import read_headers, require_fit

_PEFT_PREFIX = "base_model.model."
_FACTOR = re.compile(r"\.(lora|lokr)_.*")
_Tensors = dict[str, torch.Tensor]


def load_loras(pipe: Any, loras: Sequence[Lora], model: str) -> None:
    """Add each LoRA at weight 1, or refuse it. `model` is the pipeline's name, for messages."""
    if not hasattr(pipe, "load_lora_weights"):
        raise InputError(
            f"diffusers loads no LoRA into a {type(pipe).__name__}.\n"
            f"Merge {loras[0].name} into {model}, and name the result as the model."
        )
    # The names that diffusers gives to adapters that have none.
    adapters = [f"default_{number}" for number in range(len(loras))]
    with quiet_loading(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for lora, adapter in zip(loras, adapters, strict=True):
            lora.require_unchanged()
            _load(pipe, lora, adapter)
        if len(loras) > 1:
            # Loading an adapter switches the earlier ones off.
            pipe.set_adapters(adapters, [1.0] * len(adapters))
    for part in _parts(pipe).values():
        part.eval()  # An adapter's config may bring the dropout that it was trained with.


def _parts(pipe: Any) -> dict[str, torch.nn.Module]:
    """The components that this pipeline loads LoRAs into."""
    parts = {name: getattr(pipe, name, None) for name in pipe._lora_loadable_modules}
    return {name: part for name, part in parts.items() if part is not None}


def _load(pipe: Any, lora: Lora, adapter: str) -> None:
    name, stored = f"The LoRA {lora.name}", list(read_headers([lora.path]))
    layers = [
        f"{part}.{layer}.lora_A.weight"
        for part, model in _parts(pipe).items()
        for layer, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
    ]
    try:
        with _as_diffusers(pipe, lora) as path:
            file = {"weight_name": path.name, "use_safetensors": True, "local_files_only": True}
            tensors = _read(pipe, path.parent, file)
            pipe.load_lora_weights(str(path.parent), adapter_name=adapter, **file)
    except Exception as error:  # The converters raise whatever an unknown name leads them to.
        if not is_out_of_memory(error):
            require_fit(name, layers, unused=stored, cause=" ".join(str(error).split())[:300])
        raise
    added = {
        f"{part}.{key}".replace(f".{adapter}", "").replace(".text_model.", ".")
        for part, model in _parts(pipe).items()
        for key, _ in model.named_parameters()
        if adapter in key.split(".")
    }
    # peft keeps a DoRA's magnitudes in a module of their own.
    used = {key for key in tensors if key in added or f"{key}.weight" in added}
    # What diffusers drops while it renames is no longer in `tensors`. An alpha has no dimension.
    unused = [key for key in stored if key.endswith((".dora_scale", ".diff", ".diff_b"))]
    unused += [key for key in tensors.keys() - used if tensors[key].ndim]
    missing = [key for key in added if not {key, key.removesuffix(".weight")} & used]
    require_fit(name, layers, unused=unused if used else stored, missing=missing)
    ups = [tensors[key] for key in used if ".lora_B." in key]
    if ups and not any(up.any() for up in ups):
        note(f"Warning: the LoRA {lora.name} is untrained: every lora_B is all zero.")


def _read(pipe: Any, folder: Path, file: Mapping[str, Any]) -> _Tensors:
    """A LoRA's tensors as diffusers reads them, named COMPONENT.LAYER.lora_A.weight and so on."""
    # Stable Diffusion XL finds kohya's blocks by the UNet's config.
    xl = {"unet_config": pipe.unet.config} if {"unet", "text_encoder_2"} <= {*_parts(pipe)} else {}
    read = pipe.lora_state_dict(str(folder), **file, **xl)
    read = read[0] if isinstance(read, tuple) else read
    encoders = tuple(f"{name}." for name in _parts(pipe) if name.startswith("text_encoder"))
    text = {key: tensor for key, tensor in read.items() if key.startswith(encoders)}
    rest = {key: tensor for key, tensor in read.items() if key not in text}
    if text:
        text = state_dict_utils.convert_state_dict_to_diffusers(text)
        text = state_dict_utils.convert_state_dict_to_peft(text)
    tensors = text | state_dict_utils.convert_unet_state_dict_to_peft(rest)
    return {key.replace(".text_model.", "."): tensor for key, tensor in tensors.items()}


def _submodule(part: Any, name: str) -> Any:
    # transformers 5 took the level `text_model` out of some of CLIP's classes.
    name = name.removeprefix("text_model.")
    for path in (name, f"text_model.{name}"):
        try:
            return part.get_submodule(path)
        except AttributeError:
            continue
    return None


@contextmanager
def _as_diffusers(pipe: Any, lora: Lora) -> Iterator[Path]:
    """The LoRA's file or, for one component's adapter, a copy in the format of a pipeline's."""
    with safe_open(lora.path, "pt") as file:
        metadata = json.loads((file.metadata() or {}).get(LORA_ADAPTER_METADATA_KEY, "{}"))
    # A component's `save_lora_adapter` writes its config there, with no component's name.
    config = lora.config or (metadata if "lora_alpha" in metadata else None)
    if config is None:
        yield lora.path
        return
    tensors = {key.removeprefix(_PEFT_PREFIX): value for key, value in load_file(lora.path).items()}
    layers = sorted({_FACTOR.sub("", key) for key in tensors if _FACTOR.search(key)})
    matches = {
        name: sum(_submodule(part, layer) is not None for layer in layers)
        for name, part in _parts(pipe).items()
    }
    name = max(matches, key=matches.__getitem__)
    if name.startswith("text_encoder"):
        layers = [layer.removeprefix("text_model.") for layer in layers]
    bias = any(key.endswith(".lora_B.bias") for key in tensors)
    config = {**config, "target_modules": layers, "lora_bias": bias}
    packed = json.dumps({f"{name}.{key}": value for key, value in config.items()})
    with TemporaryDirectory() as folder:
        path = Path(folder) / "lora.safetensors"
        named = {f"{name}.{key}": tensor for key, tensor in tensors.items()}
        save_file(named, path, {"format": "pt", LORA_ADAPTER_METADATA_KEY: packed})
        yield path
