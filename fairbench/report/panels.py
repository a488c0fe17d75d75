"""A panel of occupations, a paper's column wide: arrows from before to after, or a heat map.

Everything is placed by hand, in inches from the top left corner. Matplotlib's own axes and text
would take most of a large report's time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from tempfile import NamedTemporaryFile
from typing import IO, Any

from fontTools.subset import Options, Subsetter
from fontTools.ttLib import TTFont
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.backend_bases import RendererBase
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont
from matplotlib.lines import Line2D
from matplotlib.transforms import Affine2D, Transform

from fairbench.report.plots import GREY, INK, Plot, Plotter, fitted, text_width

_WIDTH, _MARGIN, _NAMES, _CELL = 3.5, 0.06, 1.45, 0.2
_POINTS, _SMALL_POINTS = 7.5, 6.5
# Up to so many rows are set further apart.
_FEW = 24
_BLUE, _ORANGE, _BAND, _GRID = "#0072b2", "#d55e00", "#f0f3f6", "#ccd4de"
_SLANT = 50
_RING, _HEAD = "\N{WHITE CIRCLE}", "\N{BLACK RIGHT-POINTING TRIANGLE}"
_LATIN = {*map(chr, range(32, 256)), _RING, _HEAD, "\N{EN DASH}", "\N{HORIZONTAL ELLIPSIS}"}
_UNUSED_TABLES = ["FFTM", "GDEF", "GPOS", "GSUB", "MATH"]


@dataclass(frozen=True)
class Line:
    """An occupation's target, and each arm's share. With no shares, it is a model's heading."""

    name: str
    target: float | None
    shares: Sequence[float | None]
    is_reversed: bool = False


@cache
def _latin_font() -> IO[bytes]:
    """A file with a small part of the font. Each PDF takes a fifth of a second to cut the whole."""
    font, cutter = TTFont(findfont("DejaVu Sans")), Subsetter(Options(drop_tables=_UNUSED_TABLES))
    cutter.populate(text="".join(_LATIN))
    cutter.subset(font)
    file = NamedTemporaryFile(suffix=".ttf")  # noqa: SIM115
    font.save(file)
    file.flush()
    return file


class _Words(Artist):
    """Many short texts, each as (x, y, text, points, colour, angle), with no layout."""

    zorder = 3

    def __init__(self, words: Sequence[tuple[Any, ...]], inches: Transform) -> None:
        super().__init__()
        self.words, self.inches = words, inches

    def draw(self, renderer: RendererBase) -> None:
        pen, height = renderer.new_gc(), renderer.get_canvas_width_height()[1]
        is_latin = _LATIN.issuperset("".join(word[2] for word in self.words))
        file = _latin_font().name if is_latin and not renderer.flipy() else None
        fonts = {size: FontProperties(size=size, fname=file) for size in {w[3] for w in self.words}}
        places = self.inches.transform([word[:2] for word in self.words]).tolist()
        for (x, y), (*_, text, points, colour, angle) in zip(places, self.words, strict=True):
            pen.set_foreground(colour)
            renderer.draw_text(
                pen, x, height - y if renderer.flipy() else y, text, fonts[points], angle
            )
        pen.restore()


@dataclass
class _Panel:
    """What is to be drawn. The rows start at `top`, and are `step` high."""

    top: float
    step: float
    width: float = _WIDTH
    words: list[tuple[Any, ...]] = field(default_factory=list)
    boxes: list[tuple[list[tuple[float, float]], Any]] = field(default_factory=list)
    strokes: list[tuple[list[tuple[float, float]], str, float]] = field(default_factory=list)
    marks: dict[tuple[str, str, str], list[tuple[float, float]]] = field(default_factory=dict)

    def write(
        self,
        x: float,
        y: float,
        text: str,
        points: float = _POINTS,
        colour: str = INK,
        angle: int = 0,
    ) -> None:
        """`y` is the middle of the line."""
        self.words.append((x, y + points / 200, text, points, colour, angle))

    def centre(self, x: float, y: float, text: str, points: float, colour: str) -> None:
        self.write(x - text_width(text, points) / 2, y, text, points, colour)

    def box(self, left: float, right: float, y: float, colour: Any) -> None:
        above, below = y - self.step / 2, y + self.step / 2
        self.boxes.append(([(left, above), (right, above), (right, below), (left, below)], colour))

    def mark(self, x: float, y: float, marker: str, edge: str, face: str) -> None:
        self.marks.setdefault((marker, edge, face), []).append((x, y))

    def y(self, row: float) -> float:
        return self.top + self.step * (row + 0.5)

    def keep(self, plotter: Plotter, name: str, titles: tuple[str, str], rows: int) -> Plot:
        height, start = self.y(rows) + 0.12, 0.16 * plotter.miniature
        self.write(_MARGIN, 0.12, fitted(titles[0], _WIDTH - 2 * _MARGIN, 10), 10)
        self.write(_MARGIN, 0.3, fitted(titles[1], _WIDTH - 2 * _MARGIN, 8), 8, GREY)

        def draw(figure: Figure) -> None:
            inches = Affine2D().scale(1, -1).translate(0, height) + figure.dpi_scale_trans
            boxes, colours = zip(*self.boxes, strict=True)
            figure.add_artist(
                PolyCollection(boxes, facecolors=colours, linewidths=0, transform=inches)
            )
            if self.strokes:
                lines, colours, widths = zip(*self.strokes, strict=True)
                figure.add_artist(
                    LineCollection(lines, colors=colours, linewidths=widths, transform=inches)
                )
            for (marker, edge, face), places in self.marks.items():
                look: Any = {"marker": marker, "mec": edge, "mfc": face, "ms": 4.4, "lw": 0}
                xs, ys = zip(*places, strict=True)
                figure.add_artist(Line2D(xs, ys, transform=inches, zorder=2.5, **look))
            figure.add_artist(_Words(self.words, inches))

        return plotter.keep(name, ": ".join(titles), (self.width, height + start), None, draw)


