"""What this machine lacks for a plan: room on disk, a driver, DFloat11. Sizes are in GB."""

import math
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from huggingface_hub import constants

from fairbench.errors import InputError
from fairbench.images import df11
from fairbench.plan.downloads import Download, PlannedModels

# PNG about halves the 3 bytes of a photograph's pixel, and its grid adds a little.
_BYTES_PER_PIXEL = 1.6
# The families that pad every text to one number of states. FLUX.2 keeps three layers of 512.
_PADDED_ROWS = {"sana": 300, "sana_sprint": 300, "lumina2": 256, "flux2": 3 * 512, "sd": 77}
# For the others: English has about four characters a token, and a template closes the text.
_CHARACTERS_PER_TOKEN, _CLOSING_TOKENS, _UNWRITTEN_TOKENS = 4, 6, 77


@dataclass(frozen=True)
class RunDisk:
    """What a run has yet to write to its folder. Encoded prompts stay until generation ends."""

    folder: Path
    encoded_prompts: float
    images: float

    @property
    def left(self) -> float:
        return self.encoded_prompts + self.images

    def record(self) -> dict[str, str | float]:
        return {
            "folder": str(self.folder),
            "encoded_prompts": round(self.encoded_prompts, 3),
            "images": round(self.images, 3),
            "free": round(free_gigabytes(self.folder), 1),
        }


def run_disk(models: PlannedModels, *, fp32: bool = False) -> RunDisk:
    """An estimate of what is still to be written to the run folder. The CPU encodes in fp32."""
    plan, family = models.plan, models.family
    usual = "same" if plan.image.replicate and plan.task == "benchmark" else "default"
    negative = {**plan.image.run_sampling, **plan.image.given_sampling}.get(
        "negative_system", usual
    )
    encodes_each_negative = negative == "same" and "negative_system" in family.options

    def states(tokens: int) -> int:
        return _PADDED_ROWS.get(family.name, tokens + _CLOSING_TOKENS)

    rows, lacking = 0, Counter[tuple[str, str]]()
    for (name, text, _), count in plan.lacking.items():
        lacking[name, text] += count
    for (name, text), count in lacking.items():
        method = plan.methods[name]
        is_rewritten = method.uses_llm and not method.sets_system_prompt
        each = states(_UNWRITTEN_TOKENS if is_rewritten else len(text) // _CHARACTERS_PER_TOKEN)
        if encodes_each_negative and method.uses_llm and not is_rewritten:
            each += states(_UNWRITTEN_TOKENS)
        # These methods write a text or a system prompt for each seed.
        rows += each * (count if method.uses_llm or method.quotas else 1)
    encoded = rows * models.encoder_width * (4 if fp32 else 2) - _bytes_in(
        plan.run.scratch / "texts"
    )
    size = models.image_size
    pixels = math.prod(side or 1024 for side in (size.height, size.width))
    return RunDisk(
        plan.folder, max(encoded, 0) / 1e9, lacking.total() * pixels * _BYTES_PER_PIXEL / 1e9
    )


def _bytes_in(folder: Path) -> int:
    total = 0
    # A running audit may rename or clear these files meanwhile.
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(parent, name).stat().st_size
    return total


def free_gigabytes(path: Path) -> float:
    return shutil.disk_usage(_existing(path)).free / 1e9


def _existing(path: Path) -> Path:
    return next(p for p in (path.absolute(), *path.absolute().parents) if p.exists())


def cache_problems(downloads: Sequence[Download]) -> list[str]:
    cache, needed = Path(constants.HF_HUB_CACHE).absolute(), sum(d.left for d in downloads)
    if needed <= (free := free_gigabytes(cache)):
        return []
    return [
        f"Disk: the downloads need {_amount(needed)}, and {cache} has {_amount(free)} free. "
        "Point HF_HOME at a larger disk."
    ]


def run_problems(run: RunDisk, downloads: Sequence[Download] = ()) -> list[str]:
    """Whether the run fits on its disk, beside those of `downloads` that go to the same one."""
    cache = Path(constants.HF_HUB_CACHE)
    is_shared = _existing(cache).stat().st_dev == _existing(run.folder).stat().st_dev
    taken, free = sum(d.left for d in downloads if is_shared), free_gigabytes(run.folder)
    if not run.left or run.left + taken <= free:
        return []
    beside = f", beside {_amount(taken)} of downloads" if taken else ""
    return [
        f"Disk: the run needs about {_amount(run.encoded_prompts)} for encoded prompts and "
        f"{_amount(run.images)} for images{beside}, and {run.folder} has {_amount(free)} free. "
        "Point --out at a larger disk, or lower --limit or --seeds."
    ]


def _amount(gigabytes: float) -> str:
    return f"{gigabytes:.0f} GB" if gigabytes >= 10 else f"{gigabytes:.1f} GB"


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
