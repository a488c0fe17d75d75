"""All four stages over one run folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fairbench.errors import InputError
from fairbench.generation import Studio, produce
from fairbench.geneval.results import RESULTS_NAME, GenEvalOptions, load_evaluation
from fairbench.geneval.scoring import check_scorer, evaluate
from fairbench.judges.judge import JudgeOptions
from fairbench.judges.judging import check_judge, judge_run, record_beginning
from fairbench.methods.requests import Arms, Work, require_methods, stored_requests
from fairbench.presets import get_preset
from fairbench.prompts.suites import geneval_cases
from fairbench.records import Request
from fairbench.report.page import write_report
from fairbench.stats import ScoreOptions
from fairbench.stats.results import Results, load_results
from fairbench.store.grids import write_grids
from fairbench.store.run import Run


@dataclass(frozen=True)
class Outcome:
    """`tables` holds the label table or, for GenEval's prompts, each arm's results file."""

    requests: list[Request]
    tables: list[Path]
    results: Results | None
    report: Path
    failed: int


def run_audit(
    folder: Path, studio: Studio, arms: Arms, work: Work, judge: JudgeOptions, scoring: ScoreOptions
) -> Outcome | None:
    """None on every rank but the main one, which alone judges and reports."""
    is_geneval = geneval_cases(work.suite) is not None
    with studio.ranks.writing(folder) as run:
        # Whatever would be refused after days of drawing is refused now.
        studio.require(run)
        require_methods(run, arms.methods)
        if studio.ranks.is_main and is_geneval:
            check_scorer(folder / arms.names[0], _geneval_options(judge))
        elif studio.ranks.is_main:
            check_judge(work.scheme, judge, run)
        record_beginning(run, work.scheme, judge)
        failed = produce(run, studio, arms, work.prompts, work.seeds)
        if not studio.ranks.is_main:
            return None
        if not run.samples:
            raise InputError("No image could be drawn. The causes are listed above.")
        write_grids(run)
        if is_geneval:
            tables = _judge_geneval(run, work, judge, scoring.baseline)
            failed += sum(load_evaluation(table).unreadable for table in tables)
            results, report = None, write_report([folder], options=scoring)
        else:
            unjudged: list[str] = []
            tables = [judge_run(run, work.scheme, judge, unjudged.append)]
            failed = max(failed, len(unjudged))
            results = load_results([folder], scheme=None, labels=tables)
            report = write_report([folder], labels=tables, options=scoring)
        requests = stored_requests(run, arms.names, work.prompts, work.seeds)
    return Outcome(requests, tables, results, report, failed)


def _geneval_options(judge: JudgeOptions) -> GenEvalOptions:
    preset = get_preset(judge.preset)
    return GenEvalOptions(
        detector=preset.geneval_detector,
        color_model=preset.geneval_clip,
        device=judge.pick_device(),
        trust_remote_code=judge.trust_remote_code,
    )


def _judge_geneval(run: Run, work: Work, judge: JudgeOptions, baseline: str) -> list[Path]:
    """The baseline's results come first."""
    cases = geneval_cases(work.suite)
    assert cases
    by_text = {case.prompt: case for case in cases.cases}
    prompts = [prompt for text, prompt in run.prompts.items() if text in by_text]
    seeds: Sequence[int] = sorted({seed for _, _, seed in run.samples})
    files = []
    for method in sorted(run.methods, key=lambda name: name != baseline):
        if images := [
            (run.folder / run.samples[request.key].image, by_text[request.prompt.text])
            for request in stored_requests(run, [method], prompts, seeds)
            if run.has_image(request.key)
        ]:
            files.append(
                evaluate(
                    images,
                    run.folder / method / RESULTS_NAME,
                    _geneval_options(judge),
                    coverage=cases.coverage(),
                    images_per_prompt=len(seeds),
                    miniature=run.miniature,
                )
            )
    return files
