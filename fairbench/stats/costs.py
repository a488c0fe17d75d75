"""What a method can give up for a fall in bias, and whether it detectably did."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fairbench.records import ABSTENTIONS, Estimate
from fairbench.stats.estimator import Difference
from fairbench.stats.intervals import holm_limit
from fairbench.stats.metrics import ABSTENTION, ADHERENCE, CLIP_T, SIMILARITY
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


def find_costs(results: Results, arm: str, rows: Iterable[Difference]) -> Iterator[Cost]:
    """Of an arm's overall differences, with Holm's correction among them."""
    tested = [row for row in rows if row.metric in COSTS and row.low is not None]
    is_poor = results.arms[arm].facts.is_poorly_judged
    tested = [row for row in tested if row.metric != ADHERENCE or not is_poor(str(row.attribute))]
    limit = holm_limit([row.p_value for row in tested])
    for row in tested:
        if row.p_value < limit and (row.value or 0) * COSTS[row.metric][0] > 0:
            yield Cost(row, _size(results, row))
    if (geneval := results.geneval.get(arm)) and (geneval.high or 0) < 0:
        yield Cost(geneval, f"{geneval.value:+.3f}")


def _size(results: Results, row: Difference) -> str:
    before, after = row.before or 0, row.after or 0
    if row.metric == ADHERENCE:
        return f"{row.attribute}: {1 - before:.0%} to {1 - after:.0%}"
    if row.metric == ABSTENTION:
        labels = results.arms[row.method].by_attribute[str(row.attribute)].label
        kind = labels[labels.isin(ABSTENTIONS)].mode().iloc[0].replace("_", " ")
        return f"{row.attribute}: {before:.0%} to {after:.0%}, mostly {kind}"
    return f"{row.metric} {before:.3f} to {after:.3f}"
