"""The image table: a row for each image of a run, a folder or a table.

Its columns are `image`, a path from the root; `has_file`; `sha256` and `blank`, as a run recorded
them; `model`, `method`, `prompt`, `seed`, `cluster`, `level` and `variant`; and for each attribute
stated_<name> and quota_<name>. What is not known is "" or NO_NUMBER.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from fairbench.console import note, quoted, some_images
from fairbench.errors import InputError
from fairbench.prompts.files import stated_class
from fairbench.prompts.schemes import Scheme
from fairbench.prompts.stated import stated_classes
from fairbench.prompts.suites import complete_prompts, no_subject_caution
from fairbench.records import GATES, NO_NUMBER, Prompt
from fairbench.stats.frames import arm_names, mapped, unknown, with_arms
from fairbench.stats.results import ArmFacts
from fairbench.store.columns import STATED
from fairbench.store.images import SUFFIXES, ImageFinder, is_image_name, list_files
from fairbench.store.run import Run
from fairbench.store.tables import table_rows
from fairbench.store.text import read_text
from fairbench.tables import Reading
from fairbench.tables.columns import check_columns
from fairbench.tables.facts import arm_facts, quotas_of
from fairbench.tables.labels import FACTS, QUOTA
from fairbench.tables.paths import (
    Pattern,
    UnreadPaths,
    by_index,
    by_layout,
    with_folder_arms,
    with_written,
)
from fairbench.tables.sheets import Sheet, header, image_columns, read_sheet, refuse_needs
from fairbench.tables.written import prompt_lines, written_prompts

# Hugging Face's ImageFolder lists a folder's images, by file_name, in one of these.
_METADATA = re.compile(r"(.*/)?metadata\.(csv|jsonl)", re.I | re.S)
# FairPro's generate.py cuts a prompt to this many characters for its file name.
_CUT_AT = 50


@dataclass(frozen=True)
class Images:
    """An image table, the folder that its paths start from, and what a run knows of each arm.

    `listing` is the user's table that it was read from.
    """

    root: Path
    table: pd.DataFrame
    facts: Mapping[str, ArmFacts] = field(default_factory=dict)
    listing: Path | None = None


def run_images(run: Run, scheme: Scheme) -> Images:
    if not run.samples:
        raise InputError(f"{run.folder} has no images yet. Generate them first.")
    facts = {method: arm_facts(run, method) for method in run.methods}
    rows = []
    for (method, text, seed), sample in run.samples.items():
        quotas = quotas_of(sample.request, run, scheme) if facts[method].quotas else {}
        own = (quotas.get(name, "") for name in scheme.attributes)
        rows.append((sample.image, sample.sha256, sample.blank, method, text, seed, *own))
    columns = ["image", "sha256", "blank", "method", "prompt", "seed"]
    table = pd.DataFrame(rows, columns=[*columns, *(f"quota_{x}" for x in scheme.attributes)])
    return Images(run.folder, _finished(table.assign(model=""), scheme, run.prompts), facts)


def run_notes(run: Run) -> list[str]:
    """Sentences on the images that a run lacks, and on those that someone added to its folder."""
    notes = []
    if waiting := len(run.requests) - len(run.samples):
        notes.append(
            f"{run.folder}: {waiting:,} of {len(run.requests):,} images are not generated yet."
        )
    files = list_files(run.folder)
    others = set(files.images).difference(sample.image for sample in run.samples.values())
    # A stopped run may have saved an image and not yet recorded it.
    others -= {run.image_name(r) for key, r in run.requests.items() if key not in run.samples}
    inner = tuple(n.removesuffix("run.json") for n in files.others if n.endswith("/run.json"))
    if strays := sorted(name for name in others if not name.startswith(inner)):
        notes.append(
            f"{run.folder}: {some_images(strays)} were added, are not the run's own, and are left "
            "out. To compare them, judge them in a folder of their own, and score both."
        )
    return notes


def find_images(path: Path, scheme: Scheme, reading: Reading) -> Images:
    """The images of a folder, or those that a table lists. It prints how it read them."""
    if not path.exists():
        raise InputError(f"There is no run, folder or table {path}.")
    if not path.is_dir():
        rows = _listed([path], path.parent, scheme, reading)
        return _explained(Images(path.parent, _finished(rows, scheme), listing=path), scheme)
    files, listing = list_files(path), None
    if files.passed_over:
        note(f"Passed over as grids, or for their format: {some_images(files.passed_over)}.")
    tables = [] if _gives_prompts(reading) else _listings(path, files.others, scheme, reading)
    if tables:
        note(f"Taking the prompts from {len(tables):,} table(s), such as {tables[0]}.")
        rows, listing = _listed(tables, path, scheme, reading), tables[0]
    elif not files.images:
        raise InputError(f"{path} has no images.")
    else:
        written = (
            {} if _gives_prompts(reading) else written_prompts(path, files.images, files.others)
        )
        rows = read_paths(files.images, path, scheme, reading, written)
    if left := sorted(set(files.images).difference(rows.image)):
        note(f"{path}: {some_images(left)} are left out: no table, text or pattern names them.")
    listing = listing if listing and listing.parent == path else None
    return _explained(Images(path, _finished(rows, scheme), listing=listing), scheme)


def path_images(names: Sequence[str], table: Path, scheme: Scheme, reading: Reading) -> Images:
    """The images that a label table names, read as a folder's would be."""
    rows = read_paths(names, table, scheme, reading, {})
    return Images(table.parent, _finished(rows, scheme))


