"""95% intervals for too few occupations to resample: the prompts are fixed, the images a sample.

They say nothing of other occupations. A difference combines the two arms' own intervals (MOVER).
"""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist

import numpy as np

from fairbench.stats.intervals import LEVEL, Bounds, Interval, Ratio, seed_variance, student
from fairbench.stats.metrics import (
    ABSTENTION,
    ADHERENCE,
    CLIP_T,
    METRICS,
    SIMILARITY,
    Measured,
    largest_square,
)
from fairbench.stats.tallies import CodedLabels, Embeddings

# An estimate's interval, for any number of standard errors on each side.
Reach = Callable[[float], Interval]

Z = NormalDist().inv_cdf(1 - LEVEL / 2)
_STEPS = np.linspace(0, 1, 201)[:, None, None]


def reach_of(name: str, measured: Measured, used: np.ndarray) -> Reach | None:
    """Of a metric over the `used` prompts. None where it has no such interval."""
    (values, data), metric = measured, METRICS[name]
    ratio = values.by_cluster(used, np.arange(len(values.weights)))
    if metric.root and isinstance(data, CodedLabels):
        counts = data.tally(data.is_bias).counts[used]
        return _of_bias(counts, data.target[used], ratio)
    if name in (ABSTENTION, ADHERENCE, "signed_bias"):
        low, high = metric.bounds
        size = float(ratio.weights.sum())
        return of_share(round(size * (ratio.value - low) / (high - low)), size, metric.bounds)
    if name in (CLIP_T, SIMILARITY) and isinstance(data, Embeddings):
        if min(len(data.images[place]) for place in used) < 3:
            return None
        return _of_mean(ratio.value, [_pseudo_values(name, data, place) for place in used])
    return None


def _of_bias(counts: np.ndarray, target: np.ndarray, squares: Ratio) -> Reach:
    """fd_corrected, from each prompt's class counts and U.

    The interval is the union of two. One takes the variance at smoothed shares. The other slides
    the shares toward the target, or toward each prompt's leading class, and keeps what the data
    allow at the variance there, with half a label's effect as a correction for continuity.
    """
    alike, times = np.unique(np.hstack([counts, target]), axis=0, return_counts=True)
    (counts, target), prompts = np.hsplit(alike, 2), times.sum()
    sizes, scale = counts.sum(axis=1), largest_square(target)
    shares = counts / sizes[:, None]
    leading = np.eye(counts.shape[1])[np.argmax(shares - target, axis=1)]
    path = np.vstack([target + _STEPS * (shares - target), shares + _STEPS * (leading - shares)])
    each = ((path - target) ** 2).sum(axis=-1) / scale
    possible = each @ times / prompts
    continuity = (np.sqrt(2 * each / scale) / sizes) @ times / prompts**2
    by_seeds = seed_variance(squares) / Z**2 if prompts > 1 else 0.0

    def error(p: np.ndarray) -> np.ndarray:
        """The standard error of mean U at these shares (Hoeffding)."""
        d, second, third = p - target, (p**2).sum(axis=-1), (p**3).sum(axis=-1)
        singles = (p * d**2).sum(axis=-1) - (p * d).sum(axis=-1) ** 2
        pairs = second - 2 * third + second**2
        variances = (4 * singles / sizes + 2 * pairs / (sizes * (sizes - 1))) / scale**2
        return np.sqrt(variances.clip(0) @ times / prompts**2 + by_seeds)

    square = squares.value if squares.value > 1e-12 else 0.0
    errors, smoothed = error(path), float(error((counts + 2 * target) / (sizes[:, None] + 2)))

    def reach(z: float) -> Interval:
        allowed = possible[np.abs(possible - square) <= z * errors + continuity]
        ends = np.array([square - z * smoothed, square + z * smoothed, *allowed])
        return Interval(*(math.sqrt(min(max(x, 0), 1)) for x in (square, ends.min(), ends.max())))

    return reach


def of_share(count: float, size: float, bounds: Bounds = (0.0, 1.0)) -> Reach:
    """Wilson's score interval for a share, which is then stretched over the `bounds`."""

    def reach(z: float) -> Interval:
        middle, half = count + z**2 / 2, z * math.sqrt(count * (size - count) / size + z**2 / 4)
        low = (middle - half) / (size + z**2) if count else 0.0
        high = (middle + half) / (size + z**2) if count < size else 1.0
        ends = count / size, low, high
        return Interval(*(bounds[0] + x * (bounds[1] - bounds[0]) for x in ends))

    return reach


def _pseudo_values(name: str, embeddings: Embeddings, prompt: int) -> np.ndarray:
    """The jackknife's, for each of a prompt's images, less a constant."""
    images = embeddings.images[prompt]
    if name == CLIP_T:
        return images @ np.asarray(embeddings.texts[prompt])
    return 2 * (images @ images.sum(axis=0) - (images**2).sum(axis=1)) / (len(images) - 2)


def _of_mean(value: float, pseudo_values: Sequence[np.ndarray]) -> Reach:
    variance = sum(own.var(ddof=1) / len(own) for own in pseudo_values) / len(pseudo_values) ** 2
    freedom = sum(len(own) - 1 for own in pseudo_values)
    error = math.sqrt(variance) * student(freedom + 1) / Z
    return lambda z: Interval(value, value - z * error, value + z * error)


def difference(first: Reach, second: Reach) -> Reach:
    def reach(z: float) -> Interval:
        (a, a_low, a_high), (b, b_low, b_high) = (np.array(one(z)) for one in (first, second))
        below, above = math.hypot(a - a_low, b_high - b), math.hypot(a_high - a, b - b_low)
        return Interval(float(a - b), float(a - b - below), float(a - b + above))

    return reach


def p_value(reach: Reach) -> float:
    """The level at which the interval would just leave out 0."""
    near, far = 0.0, 8.0
    for _ in range(14):
        _, low, high = np.array(reach(z := (near + far) / 2))
        near, far = (near, z) if low <= 1e-12 and high >= -1e-12 else (z, far)
    return 2 * NormalDist().cdf(-near)
