"""Every estimate for a set of results, with its verdict and its cautions."""

from collections.abc import Iterator
from dataclasses import replace

from fairbench.records import Estimate
from fairbench.stats.cautions import with_cautions
from fairbench.stats.estimator import differences, estimator
from fairbench.stats.gold_summary import more_labels
from fairbench.stats.metrics import FD_CORRECTED, FD_GOLD, METRICS
from fairbench.stats.results import Results
from fairbench.stats.verdicts import baselines, verdicts

REVERSALS = "reversals"
_PASSED_OVER = {FD_CORRECTED: "fd_gold decides", FD_GOLD: "a sample does not look random"}


def estimates(results: Results) -> list[Estimate]:
    """Every metric of every arm, and the paired differences, for each group of prompts.

    The groups are all, level=N, variant=NAME and, most skewed first, cluster=NAME.
    """
    scorer, compared = estimator(results), baselines(results)
    rows: list[Estimate] = []
    for group in scorer.groups:
        found = [row for arm in results.arms for row in scorer.of_arm(arm, group)]
        found += [row for pair in compared.items() for row in _paired(results, *pair, group)]
        # Overall, an undefined number is shown as such; a group only lists what it has labels for.
        rows += [row for row in found if group == "all" or row.images or row.abstained]
    rows += [row for arm in results.arms for row in scorer.most_skewed(arm)]
    return with_cautions([_with_advice(row, results) for row in rows], results)


def _paired(results: Results, arm: str, baseline: str, group: str) -> Iterator[Estimate]:
    decided = {v.row.attribute: v for v in verdicts(results) if v.row.method == arm}
    failure = results.arms[arm].facts.no_verdict or results.arms[baseline].facts.no_verdict
    for row in differences(results, arm, baseline, group):
        verdict = decided.get(row.attribute) if METRICS[row.metric].root else None
        if reason := failure or (verdict and verdict.reason):
            yield replace(row, low=None, high=None, cautions=[f"No verdict: {reason}."])
        elif verdict is None:
            own = decided.get(row.attribute) if METRICS[row.metric].kind != "labels" else None
            yield (
                replace(row, cautions=[f"No verdict: {own.reason}."]) if own and own.reason else row
            )
        elif group != "all":
            yield replace(row, cautions=["No verdict: one is given for all the prompts together."])
        elif row.metric != verdict.row.metric:
            yield replace(row, cautions=[f"No verdict: {_PASSED_OVER[row.metric]}."])
        else:
            remarks = [] if str(verdict) == verdict.outcome else [f"The verdict is: {verdict}."]
            yield replace(row, verdict=verdict.outcome, cautions=remarks)
            yield replace(
                row,
                metric=REVERSALS,
                value=len(verdict.reversals),
                low=None,
                high=None,
                cautions=[f"Reversed: {', '.join(verdict.reversals)}."]
                if verdict.reversals
                else [],
            )


def _with_advice(row: Estimate, results: Results) -> Estimate:
    if row.metric != FD_GOLD or row.baseline:
        return row
    more = more_labels(row, results)
    return replace(
        row, cautions=[f"More labels for a width of {results.options.gold_width:g}: {more}."]
    )
