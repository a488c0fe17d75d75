"""Where and how models run: the device, the dtype, and recovery from running out of memory."""

import gc
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Generic, TypeVar

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.options import flag
from fairbench.presets import PRESETS, Preset, get_preset

if TYPE_CHECKING:
    import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Runtime:
    """The preset, device, dtype and trust under which a command loads its models.

    A loader takes one that has been `placed`, so that `device` names a single device.
    `revisions` pins models, by name, to the revisions that the command's earlier work used.
    """

    preset: str = flag("paper", "default models (default: {shown})", choices=PRESETS)
    device: str | None = flag(None, "cpu, mps, cuda or cuda:N (default: the GPUs found)")
    trust_remote_code: bool = flag(False, "let a model run code that it ships")
    revisions: tuple[tuple[str, str], ...] = ()

    @property
    def models(self) -> Preset:
        return get_preset(self.preset)

    @property
    def dtype(self) -> "torch.dtype":
        """fp32 on the CPU, else bf16. Never fp16, in which Qwen-Image generates black images."""
        import torch

        return torch.float32 if self.device == "cpu" else torch.bfloat16

    @property
    def trust(self) -> dict[str, bool]:
        """The keyword that transformers and diffusers take."""
        return {"trust_remote_code": self.trust_remote_code}

    @property
    def code_files(self) -> list[str]:
        """The patterns of a model's own code, to download only if it may run."""
        return ["*.py"] if self.trust_remote_code else []

    def on(self, device: str) -> "Runtime":
        return replace(self, device=device)

    def placed(self, gpu_ids: Sequence[int] | None = None, *, small: bool = False) -> "Runtime":
        return self.on(self.devices(gpu_ids, small=small)[0])

    def devices(self, gpu_ids: Sequence[int] | None = None, *, small: bool = False) -> list[str]:
        """The devices to use: `device`, else the GPUs named, else all of them.

        A preset that needs a GPU is refused without one, unless the model is `small`.
        """
        devices = _devices(self.device, gpu_ids)
        if self.models.needs_gpu and not (small or self.device or devices[0].startswith("cuda")):
            raise InputError(
                f"No CUDA GPU was found, and the {self.preset} preset downloads up to 75 GB for "
                "one.\nUse --preset small (a small GPU, Apple silicon, a patient CPU) or --preset "
                "tiny (checks the install), or insist with --device cpu."
            )
        return devices


CPU = Runtime(device="cpu")


def _devices(device: str | None, gpu_ids: Sequence[int] | None) -> list[str]:
    if device == "cpu":
        return ["cpu"]
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device == "mps":
        if not torch.backends.mps.is_available():
            raise InputError("--device mps: this machine has no Apple GPU. Try --device cpu.")
        return ["mps"]
    if device is not None:
        if not (match := re.fullmatch(r"cuda(?::(\d+))?", device)):
            raise InputError(f"--device {device}: expected cpu, mps, cuda or cuda:N.")
        if not count:
            raise InputError(f"--device {device}: torch sees no CUDA GPU. Run: fairbench doctor")
        gpu_ids = [int(match[1])] if match[1] else gpu_ids
    if count:
        if missing := [i for i in gpu_ids or () if not 0 <= i < count]:
            raise InputError(f"There is no GPU {missing[0]}: the ids here are 0 to {count - 1}.")
        return [f"cuda:{i}" for i in dict.fromkeys(gpu_ids or range(count))]
    return ["mps" if torch.backends.mps.is_available() else "cpu"]


def release_memory() -> None:
    if not (torch := sys.modules.get("torch")):
        return
    # diffusers holds its models in reference cycles.
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError)
        and ("out of memory" in text or "can't allocate memory" in text)
    )


class Batcher(Generic[Item, Result]):
    """Feeds a function in batches, and halves the batch for good when memory runs out."""

    def __init__(self, work: Callable[[Sequence[Item]], Sequence[Result]], size: int) -> None:
        self.work = work
        self.size = size

    def __call__(self, items: Sequence[Item]) -> list[Result]:
        results: list[Result] = []
        while batch := items[len(results) : len(results) + self.size]:
            try:
                results.extend(self.work(batch))
                continue
            except (RuntimeError, MemoryError) as error:
                if len(batch) == 1 or not is_out_of_memory(error):
                    raise
            # Outside the handler, so that the traceback no longer holds the batch's tensors.
            self.size = len(batch) // 2
            note(f"Out of memory: going on with batches of {self.size}.")
            release_memory()
        return results
