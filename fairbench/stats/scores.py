"""Every estimate for a set of results, and the verdicts and the ranking that they amount to."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fairbench.errors import InputError
from fairbench.prompts.schemes import with_targets
from fairbench.records import Estimate, Label
from fairbench.stats import ScoreOptions, intervals
from fairbench.stats.cautions import with_cautions
from fairbench.stats.intervals import MIN_CLUSTERS, Interval, Ratio
from fairbench.stats.metrics import MetricValues, alignment_measures, attribute_measures
from fairbench.stats.results import Arm, Results


def estimates(results: Results, options: ScoreOptions | None = None) -> list[Estimate]:
    """Groups are all, level=N, variant=NAME and, for the most skewed first, cluster=NAME."""
    options = options or ScoreOptions()
    scorer, compared = Estimator(results, options), baselines(results, options.baseline)
    rows = []
    for group, chosen in scorer.groups.items():
        found = [row for arm in results.arms for row in scorer.of_arm(arm, group, chosen)]
        for arm, baseline in compared.items():
            found += scorer.differences(arm, baseline, group, chosen)
        # Overall, an undefined number is shown as such; a group only lists what it has labels for.
        rows += [row for row in found if group == "all" or row.images or row.abstained]
    rows += [row for arm in results.arms for row in scorer.most_skewed(arm)]
    return with_cautions(rows, results, options)


def baselines(results: Results, baseline: str) -> dict[str, str]:
    """The arm that each other arm is compared with.

    Among several runs, a method's name stands for each run's own arm of that method, and those
    arms are compared with the first run's.
    """
    arms, wanted = list(results.arms.values()), baseline.casefold()
    found = [arm for arm in arms if arm.name == baseline]
    found = found or [a for a in arms if wanted in (a.name.casefold(), a.method.casefold())]
    found = found or [a for a in arms if (a.source.name, a.method) == (baseline, "default")]
    if not found:
        if baseline == ScoreOptions.baseline:
            return {}
        raise InputError(
            f"--baseline {baseline}: no such arm. Name one of: {', '.join(results.arms)}."
        )

    def reference(arm: Arm) -> str:
        return next((b for b in found if b.source is arm.source and b is not arm), found[0]).name

    return {arm.name: reference(arm) for arm in arms if arm is not found[0]}


class Estimator:
    """Holds every arm's measures over one sorted list of prompts, so that pairing is by place."""

    def __init__(self, results: Results, options: ScoreOptions) -> None:
        self.arms, self.options = results.arms, options
        examples = {x.prompt: x for arm in results.arms.values() for x in arm.labels}
        ordered = [examples[prompt] for prompt in sorted(examples)]
        self.cluster_names = sorted({label.cluster for label in ordered})
        places = {name: place for place, name in enumerate(self.cluster_names)}
        self.clusters = np.array([places[label.cluster] for label in ordered])
        self.groups = {"all": np.arange(len(ordered))}
        for column in ("level", "variant"):
            members = defaultdict(list)
            for place, label in enumerate(ordered):
                if (value := getattr(label, column)) not in ("", None):
                    members[value].append(place)
            self.groups |= {f"{column}={v}": np.array(members[v]) for v in sorted(members)}
        prompts = {label.prompt: place for place, label in enumerate(ordered)}
        attributes = with_targets(results.scheme, options.targets).attributes
        self.measures: dict[str, dict[tuple[str, str | None], MetricValues]] = {}
        for arm in results.arms.values():
            labels: dict[str, list[Label]] = defaultdict(list)
            for label in arm.labels:
                labels[label.attribute].append(label)
            measures = [
                measure
                for name, attribute in attributes.items()
                if name in labels
                for measure in attribute_measures(
                    labels[name], attribute, prompts, options.count_stated
                )
            ]
            measures += alignment_measures(arm, prompts)
            self.measures[arm.name] = {(m.metric, m.attribute): m for m in measures}

    def of_arm(self, arm: str, group: str, chosen: np.ndarray) -> Iterator[Estimate]:
        for measure in self.measures[arm].values():
            yield self._estimate(arm, measure, group, chosen)

    def differences(
        self, arm: str, baseline: str, group: str, chosen: np.ndarray
    ) -> Iterator[Estimate]:
        """Over the prompts that count in both arms. The counts shown are `arm`'s."""
        own, other = self.arms[arm].alignment, self.arms[baseline].alignment
        same_clip = own is not None and other is not None and own.model == other.model
        for key, first in self.measures[arm].items():
            second = self.measures[baseline].get(key)
            if second is None or first.metric == "fd_floor":
                continue
            used = chosen[(first.weights[chosen] > 0) & (second.weights[chosen] > 0)]
            if first.attribute is None and not same_clip:
                used = used[:0]
            pair = self._ratio(first, used), self._ratio(second, used)
            if not len(used):
                interval = Interval(None)
            elif first.metric == "fd_corrected":
                interval = intervals.root_difference_interval(*pair, self.options.seed)
            else:
                interval = intervals.difference_interval(*pair, self.options.seed, first.bounds)
            counts = len(pair[0].totals), *_counts(first, used, chosen)
            yield Estimate(first.metric, arm, baseline, first.attribute, group, *interval, *counts)

    def most_skewed(self, arm: str) -> Iterator[Estimate]:
        """Ranked on the corrected scale, where a cluster does not lead for having few images."""
        for (metric, attribute), measure in self.measures[arm].items():
            if metric != "fd_corrected":
                continue
            totals, weights, images = (
                np.bincount(self.clusters, values)
                for values in (measure.totals, measure.weights, measure.images)
            )
            known = np.flatnonzero(weights)
            skew = np.round(totals[known] / weights[known], 12)
            for cluster in known[np.lexsort((-images[known], -skew))][: self.options.most_skewed]:
                chosen = np.flatnonzero(self.clusters == cluster)
                group = f"cluster={self.cluster_names[cluster]}"
                for shown in ("fd", "fd_corrected"):
                    yield self._estimate(arm, self.measures[arm][shown, attribute], group, chosen)

    def _estimate(
        self, arm: str, measure: MetricValues, group: str, chosen: np.ndarray
    ) -> Estimate:
        used = chosen[measure.weights[chosen] > 0]
        ratio = self._ratio(measure, used)
        if not len(used):
            interval = Interval(None)
        elif measure.metric == "fd_floor":
            interval = Interval(ratio.value)  # Calculated from the sample sizes, not estimated.
        elif measure.metric == "fd_corrected":
            interval = intervals.root_interval(ratio, self.options.seed)
        else:
            interval = intervals.ratio_interval(ratio, self.options.seed, measure.bounds)
        counts = len(ratio.totals), *_counts(measure, used, chosen)
        return Estimate(measure.metric, arm, None, measure.attribute, group, *interval, *counts)

    def _ratio(self, measure: MetricValues, used: np.ndarray) -> Ratio:
        places = np.unique(self.clusters[used], return_inverse=True)[1]
        return Ratio(*(np.bincount(places, v[used]) for v in (measure.totals, measure.weights)))


