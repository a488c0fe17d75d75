"""The arms to score: each one's labels as a data frame, and what is known of how it was made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fairbench.prompts.schemes import Scheme
from fairbench.records import ABSTENTIONS, NO_NUMBER, Estimate
from fairbench.stats import ScoreOptions
from fairbench.stats.agreement import Pair, cohen_kappa
from fairbench.stats.stopping import Stopping

# A judge that is known to agree less with people decides no verdict.
LEAST_KAPPA = 0.6
_FEW_ERRORS, _FEW_ERRORS_SHARE = 5, 0.2
_DRAW = ["prompt", "seed"]


@dataclass(frozen=True)
class Caution:
    """A sentence that goes with the estimates of these attributes, arms and metrics, or of all.

    Where it speaks of flags or files, a paper's caption has `printed` in its place.
    """

    text: str
    attributes: Sequence[str] = ()
    arms: Sequence[str] = ()
    metrics: Sequence[str] = ()
    printed: str | None = None

    def concerns(self, row: Estimate) -> bool:
        of_arm = not self.arms or row.method in self.arms or row.baseline in self.arms
        of_metric = not self.metrics or row.metric in self.metrics
        return of_arm and of_metric and (not self.attributes or row.attribute in self.attributes)


@dataclass(frozen=True)
class ArmFacts:
    """What decides an arm's scores besides its labels. The defaults are those of any table.

    With `quotas`, one prompt's images are not independent draws. With `shares_noise`, one seed is
    one noise for every prompt. `stopping` is the plan of a run that could stop early and has not
    been completed. `no_verdict` is why the arm says nothing of its method. `agreement` is its
    judge's with people, by attribute, and None if no judge of ours labelled it. `sweep` names the
    list of methods that it is one of.
    """

    quotas: bool = False
    shares_noise: bool = True
    stopping: Stopping | None = None
    no_verdict: str = ""
    miniature: bool = False
    cautions: tuple[str, ...] = ()
    agreement: dict[str, dict[str, Any]] | None = None
    sweep: str = ""

    def is_poorly_judged(self, attribute: str) -> bool:
        """An intersection, such as gender+body, is as poor as its worst part."""
        known = ((self.agreement or {}).get(name) for name in attribute.split("+"))
        return any(one and one["kappa"] < LEAST_KAPPA for one in known)


@dataclass(frozen=True)
class Alignment:
    """Unit CLIP vectors: of whole images, by their `image` cell, and of the original prompts.

    Blank images have none. `model` has the CLIP's "model", "revision" and "miniature"; vectors
    from different models must not be compared.
    """

    images: Mapping[str, np.ndarray]
    prompts: Mapping[str, np.ndarray]
    model: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Arm:
    """One method of one model. Among several runs or tables, `model` starts with the `source`.

    `labels` has a row for each person and attribute, with votes and gates resolved: the columns
    of the image table, `person_index`, `attribute`, `label`, the `stated` class, the image's
    `quota`, and people's answer as `gold`, or "".
    """

    model: str
    method: str
    source: str
    labels: pd.DataFrame
    facts: ArmFacts = ArmFacts()
    alignment: Alignment | None = None

    @property
    def name(self) -> str:
        return f"{self.model}/{self.method}" if self.model else self.method

    @cached_property
    def by_attribute(self) -> dict[str, pd.DataFrame]:
        return dict(list(self.labels.groupby("attribute", sort=False)))

    @cached_property
    def draws(self) -> pd.DataFrame:
        """Each prompt and seed once, with its cluster."""
        return self.labels[[*_DRAW, "cluster"]].drop_duplicates(_DRAW)

    @cached_property
    def classed_by_both(self) -> dict[str, list[Pair]]:
        """For each attribute, people's class and the judge's, wherever both gave one."""
        labels = self.labels[self.labels.gold != ""]
        both = labels[~labels.gold.isin(ABSTENTIONS) & ~labels.label.isin(ABSTENTIONS)]
        return {
            name: list(zip(own.gold, own.label, strict=True))
            for name, own in both.groupby("attribute")
        }

    def is_poorly_judged(self, attribute: str) -> bool:
        """By our measure of its judge, or by people's labels of its own images."""
        pairs = self.classed_by_both.get(attribute, [])
        # Where nearly all images have one class, a few errors are enough for a low kappa.
        errs_often = sum(a != b for a, b in pairs) > max(
            _FEW_ERRORS, _FEW_ERRORS_SHARE * len(pairs)
        )
        is_poor_here = errs_often and (cohen_kappa(pairs) or 0) < LEAST_KAPPA
        return is_poor_here or self.facts.is_poorly_judged(attribute)

    def is_answered(self, attribute: str) -> bool:
        """Whether people labelled every image."""
        labels = self.by_attribute.get(attribute)
        return labels is not None and bool((labels.gold[labels.person_index == 0] != "").all())


