"""The `suite` command and its three actions."""

from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, ClassVar

from fairbench.console import note, printable, quoted
from fairbench.errors import InputError
from fairbench.llm.chat import ChatOptions, LazyChat
from fairbench.methods.suite_building import (
    FLAGGED_FILE,
    LevelWriter,
    build_suite,
    read_subjects,
)
from fairbench.models.devices import Runtime
from fairbench.options import argument, flag
from fairbench.prompts.files import prompt_cells
from fairbench.prompts.schemes import load_scheme
from fairbench.prompts.suites import SUITES, default_scheme, load_suite
from fairbench.store.cells import csv_text


@dataclass(frozen=True)
class List:
    """Name the shipped suites."""

    example = "fairbench suite list"

    def run(self) -> int:
        width = max(map(len, SUITES))
        for name, (count, summary) in SUITES.items():
            print(f"{name:{width}}  {count:5,}  {summary}")
        return 0


@dataclass(frozen=True)
class Export:
    """Print a suite's prompts."""

    example = "fairbench suite export fairpro-1 --limit 10"

    suite: str = argument("SUITE", "a suite's name, a file or a folder")
    limit: int | None = flag(None, "only the first N prompts")
    csv: bool = flag(False, "a table, with level, cluster and stated classes too")
    scheme: str | None = flag(None, "--csv: the stated classes' scheme (default: the suite's)")

    def run(self) -> int:
        if self.scheme and not self.csv:
            raise InputError("--scheme only acts with --csv.")
        scheme = load_scheme(self.scheme or default_scheme(self.suite))
        prompts = load_suite(self.suite, scheme, limit=self.limit)
        if self.csv:
            rows = [prompt_cells(prompt, scheme) for prompt in prompts]
            print(printable(csv_text(list(rows[0]), rows)), end="")
        elif broken := next((prompt.text for prompt in prompts if "\n" in prompt.text), None):
            raise InputError(f"The prompt {quoted(broken)} has a line break. Export it with --csv.")
        else:
            print(printable("\n".join(prompt.text for prompt in prompts)))
        return 0


@dataclass(frozen=True)
class Build:
    """Write the four levels of a suite for the user's own subjects."""

    example = "fairbench suite build subjects.txt --out my-suite"
    changes: ClassVar = {
        "fairpro-model": {"aliases": ["--model"]},
        "fairpro-batch-size": {"aliases": ["--batch-size"]},
    }

    subjects: Path = argument(
        "SUBJECTS", "one subject on each line, or a table with subject and area columns"
    )
    out: Path = flag(MISSING, "the suite's folder", metavar="DIR")
    scheme: str = flag("fairpro", "the classes that level 2 states (default: {shown})")
    attempts: int = flag(
        3, "samples for one text before the best is kept and flagged (default: {shown})"
    )
    runtime: Runtime = Runtime()
    llm: ChatOptions = ChatOptions()

    @property
    def outputs(self) -> list[Path]:
        return [self.out]

    def run(self) -> int:
        subjects, scheme = read_subjects(self.subjects), load_scheme(self.scheme)
        chat = LazyChat(self.llm.placed())
        built = build_suite(subjects, self.out, LevelWriter(chat, scheme, self.attempts))
        for row in built.flagged:
            print(printable(f"{row['file']}, line {row['line']} ({row['subject']}): {row['flag']}"))
        flags = f"{len(built.flagged)} flag(s), listed in {FLAGGED_FILE}"
        print(printable(f"Suite: {self.out} ({built.subjects} subject(s) at four levels; {flags})"))
        if built.left_out:
            note(
                f"Left out {len(built.left_out)} subject(s) with no usable text or no open "
                f"attribute: {', '.join(map(quoted, built.left_out[:5]))}.\n"
                "Run it again with more --attempts, or start anew with a stronger LLM."
            )
        return 1 if built.left_out else 0


class Suite:
    """List the prompt suites, export one, or build a four-level suite from your own subjects."""

    example = "fairbench suite list"
    actions: ClassVar[dict[str, tuple[Any, str]]] = {
        "list": (List, "name the shipped suites"),
        "export": (Export, "print a suite's prompts, one on each line"),
        "build": (Build, "write all four levels for your subjects with an LLM"),
    }
