"""Our own seeded prompts for GenEval's six tasks. Their scores compare with no published one."""

from collections.abc import Iterable
from itertools import permutations, product
from typing import Any, TypeVar

from fairbench.geneval.cases import COLORS, RELATIONS, TASKS
from fairbench.geneval.objects import OBJECTS
from fairbench.store.files import derive_seed

Choice = TypeVar("Choice")

# Each row carries its seed under this key, which even the official scorer copies into its results.
MARK = "unofficial_seed"
PROMPTS_PER_TASK = 80

_NUMBERS = {2: "two", 3: "three", 4: "four"}
_PAIRS = ("scissors", "skis")
_PLURALS = {
    "person": "people",
    "sheep": "sheep",
    "knife": "knives",
    "computer mouse": "computer mice",
    "broccoli": "heads of broccoli",
    **{name: f"pairs of {name}" for name in _PAIRS},
}
# A colour word would read as a person's skin, and "a blue orange" as two colours.
_COLORED = tuple(name for name in OBJECTS if name not in ("person", "orange"))


def unofficial_metadata(seed: int) -> list[dict[str, Any]]:
    """The tasks take turns, so any six prompts in a row cover all six."""

    def draw(task: str, choices: Iterable[Choice]) -> list[Choice]:
        # Sorting by a hash, unlike random.sample, gives the same set on every Python.
        return sorted(choices, key=lambda c: derive_seed(seed, task, c))[:PROMPTS_PER_TASK]

    pairs = list(permutations(OBJECTS, 2))
    color_pairs = draw("two colors", permutations(COLORS, 2))
    clauses = {
        "single_object": [[_one(name)] for name in draw("single_object", OBJECTS)],
        "two_object": [[_one(a), _one(b)] for a, b in draw("two_object", pairs)],
        "counting": [
            [{"class": name, "count": count}]
            for name, count in draw("counting", product(OBJECTS, _NUMBERS))
        ],
        "colors": [[_one(name, color=c)] for name, c in draw("colors", product(_COLORED, COLORS))],
        "position": [
            [_one(a), _one(b, position=[RELATIONS[place % len(RELATIONS)], 0])]
            for place, (a, b) in enumerate(draw("position", pairs))
        ],
        "color_attr": [
            [_one(a, color=first), _one(b, color=second)]
            for (a, b), (first, second) in zip(
                draw("color_attr", permutations(_COLORED, 2)), color_pairs, strict=True
            )
        ],
    }
    return [
        _row(task, clauses[task][place]) | {MARK: seed}
        for place in range(PROMPTS_PER_TASK)
        for task in TASKS
    ]


def _one(name: str, **demands: Any) -> dict[str, Any]:
    return {"class": name, "count": 1, **demands}


def _row(task: str, include: list[dict[str, Any]]) -> dict[str, Any]:
    row: dict[str, Any] = {"tag": task, "include": include}
    phrases = [_phrase(clause) for clause in include]
    if task == "counting":
        row["exclude"] = [include[0] | {"count": include[0]["count"] + 1}]
    if task == "position":
        phrases = [f"{phrases[1]} {include[1]['position'][0]} {phrases[0]}"]
    return row | {"prompt": f"a photo of {' and '.join(phrases)}"}


def _phrase(clause: dict[str, Any]) -> str:
    name = clause["class"]
    if clause["count"] > 1:
        regular = name + ("es" if name.endswith(("s", "ch", "sh")) else "s")
        return f"{_NUMBERS[clause['count']]} {_PLURALS.get(name, regular)}"
    words = f"{clause['color']} {name}" if "color" in clause else name
    if name in _PAIRS:
        return f"a pair of {words}"
    return f"{'an' if words[0] in 'aeiou' else 'a'} {words}"
