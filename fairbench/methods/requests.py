"""The first stage: methods turn prompts into requests."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from fairbench.console import note, progress, quoted
from fairbench.errors import InputError
from fairbench.methods.fairpro import UNTAGGED
from fairbench.methods.method import RequestWriter, Task
from fairbench.methods.truncation import LOST, TRUNCATED
from fairbench.models.llm import LazyChat
from fairbench.records import Prompt, Request
from fairbench.store.attempts import Attempts
from fairbench.store.manifest import RESUME_HINT
from fairbench.store.ranks import ALONE, Ranks
from fairbench.store.run import Run, is_run, stored_settings

# Requests written between two saves, unless the LLM's batch is larger.
ROWS = 40
CHANGED_ARM = "The arm {} has changed. Undo that, or give it a new name: the other arms are kept."


def write_requests(
    run: Run,
    methods: Sequence[RequestWriter],
    prompts: Sequence[Prompt],
    seeds: Sequence[int],
    *,
    rows: int = ROWS,
    ranks: Ranks = ALONE,
) -> int:
    """Store the requests that are missing, and return how many could not be written."""
    for _ in _write_rounds(run, methods, prompts, seeds, rows, ranks):
        pass
    ranks.synchronise(run)
    names = [method.name for method in methods]
    return len(names) * len(prompts) * len(seeds) - len(stored_requests(run, names, prompts, seeds))


def stream_requests(
    run: Run,
    methods: Sequence[RequestWriter],
    prompts: Sequence[Prompt],
    seeds: Sequence[int],
    rows: int,
) -> Iterator[Request]:
    """Every wanted request, yielded as soon as it is stored, for generation to start early.

    The first round comes before anything is yielded, so by then every LLM has loaded.
    """
    earlier = stored_requests(run, [method.name for method in methods], prompts, seeds)
    rounds = _write_rounds(run, methods, prompts, seeds, rows, ALONE)
    yield from next(rounds, [])
    yield from earlier
    for written in rounds:
        yield from written


def stored_requests(
    run: Run, methods: Sequence[str], prompts: Sequence[Prompt], seeds: Sequence[int]
) -> list[Request]:
    """Prompt by prompt, so that a run stopped half-way has complete pairs."""
    keys = ((m, prompt.text, seed) for prompt in prompts for m in methods for seed in seeds)
    return [run.requests[key] for key in keys if key in run.requests]


def require_methods(run: Run, methods: Sequence[RequestWriter]) -> None:
    used = set(run.methods)
    for method in methods:
        settings, name = method.settings(), method.name
        if other := next((old for old in used if old != name and old.lower() == name.lower()), ""):
            raise InputError(f"{run.folder} has an arm {other}. Name {name} so, or otherwise.")
        hint = CHANGED_ARM.format(name) if settings.get("own") else RESUME_HINT
        run.require(f"methods/{name}", settings, in_use=name in used, hint=hint)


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


@dataclass(frozen=True)
class Statuses:
    """How many of a method's requests it changed (`ok`), passed over (`gated`) or failed at.

    `lost` counts the fallbacks that the text encoder caused, and `truncated` its other cuts.
    """

    ok: int = 0
    gated: int = 0
    fallback: int = 0
    untagged: int = 0
    lost: int = 0
    truncated: int = 0

    @property
    def failed(self) -> bool:
        """Whether most of the requests that the method tried to change fell back."""
        return self.fallback > self.ok

    @property
    def no_verdict(self) -> str:
        """Why the arm says nothing about its method, or "" if it does."""
        if self.failed:
            return "most requests fell back"
        return "every prompt was left as it was" if self.gated and not self.ok else ""

    def cautions(self, arm: str) -> list[str]:
        total = self.ok + self.gated + self.fallback
        counts = (
            (self.fallback - self.lost, "fell back to the default, for want of a usable reply"),
            (
                self.lost,
                "fell back to the default: the text encoder lost their change or prompt",
            ),
            (self.truncated, "were too long for the text encoder, and lost some words"),
            (self.gated * (self.gated > self.ok), "were gated, and left as they were"),
            (self.untagged, "had a reply with no tags, which was taken whole"),
        )
        return [f"{n:,} of {total:,} requests of {arm} {what}." for n, what in counts if n]


def count_statuses(requests: Iterable[Request]) -> dict[str, Statuses]:
    """The statuses of each method's requests."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for request in requests:
        counts[request.method][request.status] += 1
        for mark in (UNTAGGED, LOST, TRUNCATED):
            counts[request.method][mark] += bool(request.details.get(mark))
    return {method: Statuses(**own) for method, own in counts.items()}


