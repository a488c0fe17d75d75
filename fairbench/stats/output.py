"""Scores as a terminal table, CSV, JSON, Markdown or LaTeX."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import fields

from fairbench.console import MINIATURE_WARNING
from fairbench.records import Estimate
from fairbench.results import Results
from fairbench.stats import layout
from fairbench.stats.cautions import cautions
from fairbench.stats.options import ScoreOptions
from fairbench.stats.summary import headline, tables
from fairbench.store.cells import csv_text


def render(results: Results, rows: Sequence[Estimate], options: ScoreOptions, form: str) -> str:
    """CSV and JSON hold every estimate. The other forms are the summary tables."""
    if form == "json":
        return json.dumps([vars(row) for row in rows], indent=1, allow_nan=False) + "\n"
    if form == "csv":
        cells = ({**vars(row), "cautions": " ".join(row.cautions)} for row in rows)
        return csv_text([field.name for field in fields(Estimate)], cells)
    shown, footnotes = tables(results, rows, options), _footnotes(results, options)
    if form == "latex":
        parts = [r"% Needs \usepackage{booktabs}."]
        parts += [layout.latex(table, " ".join(footnotes)) for table in shown]
    elif form == "markdown":
        parts = [*map(layout.markdown, shown), *map(layout.markdown_text, footnotes)]
    else:
        parts = [*map(layout.terminal, shown), "\n".join(footnotes)]
    return "\n\n".join(parts) + "\n"


def verdict_text(results: Results, rows: Sequence[Estimate], options: ScoreOptions) -> str:
    """The answer and its cautions, for one screen."""
    shown = [layout.terminal(table, layout.SCREEN) for table in headline(results, rows, options)]
    notes = [textwrap.fill(text, layout.SCREEN) for text in _footnotes(results, options)]
    return "\n\n".join([*shown, "\n".join(notes)])


def _footnotes(results: Results, options: ScoreOptions) -> list[str]:
    texts = [caution.text for caution in cautions(results, options)]
    miniature = [MINIATURE_WARNING] * results.miniature
    return ["Brackets are 95% intervals over occupations.", *texts, *miniature]
