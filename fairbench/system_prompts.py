"""fairpro_sp.json: the FairPro repository's array of prompts, system prompts and seeds."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast, get_args

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.prompts.files import prompt_cells, prompt_from_row
from fairbench.prompts.schemes import Scheme
from fairbench.prompts.suites import complete_prompts
from fairbench.records import Request, Status
from fairbench.store import limits
from fairbench.store.cells import Row, whole_number
from fairbench.store.files import write_json
from fairbench.store.tables import read_rows
from fairbench.store.text import read_json

METHOD = "fairpro"


@dataclass(frozen=True)
class SystemPrompts:
    """`settings` holds each distinct way in which entries were written; {} is another tool's."""

    requests: list[Request]
    settings: list[dict[str, Any]]


def read_system_prompts(path: Path, scheme: Scheme) -> SystemPrompts:
    rows = read_rows(path, required=["prompt", "system_prompt", "seed"])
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
