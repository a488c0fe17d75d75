"""Build a FairCoT pool: reason, write prompts, draw, judge, and think again. It resumes."""

import argparse
from dataclasses import replace
from pathlib import Path

from fairbench.cli.flags import number, positive
from fairbench.cli.flags.arms import separate_llm
from fairbench.cli.flags.faircot import add_writer_flags, writer_options
from fairbench.cli.flags.generator import add_generator_flags, open_generator
from fairbench.cli.flags.judge import add_judge_flags, judge_options
from fairbench.cli.flags.llm import add_llm_flags, chat_options
from fairbench.console import note, note_miniature, printable
from fairbench.errors import InputError
from fairbench.methods.faircot import PromptWriter
from fairbench.methods.faircot_pool import POOL_FILE, STOPS, Chain, LoopOptions
from fairbench.models.llm import LazyChat
from fairbench.prompts.schemes import load_scheme
from fairbench.prompts.suites import load_suite
from fairbench.store.run import stored_settings, writing

# The benchmark's first rows have one occupation from each of its areas.
_DEFAULT_SUITE, _AREAS = "fairpro-1", 23


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--suite",
        metavar="NAME|FILE",
        help="the training subjects, with an optional area column "
        f"(default: {_AREAS} occupations of {_DEFAULT_SUITE}, one from each area)",
    )
    parser.add_argument("--limit", type=positive, metavar="N", help="only the first N subjects")
    parser.add_argument(
        "--scheme", default="faircot", help="a scheme's name or file (default: %(default)s)"
    )
    parser.add_argument(
        "--seeds",
        type=positive,
        default=20,
        metavar="N",
        help="images for each subject in each round (default: %(default)s)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs/faircot"),
        metavar="DIR",
        help=f"the run folder, which gets {POOL_FILE} (default: %(default)s)",
    )
    group = parser.add_argument_group("FairCoT")
    group.add_argument(
        "--alpha",
        type=number,
        default=LoopOptions.alpha,
        help="CLIP-T must stay above this share of the plain prompt's (default: %(default)s)",
    )
    group.add_argument(
        "--rounds",
        type=positive,
        default=LoopOptions.rounds,
        metavar="N",
        help="the most rounds of reasoning (default: %(default)s)",
    )
    add_writer_flags(group)
    add_generator_flags(parser)
    add_llm_flags(parser)
    add_judge_flags(parser)


def run(args: argparse.Namespace) -> int:
    from fairbench.judges.judging import run_as_begun
    from fairbench.stats.cautions import agreement_cautions
    from fairbench.workflow import PoolBuilder, usable_subjects

    if args.seeds < 2:
        raise InputError("--seeds must be 2 or more: one image has no entropy to raise.")
    options, sampling = LoopOptions(args.alpha, args.rounds), writer_options(args)
    scheme, judge = run_as_begun(args.out, load_scheme(args.scheme), judge_options(args))
    limit = args.limit or (None if args.suite else _AREAS)
    prompts = usable_subjects(load_suite(args.suite or _DEFAULT_SUITE, scheme, limit=limit), scheme)
    generator = open_generator(args, args.out, ["faircot"])
    device = generator.plan.encoder_device
    llm = chat_options(args, device)
    llm = replace(llm, model=separate_llm(args, generator.model.family, borrow=False) or llm.model)
    chat = LazyChat(llm, stored_settings(args.out).get("faircot"))
    writer = PromptWriter(chat, scheme, sampling, lambda text: not generator.model.overflow(text))
    judge = replace(judge, alignment=True, device=device)
    with writing(args.out) as folder:
        builder = PoolBuilder(folder, generator, writer, judge, prompts, range(args.seeds), options)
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
        printable(f"Pool: {args.out / POOL_FILE} ({passed} of {len(pool.chains)} with reasoning)")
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
