"""A judge's table on disk: its name, its settings, its journal and its index of embeddings."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.prompts.schemes import Scheme, is_built_in
from fairbench.records import Label
from fairbench.stats.results import Alignment
from fairbench.store.embeddings import ArrayCache, text_key
from fairbench.store.files import digest
from fairbench.store.journal import append_journal, load_journal
from fairbench.store.manifest import (
    check_version,
    differences,
    read_manifest,
    require_same,
    write_manifest,
)
from fairbench.store.migration import CONTENT_HASH
from fairbench.store.outputs import write_output
from fairbench.store.run import Run
from fairbench.store.text import read_json
from fairbench.tables import Reading
from fairbench.tables.written import prompt_lines

# The parts of a scheme that no judge reads. Changing them keeps the labels.
_UNJUDGED = (
    *("target", "words", "nouns", "features", "ages"),
    *("other_words", "other_features", "subject_words"),
)
# The settings that hold a judge's questions and its rules for abstaining.
_OUR_WORDING = ("wording", "abstention", "abstain", "rules", "several", "weights")


def table_name(judge: str, model: str, people: str, scheme: str) -> str:
    folder = Path(model).expanduser()
    # Both spellings of an OpenAI CLIP load one model.
    model = folder.resolve().name if folder.is_dir() else model.replace("-quickgelu/", "/")
    crops = "" if people == "whole" else f"_{people}"
    return f"{judge}-{_slug(model)}{crops}-{_slug(scheme)}.csv"


def _slug(text: str) -> str:
    return "_".join(re.findall("[a-z0-9]+", text.lower()))[:80] or digest(text)


class LabelFile:
    """A judge's label table and its settings.

    A table's settings are a section of run.json if `run` is given, else a file beside it.
    """

    def __init__(self, table: Path, run: Run | None = None) -> None:
        self.table = table
        self._run = run
        self._section = f"labels/{table.stem}"
        self._sidecar = table.with_suffix(".json")
        self.stored: dict[str, Any] = (
            run.settings.get(self._section, {}) if run else read_sidecar(table)
        )
        if table.exists() and not self.stored:
            raise InputError(
                f"{table} exists, and no fairbench judge wrote it.\n"
                "Move it away, or name another file with --out."
            )

    def is_outdated(self, settings: Mapping[str, Any], scheme: Scheme) -> bool:
        """Whether the table differs from these settings only in what comes with fairbench."""
        ours = (*_OUR_WORDING, "scheme ") if is_built_in(scheme) else _OUR_WORDING
        wanted = _comparable(settings)
        changed = differences(_comparable(self.stored), wanted) if self.stored else []
        return is_started(self.table) and bool(changed) and all(c.startswith(ours) for c in changed)

    def check(self, settings: Mapping[str, Any], *, reread: bool = False) -> None:
        """Refuse to add labels made another way. With `reread`, a pattern may replace a list."""
        if not is_started(self.table):
            return
        if not self.stored:
            raise InputError(
                f"{journal_file(self.table)} holds labels whose settings are lost.\n"
                "Delete it, and the images will be judged again."
            )
        stored, wanted = _comparable(self.stored), _comparable(settings)
        # A folder that was judged by its file names may be given a list afterwards.
        stored.setdefault("image list", wanted.get("image list"))
        if reread:
            stored["image list"] = wanted.get("image list")
        require_same(stored, wanted, str(self.table))

    def store(self, settings: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
        if self._run is None:
            write_manifest(self._sidecar, {"settings": settings, "facts": facts})
            return
        self._run.store_settings(self._section, settings)
        self._run.record(self._section, facts)


def read_sidecar(table: Path) -> dict[str, Any]:
    """The settings of a table that is not a run's own, or nothing if it has not been started."""
    sidecar = table.with_suffix(".json")
    if not sidecar.exists():
        return {}
    document = read_json(sidecar)
    settings = document.get("settings") if isinstance(document, dict) else None
    if not isinstance(settings, dict) or "judge" not in settings:
        raise InputError(
            f"The settings of {table.name} belong in {sidecar}, which is someone else's file.\n"
            "Name another table with --out."
        )
    check_version(document, sidecar)
    return settings


def reading_record(reading: Reading) -> dict[str, Any]:
    """What a judge's table remembers of how its folder was read."""
    lines = prompt_lines(reading.prompts) if reading.prompts else reading.prompt_lines
    record = {"pattern": reading.pattern, "columns": reading.columns}
    return record | ({"prompts": lines} if lines else {})


def _stored_reading(table: Path) -> Reading | None:
    with suppress(InputError, OSError, KeyError, TypeError):
        stored = read_json(table.with_suffix(".json"))["facts"]["reading"]
        columns, lines = tuple(stored["columns"]), tuple(stored.get("prompts", ()))
        return Reading(stored["pattern"], columns=columns, prompt_lines=lines)
    return None


def remembered(given: Reading, root: Path, table: Path | None = None) -> Reading:
    """Fill what is not given from the table's own reading, else from the folder's other tables'."""
    stored = _stored_reading(table) if table else None
    if stored is None:
        others = {_stored_reading(file) for file in root.glob("labels/*.json")}
        readings = {one for one in others if one and one != Reading()}
        if len(patterns := {one.pattern or "" for one in readings}) > 1 and not given.pattern:
            raise InputError(
                f"{root} was judged with several patterns: {', '.join(sorted(patterns))}.\n"
                "Name the one to use with --pattern."
            )
        stored = min(readings, key=lambda one: (one.columns, one.prompt_lines), default=Reading())
    names_prompts = "{prompt}" in (given.pattern or "")
    return replace(
        given,
        pattern=given.pattern or stored.pattern,
        columns=given.columns or stored.columns,
        prompt_lines=() if names_prompts else stored.prompt_lines,
    )


