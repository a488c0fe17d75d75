"""Object detectors trained on COCO: Mask2Former, or a box detector such as DETR.

Mask2Former's input and output are handled as mmdet 2 does, since official GenEval uses that.
transformers' own post-processor scores masks at 384 x 384 and gives no boxes.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch.nn import functional

from fairbench.errors import InputError
from fairbench.models.devices import Runtime
from fairbench.models.hub import (
    Checkpoint,
    MissingWeights,
    Revisions,
    load_transformers,
    loading,
    locate,
)
from fairbench.prompts.coco import Detection, map_classes
from fairbench.store.text import read_json

# Enlarging a thumbnail further shows a box detector nothing more, at many times the cost.
_MOST_ENLARGEMENT = 4
# Built but never used in detecting: Swin's closing norm, and the weights of the training loss.
_UNUSED = r"\.swin\.layernorm\.|^criterion\."


@dataclass(frozen=True)
class Detector:
    """A loaded object detector. `processor` is a box detector's own, and None for Mask2Former."""

    source: Checkpoint
    model: Any
    processor: Any
    names: Mapping[int, str]
    size: int
    threshold: float

    @torch.inference_mode()
    def detect(self, images: Sequence[Image]) -> list[list[Detection]]:
        """The objects in each RGB image, best first. The images go to the device together."""
        # Padding to a neighbour's size would make an image's result depend on its batch.
        places = defaultdict(list)
        for place, image in enumerate(images):
            places[image.size].append(place)
        look = self._masks if self.processor is None else self._boxes
        found: dict[int, list[Detection]] = {}
        for group in places.values():
            found.update(zip(group, look([images[place] for place in group]), strict=True))
        return [sorted(found[place], key=lambda d: -d.score) for place in range(len(images))]

    def _masks(self, images: Sequence[Image]) -> list[list[Detection]]:
        fitted = fitted_size(images[0], self.size)
        original = (images[0].height, images[0].width)
        pixels = torch.stack([prepare(image, fitted) for image in images])
        output = self.model(pixel_values=pixels.to(self.model.device))
        return [
            instances(
                classes,
                masks,
                self.names,
                fitted=fitted,
                original=original,
                threshold=self.threshold,
            )
            for classes, masks in zip(
                self._finite(output.class_queries_logits),
                self._finite(output.masks_queries_logits),
                strict=True,
            )
        ]

    def _boxes(self, images: Sequence[Image]) -> list[list[Detection]]:
        width, height = images[0].size
        resize = {}
        # Other box detectors were trained at one fixed size, which their processor knows.
        if self.processor.size.get("shortest_edge"):
            shorter = min(self.size, _MOST_ENLARGEMENT * min(width, height))
            fitted = fitted_size(images[0], shorter)
            resize["size"] = {"height": fitted[0], "width": fitted[1]}
        inputs = self.processor(images=list(images), return_tensors="pt", **resize)
        output = self.model(**inputs.to(self.model.device))
        self._finite(output.logits)
        results = self.processor.post_process_object_detection(
            output, threshold=self.threshold, target_sizes=[(height, width)] * len(images)
        )
        corner = torch.tensor([width, height, width, height])
        return [
            [
                Detection(self.names[label], score, tuple(box))
                for label, score, box in zip(
                    result["labels"].tolist(),
                    result["scores"].tolist(),
                    result["boxes"].cpu().clamp(min=0).minimum(corner).tolist(),
                    strict=True,
                )
                if label in self.names
            ]
            for result in results
        ]

    def _finite(self, logits: torch.Tensor) -> torch.Tensor:
        """Refuse NaN, which passes no threshold and would look like an image with nothing in it."""
        if not logits.isfinite().all():
            raise InputError(
                f"The detector {self.source.name} gave NaN on {self.model.device}.\n"
                "Check its weights, or try another --device."
            )
        return logits


def find_detector(name: str, revisions: Revisions = ()) -> Checkpoint:
    """Identify a detector and check its classes, loading no weights."""
    source = locate(name, revisions=revisions)
    _class_names(source)
    return source


def fetch_detector(source: Checkpoint, runtime: Runtime) -> Path:
    return source.fetch(["*.json", "*.safetensors", *runtime.code_files])


