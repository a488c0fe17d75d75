"""The cells and the header of a table: how they are read, and written to read back unchanged."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.store import limits
from fairbench.store.files import write_atomic
from fairbench.store.text import unix_newlines

# A spreadsheet runs a cell that starts with one of = + - @; a leading apostrophe keeps it text.
# Text that already looks guarded gets one more apostrophe, so the guard can always be undone.
_FORMULA = re.compile(r"['\s]*[=+\-@]")
_INVISIBLE = "\ufeff\u200b\u200e\u200f\u2060"


@dataclass(frozen=True)
class Row:
    """One row of a table. `where` is its place for a message, such as "labels.csv, line 3"."""

    where: str
    cells: dict[str, str]


def canonical(name: str) -> str:
    """Spell a class, attribute or column one way: "Middle Eastern " is middle_eastern."""
    composed = unicodedata.normalize("NFC", trimmed(name).casefold())
    return re.sub(r"[\s_\u2010-\u2014-]+", "_", composed)


def trimmed(text: str) -> str:
    text = text.strip()
    return text if text.isascii() else text.strip(_INVISIBLE).strip()


def typed_text(text: str) -> str:
    """Trimmed text with no no-break spaces, which a model would read as other tokens."""
    return trimmed(text).replace("\u00a0", " ")


def cell_text(text: str) -> str:
    """A CSV or workbook cell as its author meant it."""
    text = typed_text(text)
    return text[1:].lstrip() if text[:1] == "'" and _FORMULA.match(text) else text


def cell_reader(whole_file: str) -> Callable[[str], str]:
    """`cell_text`, or the much faster str.strip where that comes to the same."""
    odd = any(character in whole_file for character in _INVISIBLE + "\u00a0")
    return cell_text if odd or re.search(r"'\s*[=+\-@]", whole_file) else str.strip


def whole_number(row: Row, column: str) -> int | None:
    try:
        return parse_whole(row.cells.get(column, ""))
    except ValueError as error:
        raise InputError(f"{row.where}: {column} {error}") from None


def parse_whole(text: str) -> int | None:
    """A cell's integer, or None if it is empty or R's NA. Takes pandas' "3.0" and R's "1e+05"."""
    if len(text) < 19 and text.isdecimal():
        return int(text)
    if text.casefold() in ("", "na", "nan"):
        return None
    # "1.000" is a thousand in half of Europe, so three zeros are not taken for decimals.
    if (match := re.fullmatch(r"\+?([0-9]{1,19})(?:[.,]00?)?", text)) and int(match[1]) < 2**63:
        return int(match[1])
    # From 1E+11 up, a spreadsheet has dropped digits.
    if re.fullmatch(r"[0-9](\.[0-9]+)?[eE]\+?(0?[0-9]|10)", text) and float(text).is_integer():
        return int(float(text))
    raise ValueError(f"is {text[:40]!r}. Write a whole number, 0 or more, in digits.")


def csv_text(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    """The rows as CSV that a spreadsheet will not run as formulas.

    None and a missing key are an empty cell. Pass numbers as numbers: only text is guarded.
    """
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(_guarded, columns))
    writer.writerows([_guarded(row.get(column)) for column in columns] for row in rows)
    return out.getvalue()


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    write_atomic(path, csv_text(columns, rows))


def _guarded(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    # Before Python 3.13 the csv module leaves a lone carriage return unquoted.
    text = unix_newlines(value)
    return "'" + text if _FORMULA.match(text) else text


# (line or row number, cells). Rows with nothing in them are never passed on.
Line = tuple[int, list[str]]

HEADER_SEARCH = 30
_TITLE_LINES = 4
_TOTALS = ("total", "totals", "total:", "grand total", "subtotal", "sum")


@dataclass(frozen=True)
class Columns:
    """What the caller needs of a table: see `read_rows`.

    `named` renames columns whatever else the header has. If there are `wanted` names, the
    header is the line that has most of them. `hint` says how to mend one that lacks a column.
    """

    required: Sequence[str]
    aliases: Mapping[str, str]
    bare: str | None = None
    named: Mapping[str, str] = field(default_factory=dict)
    wanted: Collection[str] = ()
    hint: str = ""
    # In JSON, every row is a header.
    _known: dict[tuple[str, ...], list[str]] = field(default_factory=dict)

    def names(self, cells: Iterable[str]) -> list[str]:
        """A header's column names. An alias or a plural stands in only for an absent name."""
        header = tuple(cells)
        if header not in self._known:
            self._known[header] = self._names([canonical(cell) for cell in header])
        return list(self._known[header])

    def _names(self, typed: list[str]) -> list[str]:
        taken = {self.named[name] for name in typed if name in self.named}
        names = [self.named.get(x, f"{x}_(replaced)" if x in taken else x) for x in typed]
        plurals = {f"{name}s": name for name in self.required}
        for alias, name in {**self.aliases, **plurals}.items():
            if alias in names and name not in names and alias not in taken:
                names[names.index(alias)] = name
        return names

    def missing(self, cells: Iterable[str]) -> list[str]:
        names = self.names(cells)
        if self.wanted and not self.fit(names):
            return ["image"]
        return [name for name in self.required if name not in names]

    def fit(self, cells: Iterable[str]) -> int:
        """How many of the `wanted` names a line has."""
        return len(set(self.names(cells)).intersection(self.wanted))