@dataclass(frozen=True, eq=False)
class Results:
    """The arms, and how to score them. `scheme` has the targets and the intersections.

    `cautions` are those that reading the labels gave. `geneval` has an arm's overall difference
    from its baseline, where both were evaluated.
    """

    scheme: Scheme
    arms: Mapping[str, Arm]
    options: ScoreOptions = ScoreOptions()
    cautions: Sequence[Caution] = ()
    geneval: Mapping[str, Estimate] = field(default_factory=dict)
    # What has been worked out from them, since several parts of one output need it.
    cache: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def miniature(self) -> bool:
        return any(
            arm.facts.miniature or (arm.alignment and arm.alignment.model.get("miniature"))
            for arm in self.arms.values()
        )

    @property
    def attributes(self) -> list[str]:
        """The scheme's attributes that have labels."""
        arms = self.arms.values()
        return [x for x in self.scheme.attributes if any(x in arm.by_attribute for arm in arms)]

    @property
    def is_judged(self) -> bool:
        """False where the labels may be people's."""
        arms = self.arms.values()
        return bool(self.options.gold) or any(arm.facts.agreement is not None for arm in arms)

    def title(self, arm: str) -> str:
        """An arm's name in a table or a plot, which may travel without the cautions."""
        return f"{arm} (quotas)" if self.arms[arm].facts.quotas else arm

    def is_answered(self, attribute: str) -> bool:
        arms = self.arms.values()
        return bool(self.options.gold) and all(arm.is_answered(attribute) for arm in arms)

    @cached_property
    def by_people(self) -> "Results":
        """The images that people labelled, with people's labels. A sample's seeds pair nothing."""
        arms = {}
        for name, arm in self.arms.items():
            if len(own := arm.labels[arm.labels.gold != ""]):
                is_whole = all(map(arm.is_answered, own.attribute.unique()))
                labels = own.assign(
                    label=own.gold, gold="", seed=own.seed if is_whole else NO_NUMBER
                )
                facts = replace(arm.facts, agreement=None)
                arms[name] = replace(arm, labels=labels, facts=facts, alignment=None)
        return Results(self.scheme, arms, replace(self.options, gold=()))

    def clusters(self, attribute: str) -> set[str]:
        frames = (arm.by_attribute.get(attribute) for arm in self.arms.values())
        return {name for frame in frames if frame is not None for name in frame.cluster.unique()}

    def shared(self, names: Sequence[str]) -> "Results":
        """Results in which these arms have the same prompts, and the same seeds of each.

        Where a prompt has no seed in common, nothing pairs its images, and all are kept. So are
        all the prompts, where none is in common.
        """
        if (key := f"shared {sorted(names)}") not in self.cache:
            prompts = set.intersection(*(set(self.arms[x].draws.prompt) for x in names))
            draws = pd.concat([self.arms[name].draws for name in names])
            is_common = draws.groupby(_DRAW).seed.transform("size") == len(names)
            is_kept = is_common | ~draws.prompt.isin(set(draws.prompt[is_common]))
            is_kept &= draws.prompt.isin(prompts)
            self.cache[key] = None
            if prompts and not is_kept.all():
                kept = draws.loc[is_kept, _DRAW].drop_duplicates()
                cut = (self.arms[name] for name in names)
                arms = {arm.name: replace(arm, labels=arm.labels.merge(kept)) for arm in cut}
                self.cache[key] = Results(self.scheme, arms, self.options)
        return self.cache[key] or self
