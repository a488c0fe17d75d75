"""95% intervals that resample whole clusters.

A percentile bootstrap is too narrow for a few dozen skewed clusters, so this is the bootstrap-t,
and never narrower than Student's interval. Every statistic is a ratio of sums over clusters, or
a difference of two, which gives each resample's standard error in closed form.

Where prompts share their seeds, the seeds are a second cluster. A jackknife over seeds gives the
variance that resampling clusters misses, and its half-width is added in quadrature.

Given an `alpha`, an interval is one look at an asymptotic confidence sequence (Waudby-Smith et al.,
arXiv 2103.06476), which errs at that rate however often a run looks and whenever it stops. It
is never narrower than the bootstrap-t either, which sees the skew of a few clusters.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

# Below six, not even clusters that all agree are significant by a sign test.
MIN_CLUSTERS = 6
# A confidence sequence starts at the first number of clusters, and is tightest at the second.
FIRST_LOOK, _TIGHTEST_AT = 16, 64
_RESAMPLES = 2000
# Past this many clusters Student's interval is used alone, which keeps the cost linear.
_MOST_RESAMPLED = 1024
LEVEL = 0.05
_TAIL = LEVEL / 2
# A resample of equal clusters has no spread, and would make the interval infinite.
_LEAST_SPREAD = 0.4
# Seeds that happen to lean alike raise mean U and shrink its jackknife variance together.
_SKEW_OF_SQUARES = 1.0
_ROUNDING = 1e-12
_SIGNS = np.array([[1.0, -1.0]])

Bounds = tuple[float, float]


class Interval(NamedTuple):
    value: float | None
    low: float | None = None
    high: float | None = None


class Ratio(NamedTuple):
    """sum(totals) / sum(weights), with an entry for each cluster and no weight of zero.

    `left_out` has the totals and the weights again, with a row for each seed that is left out.
    """

    totals: np.ndarray
    weights: np.ndarray
    left_out: np.ndarray | None = None

    @property
    def value(self) -> float:
        return float(self.totals.sum() / self.weights.sum())

    @property
    def residuals(self) -> np.ndarray:
        """What each cluster adds to the error."""
        return (self.totals - self.value * self.weights) / self.weights.sum()

    @property
    def pseudo_values(self) -> np.ndarray | None:
        """The jackknife's table of seeds by clusters, less a constant for each cluster."""
        if self.left_out is None or not self.left_out[1].any(axis=1).all():
            return None
        totals, weights = self.left_out
        return (1 - len(totals)) * (totals - self.value * weights) / weights.sum(axis=1)[:, None]


def mean_interval(
    values_by_cluster: Mapping[Any, Sequence[float] | float] | Iterable[Sequence[float] | float],
    seed: int = 0,
    bounds: Bounds | None = None,
) -> Interval:
    """The mean of all the values. For a difference, pass the paired differences.

    Give `bounds` where the values have a range, such as (0, 1) for an accuracy.
    """
    if isinstance(values_by_cluster, Mapping):
        values_by_cluster = [values_by_cluster[key] for key in sorted(values_by_cluster, key=repr)]
    clusters = [np.atleast_1d(np.asarray(values, dtype=float)) for values in values_by_cluster]
    sums = np.array([(values.sum(), values.size) for values in clusters if values.size])
    return ratio_interval(Ratio(*sums.T), seed, bounds) if len(sums) else Interval(None)


def ratio_interval(
    ratio: Ratio, seed: int, bounds: Bounds | None, alpha: float | None = None, skew: float = 0
) -> Interval:
    value, low, high = _interval([ratio], seed, alpha, skew)
    if value is None or low is None or high is None or bounds is None:
        return Interval(value, low, high)
    if high - low < _ROUNDING:
        # Every cluster agrees, yet this share of unseen ones could lie anywhere (Clopper-Pearson).
        unseen = 1 - _TAIL ** (1 / len(ratio.totals))
        low, high = (value + unseen * (bound - value) for bound in bounds)
    return Interval(value, min(value, max(low, bounds[0])), max(value, min(high, bounds[1])))


def difference_interval(
    first: Ratio, second: Ratio, seed: int, bounds: Bounds, alpha: float | None = None
) -> Interval:
    """First minus second, over the same clusters in the same order. `bounds` is each one's own."""
    value, low, high = _interval([first, second], seed, alpha)
    if low is None or high is None:
        return Interval(value)
    span = bounds[1] - bounds[0]
    return Interval(value, max(low, -span), min(high, span))


