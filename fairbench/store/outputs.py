"""Overwriting: a file is replaced only if it is, byte for byte, an earlier output of its kind."""

import hashlib
from collections.abc import Collection
from pathlib import Path

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.store.files import write_atomic
from fairbench.store.hashes import file_sha256
from fairbench.store.journal import append_journal, read_journal

# In each folder that has outputs, their hashes and their kinds, such as "report".
RECORD = ".fairbench-outputs"


def is_replaceable(path: Path, kind: str, recorded: Collection[str] = ()) -> bool:
    """Whether nothing is lost by writing here. `recorded` are hashes that are kept elsewhere."""
    if not path.is_file() or not path.stat().st_size:
        return True
    return file_sha256(path) in {*recorded, *_recorded(path, kind)}


def require_replaceable(path: Path, kind: str) -> None:
    if not is_replaceable(path, kind):
        raise InputError(
            f"{path} was edited, or is no earlier {kind} of ours, so it is not replaced.\n"
            "Move it away, or name another output."
        )


def write_output(
    path: Path, kind: str, content: str | bytes, recorded: Collection[str] = ()
) -> None:
    """Write a file. Anything there that is not replaceable is kept under another name."""
    content = content.encode() if isinstance(content, str) else content
    new, old = hashlib.sha256(content).hexdigest(), path.is_file() and file_sha256(path)
    # Recorded before it is in place, so that no kill leaves a file of ours unrecognised.
    if new not in _recorded(path, kind):
        append_journal(path.with_name(RECORD), [{"kind": kind, "sha256": new}])
    if old == new:
        return
    if old and not is_replaceable(path, kind, recorded):
        copy = path.replace(path.with_name(f"{path.name}.{old[:8]}.bak"))
        note(f"{path} was edited, or is not recorded as fairbench's own. It is kept as {copy}.")
    write_atomic(path, content)


def _recorded(path: Path, kind: str) -> set[str]:
    return {row["sha256"] for _, row in read_journal(path.with_name(RECORD)) if row["kind"] == kind}