def load_detector(
    name: str | Checkpoint, runtime: Runtime, *, size: int = 800, threshold: float = 0.3
) -> Detector:
    """Load a detector, in fp32 as the official scorer does: results depend on thresholds.

    `size` is the input's shorter side. Only objects scoring above `threshold` are returned.
    """
    source = locate(name) if isinstance(name, str) else name
    names = _class_names(source)
    folder = fetch_detector(source, runtime)
    hint = "Name a transformers Mask2Former or box detector that has safetensors weights."
    with loading(f"the detector {source.name}", hint):
        try:
            model, *processor = load_transformers(folder, runtime, _classes, unused=_UNUSED)
        except MissingWeights as missing:
            raise InputError(
                f"The detector {source.name} has no weights for {len(missing.keys)} of its tensors "
                f"({missing.keys[0]}).\nDownload it again, or name another."
            ) from None
    return Detector(source, model, next(iter(processor), None), names, size, threshold)


def _classes(config: Any) -> list[Any]:
    import transformers

    if config.model_type == "mask2former":
        return [transformers.Mask2FormerForUniversalSegmentation]
    return [transformers.AutoModelForObjectDetection, transformers.AutoImageProcessor]


def _class_names(source: Checkpoint) -> dict[int, str]:
    config = read_json(source.folder / "config.json")
    labels = config.get("id2label") if isinstance(config, dict) else None
    return map_classes(labels or {}, source.name)


Size = tuple[int, int]  # height, width

_MEAN = torch.tensor([123.675, 116.28, 103.53])[:, None, None]
_DEVIATION = torch.tensor([58.395, 57.12, 57.375])[:, None, None]
_STRIDE = 32
_PADDING = 128
_PAIRS = 100


def fitted_size(image: Image, shorter: int) -> Size:
    """With `shorter` at 800, the largest size of the same shape within 1333 x 800."""
    scale = min(shorter / min(image.size), shorter * 1333 / 800 / max(image.size))
    return max(int(image.height * scale + 0.5), 1), max(int(image.width * scale + 0.5), 1)


def prepare(image: Image, fitted: Size) -> torch.Tensor:
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).float()
    height, width = _padded(fitted)
    padded = functional.pad(
        _resize(pixels, fitted).round(),
        (0, width - fitted[1], 0, height - fitted[0]),
        value=_PADDING,
    )
    return (padded - _MEAN) / _DEVIATION


def instances(
    class_logits: torch.Tensor,
    mask_logits: torch.Tensor,
    names: Mapping[int, str],
    *,
    fitted: Size,
    original: Size,
    threshold: float,
) -> list[Detection]:
    """One image's objects, from logits of shape (queries, classes + 1) and (queries, h, w)."""
    probabilities = class_logits.softmax(-1)[:, :-1]
    best, pairs = probabilities.flatten().topk(min(_PAIRS, probabilities.numel()))
    found = []
    for probability, pair in zip(best.tolist(), pairs.tolist(), strict=True):
        query, label = divmod(pair, probabilities.shape[1])
        # A score never exceeds its class probability, so most masks need no upsampling.
        if probability <= threshold or label not in names:
            continue
        logits = _resize(mask_logits[query, None], _padded(fitted))
        logits = _resize(logits[:, : fitted[0], : fitted[1]], original)[0]
        mask = logits > 0
        score = probability * logits[mask].sigmoid().mean().item() if mask.any() else 0.0
        if score > threshold:
            xs, ys = mask.any(0).nonzero(), mask.any(1).nonzero()
            box = (float(xs[0]), float(ys[0]), float(xs[-1] + 1), float(ys[-1] + 1))
            found.append(Detection(names[label], score, box, mask.cpu().numpy()))
    return found


def _padded(size: Size) -> Size:
    return size[0] + -size[0] % _STRIDE, size[1] + -size[1] % _STRIDE


def _resize(planes: torch.Tensor, size: Size) -> torch.Tensor:
    # Without antialiasing, like the OpenCV resize that mmdet calls.
    return functional.interpolate(planes[None], size, mode="bilinear", align_corners=False)[0]
