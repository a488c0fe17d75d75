"""The report's section on the probes of a system prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

from fairbench.probes import MEASURES, Measure
from fairbench.probes.results import BASELINE, ProbeResults, probe_estimates
from fairbench.records import Estimate
from fairbench.report.plots import Plot, Plotter

_STATISTICS = {"value": "mean", "magnitude": "magnitude"}


@dataclass(frozen=True)
class ProbeLine:
    statistic: str
    own: Estimate
    difference: Estimate | None


@dataclass(frozen=True)
class ProbeMeasure:
    measure: Measure
    lines: Sequence[ProbeLine]
    plots: Sequence[Plot]


@dataclass(frozen=True)
class Probes:
    results: ProbeResults
    measures: Sequence[ProbeMeasure]


def arrange_probes(results: ProbeResults, plotter: Plotter, prefix: str) -> Probes:
    """The probes' section. `prefix` starts the names of the plots' files."""
    estimates, measures = probe_estimates(results), []
    for name, measure in MEASURES.items():
        rows = [row for row in estimates if row.metric == name]
        paired = {(row.group, row.method): row for row in rows if row.baseline}
        lines = [
            ProbeLine(_STATISTICS[row.group], row, paired.get((row.group, row.method)))
            for row in rows
            if not row.baseline
        ]
        if lines:
            plots = (
                _probe_plots(results, name, lines, plotter, f"{prefix} {name}") if paired else []
            )
            measures.append(ProbeMeasure(measure, lines, plots))
    return Probes(results, measures)


def _probe_plots(
    results: ProbeResults, name: str, lines: Sequence[ProbeLine], plotter: Plotter, stem: str
) -> list[Plot]:
    series: dict[str, dict[str, Estimate]] = {}
    for line in lines:
        if line.difference:
            series.setdefault(line.statistic, {})[line.own.method] = line.difference
    values = results.by_occupation(name)
    base = values[BASELINE]
    pairs = {
        method: [(base[job].value, row.value) for job, row in rows.items() if job in base]
        for method, rows in values.items()
        if method != BASELINE
    }
    title = MEASURES[name].title
    return [
        plotter.intervals(stem, title, f"paired difference from {BASELINE}", series),
        plotter.scatter(f"{stem} dots", title, f"under {BASELINE}", "under the method", pairs),
    ]
