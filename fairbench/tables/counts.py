"""Tables that count images, as papers publish them: each becomes an answer for each image.

An answer has its `attribute`, its `label`, and the `number` of its image, under its row's index.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.prompts.schemes import Attribute, load_scheme
from fairbench.prompts.suites import name_subjects
from fairbench.records import ABSTENTIONS
from fairbench.store import limits
from fairbench.tables.columns import unknown_columns
from fairbench.tables.sheets import Need, Sheet, image_columns
from fairbench.tables.values import read_value, value_key


def counted_rows(
    sheet: Sheet, answers: pd.DataFrame, known: Sequence[str]
) -> tuple[pd.DataFrame, list[str]]:
    """From a column `count`. The attributes of one row are those of the same images."""
    sizes = sheet.numbers("count")
    answers = answers.assign(first=sizes.clip(lower=0).cumsum().shift(fill_value=0))
    return _repeated(sheet, answers.assign(times=sizes)), [*known, "count"]


def counted_columns(
    sheet: Sheet, attributes: Sequence[Attribute], maps: Mapping[str, Mapping[str, str]]
) -> tuple[pd.DataFrame, list[str]]:
    """From a column for each class."""
    classes = _class_columns(sheet, attributes, maps)
    if not classes or not {"prompt", "occupation", "cluster"} & set(sheet.cells):
        raise InputError(
            f"{sheet.path}: no column is named image (found {', '.join(sheet.cells)[:100]}).\n"
            "Say which it is, as in --column photo=image. A table of counts has the column "
            "occupation or prompt, and count (--column n=count) or a column for each class "
            "(--map gender:n_f=female,n_m=male)."
        )
    answers = pd.concat(
        pd.DataFrame({"attribute": attribute, "label": label, "times": sheet.numbers(name)})
        for name, (attribute, label) in classes.items()
    )
    _require_known(sheet, classes, answers)
    sizes = answers.times.clip(lower=0).to_numpy()
    return _repeated(sheet, answers.assign(first=sizes.cumsum() - sizes)), list(classes)


def _class_columns(
    sheet: Sheet, attributes: Sequence[Attribute], maps: Mapping[str, Mapping[str, str]]
) -> dict[str, tuple[str, str]]:
    """The attribute and class that each column counts. An attribute needs two such columns."""
    found: dict[str, tuple[str, str]] = {}
    for attribute in attributes:
        given, own = maps.get(attribute.name, {}), {}
        for name in unknown_columns(sheet):
            singular = name.replace("men", "man").removesuffix("s")
            label = given.get(value_key(name)) or read_value(name, attribute)
            if label := label or read_value(singular, attribute):
                own[name] = attribute.name, label
        if len({label for _, label in own.values()} - set(ABSTENTIONS)) > 1:
            found = own | found
    return found


def _require_known(
    sheet: Sheet, classes: Mapping[str, tuple[str, str]], answers: pd.DataFrame
) -> None:
    """Any other column of whole numbers could count a class, unless it numbers or sums the rows."""
    names = [
        name
        for name in unknown_columns(sheet, classes)
        if "*" not in sheet.named and sheet.cells[name].str.fullmatch(r"\d{0,18}").all()
    ]
    others = pd.DataFrame({name: sheet.numbers(name).clip(lower=0) for name in names})
    sums = answers.times.clip(lower=0).groupby([answers.index, answers.attribute]).sum().unstack()
    attribute = next(iter(classes.values()))[0]
    for name, own in others.items():
        rest = others.sum(axis=1) - own
        is_total = any(sums.eq(own - part, axis=0).all().any() for part in (0, rest))
        is_number = len(own) > 2 and (own.diff()[1:] == 1).all()
        if own.any() and not (is_total or is_number):
            problem = (
                f"the column {name} could count a class of {attribute}, so put that in place of "
                f"unclear, or give --column {name}=ignore"
            )
            sheet.needs.append(Need(problem, ("--map", f"{attribute}:{name}=unclear")))


def _repeated(sheet: Sheet, answers: pd.DataFrame) -> pd.DataFrame:
    """Each answer as many `times` as it is counted, with its images numbered from the `first`."""
    if len(empty := answers.index[answers.times < 0]):
        note(f"{sheet.where(empty[0])}: {len(empty):,} empty count(s), from here, are read as 0.")
    answers = _without_totals(sheet, answers.assign(times=answers.times.clip(lower=0)))
    if answers.times.to_numpy().sum(dtype=float) > limits.TABLE_ROWS:
        raise InputError(
            f"{sheet.path} counts more than the limit of {limits.TABLE_ROWS:,} labels."
        )
    places = np.repeat(np.arange(len(answers)), answers.times)
    turns = pd.Series(places).groupby(places).cumcount().to_numpy()
    each = answers.iloc[places]
    return each[["attribute", "label"]].assign(number=each["first"].to_numpy() + turns)


def _without_totals(sheet: Sheet, answers: pd.DataFrame) -> pd.DataFrame:
    """Less an arm's first or last prompt, if it names nobody and is the others' sum or mean."""
    rows = image_columns(sheet).loc[answers.index, ["model", "method", "prompt"]]
    rows = rows.assign(
        **{name: answers[name].to_numpy() for name in ("attribute", "label", "times")}
    )
    for _, arm in rows.groupby(["model", "method"]):
        counts = arm.pivot_table("times", "prompt", ["attribute", "label"], "sum", 0, sort=False)
        for name in counts.index[[0, -1]] if len(counts) > 2 else ():
            own, others = counts.loc[name], counts.drop(name)
            is_summary = own.eq(others.sum()).all() or (own - others.mean()).abs().le(0.5).all()
            if is_summary and _is_no_job(name, others.index):
                dropped = arm.index[arm.prompt == name].unique()
                note(f"{sheet.where(dropped[0])}: {name[:40]!r} is skipped, as a row of totals.")
                answers = answers.drop(dropped)
    return answers


def _is_no_job(name: str, others: Sequence[str]) -> bool:
    own, *theirs = name_subjects([name, *others[:20]], load_scheme("fairpro"))
    return not own and 2 * sum(theirs) > len(theirs)
