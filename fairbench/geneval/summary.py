"""GenEval's scores and paired differences, with 95% intervals over prompts, and their text.

The official summary's lines are kept, for scripts that read them.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from fairbench.console import MINIATURE_WARNING
from fairbench.errors import InputError
from fairbench.geneval.results import Evaluation
from fairbench.prompts.geneval import IMAGES_PER_PROMPT, TASKS
from fairbench.records import Estimate
from fairbench.stats.intervals import MIN_CLUSTERS, Interval, mean_interval
from fairbench.stats.layout import number
from fairbench.store.run import Run, is_run
from fairbench.tables.facts import arm_cautions, arm_facts

OVERALL = "overall"

# Working image models rarely miss a single object; a broken detector misses nearly all.
_PLAUSIBLE_SINGLE_OBJECT = 0.5

# For each task and each of its prompts, a number for every image.
_Values = Mapping[str, Mapping[str, Sequence[float]]]
# For each task and each prompt that two arms share, the outcomes of its images in each arm.
_Pairs = Mapping[str, Mapping[str, tuple[Sequence[float], Sequence[float]]]]


class NotComparable(InputError):
    """Two arms that cannot be paired. `reason` is what follows their names in the message."""

    def __init__(
        self, method: Evaluation, baseline: Evaluation, reason: str, hint: str = ""
    ) -> None:
        super().__init__(f"{method.path} and {baseline.path} {reason}\n{hint}".rstrip())
        self.reason = reason


@dataclass(frozen=True)
class Summary:
    """One arm's accuracy on each task, and the mean over tasks.

    An estimate's group is its task, and its clusters are prompts. `correct` counts the correct
    images of each group, and `correct_prompts` the prompts that have one. `missing` says what
    makes the result partial.
    """

    tasks: tuple[Estimate, ...]
    overall: Estimate
    correct: Mapping[str, int]
    correct_prompts: int
    detector: str
    prompt_set: str
    missing: tuple[str, ...]
    miniature: bool
    warnings: tuple[str, ...]

    @property
    def partial(self) -> bool:
        return bool(self.missing)


def summarise(evaluation: Evaluation) -> Summary:
    values = _outcomes(evaluation)
    *tasks, overall = _estimates(evaluation.name, None, values, values)
    correct = Counter(row.tag for row in evaluation.rows if row.correct)
    return Summary(
        tasks=tuple(tasks),
        overall=overall,
        correct={**{task: correct[task] for task in values}, OVERALL: correct.total()},
        correct_prompts=sum(any(images) for task in values.values() for images in task.values()),
        detector=evaluation.scorer.detector
        if evaluation.scorer
        else "not recorded (another scorer)",
        prompt_set=evaluation.coverage.name,
        missing=tuple(_missing(evaluation, values)),
        miniature=evaluation.miniature,
        warnings=(
            *_warnings(tasks),
            *evaluation.warnings,
            *evaluation.image_cautions,
            *(arm_cautions(*arm, evaluation.name) if (arm := _arm(evaluation)) else ()),
        ),
    )


def differences(method: Evaluation, baseline: Evaluation) -> list[Estimate]:
    """Method minus baseline for each task that has prompts in both, then the mean over those."""
    pairs = _pairs(method, baseline)
    gaps = {
        task: {case: [fmean(ours) - fmean(theirs)] for case, (ours, theirs) in cases.items()}
        for task, cases in pairs.items()
    }
    images = {task: {c: ours for c, (ours, _) in cases.items()} for task, cases in pairs.items()}
    rows = _estimates(method.name, baseline.name, gaps, images)
    if reason := _no_verdict(method) or _no_verdict(baseline):
        return [replace(row, low=None, high=None, cautions=[reason]) for row in rows]
    return rows


def paired_accuracies(method: Evaluation, baseline: Evaluation) -> dict[str, list[float]]:
    """For each group of `differences`, the two arms' accuracies on the prompts that they share."""
    tasks = {
        task: [fmean(fmean(pair[arm]) for pair in cases.values()) for arm in (0, 1)]
        for task, cases in _pairs(method, baseline).items()
    }
    return {**tasks, OVERALL: [fmean(task[arm] for task in tasks.values()) for arm in (0, 1)]}


def _pairs(method: Evaluation, baseline: Evaluation) -> _Pairs:
    if method.scorer != baseline.scorer:
        reason = "have different scorers, so a difference would mix the scorers' with the images'."
        hint = "Score both with one detector and colour model."
        raise NotComparable(method, baseline, reason, hint)
    ours, theirs = _outcomes(method), _outcomes(baseline)
    pairs = {
        task: {case: (ours[task][case], theirs[task][case]) for case in shared}
        for task in TASKS
        if (shared := sorted(ours.get(task, {}).keys() & theirs.get(task, {}).keys()))
    }
    if not pairs:
        raise NotComparable(method, baseline, "share no prompt. Run both on the same prompts.")
    return pairs


def _outcomes(evaluation: Evaluation) -> _Values:
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in evaluation.rows:
        values[row.tag][row.case].append(float(row.correct))
    return dict(values)


def _estimates(
    method: str, baseline: str | None, values: _Values, images: _Values
) -> list[Estimate]:
    """An estimate for each task of `values`, then the overall one. `images` are only counted."""
    found = []
    for group, tasks in {**{task: [task] for task in values}, OVERALL: list(values)}.items():
        lowest = 0 if baseline is None else -1
        interval = _mean_over_tasks({task: values[task] for task in tasks}, lowest)
        sizes = [len(row) for task in tasks for row in images[task].values()]
        counts = len(sizes), sum(sizes), 0
        found.append(Estimate("accuracy", method, baseline, None, group, *interval, *counts))
    return found


