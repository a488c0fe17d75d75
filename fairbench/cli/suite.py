"""List the prompt suites, export one, or build a four-level suite from your own subjects."""

import argparse
from pathlib import Path

from fairbench.cli.flags import add_model_flags, positive
from fairbench.cli.flags.llm import add_llm_flags, chat_options
from fairbench.console import note, printable, quoted
from fairbench.errors import InputError
from fairbench.methods.suite_building import (
    FLAGGED_FILE,
    LevelWriter,
    build_suite,
    built_with,
    read_subjects,
)
from fairbench.models.llm import LazyChat
from fairbench.prompts.files import prompt_cells
from fairbench.prompts.schemes import load_scheme
from fairbench.prompts.suites import SUITES, default_scheme, load_suite
from fairbench.store.cells import csv_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, dest="action", metavar="ACTION")
    actions.add_parser("list", help="name the shipped suites").set_defaults(act=_list)

    export = actions.add_parser("export", help="print a suite's prompts, one on each line")
    export.set_defaults(act=_export)
    export.add_argument("suite", metavar="SUITE", help="a suite's name, a file or a folder")
    export.add_argument("--limit", type=positive, metavar="N", help="only the first N prompts")
    export.add_argument(
        "--csv", action="store_true", help="a table, with level, cluster and stated classes too"
    )
    export.add_argument("--scheme", help="--csv: the stated classes' scheme (default: the suite's)")

    build = actions.add_parser("build", help="write all four levels for your subjects with an LLM")
    build.set_defaults(act=_build)
    build.add_argument(
        "subjects",
        type=Path,
        metavar="SUBJECTS",
        help="one subject on each line, or a table with subject and area columns",
    )
    build.add_argument("--out", type=Path, required=True, metavar="DIR", help="the suite's folder")
    build.add_argument(
        "--scheme", default="fairpro", help="the classes that level 2 states (default: %(default)s)"
    )
    build.add_argument(
        "--attempts",
        type=positive,
        default=3,
        metavar="N",
        help="samples for one text before the best is kept and flagged (default: %(default)s)",
    )
    add_model_flags(build)
    add_llm_flags(build, model=["--model"], batch=["--batch-size"])


def run(args: argparse.Namespace) -> int:
    return args.act(args)


def _list(args: argparse.Namespace) -> int:
    width = max(map(len, SUITES))
    for name, (count, summary) in SUITES.items():
        print(f"{name:{width}}  {count:5,}  {summary}")
    return 0


def _export(args: argparse.Namespace) -> int:
    if args.scheme and not args.csv:
        raise InputError("--scheme only acts with --csv.")
    scheme = load_scheme(args.scheme or default_scheme(args.suite))
    prompts = load_suite(args.suite, scheme, limit=args.limit)
    if args.csv:
        rows = [prompt_cells(prompt, scheme) for prompt in prompts]
        print(printable(csv_text(list(rows[0]), rows)), end="")
    elif broken := next((prompt.text for prompt in prompts if "\n" in prompt.text), None):
        raise InputError(f"The prompt {quoted(broken)} has a line break. Export it with --csv.")
    else:
        print(printable("\n".join(prompt.text for prompt in prompts)))
    return 0


def _build(args: argparse.Namespace) -> int:
    subjects, scheme = read_subjects(args.subjects), load_scheme(args.scheme)
    chat = LazyChat(chat_options(args), built_with(args.out))
    built = build_suite(subjects, args.out, LevelWriter(chat, scheme, args.attempts))
    for row in built.flagged:
        print(printable(f"{row['file']}, line {row['line']} ({row['subject']}): {row['flag']}"))
    flags = f"{len(built.flagged)} flag(s), listed in {FLAGGED_FILE}"
    print(printable(f"Suite: {args.out} ({built.subjects} subject(s) at four levels; {flags})"))
    if built.left_out:
        note(
            f"Left out {len(built.left_out)} subject(s) with no usable text or no open attribute: "
            f"{', '.join(map(quoted, built.left_out[:5]))}.\n"
            "Run it again with more --attempts, or start anew with a stronger LLM."
        )
    return 1 if built.left_out else 0
