"""Sharing one run folder between the processes that accelerate or torchrun started."""

import atexit
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

from fairbench.errors import StageStopped
from fairbench.store.aside import set_aside
from fairbench.store.run import Naming, Run, by_method, writing

Item = TypeVar("Item")


@dataclass(frozen=True)
class Ranks:
    """This process among its peers. Every rank must make the same calls in the same order."""

    index: int = 0
    count: int = 1
    local_index: int = 0

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def shard(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.index :: self.count]

    @contextmanager
    def sharing(self, items: Iterable[Item], claims: Path) -> Iterator[Iterator[Item]]:
        """This rank's shard and then, from the end, what slower ranks have not started.

        An item is claimed by making a folder in `claims`, which is atomic on NFS too.
        """
        if self.count == 1:
            yield iter(items)
            return
        if self.is_main:
            shutil.rmtree(claims, ignore_errors=True)
        self.wait()
        yield self._claimed(list(items), claims)
        self.wait()
        if self.is_main:
            shutil.rmtree(claims, ignore_errors=True)

    def _claimed(self, items: Sequence[Item], claims: Path) -> Iterator[Item]:
        # A rank's first item is its own, so that none loads its model for nothing.
        yield from self.shard(items)[:1]
        rest = range(self.count, len(items))
        for place in dict.fromkeys([*self.shard(rest), *reversed(rest)]):
            try:
                (claims / str(place)).mkdir(parents=True)
            except FileExistsError:
                continue
            yield items[place]

    def devices(self, devices: Sequence[str]) -> list[str]:
        """A lone process keeps all its machine's devices; a rank takes one."""
        if self.count == 1 or not devices[0].startswith("cuda"):
            return list(devices)
        # Slurm can show each task its own GPU only, which is then number 0 for every rank.
        return [devices[self.local_index % len(devices)]]

    def gather(self, value: Item) -> list[Item]:
        """Every rank's value, in rank order. It also waits for them all."""
        if self.count == 1:
            return [value]
        from accelerate.utils import gather_object

        try:
            return gather_object([value])
        except RuntimeError as error:
            raise StageStopped(
                "Another rank has stopped; see its output.\n"
                "Finished work is kept: launch again to resume, with any number of ranks."
            ) from error

    def broadcast(self, value: Item) -> Item:
        """The main rank's value, since ranks can see a shared folder at different moments."""
        return self.gather(value)[0]

    def smallest(self, size: int) -> int:
        """One batch size for all. Shards of batches that were cut differently would leave gaps."""
        return min(self.gather(size))

    def wait(self) -> None:
        self.gather(None)

    def synchronise(self, run: Run) -> None:
        """Let every rank see what the others have stored."""
        if self.count == 1:
            return
        self.wait()
        if self.is_main:
            run.merge_ranks()
        self.wait()
        run.reload()
        self.wait()

    @contextmanager
    def writing(self, folder: Path, naming: Naming = by_method) -> Iterator[Run]:
        with ExitStack() as stack:
            if not self.is_main:
                self.wait()
            run = stack.enter_context(writing(folder, self.index, naming))
            if self.is_main:
                set_aside(run)
                self.wait()
            self.wait()
            yield run
            # A launcher may take a node that ends early for a failure, while rank 0 still judges.
            self.wait()


ALONE = Ranks()


def join_ranks() -> Ranks:
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        return ALONE
    from accelerate import PartialState

    # Only small Python objects pass between ranks, so gloo serves on GPUs too. The default
    # timeout of 30 minutes would end a run whose ranks finish hours apart.
    state = PartialState(cpu=True, backend="gloo", timeout=timedelta(days=14))
    # Otherwise a thread of gloo's can outlive the interpreter, and abort a run that has succeeded.
    atexit.register(state.destroy_process_group)
    return Ranks(state.process_index, state.num_processes, state.local_process_index)
