"""The gallery: each image with its text and labels, cut to fit the room that the page has."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fairbench.console import progress
from fairbench.records import NO_NUMBER, Prompt, Request
from fairbench.report.inputs import Inputs
from fairbench.report.render import embedded, json_size, spaced
from fairbench.stats.results import Arm
from fairbench.store.images import ImageFinder, in_threads
from fairbench.store.run import Run
from fairbench.studies.sources import LabelSource

_MOST_TILES = 50_000
# The side of a thumbnail, and the most images for which it is used.
_SIDES = ((256, 1000), (192, 2000), (128, _MOST_TILES))
# Past the first number a page has no room for them all, and embeds the second.
_MOST_EMBEDDED, _SOME_EMBEDDED = 4000, 1000
_TEXT_LENGTHS = (None, 1000, 500, 250, 120, 60)
# Fields whose values repeat, and are stored once in a shared list.
_SHARED = ("arm", "labels", "status", "system", "text")


@dataclass(frozen=True)
class Tile:
    """One image. `path` is None if its file is absent; `labels` are "attribute: class" lines."""

    arm: str
    prompt: Prompt
    seed: int | None
    path: Path | None
    labels: tuple[str, ...] = ()
    status: str = ""
    system: str = ""
    text: str = ""


@dataclass(frozen=True)
class Gallery:
    """The gallery's data, as the page's script reads it.

    `marks` are the labels and statuses to filter by. `left_out` says what did not fit.
    """

    data: dict[str, Any]
    marks: list[str]
    left_out: list[str]
    files_nearby: bool


def build_gallery(
    tiles: Sequence[Tile], baselines: Mapping[str, str], folder: Path, room: int
) -> Gallery:
    """Pack the tiles, and as many thumbnails as there is room for.

    `baselines` gives every arm the one to show beside it. `folder` will hold the page.
    `room` is the most bytes that the data may take.
    """
    kept, left_out = _whole_prompts(tiles), []
    if len(kept) < len(tiles):
        left_out.append(
            f"The gallery stops at {len(kept):,} of {len(tiles):,} images; the scores use all."
        )
    addresses = _addresses(kept, folder)
    for length in _TEXT_LENGTHS:
        data, rows = _packed(kept, addresses, length)
        data.update(arms=list(baselines), baselines=list(baselines.values()))
        if (size := json_size(data)) <= room / 2:
            break
    if length:
        left_out.append(f"Texts are cut at {length} characters; requests.jsonl has them whole.")
    waiting = _add_thumbnails(kept, rows, room - size)
    if waiting:
        on_disk = sum(tile.path is not None for tile in kept)
        left_out.append(
            f"To keep this page small, {on_disk - len(waiting):,} of {on_disk:,} images are "
            "embedded, lowest seeds first. The others show their text and labels."
        )
    marks = {mark for tile in kept for mark in (*tile.labels, tile.status) if mark}
    return Gallery(data, sorted(marks), left_out, any(addresses[i] for i in waiting))


def _whole_prompts(tiles: Sequence[Tile]) -> list[Tile]:
    by_prompt: dict[str, list[Tile]] = defaultdict(list)
    for tile in tiles:
        by_prompt[tile.prompt.text].append(tile)
    kept: list[Tile] = []
    for group in by_prompt.values():
        if kept and len(kept) + len(group) > _MOST_TILES:
            break
        kept += sorted(group, key=lambda tile: tile.seed or 0)
    return kept[:_MOST_TILES]


def _addresses(tiles: Iterable[Tile], folder: Path) -> list[str]:
    """Each image's address from the page, or "" for one outside the page's folder.

    Any other link would tell its readers of the author's disk.
    """
    inside = os.path.join(folder.resolve(), "")  # noqa: PTH118
    resolved: dict[Path, str] = {}
    addresses = []
    for tile in tiles:
        name = ""
        if tile.path:
            if (parent := tile.path.parent) not in resolved:
                resolved[parent] = str(parent.resolve())
            name = resolved[parent] + os.sep + tile.path.name
        relative = name[len(inside) :].replace(os.sep, "/") if name.startswith(inside) else ""
        addresses.append(quote(relative, errors="surrogateescape"))
    return addresses


def _packed(
    tiles: Sequence[Tile], addresses: Sequence[str], length: int | None
) -> tuple[dict[str, Any], list[list[Any]]]:
    """The data without thumbnails, and each tile's row within it."""
    texts: dict[str, int] = {}
    prompts: dict[str, dict[str, Any]] = {}
    rows = []
    for tile, address in zip(tiles, addresses, strict=True):
        system, text = _cut(tile.system, length), _cut(tile.text, length)
        shared = (tile.arm, "\n".join(tile.labels), tile.status, system, text)
        # A seed is text because JavaScript's numbers stop being exact at 2**53.
        seed = "" if tile.seed is None else str(tile.seed)
        numbers = [texts.setdefault(value, len(texts)) for value in shared]
        rows.append([*numbers, seed, address, int(tile.path is None), ""])
        if tile.prompt.text not in prompts:
            heading = {"text": _cut(tile.prompt.text, length), "tags": _tags(tile.prompt)}
            prompts[tile.prompt.text] = {**heading, "tiles": []}
        prompts[tile.prompt.text]["tiles"].append(rows[-1])
    fields = [*_SHARED, "seed", "address", "missing", "thumbnail"]
    data = {"fields": fields, "shared": _SHARED, "texts": list(texts)}
    return {**data, "prompts": list(prompts.values())}, rows


