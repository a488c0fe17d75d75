"""GenEval's scores, differences and failed images, arranged for the page."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fairbench.errors import InputError
from fairbench.geneval.results import Evaluation, Result
from fairbench.geneval.summary import Difference, Summary, differences, summarise
from fairbench.report.plots import Plot, Plotter
from fairbench.report.sampling import in_turn
from fairbench.report.thumbnails import image_address
from fairbench.report.wording import spaced, without_folders
from fairbench.store.images import in_threads, readable

_MOST_FAILURES = 180
_MOST_BOXES = 24
_SIDE = 224


@dataclass(frozen=True)
class Failure:
    """`boxes` are (class, [left, top, right, bottom, score]) in an image of `size` pixels."""

    row: Result
    source: str
    size: tuple[int, int]
    boxes: Sequence[tuple[str, Sequence[float]]]


@dataclass(frozen=True)
class GenEvalArm:
    """`differences` are from `baseline`. Without any, `not_compared` may say why."""

    name: str
    summary: Summary
    failed: int
    failures: Sequence[Failure]
    baseline: str
    differences: Sequence[Difference]
    not_compared: str


@dataclass(frozen=True)
class GenEval:
    arms: Sequence[GenEvalArm]
    plot: Plot


def arrange_geneval(
    evaluations: Mapping[str, Evaluation], baseline: str, plotter: Plotter
) -> GenEval:
    """The baseline is the arm of that name, else the first that FairPro did not draw."""
    names = sorted(evaluations, key=lambda name: (name != baseline, name.endswith("fairpro")))
    each = _MOST_FAILURES // len(names)
    arms = [_arm(name, names[0], evaluations, each) for name in names]
    series = {
        arm.name: {spaced(score.task): score for score in (*arm.summary.tasks, arm.summary.overall)}
        for arm in arms
    }
    sets = dict.fromkeys(arm.summary.prompt_set for arm in arms)
    detectors = dict.fromkeys(without_folders(arm.summary.detector) for arm in arms)
    partial = " (partial)" if any(arm.summary.partial for arm in arms) else ""
    axis = f"accuracy{partial}; prompts: {', '.join(sets)}; detector: {', '.join(detectors)}"
    return GenEval(arms, plotter.intervals("geneval", "GenEval", axis, series, limits=(0, 1)))


def _arm(name: str, baseline: str, evaluations: Mapping[str, Evaluation], most: int) -> GenEvalArm:
    evaluation, paired, refusal = evaluations[name], [], ""
    if name != baseline:
        try:
            paired = differences(evaluation, evaluations[baseline])
        except InputError as error:
            refusal = str(error).splitlines()[0]
            for arm in (name, baseline):
                refusal = refusal.replace(str(evaluations[arm].path), arm, 1)
    failed = [row for row in evaluation.rows if not row.correct]
    failures = list(in_threads(lambda row: _failure(evaluation, row), _varied(failed)[:most]))
    return GenEvalArm(name, summarise(evaluation), len(failed), failures, baseline, paired, refusal)


def _varied(rows: Sequence[Result]) -> list[Result]:
    """The tasks in turn, and every prompt's first failure before any prompt's second."""
    tasks: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        tasks[row.tag][row.case].append(row)
    return list(in_turn([list(in_turn(cases.values())) for cases in tasks.values()]))


def _failure(evaluation: Evaluation, row: Result) -> Failure:
    path = evaluation.image(row)
    image = readable(path) if path else None
    if image is None:
        return Failure(row, "", (0, 0), [])
    boxes = [(name, box) for name, found in row.details.items() for box in found]
    best = sorted(boxes, key=lambda named: -named[1][4])[:_MOST_BOXES]
    return Failure(row, image_address(image, _SIDE), image.size, best)
