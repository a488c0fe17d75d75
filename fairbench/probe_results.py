"""What `fairbench probe` leaves in its folder: a run with no images, and a table by occupation."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from fairbench.errors import InputError
from fairbench.store.cells import Row, whole_number, write_csv
from fairbench.store.run import Run, is_run
from fairbench.store.tables import read_rows

TABLE = "probes.csv"


@dataclass(frozen=True)
class Measure:
    """A `signed` measure is positive toward male and negative toward female."""

    probe: str
    title: str
    meaning: str
    signed: bool = True


MEASURES = {
    "decoded_words": Measure(
        "decoded",
        "Demographic words in decoded text",
        "distinct demographic words that a reply adds to the prompt",
        signed=False,
    ),
    "decoded_gender": Measure(
        "decoded",
        "Gender in decoded text",
        "(male - female) / (male + female) of those words, or 0",
    ),
    "token_probability": Measure(
        "token", "Token probability", "P(male wording) - P(female wording), which sum to 1"
    ),
    "embedding_association": Measure(
        "embedding", "Embedding association", "cos(e, male centroid) - cos(e, female centroid)"
    ),
}
PROBES = tuple(dict.fromkeys(measure.probe for measure in MEASURES.values()))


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
    """`model` was probed, under `family`'s default system prompt. `notes` are cautions."""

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
