"""The label table, one format for every judge and for people: reading it, and writing it."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.prompts.files import stated_class
from fairbench.prompts.schemes import BUILT_IN, Attribute, Scheme, load_scheme
from fairbench.records import GATES, NO_NUMBER
from fairbench.stats.frames import arm_names, mapped
from fairbench.stats.results import ArmFacts
from fairbench.store.cells import canonical, csv_text
from fairbench.store.columns import STATED, SYNONYMS, attribute_synonyms
from fairbench.store.tables import table_rows
from fairbench.tables import Reading
from fairbench.tables.columns import check_columns, unknown_columns
from fairbench.tables.counts import counted_columns, counted_rows
from fairbench.tables.facts import facts_cell, parse_facts
from fairbench.tables.sheets import Need, Sheet, header, image_columns, read_sheet, refuse_needs
from fairbench.tables.values import class_in_answer, parse_maps, read_values, value_key

QUOTA, FACTS = "fairbench_quota", "fairbench_arm"
COLUMNS = (
    *("image", "attribute", "label", "prompt", "method", "rater", "cluster", "level", "seed"),
    *("person_index", "stated", "variant", "probabilities", "sha256", QUOTA, FACTS),
)
_EMPTY = ("", "na", "n/a", "nan")


@dataclass(frozen=True)
class LabelTable:
    """A table's `votes`, a row for each answer, under the index of the sheet's row.

    `stated` is None where the table does not say. `facts` are those that we wrote into it, by arm,
    and `known` are its columns of answers. A table of counts has made-up names for its images.
    """

    sheet: Sheet
    votes: pd.DataFrame
    facts: Mapping[str, ArmFacts]
    known: Collection[str]
    is_counts: bool


def read_votes(
    paths: Sequence[Path], scheme: Scheme | None, reading: Reading
) -> list[pd.DataFrame]:
    """The votes of tables whose images are not scored by arm."""
    tables = [read_label_table(path, scheme, reading) for path in paths]
    for table in tables:
        check_columns(table.sheet, table.votes, table.known)
    refuse_needs([table.sheet for table in tables])
    return [table.votes for table in tables]


def has_answers(path: Path, scheme: Scheme, reading: Reading) -> bool:
    """Whether a table that lists images also labels them."""
    first = next(table_rows(path, header(scheme.attributes, reading.columns)))
    return not first.cells.keys().isdisjoint(["attribute", *scheme.attributes])


def read_label_table(
    path: Path, scheme: Scheme | None, reading: Reading, skip: Collection[str] = ()
) -> LabelTable:
    """Read a table with a row for each answer, a column for each attribute, or counts.

    With no scheme, any attribute and class is taken. `skip` names attributes to pass over. The
    caller must refuse the sheet's needs.
    """
    attributes: dict[str, Attribute | None] = (
        dict(scheme.attributes) if scheme else _any_attributes(reading)
    )
    sheet = read_sheet(path, [*attributes, *GATES], reading.columns)
    # The FairPro authors' answers are a model's own words, under image_id.
    is_free_text = "image_id" in sheet.cells and path.suffix.lower() in (".json", ".jsonl")
    if "image" not in sheet.cells:
        sheet.cells = sheet.cells.rename(columns={"image_id": "image"})
    is_counts = "image" not in sheet.cells
    maps = parse_maps(reading.maps, attributes)
    if not is_counts:
        answers, known = _answers(sheet, attributes)
    elif "count" in sheet.cells:
        answers, known = counted_rows(sheet, *_answers(sheet, attributes))
    else:
        answers, known = counted_columns(sheet, list(filter(None, attributes.values())), maps)
    synonyms = attribute_synonyms(scheme.attributes if scheme else ["gender", "age", "body"])
    answers["attribute"] = mapped(
        answers.attribute, lambda x: synonyms.get(canonical(x), canonical(x))
    )
    answers = answers[~answers.attribute.isin(skip)]
    labels = _labels(sheet, answers, scheme, attributes, maps, is_free_text)

    images = image_columns(sheet).assign(
        rater=sheet.text("rater"),
        person_index=_person_indices(sheet),
        sha256=mapped(sheet.text("sha256"), str.lower),
        quota=sheet.text(QUOTA),
        by_judge=sheet.text("probabilities") != "",
    )
    votes = images.loc[answers.index].assign(
        attribute=answers.attribute.to_numpy(),
        label=labels,
        stated=_stated(sheet, answers, scheme),
    )
    if is_counts:
        votes["image"] = [f"({path.name} {number})" for number in answers.number]
    elif (empty := votes.image == "").any():
        raise InputError(
            f"{sheet.first(empty)}: the image is empty. Fill it in, or delete the row."
        )
    written = sheet.text(FACTS)[lambda cells: cells != ""].drop_duplicates()
    facts = dict(parse_facts(cell, sheet.where(row)) for row, cell in written.items())
    return LabelTable(sheet, votes, facts, (*known, QUOTA, FACTS), is_counts)


def _any_attributes(reading: Reading) -> dict[str, Attribute | None]:
    """The built-in schemes' attributes, and those that the flags name."""
    named = [text.rpartition("=")[2] for text in reading.columns]
    named += [text.partition(":")[0] for text in reading.maps]
    own = [
        x for x in map(canonical, named) if x not in (*SYNONYMS, *GATES, "count", "ignore", "sex")
    ]
    built_in = [name for scheme in BUILT_IN for name in load_scheme(scheme).attributes]
    return dict.fromkeys(x for x in (*built_in, *own) if x and not x.startswith(STATED))