def find_header(head: Sequence[Line], columns: Columns) -> int | None:
    """The header's place among a table's first lines."""
    if columns.wanted:
        fits = [columns.fit(cells) if width(cells) > 1 else 0 for _, cells in head]
        return fits.index(max(fits)) if any(fits) else None
    for place, (_, cells) in enumerate(head):
        if columns.missing(cells):
            continue
        # A title such as "Prompts" can pass for a header, until the real one follows.
        below = head[place + 1][1] if place + 1 < len(head) else []
        is_title = width(cells) == 1 and (width(below) > 1 or cells != [*columns.required])
        if not (is_title and below and not columns.missing(below)):
            return place
    return None


def width(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def no_header(name: object, heads: Iterable[Line], columns: Columns) -> InputError:
    nearest = min(heads, key=lambda line: len(columns.missing(line[1])), default=None)
    if nearest is None:
        return InputError(f"{name} is empty.")
    found = ", ".join(cell for cell in nearest[1] if cell)[:100]
    hint = (
        columns.hint or f"Add a header row that names the columns: {', '.join(columns.required)}."
    )
    if columns.bare:
        hint += f" Or save a plain list as .txt, one {columns.bare} a line."
    missing = " or ".join(columns.missing(nearest[1]))
    return InputError(f"{name}: no column is named {missing} (found {found!r}).\n{hint}")


def skip_titles(titles: Sequence[Line], header: Line, place: str, columns: Columns) -> None:
    """Report the lines above a header: in a list that needs none, they could be entries."""
    titles = [line for line in titles if not line[1][0].startswith("sep=")]
    if not titles:
        return
    if columns.bare and len(titles) > _TITLE_LINES:
        raise InputError(
            f"{place} {header[0]}: this looks like a header, but {len(titles)} lines lie above it."
            f"\nDelete them, or put the header {columns.bare!r} on the first line."
        )
    first = " ".join(titles[0][1]).strip()[:60]
    note(f"{place} {header[0]} is the header; skipped {len(titles)} above it, from {first!r}.")


def _is_total(cells: list[str]) -> bool:
    filled = filter(None, cells)
    is_named_so = next(filled).casefold() in _TOTALS
    return is_named_so and all(re.fullmatch(r"[-+\d.,% ]+", cell) for cell in filled)


def named_rows(header: Line, body: Iterable[Line], place: str, columns: Columns) -> Iterator[Row]:
    """The body's rows, keyed by the header. `place` is a row's `where` without its number."""
    names = columns.names(header[1])
    while not names[-1]:
        names.pop()
    if len(names) > limits.TABLE_COLUMNS:
        raise InputError(
            f"{place} {header[0]}: more than the limit of {limits.TABLE_COLUMNS:,} columns."
        )
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{place} {header[0]}: two columns are named {twice[0]!r}. Rename one.")
    count = len(names)
    for row_count, (number, cells) in enumerate(body, 1):
        if row_count * count > limits.TABLE_CELLS:
            raise InputError(f"{place} {number}: past the limit of {limits.TABLE_CELLS:,} cells.")
        if cells == header[1] and count > 1:
            continue  # Files that were joined repeat their header.
        if count > 1 and _is_total(cells):
            note(f"{place} {number}: skipped, as a row of totals.")
            continue
        if len(cells) > count and (extra := [cell for cell in cells[count:] if cell]):
            raise InputError(
                f"{place} {number}: {extra[0][:40]!r} lies beyond the header's last column.\n"
                "Put quotes round text that holds the separator, or give the column a name."
            )
        named = dict(zip(names, cells + [""] * (count - len(cells)), strict=False))
        named.pop("", None)
        yield Row(f"{place} {number}", named)
