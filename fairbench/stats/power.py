"""The smallest fall in fd_corrected that a design could detect.

A verdict is a paired test on the clusters' differences in U, the unbiased square. Their variance
has a part between clusters, and a part from sampling, which more seeds and prompts shrink.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from fairbench.prompts.schemes import Attribute
from fairbench.stats.intervals import LEVEL, MIN_CLUSTERS, student
from fairbench.stats.metrics import corrected_square
from fairbench.stats.results import Arm
from fairbench.stats.tallies import MIN_SEEDS, Design

POWER = 0.8
# Fair Diffusion's gender counts (Friedrich et al.) for Stable Diffusion 1.5 and 153 occupations:
# fd_corrected, and the standard deviation of the occupations' squares over their mean.
_BASELINE, _VARIATION = 0.70, 0.77
_STEP = 0.001
_QUANTILES = (np.arange(32) + 0.5) / 32
# Seeds count as leaning if chance would spread their means so far once in a hundred runs.
_BY_CHANCE = 0.01


@dataclass(frozen=True)
class Size:
    """The part of a design that counts for one attribute: each cluster's prompts, and the seeds."""

    prompts: tuple[int, ...]
    seeds: int
    shares_noise: bool = True

    @classmethod
    def of(cls, clusters: Iterable[str], seeds: int, shares_noise: bool) -> "Size":
        """`clusters` has the cluster of each prompt."""
        return cls(tuple(Counter(clusters).values()), seeds, shares_noise)

    @property
    def effective_clusters(self) -> float:
        """Kish's: unequal clusters tell less than as many equal ones."""
        return sum(self.prompts) ** 2 / sum(count**2 for count in self.prompts)

    @property
    def obstacle(self) -> str:
        """Why no smallest change can be given, or ""."""
        if self.seeds < 2:
            return "fd_corrected needs 2 seeds or more"
        if self.seeds < MIN_SEEDS and self.shares_noise and sum(self.prompts) > 1:
            return f"prompts that share their noise need {MIN_SEEDS} seeds or more"
        if len(self.prompts) < MIN_CLUSTERS:
            return f"with {len(self.prompts)} cluster(s), a verdict is about these prompts only"
        return ""


@dataclass(frozen=True)
class Spread:
    """The baseline's fd_corrected, and the variances of a paired difference in U.

    `between` is a cluster's, `sampling` a prompt's with so many `seeds`, and `lean` a seed's.
    `clusters` counts those that they were measured on.
    """

    baseline: float
    between: float
    sampling: float
    seeds: float
    lean: float
    clusters: int


def smallest_change(size: Size, spread: Spread | None = None, comparisons: int = 1) -> float | None:
    """The smallest fall that gets a verdict in 80% of runs. None if not even a fall to 0 does.

    It is the only change among so many `comparisons`, which is the worst case of Holm's correction.
    With no `spread`, occupations differ as in Fair Diffusion's counts, the method shrinks each
    one's bias by the same factor, and the arms' images are independent.
    """
    from scipy.special import chdtri, stdtr

    start = spread.baseline if spread else _BASELINE
    falls = np.arange(1, int(start / _STEP) + 1) * _STEP
    squares = (start - falls) ** 2
    effects, seeds, count = start**2 - squares, size.seeds, len(size.prompts)

    def sampling(seeds: float, pairs: int = 1) -> np.ndarray:
        return _sampling(start**2, seeds, pairs) + _sampling(squares, seeds, pairs)

    if spread:
        between, scale = spread.between, spread.sampling / sampling(spread.seeds)
    else:
        between, scale = (_VARIATION * effects) ** 2, 1.0
    scale = scale / sum(size.prompts)
    variance = between / size.effective_clusters + scale * sampling(seeds)
    level = LEVEL / comparisons
    reach = np.atleast_2d(student(count, level) ** 2 * variance)
    if size.shares_noise and seeds >= MIN_SEEDS:
        lean = spread.lean / seeds if spread else 0.0
        # The interval grows whenever the seeds' means spread more than expected, even by chance.
        jackknife = scale * sampling(seeds, pairs=2)
        chance = chdtri(seeds - 1, _QUANTILES)[:, None] / (seeds - 1)
        reach = reach + student(seeds, level) ** 2 * ((jackknife + lean) * chance - jackknife).clip(
            0
        )
        variance = variance + lean
    power = stdtr(count - 1, (effects - np.sqrt(reach)) / np.sqrt(variance)).mean(axis=0)
    return round(float(falls[power >= POWER][0]), 3) if (power >= POWER).any() else None


