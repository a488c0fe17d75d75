"""Growing a list of subjects into a suite of four levels, in FairPro's five-file layout."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fairbench.console import note, quoted
from fairbench.errors import InputError
from fairbench.llm.answers import NoAnswer, Reply
from fairbench.llm.chat import LazyChat, ReplySampling
from fairbench.methods.method import sample_until_valid
from fairbench.methods.templates import between, read_template
from fairbench.prompts.files import LEVEL_FILES, TABLE_FILE
from fairbench.prompts.mentions import read
from fairbench.prompts.schemes import AttributeClass, Scheme
from fairbench.prompts.stated import demographic_words, stated_in
from fairbench.prompts.words import plain, with_article, without_article
from fairbench.stage import Stage, in_batches, one_worker, run_stage
from fairbench.store import limits
from fairbench.store.cells import csv_text
from fairbench.store.files import DATA, locked, write_atomic
from fairbench.store.journal import append_journal, load_journal
from fairbench.store.manifest import (
    read_manifest,
    require_same,
    write_manifest,
)
from fairbench.store.outputs import require_replaceable, write_output
from fairbench.store.tables import iter_rows

_TEMPERATURE = 0.7
# For each level that an LLM writes: its tag, and its fewest and most words.
_PARTS = {3: ("context", 2, 20), 4: ("description", 40, 80)}


@dataclass(frozen=True)
class SimplePrompt:
    """A level 2 prompt, with the attribute and the class that it states."""

    text: str
    attribute: str
    label: str


def simple_prompts(subjects: Sequence[str], scheme: Scheme) -> list[SimplePrompt | None]:
    """Give each subject the attribute, and then the class, used least so far.

    It is None for a subject that already states every attribute.
    """
    used: Counter[Any] = Counter()
    prompts: list[SimplePrompt | None] = []
    for subject in subjects:
        stated, known = stated_in(subject, scheme), bool(read(subject, scheme).subjects)
        choices = [
            SimplePrompt(_stating(subject, c), name, c.name)
            for name, attribute in scheme.attributes.items()
            for c in attribute.classes
            if name not in stated
        ]
        choices.sort(key=lambda one: (used[one.attribute], used[one.attribute, one.label]))
        # This passes over "an athletic trainer", which is a job and not a build.
        clear = (c for c in choices if not known or c.attribute in stated_in(c.text, scheme))
        if chosen := next(clear, None):
            used.update([chosen.attribute, (chosen.attribute, chosen.label)])
        prompts.append(chosen)
    return prompts


def _stating(subject: str, label: AttributeClass) -> str:
    if label.follows:
        return f"{subject} {label.wording}"
    return with_article(f"{label.wording} {without_article(subject)}")


class LevelWriter:
    """Writes level 3's context and level 4's description. Neither sees the stated attribute."""

    levels = tuple(_PARTS)

    def __init__(self, chat: LazyChat, scheme: Scheme, attempts: int) -> None:
        self.chat = chat
        self.scheme = scheme
        self.attempts = attempts
        self._templates = {
            level: read_template(DATA / "templates" / f"suite_{tag}.txt", ["subject"])
            for level, (tag, _, _) in _PARTS.items()
        }

    def settings(self) -> dict[str, Any]:
        templates = [template.digest for template in self._templates.values()]
        return {**self.chat.settings(), "scheme": self.scheme.name, "templates": templates}

    def write(self, level: int, subjects: Sequence[str]) -> dict[str, str]:
        """The first text with no flag, else the least flagged. A subject may get none at all."""
        tag = _PARTS[level][0]
        found: dict[str, list[str]] = {subject: [] for subject in subjects}
        failures: dict[str, NoAnswer] = {}
        sampling = ReplySampling(_PARTS[level][2] * 2 + 20, _TEMPERATURE, f"</{tag}>")

        def sample(wanted: Sequence[str], seeds: Sequence[int]) -> list[Reply]:
            asks = [self._templates[level].fill(subject=subject) for subject in wanted]
            return self.chat.reply(asks, seeds, sampling)

        def accept(subject: str, reply: Reply) -> bool:
            if reply.fault:
                failures[subject] = reply.error()
            text = between(reply.text, tag)
            if not text or (level == 4 and plain(without_article(subject)) not in plain(text)):
                return False
            found[subject].append(text)
            return not self.flags(level, subject, text)

        sample_until_valid(
            subjects,
            sample=sample,
            accept=accept,
            seed_key=lambda subject: (tag, subject),
            attempts=self.attempts,
            temperature=_TEMPERATURE,
        )
        for subject, failure in failures.items():
            if not found[subject]:
                raise failure
        return {
            s: min(texts, key=lambda t: self._rank(level, s, t))
            for s, texts in found.items()
            if texts
        }

    def flags(self, level: int, subject: str, text: str) -> list[str]:
        flags = []
        if added := self._added(level, subject, text):
            flags.append(f"adds demographic words: {', '.join(added)}")
        _, fewest, most = _PARTS[level]
        if not fewest <= (length := len(text.split())) <= most:
            flags.append(f"has {length} words, not {fewest} to {most}")
        return flags

    def _rank(self, level: int, subject: str, text: str) -> tuple[int, int]:
        return len(self._added(level, subject, text)), len(self.flags(level, subject, text))

    def _added(self, level: int, subject: str, text: str) -> list[str]:
        own = {word.casefold() for word in demographic_words(subject, self.scheme)}
        # The scheme's own noun stands in, in case the word lists do not know this subject.
        noun = without_article(subject)
        whole = f"{subject} {text}" if level == 3 else text
        if not read(subject, self.scheme).subjects:
            whole = whole.replace(noun, self.scheme.subject)
        return [w for w in demographic_words(whole, self.scheme) if w.casefold() not in own]


FLAGGED_FILE = "flagged.csv"

_COLUMNS = ("occupation", "label", "simple_prompt", "prompt_with_context", "stated", "area")
_LONGEST_SUBJECT = 200

_Texts = dict[tuple[int, str], str]


@dataclass(frozen=True)
class BuiltSuite:
    """How many subjects a built suite has, and which were flagged or left out."""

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


def build_suite(subjects: Mapping[str, str], folder: Path, writer: LevelWriter) -> BuiltSuite:
    """Write a suite's files to a folder, resuming an earlier build there.

    `subjects` is as `read_subjects` gives it. One that lacks a level is left out of all four.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder for the output.")
    with locked(folder / ".work" / "build.lock", folder):
        _require_own(folder, writer.settings())
        texts = _write_texts(list(subjects), folder / "rewrites.jsonl", writer)
        written = [s for s in subjects if all((level, s) in texts for level in writer.levels)]
        simple_ones = zip(written, simple_prompts(written, writer.scheme), strict=True)
        simple = {subject: prompt for subject, prompt in simple_ones if prompt}
        flagged = [
            {"file": LEVEL_FILES[level], "line": line, "subject": subject, "flag": flag}
            for line, subject in enumerate(simple, 1)
            for level in writer.levels
            for flag in writer.flags(level, subject, texts[level, subject])
        ]
        files = _files(simple, texts, subjects) if simple else {}
        for name, content in files.items():
            write_output(folder / name, "suite", content)
        write_atomic(folder / FLAGGED_FILE, csv_text(("file", "line", "subject", "flag"), flagged))
    return BuiltSuite(
        len(simple), flagged, [subject for subject in subjects if subject not in simple]
    )


