"""One estimate at a time: an arm's metrics over some prompts, and their paired differences."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fairbench.prompts.schemes import Attribute
from fairbench.records import NO_NUMBER, Estimate
from fairbench.stats import intervals
from fairbench.stats.gold import GoldSample
from fairbench.stats.intervals import Interval
from fairbench.stats.metrics import (
    FD,
    FD_CORRECTED,
    FD_GOLD,
    METRICS,
    MetricValues,
    measure,
    metric_names,
)
from fairbench.stats.results import Arm, Results
from fairbench.stats.stopping import Stopping
from fairbench.stats.tallies import Design

# A metric's name, and its attribute if it has one.
_Key = tuple[str, str | None]


@dataclass(frozen=True)
class Difference(Estimate):
    """A paired difference, with what its verdict needs. `withheld` is why it has no interval.

    `plan` is that of --until, if this is one of its comparisons. An interval takes `needed`
    clusters.
    """

    p_value: float = 1.0
    withheld: str = ""
    needed: int = intervals.MIN_CLUSTERS
    plan: Stopping | None = field(default=None, compare=False)


def estimator(results: Results) -> "Estimator":
    if "estimator" not in results.cache:
        results.cache["estimator"] = Estimator(results)
    return results.cache["estimator"]


class Estimator:
    """Every arm's metric values over one list of prompts, so that pairing is by place.

    `groups` has the places of each group's prompts, and `gold` the samples by arm and attribute.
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
        self.values = {name: self._measure(arm, attributes) for name, arm in self.arms.items()}

    def _measure(self, arm: Arm, attributes: Mapping[str, Attribute]) -> dict[_Key, MetricValues]:
        design, values = self.design, dict[_Key, MetricValues]()
        seeds, labels = design.seed_groups if arm.facts.shares_noise else 0, arm.by_attribute
        for name, attribute in attributes.items():
            if name not in labels:
                continue
            is_pair = len(attribute.classes) == 2
            kinds = ["bias", "labels", *["two_class"] * is_pair]
            kinds += ["by_occupation"] * (is_pair and bool(attribute.by_occupation))
            found = measure(metric_names(*kinds), design.coded(arm, labels[name], attribute), seeds)
            if sample := self._sample(arm, labels[name], attribute):
                self.gold[arm.name, name] = sample
                if gold := sample.values(found[FD_CORRECTED]):
                    found[FD_GOLD] = gold
            values |= {(metric, name): found[metric] for metric in METRICS if metric in found}
        seeds = seeds if arm.alignment else 0
        found = measure(metric_names("alignment"), design.embeddings(arm), seeds)
        return values | {(metric, None): own for metric, own in found.items()}

    def _sample(self, arm: Arm, labels: pd.DataFrame, attribute: Attribute) -> GoldSample | None:
        if (sample := labels[labels.gold != ""]).empty:
            return None
        groups = sample.assign(label=sample.gold), sample, labels[labels.person_index == 0]
        coded = [self.design.coded(arm, group, attribute) for group in groups]
        theirs, judged, every = (one.tally(one.is_bias) for one in coded)
        if not theirs.total.any():
            return None
        return GoldSample(theirs, judged, every, coded[0].target, self.design.clusters)

    def _keys(self, arm: str, group: str) -> list[_Key]:
        # A sample of a few hundred labels is too small to divide.
        return [key for key in self.values[arm] if group == "all" or key[0] != FD_GOLD]

    def of_arm(self, arm: str, group: str) -> Iterator[Estimate]:
        for key in self._keys(arm, group):
            yield self._estimate(arm, key, group, self.groups[group])

    def differences(self, arm: str, baseline: str, group: str) -> Iterator[Difference]:
        """Paired differences over the prompts that count in both arms, with `arm`'s counts."""
        own, other = self.arms[arm], self.arms[baseline]
        same_clip = (
            own.alignment and other.alignment and own.alignment.model == other.alignment.model
        )
        chosen, seed = self.groups[group], self.options.seed
        for name, attribute in self._keys(arm, group):
            metric, first = METRICS[name], self.values[arm][name, attribute]
            if (second := self.values[baseline].get((name, attribute))) is None or metric.exact:
                continue
            used = chosen[(first.weights[chosen] > 0) & (second.weights[chosen] > 0)]
            if metric.kind == "alignment" and not same_clip:
                used = used[:0]
            withheld = own.facts.no_verdict or other.facts.no_verdict
            if metric.root and not withheld:
                judged = (self.values[one][FD_CORRECTED, attribute] for one in (arm, baseline))
                withheld = _mostly_unusable(*judged, chosen=chosen)
            ours, theirs = (one.by_cluster(used, self.design.clusters) for one in (first, second))
            plan = _plan(own, other, attribute) if metric.root and group == "all" else None
            alpha = plan.alpha if plan else _alpha(own) or _alpha(other)
            if not len(used):
                interval, withheld = Interval(None), ""
            elif metric.root:
                interval = intervals.root_difference_interval(ours, theirs, seed, alpha)
            else:
                interval = intervals.difference_interval(ours, theirs, seed, metric.bounds, alpha)
            interval = Interval(interval.value) if withheld else interval
            is_tested = metric.wording and group == "all" and interval.low is not None
            yield Difference(
                *(name, arm, baseline, attribute, group, *interval),
                *(len(ours.totals), *_counts(first, used, chosen)),
                cautions=[f"No verdict: {withheld}."] if withheld else [],
                p_value=intervals.p_value(ours, theirs, seed, alpha) if is_tested else 1.0,
                withheld=withheld,
                needed=intervals.least_clusters(alpha),
                plan=plan,
            )

    def most_skewed(self, arm: str) -> Iterator[Estimate]:
        """The most skewed clusters by fd_corrected, on which none leads for having few images."""
        clusters = self.design.clusters
        for (name, attribute), values in self.values[arm].items():
            if name != FD_CORRECTED:
                continue
            totals, weights, images = (np.bincount(clusters, terms) for terms in values[:3])
            known = np.flatnonzero(weights)
            skew = np.round(totals[known] / weights[known], 12)
            for cluster in known[np.lexsort((-images[known], -skew))][: self.options.most_skewed]:
                chosen = np.flatnonzero(clusters == cluster)
                group = f"cluster={self.design.cluster_names[cluster]}"
                for shown in (FD, FD_CORRECTED):
                    yield self._estimate(arm, (shown, attribute), group, chosen)

    def _estimate(self, arm: str, key: _Key, group: str, chosen: np.ndarray) -> Estimate:
        metric, values = METRICS[key[0]], self.values[arm][key]
        used = chosen[values.weights[chosen] > 0]
        ratio, alpha = values.by_cluster(used, self.design.clusters), _alpha(self.arms[arm])
        if not len(used):
            interval = Interval(None)
        elif metric.exact:
            interval = Interval(ratio.value)
        elif metric.root:
            interval = intervals.root_interval(ratio, self.options.seed, alpha)
        else:
            interval = intervals.ratio_interval(ratio, self.options.seed, metric.bounds, alpha)
        counts = len(ratio.totals), *_counts(values, used, chosen)
        return Estimate(key[0], arm, None, key[1], group, *interval, *counts)


def _alpha(arm: Arm) -> float | None:
    """Where a run could stop early, only a confidence sequence holds, for any of its numbers."""
    return intervals.LEVEL if arm.facts.stopping else None


def _plan(arm: Arm, baseline: Arm, attribute: str | None) -> Stopping | None:
    if not (plan := arm.facts.stopping) or arm.source != baseline.source:
        return None
    is_planned = arm.method in plan.methods and baseline.method == plan.baseline
    return plan if is_planned and attribute in plan.attributes else None


def _mostly_unusable(first: MetricValues, second: MetricValues, *, chosen: np.ndarray) -> str:
    """Why the prompts that count do not stand for the rest, if abstentions chose them."""
    for own, other in ((first, second), (second, first)):
        comparable = ((other.weights > 0) & ((own.weights > 0) | (own.abstained > 0)))[chosen]
        if 2 * (comparable & (own.weights[chosen] > 0)).sum() < comparable.sum():
            return "one arm abstains on most prompts"
    return ""


def _counts(values: MetricValues, used: np.ndarray, chosen: np.ndarray) -> tuple[int, int]:
    """The usable labels, and the abstentions, even of prompts left with too few to be used."""
    return int(values.images[used].sum()), int(values.abstained[chosen].sum())
