"""An audit's rounds: one prompt through every stage, and then the rest, or those of --until."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.generation import Generation, trial_round
from fairbench.hosted_generation import HostedGeneration
from fairbench.methods.requests import Arms
from fairbench.methods.statuses import count_statuses
from fairbench.plan.audit_plan import AuditPlan
from fairbench.plan.judging import Judged, Judging, LabelJudging
from fairbench.records import Prompt
from fairbench.stats.layout import with_interval
from fairbench.stats.stopping import UNTIL, Stopping, round_sizes, stored_stopping, visiting_order
from fairbench.stats.verdicts import SAME, undecided, verdicts
from fairbench.store.aside import runs_aside
from fairbench.store.run import Run


@dataclass(frozen=True)
class Rounds:
    """A plan on its devices, over a run that is open for writing.

    Every rank generates, and the main one alone judges and decides.
    """

    plan: AuditPlan
    run: Run
    generation: Generation | HostedGeneration
    arms: Arms
    judging: Judging

    def generate_all(self) -> int:
        """Generate until the work is done or decided, and return how many images failed."""
        run, plan, stopping = self.run, self.plan, self.plan.stopping
        if stopping and self.generation.ranks.broadcast(_can_stop(run, stopping)):
            return self._until(stopping)
        options, earlier = plan.options, stored_stopping(run.facts)
        if earlier and earlier.finished and options.dropped and not options.changed:
            return 0  # Taking an arm out of a run that stopped early does not complete the run.
        self._try(plan.work.prompts)
        failed = self._generate(plan.names, plan.work.prompts)
        # Once every prompt is reached, no look has chosen the sample.
        reached = Counter(method for method, _ in {key[:2] for key in run.requests})
        if earlier and all(
            reached[arm] >= earlier.prompts for arm in earlier.arms if arm in reached
        ):
            run.record(UNTIL, None)
        return failed

    def judge(self) -> Judged:
        if not self.run.samples:
            raise InputError("No image could be generated. The causes are listed above.")
        return self.judging(self.run)

    def _generate(
        self, names: Sequence[str], prompts: Sequence[Prompt], image_seeds: Sequence[int] = ()
    ) -> int:
        work = self.plan.work
        return self.generation.produce(
            self.run,
            self.arms,
            names,
            prompts,
            work.seeds,
            suite=work.prompts,
            image_seeds=image_seeds,
            reuse_from=runs_aside(self.run),
        )

    def _try(self, prompts: Sequence[Prompt]) -> None:
        names, seeds, ranks = self.plan.names, self.plan.work.seeds, self.generation.ranks

        def generate(prompt: Prompt, seed: int) -> int:
            return self._generate(names, [prompt], [seed])

        is_tried = trial_round(dict.fromkeys(names, self.run), prompts, seeds, generate, ranks)
        if is_tried and ranks.is_main:
            earlier = set(self.run.folder.glob("labels/*.csv"))
            table = self.judge().tables[0]
            if isinstance(self.judging, LabelJudging) and table not in earlier:
                # It would pass for the whole run's labels. Its journal keeps them.
                table.unlink()
        ranks.wait()

    def _until(self, stopping: Stopping) -> int:
        """Generate until no method is undecided or no prompt is left."""
        run, work, ranks = self.run, self.plan.work, self.generation.ranks
        order, sizes = visiting_order(work.prompts), round_sizes(stopping.prompts)
        state = ranks.broadcast(_resumed(run, stopping))
        # The record comes first, so that no image of a round is ever scored without it.
        run.record(UNTIL, asdict(state))
        if len(set(state.visited.values())) == 1:
            self._try(order[: state.visited[state.baseline]])
        # Arms that were decided before an interruption get any image that they have lost.
        due = sorted(set(state.visited.values()))
        while not state.finished:
            for size in due:
                names = [name for name in stopping.arms if state.visited[name] == size]
                if ranks.is_main and size == due[-1]:
                    note(
                        f"Round {sizes.index(size) + 1} of at most {len(sizes)}: "
                        f"{size:,} of {stopping.prompts:,} prompts, for {', '.join(names)}."
                    )
                self._generate(names, order[:size])
            state = ranks.broadcast(self._look(state, sizes) if ranks.is_main else state)
            run.record(UNTIL, asdict(state))
            due = [state.visited[stopping.baseline]]
        return sum(
            not run.has_image((name, prompt.text, seed))
            for name, size in state.visited.items()
            for prompt in order[:size]
            for seed in work.seeds
        )

    def _look(self, state: Stopping, sizes: Sequence[int]) -> Stopping:
        """Judge, print the estimates so far, and plan the next round."""
        from fairbench.report.page import write_report

        scoring = self.plan.options.scoring
        report = write_report([self.run.folder], labels=self.judge().tables, options=scoring)
        assert report.results
        planned = [verdict for verdict in verdicts(report.results) if verdict.row.plan]
        rows = [verdict.row for verdict in planned]
        for verdict, row in zip(planned, rows, strict=True):
            words = "undecided" if verdict.words == SAME else verdict
            note(f"  {row.attribute}, {row.method}: {with_interval(row, signed=True)} {words}")
        note(f"  Report so far: {report.page}")
        # More images would not help a method whose requests fall back or cannot be generated.
        valid = {
            name
            for name, own in count_statuses(self.run.requests.values()).items()
            if not own.failed
        }
        left = [name for name in undecided(state, rows) if {name, state.baseline} <= valid]
        later = [size for size in sizes if size > state.visited[state.baseline]]
        if not (left and later):
            return replace(state, finished=True)
        return replace(
            state, visited=state.visited | dict.fromkeys([state.baseline, *left], later[0])
        )


def _can_stop(run: Run, stopping: Stopping) -> bool:
    """False for a run that was generated whole, which keeps its usual intervals."""
    made = Counter(method for method, _, _ in run.samples)
    is_whole = all(made[arm] >= stopping.prompts * stopping.seeds for arm in stopping.arms)
    return bool(stored_stopping(run.facts)) or not is_whole


def _resumed(run: Run, stopping: Stopping) -> Stopping:
    """The last round of these comparisons. Others start over, on the images that are stored."""
    stored, sizes = stored_stopping(run.facts), round_sizes(stopping.prompts)
    if stored and stored == stopping and set(stored.visited.values()) <= set(sizes):
        return replace(stored, finished=False)
    return replace(stopping, visited=dict.fromkeys(stopping.arms, sizes[0]))
