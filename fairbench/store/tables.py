"""The one reader of users' tables: plain lists, CSV, Excel workbooks and JSON."""

import csv
import io
import json
import re
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from fairbench.console import note
from fairbench.errors import InputError, first_line
from fairbench.store import limits
from fairbench.store.cells import (
    HEADER_SEARCH,
    Columns,
    Line,
    Row,
    canonical,
    cell_reader,
    cell_text,
    find_header,
    named_rows,
    no_header,
    skip_titles,
    trimmed,
    typed_text,
    width,
)
from fairbench.store.text import (
    decode,
    json_entries,
    json_records,
    lines,
    read_bytes,
    unix_newlines,
)

_LOOKS_LIKE_JSON = re.compile(r'\s*(?:\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^"\n]*"\s*[,\]]')


def read_rows(
    path: Path,
    *,
    required: Sequence[str],
    aliases: Mapping[str, str] | None = None,
    bare: str | None = None,
) -> list[Row]:
    """The rows of a text list, CSV, TSV, xlsx, JSON or JSON Lines file.

    Every row has the `required` keys, though a cell may be empty. `aliases` maps other names
    to a column's own. `bare` is the column that a list with no header becomes. Nested JSON
    objects give their leaf keys, and null gives no key.
    """
    return list(iter_rows(path, required=required, aliases=aliases, bare=bare))


def iter_rows(
    path: Path,
    *,
    required: Sequence[str],
    aliases: Mapping[str, str] | None = None,
    bare: str | None = None,
) -> Iterator[Row]:
    """`read_rows` one row at a time, for tables of a million."""
    return table_rows(path, Columns(required, aliases or {}, bare))


def table_rows(path: Path, columns: Columns) -> Iterator[Row]:
    data = read_bytes(path)
    if data.startswith(b"PK\x03\x04"):
        return workbook_rows(data, path, columns)
    text = _unfenced(decode(data, path))
    if not text or text.isspace():
        raise InputError(f"{path} is empty.")
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson") or _LOOKS_LIKE_JSON.match(text):
        return json_rows(text, path, columns)
    if columns.bare and suffix not in (".csv", ".tsv", ".tab"):
        return list_rows(text, path, columns)
    return delimited_rows(text, path, columns)


def _unfenced(text: str) -> str:
    """The text without the code fence that a chat puts round it. Line numbers stay the same."""
    opening = re.match(r"```[a-z]*(?=\n)", text)
    if opening and (inner := text.rstrip()).endswith("\n```"):
        return inner[opening.end() : -3]
    return text


_SEPARATORS = ",\t;|"
_QUOTED = r'"([^"]*(?:""[^"]*)*)"'
_WHOLE_LINE = re.compile(rf"[ \t]*{_QUOTED}[ \t]*(?:\n|\Z)|(.+\n?|\n)")


def list_rows(text: str, path: Path, columns: Columns) -> Iterator[Row]:
    """One entry a line, whatever commas or quotes it holds."""
    assert columns.bare
    first = text.lstrip()[:10_000].partition("\n")[0]
    if "\t" in first and not columns.missing(first.split("\t")):
        # Excel gives its tab-separated files the ending .txt.
        yield from delimited_rows(text, path, columns)
        return
    for number, line in enumerate(lines(text, path), 1):
        if number == 1 and canonical(line) in (columns.bare, f"{columns.bare}s"):
            note(f"{path}, line 1: {line.strip()!r} was taken for a header.")
        elif entry := typed_text(line):
            yield Row(f"{path}, line {number}", {columns.bare: entry})


