"""Planning for the devices that this machine has."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from fairbench.errors import InputError
from fairbench.images import df11
from fairbench.images.families import Sampling
from fairbench.images.image_model import ImageModel
from fairbench.images.placement import Device, DoesNotFit, PlacementOptions, Plan, plan
from fairbench.images.sizes import Sizes

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# An estimate, in GB, for Python, torch and the CUDA libraries.
_PROCESS = 3.0
# torch rounds each pinned tensor up to a power of two: 0.47 GB of a Qwen-Image block takes 0.67.
_PINNING = 1.45


def measure_device(name: str) -> Device:
    if name == "cpu":
        import psutil

        # The system makes room by dropping caches and swapping, so the whole of it counts.
        return Device(name, psutil.virtual_memory().total / 1e9)
    import torch

    if name == "mps":
        return Device(name, torch.mps.recommended_max_memory() / 1e9)
    cached = torch.cuda.memory_reserved(name) - torch.cuda.memory_allocated(name)
    return Device(name, (torch.cuda.mem_get_info(name)[0] + cached) / 1e9)


def plan_for(
    model: ImageModel,
    devices: Sequence[str],
    sampling: Sampling,
    placement: PlacementOptions,
    *,
    interactive: bool = False,
    llm: float = 0.0,
) -> Plan:
    """Plan the model's placement from the devices' free memory.

    Call this before loading anything: it refuses what would fail after hours of other work.
    """
    if model.no_df11 and (placement.df11 == "on" or placement.offload_blocks):
        given = "--df11 on" if placement.df11 == "on" else "--offload-blocks"
        raise InputError(f"{given}: {model.no_df11}.\nDrop the flag.")
    measured, halves = [measure_device(name) for name in devices], model.sizes_of_halves()
    # A whole pipeline has no text encoder to put on a device of its own.
    layout = "auto" if model.is_whole and placement.layout == "split" else placement.layout
    arrange = partial(
        plan,
        measured,
        sampling=sampling,
        layout=layout,
        df11=placement.df11,
        interactive=interactive,
        llm=llm,
        offload_blocks=placement.offload_blocks,
    )
    sizes = model.sizes()
    bf16 = replace(sizes, df11=None) if model.no_df11 else sizes
    chosen = _attempt(arrange, bf16)
    merged = model.is_whole and halves.encoder > 0
    offloads = merged and devices[0].startswith("cuda")
    offloads = offloads and placement.df11 != "on" and not placement.offload_blocks
    if offloads and (chosen is None or chosen.may_tile):
        larger = max(halves.encoder, halves.transformer)
        in_turns = _attempt(arrange, replace(halves, encoder=0, transformer=larger, df11=None))
        if in_turns and (chosen is None or not in_turns.may_tile):
            chosen = replace(in_turns, cpu_offload=True)
    if chosen is None:
        if model.no_df11 and _attempt(arrange, sizes):
            raise InputError(
                f"Only DFloat11 weights fit in the free GPU memory, and {model.no_df11}.\n"
                f"Try a GPU that holds {sizes.transformer - sizes.modulation:.0f} GB of bf16 "
                "weights and has room to spare, or a smaller model (--preset small)."
            )
        if merged:
            weights = sizes.transformer + sizes.rest
            free = ", ".join(f"{device.name} has {device.free:.1f}" for device in measured)
            raise DoesNotFit(
                f"The whole pipeline does not fit on one device: its weights alone take "
                f"{weights:.1f} GB in bf16; {free} GB free.\nTry a GPU with more free memory, a "
                "smaller --height and --width, or a smaller model (--preset small)."
            )
        chosen = arrange(bf16)  # Refuses, with advice.
    if problem := host_memory_problem(sizes, chosen):
        raise InputError(problem)
    if chosen.df11:
        df11.import_package(chosen.denoiser_devices[0])
    return chosen


def _attempt(arrange: Callable[[Sizes], Plan], sizes: Sizes) -> Plan | None:
    try:
        return arrange(sizes)
    except DoesNotFit:
        return None


def host_memory_problem(sizes: Sizes, plan: Plan) -> str:
    """Why this machine has too little CPU memory for what the plan keeps there, or ""."""
    # Each rank plans for its own GPU, and the others on this machine are taken to be like it.
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if plan.df11 and sizes.df11:
        pinned = ranks * sum(plan.offload.values()) * sizes.df11 / sizes.blocks * _PINNING
        # The file is mapped whole, but its pages give way to the pinned blocks as they are copied.
        kept, what = max(
            (pinned, "every GPU's offloaded blocks"),
            (sizes.df11, f"DFloat11's {sizes.df11:.1f} GB of weights"),
        )
    elif plan.cpu_offload:
        pipeline = sizes.encoder + sizes.transformer + sizes.rest
        kept, what = ranks * len(plan.denoiser_devices) * pipeline, "every GPU's whole pipeline"
    else:
        kept = ranks * len(plan.modulation_on_cpu) * sizes.modulation
        what = "every GPU's modulation layers"
    needed, (limit, holder) = kept + ranks * _PROCESS, min(_memory_limits())
    if not kept or needed <= limit:
        return ""
    return (
        f"The plan needs {needed:.0f} GB of CPU memory for {what}, and {holder} {limit:.0f} GB.\n"
        "Try more memory (in Slurm, --mem), fewer or larger GPUs, or a smaller model."
    )


def _memory_limits() -> Iterator[tuple[float, str]]:
    """Each bound on this process's CPU memory in GB, and who sets it."""
    yield measure_device("cpu").free, "this machine has"
    slurm = os.environ.get("SLURM_MEM_PER_NODE") or 0
    per_cpu, cpus = (
        os.environ.get(f"SLURM_{name}") or 0 for name in ("MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if mebibytes := int(slurm) or int(per_cpu) * int(cpus):
        yield mebibytes * 2**20 / 1e9, "the Slurm job has"
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        # Version 2 names no controller, and version 1 has a tree for each.
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            if (limit := _read(_CGROUP_ROOT / controllers / folder / name)).isdigit():
                yield int(limit) / 1e9, "this job or container is limited to"


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
