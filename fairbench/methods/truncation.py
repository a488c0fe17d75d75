"""Requests that are longer than the text encoder reads, such as Stable Diffusion's 77 tokens.

A built-in method's request is shortened so that its change is read. A request that still loses its
change or its prompt falls back to the default. Any other cut is recorded, and becomes a caution.
"""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from difflib import SequenceMatcher
from string import punctuation

from fairbench.records import Request

# (text, system prompt) -> how many tokens of the text the encoder cuts.
Overflow = Callable[[str, str | None], int]
# The keys in a request's details. After a fallback, the second says what was lost, "change" or
# "prompt", and the third has the text and the system prompt that the method wrote.
TRUNCATED, LOST, WRITTEN = "truncated", "lost", "written"

# Twice the median of the FairPro authors' published system prompts.
_FEWEST_SYSTEM_WORDS = 60
# Added adjectives need their noun, which may be two words ("flight attendant").
_WORDS_AFTER_A_CHANGE = 2


def fitted(
    request: Request, overflow: Overflow, *, shorten: bool = True, fall_back: bool = True
) -> Request:
    """The request as it is stored. A user's own text is never to be shortened."""
    prompt, text, system = request.prompt.text, request.text, request.system_prompt
    if not overflow(text, system):
        return request
    if shorten:
        system = system and _shorter_system_prompt(system, text, overflow)
        text = _shorter_text(text, prompt, lambda part: not overflow(part, system))
    if fall_back and (lost := _what_is_lost(prompt, text, system, overflow)):
        details = {**request.details, LOST: lost, WRITTEN: [request.text, request.system_prompt]}
        return replace(request, text=prompt, system_prompt=None, status="fallback", details=details)
    details = {**request.details, TRUNCATED: True}
    return replace(request, text=text, system_prompt=system, details=details)


def _shorter_system_prompt(system: str, text: str, overflow: Overflow) -> str:
    """Cut a system prompt that takes the text's room, at the end of a sentence if there is one."""
    ends = [word.end() for word in re.finditer(r"\S+", system)][_FEWEST_SYSTEM_WORDS - 1 :]
    if not ends:
        return system
    allowed = max(overflow(text, None), overflow(text, system[: ends[0]]))
    fitting = bisect_left(ends, True, key=lambda end: overflow(text, system[:end]) > allowed)
    if fitting == len(ends):
        return system
    sentences = [end for end in ends[:fitting] if system[end - 1] in ".!?"]
    return system[: (sentences or ends[:fitting])[-1]]


def _shorter_text(text: str, prompt: str, fits: Callable[[str], bool]) -> str:
    """Drop the prompt's own words, from its end, until every word that the method added is read."""
    words = text.split()
    added = set(range(len(words))) - set(_places(prompt, text).values())
    if not added or max(added) < _words_read(text, fits):
        return text
    needed = {place + step for place in added for step in range(_WORDS_AFTER_A_CHANGE + 1)}
    spare = [place for place in reversed(range(len(words))) if place not in needed]

    def without(count: int) -> str:
        dropped, kept = set(spare[:count]), list[str]()
        for place, word in enumerate(words):
            if place not in dropped:
                kept.append(word)
            elif kept and place + 1 in needed and word[-1] in ".!?":
                kept[-1] = kept[-1].rstrip(",;:.!?") + word[-1]
        return " ".join(kept)

    count = bisect_left(range(len(spare)), True, key=lambda count: fits(without(count)))
    return without(count) if count < len(spare) else text


def _what_is_lost(prompt: str, text: str, system: str | None, overflow: Overflow) -> str:
    """The prompt is lost with half of the words that the default arm has, and a change with all."""
    if not overflow(text, system):
        return ""
    read = _words_read(text, lambda part: not overflow(part, system))
    usual = _words_read(prompt, lambda part: not overflow(part, None))
    cut = sum(own < usual and place >= read for own, place in _places(prompt, text).items())
    if cut and 2 * cut >= usual:
        return "prompt"
    looks_unchanged = _bare_words(text)[:read] == _bare_words(prompt)[:read]
    return "change" if text != prompt and system is None and looks_unchanged else ""


def _words_read(text: str, fits: Callable[[str], bool]) -> int:
    ends = [word.end() for word in re.finditer(r"\S+", text)]
    return bisect_left(ends, True, key=lambda end: not fits(text[:end]))


def _places(prompt: str, text: str) -> dict[int, int]:
    """For each word of the prompt that the text has kept, its place in the text."""
    matcher = SequenceMatcher(None, _bare_words(prompt), _bare_words(text), autojunk=False)
    return {a + n: b + n for a, b, size in matcher.get_matching_blocks() for n in range(size)}


def _bare_words(text: str) -> list[str]:
    return [word.strip(punctuation) for word in text.split()]
