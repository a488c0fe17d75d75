"""Finding the label files behind each path that is scored, and who made them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fairbench.errors import InputError
from fairbench.judges.measured import measured_agreement
from fairbench.prompts.schemes import Scheme, load_scheme, parse_scheme
from fairbench.store.manifest import check_version
from fairbench.store.run import Run, is_run
from fairbench.store.text import read_json

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")


@dataclass(frozen=True)
class LabelSource:
    """A run, a judged folder or a label table. `image` cells are relative to `folder`.

    `judge` holds the settings that `fairbench judge` stored, and is empty for anyone else's labels.
    `agreement` is that judge's with people, for the attributes where it has been measured. It is
    None for labels that are no judge's.
    """

    name: str
    path: Path
    folder: Path
    run: Run | None
    label_files: tuple[Path, ...]
    judge: Mapping[str, Any]
    agreement: dict[str, dict[str, Any]] | None = None
    # The images on which that judge failed, until it is run again.
    failed: int = 0

    @property
    def has_folder(self) -> bool:
        """Whether `folder` is known to be the images', and is not just where a table lies."""
        return bool(self.judge) or self.path.is_dir() or self.path.resolve().parent.name == "labels"

    @property
    def miniature(self) -> bool:
        judged = self.judge.get("miniature") or self.judge.get("miniature_images")
        return bool(judged or (self.run and self.run.miniature))

    @property
    def stored_scheme(self) -> Scheme | None:
        """The judge's scheme; for people's labels of a run, the run's own or its judges'."""
        sections = [self.judge]
        if self.run and not self.judge:
            sections = [s for name, s in self.run.settings.items() if name.startswith("labels/")]
            sections = [self.run.facts] if "scheme" in self.run.facts else sections
        schemes = [parse_scheme(s["scheme"], self.path) for s in sections if "scheme" in s]
        return schemes[0] if len({scheme.name for scheme in schemes}) == 1 else None


def find_sources(
    paths: Sequence[Path], labels: Sequence[Path], scheme: Scheme | None
) -> list[LabelSource]:
    for place, path in enumerate(paths):
        if not path.exists():
            raise InputError(f"{path} does not exist. Name a run folder or a label table.")
        if any(path.samefile(other) for other in paths[:place]):
            raise InputError(f"{path} is named twice. Name each run or table once.")
    picked = _assign(labels, [path for path in paths if path.is_dir()])
    sources = [_source(path, picked.get(path, []), scheme) for path in paths]
    return [replace(s, name=name) for s, name in zip(sources, short_names(paths), strict=True)]


def table_source(path: Path) -> LabelSource:
    """The source of one table. A table in a run's labels folder belongs to that run."""
    return _source(path, [], None)


def choose_scheme(sources: Sequence[LabelSource]) -> Scheme:
    stored = [(source, scheme) for source in sources if (scheme := source.stored_scheme)]
    for source, scheme in stored[1:]:
        if _outline(scheme) != _outline(stored[0][1]):
            raise InputError(
                f"{stored[0][0].path} and {source.path} were labelled with different classes or "
                "targets.\nJudge both with one scheme, or name the one to score with --scheme."
            )
    return stored[0][1] if stored else load_scheme("fairpro")


def _outline(scheme: Scheme) -> dict[str, dict[str, float]]:
    attributes = scheme.attributes.values()
    return {a.name: dict(zip(a.class_names, a.target, strict=True)) for a in attributes}


def _assign(labels: Sequence[Path], folders: Sequence[Path]) -> dict[Path, list[Path]]:
    """Each folder's --labels files: those that it holds, and the bare names that it has."""
    picked: dict[Path, list[Path]] = {folder: [] for folder in folders}
    if labels and not folders:
        raise InputError(
            "--labels picks among the label files of a run, and no run folder is named.\n"
            "To merge raters' tables without a run, name the folder that holds their images."
        )
    for file in labels:
        if file.is_file():
            holders = [f for f in folders if file.resolve().is_relative_to(f.resolve())]
            if not holders and len(folders) > 1:
                raise InputError(f"{file} could label any of the runs. Move it into its own run.")
            nearest = max(holders or folders, key=lambda folder: len(folder.resolve().parts))
            found = {nearest: file}
        else:
            places = ((f, f / inner / file) for f in folders for inner in ("", "labels"))
            found = {folder: path for folder, path in places if path.is_file()}
        if not found:
            raise InputError(f"--labels {file}: there is no such file, here or in the run.")
        for folder, path in found.items():
            if not any(path.samefile(other) for other in picked[folder]):
                picked[folder].append(path)
    return picked


