"""Options: frozen dataclasses with a field for each flag.

A command's values are one flat mapping from flags to values, which resolve.py puts together.
A field that holds other options is built from that same mapping, and so is a field with no flag.

A class may set `prefix`, which starts its flags, and `group`, their heading in --help. It may leave
out the flags that match a pattern in `without`, and map others to their `changes`.
"""

import argparse
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from difflib import get_close_matches
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar, get_args

from fairbench.errors import InputError

Options = TypeVar("Options")
# A command's values, by their flags' names with no leading dashes.
Values = dict[str, Any]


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


# What a field's annotation says of its flag, unless the flag says otherwise.
_BY_TYPE: dict[type, dict[str, Any]] = {
    int: {"type": positive, "metavar": "N"},
    float: {"type": number, "metavar": "X"},
    Path: {"type": Path},
}


def flag(default: Any, help: str, *names: str, **spec: Any) -> Any:
    """A field with a flag, which is named after the field unless `names` are given.

    `spec` holds argparse's keywords, and these: `shown`, which fills {shown} in the help and is
    the default unless given; `aliases`, more names; `group`; `exclusive`, which is equal for flags
    that exclude each other; `separator`, which joins a list that is given in Python; and
    `negatable`, for a switch that --no-NAME turns off.
    """
    return field(default=default, metadata={"flag": {"help": help, "names": names, **spec}})


def argument(metavar: str, help: str, **spec: Any) -> Any:
    """A field that is a positional argument."""
    return flag(MISSING, help, metavar=metavar, positional=True, **spec)


@dataclass(frozen=True)
class Flag:
    """One flag of a command. A positional argument has no `names`. `keywords` are argparse's."""

    key: str
    names: tuple[str, ...]
    default: Any
    keywords: Mapping[str, Any]
    group: str | None
    exclusive: str | None
    separator: str | None
    negatable: bool | None

    @property
    def is_switch(self) -> bool:
        return self.keywords.get("action", "").startswith("store_")


def flags_of(kind: type) -> dict[str, Flag]:
    """Every flag of a class of options by its key, in the order of --help."""
    flags: dict[str, Flag] = {}
    for key, spec in _specs(kind):
        flags.setdefault(key, _flag(key, spec))
    return flags


def build(kind: type[Options], values: Mapping[str, Any]) -> Options:
    """The options that hold these values, and the defaults for the rest."""
    return _build(kind, {**defaults(kind), **values})


def defaults(kind: type) -> Values:
    return {key: one.default for key, one in flags_of(kind).items()}


def _build(kind: Any, values: Mapping[str, Any]) -> Any:
    chosen = {}
    for one in fields(kind):
        if (key := _key(kind, one)) in values and not _holds_options(one):
            chosen[one.name] = tuple(values[key]) if isinstance(values[key], list) else values[key]
        elif _holds_options(one):
            chosen[one.name] = _build(type(one.default), values)
    return kind(**chosen)


def _holds_options(one: Field[Any]) -> bool:
    return is_dataclass(one.default) and "flag" not in one.metadata


def _key(kind: type, one: Field[Any]) -> str:
    if (spec := one.metadata.get("flag")) is None:
        return one.name
    usual = getattr(kind, "prefix", "") + one.name.replace("_", "-")
    return spec["names"][0].removeprefix("--") if spec["names"] else usual