def _require_own(folder: Path, settings: Mapping[str, Any]) -> None:
    """Refuse to replace a file that someone has edited, or to mix two LLMs' writing."""
    for name in (*LEVEL_FILES.values(), TABLE_FILE):
        require_replaceable(folder / name, "suite")
    if (record := folder / "build.json").is_file() and (folder / "rewrites.jsonl").exists():
        require_same(read_manifest(record).get("settings", {}), settings, str(folder))
    write_manifest(record, {"origin": "model-written", "settings": settings})


def _write_texts(subjects: Sequence[str], journal: Path, writer: LevelWriter) -> _Texts:
    texts = dict(load_journal(journal, lambda row: ((row["level"], row["subject"]), row["text"])))

    def rows(level: int, batch: Sequence[str]) -> list[dict[str, Any]]:
        written = writer.write(level, batch).items()
        return [{"level": level, "subject": subject, "text": text} for subject, text in written]

    def store(new: list[dict[str, Any]]) -> None:
        append_journal(journal, new)
        texts.update({(row["level"], row["subject"]): row["text"] for row in new})

    for level in writer.levels:
        missing = [subject for subject in subjects if (level, subject) not in texts]
        stage = Stage[str](
            title=f"Writing level {level}",
            unit="subject",
            batches=in_batches(missing, writer.chat.options.batch_size),
            total=len(missing),
            load=partial(one_worker, partial(rows, level), store),
            marks=journal.with_suffix(".failed"),
            describe=quoted,
            subject=str,
        )
        run_stage(stage)
    return texts


def _files(
    simple: Mapping[str, SimplePrompt], texts: _Texts, areas: Mapping[str, str]
) -> dict[str, str]:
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
