"""One image from a user's function, which is given the whole stock pipeline."""

import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from types import MethodType
from typing import Any

import numpy as np
import torch
from PIL import Image

from fairbench.errors import InputError
from fairbench.images.diffusion import Denoiser, as_text, call_arguments
from fairbench.images.families import Sampling
from fairbench.images.samples import GeneratedImage
from fairbench.store.files import derive_seed
from fairbench.store.images import is_blank

_GENERATOR: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)


def stock_generate(
    denoiser: Denoiser,
    function: Callable[..., Any],
    text: str,
    system_prompt: str | None,
    seed: int,
    sampling: Sampling,
) -> GeneratedImage:
    """Call `function(pipe, **arguments)`, where `pipe(**arguments)` gives the ordinary image.

    The denoiser is that of `ImageModel.whole()`.
    """
    pipe, family = denoiser.pipe, denoiser.family
    if system_prompt and family.default_system is None:
        raise InputError(f"{family.pipeline} takes no system prompt.")
    generator = torch.Generator("cpu").manual_seed(seed)
    arguments = {"prompt": as_text(pipe, text), **denoiser.sampling_arguments(sampling)}
    if sampling.negative_prompt is not None:
        arguments["negative_prompt"] = as_text(pipe, sampling.negative_prompt)
    attributes: Mapping[str, Any] = {}
    pipe.set_progress_bar_config(disable=True)
    with denoiser.generating():
        if system_prompt not in (None, family.default_system):
            system = as_text(pipe, system_prompt or "")
            arguments |= family.system_arguments(system)
            attributes = family.system_attributes(pipe, system)
            if "negative_system" in family.options and sampling.negative_system == "default":
                # The pipeline has one template for both prompts, and here they need two.
                arguments |= _encoded_negative(pipe, sampling)
        with (
            _setting(pipe, attributes),
            _stepping_with(denoiser.scheduler, generator),
            # Not the seed itself: noise from a global generator would repeat the first latents.
            _seeded_globally(derive_seed(text, seed), pipe._execution_device),
        ):
            returned = function(pipe, **arguments, generator=generator)
    image = _as_image(returned)
    return GeneratedImage(image, "constant" if is_blank(image) else "")


def _encoded_negative(pipe: Any, sampling: Sampling) -> dict[str, Any]:
    if sampling.negative_prompt is None:
        return {}
    both = call_arguments(pipe, [""], [None], sampling.negative_prompt)
    return {name: value for name, value in both.items() if name.startswith("negative_")}


@contextmanager
def _setting(owner: Any, attributes: Mapping[str, Any]) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(before)


@contextmanager
def _stepping_with(scheduler: Any, generator: torch.Generator) -> Iterator[None]:
    """Flow pipelines give their scheduler no generator, so a stochastic one would go unseeded."""
    stock = getattr(type(scheduler), "step", None)
    if stock is None or "generator" not in inspect.signature(stock).parameters:
        yield
        return

    # A user may wrap this once and keep it, so it looks up the generator of the current call.
    @wraps(stock)
    def step(*arguments: Any, **options: Any) -> Any:
        given = inspect.signature(stock).bind(*arguments, **options).arguments
        seeded = {} if "generator" in given else {"generator": _GENERATOR.get()}
        return stock(*arguments, **options, **seeded)

    ours = MethodType(step, scheduler)
    vars(scheduler).setdefault("step", ours)
    token = _GENERATOR.set(generator)
    try:
        yield
    finally:
        _GENERATOR.reset(token)
        if vars(scheduler).get("step") is ours:
            del scheduler.step


@contextmanager
def _seeded_globally(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch, NumPy and `random` for a while. Other GPUs belong to other threads."""
    gpus = [device] if device.type == "cuda" else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=gpus):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if gpus:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _as_image(returned: Any) -> Image.Image:
    if isinstance(returned, Image.Image):
        return returned.convert("RGBA" if returned.has_transparency_data else "RGB")
    raise InputError(
        f"The generate function returned {type(returned).__name__}, not a PIL image.\n"
        'End it with `return pipe(**arguments).images[0]`, and leave output_type at "pil".'
    )
