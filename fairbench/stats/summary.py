"""The estimates in full, as CSV, JSON, Markdown or LaTeX."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import fields

from fairbench.records import Estimate
from fairbench.stats import layout
from fairbench.stats.cautions import footnotes
from fairbench.stats.costs import COSTS
from fairbench.stats.counts import leading_class
from fairbench.stats.gold_summary import gold_tables
from fairbench.stats.layout import NOTHING, Table, number, with_interval
from fairbench.stats.metrics import (
    ABSTENTION,
    FD,
    FD_CORRECTED,
    FD_GOLD,
    METRICS,
    metric_names,
)
from fairbench.stats.results import Results
from fairbench.stats.standings import rankings
from fairbench.stats.verdicts import refusals, verdicts
from fairbench.store.cells import csv_text


def tables(results: Results, rows: Sequence[Estimate]) -> list[Table]:
    """The summary tables that have rows."""
    page = _Page(results, rows)
    bias = metric_names("bias", "gold") if page.has_gold else metric_names("bias")
    found = [
        page.by_arm("Bias (0 is on target)", bias),
        page.by_arm(
            "Amplification (above 0 exaggerates the target's imbalance)",
            metric_names("by_occupation"),
        ),
        *gold_tables(results, rows),
        page.by_arm("Two-class attributes (ENTIGEN)", metric_names("two_class")),
        page.labels(),
        page.levels(),
        *map(page.variants, results.attributes),
        page.most_skewed(),
        page.alignment(),
        page.differences(),
        page.verdicts(),
        *page.ranks(),
    ]
    return [table for table in found if table.rows]


def _cell(row: Estimate | None) -> str:
    if row is None:
        return NOTHING
    return with_interval(row, signed=row.baseline is not None or METRICS[row.metric].signed)


class _Page:
    def __init__(self, results: Results, rows: Sequence[Estimate]) -> None:
        self.results, self.rows = results, rows
        self.own = {(r.metric, r.attribute, r.method, r.group): r for r in rows if not r.baseline}
        self.attributes, self._name = results.attributes, results.title
        self.has_gold = any(row.metric == FD_GOLD for row in rows)

    def by_arm(self, title: str, metrics: Sequence[str]) -> Table:
        body = [
            [attribute, self._name(arm), *self._cells(metrics, attribute, arm)]
            for attribute, arm in self._pairs(metrics[0])
        ]
        return Table(title, ["attribute", "method", *metrics], body)

    def labels(self) -> Table:
        # The counts are the abstention's, so its column comes straight after them.
        metrics = sorted(metric_names("labels"), key=lambda name: name != ABSTENTION)
        body = []
        for attribute, arm in self._pairs(ABSTENTION):
            row = self.own[ABSTENTION, attribute, arm, "all"]
            counts = [f"{count:,}" for count in (row.clusters, row.images, row.abstained)]
            shares = self._cells(metrics, attribute, arm)
            body.append([attribute, self._name(arm), *counts, *shares])
        header = ["clusters", "usable", "abstained", *metrics]
        return Table("Labels, stated attributes included", ["attribute", "method", *header], body)

    def levels(self) -> Table:
        levels = self._groups("level=")
        body = [
            [attribute, self._name(arm), metric]
            + [_cell(self.own.get((metric, attribute, arm, level))) for level in levels]
            for attribute, arm in self._pairs(FD)
            for metric in (FD, FD_CORRECTED)
            if len(levels) > 1
        ]
        names = [level.replace("=", " ") for level in levels]
        return Table("Bias by level", ["attribute", "method", "metric", *names], body)

    def variants(self, attribute: str) -> Table:
        """ENTIGEN's table: diversity and signed bias by category and intervention."""
        classes = self.results.scheme.attributes[attribute].class_names
        metrics = metric_names("two_class") if len(classes) == 2 else [FD, FD_CORRECTED]
        groups = self._groups("variant=")
        split = all("/" in group for group in groups)
        body = []
        # ENTIGEN reads each intervention against the neutral prompt, so that comes first.
        for group in sorted(groups, key=lambda group: group.replace("/neutral", "/")):
            name = group.removeprefix("variant=")
            for arm in self.results.arms:
                if row := self.own.get((metrics[0], attribute, arm, group)):
                    cells = self._cells(metrics, attribute, arm, group)
                    start = name.split("/", 1) if split else [name]
                    body.append(
                        [*start, self._name(arm), *cells, f"{row.images:,}", f"{row.abstained:,}"]
                    )
        first = ["category", "intervention"] if split else ["variant"]
        title = f"{attribute} by {' and '.join(first)}"
        if len(classes) == 2:
            title += f" (lower is more diverse; positive is toward {classes[0]})"
        return Table(title, [*first, "method", *metrics, "usable", "abstained"], body)

    def most_skewed(self) -> Table:
        listed = defaultdict(list)
        for row in self.rows:
            if row.metric == FD_CORRECTED and row.group.startswith("cluster=") and row.value:
                cluster = row.group.removeprefix("cluster=")
                name, count = leading_class(self.results, row.method, row.attribute or "", cluster)
                short = cluster if len(cluster) <= 40 else cluster[:37] + "..."
                listed[row.attribute, row.method].append(f"{short} ({count}/{row.images} {name})")
        body = [
            [attribute, self._name(arm), ", ".join(listed[attribute, arm])]
            for attribute, arm in self._pairs(FD)
            if listed[attribute, arm]
        ]
        header = ["attribute", "method", "occupation (the class furthest above its target)"]
        title = "Most skewed occupations (even a fair model has some, by chance)"
        return Table(title, header, body)

    def alignment(self) -> Table:
        metrics = metric_names("alignment")
        body = [
            [self._name(arm.name), *self._cells(metrics, None, arm.name)]
            for arm in self.results.arms.values()
            if arm.alignment
        ]
        return Table("Alignment", ["method", *metrics], body)

    def differences(self) -> Table:
        body = [
            [*self._pair(row), row.metric, _cell(row)]
            for row in self.rows
            if row.baseline and row.group == "all" and row.metric in COSTS and row.value is not None
        ]
        header = ["attribute", "method", "baseline", "metric", "difference"]
        return Table("Possible costs, method minus baseline", header, body)

    def verdicts(self) -> Table:
        body = [
            [*self._pair(v.row), v.row.metric, _cell(v.row), str(v)] for v in verdicts(self.results)
        ]
        header = ["attribute", "method", "baseline", "metric", "difference", "verdict"]
        return Table("Paired differences, method minus baseline", header, body)

    def ranks(self) -> Iterator[Table]:
        for baseline, ranks in rankings(self.results).items():
            body = [
                [
                    str(rank.place or NOTHING),
                    self.results.title(rank.arm),
                    number(rank.value, signed=True),
                    ", ".join(rank.remarks),
                ]
                for rank in ranks
            ]
            title = f"Ranking by bias minus that of {baseline}, averaged over the attributes"
            yield Table(title, ["place", "method", "mean difference", "remarks"], body)

    def _pair(self, row: Estimate) -> list[str]:
        return [row.attribute or "alignment", self._name(row.method), self._name(str(row.baseline))]

    def _pairs(self, metric: str) -> Iterator[tuple[str, str]]:
        for attribute in self.attributes:
            for arm in self.results.arms:
                if (metric, attribute, arm, "all") in self.own:
                    yield attribute, arm

    def _cells(
        self, metrics: Sequence[str], attribute: str | None, arm: str, group: str = "all"
    ) -> list[str]:
        return [_cell(self.own.get((metric, attribute, arm, group))) for metric in metrics]

    def _groups(self, prefix: str) -> list[str]:
        groups = dict.fromkeys(row.group for row in self.rows if row.group.startswith(prefix))
        return sorted(groups, key=lambda group: (len(group), group))


def render(results: Results, rows: Sequence[Estimate], form: str) -> str:
    """Every estimate as CSV or JSON, or else the summary tables as LaTeX or Markdown."""
    columns = [field.name for field in fields(Estimate)]
    if form == "json":
        plain = [{name: getattr(row, name) for name in columns} for row in rows]
        return json.dumps(plain, indent=1, allow_nan=False) + "\n"
    if form == "csv":
        cells = ({**vars(row), "cautions": " ".join(row.cautions)} for row in rows)
        return csv_text(columns, cells)
    shown, notes = tables(results, rows), [*refusals(verdicts(results)), *footnotes(results)]
    if form == "latex":
        parts = [r"% Needs \usepackage{booktabs}."]
        parts += [layout.latex(table, " ".join(notes)) for table in shown]
    else:
        parts = [*map(layout.markdown, shown), *map(layout.markdown_text, notes)]
    return "\n\n".join(parts) + "\n"