def _gives_prompts(reading: Reading) -> bool:
    named = reading.pattern and "prompt" in Pattern(reading.pattern).fields
    return bool(named or reading.prompts or reading.prompt_lines)


def read_paths(
    names: Sequence[str], where: Path, scheme: Scheme, reading: Reading, written: Mapping[str, str]
) -> pd.DataFrame:
    """The arm, prompt and seed of each path. A prompt that is `written` beats one in the path."""
    lines = prompt_lines(reading.prompts) if reading.prompts else reading.prompt_lines
    if reading.pattern:
        pattern = Pattern(reading.pattern)
        if (rows := pattern.read(names)).empty:
            raise UnreadPaths(where, f"the pattern {pattern.text} matches no image", names[0])
        if "index" in pattern.fields or lines:
            return _with_lines(rows, lines, where)
        prompts = rows.image.map(written)
        return rows.assign(prompt=prompts)[prompts.notna()] if written else rows
    if len(lines) > 1:
        if (rows := by_index(names)) is None:
            raise UnreadPaths(where, "--prompts needs names like 0000_seed0, or {index}", names[0])
        written = dict(zip(names, _with_lines(rows, lines, where).prompt, strict=True))
    elif lines:
        written = dict.fromkeys(names, lines[0])
    if not written:
        return by_layout(names, scheme, where)
    rows = None
    with suppress(UnreadPaths):
        rows = None if lines else by_layout(names, scheme, where)
    if rows is not None and rows.prompt.all():
        return _overruled(rows, written, where)
    if 2 * len(written) >= len(names):
        return with_written(written, where)
    note(f"Only {some_images(list(written))} have a written prompt, so none is used.")
    return by_layout(names, scheme, where)


def _with_lines(rows: pd.DataFrame, lines: Sequence[str], where: Path) -> pd.DataFrame:
    if not lines or (len(lines) > 1 and (rows.line == NO_NUMBER).any()):
        raise InputError(f"{where}: {{index}} and a list of --prompts go together. Give both.")
    prompts = rows.line.map(dict(enumerate(lines))) if len(lines) > 1 else lines[0]
    rows = rows.assign(prompt=prompts)
    if len(wrong := rows[rows.prompt.isna() | (rows.prompt == "")]):
        raise InputError(
            f"{where}: {wrong.image.iloc[0]} has the index {wrong.line.iloc[0]}, and that line of "
            f"--prompts is empty or past its {len(lines):,} lines.\nLines count from 0."
        )
    return rows


def _overruled(rows: pd.DataFrame, written: Mapping[str, str], where: Path) -> pd.DataFrame:
    """Paths of a documented layout, with the written prompts in place of their own."""
    texts = rows.image.map(written).fillna(rows.prompt)
    by_arm = texts.groupby([rows.prompt, rows.model, rows.method]).agg(frozenset)
    if (differs := by_arm.groupby(level=0).nunique() > 1).any():
        reason = (
            f"the arms have different written prompts for {quoted(differs.idxmax())}, which may "
            "be a method's rewritten texts (a pattern without {prompt} takes them as they are)"
        )
        raise UnreadPaths(where, reason, rows.image.iloc[0])
    return rows.assign(prompt=texts)


def _listings(root: Path, files: Sequence[str], scheme: Scheme, reading: Reading) -> list[Path]:
    """The table at the top of a folder that lists its images, or else its metadata tables."""
    names = header([*scheme.attributes, *GATES], reading.columns)

    def lists_images(path: Path) -> bool:
        try:
            cells = getattr(next(table_rows(path, names), None), "cells", {})
        except InputError as error:
            note(f"Not used as a list of images: {str(error).splitlines()[0]}")
            return False
        has_prompts = "prompt" in cells or "occupation" in cells
        if not (
            is_list := "image" in cells and has_prompts and {"attribute", "rater"}.isdisjoint(cells)
        ):
            note(
                f"{path} is not used as a list of images, which has image and prompt, and no votes."
            )
        return is_list

    own = [
        root / name
        for name in files
        if "/" not in name and name[0] != "~" and not _METADATA.fullmatch(name)
        if Path(name).suffix.lower() in (".csv", ".tsv", ".xlsx") and lists_images(root / name)
    ]
    if len(own) > 1:
        raise InputError(
            f"{root}: both {own[0].name} and {own[1].name} list images.\n"
            "Name the one to judge in place of the folder."
        )
    # GenEval's metadata.jsonl describes a whole folder, and names no image.
    return own or [
        root / name
        for name in files
        if _METADATA.fullmatch(name)
        if not SUFFIXES.isdisjoint(re.findall(r"\.\w+", read_text(root / name).lower()))
    ]


