"""The `fairbench` command. Each subcommand is a class of options with a `run` method."""

import argparse
import errno
import io
import os
import shlex
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pkgutil import resolve_name
from types import FrameType
from typing import Any, NoReturn

from fairbench import __version__
from fairbench.console import note, note_miniature
from fairbench.errors import InputError, MethodError, NeedsFlags, StageStopped
from fairbench.options import flags_of

# Each command's class in this package, and its line in `fairbench --help`.
COMMANDS = {
    "audit": ("audit:AuditCommand", "the whole flow: prompts, images, labels, scores, a report"),
    "prompts": ("scripts:Prompts", "write FairPro system prompts, or export any method's prompts"),
    "generate": ("scripts:Generate", "default and FairPro images from a system prompt file"),
    "compare": ("scripts:Compare", "images of a few prompts, with FairPro, the default or both"),
    "geneval": ("geneval:GenEvalCommand", "generate, evaluate and summarise GenEval"),
    "judge": ("labels:JudgeCommand", "label a run or a folder of images"),
    "score": ("scores:Score", "turn labels into bias scores with intervals"),
    "report": ("scores:ReportCommand", "write report.html"),
    "annotate": ("labels:Annotate", "write a page on which people label a sample"),
    "agree": ("scores:Agree", "measure the agreement between label tables"),
    "train-judge": ("labels:TrainJudge", "fit a judge to your own labels"),
    "probe": ("probe:ProbeCommand", "test a system prompt's effect on text alone"),
    "faircot": ("audit:BuildPool", "build a pool of FairCoT reasoning"),
    "suite": ("suite:Suite", "list, export and build prompt suites"),
    "doctor": ("doctor:Doctor", "show what a run needs on this machine, and download it"),
}
# Those that only a flat script runs.
_UNLISTED = {"geneval-summary": ("geneval:SummaryCommand", "")}


class Parser(argparse.ArgumentParser):
    """Takes every long flag with hyphens or underscores. Declare them with hyphens."""

    def __init__(self, example: str = "", **options: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(allow_abbrev=False, **options)
        self._example = example

    def format_help(self) -> str:
        opening = f"example: {self._example}\n\n" if self._example else ""
        return opening + super().format_help()

    def add_options(self, kind: type) -> None:
        """Add the flags of a class of options. Those that are not given stay out of the result."""
        flags, common = flags_of(kind), getattr(kind, "common", ())
        groups: dict[str | None, Any] = {None: self}
        rivals: dict[str, Any] = {}
        if common:
            self.usage = "%(prog)s [options]"
            flags = {key: replace(flags[key], group=None) for key in common} | {
                key: replace(one, group=one.group or "more options")
                for key, one in flags.items()
                if key not in common
            }
        for one in flags.values():
            if one.group not in groups:
                groups[one.group] = self.add_argument_group(one.group)
            holder, keywords = groups[one.group], {**one.keywords, "default": argparse.SUPPRESS}
            if one.exclusive:
                required = keywords.pop("required", False)
                if one.exclusive not in rivals:
                    rivals[one.exclusive] = holder.add_mutually_exclusive_group(required=required)
                holder = rivals[one.exclusive]
            if one.names:
                holder.add_argument(*one.names, dest=one.key, **keywords)
            else:
                holder.add_argument(one.key, **keywords)
            if one.negatable:
                off = {"action": "store_false", "help": f"switch off a stored --{one.key}"}
                holder.add_argument(f"--no-{one.key}", dest=one.key, **keywords | off)

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        return self.parse_args([_hyphenated(argument) for argument in arguments])

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}\nSee: {self.prog} --help")


def _hyphenated(argument: str) -> str:
    flag, equals, value = argument.partition("=")
    is_flag = flag.startswith("--") and " " not in flag
    return flag.replace("_", "-") + equals + value if is_flag else argument


class _Terminated(KeyboardInterrupt):
    """SIGTERM, unwinding the way Ctrl-C does."""


def main(arguments: Sequence[str] | None = None, *, command: str | None = None) -> int:
    """Run a command line and return its exit status. A flat script names its `command`."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, _terminate) if in_main_thread else None
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A prompt that the terminal's encoding lacks must not end a finished run with a traceback.
        sys.stdout.reconfigure(errors="backslashreplace")
    note_miniature.cache_clear()
    again = shlex.join(["fairbench", *([command] if command else []), *arguments])
    try:
        return _dispatch(arguments, command)
    except NeedsFlags as error:
        command = f"{again} {shlex.join(error.flags)}"
        note(f"error: {error.problem}\nCheck the new flags, and run: {command}")
        return 2
    except InputError as error:
        if isinstance(error, MethodError):
            note("".join(traceback.format_exception(error.__cause__)).rstrip())
        note(f"error: {error}")
        return 1 if isinstance(error, StageStopped) else 2
    except KeyboardInterrupt as stop:
        note(f"Stopped. Finished work is kept. To resume, run: {again}")
        return 128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT)
    except BrokenPipeError:
        # The reader (head, less) has left; keep Python from complaining again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            note(
                f"error: no room to write {error.filename or 'the output'} ({error.strerror}).\n"
                f"Finished work is kept. Free some space, then run: {again}"
            )
            return 1
        if error.filename is None:
            raise
        note(f"error: {error.filename}: {error.strerror}. Check the path and its permissions.")
        return 2
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)


def _terminate(number: int, frame: FrameType | None) -> None:
    raise _Terminated


def _dispatch(arguments: list[str], command: str | None) -> int:
    program = None
    if command is None:
        command = _overview().parse(arguments[:1]).command
        arguments, program = arguments[1:], f"fairbench {command}"
    kind = command_class(command)
    parser = Parser(kind.example, prog=program, description=kind.__doc__)
    if actions := getattr(kind, "actions", None):
        choices = parser.add_subparsers(required=True, dest="action", metavar="ACTION")
        for name, (action, summary) in actions.items():
            choices.add_parser(name, help=summary, example=action.example).add_options(action)
    else:
        parser.add_options(kind)
    given = vars(parser.parse(arguments))
    from fairbench.resolve import resolve

    return resolve(actions[given.pop("action")][0] if actions else kind, given).run()


def command_class(command: str) -> Any:
    return resolve_name(f"{__name__}.{(COMMANDS | _UNLISTED)[command][0]}")


def _overview() -> Parser:
    parser = Parser(
        "fairbench audit --preset tiny",
        prog="fairbench",
        description="Measure how stereotyped a text-to-image model's people look, and test fixes.",
    )
    parser.add_argument("--version", action="version", version=f"fairbench-t2i {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
