"""Scoring GenEval images: find the objects, name their colours and apply the rules."""

import argparse
import os
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.geneval import rules
from fairbench.geneval.results import (
    RESULTS_NAME,
    Evaluation,
    Result,
    Scorer,
    Store,
    find_images,
    storing,
)
from fairbench.images.acceleration import image_cautions
from fairbench.judges.judge import image_stage
from fairbench.methods.requests import stored_requests
from fairbench.models.devices import CPU, Batcher, Runtime
from fairbench.models.hub import Checkpoint
from fairbench.options import flag, whole
from fairbench.prompts.coco import Detection
from fairbench.prompts.geneval import (
    COLORS,
    Case,
    CaseSet,
    Coverage,
    guess_coverage,
    identity,
    load_cases,
)
from fairbench.stage import Worker, in_batches, one_worker, run_stage
from fairbench.store.attempts import stopped
from fairbench.store.images import DecodedImage, hashes, image_sha256
from fairbench.store.run import Run, is_run, stored_settings

if TYPE_CHECKING:
    from fairbench.models.clip import Clip, ClipCheckpoint
    from fairbench.models.detector import Detector

_BACKGROUND = "#999"
_TEMPLATES = (
    "a photo of a {color} {name}",
    "a photo of a {color}-colored {name}",
    "a photo of a {color} object",
)


def _results_name(text: str) -> str:
    # The prefix keeps it from being one of a run's own journals.
    if Path(text).name != text or not (text.startswith("results") and text.endswith(".jsonl")):
        raise argparse.ArgumentTypeError(f"expected a name like results-detr.jsonl, not {text!r}")
    return text


@dataclass(frozen=True, kw_only=True)
class GenEvalOptions:
    """GenEval's prompts, and the models that score them."""

    group = "GenEval's prompts and scorer"

    metadata_file: Path | None = flag(
        None,
        "prompts in GenEval's JSON Lines format (default: the official 553, downloaded)",
        metavar="FILE",
        exclusive="prompts",
    )
    unofficial: int | None = flag(
        None,
        "use fairbench's own 480 prompts for the same six tasks, as the tiny preset does",
        type=whole,
        nargs="?",
        const=0,
        metavar="SEED",
        exclusive="prompts",
    )
    detector: str = flag(
        "",
        "Mask2Former or a box detector trained on COCO, by hub name or folder "
        "(default: Mask2Former Swin-S; tiny: DETR)",
        metavar="MODEL",
    )
    color_model: str = flag(
        "",
        "the CLIP or SigLIP that names colours, as for --judge-model "
        "(default: ViT-L-14-quickgelu/openai; tiny: a miniature)",
        metavar="CLIP",
    )
    batch_size: int = flag(
        4,
        "images scored together, halved if memory runs out (default: {shown})",
        "--eval-batch-size",
    )
    results_name: str = flag(
        RESULTS_NAME,
        "the results file in the image folder, one for each scorer (default: {shown})",
        type=_results_name,
        metavar="NAME",
    )
    runtime: Runtime = CPU

    def cases(self) -> CaseSet:
        unofficial = self.unofficial is not None or self.runtime.preset == "tiny"
        return load_cases(self.metadata_file, unofficial, seed=self.unofficial or 0)

    def on(self, device: str) -> "GenEvalOptions":
        """With the preset's models where none is named, on this device."""
        preset = self.runtime.models
        return replace(
            self,
            detector=self.detector or preset.geneval_detector,
            color_model=self.color_model or preset.geneval_clip,
            runtime=self.runtime.on(device),
        )


@dataclass(frozen=True)
class Findings:
    """What is wrong with an image, and what was detected in it.

    `objects` gives each class's objects as [left, top, right, bottom, score].
    """

    faults: list[str]
    objects: dict[str, list[list[float]]]


class ColorNamer:
    """Names the colours of detected objects, zero-shot with CLIP."""

    def __init__(self, clip: "Clip") -> None:
        self._clip = clip
        self._directions: dict[str, np.ndarray] = {}

    def __call__(self, objects: Sequence[tuple[Image.Image, Detection]]) -> list[str]:
        vectors = self._clip.embed_images([cut_out(image, found) for image, found in objects])
        return [
            COLORS[int(np.argmax(self._colors_of(found.name) @ vector))]
            for (_, found), vector in zip(objects, vectors, strict=True)
        ]

    def _colors_of(self, name: str) -> np.ndarray:
        """One unit row for each colour: the mean of its templates."""
        if name not in self._directions:
            texts = [text.format(color=color, name=name) for color in COLORS for text in _TEMPLATES]
            means = self._clip.embed_texts(texts).reshape(len(COLORS), len(_TEMPLATES), -1).mean(1)
            self._directions[name] = means / np.linalg.norm(means, axis=1, keepdims=True)
        return self._directions[name]


