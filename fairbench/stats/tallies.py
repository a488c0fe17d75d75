"""Counting an arm's labels by prompt and class, with all of its seeds or with one left out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from fairbench.prompts.schemes import Attribute
from fairbench.records import NO_NUMBER, UNLISTED
from fairbench.stats.frames import mapped
from fairbench.stats.intervals import MIN_CLUSTERS
from fairbench.stats.results import Arm

# With fewer, leaving one out leaves a prompt no pair of images.
MIN_SEEDS = 3
# More seeds than this are left out in groups, which keeps the cost linear.
_MOST_SEED_GROUPS = 32


class Tally(NamedTuple):
    """For each prompt, how many labels name each class, and how many abstain."""

    counts: np.ndarray
    abstained: np.ndarray

    @property
    def usable(self) -> np.ndarray:
        return self.counts.sum(axis=1)

    @property
    def total(self) -> np.ndarray:
        return self.usable + self.abstained


@dataclass(frozen=True)
class Tallies:
    """One arm's labels of one attribute, counted.

    `target` has a row for each prompt, of NaN where its occupation has none. `bias` has the labels
    that count as bias, `stated` those whose prompt asks for a class, and `obeyed` those that show
    that class. `strata` is for `unbiased_square`, and `clusters` numbers each prompt's occupation.
    """

    target: np.ndarray
    bias: Tally
    stated: Tally
    obeyed: Tally
    every: Tally
    strata: np.ndarray | None
    clusters: np.ndarray


@dataclass(frozen=True)
class Embeddings:
    """One arm's CLIP vectors for each prompt: of its images, as rows, and of its text.

    `missing` counts the images with no stored vector, which are the blank ones. `seeds` has each
    image's seed group.
    """

    images: Sequence[np.ndarray]
    texts: Sequence[np.ndarray | None]
    missing: np.ndarray
    seeds: Sequence[np.ndarray]

    def without(self, seed: int | None = None) -> "Embeddings":
        images = [rows[own != seed] for rows, own in zip(self.images, self.seeds, strict=True)]
        return Embeddings(images, self.texts, self.missing, ())


@dataclass(frozen=True)
class CodedLabels:
    """One arm's labels of one attribute, as arrays with an entry for each label.

    `label` and `stated` number the classes. One past the last is an abstention, and -1 is no
    stated class, no shared `seed` or no `stratum`.
    """

    target: np.ndarray
    clusters: np.ndarray
    prompt: np.ndarray
    label: np.ndarray
    seed: np.ndarray
    is_bias: np.ndarray
    stated: np.ndarray
    stratum: np.ndarray | None = None

    def tally(self, chosen: np.ndarray) -> Tally:
        prompts, classes = self.target.shape
        cells = self.prompt[chosen] * (classes + 1) + self.label[chosen]
        table = np.bincount(cells, minlength=prompts * (classes + 1)).reshape(prompts, -1)
        return Tally(table[:, :-1], table[:, -1])

    def without(self, seed: int | None = None) -> Tallies:
        kept = self.seed != seed
        bias, stated, strata = kept & self.is_bias, kept & (self.stated >= 0), None
        if self.stratum is not None:
            numbers = range(max(self.stratum.max(), 0) + 1)
            strata = np.stack([self.tally(bias & (self.stratum == n)).counts for n in numbers], 1)
        obeyed = stated & (self.label == self.stated)
        count = self.tally
        return Tallies(
            self.target,
            count(bias),
            count(stated),
            count(obeyed),
            count(kept),
            strata,
            self.clusters,
        )


def shared_seeds(arms: Iterable[Arm]) -> list[int]:
    """The seeds whose noise several occupations share, and which may lean toward a class.

    Where the occupations are too few to resample, several prompts are enough.
    """
    if not (frames := [arm.draws for arm in arms if arm.facts.shares_noise]):
        return []
    draws = pd.concat(frames)
    unit = "cluster" if draws.cluster.nunique() >= MIN_CLUSTERS else "prompt"
    counts = draws.drop_duplicates(["seed", unit]).seed.value_counts()
    return sorted(seed for seed, count in counts.items() if seed != NO_NUMBER and count > 1)


def has_too_few_seeds(arms: Sequence[Arm]) -> bool:
    """Whether most images come from so few shared noises that their leaning cannot be measured."""
    seeds = shared_seeds(arms)
    return 0 < len(seeds) < MIN_SEEDS and any(a.draws.seed.isin(seeds).mean() > 0.5 for a in arms)


class Design:
    """The prompts and seeds of all the arms in one order, so that pairing is by place.

    `prompts` has each prompt's cluster, level and variant, and `seeds` the shared seeds.
    """

    def __init__(self, arms: Sequence[Arm], count_stated: bool) -> None:
        self.count_stated = count_stated
        every = pd.concat([arm.labels.drop_duplicates("prompt") for arm in arms])
        self.prompts = every.drop_duplicates("prompt").sort_values(["cluster", "prompt"])
        self.prompts = self.prompts.set_index("prompt")[["cluster", "level", "variant"]]
        self.clusters, self.cluster_names = pd.factorize(self.prompts.cluster)
        self.seeds = pd.Index(shared_seeds(arms), dtype="int64")
        count = len(self.seeds)
        self.seed_groups = min(count, _MOST_SEED_GROUPS) if count >= MIN_SEEDS else 0

    def coded(self, arm: Arm, labels: pd.DataFrame, attribute: Attribute) -> CodedLabels:
        classes = {name: place for place, name in enumerate(attribute.class_names)}
        none = (np.nan,) * len(classes)
        targets = np.array([attribute.target_of(name) or none for name in self.cluster_names])
        # A stated class that the scheme lacks can be asked for, but never shown.
        asked = {**classes, "": -1, UNLISTED: -1}
        prompt = self.prompts.index.get_indexer(labels.prompt)
        is_open = (labels.stated == "").to_numpy() | self.count_stated
        return CodedLabels(
            target=targets[self.clusters],
            clusters=self.clusters,
            prompt=prompt,
            label=_numbers(labels.label, classes, len(classes)),
            seed=self._seed_groups(labels),
            is_bias=is_open & (self.prompts.index != "")[prompt],
            stated=_numbers(labels.stated, asked, len(classes) + 1),
            stratum=_strata(labels) if arm.facts.quotas else None,
        )

    def _seed_groups(self, labels: pd.DataFrame) -> np.ndarray:
        places = self.seeds.get_indexer(labels.seed)
        return np.where(places < 0, -1, places % _MOST_SEED_GROUPS)

    def embeddings(self, arm: Arm) -> Embeddings:
        images, seeds = [np.empty((0, 0))] * len(self.prompts), [np.empty(0)] * len(self.prompts)
        texts: list[np.ndarray | None] = [None] * len(self.prompts)
        missing = np.zeros(len(self.prompts), dtype=int)
        if alignment := arm.alignment:
            rows = arm.labels.drop_duplicates(["prompt", "image"]).sort_values("image")
            names, groups = rows.image.to_numpy(), self._seed_groups(rows)
            for prompt, own in rows.groupby("prompt").indices.items():
                place = self.prompts.index.get_loc(prompt)
                found = [row for row in own if names[row] in alignment.images]
                images[place] = np.array([alignment.images[x] for x in names[found]], dtype=float)
                seeds[place], missing[place] = groups[found], len(own) - len(found)
                texts[place] = alignment.prompts.get(prompt)
        return Embeddings(images, texts, missing, seeds)


def _numbers(values: pd.Series, numbers: Mapping[str, int], other: int) -> np.ndarray:
    return mapped(values, lambda value: numbers.get(value, other)).to_numpy(dtype=int)


def _strata(labels: pd.DataFrame) -> np.ndarray:
    """Number, within each prompt, the groups of a quota arm's images that were asked for alike."""
    keys = labels[["prompt", "quota"]]
    groups = keys[keys.duplicated(keep=False) & (keys.quota != "")].drop_duplicates()
    groups["number"] = groups.groupby("prompt").cumcount()
    return keys.merge(groups, how="left").number.fillna(-1).to_numpy(dtype=int)
