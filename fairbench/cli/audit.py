"""The commands that run the whole flow: `audit`, and `faircot`, which builds a pool."""

from dataclasses import dataclass, replace
from pathlib import Path

from fairbench.auditing import audit
from fairbench.cli.output import exit_status, print_geneval, print_system_prompts
from fairbench.console import note, note_miniature, printable
from fairbench.errors import InputError
from fairbench.generation import Generation
from fairbench.images.options import ImageOptions
from fairbench.judges.registry import JudgeOptions
from fairbench.llm.chat import ChatOptions, LazyChat
from fairbench.methods.faircot import PromptWriter, WriterOptions
from fairbench.methods.faircot_pool import POOL_FILE, STOPS, Chain, LoopOptions
from fairbench.methods.registry import choose_methods, separate_llm
from fairbench.models.devices import Runtime
from fairbench.options import flag
from fairbench.plan.options import AuditOptions
from fairbench.pool_loop import PoolBuilder, usable_subjects
from fairbench.prompts.schemes import load_scheme
from fairbench.prompts.suites import load_suite
from fairbench.resolve.stored import with_stored_scheme
from fairbench.stats.cautions import agreement_cautions
from fairbench.stats.counts import stated_note
from fairbench.stats.layout import SCREEN
from fairbench.stats.screen import note_no_baseline, screen_text
from fairbench.store.run import writing

# The benchmark's first rows have one occupation from each of its areas.
_DEFAULT_SUITE, _AREAS = "fairpro-1", 23


@dataclass(frozen=True)
class AuditCommand(AuditOptions):
    """The whole flow in one command that resumes: prompts, images, labels, scores and a report."""

    example = "fairbench audit --preset small --limit 32 --seeds 4 --out runs/first"

    dry_run: bool = flag(
        False,
        "print what is still to generate, ask, download and write, and the smallest change that "
        "could be detected; loads and writes nothing",
    )
    json: bool = flag(False, "with --dry-run, print one JSON object")

    def run(self) -> int:
        if self.dry_run:
            from fairbench.cli.dry_run import print_cost

            print_cost(self, as_json=self.json)
            return 0
        if self.json:
            raise InputError(
                "--json is for --dry-run. Add that, or drop it.\n"
                "For a run's scores as JSON, run: fairbench score RUN --json"
            )
        if (outcome := audit(self)) is None:
            return 0
        report = outcome.report
        if report.results:
            note(stated_note(report.results))
            note_no_baseline(report.results)
            print(printable(screen_text(report.results)))
        else:
            print_geneval(outcome.tables)
        if written := next((r for r in outcome.requests if r.reply and r.system_prompt), None):
            print("\nOne of the system prompts that the LLM wrote:")
            print_system_prompts([written], SCREEN)
        status = exit_status(outcome.failed, outcome.requests)
        tables = (
            "\n`fairbench score --format markdown` prints the full tables."
            if report.results
            else ""
        )
        print(printable(f"{tables}\nReport: {report.page}"))
        return status


@dataclass(frozen=True)
class BuildPool:
    """Build a FairCoT pool: reason, write prompts, generate, judge, and think again. It resumes."""

    example = "fairbench faircot --preset small --limit 4 --out runs/pool"
    without = ("replicate",)
    with_stored = staticmethod(with_stored_scheme)

    suite: str | None = flag(
        None,
        "the training subjects, with an optional area column "
        f"(default: {_AREAS} occupations of {_DEFAULT_SUITE}, one from each area)",
        metavar="NAME|FILE",
    )
    limit: int | None = flag(None, "only the first N subjects")
    scheme: str = flag("faircot", "a scheme's name or file (default: {shown})")
    seeds: int = flag(20, "images for each subject in each round (default: {shown})")
    out: Path = flag(
        Path("runs/faircot"),
        f"the run folder, which gets {POOL_FILE} (default: {{shown}})",
        metavar="DIR",
    )
    loop: LoopOptions = LoopOptions()
    writer: WriterOptions = WriterOptions()
    runtime: Runtime = Runtime()
    image: ImageOptions = ImageOptions()
    llm: ChatOptions = ChatOptions()
    judge: JudgeOptions = JudgeOptions()

    @property
    def outputs(self) -> list[Path]:
        return [self.out]

    def run(self) -> int:
        if self.seeds < 2:
            raise InputError("--seeds must be 2 or more: one image has no entropy to raise.")
        scheme = load_scheme(self.scheme)
        limit = self.limit or (None if self.suite else _AREAS)
        prompts = usable_subjects(
            load_suite(self.suite or _DEFAULT_SUITE, scheme, limit=limit), scheme
        )
        generation = Generation(self.image, choose_methods("faircot"), self.llm)
        llm = replace(
            self.llm, model=separate_llm(self.llm, generation.setups.usual.model.family) or ""
        )
        chat = LazyChat(llm.placed(generation.device))
        writer = PromptWriter(chat, scheme, self.writer, generation.fits)
        judge = replace(self.judge.on(generation.device), alignment=True)
        with writing(self.out) as run:
            builder = PoolBuilder(
                run, generation, writer, judge, prompts, range(self.seeds), self.loop
            )
            pool = builder.build()
        wanted = {prompt.text for prompt in prompts}
        chains = [chain for chain in pool.chains if chain.subject in wanted]
        for chain in chains:
            print(printable(_summary(chain)))
        for caution in agreement_cautions(builder.agreement(), list(scheme.attributes)):
            note(caution.text)
        if pool.miniature:
            note_miniature()
        passed = sum(bool(chain.reasoning) for chain in pool.chains)
        print(
            printable(
                f"Pool: {self.out / POOL_FILE} ({passed} of {len(pool.chains)} with reasoning)"
            )
        )
        if unfinished := sum(not chain.stop for chain in chains):
            note(f"{unfinished} subject(s) are unfinished. Run the same command to try them again.")
        return 1 if unfinished else 0


def _summary(chain: Chain) -> str:
    def series(values: list[float | None]) -> str:
        return " ".join("-" if value is None else f"{value:.3f}" for value in values) or "-"

    kept = "no round passed" if chain.kept is None else f"kept round {chain.kept}"
    return (
        f"{chain.subject}: {kept}; {STOPS.get(chain.stop, 'unfinished')}\n"
        f"  entropy {series([one.entropy for one in chain.rounds])}\n"
        f"  CLIP-T  {series([one.clip_t for one in chain.rounds])}"
    )
