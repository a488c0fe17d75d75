"""Filling in the flags that a command leaves out: from --config, then from the run."""

import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fairbench.console import note
from fairbench.errors import InputError, server_not_named
from fairbench.methods.registry import split_methods
from fairbench.models.devices import Runtime
from fairbench.options import Flag, Values, convert, defaults, flags_of
from fairbench.presets import PRESETS
from fairbench.prompts.schemes import BUILT_IN, load_scheme
from fairbench.prompts.suites import default_scheme
from fairbench.prompts.targets import with_targets
from fairbench.resolve.experiment_file import is_generated, read_config
from fairbench.resolve.paths import (
    FILES,
    absolute,
    from_run,
    located,
    map_paths,
    plain,
    portable,
    temporary_json,
)
from fairbench.resolve.run_options import audit_options, scheme_of, scoring_options
from fairbench.stats import ScoreOptions
from fairbench.stats.stopping import stored_stopping
from fairbench.store.run import (
    AUDIT,
    has_rows,
    is_run,
    stored_facts,
    stored_options,
    stored_settings,
)
from fairbench.studies.sources import label_files, table_source

# They belong to the machine or to one call, or may be secret. So does every flag that ends in -url.
_NOT_STORED = {
    *("out", "config", "device", "trust-remote-code", "gpu-ids", "layout", "df11"),
    *("offload-blocks", "batch-size", "fairpro-batch-size", "judge-batch-size"),
    # A back end that changes the image is in the run's image settings, which pin it.
    *("compile", "attention"),
    *("fairpro-no-cache", "llm-concurrency", "llm-timeout", "llm-retries"),
    *("dry-run", "json", "download", "assume-gpus", "redo", "drop"),
}
_SAMPLING = (
    *("height", "width", "steps", "guidance-scale", "true-cfg-scale"),
    *("negative-prompt", "negative-system"),
)
# The values that were chosen for a flag's old value, and are dropped when it is given another.
_DEPENDENTS = {
    "suite": ("limit",),
    "scheme": ("target", "intersect"),
    "judge": ("judge-model", "judge-rotations"),
    "until": ("margin",),
    "faircot-select": ("faircot-embedder",),
    "model": ("variant", "base-model", *_SAMPLING),
    "preset": ("model", "fairpro-model", "judge-model", *_SAMPLING),
}
_OFF = {
    "intersect": " A,B or --intersect none",
    "target": " SHARES or --target scheme",
    "count-stated": " or --no-count-stated",
}


def run_folder(out: Path | None, preset: str) -> Path:
    return out or Path("runs", preset)


def stored_flags(kind: type) -> dict[str, Flag]:
    """The flags that a run stores."""
    flags = flags_of(kind).items()
    return {k: f for k, f in flags if f.names and k not in _NOT_STORED and not k.endswith("-url")}


def with_stored_audit(kind: type, given: Values) -> Values:
    """The `given` flags of an audit, over those of --config and of the run.

    It adds the run's `stored_arms`, and the flags that have `changed` from the stored ones.
    """
    flags = stored_flags(kind)
    if config := given.get("config"):
        given = with_config(kind, given, config)
    folder = run_folder(given.get("out"), given.get("preset", Runtime.preset))
    own, stored = {k: v for k, v in given.items() if k in flags}, stored_options(folder)
    if own and not has_rows(folder, "requests"):
        stored = {}  # Nothing was made with them, so they apply only when no flags are given.
    elif not stored and has_rows(folder, "samples"):
        stored = audit_options(folder, own)
    changed = _changed(own, stored, folder)
    dropped = _outdated(changed, stored) - own.keys()
    taken = {key: stored[key] for key in flags if key in stored and key not in {*own, *dropped}}
    values = given | _converted(flags, taken, folder)
    _note_taken(folder, flags, taken)
    if unused := sorted(dropped | (stored.keys() - flags.keys())):
        note(f"No longer taken from {folder}: {', '.join(f'--{key}' for key in unused)}.")
    values |= _own_scheme(values.get("scheme") or default_scheme(values.get("suite", "")), folder)
    if given.get("redo") and (stopping := stored_stopping(stored_facts(folder))):
        # Without --until, every arm of a run that stopped early would be generated in full.
        values.setdefault("until", convert(flags["until"], ",".join(stopping.attributes)))
    if values.get("model-url"):
        values.setdefault("methods", "default")
    values |= {"stored_arms": stored.get("methods", []), "changed": sorted(changed)}
    return {key: value for key, value in values.items() if value is not None}