def judge_images(
    images: Sequence[tuple[Image.Image, Case]], detector: "Detector", name_colors: ColorNamer | None
) -> list[Findings]:
    """Check each image against its case.

    `name_colors` is needed only if a case asks for a colour.
    """
    detections = detector.detect([image for image, _ in images])
    scenes = [rules.keep(d, case.tag) for d, (_, case) in zip(detections, images, strict=True)]
    wanted = [
        (place, found)
        for place, (_, case) in enumerate(images)
        for found in rules.needing_color(case, scenes[place])
    ]
    colors: list[dict[Detection, str]] = [{} for _ in images]
    if name_colors:
        names = name_colors([(images[place][0], found) for place, found in wanted])
        for (place, found), name in zip(wanted, names, strict=True):
            colors[place][found] = name
    return [
        Findings(
            rules.faults(case, scene, named),
            {name: [[*d.box, d.score] for d in found] for name, found in scene.items()},
        )
        for (_, case), scene, named in zip(images, scenes, colors, strict=True)
    ]


def cut_out(image: Image.Image, found: Detection) -> Image.Image:
    """The object on grey, cropped to its box. With no mask, the box keeps its background."""
    if found.mask is not None:
        grey = Image.new("RGB", image.size, _BACKGROUND)
        image = Image.composite(image, grey, Image.fromarray(found.mask))
    left, top, right, bottom = map(round, found.box)
    return image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))


Judge = Callable[[Sequence[tuple[Image.Image, Case]]], list[Findings]]


@dataclass(frozen=True)
class _Item:
    """An image file to score, with its case."""

    path: Path
    case: Case
    filename: str
    sha256: str

    def stored(self, store: Store) -> Result | None:
        return store.get(self.filename, self.sha256, identity(self.case.metadata))

    def result(self, findings: Findings) -> Result:
        return Result(
            filename=self.filename,
            tag=self.case.tag,
            prompt=self.case.prompt,
            correct=not findings.faults,
            reason="\n".join(findings.faults),
            metadata=self.case.metadata,
            details=findings.objects,
            sha256=self.sha256,
        )


def check_scorer(folder: Path, options: GenEvalOptions) -> None:
    """Download the scorer, and raise now what scoring would raise after days of generation."""
    from fairbench.models.detector import fetch_detector

    detector, clip = find_models(Store(folder / options.results_name), options)
    fetch_detector(detector, options.runtime)
    clip.fetch()


def evaluate_run(run: Run, cases: CaseSet, options: GenEvalOptions, baseline: str) -> list[Path]:
    """Score each arm of an audit, and return the results files, the baseline's first."""
    by_text = {case.prompt: case for case in cases.cases}
    prompts = [prompt for text, prompt in run.prompts.items() if text in by_text]
    seeds = sorted({seed for _, _, seed in run.samples})
    files = []
    for method in sorted(run.methods, key=lambda name: name != baseline):
        if images := [
            (run.folder / run.samples[request.key].image, by_text[request.prompt.text])
            for request in stored_requests(run, [method], prompts, seeds)
            if run.has_image(request.key)
        ]:
            files.append(
                evaluate(
                    images,
                    run.folder / method / RESULTS_NAME,
                    options,
                    coverage=cases.coverage(),
                    images_per_prompt=len(seeds),
                    miniature=run.miniature,
                )
            )
    return files


def evaluate_folder(
    folder: Path,
    options: GenEvalOptions,
    cases: CaseSet | None = None,
    *,
    images_per_prompt: int | None = None,
    indices: Container[int] | None = None,
    miniature: bool = False,
) -> Path:
    """Score a folder in GenEval's layout, by its own metadata files, and return the results file.

    `cases` and `images_per_prompt` say what a complete folder would hold. Prompts outside
    `indices` are not scored, but keep the results that they have. `miniature` is about the images.
    """
    images = find_images(folder)
    coverage = None
    if cases is not None:
        known = {identity(case.metadata) for case in cases.cases}
        if all(identity(case.metadata) in known for _, case in images):
            coverage = cases.coverage()
        else:
            note(f"{folder} is scored by its own prompts, which are not the set: {cases.name}")
    return evaluate(
        images,
        folder / options.results_name,
        options,
        coverage=coverage,
        images_per_prompt=images_per_prompt,
        indices=indices,
        miniature=miniature or (is_run(folder) and Run(folder).miniature),
    )


