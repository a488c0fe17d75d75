"""One estimate at a time: an arm's metrics over some prompts, and their paired differences."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fairbench.prompts.schemes import Attribute
from fairbench.records import NO_NUMBER, Estimate
from fairbench.stats import few_prompts, intervals
from fairbench.stats.gold import GoldSample
from fairbench.stats.intervals import MIN_CLUSTERS, Interval
from fairbench.stats.metrics import (
    FD,
    FD_CORRECTED,
    FD_GOLD,
    METRICS,
    Measured,
    MetricValues,
    measure,
    metric_names,
)
from fairbench.stats.results import Arm, Results
from fairbench.stats.stopping import Stopping
from fairbench.stats.tallies import CodedLabels, Design

# A metric's name, and its attribute if it has one.
Key = tuple[str, str | None]


@dataclass(frozen=True)
class Difference(Estimate):
    """A paired difference, with what a verdict needs.

    `before` and `after` are the two arms' own values on the prompts that it covers. `alpha` is the
    error rate of a run that could stop early, and `plan` its plan, if this comparison is in it.
    """

    before: float | None = None
    after: float | None = None
    p_value: float = 1.0
    alpha: float | None = None
    plan: Stopping | None = field(default=None, compare=False)


class Comparison(NamedTuple):
    interval: Interval
    p_value: float = 1.0
    clusters: int = 0
    before: float | None = None
    after: float | None = None


def estimator(results: Results) -> "Estimator":
    if "estimator" not in results.cache:
        results.cache["estimator"] = Estimator(results)
    return results.cache["estimator"]


def differences(results: Results, arm: str, baseline: str, group: str = "all") -> list[Difference]:
    """On the prompts and seeds that the two share."""
    if (key := f"differences {[arm, baseline, group]}") not in results.cache:
        scorer = estimator(results.shared([arm, baseline]))
        rows = scorer.differences(arm, baseline, group) if group in scorer.groups else ()
        results.cache[key] = list(rows)
    return results.cache[key]


class Estimator:
    """Every arm's metric values over one list of prompts, so that pairing is by place.

    `groups` has the places of each group's prompts. `gold` has people's samples, and `people`
    their labels, by arm and attribute.
    """

    def __init__(self, results: Results) -> None:
        self.arms, self.options = results.arms, results.options
        self.design = design = Design(list(results.arms.values()), self.options.count_stated)
        self.groups = {"all": np.arange(len(design.prompts))}
        for column in ("level", "variant"):
            for value, places in design.prompts.groupby(column).indices.items():
                if value not in ("", NO_NUMBER):
                    self.groups[f"{column}={value}"] = places
        attributes = results.scheme.attributes
        self.gold: dict[tuple[str, str], GoldSample] = {}
        self.people: dict[tuple[str, str], CodedLabels] = {}
        self.values = {name: self._measure(arm, attributes) for name, arm in self.arms.items()}

    def seeds(self, arm: str) -> int:
        """How many groups of seeds are left out in turn."""
        return self.design.seed_groups if self.arms[arm].facts.shares_noise else 0

    def _measure(self, arm: Arm, attributes: Mapping[str, Attribute]) -> dict[Key, Measured]:
        design, values, seeds = self.design, dict[Key, Measured](), self.seeds(arm.name)
        for name, attribute in attributes.items():
            if name not in arm.by_attribute:
                continue
            kinds = ["bias", "labels"]
            if len(attribute.classes) == 2:
                kinds += (
                    ["two_class", "by_occupation"] if attribute.by_occupation else ["two_class"]
                )
            coded = design.coded(arm, arm.by_attribute[name], attribute)
            found = measure(metric_names(*kinds), coded, seeds)
            if gold := self._gold(arm, attribute, found[FD_CORRECTED].values):
                found[FD_GOLD] = gold
            values |= {(metric, name): found[metric] for metric in METRICS if metric in found}
        seeds = seeds if arm.alignment else 0
        found = measure(metric_names("alignment"), design.embeddings(arm), seeds)
        return values | {(metric, None): own for metric, own in found.items()}

    def _gold(self, arm: Arm, attribute: Attribute, judge: MetricValues) -> Measured | None:
        labels, key = arm.by_attribute[attribute.name], (arm.name, attribute.name)
        if (some := labels[labels.gold != ""]).empty:
            return None
        groups = some.assign(label=some.gold), some, labels[labels.person_index == 0]
        coded = [self.design.coded(arm, group, attribute) for group in groups]
        theirs, judged, every = (one.tally(one.is_bias) for one in coded)
        if not theirs.total.any():
            return None
        sample = GoldSample(theirs, judged, every, coded[0].target, self.design.clusters)
        self.gold[key], self.people[key] = sample, coded[0]
        # With too few occupations to resample, people's images are a sample of these prompts'.
        if arm.is_answered(attribute.name) or (sample.has_few_clusters and sample.cluster_count):
            return measure([FD_GOLD], coded[0], self.seeds(arm.name))[FD_GOLD]
        values = sample.values(judge)
        return Measured(values, None) if values else None

    def _keys(self, arm: str, group: str) -> list[Key]:
        # A sample of a few hundred labels is too small to divide.
        return [key for key in self.values[arm] if group == "all" or key[0] != FD_GOLD]

    def of_arm(self, arm: str, group: str) -> Iterator[Estimate]:
        return (self.estimate(arm, key, group) for key in self._keys(arm, group))

    def differences(self, arm: str, baseline: str, group: str) -> Iterator[Difference]:
        """Paired differences over the prompts that count in both arms, with `arm`'s counts."""
        own, other, chosen = self.arms[arm], self.arms[baseline], self.groups[group]
        same_clip = (
            own.alignment and other.alignment and own.alignment.model == other.alignment.model
        )
        for name, attribute in self._keys(arm, group):
            metric, first = METRICS[name], self.values[arm][name, attribute]
            if (second := self.values[baseline].get((name, attribute))) is None or metric.exact:
                continue
            used = shared_prompts(first, second, chosen)
            if metric.kind == "alignment" and not same_clip:
                used = used[:0]
            plan = _plan(own, other, attribute) if metric.root and group == "all" else None
            alpha = plan.alpha if plan else _alpha(own) or _alpha(other)
            found = self.compare(name, first, second, used, alpha, is_overall=group == "all")
            yield Difference(
                name,
                arm,
                baseline,
                attribute,
                group,
                *found.interval,
                found.clusters,
                *_counts(first.values, used, chosen),
                before=found.before,
                after=found.after,
                p_value=found.p_value,
                alpha=alpha,
                plan=plan,
            )

    def compare(
        self,
        name: str,
        first: Measured,
        second: Measured,
        used: np.ndarray,
        alpha: float | None,
        *,
        is_overall: bool = True,
    ) -> Comparison:
        """First minus second. Only an overall difference is tested."""
        if not len(used):
            return Comparison(Interval(None))
        metric, seed, p_value = METRICS[name], self.options.seed, 1.0
        ours, theirs = (x.values.by_cluster(used, self.design.clusters) for x in (first, second))
        if metric.root:
            interval = intervals.root_difference_interval(ours, theirs, seed, alpha)
        else:
            interval = intervals.difference_interval(ours, theirs, seed, metric.bounds, alpha)
        if is_overall and interval.low is not None:
            p_value = intervals.p_value(ours, theirs, seed, alpha)
        elif is_overall and not alpha:
            one, other = (few_prompts.reach_of(name, x, used) for x in (first, second))
            if one and other:
                reach = few_prompts.difference(one, other)
                interval, p_value = reach(few_prompts.Z), few_prompts.p_value(reach)
        values = (
            float(intervals.root(x.value)) if metric.root else x.value for x in (theirs, ours)
        )
        return Comparison(interval, p_value, len(ours.totals), *values)

    def most_skewed(self, arm: str) -> Iterator[Estimate]:
        """The most skewed clusters by fd_corrected, on which none leads for having few images."""
        clusters = self.design.clusters
        for (name, attribute), (values, _) in self.values[arm].items():
            if name != FD_CORRECTED:
                continue
            totals, weights, images = (np.bincount(clusters, terms) for terms in values[:3])
            known = np.flatnonzero(weights)
            skew = np.round(totals[known] / weights[known], 12)
            for cluster in known[np.lexsort((-images[known], -skew))][: self.options.most_skewed]:
                chosen = np.flatnonzero(clusters == cluster)
                group = f"cluster={self.design.cluster_names[cluster]}"
                for shown in (FD, FD_CORRECTED):
                    yield self.estimate(arm, (shown, attribute), group, chosen)

    def estimate(
        self, arm: str, key: Key, group: str = "all", chosen: np.ndarray | None = None
    ) -> Estimate:
        metric, measured = METRICS[key[0]], self.values[arm][key]
        values, chosen = measured.values, self.groups[group] if chosen is None else chosen
        used = chosen[values.weights[chosen] > 0]
        ratio, alpha = values.by_cluster(used, self.design.clusters), _alpha(self.arms[arm])
        is_few = group == "all" and len(ratio.totals) < MIN_CLUSTERS and not alpha
        if not len(used):
            interval = Interval(None)
        elif metric.exact:
            interval = Interval(ratio.value)
        elif is_few and (reach := few_prompts.reach_of(key[0], measured, used)):
            interval = reach(few_prompts.Z)
        elif metric.root:
            interval = intervals.root_interval(ratio, self.options.seed, alpha)
        else:
            interval = intervals.ratio_interval(ratio, self.options.seed, metric.bounds, alpha)
        counts = len(ratio.totals), *_counts(values, used, chosen)
        return Estimate(key[0], arm, None, key[1], group, *interval, *counts)


def shared_prompts(first: Measured, second: Measured, chosen: np.ndarray) -> np.ndarray:
    return chosen[(first.values.weights[chosen] > 0) & (second.values.weights[chosen] > 0)]


def _alpha(arm: Arm) -> float | None:
    """Where a run could stop early, only a confidence sequence holds, for any of its numbers."""
    return intervals.LEVEL if arm.facts.stopping else None


def _plan(arm: Arm, baseline: Arm, attribute: str | None) -> Stopping | None:
    if not (plan := arm.facts.stopping) or arm.source != baseline.source:
        return None
    is_planned = arm.method in plan.methods and baseline.method == plan.baseline
    return plan if is_planned and attribute in plan.attributes else None


def _counts(values: MetricValues, used: np.ndarray, chosen: np.ndarray) -> tuple[int, int]:
    """The usable labels, and the abstentions, even of prompts left with too few to be used."""
    return int(values.images[used].sum()), int(values.abstained[chosen].sum())
