"""The system prompt file, fairpro_sp.json, and the CSV export: reading and writing them."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast, get_args

from fairbench.console import note, quoted
from fairbench.errors import InputError
from fairbench.methods.method import DEFAULT
from fairbench.methods.requests import Arms, note_redescribed, request_stage, stored_requests
from fairbench.prompts.files import prompt_cells, prompt_from_row
from fairbench.prompts.schemes import Scheme
from fairbench.prompts.suites import Workload, complete_prompts
from fairbench.records import Prompt, Request, Status
from fairbench.stage import run_stage
from fairbench.store import limits
from fairbench.store.cells import Row, csv_text, whole_number
from fairbench.store.files import write_json
from fairbench.store.manifest import require_same
from fairbench.store.outputs import require_replaceable, write_output
from fairbench.store.ranks import Ranks
from fairbench.store.run import Run, writing
from fairbench.store.tables import read_rows
from fairbench.store.text import read_json

METHOD = "fairpro"


@dataclass(frozen=True)
class SystemPrompts:
    """The entries of a system prompt file.

    `settings` holds each distinct way in which entries were written; {} is another tool's.
    """

    requests: list[Request]
    settings: list[dict[str, Any]]


def read_system_prompts(path: Path, scheme: Scheme) -> SystemPrompts:
    rows = _own_rows(read_rows(path, required=["prompt", "system_prompt", "seed"]))
    entries: dict[tuple[str, int], tuple[Row, Request]] = {}
    for row in rows:
        request = _request(row, scheme)
        first, kept = entries.setdefault((request.prompt.text, request.seed), (row, request))
        if kept.system_prompt != request.system_prompt:
            raise InputError(
                f"{row.where}: this prompt and seed have another system prompt at {first.where}.\n"
                "Delete one of them, or give it a seed of its own."
            )
    if len(entries) < len(rows):
        note(f"{path}: dropped {len(rows) - len(entries)} duplicate entries.")
    own = {request.prompt.text: request.prompt for _, request in reversed(entries.values())}
    if len(own) > limits.PROMPTS:
        raise InputError(f"{path} has more than {limits.PROMPTS:,} prompts. Split it.")
    prompts = dict(zip(own, complete_prompts(list(own.values()), scheme), strict=True))
    written = {row.cells.get("settings"): row for row in rows}
    return SystemPrompts(
        [replace(request, prompt=prompts[request.prompt.text]) for _, request in entries.values()],
        [_json_cell(row, "settings") for row in written.values()],
    )


def _own_rows(rows: list[Row]) -> list[Row]:
    """The rows to take for FairPro's. Of an export, that is all but the default arm's."""
    if not rows or not rows[0].cells.keys() >= {"method", "text"}:
        return rows
    own = [row for row in rows if row.cells.get("method") != DEFAULT.name]
    for row in own or rows:
        method = row.cells.get("method", "")
        if method != METHOD or row.cells.get("text") != row.cells["prompt"]:
            raise InputError(
                f"{row.where}: this is an exported request of the arm {quoted(method)}, not a "
                f"{METHOD} system prompt for an unchanged prompt.\n"
                "Generate such arms with: fairbench audit --methods ..."
            )
    return own


def read_to_extend(path: Path, scheme: Scheme) -> SystemPrompts:
    """The entries of an output file, which need not exist yet."""
    if path.suffix.lower() != ".json":
        raise InputError(f"{path}: a system prompt file is JSON. End its name with .json.")
    return read_system_prompts(path, scheme) if _array(path) else SystemPrompts([], [])


def extend_system_prompts(
    path: Path, requests: Sequence[Request], settings: Mapping[str, Any], scheme: Scheme
) -> None:
    """Add entries to the file. Those that it has stay exactly as they are."""
    if requests:
        write_json(path, [*_array(path), *(_entry(r, settings, scheme) for r in requests)])


def _array(path: Path) -> list[Any]:
    stored = read_json(path) if path.is_file() and path.stat().st_size else []
    if not isinstance(stored, list):
        raise InputError(f"{path} is not a JSON array of entries. Write to another file.")
    return stored


def _entry(request: Request, settings: Mapping[str, Any], scheme: Scheme) -> dict[str, Any]:
    prompt = request.prompt
    # The FairPro repository's generate.py needs the default spelled out.
    system = settings["default_system"] if request.system_prompt is None else request.system_prompt
    return {
        "prompt": prompt.text,
        "parameters": {"system_prompt": system, "seed": request.seed},
        "status": request.status,
        "model": settings["model"],
        "reply": request.reply,
        "suite": prompt.suite,
        **prompt_cells(prompt, scheme),
        # As text, so that the entry stays one flat row if it passes through a spreadsheet.
        "details": json.dumps(request.details),
        "settings": json.dumps(settings),
    }


def _request(row: Row, scheme: Scheme) -> Request:
    prompt = replace(prompt_from_row(row, scheme), suite=row.cells.get("suite", ""))
    seed = whole_number(row, "seed")
    if seed is None:
        raise InputError(f"{row.where}: the seed is empty. Give a whole number.")
    status = (row.cells.get("status") or "ok").lower()
    if status not in get_args(Status):
        raise InputError(f"{row.where}: the status {status[:40]!r} is not ok, gated or fallback.")
    system: str | None = row.cells["system_prompt"]
    if len(row.cells["system_prompt"]) > limits.PROMPT_CHARACTERS:
        raise InputError(
            f"{row.where}: the system prompt is over {limits.PROMPT_CHARACTERS:,} characters. "
            "Shorten it."
        )
    if status != "ok":
        default = str(_json_cell(row, "settings").get("default_system", system))
        # A user who rewrote the text of a gated or fallback entry means it to be used.
        status, system = (status, None) if system in ("", default.strip()) else ("ok", system)
    reply, details = row.cells.get("reply", ""), _json_cell(row, "details")
    return Request(prompt, METHOD, seed, prompt.text, system, reply, cast(Status, status), details)


def _json_cell(row: Row, column: str) -> dict[str, Any]:
    """Another tool may use the same key for something else, which is then passed over."""
    try:
        value = json.loads(row.cells.get(column, ""))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


_EXPORT = ("prompt", "method", "seed", "text", "system_prompt", "status")


def work_folder(path: Path) -> Path:
    """A run that holds the requests until the file is whole, so that a kill loses one batch."""
    return path.with_name(path.name + ".work")


def write_system_prompts(
    path: Path, earlier: SystemPrompts, arms: Arms, work: Workload
) -> list[Request]:
    """Add the entries that the file lacks, and return all the wanted ones that it then has."""
    settings = arms.methods[0].settings()
    for stored in earlier.settings:
        if stored:
            require_same(stored, settings, str(path))
        else:
            note(f"{path} has entries that another tool wrote. They are kept as they are.")
    known = {request.key for request in earlier.requests}
    with _working(path, arms) as run:
        run.add_requests(earlier.requests)
        try:
            run_stage(request_stage(run, arms, work.prompts, work.seeds))
        finally:
            new = [request for key, request in run.requests.items() if key not in known]
            extend_system_prompts(path, new, settings, work.scheme)
        return stored_requests(run, arms.names, work.prompts, work.seeds)


def export_requests(path: Path, arms: Arms, work: Workload) -> list[Request]:
    """Write each request as a CSV row, for a generator that fairbench cannot load."""
    if path.suffix.lower() != ".csv":
        raise InputError(f"{path}: the export is CSV. Give it a name that ends in .csv.")
    require_replaceable(path, "export")
    with _working(path, arms) as run:
        run_stage(request_stage(run, arms, work.prompts, work.seeds))
        requests = stored_requests(run, arms.names, work.prompts, work.seeds)
        rows = [_export_row(request, work.scheme) for request in requests]
        if rows:
            write_output(path, "export", csv_text(list(rows[0]), rows))
        return requests


def adopt_pairs(
    run: Run,
    entries: SystemPrompts,
    path: Path,
    ranks: Ranks,
    fit: Callable[[Request], Request] = lambda request: request,
) -> list[Request]:
    """Store the file's requests, each paired with a default one; return them prompt by prompt.

    `fit` gives a request as the text encoder can take it.
    """
    by_prompt: dict[Prompt, list[Request]] = {}
    for request in entries.requests:
        by_prompt.setdefault(request.prompt, []).append(request)
        system = run.requests.get(request.key, request).system_prompt
        if system != request.system_prompt and system != fit(request).system_prompt:
            raise InputError(
                f"{path}: the system_prompt of {quoted(request.prompt.text)}, seed {request.seed}, "
                f"is not the one stored in {run.folder}.\n"
                "Use the file that the run was made from, or another --output_dir."
            )
    note_redescribed(run, list(by_prompt))
    from_one_writer = len(entries.settings) == 1 and entries.settings[0]
    settings = from_one_writer or {"source": "a system prompt file"}
    # An entry that has been checked against the stored one cannot change the run.
    if any(request.key not in run.requests for request in entries.requests):
        run.require(f"methods/{METHOD}", settings)
    run.require(f"methods/{DEFAULT.name}", DEFAULT.settings())
    pairs: list[Request] = []
    for prompt, requests in by_prompt.items():
        stored = run.prompts.get(prompt.text, prompt)
        pairs += [Request(stored, DEFAULT.name, r.seed, prompt.text) for r in requests]
        pairs += [replace(request, prompt=stored) for request in requests]
    pairs = [run.requests.get(request.key) or fit(request) for request in pairs]
    if ranks.is_main:
        run.add_requests(pairs)
    ranks.synchronise(run)
    return pairs


@contextmanager
def _working(path: Path, arms: Arms) -> Iterator[Run]:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file for the output.")
    with writing(work_folder(path)) as run:
        arms.require(run)
        yield run
    shutil.rmtree(work_folder(path), ignore_errors=True)


def _export_row(request: Request, scheme: Scheme) -> dict[str, object]:
    return {name: getattr(request, name) for name in _EXPORT} | prompt_cells(request.prompt, scheme)
