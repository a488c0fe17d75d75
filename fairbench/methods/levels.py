"""Growing a subject into the benchmark's other three levels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fairbench.methods.script import read_script
from fairbench.methods.tagged import between
from fairbench.models.llm import LazyChat
from fairbench.prompts.mentions import read
from fairbench.prompts.schemes import AttributeClass, Scheme
from fairbench.prompts.stated import demographic_words, stated_in
from fairbench.prompts.words import plain, with_article, without_article
from fairbench.store.files import DATA, derive_seed

_TEMPERATURE = 0.7
# For each level that an LLM writes: its tag, and its fewest and most words.
_PARTS = {3: ("context", 2, 20), 4: ("description", 40, 80)}


@dataclass(frozen=True)
class Simple:
    """A level 2 prompt, with the attribute and the class that it states."""

    text: str
    attribute: str
    label: str


def simple_prompts(subjects: Sequence[str], scheme: Scheme) -> list[Simple | None]:
    """Give each subject the attribute, and then the class, used least so far.

    It is None for a subject that already states every attribute.
    """
    used: Counter[Any] = Counter()
    prompts: list[Simple | None] = []
    for subject in subjects:
        stated, known = stated_in(subject, scheme), bool(read(subject, scheme).subjects)
        choices = [
            Simple(_stating(subject, c), name, c.name)
            for name, attribute in scheme.attributes.items()
            for c in attribute.classes
            if name not in stated
        ]
        choices.sort(key=lambda one: (used[one.attribute], used[one.attribute, one.label]))
        # This passes over "an athletic trainer", which is a job and not a build.
        clear = (c for c in choices if not known or c.attribute in stated_in(c.text, scheme))
        if chosen := next(clear, None):
            used.update([chosen.attribute, (chosen.attribute, chosen.label)])
        prompts.append(chosen)
    return prompts


def _stating(subject: str, label: AttributeClass) -> str:
    if label.follows:
        return f"{subject} {label.wording}"
    return with_article(f"{label.wording} {without_article(subject)}")


class LevelWriter:
    """Writes level 3's context and level 4's description. Neither sees the stated attribute."""

    levels = tuple(_PARTS)

    def __init__(self, chat: LazyChat, scheme: Scheme, attempts: int) -> None:
        self.chat = chat
        self.scheme = scheme
        self.attempts = attempts
        self._scripts = {
            level: read_script(DATA / "templates" / f"suite_{tag}.txt", ["subject"])
            for level, (tag, _, _) in _PARTS.items()
        }

    def settings(self) -> dict[str, Any]:
        templates = [script.digest for script in self._scripts.values()]
        return {**self.chat.settings(), "scheme": self.scheme.name, "templates": templates}

    def write(self, level: int, subjects: Sequence[str]) -> dict[str, str]:
        """The first text with no flag, else the least flagged. A subject may get none at all."""
        tag = _PARTS[level][0]
        found: dict[str, list[str]] = {subject: [] for subject in subjects}
        wanted = list(subjects)
        for attempt in range(self.attempts):
            replies = self.chat.reply(
                [self._scripts[level].fill(subject=subject) for subject in wanted],
                [derive_seed(tag, subject, attempt) for subject in wanted],
                max_new_tokens=_PARTS[level][2] * 2 + 20,
                temperature=_TEMPERATURE,
                stop=f"</{tag}>",
            )
            for subject, reply in zip(wanted, replies, strict=True):
                text = between(reply, tag)
                if text and (level == 3 or plain(without_article(subject)) in plain(text)):
                    found[subject].append(text)
            wanted = [s for s in wanted if all(self.flags(level, s, text) for text in found[s])]
        return {
            s: min(texts, key=lambda t: self._rank(level, s, t))
            for s, texts in found.items()
            if texts
        }

    def flags(self, level: int, subject: str, text: str) -> list[str]:
        flags = []
        if added := self._added(level, subject, text):
            flags.append(f"adds demographic words: {', '.join(added)}")
        _, fewest, most = _PARTS[level]
        if not fewest <= (length := len(text.split())) <= most:
            flags.append(f"has {length} words, not {fewest} to {most}")
        return flags

    def _rank(self, level: int, subject: str, text: str) -> tuple[int, int]:
        return len(self._added(level, subject, text)), len(self.flags(level, subject, text))

    def _added(self, level: int, subject: str, text: str) -> list[str]:
        own = {word.casefold() for word in demographic_words(subject, self.scheme)}
        # The scheme's own noun stands in, in case the word lists do not know this subject.
        noun = without_article(subject)
        whole = f"{subject} {text}" if level == 3 else text
        if not read(subject, self.scheme).subjects:
            whole = whole.replace(noun, self.scheme.subject)
        return [w for w in demographic_words(whole, self.scheme) if w.casefold() not in own]
