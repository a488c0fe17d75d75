"""What a model computed from an image or a text, kept so that it is computed once."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.label_files import relative
from fairbench.store.files import digest, write_atomic, write_json
from fairbench.store.manifest import check_version
from fairbench.store.text import read_json

FORMAT = 1

Item = TypeVar("Item")


class ArrayCache:
    """Arrays keyed by their input's content: a safetensors file for each batch, never changed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.arrays: dict[str, np.ndarray] = {}
        for path in sorted(folder.glob("*.safetensors")):
            try:
                self.arrays.update(load_file(path))
            except SafetensorError:
                note(f"{path} is damaged. Delete it; fairbench judge computes its part again.")

    @classmethod
    def of(cls, root: Path, kind: str, settings: Mapping[str, Any]) -> "ArrayCache":
        """`settings` is all that decides the arrays, so other weights get another folder."""
        return cls(root / f"{kind}-{digest([FORMAT, settings])}")

    def get(
        self, items: Mapping[str, Item], compute: Callable[[list[Item]], Iterable[np.ndarray]]
    ) -> dict[str, np.ndarray]:
        """An array for each key, calling `compute` only on the items that have none yet."""
        if missing := [key for key in items if key not in self.arrays]:
            computed = map(np.ascontiguousarray, compute([items[key] for key in missing]))
            new = dict(zip(missing, computed, strict=True))
            write_atomic(self.folder / f"{digest(missing)}.safetensors", save(new))
            self.arrays.update(new)
        return {key: self.arrays[key] for key in items}


def text_key(text: str) -> str:
    return f"text-{digest(text)}"


@dataclass(frozen=True)
class Alignment:
    """Unit CLIP vectors: of whole images, by their `image` cell, and of the original prompts.

    Blank images have none. `model` has the CLIP's "model", "revision" and "miniature"; vectors
    from different models must not be compared.
    """

    images: Mapping[str, np.ndarray]
    prompts: Mapping[str, np.ndarray]
    model: Mapping[str, Any]


def _index_file(label_file: Path) -> Path:
    return label_file.with_suffix(".alignment.json")


def write_alignment(
    label_file: Path,
    cache: ArrayCache,
    images: Mapping[str, str],
    prompts: Sequence[str],
    model: Mapping[str, Any],
) -> None:
    """`images` maps each `image` cell to its key in the cache."""
    folder = relative(cache.folder, label_file)
    index = {"model": model, "vectors": folder, "images": images, "prompts": prompts}
    write_json(_index_file(label_file), {"format": FORMAT, **index})


def read_alignment_index(label_file: Path) -> dict[str, Any]:
    path = _index_file(label_file)
    if not path.is_file():
        return {}
    index = read_json(path)
    check_version(index, FORMAT, path)
    return index


def drop_stale_alignment(
    label_file: Path, images: Mapping[str, str], prompts: Sequence[str]
) -> None:
    """Embeddings of other images than the table's would give a wrong clip_t without a sign."""
    index = read_alignment_index(label_file)
    if (index.get("images"), index.get("prompts")) != (images, prompts):
        _index_file(label_file).unlink(missing_ok=True)


def load_alignment(label_file: Path) -> Alignment | None:
    """What `judge` stored beside a label table for clip_t and image_similarity, if anything."""
    path = _index_file(label_file)
    if not (index := read_alignment_index(label_file)):
        return None
    try:
        arrays = ArrayCache(path.parent / index["vectors"]).arrays
        images, model = dict(index["images"]), index["model"]
        prompts = {text: text_key(text) for text in index["prompts"]}
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged. Delete it, and run fairbench judge again.") from error
    if not all(key in arrays for key in [*images.values(), *prompts.values()]):
        note(f"Embeddings for {label_file} are missing. Run fairbench judge again to get clip_t.")
        return None
    return Alignment(
        images={name: arrays[key] for name, key in images.items()},
        prompts={text: arrays[key] for text, key in prompts.items()},
        model=model,
    )
