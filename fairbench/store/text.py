"""Text and JSON files, in the encodings that editors and spreadsheets save."""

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


_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
# These have no mark and few invalid bytes, so a file in another encoding can pass for one.
_GUESSES = {"cp1252": "Windows-1252", "utf-16-le": "UTF-16", "utf-16-be": "UTF-16"}
# Valid UTF-8 letters mean a mix; long runs of high bytes mean Cyrillic, Chinese or binary.
_NOT_WINDOWS = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|[\xe2\xef][\x80-\xbf]{2}|[\x80-\xff]{4}")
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
    """The text of a file's bytes. What is not plain text, or is damaged, is refused."""
    import chardet

    for magic, kind in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise InputError(f"{path} is {kind}, not plain text. {_HINT}")
    # As the bytes stand, chardet takes a last accented letter for cut-off UTF-8, "BMW" for the
    # start of a bitmap, and the Ctrl-Z of a short DOS file for binary data.
    sample = (data + data[:64]).lower().replace(b"\x1a", b" ")
    found = chardet.detect(
        sample,
        include_encodings=(*_ENCODINGS, *_GUESSES),
        max_bytes=len(sample) + 1,
        compat_names=False,
    )
    encoding = found["encoding"] or "utf-8"  # None for text with control characters.
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        raise _undecodable(data, path, encoding) from None
    if encoding == "cp1252" and _NOT_WINDOWS.search(data):
        raise _undecodable(data, path, encoding)
    if encoding in _GUESSES and (letter := re.search(r"[^\0-\x7f]", text)):
        line = text.count("\n", 0, at := letter.start()) + 1
        shown = " ".join(text[max(0, at - 12) : at + 12].split())
        note(
            f"{path} is not UTF-8, so it was read as {_GUESSES[encoding]} (line {line}: {shown!r})."
        )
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
    """Lines with their endings.

    str.splitlines would also break a prompt at U+2028 or U+0085.
    """
    for number, match in enumerate(re.finditer(r".+\n?|\n", text), 1):
        if match.end() - match.start() > limits.LINE_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: longer than the limit of "
                f"{limits.LINE_CHARACTERS:,} characters. Is it the right file?"
            )
        yield match[0]


def _undecodable(data: bytes, path: Path, encoding: str) -> InputError:
    if encoding.startswith(("utf-16", "utf-32")):
        return InputError(f"{path} is damaged or cut-off {encoding.upper()}. {_HINT}")
    line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
    return InputError(
        f"{path}, line {line}: neither UTF-8 nor Windows-1252, or a mix of the two. {_HINT}"
    )


_NOT_SPACE = re.compile(r"\S")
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
    """Every top-level value, whether it takes one line or many. json.loads reads only one."""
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
    while first := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, first.start()), first.start()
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
