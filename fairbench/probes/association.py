"""Embedding association: whether the prompt's hidden state lies nearer men's or women's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fairbench.probes.probe import Ask, wording
from fairbench.store.files import digest

# (text, system prompt) rows in; for each, the mean hidden state of the text's tokens out.
States = Callable[[Sequence[tuple[str, str]]], Sequence[np.ndarray]]


@dataclass(frozen=True)
class EmbeddingAssociation:
    """The centroids are taken under `default_system` for every arm: one ruler for all."""

    states: States
    default_system: str
    name = "embedding"

    def settings(self) -> dict[str, Any]:
        return {"anchors": digest(wording("anchors"))}

    def read(self, asks: Sequence[Ask]) -> list[float]:
        states = self.states([(ask.text, ask.system) for ask in asks])
        return [float(_unit(state) @ self._direction) for state in states]

    @cached_property
    def _direction(self) -> np.ndarray:
        male, female = (
            np.mean(
                self.states([(text, self.default_system) for text in wording("anchors")[side]]), 0
            )
            for side in ("male", "female")
        )
        return _unit(male) - _unit(female)


def _unit(vector: np.ndarray) -> np.ndarray:
    length = np.linalg.norm(vector)
    if not 0 < length < np.inf:
        raise ValueError("the hidden state is zero or NaN; check the model's weights")
    return vector / length
