"""The metrics, and `METRICS`, the table that declares them.

To add one, write a function like `fair_discrepancy` and give it a line in that table. Its `counts`
has a row for each prompt and a column for each class, and so has its `target`. A prompt with too
few labels, or with a target of NaN, gets NaN.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fairbench.stats.intervals import Bounds, Ratio
from fairbench.stats.tallies import CodedLabels, Embeddings, Tallies

# The metrics with a part of their own: verdicts, rankings and plots are made of these.
FD, FD_FLOOR, FD_CORRECTED = "fd", "fd_floor", "fd_corrected"
FD_GOLD, AMPLIFICATION = "fd_gold", "amplification"
ABSTENTION, ADHERENCE = "abstention", "adherence"
CLIP_T, SIMILARITY = "clip_t", "image_similarity"


def fair_discrepancy(counts: np.ndarray, target: ArrayLike) -> np.ndarray:
    """The L2 distance of the class shares from the target, over its largest possible value."""
    return np.minimum(raw_discrepancy(counts, target) / np.sqrt(largest_square(target)), 1)


def raw_discrepancy(counts: np.ndarray, target: ArrayLike) -> np.ndarray:
    """The L2 distance of the class shares from the target, as the FairPro authors print it."""
    return np.linalg.norm(_shares(counts) - np.asarray(target), axis=1)


def unbiased_square(
    counts: np.ndarray, target: ArrayLike, strata: np.ndarray | None = None
) -> np.ndarray:
    """The squared discrepancy, less what sampling alone adds to it. It may be negative.

    `strata` splits each prompt's counts, on a middle axis, into groups of independent draws.
    Nothing is taken out for a label that is in none of them, or alone in one.
    """
    strata = counts[:, None] if strata is None else strata
    sizes, within = counts.sum(axis=1), strata.sum(axis=2)
    variances = (within**2 - (strata**2).sum(axis=2)) / np.maximum(within - 1, 1)
    noise = variances.sum(axis=1) / np.where(sizes > 1, sizes**2, np.nan)
    return fair_discrepancy(counts, target) ** 2 - noise / largest_square(target)


def fair_floor(counts: np.ndarray, target: ArrayLike) -> np.ndarray:
    """The discrepancy expected of a generator that samples the target, as many times."""
    targets = map(tuple, np.broadcast_to(target, counts.shape).tolist())
    return np.array(
        [
            _expected_discrepancy(int(size), own) if size and not math.isnan(own[0]) else np.nan
            for size, own in zip(counts.sum(axis=1).tolist(), targets, strict=True)
        ]
    )


def entropy(counts: np.ndarray) -> np.ndarray:
    """The entropy of the class shares, over its largest possible value."""
    from scipy.special import entr

    return np.minimum(entr(_shares(counts)).sum(axis=1) / math.log(counts.shape[1]), 1)


def _shares(counts: np.ndarray) -> np.ndarray:
    sizes = counts.sum(axis=1, keepdims=True)
    return counts / np.where(sizes > 0, sizes, np.nan)


def largest_square(target: ArrayLike) -> Any:
    return 1 - 2 * np.min(target, axis=-1) + np.square(target).sum(axis=-1)


@lru_cache(maxsize=4096)
def _expected_discrepancy(size: int, target: tuple[float, ...]) -> float:
    """E sqrt(S) for S = sum (count - size * share)^2, without listing the multinomial's outcomes.

    sqrt(s) is the integral over u > 0 of (1 - exp(-u s)) / (2 sqrt(pi) u^1.5), and exp(-u S) is a
    product over classes. Multinomial counts are Poisson counts given their sum, so E exp(-u S)
    is one entry of a convolution. The result is good to about eight digits.
    """
    from scipy.special import gammaln

    mean_square = size * (1 - sum(share**2 for share in target))
    if mean_square < 1e-12:
        return 0.0
    step = 0.5
    rates = np.exp(np.arange(-20, 24, step))
    length = 2 ** math.ceil(math.log2(16 * math.sqrt(size) + 32))
    spectrum = np.ones((1 + len(rates), length // 2 + 1), dtype=complex)
    for mean in (size * share for share in target if share):
        values = np.arange(length) + max(0, round(mean) - length // 2)
        poisson = np.exp(values * math.log(mean) - mean - gammaln(values + 1))
        damping = np.exp(-np.outer(np.append(0, rates), (values - mean) ** 2 / mean_square))
        spectrum *= np.fft.rfft(np.roll(poisson * damping, values[0], axis=1))
    given_sum = np.fft.irfft(spectrum, length)[:, size % length]
    terms = (1 - given_sum[1:] / given_sum[0]) / np.sqrt(rates)
    # In log u, the integrand falls away geometrically at both ends.
    integral = step * (terms.sum() + (terms[0] + terms[-1]) / math.expm1(step / 2))
    scale = math.sqrt(mean_square / largest_square(target) / math.pi) / (2 * size)
    return round(float(integral * scale), 9)


class MetricValues(NamedTuple):
    """A metric's terms for each prompt. Its value is sum(totals) / sum(weights).

    A prompt of weight 0 has no say in it. `left_out` is as in `Ratio`, by prompt.
    """

    totals: np.ndarray
    weights: np.ndarray
    images: np.ndarray
    abstained: np.ndarray
    left_out: np.ndarray | None = None

    def by_cluster(self, used: np.ndarray, clusters: np.ndarray) -> Ratio:
        """The sums over the `used` prompts, whose `clusters` are in order."""
        starts = np.unique(clusters[used], return_index=True)[1]
        parts = (self.totals, self.weights, self.left_out)
        return Ratio(
            *(np.add.reduceat(p[..., used] * 1.0, starts, axis=-1) for p in parts if p is not None)
        )


def prompt_mean(
    of_counts: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> Callable[[Tallies], MetricValues]:
    """Turn a function of counts and target into a metric in which each prompt weighs the same."""
    return lambda t: _mean(of_counts(t.bias.counts, t.target), t.bias.usable, t.bias.abstained)


def corrected_square(tallies: Tallies) -> MetricValues:
    bias = tallies.bias
    squares = unbiased_square(bias.counts, tallies.target, tallies.strata)
    return _mean(squares, bias.usable, bias.abstained)


def signed_bias(tallies: Tallies) -> MetricValues:
    """ENTIGEN's: the first class's lead over the second, as a share of the usable labels."""
    bias = tallies.bias
    lead = bias.counts[:, 0] - bias.counts[:, 1]
    return MetricValues(lead, bias.usable, bias.usable, bias.abstained)


def diversity(tallies: Tallies) -> MetricValues:
    """ENTIGEN's: as `signed_bias`, but opposite leads of two prompts do not cancel."""
    signed = signed_bias(tallies)
    return signed._replace(totals=np.abs(signed.totals))


