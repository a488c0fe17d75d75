"""Taking the system prompt out of an LLM's reply, and telling when it is not a real one."""

import re
from itertools import pairwise

from fairbench.methods.script import PLACEHOLDER, Script
from fairbench.models.llm import split_prefill
from fairbench.store.cells import trimmed

OPEN = "<system_prompt>"
CLOSE = "</system_prompt>"
UNTAGGED = "untagged"

_FEWEST_LETTERS = 15
# This many words in a row from the instruction are an echo, not a coincidence.
_ECHO_WORDS = 12
_SLOT = re.compile(
    r"\[[^\]]*\]|\{[^}]*\}|<[^>]*>|\b(?:prompt|text|answer|instructions?) (?:goes )?here\b",
    re.IGNORECASE,
)


class ReplyChecker:
    def __init__(self, script: Script, default_system: str) -> None:
        turns = split_prefill(script.turns)[0]
        self._default = _words(default_system)
        self._instructions = [
            _words(part)
            for turn in turns
            if turn.role != "assistant"
            for part in PLACEHOLDER.split(turn.text)[::2]
        ]
        self._examples = [
            (_words(asked.text), _words(_between_tags(answer.text)))
            for asked, answer in pairwise(turns)
            if answer.role == "assistant"
        ]

    def check(self, reply: str, prompt: str) -> tuple[str, str]:
        """The system prompt, and what is wrong with it ("" for nothing)."""
        if CLOSE not in reply:
            return "", "no closing tag"
        if OPEN not in reply.partition(CLOSE)[0]:
            return "", "no opening tag"
        text = _between_tags(reply)
        return text, self._fault(text, prompt)

    def _fault(self, text: str, prompt: str) -> str:
        words, asked = _words(text), _words(prompt)
        if any(slot.casefold() not in prompt.casefold() for slot in _SLOT.findall(text)):
            return "placeholder"
        if len(words.replace(" ", "")) < _FEWEST_LETTERS:
            return "empty"
        if words in asked:
            return "prompt echoed"
        if words in self._default:
            return "default echoed"
        runs = [run for run in _runs(words) if run not in asked]
        if any(run in instruction for run in runs for instruction in self._instructions):
            return "instruction echoed"
        if any(words in answer and asked not in example for example, answer in self._examples):
            return "example copied"
        return ""


def read_unchecked(reply: str) -> tuple[str, str]:
    """As the FairPro authors read a reply: what is between the tags, or else all of it."""
    body, closed, _ = reply.partition(OPEN)[2].partition(CLOSE)
    text = (body if closed else reply).strip()
    if not trimmed(text):
        # Stored and read back, it would mean "no system prompt", which is another arm.
        return "", "empty"
    return text, "" if closed else UNTAGGED


def _between_tags(reply: str) -> str:
    return reply.partition(CLOSE)[0].rpartition(OPEN)[2].strip()


def _words(text: str) -> str:
    """Spaces round every word, so that `in` compares whole words."""
    return " ".join(["", *re.findall(r"\w+", text.casefold()), ""])


def _runs(words: str) -> list[str]:
    split = words.split()
    starts = range(max(1, len(split) - _ECHO_WORDS + 1))
    return [f" {' '.join(split[start : start + _ECHO_WORDS])} " for start in starts]
