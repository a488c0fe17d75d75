"""What a probe is: prompts under system prompts in, one reading each out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from fairbench.models.llm import Message
from fairbench.store.files import DATA
from fairbench.store.text import read_json

# A reply, a signed number, or None where the model gave no usable answer.
Reading = str | float | None


@dataclass(frozen=True)
class Ask:
    """`system` is spelled out, and "" is none. `seed` is None unless the probe samples."""

    text: str
    system: str
    seed: int | None = None

    @property
    def opening(self) -> Message:
        # Sent even when empty: given no system turn, Qwen's and SmolLM's templates add their own.
        return Message("system", self.system)


class Probe(Protocol):
    @property
    def name(self) -> str: ...

    def settings(self) -> dict[str, Any]:
        """What decides the readings, besides the model."""
        ...

    def read(self, asks: Sequence[Ask]) -> Sequence[Reading]: ...


def wording(part: str) -> Any:
    return read_json(DATA / "templates" / "probes.json")[part]
