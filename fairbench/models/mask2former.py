"""Mask2Former's input and output, handled as mmdet 2 does, since official GenEval runs on it.

transformers' own post-processor scores masks at 384 x 384 and gives no boxes.
"""

from collections.abc import Mapping

import numpy as np
import torch
from PIL.Image import Image
from torch.nn import functional

from fairbench.prompts.coco import Detection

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
