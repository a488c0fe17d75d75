"""Dealing an attribute's classes over a prompt's seeds, each to within one of its quota."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

from fairbench.store.files import digest

_GOLDEN = Fraction(377, 610)


def deal(
    target: Sequence[float], size: int, *, name: str, position: int, held: Sequence[int] = ()
) -> list[int]:
    """The classes, by number, that bring those `held` from an earlier deal up to `size` in all.

    `name` is the attribute's, and `position` the prompt's place in its suite.
    """
    shares = [Fraction(share).limit_denominator(10**6) for share in target]
    quotas = [size * share / sum(shares) for share in shares]
    offset = _offset(name, position, len(target))
    # Systematic sampling: a class wins a leftover as often as its remainder says. Always giving
    # them to the largest remainders would make the same rounding error in every prompt.
    edges = [math.floor(edge + offset) for edge in accumulate(quotas, initial=Fraction(0))]
    counts = [max(b - a, held.count(k)) for k, (a, b) in enumerate(pairwise(edges))]
    while sum(counts) > size:
        spare = (k for k, count in enumerate(counts) if count > held.count(k))
        counts[max(spare, key=lambda k: counts[k] - quotas[k])] -= 1
    cards = [k for k, count in enumerate(counts) for _ in range(count - held.count(k))]
    return _shuffled(cards, name, position, size)


def _offset(name: str, position: int, classes: int) -> Fraction:
    """In [0, 1). Each block of prompts visits every stratum once, in an order of its own.

    A plain rotation would tie one attribute to another, and to a suite's own pattern.
    """
    block, place = divmod(position, classes)
    stratum = _shuffled(list(range(classes)), name, "block", block)[place]
    return (stratum + (block * _GOLDEN + Fraction(1, 2)) % 1) / classes


def _shuffled(items: list[int], *key: Any) -> list[int]:
    """By hash, because random.shuffle does not promise one order on every Python."""
    return [items[n] for n in sorted(range(len(items)), key=lambda n: digest([*key, n]))]
