"""GenEval's results as text. The official summary's lines are kept, for scripts that read them."""

from fairbench.geneval.results import Evaluation
from fairbench.prompts.geneval import IMAGES_PER_PROMPT
from fairbench.stats.geneval import Difference, Score, Summary, differences, summarise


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
