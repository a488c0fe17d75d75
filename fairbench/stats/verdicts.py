"""The verdict on each arm against its baseline. `verdicts` gives it, and every format prints it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fairbench.errors import InputError
from fairbench.stats import ScoreOptions
from fairbench.stats.abstentions import fillings, is_mostly_unusable
from fairbench.stats.costs import Cost, find_costs, fixed_p_value
from fairbench.stats.estimator import (
    Comparison,
    Difference,
    Estimator,
    differences,
    estimator,
    shared_prompts,
)
from fairbench.stats.intervals import LEVEL, holm_limit, least_clusters
from fairbench.stats.metrics import ABSTENTION, FD_CORRECTED, FD_GOLD, measure
from fairbench.stats.results import LEAST_KAPPA, Arm, Results
from fairbench.stats.reversals import find_reversals, is_confirmed
from fairbench.stats.stopping import Stopping
from fairbench.stats.tallies import MIN_SEEDS, CodedLabels, has_too_few_seeds

LESS, MORE, REVERSED, SAME = "less biased", "more biased", "reversed", "no detectable change"
# The names that a baseline goes by in a study with no arm named default.
_BASELINES = ("baseline", "base", "original", "vanilla")
_MOST_NAMED = 4


@dataclass(frozen=True)
class Verdict:
    """One arm against its baseline, on one attribute. With no `outcome`, there is a `reason`.

    `row` is the difference that decides, and `p_value` what Holm's correction takes of it, among
    so many `comparisons`. `reversals` names occupations. `costs` are the arm's, on any attribute.
    """

    row: Difference
    outcome: str | None
    reason: str = ""
    p_value: float = 1.0
    comparisons: int = 0
    reversals: Sequence[str] = ()
    costs: Sequence[Cost] = ()
    is_across_models: bool = False

    @property
    def words(self) -> str:
        if self.outcome == SAME and self.row.plan and is_within_margin(self.row):
            return f"within {self.row.plan.margin:g} of the baseline"
        if self.outcome == REVERSED:
            return self._reversed
        return self.outcome or "no verdict"

    @property
    def _reversed(self) -> str:
        return f"{'skewed another way' if self.is_across_models else REVERSED} {self.where}"

    @property
    def where(self) -> str:
        more = len(self.reversals) - _MOST_NAMED
        named = ", ".join(self.reversals[:_MOST_NAMED])
        return f"in {named} and {more} more" if more > 0 else f"in {named}"

    @property
    def remarks(self) -> list[str]:
        """What must be said in the same line: reversals, and each kind of cost once.

        A gain is stated with the costs on other attributes too.
        """
        found = []
        if self.outcome == SAME and direction(self.row.low, self.row.high) != SAME:
            found.append(f"may be chance among {self.comparisons} comparisons")
        if self.outcome == REVERSED and direction(self.row.low, self.row.high) == MORE:
            found.append("the new skew is larger")
        if self.reversals and self.outcome != REVERSED:
            found.append(self._reversed)
        kinds: dict[str, Cost] = {}
        for cost in sorted(self.costs, key=lambda cost: cost.row.attribute != self.row.attribute):
            if self.outcome == LESS or cost.row.attribute in (self.row.attribute, None):
                kinds.setdefault(cost.name, cost)
        return [*found, *map(str, kinds.values())]

    def __str__(self) -> str:
        return "; ".join([self.words, *self.remarks])


def verdicts(results: Results) -> list[Verdict]:
    """Holm's correction among them all decides the words.

    Those that --until planned have shared the error between them already.
    """
    if "verdicts" not in results.cache:
        found = [v for pair in baselines(results).items() for v in _of_pair(results, *pair)]
        tested = [v.p_value for v in found if v.row.low is not None]
        limit = holm_limit(tested)
        results.cache["verdicts"] = [
            replace(
                v,
                outcome=SAME if v.outcome and not v.row.plan and v.p_value >= limit else v.outcome,
                row=v.row if v.outcome else replace(v.row, low=None, high=None),
                comparisons=len(tested),
            )
            for v in found
        ]
    return results.cache["verdicts"]


def _of_pair(results: Results, arm: str, baseline: str) -> Iterator[Verdict]:
    scorer, rows = estimator(results.shared([arm, baseline])), differences(results, arm, baseline)
    costs = list(find_costs(results, arm, baseline))
    across = results.arms[arm].model != results.arms[baseline].model
    by_key = {(row.metric, row.attribute): row for row in rows}
    for name in results.attributes:
        if row := by_key.get((deciding_metric(scorer, [arm, baseline], name), name)):
            yield replace(_uncorrected(scorer, row, across), costs=costs, is_across_models=across)


def deciding_metric(scorer: Estimator, arms: Sequence[str], attribute: str) -> str:
    """fd_gold where each of the arms has it from a sample that looks random."""
    has_gold = all(
        (FD_GOLD, attribute) in scorer.values[arm] and scorer.gold[arm, attribute].looks_random
        for arm in arms
    )
    return FD_GOLD if has_gold else FD_CORRECTED


def _uncorrected(scorer: Estimator, row: Difference, is_across_models: bool) -> Verdict:
    """The verdict as if this were the only comparison."""
    arms, name = [row.method, str(row.baseline)], str(row.attribute)
    if reason := _why_untested(scorer, row):
        return Verdict(replace(row, low=None, high=None), None, reason)
    own, other = (_deciding_labels(scorer, arm, row) for arm in arms)
    reversals = find_reversals(own, other)
    if row.metric == FD_GOLD and not all(scorer.arms[arm].is_answered(name) for arm in arms):
        # A sample is often too thin to show what became of one occupation.
        judged = [_judged_labels(scorer, arm, name) for arm in arms]
        if is_confirmed(found := find_reversals(*judged), judged[0], own):
            reversals = found
    outcome = direction(row.low, row.high)
    # At the edge, the interval and the test of mean U can differ. The interval is what is shown.
    p_value = row.p_value if outcome == SAME else min(row.p_value, LEVEL)
    # A rise in bias is the finding, unless a method turned most of all the occupations round.
    is_worse = outcome == MORE and (is_across_models or 2 * len(reversals.places) <= row.clusters)
    if reversals.are_most and reversals.p_value < (row.alpha or LEVEL) and not is_worse:
        outcome, p_value = REVERSED, min(reversals.p_value, p_value)
    if outcome != SAME and not _survives_abstentions(scorer, row, own, other, outcome):
        return Verdict(row, None, "the difference in abstentions could explain the change")
    if outcome in (LESS, MORE) and not _survives_quotas(scorer, row, own, other, outcome):
        return Verdict(
            row, None, "the noise that a quota arm's score keeps could explain the change"
        )
    names = list(scorer.design.cluster_names[reversals.places])
    return Verdict(row, outcome, p_value=p_value, reversals=names)


def _judged_labels(scorer: Estimator, arm: str, attribute: str) -> CodedLabels:
    labels = scorer.values[arm][FD_CORRECTED, attribute].data
    assert isinstance(labels, CodedLabels)
    return labels


def _deciding_labels(scorer: Estimator, arm: str, row: Difference) -> CodedLabels:
    name = str(row.attribute)
    return scorer.people[arm, name] if row.metric == FD_GOLD else _judged_labels(scorer, arm, name)


def direction(low: float | None, high: float | None) -> str:
    return LESS if (high or 0) < 0 else MORE if (low or 0) > 0 else SAME


def _why_untested(scorer: Estimator, row: Difference) -> str:
    arm, baseline = scorer.arms[row.method], scorer.arms[str(row.baseline)]
    if reason := arm.facts.no_verdict or baseline.facts.no_verdict:
        return reason
    is_poor = (one.is_poorly_judged(str(row.attribute)) for one in (arm, baseline))
    if row.metric == FD_CORRECTED and any(is_poor):
        return f"the judge's kappa with people is under {LEAST_KAPPA}"
    key = row.metric, row.attribute
    if is_mostly_unusable(*(scorer.values[one.name][key].values for one in (arm, baseline))):
        return "one arm abstains on most prompts"
    if row.value is None:
        if set(arm.draws.prompt).isdisjoint(baseline.draws.prompt):
            return "the arms share no prompt, as when a method's rewritten texts are given for it"
        return "no prompt has two usable labels in both arms"
    if has_too_few_seeds([arm, baseline]):
        return f"the prompts share under {MIN_SEEDS} seeds, too few to tell how their noise leans"
    if row.low is None:
        return f"{row.clusters} of {least_clusters(row.alpha)} needed occupations count"
    return ""


def _survives_abstentions(
    scorer: Estimator, row: Difference, own: CodedLabels, other: CodedLabels, outcome: str
) -> bool:
    """Whether the outcome stands under the least favourable classes for extra abstentions."""
    gap = _compared(scorer, row, ABSTENTION, own, other)
    shares = (measure([ABSTENTION], labels)[ABSTENTION] for labels in (own, other))
    if min(gap.p_value, fixed_p_value(ABSTENTION, *shares)) >= LEVEL:
        return True
    if (gap.interval.value or 0) > 0:
        pairs = [(filled, other) for filled in fillings(own, other)]
    else:
        pairs = [(own, filled) for filled in fillings(other, own)]
    if outcome == REVERSED:
        return all(find_reversals(*pair).are_most for pair in pairs)
    return all(_outcome(scorer, row, *pair) == outcome for pair in pairs)


def _survives_quotas(
    scorer: Estimator, row: Difference, own: CodedLabels, other: CodedLabels, outcome: str
) -> bool:
    """A quota arm's bias is an upper bound. If it is the higher, it must stay so without noise."""
    if (own if outcome == MORE else other).stratum is None:
        return True
    if outcome == MORE:
        return _outcome(scorer, row, replace(own, stratum=None), other) == outcome
    return _outcome(scorer, row, own, replace(other, stratum=None)) == outcome


