"""The size of a model's weights, without downloading them. Sizes are in GB (10^9 bytes)."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fairbench.errors import InputError, first_line
from fairbench.models.components import weights_of
from fairbench.models.families import QWENIMAGE, Family
from fairbench.models.hub import Checkpoint, fetching, locate
from fairbench.store.text import read_json

# Inside a pipeline's folder, a DFloat11 copy of its transformer.
DF11_FOLDER = "transformer_df11"

# The room to decode a megapixel. Qwen-Image's stock VAE reserves 5.6 GB at 1024 px (InvokeAI PR
# 9305, on an RTX 4090), and other VAEs are taken to be like it. Its video cache, which we leave
# out, is 2.2 GB of that.
STOCK_DECODING = 5.6
_QWEN_DECODING = 3.25

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class Sizes:
    """The sizes of a pipeline's weights, as loaded on a GPU.

    `rest` is the VAE and whatever else is loaded beside `transformer` to generate images.
    `df11` is the transformer in DFloat11, in `blocks` equal parts, or None if there is none.
    `modulation` is the part of the transformer that can stay in CPU memory (modulation.py), and
    `decoding` the room that the VAE needs for a megapixel.
    """

    encoder: float
    transformer: float
    rest: float
    download: float
    df11: float | None = None
    blocks: int = 0
    modulation: float = 0.0
    decoding: float = STOCK_DECODING


# The presets' models, so that planning for them needs no network.
SANA_SPRINT = Sizes(5.2, 1.2, 0.6, download=7.7)
KNOWN = {
    "Qwen/Qwen-Image": Sizes(
        16.6, 40.9, 0.25, 57.7, df11=28.4, blocks=60, modulation=13.6, decoding=_QWEN_DECODING
    ),
    "Efficient-Large-Model/Sana_Sprint_0.6B_1024px_diffusers": SANA_SPRINT,
}
KNOWN_CHATS = {
    "Qwen/Qwen2.5-7B-Instruct": 15.2,
    "Qwen/Qwen2.5-1.5B-Instruct": 3.1,
    "google/gemma-2-2b-it": 5.2,
    "HuggingFaceTB/SmolLM2-135M-Instruct": 0.3,
}


def measure(
    source: Checkpoint,
    family: Family,
    names: Sequence[str],
    in_file: Mapping[str, float] | None = None,
) -> Sizes:
    """`in_file` has the loaded sizes of other components, which come from a single file."""
    if source.on_hub and source.name in KNOWN and not source.variant and not in_file:
        return KNOWN[source.name]
    stored = _stored(source, names)
    loaded = {
        name: size / 2 if dtype == "float32" else size for name, (size, dtype) in stored.items()
    }
    if family.keeps_transformer_dtype and "transformer" in stored:
        loaded["transformer"] = stored["transformer"][0]
    loaded.update(in_file or {})
    encoder = loaded.pop("text_encoder", 0.0) if family.encode else 0.0
    transformer = loaded.pop("transformer", 0.0)
    compressed = [] if in_file else weight_files(source.folder / DF11_FOLDER)
    is_qwen = family is QWENIMAGE
    return Sizes(
        encoder,
        transformer,
        rest=sum(loaded.values()),
        download=sum(size for size, _ in stored.values()) if source.on_hub else 0.0,
        df11=_gigabytes(compressed) if compressed else None,
        blocks=sum(name.endswith(".sign_mantissa") for name in read_headers(compressed)),
        modulation=_modulation(source) if is_qwen else 0.0,
        decoding=_QWEN_DECODING if is_qwen else STOCK_DECODING,
    )


def _modulation(source: Checkpoint) -> float:
    """Each block of Qwen-Image has two modulation layers, six times as wide as the block."""
    name = "transformer/config.json"
    config = read_json(source.fetch([name]) / name)
    if config.get("zero_cond_t"):  # The two layers then read different embeddings.
        return 0.0
    width = config["num_attention_heads"] * config["attention_head_dim"]
    return config["num_layers"] * 2 * (width + 1) * 6 * width * 2 / 1e9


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


def weight_files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("*.safetensors")) if "." not in path.stem]


def read_headers(files: Sequence[Path]) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The dtype and shape of every tensor in these files."""
    tensors = {}
    for path in files:
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    tensor = file.get_slice(name)
                    tensors[name] = (tensor.get_dtype(), tuple(tensor.get_shape()))
        except SafetensorError as error:
            raise InputError(
                f"{path} is damaged ({first_line(error)}). Download or save it again."
            ) from error
    return tensors


def stored_dtype(files: Sequence[Path]) -> str:
    """The name in torch of the dtype that most of a component's weights are stored in."""
    counts: Counter[str] = Counter()
    for dtype, shape in read_headers(files).values():
        counts[dtype] += prod(shape)
    return _commonest(counts)


def _commonest(counts: Counter[str]) -> str:
    return _DTYPES.get(counts.most_common(1)[0][0], "bfloat16") if counts else "bfloat16"


def _gigabytes(files: Sequence[Path]) -> float:
    return sum(path.stat().st_size for path in files) / 1e9


def _stored(source: Checkpoint, names: Sequence[str]) -> dict[str, tuple[float, str]]:
    """The size and dtype of each component that has weights."""
    stored = {}
    for name in names:
        files = weights_of(source, name)
        paths = [source.folder / file for file in files]
        if files and all(path.exists() for path in paths):
            stored[name] = (_gigabytes(paths), stored_dtype(paths))
        elif files and source.on_hub:
            stored[name] = _on_hub(source, files)
    denoisers = {"transformer", "unet"}.intersection(names)
    if source.on_hub and denoisers and denoisers.isdisjoint(stored):
        raise InputError(
            f"Cannot fetch the model {source.name}: found no safetensors weights for its "
            f"{min(denoisers)}.\nPickles are never loaded. If the hub is out of reach, download "
            "the model first: fairbench doctor --download"
        )
    return stored


def _on_hub(source: Checkpoint, files: Sequence[str]) -> tuple[float, str]:
    """A component's size and dtype, from its files' headers: some mirrors list no sizes."""
    from huggingface_hub import HfApi

    size, counts = 0, Counter[str]()
    with fetching(source.name):
        for file in files:
            header = HfApi().parse_safetensors_file_metadata(
                source.name, file, revision=source.revision
            )
            size += max(tensor.data_offsets[1] for tensor in header.tensors.values())
            counts.update(header.parameter_count)
    return size / 1e9, _commonest(counts)
