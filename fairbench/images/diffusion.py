"""The two halves of a stock diffusers pipeline: text to embeddings, and embeddings to images.

Both work on shallow copies, so a pipeline that a user has loaded is left as it was.
"""

import copy
import inspect
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from fairbench.errors import InputError
from fairbench.images.acceleration import reset_cache
from fairbench.images.decoding import Decoder, DecodingOutOfMemory
from fairbench.images.families import BY_PIPELINE, Family, Sampling, plain_family
from fairbench.images.samples import GeneratedImage
from fairbench.models.special_tokens import escape_special_tokens
from fairbench.store.images import is_blank

# One row, on the CPU: "embeds" and "mask", or "text" and "system" where the denoiser encodes.
Encoded = dict[str, torch.Tensor]


def family_of(pipe: Any) -> Family:
    for kind in type(pipe).__mro__:
        if kind.__name__ in BY_PIPELINE:
            return BY_PIPELINE[kind.__name__]
    return plain_family(type(pipe), pipe.components)


class Encoder:
    """The half of a pipeline that turns a text and a system prompt into embeddings."""

    def __init__(self, pipe: Any, family: Family | None = None) -> None:
        """Without a `pipe`, the texts are passed on to a denoiser that has the whole pipeline."""
        self.pipe = pipe
        self.family = family or family_of(pipe)

    @cached_property
    def device(self) -> torch.device:
        """Asked once: diffusers walks every module of the pipeline to find it."""
        return self.pipe._execution_device

    @property
    def text_encoder(self) -> Any:
        return self.pipe.text_encoder

    @property
    def tokenizer(self) -> Any:
        """FLUX.2 keeps a processor in this place; this is always the tokenizer itself."""
        return getattr(self.pipe.tokenizer, "tokenizer", self.pipe.tokenizer)

    def encode(
        self, items: Sequence[tuple[str, str | None]], *, negative: bool = False
    ) -> list[Encoded]:
        """Encode (text, system prompt) rows. None is the default system prompt, "" is none.

        Each row has its own forward pass: a pipeline holds one system prompt at a time, and in
        half precision a row's embedding would otherwise depend on its neighbours.
        """
        with torch.no_grad(), _quiet():
            return [self._encode(text, system, negative) for text, system in items]

    def _encode(self, text: str, system: str | None, negative: bool) -> Encoded:
        family = self.family
        if system and family.default_system is None:
            raise InputError(f"{family.pipeline} takes no system prompt.")
        if family.encode is None or self.pipe is None:
            return {"text": _packed(text)} | ({} if system is None else {"system": _packed(system)})
        encode = (negative and family.encode_negative) or family.encode
        system = (family.default_system or "") if system is None else system
        embeds, mask = encode(
            copy.copy(self.pipe),
            escape_special_tokens(text, self.tokenizer),
            escape_special_tokens(system, self.tokenizer),
            self.device,
        )
        # Qwen-Image gives no mask when nothing is padded.
        mask = torch.ones(embeds.shape[:2], dtype=torch.long) if mask is None else mask
        return {"embeds": embeds[0].cpu().clone(), "mask": mask[0].cpu().clone()}


class Denoiser:
    """The half of a pipeline that turns embeddings and seeds into images."""

    def __init__(
        self,
        pipe: Any,
        family: Family | None = None,
        lock: AbstractContextManager[Any] | None = None,
    ) -> None:
        """`lock` is held while generating, for denoisers that share memory on their device."""
        self.pipe = pipe
        self.family = family or family_of(pipe)
        self._lock = lock or nullcontext()
        # The one that was loaded: a user's function may put another in its place.
        self.scheduler = getattr(pipe, "scheduler", None)
        self._decoder = Decoder()

    def generate(
        self,
        positives: Sequence[Encoded],
        negatives: Sequence[Encoded] | None,
        seeds: Sequence[int],
        sampling: Sampling,
    ) -> list[GeneratedImage]:
        """One image for each row, in one batch."""
        systems = [_unpacked(row["system"]) if "system" in row else None for row in positives]
        if self.family.encode is None and len(set(systems)) > 1:
            # The pipeline holds one system prompt at a time.
            rows = zip(positives, seeds, strict=True)
            return [self.generate([row], None, [seed], sampling)[0] for row, seed in rows]
        generators = [torch.Generator("cpu").manual_seed(seed) for seed in seeds]
        arguments = self._prompts(positives, negatives, sampling) | self.sampling_arguments(
            sampling
        )
        pipe = _seeded(self.pipe, generators)
        pipe = pipe if systems[0] is None else under_system(pipe, systems[0])
        if (vae := getattr(pipe, "vae", None)) is not None:
            vars(pipe)["vae"] = self._decoder.wrap(vae)
        pipe.set_progress_bar_config(disable=True)
        try:
            with self.generating():
                output = pipe(**arguments, generator=generators, output_type="np")
        except UnboundLocalError as error:
            if "'image'" not in str(error):
                raise
            # SANA swallows its VAE's out-of-memory error, and then trips over the missing image.
            raise DecodingOutOfMemory from None
        _check_size(self.family, output.images, sampling)
        flags = getattr(output, "nsfw_content_detected", None) or [False] * len(seeds)
        made = zip(output.images, flags, strict=True)
        return [replace(_generated(*one), tiled=self._decoder.tiled) for one in made]

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Hold the device's lock, start afresh, and keep the warnings for each image quiet."""
        with self._lock, _quiet():
            reset_cache(self.pipe)
            yield

    def _prompts(
        self, positives: Sequence[Encoded], negatives: Sequence[Encoded] | None, sampling: Sampling
    ) -> dict[str, Any]:
        negative = sampling.negative_prompt
        if self.family.encode is not None and "text" in positives[0]:
            texts = [_unpacked(row["text"]) for row in positives]
            systems = [_unpacked(row["system"]) if "system" in row else None for row in positives]
            return call_arguments(self.pipe, texts, systems, negative, sampling.negative_system)
        arguments = _text_arguments(self.pipe, self.family, positives, negatives)
        if self.family.encode is None and negative is not None:
            arguments["negative_prompt"] = [as_text(self.pipe, negative)] * len(positives)
        return arguments

    def sampling_arguments(self, sampling: Sampling) -> dict[str, Any]:
        """The keywords of the stock call for everything but the prompts."""
        arguments: dict[str, Any] = {
            "height": sampling.height,
            "width": sampling.width,
            "num_inference_steps": sampling.steps,
            "guidance_scale": sampling.guidance_scale,
            "true_cfg_scale": sampling.true_cfg_scale,
        }
        given = {name: value for name, value in arguments.items() if value is not None}
        return {**given, **self.family.arguments(self.pipe, sampling)}


