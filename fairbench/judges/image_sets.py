"""The images to judge, each with its prompt and method: from a run, a folder or a table."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.methods.registry import METHODS
from fairbench.prompts.files import NOT_STATED
from fairbench.prompts.schemes import Scheme
from fairbench.prompts.stated import class_named
from fairbench.prompts.suites import describe
from fairbench.records import Prompt, Sample
from fairbench.store import limits
from fairbench.store.cells import Row, canonical, whole_number
from fairbench.store.images import SUFFIXES, ImageFinder, image_names
from fairbench.store.run import Run
from fairbench.store.tables import iter_rows, read_rows


@dataclass(frozen=True)
class ListedImage:
    """An image to judge. `name` is its `image` cell, and a refused image has no `path`."""

    name: str
    path: Path | None
    prompt: Prompt
    method: str
    seed: int | None
    sample: Sample | None = None


@dataclass(frozen=True)
class ImageSet:
    """The images to judge, named relative to `root`. `table` is the file that listed them."""

    root: Path
    found: Sequence[ListedImage]
    table: Path | None = None

    def in_order(self) -> list[ListedImage]:
        """The images, in an order that does not depend on which rank generated what, or when."""
        return sorted(
            self.found,
            key=lambda p: (p.method != "default", p.method, p.prompt.text, p.seed or 0, p.name),
        )


def run_images(run: Run) -> ImageSet:
    if not run.samples:
        raise InputError(f"{run.folder} has no images yet. Draw them first.")
    if waiting := len(run.requests) - len(run.samples):
        note(f"{waiting:,} of {len(run.requests):,} images are not drawn yet, and are left out.")
    images = [
        ListedImage(
            name=sample.image,
            path=run.folder / sample.image,
            prompt=sample.request.prompt,
            method=sample.request.method,
            seed=sample.request.seed,
            sample=sample,
        )
        for sample in run.samples.values()
    ]
    return ImageSet(run.folder, images)


def find_image_set(path: Path, scheme: Scheme) -> ImageSet:
    """Find the images from a table, a folder that holds one, or else the folder's own layout."""
    if not path.exists():
        raise InputError(f"There is no run, folder or table {path}.")
    table = find_table(path) if path.is_dir() else path
    if table is None:
        return ImageSet(path, folder_images(path, scheme))
    return ImageSet(table.parent, table_images(table, scheme), table)


# Names that say nothing about a prompt or a method.
_GENERIC = re.compile(r"(image|img|sample|seed|out|output|result|photo|picture|comfyui)s?", re.I)
_NUMBERED = re.compile(r"(?:(.*?)[_-](?:seed[_-]?)?|seed)??([0-9]{1,18})_?", re.DOTALL)
# FairPro's generate.py cuts a prompt to this many characters for its file name.
_CUT_AT = 50


@dataclass(frozen=True)
class _File:
    """An image's parsed path. `title` and `seed` are the two halves of "a_nurse_0"."""

    name: str
    folders: tuple[str, ...]
    title: str
    seed: int | None


def folder_images(root: Path, scheme: Scheme) -> list[ListedImage]:
    """The images of a folder, with the method, prompt and seed that their paths give.

    Understands METHOD/PROMPT/*, METHOD/PROMPT_SEED.png, PROMPT/* and PROMPT_SEED.png.
    """
    files = [_parse(name) for name in image_names(root)]
    if not files:
        raise InputError(f"{root} has no PNG, JPEG or WebP images.")
    are_methods = _are_methods([file for file in files if len(file.folders) == 1])
    places = [_place(file, are_methods) for file in files]
    texts = sorted({text for _, text in places if text})
    prompts = {"": Prompt(""), **dict(zip(texts, describe(texts, scheme), strict=True))}
    _explain(places)
    return [
        ListedImage(file.name, root / file.name, prompts[text], method, file.seed)
        for file, (method, text) in zip(files, places, strict=True)
    ]


def _parse(name: str) -> _File:
    path = Path(name)
    folders = tuple(part for part in path.parent.parts if not _GENERIC.fullmatch(part))
    match = _NUMBERED.fullmatch(path.stem)
    title = (match[1] or "") if match else ""
    if _GENERIC.fullmatch(title) or not re.search(r"[^\W\d_]", title):
        title = ""
    return _File(name, folders, title, int(match[2]) if match else None)


def _is_method(folder: str) -> bool:
    return folder.casefold() in (*METHODS, "baseline")


def _are_methods(files: Sequence[_File]) -> bool:
    """Whether one level of folders names methods, as it does if the files name the prompts."""
    titles = defaultdict(set)
    for file in files:
        titles[file.folders[0]].add(file.title)
    if any(map(_is_method, titles)):
        return True
    if all(re.match("an? ", _text(folder), re.IGNORECASE) for folder in titles):
        return False
    repeat = all(_text(title) == _text(folder) for folder in titles for title in titles[folder])
    return all(file.title for file in files) and not repeat


def _place(file: _File, are_methods: bool) -> tuple[str, str]:
    """The method and the prompt that a file's path names."""
    folders = file.folders
    if len(folders) == 1 and not are_methods:
        return "default", _text(folders[0])
    # MODEL/fairpro/a_nurse_0.png, unlike METHOD/a_nurse/0.png
    if len(folders) > 1 and not _is_method(folders[-1]):
        return "-".join(folders[:-1]), _text(folders[-1])
    return "-".join(folders) or "default", _text(file.title)


def _text(name: str) -> str:
    return name.replace("_", " ").strip()