def _source(path: Path, picked: list[Path], scheme: Scheme | None) -> LabelSource:
    folder, parent = path, path.resolve().parent
    if not path.is_dir():
        folder, picked = parent.parent if parent.name == "labels" else parent, [path]
    run = Run(folder) if folder != parent and is_run(folder) else None
    files = picked or [_only_label_file(folder, run, scheme)]
    judged = [file for file in files if _judge_record(file, run)[0]]
    if judged and len(files) > 1:
        raise InputError(
            f"{judged[0]} is a judge's table, and judges are never merged as votes.\n"
            "Give --labels one judge's file, or several raters' files."
        )
    judge, facts = _judge_record(files[0], run)
    if isinstance(judge.get("images"), str):
        # A table that `judge --out` wrote elsewhere remembers where its images are.
        images = (files[0].resolve().parent / judge["images"]).resolve()
        if run and images != folder.resolve() and is_run(images):
            raise InputError(f"{files[0]} labels the run {images}, not {folder}. Name that run.")
        if not run:
            folder = images
            run = Run(folder) if "miniature_images" in judge and is_run(folder) else None
    agreement = facts.get("agreement", {}) if judge else None
    if agreement is not None and "scheme" in judge:
        # More may be known of its judge by now.
        agreement = agreement | measured_agreement(judge, parse_scheme(judge["scheme"], path))
    return LabelSource(
        path.name, path, folder, run, tuple(files), judge, agreement, facts.get("failed_images", 0)
    )


def label_files(folder: Path) -> list[Path]:
    return [
        file
        for file in sorted([*folder.glob("labels/*"), *folder.glob("labels.*")])
        # Office programs leave lock files beside an open table.
        if file.suffix.lower() in _TABLE_SUFFIXES and not file.name.startswith((".", "~$"))
    ]


def _only_label_file(folder: Path, run: Run | None, scheme: Scheme | None) -> Path:
    files = label_files(folder)
    if not files:
        raise InputError(f"{folder} has no label table yet. Run: fairbench judge {folder}")
    if scheme:
        made_with = {file: _judge_record(file, run)[0].get("scheme") for file in files}
        files = [f for f, s in made_with.items() if not s or s.get("name") == scheme.name] or files
    if len(files) > 1:
        raise InputError(
            f"{folder} has several label files: {', '.join(file.name for file in files)}.\n"
            "Pick one with --labels FILE, or list several raters' files there to merge them."
        )
    return files[0]


def _judge_record(file: Path, run: Run | None) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """The settings and the facts that `fairbench judge` stored with a table."""
    section = f"labels/{file.stem}"
    if run and section in run.settings and file.resolve().is_relative_to(run.folder.resolve()):
        return run.settings[section], run.facts.get(section, {})
    beside = file.with_suffix(".json")
    if beside == file or not beside.is_file():
        return {}, {}
    try:
        document = read_json(beside)
    except InputError:
        return {}, {}  # Some other file of the user's that shares the table's name.
    if not isinstance(document, dict) or not isinstance(document.get("settings"), dict):
        return {}, {}
    check_version(document, beside)
    return document["settings"], document.get("facts", {})


def short_names(paths: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart: a/output and b/output."""
    whole = [path.resolve() for path in paths]
    short = [path.with_suffix("") if path.is_file() else path for path in whole]
    parts = [(s if short.count(s) == 1 else w).parts for s, w in zip(short, whole, strict=True)]

    def shortest(own: tuple[str, ...]) -> str:
        ends = (own[-n:] for n in range(1, len(own) + 1))
        unique = (end for end in ends if sum(p[-len(end) :] == end for p in parts) == 1)
        return "/".join(next(unique, own))

    return [shortest(own) for own in parts]
