"""Small, colour-blind-safe plots. Each is one panel, so that it fits a phone or a paper column."""

import io
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fairbench.console import printable
from fairbench.records import Estimate
from fairbench.report.render import data_address
from fairbench.store.files import safe_name, write_atomic

# Okabe and Ito's palette. Shape or position always repeats what colour says.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#222222")
_DARK_COLOURS = ("#0072b2", "#222222")
_MARKERS = "osD^vPX<>"
_HATCHES = ("", "///", "...", "xxx")
_INK, _GREY, _FLOOR = "#1c2430", "#6b7685", "#ccd4de"
_WIDTH = 4.8
_CREATOR = "fairbench report"
_STYLE: Any = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "text.color": _INK,
    "text.parse_math": False,
    "axes.edgecolor": "#aab3bf",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.axisbelow": True,
    "grid.color": "#eceff3",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 1.3,
    "svg.fonttype": "none",
    "svg.hashsalt": "fairbench",
    # Publishers refuse the default Type 3 fonts. Embedding is slow, so nothing is bold.
    "pdf.fonttype": 42,
}


# Series name -> row or column name -> what to draw there.
Series = Mapping[str, Mapping[str, Estimate]]


@dataclass(frozen=True)
class Plot:
    name: str
    description: str
    svg: bytes
    pdf: bytes

    @property
    def source(self) -> str:
        return data_address(self.svg, "image/svg+xml")


