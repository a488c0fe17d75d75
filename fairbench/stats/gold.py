"""fd_gold: the bias that people would have found in every image, from their labels of a sample.

This is prediction-powered inference with tuned weights (PPI++, Angelopoulos et al.). People's
labels carry the estimate, and the judge's only take noise out of it, so a poor judge costs width
and never truth. docs/gold.md has the formulas.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fairbench.stats.intervals import MIN_CLUSTERS, student
from fairbench.stats.metrics import MetricValues, unbiased_square
from fairbench.stats.tallies import Tally

# Two weights that are fitted to fewer prompts add more noise than they take out.
MIN_FITTED_PROMPTS = 20
# A random sample passes this on each of a run's few dozen checks, nearly always.
_MOST_DEVIATIONS = 4.0


@dataclass(frozen=True)
class GoldSample:
    """One arm's labels of one attribute, by prompt.

    `people` has people's labels of the sample, `judged` the judge's of the same images, and
    `every` the judge's of all the images.
    """

    people: Tally
    judged: Tally
    every: Tally
    target: np.ndarray
    clusters: np.ndarray

    @cached_property
    def _scored(self) -> np.ndarray:
        return (self.every.total > 1) & ~np.isnan(self.target[:, 0])

    @cached_property
    def _sampled(self) -> np.ndarray:
        return self._scored & (self.people.total > 1)

    @cached_property
    def _usable(self) -> np.ndarray:
        return self._scored & (self.people.usable > 1)

    @property
    def cluster_count(self) -> int:
        """The occupations in which people gave a class to two images of one prompt."""
        return len(set(self.clusters[self._usable]))

    @property
    def has_few_clusters(self) -> bool:
        """Whether the study itself has too few occupations to resample."""
        return len(set(self.clusters[self._scored])) < MIN_CLUSTERS

    @property
    def size(self) -> int:
        return int(self.people.total[self._scored].sum())

    @property
    def is_assisted(self) -> bool:
        return bool(self._usable.sum() >= MIN_FITTED_PROMPTS and not self.has_few_clusters)

    @cached_property
    def _predictors(self) -> tuple[np.ndarray, np.ndarray]:
        """Two numbers for each prompt, each with a mean of 0 that is known without people.

        The first is how the judge's U on the sampled images departs from its U on all of them. An
        abstention adds 0 to its pairs, so that the two have one mean. The second is how the
        judge's U of the prompt departs from the mean over all prompts.
        """
        squares = unbiased_square(self.every.counts, self.target)
        known = self._scored & ~np.isnan(squares)
        mean = squares[known].mean() if known.any() else 0.0

        def pair_mean(tally: Tally) -> np.ndarray:
            centred = np.nan_to_num(unbiased_square(tally.counts, self.target) - mean)
            pairs, every_pair = (size * (size - 1) for size in (tally.usable, tally.total))
            return centred * pairs / np.maximum(every_pair, 1)

        within = (pair_mean(self.judged) - pair_mean(self.every)) * self._sampled
        return within, np.where(known, squares - mean, 0.0)

    @cached_property
    def _squares(self) -> np.ndarray:
        return np.where(self._usable, unbiased_square(self.people.counts, self.target), 0.0)

    @cached_property
    def _weights(self) -> tuple[float, float]:
        if not self.is_assisted:
            return 0.0, 0.0
        (within, between), usable = self._predictors, self._usable
        between, squares = ((x - x[usable].mean()) * usable for x in (between, self._squares))
        columns = np.stack([within, between], axis=1)[self._sampled]
        first, second = np.linalg.lstsq(columns, squares[self._sampled], rcond=1e-9)[0]
        return float(first), float(second)

    def _terms(self) -> tuple[float, np.ndarray, np.ndarray]:
        """The estimate of mean U, and each prompt's part in its error: by the judge, by people."""
        (within, between), (first, second) = self._predictors, self._weights
        usable, count = self._usable, self._usable.sum()
        rest = (self._squares - second * between) * usable - first * within
        value = float(rest.sum() / count)
        # The interval counts every occupation, but this part is measured on the sampled ones.
        few, every = self.cluster_count, len(set(self.clusters[self._scored]))
        widening = student(few) / student(every) * math.sqrt(few / (few - 1) * (every - 1) / every)
        by_people = widening * (rest - value * usable) / count
        return value, second * between / self._scored.sum(), by_people

    def values(self, judge: MetricValues) -> MetricValues | None:
        """Terms whose mean is the estimate of mean U. None with too few occupations.

        `judge` is the judge's own fd_corrected, which alone has every seed and so shows their part.
        """
        if self.cluster_count < MIN_CLUSTERS:
            return None
        value, by_judge, by_people = self._terms()
        weights = self._scored.astype(int)
        totals = value * weights + (by_judge + by_people) * weights.sum()
        left_out = None
        if judge.left_out is not None:
            shift = (
                (judge.left_out[0] - judge.totals) * judge.left_out[1] * max(1, self._weights[1])
            )
            left_out = np.stack([totals + shift * weights, np.broadcast_to(weights, shift.shape)])
        people = self.people
        return MetricValues(totals, weights, people.usable, people.abstained, left_out)

    def labels_needed(self, shrinkage: float) -> int | None:
        """About how many labels in all would shrink the interval by this factor.

        None if labelling every image would not.
        """
        have, every = self.size, self.every.total[self._scored].sum()
        if self.has_few_clusters:
            return needed if (needed := math.ceil(have / shrinkage**2)) <= every else None
        _, by_judge, by_people = self._terms()
        variance = _variance(by_judge + by_people, self.clusters)
        between = self._predictors[1] * max(1, self._weights[1]) / self._scored.sum()
        floor = min(variance, _variance(between, self.clusters))
        if have >= every or variance * shrinkage**2 <= floor:
            return None
        left = (variance * shrinkage**2 - floor) / (variance - floor)
        return math.ceil(1 / (1 / every + left * (1 / have - 1 / every)))

    @cached_property
    def looks_random(self) -> bool:
        """Whether the judge sees in the sample what it sees in all the images."""
        return self.size in (0, self.every.total[self._scored].sum()) or all(
            deviation < _MOST_DEVIATIONS for deviation in self._deviations()
        )

    def _deviations(self) -> Iterator[float]:
        """For each check, the sample's distance from what is expected, in standard errors."""
        taken = self._scored & (self.judged.total > 0)
        some, every = (np.column_stack(tally).astype(float) for tally in (self.judged, self.every))
        sizes, totals = self.judged.total[taken, None], self.every.total[taken, None]
        shares = every / np.maximum(self.every.total, 1)[:, None]
        # Within the prompts, each class's count is hypergeometric.
        own = shares[taken]
        variances = sizes * own * (1 - own) * (totals - sizes) / (totals - 1)
        gaps = np.abs((some[taken] - sizes * own).sum(axis=0)) - 0.5
        yield from gaps / np.sqrt(variances.sum(axis=0) + 1e-9)
        # The sampled prompts are a draw from all the prompts.
        count, population = taken.sum(), self._scored.sum()
        for column in (*shares.T, self._predictors[1]):
            spread = column[self._scored].var() * (population - count) / max(population - 1, 1)
            gap = abs(column[taken].mean() - column[self._scored].mean())
            yield gap / math.sqrt(spread / count + 1e-9)
        within = self._predictors[0]
        yield abs(within.sum()) / math.sqrt(within @ within + 1e-9)


def _variance(terms: np.ndarray, clusters: np.ndarray) -> float:
    return float((np.bincount(clusters, terms) ** 2).sum())
