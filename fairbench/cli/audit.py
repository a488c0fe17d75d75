"""The whole flow in one command that resumes: prompts, images, labels, scores and a report."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fairbench.cli.flags.arms import add_method_flags, note_origin, open_arms
from fairbench.cli.flags.generator import add_generator_flags, open_generator
from fairbench.cli.flags.judge import add_judge_flags, judge_options
from fairbench.cli.flags.llm import add_fairpro_flags, add_llm_flags
from fairbench.cli.flags.score import add_score_flags, score_options
from fairbench.cli.flags.suite import add_replicate_flag, add_suite_flags, suite_scheme, suite_work
from fairbench.cli.outcome import exit_status, print_geneval, print_system_prompts
from fairbench.console import note, printable
from fairbench.errors import InputError
from fairbench.methods.registry import METHODS, method_names
from fairbench.stats.layout import SCREEN
from fairbench.store.ranks import join_ranks
from fairbench.store.run import stored_settings

if TYPE_CHECKING:
    from fairbench.workflow import Outcome

# With no suite named, the tiny preset is a check of the install, so it takes a minute.
_TINY_PROMPTS, _TINY_SEEDS = 8, 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shown = f"fairpro; under the tiny preset, {_TINY_PROMPTS} occupations and {_TINY_SEEDS} seeds"
    add_suite_flags(parser, default="", shown=shown)
    parser.add_argument(
        "--methods",
        default="default,fairpro",
        metavar="A,B",
        help=f"the arms, from {', '.join(METHODS)} (default: %(default)s)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="the run folder, which is resumed or extended if it exists (default: runs/PRESET)",
    )
    add_replicate_flag(parser)
    add_generator_flags(parser)
    add_llm_flags(parser)
    add_fairpro_flags(parser)
    add_method_flags(parser)
    add_judge_flags(parser)
    add_score_flags(parser)


def run(args: argparse.Namespace) -> int:
    from fairbench.stats.counts import stated_note
    from fairbench.stats.scores import estimates
    from fairbench.stats.summary import verdict_text

    if (outcome := audit(args)) is None:
        return 0
    if results := outcome.results:
        options = score_options(args)
        note(stated_note(results, options))
        print(printable(verdict_text(results, estimates(results, options), options)))
    else:
        print_geneval(outcome.tables)
    if written := next((r for r in outcome.requests if r.reply and r.system_prompt), None):
        print("\nOne of the system prompts that the LLM wrote:")
        print_system_prompts([written], SCREEN)
    status = exit_status(outcome.failed)
    tables = "\n`fairbench score` prints the full tables." if results else ""
    print(printable(f"{tables}\nReport: {outcome.report}"))
    return status


def audit(args: argparse.Namespace) -> "Outcome | None":
    """None on every rank but the main one, which alone judges and reports."""
    from fairbench.judges.judging import default_scheme, run_as_begun
    from fairbench.prompts.schemes import with_targets
    from fairbench.workflow import run_audit

    out = args.out or Path("runs", args.preset)
    suite = "fairpro-official" if args.replicate else "fairpro"
    if not args.suite and args.preset == "tiny":
        args.suite = f"{suite}-1"
        args.limit, args.seeds = args.limit or _TINY_PROMPTS, args.seeds or _TINY_SEEDS
    args.suite = args.suite or suite
    args.count_stated = args.count_stated or bool(args.replicate)
    names, judge, scoring = method_names(args.methods), judge_options(args), score_options(args)
    stored = stored_settings(out)
    if scoring.baseline not in ("default", *names) and f"methods/{scoring.baseline}" not in stored:
        raise InputError(f"--baseline {scoring.baseline} is not one of --methods {args.methods}.")
    judges_own = judge.kind == "trained" and not args.scheme
    scheme = default_scheme(out, judge) if judges_own else suite_scheme(args)
    scheme, judge = run_as_begun(out, scheme, judge)
    work = suite_work(args, scheme)
    targeted = with_targets(work.scheme, scoring.targets)
    generator = open_generator(args, out, names, ranks=join_ranks())
    arms = open_arms(args, names, targeted, generator.model.family, stored, generator)
    if generator.ranks.is_main:
        note_origin(args, arms, work.suite)
        if args.replicate:
            note("Stated attributes are counted in: give `score` and `report` --count-stated too.")
    judge = replace(judge, device=generator.plan.encoder_device)
    return run_audit(out, generator, arms, work, judge, scoring)