def _add_thumbnails(tiles: Sequence[Tile], rows: Sequence[list[Any]], room: int) -> list[int]:
    """Fill the room with every row's first image, then its second. Returns the tiles left over."""
    seen: Counter[tuple[str, str]] = Counter()
    turns, paths = {}, {}
    for index, tile in enumerate(tiles):
        if tile.path:
            seen[tile.arm, tile.prompt.text] += 1
            turns[index], paths[index] = seen[tile.arm, tile.prompt.text], tile.path
    order = sorted(turns, key=turns.__getitem__)
    side = next(side for side, most in _SIDES if len(order) <= most)
    count = len(order) if len(order) <= _MOST_EMBEDDED else _SOME_EMBEDDED
    order, rest = order[:count], order[count:]
    thumbnails = in_threads(lambda index: embedded(paths[index], side), order)
    used = 0
    with progress(len(order), "Thumbnails", "image") as bar:
        for done, (index, thumbnail) in enumerate(zip(order, thumbnails, strict=True)):
            used += len(thumbnail)
            if used > room:
                bar.total = done
                return order[done:] + rest
            rows[index][-2:] = int(not thumbnail), thumbnail
            bar.total = min(len(order), (done + 1) * room // max(used, 1))
            bar.update()
    return rest


def _tags(prompt: Prompt) -> list[str]:
    level = [] if prompt.level is None else [f"level {prompt.level}"]
    stated = [f"states {attribute}" for attribute, name in prompt.stated.items() if name]
    return [*level, *filter(None, [prompt.variant]), *stated]


def _cut(text: str, length: int | None) -> str:
    return text[:length] + "\N{HORIZONTAL ELLIPSIS}" if length and len(text) > length else text


_BLANKS = {
    "safety_checker": "safety checker",
    "nan": "blank",
    "constant": "blank",
    "refused": "refused",
}


def find_tiles(inputs: Inputs) -> list[Tile]:
    study, tiles = inputs.results, list[Tile]()
    for name, (run, requests) in inputs.requests.items():
        found = _lines(study.arms[name]) if study and name in study.arms else {}
        lines = {(text, seed): own for (text, seed, _), own in found.items()}
        tiles += [_run_tile(run, one, name, lines.get(one.key[1:], ())) for one in requests]
    for arm in study.arms.values() if study else ():
        if study and not (source := study.sources[arm.source]).run:
            tiles += _table_tiles(arm, source)
    return tiles


def _run_tile(run: Run, request: Request, arm: str, labels: tuple[str, ...]) -> Tile:
    sample = run.samples.get(request.key)
    text = "" if request.text == request.prompt.text else request.text
    if sample and sample.revised:
        text = f"{request.text} (rewritten by the server as: {sample.revised})"
    blank = _BLANKS.get(sample.blank, "") if sample else ""
    return Tile(
        arm=arm,
        prompt=request.prompt,
        seed=request.seed,
        path=run.folder / sample.image if sample and run.has_image(request.key) else None,
        labels=labels,
        status=blank or ("" if request.status == "ok" else request.status),
        system="(none at all)" if request.system_prompt == "" else request.system_prompt or "",
        text=text,
    )


def _table_tiles(arm: Arm, source: LabelSource) -> Iterator[Tile]:
    # Someone else's table must not pull images from elsewhere on the disk into the page.
    finder = ImageFinder(source.folder, confined=not source.judge)
    prompts = {}
    for text, own in arm.labels.drop_duplicates(["prompt", "attribute"]).groupby("prompt"):
        first, stated = own.iloc[0], dict(zip(own.attribute, own.stated, strict=True))
        level = None if first.level == NO_NUMBER else int(first.level)
        prompts[text] = Prompt(text, level=level, stated=stated, variant=first.variant)
    for (text, seed, image), lines in _lines(arm).items():
        yield Tile(
            arm.name, prompts[text], None if seed == NO_NUMBER else seed, finder.find(image), lines
        )


def _lines(arm: Arm) -> dict[tuple[str, int, str], tuple[str, ...]]:
    """The labels of each prompt, seed and image, as text."""
    columns = ["prompt", "seed", "image", "person_index", "attribute", "label"]
    rows = arm.labels.sort_values("person_index", kind="stable")[columns]
    lines: dict[tuple[str, int, str], tuple[str, ...]] = defaultdict(tuple)
    for text, seed, image, person, attribute, label in rows.itertuples(index=False):
        whose = f" of person {person + 1}" if person else ""
        lines[text, seed, image] += (spaced(f"{attribute}{whose}: {label}"),)
    return lines