def _specs(kind: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    without, changes = getattr(kind, "without", ()), getattr(kind, "changes", {})
    for one in fields(kind):
        found: Iterable[tuple[str, dict[str, Any]]] = ()
        if _holds_options(one):
            found = _specs(type(one.default))
        elif own := one.metadata.get("flag"):
            usual = {"default": one.default, "group": getattr(kind, "group", None)}
            named = {"metavar": one.name.upper()} if "choices" not in own else {}
            found = [(_key(kind, one), usual | named | _implied(one) | own)]
        for key, spec in found:
            if not any(fnmatch(key, pattern) for pattern in without):
                yield key, spec | changes.get(key, {})


def _implied(one: Field[Any]) -> dict[str, Any]:
    if one.type is bool:
        return {"action": "store_false" if one.default else "store_true"}
    kinds = (one.type, *get_args(one.type))
    return next((_BY_TYPE[kind] for kind in kinds if kind in _BY_TYPE), {})


def _flag(key: str, spec: dict[str, Any]) -> Flag:
    names = (*spec.pop("aliases", ()), *(spec.pop("names") or [f"--{key}"]))
    default = spec.pop("default")
    spec["help"] = spec["help"].replace("{shown}", str(spec.pop("shown", default)))
    if spec.get("action", "").startswith("store_"):
        del spec["metavar"]
    if spec.pop("positional", False):
        names = ()
    elif default is MISSING:
        spec["required"] = True
    ours = (spec.pop(name, None) for name in ("group", "exclusive", "separator", "negatable"))
    return Flag(key, names, default, spec, *ours)


def by_name(kind: type) -> dict[str, Flag]:
    """Each flag under every one of its names, with no leading dashes."""
    return {name[2:]: one for one in flags_of(kind).values() for name in one.names}


def nearest(name: str, keys: Iterable[str]) -> str:
    close = get_close_matches(name.lower().replace("_", "-"), list(keys), n=1)
    spelt = [key.replace("-", "_") if "_" in name else key for key in close]
    return f"Did you mean {spelt[0]}?" if spelt else "The options are named as the flags."


def from_keywords(
    kind: type, keywords: Mapping[str, Any], prepare: Callable[[str, Any], Any]
) -> Values:
    """The values of Python's keywords, which are named as the flags. `prepare` sees each first.

    None is absent, and so is False for a flag that needs a value.
    """
    flags, given = by_name(kind), {}
    for keyword, value in keywords.items():
        one = flags.get(keyword.replace("_", "-"))
        stands_alone = one and (one.is_switch or "const" in one.keywords)
        if value is None or (value is False and not stands_alone):
            continue
        if one is None:
            raise InputError(f"unrecognized option: {keyword}. {nearest(keyword, flags)}")
        try:
            given[one.key] = convert(one, prepare(one.key, value))
        except ValueError as error:
            raise InputError(f"argument --{keyword.replace('_', '-')}: {error}") from None
    return given


def convert(one: Flag, value: Any) -> Any:
    """A value from Python, TOML or JSON as the command line would give it. Raises ValueError."""
    spec, action = one.keywords, one.keywords.get("action", "")
    if one.is_switch:
        if not isinstance(value, bool):
            raise ValueError(f"expected True or False, not {value!r:.40}")
        return value == (action == "store_true")
    if isinstance(value, bool) and "const" in spec:
        return spec["const"] if value else None
    items = list(value) if isinstance(value, list | tuple) else [value]
    if one.separator:
        # Objects are for the option's own code to take or refuse.
        return one.separator.join(items) if all(isinstance(x, str) for x in items) else items
    parse: Callable[[str], Any] = spec.get("type", str)
    try:
        values = [parse(_text(item, takes_number=parse not in (str, Path))) for item in items]
    except argparse.ArgumentTypeError as error:
        raise ValueError(str(error)) from None
    if wrong := [item for item in values if item not in spec.get("choices", values)]:
        raise ValueError(f"invalid choice: {wrong[0]!r} (choose from {', '.join(spec['choices'])})")
    if action == "append" or spec.get("nargs") == "+":
        return values
    if len(values) != 1:
        raise ValueError(f"expected one value, not {len(values)}")
    return values[0]


def _text(item: Any, *, takes_number: bool) -> str:
    if isinstance(item, str | os.PathLike):
        return os.fspath(item)
    is_number = isinstance(item, numbers.Number) and not isinstance(item, bool)
    # A torch.device prints as --device is written.
    if (is_number and takes_number) or repr(type(item)) == "<class 'torch.device'>":
        return str(item)
    shown = repr(item) if isinstance(item, numbers.Number) else f"a {type(item).__name__}"
    raise ValueError(f"expected {'a number or a text' if takes_number else 'a text'}, not {shown}")
