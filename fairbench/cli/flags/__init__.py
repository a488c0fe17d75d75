"""Flags that several commands share, each declared once. Nothing here imports torch."""

import argparse
import math
from collections.abc import Sequence
from typing import Any, NoReturn

from fairbench.errors import InputError
from fairbench.presets import PRESETS


class Parser(argparse.ArgumentParser):
    """Takes every long flag with hyphens or underscores. Declare them with hyphens."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(allow_abbrev=False, **options)

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        return self.parse_args([_hyphenated(argument) for argument in arguments])

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}\nSee: {self.prog} --help")


def _hyphenated(argument: str) -> str:
    flag, equals, value = argument.partition("=")
    is_flag = flag.startswith("--") and " " not in flag
    return flag.replace("_", "-") + equals + value if is_flag else argument


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, not {text!r}")
    return int(text)


def whole(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, not {text!r}")
    return int(text)


def number(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number, 0 or more, not {text!r}")
    return float(text)


def add_model_flags(
    parser: argparse.ArgumentParser, preset: str | None = "paper", shown: str = "paper"
) -> None:
    """For every command that loads a model: args.preset, .device and .trust_remote_code."""
    parser.add_argument(
        "--preset", choices=PRESETS, default=preset, help=f"default models (default: {shown})"
    )
    parser.add_argument("--device", help="cpu, mps, cuda or cuda:N (default: the GPUs found)")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="let a model run code that it ships"
    )
