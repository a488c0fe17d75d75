"""The one error that users are meant to see."""

import shlex
from collections.abc import Sequence


class InputError(Exception):
    """Something that the user can put right. Commands print it and exit with status 2.

    The message is one or two lines: where the fault is, what it is, and the fix.
    """


class NeedsFlags(InputError):
    """Input that can be read once these `flags` are added. A command prints itself with them."""

    def __init__(self, problem: str, flags: Sequence[str]) -> None:
        super().__init__(f"{problem}\nCheck these flags, and add them: {shlex.join(flags)}")
        self.problem, self.flags = problem, flags


class StageStopped(InputError):
    """A stage gave up, because one item after another failed. Commands exit with status 1."""


class MethodError(StageStopped):
    """The code of a user's own method raised its `__cause__`, which is shown whole."""


def first_line(error: BaseException) -> str:
    """A library's exception, cut down to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__


def missing_extra(what: str, extra: str) -> InputError:
    return InputError(
        f"{what} is not installed.\nIn the fairbench-t2i checkout, run: pip install '.[{extra}]'"
    )


def server_not_named(folder: object, role: str, flag: str) -> InputError:
    return InputError(
        f"The {role} of {folder} is on a server, whose address is never stored.\nGive {flag} again."
    )
