"""The share of one class in each occupation: the rows of the field's usual figure and table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil

from fairbench.report.panels import Line, arrows, heat_map
from fairbench.report.plots import Plot, Plotter
from fairbench.report.render import spaced
from fairbench.stats.counts import class_counts
from fairbench.stats.intervals import Interval
from fairbench.stats.shares import wilson
from fairbench.stats.standings import Board, Standing, tabled
from fairbench.studies.study import Study

# A panel of so many rows fits a paper's column, and three stand side by side on a screen.
_PANEL_ROWS = 52
_MOST_PANELS = 6


@dataclass(frozen=True)
class Cell:
    """One arm's `count` of the shown class among `size` labels, and any class that has more."""

    count: int
    size: int
    share: Interval
    commonest: str


@dataclass(frozen=True)
class Occupation:
    name: str
    target: float | None
    cells: Mapping[str, Cell]

    def shares(self, arms: Sequence[str]) -> list[float | None]:
        """Nothing is drawn for one image, which counts in no score either."""
        cells = (self.cells.get(arm) for arm in arms)
        return [cell.share.value if cell and cell.size > 1 else None for cell in cells]


@dataclass(frozen=True)
class Occupations:
    """One attribute's occupations, in the figure's order, of which it has room for `plotted`."""

    board: Board
    arms: Sequence[str]
    has_own_targets: bool
    rows: Sequence[Occupation]
    plots: Sequence[Plot]
    plotted: int


def arrange_occupations(
    results: Study, board: Board, title: str, plotter: Plotter
) -> Occupations | None:
    """The models share a figure where it has room, or where they have no methods."""
    families, arms = board.rows, [one.arm for family in board.rows for one in family]
    if not (rows := _occupations(results, board, arms)):
        return None
    longest = max(map(len, families))
    has_room = longest == 2 and len(families) * (len(rows) + 1) <= _PANEL_ROWS
    figures = [families] if has_room or longest == 1 else [[family] for family in families]
    plotted = rows[:: ceil(len(rows) / (_PANEL_ROWS * max(2, _MOST_PANELS // len(figures))))]
    plots: list[Plot] = []
    for number, own in enumerate(figures, 1):
        name, heading = f"occupations {board.attribute}", title
        if len(figures) > 1:
            name, heading = f"{name} model {number}", f"{title}: {_model(results, own[0])}"
        axis = f"share labelled {spaced(board.shown)}"
        plots += _figure(results, own, plotted, name, (heading, axis), plotter)
    has_own_targets = len({row.target for row in rows}) > 1
    return Occupations(board, arms, has_own_targets, rows, plots, len(plotted))


def _figure(
    results: Study,
    families: Sequence[Sequence[Standing]],
    rows: Sequence[Occupation],
    name: str,
    titles: tuple[str, str],
    plotter: Plotter,
) -> Iterator[Plot]:
    """In panels: arrows where a model has one method at most, and otherwise a heat map."""
    arms = [one.arm for family in families for one in family]
    longest = [one.arm for one in max(families, key=len)]
    has_arrows = len(arms) == 1 or len(longest) == 2
    if has_arrows:
        lines = [x for own in families for x in _lines(results, own, rows, len(families) > 1)]
    else:
        lines = [Line(row.name, row.target, row.shares(arms)) for row in rows]
    names = list(map(results.title, longest if has_arrows else arms))
    if len(longest) > 1:
        names = [title.rpartition("/")[2] for title in names]
    count = ceil(len(lines) / _PANEL_ROWS)
    size, draw = ceil(len(lines) / count), arrows if has_arrows else heat_map
    for place in range(count):
        own, title = name, titles[0]
        if count > 1:
            own, title = f"{name} {place + 1}", f"{title}, {place + 1} of {count}"
        yield draw(plotter, own, (title, titles[1]), names, lines[place * size :][:size])


def _model(results: Study, family: Sequence[Standing]) -> str:
    return results.arms[family[0].arm].model or family[0].arm


def _occupations(results: Study, board: Board, arms: Sequence[str]) -> list[Occupation]:
    attribute, shared = results.scheme.attributes[board.attribute], tabled(results)
    cells: dict[str, dict[str, Cell]] = {}
    for arm in arms:
        # On the shared prompts and seeds, and whole for an occupation that only some arms have.
        parts = (class_counts(one, arm, attribute.name) for one in (results, shared[arm]))
        counts = {job: own for part in parts for job, own in part.to_dict("index").items()}
        for job, own in counts.items():
            count, size, most = own[board.shown], sum(own.values()), max(own, key=own.get)
            commonest = f"{own[most]} {spaced(most)}" if len(own) > 2 and own[most] > count else ""
            if size:
                cells.setdefault(job, {})[arm] = Cell(count, size, wilson(count, size), commonest)
    place = attribute.class_names.index(board.shown)
    rows = [
        Occupation(job, target[place] if (target := attribute.target_of(job)) else None, own)
        for job, own in cells.items()
    ]
    return sorted(
        rows, key=lambda row: [1 if x is None else -x for x in (row.target, *row.shares(arms))]
    )


def _lines(
    results: Study, family: Sequence[Standing], rows: Sequence[Occupation], has_heading: bool
) -> list[Line]:
    arms, verdict = [one.arm for one in family], family[-1].verdict
    turned = set(verdict.reversals if verdict else ())
    heading = [Line(_model(results, family), None, ())] if has_heading else []
    return heading + [Line(x.name, x.target, x.shares(arms), x.name in turned) for x in rows]
