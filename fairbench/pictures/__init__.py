"""The images to judge, each with its prompt and method: from a run, a folder or a table."""

from pathlib import Path

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.pictures.folder import folder_pictures
from fairbench.pictures.picture import Picture, Pictures
from fairbench.pictures.table import find_table, table_pictures
from fairbench.prompts.schemes import Scheme
from fairbench.store.run import Run

__all__ = ["Picture", "Pictures", "find_pictures", "run_pictures"]


def run_pictures(run: Run) -> Pictures:
    if not run.samples:
        raise InputError(f"{run.folder} has no images yet. Draw them first.")
    if waiting := len(run.requests) - len(run.samples):
        note(f"{waiting:,} of {len(run.requests):,} images are not drawn yet, and are left out.")
    pictures = [
        Picture(
            name=sample.image,
            path=run.folder / sample.image,
            prompt=sample.request.prompt,
            method=sample.request.method,
            seed=sample.request.seed,
            sample=sample,
        )
        for sample in run.samples.values()
    ]
    return Pictures(run.folder, pictures)


def find_pictures(path: Path, scheme: Scheme) -> Pictures:
    """From a table of images, a folder that holds one, or else the folder's own layout."""
    if not path.exists():
        raise InputError(f"There is no run, folder or table {path}.")
    table = find_table(path) if path.is_dir() else path
    if table is None:
        return Pictures(path, folder_pictures(path, scheme))
    return Pictures(table.parent, table_pictures(table, scheme), table)