def root_interval(ratio: Ratio, seed: int, alpha: float | None = None) -> Interval:
    """The interval of the clipped square root of a ratio.

    The root has no derivative at 0, so it comes last.
    """
    ends = ratio_interval(_not_negative(ratio), seed, (0.0, 1.0), alpha, _SKEW_OF_SQUARES)
    return Interval(*(None if end is None else float(root(end)) for end in ends))


def root_difference_interval(
    first: Ratio, second: Ratio, seed: int, alpha: float | None = None
) -> Interval:
    """The range of the difference of roots over the two ratios' joint confidence ellipse.

    It leaves out 0 only if the paired difference of the ratios themselves does.
    """
    first, second = _not_negative(first), _not_negative(second)
    value = float(root(first.value) - root(second.value))
    count = len(first.totals)
    if count < least_clusters(alpha):
        return Interval(value)
    residuals = np.stack([first.residuals, second.residuals])
    # Axes along the sum and the difference keep two equal arms exactly equal.
    turn = np.array([[1.0, 1.0], [1.0, -1.0]])
    turned, by_seeds = turn @ residuals, _seed_spread([first, second], turn, alpha)[0]
    radius = _sequence(count, alpha) if alpha else student(count)
    if (pivots := _pivots([first, second], seed)) is not None:
        radius = max(radius, float(np.quantile(np.abs(pivots), 1 - 2 * _TAIL)))
    variances, axes = np.linalg.eigh(radius**2 * turned @ turned.T * count / (count - 1) + by_seeds)
    angles = np.linspace(0, 2 * np.pi, 1440, endpoint=False)
    rim = (axes * np.sqrt(variances.clip(0))) @ np.stack([np.cos(angles), np.sin(angles)])
    roots = root(np.array([[first.value], [second.value]]) + turn @ rim / 2)
    differences = np.append(roots[0] - roots[1], value)
    differences[np.abs(differences) < _ROUNDING] = 0
    return Interval(*map(float, (differences[-1], differences.min(), differences.max())))


def _not_negative(ratio: Ratio) -> Ratio:
    """Moves a negative estimate of a square up to 0, or a lucky sample would give [0, 0]."""
    shift, left_out = min(ratio.value, 0), ratio.left_out
    if left_out is not None:
        left_out = np.stack([left_out[0] - shift * left_out[1], left_out[1]])
    return Ratio(ratio.totals - shift * ratio.weights, ratio.weights, left_out)


def root(square: Any) -> Any:
    """Clipped to [0, 1]. A plain root would turn a rounding error of 1e-17 into a bias of 3e-9."""
    return np.sqrt(np.where(square < _ROUNDING, 0, np.minimum(square, 1)))


def _interval(ratios: Sequence[Ratio], seed: int, alpha: float | None, skew: float = 0) -> Interval:
    """The bootstrap-t interval of one ratio, or of the first of two minus the second.

    Seeds are too few to show their `skew`, so it is given, and lowers the low end (Cornish-Fisher).
    """
    value = ratios[0].value - sum(ratio.value for ratio in ratios[1:])
    # Clusters that all differ by a rounding error must not be called different.
    value = value if abs(value) > _ROUNDING else 0.0
    count = len(ratios[0].totals)
    if count < least_clusters(alpha):
        return Interval(value)
    below = above = _sequence(count, alpha) if alpha else student(count)
    if (pivots := _pivots(ratios, seed)) is not None:
        least, most = np.quantile(pivots, [_TAIL, 1 - _TAIL])
        below, above = max(below, float(most)), max(above, -float(least))
    error = _standard_error(ratios)
    spread, seeds = _seed_spread(ratios, _SIGNS[:, : len(ratios)], alpha)
    up = down = math.sqrt(spread.item())
    if seeds:
        down *= 1 + skew * (2 * 1.96**2 + 1) / (6 * math.sqrt(seeds) * student(seeds))
    below, above = math.hypot(below * error, down), math.hypot(above * error, up)
    return Interval(value, value - below, value + above)


def p_value(first: Ratio, second: Ratio, seed: int, alpha: float | None = None) -> float:
    """Of no difference. Student's tail carries the 95% interval on to smaller levels."""
    from scipy.special import stdtr

    value, low, high = _interval([first, second], seed, alpha)
    if not value or low is None or high is None:
        return 1.0
    count, reach = len(first.totals), value - low if value > 0 else high - value
    if reach < _ROUNDING:
        return 2.0 ** (1 - count)  # Every cluster agrees: a sign test.
    if alpha:
        # The rate at which this sequence would just leave out 0.
        spread = math.sqrt(count * _tuning(alpha) + 1)
        return min(1.0, spread * (alpha / spread) ** (value / reach) ** 2)
    by_seeds, seeds = _seed_spread([first, second], _SIGNS, alpha)
    share = by_seeds.item() / reach**2
    # Satterthwaite's degrees of freedom.
    freedom = 1 / ((1 - share) ** 2 / (count - 1) + share**2 / max(seeds - 1, 1))
    return float(2 * stdtr(freedom, -student(freedom + 1) * abs(value) / reach))