def delimited_rows(text: str, path: Path, columns: Columns) -> Iterator[Row]:
    if max(map(text.count, _SEPARATORS)) > limits.TABLE_CELLS:
        raise InputError(f"{path} has more than the limit of {limits.TABLE_CELLS:,} cells.")
    place = f"{path}, line"
    heads = {separator: _head(text, path, separator) for separator in _SEPARATORS}
    found = {
        separator: (head[:index], head[index])
        for separator, head in heads.items()
        if (index := find_header(head, columns)) is not None
    }
    if not found and columns.wanted:
        # No name is known, so the caller goes by the values under the first line.
        found = {s: ([], head[0]) for s, head in heads.items() if head and width(head[0][1]) > 1}
    if not found:
        yield from _headerless(text, path, columns, heads)
        return
    ranks = {s: (columns.fit(cells), len(cells), line) for s, (_, (line, cells)) in found.items()}
    separator = max(ranks, key=ranks.__getitem__)
    titles, header = found[separator]
    if columns.bare and titles and _is_prose(text, path, header[0], separator):
        raise no_header(path, titles, columns)
    skip_titles(titles, header, place, columns)
    body: Iterator[Line]
    if len(header[1]) == 1:
        body = (line for line in _whole_lines(text, path) if line[0] > header[0])
    elif separator == "\t" and (unquoted := _never_quoted(text, path, header)):
        note(f"{path} does not quote its cells, so their quotation marks are read as text.")
        body = iter(unquoted)
    else:
        body = _split(text, path, separator, header[0])
    yield from named_rows(header, body, place, columns)


def _head(text: str, path: Path, separator: str) -> list[Line]:
    """The first lines, each split by itself so that a stray quote in a title does no harm."""
    numbered = ((n, line) for n, line in enumerate(lines(text, path), 1) if line.strip())
    head = []
    for number, line in islice(numbered, HEADER_SEARCH):
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if any(cells := [cell_text(cell) for cell in cells]):
                head.append((number, cells))
    return head


def _is_prose(text: str, path: Path, number: int, separator: str) -> bool:
    """Whether a supposed header is more like "a poster, text, bold"."""
    return f"{separator} " in next(islice(lines(text, path), number - 1, None))


def _split(text: str, path: Path, separator: str, skip: int) -> Iterator[Line]:
    # The strict reader refuses a space after a closing quote, along with the real faults.
    if re.search(rf'" +(?:{re.escape(separator)}|$)', text, re.MULTILINE):
        field = rf"(?<![^\n{separator}]) *({_QUOTED}) *(?![^\n{separator}])"
        text = re.sub(field, r"\1", text)
    source = islice(lines(text, path), skip, None)
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True)
    number, clean = skip + 1, cell_reader(text)
    try:
        for record in reader:
            if any(cells := list(map(clean, record))):
                yield number, cells
            number = skip + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}: a quote is not closed where it should be ({error}).\n"
            'Put quotes round the whole cell, and write a quote inside it as "".'
        ) from None


def _never_quoted(text: str, path: Path, header: Line) -> list[Line]:
    """The rows of a TSV file in which quotes can only be text, as in PartiPrompts. Else none."""
    with suppress(InputError):
        if '"' not in text or all(_split(text, path, "\t", header[0])):
            return []
    numbered = islice(enumerate(lines(text, path), 1), header[0], None)
    rows = [(n, list(map(cell_text, line.split("\t")))) for n, line in numbered if line.strip()]
    # A quote that is left open, or a cell of several lines, is a fault in a file that does quote.
    paired = all(cell.count('"') % 2 == 0 for _, cells in rows for cell in cells if cell[:1] == '"')
    return [row for row in rows if any(row[1])] if paired else []


def _whole_lines(text: str, path: Path) -> Iterator[Line]:
    """A table of one column, in which a separator can only be part of the text."""
    number = 1
    for match in _WHOLE_LINE.finditer(text):
        if len(match[0]) > limits.LINE_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: a cell longer than the limit of "
                f"{limits.LINE_CHARACTERS:,} characters. Is a quote left open?"
            )
        if cell := cell_text(match[2] or match[1].replace('""', '"')):
            yield number, [cell]
        number += match[0].count("\n")


def _headerless(
    text: str, path: Path, columns: Columns, heads: dict[str, list[Line]]
) -> Iterator[Row]:
    everything = [line for head in heads.values() for line in head]
    if not columns.bare:
        raise no_header(path, everything, columns)
    body = _whole_lines(text, path)
    for separator, head in heads.items():
        counts = {len(cells) for _, cells in head}
        even = len(counts) == 1 and counts != {1}
        if even and all(width(cells) == 1 for _, cells in head):
            # A spreadsheet pads its one column with separators.
            body = _split(text, path, separator, 0)
        elif even or _mostly_tight(text, path, separator, head):
            raise no_header(path, [line for line in head if len(line[1]) > 1], columns)
    for number, cells in body:
        if width(cells) > 1:
            raise no_header(path, [(number, cells)], columns)
        yield Row(f"{path}, line {number}", {columns.bare: "".join(cells)})


