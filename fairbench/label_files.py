"""Where a judge's table goes, and the settings that are kept with it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fairbench.errors import InputError
from fairbench.store.files import digest, write_json
from fairbench.store.manifest import check_version, require_same
from fairbench.store.run import Run
from fairbench.store.text import read_json

FORMAT = 1

# The parts of a scheme that no judge reads. Changing them keeps the labels.
_UNJUDGED = (
    *("target", "words", "nouns", "features", "ages"),
    *("other_words", "other_features", "subject_words"),
)


def table_name(judge: str, model: str, people: str, scheme: str) -> str:
    folder = Path(model).expanduser()
    # Both spellings of an OpenAI CLIP load one model.
    model = folder.resolve().name if folder.is_dir() else model.replace("-quickgelu/", "/")
    crops = "" if people == "whole" else f"_{people}"
    return f"{judge}-{_slug(model)}{crops}-{_slug(scheme)}.csv"


def _slug(text: str) -> str:
    return "_".join(re.findall("[a-z0-9]+", text.lower()))[:80] or digest(text)


class LabelFile:
    """A table's settings are a section of run.json if `run` is given, else a file beside it."""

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

    def check(self, settings: Mapping[str, Any]) -> None:
        """Refuse to add labels made another way to those that are stored."""
        if not (self.table.exists() or journal_file(self.table).exists()):
            return
        if not self.stored:
            raise InputError(
                f"{journal_file(self.table)} holds labels whose settings are lost.\n"
                "Delete it, and the images will be judged again."
            )
        stored, wanted = _comparable(self.stored), _comparable(settings)
        # A folder that was judged by its file names may be given a list afterwards.
        stored.setdefault("image list", wanted.get("image list"))
        require_same(stored, wanted, str(self.table))

    def store(self, settings: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
        if self._run is None:
            write_json(self._sidecar, {"format": FORMAT, "settings": settings, "facts": facts})
            return
        self._run.require(self._section, settings, in_use=False)
        self._run.record(self._section, facts)


def read_sidecar(table: Path) -> dict[str, Any]:
    """The settings of a table that is not a run's own, or nothing if it has not been begun."""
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
    check_version(document, FORMAT, sidecar)
    return settings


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
            flat[key.replace("_", " ")] = value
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