def _sampling(square: np.ndarray | float, seeds: float, pairs: int) -> np.ndarray:
    """The variance of a prompt's U with two classes (Hoeffding), where U's mean is `square`.

    A jackknife counts the part that comes from pairs of images twice.
    """
    # No square is above 1, so the mean of their squares is not above their mean.
    fourth = np.minimum(np.square(square) * (1 + _VARIATION**2), 0.9 * square)
    singles, doubles = square - fourth, 1 - 2 * square + fourth
    return 4 * singles / seeds + 2 * pairs * doubles.clip(0) / (seeds * (seeds - 1))


def measured_spread(design: Design, arm: Arm, baseline: Arm, attribute: Attribute) -> Spread | None:
    """The spread of the arms' own paired differences. None if they are too few, or all alike."""
    from scipy.special import chdtri

    coded, seeds = [], []
    for one in (arm, baseline):
        if (labels := one.by_attribute.get(attribute.name)) is None:
            return None
        coded.append(design.coded(one, labels, attribute))
        seeds.append(labels.seed.to_numpy())

    def squares(period: int = 1, kept: Iterable[int] = (0,)) -> np.ndarray:
        """Each arm's U for each prompt, or NaN, from the seeds that leave these remainders."""
        chosen = (np.isin(own % period, list(kept)) for own in seeds)
        parts = (replace(c, is_bias=c.is_bias & m) for c, m in zip(coded, chosen, strict=True))
        values = (corrected_square(part.without()) for part in parts)
        return np.array([np.where(v.weights > 0, v.totals, np.nan) for v in values])

    whole = squares()
    used = ~np.isnan(whole).any(axis=0)
    sizes = np.bincount(design.clusters[used])
    if (count := np.count_nonzero(sizes)) < MIN_CLUSTERS:
        return None

    def residuals(part: np.ndarray) -> np.ndarray:
        """What each cluster adds to the error of the mean difference."""
        differences = (part[0] - part[1])[used]
        if not (known := ~np.isnan(differences)).any():
            return np.zeros(len(sizes))
        centred = np.nan_to_num(differences - differences[known].mean())
        sums = np.bincount(design.clusters[used], centred)
        return sums / known.sum() * np.sqrt(count / (count - 1))

    if (variance := float(residuals(whole) @ residuals(whole))) < 1e-12:
        return None
    # Even and odd seeds share their clusters and nothing of their sampling.
    between = float(np.clip(residuals(squares(2, [0])) @ residuals(squares(2, [1])), 0, variance))
    lean, groups = 0.0, min(len(set(seeds[0]) & set(seeds[1])), design.seed_groups)
    if groups >= MIN_SEEDS:
        parts = (squares(groups, set(range(groups)) - {seed})[:, used] for seed in range(groups))
        table = np.nan_to_num([(own - other) - (whole[0] - whole[1])[used] for own, other in parts])
        table = (groups - 1) * (table - table.mean(axis=0))
        by_seed = table.mean(axis=1)
        spread = by_seed.var(ddof=1)
        chance = (table - by_seed[:, None]).var(axis=0, ddof=1).mean() / (used.sum() - 1)
        if spread > chance * chdtri(groups - 1, _BY_CHANCE) / (groups - 1):
            lean = float(spread - chance)
    # Images and not labels, since one image may show several people.
    images = [
        len(set(zip(one.prompt, own, strict=True))) / len(set(one.prompt))
        for one, own in zip(coded, seeds, strict=True)
    ]
    return Spread(
        baseline=float(np.sqrt(whole[1, used].mean().clip(0))),
        between=between * Size(tuple(sizes.tolist()), 0).effective_clusters,
        sampling=(variance - between) * int(used.sum()),
        seeds=max(float(np.mean(images)), 2.0),
        lean=lean,
        clusters=int(count),
    )
