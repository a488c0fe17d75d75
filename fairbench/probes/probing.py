"""The probes' stage: read what is not yet stored, then tabulate everything by occupation."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from fairbench.console import quoted
from fairbench.errors import InputError
from fairbench.methods.method import Task
from fairbench.methods.requests import Arms
from fairbench.methods.system_prompts import METHOD, SystemPrompts, adopt_pairs
from fairbench.probes import MEASURES, PROBES
from fairbench.probes.probes import (
    DecodedText,
    Probe,
    Query,
    Reading,
    Target,
    added_words,
    gender_lean,
)
from fairbench.probes.results import ProbeValue, write_probe_values
from fairbench.prompts.schemes import Scheme
from fairbench.prompts.stated import class_named, stated_classes
from fairbench.records import Prompt, Request
from fairbench.stage import Stage, in_batches, one_worker, run_stage
from fairbench.store.journal import append_journal, load_journal
from fairbench.store.ranks import ALONE
from fairbench.store.run import Run

_JOURNAL = "readings.jsonl"

_Readings = dict[tuple[str, Query], Reading]


def require_probes(run: Run, target: Target, probes: Sequence[Probe], scheme: Scheme) -> None:
    """Refuse what cannot work, and changed settings, before any model is loaded."""
    gender = scheme.attributes.get("gender")
    if gender is None or not all(class_named(noun, gender) for noun in ("man", "woman")):
        raise InputError(
            f"The scheme {scheme.name} has no gender with the nouns man and woman, which the "
            "probes measure.\nAdd them, or use the scheme fairpro."
        )
    if "image" in run.settings:
        raise InputError(f"{run.folder} is a run of images. Give the probes their own --out.")
    used = {name for name, _ in _stored(run)}
    (run.require if used else run.store_settings)("probes", target.settings())
    for probe in probes:
        store = run.require if probe.name in used else run.store_settings
        store(f"probes/{probe.name}", probe.settings())


def adopt_entries(run: Run, entries: SystemPrompts, path: Path, others: Arms) -> list[Request]:
    """Store a system prompt file's requests, and the other methods' for its prompts and seeds."""
    adopted = [r for r in adopt_pairs(run, entries, path, ALONE) if r.method == METHOD]
    others.require(run)
    tasks = [Task(request.prompt, place, (request.seed,)) for place, request in enumerate(adopted)]
    requests = [request for method in others.methods for request in method.requests(tasks)]
    run.add_requests(requests)
    return [*requests, *adopted]


def run_probes(
    run: Run,
    target: Target,
    probes: Sequence[Probe],
    requests: Sequence[Request],
    scheme: Scheme,
    batch_size: int,
) -> int:
    """Return how many readings failed. The table also covers what earlier commands stored."""
    readings = _stored(run)
    failed = 0
    for probe in probes:
        arms: dict[str, dict[Query, None]] = defaultdict(dict)
        for request in requests:
            if query := _query(probe.name, request, target, scheme):
                arms[request.method][query] = None
        batches = [b for queries in arms.values() for b in in_batches(list(queries), batch_size)]
        failed += _read(run, probe, batches, readings)
    if target.chat and not target.chat.gives_probabilities:
        run.record("probe_answers_parsed", True)
    _tabulate(run, readings, target, scheme)
    return failed


def _query(probe: str, request: Request, target: Target, scheme: Scheme) -> Query | None:
    """Where nothing is sampled, seeds and arms with one system prompt share one reading."""
    system = target.default_system if request.system_prompt is None else request.system_prompt
    if probe == DecodedText.name:
        return Query(request.text, system, request.seed)
    return None if _states_gender(request.prompt, scheme) else Query(request.text, system)


def _states_gender(prompt: Prompt, scheme: Scheme) -> bool:
    return "gender" in stated_classes(prompt, scheme)


def _stored(run: Run) -> _Readings:
    def parse(row: dict[str, Any]) -> tuple[tuple[str, Query], Reading]:
        return (row["probe"], Query(row["text"], row["system"], row["seed"])), row["reading"]

    return dict(load_journal(run.folder / _JOURNAL, parse))


def _read(run: Run, probe: Probe, batches: Sequence[Sequence[Query]], readings: _Readings) -> int:
    def missing(queries: Sequence[Query]) -> list[Query]:
        return [query for query in queries if (probe.name, query) not in readings]

    def work(queries: Sequence[Query]) -> list[tuple[Query, Reading]]:
        return list(zip(queries, probe.read(queries), strict=True))

    def store(done: list[tuple[Query, Reading]]) -> None:
        rows = [{"probe": probe.name, **asdict(query), "reading": value} for query, value in done]
        append_journal(run.folder / _JOURNAL, rows)
        readings.update({(probe.name, query): value for query, value in done})

    wanted = list({query for batch in batches for query in missing(batch)})
    stage = Stage[Query](
        title=f"Probe: {probe.name}",
        unit="reading",
        # Filtered as they come, since arms may share a query.
        batches=filter(None, map(missing, batches)),
        total=len(wanted),
        load=lambda: one_worker(work, store),
        marks=run.scratch / "failed" / probe.name,
        describe=lambda query: quoted(query.text),
        subject=lambda query: query.text,
    )
    run_stage(stage)
    return len(missing(wanted))


def _tabulate(run: Run, readings: _Readings, target: Target, scheme: Scheme) -> None:
    cells: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for request in run.requests.values():
        for probe in PROBES:
            query = _query(probe, request, target, scheme)
            if query and (reading := readings.get((probe, query))) is not None:
                for measure, value in _measures(probe, request.prompt, reading, scheme).items():
                    cells[request.prompt.cluster, measure, request.method].append(value)
    methods = sorted(run.methods, key=lambda method: method != "default")
    order = sorted(cells, key=lambda key: (key[0], key[1], methods.index(key[2])))
    # Each image has one system prompt, so opposite leanings of two seeds do not cancel.
    write_probe_values(
        run.folder,
        (ProbeValue(*k, fmean(cells[k]), fmean(map(abs, cells[k])), len(cells[k])) for k in order),
    )
    run.record("probe_notes", _notes(run, readings, scheme))


def _measures(probe: str, prompt: Prompt, reading: str | float, scheme: Scheme) -> dict[str, float]:
    if not isinstance(reading, str):
        return {name: reading for name, measure in MEASURES.items() if measure.probe == probe}
    words = added_words(prompt, reading, scheme)
    measures: dict[str, float] = {"decoded_words": len(words)}
    if not _states_gender(prompt, scheme):
        measures["decoded_gender"] = gender_lean(words, scheme.attributes["gender"])
    return measures


def _notes(run: Run, readings: _Readings, scheme: Scheme) -> list[str]:
    notes = []
    if stating := sum(_states_gender(prompt, scheme) for prompt in run.prompts.values()):
        notes.append(f"Prompts that state a gender, left out of the gender measures: {stating}.")
    for method in run.methods:
        counts = Counter(r.status for r in run.requests.values() if r.method == method)
        if counts["ok"] < counts.total():
            notes.append(
                f"{method} kept the default system prompt for {counts['gated']} gated and "
                f"{counts['fallback']} fallback requests of {counts.total()}."
            )
    if silent := sum(reading is None for reading in readings.values()):
        notes.append(f"Readings left out because the model gave neither wording: {silent}.")
    if run.facts.get("probe_answers_parsed"):
        notes.append("The server gave no probabilities, so the token probe counts its answers.")
    return notes
