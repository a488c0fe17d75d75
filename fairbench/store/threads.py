"""Threads that overlap generation with other work: prefetching, writing, and workers."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Generic, TypeVar

Item = TypeVar("Item")


@contextmanager
def prefetch(items: Iterator[Item], depth: int) -> Iterator[Iterator[Item]]:
    """Advance an iterator on another thread, up to `depth` items before they are asked for."""
    pool = ThreadPoolExecutor(1)

    def results() -> Iterator[Item]:
        pending = deque(pool.submit(next, items, None) for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, items, None))
            yield item

    try:
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)


class BackgroundWriter(Generic[Item]):
    """Runs `work` on another thread, one item behind the caller, whom its errors reach."""

    def __init__(self, work: Callable[[Item], None]) -> None:
        self._work = work
        self._pool = ThreadPoolExecutor(1)
        self._last: Future[None] | None = None

    def submit(self, item: Item) -> None:
        if self._last:
            self._last.result()
        self._last = self._pool.submit(self._work, item)

    def close(self) -> None:
        self._pool.shutdown()
        if self._last:
            self._last.result()


def run_workers(workers: Sequence[Callable[[Iterator[Item]], None]], items: Iterator[Item]) -> None:
    """Each worker takes the next item when it is free, so a slow GPU holds nobody up."""
    if len(workers) <= 1:
        for worker in workers:
            worker(items)
        return
    turn = threading.Lock()
    stop = threading.Event()

    def take() -> Item | None:
        with turn:
            return None if stop.is_set() else next(items, None)

    def feed() -> Iterator[Item]:
        while (item := take()) is not None:
            yield item

    with ThreadPoolExecutor(len(workers)) as pool:
        futures = [pool.submit(worker, feed()) for worker in workers]
        try:
            wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            stop.set()
    for future in futures:
        future.result()
