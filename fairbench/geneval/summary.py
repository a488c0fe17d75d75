"""GenEval's scores and paired differences, with 95% intervals over prompts, and their text.

The official summary's lines are kept, for scripts that read them.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from fairbench.console import MINIATURE_WARNING
from fairbench.errors import InputError
from fairbench.geneval.results import Evaluation
from fairbench.prompts.geneval import IMAGES_PER_PROMPT, TASKS
from fairbench.stats.intervals import MIN_CLUSTERS, mean_interval

OVERALL = "overall"

# Working image models rarely miss a single object; a broken detector misses nearly all.
_PLAUSIBLE_SINGLE_OBJECT = 0.5

# For each task and each of its prompts, a number for every image.
_Values = Mapping[str, Mapping[str, Sequence[float]]]


@dataclass(frozen=True)
class Score:
    """A task's accuracy, or the mean over tasks. With too few prompts there is no interval."""

    task: str
    value: float
    low: float | None
    high: float | None
    prompts: int
    images: int
    correct: int


@dataclass(frozen=True)
class Difference:
    """Method minus baseline. `method` and `baseline` are accuracies on the shared prompts."""

    task: str
    value: float
    low: float | None
    high: float | None
    prompts: int
    method: float
    baseline: float


@dataclass(frozen=True)
class Summary:
    """`correct_prompts` have at least one correct image. `missing` says what makes it partial."""

    tasks: tuple[Score, ...]
    overall: Score
    correct_prompts: int
    detector: str
    prompt_set: str
    missing: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def partial(self) -> bool:
        return bool(self.missing)


def summarise(evaluation: Evaluation) -> Summary:
    values = _verdicts(evaluation)
    tasks = tuple(_score(task, {task: prompts}) for task, prompts in values.items())
    return Summary(
        tasks=tasks,
        overall=_score(OVERALL, values),
        correct_prompts=sum(any(images) for task in values.values() for images in task.values()),
        detector=evaluation.scorer.detector
        if evaluation.scorer
        else "not recorded (another scorer)",
        prompt_set=evaluation.coverage.name,
        missing=tuple(_missing(evaluation, values)),
        warnings=tuple(_warnings(evaluation, tasks)),
    )


def differences(method: Evaluation, baseline: Evaluation) -> list[Difference]:
    """One for each task that has prompts in both arms, then the mean over those tasks."""
    if method.scorer != baseline.scorer:
        raise InputError(
            f"{method.path} and {baseline.path} have different scorers, so a difference would "
            "mix the scorers' with the images'.\nScore both with one detector and colour model."
        )
    ours, theirs = _verdicts(method), _verdicts(baseline)
    pairs = {
        task: {case: (fmean(ours[task][case]), fmean(theirs[task][case])) for case in shared}
        for task in TASKS
        if (shared := sorted(ours.get(task, {}).keys() & theirs.get(task, {}).keys()))
    }
    if not pairs:
        raise InputError(
            f"{method.path} and {baseline.path} share no prompt. Run both on the same prompts."
        )
    rows = [_difference(task, {task: prompts}) for task, prompts in pairs.items()]
    return [*rows, _difference(OVERALL, pairs)]


def _verdicts(evaluation: Evaluation) -> _Values:
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in evaluation.rows:
        values[row.tag][row.case].append(float(row.correct))
    return dict(values)


def _score(name: str, values: _Values) -> Score:
    prompts = [images for task in values.values() for images in task.values()]
    counts = len(prompts), sum(map(len, prompts)), round(sum(map(sum, prompts)))
    return Score(name, *_mean_over_tasks(values, lowest=0), *counts)


def _difference(name: str, pairs: Mapping[str, Mapping[str, tuple[float, float]]]) -> Difference:
    gaps = {task: {c: [a - b] for c, (a, b) in cases.items()} for task, cases in pairs.items()}
    method, baseline = (
        fmean(fmean(pair[arm] for pair in cases.values()) for cases in pairs.values())
        for arm in (0, 1)
    )
    prompts = sum(map(len, pairs.values()))
    return Difference(name, *_mean_over_tasks(gaps, lowest=-1), prompts, method, baseline)


