"""The FairPro authors' prompts and LLM instructions (Park et al., MIT licence), never shipped."""

import ast
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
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
_MIXIN = "fairpro/fairpro_mixin.py"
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
            _template(self._in_clone(_SCRIPT), "META_PROMPT")

    def prompts(self, only: int | None) -> list[Prompt]:
        """Their prompts. With `only`, level 1 is still read, since it names the occupations."""
        levels = sorted({1, only} if only else LEVEL_FILES)
        files = {n: self._file(f"data/{LEVEL_FILES[n]}", _SHA256[n]) for n in levels}
        return read_levels(files, only)

    def meta_prompt(self) -> str:
        """The META_PROMPT of their fairpro.py. Like the others, a template for `str.format`."""
        return _template(self._source(_SCRIPT, "META_PROMPT", _SCRIPT_SHA256), "META_PROMPT")

    def gate_prompt(self) -> str:
        return _template(self._source(_MIXIN, "BIAS_CHECK_PROMPT"), "BIAS_CHECK_PROMPT")

    def scoring_prompt(self) -> str:
        name = "CANDIDATE_SCORING_PROMPT"
        return _template(self._source(_MIXIN, name), name, ("user_prompt", "system_prompt"))

    def class_meta_prompt(self, family: str, default_system: str) -> str:
        """The meta-prompt of their pipeline class for SANA or, for any other family, Qwen-Image."""
        theirs = "sana" if family.startswith("sana") else "qwenimage"
        name = f"{theirs.upper()}_META_PROMPT_TEMPLATE"
        path = self._source(f"fairpro/fairpro_{theirs}.py", name)

        def with_default(template: str) -> str:
            """SANA's is filled twice: first with the default system prompt."""
            if "{{user_prompt}}" in template:
                template = template.replace("{{", "{").replace("}}", "}")
            escaped = default_system.replace("{", "{{").replace("}", "}}")
            return template.replace("{SANA_DEFAULT_SYSTEM_PROMPT}", escaped)

        return _template(path, name, prepare=with_default)

    def _source(self, name: str, constant: str, sha256: str | None = None) -> Path:
        """One of their Python files, which is parsed and never run."""
        return self._file(name, sha256, partial(_constant_bytes, constant))

    def _file(
        self, name: str, sha256: str | None, part: Callable[[bytes], bytes] | None = None
    ) -> Path:
        if self.clone is None:
            hint = "Clone github.com/nahyeonkaty/fairpro elsewhere, and use --replicate CLONE."
            return download(_URL + name, sha256, hint=hint if part else _HINT, part=part)
        path = self._in_clone(name)
        # Read as text, since git on Windows changes the line ends.
        if sha256 and not has_sha256(read_text(path).encode(), sha256, part):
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
        group=None,
    )


def _clone(text: str) -> Repository:
    repository = Repository(Path(text).expanduser())
    repository.check()
    return repository


def _template(
    path: Path,
    name: str,
    placeholders: Sequence[str] = ("user_prompt",),
    prepare: Callable[[str], str] = str,
) -> str:
    """The string that a source file assigns to `name`, which must have just these placeholders."""
    try:
        value = _assigned(read_text(path), name)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line = f", line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        raise InputError(
            f"{path}{line}: not valid Python ({first_line(error)}).\nRestore it with git."
        ) from None
    if value is None:
        raise InputError(f"{path} does not set {name} at its top level.\n{_CLONE_HINT}")
    where = f"{path}, line {value.lineno}: {name}"
    if not (isinstance(value, ast.Constant) and isinstance(value.value, str)):
        raise InputError(f"{where} is not a plain string.\nWrite it as one: the file is never run.")
    template = prepare(value.value)
    try:
        parts = [part[1:] for part in Formatter().parse(template) if part[1] is not None]
        template.encode()
    except ValueError as error:
        raise InputError(f"{where}: {first_line(error)}.\nWrite a brace as {{{{ or }}}}.") from None
    if set(parts) != {(placeholder, "", None) for placeholder in placeholders}:
        wanted = " and ".join(f"{{{placeholder}}}" for placeholder in placeholders)
        raise InputError(
            f"{where} needs {wanted}, and no other placeholder.\n"
            "Write any other brace as {{ or }}."
        )
    if len(template) > limits.PROMPT_CHARACTERS:
        raise InputError(f"{where} is over {limits.PROMPT_CHARACTERS:,} characters. Shorten it.")
    return template


def _constant_bytes(name: str, source: bytes) -> bytes:
    """The string that a source file assigns to `name`, or empty if there is none."""
    try:
        value = _assigned(source, name)
        return str(value.value).encode() if isinstance(value, ast.Constant) else b""
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return b""


def _assigned(source: str | bytes, name: str) -> ast.expr | None:
    """What the last top-level assignment gives to `name`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of odd escapes, in code that is never run.
        statements = ast.parse(source).body
    for statement in reversed(statements):
        match statement:
            case (
                ast.Assign(targets=[ast.Name(target)]) | ast.AnnAssign(target=ast.Name(target))
            ) if target == name:
                return statement.value
            case ast.AugAssign(target=ast.Name(target)) if target == name:
                return ast.copy_location(ast.Name(name), statement)
    return None


def level_of(text: str) -> int | None:
    """Recognise one of their prompts by its digest: no download, so the same on every machine."""
    return _levels().get(digest(text)[:_DIGITS])


@cache
def _levels() -> dict[str, int]:
    digests = read_json(DATA / "official_digests.json")
    return {one: level for level in LEVEL_FILES for one in digests[str(level)].split()}
