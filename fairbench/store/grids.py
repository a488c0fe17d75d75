"""One labelled grid for each prompt: a row for each method, a column for each seed."""

import io
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from fairbench.console import MINIATURE_WARNING, progress
from fairbench.store.files import digest, safe_name, write_atomic
from fairbench.store.images import in_threads, readable, shrunk
from fairbench.store.run import Run

Rows = Mapping[str, Sequence[Path | None]]

_LARGEST_CELL, _SMALLEST_CELL = 256, 64
_WIDTH = 6400
_MOST_COLUMNS = _WIDTH // _SMALLEST_CELL
_GAP, _MARGIN, _LINE = 4, 14, 21
_INK, _MUTED, _EMPTY, _WARNING = "#1c2430", "#5b6573", "#e9ecf0", "#fdeec2"
_STAMP = "fairbench-grid"
_PNG_END = b"IEND\xaeB`\x82"


@dataclass(frozen=True)
class Grid:
    """A grid file, and what it should show. `rows` has each row's image files, one for each seed.

    The `stamp` names whatever else decides its content. It is kept in the PNG itself.
    """

    path: Path
    title: str
    rows: Rows
    seeds: Sequence[int]
    miniature: bool
    stamp: str = ""

    def is_stale(self) -> bool:
        """Whether the file is missing, torn, stamped otherwise, or older than one of its images."""
        times = [path.stat().st_mtime_ns for row in self.rows.values() for path in row if path]
        if not self.path.exists():
            return bool(times)
        is_older = self.path.stat().st_mtime_ns < max(times, default=0)
        return is_older or _stored_stamp(self.path) != self.stamp

    def write(self) -> None:
        columns = [f"seed {seed}" for seed in self.seeds]
        image = make_grid(self.rows, title=self.title, columns=columns, miniature=self.miniature)
        info = PngImagePlugin.PngInfo()
        info.add_text(_STAMP, self.stamp)
        data = io.BytesIO()
        image.save(data, "PNG", pnginfo=info, compress_level=3)
        write_atomic(self.path, data.getvalue())


def write_grids(run: Run) -> None:
    """Bring grids/<name>.png up to date for every prompt that has an image."""
    if stale := [grid for grid in _run_grids(run) if grid.is_stale()]:
        with progress(len(stale), "Grids", "grid") as bar:
            for _ in in_threads(Grid.write, stale):
                bar.update()


def _run_grids(run: Run) -> Iterator[Grid]:
    seeds: dict[str, set[int]] = defaultdict(set)
    for _, prompt, seed in run.requests:
        seeds[prompt].add(seed)
    asked = {key[:2] for key in run.requests}
    order = sorted(run.methods, key=lambda method: method != "default")
    for prompt, prompt_seeds in seeds.items():
        methods = [method for method in order if (method, prompt) in asked]
        columns = sorted(prompt_seeds)
        keys = [(method, prompt, seed) for method in methods for seed in columns]
        samples = [run.samples[key] if run.has_image(key) else None for key in keys]
        rows: dict[str, list[Path | None]] = {method: [] for method in methods}
        for (method, _, _), sample in zip(keys, samples, strict=True):
            rows[method].append(run.folder / sample.image if sample else None)
        stamp = digest([keys, [sample and sample.sha256 for sample in samples], run.miniature])
        path = run.folder / "grids" / f"{safe_name(prompt)}.png"
        yield Grid(path, prompt, rows, columns, run.miniature, stamp)