def _mostly_tight(text: str, path: Path, separator: str, head: list[Line]) -> bool:
    """Whether most lines split as programs write them, "a,b", and not as people do, "a, b"."""
    split = {number for number, cells in head if len(cells) > 1}
    first = islice(enumerate(lines(text, path), 1), max(split, default=0))
    tight = sum(n in split and f"{separator} " not in line for n, line in first)
    return 2 * tight > len(head)


# What openpyxl and zipfile raise for a damaged file. A bad XML part is a SyntaxError.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)
# Real sheets pack about 10 to 1.
_BOMB_RATIO = 200


def workbook_rows(data: bytes, path: Path, columns: Columns) -> Iterator[Row]:
    sheets = _read_sheets(data, path)
    headers = {name: find_header(sheet[:HEADER_SEARCH], columns) for name, sheet in sheets.items()}
    fits = {
        name: columns.fit(sheets[name][at][1]) for name, at in headers.items() if at is not None
    }
    fitting = [name for name, fit in fits.items() if fit == max(fits.values())] or list(sheets)
    if not fitting:
        raise InputError(f"{path} is empty.")
    if len(fitting) > 1:
        raise InputError(
            f"{path}: the table could be on sheet {fitting[0]!r} or {fitting[1]!r}.\n"
            "Save the sheet that you mean as a file of its own."
        )
    sheet, index, place = sheets[fitting[0]], headers[fitting[0]], f"{path}, row"
    if index is not None:
        skip_titles(sheet[:index], sheet[index], place, columns)
        yield from named_rows(sheet[index], sheet[index + 1 :], place, columns)
    elif columns.bare and all(width(cells) == 1 for _, cells in sheet):
        for number, cells in sheet:
            yield Row(f"{place} {number}", {columns.bare: "".join(cells)})
    else:
        raise no_header(path, sheet[:HEADER_SEARCH], columns)


def _read_sheets(data: bytes, path: Path) -> dict[str, list[Line]]:
    import openpyxl

    try:
        _check_size(data, path)
        with warnings.catch_warnings():
            # It warns of styles and extensions that it drops, and only values are read here.
            warnings.simplefilter("ignore", UserWarning)
            written, computed = (
                openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=values)
                for values in (False, True)
            )
            sheets = {
                sheet.title: list(_sheet_lines(sheet, computed[sheet.title], path))
                for sheet in written.worksheets
                if sheet.sheet_state == "visible"
            }
    except _DAMAGE as error:
        raise InputError(
            f"{path} is not a readable .xlsx workbook ({first_line(error)}).\n"
            "Save it again as .xlsx or CSV."
        ) from None
    return {name: sheet for name, sheet in sheets.items() if sheet}


def _check_size(data: bytes, path: Path) -> None:
    # zipfile stops at a member's declared size, so a false one cannot get past this.
    unpacked = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist())
    allowed = min(limits.WORKBOOK_BYTES, max(2**22, _BOMB_RATIO * len(data)))
    if unpacked > allowed:
        raise InputError(
            f"{path} unpacks to {unpacked >> 20:,} MB, past the limit of {allowed >> 20} MB for "
            "a workbook of its size. Save the table as CSV."
        )


def _sheet_lines(written: Any, computed: Any, path: Path) -> Iterator[Line]:
    """A sheet's rows. It is read twice, or a formula with no stored result would look empty."""
    # A sheet's declared size is often wrong, and may be a million rows of 16,384 columns.
    written.reset_dimensions()
    computed.reset_dimensions()
    total = 0
    rows = zip(written.iter_rows(values_only=True), computed.iter_rows(), strict=True)
    for number, (sources, cells) in enumerate(rows, 1):
        total += len(cells)
        if number > 2**20 or len(cells) > limits.TABLE_COLUMNS or total > limits.TABLE_CELLS // 10:
            raise InputError(
                f"{path}, row {number}: past the limit of {2**20:,} rows, "
                f"{limits.TABLE_COLUMNS:,} columns or {limits.TABLE_CELLS // 10:,} cells a sheet.\n"
                "Copy the table to a new workbook, or save it as CSV."
            )
        if any(source is not None for source in sources):
            texts = [
                _workbook_text(source, cell, path)
                for source, cell in zip(sources, cells, strict=True)
            ]
            if any(texts):
                yield number, texts