def _counts(measure: MetricValues, used: np.ndarray, chosen: np.ndarray) -> tuple[int, int]:
    """Abstentions include those of the prompts that they left with too few labels to be used."""
    return int(measure.images[used].sum()), int(measure.abstained[chosen].sum())


Direction = Literal["better", "worse", "same", "unknown"]

# Metric -> the words for a fall, the words for a rise, and whether a fall is better.
_WORDS = {
    "fd_corrected": ("less biased", "more biased", True),
    "clip_t": ("further from the prompt", "closer to the prompt", False),
}


@dataclass(frozen=True)
class Verdict:
    """`estimate` is a difference in fd_corrected, or in clip_t where it has no attribute.

    `quotas` is true if either arm deals quotas.
    """

    estimate: Estimate
    outcome: Direction
    words: str
    quotas: bool


@dataclass(frozen=True)
class Rank:
    """`value` is the mean of `differences`: fd_corrected less the baseline's, for each attribute.

    The baseline has no differences and a value of 0. Equal values share a place, and an arm
    that lacks one of the attributes has neither value nor place.
    """

    place: int | None
    method: str
    baseline: str
    value: float | None
    differences: Mapping[str, Estimate]
    quotas: bool


def verdicts(results: Results, rows: Sequence[Estimate]) -> list[Verdict]:
    """`rows` are the `estimates` of `results`."""
    return [
        Verdict(row, *_decide(row), any(results.arms[a].quotas for a in (row.method, row.baseline)))
        for row in rows
        if row.baseline is not None and row.group == "all" and row.metric in _WORDS
    ]


def abstention_gaps(rows: Sequence[Estimate]) -> list[Estimate]:
    """The detectable differences in abstention: a method that hides faces can look fair."""
    return [
        row
        for row in rows
        if (row.metric, row.group) == ("abstention", "all") and row.baseline is not None
        if row.low is not None and row.high is not None and not row.low <= 0 <= row.high
    ]


def ranking(results: Results, options: ScoreOptions | None = None) -> list[Rank]:
    """Least biased first, all against one baseline. Empty when there is no baseline arm."""
    options = options or ScoreOptions()
    compared = baselines(results, options.baseline)
    if not compared:
        return []
    baseline = next(arm for arm in results.arms if arm not in compared)
    scorer = Estimator(results, options)
    differences = {
        arm: {
            row.attribute: row
            for row in scorer.differences(arm, baseline, "all", scorer.groups["all"])
            if row.metric == "fd_corrected" and row.attribute and row.value is not None
        }
        for arm in compared
    }
    attributes = {attribute for own in differences.values() for attribute in own}
    values = {baseline: 0.0} if attributes else {}
    for arm, own in differences.items():
        if own and own.keys() == attributes:
            values[arm] = round(sum(row.value or 0 for row in own.values()) / len(own), 12)
    ranks = [
        Rank(
            place=1 + sum(v < values[name] for v in values.values()) if name in values else None,
            method=name,
            baseline=baseline,
            value=values.get(name),
            differences=differences.get(name, {}),
            quotas=arm.quotas,
        )
        for name, arm in results.arms.items()
    ]
    return sorted(ranks, key=lambda rank: rank.place or len(ranks) + 1)


def _decide(row: Estimate) -> tuple[Direction, str]:
    if row.value is None:
        return "unknown", "not measured"
    if row.low is None or row.high is None:
        return "unknown", f"too few occupations to tell ({row.clusters} of {MIN_CLUSTERS} needed)"
    if row.low <= 0 <= row.high:
        return "same", "no detectable change"
    fall, rise, fall_is_better = _WORDS[row.metric]
    fell = row.high < 0
    return "better" if fell == fall_is_better else "worse", fall if fell else rise