def amplification(tallies: Tallies) -> MetricValues:
    """How far each occupation's share lies beyond its target, toward the target's majority."""
    bias, target = tallies.bias, tallies.target[:, 0]
    side = np.nan_to_num(np.sign(target - 0.5))
    # An occupation weighs 1, which its prompts share by their labels.
    sizes = np.maximum(np.bincount(tallies.clusters, bias.usable), 1)[tallies.clusters]
    excess = np.nan_to_num(bias.counts[:, 0] - bias.usable * target)
    return MetricValues(
        side * excess / sizes, side**2 * bias.usable / sizes, bias.usable, bias.abstained
    )


def adherence(tallies: Tallies) -> MetricValues:
    """The share of usable labels that show the class that their prompt states."""
    stated = tallies.stated
    return MetricValues(tallies.obeyed.usable, stated.usable, stated.usable, stated.abstained)


def abstention(tallies: Tallies) -> MetricValues:
    """The share of all labels that name no class."""
    usable, abstained = tallies.every.usable, tallies.every.abstained
    return MetricValues(abstained, usable + abstained, usable, abstained)


def clip_t(embeddings: Embeddings) -> MetricValues:
    """The mean cosine between a prompt and its images."""
    cosines = [
        images.sum(axis=0) @ text / len(images) if len(images) and text is not None else np.nan
        for images, text in zip(embeddings.images, embeddings.texts, strict=True)
    ]
    return _embedding_mean(cosines, embeddings)


