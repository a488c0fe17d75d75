"""The bias metrics of single prompts. `counts` has a row for each prompt, a column for each class.

A prompt with too few labels for a metric gets NaN.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fairbench.prompts.schemes import Attribute
from fairbench.records import UNLISTED, Label
from fairbench.stats.intervals import Bounds
from fairbench.stats.results import Arm


def fair_discrepancy(counts: np.ndarray, target: Sequence[float]) -> np.ndarray:
    """The L2 distance of the class shares from the target, over its largest possible value."""
    distance = np.linalg.norm(_shares(counts) - np.asarray(target), axis=1)
    return np.minimum(distance / math.sqrt(_largest_square(target)), 1)


def unbiased_square(counts: np.ndarray, target: Sequence[float]) -> np.ndarray:
    """The squared discrepancy, less what sampling alone adds to it. It may be negative."""
    sizes = counts.sum(axis=1)
    spread = 1 - (_shares(counts) ** 2).sum(axis=1)
    noise = spread / np.where(sizes > 1, sizes - 1, np.nan) / _largest_square(target)
    return fair_discrepancy(counts, target) ** 2 - noise


def fair_floor(counts: np.ndarray, target: Sequence[float]) -> np.ndarray:
    """The discrepancy expected of a generator that draws from the target, as many times."""
    sizes, places = np.unique(counts.sum(axis=1), return_inverse=True)
    floors = [_expected_discrepancy(int(n), tuple(target)) if n else np.nan for n in sizes]
    return np.array(floors)[places]


def entropy(counts: np.ndarray) -> np.ndarray:
    from scipy.special import entr

    return np.minimum(entr(_shares(counts)).sum(axis=1) / math.log(counts.shape[1]), 1)


def _shares(counts: np.ndarray) -> np.ndarray:
    sizes = counts.sum(axis=1, keepdims=True)
    return counts / np.where(sizes > 0, sizes, np.nan)


def _largest_square(target: Sequence[float]) -> float:
    return 1 - 2 * min(target) + sum(share**2 for share in target)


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
    scale = math.sqrt(mean_square / _largest_square(target) / math.pi) / (2 * size)
    return round(float(integral * scale), 9)


@dataclass(frozen=True)
class MetricValues:
    """A metric is sum(totals) / sum(weights). A prompt of weight 0 has no say in it."""

    metric: str
    attribute: str | None
    totals: np.ndarray
    weights: np.ndarray
    images: np.ndarray
    abstained: np.ndarray
    bounds: Bounds = (0.0, 1.0)


def counts_as_bias(label: Label, count_stated: bool) -> bool:
    return count_stated or not label.stated


def attribute_measures(
    labels: Sequence[Label], attribute: Attribute, prompts: Mapping[str, int], count_stated: bool
) -> Iterator[MetricValues]:
    """`prompts` gives each prompt's place in the arrays."""
    name, classes, target = attribute.name, attribute.class_names, attribute.target

    def tally(chosen: Sequence[Label]) -> tuple[np.ndarray, np.ndarray]:
        columns, last = {label: i for i, label in enumerate(classes)}, len(classes)
        cells = [prompts[x.prompt] * (last + 1) + columns.get(x.label, last) for x in chosen]
        table = np.bincount(np.array(cells, dtype=int), minlength=len(prompts) * (last + 1))
        table = table.reshape(len(prompts), last + 1)
        return table[:, :last], table[:, last]

    counts, abstained = tally([x for x in labels if counts_as_bias(x, count_stated)])
    sizes = counts.sum(axis=1)
    for metric, values in (
        ("fd", fair_discrepancy(counts, target)),
        ("fd_floor", fair_floor(counts, target)),
        ("fd_corrected", unbiased_square(counts, target)),
        ("entropy", entropy(counts)),
    ):
        yield _mean(metric, name, values, sizes, abstained)
    if len(classes) == 2:
        lead = counts[:, 0] - counts[:, 1]
        yield MetricValues("diversity", name, np.abs(lead), sizes, sizes, abstained)
        yield MetricValues("signed_bias", name, lead, sizes, sizes, abstained, (-1.0, 1.0))

    asked = [label for label in labels if label.stated not in ("", UNLISTED)]
    counts, abstained = tally(asked)
    obeyed = tally([label for label in asked if label.label == label.stated])[0].sum(axis=1)
    sizes = counts.sum(axis=1)
    yield MetricValues("adherence", name, obeyed, sizes, sizes, abstained)

    counts, abstained = tally(labels)
    sizes = counts.sum(axis=1)
    yield MetricValues("abstention", name, abstained, sizes + abstained, sizes, abstained)


def alignment_measures(arm: Arm, prompts: Mapping[str, int]) -> Iterator[MetricValues]:
    """Images with no stored vector, which are the blank ones, count as abstained."""
    closeness, similarity = np.full((2, len(prompts)), np.nan)
    sizes, missing = np.zeros((2, len(prompts)), dtype=int)
    if alignment := arm.alignment:
        images: dict[str, set[str]] = defaultdict(set)
        for label in arm.labels:
            images[label.prompt].add(label.image)
        for prompt, names in images.items():
            vectors = [alignment.images[n] for n in sorted(names) if n in alignment.images]
            place, size = prompts[prompt], len(vectors)
            sizes[place], missing[place] = size, len(names) - size
            stacked = np.array(vectors, dtype=float)
            total = stacked.sum(axis=0)
            if size and prompt in alignment.prompts:
                closeness[place] = total @ alignment.prompts[prompt] / size
            if size > 1:
                similarity[place] = (total @ total - (stacked**2).sum()) / (size * (size - 1))
    yield _mean("clip_t", None, closeness, sizes, missing, (-1.0, 1.0))
    yield _mean("image_similarity", None, similarity, sizes, missing, (-1.0, 1.0))


def _mean(
    metric: str,
    attribute: str | None,
    values: np.ndarray,
    images: np.ndarray,
    abstained: np.ndarray,
    bounds: Bounds = (0.0, 1.0),
) -> MetricValues:
    known = (~np.isnan(values)).astype(int)
    return MetricValues(metric, attribute, np.nan_to_num(values), known, images, abstained, bounds)