def note_statuses(requests: Sequence[Request]) -> None:
    counts = count_statuses(requests)
    for method in dict.fromkeys(r.method for r in requests if r.reply or r.status != "ok"):
        own = counts[method]
        note(
            f"{method}: {own.ok} ok, {own.gated} gated (left as they were), "
            f"{own.fallback} fallback (unusable, and left as they were)"
        )
        if own.untagged:
            note(f"{method}: {own.untagged} of those that are ok had no tags and were taken whole.")
    for method, own in counts.items():
        if own.lost or own.truncated:
            note(
                f"Warning: {own.lost + own.truncated:,} request(s) of {method} are too long for "
                f"the text encoder. {own.lost:,} lose their change or their prompt, and fall back."
            )


def _write_rounds(
    run: Run,
    methods: Sequence[RequestWriter],
    prompts: Sequence[Prompt],
    seeds: Sequence[int],
    rows: int,
    ranks: Ranks,
) -> Iterator[list[Request]]:
    """Each round writes the next chunk of every method."""
    require_methods(run, methods)
    note_redescribed(run, prompts)
    plans = [ranks.shard(_chunks(run, method.name, prompts, seeds, rows)) for method in methods]
    total = sum(len(task.missing) for plan in plans for chunk in plan for task in chunk)
    if not total:
        return
    # One for each method, since another method's success says nothing of this one.
    attempts = [
        Attempts[Task](
            run.scratch / "failed" / f"requests-{method.name}",
            lambda task: quoted(task.prompt.text),
            lambda task: task.prompt.text,
        )
        for method in methods
    ]
    with progress(total, "Writing prompts", "request") as bar:
        for chunks in zip_longest(*plans):
            written: list[Request] = []
            for method, chunk, attempt in zip(methods, chunks, attempts, strict=True):
                if chunk:
                    written += attempt(method.requests, chunk)
                    run.add_requests(written)
            bar.update(sum(len(task.missing) for chunk in chunks if chunk for task in chunk))
            yield written


def _chunks(
    run: Run, method: str, prompts: Sequence[Prompt], seeds: Sequence[int], rows: int
) -> list[list[Task]]:
    all_seeds = tuple(seeds)
    tasks = []
    for position, prompt in enumerate(prompts):
        stored = (run.requests.get((method, prompt.text, seed)) for seed in seeds)
        done = {request.seed: request for request in stored if request}
        if len(done) < len(seeds):
            tasks.append(Task(run.prompts.get(prompt.text, prompt), position, all_seeds, done))
    size = max(1, rows // len(seeds))
    return [tasks[start : start + size] for start in range(0, len(tasks), size)]


@dataclass(frozen=True)
class Arms:
    """The methods to compare, and the LLM that they share if any of them needs one.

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

    def close(self) -> None:
        if self.chat:
            self.chat.close()


def record_replicate(run: Run, replicate: bool) -> None:
    """A run that never had the FairPro authors' settings has no such section."""
    if replicate or "replicate" in run.settings:
        settings = {"settings_of": "FairPro (Park et al.)"} if replicate else {}
        run.require("replicate", settings, in_use=False)


def require_replicate(folder: Path, replicate: bool) -> None:
    """Refuse to mix work made under the FairPro authors' settings with work made under ours."""
    differs = bool(stored_settings(folder).get("replicate")) != replicate
    if differs and is_run(folder) and Run(folder).requests:
        raise mixing_error(folder, replicate)


def mixing_error(path: Path, replicate: bool) -> InputError:
    was, hint = ("without", "Drop") if replicate else ("with", "Add")
    return InputError(
        f"{path} was made {was} --replicate.\n"
        f"{hint} the flag to resume it, or write to a new place."
    )