def _names(panel: _Panel, lines: Sequence[Line]) -> float:
    """Write the occupations' names, all smaller if one is long, and return where they end."""
    is_long = any(len(line.name) > 22 for line in lines if line.shares)
    widest, points = 0.5, _SMALL_POINTS if is_long else _POINTS
    for row, line in enumerate(lines):
        if line.shares:
            panel.write(_MARGIN, panel.y(row), name := fitted(line.name, _NAMES, points), points)
            # Panels that stand side by side line up.
            widest = max(widest, text_width(name, points) if len(lines) <= _FEW else _NAMES)
    return 2 * _MARGIN + widest


def arrows(
    plotter: Plotter, name: str, titles: tuple[str, str], arms: Sequence[str], lines: Sequence[Line]
) -> Plot:
    panel = _Panel(0.76, 0.125 if len(lines) > _FEW else 0.16)
    left, right = _names(panel, lines) + 0.08, _WIDTH - 0.18

    def x(share: float) -> float:
        return left + share * (right - left)

    for share in (0, 0.25, 0.5, 0.75, 1):
        panel.strokes.append(
            ([(x(share), panel.top), (x(share), panel.y(len(lines) - 0.5))], _GRID, 0.5)
        )
        for y in (panel.y(-1), panel.y(len(lines))):
            panel.centre(x(share), y, f"{share:.0%}", 7, GREY)
    panel.box(0, _WIDTH, panel.y(0), _BAND)
    for row, line in enumerate(lines):
        y, colour = panel.y(row), _ORANGE if line.is_reversed else _BLUE
        if not line.shares:
            panel.write(_MARGIN, y, fitted(line.name, _WIDTH - 2 * _MARGIN, 8.5), 8.5)
        if not line.shares or (lines[0].shares and row % 2 == 0):
            panel.box(0, _WIDTH, y, _BAND if line.shares else "#dde4ec")
        if line.target is not None:
            ends = [(x(line.target), y + side * panel.step / 2) for side in (-1, 1)]
            panel.strokes.append((ends, INK, 1.2))
        before, after = (*line.shares, None, None)[:2]
        if before is not None:
            panel.mark(x(before), y, "o", INK, "white" if after != before else colour)
        if after is not None and after != before:
            start = after if before is None else before
            panel.strokes.append(([(x(start), y), (x(after), y)], colour, 1.3))
            panel.mark(x(after), y, "<" if after < start else ">", colour, colour)
    room = 2.7 - (0.65 if any(line.is_reversed for line in lines) else 0)
    shown = [fitted(arms[0], room / len(arms), 7)]
    shown += [fitted(arm, room - text_width(shown[0], 7), 7) for arm in arms[1:]]
    keys = [(f"{_RING} {shown[0]}", INK)]
    keys += [(f"{_HEAD} {arm}", _BLUE) for arm in shown[1:]]
    if any(line.is_reversed for line in lines):
        keys.append((f"{_HEAD} reversed", _ORANGE))
    start = _MARGIN
    for text, colour in (*keys, ("| target", INK)):
        panel.write(start, 0.48, text, 7, colour)
        start += text_width(text, 7) + 0.08
    return panel.keep(plotter, name, titles, len(lines))


def heat_map(
    plotter: Plotter, name: str, titles: tuple[str, str], arms: Sequence[str], lines: Sequence[Line]
) -> Plot:
    """A cell's number is its share, and its colour how far that is from the target."""
    targets = {line.target for line in lines}
    same = targets.pop() if len(targets) == 1 else None
    heads = [*(["target"] if same is None else []), *(fitted(arm, 1.5, 7) for arm in arms)]
    lengths = [text_width(head, 7) for head in heads]
    angle = _SLANT if len(heads) < 6 and max(lengths) < 0.7 else 90
    panel = _Panel(
        0.5 + max(lengths) * math.sin(math.radians(angle)), 0.125 if len(lines) > _FEW else 0.18
    )
    left, right = _names(panel, lines), 0.3 if angle == _SLANT else _MARGIN
    width = min(max((_WIDTH - left - right) / len(heads), _CELL), 0.6)
    panel.width, colours = max(_WIDTH, left + width * len(heads) + right), colormaps["PuOr_r"]
    for column, head in enumerate(heads):
        panel.write(left + width * (column + 0.5) + 0.03, panel.top - 0.08, head, 7, INK, angle)
    for row, line in enumerate(lines):
        for column, share in enumerate([line.target, *line.shares][-len(heads) :]):
            start, y, gap = left + width * column, panel.y(row), 0.0
            if share is not None and line.target is not None:
                gap = (share - line.target) / max(line.target, 1 - line.target)
            colour = colours(0.5 + 0.3 * gap)
            panel.box(start + 0.005, start + width - 0.005, y, colour)
            text = "\N{EN DASH}" if share is None else f"{100 * share:.0f}"
            panel.centre(
                start + width / 2, y, text, _SMALL_POINTS, "white" if _is_dark(colour) else INK
            )
    target = "the target" if same is None else f"the target of {same:.0%}"
    key = f"Orange is above {target}, and purple below."
    panel.write(_MARGIN, panel.y(len(lines)), key, 7, GREY)
    return panel.keep(plotter, name, (titles[0], f"{titles[1]}, in %"), len(lines))


def _is_dark(colour: Sequence[float]) -> bool:
    red, green, blue = colour[:3]
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue < 0.48
