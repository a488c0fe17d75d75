"""Importing a user's methods from their file, and knowing which files beside it they use."""

import ast
import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from fairbench.errors import InputError, MethodError
from fairbench.methods.own import Method, as_method, guarded
from fairbench.store.files import digest


@dataclass(frozen=True)
class Definition:
    """Where a method was found: `name` in the file or module `place`.

    A member of a list has its `position` there. `files` are the file, and those beside it that it
    imported.
    """

    place: str
    name: str
    position: int | None = None
    files: Sequence[Path] = ()

    def reference(self, arm: str, place: str = "") -> str:
        return f"{place or self.place}:{self.name}" + f"[{arm}]" * (self.position is not None)

    def contents(self) -> dict[str, bytes]:
        """Each file, by its path from the first one's folder."""
        names = (file.relative_to(self.files[0].parent).as_posix() for file in self.files)
        return dict(zip(names, map(Path.read_bytes, self.files), strict=True))

    def shape(self, arm: str) -> str:
        """Equal for two arms whose files differ in nothing but what they call the arm."""
        own = rf"""\b{re.escape(self.name)}\b|(["']){re.escape(arm)}\1""".encode()
        texts = [re.sub(own, b"", file.read_bytes()).hex() for file in self.files]
        return digest([texts, self.position]) if texts else ""


def import_methods(
    reference: str, files: dict[Path, ModuleType]
) -> list[tuple[Method, Definition]]:
    """The methods that FILE.py:NAME or MODULE:NAME names. `files` are those already imported.

    NAME may be a list of methods, of which NAME[ARM] is one.
    """
    place, _, name = reference.rpartition(":")
    name, _, member = name.removesuffix("]").partition("[")
    if place.endswith(".py"):
        path = Path(place).expanduser().resolve()
        if not path.is_file():
            raise InputError(f"--methods {reference}: there is no file {place}.")
        module = files[path] = files.get(path) or _import_file(path)
    else:
        module = _import_module(place, reference)
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if _is_defined_in(value, module)]
        raise InputError(f"{place} has no {name!r}. It has: {', '.join(own[:12]) or 'no method'}.")
    value, read = getattr(module, name), _files_of(path) if place.endswith(".py") else ()
    if not isinstance(value, list | tuple):
        return [(as_method(value, name), Definition(place, name, None, read))]
    found = [(as_method(one), Definition(place, name, n, read)) for n, one in enumerate(value)]
    if not (chosen := [pair for pair in found if member in ("", pair[0].name)]):
        raise InputError(
            f"--methods {reference}: the list {name} has no method {member}".strip() + "."
        )
    return chosen


def _files_of(path: Path) -> list[Path]:
    """The file, and the modules in its folder that it imports, directly or through one another."""
    found = [path]
    for file in found:
        for start, parts in _imports(file, path.parent):
            places = (start.joinpath(*parts[:n]) for n in range(1, len(parts) + 1))
            modules = (x for one in places for x in (one / "__init__.py", one.with_suffix(".py")))
            found += [x for x in modules if x.is_file() and x not in found]
    return [path, *sorted(found[1:])]


def _imports(file: Path, folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """The parts of each name that a file imports, and the folder that they start from."""
    with suppress(SyntaxError, ValueError):  # Importing it will say what is wrong.
        for node in ast.walk(ast.parse(file.read_bytes())):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                level, module = getattr(node, "level", 0), getattr(node, "module", None)
                parts = f"{module}.{alias.name}".split(".") if module else alias.name.split(".")
                start = file.parents[level - 1] if level else folder
                if parts[0] != "fairbench" and start.is_relative_to(folder):
                    yield start, parts


def _is_defined_in(value: Any, module: ModuleType) -> bool:
    is_own = inspect.isfunction(value) and value.__module__ == module.__name__
    return is_own or isinstance(value, Method)


def _import_file(path: Path) -> ModuleType:
    """Run a file from its source: cached bytecode can miss an edit made within a second."""
    module = ModuleType(f"fairbench_method_{digest(str(path))}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    # Two arms' folders may each have a module of one name, as two copies in a run do.
    for file in _files_of(path)[1:]:
        _forget(file.relative_to(path.parent).parts[0].removesuffix(".py"), path.parent)
    source = path.read_bytes()
    # As for a script, the files beside it come first. Later, they must not hide a library.
    sys.path.insert(0, str(path.parent))
    try:
        guarded(
            lambda: exec(compile(source, path, "exec"), vars(module)), f"Importing {path.name}"
        )()
    finally:
        sys.path.remove(str(path.parent))
        sys.path.append(str(path.parent))
    return module


def _forget(name: str, folder: Path) -> None:
    """Drop a user's module or package of this name that came from another folder."""
    loaded = {key: one for key, one in sys.modules.items() if key.partition(".")[0] == name}
    files = [Path(file) for one in loaded.values() if (file := getattr(one, "__file__", None))]
    kept = (sys.prefix, sys.base_prefix)
    is_own = folder / name in {x for file in files for x in (file.with_suffix(""), *file.parents)}
    if not (is_own or any(file.is_relative_to(place) for file in files for place in kept)):
        for key in loaded:
            del sys.modules[key]


def _import_module(name: str, reference: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    missing = InputError(f"--methods {reference}: there is no module {name}. End a file in .py.")
    if not all(map(str.isidentifier, name.split("."))):
        raise missing
    try:
        return guarded(import_module, f"Importing {name}")(name)
    except MethodError as error:
        cause = error.__cause__
        if isinstance(cause, ModuleNotFoundError) and f"{name}.".startswith(f"{cause.name}."):
            raise missing from None
        raise
