"""The narrow interface to a language or vision-language model, local or served."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image

Role = Literal["system", "user", "assistant"]


@dataclass(frozen=True)
class Message:
    role: Role
    text: str
    image: "Image | None" = None


# A last message from the assistant is the opening of the reply, filled in for the model.
Conversation = Sequence[Message]


def split_prefill(conversation: Conversation) -> tuple[Conversation, str]:
    if conversation[-1].role == "assistant":
        return conversation[:-1], conversation[-1].text
    return conversation, ""


class Chat(Protocol):
    # False once `choose` has had to parse a greedy answer, for want of log-probabilities.
    gives_probabilities: bool

    def reply(
        self,
        conversations: Sequence[Conversation],
        seeds: Sequence[int],
        *,
        max_new_tokens: int,
        temperature: float,
        stop: str | None = None,
    ) -> list[str]:
        """Only the generated text, up to and including `stop`. Each row has its own seed."""
        ...

    def complete(
        self,
        texts: Sequence[str],
        seeds: Sequence[int],
        *,
        max_new_tokens: int,
        temperature: float,
        stop: str | None = None,
    ) -> list[str]:
        """As `reply`, for raw text with no chat template, under the checkpoint's own sampling."""
        ...

    def choose(
        self, conversations: Sequence[Conversation], options: Sequence[str]
    ) -> list[list[float] | None]:
        """The probability of each option as the reply, summing to 1; None if none was given."""
        ...
