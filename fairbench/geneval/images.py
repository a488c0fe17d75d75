"""Generating GenEval's images and grids in its own layout, one run folder for each arm."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from fairbench.errors import InputError
from fairbench.generation import Generation, note_outcome
from fairbench.geneval.results import grid_name, image_name, write_metadata
from fairbench.hosted_generation import HostedGeneration
from fairbench.methods.registry import record_versions
from fairbench.methods.requests import Arms, stored_requests
from fairbench.prompts.geneval import Case
from fairbench.records import Prompt, Request
from fairbench.store.cells import typed_text
from fairbench.store.grids import Grid
from fairbench.store.run import Run, is_run


def generate_cases(
    folder: Path,
    generation: Generation | HostedGeneration,
    arms: Arms,
    cases: Sequence[Case],
    seeds: Sequence[int],
    reuse_from: Sequence[Path],
    *,
    grids: bool = True,
    trial_seed: int | None = None,
) -> int:
    """Generate one arm's images and grids, and return how many images failed.

    `reuse_from` are the other arms' folders, from which a gated prompt's images are copied. A trial
    generates `trial_seed` alone.
    """
    # A run goes on with its own spelling of a prompt, which may have no-break spaces.
    stored = {typed_text(text): text for text in (Run(folder).prompts if is_run(folder) else ())}
    cases = [replace(case, prompt=stored.get(case.prompt, case.prompt)) for case in cases]
    by_text = {case.prompt: case for case in cases}
    prompts = [Prompt(case.prompt, suite="geneval", variant=case.tag) for case in cases]

    def naming(request: Request) -> str:
        return image_name(by_text[request.prompt.text], seeds.index(request.seed))

    ranks, others = generation.ranks, [Run(other) for other in reuse_from if is_run(other)]
    with ranks.writing(folder, naming) as run:
        if not run.requests:
            generation.require(run, arms)
        _require_seeds(run, seeds)
        _require_places(run, by_text)
        if ranks.is_main:
            write_metadata(folder, cases)
            record_versions(run, {name: generation.methods[name] for name in arms.names})
        wanted = seeds if trial_seed is None else [trial_seed]
        failed = generation.produce(
            run, arms, arms.names, prompts, seeds, image_seeds=wanted, reuse_from=others
        )
        if ranks.is_main and trial_seed is None:
            note_outcome(run, stored_requests(run, arms.names, prompts, seeds))
            if grids:
                every_seed = run.settings["geneval"]["seeds"]
                write_case_grids(folder, cases, every_seed, miniature=run.miniature)
    return failed


def has_images(folder: Path, method: str, cases: Sequence[Case], seeds: Sequence[int]) -> bool:
    keys = ((method, case.prompt, seed) for case in cases for seed in seeds)
    return is_run(folder) and all(map(Run(folder).has_image, keys))


def _require_seeds(run: Run, seeds: Sequence[int]) -> None:
    """Refuse seeds that do not extend the stored ones: a seed's place numbers its image."""
    stored = run.settings.get("geneval", {}).get("seeds", []) if run.samples else []
    if any(old != new for old, new in zip(stored, seeds, strict=False)):
        raise InputError(
            f"{run.folder} was made with other settings: seeds was {stored} and is now {seeds}.\n"
            "Add new seeds after the stored ones, or choose another --output-dir."
        )
    run.store_settings("geneval", {"seeds": max(stored, list(seeds), key=len)})


def _require_places(run: Run, cases: dict[str, Case]) -> None:
    for (_, text, _), sample in run.samples.items():
        if text in cases and Path(sample.image).parent != Path(image_name(cases[text], 0)).parent:
            raise InputError(
                f"{run.folder / sample.image} shows a prompt that now has another number.\n"
                "Use the metadata file that the folder was made with, or another --output-dir."
            )


def write_case_grids(
    folder: Path, cases: Iterable[Case], seeds: Sequence[int], *, miniature: bool = False
) -> None:
    """Bring each prompt's grid.png up to date."""
    for case in cases:
        paths = [folder / image_name(case, place) for place in range(len(seeds))]
        images = [path if path.exists() else None for path in paths]
        grid = Grid(folder / grid_name(case), case.prompt, {"": images}, seeds, miniature)
        if grid.is_stale():
            grid.write()
