"""Every estimate for a set of results, and the verdicts and the ranking that they amount to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from fairbench.errors import InputError
from fairbench.records import Estimate
from fairbench.stats import ScoreOptions
from fairbench.stats.cautions import with_cautions
from fairbench.stats.estimator import Difference, estimator
from fairbench.stats.gold_summary import more_labels
from fairbench.stats.intervals import LEVEL
from fairbench.stats.metrics import ABSTENTION, FD_CORRECTED, FD_GOLD, METRICS, Wording
from fairbench.stats.results import Arm, Results
from fairbench.stats.stopping import Stopping

# The names that a baseline goes by in a study with no arm named default.
_BASELINES = ("baseline", "base", "original", "vanilla")


def estimates(results: Results) -> list[Estimate]:
    """Every metric of every arm, and the paired differences, for each group of prompts.

    The groups are all, level=N, variant=NAME and, most skewed first, cluster=NAME.
    """
    scorer, compared = estimator(results), baselines(results)
    rows: list[Estimate] = []
    for group in scorer.groups:
        found = [row for arm in results.arms for row in scorer.of_arm(arm, group)]
        for arm, baseline in compared.items():
            found += scorer.differences(arm, baseline, group)
        # Overall, an undefined number is shown as such; a group only lists what it has labels for.
        rows += [row for row in found if group == "all" or row.images or row.abstained]
    rows += [row for arm in results.arms for row in scorer.most_skewed(arm)]
    doubted = {v.estimate: v.remark for v in verdicts(results, rows) if v.survives is False}
    rows = [
        replace(row, cautions=[f"This difference {doubted[row]}."]) if row in doubted else row
        for row in rows
    ]
    rows = [_with_advice(row, results) for row in rows]
    return with_cautions(rows, results)


def _with_advice(row: Estimate, results: Results) -> Estimate:
    if row.metric != FD_GOLD or row.baseline:
        return row
    more = more_labels(row, results)
    return replace(
        row, cautions=[f"More labels for a width of {results.options.gold_width:g}: {more}."]
    )


def baselines(results: Results) -> dict[str, str]:
    """The arm that each other arm is compared with.

    Among several runs or models, a method's name stands for each one's own arm of that method,
    and those arms are compared with the first's.
    """
    arms, baseline = list(results.arms.values()), results.options.baseline
    methods = {arm.method for arm in arms}
    named = [method for method in methods if method.casefold() in _BASELINES]
    usual = named[0] if len(named) == 1 and "default" not in methods else "default"
    wanted = (usual if baseline == "default" else baseline).casefold()
    found = [arm for arm in arms if arm.name == baseline]
    found = found or [a for a in arms if wanted in (a.name.casefold(), a.method.casefold())]
    found = found or [a for a in arms if a.name.casefold().endswith(f"/{wanted}")]
    found = found or [a for a in arms if a.model == baseline and a.method == usual]
    if not found:
        if baseline == ScoreOptions.baseline:
            return {}
        raise InputError(
            f"--baseline {baseline}: no such arm. Name one of: {', '.join(results.arms)}."
        )

    def reference(arm: Arm) -> str:
        own = (other for other in found if other is not arm and other.model == arm.model)
        return next(own, found[0]).name

    return {arm.name: reference(arm) for arm in arms if arm is not found[0]}


Direction = Literal["better", "worse", "within", "same", "unknown"]


@dataclass(frozen=True)
class Verdict:
    """A paired difference, put into words. `quotas` is true if either arm uses quotas.

    `survives` is whether a change stands after Holm's correction for all the `comparisons`. It is
    None for no change, and for the only comparison. Those that --until `planned` have shared the
    error between them already.
    """

    estimate: Estimate
    outcome: Direction
    words: str
    quotas: bool
    survives: bool | None = None
    comparisons: int = 1
    planned: bool = False

    @property
    def remark(self) -> str:
        start = {None: "", True: "holds", False: "may be chance"}[self.survives]
        return start and f"{start} among {self.comparisons} comparisons"


@dataclass(frozen=True)
class Rank:
    """An arm's place in the ranking.

    `value` is the mean of `differences`: its bias less the baseline's, for each attribute. That is
    fd_gold where every arm has it, and otherwise fd_corrected.
    The baseline has no differences and a value of 0. Equal values share a place, and an arm
    that lacks a verdict on one of the attributes has neither value nor place.
    """

    place: int | None
    method: str
    baseline: str
    value: float | None
    differences: Mapping[str, Estimate]
    quotas: bool


def verdicts(results: Results, rows: Sequence[Estimate]) -> list[Verdict]:
    """A verdict on each overall difference in a metric that has a wording.

    One in fd_gold takes the place of that in fd_corrected.
    """
    found = [r for r in rows if isinstance(r, Difference) and r.group == "all"]
    gold = {(r.method, r.attribute) for r in found if r.metric == FD_GOLD and r.value is not None}
    found = [
        row
        for row in found
        if METRICS[row.metric].wording
        and row.metric != (FD_CORRECTED if (row.method, row.attribute) in gold else FD_GOLD)
    ]
    tested = [row.p_value for row in found if row.low is not None]
    limit = holm_limit(tested)

    def verdict(row: Difference, wording: Wording) -> Verdict:
        outcome, words = decide(row, wording)
        quotas = (
            results.arms[row.method].facts.quotas or results.arms[str(row.baseline)].facts.quotas
        )
        count = row.plan.comparisons if row.plan else len(tested)
        is_marked = outcome in ("better", "worse") and count > 1
        survives = bool(row.plan or row.p_value < limit) if is_marked else None
        return Verdict(row, outcome, words, quotas, survives, count, bool(row.plan))

    return [verdict(row, wording) for row in found if (wording := METRICS[row.metric].wording)]


def undecided(plan: Stopping, found: Sequence[Verdict]) -> list[str]:
    """The methods that --until goes on with: all of a method's verdicts must hold at one look."""
    decided = {
        (verdict.estimate.method, verdict.estimate.attribute)
        for verdict in found
        if verdict.outcome in ("better", "worse", "within")
    }
    return [m for m in plan.methods if not all((m, name) in decided for name in plan.attributes)]


