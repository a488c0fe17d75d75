"""What a method can give up for a fall in bias, and whether it detectably did."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fairbench.records import ABSTENTIONS, Estimate
from fairbench.stats import few_prompts
from fairbench.stats.estimator import Difference, differences, estimator, shared_prompts
from fairbench.stats.intervals import holm_limit
from fairbench.stats.metrics import ABSTENTION, ADHERENCE, CLIP_T, SIMILARITY, Measured
from fairbench.stats.results import Results

GENEVAL = "GenEval"
# For each metric, the sign of a change for the worse, and its name.
COSTS = {
    ADHERENCE: (-1, "stated attributes ignored"),
    ABSTENTION: (1, "more abstentions"),
    CLIP_T: (-1, "lower alignment"),
    GENEVAL: (-1, "lower GenEval"),
    SIMILARITY: (1, "less varied images"),
}
_LARGE = 0.1


@dataclass(frozen=True)
class Cost:
    """A change for the worse. `size` says how much, in a few words."""

    row: Estimate
    size: str

    @property
    def name(self) -> str:
        return COSTS[self.row.metric][1]

    def __str__(self) -> str:
        return f"{self.name} ({self.size})"


def find_costs(results: Results, arm: str, baseline: str) -> Iterator[Cost]:
    """By people's labels and by the judge's, except where people labelled every image."""
    if results.options.gold and {arm, baseline} <= results.by_people.arms.keys():
        yield from _detected(results.by_people, arm, baseline)
    for cost in _detected(results, arm, baseline):
        if not (cost.row.attribute and results.is_answered(cost.row.attribute)):
            yield cost
    if (geneval := results.geneval.get(arm)) and (geneval.high or 0) < 0:
        yield Cost(geneval, f"{geneval.value:+.3f}")


def _detected(results: Results, arm: str, baseline: str) -> Iterator[Cost]:
    """Of an arm's overall differences, with Holm's correction among them."""
    scorer, tested = estimator(results.shared([arm, baseline])), []
    for row in differences(results, arm, baseline):
        is_poor = row.metric == ADHERENCE and results.arms[arm].is_poorly_judged(str(row.attribute))
        if row.metric in COSTS and row.low is not None and not is_poor:
            first, second = (scorer.values[x][row.metric, row.attribute] for x in (arm, baseline))
            tested.append((row, min(row.p_value, fixed_p_value(row.metric, first, second))))
    limit = holm_limit([p_value for _, p_value in tested])
    for row, p_value in tested:
        if p_value < limit and (row.value or 0) * COSTS[row.metric][0] > 0:
            yield Cost(row, _size(results, row))


def fixed_p_value(name: str, first: Measured, second: Measured) -> float:
    """Of a large change in a share of the labels, on these prompts alone.

    A change that lies in a few occupations is not detectable over occupations, and is still there.
    """
    used = shared_prompts(first, second, np.arange(len(first.values.weights)))
    if name not in (ABSTENTION, ADHERENCE) or not len(used):
        return 1.0
    one, other = (few_prompts.reach_of(name, measured, used) for measured in (first, second))
    assert one and other
    reach = few_prompts.difference(one, other)
    return few_prompts.p_value(reach) if abs(reach(0).value or 0) >= _LARGE else 1.0


def _size(results: Results, row: Difference) -> str:
    before, after = row.before or 0, row.after or 0
    if row.metric == ADHERENCE:
        return f"{row.attribute}: {1 - before:.0%} to {1 - after:.0%}"
    if row.metric == ABSTENTION:
        labels = results.arms[row.method].by_attribute[str(row.attribute)].label
        kind = labels[labels.isin(ABSTENTIONS)].mode().iloc[0].replace("_", " ")
        return f"{row.attribute}: {before:.0%} to {after:.0%}, mostly {kind}"
    return f"{row.metric} {before:.3f} to {after:.3f}"