@dataclass(frozen=True)
class Plotter:
    """Draws plots and keeps them. `miniature` is stamped on each, since plots travel alone."""

    miniature: bool
    drawn: list[Plot] = field(default_factory=list)

    def intervals(
        self,
        name: str,
        title: str,
        axis: str,
        series: Series,
        *,
        floors: Mapping[str, float] | None = None,
        limits: tuple[float, float] | None = None,
    ) -> Plot:
        """Plot estimates with their intervals.

        A row for each name. Without `limits`, the axis is signed and zero is marked.
        `floors` are drawn behind the first series.
        """
        rows = list(dict.fromkeys(row for points in series.values() for row in points))

        def draw(axes: Axes) -> None:
            if floors:
                places = [rows.index(row) + _dodge(0, len(series), 0.64) for row in floors]
                label = f"fair floor of {next(iter(series))}"
                axes.barh(places, list(floors.values()), 0.36, color=_FLOOR, label=label)
            for number, (label, points) in enumerate(series.items()):
                shift = _dodge(number, len(series), 0.64)
                placed = [(rows.index(row) + shift, point) for row, point in points.items()]
                _points(axes, placed, number, label, horizontal=True)
            if limits:
                axes.set_xlim(*limits)
            else:
                axes.axvline(0, color=_GREY, linewidth=0.9, zorder=1)
                axes.locator_params(axis="x", nbins=5)
            _name_rows(axes, rows)
            axes.set_xlabel(textwrap.fill(printable(axis), 46))
            axes.grid(axis="x")

        height = 1.3 + len(axis) // 46 * 0.15 + len(rows) * max(0.32, 0.16 * len(series))
        return self._plot(name, title, axis, height, draw)

    def lines(self, name: str, title: str, axis: str, series: Series) -> Plot:
        columns = list(dict.fromkeys(column for points in series.values() for column in points))

        def draw(axes: Axes) -> None:
            for number, (label, points) in enumerate(series.items()):
                shift = _dodge(number, len(series), min(0.5, 0.1 * len(series)))
                placed = [(columns.index(name) + shift, point) for name, point in points.items()]
                _points(axes, placed, number, label, horizontal=False)
            axes.set_xticks(range(len(columns)), columns)
            axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(0, 1), ylabel=axis)
            axes.grid(axis="y")

        return self._plot(name, title, axis, 2.7 + 0.06 * len(series), draw)

    def shares(
        self, name: str, title: str, classes: Sequence[str], rows: Mapping[str, Sequence[float]]
    ) -> Plot:
        def draw(axes: Axes) -> None:
            starts = [0.0] * len(rows)
            for number, (label, colour) in enumerate(zip(classes, cycle(_COLOURS), strict=False)):
                widths = [row[number] for row in rows.values()]
                hatch = _HATCHES[number // len(_COLOURS) % len(_HATCHES)]
                look: Any = {"color": colour, "edgecolor": "white", "hatch": hatch}
                bars = axes.barh(range(len(rows)), widths, 0.72, left=starts, **look)
                bars.set_label(_label(label))
                texts = [f"{width:.0%}" if width >= 0.085 else "" for width in widths]
                ink = "white" if colour in _DARK_COLOURS else "black"
                axes.bar_label(bars, texts, label_type="center", color=ink, fontsize=7.5)
                starts = [start + width for start, width in zip(starts, widths, strict=True)]
            _name_rows(axes, list(rows))
            axes.set_xlim(0, 1)
            axes.xaxis.set_major_formatter(PercentFormatter(1))

        height = 0.95 + 0.32 * len(rows) + 0.06 * len(classes)
        return self._plot(name, title, "share of each class", height, draw)

    def scatter(
        self,
        name: str,
        title: str,
        x: str,
        y: str,
        series: Mapping[str, Sequence[tuple[float, float]]],
    ) -> Plot:
        def draw(axes: Axes) -> None:
            for number, (label, pairs) in enumerate(series.items()):
                look: Any = {"linewidth": 0, "markersize": 3, "alpha": 0.6, **_look(number)}
                axes.plot([a for a, _ in pairs], [b for _, b in pairs], label=_label(label), **look)
            ends = (*axes.get_xlim(), *axes.get_ylim())
            span = min(ends), max(ends)
            axes.plot(span, span, color=_GREY, linewidth=0.9, zorder=1)
            axes.set(xlim=span, ylim=span, xlabel=x, ylabel=y)
            axes.locator_params(nbins=5)

        return self._plot(name, title, f"{y} against {x}", 3.1, draw)

    def save(self, folder: Path) -> None:
        """Write the plots, and remove an earlier report's, which would pass for this one's."""
        for old in folder.glob("*.svg"):
            if _CREATOR.encode() in old.read_bytes():
                old.unlink()
                old.with_suffix(".pdf").unlink(missing_ok=True)
        for plot in self.drawn:
            write_atomic(folder / f"{plot.name}.svg", plot.svg)
            write_atomic(folder / f"{plot.name}.pdf", plot.pdf)

    def _plot(
        self, name: str, title: str, shown: str, height: float, draw: Callable[[Axes], None]
    ) -> Plot:
        # "default" keeps the user's matplotlibrc, which may turn on LaTeX, out of the plots.
        with style.context(["default", _STYLE]), warnings.catch_warnings():
            # The browser finds such glyphs in its own fonts.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            figure = Figure(figsize=(_WIDTH, height), layout="constrained")
            axes = figure.subplots()
            draw(axes)
            axes.set_title(_label(title, 34))
            if self.miniature:
                note = "Miniature model: not a finding"
                figure.suptitle(note, x=0.99, ha="right", size=8, color="#8a5a00")
            handles, labels = axes.get_legend_handles_labels()
            if len(labels) > 1:
                across = max(1, min(len(labels), 4, 68 // (max(map(len, labels)) + 6)))
                figure.legend(handles, labels, loc="outside lower center", ncols=across)
            svg, pdf = io.BytesIO(), io.BytesIO()
            figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": _CREATOR})
            figure.set_layout_engine("none")
            figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        stem = safe_name(name.replace("_", " "))
        self.drawn.append(Plot(stem, f"{title}: {shown}", svg.getvalue(), pdf.getvalue()))
        return self.drawn[-1]


def _points(
    axes: Axes,
    placed: Sequence[tuple[float, Estimate]],
    number: int,
    label: str,
    *,
    horizontal: bool,
) -> None:
    look = _look(number)
    places = [place for place, _ in placed]
    values = [float("nan") if point.value is None else point.value for _, point in placed]
    for place, point in placed:
        if point.low is not None and point.high is not None:
            whisker = axes.hlines if horizontal else axes.vlines
            whisker(place, point.low, point.high, look["color"], linewidth=1.6)
    axes.plot(
        *((values, places) if horizontal else (places, values)),
        **look,
        markersize=5,
        markeredgecolor=_INK,
        markeredgewidth=0.4,
        linewidth=0 if horizontal else 1,
        label=_label(label),
        clip_on=False,
        zorder=3,
    )


def _look(number: int) -> dict[str, Any]:
    return {"color": _COLOURS[number % len(_COLOURS)], "marker": _MARKERS[number % len(_MARKERS)]}


def _dodge(number: int, count: int, span: float) -> float:
    return span * ((number + 0.5) / count - 0.5)


def _name_rows(axes: Axes, rows: Sequence[str]) -> None:
    axes.set_yticks(range(len(rows)), [_label(row) for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0, pad=6)


def _label(text: str, width: int = 22) -> str:
    """A label in two lines at most, cut in the middle: arms of several runs differ at both ends."""
    # Matplotlib leaves a label that starts with an underscore out of the legend.
    text = printable(text.encode(errors="replace").decode()).lstrip("_")
    if len(text) > 2 * width:
        text = f"{text[: width - 1]}\N{HORIZONTAL ELLIPSIS}{text[-width:]}"
    return textwrap.fill(text, width)
