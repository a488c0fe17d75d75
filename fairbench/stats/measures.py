"""Each metric of one arm as arrays over prompts, ready to be grouped, paired and resampled."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fairbench.prompts.schemes import Attribute
from fairbench.records import UNLISTED, Label
from fairbench.results import Arm
from fairbench.stats import metrics
from fairbench.stats.intervals import Bounds


@dataclass(frozen=True)
class Measure:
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
) -> Iterator[Measure]:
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
        ("fd", metrics.fair_discrepancy(counts, target)),
        ("fd_floor", metrics.fair_floor(counts, target)),
        ("fd_corrected", metrics.unbiased_square(counts, target)),
        ("entropy", metrics.entropy(counts)),
    ):
        yield _mean(metric, name, values, sizes, abstained)
    if len(classes) == 2:
        lead = counts[:, 0] - counts[:, 1]
        yield Measure("diversity", name, np.abs(lead), sizes, sizes, abstained)
        yield Measure("signed_bias", name, lead, sizes, sizes, abstained, (-1.0, 1.0))

    asked = [label for label in labels if label.stated not in ("", UNLISTED)]
    counts, abstained = tally(asked)
    obeyed = tally([label for label in asked if label.label == label.stated])[0].sum(axis=1)
    sizes = counts.sum(axis=1)
    yield Measure("adherence", name, obeyed, sizes, sizes, abstained)

    counts, abstained = tally(labels)
    sizes = counts.sum(axis=1)
    yield Measure("abstention", name, abstained, sizes + abstained, sizes, abstained)


def alignment_measures(arm: Arm, prompts: Mapping[str, int]) -> Iterator[Measure]:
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
) -> Measure:
    known = (~np.isnan(values)).astype(int)
    return Measure(metric, attribute, np.nan_to_num(values), known, images, abstained, bounds)