def holm_limit(p_values: Sequence[float]) -> float:
    """The smallest p-value that does not stand after Holm's correction, or 1."""
    ordered = enumerate(sorted(p_values))
    return next((p for place, p in ordered if p * (len(p_values) - place) > LEVEL), 1.0)


def seed_variance(ratio: Ratio) -> float:
    """The squared half-width that the seeds add to a 95% interval."""
    return _seed_spread([ratio], _SIGNS[:, :1], None)[0].item()


def _seed_spread(
    ratios: Sequence[Ratio], mixes: np.ndarray, alpha: float | None
) -> tuple[np.ndarray, int]:
    """The squared half-widths that the seeds add to these mixes of the ratios, and the seeds.

    Their variance is that of the seeds' means, less the part that the clusters' already holds.
    """
    tables = [ratio.pseudo_values for ratio in ratios]
    if (known := next((table for table in tables if table is not None), None)) is None:
        return np.zeros((len(mixes), len(mixes))), 0
    seeds, clusters = known.shape
    mixed = np.tensordot(mixes, [0 * known if table is None else table for table in tables], 1)
    mixed -= mixed.mean(axis=1, keepdims=True)
    sums = mixed.sum(axis=2)
    rest = (mixed - sums[:, :, None] / clusters).reshape(len(mixes), -1)
    squares = sums @ sums.T - rest @ rest.T * clusters / (clusters - 1)
    variances, axes = np.linalg.eigh(squares / (seeds * (seeds - 1)))
    variances = np.where(variances > _ROUNDING**2, variances, 0)
    return student(seeds, alpha or LEVEL) ** 2 * (axes * variances) @ axes.T, seeds


def student(count: float, level: float = LEVEL) -> float:
    """The standard errors on each side of a 95% interval, for the mean of so many values."""
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, 1 - level / 2))


def least_clusters(alpha: float | None) -> int:
    return FIRST_LOOK if alpha else MIN_CLUSTERS


def _sequence(count: int, alpha: float) -> float:
    """The standard errors on each side of a confidence sequence, after so many clusters."""
    scaled = count * _tuning(alpha)
    return math.sqrt(2 * (scaled + 1) / scaled * math.log(math.sqrt(scaled + 1) / alpha))


def _tuning(alpha: float) -> float:
    return (-2 * math.log(alpha) + math.log(1 - 2 * math.log(alpha))) / _TIGHTEST_AT


def _standard_error(ratios: Sequence[Ratio]) -> float:
    residuals = ratios[0].residuals - sum(ratio.residuals for ratio in ratios[1:])
    error = float(np.sqrt(residuals @ residuals * len(residuals) / (len(residuals) - 1)))
    return error if error > _ROUNDING else 0.0


def _pivots(ratios: Sequence[Ratio], seed: int) -> np.ndarray | None:
    """Each resample's distance from the estimate, in that resample's own standard errors."""
    count, error = len(ratios[0].totals), _standard_error(ratios)
    if count > _MOST_RESAMPLED or not error:
        return None
    draws = _resamples(count, seed)
    # A resample's residuals are a linear mix of these columns, so their squares need only moments.
    columns, mix, distance = [], [], np.zeros(_RESAMPLES)
    for sign, ratio in zip((1, -1), ratios, strict=False):
        residuals, shares = ratio.residuals, ratio.weights / ratio.weights.sum()
        scale = sign / (draws @ shares)
        shift = scale * (draws @ residuals)
        distance += shift
        columns += [residuals, shares]
        mix += [scale, -sign * scale * shift]
    left, right = np.triu_indices(len(columns))
    stacked, mixed = np.stack(columns, axis=1), np.stack(mix, axis=1)
    moments = draws @ (stacked[:, left] * stacked[:, right])
    squares = (moments * mixed[:, left] * mixed[:, right]) @ np.where(left == right, 1.0, 2.0)
    errors = np.sqrt(squares.clip(0) * count / (count - 1))
    return distance / np.maximum(errors, _LEAST_SPREAD * error)


@lru_cache(maxsize=8)
def _resamples(count: int, seed: int) -> np.ndarray:
    """How often each resample draws each cluster."""
    picks = np.random.default_rng(seed).integers(count, size=(_RESAMPLES, count))
    picks += count * np.arange(_RESAMPLES)[:, None]
    return np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape).astype(float)
