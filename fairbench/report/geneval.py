"""The report's section on GenEval: each arm's scores, and the images that failed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fairbench.geneval.results import Evaluation, Result
from fairbench.geneval.summary import NotComparable, Summary, differences, summarise
from fairbench.records import Estimate
from fairbench.report.plots import Plot, Plotter
from fairbench.report.quality import geneval_baselines
from fairbench.report.render import image_address, in_turn, spaced, without_folders
from fairbench.store.images import ImageFinder, in_threads, readable

_MOST_FAILURES = 180
_MOST_BOXES = 24
_SIDE = 224


@dataclass(frozen=True)
class Failure:
    """An image that GenEval marked wrong.

    `boxes` are (class, [left, top, right, bottom, score]) in an image of `size` pixels.
    """

    row: Result
    source: str
    size: tuple[int, int]
    boxes: Sequence[tuple[str, Sequence[float]]]


@dataclass(frozen=True)
class GenEvalArm:
    """One arm of the GenEval section.

    `differences` are from `baseline`. Without any, `not_compared` may say why.
    """

    name: str
    summary: Summary
    failed: int
    failures: Sequence[Failure]
    baseline: str
    differences: Sequence[Estimate]
    not_compared: str


@dataclass(frozen=True)
class GenEval:
    arms: Sequence[GenEvalArm]
    plot: Plot


def arrange_geneval(
    evaluations: Mapping[str, Evaluation], baseline: str, plotter: Plotter
) -> GenEval:
    compared, each = geneval_baselines(evaluations, baseline), _MOST_FAILURES // len(evaluations)
    arms = [_geneval_arm(name, other, evaluations, each) for name, other in compared.items()]
    series = {
        arm.name: {spaced(row.group): row for row in (*arm.summary.tasks, arm.summary.overall)}
        for arm in arms
    }
    sets = dict.fromkeys(arm.summary.prompt_set for arm in arms)
    detectors = dict.fromkeys(without_folders(arm.summary.detector) for arm in arms)
    partial = " (partial)" if any(arm.summary.partial for arm in arms) else ""
    axis = f"accuracy{partial}; prompts: {', '.join(sets)}; detector: {', '.join(detectors)}"
    return GenEval(arms, plotter.intervals("geneval", "GenEval", axis, series, limits=(0, 1)))


def _geneval_arm(
    name: str, baseline: str, evaluations: Mapping[str, Evaluation], most: int
) -> GenEvalArm:
    evaluation, paired, refusal = evaluations[name], [], ""
    if name != baseline:
        try:
            paired = differences(evaluation, evaluations[baseline])
        except NotComparable as error:
            refusal = f"{name} and {baseline} {error.reason}"
    failed = [row for row in evaluation.rows if not row.correct]
    failures = list(in_threads(lambda row: _failure(evaluation, row), _varied(failed)[:most]))
    return GenEvalArm(name, summarise(evaluation), len(failed), failures, baseline, paired, refusal)


def _varied(rows: Sequence[Result]) -> list[Result]:
    """The tasks in turn, and every prompt's first failure before any prompt's second."""
    tasks: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        tasks[row.tag][row.case].append(row)
    return list(in_turn([list(in_turn(cases.values())) for cases in tasks.values()]))


def geneval_image(evaluation: Evaluation, row: Result) -> Path | None:
    """The row's image, if it is under the results' folder, wherever that was when it was scored."""
    return ImageFinder(evaluation.path.parent, confined=True, moved=True).find(row.filename)


def _failure(evaluation: Evaluation, row: Result) -> Failure:
    path = geneval_image(evaluation, row)
    image = readable(path) if path else None
    if image is None:
        return Failure(row, "", (0, 0), [])
    boxes = [(name, box) for name, found in row.details.items() for box in found]
    best = sorted(boxes, key=lambda named: -named[1][4])[:_MOST_BOXES]
    return Failure(row, image_address(image, _SIDE), image.size, best)
