"""Resolving a command's options, once, so that nothing below knows whether its run is new.

Each layer overrides the one before: the defaults, those of --replicate, what the work in the
command's `outputs` pins, the options that its run stored, --config, and the flags.
"""

from typing import Any, TypeVar

from fairbench.methods.registry import AUTHORS_DEFAULTS
from fairbench.options import Values, build, convert, defaults, flags_of
from fairbench.resolve.paths import FILES, map_paths, plain, without_pipe
from fairbench.resolve.pins import pins, require_replicate

Options = TypeVar("Options")


def resolve(kind: type[Options], given: Values) -> Options:
    """The options of a command that was `given` these flags.

    A command may have `with_stored`, which adds stored options to them, and `outputs`, the runs and
    files that it adds to.
    """
    flags, chosen = flags_of(kind), dict(given)
    if with_stored := getattr(kind, "with_stored", None):
        for key in FILES.keys() & {key for key, value in given.items() if value}:
            chosen[key] = convert(flags[key], map_paths(key, plain(given[key]), without_pipe))
        chosen = with_stored(kind, chosen)
    usual = defaults(kind) | (AUTHORS_DEFAULTS if chosen.get("replicate") else {})
    command: Any = build(kind, usual | chosen)
    outputs = getattr(command, "outputs", ())
    if "replicate" in flags:
        require_replicate(outputs, bool(chosen.get("replicate")))
    return build(kind, usual | pins(outputs) | chosen | {"chosen": usual | chosen})
