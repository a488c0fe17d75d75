"""Turn labels into bias scores, with 95% intervals and paired differences between methods."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from fairbench.cli.flags.score import add_results_flags, add_score_flags, score_options
from fairbench.console import note, printable
from fairbench.errors import InputError
from fairbench.stats import ScoreOptions
from fairbench.store.files import write_atomic

if TYPE_CHECKING:
    from fairbench.stats.results import Results

_FORMATS = {".txt": "table", ".csv": "csv", ".json": "json", ".md": "markdown", ".tex": "latex"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_results_flags(parser)
    add_score_flags(parser)
    output = parser.add_argument_group("output")
    form = output.add_mutually_exclusive_group()
    form.add_argument(
        "--format",
        choices=list(_FORMATS.values()),
        help="csv and json hold every estimate (default: by the ending of --out, else table)",
    )
    form.add_argument(
        "--json", dest="format", action="store_const", const="json", help="same as --format json"
    )
    output.add_argument("--out", type=Path, metavar="FILE", help="write here instead of printing")


def run(args: argparse.Namespace) -> int:
    from fairbench.stats.results import load_results

    results = load_results(args.paths, scheme=args.scheme, labels=args.labels)
    if args.out is None:
        sys.stdout.write(printable(_scores(results, score_options(args), args.format or "table")))
        return 0
    inputs = [file for source in results.sources for file in source.label_files]
    if args.out.exists() and any(map(args.out.samefile, inputs)):
        raise InputError(f"--out {args.out} is the label table itself. Name another file.")
    form = args.format or _FORMATS.get(args.out.suffix.lower())
    if form is None:
        raise InputError(f"--out {args.out}: end it in {', '.join(_FORMATS)}, or give --format.")
    write_atomic(args.out, _scores(results, score_options(args), form))
    note(f"Wrote {args.out}")
    return 0


def _scores(results: "Results", options: ScoreOptions, form: str) -> str:
    from fairbench.stats.cautions import cautions
    from fairbench.stats.counts import stated_note
    from fairbench.stats.scores import baselines, estimates
    from fairbench.stats.summary import render

    rows = estimates(results, options)
    note(stated_note(results, options))
    if len(results.arms) > 1 and not baselines(results, options.baseline):
        note("No method is named default, so none are compared. Name one with --baseline.")
    if form in ("csv", "json"):
        for caution in cautions(results, options):
            note(caution.text)
    return render(results, rows, options, form)
