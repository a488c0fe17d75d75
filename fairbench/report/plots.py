"""Small, colour-blind-safe plots. Each is one panel, so that it fits a phone or a paper column."""

import io
import re
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from fairbench.console import printable
from fairbench.records import Estimate
from fairbench.report.render import data_address
from fairbench.store.files import safe_name, write_atomic

# Okabe and Ito's palette. Shape or position always repeats what colour says.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#222222")
_MARKERS = "osD^vPX<>"
INK, GREY = "#1c2430", "#6b7685"
_WIDTH = 4.0
_CREATOR = "fairbench report"
_STYLE: Any = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "text.color": INK,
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
        limits: tuple[float, float] | None = None,
    ) -> Plot:
        """Plot estimates with their intervals.

        A row for each name. Without `limits`, the axis is signed and zero is marked.
        """
        rows = list(dict.fromkeys(row for points in series.values() for row in points))

        def draw(axes: Axes) -> None:
            for number, (label, points) in enumerate(series.items()):
                shift = _dodge(number, len(series), 0.64)
                placed = [(rows.index(row) + shift, point) for row, point in points.items()]
                _points(axes, placed, number, label, horizontal=True)
            if limits:
                axes.set_xlim(*limits)
            else:
                axes.axvline(0, color=GREY, linewidth=0.9, zorder=1)
                axes.locator_params(axis="x", nbins=5)
            _name_rows(axes, rows)
            axes.set_xlabel(textwrap.fill(printable(axis), 46))
            axes.grid(axis="x")

        height = 1.3 + len(axis) // 46 * 0.15 + len(rows) * max(0.32, 0.16 * len(series))
        return self._plot(name, title, axis, height, draw)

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
            axes.plot(span, span, color=GREY, linewidth=0.9, zorder=1)
            axes.set(xlim=span, ylim=span, xlabel=x, ylabel=y)
            axes.locator_params(nbins=5)

        return self._plot(name, title, f"{y} against {x}", 3.1, draw)

    def tradeoff(
        self,
        name: str,
        title: str,
        x: str,
        y: str,
        points: Mapping[str, tuple[Estimate | None, Estimate | None]],
        sweeps: Iterable[Sequence[str]],
    ) -> Plot:
        """Plot a point for each name that has both estimates. A line joins each of the `sweeps`."""

        def draw(axes: Axes) -> None:
            for names in sweeps:
                pairs = [(a.value, b.value) for a, b in map(points.__getitem__, names) if a and b]
                axes.plot(
                    *np.array(pairs, dtype=float).reshape(-1, 2).T,
                    color=GREY,
                    linewidth=1,
                    gid="sweep",
                )
            for number, (label, (across, up)) in enumerate(points.items()):
                if across and up and across.value is not None:
                    if across.low is not None and across.high is not None and up.value is not None:
                        colour = _look(number)["color"]
                        axes.hlines(up.value, across.low, across.high, colour, linewidth=1.6)
                    _points(axes, [(across.value, up)], number, label, horizontal=False)
            axes.set(xlabel=x, ylabel=y)
            axes.set_ylim(bottom=-0.03 * axes.get_ylim()[1])
            axes.locator_params(nbins=5)
            axes.grid()

        height = 3.1 + 0.06 * len(points)
        return self._plot(name, title, f"{y} against {x}", height, draw, names_one=True)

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
        self,
        name: str,
        title: str,
        shown: str,
        height: float,
        draw: Callable[[Axes], None],
        *,
        names_one: bool = False,
    ) -> Plot:
        def whole(figure: Figure) -> None:
            draw(axes := figure.subplots())
            axes.set_title(fitted(title, _WIDTH - 1.2, 11))
            handles, labels = axes.get_legend_handles_labels()
            if len(labels) > 1 or (labels and names_one):
                across = _legend_columns(labels, 64)
                axes.figure.legend(handles, labels, loc="outside lower center", ncols=across)

        return self.keep(name, f"{title}: {shown}", (_WIDTH, height), "constrained", whole)

    def keep(
        self,
        name: str,
        description: str,
        size: tuple[float, float],
        layout: Literal["constrained"] | None,
        draw: Callable[[Figure], None],
    ) -> Plot:
        # "default" keeps the user's matplotlibrc, which may turn on LaTeX, out of the plots.
        with style.context(["default", _STYLE]), _any_glyph():
            figure = Figure(figsize=size, layout=layout)
            draw(figure)
            if self.miniature:
                place: Any = {"x": 0.99, "y": None if layout else 1 - 0.04 / size[1]}
                note = "Miniature model: not a finding"
                figure.suptitle(note, ha="right", size=8, color="#8a5a00", **place)
            svg, pdf = io.BytesIO(), io.BytesIO()
            figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": _CREATOR})
            # With any layout engine, even "none", saving draws the figure twice.
            figure.set_layout_engine(None)
            figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        stem = safe_name(name.replace("_", " ").replace("+", " and "))
        self.drawn.append(Plot(stem, description, svg.getvalue(), pdf.getvalue()))
        return self.drawn[-1]


@contextmanager
def _any_glyph() -> Iterator[None]:
    """The browser finds the glyphs that DejaVu Sans lacks in its own fonts."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        yield


def _legend_columns(labels: Sequence[str], characters: int) -> int:
    return max(1, min(len(labels), 4, characters // (max(map(len, labels)) + 6)))


@lru_cache(maxsize=4096)
def text_width(text: str, points: float) -> float:
    """In inches."""
    font = FontProperties(family="DejaVu Sans", size=points)
    with _any_glyph():
        return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] / 72


def fitted(text: str, inches: float, points: float) -> str:
    """One line that is cut in the middle to fit, since prompts and arms tend to start alike.

    Whole words go first.
    """
    text = printable(" ".join(text.encode(errors="replace").decode().split()))
    text = text if len(text) < 400 else text[:200] + text[-200:]
    # No letter is wider than it is tall.
    if len(text) * points / 72 <= inches or (width := text_width(text, points)) <= inches:
        return text
    room = max(2, int(len(text) * inches / width - 2))
    words = re.findall(r"[^ /_]+[ /_]*", text)
    while len(words) > 2 and len("".join(words)) > room:
        del words[(middle := len(words) // 2)]
        start, end = "".join(words[:middle]).rstrip(), "".join(words[middle:])
        if len(start + end) <= room:
            return f"{start}\N{HORIZONTAL ELLIPSIS}{end}"
    return f"{text[: room // 2]}\N{HORIZONTAL ELLIPSIS}{text[-(room // 2) :]}"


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
        markeredgecolor=INK,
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


def _label(text: str) -> str:
    # Matplotlib leaves a label that starts with an underscore out of the legend.
    return fitted(text, 1.9, 8).lstrip("_")
