"""What a report is given (bias results, GenEval results and probes), and how it was made.

Nothing of its provenance names the author's disk.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fairbench.errors import InputError
from fairbench.geneval.results import RESULTS_NAME, Evaluation, is_geneval, load_evaluation
from fairbench.probes.results import ProbeResults, is_probe, load_probes
from fairbench.records import Request
from fairbench.report.quality import with_geneval
from fairbench.report.render import without_folders
from fairbench.stats import ScoreOptions
from fairbench.store.run import AUDIT, REJECTED, Run, is_run
from fairbench.studies.sources import LabelSource, label_files, short_names
from fairbench.studies.study import Study, chosen_arms, load_study
from fairbench.tables import Reading


@dataclass(frozen=True)
class Inputs:
    """Everything that a report shows.

    `runs` are by name, and may have no labels yet. `folder` is where the page belongs.
    """

    results: Study | None
    runs: Mapping[str, Run]
    evaluations: Mapping[str, Evaluation]
    probes: Mapping[str, ProbeResults]
    names: Sequence[str]
    folder: Path
    methods: str = ""

    @property
    def miniature(self) -> bool:
        parts = [
            self.results,
            *self.runs.values(),
            *self.evaluations.values(),
            *self.probes.values(),
        ]
        return any(part and part.miniature for part in parts)

    @cached_property
    def requests(self) -> dict[str, tuple[Run, list[Request]]]:
        """The runs' arms that --methods leaves, each with its run and its requests."""
        found: dict[str, tuple[Run, list[Request]]] = {}
        several = len(self.results.sources if self.results else self.runs) > 1
        for name, run in self.runs.items():
            for request in sorted(run.requests.values(), key=lambda one: one.method != "default"):
                arm = f"{name}/{request.method}" if several else request.method
                found.setdefault(arm, (run, []))[1].append(request)
        names = list(dict.fromkeys([*found, *(self.results.arms if self.results else ())]))
        return {arm: found[arm] for arm in chosen_arms(names, self.methods) if arm in found}


def load_inputs(
    paths: Sequence[Path],
    scheme: str | None,
    labels: Sequence[Path],
    reading: Reading | None = None,
    options: ScoreOptions | None = None,
    methods: str = "",
) -> Inputs:
    scored: list[Path] = []
    geneval: list[Path] = []
    probed: list[Path] = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Name a run folder or a label table.")
        if is_probe(path):
            probed.append(path)
            continue
        if is_geneval(path):
            geneval.append(path / RESULTS_NAME if (path / RESULTS_NAME).is_file() else path)
            continue
        inner = [file for file in sorted(path.glob(f"*/{RESULTS_NAME}")) if is_geneval(file)]
        geneval += inner
        if not inner or is_run(path) or label_files(path):
            scored.append(path)

    results, runs, evaluations = None, {}, _evaluations(geneval)
    if labels or not all(is_run(path) and not label_files(path) for path in scored):
        results = load_study(
            scored, scheme=scheme, labels=labels, reading=reading, options=options, methods=methods
        )
        results = with_geneval(results, evaluations)
        runs = {source.name: source.run for source in results.sources.values() if source.run}
        folders = list(map(_home, results.sources.values()))
    else:
        runs = dict(zip(short_names(scored), map(Run, scored), strict=True))
        folders = scored
    homes = folders or paths
    home = homes[0] if len(homes) == 1 else Path()
    folder = home if home.is_dir() else home.parent
    probes = dict(zip(short_names(probed), map(load_probes, probed), strict=True))
    names = short_names(folders) or [*evaluations, *probes]
    return Inputs(results, runs, evaluations, probes, names, folder, methods)


def _home(source: LabelSource) -> Path:
    """The path that a source's page goes with. A table inside a run stands for that run."""
    inside = source.run and source.path.resolve().is_relative_to(source.folder.resolve())
    return source.folder if inside else source.path


def _evaluations(paths: Sequence[Path]) -> dict[str, Evaluation]:
    files = list({path.resolve(): path for path in paths}.values())
    names = short_names([file.parent if file.name == RESULTS_NAME else file for file in files])
    return dict(zip(names, map(load_evaluation, files), strict=True))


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
        facts = {key: value for key, value in run.facts.items() if key not in (AUDIT, REJECTED)}
        more = {"options": run.options, "software and hardware": facts}
        for part, settings in {**own, **more}.items():
            sections[start + part.replace("methods/", "method ")] = settings
    for source in inputs.results.sources.values() if inputs.results else ():
        judge = dict(source.judge) or {"judge": "not recorded: people, or another tool"}
        files = ", ".join(file.name for file in source.label_files)
        sections[f"labels of {source.name}"] = {"files": files, **judge}
    for name, found in inputs.evaluations.items():
        sections[f"GenEval scorer of {name}"] = vars(found.scorer) if found.scorer else {}
    return {heading: dict(_rows(part)) for heading, part in sections.items() if part}


def headline(inputs: Inputs) -> dict[str, str]:
    """The models that a screenshot of the page's top has to name."""
    sources = inputs.results.sources.values() if inputs.results else ()
    models = {
        "Image model": [run.settings.get("image", {}).get("model") for run in inputs.runs.values()],
        "Labels by": [
            s.judge.get("model") or ", ".join(f.name for f in s.label_files) for s in sources
        ],
    }
    named = {role: dict.fromkeys(filter(None, names)) for role, names in models.items()}
    return {role: ", ".join(map(without_folders, names)) for role, names in named.items() if names}


def request_counts(inputs: Inputs) -> dict[str, Counter[str]]:
    """Arm -> how many images were `asked` for and `generated`, and how many have each status."""
    counts: dict[str, Counter[str]] = {}
    for arm, (run, requests) in inputs.requests.items():
        count = counts[arm] = Counter()
        for request in requests:
            count.update(("asked", request.status))
            if sample := run.samples.get(request.key):
                count.update(("generated", sample.blank))
    return counts


_MOST_LISTED = 8
# The folders of a path within a text, as in "default,/home/ann/mine.py:NAME".
_FOLDERS = re.compile(
    r"""(?<![^\s,='"(])(?:file://)?(?:/(?=\S)|(?:~|\.\.|[A-Za-z]:)[/\\]|\\\\)(?:[^,\n]*[/\\])?"""
)


def _rows(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, part in value.items():
            # A scheme's document is hundreds of phrases and words, which run.json has.
            is_scheme = key == "scheme" and isinstance(part, Mapping) and "name" in part
            yield from _rows(part["name"] if is_scheme else part, f"{name} {_text(key)}".strip())
    elif isinstance(value, list | tuple) and any(isinstance(part, Mapping) for part in value):
        for place, part in enumerate(value, 1):
            yield from _rows(part, f"{name} {place}" if len(value) > 1 else name)
    else:
        yield name, _text(value)


def _text(value: Any) -> str:
    if isinstance(value, list | tuple) and value:
        more = f" and {len(value) - _MOST_LISTED:,} more" if len(value) > _MOST_LISTED else ""
        return ", ".join(map(_text, value[:_MOST_LISTED])) + more
    text = value if isinstance(value, str) and value else json.dumps(value)
    return _FOLDERS.sub("", without_folders(text))
