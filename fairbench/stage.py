"""The loop of every stage: batches, ranks, failures, storing, progress, and freeing the models.

A stage works out what is wanted, subtracts what is stored, and hands the rest to this loop, which
loads a model only if something is left.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from tqdm import tqdm

from fairbench.console import progress
from fairbench.models.devices import release_memory
from fairbench.store.attempts import Attempts
from fairbench.store.ranks import ALONE, Ranks
from fairbench.store.threads import run_workers

Item = TypeVar("Item")
_Step = Callable[[Sequence[Any]], list[Any]]


class Worker(NamedTuple):
    """A loaded model. `work` turns a batch into rows, and `store` keeps them."""

    work: Callable[[Sequence[Any]], Sequence[Any]]
    store: Callable[[list[Any]], object]


@dataclass(frozen=True)
class Stage(Generic[Item]):
    """The work that is left, in `batches` of `total` items, and how to do it.

    `load` gives a worker for each device. Failures are remembered in the folder `marks`, by the
    `subject` of the item, such as its prompt, and are counted for each `arm`.
    """

    title: str
    unit: str
    batches: Iterable[Sequence[Item]]
    total: int
    load: Callable[[], AbstractContextManager[Sequence[Worker]]]
    marks: Path
    describe: Callable[[Item], str]
    subject: Callable[[Item], str]
    arm: Callable[[Item], str] = lambda item: ""


def one_worker(
    work: Callable[[Sequence[Any]], Sequence[Any]], store: Callable[[list[Any]], object]
) -> AbstractContextManager[Sequence[Worker]]:
    return nullcontext([Worker(work, store)])


def in_batches(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def run_stage(stage: Stage[Any], ranks: Ranks = ALONE) -> None:
    """Do the stage's work. Every rank must call this, with the same batches."""
    with _started(stage, ranks) as (steps, batches):
        run_workers([partial(_take_all, step) for step in steps], batches)


def stream_stage(stage: Stage[Any]) -> Iterator[list[Any]]:
    """Do the work of a stage with one worker, and yield each batch's rows once they are stored."""
    with _started(stage, ALONE) as (steps, batches):
        for batch in batches:
            yield steps[0](batch)


@contextmanager
def _started(stage: Stage[Any], ranks: Ranks) -> Iterator[tuple[list[_Step], Iterator[Any]]]:
    with ranks.sharing(stage.batches, stage.marks.with_suffix(".claims")) as batches:
        if (first := next(batches, None)) is None:
            yield [], batches
            return
        total = -(-stage.total // ranks.count)
        with stage.load() as workers, progress(total, stage.title, stage.unit) as bar:
            # All are made first: a late starter would take the others' marks for an earlier run's.
            steps = [_step(stage, worker, bar) for worker in workers]
            yield steps, chain([first], batches)
            bar.total = bar.n
        # The next stage needs the memory, so nothing may hold the models any longer.
        del workers
        steps.clear()
        release_memory()


def _step(stage: Stage[Any], worker: Worker, bar: tqdm) -> _Step:
    attempt = Attempts(stage.marks, stage.describe, stage.subject, stage.arm)

    def step(batch: Sequence[Any]) -> list[Any]:
        worker.store(rows := attempt(worker.work, batch))
        bar.update(len(batch))
        return rows

    return step


def _take_all(step: _Step, batches: Iterator[Sequence[Any]]) -> None:
    for batch in batches:
        step(batch)
