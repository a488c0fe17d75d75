"""The flags of every command that scores labels."""

import argparse
from pathlib import Path

from fairbench.cli.flags import whole
from fairbench.stats import ScoreOptions


def add_results_flags(parser: argparse.ArgumentParser) -> None:
    """What `load_results` takes: args.paths, .scheme and .labels."""
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="a run folder or a label table; several are compared on the prompts that they share",
    )
    parser.add_argument(
        "--scheme",
        help="fairpro, entigen, faircot or a JSON file (default: the judge's, else fairpro)",
    )
    parser.add_argument(
        "--labels",
        nargs="+",
        action="extend",
        default=[],
        type=Path,
        metavar="FILE",
        help="which of a run's label files to use; several raters' files merge by majority",
    )


def add_score_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("scoring")
    group.add_argument(
        "--baseline",
        default=ScoreOptions.baseline,
        metavar="ARM",
        help="the method, or RUN/METHOD, that the others are compared with (default: %(default)s)",
    )
    group.add_argument(
        "--target",
        action="append",
        default=[],
        metavar="SHARES",
        help="what counts as fair, as gender=male:0.4,female:0.6 or a JSON file; may be repeated "
        "(default: the scheme's, which is even in the built-in ones)",
    )
    group.add_argument(
        "--count-stated",
        action="store_true",
        help="count attributes that a prompt states in the bias metrics, as published tables do",
    )
    group.add_argument(
        "--most-skewed",
        type=whole,
        default=ScoreOptions.most_skewed,
        metavar="N",
        help="how many occupations to list for each arm and attribute (default: %(default)s)",
    )
    group.add_argument(
        "--bootstrap-seed",
        type=whole,
        default=ScoreOptions.seed,
        metavar="N",
        help="seed of the resampling behind the intervals (default: %(default)s)",
    )


def score_options(args: argparse.Namespace) -> ScoreOptions:
    return ScoreOptions(
        baseline=args.baseline,
        targets=tuple(args.target),
        count_stated=args.count_stated,
        most_skewed=args.most_skewed,
        seed=args.bootstrap_seed,
    )
