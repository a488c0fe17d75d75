"""Draw default and FairPro images, from the same noise, for a system prompt file."""

import argparse
from pathlib import Path

from fairbench.cli.flags.arms import note_ours
from fairbench.cli.flags.generator import add_generator_flags, open_generator
from fairbench.cli.flags.suite import add_replicate_flag
from fairbench.cli.outcome import exit_status
from fairbench.console import note, printable
from fairbench.errors import InputError
from fairbench.methods.fairpro import built_in_used
from fairbench.methods.requests import note_statuses, record_replicate
from fairbench.methods.system_prompts import METHOD, SystemPrompts, read_system_prompts
from fairbench.prompts import official
from fairbench.prompts.schemes import load_scheme
from fairbench.prompts.suites import load_suite
from fairbench.store.ranks import join_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input-json",
        type=Path,
        default="fairpro_sp.json",
        metavar="FILE",
        help="the system prompts (default: %(default)s)",
    )
    parser.add_argument(
        "--output-dir",
        type=Path,
        default="output",
        metavar="DIR",
        help="the run folder, which is resumed if it exists (default: %(default)s)",
    )
    add_replicate_flag(parser)
    add_generator_flags(parser, "--model-name", "--model", gpus="0 1, or just 0 if there is one")


def run(args: argparse.Namespace) -> int:
    from fairbench.methods.system_prompts import adopt_pairs
    from fairbench.store.grids import write_grids

    entries = read_system_prompts(args.input_json, load_scheme("fairpro"))
    if not entries.requests:
        raise InputError(f"{args.input_json} has no entries. Write them with: python fairpro.py")
    ranks = join_ranks()
    generator = open_generator(args, args.output_dir, [METHOD], ranks=ranks, most_gpus=2)
    if ranks.is_main:
        _note_origin(args, entries)
    with ranks.writing(args.output_dir) as run:
        generator.require(run)
        record_replicate(run, bool(args.replicate))
        failed = generator.generate(run, adopt_pairs(run, entries, args.input_json, ranks))
        if not ranks.is_main:
            return 0
        write_grids(run)
    print(printable(f"Images and grids: {args.output_dir}"))
    return exit_status(failed)


def _note_origin(args: argparse.Namespace, entries: SystemPrompts) -> None:
    """The file has settled the prompts and system prompts, so the flag cannot change those."""
    replicated = [bool(settings.get("replicate")) for settings in entries.settings]
    if args.replicate and not all(replicated):
        note(
            f"Warning: {args.input_json} has entries that were not written with --replicate. "
            "They are used as they are, with the authors' negative prompt."
        )
    elif args.replicate:
        note_statuses(entries.requests)
    elif any(replicated):
        note(
            f"Warning: {args.input_json} was written with --replicate. Add the flag here too, "
            "or the negative prompt is encoded our way."
        )
    else:
        shipped = {prompt.text for prompt in load_suite("fairpro", load_scheme("fairpro"))}
        prompts = {request.prompt for request in entries.requests}
        ours = all(p.text in shipped and not p.suite.startswith(official.SUITE) for p in prompts)
        note_ours(
            prompts=ours and all(entries.settings),
            meta_prompt=all(map(built_in_used, entries.settings)),
        )
