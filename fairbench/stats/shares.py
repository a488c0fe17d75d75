"""Each occupation's class counts and shares, as a tidy table."""

import json
from dataclasses import dataclass, fields
from typing import Any

from fairbench.records import Estimate
from fairbench.stats import layout
from fairbench.stats.cautions import with_cautions
from fairbench.stats.counts import class_counts
from fairbench.stats.few_prompts import Z, of_share
from fairbench.stats.intervals import Interval
from fairbench.stats.results import Results
from fairbench.store.cells import csv_text

_TITLE = "Class shares by occupation"
_WILSON = (
    "low and high are a 95% Wilson interval, which takes an occupation's labels as right and as "
    "independent draws."
)


@dataclass(frozen=True)
class Share:
    """How many of an occupation's usable labels name a class. With none, `share` is None."""

    method: str
    cluster: str
    attribute: str
    class_: str
    count: int
    share: float | None
    low: float | None
    high: float | None
    target: float | None


COLUMNS = [field.name.removesuffix("_") for field in fields(Share)]


def wilson(count: int, size: int) -> Interval:
    return of_share(count, size)(Z) if size else Interval(None)


def share_rows(results: Results) -> list[Share]:
    """A row for each arm, occupation, attribute and class, over the labels that count as bias."""
    rows = []
    for arm in results.arms.values():
        names = [name for name in results.attributes if name in arm.by_attribute]
        counts = {name: class_counts(results, arm.name, name).to_dict("index") for name in names}
        for cluster in sorted({cluster for own in counts.values() for cluster in own}):
            for name in (name for name in names if cluster in counts[name]):
                own = counts[name][cluster]
                target = results.scheme.attributes[name].target_of(cluster)
                for place, (label, count) in enumerate(own.items()):
                    interval = wilson(count, sum(own.values()))
                    share = target[place] if target else None
                    rows.append(Share(arm.name, cluster, name, label, count, *interval, share))
    return rows


def share_records(results: Results) -> list[dict[str, Any]]:
    """The rows of `score --shares --json`: the `COLUMNS`, and each row's cautions."""
    rows = share_rows(results)
    pairs = dict.fromkeys((row.method, row.attribute) for row in rows)
    # Cautions are addressed to estimates, and one that is about no metric concerns a share too.
    blank = [Estimate("share", arm, None, a, "all", None, None, None, 0, 0, 0) for arm, a in pairs]
    cautions = {(x.method, x.attribute): x.cautions for x in with_cautions(blank, results)}
    return [
        dict(zip(COLUMNS, vars(row).values(), strict=True))
        | {"cautions": list(cautions[row.method, row.attribute])}
        for row in rows
    ]


def render_shares(results: Results, form: str) -> str:
    """The output of `score --shares`, in one of the formats of `score`."""
    records = share_records(results)
    if form == "json":
        return json.dumps(records, indent=1, allow_nan=False) + "\n"
    if form == "csv":
        cells = ({**record, "cautions": " ".join(record["cautions"])} for record in records)
        return csv_text([*COLUMNS, "cautions"], cells)
    body = [[_cell(record[column]) for column in COLUMNS] for record in records]
    table = layout.Table(_TITLE, COLUMNS, body)
    notes = [_WILSON, *dict.fromkeys(text for record in records for text in record["cautions"])]
    if form == "latex":
        parts = [r"% Needs \usepackage{booktabs}.", layout.latex(table, " ".join(notes))]
    elif form == "markdown":
        parts = [layout.markdown(table), *map(layout.markdown_text, notes)]
    else:
        parts = [layout.terminal(table), "\n".join(notes)]
    return "\n\n".join(parts) + "\n"


def _cell(value: str | float | None) -> str:
    return str(value) if isinstance(value, str | int) else layout.number(value)
