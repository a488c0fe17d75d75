"""The `doctor` command."""

import argparse
import json
import math
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, ClassVar

from fairbench.console import note, printable
from fairbench.errors import InputError
from fairbench.images.families import Sampling
from fairbench.images.placement import Device, Plan, plan
from fairbench.images.planning import host_memory_problem, measure_device
from fairbench.images.sizes import KNOWN, Sizes
from fairbench.options import flag
from fairbench.plan import machine
from fairbench.plan.audit_plan import make_plan
from fairbench.plan.downloads import Download, PlannedModels
from fairbench.plan.options import AuditOptions
from fairbench.presets import PRESETS, Preset

# The least that cards leave free of the size that they are sold by: 23.4 GB of "24 GB". An L40S
# or an A40 leaves 47.2 of "48 GB", and an A6000 50.7.
_USABLE = 0.975
# Everything fits on it, so only the flags decide its plan.
_ANY_GPU = Device("cuda:0", 1e6)
_PACKAGES = ("torch", "diffusers", "transformers", "accelerate", "dfloat11", "bitsandbytes")


def _memories(text: str) -> list[float]:
    try:
        memories = [float(part) for part in text.split(",")]
    except ValueError:
        memories = []
    if not memories or not all(0 < memory < math.inf for memory in memories):
        raise argparse.ArgumentTypeError(f"expected sizes in GB, such as 48,48, not {text!r}")
    return memories


@dataclass(frozen=True)
class Doctor(AuditOptions):
    """Show what an audit with these flags needs: where the models would go, the downloads, the
    disk, and what this machine is missing.

    No weights are loaded, and none are downloaded without --download.
    """

    example = "fairbench doctor --preset small --download"
    common = ("assume-gpus", "download", "json", "preset", "model", "methods", "suite", "out")
    changes: ClassVar = AuditOptions.changes | {"model": {"names": ("--model", "--model-name")}}

    assume_gpus: tuple[float, ...] = flag(
        (),
        "plan for other hardware: each GPU's memory as sold, such as 48,48",
        type=_memories,
        metavar="GB,GB",
    )
    download: bool = flag(False, "fetch everything that the audit needs, so that it runs offline")
    json: bool = flag(False, "print one JSON object")

    def run(self) -> int:
        models, devices = PlannedModels(make_plan(self)), self._devices()
        # With the default methods, a model that takes no system prompt is still described.
        if self.download or self.methods != AuditOptions.methods:
            models.require_system_prompt()
        chosen, df11, missing = self._plan(models, devices)
        if chosen:
            size = self.image.batch_size or chosen.exact().batch_size
            chosen = replace(chosen, batch_size=1 if self.image.acceleration.step_cache else size)
        if df11:
            here = chosen.denoiser_devices[0] if chosen and not self.assume_gpus else None
            missing += machine.df11_problems(here)
        downloads = models.downloads(df11)
        if self.download:
            if problems := machine.cache_problems(downloads):
                raise InputError(problems[0])
            self._note_weights(models.sizes, df11, devices)
            models.fetch(df11)
            downloads = models.downloads(df11)
        disk = machine.run_disk(models, fp32=bool(chosen and chosen.encoder_device == "cpu"))
        missing += self._disk_problems(disk, [] if self.download else downloads)
        report = {
            **(asdict(chosen) if chosen else {"layout": None, "df11": df11}),
            "model": models.name,
            "devices": [{"name": device.name, "free": round(device.free, 1)} for device in devices],
            "presets": [other.name for other in PRESETS.values() if _fits(other, devices)],
            "downloads": [asdict(download) for download in downloads],
            "disk": disk.record(),
            "packages": {package: machine.installed(package) for package in _PACKAGES},
            "missing": missing,
        }
        text = printable(_text(report, models.sizes, chosen))
        print(json.dumps(report, indent=2) if self.json else text)
        if self.download:
            note("Everything is downloaded. Run the audit with HF_HUB_OFFLINE=1.")
        return 0

    def _devices(self) -> list[Device]:
        runtime, gpu_ids = self.runtime, self.image.placement.gpu_ids
        if not self.assume_gpus:
            if self._is_login_node:
                runtime, gpu_ids = replace(runtime, device=None), None
            # A machine without a GPU is described rather than refused.
            return [measure_device(name) for name in runtime.devices(gpu_ids, small=True)]
        if runtime.device or gpu_ids:
            if not self.download:
                raise InputError(
                    "--assume-gpus stands for the devices. Drop --device and --gpu-ids."
                )
            note("--assume-gpus stands for the devices, so --device and --gpu-ids are not used.")
        return [
            Device(f"cuda:{number}", memory * _USABLE)
            for number, memory in enumerate(self.assume_gpus)
        ]

    @property
    def _is_login_node(self) -> bool:
        """Whether this machine has no GPU, and downloads for a run that needs one."""
        runtime, placement = self.runtime, self.image.placement
        if not self.download or self.assume_gpus or runtime.device in ("cpu", "mps"):
            return False
        asked = (
            runtime.device,
            placement.gpu_ids,
            placement.df11 == "on",
            placement.offload_blocks,
        )
        found = replace(runtime, device=None).devices(small=True)[0]
        return (any(asked) or runtime.models.needs_gpu) and not found.startswith("cuda")

    def _plan(
        self, models: PlannedModels, devices: list[Device]
    ) -> tuple[Plan | None, bool, list[str]]:
        """The plan if there is one, whether to use DFloat11, and what this machine lacks for it."""
        placement = self.image.placement
        plan_on = partial(
            plan,
            sizes=models.sizes,
            sampling=models.image_size,
            layout=placement.layout,
            df11=placement.df11,
            offload_blocks=placement.offload_blocks,
        )
        if self.assume_gpus:
            return (chosen := plan_on(devices)), chosen.df11, []
        if self._is_login_node:
            return None, plan_on([_ANY_GPU]).df11, []
        missing = machine.driver_problems()
        try:
            chosen = plan_on(devices)
        except InputError as refusal:
            df11 = self.download and plan_on([_ANY_GPU]).df11
            return None, df11, [*missing, str(refusal).replace("\n", " ")]
        if problem := host_memory_problem(models.sizes, chosen):
            missing.append(problem.replace("\n", " "))
        return chosen, chosen.df11, missing

    def _note_weights(self, sizes: Sizes, df11: bool, devices: list[Device]) -> None:
        """Say which transformer is fetched: offline, a job whose plan takes the other one stops."""
        placement = self.image.placement
        is_settled = placement.df11 != "auto" or placement.offload_blocks
        if is_settled or sizes.df11 is None or not sizes.download:
            return
        fetched = f"Fetching the {'DFloat11' if df11 else 'bf16'} transformer"
        if devices[0].name.startswith("cuda"):
            note(f"{fetched}. Give the audit --df11 {'on' if df11 else 'off'} to hold it to that.")
        else:
            note(
                f"{fetched}, which takes at least {sizes.transformer - sizes.modulation:.0f} GB of "
                "a GPU: there is none here to plan for.\n"
                "For smaller cards, name them with --assume-gpus, or pass --df11 on."
            )

    def _disk_problems(self, disk: machine.RunDisk, downloads: list[Download]) -> list[str]:
        if alone := machine.cache_problems(downloads) + machine.run_problems(disk):
            return alone
        together = machine.run_problems(disk, downloads)
        if together and not self.out:
            # Nobody has said that the run will be on this disk.
            note(together[0])
            return []
        return together


