"""The GenEval judge: find the objects, name their colours, apply the rules."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fairbench.geneval import rules
from fairbench.models.clip import Clip
from fairbench.models.detector import Detector
from fairbench.prompts.coco import Detection
from fairbench.prompts.geneval import COLORS, Case

_BACKGROUND = "#999"
_TEMPLATES = (
    "a photo of a {color} {name}",
    "a photo of a {color}-colored {name}",
    "a photo of a {color} object",
)


@dataclass(frozen=True)
class Verdict:
    """`objects` gives each class's objects as [left, top, right, bottom, score]."""

    faults: list[str]
    objects: dict[str, list[list[float]]]


class ColorNamer:
    def __init__(self, clip: Clip) -> None:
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
    images: Sequence[tuple[Image.Image, Case]], detector: Detector, name_colors: ColorNamer | None
) -> list[Verdict]:
    """`name_colors` is needed only if a case asks for a colour."""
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
        Verdict(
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