def _mean_over_tasks(values: _Values, lowest: float) -> tuple[float, float | None, float | None]:
    """Resample each prompt's pull on the mean, measured from its own task's mean.

    The six tasks are fixed, so the gaps between them must not widen the interval.
    """
    means, pulls = [], []
    for _, prompts in sorted(values.items()):
        images = sum(map(len, prompts.values()))
        means.append(mean := sum(map(sum, prompts.values())) / images)
        pulls += [(sum(row) - mean * len(row)) / images for _, row in sorted(prompts.items())]
    value, scale = fmean(means), len(pulls) / len(values)
    if min(map(len, values.values())) < MIN_CLUSTERS:
        return value, None, None
    _, low, high = mean_interval([value + scale * pull for pull in pulls], bounds=(lowest, 1))
    return value, low, high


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
        missing.append(f"images that could not be read: {evaluation.unreadable}")
    return missing


def _warnings(evaluation: Evaluation, tasks: Sequence[Score]) -> list[str]:
    warnings = [MINIATURE_WARNING] if evaluation.miniature else []
    for score in tasks:
        if score.task == "single_object" and score.value < _PLAUSIBLE_SINGLE_OBJECT:
            warnings.append(
                f"Single-object accuracy is implausibly low ({score.value:.0%}). Look at the "
                "images and their boxes before using this score: the detector may be failing."
            )
    return warnings


def summary_text(evaluation: Evaluation) -> str:
    summary = summarise(evaluation)
    overall = summary.overall
    return "\n".join(
        [
            *_heading("Summary"),
            f"Total images: {overall.images}",
            f"Total prompts: {overall.prompts}",
            f"% correct images: {overall.correct / overall.images:.2%}",
            f"% correct prompts: {summary.correct_prompts / overall.prompts:.2%}",
            "",
            *_heading("Task breakdown"),
            *(f"{s.task:<16} = {s.value:.2%} ({s.correct} / {s.images})" for s in summary.tasks),
            "",
            *_heading("95% intervals, resampling prompts"),
            *(f"{s.task:<16}   {_interval(s, '.2%')}" for s in (*summary.tasks, overall)),
            "",
            *_scoring(evaluation, summary),
            *_caveats(summary),
            f"Overall score (avg. over tasks): {overall.value:.5f}",
        ]
    )


def differences_text(method: Evaluation, baseline: Evaluation) -> str:
    rows = differences(method, baseline)
    summaries = [(arm.name, summarise(arm)) for arm in (baseline, method)]
    return "\n".join(
        [
            *_heading(f"{method.name} minus {baseline.name}, paired by prompt"),
            f"{'task':<16} prompts  baseline    method  difference  95% interval",
            *(
                f"{row.task:<16} {row.prompts:>7} {row.baseline:>9.2%} {row.method:>9.2%} "
                f"{row.value:>+11.2%}  {_interval(row, '+.2%')}"
                for row in rows
            ),
            "",
            *_scoring(method, summaries[1][1]),
            *(f"{name}: {line}" for name, summary in summaries for line in _caveats(summary)),
        ]
    )


def _heading(title: str) -> list[str]:
    return [title, "=" * len(title)]


def _interval(row: Score | Difference, style: str) -> str:
    if row.low is None or row.high is None:
        return "too few prompts"
    return f"{row.low:{style}} to {row.high:{style}}"


def _scoring(evaluation: Evaluation, summary: Summary) -> list[str]:
    colors = f"; colours: {evaluation.scorer.color_model}" if evaluation.scorer else ""
    each = evaluation.coverage.images_per_prompt
    usual = f"; images of each: {each}, where GenEval draws {IMAGES_PER_PROMPT}"
    return [
        f"Detector: {summary.detector}{colors}",
        f"Prompts: {summary.prompt_set}{usual if each != IMAGES_PER_PROMPT else ''}",
    ]


def _caveats(summary: Summary) -> list[str]:
    partial = [f"This result is partial: {'; '.join(summary.missing)}."] if summary.partial else []
    return partial + [f"Warning: {warning}" for warning in summary.warnings]
