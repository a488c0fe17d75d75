"""Which prompts and seeds a command works on."""

import argparse
import re
from pathlib import Path

from fairbench.cli.flags import positive
from fairbench.console import note
from fairbench.errors import InputError
from fairbench.methods.requests import Workload
from fairbench.prompts import official
from fairbench.prompts.files import LEVEL_FILES
from fairbench.prompts.schemes import Scheme, load_scheme
from fairbench.prompts.suites import SUITES, default_scheme, default_seeds, load_suite
from fairbench.store import limits
from fairbench.store.files import DATA


def add_suite_flags(parser: argparse.ArgumentParser, *names: str, default: str, shown: str) -> None:
    parser.add_argument(
        *names,
        "--suite",
        dest="suite",
        default=default,
        metavar="PROMPTS",
        help=f"a file of prompts, or a name from `fairbench suite list` (default: {shown})",
    )
    parser.add_argument("--limit", type=positive, metavar="N", help="only the first N prompts")
    parser.add_argument(
        "--seeds",
        type=positive,
        metavar="N",
        help="seeds 0 to N-1 for each prompt (default: 10; 9 for entigen, 4 for geneval)",
    )
    parser.add_argument(
        "--scheme",
        help="the attributes: fairpro, entigen, faircot or a JSON file (default: the suite's)",
    )


def add_replicate_flag(parser: argparse.ArgumentParser, *, pipeline_classes: bool = False) -> None:
    """args.replicate: where the FairPro authors' files are, or None.

    `pipeline_classes` marks a command that they run through their own pipeline classes, which
    treat the negative prompt differently from their generate.py.
    """
    parser.set_defaults(pipeline_classes=pipeline_classes)
    parser.add_argument(
        "--replicate",
        nargs="?",
        type=_clone,
        const=official.Repository(),
        metavar="CLONE",
        help="use the FairPro authors' own prompts, meta-prompt, sampling and negative prompts; "
        "their files are downloaded, or read from a clone of their repository",
    )


def _clone(text: str) -> official.Repository:
    repository = official.Repository(Path(text).expanduser())
    repository.check()
    return repository


def suite_scheme(args: argparse.Namespace) -> Scheme:
    return load_scheme(args.scheme or default_scheme(args.suite))


def suite_work(args: argparse.Namespace, scheme: Scheme | None = None) -> Workload:
    """`scheme` is for a command that has settled it already."""
    seeds = args.seeds or default_seeds(args.suite)
    if seeds > limits.SEEDS:
        raise InputError(f"--seeds {seeds}: the limit is {limits.SEEDS:,}. It is a count of seeds.")
    scheme = scheme or suite_scheme(args)
    authors = getattr(args, "replicate", None)
    suite = authors_suite(args.suite) if authors else args.suite
    prompts = load_suite(_shipped(suite), scheme, limit=args.limit, authors=authors)
    return Workload(suite, scheme, prompts, range(seeds))


def authors_suite(name: str) -> str:
    """Under --replicate, data/prompts_simple.txt is the authors' file, as in their commands."""
    for level, file in LEVEL_FILES.items():
        if Path(name) == Path("data", file) and is_ours(name):
            note(f"--replicate: {name} means the authors' file. Ours is the suite fairpro-{level}.")
            return f"{official.SUITE}-{level}"
    return name


def is_authors(suite: str, authors: official.Repository) -> bool:
    """Whether the FairPro authors ran these prompts."""
    if suite in SUITES:
        return suite.startswith(official.SUITE) or suite == "geneval"
    path = Path(suite).expanduser().resolve()
    clone = authors.clone and authors.clone.resolve()
    return clone is not None and (path == clone or path.is_relative_to(clone / "data"))


def is_ours(suite: str) -> bool:
    """Whether these are the FairPro-style prompts that ship with this package."""
    path = Path(_shipped(suite)).resolve()
    return bool(re.fullmatch("fairpro(-[1-4])?", suite)) or DATA.resolve() in (path, path.parent)


def _shipped(name: str) -> str | Path:
    """data/prompts_simple.txt means the shipped file, wherever the command is run."""
    path = Path(name)
    is_shipped = path.parent == Path("data") and not path.exists() and (DATA / path.name).is_file()
    return DATA / path.name if is_shipped else name
