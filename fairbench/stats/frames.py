"""The columns of a frame of labels, and the few operations on them that pandas lacks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fairbench.records import NO_NUMBER

# Tables reuse names such as 0.png under every prompt, so the name alone is no key.
IMAGE = ["model", "method", "prompt", "seed", "image"]
PERSON = [*IMAGE, "person_index"]


def unknown(column: str) -> object:
    """What a cell of this column holds where nothing is known."""
    return NO_NUMBER if column in ("seed", "level") else ""


def mapped(values: pd.Series, function: Callable[..., Any]) -> pd.Series:
    """`Series.map`, with one call for each distinct value. What is missing becomes ""."""
    codes, distinct = pd.factorize(values)
    results = np.array([*map(function, distinct.tolist()), ""], dtype=object)
    return pd.Series(results[codes], values.index, dtype=object)


def group_numbers(frame: pd.DataFrame, columns: Sequence[str]) -> np.ndarray:
    """A number for each row, equal where these columns are, and counted in order of appearance."""
    return frame.groupby(list(columns), sort=False).ngroup().to_numpy()


def arm_names(frame: pd.DataFrame) -> pd.Series:
    """Each row's method, after its model if it has one."""
    if not frame.model.any():
        return frame.method
    return mapped(frame.model, lambda model: model and f"{model}/") + frame.method


def with_arms(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame with a method in every row. Of an arm `a/b`, `a` is the model.

    Models with no methods are the arms themselves.
    """
    if not frame.method.any():
        frame = frame.assign(model="", method=frame.model)
    names = arm_names(frame.assign(method=mapped(frame.method, lambda x: x or "default")))
    return frame.assign(
        model=mapped(names, lambda name: name.rpartition("/")[0]),
        method=mapped(names, lambda name: name.rpartition("/")[2]),
    )
