"""The first stage with a file at one end: into fairpro_sp.json or an export, and back again."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from fairbench.console import note, quoted
from fairbench.errors import InputError
from fairbench.methods.baselines import DEFAULT
from fairbench.prompts.files import prompt_cells
from fairbench.prompts.schemes import Scheme
from fairbench.records import Prompt, Request
from fairbench.stages.production import (
    Arms,
    Work,
    mixing_error,
    record_replicate,
    require_replicate,
)
from fairbench.stages.requests import note_redescribed, stored_requests, write_requests
from fairbench.store.cells import write_csv
from fairbench.store.manifest import require_same
from fairbench.store.ranks import Ranks
from fairbench.store.run import Run, writing
from fairbench.store.tables import iter_rows
from fairbench.system_prompts import METHOD, SystemPrompts, extend_system_prompts

_EXPORT = ("prompt", "method", "seed", "text", "system_prompt", "status")
_CONTEXT = ("level", "cluster", "area", "variant")


def work_folder(path: Path) -> Path:
    """A run that holds the requests until the file is whole, so that a kill loses one batch."""
    return path.with_name(path.name + ".work")


def write_system_prompts(
    path: Path, earlier: SystemPrompts, arms: Arms, work: Work
) -> list[Request]:
    """Add the entries that the file lacks, and return all the wanted ones that it then has."""
    settings = arms.methods[0].settings()
    for stored in earlier.settings:
        if stored and bool(stored.get("replicate")) != arms.replicate:
            raise mixing_error(path, arms.replicate)
        if stored:
            require_same(stored, settings, str(path))
        else:
            note(f"{path} has entries that another tool wrote. They are kept as they are.")
    known = {request.key for request in earlier.requests}
    with _working(path, arms.replicate) as run:
        run.require(f"methods/{METHOD}", settings, in_use=bool(run.requests))
        run.add_requests(earlier.requests)
        try:
            write_requests(run, arms.methods, work.prompts, work.seeds, rows=arms.rows)
        finally:
            new = [request for key, request in run.requests.items() if key not in known]
            extend_system_prompts(path, new, settings, work.scheme)
        return stored_requests(run, arms.names, work.prompts, work.seeds)


def export_requests(path: Path, arms: Arms, work: Work) -> list[Request]:
    """Write each request as a CSV row, for a generator that fairbench cannot load."""
    _require_plain_export(path)
    with _working(path, arms.replicate) as run:
        write_requests(run, arms.methods, work.prompts, work.seeds, rows=arms.rows)
        requests = stored_requests(run, arms.names, work.prompts, work.seeds)
        rows = [_export_row(request, work.scheme) for request in requests]
        if rows:
            write_csv(path, list(rows[0]), rows)
        return requests


def adopt_pairs(run: Run, entries: SystemPrompts, path: Path, ranks: Ranks) -> list[Request]:
    """Store the file's requests, each with its default twin, and return them prompt by prompt."""
    by_prompt: dict[Prompt, list[Request]] = {}
    for request in entries.requests:
        by_prompt.setdefault(request.prompt, []).append(request)
        if run.requests.get(request.key, request).system_prompt != request.system_prompt:
            raise InputError(
                f"{path}: the system_prompt of {quoted(request.prompt.text)}, seed {request.seed}, "
                f"is not the one stored in {run.folder}.\n"
                "Use the file that the run was made from, or another --output_dir."
            )
    note_redescribed(run, list(by_prompt))
    from_one_writer = len(entries.settings) == 1 and entries.settings[0]
    settings = from_one_writer or {"source": "a system prompt file"}
    # An entry that has been checked against its stored twin cannot change the run.
    if any(request.key not in run.requests for request in entries.requests):
        run.require(f"methods/{METHOD}", settings, in_use=METHOD in run.methods)
    run.require(f"methods/{DEFAULT.name}", DEFAULT.settings())
    pairs: list[Request] = []
    for prompt, requests in by_prompt.items():
        stored = run.prompts.get(prompt.text, prompt)
        pairs += [Request(stored, DEFAULT.name, r.seed, prompt.text) for r in requests]
        pairs += [replace(request, prompt=stored) for request in requests]
    if ranks.is_main:
        run.add_requests(pairs)
    ranks.synchronise(run)
    return pairs


@contextmanager
def _working(path: Path, replicate: bool) -> Iterator[Run]:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file for the output.")
    require_replicate(work_folder(path), replicate)
    with writing(work_folder(path)) as run:
        record_replicate(run, replicate)
        yield run
    shutil.rmtree(work_folder(path), ignore_errors=True)


def _export_row(request: Request, scheme: Scheme) -> dict[str, object]:
    return {name: getattr(request, name) for name in _EXPORT} | prompt_cells(request.prompt, scheme)


def _require_plain_export(path: Path) -> None:
    """Only an export that the user has added nothing to may be replaced."""
    if path.suffix.lower() != ".csv":
        raise InputError(f"{path}: the export is CSV. Give it a name that ends in .csv.")
    if not path.is_file() or not path.stat().st_size:
        return
    try:
        columns = {name for row in iter_rows(path, required=_EXPORT) for name in row.cells}
    except InputError:
        columns = {"other data"}
    if added := sorted(c for c in columns - {*_EXPORT, *_CONTEXT} if not c.startswith("stated_")):
        raise InputError(
            f"{path} holds more than an export ({added[0]}), which would be lost.\n"
            "Export to a new file."
        )
