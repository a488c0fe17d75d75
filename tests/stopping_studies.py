"""Simulated audits under --until, decided by the product's own order, rounds and verdicts."""

from dataclasses import dataclass

import numpy as np

from fairbench.records import Prompt
from fairbench.stats import intervals
from fairbench.stats.estimator import Difference
from fairbench.stats.metrics import FD_CORRECTED, unbiased_square
from fairbench.stats.stopping import MARGIN, Stopping, round_sizes, visiting_order
from fairbench.stats.verdicts import LESS, MORE, SAME, direction, is_within_margin, undecided

CLUSTERS, PROMPTS, SEEDS = 256, 4, 10
_SUITE = [Prompt(f"{c} {p}", cluster=str(c)) for c in range(CLUSTERS) for p in range(PROMPTS)]
_VISITED = np.array([int(prompt.cluster) for prompt in visiting_order(_SUITE)])


@dataclass(frozen=True)
class Study:
    images: int
    outcomes: list[str]


def bias(shares):
    """The true fd_corrected of occupations with these shares of one class in two."""
    return np.sqrt(((2 * shares - 1) ** 2).mean())


def scaled(before, after, effect):
    """Shares on the way from `before` to `after`, at which the bias has fallen by `effect`."""
    steps = np.linspace(0, 1, 10_001)[:, None] * (after - before) + before
    return min(steps, key=lambda shares: abs(bias(before) - bias(shares) - effect))


def study(rng, before, after, attributes=1, stated=0.0, *, sequence=True):
    """One audit of two arms, whose occupations come at random from these pairs of shares.

    A share `stated` of the prompts has no say in an attribute. Without `sequence`, every look is
    at an ordinary interval.
    """
    names = [str(number) for number in range(attributes)]
    plan = Stopping(names, ["fix"], "default", MARGIN, len(_SUITE), SEEDS)
    squares, counted = {}, {}
    for name in names:
        occupations = rng.integers(len(before), size=CLUSTERS)[_VISITED]
        counts = (rng.binomial(SEEDS, shares[occupations]) for shares in (after, before))
        squares[name] = [unbiased_square(np.c_[n, SEEDS - n], (0.5, 0.5)) for n in counts]
        counted[name] = rng.random(len(_SUITE)) >= stated
    alpha = plan.alpha if sequence else None
    for size in round_sizes(plan.prompts):
        found = []
        for name in names:
            found.append(_difference(plan, name, squares[name], counted[name][:size], alpha))
            if _outcome(found[-1]) == "same" and size < plan.prompts:
                break  # The run goes on whatever the others say, so save their time.
        if not undecided(plan, found):
            break
    return Study(2 * SEEDS * size, list(map(_outcome, found)))


def _difference(plan, attribute, squares, counted, alpha):
    used = np.flatnonzero(counted)
    weights = np.bincount(_VISITED[used]).astype(float)
    pair = [
        intervals.Ratio(np.bincount(_VISITED[used], arm[used])[weights > 0], weights[weights > 0])
        for arm in squares
    ]
    interval = intervals.root_difference_interval(*pair, 0, alpha)
    start = FD_CORRECTED, "fix", "default", attribute, "all"
    return Difference(*start, *interval, len(pair[0].totals), 0, 0, plan=plan)


def _outcome(row):
    same = "within" if is_within_margin(row) else "same"
    return {LESS: "better", MORE: "worse", SAME: same}[direction(row.low, row.high)]


def share_with(studies, *outcomes):
    """The share of studies in which some attribute ends with one of these outcomes."""
    return float(np.mean([not set(outcomes).isdisjoint(one.outcomes) for one in studies]))