def under_system(pipe: Any, system: str | None) -> Any:
    """A pipeline that is handed texts, or a copy of it that has this system prompt."""
    if (family := family_of(pipe)).encode or system is None:
        return pipe
    pipe = copy.copy(pipe)
    vars(pipe).update(family.system_attributes(pipe, as_text(pipe, system)))
    return pipe


def call_arguments(
    pipe: Any,
    texts: Sequence[str],
    systems: Sequence[str | None],
    negative_prompt: str | None = None,
    negative_system: str = "default",
) -> dict[str, Any]:
    """What to pass to `pipe(...)` in place of `prompt`, to give each text its system prompt.

    For several images of a text, repeat it here: with `num_images_per_prompt`, Qwen-Image and
    SANA repeat embeddings and masks in different orders.
    """
    encoder = Encoder(pipe)
    family = encoder.family
    positives = encoder.encode(list(zip(texts, systems, strict=True)))
    if negative_prompt is None or "negative_prompt" not in family.options:
        return _text_arguments(pipe, family, positives, None)
    under = list(systems) if negative_system == "same" else [None] * len(texts)
    encoded = {
        system: encoder.encode([(negative_prompt, system)], negative=True)[0]
        for system in dict.fromkeys(under)
    }
    return _text_arguments(pipe, family, positives, [encoded[system] for system in under])


def _text_arguments(
    pipe: Any, family: Family, positives: Sequence[Encoded], negatives: Sequence[Encoded] | None
) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    device = pipe._execution_device
    for side, rows in (("", positives), ("negative_", negatives)):
        if not rows:
            continue
        if family.encode is None:
            texts = [_unpacked(row["text"]) for row in rows]
            arguments[f"{side}prompt"] = [as_text(pipe, text) for text in texts]
            continue
        # SANA's negative prompt defaults to "", which it refuses beside embeddings.
        arguments[f"{side}prompt"] = None
        for key, name in (("embeds", "prompt_embeds"), ("mask", family.mask_argument)):
            if name:
                batch = pad_sequence([row[key] for row in rows], batch_first=True)
                arguments[side + name] = batch.to(device)
    return arguments


def _packed(text: str) -> torch.Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def _unpacked(text: torch.Tensor) -> str:
    return text.numpy().tobytes().decode()


def as_text(pipe: Any, text: str) -> str:
    """Escape the control tokens of each of the pipeline's tokenizers."""
    for component in pipe.components.values():
        tokenizer = getattr(component, "tokenizer", component)
        if hasattr(tokenizer, "added_tokens_decoder"):
            text = escape_special_tokens(text, tokenizer)
    return text


def _seeded(pipe: Any, generators: list[torch.Generator]) -> Any:
    """A copy of the pipeline whose scheduler steps with `generators`.

    Flow pipelines give their scheduler no generator, so a stochastic one would go unseeded.
    """
    pipe = copy.copy(pipe)
    scheduler = copy.copy(getattr(pipe, "scheduler", None))
    if scheduler is not None:
        if "generator" in inspect.signature(scheduler.step).parameters:
            scheduler.step = partial(scheduler.step, generator=generators)
        vars(pipe)["scheduler"] = scheduler
    return pipe


def _check_size(family: Family, images: np.ndarray, sampling: Sampling) -> None:
    height, width = images[0].shape[:2]
    if (height, width) != (sampling.height or height, sampling.width or width):
        raise InputError(
            f"{family.pipeline} cannot generate {sampling.width} x {sampling.height}: it made "
            f"{width} x {height}. Choose a multiple of 64."
        )


def _generated(pixels: np.ndarray, flagged: bool) -> GeneratedImage:
    finite = bool(np.isfinite(pixels).all())
    levels = ((pixels if finite else np.zeros_like(pixels)) * 255).round().astype(np.uint8)
    image = Image.fromarray(levels)
    if flagged:
        return GeneratedImage(image, "safety_checker")
    if not finite:
        return GeneratedImage(image, "nan")
    return GeneratedImage(image, "constant" if is_blank(image) else "")


@contextmanager
def _quiet() -> Iterator[None]:
    """Drop this thread's warnings for each cut prompt or blanked image: a run counts both."""
    thread = threading.get_ident()

    def keep(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno > logging.WARNING

    handlers = [
        handler
        for library in ("diffusers", "transformers")
        for handler in logging.getLogger(library).handlers
    ]
    for handler in handlers:
        handler.addFilter(keep)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(keep)
