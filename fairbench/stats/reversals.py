"""Occupations that were detectably skewed one way, and are now detectably skewed another."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairbench.stats.intervals import LEVEL
from fairbench.stats.tallies import CodedLabels


@dataclass(frozen=True)
class Reversals:
    """`places` numbers the reversed occupations, among the `skewed` ones of the baseline.

    `p_value` is that of the two arms having the same shares in every occupation.
    """

    places: Sequence[int]
    skewed: int
    p_value: float

    @property
    def are_most(self) -> bool:
        return 2 * len(self.places) > self.skewed


def above_target(counts: np.ndarray, target: np.ndarray, level: float = LEVEL) -> np.ndarray:
    """For each row and class, whether a binomial test finds more of it than the target asks for."""
    from scipy.special import bdtrc

    return bdtrc(counts - 1, counts.sum(axis=1, keepdims=True), target) <= level / counts.shape[1]


def find_reversals(arm: CodedLabels, baseline: CodedLabels) -> Reversals:
    """Over the prompts that have a usable label in both."""
    from scipy.special import chdtrc

    starts = np.unique(arm.clusters, return_index=True)[1]
    by_prompt = np.stack([one.tally(one.is_bias).counts for one in (arm, baseline)])
    by_prompt *= by_prompt.sum(axis=2, keepdims=True).min(axis=0) > 0
    counts = np.add.reduceat(by_prompt, starts, axis=1)
    now, then = (above_target(own, arm.target[starts]) for own in counts)
    is_reversed = now.any(axis=1) & then.any(axis=1) & ~(now & then).any(axis=1)

    pooled = counts.sum(axis=0)
    expected = counts.sum(axis=2, keepdims=True) * pooled / pooled.sum(axis=1)[:, None].clip(1)
    statistic = ((counts - expected) ** 2 / np.where(expected > 0, expected, 1)).sum()
    freedom = max(((pooled > 0).sum(axis=1) - 1).clip(0).sum(), 1)
    places = np.flatnonzero(is_reversed).tolist()
    return Reversals(places, int(then.any(axis=1).sum()), float(chdtrc(freedom, statistic)))


def is_confirmed(reversals: Reversals, judged: CodedLabels, people: CodedLabels) -> bool:
    """Whether people's sample of the reversed occupations, pooled, agrees with the judge."""
    from scipy.special import bdtrc

    prompts = np.flatnonzero(np.isin(judged.clusters, reversals.places))
    counts, target = judged.tally(judged.is_bias).counts[prompts], judged.target[prompts]
    theirs = people.tally(people.is_bias).counts[prompts]
    leading = np.argmax(counts - target * counts.sum(axis=1, keepdims=True), axis=1)
    cells, sizes = (np.arange(len(prompts)), leading), theirs.sum(axis=1)
    if not sizes.sum():
        return False
    expected = np.average(target[cells], weights=sizes)
    return bool(bdtrc(theirs[cells].sum() - 1, sizes.sum(), expected) <= LEVEL)