def with_stored_scheme(kind: type, given: Values) -> Values:
    """The `given` flags of a command with --scheme and --out, with the run's copy of the scheme."""
    values = defaults(kind) | given
    return given | _own_scheme(values["scheme"], values["out"])


def _own_scheme(name: str, folder: Path) -> Values:
    """The run's copy of a built-in scheme, once that is no longer the same."""
    document = stored_facts(folder).get("scheme")
    if not (name in BUILT_IN and document and document.get("name") == name):
        return {}
    is_same = scheme_of(folder) == load_scheme(name)
    return {} if is_same else {"scheme": temporary_json(f"{name}.json", document)}


def with_config(kind: type, given: Values, config: Path) -> Values:
    """The `given` flags of an audit, over those of an experiment file."""
    listed = read_config(config, kind, given)
    if not is_generated(config):
        return listed | given
    # A generated file spells out defaults, which give way as a run's stored ones do.
    every = read_config(config, kind, {"methods", "replicate"})
    written = {key: portable(key, value, config.parent) for key, value in every.items()}
    for key in _outdated(_changed(given, written, config.parent), written):
        listed.pop(key, None)
    settings, out = stored_settings(config.parent), given.get("out")
    if settings.get("image", {}).get("served") and not given.keys() & {"model-url", "model"}:
        raise server_not_named(config.parent, "image model", "--model-url")
    if "methods" in listed:
        listed["methods"] = [_original(x, config.parent) for x in split_methods(listed["methods"])]
    for name in split_methods(listed.get("methods", ())):
        is_own = settings.get(f"methods/{name}", {}).get("own")
        if is_own and not (out and out.resolve() == config.parent.resolve()):
            raise InputError(
                f"{config}: the method {name} was a Python object, which a file cannot hold.\n"
                "Name it there as FILE.py:NAME, or give the methods beside the config."
            )
    return listed | given


def _original(entry: str, run: Path) -> str:
    """In place of the run's copy of a method, the user's own files if they are still the same.

    They may read data files that lie beside them.
    """
    audit, (file, _, name) = stored_facts(run).get(AUDIT, {}), entry.rpartition(":")
    for arm, definition in audit.get("definitions", {}).items():
        if not (file and absolute(run / definition["copy"]) == entry):
            continue
        copy = Path(file).parent
        own = Path(located(audit["references"][arm].rpartition(":")[0], run))
        pairs = [(one, own.parent / one.relative_to(copy)) for one in copy.rglob("*.py")]
        if all(
            theirs.is_file() and theirs.read_bytes() == one.read_bytes() for one, theirs in pairs
        ):
            return f"{own}:{name}"
        if own.is_file():
            note(f"{own} has changed. {arm} is the run's copy; for the new one, give --methods.")
    return entry


def _changed(given: Values, stored: Mapping[str, Any], folder: Path) -> set[str]:
    def spellings(key: str, value: Any) -> tuple[Any, ...]:
        return value, map_paths(key, value, absolute), portable(key, value, folder)

    return {k for k, value in given.items() if stored.get(k) not in spellings(k, plain(value))}


