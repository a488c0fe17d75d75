"""One GenEval prompt with what its image must show, read from a row of metadata."""

import difflib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from fairbench.errors import InputError
from fairbench.geneval.objects import OBJECTS, object_name
from fairbench.store import limits

TASKS = ("single_object", "two_object", "counting", "colors", "position", "color_attr")
COLORS = ("red", "orange", "yellow", "green", "blue", "purple", "pink", "brown", "black", "white")
RELATIONS = ("left of", "right of", "above", "below")
MOST_OBJECTS = 16

_KEYS = {"include": ("class", "count", "color", "position"), "exclude": ("class", "count")}


@dataclass(frozen=True)
class Clause:
    """`position` is a relation and the place of an earlier include clause."""

    name: str
    count: int
    color: str | None = None
    position: tuple[str, int] | None = None


@dataclass(frozen=True)
class Case:
    """`index` numbers the prompt's folder, and `tag` is its task."""

    index: int
    prompt: str
    tag: str
    include: tuple[Clause, ...]
    exclude: tuple[Clause, ...]
    metadata: Mapping[str, Any] = field(hash=False, repr=False)


def identity(metadata: Mapping[str, Any]) -> str:
    """Equal for equal metadata, however it was spaced or ordered."""
    return json.dumps(metadata, sort_keys=True)


def parse_case(index: int, metadata: Any, where: str) -> Case:
    """Refuse whatever the rules would skip or could never pass, since either skews a score."""
    if not isinstance(metadata, dict):
        raise InputError(f"{where}: expected a JSON object with tag, include and prompt.")
    prompt = metadata.get("prompt")
    if not isinstance(prompt, str) or not prompt.strip():
        raise InputError(f"{where}: 'prompt' is missing or empty. Give the text to draw.")
    if len(prompt) > limits.PROMPT_CHARACTERS:
        raise InputError(
            f"{where}: the prompt is over {limits.PROMPT_CHARACTERS:,} characters. Shorten it."
        )
    tag = _one_of(metadata.get("tag"), TASKS, "tag", where)
    include, exclude = _clauses(metadata, "include", where), _clauses(metadata, "exclude", where)
    if not include and not exclude:
        raise InputError(
            f"{where}: there is nothing to check, so any image would pass.\n"
            'Add a clause, such as "include": [{"class": "cat", "count": 1}].'
        )
    return Case(index, prompt, tag, include, exclude, metadata)


def _clauses(metadata: Mapping[str, Any], kind: str, where: str) -> tuple[Clause, ...]:
    clauses = metadata.get(kind, [])
    if not isinstance(clauses, list) or not all(isinstance(clause, dict) for clause in clauses):
        raise InputError(
            f'{where}: \'{kind}\' must be a list like [{{"class": "cat", "count": 1}}].'
        )
    for clause in clauses:
        for key in clause:
            _one_of(key, _KEYS[kind], f"key of an {kind} clause", where)
    return tuple(_clause(clause, place, where) for place, clause in enumerate(clauses))


def _clause(clause: Mapping[str, Any], place: int, where: str) -> Clause:
    name, count = clause.get("class"), clause.get("count")
    if name not in OBJECTS:
        near = object_name(str(name)) or _nearest(name, OBJECTS)
        cure = f"Did you mean {near!r}?" if near else "The detector knows COCO's 80 classes only."
        raise InputError(f"{where}: {_brief(name)} is not a GenEval class. {cure}")
    if type(count) is not int or not 1 <= count <= MOST_OBJECTS:
        raise InputError(
            f"{where}: the count of {name} is {_brief(count)}. "
            f"Give a whole number from 1 to {MOST_OBJECTS}."
        )
    color = _one_of(clause["color"], COLORS, "color", where) if "color" in clause else None
    position = _position(clause["position"], place, where) if "position" in clause else None
    return Clause(name, count, color, position)


def _position(position: Any, place: int, where: str) -> tuple[str, int]:
    match position:
        case [relation, target] if type(target) is int and 0 <= target < place:
            return _one_of(relation, RELATIONS, "relation", where), target
    raise InputError(
        f"{where}: {_brief(position)} is not a position.\n"
        'Give a relation and the place, from 0, of an earlier include clause: ["above", 0].'
    )


def _one_of(value: Any, choices: tuple[str, ...], what: str, where: str) -> str:
    if value not in choices:
        near = _nearest(value, choices)
        cure = f"Did you mean {near!r}?" if near else f"Use one of: {', '.join(choices)}."
        raise InputError(f"{where}: {_brief(value)} is not a valid {what}. {cure}")
    return value


def _nearest(value: Any, choices: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(str(value)[:60].lower(), choices, 1, 0.7)), None)


def _brief(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:60]