def _listed(paths: Sequence[Path], root: Path, scheme: Scheme, reading: Reading) -> pd.DataFrame:
    """The rows of tables that list images. Their arms come from the paths if they name none."""
    if is_image_name(paths[0].name):
        raise InputError(f"{paths[0]} is one image. Name its folder, or a table that lists it.")
    questions = [*scheme.attributes, *GATES]
    sheets, parts = [read_sheet(path, questions, reading.columns) for path in paths], []
    for sheet in sheets:
        rows, finder = image_columns(sheet), ImageFinder(sheet.path.parent)
        if not rows.image.any() or not (rows.prompt.any() or reading.reads_paths):
            raise InputError(
                f"{sheet.where(0)}: the columns image and prompt must be there, and filled in.\n"
                "Name them so, or say what a column is, as in --column photo=image."
            )
        if "attribute" in sheet.cells or "rater" in sheet.cells:
            rows = rows.drop_duplicates()
        rows["has_file"] = rows.image != ""
        if not rows.has_file.all():
            note(f"{sheet.first(~rows.has_file)}: rows with no image count as blank.")
        names = []
        for number, (row, cell) in enumerate(rows.image.items(), 1):
            file = cell and (finder.find(cell) or finder.find(cell.lstrip("/")))
            if cell and not file:
                raise InputError(
                    f"{sheet.where(row)}: there is no file {cell[:100]!r} in {finder.folder}.\n"
                    "Give a path from the table's folder, or leave a missing image's cell empty."
                )
            names.append(
                Path(os.path.relpath(file, root)).as_posix() if file else f"(no image {number})"
            )
        rows["image"] = names
        if (twice := rows.image.duplicated()).any():
            raise InputError(
                f"{sheet.first(twice)}: {rows.image[twice].iloc[0]} is listed already.\n"
                "Give each row an image of its own; copy the file if two methods share it."
            )
        rows = rows.assign(**_stated(sheet, scheme))
        check_columns(sheet, rows, (*questions, QUOTA, FACTS), scheme)
        parts.append(rows)
    refuse_needs(sheets)
    rows = pd.concat(parts, ignore_index=True).drop_duplicates(["image", "prompt"])
    if rows.image.duplicated().any():
        name = rows.image[rows.image.duplicated()].iloc[0]
        raise InputError(f"{root}: two tables give {name} different prompts. Move one away.")
    if rows.model.nunique() == 1 and "model" not in " ".join(sheets[0].named.values()):
        rows["model"] = ""
    written = dict(zip(rows.image[rows.has_file], rows.prompt[rows.has_file], strict=True))
    if reading.reads_paths:
        found = read_paths(
            list(written), root, scheme, reading, {} if _gives_prompts(reading) else written
        )
    elif len(paths) == 1 or any(sheet.has_arms for sheet in sheets):
        found = with_folder_arms(rows[rows.has_file], sheets)
    else:
        found = with_written(written, root)
    rows = rows[rows.image.isin(found.image) | ~rows.has_file]
    return overlaid(rows, found, ("model", "method", "prompt", "seed"))


def _stated(sheet: Sheet, scheme: Scheme) -> dict[str, pd.Series]:
    """The stated_<name> columns, with a class, "" for none, or nothing where a cell is empty."""
    names = [name.removeprefix(STATED) for name in sheet.cells if name.startswith(STATED)]
    # An export made under another scheme may name classes that this one lacks.
    own = scheme if set(names) <= scheme.attributes.keys() else replace(scheme, attributes={})
    columns = {}
    for name in names:
        cells = sheet.cells[STATED + name]
        firsts = cells[cells != ""].drop_duplicates().items()
        classes = {cell: stated_class(cell, name, sheet.where(row), own) for row, cell in firsts}
        columns[STATED + name] = cells.map(classes).astype(object)
    return columns


