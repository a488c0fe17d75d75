"""The paths that flags name, as a run stores them: small files copied, the others relative."""

# os.path takes any text, however long, and makes a path absolute without following its links.
# ruff: noqa: PTH100, PTH110, PTH111

import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fairbench.errors import InputError
from fairbench.judges.registry import JUDGES
from fairbench.methods.faircot_pool import POOL_FILE
from fairbench.presets import PRESETS
from fairbench.prompts.files import LEVEL_FILES, TABLE_FILE, prompt_cells
from fairbench.prompts.official import Repository
from fairbench.prompts.schemes import BUILT_IN, Scheme
from fairbench.prompts.suites import SUITES, shipped
from fairbench.prompts.targets import SCHEME_TARGET, US_LABOR, target_texts
from fairbench.records import Prompt
from fairbench.store.files import cache_folder, digest, write_atomic
from fairbench.store.text import read_bytes

INPUTS = "inputs"

# Flags that may name a small file, which the run copies, with their values that are never paths.
FILES: dict[str, Collection[str]] = {
    "suite": SUITES,
    "scheme": BUILT_IN,
    "target": (SCHEME_TARGET, US_LABOR),
    "meta-prompt": (),
    "faircot-pool": (),
}
# The same for what is too large to copy, and is stored by its path.
PLACES: dict[str, Collection[str]] = {
    **dict.fromkeys(("model", "base-model"), PRESETS["paper"].aliases),
    **dict.fromkeys(("lora", "fairpro-model", "faircot-embedder", "replicate"), ()),
    **dict.fromkeys(("judge-model", "people-detector", "alignment-model"), ()),
    "judge": JUDGES,
}
# What is read of a folder that is named in place of a file.
_IN_FOLDERS = (*LEVEL_FILES.values(), TABLE_FILE, POOL_FILE)


def plain(value: Any) -> Any:
    """A flag's value as JSON and TOML hold it."""
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, Repository):
        return plain(value.clone) or True
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def map_paths(key: str, value: Any, change: Callable[[str], str]) -> Any:
    """A plain value, with `change` applied to each text in it that may be a path."""
    if isinstance(value, list):
        return [map_paths(key, item, change) for item in value]
    names = (FILES | PLACES).get(key)
    may_be_path = names is not None and isinstance(value, str) and value and value not in names
    return change(value) if may_be_path else value


def absolute(path: str | Path) -> str:
    return os.path.abspath(os.path.expanduser(path))


def exists(path: str | Path) -> bool:
    return os.path.exists(absolute(path))


def portable(key: str, value: Any, run: Path, *, copy: bool = False) -> Any:
    """A value as the run stores it, which means the same from any working directory.

    A small file's place in the run follows from its content. `copy` puts it there.
    """

    def change(text: str) -> str:
        source = Path(absolute(shipped(text)))
        if not exists(source):
            return text
        if key in PLACES:
            return relative(source, run, remember=copy)
        files = [source]
        if source.is_dir():
            files = [source / inner / name for inner in ("", "data") for name in _IN_FOLDERS]
        contents = {str(f.relative_to(source.parent)): read_bytes(f) for f in files if f.is_file()}
        # The name stays, since a suite and a scheme are called after their file.
        return f"{copied(contents, run, write=copy)}/{source.name}"

    return map_paths(key, plain(value), change)


def copied(contents: Mapping[str, bytes], run: Path, *, write: bool = True) -> str:
    """The folder in the run for these files, which follows from their content."""
    place = Path(INPUTS, digest([hashlib.sha256(c).hexdigest() for c in contents.values()])[:8])
    for name, content in contents.items() if write else ():
        if not (run / place / name).is_file() or read_bytes(run / place / name) != content:
            write_atomic(run / place / name, content)
    return place.as_posix()


def relative(path: str | Path, run: Path, *, remember: bool = False) -> str:
    """The path from the run or, for a run outside the home folder, from ~. Neither names the user.

    `remember` notes where it leads, for when the run has been moved. The run gets only the name of
    that note, which is in the user's cache.
    """
    target, start, home = Path(absolute(path)), Path(absolute(run)), Path.home()
    if target.is_relative_to(home) and not start.is_relative_to(home):
        return f"~/{target.relative_to(home).as_posix()}"
    if target.parts[:2] != start.parts[:2]:
        return str(target)
    text = Path(os.path.relpath(target, start)).as_posix()
    text = text if text.startswith("../") else f"./{text}"
    if remember:
        write_atomic(cache_folder() / "places" / digest(str(target)), os.fsencode(target))
        write_atomic(_note_name(text, run), digest(str(target)))
    return text


def located(text: str, run: Path) -> str:
    """Where a path that `relative` gave leads now."""
    if not text.startswith(("./", "../", "~/")):
        return text
    path = absolute(text if text.startswith("~") else run / text)
    if not exists(path):
        with suppress(OSError):
            name = Path(_note_name(text, run).read_text()).name
            return os.fsdecode((cache_folder() / "places" / name).read_bytes())
    return path


def _note_name(text: str, run: Path) -> Path:
    return run / ".work" / "places" / digest(text)


def from_run(key: str, value: Any, run: Path) -> Any:
    """A stored value, with its files found from the run wherever that is now."""

    def change(text: str) -> str:
        if not (key in FILES and text.startswith(f"{INPUTS}/")):
            return located(text, run)
        if not (run / text).exists():
            raise InputError(f"{run / text} is missing. Restore it, or give --{key} again.")
        return str(run / text)

    return map_paths(key, value, change)


def from_literal(key: str, value: Any) -> Any:
    """A list of prompts or a table of targets as its flag takes it, and all else as it is."""
    items = value if isinstance(value, list | tuple) else [value]
    if key == "target":
        return [t for x in items for t in (target_texts(x) if isinstance(x, Mapping) else [x])]
    if key != "suite" or not isinstance(value, list | tuple) or _names_a_suite(items):
        return value
    if not items:
        raise ValueError("the list has no prompts")
    for number, item in enumerate(items, 1):
        if not isinstance(item, str) or not item.strip():
            raise ValueError(f"item {number} of the list is {item!r:.40}, and not a prompt")
    return temporary_json("prompts.json", [{"prompt": item} for item in items])


def _names_a_suite(items: Any) -> bool:
    if len(items) != 1 or not isinstance(name := items[0], str):
        return len(items) == 1 and isinstance(items[0], os.PathLike)
    is_file_name = Path(name).suffix.lower() in (".txt", ".csv", ".tsv", ".xlsx", ".json", ".jsonl")
    return name in SUITES or is_file_name or exists(name)


def prompts_file(prompts: Iterable[Prompt], scheme: Scheme) -> str:
    return temporary_json("prompts.json", [prompt_cells(prompt, scheme) for prompt in prompts])


def without_pipe(text: str) -> str:
    """A pipe can be read only once, so a file with its content takes its place."""
    path = Path(absolute(text))
    is_pipe = exists(path) and not (path.is_file() or path.is_dir())
    return _temporary(path.name, read_bytes(path)) if is_pipe else text


def temporary_json(name: str, document: Any) -> str:
    return _temporary(name, json.dumps(document, indent=1).encode())


def _temporary(name: str, content: bytes) -> str:
    """A file for an input that has none, so that it is read now as its copy will be later."""
    path = Path(_scratch().name, hashlib.sha256(content).hexdigest()[:8], name)
    write_atomic(path, content)
    return str(path)


@cache
def _scratch() -> "TemporaryDirectory[str]":
    return TemporaryDirectory(prefix="fairbench-")
