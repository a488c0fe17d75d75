"""The answer for one screen of a terminal: each arm's bias, the verdicts, and the cautions."""

import textwrap
from collections.abc import Iterable, Iterator

from fairbench.console import note, printable
from fairbench.stats.cautions import footnotes
from fairbench.stats.layout import NOTHING, SCREEN, Table, number, terminal, with_interval
from fairbench.stats.results import Results
from fairbench.stats.standings import Board, Standing, boards, rankings
from fairbench.stats.verdicts import Verdict, baselines, refusals, verdicts


def note_no_baseline(results: Results) -> None:
    if len(results.arms) > 1 and not baselines(results):
        note("No method is named default, so none are compared. Name one with --baseline.")


def screen_text(results: Results) -> str:
    """A verdict's line is never wrapped, so that its costs stay with it."""
    test = " (test only)" if results.miniature else ""
    tables = [table for board in boards(results) for table in _tables(results, board, test)]
    if across := [v for v in verdicts(results) if v.is_across_models]:
        rows = [
            [str(v.row.attribute), results.title(v.row.method), *_change(v)]
            for v in sorted(across, key=lambda v: results.attributes.index(str(v.row.attribute)))
        ]
        title = f"Models against {across[0].row.baseline}{test}"
        tables.append(Table(title, ["attribute", "model", "bias", "change", "verdict"], rows))
    ranked = [
        f"Least biased first: {', '.join(r.title(results) for r in ranks if r.place)}."
        for ranks in rankings(results).values()
        if ranks[0].place
    ]
    notes = [*ranked, *refusals(verdicts(results)), *footnotes(results)]
    lines = (textwrap.fill(printable(text), SCREEN, subsequent_indent="  ") for text in notes)
    return "\n\n".join([*(terminal(table, is_brief=True) for table in tables), "\n".join(lines)])


def _tables(results: Results, board: Board, test: str) -> Iterator[Table]:
    def title(metrics: Iterable[str]) -> str:
        named = " or ".join(dict.fromkeys(metrics))
        return f"{board.attribute}{test}: bias is {named}, on which 0 is on target"

    pairs = [(row[0], one, one.verdict) for row in board.rows for one in row[1:] if one.verdict]
    if alone := [one for row in board.rows for one in row if not any(x.verdict for x in row)]:
        rows = [
            [results.title(x.arm), with_interval(x.bias), _share(x), "; ".join(x.toward)]
            for x in alone
        ]
        yield Table(title([board.metric]), ["method", "bias", board.shown, "skewed toward"], rows)
    if pairs:
        rows = [
            [results.title(after.arm), f"{_share(before)} to {_share(after)}", *_change(verdict)]
            for before, after, verdict in pairs
        ]
        against = ", ".join(dict.fromkeys(results.arms[x.arm].method for x, _, _ in pairs))
        header = [f"against {against}", board.shown, "bias", "change", "verdict"]
        yield Table(title(verdict.row.metric for *_, verdict in pairs), header, rows)


def _change(verdict: Verdict) -> list[str]:
    row = verdict.row
    bias = f"{number(row.before)} to {number(row.after)}"
    return [bias, with_interval(row, signed=True), str(verdict)]


def _share(standing: Standing) -> str:
    return NOTHING if standing.share is None else f"{standing.share:.0%}"