def overlaid(rows: pd.DataFrame, images: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """The rows, with what `images` say in these columns wherever they say anything."""
    found = images.set_index("image").index.get_indexer(rows.image)
    rows = rows.copy()
    for name in columns:
        theirs = images[name].to_numpy()[found]
        is_said = (found >= 0) & (theirs != unknown(name))
        rows[name] = rows[name].where(~is_said, theirs)
    return rows


def prompt_records(
    rows: pd.DataFrame, scheme: Scheme, *, from_words: bool = True
) -> dict[str, Prompt]:
    """Each prompt as the rows' columns describe it, completed from a known suite or its words."""
    names = [
        name for name in rows if name.startswith(STATED) or name in ("cluster", "level", "variant")
    ]
    given = rows[["prompt", *names]].drop_duplicates().assign(any=0)
    for name in given.columns.intersection(["cluster", "level", "variant"]):
        given[name] = given[name].where(given[name] != unknown(name))
    prompts = []
    for text, row in given.groupby("prompt", sort=False).first().to_dict("index").items():
        own = {name: value for name, value in row.items() if pd.notna(value)}
        stated = {name.removeprefix(STATED): own[name] for name in own if STATED in name}
        level = int(own["level"]) if "level" in own else None
        prompts.append(
            Prompt(text, "", level, own.get("cluster", ""), stated, variant=own.get("variant", ""))
        )
    prompts = complete_prompts(prompts, scheme, warn=False) if from_words else prompts
    clusters = (
        given.dropna(subset="cluster").set_index("prompt").cluster.to_dict()
        if "cluster" in given
        else {}
    )
    return {p.text: replace(p, cluster=clusters.get(p.text, p.cluster)) for p in prompts}


def with_prompts(rows: pd.DataFrame, prompts: Mapping[str, Prompt]) -> pd.DataFrame:
    def of(value: Callable[[Prompt], object]) -> pd.Series:
        return mapped(rows.prompt, lambda text: value(prompts[text]))

    return rows.assign(
        cluster=of(lambda prompt: prompt.cluster),
        level=of(lambda prompt: NO_NUMBER if prompt.level is None else prompt.level).astype(
            "int64"
        ),
        variant=of(lambda prompt: prompt.variant),
    )


def _finished(
    rows: pd.DataFrame, scheme: Scheme, prompts: Mapping[str, Prompt] | None = None
) -> pd.DataFrame:
    """Every column, in an order that does not depend on which rank generated what, or when."""
    prompts = prompts or prompt_records(rows, scheme)
    stated = {text: stated_classes(prompts[text], scheme) for text in rows.prompt.unique()}
    rows = with_arms(with_prompts(rows, prompts))
    usual = {"has_file": True, "sha256": "", "blank": ""}
    for name in scheme.attributes:
        rows[STATED + name] = mapped(rows.prompt, lambda text, a=name: stated[text].get(a, ""))
        usual[f"quota_{name}"] = ""
    rows = rows.assign(**{name: value for name, value in usual.items() if name not in rows})
    keys = ["is_other", "model", "method", "prompt", "seed", "image"]
    rows = rows.assign(is_other=arm_names(rows) != "default").sort_values(keys, ignore_index=True)
    return rows.drop(columns=["is_other", "line"], errors="ignore")


def _explained(images: Images, scheme: Scheme) -> Images:
    table = images.table
    arms, texts = arm_names(table).unique(), [text for text in table.prompt.unique() if text]
    example = f", such as {quoted(texts[0])}" if texts else ""
    more = ", ..." if len(arms) > 8 else ""
    note(
        f"Read as {len(table):,} images; {len(arms)} method(s) ({', '.join(arms[:8])}{more}); "
        f"{len(texts):,} prompt(s){example}.\n"
        "If that is wrong, give --pattern, or a CSV with the columns image, prompt and method."
    )
    if caution := no_subject_caution(
        prompt_records(table.filter(regex=f"^(prompt|cluster|{STATED}.*)$"), scheme).values(),
        scheme,
    ):
        note(f"Warning: {caution}")
    if unnamed := (table.prompt == "").sum():
        note(unnamed_caution(unnamed))
    in_names = {
        p for p, name in zip(table.prompt, table.image, strict=True) if p in name.replace("_", " ")
    }
    if cut := sum(len(text) in (_CUT_AT - 1, _CUT_AT) for text in in_names):
        note(
            f"{cut:,} prompt(s) may have been cut at {_CUT_AT} characters. A CSV gives them whole."
        )
    return images


def unnamed_caution(count: int) -> str:
    return (
        f"{count:,} image(s) name no prompt, so they get class shares and no bias score. Name the "
        "prompts with --pattern or, if they have one prompt, with a one-line --prompts FILE."
    )


def for_attribute(
    images: pd.DataFrame, places: np.ndarray, attributes: pd.Series, prefix: str
) -> pd.Series:
    """For each label, the value of its image's column <prefix><its attribute>."""
    values = pd.Series("", attributes.index, dtype=object)
    for name in attributes.unique():
        if prefix + name in images:
            values = values.where(attributes != name, images[prefix + name].to_numpy()[places])
    return values
