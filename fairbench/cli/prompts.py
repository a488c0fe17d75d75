"""Write a FairPro system prompt for every prompt and seed, or export any method's prompts."""

import argparse
from pathlib import Path

from fairbench.cli.flags import add_model_flags, whole
from fairbench.cli.flags.arms import add_method_flags, note_origin, open_arms
from fairbench.cli.flags.llm import add_fairpro_flags, add_llm_flags
from fairbench.cli.flags.suite import add_replicate_flag, add_suite_flags, suite_work
from fairbench.cli.outcome import exit_status
from fairbench.console import printable
from fairbench.errors import InputError
from fairbench.methods.registry import method_names, require_system_prompt
from fairbench.methods.requests import note_statuses
from fairbench.methods.system_prompts import (
    METHOD,
    export_requests,
    read_to_extend,
    work_folder,
    write_system_prompts,
)
from fairbench.models.families import FAMILIES
from fairbench.store.run import stored_settings

_PROMPTS = "data/prompts_occupations.txt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_suite_flags(parser, "--prompt-file", default="", shown=_PROMPTS)
    add_replicate_flag(parser)
    output = parser.add_mutually_exclusive_group()
    output.add_argument(
        "--output-path",
        type=Path,
        default="fairpro_sp.json",
        metavar="FILE",
        help="the system prompt file, which is extended if it exists (default: %(default)s)",
    )
    output.add_argument(
        "--export",
        type=Path,
        metavar="FILE",
        help="instead write prompt, method, seed and final text as CSV, for a hosted generator",
    )
    parser.add_argument(
        "--method",
        "--methods",
        default=METHOD,
        metavar="A,B",
        help="the methods to --export (default: %(default)s)",
    )
    parser.add_argument(
        "--family",
        choices=FAMILIES,
        default="qwenimage",
        help="the image model that the prompts are for (default: %(default)s)",
    )
    add_model_flags(parser)
    parser.add_argument("--gpu-id", type=whole, default=0, help="the LLM's GPU (default: 0)")
    add_llm_flags(
        parser,
        model=["--model-name"],
        batch=["--batch-size"],
        default_model="the preset's, Qwen/Qwen2.5-7B-Instruct",
    )
    add_fairpro_flags(parser)
    add_method_flags(parser, scores=False)


def run(args: argparse.Namespace) -> int:
    names, family = method_names(args.method), FAMILIES[args.family]
    if names != [METHOD] and not args.export:
        raise InputError("Only fairpro writes a system prompt file. Add --export FILE.csv.")
    require_system_prompt(names, family.default_system, family.pipeline)
    args.suite = args.suite or ("fairpro-official-1" if args.replicate else _PROMPTS)
    work = suite_work(args)
    path = args.export or args.output_path
    stored = stored_settings(work_folder(path))
    if args.export:
        arms = open_arms(args, names, work.scheme, family, stored)
        note_origin(args, arms, work.suite)
        requests = export_requests(path, arms, work)
    else:
        earlier = read_to_extend(path, work.scheme)
        stored |= {f"methods/{METHOD}": settings for settings in earlier.settings if settings}
        arms = open_arms(args, names, work.scheme, family, stored)
        note_origin(args, arms, work.suite)
        requests = write_system_prompts(path, earlier, arms, work)
    note_statuses(requests)
    if requests:
        print(printable(f"{len(requests):,} entries: {path}"))
    return exit_status(len(names) * len(work.prompts) * len(work.seeds) - len(requests), "entries")
