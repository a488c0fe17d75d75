"""results.jsonl: the official scorer's seven keys in each row, and in ours an eighth, `fairbench`.

That key says how the row was scored. It travels in every row, not in a second file, so that a
copy or a concatenation of results still names its detector, and still owns up to a miniature.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from fairbench.errors import InputError, first_line
from fairbench.geneval.layout import prompt_folders
from fairbench.prompts.geneval import TASKS, Coverage, guess_coverage, identity
from fairbench.store.files import write_atomic
from fairbench.store.manifest import check_version
from fairbench.store.text import read_json_lines

FORMAT = 1
RESULTS_NAME = "results.jsonl"


@dataclass(frozen=True)
class Result:
    """One image. `details` gives each class's objects as [left, top, right, bottom, score]."""

    filename: str
    tag: str
    prompt: str
    correct: bool
    reason: str
    metadata: Mapping[str, Any] = field(hash=False)
    details: Mapping[str, Sequence[Sequence[float]]] = field(hash=False)
    sha256: str = ""

    @property
    def case(self) -> str:
        """Equal for the images of one prompt."""
        return identity(self.metadata)


@dataclass(frozen=True)
class Scorer:
    """The models that decide the verdicts. `miniature` is true if either is one."""

    detector: str
    detector_revision: str
    color_model: str
    color_revision: str
    miniature: bool


@dataclass(frozen=True)
class Evaluation:
    """A results file. `scorer` is None if another tool wrote it.

    `unreadable` counts the image files that could not be opened, and so have no row.
    """

    path: Path
    rows: tuple[Result, ...]
    coverage: Coverage
    scorer: Scorer | None = None
    miniature_images: bool = False
    unreadable: int = 0

    @property
    def name(self) -> str:
        folder = self.path.resolve().parent.name
        return folder if self.path.name == RESULTS_NAME else f"{folder}/{self.path.stem}"

    @property
    def miniature(self) -> bool:
        return self.miniature_images or (self.scorer is not None and self.scorer.miniature)

    def image(self, row: Result) -> Path | None:
        """The row's image if it lies under the results' folder, wherever that was at scoring."""
        name = PurePosixPath(row.filename.replace("\\", "/"))
        # The official scorer stores the path as it was typed, of which the end is 0/samples/0.png.
        for tail in (name, *(PurePosixPath(*name.parts[-parts:]) for parts in (4, 3))):
            path = self.path.parent / tail
            if not tail.is_absolute() and ".." not in tail.parts and path.is_file():
                return path
        return None


def is_geneval(path: Path) -> bool:
    """Whether this is a results file, or a folder in GenEval's layout, scored or not."""
    if path.is_dir():
        return is_geneval(path / RESULTS_NAME) or any(
            (folder / "metadata.jsonl").exists() for folder in prompt_folders(path)
        )
    if path.suffix != ".jsonl" or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.readline(2**16).replace(b"\0", b"")
    return b'"tag"' in start and b'"correct"' in start


def load_evaluation(path: Path) -> Evaluation:
    """Read our results or the official scorer's, from the file or from its folder."""
    if path.is_dir():
        path = path / RESULTS_NAME
        if not path.exists():
            raise InputError(
                f"{path.parent} has no {RESULTS_NAME}.\n"
                "Score it first, with: fairbench geneval --eval-only --output-dir FOLDER"
            )
    lines = read_json_lines(path)
    if not lines:
        raise InputError(f"{path} is empty. Score the images again.")
    rows = tuple(parse_result(row, where) for where, row in lines)
    _refuse_repeats(rows, [where for where, _ in lines])
    evaluation = _provenance(path, *lines[0])
    for where, row in lines[1:]:
        other = _provenance(path, where, row)
        if _making(other) != _making(evaluation):
            raise InputError(
                f"{where}: this row has another scorer or prompt set than the first row.\n"
                "Their scores cannot be averaged: keep them in separate files."
            )
    if evaluation is None:
        return Evaluation(path, rows, guess_coverage(row.metadata for row in rows))
    return replace(evaluation, rows=rows)


def write_evaluation(evaluation: Evaluation) -> None:
    assert evaluation.scorer is not None
    provenance = {
        "format": FORMAT,
        "scorer": asdict(evaluation.scorer),
        "prompts": asdict(evaluation.coverage),
        "miniature_images": evaluation.miniature_images,
        "unreadable": evaluation.unreadable,
    }
    lines = [json.dumps(result_row(row, provenance)) + "\n" for row in evaluation.rows]
    write_atomic(evaluation.path, "".join(lines))


def result_row(result: Result, provenance: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "filename": result.filename,
        "tag": result.tag,
        "prompt": result.prompt,
        "correct": result.correct,
        "reason": result.reason,
        "metadata": json.dumps(result.metadata),
        "details": json.dumps(result.details),
        "fairbench": {**provenance, "sha256": result.sha256},
    }


def parse_result(row: Any, where: str) -> Result:
    try:
        if row["correct"] not in (True, False):
            raise ValueError("'correct' is neither true nor false")
        if row["tag"] not in TASKS:
            raise ValueError(f"'tag' is none of {', '.join(TASKS)}")
        metadata = _embedded(row["metadata"])
        details = {
            name: [_scored_box(box) for box in boxes]
            for name, boxes in _embedded(row.get("details") or {}).items()
        }
        return Result(
            filename=str(row.get("filename") or ""),
            tag=row["tag"],
            prompt=str(row.get("prompt") or metadata.get("prompt", "")),
            correct=bool(row["correct"]),
            reason=str(row.get("reason") or ""),
            metadata=metadata,
            details=details,
            sha256=row.get("fairbench", {}).get("sha256", ""),
        )
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(
            f"{where}: not a row of GenEval results ({cause}).\n"
            "Name the results.jsonl that a scorer wrote, or score the images again."
        ) from error


def _embedded(value: Any) -> dict[str, Any]:
    parsed = json.loads(value) if isinstance(value, str) else value
    if not isinstance(parsed, dict):
        raise ValueError("'metadata' and 'details' must each hold a JSON object")
    return parsed


def _scored_box(box: Any) -> list[float]:
    left, top, right, bottom, score = map(float, box)
    return [left, top, right, bottom, score]


def _refuse_repeats(rows: Sequence[Result], places: Sequence[str]) -> None:
    seen: dict[tuple[str, str], str] = {}
    for row, where in zip(rows, places, strict=True):
        if row.filename and (first := seen.setdefault((row.filename, row.case), where)) != where:
            raise InputError(
                f"{where}: {row.filename} was already scored at {first}.\n"
                "It would count twice: delete one of the rows."
            )


def _provenance(path: Path, where: str, row: Mapping[str, Any]) -> Evaluation | None:
    """What the row's `fairbench` key says, as an evaluation with no rows."""
    if (stored := row.get("fairbench")) is None:
        return None
    check_version(stored, FORMAT, path)
    try:
        prompts = stored["prompts"]
        tasks = {task: int(count) for task, count in prompts["tasks"].items()}
        coverage = Coverage(str(prompts["name"]), tasks, int(prompts["images_per_prompt"]))
        flags = bool(stored["miniature_images"]), int(stored["unreadable"])
        return Evaluation(path, (), coverage, Scorer(**stored["scorer"]), *flags)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{where}: the 'fairbench' key is damaged. Delete the file and score the images again."
        ) from error


def _making(evaluation: Evaluation | None) -> tuple[Any, ...]:
    if evaluation is None:
        return ()
    return evaluation.scorer, evaluation.coverage.name, evaluation.miniature_images
