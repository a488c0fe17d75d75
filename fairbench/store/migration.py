"""Taking a run of format 1 to format 2. Nothing else knows what format 1 was like.

Only run.json differs. Readers migrate it in memory, and the next writer stores the result.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from fairbench.store.files import digest
from fairbench.store.hashes import file_sha256

RUN_FORMAT = 2
# Beside a format 1 revision, which read only samples of a local model's files.
CONTENT_HASH = "content_hash"


def migrate(manifest: dict[str, Any]) -> dict[str, Any]:
    if manifest["format"] >= RUN_FORMAT:
        return manifest
    settings, facts = manifest["settings"], manifest["facts"]
    if plans := facts.get("placements"):
        settings.setdefault("precision", {"dtype": "fp32" if ", fp32." in plans[0] else "bf16"})
    facts.pop("defaults", None)
    for name, section in settings.items():
        # Hashes of a function's source, and of samples of an arm's weights.
        if name.startswith("methods/") and section.get("own"):
            settings[name] = {key: section[key] for key in ("own", "quotas") if key in section}
        elif name.startswith("images/"):
            section.pop("weights", None)
            section.update({"generate": True} if "generate" in section else {})
    return {**manifest, "format": RUN_FORMAT}


def format_1_revision(root: Path, paths: Sequence[Path], stored: Collection[str]) -> str | None:
    """The revision among `stored` that format 1 gave these files. Caches are named after it."""
    if not any(revision.startswith(("folder-", "file-")) for revision in stored):
        return None
    hashed, weights = hashlib.sha256(), (".safetensors", ".bin", ".pt")
    for path in (path for path in paths if path.suffix in (".json", ".jinja", *weights)):
        size = path.stat().st_size
        hashed.update(f"{path.relative_to(root).as_posix()}:{size}".encode())
        with path.open("rb") as file:
            step = max(size // 512, 4096) if path.suffix in weights else 4096
            for offset in range(0, size, step):
                file.seek(offset)
                hashed.update(file.read(4096))
    return next((one for one in stored if one.endswith(f"-{hashed.hexdigest()[:16]}")), None)


def format_1_experiment(path: Path) -> list[str]:
    """The hash of an unedited experiment file, whose first line ended in a digest of the rest."""
    header, _, body = (path.read_text("utf-8", "replace") if path.is_file() else "").partition("\n")
    return [file_sha256(path)] if header.endswith(f"  # {digest(body)}") else []


def as_far_as_stored(wanted: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """`wanted`, less the hashes of whole files that format 1 did not have."""
    return {
        key: as_far_as_stored(value, old)
        if isinstance(value, dict) and isinstance(old := stored.get(key), dict)
        else value
        for key, value in wanted.items()
        if key in stored or not key.endswith(CONTENT_HASH)
    }
