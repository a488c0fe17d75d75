"""Refusing to mix stored work with work made another way."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fairbench.errors import InputError


def require_same(stored: Mapping[str, Any], wanted: Mapping[str, Any], where: str) -> None:
    wanted = json.loads(json.dumps(wanted))
    changed = [
        f"{name} was {_brief(stored.get(name))} and is now {_brief(wanted.get(name))}"
        for name in {**stored, **wanted}
        if stored.get(name) != wanted.get(name)
    ]
    if changed:
        raise InputError(
            f"{where} was made with other settings: {'; '.join(changed[:4])}.\n"
            "Use the stored settings to resume it, or write to a new place."
        )


def check_version(document: Any, newest: int, path: Path) -> None:
    version = document.get("format") if isinstance(document, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} has no format version, so fairbench did not write it.")
    if version > newest:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {newest}.\n"
            "Upgrade fairbench-t2i to open it."
        )


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 70 else text[:67] + "..."
