"""What a model computed from an image or a text, kept so that it is computed once."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from fairbench.console import note
from fairbench.store.files import digest, write_atomic
from fairbench.store.migration import CONTENT_HASH

# Part of every cache folder's name: another value would orphan the stored caches.
_KEY_VERSION = 1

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
        """The cache of one model.

        `settings` is all that decides the arrays, so other weights get another folder.
        """
        named = {key: value for key, value in settings.items() if key != CONTENT_HASH}
        return cls(root / f"{kind}-{digest([_KEY_VERSION, named])}")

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
