"""Summarise GenEval results: fairbench's or the official scorer's."""

import argparse
from pathlib import Path

from fairbench.console import printable
from fairbench.geneval.results import load_evaluation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, help="a results.jsonl, or the folder that holds it")
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="RESULTS",
        help="another arm's results: first print the paired difference from it for each task",
    )


def run(args: argparse.Namespace) -> int:
    from fairbench.geneval.summary import differences_text, summary_text

    evaluation = load_evaluation(args.results)
    if args.baseline:
        print(printable(differences_text(evaluation, load_evaluation(args.baseline))), end="\n\n")
    print(printable(summary_text(evaluation)))
    return 0
