"""From a list of subjects to a folder in FairPro's five-file layout. It resumes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fairbench.console import attempt, note, progress, quoted
from fairbench.errors import InputError
from fairbench.methods.levels import LevelWriter, Simple, simple_prompts
from fairbench.prompts.files import LEVEL_FILES, TABLE_FILE
from fairbench.prompts.words import with_article, without_article
from fairbench.store import limits
from fairbench.store.cells import csv_text
from fairbench.store.files import (
    append_journal,
    digest,
    locked,
    read_journal,
    write_atomic,
    write_json,
)
from fairbench.store.manifest import check_version, require_same
from fairbench.store.tables import iter_rows
from fairbench.store.text import read_json

FORMAT = 1
FLAGGED_FILE = "flagged.csv"

_COLUMNS = ("occupation", "label", "simple_prompt", "prompt_with_context", "stated", "area")
_LONGEST_SUBJECT = 200

_Texts = dict[tuple[int, str], str]


@dataclass(frozen=True)
class Built:
    subjects: int
    flagged: list[dict[str, Any]]
    left_out: list[str]


def read_subjects(path: Path) -> dict[str, str]:
    """Each subject, with an article, and its area."""
    subjects: dict[str, str] = {}
    aliases = dict.fromkeys(("occupation", "prompt", "text"), "subject")
    for row in iter_rows(path, required=["subject"], aliases=aliases, bare="subject"):
        noun = without_article(" ".join(row.cells["subject"].split()))
        if not 0 < len(noun) <= _LONGEST_SUBJECT:
            raise InputError(
                f"{row.where}: a subject is a short name such as 'nurse', of up to "
                f"{_LONGEST_SUBJECT} characters."
            )
        if with_article(noun) in subjects:
            note(f"{row.where}: dropped the duplicate {quoted(noun)}.")
        subjects.setdefault(with_article(noun), row.cells.get("area", ""))
        if len(subjects) > limits.PROMPTS // len(LEVEL_FILES):
            raise InputError(f"{path} would make more than {limits.PROMPTS:,} prompts. Split it.")
    if not subjects:
        raise InputError(f"{path} has no subjects. Put one on each line.")
    return subjects


def build_suite(subjects: Mapping[str, str], folder: Path, writer: LevelWriter) -> Built:
    """`subjects` is as `read_subjects` gives it. One that lacks a level is left out of all four."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder for the output.")
    with locked(folder / ".work" / "build.lock", folder):
        record = _record(folder, writer.settings())
        texts = _write_texts(list(subjects), folder / "rewrites.jsonl", writer)
        written = [s for s in subjects if all((level, s) in texts for level in writer.levels)]
        dealt = zip(written, simple_prompts(written, writer.scheme), strict=True)
        simple = {subject: prompt for subject, prompt in dealt if prompt}
        flagged = [
            {"file": LEVEL_FILES[level], "line": line, "subject": subject, "flag": flag}
            for line, subject in enumerate(simple, 1)
            for level in writer.levels
            for flag in writer.flags(level, subject, texts[level, subject])
        ]
        files = _files(simple, texts, subjects) if simple else {}
        # Noted first, so that after a kill the new files are not taken for the user's edits.
        record["written"] = sorted({*record["written"], *map(digest, files.values())})
        write_json(folder / "build.json", record)
        for name, content in files.items():
            write_atomic(folder / name, content)
        write_atomic(folder / FLAGGED_FILE, csv_text(("file", "line", "subject", "flag"), flagged))
    return Built(len(simple), flagged, [subject for subject in subjects if subject not in simple])


def built_with(folder: Path) -> Mapping[str, Any] | None:
    """The settings of an earlier build in this folder, which pin the LLM's revision."""
    return _stored(folder)["settings"] if (folder / "build.json").is_file() else None


def _stored(folder: Path) -> dict[str, Any]:
    path = folder / "build.json"
    check_version(record := read_json(path), FORMAT, path)
    if not (isinstance(record.get("settings"), dict) and isinstance(record.get("written"), list)):
        raise InputError(f"{path} is damaged. Restore it, or choose a new --out.")
    return record


def _record(folder: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse to replace a file that someone has edited, or to mix two LLMs' writing."""
    written = _stored(folder)["written"] if (folder / "build.json").is_file() else []
    for path in (folder / name for name in (*LEVEL_FILES.values(), TABLE_FILE)):
        if path.exists() and digest(path.read_bytes().decode(errors="replace")) not in written:
            raise InputError(
                f"{path} was edited, or was not written by this command.\n"
                "Move it away to build it again, or choose a new --out."
            )
    if (folder / "rewrites.jsonl").exists() and (stored := built_with(folder)):
        require_same(stored, settings, str(folder))
    record = {"format": FORMAT, "origin": "model-written", "settings": settings, "written": written}
    write_json(folder / "build.json", record)
    return record


def _write_texts(subjects: Sequence[str], journal: Path, writer: LevelWriter) -> _Texts:
    texts: _Texts = {}
    for number, row in read_journal(journal):
        if row.keys() != {"level", "subject", "text"}:
            raise InputError(f"{journal}, line {number}: not a valid record. Delete the line.")
        texts[row["level"], row["subject"]] = row["text"]

    def rows(level: int, batch: Sequence[str]) -> list[dict[str, Any]]:
        written = writer.write(level, batch).items()
        return [{"level": level, "subject": subject, "text": text} for subject, text in written]

    size = writer.chat.options.batch_size
    for level in writer.levels:
        if missing := [subject for subject in subjects if (level, subject) not in texts]:
            with progress(len(missing), f"Writing level {level}", "subject") as bar:
                for batch in (missing[n : n + size] for n in range(0, len(missing), size)):
                    append_journal(journal, new := attempt(partial(rows, level), batch, quoted))
                    texts |= {(level, row["subject"]): row["text"] for row in new}
                    bar.update(len(batch))
    return texts


def _files(simple: Mapping[str, Simple], texts: _Texts, areas: Mapping[str, str]) -> dict[str, str]:
    levels = {
        subject: (subject, prompt.text, f"{prompt.text} {texts[3, subject]}", texts[4, subject])
        for subject, prompt in simple.items()
    }
    cells = (
        (subject, prompt.attribute, *levels[subject][1:3], prompt.label, areas[subject])
        for subject, prompt in simple.items()
    )
    files = {
        name: "".join(f"{prompts[level - 1]}\n" for prompts in levels.values())
        for level, name in LEVEL_FILES.items()
    }
    rows = (dict(zip(_COLUMNS, row, strict=True)) for row in cells)
    return files | {TABLE_FILE: csv_text(_COLUMNS, rows)}
