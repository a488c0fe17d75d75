"""The size of a model's weights, without downloading them. Sizes are in GB (10^9 bytes)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

from fairbench.errors import InputError
from fairbench.images.components import weights_of
from fairbench.images.families import QWENIMAGE, Family
from fairbench.models.hub import Checkpoint, fetching
from fairbench.models.tensors import read_headers, weight_files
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
