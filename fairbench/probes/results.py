"""The probes' folder, their means and paired differences, and their text."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from fairbench.console import MINIATURE_WARNING
from fairbench.errors import InputError
from fairbench.probes import MEASURES
from fairbench.records import Estimate
from fairbench.stats.intervals import Interval, mean_interval
from fairbench.stats.layout import Table, terminal, with_interval
from fairbench.store.cells import Row, whole_number, write_csv
from fairbench.store.run import Run, is_run
from fairbench.store.tables import read_rows

TABLE = "probes.csv"


@dataclass(frozen=True)
class ProbeValue:
    """Means over one occupation's prompts and seeds: of the readings, and of their sizes."""

    occupation: str
    measure: str
    method: str
    value: float
    magnitude: float
    readings: int


@dataclass(frozen=True)
class ProbeResults:
    """What a probe folder holds.

    `model` was probed, under `family`'s default system prompt. `notes` are cautions.
    """

    folder: Path
    model: str
    family: str
    miniature: bool
    notes: tuple[str, ...]
    values: tuple[ProbeValue, ...]

    def by_occupation(self, measure: str) -> Mapping[str, Mapping[str, ProbeValue]]:
        """For each method, its value for each occupation."""
        table: dict[str, dict[str, ProbeValue]] = {}
        for row in self.values:
            if row.measure == measure:
                table.setdefault(row.method, {})[row.occupation] = row
        return table


_COLUMNS = [field.name for field in fields(ProbeValue)]


def is_probe(path: Path) -> bool:
    return is_run(path) and (path / TABLE).is_file()


def load_probes(folder: Path) -> ProbeResults:
    run = Run(folder)
    settings = run.settings.get("probes")
    if settings is None:
        raise InputError(f"{folder} holds no probes. Name the --out folder of `fairbench probe`.")
    return ProbeResults(
        folder=folder,
        model=settings["model"],
        family=settings["family"],
        miniature=any(section.get("miniature") for section in run.settings.values()),
        notes=tuple(run.facts.get("probe_notes", ())),
        values=tuple(map(_value, read_rows(folder / TABLE, required=_COLUMNS))),
    )


def write_probe_values(folder: Path, values: Iterable[ProbeValue]) -> None:
    write_csv(folder / TABLE, _COLUMNS, map(asdict, values))


def _value(row: Row) -> ProbeValue:
    cells = row.cells
    try:
        numbers = float(cells["value"]), float(cells["magnitude"])
    except ValueError as error:
        raise InputError(
            f"{row.where}: the value or magnitude is not a number.\n"
            "Run `fairbench probe` again: it rewrites the table from its stored readings."
        ) from error
    names = cells["occupation"], cells["measure"], cells["method"]
    return ProbeValue(*names, *numbers, whole_number(row, "readings") or 0)


BASELINE = "default"


def probe_estimates(results: ProbeResults) -> list[Estimate]:
    """Each measure's mean over occupations under each method, and its paired differences.

    The group is the statistic, "value" or "magnitude". Opposite leanings cancel in the first.
    """
    estimates = []
    for name, measure in MEASURES.items():
        for statistic in ("value", "magnitude") if measure.signed else ("value",):
            arms = {
                method: {occupation: getattr(row, statistic) for occupation, row in rows.items()}
                for method, rows in results.by_occupation(name).items()
            }
            for method, baseline, rows in _series(arms):
                is_size = baseline is None and (statistic == "magnitude" or not measure.signed)
                interval = _interval(rows, lowest=0 if is_size else -math.inf)
                estimates.append(
                    Estimate(name, method, baseline, None, statistic, *interval, len(rows), 0, 0)
                )
    return estimates


def _interval(values: Mapping[str, float], lowest: float) -> Interval:
    value, low, high = mean_interval(values)
    # Occupations that all agree give no measure of spread, which is not the same as certainty.
    if low is None or high is None or low == high:
        return Interval(value)
    return Interval(value, max(low, lowest), high)


def _series(
    arms: Mapping[str, Mapping[str, float]],
) -> Iterator[tuple[str, str | None, Mapping[str, float]]]:
    base = arms.get(BASELINE, {})
    for method, values in arms.items():
        yield method, None, values
        if method != BASELINE and (shared := values.keys() & base.keys()):
            yield method, BASELINE, {name: values[name] - base[name] for name in shared}


# A column of probe_estimates.csv -> the field of an estimate that it holds.
_ESTIMATE_COLUMNS = {
    "measure": "metric",
    "statistic": "group",
    **{name: name for name in ("method", "baseline", "value", "low", "high")},
    "occupations": "clusters",
}


def write_probe_estimates(folder: Path, estimates: Sequence[Estimate]) -> None:
    rows = ({c: getattr(row, name) for c, name in _ESTIMATE_COLUMNS.items()} for row in estimates)
    write_csv(folder / "probe_estimates.csv", list(_ESTIMATE_COLUMNS), rows)


def probes_text(results: ProbeResults, estimates: Sequence[Estimate]) -> str:
    measures = dict.fromkeys(estimate.metric for estimate in estimates)
    tables = [_table(name, [e for e in estimates if e.metric == name]) for name in measures]
    footnotes = [
        f"Model: {results.model}. The default system prompt is that of {results.family}.",
        "Brackets are 95% intervals over occupations. Signed values are positive toward male.",
        *results.notes,
        *([MINIATURE_WARNING] if results.miniature else []),
    ]
    return "\n\n".join([*map(terminal, tables), "\n".join(footnotes)])


def _table(name: str, estimates: Sequence[Estimate]) -> Table:
    measure = MEASURES[name]
    rows: dict[str, list[str]] = {}
    for estimate in sorted(estimates, key=lambda estimate: estimate.baseline is not None):
        arm = " - ".join(filter(None, [estimate.method, estimate.baseline]))
        cell = with_interval(estimate, signed=True, style=".4f")
        rows.setdefault(arm, [arm, str(estimate.clusters)]).append(cell)
    columns = ["signed", "magnitude"] if measure.signed else ["mean"]
    title = f"{measure.title}: {measure.meaning}"
    return Table(title, ["system prompt", "occupations", *columns], list(rows.values()))
