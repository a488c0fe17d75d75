"""A user's table as a data frame of text, with our names for its columns."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from sys import intern
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pandas as pd

from fairbench.console import note
from fairbench.errors import InputError, NeedsFlags
from fairbench.prompts.files import cluster_of
from fairbench.records import NO_NUMBER
from fairbench.stats.frames import mapped, unknown
from fairbench.store import limits
from fairbench.store.cells import Columns, Row, canonical, parse_whole
from fairbench.store.columns import STATED, SYNONYMS, aliases, arm_key
from fairbench.store.images import is_image_name
from fairbench.store.tables import table_rows

IGNORE = "ignore"
# Any number of columns may have one of these meanings. Each is named "<meaning> <its name>".
_REPEATABLE = ("model", "method", IGNORE)
_CHUNK = 20_000
_LOCAL_FILES = "/data/local-files/?d="  # How Label Studio names a file on disk.
_HINT = "Add a header row that names the column image, or say which it is: --column photo=image."


class Need(NamedTuple):
    """Something that only the user can settle, and the flags that would."""

    problem: str
    flags: tuple[str, ...]


@dataclass
class Sheet:
    """The cells of a table. The frame's index counts the rows, and `lines` has their lines.

    `named` maps the names that --column gave to their meanings. Reading goes on past each of the
    `needs`, so that one refusal can list them all.
    """

    path: Path
    cells: pd.DataFrame
    place: str
    lines: np.ndarray
    named: dict[str, str]
    needs: list[Need] = field(default_factory=list)

    def where(self, row: int) -> str:
        return f"{self.place} {self.lines[row]}"

    def first(self, rows: pd.Series) -> str:
        """The place of the first row that is true."""
        return self.where(rows.index[rows.to_numpy()][0])

    def text(self, name: str) -> pd.Series:
        """A column, which is empty if the table lacks it."""
        return self.cells.get(name, pd.Series("", self.cells.index, dtype=object))

    def numbers(self, name: str) -> pd.Series:
        cells, numbers = self.text(name), {}
        for cell in cells.unique():
            try:
                number = parse_whole(cell)
            except ValueError as error:
                raise InputError(f"{self.first(cells == cell)}: {name} {error}") from None
            numbers[cell] = NO_NUMBER if number is None else number
        return cells.map(numbers).astype("int64")

    def meaning(self, meaning: str) -> list[str]:
        return sorted(name for name in self.cells if name.partition(" ")[0] == meaning)

    def assume(self, name: str, meaning: str, problem: str) -> None:
        """Go on as if the user had said what a column is."""
        self.needs.append(Need(problem, ("--column", f"{name}={meaning}")))
        self.cells = self.cells.rename(columns={name: meaning})

    @property
    def has_arms(self) -> bool:
        return bool(self.meaning("method") or self.meaning("model"))


def refuse_needs(sheets: Sequence[Sheet]) -> None:
    if needs := list(dict.fromkeys(need for sheet in sheets for need in sheet.needs)):
        names = ", ".join(str(sheet.path) for sheet in sheets if sheet.needs)
        flags = [word for flag in dict.fromkeys(need.flags for need in needs) for word in flag]
        raise NeedsFlags(f"{names}: {'; '.join(need.problem for need in needs)}.", flags)


def header(attributes: Collection[str], columns: Sequence[str]) -> Columns:
    """The header of a table of images or labels is the line with the most names that we know."""
    named = _meanings(columns, attributes)
    wanted = {"image", "prompt", "occupation", "attribute", "label", *attributes, *named.values()}
    return Columns((), aliases(attributes=attributes), named=named, wanted=wanted, hint=_HINT)


def read_sheet(path: Path, attributes: Collection[str], columns: Sequence[str]) -> Sheet:
    names = header(attributes, columns)
    parts, lines, place = [], [], f"{path}, line"
    for rows in _chunks(table_rows(path, names)):
        place = rows[0].where.rpartition(" ")[0]
        lines.append(np.array([int(row.where.rpartition(" ")[2]) for row in rows]))
        parts.append(_frame(rows))
    if not parts:
        raise InputError(f"{path} has no rows below its header.")
    cells = pd.concat(parts, ignore_index=True)
    if any(list(part) != list(cells) for part in parts):
        cells = cells.fillna("")
    if any(map(is_image_name, cells)):
        raise InputError(f"{path}: its first row names an image, and no columns.\n{_HINT}")
    if absent := [name for name, key in names.named.items() if key not in cells and name != "*"]:
        note(f"{path} has no column {', '.join(absent)}, which --column names.")
    sheet = Sheet(path, cells, place, np.concatenate(lines), dict(names.named))
    for name in cells if "image" not in cells else ():
        if name not in SYNONYMS and " " not in name and is_image_name(cells[name].iloc[0]):
            sheet.assume(name, "image", f"no column is named image, and {name} holds image files")
            break
    return sheet


def _chunks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    return iter(lambda: list(islice(rows, _CHUNK)), [])


def _frame(rows: Iterable[Row]) -> pd.DataFrame:
    """Equal cells share one string, which is most of the saving on a million rows."""
    cells = pd.DataFrame([row.cells for row in rows], dtype=object)
    # Nothing reads a judge's probabilities, except to know that a judge wrote the row.
    shorten = {"probabilities": lambda cell: cell[:1]}
    return pd.DataFrame({name: mapped(cells[name], shorten.get(name, intern)) for name in cells})


def _meanings(columns: Sequence[str], attributes: Collection[str]) -> dict[str, str]:
    known = [*SYNONYMS, *attributes, *(STATED + name for name in attributes), "count", IGNORE]
    synonyms, found = aliases(attributes=attributes), dict[str, str]()
    for text in columns:
        name, _, meaning = map(canonical, text.rpartition("="))
        meaning = synonyms.get(meaning, meaning)
        if not name or meaning not in known or (name == "*" and meaning != IGNORE):
            raise InputError(
                f"--column {text}: write NAME=MEANING, or '*=ignore'.\n"
                f"The meanings are {', '.join(known)}."
            )
        key = f"{meaning} {name}" if meaning in _REPEATABLE else meaning
        if name in found or key in found.values():
            raise InputError(f"--column {text}: this name or meaning is given twice. Keep one.")
        found[name] = key
    return found


def image_columns(sheet: Sheet) -> pd.DataFrame:
    """What each row says of its image. What it does not say is "" or NO_NUMBER."""
    occupation, prompt = sheet.text("occupation"), sheet.text("prompt")
    cluster = sheet.text("cluster")
    rows = pd.DataFrame(
        {
            "image": mapped(sheet.text("image"), _image_name),
            "model": _arm_part(sheet, "model"),
            "method": _arm_part(sheet, "method"),
            "prompt": _filled(sheet, "prompt") if "probabilities" not in sheet.cells else prompt,
            "seed": sheet.numbers("seed"),
            "cluster": cluster.where(cluster != "", mapped(occupation, cluster_of)),
            "level": sheet.numbers("level"),
            "variant": sheet.text("variant"),
        }
    )
    if "prompt" not in sheet.cells:
        rows["prompt"] = _stand_ins(rows, occupation)
    if any(len(text) > limits.PROMPT_CHARACTERS for text in rows.prompt.unique()):
        where = sheet.first(rows.prompt.map(len) > limits.PROMPT_CHARACTERS)
        raise InputError(f"{where}: the prompt is over {limits.PROMPT_CHARACTERS:,} characters.")
    for name in ("cluster", "level", "variant"):
        given = rows.loc[(rows[name] != unknown(name)) & (rows.prompt != ""), ["prompt", name]]
        if (second := given.drop_duplicates().duplicated("prompt")).any():
            text = rows.prompt[second.idxmax()]
            raise InputError(
                f"{sheet.first(second)}: {text[:60]!r} has another {name} than at "
                f"{sheet.first(given.prompt == text)}. Give each prompt one {name}."
            )
    return rows


def _stand_ins(rows: pd.DataFrame, occupation: pd.Series) -> pd.Series:
    """With no prompt column, each occupation, level and variant is one prompt."""
    parts = [
        occupation.where(occupation != "", rows.cluster),
        mapped(rows.level, lambda level: "" if level == NO_NUMBER else f"level {level}"),
        rows.variant,
    ]
    texts = [", ".join(filter(None, row)) if row[0] else "" for row in zip(*parts, strict=True)]
    return pd.Series(texts, rows.index, dtype=object)


def _image_name(cell: str) -> str:
    if cell.startswith(_LOCAL_FILES):
        cell = unquote(cell.removeprefix(_LOCAL_FILES))
    return (
        re.sub(r"^(\./)+", "", cell.replace("\\", "/")) if cell[:1] == "." or "\\" in cell else cell
    )


def _arm_part(sheet: Sheet, meaning: str) -> pd.Series:
    """The columns of this meaning, joined by "/". In one that --column names, empty is default."""
    joined = sheet.text("")
    for name in sorted(sheet.meaning(meaning), key=lambda name: name == meaning):
        spellings = {"default": "default"} | ({} if name == "model" else {"": "default"})
        cells = _filled(sheet, name) if name == meaning else sheet.cells[name]
        cells = mapped(cells, lambda x, known=spellings: known.setdefault(arm_key(x), x))
        joined = joined + "/" + cells if joined.iloc[0] else cells
    return joined


def _filled(sheet: Sheet, name: str) -> pd.Series:
    """A column in which an empty cell takes the one value of its image's other rows."""
    cells, images = sheet.text(name), sheet.text("image")
    if (empty := cells == "").all() or not empty.any():
        return cells
    own = cells[~empty & (images != "")].groupby(images).agg(["first", "nunique"])
    cells = cells.where(~empty, images.map(own["first"][own["nunique"] == 1]))
    if cells.isna().any():
        default = (
            f" If empty means default, add --column {name}={name}." if name != "prompt" else ""
        )
        raise InputError(
            f"{sheet.first(cells.isna())}: the {name} is empty, and other rows have one.\n"
            f"Fill in every row: merged cells leave all but the first empty.{default}"
        )
    return cells
