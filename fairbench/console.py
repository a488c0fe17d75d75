"""Notes, progress bars and reports of failed items. They go to standard error."""

import re
import sys
from collections.abc import Sequence
from functools import cache

from tqdm import tqdm

MINIATURE_WARNING = (
    "Made with a miniature model (random weights): the images are noise or the labels mean "
    "nothing. This checks the software and is not a finding."
)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Keep a prompt or a model's reply from driving the terminal."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text)


def note(text: str) -> None:
    tqdm.write(printable(text), file=sys.stderr)


@cache
def note_miniature() -> None:
    """Once for each command, however many of its stages use a miniature."""
    note(MINIATURE_WARNING)


def progress(total: int, description: str, unit: str) -> tqdm:
    # A batch job's log would otherwise gain ten lines a second for days.
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        total=total,
        desc=description,
        unit=unit,
        file=sys.stderr,
        mininterval=interval,
        maxinterval=60,
        smoothing=0.05,
    )


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def some_images(names: Sequence[str]) -> str:
    more = ", ..." if len(names) > 3 else ""
    return f"{len(names):,} image(s) ({', '.join(names[:3])}{more})"
