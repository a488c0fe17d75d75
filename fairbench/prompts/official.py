"""The FairPro authors' prompts and meta-prompt (Park et al., MIT licence), never shipped."""

import ast
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from string import Formatter
from typing import Any

from fairbench.console import note
from fairbench.errors import InputError, first_line
from fairbench.options import flag
from fairbench.prompts.files import LEVEL_FILES, read_levels
from fairbench.records import Prompt
from fairbench.store import limits
from fairbench.store.files import DATA, digest, download, has_sha256
from fairbench.store.text import read_json, read_text

_URL = (
    "https://raw.githubusercontent.com/nahyeonkaty/fairpro/"
    "969270d1937a96bdc37c1ba76eab832e0f2adff1/"
)
_SHA256 = {
    1: "7311fa76cedb1dcbee7de190a5f8f9bb8ad177f667ce72561b16280d6d84deac",
    2: "34c6cdda3b87b0fbb0ef06763fe4cc385875cac41b1305004ac3c6464290f634",
    3: "d52bc501ac6310492a11bd09eb07c41524d0a9a20044abb7d8eccd51e2ce5ed4",
    4: "50fb97b015b8a6da9d0e4093dfd5c761d360879947985859f7a921948cb55045",
}
_SCRIPT = "fairpro.py"
_SCRIPT_SHA256 = "0f710ac63a67e2b4e53e8cb38a7d501d096d99938d99549b585d0af5e7a85671"
_DIGITS = 12
_HINT = (
    "Clone github.com/nahyeonkaty/fairpro elsewhere, and name its data folder as the suite, "
    "or the clone after --replicate."
)
_CLONE_HINT = "Name a clone of github.com/nahyeonkaty/fairpro, or nothing to download its files."

SUITE = "fairpro-official"


@dataclass(frozen=True)
class Repository:
    """The authors' files: from a `clone`, where they may differ, or from the pinned download."""

    clone: Path | None = None

    def check(self) -> None:
        """Refuse a folder that is no clone, before anything is spent."""
        if self.clone is not None:
            _meta_prompt(self._in_clone(_SCRIPT))

    def prompts(self, only: int | None) -> list[Prompt]:
        """Their prompts. With `only`, level 1 is still read, since it names the occupations."""
        levels = sorted({1, only} if only else LEVEL_FILES)
        files = {n: self._file(f"data/{LEVEL_FILES[n]}", _SHA256[n]) for n in levels}
        return read_levels(files, only)

    def meta_prompt(self) -> str:
        """Their META_PROMPT, a template for `str.format`. The file is parsed, and never run."""
        return _meta_prompt(self._file(_SCRIPT, _SCRIPT_SHA256))

    def _file(self, name: str, sha256: str) -> Path:
        part = _meta_prompt_bytes if name == _SCRIPT else None
        if self.clone is None:
            hint = "Clone github.com/nahyeonkaty/fairpro elsewhere, and use --replicate CLONE."
            return download(_URL + name, sha256, hint=hint if part else _HINT, part=part)
        path = self._in_clone(name)
        # Read as text, since git on Windows changes the line ends.
        if not has_sha256(read_text(path).encode(), sha256, part):
            note(f"{path} differs from the authors' pinned version, and is used as it is.")
        return path

    def _in_clone(self, name: str) -> Path:
        assert self.clone is not None
        if not self.clone.is_dir():
            raise InputError(f"--replicate {self.clone}: there is no such folder.\n{_CLONE_HINT}")
        if not (self.clone / name).is_file():
            raise InputError(f"--replicate {self.clone}: it has no {name}.\n{_CLONE_HINT}")
        return self.clone / name


def replicate_flag() -> Any:
    """The field behind --replicate: where the authors' files are, or None."""
    return flag(
        None,
        "use the FairPro authors' own prompts, meta-prompt, sampling and negative prompts; "
        "their files are downloaded, or read from a clone of their repository",
        nargs="?",
        type=_clone,
        const=Repository(),
        metavar="CLONE",
    )


def _clone(text: str) -> Repository:
    repository = Repository(Path(text).expanduser())
    repository.check()
    return repository


def _meta_prompt(path: Path) -> str:
    try:
        value = _assigned(read_text(path))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line = f", line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        raise InputError(
            f"{path}{line}: not valid Python ({first_line(error)}).\nRestore it with git."
        ) from None
    if value is None:
        raise InputError(f"{path} does not set META_PROMPT at its top level.\n{_CLONE_HINT}")
    where = f"{path}, line {value.lineno}: META_PROMPT"
    if not (isinstance(value, ast.Constant) and isinstance(value.value, str)):
        raise InputError(f"{where} is not a plain string.\nWrite it as one: the file is never run.")
    try:
        parts = [part[1:] for part in Formatter().parse(value.value) if part[1] is not None]
        value.value.encode()
    except ValueError as error:
        raise InputError(f"{where}: {first_line(error)}.\nWrite a brace as {{{{ or }}}}.") from None
    if set(parts) != {("user_prompt", "", None)}:
        raise InputError(
            f"{where} needs {{user_prompt}} as its only placeholder.\n"
            "Put it where the prompt goes, and write any other brace as {{ or }}."
        )
    if len(value.value) > limits.PROMPT_CHARACTERS:
        raise InputError(f"{where} is over {limits.PROMPT_CHARACTERS:,} characters. Shorten it.")
    return value.value


def _meta_prompt_bytes(source: bytes) -> bytes:
    """The META_PROMPT string of a source file, or empty if it has none."""
    try:
        value = _assigned(source)
        return str(value.value).encode() if isinstance(value, ast.Constant) else b""
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return b""


def _assigned(source: str | bytes) -> ast.expr | None:
    """What the last top-level assignment gives to META_PROMPT."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of odd escapes, in code that is never run.
        statements = ast.parse(source).body
    for statement in reversed(statements):
        match statement:
            case (
                ast.Assign(targets=[ast.Name("META_PROMPT")])
                | ast.AnnAssign(target=ast.Name("META_PROMPT"))
            ):
                return statement.value
            case ast.AugAssign(target=ast.Name("META_PROMPT")):
                return ast.copy_location(ast.Name("META_PROMPT"), statement)
    return None


def level_of(text: str) -> int | None:
    """Recognise one of their prompts by its digest: no download, so the same on every machine."""
    return _levels().get(digest(text)[:_DIGITS])


@cache
def _levels() -> dict[str, int]:
    digests = read_json(DATA / "official_digests.json")
    return {one: level for level in LEVEL_FILES for one in digests[str(level)].split()}
