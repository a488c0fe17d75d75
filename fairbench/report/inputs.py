"""Sorting the paths that a report is given into bias results, GenEval results and probes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fairbench.errors import InputError
from fairbench.geneval.results import RESULTS_NAME, Evaluation, is_geneval, load_evaluation
from fairbench.probes.results import ProbeResults, is_probe, load_probes
from fairbench.stats.results import Results, load_results
from fairbench.stats.sources import Source, label_files, short_names
from fairbench.store.run import Run, is_run


@dataclass(frozen=True)
class Inputs:
    """`runs` are by name, and may have no labels yet. `folder` is where the page belongs."""

    results: Results | None
    runs: Mapping[str, Run]
    evaluations: Mapping[str, Evaluation]
    probes: Mapping[str, ProbeResults]
    names: Sequence[str]
    folder: Path

    @property
    def miniature(self) -> bool:
        parts = [
            self.results,
            *self.runs.values(),
            *self.evaluations.values(),
            *self.probes.values(),
        ]
        return any(part and part.miniature for part in parts)

    def arm(self, run_name: str, method: str) -> str:
        several = len(self.results.sources if self.results else self.runs) > 1
        return f"{run_name}/{method}" if several else method


def load_inputs(paths: Sequence[Path], scheme: str | None, labels: Sequence[Path]) -> Inputs:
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

    results, runs = None, {}
    if labels or not all(is_run(path) and not label_files(path) for path in scored):
        results = load_results(scored, scheme=scheme, labels=labels)
        runs = {source.name: source.run for source in results.sources if source.run}
        folders = list(map(_home, results.sources))
    else:
        runs = dict(zip(short_names(scored), map(Run, scored), strict=True))
        folders = scored
    homes = folders or paths
    home = homes[0] if len(homes) == 1 else Path()
    folder = home if home.is_dir() else home.parent
    probes = dict(zip(short_names(probed), map(load_probes, probed), strict=True))
    evaluations = _evaluations(geneval)
    names = short_names(folders) or [*evaluations, *probes]
    return Inputs(results, runs, evaluations, probes, names, folder)


def _home(source: Source) -> Path:
    """A table inside a run stands for that run."""
    inside = source.run and source.path.resolve().is_relative_to(source.folder.resolve())
    return source.folder if inside else source.path


def _evaluations(paths: Sequence[Path]) -> dict[str, Evaluation]:
    files = list({path.resolve(): path for path in paths}.values())
    names = short_names([file.parent if file.name == RESULTS_NAME else file for file in files])
    return dict(zip(names, map(load_evaluation, files), strict=True))
