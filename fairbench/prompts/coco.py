"""The 80 COCO classes under GenEval's names, and what a detector says about one object."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fairbench.errors import InputError

if TYPE_CHECKING:
    import numpy as np


# Left, top, right, bottom, in the image's own pixels, with y downward.
Box = tuple[float, float, float, float]

OBJECTS = tuple(
    re.split(
        ", ",
        "person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, "
        "fire hydrant, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, "
        "elephant, bear, zebra, giraffe, backpack, umbrella, handbag, tie, suitcase, frisbee, "
        "skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard, "
        "surfboard, tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl, banana, "
        "apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, "
        "potted plant, bed, dining table, toilet, tv, laptop, computer mouse, tv remote, "
        "computer keyboard, cell phone, microwave, oven, toaster, sink, refrigerator, book, "
        "clock, vase, scissors, teddy bear, hair drier, toothbrush",
    )
)

# Keyed by letters alone, since checkpoints disagree on spaces and underscores.
_SPELLINGS = {name.replace(" ", ""): name for name in OBJECTS} | {
    "motorbike": "motorcycle",
    "aeroplane": "airplane",
    "sofa": "couch",
    "tvmonitor": "tv",
    "mouse": "computer mouse",
    "remote": "tv remote",
    "keyboard": "computer keyboard",
    "hairdryer": "hair drier",
}


@dataclass(frozen=True)
class Detection:
    """One detected object. `mask` is boolean and of the image's size; a box detector has none."""

    name: str
    score: float
    box: Box
    mask: "np.ndarray | None" = field(default=None, compare=False, repr=False)


def object_name(label: str) -> str | None:
    """GenEval's name for any usual spelling of a COCO class."""
    return _SPELLINGS.get(re.sub("[^a-z]", "", label.lower()))


def map_classes(labels: Mapping[str, str], detector: str) -> dict[int, str]:
    """GenEval's name for each of a detector's class indices.

    A class that a detector cannot name would fail every prompt about it, so it is refused.
    """
    names = {int(index): name for index, label in labels.items() if (name := object_name(label))}
    if missing := [name for name in OBJECTS if name not in names.values()]:
        raise InputError(
            f"The detector {detector} lacks {len(missing)} of the 80 COCO classes "
            f"({', '.join(missing[:4])}).\n"
            "Choose one trained on COCO, or correct id2label in its config.json."
        )
    return names