def _fits(preset: Preset, devices: list[Device]) -> bool:
    if preset.needs_gpu and not devices[0].name.startswith("cuda"):
        return False
    try:
        if sizes := KNOWN.get(preset.image_checkpoint(None)):
            plan(devices, sizes, Sampling(preset.size, preset.size))
    except InputError:
        return False
    return True


def _text(report: dict[str, Any], sizes: Sizes, chosen: Plan | None) -> str:
    devices = ", ".join(f"{device['name']} ({device['free']} GB)" for device in report["devices"])
    packages = (
        f"{name} {version or 'not installed'}" for name, version in report["packages"].items()
    )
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
            *storage_lines(report),
            "",
            "Missing:" if report["missing"] else "Nothing is missing.",
            *(f"  {problem}" for problem in report["missing"]),
        ]
    )


def storage_lines(report: dict[str, Any]) -> list[str]:
    """The `downloads` and the `disk` of a report."""
    downloads = [
        f"  {'?' if row['gigabytes'] is None else row['gigabytes']:>5} GB  {row['name']}"
        + (" (size unknown: the hub did not say)" if row["gigabytes"] is None else "")
        + (f" ({row['cached']} GB cached)" if row["cached"] else "")
        for row in report["downloads"]
    ]
    disk = report["disk"]
    return [
        "Downloads:" if downloads else "Downloads: none.",
        *downloads,
        "",
        f"Still to write to {disk['folder']} ({disk['free']} GB free), as an estimate:",
        f"  {disk['encoded_prompts']:5.1f} GB  encoded prompts, until generation ends",
        f"  {disk['images']:5.1f} GB  images",
    ]