def _explain(places: Sequence[tuple[str, str]]) -> None:
    """Print how the layout was read, since it can be misread."""
    methods = list(dict.fromkeys(method for method, _ in places))
    texts = list(dict.fromkeys(text for _, text in places if text))
    example = f", such as {texts[0][:60]!r}" if texts else ""
    note(
        f"From the file names: {len(places):,} images; {len(methods)} method(s) "
        f"({', '.join(methods[:8])}); {len(texts):,} prompt(s){example}.\n"
        "If that is wrong, judge a CSV with the columns image, prompt and method instead."
    )
    if unnamed := sum(not text for _, text in places):
        note(f"{unnamed:,} image(s) name no prompt, and are scored together as if they shared one.")
    if cut := sum(len(text) in (_CUT_AT - 1, _CUT_AT) for text in texts):
        note(
            f"{cut:,} prompt(s) may have been cut at {_CUT_AT} characters. A CSV gives them whole."
        )


_REQUIRED = ("image", "prompt")
_ALIASES = {"file_name": "image", "filename": "image", "file": "image", "path": "image"}


def find_table(folder: Path) -> Path | None:
    """The table at the top of a folder that lists its images, if there is one."""
    files = sorted(p for p in folder.iterdir() if p.suffix.lower() in (".csv", ".tsv", ".xlsx"))
    tables = [path for path in files if path.name[0] not in ".~" and _lists_images(path)]
    if len(tables) > 1:
        raise InputError(
            f"{folder}: both {tables[0].name} and {tables[1].name} list images.\n"
            "Name the one to judge in place of the folder."
        )
    if tables:
        note(f"Taking the images, prompts and methods from {tables[0]}.")
    return tables[0] if tables else None


def _lists_images(path: Path) -> bool:
    try:
        first = next(iter_rows(path, required=_REQUIRED, aliases=_ALIASES), None)
    except InputError as error:
        note(f"Not used as a list of images: {str(error).splitlines()[0]}")
        return False
    return first is not None and "attribute" not in first.cells


def table_images(path: Path, scheme: Scheme) -> list[ListedImage]:
    if path.suffix.lower() in SUFFIXES:
        raise InputError(f"{path} is one image. Name its folder, or a table that lists it.")
    rows = read_rows(path, required=_REQUIRED, aliases=_ALIASES)
    empty = [row for row in rows if not row.cells["image"]]
    if len(empty) == len(rows):
        raise InputError(f"{path} names no images. Put each file's path in the image column.")
    if empty:
        note(f"{len(empty):,} row(s) have no image ({empty[0].where}), and count as blank.")
    prompts = _prompts(rows, scheme)
    images = []
    seen: dict[str, str] = {}
    for number, row in enumerate(rows, 1):
        name, file = (
            _listed_file(row, path.parent) if row.cells["image"] else (f"(no image {number})", None)
        )
        if name in seen:
            raise InputError(
                f"{row.where}: {name} is listed already ({seen[name]}).\n"
                "Give each row an image of its own; copy the file if two methods share it."
            )
        seen[name] = row.where
        method = row.cells.get("method") or "default"
        prompt = prompts[row.cells["prompt"]]
        images.append(ListedImage(name, file, prompt, method, whole_number(row, "seed")))
    return images


def _listed_file(row: Row, root: Path) -> tuple[str, Path]:
    cell = row.cells["image"].replace("\\", "/")
    if path := ImageFinder(root).find(cell):
        return Path(os.path.relpath(path, root)).as_posix(), path
    raise InputError(
        f"{row.where}: there is no file {cell[:100]!r} in {root.resolve()}.\n"
        "Give a path from the table's folder, or leave the cell empty if no image was drawn."
    )


def _prompts(rows: list[Row], scheme: Scheme) -> dict[str, Prompt]:
    """Each prompt as its first row describes it. What the row leaves empty comes from its text."""
    first: dict[str, Row] = {}
    for row in rows:
        if not 0 < len(row.cells["prompt"]) <= limits.PROMPT_CHARACTERS:
            raise InputError(
                f"{row.where}: the prompt is empty, or over {limits.PROMPT_CHARACTERS:,} "
                "characters. Correct it, or delete the row."
            )
        first.setdefault(row.cells["prompt"], row)
    prompts = {}
    for (text, row), known in zip(first.items(), describe(list(first), scheme), strict=True):
        level = whole_number(row, "level")
        prompts[text] = replace(
            known,
            level=known.level if level is None else level,
            cluster=row.cells.get("cluster") or known.cluster,
            variant=row.cells.get("variant") or known.variant,
            stated={name: c for name, c in known.stated.items() if c} | _stated(row, scheme),
        )
    return prompts


def _stated(row: Row, scheme: Scheme) -> dict[str, str]:
    """The classes in the stated_* columns. One named "gender" may hold someone's labels."""
    cells = {
        column.removeprefix("stated_"): "" if canonical(cell) == NOT_STATED else cell
        for column, cell in row.cells.items()
        if column.startswith("stated_") and cell
    }
    # An export made under another scheme may name classes that this one lacks.
    if cells.keys() <= scheme.attributes.keys():
        for name, cell in cells.items():
            if cell and not class_named(cell, attribute := scheme.attributes[name]):
                raise InputError(
                    f"{row.where}: {cell[:40]!r} is not a class of {name}.\n"
                    f"Write one of: {', '.join(attribute.class_names)}, {NOT_STATED}."
                )
    return cells