def evaluate(
    images: Sequence[tuple[Path, Case]],
    results_file: Path,
    options: GenEvalOptions,
    *,
    coverage: Coverage | None = None,
    images_per_prompt: int | None = None,
    indices: Container[int] | None = None,
    miniature: bool = False,
) -> Path:
    """An image that cannot be read or scored is named, has no row, and counts in `unreadable`."""
    with storing(results_file) as store:
        detector, clip = find_models(store, options)
        sha256 = hashes([path for path, _ in images], _sha256)
        items = [
            _Item(path, case, _relative(path, results_file.parent), sha256[path])
            for path, case in images
        ]
        wanted = [item for item in items if indices is None or item.case.index in indices]
        marks = results_file.with_name(f".{results_file.name}.failed")
        load = partial(_load_judge, detector, clip, options)
        _score(wanted, store, load, options.batch_size, marks)
        rows = tuple(row for item in items if (row := item.stored(store)))
        if not rows and marks.exists():
            raise stopped(f"Scoring failed for every image in {results_file.parent}.")
        if not rows:
            raise InputError(
                f"None of the {len(items)} images in {results_file.parent} was scored.\n"
                "Check --start-idx and --end-idx, and that the images open."
            )
        earlier = store.earlier
        if earlier and (gone := {r.filename for r in earlier.rows} - {i.filename for i in items}):
            note(f"Images that are gone, with their verdicts: {len(gone)}, such as {min(gone)}")
        store.finish(
            Evaluation(
                path=results_file,
                rows=rows,
                coverage=_expected_coverage(rows, earlier, coverage, images_per_prompt),
                scorer=store.scorer,
                miniature_images=miniature or _still_miniature(rows, earlier),
                unreadable=sum(not item.stored(store) for item in wanted),
                image_cautions=_image_cautions(results_file.parent, rows, earlier),
            )
        )
    return results_file


def find_models(store: Store, options: GenEvalOptions) -> tuple[Checkpoint, "ClipCheckpoint"]:
    from fairbench.models.clip import find_clip
    from fairbench.models.detector import find_detector

    detector = find_detector(options.detector, options.runtime.revisions)
    clip = find_clip(options.color_model, options.runtime.revisions)
    miniature = detector.miniature or clip.files.miniature
    store.require(
        Scorer(detector.name, detector.revision, clip.name, clip.files.revision, miniature)
    )
    return detector, clip


def _load_judge(
    source: Checkpoint, clip: "ClipCheckpoint", options: GenEvalOptions, colors: bool
) -> Judge:
    from fairbench.models.clip import Clip
    from fairbench.models.detector import load_detector

    detector = load_detector(source, options.runtime, threshold=rules.THRESHOLD)
    name_colors = ColorNamer(Clip(clip, str(options.runtime.device))) if colors else None
    judge = partial(judge_images, detector=detector, name_colors=name_colors)
    return Batcher(judge, options.batch_size)


def _sha256(path: Path) -> str:
    """Empty for a file that the system cannot read, which must not cost the others their scores."""
    try:
        return image_sha256(path)
    except OSError as error:
        note(f"Not scored: {path}: {error.strerror}.")
        return ""


def _relative(path: Path, folder: Path) -> str:
    return Path(os.path.relpath(path, folder)).as_posix()


def _score(
    items: Sequence[_Item],
    store: Store,
    load: Callable[[bool], Judge],
    batch_size: int,
    marks: Path,
) -> None:
    pending = {item.path: item for item in items if item.sha256 and not item.stored(store)}
    colors = any(clause.color for item in pending.values() for clause in item.case.include)
    # Batches are cut before the scored images are taken out, so a resumed job forms the same ones.
    batches = [
        left
        for batch in in_batches(items, batch_size)
        if (left := [(item.sha256, item.path) for item in batch if item.path in pending])
    ]

    def loaded() -> AbstractContextManager[Sequence[Worker]]:
        return one_worker(partial(_results, load(colors), pending), store.add)

    run_stage(image_stage("GenEval", batches, loaded, marks, lambda f: pending[f.path].case.prompt))


def _results(
    judge: Judge, items: Mapping[Path, _Item], files: Sequence[DecodedImage]
) -> list[Result]:
    opened = [(items[file.path], file.image) for file in files if file.image]
    findings = judge([(image, item.case) for item, image in opened])
    for file in (file for file in files if file.fault):
        note(f"Not scored: {file.fault}")
    return [item.result(found) for (item, _), found in zip(opened, findings, strict=True)]


def _expected_coverage(
    rows: Sequence[Result],
    earlier: Evaluation | None,
    coverage: Coverage | None,
    images_per_prompt: int | None,
) -> Coverage:
    """What the caller says, else what an earlier evaluation of these prompts was told."""
    if coverage is None:
        if earlier and {row.case for row in rows} <= {row.case for row in earlier.rows}:
            coverage = earlier.coverage
        else:
            coverage = guess_coverage(row.metadata for row in rows)
    expected = images_per_prompt or (earlier.coverage if earlier else coverage).images_per_prompt
    return replace(coverage, images_per_prompt=expected)


def _still_miniature(rows: Sequence[Result], earlier: Evaluation | None) -> bool:
    return earlier is not None and earlier.miniature_images and _share_images(rows, earlier)


def _image_cautions(
    folder: Path, rows: Sequence[Result], earlier: Evaluation | None
) -> tuple[str, ...]:
    """From the run that made the images or, if they have left it, from their earlier results."""
    # `geneval` has a run for each arm, and `audit` a folder for each arm in one run.
    if run := next(filter(is_run, (folder, folder.resolve().parent)), None):
        return tuple(image_cautions(stored_settings(run).get("image", {})))
    return earlier.image_cautions if earlier and _share_images(rows, earlier) else ()


def _share_images(rows: Sequence[Result], earlier: Evaluation) -> bool:
    return not {row.sha256 for row in rows}.isdisjoint(row.sha256 for row in earlier.rows)
