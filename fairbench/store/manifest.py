"""Manifests: the JSON that says in which format, and with which settings, work was stored."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fairbench.errors import InputError
from fairbench.store.files import write_json
from fairbench.store.migration import as_far_as_stored
from fairbench.store.text import read_json

# The version of every stored format but a run's. docs/reference.md describes them.
FORMAT = 1
RESUME_HINT = "Use the stored settings to resume it, or write to a new place."


def versioned(document: Mapping[str, Any]) -> dict[str, Any]:
    return {"format": FORMAT, **document}


def write_manifest(path: Path, document: Mapping[str, Any]) -> None:
    write_json(path, versioned(document))


def read_manifest(path: Path, newest: int = FORMAT) -> dict[str, Any]:
    check_version(document := read_json(path), path, newest)
    return document


def check_version(document: Any, path: Path, newest: int = FORMAT) -> None:
    version = document.get("format") if isinstance(document, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} has no format version, so fairbench did not write it.")
    if version > newest:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {newest}.\n"
            "Upgrade fairbench-t2i to open it."
        )


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """The names of the settings that differ."""
    wanted = as_far_as_stored(json.loads(json.dumps(wanted)), stored)
    return [n for n in {**stored, **wanted} if _content(stored.get(n)) != _content(wanted.get(n))]


def _content(value: Any) -> Any:
    """A file that is listed with its SHA-256, as a LoRA is, may come from any place."""
    if isinstance(value, list):
        return [item.get("sha256", item) if isinstance(item, dict) else item for item in value]
    return value


def require_same(
    stored: Mapping[str, Any], wanted: Mapping[str, Any], where: str, hint: str = RESUME_HINT
) -> None:
    """Refuse to mix stored work with work made under other settings."""
    if changed := [
        f"{name} was {brief(stored.get(name))} and is now {brief(wanted.get(name))}"
        for name in differences(stored, wanted)
    ]:
        raise InputError(f"{where} was made with other settings: {'; '.join(changed[:4])}.\n{hint}")


def brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 70 else text[:67] + "..."
