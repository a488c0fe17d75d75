"""The probes' estimates for the terminal and as CSV."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path

from fairbench.console import MINIATURE_WARNING
from fairbench.probe_results import MEASURES, ProbeResults
from fairbench.stats.layout import NOTHING, Table, terminal
from fairbench.stats.probes import ProbeEstimate
from fairbench.store.cells import write_csv


def write_probe_estimates(folder: Path, estimates: Sequence[ProbeEstimate]) -> None:
    columns = [field.name for field in fields(ProbeEstimate)]
    write_csv(folder / "probe_estimates.csv", columns, map(asdict, estimates))


def probes_text(results: ProbeResults, estimates: Sequence[ProbeEstimate]) -> str:
    measures = dict.fromkeys(estimate.measure for estimate in estimates)
    tables = [_table(name, [e for e in estimates if e.measure == name]) for name in measures]
    footnotes = [
        f"Model: {results.model}. The default system prompt is that of {results.family}.",
        "Brackets are 95% intervals over occupations. Signed values are positive toward male.",
        *results.notes,
        *([MINIATURE_WARNING] if results.miniature else []),
    ]
    return "\n\n".join([*map(terminal, tables), "\n".join(footnotes)])


def _table(name: str, estimates: Sequence[ProbeEstimate]) -> Table:
    measure = MEASURES[name]
    rows: dict[str, list[str]] = {}
    for estimate in sorted(estimates, key=lambda estimate: estimate.baseline is not None):
        arm = " - ".join(filter(None, [estimate.method, estimate.baseline]))
        rows.setdefault(arm, [arm, str(estimate.occupations)]).append(_cell(estimate))
    columns = ["signed", "magnitude"] if measure.signed else ["mean"]
    title = f"{measure.title}: {measure.meaning}"
    return Table(title, ["system prompt", "occupations", *columns], list(rows.values()))


def _cell(estimate: ProbeEstimate) -> str:
    if estimate.value is None:
        return NOTHING
    if estimate.low is None:
        return f"{estimate.value:+.4f}"
    return f"{estimate.value:+.4f} [{estimate.low:+.4f}, {estimate.high:+.4f}]"
