"""Running a stage's work, so that one bad item loses nothing else and a broken stage stops soon."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from fairbench.console import note
from fairbench.errors import InputError, StageStopped, first_line
from fairbench.store.files import digest

MAX_FAILURES_IN_A_ROW = 6
# After so many failures in a row of one prompt in one arm, its other items there are passed over.
_MAX_FOR_ONE_SUBJECT = 3

Item = TypeVar("Item")
Result = TypeVar("Result")


class FailureMarks:
    """The subjects, such as prompts, that have failed: an empty file for each in `folder`.

    Those of an earlier run must not count toward a stop again. They come first on resuming, and
    would stop every later run at the same place.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._earlier = {path.name for path in folder.glob("*")}
        self._removable = set(self._earlier)

    def is_new(self, subject: str) -> bool:
        return digest(subject) not in self._earlier

    def add(self, subject: str) -> None:
        self._removable.discard(digest(subject))
        # Another worker may remove the empty folder in between.
        with suppress(FileNotFoundError):
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / digest(subject)).touch()

    def remove(self, subjects: Iterable[str]) -> None:
        """Forget subjects that work now, unless they have failed in this run too."""
        for mark in self._removable.intersection(map(digest, subjects)):
            self._removable.remove(mark)
            with suppress(OSError):
                (self._folder / mark).unlink()
                self._folder.rmdir()


def stopped(reason: str) -> StageStopped:
    return StageStopped(
        f"{reason}\nFinished work is kept. Fix the cause, and run the same command again."
    )


class Attempts(Generic[Item]):
    """One worker's attempts at a stage. It raises StageStopped after a few failures in a row.

    `subject` names what an item is about, such as its prompt: one subject alone never stops a
    stage. A success ends only the failures in a row of its own `arm`.
    """

    def __init__(
        self,
        folder: Path,
        describe: Callable[[Item], str],
        subject: Callable[[Item], str],
        arm: Callable[[Item], str] = lambda _: "",
    ) -> None:
        self._describe, self._subject, self._arm = describe, subject, arm
        self._marks = FailureMarks(folder)
        self._in_a_row: list[tuple[str, str]] = []
        self._stop: StageStopped | None = None

    def __call__(
        self, work: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item]
    ) -> list[Result]:
        """Run a batch, and if it fails, each item alone. Items that fail are named and left out.

        A bad setting or a full disk would fail every item, so those end the stage at once.
        """
        results = self._attempt(work, items)
        # The caller first gets what is finished, to store it, and the stop on its next call.
        if self._stop and not results:
            raise self._stop
        return results

    def _attempt(
        self, work: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item]
    ) -> list[Result]:
        if self._stop or not items:
            return []
        alone, arms = len(items) == 1, set(map(self._arm, items))
        if alone and self._in_a_row.count(self._place(items[0])) >= _MAX_FOR_ONE_SUBJECT:
            return []
        # While an arm is failing, a whole batch would most likely be thrown away too.
        if alone or not any(arm in arms for arm, _ in self._in_a_row):
            try:
                results = list(work(items))
            except (InputError, OSError):
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {first_line(error)}"
            else:
                self._in_a_row = [place for place in self._in_a_row if place[0] not in arms]
                self._marks.remove(map(self._subject, items))
                return results
            if alone:
                self._fail(items[0], cause)
                return []
        return [result for item in items for result in self._attempt(work, [item])]

    def _place(self, item: Item) -> tuple[str, str]:
        return self._arm(item), self._subject(item)

    def _fail(self, item: Item, cause: str) -> None:
        note(f"Failed: {self._describe(item)}: {cause}")
        self._marks.add(self._subject(item))
        self._in_a_row.append(self._place(item))
        new = [subject for _, subject in self._in_a_row if self._marks.is_new(subject)]
        if len(new) >= MAX_FAILURES_IN_A_ROW and len(set(new)) > 1:
            self._stop = stopped(
                f"Stopped after {len(self._in_a_row)} failures in a row. The last: {cause}"
            )
