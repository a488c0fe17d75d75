"""The verdicts that exist so far: a finished results file, and a journal of those made since."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from fairbench.errors import InputError, first_line
from fairbench.geneval.results import (
    FORMAT,
    Evaluation,
    Result,
    Scorer,
    load_evaluation,
    parse_result,
    result_row,
    write_evaluation,
)
from fairbench.store.files import TEMPORARY_SUFFIX, append_journal, digest, locked, read_journal
from fairbench.store.manifest import check_version, require_same

_OTHER_NAME = "pass another --results-name, such as results-2.jsonl"


class Store:
    """Reading needs no lock. To add or finish, go through `storing`."""

    def __init__(self, results_file: Path) -> None:
        self.path = results_file
        self._journal = results_file.parent / ".work" / f"{results_file.name}.journal"
        self.earlier = self._read_earlier()
        self.scorer = self.earlier.scorer if self.earlier else None
        self._rows = {row.filename: row for row in self.earlier.rows} if self.earlier else {}
        for number, batch in read_journal(self._journal):
            where = f"{self._journal}, line {number}"
            check_version(batch, FORMAT, self._journal)
            scorer = Scorer(**batch["scorer"])
            if self.scorer not in (None, scorer):
                raise InputError(f"{where}: not the scorer of {self.path}. Delete one of the two.")
            self.scorer = scorer
            self._keep([parse_result(row, where) for row in batch["rows"]])

    def require(self, scorer: Scorer) -> None:
        if self.scorer is not None:
            try:
                require_same(asdict(self.scorer), asdict(scorer), str(self.path))
            except InputError as error:
                cause = str(error).splitlines()[0]
                raise InputError(f"{cause}\nUse the stored scorer, or {_OTHER_NAME}.") from None
        self.scorer = scorer

    def get(self, filename: str, sha256: str, case: str) -> Result | None:
        """The stored verdict, unless the image or its metadata has changed since."""
        row = self._rows.get(filename)
        return row if row and (row.sha256, row.case) == (sha256, case) else None

    def add(self, rows: Sequence[Result]) -> None:
        # One line for the batch: resuming from half of one would regroup its images, and the
        # last digits of their scores would differ from an undisturbed run's.
        assert self.scorer is not None
        stored = [result_row(row, {}) for row in rows]
        batch = {"format": FORMAT, "scorer": asdict(self.scorer), "rows": stored}
        append_journal(self._journal, [batch])
        self._keep(rows)

    def finish(self, evaluation: Evaluation) -> None:
        if evaluation != self.earlier:
            write_evaluation(evaluation)
        self._journal.unlink(missing_ok=True)

    def _keep(self, rows: Sequence[Result]) -> None:
        self._rows.update({row.filename: row for row in rows})

    def _read_earlier(self) -> Evaluation | None:
        if not self.path.exists() or not self.path.stat().st_size:
            return None
        cure = f"Move it away, or {_OTHER_NAME}."
        try:
            earlier = load_evaluation(self.path)
        except InputError as error:
            raise InputError(f"{first_line(error)}\n{cure}") from error
        if earlier.scorer is None:
            raise InputError(f"{self.path} is another scorer's, and is never overwritten.\n{cure}")
        return earlier


@contextmanager
def storing(results_file: Path) -> Iterator[Store]:
    folder = results_file.parent
    with locked(folder / ".work" / f"{results_file.name}.lock", results_file):
        for leftover in folder.glob(f".{digest(results_file.name)}-*{TEMPORARY_SUFFIX}"):
            leftover.unlink()
        yield Store(results_file)
