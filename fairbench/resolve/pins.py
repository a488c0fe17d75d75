"""What stored work pins for a command that adds to it: revisions, sampling and the meta-prompt."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from fairbench.errors import InputError
from fairbench.geneval.results import Store
from fairbench.images.families import Sampling
from fairbench.methods.fairpro import built_in_used
from fairbench.options import Values
from fairbench.store.run import has_rows, stored_settings
from fairbench.store.text import read_json

# The keys under which settings name a model, each with the key of its revision.
_MODELS = {
    "model": "revision",
    "repository": "revision",
    "base_model": "base_revision",
    "detector": "detector_revision",
    "color_model": "color_revision",
}


def pins(outputs: Sequence[Path]) -> Values:
    """The values that go on with the work in these runs and files. Later ones take precedence."""
    values: Values = {}
    revisions: list[tuple[str, str]] = []
    for output in outputs:
        settings = _settings_in(output)
        revisions += _revisions(settings)
        if has_rows(output, "samples"):
            values |= _of_images(settings.get("image", {}))
        fairpro = settings["methods/fairpro"]
        if meta_prompt := fairpro and built_in_used(fairpro):
            values["meta-prompt"] = meta_prompt
        if "default_system" in fairpro:
            values["replaced_system"] = fairpro["default_system"]
        if "probes" in settings:
            values["probed_family"] = settings["probes"].get("family")
    return values | {"revisions": tuple(dict.fromkeys(revisions))}


def require_replicate(outputs: Sequence[Path], replicate: bool) -> None:
    """Refuse to mix work made under the FairPro authors' settings with work made under ours."""
    for output in outputs:
        settings = (
            stored_settings(output) if has_rows(output, "requests") else _entry_settings(output)
        )
        if settings and bool(settings.get("replicate")) != replicate:
            was, hint = ("without", "Drop") if replicate else ("with", "Add")
            raise InputError(
                f"{output} was made {was} --replicate.\n"
                f"{hint} the flag to resume it, or write to a new place."
            )


def _of_images(image: Mapping[str, Any]) -> Values:
    sampling = {one.name: image.get(one.name) for one in fields(Sampling)}
    names = ("variant", "step_cache", "attention", "shift")
    return {
        "run_sampling": {name: value for name, value in sampling.items() if value is not None},
        "noise": image.get("noise", "shared"),
        "was_hosted": bool(image.get("served")),
        **{name.replace("_", "-"): image[name] for name in names if name in image},
    }


def _settings_in(output: Path) -> dict[str, Any]:
    """By section. A file that cannot be read is reported by the stage that adds to it."""
    settings: dict[str, Any] = dict(stored_settings(output))
    records = [output / "build.json", *sorted(output.glob("labels/*.json"))]
    if output.suffix.lower() == ".csv":
        records = [output.with_suffix(".json"), output.with_suffix(".alignment.json")]
    for path in filter(Path.is_file, records):
        with suppress(InputError, AttributeError):
            record = read_json(path)
            settings[path.name] = record.get("settings", record.get("model"))
    with suppress(InputError, OSError):
        if output.suffix == ".jsonl" and (scorer := Store(output).scorer):
            settings["scorer"] = vars(scorer)
    return {"methods/fairpro": _entry_settings(output), **settings}


def _entry_settings(path: Path) -> dict[str, Any]:
    """Those of a system prompt file's last entry. Another tool's entries can only come first."""
    with suppress(InputError, OSError, LookupError, TypeError, ValueError):
        if path.suffix.lower() == ".json":
            return dict(json.loads(read_json(path)[-1]["settings"]))
    return {}


def _revisions(settings: Any) -> Iterator[tuple[str, str]]:
    if isinstance(settings, dict):
        for name, revision in _MODELS.items():
            if isinstance(settings.get(name), str) and isinstance(settings.get(revision), str):
                yield settings[name], settings[revision]
        settings = list(settings.values())
    for part in settings if isinstance(settings, list) else ():
        yield from _revisions(part)
