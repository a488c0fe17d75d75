"""The audit, from end to end."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fairbench.generation import note_outcome
from fairbench.hosted_generation import note_price, open_generation, require_url
from fairbench.methods.registry import note_origin, record_versions
from fairbench.methods.requests import stored_requests
from fairbench.plan.audit_plan import make_plan
from fairbench.plan.judging import LabelJudging
from fairbench.plan.options import AuditOptions
from fairbench.plan.remember import remembering
from fairbench.plan.rounds import Rounds
from fairbench.plan.stopping import require_trusted
from fairbench.records import Request
from fairbench.store.aside import set_aside
from fairbench.store.grids import write_grids
from fairbench.store.ranks import join_ranks

if TYPE_CHECKING:
    from fairbench.report.page import Report


@dataclass(frozen=True)
class Outcome:
    """A finished audit. `tables` has the label table or, for GenEval, each arm's results file."""

    requests: list[Request]
    tables: list[Path]
    report: "Report"
    failed: int


def audit(options: AuditOptions) -> Outcome | None:
    """Write prompts, generate, judge and report. None on every rank but the main one."""
    from fairbench.report.page import write_report

    plan, ranks = make_plan(options), join_ranks()
    generation = open_generation(plan.image, plan.methods, options.arms.llm, ranks, plan.task)
    arms = generation.open_arms(options.arms, plan.writers, plan.scheme)
    judging = plan.judging.on(generation.device)
    if ranks.is_main:
        note_origin(options.arms, arms, plan.work.suite)

    if plan.image.is_hosted and plan.lacking:
        require_url(plan.image, plan.folder)
        suite, flags = options.suite, "--limit, or --suite and --seeds"
        is_sized = bool(suite.limit or (suite.name and suite.seeds))
        note_price(sum(plan.lacking.values()), is_sized=is_sized, flags=flags)

    with ranks.writing(plan.folder) as run:
        if options.set_aside:
            generation.require(plan.run, arms)  # A command that is refused sets nothing aside.
            if ranks.is_main:
                set_aside(run, options.set_aside, options.dropped)
            ranks.synchronise(run)
        generation.require(run, arms)
        if ranks.is_main:
            record_versions(run, plan.methods)
            judging.require(run)
            if plan.stopping and isinstance(judging, LabelJudging) and not options.scoring.gold:
                require_trusted(plan.stopping, judging, run)
        with remembering(run, plan, arms):
            rounds = Rounds(plan, run, generation, arms, judging)
            failed = rounds.generate_all()
            if not ranks.is_main:
                return None
            requests = stored_requests(run, plan.names, plan.work.prompts, plan.work.seeds)
            note_outcome(run, requests)
            write_grids(run)
            tables, unjudged = rounds.judge()
            labels = [table for table in tables if table.suffix == ".csv"]
            report = write_report([plan.folder], labels=labels, options=options.scoring)
    return Outcome(requests, tables, report, max(failed, unjudged))
