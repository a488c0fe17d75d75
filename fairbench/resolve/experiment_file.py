"""Experiment files: reading --config, and writing the one that repeats a run."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fairbench.console import note
from fairbench.errors import InputError, first_line
from fairbench.methods.registry import split_methods
from fairbench.options import Flag, Values, by_name, convert, nearest
from fairbench.prompts.suites import is_ours
from fairbench.resolve.paths import absolute, exists, from_literal, located, map_paths
from fairbench.store.migration import format_1_experiment
from fairbench.store.outputs import is_replaceable, write_output
from fairbench.store.text import read_text

EXPERIMENT_FILE = "experiment.toml"
_BESIDE = "experiment.generated.toml"
_HEADER = "# Written by fairbench. To repeat: fairbench audit --config THIS_FILE --out NEW"
_BACKSLASH = "Write a path with forward slashes, or between single quotes."


def read_config(path: Path, kind: type, overridden: Collection[str] = ()) -> Values:
    """The file's values, less those that are `overridden`."""
    import tomlkit

    text, flags = read_text(path), by_name(kind)
    del flags["config"]
    try:
        document = tomlkit.parse(text).unwrap()
    except tomlkit.exceptions.TOMLKitError as error:
        line = "".join(text.split("\n")[getattr(error, "line", 0) - 1 :][:1])
        hint = _BACKSLASH if "\\" in line else 'Write each flag as a line such as preset = "tiny".'
        raise InputError(f"{path} is not valid TOML: {first_line(error)}\n{hint}") from None
    given, seen = {}, set()
    for name, value in document.items():
        found = re.search(rf"^[ \t\[\"']*{re.escape(name)}[ \t\"']*[=.\]]", text, re.M)
        where = f"{path}, line {len(text[: found.end()].splitlines())}" if found else str(path)
        if (one := flags.get(name.replace("_", "-"))) is None:
            raise InputError(f"{where}: there is no key {name!r}. {nearest(name, flags)}")
        if one.key in seen:
            raise InputError(f"{where}: {name} is set twice. Keep one.")
        seen.add(one.key)
        if one.key in ("dry-run", "json", "redo", "drop") and value:
            raise InputError(
                f"{where}: {name} is no part of an experiment.\n"
                f"Delete that line, and give --{one.key} on the command line."
            )
        try:
            if one.key not in overridden:
                given[one.key] = convert(one, _located(one, value, path.parent))
        except ValueError as error:
            raise InputError(f"{where}: {name}: {error}") from None
    return given


def _located(one: Flag, value: Any, folder: Path) -> Any:
    """The value with its paths taken from the file's folder."""
    if one.key == "methods":
        if not all(isinstance(x, str) for x in (value if isinstance(value, list) else [value])):
            raise ValueError('expected a list of names, such as ["default", "fairpro"]')
        parts = (entry.rpartition(":") for entry in split_methods(value))
        return [
            (_beside(folder, file, always=True) if file.endswith(".py") else file) + colon + name
            for file, colon, name in parts
        ]
    if one.key == "out" and isinstance(value, str):
        return _beside(folder, value, always=True)
    if one.key == "suite" and isinstance(value, list) and len(value) > 1:
        return from_literal(one.key, value)
    return from_literal(one.key, map_paths(one.key, value, partial(_beside, folder)))


def _beside(folder: Path, text: str, *, always: bool = False) -> str:
    """The path from `folder`. A text that is no file, there or here, stays: it may be a name."""
    if re.search(r"[\x00-\x1f]", text):
        raise ValueError(f"a backslash made a control character in {text!r:.60}.\n{_BACKSLASH}")
    if text.startswith(("./", "../")) and exists(located(text, folder)):
        return located(text, folder)
    start = Path() if text.startswith("~") else folder
    path = start / text if exists(start / text) else start / text.replace("\\", "/")
    is_elsewhere = exists(text) and not is_ours(text)
    return absolute(path) if always or is_elsewhere or exists(path) else text


def is_generated(path: Path) -> bool:
    return read_text(path).startswith(_HEADER)


def write_config(folder: Path, values: Mapping[str, Any], remarks: Sequence[str]) -> None:
    """Write the run's experiment file, unless the user has written or edited one of that name."""
    import tomlkit

    body = "".join(f"# {remark}\n" for remark in remarks) + "\n" + tomlkit.dumps(values)
    for name in (EXPERIMENT_FILE, _BESIDE):
        path, recorded = folder / name, format_1_experiment(folder / name)
        if not path.is_dir() and is_replaceable(path, "experiment file", recorded):
            write_output(path, "experiment file", f"{_HEADER}\n{body}", recorded)
            return
        note(f"{path} is yours, and is kept.")
