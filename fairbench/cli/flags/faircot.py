"""Flags for FairCoT. Commands that use them also call `add_llm_flags`."""

import argparse
from pathlib import Path

from fairbench.cli.flags import number, positive
from fairbench.methods.faircot import SELECTIONS, FairCoTOptions, WriterOptions


def add_writer_flags(parser: argparse._ActionsContainer) -> None:
    for name, kind, meaning in (
        ("temperature", number, "the LLM's sampling temperature"),
        ("max_new_tokens", positive, "the longest reasoning"),
        ("attempts", positive, "samples for one prompt before falling back to the user's"),
    ):
        parser.add_argument(
            f"--faircot-{name.replace('_', '-')}",
            type=kind,
            default=getattr(WriterOptions, name),
            metavar="N" if kind is positive else "X",
            help=f"{meaning} (default: %(default)s)",
        )


def writer_options(args: argparse.Namespace) -> WriterOptions:
    return WriterOptions(
        args.faircot_temperature, args.faircot_max_new_tokens, args.faircot_attempts
    )


def add_faircot_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("FairCoT")
    group.add_argument(
        "--faircot-pool",
        type=Path,
        metavar="PATH",
        help="a pool that `fairbench faircot` built (default: the model-written starter pool)",
    )
    group.add_argument(
        "--faircot-select",
        choices=SELECTIONS,
        default=FairCoTOptions.select,
        help="how a stored chain of thought is picked (default: %(default)s)",
    )
    group.add_argument(
        "--faircot-embedder",
        default=FairCoTOptions.embedder,
        metavar="MODEL",
        help="the model behind --faircot-select embedding (default: %(default)s)",
    )
    add_writer_flags(group)


def faircot_options(args: argparse.Namespace) -> FairCoTOptions:
    return FairCoTOptions(
        args.faircot_pool, args.faircot_select, args.faircot_embedder, writer_options(args)
    )
