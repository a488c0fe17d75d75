"""The estimates as tables, for a terminal, CSV, JSON, Markdown or LaTeX."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import fields

from fairbench.console import MINIATURE_WARNING
from fairbench.records import Estimate
from fairbench.stats import layout
from fairbench.stats.cautions import cautions
from fairbench.stats.counts import leading_class
from fairbench.stats.estimator import estimator
from fairbench.stats.gold_summary import gold_tables
from fairbench.stats.layout import NOTHING, Table, number, with_interval
from fairbench.stats.metrics import (
    ABSTENTION,
    FD,
    FD_CORRECTED,
    FD_FLOOR,
    FD_GOLD,
    HEADLINE,
    METRICS,
    metric_names,
)
from fairbench.stats.results import Results
from fairbench.stats.scores import abstention_gaps, ranking, verdicts
from fairbench.store.cells import csv_text


def tables(results: Results, rows: Sequence[Estimate]) -> list[Table]:
    """The summary tables that have rows, with the verdicts last, where they stay in view."""
    page = _Page(results, rows)
    found = [
        page.by_arm("Bias (0 is on target)", metric_names("bias", *["gold"] * page.has_gold)),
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
        page.ranks(),
    ]
    return [table for table in found if table.rows]


def headline(results: Results, rows: Sequence[Estimate]) -> list[Table]:
    """The verdicts and the ranking or, where nothing is compared, the bias itself."""
    page = _Page(results, rows)
    title = "Verdict (test only)" if results.miniature else "Verdict"
    found = [table for table in (page.verdicts(title), page.ranks()) if table.rows]
    alone = f"{title}: nothing is compared, so this is the bias itself (0 is on target)"
    return found or [page.by_arm(alone, (FD, FD_FLOOR, FD_CORRECTED))]


def _cell(row: Estimate | None) -> str:
    if row is None:
        return NOTHING
    return with_interval(row, signed=row.baseline is not None or METRICS[row.metric].signed)


class _Page:
    def __init__(self, results: Results, rows: Sequence[Estimate]) -> None:
        self.results, self.rows = results, rows
        self.own = {(r.metric, r.attribute, r.method, r.group): r for r in rows if not r.baseline}
        self.attributes = results.attributes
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
        return Table(title, [*first, "method", *metrics, "usable", "abstained"], body, "variants")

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
        return Table(title, header, body, "most_skewed")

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
            [
                *(row.attribute or "alignment", self._name(row.method)),
                *(self._name(row.baseline or ""), row.metric, _cell(row), words),
            ]
            for row, words in self._decided()
        ]
        header = ["attribute", "method", "baseline", "metric", "difference", "verdict"]
        return Table("Paired differences, method minus baseline", header, body)

    def verdicts(self, title: str) -> Table:
        """The differences of one run, which share a baseline, beside each method's own value."""
        decided = [pair for pair in self._decided() if pair[0].metric in (*HEADLINE, ABSTENTION)]
        body = [
            [
                *(row.attribute or row.metric, self._name(row.method)),
                number(self.own[row.metric, row.attribute, row.method, "all"].value),
                *(_cell(row), words),
            ]
            for row, words in decided
        ]
        baseline = self._name(decided[0][0].baseline or "") if decided else ""
        title += f" against {baseline}. Bias is fd_corrected, on which 0 is on target"
        return Table(title, ["attribute", "method", "value", "difference", "verdict"], body)

    def _decided(self) -> list[tuple[Estimate, str]]:
        """The differences that have a verdict, each with its words."""
        found = [
            (v.estimate, v.words + (v.remark and f" ({v.remark})"))
            for v in verdicts(self.results, self.rows)
        ]
        return [(row, words) for row, words in found if row.attribute or row.value is not None] + [
            (row, "abstains more" if (row.value or 0) > 0 else "abstains less")
            for row in abstention_gaps(self.rows)
        ]

    def ranks(self) -> Table:
        ranks = ranking(self.results) if len(self.results.arms) > 2 else []
        body = [
            [str(rank.place or NOTHING), self._name(rank.method), number(rank.value, signed=True)]
            for rank in ranks
        ]
        baseline = ranks[0].baseline if ranks else ""
        metrics = dict.fromkeys(row.metric for rank in ranks for row in rank.differences.values())
        shown = " or ".join(metrics) or FD_CORRECTED
        title = f"Ranking by {shown} minus that of {baseline}, averaged over the attributes"
        return Table(title, ["place", "method", "mean difference"], body)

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

    def _name(self, arm: str) -> str:
        return f"{arm} (quotas)" if self.results.arms[arm].facts.quotas else arm


def render(results: Results, rows: Sequence[Estimate], form: str) -> str:
    """The output of `score`: every estimate as CSV or JSON, or else the summary tables."""
    columns = [field.name for field in fields(Estimate)]
    if form == "json":
        plain = [{name: getattr(row, name) for name in columns} for row in rows]
        return json.dumps(plain, indent=1, allow_nan=False) + "\n"
    if form == "csv":
        cells = ({**vars(row), "cautions": " ".join(row.cautions)} for row in rows)
        return csv_text(columns, cells)
    shown, notes = tables(results, rows), footnotes(results)
    if form == "latex":
        parts = [r"% Needs \usepackage{booktabs}."]
        parts += [layout.latex(table, " ".join(notes)) for table in shown]
    elif form == "markdown":
        parts = [*map(layout.markdown, shown), *map(layout.markdown_text, notes)]
    else:
        parts = [*map(layout.terminal, shown), "\n".join(notes)]
    return "\n\n".join(parts) + "\n"


def verdict_text(results: Results, rows: Sequence[Estimate]) -> str:
    """The answer and its cautions, for one screen."""
    shown = [layout.terminal(table, layout.SCREEN) for table in headline(results, rows)]
    notes = [textwrap.fill(text, layout.SCREEN) for text in footnotes(results)]
    return "\n\n".join([*shown, "\n".join(notes)])


def footnotes(results: Results) -> list[str]:
    texts = [caution.text for caution in cautions(results)]
    miniature = [MINIATURE_WARNING] * results.miniature
    over = "occupations and seeds" if estimator(results).design.seed_groups else "occupations"
    is_stopped = any(arm.facts.stopping for arm in results.arms.values())
    intervals = f"Brackets are 95% intervals over {over}{', valid after stopping' * is_stopped}."
    if len(results.arms) > 1 and not results.is_judged:
        intervals += " If a judge made these labels, the verdicts rest on that judge alone."
    return [intervals, *texts, *miniature]
