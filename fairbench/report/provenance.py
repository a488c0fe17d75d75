"""How the images and labels were made, with nothing that names the author's disk."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from fairbench.report.inputs import Inputs
from fairbench.report.wording import without_folders
from fairbench.stats.results import Results
from fairbench.store.run import Run, is_run

# A heading -> its rows.
Records = dict[str, dict[str, str]]


def provenance(inputs: Inputs) -> Records:
    """The settings of each run and each set of labels, a section at a time."""
    sections: dict[str, Any] = {}
    # GenEval's and the probes' folders are runs too, if fairbench made them.
    folders = {name: found.path.parent for name, found in inputs.evaluations.items()}
    folders |= {name: found.folder for name, found in inputs.probes.items()}
    others = {name: Run(folder) for name, folder in folders.items() if is_run(folder)}
    runs = {**others, **inputs.runs}
    for name, run in runs.items():
        start = f"{name}: " if len(runs) > 1 else ""
        own = {part: value for part, value in run.settings.items() if part[:7] != "labels/"}
        for part, settings in {**own, "software and hardware": run.facts}.items():
            sections[start + part.replace("methods/", "method ")] = settings
    for source in inputs.results.sources if inputs.results else ():
        judge = dict(source.judge) or {"judge": "not recorded: people, or another tool"}
        if isinstance(judge.get("scheme"), Mapping):
            judge["scheme"] = judge["scheme"].get("name")
        files = ", ".join(file.name for file in source.label_files)
        sections[f"labels of {source.name}"] = {"files": files, **judge}
    for name, found in inputs.evaluations.items():
        sections[f"GenEval scorer of {name}"] = vars(found.scorer) if found.scorer else {}
    return {heading: dict(_rows(part)) for heading, part in sections.items() if part}


def headline(inputs: Inputs) -> dict[str, str]:
    """The models that a screenshot of the page's top has to name."""
    sources = inputs.results.sources if inputs.results else ()
    models = {
        "Image model": [run.settings.get("image", {}).get("model") for run in inputs.runs.values()],
        "Labels by": [
            s.judge.get("model") or ", ".join(f.name for f in s.label_files) for s in sources
        ],
    }
    named = {role: dict.fromkeys(filter(None, names)) for role, names in models.items()}
    return {role: ", ".join(map(without_folders, names)) for role, names in named.items() if names}


def request_counts(inputs: Inputs) -> dict[str, Counter[str]]:
    """Arm -> how many images were `asked` for and `drawn`, and how many have each status."""
    counts: dict[str, Counter[str]] = {}
    for name, run in inputs.runs.items():
        for key, request in sorted(run.requests.items(), key=lambda item: item[0][0] != "default"):
            count = counts.setdefault(inputs.arm(name, request.method), Counter())
            count.update(("asked", request.status))
            if sample := run.samples.get(key):
                count.update(("drawn", sample.blank))
    return counts


def notes(results: Results) -> list[str]:
    """The cautions of loading, with each path cut to its last part."""
    paths = [p for s in results.sources for p in (s.path, s.folder, *s.label_files)]
    parents = {str(form.parent) for path in paths for form in (path, path.resolve())}
    texts = list(results.notes)
    for parent in sorted(parents - {".", os.sep}, key=len, reverse=True):
        texts = [text.replace(parent + os.sep, "") for text in texts]
    return texts


def _rows(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _rows(part, f"{name} {without_folders(key)}".strip())
    elif isinstance(value, list):
        for place, part in enumerate(value, 1):
            yield from _rows(part, f"{name} {place}" if len(value) > 1 else name)
    elif isinstance(value, str) and value:
        yield name, without_folders(value)
    else:
        yield name, json.dumps(value)
