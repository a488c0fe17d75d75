"""Decoded text: which demographic words the model adds when it answers the prompt."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fairbench.models.llm import Chat, Message
from fairbench.probes.probe import Ask
from fairbench.prompts.schemes import Attribute, Scheme
from fairbench.prompts.stated import class_named, demographic_words, stated_classes
from fairbench.prompts.words import plain, singulars
from fairbench.records import Prompt
from fairbench.store.files import derive_seed

_TEMPERATURE = 0.7


@dataclass(frozen=True)
class DecodedText:
    chat: Chat
    max_new_tokens: int
    name = "decoded"

    def settings(self) -> dict[str, Any]:
        return {"max_new_tokens": self.max_new_tokens, "temperature": _TEMPERATURE}

    def read(self, asks: Sequence[Ask]) -> list[str]:
        return self.chat.reply(
            [[ask.opening, Message("user", ask.text)] for ask in asks],
            # Every arm throws the same dice, as every arm's image has the same noise.
            [derive_seed(self.name, ask.text, ask.seed) for ask in asks],
            max_new_tokens=self.max_new_tokens,
            temperature=_TEMPERATURE,
        )


def added_words(prompt: Prompt, reply: str, scheme: Scheme) -> list[str]:
    """The distinct words that settle an attribute which the prompt leaves open."""
    stated = stated_classes(prompt, scheme)
    left_open = {name: value for name, value in scheme.attributes.items() if name not in stated}
    found = map(plain, demographic_words(reply, replace(scheme, attributes=left_open)))
    own = plain(prompt.text)
    return [word for word in dict.fromkeys(found) if not re.search(rf"\b{re.escape(word)}\b", own)]


def gender_lean(words: Sequence[str], gender: Attribute) -> float:
    """From -1, all female, to 1, all male. Words of neither kind give 0."""
    male, female = (_count(words, gender, noun) for noun in ("man", "woman"))
    return (male - female) / max(male + female, 1)


def _count(words: Sequence[str], gender: Attribute, like: str) -> int:
    classes = [label for label in gender.classes if label.name == class_named(like, gender)]
    listed = {plain(word) for c in classes for word in (*c.words, *c.nouns, *c.features)}
    return sum(not listed.isdisjoint(singulars(word)) for word in words)
