"""Faster images by diffusers' own features: compiling, a step cache, and the attention back end.

Compiling and an exact back end only round differently, as another batch size or GPU does. The
rest changes the image, so a run stores it and a caution goes with every number.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from fairbench.console import note
from fairbench.errors import InputError, first_line
from fairbench.images.placement import Plan
from fairbench.models.hub import quiet_loading
from fairbench.options import flag

# Their transformers take a first-block cache, and they keep one for each pass of the guidance.
_CACHED = ("QwenImagePipeline", "FluxPipeline")
# They give the attention no mask for one image: only a batch pads its prompts.
_UNMASKED = (*_CACHED, "Flux2Pipeline")
_WITHOUT_CUDA = ("native", "_native_math", "_native_flash", "flex")
# A block is compiled again for a mask, a batch, a cache and each arm's LoRA. Past torch's limit
# of 8 it would run uncompiled.
_MOST_GRAPHS = 64


@dataclass(frozen=True)
class Acceleration:
    """How every arm's denoiser is made faster. None is not given, and 0 is off."""

    group = "faster images"

    compile: bool = flag(False, "compile the denoiser's repeated blocks with torch.compile")
    step_cache: float | None = flag(
        None,
        "skip a step's later blocks while the first one's output has changed by under T, such as "
        "0.1. It changes the images (default: 0, off)",
        metavar="T",
    )
    attention: str | None = flag(
        None,
        "diffusers' attention back end, such as _native_cudnn or flash. The sage ones quantise, "
        "which changes the images (default: torch's own choice)",
        type=lambda name: name.strip().lower(),
        metavar="NAME",
    )
    shift: float | None = flag(
        None,
        "a fixed shift of the flow schedule, with no terminal stretch, as a few-step LoRA may "
        "need (default: 0, the checkpoint's schedule)",
    )

    def settings(self) -> dict[str, Any]:
        """What changes the image. What is off is absent, as in a run that never knew of it."""
        quantising = self.attention if "sage" in (self.attention or "") else None
        chosen = {"step_cache": self.step_cache, "attention": quantising, "shift": self.shift}
        return {name: value for name, value in chosen.items() if value}

    def flags(self) -> str:
        """What is on, as it is typed."""
        return " ".join(_spelt(name, value) for name, value in vars(self).items() if value)

    def apply(self, pipe: Any) -> None:
        """Turn each option on, or refuse it."""
        kind = type(pipe).__name__
        denoiser = getattr(pipe, "transformer", None) or getattr(pipe, "unet", None)
        if self.shift:
            _set_shift(pipe, self.shift)
        if self.attention:
            _set_attention(denoiser, self.attention, kind)
        if self.step_cache:
            _enable_cache(denoiser, self.step_cache, kind)
        if self.compile:
            _compile(denoiser, kind)

    def check(self, pipeline: str, plan: Plan, batch_size: int | None) -> None:
        """Refuse what this machine cannot do, by trying it on a few numbers."""
        takes_masks = self._takes_masks(plan)
        if not takes_masks and ((batch_size or 1) > 1 or pipeline not in _UNMASKED):
            hint = "Use --batch-size 1" if pipeline in _UNMASKED else "Drop the flag"
            raise InputError(
                f"--attention {self.attention} cannot take the attention mask of padded prompts."
                f"\n{hint}, or choose a back end that can, such as _native_cudnn."
            )
        if self.compile:
            _check_compiler(plan)

    def one_at_a_time(self, plan: Plan) -> bool:
        """Whether an image would depend on its batch: a step cache decides once for all rows."""
        return bool(self.step_cache) or not self._takes_masks(plan)

    def _takes_masks(self, plan: Plan) -> bool:
        name = self.attention
        return not name or all(_try_attention(name, device) for device in plan.denoiser_devices)


def image_cautions(settings: Mapping[str, Any]) -> list[str]:
    """What a reader must know of the images that these `image` settings made, in every arm."""
    kinds = {
        "step_cache": "a step cache",
        "attention": "quantised attention",
        "shift": "another schedule",
    }
    changes = ["a LoRA (--lora)"] if settings.get("loras") else []
    changes += [
        f"{kind} ({_spelt(name, value)})"
        for name, kind in kinds.items()
        if (value := settings.get(name))
    ]
    if not changes:
        return []
    return [
        f"The images are made with {' and '.join(changes)}, so they are not the stock model's, "
        "which may have another bias and quality."
    ]


def note_environment(acceleration: Acceleration) -> None:
    name = os.environ.get("DIFFUSERS_ATTN_BACKEND", "native")
    if name != "native" and not acceleration.attention:
        note(
            f"Warning: DIFFUSERS_ATTN_BACKEND is {name}, which may change the images and is "
            f"neither checked nor stored. Unset it, and give --attention {name}."
        )


def reset_cache(pipe: Any) -> None:
    """A pipeline empties its step cache only when a call ends well."""
    from diffusers.hooks import HookRegistry

    if getattr(transformer := getattr(pipe, "transformer", None), "is_cache_enabled", False):
        HookRegistry.check_if_exists_or_initialize(transformer).reset_stateful_hooks()


