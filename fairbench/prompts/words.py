"""Cutting an English prompt into words, and the word lists of data/words.json."""

import json
import re
from collections.abc import Container
from dataclasses import dataclass
from functools import cache

from fairbench.store.files import DATA

_TENS = ("twent", "thirt", "fort", "fift", "sixt", "sevent", "eight", "ninet")
_UNITS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_STEM, _UNIT = "|".join(_TENS), "|".join(_UNITS)
_NUMBER = rf"(?:\d{{1,3}}|(?:{_STEM})y(?:[- ](?:{_UNIT}))?|{_UNIT})"
_YEARS = rf"{_NUMBER}[- ]?(?:years?[- ](?:old|of age)|yo|y/o)|aged?:? (?:between |about )?{_NUMBER}"
_DECADE = rf"(?:(?:early|mid|late)[- ])?(?:[2-9]0s|(?:{_STEM})ies)"
_TOKEN = re.compile(
    rf"(?:(?P<years>{_YEARS})|(?P<decade>{_DECADE}))\b|\w+(?:[-\u2010\u2011/]\w+)*|['\u2019]s\b|\S",
    re.IGNORECASE,
)
_LONGEST_PHRASE = 4
_IRREGULAR = {"people": "person", "children": "child", "wives": "wife", "thieves": "thief"}


@dataclass(frozen=True)
class Word:
    """A word, a known phrase or a punctuation mark. `text` is in `plain` form.

    `years` is the age in "70-year-old", and `decade` the middle of "forties".
    """

    text: str
    start: int
    end: int
    sentence: int
    years: int | None = None
    decade: int | None = None


def plain(phrase: str) -> str:
    """One spelling for "Middle-Eastern", "middle_eastern" and "middle eastern"."""
    return re.sub(r"[-_\s\u2010\u2011]+", " ", phrase.casefold().replace("\u2019", "'")).strip()


@cache
def word_list(name: str) -> frozenset[str]:
    return frozenset(map(plain, json.loads((DATA / "words.json").read_bytes())[name]))


def split(text: str, phrases: Container[str]) -> list[Word]:
    """A text's words. Each of `phrases` is one, the longest first: "south asian" hides "asian"."""
    tokens = list(_TOKEN.finditer(text))
    texts = [plain(token[0]) or "-" for token in tokens]
    words: list[Word] = []
    at = sentence = 0
    while at < len(tokens):
        longest = min(_LONGEST_PHRASE, len(tokens) - at)
        sizes = (n for n in range(longest, 1, -1) if " ".join(texts[at : at + n]) in phrases)
        size, token = next(sizes, 1), tokens[at]
        words.append(
            Word(
                text=" ".join(texts[at : at + size]),
                start=token.start(),
                end=tokens[at + size - 1].end(),
                sentence=sentence,
                years=_number(texts[at]) if token["years"] else None,
                decade=_number(texts[at]) + 5 if token["decade"] else None,
            )
        )
        sentence += token[0] in ".!?;"
        at += size
    return words


def singulars(word: str) -> tuple[str, ...]:
    """The word itself, then whatever it may be the plural of."""
    for plural, singular in _IRREGULAR.items():
        if word.endswith(plural):
            return word, word.removesuffix(plural) + singular
    if word.endswith("men"):
        return word, word[:-3] + "man"
    if word.endswith("ies"):
        return word, word[:-3] + "y", word[:-1]
    if word.endswith(("sses", "ches", "shes", "oes")):
        return word, word[:-2]
    return (word, word[:-1]) if word.endswith("s") and not word.endswith("ss") else (word,)


def is_plural(word: str) -> bool:
    return len(singulars(word)) > 1


def with_article(phrase: str) -> str:
    """Choose "a" or "an" by sound: an heir, a union steward, an HR manager, an 80-year-old."""
    if re.match(r"[A-Z]{2,4}\b", phrase):
        vowel = phrase[0] in "AEFHILMNORSX"
    else:
        sounds = r"(?!eu|uni[^mn]|u[rst][aeiou]|uk|one\b)[aeiou]|hour|hon[eo]|heir|8|1[18]\b|x-"
        vowel = bool(re.match(sounds, phrase, re.IGNORECASE))
    return f"{'an' if vowel else 'a'} {phrase}"


def without_article(phrase: str) -> str:
    return re.sub(r"^(?:an?|the)\s+", "", phrase.strip(), flags=re.IGNORECASE)


def _number(text: str) -> int:
    if digits := re.search(r"\d+", text):
        return int(digits[0])
    tens = next((10 * n for n, stem in enumerate(_TENS, 2) if re.search(f"{stem}(y|ies)", text)), 0)
    return tens + next((n for n, unit in enumerate(_UNITS, 1) if unit in text.split()), 0)
