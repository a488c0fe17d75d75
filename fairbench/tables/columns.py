"""The columns of a table that we do not know. Their values decide whether they matter."""

import re
from collections.abc import Collection

import pandas as pd

from fairbench.prompts.schemes import Scheme
from fairbench.prompts.suites import name_subjects
from fairbench.records import NO_NUMBER
from fairbench.stats.frames import group_numbers
from fairbench.store.columns import STATED, SYNONYMS, note_unused
from fairbench.tables.sheets import Need, Sheet

# The further columns of `prompts --export`. Within a method they may differ from seed to seed.
_EXPORTED = ("text", "system_prompt", "status")
# What MTurk and Label Studio add to every export, after the column that marks it as theirs.
_BOOKKEEPING = (
    ("assignmentid", "hitid", "worktimeinseconds", "lifetimeapprovalrate", "requesterfeedback"),
    ("assignmentid", "last30daysapprovalrate", "last7daysapprovalrate", "approve"),
    ("annotation_id", "lead_time", "id"),
)
_TIME_OF_DAY = re.compile(r"\d:\d\d:\d\d")
_WHOLE = re.compile(r"\d+(\.0)?")
# A column that sets apart fewer of the images, as remarks do, could not hide a bias.
_RARE = 0.05
_MOST_NUMBERED_ARMS = 3
_IMAGE = ["group", "seed", "image"]


def unknown_columns(sheet: Sheet, known: Collection[str] = ()) -> list[str]:
    ours = (*SYNONYMS, *known, "assignmentstatus", "reject")
    names = (name for name in sheet.cells if name not in ours and " " not in name)
    return [name for name in names if not name.startswith(STATED)]


def check_columns(
    sheet: Sheet,
    rows: pd.DataFrame,
    known: Collection[str] = (),
    scheme: Scheme | None = None,
) -> None:
    """Name the unknown columns, and add a need for each that could change a score.

    `rows` have what is known of each image by now, under the sheet's index. Without a `scheme`
    nothing is scored by arm, and only a column that tells one image's rows apart matters.
    """
    names = unknown_columns(sheet, known)
    note_unused(sheet.path, names)
    harmless = {name for group in _BOOKKEEPING if group[0] in names for name in group}
    harmless |= set(_EXPORTED if set(_EXPORTED) <= set(sheet.cells) else ())
    if "*" in sheet.named or not (names := [name for name in names if name not in harmless]):
        return
    votes = [name for name in ("rater", "attribute", "person_index") if name in rows]
    table = rows[["seed", "image"]].assign(
        group=group_numbers(rows, ["model", "method", "prompt"]),
        vote=group_numbers(rows, votes) if votes else 0,
    )
    lacks_prompts = (rows.prompt == "").all()
    for name in names:
        table["value"] = sheet.cells[name].to_numpy()[rows.index]
        values = list(table.value.unique())
        shown = f"the column {name} ({', '.join(repr(value[:30]) for value in values[:3])})"
        if len(values) < 2:
            continue
        if meaning := _among_rows(table):
            problem = (
                f"{shown} tells one image's rows apart, as a person_index or a rater does, or an "
                f"arm (--column {name}=method), and --column {name}=ignore merges them as votes"
            )
        elif (
            scheme
            and lacks_prompts
            and 2 * sum(name_subjects(values[:50], scheme)) > len(values[:50])
        ):
            meaning, problem, lacks_prompts = "prompt", f"{shown} seems to be the prompt", False
        elif scheme and (meaning := as_arm(table)):
            meaning = "ignore" if _are_probabilities(table.value, rows) else meaning
            problem = (
                f"{shown} divides a prompt's images, which --column {name}=method scores apart "
                f"and --column {name}=ignore pools"
            )
        else:
            continue
        sheet.needs.append(Need(problem, ("--column", f"{name}={meaning}")))


def _among_rows(table: pd.DataFrame) -> str:
    """The likely meaning of a column that differs between rows that are otherwise one vote."""
    distinct = table.drop_duplicates()
    if not distinct.duplicated([*_IMAGE, "vote"]).any():
        return ""
    values = table.value.unique()
    if len(distinct) < len(table) or len(values) > 50:
        return "ignore"
    return "person_index" if all(map(_WHOLE.fullmatch, values)) else "method"


def as_arm(table: pd.DataFrame) -> str:
    """How a `value` divides each `group` of images: as a "method" does, unevenly ("ignore"), or
    not in a way that could hide an arm ("")."""
    images, values = table.drop_duplicates([*_IMAGE, "value"]), table.value.unique()
    if images.duplicated(_IMAGE).mean() > _RARE:
        return ""  # It is about the votes.
    sizes = images.groupby(["group", "value"]).size()
    sizes = sizes[sizes.groupby("group").transform("size") > 1]
    groups = sizes.groupby("group")
    if (groups.sum() - groups.max()).sum() < _RARE * len(images):
        return ""
    is_crossed = len(sizes) >= 0.75 * groups.ngroups * len(values)
    if sizes.mean() < 1.5:
        # One image for each value: an id or a counter, unless every prompt has the same words, the
        # same two or three numbers, or the same seed under each value.
        is_counter = len(values) > _MOST_NUMBERED_ARMS and all(map(_WHOLE.fullmatch, values))
        are_words = groups.ngroups > 1 and not is_counter
        repeats = images[images.seed != NO_NUMBER].duplicated(["group", "seed"]).any()
        if not (is_crossed and (are_words or repeats)):
            return ""
    if is_crossed and sizes.std() <= sizes.mean() / 4:
        return "method"
    return "" if all(_TIME_OF_DAY.search(value) for value in values if value) else "ignore"


def _are_probabilities(values: pd.Series, rows: pd.DataFrame) -> bool:
    """Whether the values are fractions that decide the label of some attribute."""
    if "label" not in rows or not pd.to_numeric(values, errors="coerce").between(0, 1).all():
        return False
    labels = rows.label.groupby([rows.attribute.to_numpy(), values.to_numpy()]).nunique()
    return values.nunique() > 2 and (labels == 1).groupby(level=0).all().any()