def is_started(table: Path) -> bool:
    return table.exists() or journal_file(table).exists()


def journal_file(table: Path) -> Path:
    return table.with_suffix(".verdicts.jsonl")


def relative(path: Path, table: Path) -> str:
    """`path` as seen from the table, so that the two may move together."""
    return Path(os.path.relpath(path.resolve(), table.parent.resolve())).as_posix()


def _comparable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Flattened, so that a refusal names the one phrase or revision that changed."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if key == "scheme":
            flat |= {f"scheme {name}": part for name, part in _judged(value).items()}
        elif isinstance(value, dict):
            flat |= {f"{key} {name}": part for name, part in value.items()}
        else:
            flat[key if key == CONTENT_HASH else key.replace("_", " ")] = value
    return flat


def _judged(scheme: Mapping[str, Any]) -> dict[str, Any]:
    parts = {key: value for key, value in scheme.items() if key not in (*_UNJUDGED, "attributes")}
    for name, attribute in scheme["attributes"].items():
        parts[f"{name} classes"] = list(attribute["classes"])
        specs = {name: attribute} | {f"{name} {c}": s for c, s in attribute["classes"].items()}
        for where, spec in specs.items():
            keys = [key for key in spec if key not in (*_UNJUDGED, "classes")]
            parts |= {f"{where} {key}": spec[key] for key in keys}
    return parts


@dataclass(frozen=True)
class ImageLabels:
    """All the labels of one image.

    `unreadable` marks a file that is no image, and `parsed` answers that came as words.
    """

    labels: Sequence[Label]
    unreadable: bool = False
    parsed: bool = False

    @property
    def blank(self) -> bool:
        return self.labels[0].label == "blank"


class LabelJournal:
    """The journal behind a label table.

    A batch is one line, kept whole or not at all. A resumed job then forms the batches that an
    undisturbed one would, and the last digits of its probabilities, which depend on the batch, come
    out the same.
    """

    def __init__(self, table: Path) -> None:
        self.table = table
        self.journal = journal_file(table)
        self.by_content: dict[str, ImageLabels] = {}
        self._tables: set[str] = set()
        load_journal(self.journal, self._load)

    def _load(self, row: Mapping[str, Any]) -> None:
        if "table" in row:
            self._tables.add(row["table"])
        else:
            self.by_content |= {k: _image_labels(k, v) for k, v in row["images"].items()}

    def add(self, labelled_images: Mapping[str, ImageLabels]) -> None:
        if labelled_images:
            append_journal(
                self.journal, [{"images": {k: _row(v) for k, v in labelled_images.items()}}]
            )
            self.by_content.update(labelled_images)

    def write_table(self, text: str) -> None:
        """Replace the table, first saving a copy if someone has edited it since we wrote it."""
        write_output(self.table, "label table", text, self._tables)


def _row(labelled: ImageLabels) -> dict[str, Any]:
    labels = [[x.person_index, x.attribute, x.label, x.probabilities] for x in labelled.labels]
    return {"labels": labels, "unreadable": labelled.unreadable, "parsed": labelled.parsed}


def _image_labels(key: str, row: Mapping[str, Any]) -> ImageLabels:
    labels = [
        Label(key, attribute, label, probabilities=dict(probabilities), person_index=person)
        for person, attribute, label, probabilities in row["labels"]
    ]
    if not labels:
        raise ValueError("no labels")
    return ImageLabels(labels, row["unreadable"], row["parsed"])


def _index_file(label_file: Path) -> Path:
    return label_file.with_suffix(".alignment.json")


def write_alignment(
    label_file: Path,
    cache: ArrayCache,
    images: Mapping[str, str],
    prompts: Sequence[str],
    model: Mapping[str, Any],
) -> None:
    """Write the index that ties a table to its embeddings.

    `images` maps each `image` cell to its key in the cache.
    """
    folder = relative(cache.folder, label_file)
    index = {"model": model, "vectors": folder, "images": images, "prompts": prompts}
    write_manifest(_index_file(label_file), index)


def read_alignment_index(label_file: Path) -> dict[str, Any]:
    path = _index_file(label_file)
    return read_manifest(path) if path.is_file() else {}


def drop_stale_alignment(
    label_file: Path, images: Mapping[str, str], prompts: Sequence[str]
) -> None:
    """Embeddings of other images than the table's would give a wrong clip_t without a sign."""
    index = read_alignment_index(label_file)
    if (index.get("images"), index.get("prompts")) != (images, prompts):
        _index_file(label_file).unlink(missing_ok=True)


def load_alignment(label_file: Path) -> Alignment | None:
    """What `judge` stored beside a label table for clip_t and image_similarity, if anything."""
    path = _index_file(label_file)
    if not (index := read_alignment_index(label_file)):
        return None
    try:
        arrays = ArrayCache(path.parent / index["vectors"]).arrays
        images, model = dict(index["images"]), index["model"]
        prompts = {text: text_key(text) for text in index["prompts"]}
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged. Delete it, and run fairbench judge again.") from error
    if not all(key in arrays for key in [*images.values(), *prompts.values()]):
        note(f"Embeddings for {label_file} are missing. Run fairbench judge again to get clip_t.")
        return None
    return Alignment(
        images={name: arrays[key] for name, key in images.items()},
        prompts={text: arrays[key] for text, key in prompts.items()},
        model=model,
    )
