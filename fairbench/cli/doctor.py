"""Show what this machine can run: where the models would go, what they download, what is missing.

No weights are downloaded or loaded.
"""

import argparse
import json
import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from fairbench.cli.flags import add_model_flags
from fairbench.cli.flags.image import (
    add_image_model_flag,
    add_placement_flags,
    add_size_flags,
    image_model,
)
from fairbench.console import printable
from fairbench.errors import InputError
from fairbench.models.families import Sampling
from fairbench.presets import PRESETS, Preset, get_preset

if TYPE_CHECKING:
    from fairbench.models.placement import Device, Plan
    from fairbench.models.sizes import Sizes

# Cards are sold by the GiB, and the driver and CUDA keep a part of each.
_GB_IN_A_GIB = 2**30 / 1e9
_USABLE = 0.97
_PACKAGES = ("torch", "diffusers", "transformers", "accelerate", "dfloat11", "bitsandbytes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--assume-gpus",
        type=_memories,
        metavar="GB,GB",
        help="plan for other hardware: each GPU's memory as sold, such as 48,48",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_model_flags(parser)
    add_image_model_flag(parser, "--model", "--model-name")
    add_size_flags(parser)
    add_placement_flags(parser)


def _memories(text: str) -> list[float]:
    try:
        memories = [float(part) for part in text.split(",")]
    except ValueError:
        memories = []
    if not memories or not all(0 < memory < math.inf for memory in memories):
        raise argparse.ArgumentTypeError(f"expected sizes in GB, such as 48,48, not {text!r}")
    return memories


def run(args: argparse.Namespace) -> int:
    from fairbench.models import readiness
    from fairbench.models.placement import plan
    from fairbench.models.sizes import KNOWN

    preset = get_preset(args.preset)
    name = preset.image_checkpoint(args.image_model)
    devices = _devices(args)
    sizes = KNOWN.get(name) or image_model(args).sizes()
    sampling = Sampling(args.height or preset.size, args.width or preset.size)
    missing = [] if args.assume_gpus else readiness.driver_problems()
    try:
        chosen = plan(devices, sizes, sampling, layout=args.layout, df11=args.df11)
    except InputError as refusal:
        if args.assume_gpus:
            raise
        chosen = None
        missing.append(str(refusal).replace("\n", " "))
    if chosen and chosen.df11:
        missing += readiness.df11_problems(None if args.assume_gpus else chosen.denoiser_devices[0])
    downloads = readiness.downloads(preset, name, sizes, bool(chosen and chosen.df11))
    report = {
        **(asdict(chosen) if chosen else {"layout": None, "df11": False}),
        "model": name,
        "devices": [{"name": device.name, "free": round(device.free, 1)} for device in devices],
        "presets": [other.name for other in PRESETS.values() if _fits(other, devices)],
        "downloads": [asdict(download) for download in downloads],
        "packages": {package: readiness.installed(package) for package in _PACKAGES},
        "missing": missing + readiness.disk_problems(downloads),
    }
    print(json.dumps(report, indent=2) if args.json else printable(_text(report, sizes, chosen)))
    return 0


def _devices(args: argparse.Namespace) -> list["Device"]:
    from fairbench.models.devices import pick_devices
    from fairbench.models.image_model import measure_device
    from fairbench.models.placement import Device

    if not args.assume_gpus:
        # Under tiny, a machine without a GPU is described rather than refused.
        names = pick_devices(PRESETS["tiny"], args.device, args.gpu_ids)
        return [measure_device(name) for name in names]
    if args.device or args.gpu_ids:
        raise InputError("--assume-gpus stands for the devices. Drop --device and --gpu-ids.")
    return [
        Device(f"cuda:{number}", memory * _GB_IN_A_GIB * _USABLE)
        for number, memory in enumerate(args.assume_gpus)
    ]


def _fits(preset: Preset, devices: list["Device"]) -> bool:
    from fairbench.models.placement import plan
    from fairbench.models.sizes import KNOWN

    if preset.needs_gpu and not devices[0].name.startswith("cuda"):
        return False
    try:
        if sizes := KNOWN.get(preset.image_checkpoint(None)):
            plan(devices, sizes, Sampling(preset.size, preset.size))
    except InputError:
        return False
    return True


def _text(report: dict[str, Any], sizes: "Sizes", chosen: "Plan | None") -> str:
    devices = ", ".join(f"{device['name']} ({device['free']} GB)" for device in report["devices"])
    packages = (
        f"{name} {version or 'not installed'}" for name, version in report["packages"].items()
    )
    downloads = [
        f"  {row['gigabytes']:5.1f} GB  {row['name']}"
        + (f" ({row['cached']} GB cached)" if row["cached"] else "")
        for row in report["downloads"]
    ]
    return "\n".join(
        [
            f"Devices: {devices}",
            f"Presets that fit: {', '.join(report['presets'])}",
            f"Packages: {', '.join(packages)}",
            "",
            f"Image model: {report['model']} (text encoder {sizes.encoder:.1f} GB, "
            f"the rest {sizes.transformer + sizes.rest:.1f} GB)",
            chosen.describe() if chosen else "Plan: none.",
            "",
            "Downloads:",
            *downloads,
            "",
            "Missing:" if report["missing"] else "Nothing is missing.",
            *(f"  {problem}" for problem in report["missing"]),
        ]
    )