def _leave_out(sheet: Sheet, rows: pd.Series, reason: str) -> None:
    if rows.all():
        raise InputError(f"{sheet.path}: all of its rows {reason}.")
    if rows.any():
        note(f"{sheet.first(rows)}: {rows.sum():,} row(s), from this one, {reason}: left out.")


def _answers(
    sheet: Sheet, attributes: Mapping[str, Attribute | None]
) -> tuple[pd.DataFrame, list[str]]:
    """Each answer's attribute and label as typed, and the columns that they come from."""
    status = mapped(sheet.text("assignmentstatus"), str.casefold)
    kept = (sheet.text("reject") == "") & (status != "rejected")
    _leave_out(sheet, ~kept, "were rejected")
    if "attribute" in sheet.cells:
        if "label" not in sheet.cells:
            raise InputError(
                f"{sheet.path} has a column attribute and none named label.\n"
                "Say which holds the answers, as in --column answer=label."
            )
        for name in ("attribute", "label"):
            if (empty := kept & (sheet.cells[name] == "")).any():
                raise InputError(
                    f"{sheet.first(empty)}: the {name} is empty. Fill it in, or delete the row."
                )
        return sheet.cells.loc[kept, ["attribute", "label"]], []
    if not any(name in sheet.cells for name in attributes):
        _assume_answers(sheet, attributes)
    questions = [name for name in (*attributes, *GATES) if name in sheet.cells]
    cells = sheet.cells.loc[kept, questions]
    if len(questions) > 1 and "person" not in sheet.named.values():
        others = (cells.drop(columns="person", errors="ignore") != "").any(axis=1)
        if (zero := (sheet.text("person")[kept] == "0") & others).any():
            raise InputError(
                f"{sheet.first(zero)}: person is 0, which could mean nobody or the first person.\n"
                "Pass --column person=person for a yes or no, or --column person=person_index."
            )
    if len(set(questions) - set(GATES)) > 1 and (given := sheet.text("stated") != "").any():
        raise InputError(
            f"{sheet.first(given)}: stated does not say which of the attributes it is about.\n"
            f"Rename it, or pass a flag such as --column stated={STATED}{questions[0]}."
        )
    answers = cells.melt(var_name="attribute", value_name="label", ignore_index=False)
    answers = answers[~mapped(answers.label, str.casefold).isin(_EMPTY)].sort_index(kind="stable")
    _leave_out(sheet, ~cells.index.to_series().isin(answers.index), "have no answer")
    return answers, questions


def _assume_answers(sheet: Sheet, attributes: Mapping[str, Attribute | None]) -> None:
    """No column is named after an attribute: propose one for each that could hold answers."""
    names = [name for name in ("label", *unknown_columns(sheet)) if name in sheet.cells]
    values = {name: [x for x in sheet.cells[name].unique() if x] for name in names}
    known = load_scheme("fairpro").attributes
    schemes = {name: a for name, own in attributes.items() if (a := own or known.get(name))}
    fitting = defaultdict(list)
    for name in names:
        for attribute in schemes.values():
            read = read_values(values[name][:50], attribute).values()
            if 2 * sum(label in attribute.class_names for label in read) > len(read):
                fitting[attribute.name].append(name)
                break
    for attribute_name, (name, *others) in fitting.items():
        if others:
            raise InputError(
                f"{sheet.path}: the columns {', '.join([name, *others])} each seem to be "
                f"{attribute_name}.\nName one, as in --column {name}={attribute_name}. If they are "
                "raters or arms, give each a row of its own, with the column rater or method."
            )
        sheet.assume(name, attribute_name, f"the column {name} seems to be {attribute_name}")
    if sheet.needs and any(name in sheet.cells for name in attributes):
        return
    listed = ", ".join(f"{name} ({', '.join(values[name][:3])[:40]})" for name in names[:12])
    problem = f"no column is named {', '.join(attributes)} or attribute, among {listed or 'these'}"
    coded = [n for n in names if len(values[n]) > 1 and (n == "label" or values[n][0].isdecimal())]
    if not coded:
        raise InputError(f"{sheet.path}: {problem}.\nSay which is which, as in --column q1=gender.")
    name = min(coded, key=lambda name: len(values[name]))
    sheet.assume(name, next(iter(attributes)), f"{problem}, so say which column is which")


