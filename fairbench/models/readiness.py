"""What a run would download, and what this machine lacks for it."""

import shutil
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from huggingface_hub import constants

from fairbench.errors import InputError
from fairbench.models import df11
from fairbench.models.sizes import Sizes, chat_gigabytes
from fairbench.presets import SIGLIP, Preset

# The hub repository and size of each preset's CLIP.
_CLIPS = {
    "ViT-L-14-quickgelu/openai": ("timm/vit_large_patch14_clip_224.openai", 1.7),
    SIGLIP: (SIGLIP, 0.8),
}


@dataclass(frozen=True)
class Download:
    name: str
    gigabytes: float
    cached: float


def downloads(preset: Preset, model: str, sizes: Sizes, compressed: bool) -> list[Download]:
    wanted = {model: sizes.download}
    if compressed and model in df11.PUBLISHED:
        wanted = {model: sizes.download - sizes.transformer, df11.PUBLISHED[model]: sizes.df11 or 0}
    wanted[preset.llm] = chat_gigabytes(preset.llm)
    wanted.update([_CLIPS[preset.clip]] if preset.clip in _CLIPS else [])
    return [
        Download(name, round(size, 1), round(min(size, _cached(name)), 1))
        for name, size in wanted.items()
        if size
    ]


def _cached(name: str) -> float:
    snapshots = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}" / "snapshots"
    files = {path.resolve() for path in snapshots.rglob("*") if path.is_file()}
    return sum(path.stat().st_size for path in files) / 1e9


def disk_problems(wanted: list[Download]) -> list[str]:
    cache = Path(constants.HF_HUB_CACHE).absolute()
    free = shutil.disk_usage(next(p for p in (cache, *cache.parents) if p.exists())).free / 1e9
    needed = sum(download.gigabytes - download.cached for download in wanted)
    if needed <= free:
        return []
    return [
        f"Disk: the downloads need {needed:.0f} GB, and {cache} has {free:.0f} GB free. "
        "Point HF_HOME at a larger disk."
    ]


def driver_problems() -> list[str]:
    """Why torch sees no GPU on a machine that has NVIDIA's tools."""
    import torch

    if torch.cuda.is_available() or not shutil.which("nvidia-smi"):
        return []
    if torch.version.cuda is None:
        return ["Driver: there is one, but this torch was built without CUDA. Reinstall torch."]
    return [
        f"Driver: torch sees no GPU. It needs a driver for CUDA {torch.version.cuda}: compare "
        "nvidia-smi, and check CUDA_VISIBLE_DEVICES."
    ]


def df11_problems(device: str | None) -> list[str]:
    """Why DFloat11 would not run. With no `device` (other hardware), check only the packages."""
    cupies = [f"cupy-cuda{major}x" for major in (12, 13) if installed(f"cupy-cuda{major}x")]
    if device is None:
        if installed("dfloat11") and (cupies or installed("cupy")):
            return []
        return [
            "DFloat11 or its CuPy is not installed. In the fairbench-t2i checkout, run: "
            "pip install '.[df11]' (or '.[df11-cuda12]' if torch was built for CUDA 12)"
        ]
    import torch

    cuda = str(torch.version.cuda)
    if wrong := [name for name in cupies if name != f"cupy-cuda{cuda.partition('.')[0]}x"]:
        return [
            f"CuPy: torch was built for CUDA {cuda}, which {wrong[0]} does not match. Run: "
            f"pip uninstall {wrong[0]} && pip install '.[{df11.extra(cuda)}]'"
        ]
    try:
        df11.import_package(device)
    except InputError as error:
        return [str(error).replace("\n", " ")]
    return []


def installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
