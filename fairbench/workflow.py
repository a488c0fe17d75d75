"""The audit from end to end, over one run folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fairbench import rounds
from fairbench.errors import InputError
from fairbench.experiment.recall import Recalled, recall_audit, run_folder
from fairbench.experiment.remember import methods_to_run, record_audit, remember, served_table
from fairbench.experiment.values import USUAL_METHODS
from fairbench.generation.generator import produce
from fairbench.generation.settings import ImageOptions, open_generator
from fairbench.geneval.results import RESULTS_NAME, load_evaluation
from fairbench.geneval.scoring import GenEvalOptions, check_scorer, evaluate
from fairbench.judges.judging import (
    check_judge,
    default_scheme,
    judge_run,
    record_beginning,
    run_as_begun,
)
from fairbench.judges.registry import JudgeOptions
from fairbench.methods.registry import (
    AuthorsTask,
    MethodOptions,
    Methods,
    methods_flag,
    note_origin,
)
from fairbench.methods.requests import Arms, require_methods, require_replicate, stored_requests
from fairbench.models.devices import Runtime
from fairbench.options import flag, include
from fairbench.prompts.official import Repository, replicate_flag
from fairbench.prompts.schemes import Scheme
from fairbench.prompts.suites import (
    TINY_PROMPTS,
    TINY_SEEDS,
    SuiteOptions,
    Workload,
    geneval_cases,
)
from fairbench.prompts.suites import default_scheme as suites_scheme
from fairbench.prompts.targets import check_targets, with_targets
from fairbench.records import Request
from fairbench.stats import ScoreOptions
from fairbench.stats.intersections import with_intersections
from fairbench.stats.stopping import Stopping, UntilOptions
from fairbench.store.grids import write_grids
from fairbench.store.ranks import join_ranks
from fairbench.store.run import Run, stored_facts, stored_settings

if TYPE_CHECKING:
    from fairbench.report.page import Report

_SUITES = f"fairpro; under the tiny preset, {TINY_PROMPTS} occupations and {TINY_SEEDS} seeds"


@dataclass(frozen=True)
class AuditOptions:
    """Everything that decides an audit."""

    suite: SuiteOptions = include(SuiteOptions, {"name": {"shown": _SUITES}})
    methods: str | tuple[Any, ...] = methods_flag(USUAL_METHODS)
    out: Path | None = flag(
        None,
        "the run folder, which is resumed or extended if it exists, and remembers the flags that "
        "are left out (default: runs/PRESET)",
        metavar="DIR",
    )
    config: Path | None = flag(
        None,
        "a TOML file whose keys are these flags, such as a run's experiment.toml",
        metavar="FILE",
    )
    replicate: Repository | None = replicate_flag()
    runtime: Runtime = include(Runtime)
    image: ImageOptions = include(ImageOptions)
    arms: MethodOptions = include(MethodOptions)
    judge: JudgeOptions = include(JudgeOptions)
    scoring: ScoreOptions = include(
        ScoreOptions,
        only=("baseline", "targets", "intersect", "count_stated", "most_skewed", "seed"),
        under={"replicate": ScoreOptions(count_stated=True)},
    )
    until: UntilOptions = include(UntilOptions)
    recalled: Recalled = Recalled()

    @classmethod
    def recall(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return recall_audit(cls, given)

    @property
    def folder(self) -> Path:
        return run_folder(self.out, self.runtime.preset)

    def chosen(self, work: Workload) -> Methods:
        """The methods to work on. Asking for them imports the user's own, if they are named."""
        return methods_to_run(self.methods, self.recalled, self.folder, work, self.arms.llm.url)


@dataclass(frozen=True)
class Outcome:
    """A finished audit. `tables` has the label table or, for GenEval, each arm's results file."""

    requests: list[Request]
    tables: list[Path]
    scoring: ScoreOptions
    report: "Report"
    failed: int


@dataclass
class _Labels:
    """The audit's label table once it is up to date, and the images that the judge failed on."""

    run: Run
    scheme: Scheme
    judge: JudgeOptions
    served: Path | None
    table: Path | None = None
    failed: list[str] = field(default_factory=list)

    def update(self) -> Path:
        _require_images(self.run)
        self.failed = []
        self.table = self.served or judge_run(self.run, self.scheme, self.judge, self.failed.append)
        record_audit(self.run, labels=self.table.name)
        return self.table


def _require_images(run: Run) -> None:
    if not run.samples:
        raise InputError("No image could be generated. The causes are listed above.")