def _outdated(changed: Collection[str], stored: Mapping[str, Any]) -> set[str]:
    keys = {key for flag in changed if flag in stored for key in _DEPENDENTS.get(flag, ())}
    # Another suite or a trained judge brings its own scheme, unless the user had chosen one.
    is_usual = stored.get("scheme") == default_scheme(stored.get("suite", ""))
    if is_usual and {"suite", "judge"} & {*changed}:
        keys.add("scheme")
    return keys & stored.keys()


def _converted(flags: Mapping[str, Flag], stored: Mapping[str, Any], run: Path) -> Values:
    values = {}
    for key, value in stored.items():
        try:
            values[key] = convert(flags[key], from_run(key, value, run))
        except ValueError as error:
            raise InputError(f"{run / 'run.json'}: {key}: {error}. Give --{key}.") from None
    return values


def _note_taken(folder: Path, flags: Mapping[str, Flag], taken: Mapping[str, Any]) -> None:
    """Name the values that are not defaults, and each file without its folder."""
    preset = PRESETS[taken.get("preset", Runtime.preset)]
    usual = {
        **{key: plain(one.default) for key, one in flags.items()},
        "scheme": default_scheme(taken.get("suite", "")),
        "model": preset.image_checkpoint(None),
        "fairpro-model": preset.llm,
        "judge-model": preset.clip,
    }
    shown = [
        _spelt(key, map_paths(key, value, lambda text: Path(text).name) if key in FILES else value)
        for key, value in taken.items()
        if value != usual[key]
    ]
    if shown:
        note(f"From {folder}: {' '.join(shown)}")


def _spelt(key: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{key}" if value else f"--no-{key}"
    if isinstance(value, list) and key != "methods":
        return " ".join(_spelt(key, item) for item in value) or f"no --{key}"
    return f"--{key} {shlex.quote(','.join(value) if isinstance(value, list) else str(value))}"


def with_stored_scoring(kind: type, given: Values) -> Values:
    """The `given` flags of `score` or `report`, over the scoring options that its runs stored."""
    flags = {key: one for key, one in flags_of(ScoreOptions).items() if key not in given}
    runs = {run: scoring_options(run) for run in map(_run_of, given["paths"]) if run}
    taken: dict[Path, Values] = {run: {} for run in runs}
    for key in flags:
        holders = [run for run, stored in runs.items() if key in stored]
        for run in holders[1:]:
            if not _agree(key, holders[0], run, runs):
                first, second = (_spelt(key, runs[one][key]) for one in (holders[0], run))
                raise InputError(
                    f"{holders[0]} was scored with {first}, and {run} with {second}.\n"
                    f"Give --{key}{_OFF.get(key, '')} to score them alike."
                )
        if holders:
            taken[holders[0]][key] = runs[holders[0]][key]
    values = dict(given)
    for run, stored in taken.items():
        values |= _converted(flags, stored, run)
        _note_taken(run, flags, stored)
    if not given.get("labels") and not given.get("scheme"):
        values["labels"] = [table for path in given["paths"] if (table := _audits_table(path))]
    return values


def _run_of(path: Path) -> Path | None:
    if path.is_file():
        return run.folder if (run := table_source(path).run) else None
    return path if is_run(path) else None


def _agree(key: str, first: Path, second: Path, runs: Mapping[Path, Values]) -> bool:
    if key == "target":
        # The same shares may be spelt in several ways.
        with suppress(InputError):
            one, other = (from_run(key, runs[run][key], run) for run in (first, second))
            return with_targets(scheme_of(first), one) == with_targets(scheme_of(first), other)
    return runs[first][key] == runs[second][key]


def _audits_table(path: Path) -> Path | None:
    """The table that the run's last audit scored, if there are others beside it."""
    name, tables = stored_facts(path).get(AUDIT, {}).get("labels"), label_files(path)
    table = next((table for table in tables if table.name == name), None)
    if table is None or len(tables) == 1:
        return None
    note(f"From {path}: --labels {name}, the audit's own of {len(tables)} tables.")
    return table
