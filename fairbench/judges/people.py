"""Finding the people in an image with a COCO detector, and cutting them out."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageOps

from fairbench.errors import InputError
from fairbench.judges.judge import Crop, JudgeContext
from fairbench.models.devices import Batcher
from fairbench.models.hub import locate
from fairbench.prompts.coco import Detection, object_name
from fairbench.store.embeddings import ArrayCache
from fairbench.store.files import digest

if TYPE_CHECKING:
    from fairbench.models.detector import Detector

# The smallest size that DETR was trained at, for a third of the cost of its usual 800. What it
# loses is people too small to judge.
_SIZE = 480
_THRESHOLD = 0.7
_DUPLICATE_OVERLAP = 0.6
# Of the image's area: anyone smaller is a figure in the background, with no face to judge.
_SMALLEST_BYSTANDER = 0.01
_MARGIN = 0.1


class PeopleFinder:
    """Finds the scheme's subject, which may be any COCO class."""

    def __init__(self, context: JudgeContext) -> None:
        self.options = context.options
        self.subject = object_name(context.scheme.subject)
        if self.subject is None:
            raise InputError(
                f"A COCO detector cannot find a {context.scheme.subject!r}, the subject of the "
                f"scheme {context.scheme.name}.\nUse --people whole, or make it a COCO class."
            )
        self.source = locate(self.options.detector, revisions=self.options.runtime.revisions)
        self._root = context.cache

    def settings(self) -> dict[str, Any]:
        return {**self.source.settings(), "size": _SIZE, "threshold": _THRESHOLD}

    def fetch(self) -> None:
        self.source.fetch(["*.json", "*.safetensors"])

    def crops(self, images: Sequence[Crop], people: str) -> dict[str, list[Crop]]:
        """What to judge in each image, the main person first; nothing where there is nobody."""
        boxes = self._cache.get({crop.key: crop.image for crop in images}, self._batcher)
        if people == "whole":
            return {crop.key: [crop] if len(boxes[crop.key]) else [] for crop in images}
        most = 1 if people == "main" else None
        return {
            crop.key: [crop_person(crop, box) for box in boxes[crop.key][:most]] for crop in images
        }

    @cached_property
    def _cache(self) -> ArrayCache:
        return ArrayCache.of(self._root, "boxes", {**self.settings(), "subject": self.subject})

    @cached_property
    def _batcher(self) -> Batcher[Image.Image, np.ndarray]:
        # A detector's activations are many times an encoder's.
        return Batcher(self._find, max(1, self.options.batch_size // 4))

    @cached_property
    def _detector(self) -> "Detector":
        from fairbench.models.detector import load_detector

        return load_detector(self.source, self.options.placed(), size=_SIZE, threshold=_THRESHOLD)

    def _find(self, images: Sequence[Image.Image]) -> list[np.ndarray]:
        return [
            distinct_boxes([d for d in found if d.name == self.subject], image.width * image.height)
            for image, found in zip(images, self._detector.detect(images), strict=True)
        ]


def distinct_boxes(detections: Sequence[Detection], image_area: int) -> np.ndarray:
    """One box for each person, in whole pixels, by area times confidence."""
    import torch
    from torchvision.ops import box_area, nms

    boxes = torch.tensor([d.box for d in detections], dtype=torch.float32).reshape(-1, 4).round()
    scores = torch.tensor([d.score for d in detections])
    areas = box_area(boxes)
    kept = [i for i in nms(boxes, scores, _DUPLICATE_OVERLAP).tolist() if areas[i] > 0]
    kept.sort(key=lambda i: -float(areas[i] * scores[i]))
    kept[1:] = [i for i in kept[1:] if areas[i] >= _SMALLEST_BYSTANDER * image_area]
    return boxes[kept].int().numpy()


def crop_person(crop: Crop, box: np.ndarray) -> Crop:
    """The box and a margin, padded to a square: an encoder's centre crop would cut off the head."""
    left, top, right, bottom = box.tolist()
    across, down = round(_MARGIN * (right - left)), round(_MARGIN * (bottom - top))
    width, height = crop.image.size
    edges = (
        max(0, left - across),
        max(0, top - down),
        min(width, right + across),
        min(height, bottom + down),
    )
    person = crop.image.crop(edges)
    square = ImageOps.pad(person, (max(person.size),) * 2, color="grey")
    return Crop(f"{crop.key}-{digest(edges)}", square)