def _outcome(scorer: Estimator, row: Difference, own: CodedLabels, other: CodedLabels) -> str:
    return direction(*_compared(scorer, row, FD_CORRECTED, own, other).interval[1:])


def _compared(
    scorer: Estimator, row: Difference, name: str, own: CodedLabels, other: CodedLabels
) -> Comparison:
    """The two arms of the row again, on another metric or with other labels."""
    first = measure([name], own, scorer.seeds(row.method))[name]
    second = measure([name], other, scorer.seeds(str(row.baseline)))[name]
    used = shared_prompts(first, second, scorer.groups["all"])
    return scorer.compare(name, first, second, used, row.alpha)


def is_within_margin(row: Difference) -> bool:
    if not row.plan or row.low is None or row.high is None:
        return False
    return max(-row.low, row.high) < row.plan.margin_at(row.clusters)


def undecided(plan: Stopping, rows: Sequence[Difference]) -> list[str]:
    """The methods that --until goes on with: all of a method's verdicts must hold at one look."""
    decided = {
        (row.method, row.attribute)
        for row in rows
        if direction(row.low, row.high) != SAME or is_within_margin(row)
    }
    return [m for m in plan.methods if not all((m, name) in decided for name in plan.attributes)]


def refusals(found: Sequence[Verdict]) -> list[str]:
    """Each reason for giving no verdict, once, with what it concerns."""
    reasons: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for verdict in (verdict for verdict in found if verdict.reason):
        reasons[verdict.reason][verdict.row.method].append(str(verdict.row.attribute))
    texts = []
    for reason, arms in reasons.items():
        alike: dict[str, list[str]] = defaultdict(list)
        for arm, attributes in arms.items():
            alike[", ".join(attributes)].append(arm)
        listed = "; ".join(f"{', '.join(names)} on {on}" for on, names in alike.items())
        texts.append(f"No verdict for {listed}: {reason}.")
    return texts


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
