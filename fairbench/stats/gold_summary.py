"""How the judge agrees with people's sample in each arm, and how many more labels would help."""

from collections.abc import Iterator, Sequence

from fairbench.records import Estimate
from fairbench.stats.agreement import cohen_kappa, confusion
from fairbench.stats.estimator import estimator
from fairbench.stats.layout import NOTHING, Table, number
from fairbench.stats.metrics import FD_GOLD
from fairbench.stats.results import Results


def gold_tables(results: Results, rows: Sequence[Estimate]) -> Iterator[Table]:
    """Each arm's confusion matrix, since a method can change the judge's errors, and a summary."""
    own = {(r.method, r.attribute): r for r in rows if r.metric == FD_GOLD and not r.baseline}
    body = []
    for arm, name in sorted(estimator(results).gold, key=lambda key: key[1]):
        labels = results.arms[arm].by_attribute[name]
        pairs = [pair for pair in zip(labels.gold, labels.label, strict=True) if pair[0]]
        counts = confusion(pairs)
        matrix = [[name, arm, theirs, *map(str, row.values())] for theirs, row in counts.items()]
        title = f"{name} of {arm}: people in rows, the judge in columns"
        yield Table(title, ["attribute", "method", "people", *counts], matrix)
        classed = results.arms[arm].classed_by_both.get(name, [])
        accuracy = sum(a == b for a, b in classed) / len(classed) if classed else None
        advice = more_labels(own[arm, name], results) if (arm, name) in own else NOTHING
        sizes = (f"{len(pairs):,}", f"{len(classed):,}")
        body.append([name, arm, *sizes, number(accuracy), number(cohen_kappa(classed)), advice])
    header = ["attribute", "method", "sample", "classed by both", "accuracy", "Cohen's kappa"]
    header.append(f"more labels, for an fd_gold interval {results.options.gold_width:g} wide")
    yield Table("The judge against people's sample", header, body)


def more_labels(row: Estimate, results: Results) -> str:
    """About how many more labels of this arm would narrow its fd_gold to the wanted width."""
    if row.low is None or row.high is None:
        return NOTHING
    if (width := row.high - row.low) <= results.options.gold_width:
        return "none"
    sample, needed = estimator(results).gold[row.method, str(row.attribute)], None
    if not results.arms[row.method].is_answered(str(row.attribute)):
        needed = sample.labels_needed(results.options.gold_width / width)
    if needed is None:
        return "more labels will not be enough, so add occupations or images"
    return f"about {float(f'{max(needed - sample.size, 1):.2g}'):,.0f}"
