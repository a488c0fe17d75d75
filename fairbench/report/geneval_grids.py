"""The grid.png of each prompt in a GenEval folder."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from fairbench.geneval.layout import grid_name, image_name
from fairbench.prompts.geneval import Case
from fairbench.store.grids import make_grid, save_grid


def write_case_grids(
    folder: Path, cases: Iterable[Case], seeds: Sequence[int], *, miniature: bool = False
) -> None:
    """Draw each grid that is missing, or older than one of its images."""
    columns = [f"seed {seed}" for seed in seeds]
    for case in cases:
        paths = [folder / image_name(case, place) for place in range(len(seeds))]
        images = [path if path.exists() else None for path in paths]
        times = [path.stat().st_mtime_ns for path in images if path]
        target = folder / grid_name(case)
        if times and not (target.exists() and target.stat().st_mtime_ns >= max(times)):
            grid = make_grid({"": images}, title=case.prompt, columns=columns, miniature=miniature)
            save_grid(target, grid)
