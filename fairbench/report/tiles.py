"""Joining each image with its text and its labels, for the gallery."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from fairbench.records import Key, Label, Prompt, Request
from fairbench.report.gallery import Tile
from fairbench.report.inputs import Inputs
from fairbench.report.wording import spaced
from fairbench.stats.results import Arm
from fairbench.stats.sources import Source
from fairbench.store.run import Run

_BLANKS = {"safety_checker": "safety checker", "nan": "blank", "constant": "blank"}


def find_tiles(inputs: Inputs) -> list[Tile]:
    arms = inputs.results.arms if inputs.results else {}
    tiles: list[Tile] = []
    for name, run in inputs.runs.items():
        labels: dict[Key, list[Label]] = defaultdict(list)
        for arm in arms.values():
            for label in arm.labels if arm.source.run is run else ():
                labels[label.method, label.prompt, label.seed or 0].append(label)
        requests = sorted(run.requests.values(), key=lambda request: request.method != "default")
        tiles += [_run_tile(run, r, inputs.arm(name, r.method), labels[r.key]) for r in requests]
    for arm in arms.values():
        if not arm.source.run:
            tiles += _table_tiles(arm)
    return tiles


def _run_tile(run: Run, request: Request, arm: str, labels: Sequence[Label]) -> Tile:
    sample = run.samples.get(request.key)
    blank = _BLANKS.get(sample.blank, "") if sample else ""
    return Tile(
        arm=arm,
        prompt=request.prompt,
        seed=request.seed,
        path=run.folder / sample.image if sample and run.has_image(request.key) else None,
        labels=_lines(labels),
        status=blank or ("" if request.status == "ok" else request.status),
        system="(none at all)" if request.system_prompt == "" else request.system_prompt or "",
        text="" if request.text == request.prompt.text else request.text,
    )


def _table_tiles(arm: Arm) -> Iterator[Tile]:
    images: Mapping[tuple[str, int | None, str], list[Label]] = defaultdict(list)
    for label in arm.labels:
        images[label.prompt, label.seed, label.image].append(label)
    for (text, seed, image), labels in images.items():
        stated = {label.attribute: label.stated for label in labels}
        prompt = Prompt(text, level=labels[0].level, stated=stated, variant=labels[0].variant)
        yield Tile(arm.name, prompt, seed, _file(arm.source, image), _lines(labels))


def _file(source: Source, image: str) -> Path | None:
    """Someone else's table must not pull pictures from elsewhere on the disk into the page."""
    name = PurePosixPath(image)
    if not source.judge and (name.is_absolute() or ".." in name.parts):
        return None
    for folder in (source.folder, source.folder / "images"):
        try:
            if (folder / name).is_file():
                return folder / name
        except OSError:
            break  # The cell is not a possible file name.
    return None


def _lines(labels: Sequence[Label]) -> tuple[str, ...]:
    def line(label: Label) -> str:
        person = f" of person {label.person_index + 1}" if label.person_index else ""
        return spaced(f"{label.attribute}{person}: {label.label}")

    return tuple(map(line, sorted(labels, key=lambda label: label.person_index)))
