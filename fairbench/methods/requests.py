"""The first stage: methods turn prompts into requests."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from typing import Any

from fairbench.console import note, quoted
from fairbench.errors import InputError
from fairbench.llm.chat import LazyChat
from fairbench.methods.method import RequestWriter, Task
from fairbench.methods.replay import replay_requests
from fairbench.records import Prompt, Request
from fairbench.stage import Stage, Worker, in_batches
from fairbench.store.run import Run

# Requests written between two saves, unless the LLM's batch is larger.
ROWS = 40


@dataclass(frozen=True)
class Arms:
    """The methods that write requests, and the LLM that they share if any of them needs one.

    `replicate` says that they run under the FairPro authors' settings.
    """

    methods: Sequence[RequestWriter]
    chat: LazyChat | None = None
    replicate: bool = False

    @property
    def names(self) -> list[str]:
        return [method.name for method in self.methods]

    @property
    def rows(self) -> int:
        return self.chat.options.batch_size if self.chat else ROWS

    def only(self, names: Sequence[str]) -> "Arms":
        return replace(self, methods=[method for method in self.methods if method.name in names])

    def require(self, run: Run) -> None:
        """Store the methods' settings, or refuse a method that has changed."""
        record_replicate(run, self.replicate)
        for method in self.methods:
            alike = (old for old in run.methods if old.lower() == method.name.lower())
            if other := next((old for old in alike if old != method.name), None):
                raise InputError(
                    f"{method.name} and the arm {other} of {run.folder} differ only in letter "
                    "case. Rename one."
                )
            run.require(f"methods/{method.name}", method.settings())
            replay_requests(run, method)


def record_replicate(run: Run, replicate: bool) -> None:
    """A run that never had the FairPro authors' settings has no such section."""
    if replicate or "replicate" in run.settings:
        run.store_settings(
            "replicate", {"settings_of": "FairPro (Park et al.)"} if replicate else {}
        )


def request_stage(
    run: Run,
    arms: Arms,
    prompts: Sequence[Prompt],
    seeds: Sequence[int],
    *,
    rows: int | None = None,
    suite: Sequence[Prompt] = (),
    fit: Callable[[Request], Request] = lambda request: request,
) -> Stage[Any]:
    """The requests that are missing, with the methods taking turns.

    `suite` is the whole list that the prompts are from, since quotas go by a prompt's place in it.
    `fit` gives a request as the text encoder can take it.
    """
    note_redescribed(run, prompts)
    places = {prompt.text: place for place, prompt in enumerate(suite or prompts)}
    size, all_seeds = max(1, (rows or arms.rows) // len(seeds)), tuple(seeds)

    def tasks(method: RequestWriter) -> Iterator[tuple[RequestWriter, Task]]:
        for prompt in prompts:
            stored = (run.requests.get((method.name, prompt.text, seed)) for seed in seeds)
            done = {request.seed: request for request in stored if request}
            if len(done) < len(seeds):
                known = run.prompts.get(prompt.text, prompt)
                yield method, Task(known, places[prompt.text], all_seeds, done)

    def write(batch: Sequence[tuple[RequestWriter, Task]]) -> list[Request]:
        return list(map(fit, batch[0][0].requests([task for _, task in batch])))

    @contextmanager
    def load() -> Iterator[list[Worker]]:
        yield [Worker(write, run.add_requests)]
        for method in arms.methods:
            replay_requests(run, method, is_fresh=True)
        if arms.chat:
            arms.chat.close()

    turns = zip_longest(*(in_batches(list(tasks(method)), size) for method in arms.methods))
    batches = [batch for batch in chain.from_iterable(turns) if batch]
    return Stage[tuple[RequestWriter, Task]](
        title="Writing prompts",
        unit="prompt",
        batches=batches,
        total=sum(map(len, batches)),
        load=load,
        marks=run.scratch / "failed" / "requests",
        describe=lambda item: f"{quoted(item[1].prompt.text)} ({item[0].name})",
        subject=lambda item: item[1].prompt.text,
        arm=lambda item: item[0].name,
    )


def stored_requests(
    run: Run, methods: Sequence[str], prompts: Sequence[Prompt], seeds: Sequence[int]
) -> list[Request]:
    """Prompt by prompt, so that a run stopped half-way has complete pairs."""
    keys = ((m, prompt.text, seed) for prompt in prompts for m in methods for seed in seeds)
    return [run.requests[key] for key in keys if key in run.requests]


def note_redescribed(run: Run, prompts: Sequence[Prompt]) -> None:
    """Scores are grouped by what is stored, so an edited prompt file must not pass unnoticed."""

    def differs(old: Prompt, new: Prompt) -> bool:
        same_scheme = old.stated.keys() == new.stated.keys()
        grouping = {(prompt.level, prompt.cluster, prompt.variant) for prompt in (old, new)}
        return len(grouping) > 1 or (same_scheme and old.stated != new.stated)

    if changed := [p.text for p in prompts if differs(run.prompts.get(p.text, p), p)]:
        note(
            f"Warning: {len(changed):,} prompt(s), such as {quoted(changed[0])}, now have another "
            "level, cluster or stated class, by their file or by the rules that read it. "
            f"{run.folder} keeps the ones that it stored."
        )