def _spelt(name: str, value: Any) -> str:
    return f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")


def _set_shift(pipe: Any, shift: float) -> None:
    from diffusers import FlowMatchEulerDiscreteScheduler

    kind = type(getattr(pipe, "scheduler", None)).__name__
    if kind != "FlowMatchEulerDiscreteScheduler":
        raise InputError(
            f"--shift is for FlowMatchEulerDiscreteScheduler, and {type(pipe).__name__} has "
            f"{kind} here. Drop the flag."
        )
    pipe.scheduler = FlowMatchEulerDiscreteScheduler.from_config(
        pipe.scheduler.config, shift=shift, use_dynamic_shifting=False, shift_terminal=None
    )


def _enable_cache(denoiser: Any, threshold: float, pipeline: str) -> None:
    from diffusers import FirstBlockCacheConfig

    if pipeline not in _CACHED:
        raise InputError(
            f"--step-cache works with {' and '.join(_CACHED)}, not with {pipeline}. Drop the flag."
        )
    denoiser.enable_cache(FirstBlockCacheConfig(threshold=threshold))


def _compile(denoiser: Any, pipeline: str) -> None:
    from torch._dynamo import config

    try:
        # Static shapes would be compiled again for every length of prompt.
        denoiser.compile_repeated_blocks(dynamic=True)
    except (AttributeError, ValueError):
        raise InputError(
            f"--compile: diffusers knows no repeated blocks to compile in {pipeline}. "
            "Drop the flag."
        ) from None
    config.cache_size_limit = max(config.cache_size_limit, _MOST_GRAPHS)


def _check_compiler(plan: Plan) -> None:
    import torch

    if plan.layout == "split" or len(plan.denoiser_devices) > 1:
        # While torch traces a block, it patches nn.Module for every thread of the process.
        raise InputError(
            "--compile needs a process for each GPU, and this plan runs several models in one.\n"
            "Give --layout single and, for several GPUs, start the command with torchrun."
        )
    probe = torch.compile(lambda x: x + float(torch.compiler.is_compiling()))
    try:
        is_compiled = bool(probe(torch.zeros(2, device=plan.denoiser_devices[0])).all())
    except Exception as error:  # Each of torch's compilers has errors of its own.
        cause = first_line(getattr(error, "inner_exception", error))[:200]
        raise InputError(
            f"--compile does not work here: {cause}\nIt needs a C++ compiler (g++, or CXX), "
            "Python's headers and, on a GPU, Triton. Install them, or drop the flag."
        ) from error
    if not is_compiled:
        raise InputError(
            "--compile: torch.compile is turned off here.\n"
            "Unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE, or drop the flag."
        )


def _set_attention(denoiser: Any, name: str, pipeline: str) -> None:
    from diffusers import attention_backend

    # diffusers passes over every processor that lacks this, and says nothing.
    parts = denoiser.modules() if denoiser else ()
    processors = [getattr(part, "processor", None) for part in parts]
    if not any(hasattr(processor, "_attention_backend") for processor in processors):
        raise InputError(f"--attention: {pipeline} has no choice of back end. Drop the flag.")
    # Some releases also make it the whole process's back end, which leaving the context undoes.
    with quiet_loading(), attention_backend(name):
        denoiser.set_attention_backend(name)


@cache
def _try_attention(name: str, device: str) -> bool:
    """Refuse a back end that does not run on the device, and say whether it heeds a mask.

    Some refuse a mask. Others take it and give wrong numbers: flash_varlen and sage_varlen assume
    that the padding comes last, where Qwen-Image has it between the text and the image.
    """
    import torch
    from diffusers import AttentionBackendName, attention_backend
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    if name not in (names := [backend.value for backend in AttentionBackendName]):
        raise InputError(f"--attention {name[:40]}: expected one of {', '.join(names)}.")
    if not (device.startswith("cuda") or name in _WITHOUT_CUDA):
        raise InputError(f"--attention {name} needs a CUDA GPU, not {device}. Drop the flag.")
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    # Every key gets the same weight, and only the padding has a value.
    keys = torch.zeros(2, 128, 2, 128, dtype=dtype, device=device)
    values, mask = keys.clone(), torch.ones(2, 1, 1, 128, dtype=torch.bool, device=device)
    values[:, 16:80], mask[..., 16:80] = 1, False
    try:
        with quiet_loading(), attention_backend(name):
            dispatch_attention_fn(keys, keys, values)
            try:
                return bool(dispatch_attention_fn(keys, keys, values, mask).abs().max() < 0.05)
            except (ValueError, RuntimeError):
                return False
    except Exception as error:  # A kernel's package, its download and the GPU each have their own.
        raise InputError(
            f"--attention {name} does not work on {device}: {first_line(error)[:200]}\n"
            "Install what it needs, choose another back end, or drop the flag."
        ) from error
