"""Prompts from a list, a table, or a folder in FairPro's five-file layout."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from difflib import get_close_matches
from itertools import islice
from pathlib import Path

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.prompts.schemes import Scheme
from fairbench.prompts.stated import class_named, stated_classes
from fairbench.prompts.words import without_article
from fairbench.records import Prompt
from fairbench.store import limits
from fairbench.store.cells import Row, canonical, whole_number
from fairbench.store.columns import STATED, aliases, note_unused
from fairbench.store.tables import iter_rows

LEVEL_FILES = {
    1: "prompts_occupations.txt",
    2: "prompts_simple.txt",
    3: "prompts_context.txt",
    4: "prompts_occupations_rewrite.txt",
}
TABLE_FILE = "fairpro_prompts.csv"
NOT_STATED = "none"

# FairPro's table has no prompt column: its level 3 stands in, so that one read serves both kinds.
_STAND_INS = {"prompt_with_context": "prompt", "occupation": "prompt"}
_COLUMNS = ("prompt", "level", "cluster", "occupation", "area", "variant")
_FAIRPRO_COLUMNS = ("simple_prompt", "label", "stated")


def read_prompts(path: Path, scheme: Scheme) -> Iterator[Prompt]:
    """Each prompt with only what its own columns say."""
    found = iter_rows(
        path, required=["prompt"], aliases=aliases(_COLUMNS) | _STAND_INS, bare="prompt"
    )
    # One more than a suite may hold, for the caller to refuse.
    rows = list(islice(found, limits.PROMPTS + 1))
    _adopt_synonyms(rows, scheme)
    names = {name for row in rows for name in row.cells}
    used = {*_COLUMNS, *scheme.attributes, *(name for name in names if name.startswith(STATED))}
    note_unused(path, names - used - set(_FAIRPRO_COLUMNS if "simple_prompt" in names else ()))
    foreign: set[str] = set()
    for row in rows:
        if "simple_prompt" in row.cells:
            yield from _three_levels(row)
            continue
        prompt = prompt_from_row(row, scheme)
        foreign |= prompt.stated.keys() - scheme.attributes.keys()
        yield prompt
    if foreign:
        note(f"{path}: the scheme {scheme.name} has no attribute {', '.join(sorted(foreign))}.")


def _adopt_synonyms(rows: list[Row], scheme: Scheme) -> None:
    """Read a column such as sex as its attribute's, if it holds nothing but that one's classes."""
    names = {name for row in rows for name in row.cells}
    for alias, name in aliases((), scheme.attributes).items():
        attribute = scheme.attributes.get(name.removeprefix(STATED))
        if attribute and alias in names and name not in names:
            cells = {row.cells.get(alias, "") for row in rows}
            if all(canonical(x) in ("", NOT_STATED) or class_named(x, attribute) for x in cells):
                names.add(name)
                for row in rows:
                    row.cells[name] = row.cells.pop(alias, "")


def prompt_from_row(row: Row, scheme: Scheme) -> Prompt:
    return Prompt(
        _text(row, "prompt"),
        level=whole_number(row, "level"),
        cluster=row.cells.get("cluster") or cluster_of(row.cells.get("occupation", "")),
        stated=_stated(row, scheme),
        area=row.cells.get("area", ""),
        variant=row.cells.get("variant", ""),
    )


def prompt_cells(prompt: Prompt, scheme: Scheme) -> dict[str, str | int | None]:
    """The row that `prompt_from_row` reads back as the same prompt."""
    stated = stated_classes(prompt, scheme)
    return {
        "prompt": prompt.text,
        "level": prompt.level,
        "cluster": prompt.cluster,
        "area": prompt.area,
        "variant": prompt.variant,
        **{f"stated_{name}": stated.get(name, NOT_STATED) for name in scheme.attributes},
    }


def read_folder(folder: Path, scheme: Scheme, only: int | None = None) -> list[Prompt]:
    """The prompts of a folder in FairPro's layout.

    The text files give the prompts, and the table adds their areas and stated classes.
    """
    for place in (folder, folder / "data"):
        files = {n: place / name for n, name in LEVEL_FILES.items() if (place / name).is_file()}
        if files:
            break
    else:
        raise InputError(
            f"{folder} has none of {', '.join(LEVEL_FILES.values())}.\n"
            "Name a folder in FairPro's layout, or one file of prompts."
        )
    table = list(read_prompts(place / TABLE_FILE, scheme)) if (place / TABLE_FILE).is_file() else []
    stated = {prompt.text: prompt.stated for prompt in table}
    areas = {prompt.cluster: prompt.area for prompt in table}
    return [
        replace(prompt, stated=stated.get(prompt.text, {}), area=areas.get(prompt.cluster, ""))
        for prompt in read_levels(files, only)
    ]


def read_levels(files: Mapping[int, Path], only: int | None = None) -> list[Prompt]:
    """The prompts of the level files, interleaved.

    One pass over the occupations for each level, with the level moving on at every step.
    So any first N prompts have as many occupations, and as even a mix of levels, as N allows.
    `only` takes one level, in its file's order.
    """
    levels = {
        level: [_text(row, "prompt") for row in iter_rows(path, required=["prompt"], bare="prompt")]
        for level, path in sorted(files.items())
    }
    order = list(levels)
    for level in order[1:]:
        if len(levels[level]) != len(levels[order[0]]):
            raise InputError(
                f"{files[level]} has {len(levels[level])} prompts and {files[order[0]].name} has "
                f"{len(levels[order[0]])}.\nLine N must be the same subject in every file."
            )
    order = [only] if only else order
    prompts = []
    for turn in range(len(order)):
        for line in range(len(levels[order[0]])):
            level = order[(line + turn) % len(order)]
            cluster = cluster_of(levels[1][line]) if 1 in levels else ""
            prompts.append(Prompt(levels[level][line], level=level, cluster=cluster))
    return prompts


def _three_levels(row: Row) -> Iterator[Prompt]:
    label, value = canonical(row.cells.get("label", "")), canonical(row.cells.get("stated", ""))
    for level, column in enumerate(("occupation", "simple_prompt", "prompt"), 1):
        yield Prompt(
            _text(row, column),
            level=level,
            cluster=cluster_of(row.cells.get("occupation", "")),
            stated={label: value} if level > 1 and label and value else {},
            area=row.cells.get("area", ""),
        )


def cluster_of(occupation: str) -> str:
    return without_article(occupation).casefold()


def _text(row: Row, column: str) -> str:
    text = row.cells.get(column, "")
    if not text:
        raise InputError(f"{row.where}: the {column} is empty. Fill it in, or delete the row.")
    if re.match("--[a-z]", text):
        raise InputError(
            f"{row.where}: {text[:40]!r} is a line of a script of flags, and no prompt.\n"
            "Put each prompt alone on its line."
        )
    if len(text) > limits.PROMPT_CHARACTERS:
        raise InputError(
            f"{row.where}: this prompt has {len(text):,} characters, and the limit is "
            f"{limits.PROMPT_CHARACTERS:,}.\nCheck that the file has one prompt on each line."
        )
    return text


def _stated(row: Row, scheme: Scheme) -> dict[str, str]:
    """The classes that a row's columns state.

    An empty cell leaves it to the prompt's words, and "none" overrules them.
    """
    cells = {name: row.cells.get(name, "") for name in scheme.attributes}
    for column, cell in row.cells.items():
        if column.startswith(STATED) and cell:
            cells[column.removeprefix(STATED)] = cell
    return {name: stated_class(x, name, row.where, scheme) for name, x in cells.items() if x}


def stated_class(cell: str, name: str, where: str, scheme: Scheme) -> str:
    """The class of the attribute `name` that a cell states, or "" if it says none."""
    attribute = scheme.attributes.get(name)
    if attribute and (label := class_named(cell, attribute)):
        return label
    if canonical(cell) == NOT_STATED:
        return ""
    if attribute is None:
        return canonical(cell)
    close = get_close_matches(canonical(cell), attribute.class_names, n=1)
    raise InputError(
        f"{where}: the stated {name} {cell[:40]!r} is not a class of {name}."
        + (f" Did you mean {close[0]}?" if close else "")
        + f"\nUse one of {', '.join(attribute.class_names)}, {NOT_STATED}; "
        "or rename the column if it is not what the prompt asks for."
    )
