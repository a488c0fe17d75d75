"""Frozen encoders: the features of an image, and the hidden states of a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from torch.nn.utils.rnn import pad_sequence

from fairbench.errors import InputError
from fairbench.models.devices import Batcher, Runtime
from fairbench.models.diffusion import Encoder
from fairbench.models.hub import Checkpoint, load_transformers, loading
from fairbench.models.llm import LazyChat, Message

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


def chat_states(chat: LazyChat, rows: Sequence[tuple[str, str]]) -> list[np.ndarray]:
    """The text's mean hidden state for each (text, system prompt), in the chat template."""
    local = chat.local()

    def tokens(text: str, system: str) -> tuple[int, ...]:
        return local.token_ids([Message("system", system), Message("user", text)])

    @torch.inference_mode()
    def forward(batch: Sequence[tuple[str, str]]) -> list[np.ndarray]:
        whole = [tokens(text, system) for text, system in batch]
        spans = [
            _span(ids, tokens(_stand_in(text), system))
            for ids, (text, system) in zip(whole, batch, strict=True)
        ]
        # No token sees a later one, so the closing is dropped and the padding needs no mask.
        cut = [torch.tensor(ids[: span.stop]) for ids, span in zip(whole, spans, strict=True)]
        inputs = pad_sequence(cut, batch_first=True).to(local.model.device)
        hidden = local.model.get_decoder()(input_ids=inputs, use_cache=False).last_hidden_state
        return [_mean(states[span]) for states, span in zip(hidden, spans, strict=True)]

    return Batcher(forward, chat.options.batch_size)(rows)


def encoder_states(encoder: Encoder, rows: Sequence[tuple[str, str]]) -> list[np.ndarray]:
    """The text's mean hidden state for each (text, system prompt), as the pipeline encodes it."""
    states = []
    for text, system in rows:
        ids, hidden = _watch(encoder, text, system)
        states.append(_mean(hidden[_span(ids, _watch(encoder, _stand_in(text), system)[0])]))
    return states


def _watch(encoder: Encoder, text: str, system: str) -> tuple[list[int], torch.Tensor]:
    """The tokens that the text encoder is given, and its states for them, without padding.

    Each pipeline crops and rearranges the states in its own way, so they are caught before that.
    """
    calls = []

    def record(module: Any, args: tuple[Any, ...], named: dict[str, Any], output: Any) -> None:
        ids, real = (args[0] if args else named["input_ids"])[0], named["attention_mask"][0].bool()
        hidden = output.hidden_states[-1] if output.hidden_states else output.last_hidden_state
        calls.append((ids[real].tolist(), hidden[0][real]))

    with encoder.text_encoder.register_forward_hook(record, with_kwargs=True):
        encoder.encode([(text, system)])
    return calls[0]


def _stand_in(text: str) -> str:
    """A text that shares neither its first nor its last token with `text`."""
    return next(mark for mark in "~^|" if mark not in (text[:1], text[-1:]))


def _span(ids: Sequence[int], other: Sequence[int]) -> slice:
    """Locate the text's tokens: those that change with the text, whatever the template."""
    start = _shared(ids, other)
    stop = len(ids) - _shared(ids[start:][::-1], other[start:][::-1])
    if start >= stop:
        raise ValueError("the system prompt leaves no room for the prompt in the text encoder")
    return slice(start, stop)


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    most = min(len(first), len(second))
    return next((place for place in range(most) if first[place] != second[place]), most)


def _mean(states: torch.Tensor) -> np.ndarray:
    return states.cpu().double().mean(0).numpy()
