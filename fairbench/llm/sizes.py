"""The size of a language model, without downloading its weights."""

import re
from math import prod
from pathlib import Path

from fairbench.models.hub import fetching, locate
from fairbench.models.tensors import read_headers, weight_files

# The presets' models in GB, so that planning for them needs no network.
KNOWN_CHATS = {
    "Qwen/Qwen2.5-7B-Instruct": 15.2,
    "Qwen/Qwen2.5-1.5B-Instruct": 3.1,
    "google/gemma-2-2b-it": 5.2,
    "HuggingFaceTB/SmolLM2-135M-Instruct": 0.3,
}


def chat_gigabytes(name: str) -> float:
    """A language model's weights in bf16, by hub name or folder."""
    if name in KNOWN_CHATS:
        return KNOWN_CHATS[name]
    source = locate(name)
    if files := weight_files(source.folder):
        return sum(prod(shape) for _, shape in read_headers(files).values()) * 2 / 1e9
    if not source.on_hub:
        return 0.0
    from huggingface_hub import model_info

    with fetching(name):
        counted = model_info(name, revision=source.revision).safetensors
    return counted.total * 2 / 1e9 if counted else 0.0


def chat_parameters(folder: Path) -> int | None:
    """Count an LLM's parameters from its config alone. None if transformers cannot build it."""
    import torch
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        kind = (
            transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        )
        with torch.device("meta"):
            return kind.from_config(config, trust_remote_code=False).num_parameters()
    except Exception:  # Loading the model meets the same fault, and explains it.
        return None


def parameters_in_name(name: str) -> float | None:
    """The parameter count in a name such as Qwen2.5-0.5B or smollm2:135m.

    The largest number counts: "7B-Instruct-1M" ends in a context length.
    """
    sizes = re.findall(r"(?<![a-z\d])(\d+(?:[._]\d+)?)([mb])(?![a-z\d])", name.lower())
    units = {"m": 1e6, "b": 1e9}
    return max((float(n.replace("_", ".")) * units[unit] for n, unit in sizes), default=None)