def make_grid(
    rows: Rows, *, title: str = "", columns: Sequence[str] = (), miniature: bool = False
) -> Image.Image:
    """Lay out rows of image files under their labels. None or a broken file shows as missing."""
    count = max(1, *map(len, rows.values()))
    shown = min(count, _MOST_COLUMNS)
    side = min(_LARGEST_CELL, _WIDTH // shown)
    cells = [[_cell(path, side) for path in row[:shown]] for row in rows.values()]
    found = [cell for row in cells for cell in row if cell]
    cell_width = max([_SMALLEST_CELL, *(cell.width for cell in found)])
    cell_height = max([_SMALLEST_CELL, *(cell.height for cell in found)])

    labels = [_wrap(label, 14, 160, 2) for label in rows]
    label_width = max((_font(14).getlength(line) for lines in labels for line in lines), default=0)
    left = _MARGIN + (round(label_width) + _MARGIN if label_width else 0)
    width = max(460, left + shown * (cell_width + _GAP) - _GAP + _MARGIN)
    room = width - 2 * _MARGIN
    banner = _wrap(MINIATURE_WARNING, 14, room, 5) if miniature else []
    heading = _wrap(title, 16, room, 6)
    if shown < count:
        heading.append(f"(the first {shown} of {count} columns)")
    banner_height = len(banner) * _LINE + _MARGIN if banner else 0
    top = banner_height + _MARGIN + len(heading) * _LINE + (_LINE + _GAP if columns else _GAP)
    height = top + len(cells) * (cell_height + _GAP) - _GAP + _MARGIN

    grid = Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(grid)
    if banner:
        draw.rectangle((0, 0, width, banner_height), fill=_WARNING)
    _write(draw, banner, _MARGIN, _MARGIN // 2, 14, _INK)
    _write(draw, heading, _MARGIN, banner_height + _MARGIN, 16, _INK)
    for column, name in enumerate(columns[:shown]):
        x = left + column * (cell_width + _GAP)
        _write(draw, _wrap(name, 12, cell_width, 1), x, top - _LINE + _GAP, 12, _MUTED)
    for number, (label, row) in enumerate(zip(labels, cells, strict=True)):
        y = top + number * (cell_height + _GAP)
        _write(draw, label, _MARGIN, y + (cell_height - len(label) * _LINE) // 2, 14, _INK)
        for column, cell in enumerate(row):
            x = left + column * (cell_width + _GAP)
            draw.rectangle((x, y, x + cell_width - 1, y + cell_height - 1), fill=_EMPTY)
            middle = (x + cell_width // 2, y + cell_height // 2)
            if cell:
                grid.paste(cell, (middle[0] - cell.width // 2, middle[1] - cell.height // 2))
            else:
                draw.text(middle, "missing", _MUTED, _font(12), anchor="mm")
    return grid


def _cell(path: Path | None, side: int) -> Image.Image | None:
    image = readable(path) if path else None
    return shrunk(image, side) if image else None


def _stored_stamp(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            file.seek(-len(_PNG_END), os.SEEK_END)
            return Image.open(file).info.get(_STAMP) if file.read() == _PNG_END else None
    except OSError:
        return None


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    # Pillow's own font is Latin only. Matplotlib ships DejaVu, and is slow to import.
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)


def _wrap(text: str, size: int, width: int, most_lines: int) -> list[str]:
    """Break at spaces where there are any, and end with an ellipsis if the text is cut."""
    rest = re.sub(r"[\s\x00-\x1f\x7f-\x9f\ud800-\udfff]+", " ", text).strip()
    lines: list[str] = []
    while rest and len(lines) < most_lines:
        end = min(len(rest), width // 3)
        while end > 1 and (length := _font(size).getlength(rest[:end])) > width:
            end = max(1, min(end - 1, int(end * width / length)))
        if end < len(rest) and " " in rest[: end + 1] and len(lines) < most_lines - 1:
            end = rest.rindex(" ", 0, end + 1)
        lines.append(rest[:end])
        rest = rest[end:].lstrip()
    if rest:
        lines[-1] = lines[-1][:-2] + "\N{HORIZONTAL ELLIPSIS}"
    return lines


def _write(
    draw: ImageDraw.ImageDraw, lines: Sequence[str], x: int, y: int, size: int, colour: str
) -> None:
    for number, line in enumerate(lines):
        draw.text((x, y + number * _LINE), line, colour, _font(size))