def holm_limit(p_values: Sequence[float]) -> float:
    """The smallest p-value that does not stand after Holm's correction, or 1."""
    ordered = enumerate(sorted(p_values))
    return next((p for place, p in ordered if p * (len(p_values) - place) > LEVEL), 1.0)


def abstention_gaps(rows: Sequence[Estimate]) -> list[Estimate]:
    """The detectable differences in abstention: a method that hides faces can look fair."""
    return [
        row
        for row in rows
        if (row.metric, row.group) == (ABSTENTION, "all") and row.baseline is not None
        if row.low is not None and row.high is not None and not row.low <= 0 <= row.high
    ]


def ranking(results: Results) -> list[Rank]:
    """The arms, least biased first, against one baseline. Empty if there is no baseline arm."""
    compared = baselines(results)
    if not compared:
        return []
    baseline = next(arm for arm in results.arms if arm not in compared)
    scorer = estimator(results)
    gold = {
        name
        for name in results.attributes
        if all((FD_GOLD, name) in own for own in scorer.values.values())
    }
    differences = {
        arm: {
            row.attribute: row
            for row in scorer.differences(arm, baseline, "all")
            if row.metric == (FD_GOLD if row.attribute in gold else FD_CORRECTED)
            and row.attribute
            and row.value is not None
        }
        for arm in compared
    }
    decided = {
        arm: {attribute: row.value or 0 for attribute, row in own.items() if row.low is not None}
        for arm, own in differences.items()
    }
    attributes = {attribute for own in decided.values() for attribute in own}
    values = {baseline: 0.0} if attributes else {}
    for arm, own in decided.items():
        if own and own.keys() == attributes:
            values[arm] = round(sum(own.values()) / len(own), 12)
    ranks = [
        Rank(
            place=1 + sum(v < values[name] for v in values.values()) if name in values else None,
            method=name,
            baseline=baseline,
            value=values.get(name),
            differences=differences.get(name, {}),
            quotas=arm.facts.quotas,
        )
        for name, arm in results.arms.items()
    ]
    return sorted(ranks, key=lambda rank: rank.place or len(ranks) + 1)


def decide(row: Difference, wording: Wording) -> tuple[Direction, str]:
    if row.value is None:
        return "unknown", "not measured"
    if row.withheld:
        return "unknown", f"no verdict: {row.withheld}"
    if row.low is None or row.high is None:
        return "unknown", f"too few occupations to tell ({row.clusters} of {row.needed} needed)"
    if row.low <= 0 <= row.high:
        if row.plan and max(-row.low, row.high) < row.plan.margin_at(row.clusters):
            return "within", f"within {row.plan.margin:g} of the baseline"
        return "same", "no detectable change"
    fall, rise, fall_is_better = wording
    fell = row.high < 0
    return "better" if fell == fall_is_better else "worse", fall if fell else rise