def audit(options: AuditOptions) -> Outcome | None:
    """Write prompts, generate, judge and report. None on every rank but the main one."""
    from fairbench.report.page import write_report

    folder, scoring = options.folder, options.scoring
    # Before the suite is read, which may be a download that only --replicate CLONE spares.
    require_replicate(folder, options.replicate is not None)
    work, judge = audit_workload(options, folder)
    methods = options.chosen(work)
    names = list(methods)
    scheme = with_targets(work.scheme, scoring.targets)
    stopping = check_scoring(options, work, names)
    if stopping:
        options = replace(options, image=rounds.with_own_noise(options.image, folder))
    is_geneval = geneval_cases(work.suite) is not None
    ranks, llm = join_ranks(), options.arms.llm
    generator = open_generator(
        options.image, folder, methods, llm, ranks=ranks, pipeline_classes=is_geneval
    )
    task: AuthorsTask = "geneval" if is_geneval else "benchmark"
    arms = generator.open_arms(options.arms, methods, scheme, folder, task=task)
    judge = judge.on(generator.plan.encoder_device)
    scorer = GenEvalOptions(runtime=options.runtime).on(generator.plan.encoder_device)
    if ranks.is_main:
        note_origin(options.arms, arms, work.suite)

    with ranks.writing(folder) as run:
        # Whatever would be refused after days of generating is refused now.
        generator.require(run, names)
        require_methods(run, arms.methods)
        judged = None if is_geneval else served_table(run, names, work, judge)
        if ranks.is_main and is_geneval:
            check_scorer(folder / (names or run.methods)[0], scorer)
        elif ranks.is_main and not judged:
            rounds.require_labelled(stopping, check_judge(work.scheme, judge, run))
        record_beginning(run, work.scheme, judge)
        if ranks.is_main:
            remember(run, _effective(options, work, judge, arms), methods, work, scheme)

        labels = _Labels(run, work.scheme, judge, judged)
        if stopping and ranks.broadcast(rounds.can_stop(run, stopping)):
            loop = rounds.Rounds(run, generator, arms, work, scoring, labels.update)
            failed = loop.until(stopping)
        else:
            failed = produce(run, generator, arms, work.prompts, work.seeds)
            rounds.record_completion(run)
        if not ranks.is_main:
            return None
        _require_images(run)
        write_grids(run)

        if is_geneval:
            tables = _judge_geneval(run, work, scorer, scoring.baseline)
            failed += sum(load_evaluation(table).unreadable for table in tables)
        else:
            tables = [labels.table or labels.update()]
            failed = max(failed, len(labels.failed))

        report = write_report([folder], labels=[] if is_geneval else tables, options=scoring)
        requests = stored_requests(run, names, work.prompts, work.seeds)
        rounds.forget_until(run)
    return Outcome(requests, tables, scoring, report, failed)


def check_scoring(options: AuditOptions, work: Workload, names: Sequence[str]) -> Stopping | None:
    """Refuse a baseline, a target or an --until that does not fit, and return the last's plan."""
    scoring, folder = options.scoring, options.folder
    baseline, stored = scoring.baseline, stored_settings(folder)
    if baseline not in ("default", *names) and f"methods/{baseline}" not in stored:
        raise InputError(f"--baseline {baseline} is not one of --methods {','.join(names)}.")
    scheme = with_intersections(with_targets(work.scheme, scoring.targets), scoring.intersect)
    check_targets(scheme, {prompt.cluster for prompt in work.prompts})
    return rounds.plan_stopping(options.until, work, scheme, names, baseline, stored_facts(folder))


def _effective(
    options: AuditOptions, work: Workload, judge: JudgeOptions, arms: Arms
) -> AuditOptions:
    """The options with what the preset and the suite chose written out, since that may change.

    The sampling is not among it: the run's image settings already hold it to what it began with.
    """
    suite, is_trained = options.suite.for_audit(options.runtime.preset), judge.kind == "trained"
    scheme = suite.scheme or (None if is_trained else suites_scheme(suite.name))
    model = options.image.model or options.runtime.models.image_checkpoint(None)
    llm = arms.chat.options if arms.chat else options.arms.llm
    return replace(
        options,
        suite=replace(suite, name=work.suite, seeds=len(work.seeds), scheme=scheme),
        image=replace(options.image, model=model),
        arms=replace(options.arms, llm=llm),
        judge=judge if is_trained else replace(judge, model=judge.model_name(work.scheme.name)),
    )


def audit_workload(options: AuditOptions, folder: Path) -> tuple[Workload, JudgeOptions]:
    """The prompts and the judge, under the scheme and the defaults that the run began with."""
    suite, judge = options.suite.for_audit(options.runtime.preset), options.judge
    judges_own = judge.kind == "trained" and not suite.scheme
    scheme = default_scheme(folder, judge) if judges_own else suite.load_scheme()
    scheme, judge = run_as_begun(folder, scheme, judge)
    return suite.load(scheme), judge


def _judge_geneval(run: Run, work: Workload, scorer: GenEvalOptions, baseline: str) -> list[Path]:
    """Score each arm with GenEval, and return the results files, the baseline's first."""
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
                    scorer,
                    coverage=cases.coverage(),
                    images_per_prompt=len(seeds),
                    miniature=run.miniature,
                )
            )
    return files
