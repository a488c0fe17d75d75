"""Conversations kept in text files, and reading the tagged answers that they ask for.

A line that is just [system], [user] or [assistant] starts a turn; a file without such lines is
one user turn. A last [assistant] turn is the opening of the reply.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from fairbench.errors import InputError
from fairbench.llm.chat import Message, Role, split_prefill
from fairbench.store import limits
from fairbench.store.files import digest
from fairbench.store.text import read_text

_ROLE = re.compile(r"^\[(system|user|assistant)\][ \t]*$", re.MULTILINE | re.IGNORECASE)
PLACEHOLDER = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class PromptTemplate:
    """A conversation with named placeholders."""

    turns: tuple[Message, ...]

    @property
    def digest(self) -> str:
        return digest([(turn.role, turn.text) for turn in self.turns])

    def fill(self, **values: str) -> list[Message]:
        """In one pass, so that braces in the values stay text."""
        return [
            Message(turn.role, PLACEHOLDER.sub(lambda match: values[match[1]], turn.text))
            for turn in self.turns
        ]


def read_template(
    path: Path, required: Sequence[str], optional: Sequence[str] = ()
) -> PromptTemplate:
    text = _read_checked(path, required, optional)
    before, *parts = _ROLE.split(text if _ROLE.search(text) else f"[user]\n{text}")
    turns = tuple(
        Message(cast(Role, role.lower()), body.strip())
        for role, body in zip(parts[::2], parts[1::2], strict=True)
    )
    roles = " ".join(turn.role for turn in split_prefill(turns)[0])
    if before.strip() or not re.fullmatch(r"(system )?(user assistant )*user", roles):
        raise InputError(
            f"{path}: its turns are out of order.\n"
            "Start with [system] or [user], then alternate [user] and [assistant]."
        )
    return PromptTemplate(turns)


def read_format_string(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> str:
    """A file with no turns, kept to the last space, as a template for `str.format`."""
    text = _read_checked(path, required, optional)
    if role := _ROLE.search(text):
        raise InputError(
            f"{path}, line {_line(text, role)}: {role[0].strip()} starts a turn, and raw text has "
            "none.\nDelete the role lines, or drop --replicate."
        )
    parts = PLACEHOLDER.split(text)
    parts[::2] = [part.replace("{", "{{").replace("}", "}}") for part in parts[::2]]
    parts[1::2] = [f"{{{name}}}" for name in parts[1::2]]
    return "".join(parts)


def _line(text: str, match: re.Match[str]) -> int:
    return text.count("\n", 0, match.start()) + 1


def _read_checked(path: Path, required: Sequence[str], optional: Sequence[str]) -> str:
    text = read_text(path).replace("\r\n", "\n")
    if "prompt" in required:
        # The FairPro authors' name for it.
        text = text.replace("{user_prompt}", "{prompt}")
    if len(text) > limits.PROMPT_CHARACTERS:
        raise InputError(f"{path} is longer than {limits.PROMPT_CHARACTERS} characters.")
    known = [*required, *optional]
    for match in PLACEHOLDER.finditer(text):
        if match[1] not in known:
            line = _line(text, match)
            names = ", ".join(f"{{{name}}}" for name in known)
            raise InputError(f"{path}, line {line}: {match[0]} is not a placeholder. Use: {names}")
    for name in required:
        if f"{{{name}}}" not in text:
            raise InputError(f"{path} lacks {{{name}}}. Put it where the {name} should go.")
    return text


def between(reply: str, tag: str) -> str:
    """On one line, or "" if the reply never closed the tag or holds other tags.

    The opening tag is filled in for the LLM, but a server may ignore that and write its own.
    """
    body, closed, _ = reply.partition(f"</{tag}>")
    body = " ".join(body.rpartition(f"<{tag}>")[2].split())
    return body if closed and not re.search(r"</?\w+>", body) else ""
