"""Knowing a user's function by what it does: it is run again on some of the stored requests.

A function that gives another result each time cannot be checked. It may be used, with a caution.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from operator import eq
from typing import Any

from fairbench.console import quoted
from fairbench.errors import InputError
from fairbench.methods.method import RequestWriter
from fairbench.methods.own import Method, OwnWriter
from fairbench.methods.truncation import WRITTEN
from fairbench.records import Request
from fairbench.store.files import digest
from fairbench.store.run import CHANGED_ARM, REPEATABLE, Run

# A function that calls an LLM gets through a few requests in this time, and most others all.
_SECONDS = 10.0
# A function that picks one of two texts at random passes so many calls once in 4 billion runs.
_CALLS = 32


@dataclass(frozen=True)
class Replay:
    """One part of an arm: how to make a request's result `again`, and how to read the `stored` one.

    `calls` is how often the function is tried to learn whether it is repeatable.
    """

    part: str
    again: Callable[[Request], Any]
    stored: Callable[[Request], Any]
    equal: Callable[[Any, Any], bool] = eq
    calls: int = _CALLS

    def check(self, run: Run, method: Method, requests: Sequence[Request], is_fresh: bool) -> None:
        """Refuse a changed function. Results that it `is_fresh` from show if it is repeatable."""
        known = repeatability(run, method.name).get(self.part)
        trial = list(islice(cycle(requests), self.calls)) if known is None else []
        changed = next(self._changed([*trial, *([] if is_fresh else requests)]), None)
        if changed and not is_fresh and (known or self._repeats(changed)):
            raise InputError(
                f"{run.folder}: {method.name} gives another result than it stored for "
                f"{quoted(changed.prompt.text)}, seed {changed.seed}.\n"
                f"{CHANGED_ARM.format(method.name)} If it varies by design, set repeatable=False."
            )
        record_repeatability(run, method.name, **{self.part: changed is None})

    def _changed(self, requests: Sequence[Request]) -> Iterator[Request]:
        deadline = time.monotonic() + _SECONDS
        for count, request in enumerate(requests):
            if count > 1 and time.monotonic() > deadline:
                return
            if not self.equal(self.again(request), self.stored(request)):
                yield request

    def _repeats(self, request: Request) -> bool:
        first = self.again(request)
        return all(self.equal(self.again(request), first) for _ in range(self.calls))


def repeatability(run: Run, arm: str) -> dict[str, Any]:
    return run.facts.get(REPEATABLE, {}).get(arm, {})


def record_repeatability(run: Run, arm: str, **parts: Any) -> None:
    run.record(REPEATABLE, run.facts.get(REPEATABLE, {}) | {arm: repeatability(run, arm) | parts})


def to_replay(
    run: Run, method: Method, part: str, requests: Sequence[Request], is_fresh: bool
) -> list[Request]:
    """The requests in a fixed, shuffled order, or none if there is nothing to learn from them."""
    if not (requests and method.repeatable):
        record_repeatability(run, method.name, **{part: None if method.repeatable else False})
    known = repeatability(run, method.name).get(part)
    if known is False or (known and is_fresh):
        return []
    return sorted(requests, key=lambda request: digest(request.key))


def replay_requests(run: Run, writer: RequestWriter, *, is_fresh: bool = False) -> None:
    """Check the `rewrite` and the `system_prompt` of a user's method against its requests."""
    if not isinstance(writer, OwnWriter):
        return

    def stored(request: Request) -> list[str | None]:
        return request.details.get(WRITTEN, [request.text, request.system_prompt])

    own = [request for key, request in run.requests.items() if key[0] == writer.name]
    if requests := to_replay(run, writer.method, "requests", own, is_fresh):
        replay = Replay("requests", lambda r: list(writer.write(r.prompt.text, r.seed)), stored)
        replay.check(run, writer.method, requests, is_fresh)
