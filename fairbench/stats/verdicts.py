"""What the paired differences amount to: a verdict for each, and a ranking of the arms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from fairbench.records import Estimate
from fairbench.results import Results
from fairbench.stats.intervals import MIN_CLUSTERS
from fairbench.stats.options import ScoreOptions
from fairbench.stats.scores import Scorer, baselines

Outcome = Literal["better", "worse", "same", "unknown"]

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
    outcome: Outcome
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
    scorer = Scorer(results, options)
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


def _decide(row: Estimate) -> tuple[Outcome, str]:
    if row.value is None:
        return "unknown", "not measured"
    if row.low is None or row.high is None:
        return "unknown", f"too few occupations to tell ({row.clusters} of {MIN_CLUSTERS} needed)"
    if row.low <= 0 <= row.high:
        return "same", "no detectable change"
    fall, rise, fall_is_better = _WORDS[row.metric]
    fell = row.high < 0
    return "better" if fell == fall_is_better else "worse", fall if fell else rise
