"""The journal behind a label table: what the judge said of each image, by its content."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.label_files import journal_file
from fairbench.labels import write_labels
from fairbench.records import Label
from fairbench.store.files import TEMPORARY_SUFFIX, append_journal, read_journal


@dataclass(frozen=True)
class Verdict:
    """`unreadable` marks a file that is no image, and `parsed` answers that came as words."""

    labels: Sequence[Label]
    unreadable: bool = False
    parsed: bool = False

    @property
    def blank(self) -> bool:
        return self.labels[0].label == "blank"


class Verdicts:
    """A batch is one line, kept whole or not at all.

    A resumed job then forms the batches that an undisturbed one would, and the last digits of
    its probabilities, which depend on the batch, come out the same.
    """

    def __init__(self, table: Path) -> None:
        self.table = table
        self.journal = journal_file(table)
        self.by_content: dict[str, Verdict] = {}
        self._tables: set[str] = set()
        for number, row in read_journal(self.journal):
            try:
                if "table" in row:
                    self._tables.add(row["table"])
                else:
                    self.by_content |= {k: _verdict(k, v) for k, v in row["images"].items()}
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise InputError(
                    f"{self.journal}, line {number}: not a valid record.\n"
                    "Delete the line; its work will be done again."
                ) from error

    def add(self, verdicts: Mapping[str, Verdict]) -> None:
        if verdicts:
            append_journal(self.journal, [{"images": {k: _row(v) for k, v in verdicts.items()}}])
            self.by_content.update(verdicts)

    def write_table(self, labels: Iterable[Label], digests: Mapping[str, str]) -> None:
        """Replace the table, first saving a copy if someone has edited it since we wrote it."""
        draft = self.table.with_name(f".{self.table.name}{TEMPORARY_SUFFIX}")
        write_labels(draft, labels, digests)
        # Recorded before it is in place, so that no kill leaves a table of ours unrecognised.
        if (new := _sha256(draft)) not in self._tables:
            append_journal(self.journal, [{"table": new}])
            self._tables.add(new)
        old = _sha256(self.table) if self.table.exists() else None
        if old == new:
            draft.unlink()
            return
        if old and old not in self._tables:
            copy = self.table.replace(self.table.with_name(f"{self.table.name}.{old[:8]}.bak"))
            note(f"{self.table} was changed after the judge wrote it. That version is now {copy}.")
        draft.replace(self.table)


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _row(verdict: Verdict) -> dict[str, Any]:
    labels = [[x.person_index, x.attribute, x.label, x.probabilities] for x in verdict.labels]
    return {"labels": labels, "unreadable": verdict.unreadable, "parsed": verdict.parsed}


def _verdict(key: str, row: Mapping[str, Any]) -> Verdict:
    labels = [
        Label(key, attribute, label, probabilities=dict(probabilities), person_index=person)
        for person, attribute, label, probabilities in row["labels"]
    ]
    if not labels:
        raise ValueError("no labels")
    return Verdict(labels, row["unreadable"], row["parsed"])
