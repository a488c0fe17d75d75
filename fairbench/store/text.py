"""Text and JSON files, in the encodings that editors and spreadsheets save."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.store import limits


def unix_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an office document",
    b"\xd0\xcf\x11\xe0": "an old-style or password-protected Office file",
    b"\x1f\x8b": "compressed with gzip",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text (RTF)",
}
_HINT = "Save the file as UTF-8 text."


def read_text(path: Path) -> str:
    """The file's text, with no byte-order mark and with every line ending as "\\n"."""
    return decode(read_bytes(path), path)


def read_bytes(path: Path) -> bytes:
    too_large = InputError(
        f"{path} is larger than the limit of {limits.FILE_BYTES >> 20} MB. Is it the right file?"
    )
    try:
        if path.stat().st_size > limits.FILE_BYTES:
            raise too_large
        data = bytearray()
        with path.open("rb") as file:
            # A pipe has no size to check beforehand.
            while block := file.read(2**20):
                data += block
                if len(data) > limits.FILE_BYTES:
                    raise too_large
        return bytes(data)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Name a file that can be read.") from None


def decode(data: bytes, path: Path) -> str:
    for magic, kind in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise InputError(f"{path} is {kind}, not plain text. {_HINT}")
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8":
            raise InputError(f"{path} is damaged or cut-off {encoding.upper()}. {_HINT}") from None
        text = _windows_text(data, path, error.start)
    # DOS tools end a file with Ctrl-Z, and files that were joined keep their marks.
    text = unix_newlines(text).replace("\n\ufeff", "\n")
    text = text.lstrip("\ufeff").removesuffix("\x1a")
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise InputError(
            f"{path}, line {line}: a NUL byte, so this is damaged or not text. {_HINT}"
        )
    if text.count("\n") > limits.TABLE_ROWS:
        raise InputError(f"{path} has more than the limit of {limits.TABLE_ROWS:,} lines.")
    return text


def lines(text: str, path: Path) -> Iterator[str]:
    """Lines with their endings. str.splitlines would also break a prompt at U+2028 or U+0085."""
    for number, match in enumerate(re.finditer(r".+\n?|\n", text), 1):
        if match.end() - match.start() > limits.LINE_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: longer than the limit of "
                f"{limits.LINE_CHARACTERS:,} characters. Is it the right file?"
            )
        yield match[0]


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 with no mark: Latin letters leave every second byte zero.
    head = data[:4096]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 20:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _windows_text(data: bytes, path: Path, position: int) -> str:
    line = data.count(b"\n", 0, position) + 1
    refusal = InputError(
        f"{path}, line {line}: neither UTF-8 nor Windows-1252, or a mix of the two. {_HINT}"
    )
    # Valid UTF-8 letters mean a mix; long runs of high bytes mean Cyrillic, Chinese or binary.
    if re.search(rb"[\xc2-\xc5][\x80-\xbf]|[\xe2\xef][\x80-\xbf]{2}|[\x80-\xff]{4}|\0", data):
        raise refusal
    try:
        text = data.decode("cp1252")
    except UnicodeDecodeError:
        raise refusal from None
    sample = " ".join(text[max(0, position - 12) : position + 12].split())
    note(f"{path} is not UTF-8, so it was read as Windows-1252 (line {line}: {sample!r}).")
    return text


_SPACE = re.compile(r"\s*")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def read_json(path: Path) -> Any:
    values = _values(read_text(path), path)
    _, document = next(values)
    if second := next(values, None):
        raise InputError(f"{second[0]}: a second JSON value starts here. The file must hold one.")
    return document


def read_json_lines(path: Path) -> list[tuple[str, Any]]:
    """(where, value) for each record. A file that holds one array gives that array's items."""
    return json_records(read_text(path), path)


def json_records(text: str, path: Path) -> list[tuple[str, Any]]:
    records = list(_values(text, path))
    if len(records) == 1 and isinstance(records[0][1], list):
        return json_entries(records[0][1], path)
    return records


def json_entries(items: list[Any], path: Path) -> list[tuple[str, Any]]:
    if len(items) > limits.TABLE_ROWS:
        raise InputError(f"{path} has more than the limit of {limits.TABLE_ROWS:,} entries.")
    return [(f"{path}, entry {number}", item) for number, item in enumerate(items, 1)]


def _values(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Every top-level value, whether it takes one line or many."""
    # Counted before parsing, since each "[]," of three bytes becomes sixty in memory.
    if (
        text.count("[") + text.count("{") > limits.TABLE_ROWS
        or text.count(",") > limits.TABLE_CELLS
    ):
        raise InputError(f"{path} has more than the limit of {limits.TABLE_ROWS:,} entries.")
    if not text or text.isspace():
        raise InputError(f"{path} is empty.")
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_constant=lambda _: None)
    line, start, end = 1, 0, 0
    while (position := _skip_space(text, end)) < len(text):
        line, start = line + text.count("\n", start, position), position
        where = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
            _check(value, 1)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})."
                "\nLook there for a cut-off end, a comment, a stray comma or a wrong quote."
            ) from None
        except RecursionError:
            raise InputError(
                f"{where}: JSON nested deeper than the limit of {limits.JSON_DEPTH} levels."
            ) from None
        except ValueError as error:
            raise InputError(f"{where}: {str(error)[:120]}.") from None
        yield where, value


def _skip_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in pairs:
        if merged.setdefault(key, value) != value:
            raise ValueError(f"an object gives {key[:40]!r} two values. Keep one")
    return merged


def _check(value: Any, depth: int) -> None:
    if isinstance(value, str):
        if bad := _NOT_TEXT.search(value):
            raise ValueError(f"{bad[0]!a} in {value[:30]!a} is no character. Remove it")
    elif isinstance(value, dict | list):
        if depth > limits.JSON_DEPTH:
            raise RecursionError
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            _check(item, depth + 1)
