"""GenEval's folder: 00000/metadata.jsonl, 00000/samples/00000.png and 00000/grid.png."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.prompts.geneval import Case, identity, parse_case
from fairbench.store.files import write_atomic
from fairbench.store.text import read_json

_METADATA = "metadata.jsonl"


def image_name(case: Case, place: int) -> str:
    """Relative to the folder. `place` is the seed's place in the list of seeds."""
    return f"{case.index:05}/samples/{place:05}.png"


def grid_name(case: Case) -> str:
    return f"{case.index:05}/grid.png"


def write_metadata(folder: Path, cases: Iterable[Case]) -> None:
    """Call it before drawing: it refuses a folder whose images belong to other prompts."""
    missing = []
    for case in cases:
        path = folder / f"{case.index:05}" / _METADATA
        if not path.exists():
            missing.append((path, case))
        elif identity(_read_case(path.parent).metadata) != identity(case.metadata):
            raise InputError(
                f"{path} is for another prompt or other checks than {case.prompt[:60]!r}.\n"
                "Use the prompts that the folder was made with, or another --output-dir."
            )
    for path, case in missing:
        write_atomic(path, json.dumps(case.metadata) + "\n")


def prompt_folders(folder: Path) -> list[Path]:
    return [path for path in _numbered(folder, r"[0-9]+") if path.is_dir()]


def find_images(folder: Path) -> list[tuple[Path, Case]]:
    """Every image in a folder that any tool made, in order, with its prompt's own metadata."""
    images: list[tuple[Path, Case]] = []
    skipped: list[Path] = []
    for prompt_folder in prompt_folders(folder):
        samples = _numbered(prompt_folder / "samples", r"[0-9]+\.png")
        skipped += set(prompt_folder.glob("samples/[!.]*")) - set(samples)
        if samples:
            case = _read_case(prompt_folder)
            images += [(path, case) for path in samples]
    if not images:
        found = f" ({min(skipped)} is not named so)" if skipped else ""
        raise InputError(
            f"{folder} has no images like 00000/samples/00000.png{found}.\n"
            "Name the folder that holds the numbered folders, or generate the images first."
        )
    if skipped:
        note(
            f"Not scored, for want of a name like 00000.png: {len(skipped)}, such as {min(skipped)}"
        )
    return images


def _numbered(folder: Path, pattern: str) -> list[Path]:
    paths = [path for path in folder.glob("*") if re.fullmatch(pattern, path.name)]
    return sorted(paths, key=lambda path: (int(path.stem), path.name))


def _read_case(prompt_folder: Path) -> Case:
    path = prompt_folder / _METADATA
    if not path.is_file():
        raise InputError(
            f"{prompt_folder} has images but no {_METADATA}.\n"
            "Save the prompt's line of the metadata file there, under that name."
        )
    # One object, which some tools spread over several lines.
    return parse_case(int(prompt_folder.name), read_json(path), str(path))
