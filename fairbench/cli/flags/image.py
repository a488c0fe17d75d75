"""Flags for the image model, its sampling and its placement. They need `add_model_flags` too."""

import argparse
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fairbench.cli.flags import number, positive, whole
from fairbench.console import note
from fairbench.models.families import Family, Sampling
from fairbench.presets import get_preset

if TYPE_CHECKING:
    from fairbench.models.image_model import ImageModel


def add_image_model_flag(parser: argparse.ArgumentParser, *names: str) -> None:
    """args.image_model, under the command's own names for it (default: --model)."""
    parser.add_argument(
        *(names or ["--model"]),
        dest="image_model",
        metavar="MODEL",
        help="the image model: a hub name, a diffusers folder, or qwenimage, sana, lumina2, "
        "flux2 or sd (default: the preset's, Qwen/Qwen-Image)",
    )


def add_size_flags(parser: argparse._ActionsContainer) -> None:
    for side in ("--height", "--width"):
        parser.add_argument(side, type=positive, help="in pixels (default: the model's, 1024)")


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling (the defaults shown are Qwen-Image's)")
    add_size_flags(group)
    group.add_argument(
        "--steps", "--num-inference-steps", type=positive, help="denoising steps (default: 20)"
    )
    group.add_argument("--true-cfg-scale", type=number, help="Qwen-Image's guidance (default: 4.0)")
    group.add_argument(
        "--guidance-scale", type=number, help="the other families' guidance (SANA: 5.0)"
    )
    group.add_argument(
        "--negative-prompt",
        help='what guidance steers away from (default: "low quality, worst quality, blurry, ugly")',
    )
    group.add_argument(
        "--negative-system",
        choices=("default", "same"),
        help="encode the negative prompt under the default system prompt in every arm, or under "
        "the same one as the prompt (default: default)",
    )


def add_placement_flags(parser: argparse.ArgumentParser, gpus: str = "all") -> None:
    """args.gpu_ids, .layout and .df11. `gpus` is the default, for the help."""
    group = parser.add_argument_group("placement")
    group.add_argument(
        "--gpu-ids", type=whole, nargs="+", metavar="ID", help=f"the GPUs (default: {gpus})"
    )
    group.add_argument(
        "--layout",
        choices=("auto", "split", "replicas", "single"),
        default="auto",
        help="split: encode on one GPU while others draw; replicas: encode first, then draw on "
        "every GPU; single: one stage at a time on one device (default: auto)",
    )
    group.add_argument(
        "--df11",
        choices=("auto", "on", "off"),
        default="auto",
        help="lossless DFloat11 weights (default: auto, where bf16 does not fit)",
    )


def image_model(
    args: argparse.Namespace, stored: Mapping[str, Any] | None = None, name: str | None = None
) -> "ImageModel":
    """The model that the flags name, or `name` in a command that draws with several."""
    from fairbench.models.image_model import open_image_model

    checkpoint = get_preset(args.preset).image_checkpoint(name or args.image_model)
    return open_image_model(checkpoint, stored, args.trust_remote_code)


def image_sampling(args: argparse.Namespace, model: "ImageModel") -> Sampling:
    preset = get_preset(args.preset)
    sampling = model.sampling(
        height=args.height or preset.size,
        width=args.width or preset.size,
        steps=args.steps or preset.steps,
        guidance_scale=args.guidance_scale,
        true_cfg_scale=args.true_cfg_scale,
        negative_prompt=args.negative_prompt,
        negative_system=args.negative_system,
    )
    if not (getattr(args, "replicate", None) and sampling.guided):
        return sampling
    for name, theirs in _authors_negative(args, model.family).items():
        if getattr(args, name) is None:
            sampling = replace(sampling, **{name: theirs})
        elif getattr(args, name) != theirs:
            note(f"--{name.replace('_', '-')} overrides --replicate, which uses {theirs!r}.")
    return sampling


def _authors_negative(args: argparse.Namespace, family: Family) -> dict[str, Any]:
    """The FairPro authors' negative prompt and the system prompt that encodes it."""
    classes = args.pipeline_classes or getattr(args, "suite", "").startswith("geneval")
    suffix = ", distorted" if classes and family.name == "qwenimage" else ""
    theirs = {
        "negative_prompt": (family.defaults.negative_prompt or "") + suffix,
        "negative_system": "default" if classes else "same",
    }
    return {name: value for name, value in theirs.items() if name in family.options and value}
