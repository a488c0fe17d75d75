"""Choosing which images people label."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import TypeVar

from fairbench.judges.image_sets import Picture
from fairbench.records import Prompt
from fairbench.store.files import derive_seed

_Item = TypeVar("_Item")
# fd_corrected, and so a verdict, needs two labels of one prompt from each method.
_AT_A_TIME = 2


def stratified_sample(pictures: Sequence[Picture], size: int, seed: int) -> list[Picture]:
    """Equal shares for methods, and within them for levels and variants, in random order.

    Every method gets the same prompts and seeds, so that the labels can be scored in pairs.
    A larger sample holds every smaller one of the same seed.
    """
    prompts = _prompt_order({picture.prompt for picture in pictures}, seed)
    cells: dict[str, dict[Prompt, list[Picture]]] = defaultdict(lambda: defaultdict(list))
    for picture in sorted(pictures, key=lambda p: (p.method, _draw(p, seed), p.name)):
        cells[picture.method][picture.prompt].append(picture)
    queues = [
        [picture for pair in in_turn(_pairs(cell[p]) for p in prompts) for picture in pair]
        for cell in cells.values()
    ]
    chosen = list(in_turn(queues))[:size]
    random.Random(seed).shuffle(chosen)
    return chosen


def _prompt_order(prompts: Iterable[Prompt], seed: int) -> list[Prompt]:
    strata: dict[tuple[int | None, str], list[Prompt]] = defaultdict(list)
    for prompt in sorted(prompts, key=lambda prompt: (derive_seed(seed, prompt.text), prompt.text)):
        strata[prompt.level, prompt.variant].append(prompt)
    return list(in_turn(strata.values()))


def _draw(picture: Picture, seed: int) -> int:
    which = picture.name if picture.seed is None else picture.seed
    return derive_seed(seed, picture.prompt.text, which)


def _pairs(pictures: list[Picture]) -> list[list[Picture]]:
    return [pictures[start : start + _AT_A_TIME] for start in range(0, len(pictures), _AT_A_TIME)]


def in_turn(queues: Iterable[Sequence[_Item]]) -> Iterator[_Item]:
    """Every queue's first item, then every second one, and so on."""
    return (item for turn in zip_longest(*queues) for item in turn if item is not None)