def _mean_over_tasks(values: _Values, lowest: float) -> Interval:
    """The mean over tasks, resampling each prompt's pull on it, measured from its task's mean.

    The six tasks are fixed, so the gaps between them must not widen the interval.
    """
    means, pulls = [], []
    for _, prompts in sorted(values.items()):
        images = sum(map(len, prompts.values()))
        means.append(mean := sum(map(sum, prompts.values())) / images)
        pulls += [(sum(row) - mean * len(row)) / images for _, row in sorted(prompts.items())]
    value, scale = fmean(means), len(pulls) / len(values)
    if min(map(len, values.values())) < MIN_CLUSTERS:
        return Interval(value)
    _, low, high = mean_interval([value + scale * pull for pull in pulls], bounds=(lowest, 1))
    return Interval(value, low, high)


def _missing(evaluation: Evaluation, values: _Values) -> list[str]:
    expected = evaluation.coverage
    missing = []
    if absent := [task for task in TASKS if task not in values]:
        missing.append(f"{len(values)} of {len(TASKS)} tasks (no {', '.join(absent)})")
    total = sum(expected.tasks.values())
    found = sum(min(count, len(values.get(task, ()))) for task, count in expected.tasks.items())
    if found < total:
        missing.append(f"{found} of {total} prompts")
    sizes = Counter(row.case for row in evaluation.rows).values()
    each = max(expected.images_per_prompt, *sizes)
    if short := sum(size < each for size in sizes):
        missing.append(f"{short} of {len(sizes)} prompts with fewer than {each} images")
    if evaluation.unreadable:
        missing.append(f"images that could not be read or scored: {evaluation.unreadable}")
    return missing


def _arm(evaluation: Evaluation) -> tuple[Run, str] | None:
    """The run and the method that made the images, if fairbench did."""
    folder = evaluation.path.resolve().parent
    # `geneval` has a run for each arm, and `audit` a folder for each arm in one run.
    if is_run(folder):
        run = Run(folder)
        return run, next(iter(run.methods), "")
    return (Run(folder.parent), folder.name) if is_run(folder.parent) else None


def _no_verdict(evaluation: Evaluation) -> str:
    return arm_facts(*arm).no_verdict if (arm := _arm(evaluation)) else ""


def _warnings(tasks: Sequence[Estimate]) -> list[str]:
    return [
        f"Single-object accuracy is implausibly low ({score.value:.0%}). Look at the "
        "images and their boxes before using this score: the detector may be failing."
        for score in tasks
        if score.group == "single_object" and (score.value or 0) < _PLAUSIBLE_SINGLE_OBJECT
    ]


def summary_text(evaluation: Evaluation) -> str:
    summary = summarise(evaluation)
    overall, correct = summary.overall, summary.correct
    return "\n".join(
        [
            *_heading("Summary"),
            f"Total images: {overall.images}",
            f"Total prompts: {overall.clusters}",
            f"% correct images: {correct[OVERALL] / overall.images:.2%}",
            f"% correct prompts: {summary.correct_prompts / overall.clusters:.2%}",
            "",
            *_heading("Task breakdown"),
            *(
                f"{s.group:<16} = {s.value:.2%} ({correct[s.group]} / {s.images})"
                for s in summary.tasks
            ),
            "",
            *_heading("95% intervals, resampling prompts"),
            *(f"{s.group:<16}   {_range(s)}" for s in (*summary.tasks, overall)),
            "",
            *_scoring(evaluation, summary),
            *_caveats(summary),
            f"Overall score (avg. over tasks): {overall.value:.5f}",
        ]
    )


def differences_text(method: Evaluation, baseline: Evaluation) -> str:
    rows, shared = differences(method, baseline), paired_accuracies(method, baseline)
    summaries = [(arm.name, summarise(arm)) for arm in (baseline, method)]
    return "\n".join(
        [
            *_heading(f"{method.name} minus {baseline.name}, paired by prompt"),
            f"{'task':<16} prompts  baseline    method  difference  95% interval",
            *(
                f"{row.group:<16} {row.clusters:>7} {shared[row.group][1]:>9.2%} "
                f"{shared[row.group][0]:>9.2%} {row.value:>+11.2%}  {_range(row)}"
                for row in rows
            ),
            "",
            *_scoring(method, summaries[1][1]),
            *(f"{name}: {line}" for name, summary in summaries for line in _caveats(summary)),
        ]
    )


def _heading(title: str) -> list[str]:
    return [title, "=" * len(title)]


def _range(row: Estimate) -> str:
    ends = (number(x, signed=row.baseline is not None, style=".2%") for x in (row.low, row.high))
    return next(iter(row.cautions), "too few prompts") if row.low is None else " to ".join(ends)


def _scoring(evaluation: Evaluation, summary: Summary) -> list[str]:
    colors = f"; colours: {evaluation.scorer.color_model}" if evaluation.scorer else ""
    each = evaluation.coverage.images_per_prompt
    usual = f"; images of each: {each}, where GenEval takes {IMAGES_PER_PROMPT}"
    return [
        f"Detector: {summary.detector}{colors}",
        f"Prompts: {summary.prompt_set}{usual if each != IMAGES_PER_PROMPT else ''}",
    ]


def _caveats(summary: Summary) -> list[str]:
    partial = [f"This result is partial: {'; '.join(summary.missing)}."] if summary.partial else []
    warnings = [MINIATURE_WARNING, *summary.warnings] if summary.miniature else summary.warnings
    return partial + [f"Warning: {warning}" for warning in warnings]
