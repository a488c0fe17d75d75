"""From flags to an image model that is placed and ready to load."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from fairbench.cli.flags import add_model_flags, positive
from fairbench.cli.flags.arms import separate_llm
from fairbench.cli.flags.image import (
    add_image_model_flag,
    add_placement_flags,
    add_sampling_flags,
    image_model,
    image_sampling,
)
from fairbench.console import note
from fairbench.generation import ImageGenerator
from fairbench.methods.registry import METHODS, require_system_prompt
from fairbench.methods.requests import require_replicate
from fairbench.models.devices import pick_devices
from fairbench.models.image_model import plan_for
from fairbench.models.sizes import chat_gigabytes
from fairbench.presets import get_preset
from fairbench.store.ranks import ALONE, Ranks
from fairbench.store.run import stored_settings


def add_generator_flags(
    parser: argparse.ArgumentParser, *model_flags: str, gpus: str = "all"
) -> None:
    add_model_flags(parser)
    add_image_model_flag(parser, *model_flags)
    parser.add_argument(
        "--batch-size",
        type=positive,
        metavar="N",
        help="images drawn together, halved if memory runs out (default: what the plan allows)",
    )
    add_sampling_flags(parser)
    add_placement_flags(parser, gpus)


def open_generator(
    args: argparse.Namespace,
    folder: Path,
    methods: Sequence[str] = (),
    *,
    ranks: Ranks = ALONE,
    interactive: bool = False,
    borrow: bool = False,
    most_gpus: int | None = None,
) -> ImageGenerator:
    """Refuses what cannot work, and prints the plan, before any weights are fetched.

    `borrow` is as for `separate_llm`. `most_gpus` bounds a lone process that names none.
    """
    require_replicate(folder, bool(getattr(args, "replicate", None)))
    devices = ranks.devices(pick_devices(get_preset(args.preset), args.device, args.gpu_ids))
    devices = devices if args.gpu_ids else devices[:most_gpus]
    model = image_model(args, stored_settings(folder).get("image"))
    require_system_prompt(methods, model.family.default_system, model.source.name)
    sampling = image_sampling(args, model)
    llm = None
    may_split = len(devices) > 1 or args.layout == "split"
    if may_split and "llm_model" in args and any(METHODS[name].uses_llm for name in methods):
        llm = None if args.llm_url else separate_llm(args, model.family, borrow=borrow)
    plan = plan_for(
        model,
        devices,
        sampling,
        layout=args.layout,
        df11=args.df11,
        interactive=interactive,
        llm=chat_gigabytes(llm) * _SHRINKAGE[args.llm_quantization] if llm else 0,
    )
    generator = ImageGenerator(model, sampling, plan, args.batch_size, ranks)
    rank = f"Rank {ranks.index} of {ranks.count}. " if ranks.count > 1 else ""
    note(rank + generator.plan.describe())
    return generator


# Of a bf16 model. Quantization leaves the embeddings and the output head as they are.
_SHRINKAGE = {None: 1.0, "8bit": 0.6, "4bit": 0.4}