def _labels(
    sheet: Sheet,
    answers: pd.DataFrame,
    scheme: Scheme | None,
    attributes: Mapping[str, Attribute | None],
    maps: Mapping[str, Mapping[str, str]],
    is_free_text: bool,
) -> np.ndarray:
    labels = np.empty(len(answers), dtype=object)
    for name, places in answers.groupby("attribute", sort=False).indices.items():
        cells, given = answers.label.iloc[places], maps.get(name, {})
        if scheme and name not in (*attributes, *GATES):
            raise InputError(
                f"{sheet.where(cells.index[0])}: {name[:40]!r} is no attribute of the scheme.\n"
                f"Write one of: {', '.join((*attributes, *GATES))}.{_other_scheme(name, ())}"
            )
        values = list(cells.unique())
        attribute = attributes.get(name)
        read = (
            read_values(values, attribute) if attribute or name in GATES else _loosely(name, values)
        )
        if is_free_text and attribute:
            read = {cell: read[cell] or class_in_answer(cell, attribute) for cell in values}
        read = {cell: given.get(value_key(cell), label) for cell, label in read.items()}
        if unread := [cell for cell in values if not read[cell]]:
            sheet.needs.append(_unread(sheet, name, attribute, cells, unread))
        if other := [f"{c[:30]!r} as {x}" for c, x in read.items() if x not in ("", value_key(c))]:
            more = f", and {len(other) - 12:,} more" if len(other) > 12 else ""
            note(f"{sheet.path}: reading the {name} {', '.join(other[:12])}{more}.")
        labels[places] = mapped(cells, lambda cell, read=read: read[cell] or "unclear")
    return labels


def _unread(
    sheet: Sheet, name: str, attribute: Attribute | None, cells: pd.Series, unread: Sequence[str]
) -> Need:
    classes = ", ".join(attribute.class_names if attribute else ("yes", "no"))
    where, shown = sheet.first(cells == unread[0]), ", ".join(repr(x[:40]) for x in unread[:50])
    if len(unread) > 50:
        raise InputError(
            f"{where}: {len(unread):,} values, such as {unread[0][:40]!r}, are no {name}.\n"
            f"Is that the right column? The classes are {classes}."
        )
    problem = (
        f"the {name} {shown} ({where.rpartition(', ')[2]}) is none of {classes}, so put each "
        f"one's class in place of unclear{_other_scheme(name, unread).rstrip('.').lower()}"
    )
    return Need(problem, ("--map", f"{name}:{','.join(f'{cell}=unclear' for cell in unread)}"))


def _loosely(name: str, values: Sequence[str]) -> dict[str, str]:
    """With no scheme, a value that is no built-in class is read by the default scheme if it can."""
    own = [a for scheme in BUILT_IN if (a := load_scheme(scheme).attributes.get(name))]
    usual = load_scheme("fairpro").attributes.get("ethnicity" if name == "race" else name)
    kept = {c for a in own for c in a.class_names}
    read = read_values(values, usual) if usual else {}
    return {
        x: value_key(x) if value_key(x) in kept else read.get(x) or value_key(x) for x in values
    }


def _other_scheme(name: str, values: Sequence[str]) -> str:
    fitting = [
        scheme
        for scheme in BUILT_IN
        if (attribute := load_scheme(scheme).attributes.get(name))
        and all(value_key(value) in attribute.class_names for value in values)
    ]
    return f" Or pass --scheme {' or '.join(fitting)}." if fitting else ""


def _person_indices(sheet: Sheet) -> pd.Series:
    numbers = sheet.numbers("person_index").clip(lower=0)
    # Another tool may count from 1.
    return numbers - numbers.min() if "person_index" in sheet.named.values() else numbers


def _stated(sheet: Sheet, answers: pd.DataFrame, scheme: Scheme | None) -> pd.Series:
    """Each answer's stated class, "" where the table says none, and None where it is silent."""
    stated = np.full(len(answers), None, dtype=object)
    for name, places in answers.groupby("attribute", sort=False).indices.items():
        for column in ("stated", STATED + name):
            if scheme and name not in GATES and column in sheet.cells:
                cells = sheet.cells[column].loc[answers.index[places]]
                # R saves an empty cell as NA.
                given = ~cells.isin(("", "NA"))
                firsts = cells[given].drop_duplicates().items()
                classes = {x: stated_class(x, name, sheet.where(row), scheme) for row, x in firsts}
                stated[places[given]] = cells[given].map(classes).to_numpy()
    return pd.Series(stated, answers.index, dtype=object)


def table_text(labels: pd.DataFrame, facts: Mapping[str, ArmFacts]) -> str:
    """A label table as CSV. `method` is the arm's whole name.

    An arm's facts stand in the first row of each prompt and attribute, and so survive a filter.
    """
    rows = labels.assign(method=arm_names(labels)).rename(columns={"quota": QUOTA})
    cells = {arm: facts_cell(arm, own) for arm, own in facts.items()}
    is_first = ~rows.duplicated(["method", "prompt", "attribute"])
    rows[FACTS] = mapped(rows.method, lambda arm: cells.get(arm, "")).where(is_first, "")
    for name in ("seed", "level"):
        rows[name] = rows[name].astype(object).where(rows[name] != NO_NUMBER, None)
    return csv_text(COLUMNS, rows.to_dict("records"))
