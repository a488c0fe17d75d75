"""Encoded texts, kept on disk between the encoder and the denoisers so that memory stays flat."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fairbench.store.files import digest, write_atomic

if TYPE_CHECKING:
    from torch import Tensor


class Text(NamedTuple):
    text: str
    system_prompt: str | None
    negative: bool = False


class Spool:
    """`settings` keeps what one model encoded from being served to another."""

    def __init__(self, folder: Path, settings: Any) -> None:
        self._root = folder
        self._folder = folder / digest(settings)

    def __contains__(self, text: Text) -> bool:
        return self._path(text).exists()

    def put(self, text: Text, encoded: dict[str, "Tensor"]) -> None:
        from safetensors.torch import save

        tensors = {name: tensor.contiguous() for name, tensor in encoded.items()}
        write_atomic(self._path(text), save(tensors))

    def get(self, text: Text) -> dict[str, "Tensor"]:
        from safetensors.torch import load

        return load(self._path(text).read_bytes())

    def clear(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)

    def _path(self, text: Text) -> Path:
        return self._folder / f"{digest(text)}.safetensors"
