"""Sentence embeddings by mean pooling, as the sentence-transformers MiniLM models define them."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fairbench.models.devices import CPU
from fairbench.models.hub import Checkpoint, Revisions, load_transformers, loading, locate

if TYPE_CHECKING:
    import numpy as np

_BATCH = 64


class SentenceEncoder:
    """A sentence embedding model that loads on first use.

    It stays on the CPU: it is small, and other models need the GPUs.
    """

    def __init__(self, name: str, revisions: Revisions = ()) -> None:
        self.name = name
        self._revisions = revisions

    def settings(self) -> dict[str, Any]:
        return self._source.settings()

    def fetch(self) -> Path:
        return self._source.fetch(["*.json", "*.txt", "*.model", "*.safetensors"], ["*/*"])

    def embed(self, texts: Sequence[str]) -> "np.ndarray":
        """A unit row for each text."""
        import torch

        model, tokenizer = self._loaded
        rows = []
        for start in range(0, len(texts), _BATCH):
            batch = list(texts[start : start + _BATCH])
            inputs = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
            with torch.inference_mode():
                states = model(**inputs).last_hidden_state
            rows.append((states * inputs["attention_mask"][..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(rows).float()).numpy()

    @cached_property
    def _source(self) -> Checkpoint:
        return locate(self.name, revisions=self._revisions)

    @cached_property
    def _loaded(self) -> list[Any]:
        from transformers import AutoModel, AutoTokenizer

        folder = self.fetch()
        hint = "Name a sentence-transformers model with safetensors weights and no remote code."
        with loading(self.name, hint):
            return load_transformers(
                folder, CPU, lambda _: (AutoModel, AutoTokenizer), unused="pooler", dtype="auto"
            )