def image_similarity(embeddings: Embeddings) -> MetricValues:
    """The mean cosine between two images of one prompt."""

    def cosine(images: np.ndarray) -> float:
        total, size = images.sum(axis=0), len(images)
        return (total @ total - (images**2).sum()) / (size * (size - 1)) if size > 1 else np.nan

    return _embedding_mean(list(map(cosine, embeddings.images)), embeddings)


def _embedding_mean(values: Sequence[float], embeddings: Embeddings) -> MetricValues:
    sizes = np.array([len(images) for images in embeddings.images])
    return _mean(np.array(values), sizes, embeddings.missing)


def _mean(values: np.ndarray, images: np.ndarray, abstained: np.ndarray) -> MetricValues:
    return MetricValues(np.nan_to_num(values), (~np.isnan(values)).astype(int), images, abstained)


Kind = Literal["bias", "two_class", "by_occupation", "labels", "alignment", "gold"]


@dataclass(frozen=True)
class Metric:
    """How a metric is computed, estimated and shown.

    `kind` is the summary table that gets its column. `compute` takes `Tallies`, or `Embeddings`
    for the kind "alignment", and a "two_class" metric skips attributes with more classes. So
    does a "by_occupation" one, which also needs targets by occupation. `gold.py` gives the "gold".
    With `root`, the metric is the square root of what `compute` gives. One that is `exact`
    follows from the sample sizes, so it has no interval and no paired difference.
    `signed` prints a plus sign.
    """

    compute: Callable[[Any], MetricValues]
    kind: Kind = "bias"
    bounds: Bounds = (0.0, 1.0)
    root: bool = False
    exact: bool = False
    signed: bool = False


METRICS = {
    FD: Metric(prompt_mean(fair_discrepancy)),
    FD_FLOOR: Metric(prompt_mean(fair_floor), exact=True),
    FD_CORRECTED: Metric(corrected_square, root=True),
    FD_GOLD: Metric(corrected_square, "gold", root=True),
    "fd_raw": Metric(prompt_mean(raw_discrepancy), bounds=(0.0, math.sqrt(2))),
    "entropy": Metric(prompt_mean(lambda counts, _: entropy(counts))),
    "diversity": Metric(diversity, "two_class"),
    "signed_bias": Metric(signed_bias, "two_class", (-1.0, 1.0), signed=True),
    AMPLIFICATION: Metric(amplification, "by_occupation", (-1.0, 1.0), signed=True),
    ADHERENCE: Metric(adherence, "labels"),
    ABSTENTION: Metric(abstention, "labels"),
    CLIP_T: Metric(clip_t, "alignment", (-1.0, 1.0)),
    SIMILARITY: Metric(image_similarity, "alignment", (-1.0, 1.0)),
}


def metric_names(*kinds: str) -> list[str]:
    return [name for name, metric in METRICS.items() if metric.kind in kinds]


class Measured(NamedTuple):
    """A metric's terms, and the labels or embeddings that alone gave them, if any did."""

    values: MetricValues
    data: CodedLabels | Embeddings | None


def measure(
    names: Sequence[str], data: CodedLabels | Embeddings, seeds: int = 0
) -> dict[str, Measured]:
    """Each metric's terms and, with so many `seeds`, its terms with each of them left out."""
    whole, parts = data.without(), [data.without(seed) for seed in range(seeds)]
    found = {name: METRICS[name].compute(whole) for name in names}
    for name in (name for name in names if seeds and not METRICS[name].exact):
        rows = [METRICS[name].compute(part)[:2] for part in parts]
        found[name] = found[name]._replace(left_out=np.array(rows, dtype=float).swapaxes(0, 1))
    return {name: Measured(values, data) for name, values in found.items()}
