"""What an arm's extra abstentions could be hiding: a method that hides faces can look fair."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from fairbench.stats.metrics import MetricValues
from fairbench.stats.tallies import CodedLabels


def is_mostly_unusable(first: MetricValues, second: MetricValues) -> bool:
    """Whether abstentions chose the prompts that count, which then do not stand for the rest."""
    for own, other in ((first, second), (second, first)):
        comparable = (other.weights > 0) & ((own.weights > 0) | (own.abstained > 0))
        if 2 * (comparable & (own.weights > 0)).sum() < comparable.sum():
            return True
    return False


def fillings(more: CodedLabels, other: CodedLabels) -> Iterator[CodedLabels]:
    """`more`, with a class for each abstention that it has beyond the other arm's.

    The classes are those that raise each prompt's bias most, those that lower it most, and the
    other arm's leading one.
    """
    own, theirs = more.tally(more.is_bias), other.tally(other.is_bias)
    gaps = own.abstained - theirs.abstained * own.total / theirs.total.clip(1)
    gaps = gaps * (own.total > 0) * (theirs.total > 0)
    # Where both arms abstain, some prompts have more by chance, and others fewer.
    due = gaps.clip(0) * max(gaps.sum(), 0) / max(gaps.clip(0).sum(), 1e-9)
    extra = np.diff(np.round(np.cumsum(due)), prepend=0)
    rows = np.flatnonzero(more.is_bias & (more.label == own.counts.shape[1]))
    turns = pd.Series(rows).groupby(more.prompt[rows]).cumcount().to_numpy()
    is_extra = turns < extra[more.prompt[rows]]
    rows, turns = rows[is_extra], turns[is_extra]
    prompts = more.prompt[rows]

    excess = own.counts - np.nan_to_num(more.target) * (own.usable + extra)[:, None]
    raising, lowering = excess.argmax(axis=1)[prompts], np.empty(len(rows), dtype=int)
    for places in pd.Series(turns).groupby(turns).indices.values():
        lowering[places] = excess[prompts[places]].argmin(axis=1)
        excess[prompts[places], lowering[places]] += 1
    leading = (theirs.counts - np.nan_to_num(other.target) * theirs.usable[:, None]).argmax(axis=1)
    for classes in (raising, lowering, leading[prompts]):
        labels = more.label.copy()
        labels[rows] = classes
        yield replace(more, label=labels)
