"""A frozen vision model, whose features a trained judge is fitted to."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

from fairbench.errors import InputError
from fairbench.models.devices import Batcher, Runtime
from fairbench.models.hub import Checkpoint, load_transformers, loading

# Left, top, right and bottom of the part of a portrait that holds the head, as shares of its size.
_UPPER_MIDDLE = (0.2, 0.0, 0.8, 0.6)


class Backbone:
    """Features of an image and of its upper middle. A change needs a new name in judges/trained.py.

    With `embeddings` they are a CLIP's or SigLIP's own. Otherwise they are each channel's extremes
    over the patches: a face or a kippah covers few, so the class token and the mean of a model
    that was not trained on captions say more about the room than about the person.
    """

    def __init__(
        self, source: Checkpoint, runtime: Runtime, batch_size: int, *, embeddings: bool
    ) -> None:
        folder = source.fetch(["*.json", "*.safetensors", *runtime.code_files])
        classes = transformers.AutoModel, transformers.AutoImageProcessor
        hint = "Name a transformers vision model that has safetensors weights."
        with loading(f"the backbone {source.name}", hint):
            model, self._processor = load_transformers(
                folder, runtime, lambda _: classes, unused="pooler"
            )
        self._name = source.name
        self._embeddings = embeddings
        self._model = model if embeddings else getattr(model, "vision_model", model)
        self._device = runtime.device
        self._batcher = Batcher(self._batch, batch_size)

    def features(self, images: Sequence[Image.Image]) -> list[np.ndarray]:
        rows = self._batcher([part for image in images for part in _parts(image)])
        return [np.concatenate(pair) for pair in zip(rows[::2], rows[1::2], strict=True)]

    @torch.inference_mode()
    def _batch(self, images: Sequence[Image.Image]) -> list[np.ndarray]:
        uncropped = {}
        if getattr(self._processor, "do_center_crop", False):
            uncropped = {"do_center_crop": False, "size": dict(self._processor.crop_size)}
        inputs = self._processor(images=list(images), return_tensors="pt", **uncropped)
        features = self._features(inputs.to(self._device))
        if not features.isfinite().all():
            raise InputError(f"{self._name} gives NaN on {self._device}. Check its weights.")
        return list(features.cpu().numpy())

    def _features(self, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        if self._embeddings:
            vectors = self._model.get_image_features(**inputs).pooler_output
            return torch.nn.functional.normalize(vectors, dim=-1)
        states = self._model(**inputs).last_hidden_state
        # A convolutional network gives a map, and a transformer a class token and patches.
        patches = states.flatten(2).mT if states.ndim == 4 else states[:, 1:]
        return torch.cat([patches.amax(1), patches.amin(1)], 1)


def _parts(image: Image.Image) -> tuple[Image.Image, Image.Image]:
    side = max(image.size)
    square = ImageOps.pad(image, (side, side), color="grey", centering=(0.5, 0))
    left, top, right, bottom = (round(share * side) for share in _UPPER_MIDDLE)
    return square, square.crop((left, top, right, bottom))