def _workbook_text(source: Any, cell: Any, path: Path) -> str:
    value = cell.value
    uncomputed = value is None and cell.data_type == "n" and str(source).startswith("=")
    if cell.data_type == "e" or uncomputed:
        raise InputError(
            f"{path}, cell {cell.coordinate}: {str(source)[:40]!r} is a formula with no result.\n"
            "If it is meant as text, put an apostrophe before it; else open and save the workbook."
        )
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    # Excel stores a carriage return as this escape, which openpyxl leaves in place.
    return "" if value is None else cell_text(unix_newlines(str(value).replace("_x000D_", "\r")))


def json_rows(text: str, path: Path, columns: Columns) -> Iterator[Row]:
    records = json_records(text, path)
    if len(records) == 1 and isinstance(wrapper := records[0][1], dict):
        # {"prompts": [...]} wraps the table, unless the object is itself the only row.
        arrays = [value for value in wrapper.values() if isinstance(value, list)]
        scalars = [key for key, value in _leaves(wrapper) if not isinstance(value, list)]
        if len(arrays) == 1 and columns.missing(scalars) and not _is_task(wrapper):
            records = json_entries(arrays[0], path)
    for where, value in records:
        if isinstance(value, dict):
            yield from (_row(where, record, columns) for record in _annotations(value, where))
        elif not (columns.bare and isinstance(value, str)):
            keys = ", ".join(columns.required) or "image"
            raise InputError(f"{where}: expected an object with {keys}, not {_brief_json(value)}.")
        elif entry := _cell(value):
            yield Row(where, {columns.bare: entry})


def _is_task(record: dict[str, Any]) -> bool:
    return isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)


def _annotations(task: dict[str, Any], where: str) -> Iterator[dict[str, Any]]:
    """A Label Studio task as MTurk would list it, a row for each rater. Another record as it is."""
    if not _is_task(task):
        yield task
        return
    try:
        for annotation in [one for one in task["annotations"] if not one.get("was_cancelled")] or [
            {}
        ]:
            rater = annotation.get("completed_by")
            row = {f"input.{key}": value for key, value in task["data"].items()}
            row["rater"] = rater["id"] if isinstance(rater, dict) else rater
            answers: dict[str, list[str]] = defaultdict(list)
            for result in annotation.get("result", ()):
                answers[result.get("from_name")] += result.get("value", {}).get("choices", ())
            yield row | {f"answer.{name}": " and ".join(all_) for name, all_ in answers.items()}
    except (AttributeError, KeyError, TypeError):
        raise InputError(
            f"{where}: these are not annotations as Label Studio writes them. Export CSV instead."
        ) from None


def _leaves(record: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _leaves(value)
        elif value is not None:
            yield key, value


def _row(where: str, record: dict[str, Any], columns: Columns) -> Row:
    leaves: dict[str, Any] = {}
    for key, value in _leaves(record):
        if leaves.setdefault(canonical(key), value) != value:
            raise InputError(f"{where}: {key[:40]!r} is given twice, with two values. Keep one.")
    named = dict(zip(columns.names(leaves), leaves.values(), strict=True))
    for name in columns.required:
        if name not in named:
            found = ", ".join(leaves)[:100] or "nothing"
            raise InputError(f"{where}: {name!r} is missing or null (found {found}). Add it.")
        if isinstance(named[name], list):
            raise InputError(f"{where}: {name!r} is a list. Write one entry for each value.")
    return Row(where, {name: _cell(value) for name, value in named.items()})


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return trimmed(unix_newlines(value))
    return json.dumps(value, ensure_ascii=False)


def _brief_json(value: Any) -> str:
    return "a list" if isinstance(value, list) else json.dumps(value)[:40]
