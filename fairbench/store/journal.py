"""Journals: JSON Lines files of finished work, appended to so that a kill loses one batch."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from fairbench.errors import InputError

Record = TypeVar("Record")


def append_journal(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Add rows to a JSON Lines file that has one writer, first dropping a torn last line."""
    data = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("a+b") as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":
                    file.seek(0)
                    whole, newline, last = file.read().rpartition(b"\n")
                    if _parse(last) is None:
                        file.truncate(len(whole) + len(newline))
                    else:
                        file.write(b"\n")
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def read_journal(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield (line number, row). A torn last line is work that was not finished: it is skipped."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            row = _parse(line)
            if row is not None:
                yield number, row
            elif line.endswith(b"\n") and line.strip():
                raise InputError(
                    f"{path}, line {number}: this record is damaged.\n"
                    "Delete the line; its work will be done again."
                )


def load_journal(path: Path, parse: Callable[[dict[str, Any]], Record]) -> list[Record]:
    """Every row as a record. A row that `parse` fails on is refused with its line number."""
    records = []
    for number, row in read_journal(path):
        try:
            records.append(parse(row))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{path}, line {number}: not a valid record ({error}).\n"
                "Delete the line; its work will be done again."
            ) from error
    return records


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None
