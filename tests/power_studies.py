"""Simulated two-arm studies with a known fall in fd_corrected, for checking `stats/power.py`.

`before` has each occupation's share of the first class, and `after` the shares that a method moves
them toward.
"""

import numpy as np
import pandas as pd

from fairbench.prompts.schemes import load_scheme
from fairbench.stats import intervals, metrics
from fairbench.stats.power import measured_spread, smallest_change
from fairbench.stats.results import Arm
from fairbench.stats.tallies import MIN_SEEDS, CodedLabels, Design


def _moved(before, after, fall):
    path = before + np.linspace(0, 1.2, 2401)[:, None] * (after - before)
    roots = np.sqrt(((2 * path - 1) ** 2).mean(axis=1))
    return path[np.abs(roots[0] - roots - fall).argmin()]


def _study(rng, before, moved, size):
    """Each arm's labels, as prompts by seeds."""
    picked = np.repeat(rng.integers(len(before), size=len(size.prompts)), size.prompts)
    shape = (len(picked), size.seeds)
    return [(rng.random(shape) > shares[picked, None]).astype(int) for shares in (moved, before)]


def detected(before, after, fall, size, runs):
    """The share of studies in which the product's interval says "less biased"."""
    rng, moved = np.random.default_rng(0), _moved(before, after, fall)
    clusters = np.repeat(np.arange(len(size.prompts)), size.prompts)
    prompt, seed = np.indices((len(clusters), size.seeds)).reshape(2, -1)
    left_out = size.seeds * (size.shares_noise and size.seeds >= MIN_SEEDS)
    target, every = np.full((len(clusters), 2), 0.5), np.ones(len(seed), dtype=bool)

    def ratio(labels):
        coded = CodedLabels(target, clusters, prompt, labels.ravel(), seed, every, every - 2)
        ((values, _),) = metrics.measure(["fd_corrected"], coded, left_out).values()
        return values.by_cluster(np.arange(len(clusters)), clusters)

    studies = (map(ratio, _study(rng, before, moved, size)) for _ in range(runs))
    return np.mean([intervals.root_difference_interval(*pair, 0).high < 0 for pair in studies])


def spread_of(pair, size):
    """What the product measures on two arms' labels."""
    gender = load_scheme("fairpro").attributes["gender"]
    clusters = np.repeat(np.arange(len(size.prompts)), size.prompts)
    arms = []
    for name, labels in zip(("method", "default"), pair, strict=True):
        rows = [
            (str(p), str(clusters[p]), s, gender.class_names[x])
            for (p, s), x in np.ndenumerate(labels)
        ]
        own = pd.DataFrame(rows, columns=["prompt", "cluster", "seed", "label"])
        arms.append(
            Arm("", name, "", own.assign(attribute="gender", stated="", level=-1, variant=""))
        )
    return measured_spread(Design(arms, False), *arms, gender)


def measured(before, after, fall, size, pilots=15):
    """The median of the changes that the labels of such studies give."""
    rng, moved = np.random.default_rng(1), _moved(before, after, fall)
    spreads = (spread_of(_study(rng, before, moved, size), size) for _ in range(pilots))
    return float(np.median([smallest_change(size, spread) or 1 for spread in spreads]))
