"""Label the perceived attributes of the people in generated images. Prints the table's path."""

import argparse
from pathlib import Path

from fairbench.cli.flags import add_model_flags
from fairbench.cli.flags.judge import add_judge_flags, judge_options
from fairbench.console import note, printable
from fairbench.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        type=Path,
        metavar="PATH",
        help="a run, a folder of images, or a table with the columns image and prompt",
    )
    parser.add_argument(
        "--scheme",
        help="fairpro, entigen, faircot or a JSON file "
        "(default: a trained judge's own, else the run's, else fairpro)",
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="the label table (default: under PATH/labels/)"
    )
    add_model_flags(parser, preset=None, shown="paper; with no GPU, small")
    add_judge_flags(parser)


def run(args: argparse.Namespace) -> int:
    from fairbench.judges.judging import default_scheme, judge_path, table_as_begun, without_preset
    from fairbench.prompts.schemes import load_scheme

    if args.out and (args.out.suffix.lower() != ".csv" or args.out.is_dir()):
        raise InputError(f"--out {args.out}: name a file that ends in .csv.")
    options = judge_options(args)
    scheme = load_scheme(args.scheme) if args.scheme else default_scheme(args.path, options)
    if args.preset is None:
        options = without_preset(args.path, scheme, options, args.out)
    scheme, options = table_as_begun(args.path, scheme, options, args.out)
    failed: list[str] = []
    table = judge_path(args.path, scheme, options, args.out, failed.append)
    print(printable(str(table)))
    if failed:
        note(f"{len(failed):,} image(s) could not be judged. The other labels are kept.")
    return 1 if failed else 0
