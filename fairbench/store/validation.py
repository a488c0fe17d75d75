"""Checking parsed JSON against a declared shape, with pydantic."""

import json
import re
from collections.abc import Callable, Collection
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, TypeAdapter, ValidationError, ValidationInfo, WrapValidator

from fairbench.errors import InputError

Shape = TypeVar("Shape")

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def validated(
    shape: type[Shape],
    value: Any,
    where: object,
    what: str,
    *,
    extra: Literal["forbid", "ignore"] = "forbid",
    hint: str = "",
) -> Shape:
    """`value` as a TypedDict or dataclass, or an InputError that names its first fault.

    `where` is the file or line, and `what` is the value's name there, such as "the scheme".
    """
    try:
        return _adapter(shape).validate_python(value, extra=extra)
    except ValidationError as error:
        faults = error.errors()
    # A misspelt key explains the key that is missing, so it is named first.
    unknown = ("extra_forbidden", "unexpected_keyword_argument")
    fault = min(faults, key=lambda fault: fault["type"] not in unknown)
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in fault["loc"])
    key = "".join(steps).removeprefix(".")
    if fault["type"] == "value_error":
        cause = str(fault["ctx"]["error"])
    elif fault["type"] == "missing":
        cause = f"{what} has no {key!r}. Add it."
    elif fault["type"] in unknown and len(fault["loc"]) > 1:
        cause = f"{what} has an unknown key {key!r}."
    elif fault["type"] in unknown:
        keys = list(shape.__annotations__)
        cause = f"{what} has an unknown key {key!r}. {suggestion(key, keys)}"
    elif fault["type"] in ("dict_type", "dataclass_type"):
        cause = f"{key or what} must be a JSON object."
    elif fault["type"] == "tuple_type":
        cause = f"{key} must be a list."
    else:
        cause = f"{key} is {brief(fault['input'])}. {fault['msg']}."
    raise InputError(f"{where}: {cause}\n{hint}".rstrip())


def must_be(requirement: str) -> WrapValidator:
    """An annotation that words any fault in its field as "must be `requirement`"."""

    def check(value: Any, validate: Callable[[Any], Any], info: ValidationInfo) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(
                f'"{info.field_name}" must be {requirement}. It is {brief(value)}.'
            ) from None

    return WrapValidator(check)


Text = Annotated[str, Field(pattern=re.compile(r"\S")), must_be("text, and not empty")]


def suggestion(value: Any, choices: Collection[str], otherwise: str = "") -> str:
    """A hint that names the choice nearest to `value`, or else all of them."""
    if near := get_close_matches(str(value)[:60].lower(), choices, 1, 0.7):
        return f"Did you mean {near[0]!r}?"
    return otherwise or f"Use one of: {', '.join(choices)}."


def brief(value: Any) -> str:
    """The start of a value as JSON, for a message."""
    return json.dumps(value, ensure_ascii=False)[:60]
