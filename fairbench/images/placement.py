"""Deciding where an image model's parts go. Pure arithmetic, in GB (10^9 bytes)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from fairbench.errors import InputError
from fairbench.images.families import Sampling
from fairbench.images.sizes import SANA_SPRINT, Sizes
from fairbench.options import flag, whole

Layout = Literal["split", "replicas", "single"]
LAYOUTS: tuple[Layout, ...] = ("split", "replicas", "single")

# Room for activations. These are estimates from the tensors' shapes, not measurements.
_ENCODING_PER_GIGABYTE = 0.045
_WRITING = 2.0
_LEAST_ROOM = 1.0
# Twice the 0.38 GB of live tensors that one 1024 px image has in Qwen-Image's transformer.
_ROW_PER_MEGAPIXEL = 0.75
# Shares of the room for decoding. Where the whole fits nowhere, a run still starts, since the
# estimate is generous and any VAE can use tiles.
_TIGHT_DECODING = 0.625
_TILED_DECODING = 0.055
# Offloading more than this leaves a GPU waiting for its weights most of the time.
_MOST_OFFLOADED = 0.75


@dataclass(frozen=True)
class PlacementOptions:
    """The parts of a plan that the user may choose."""

    group = "placement"

    gpu_ids: tuple[int, ...] | None = flag(
        None, "the GPUs (default: {shown})", type=whole, nargs="+", metavar="ID", shown="all"
    )
    layout: str = flag(
        "auto",
        "split: encode on one GPU while others generate; replicas: encode first, then use "
        "every GPU; single: one stage at a time on one device (default: auto)",
        choices=("auto", *LAYOUTS),
    )
    df11: str = flag(
        "auto",
        "lossless DFloat11 weights (default: auto, where bf16 does not fit)",
        choices=("auto", "on", "off"),
    )
    offload_blocks: int | None = flag(
        None,
        "DFloat11 blocks that each GPU keeps in CPU memory (default: as few as leave it room)",
        type=whole,
        metavar="N",
    )


class DoesNotFit(InputError):
    """No arrangement fits the devices' memory."""


@dataclass(frozen=True)
class Device:
    name: str
    free: float


@dataclass(frozen=True)
class Plan:
    """Which devices hold the encoder and the denoisers, with which weights and batch size.

    In `split` the encoder stays loaded; otherwise it is freed before the denoisers load.
    `offload` maps a device to the number of DFloat11 blocks that wait in CPU memory, if any.
    For the devices in `modulation_on_cpu`, the bf16 transformer's modulation layers wait there.
    `may_tile` says that there is less room than decoding an image whole is expected to take.
    With `cpu_offload`, each part of a whole pipeline is on its device only while it runs.
    """

    layout: Layout
    df11: bool = False
    offload: Mapping[str, int] = field(default_factory=dict, hash=False)
    encoder_device: str = "cpu"
    denoiser_devices: tuple[str, ...] = ("cpu",)
    batch_size: int = 1
    unused: tuple[str, ...] = ()
    may_tile: bool = False
    cpu_offload: bool = False
    modulation_on_cpu: tuple[str, ...] = ()

    @property
    def dtype(self) -> str:
        """What the model computes in. DFloat11 unpacks to bf16."""
        return "fp32" if self.encoder_device == "cpu" else "bf16"

    def exact(self) -> "Plan":
        """On a CPU, one image at a time, which is a stock call to the last bit.

        A batch rounds differently, and only a GPU gains much from one.
        """
        return replace(self, batch_size=1) if self.encoder_device == "cpu" else self

    def describe(self) -> str:
        weights = "DFloat11" if self.df11 else self.dtype
        link = "at the same time as" if self.layout == "split" else "then"
        lines = [
            f"Plan: {self.layout}, {weights}. Text encoder on {self.encoder_device}, {link} "
            f"generating on {', '.join(self.denoiser_devices)} in batches of {self.batch_size}."
        ]
        if self.offload:
            counts = ", ".join(f"{blocks} for {device}" for device, blocks in self.offload.items())
            lines.append(f"Transformer blocks kept in CPU memory, which is slower: {counts}.")
        if self.modulation_on_cpu:
            lines.append(
                "The layers that depend on the timestep alone stay in CPU memory, which gives the "
                f"same images: {', '.join(self.modulation_on_cpu)}."
            )
        if self.cpu_offload:
            lines.append(
                "The whole pipeline does not fit at once: its parts wait in CPU memory between "
                "their turns, which is slower."
            )
        if self.may_tile:
            lines.append("Memory is tight: images may be decoded in tiles, which changes pixels.")
        if self.unused:
            lines.append(f"Not used for images: {', '.join(self.unused)}.")
        return "\n".join(lines)


@dataclass(frozen=True)
class _Needs:
    """The memory that each part needs while it runs."""

    sizes: Sizes
    megapixels: float
    # 2 on the CPU, which computes in fp32.
    scale: int
    llm: float
    offload_blocks: int | None = None
    decoding_share: float = 1.0

    def encoder(self, *, with_llm: bool = False) -> float:
        weights = self.sizes.encoder + (self.llm + _WRITING if with_llm and self.llm else 0)
        return self.scale * weights + _ENCODING_PER_GIGABYTE * self.sizes.encoder

    def weights(self, df11: bool, offloaded: int = 0, *, whole: bool = False) -> float:
        """A denoiser's weights on its device. Only if `whole` are the modulation layers there."""
        weights = self.sizes.transformer - (0 if whole else self.sizes.modulation)
        if df11:
            block = (self.sizes.df11 or 0) / self.sizes.blocks
            # One block at a time is unpacked, and an offloaded one is first copied over.
            unpacked = self.sizes.transformer / self.sizes.blocks
            weights = block * (self.sizes.blocks - max(offloaded - 1, 0)) + unpacked
        return self.scale * (weights + self.sizes.rest)

    @property
    def decoding(self) -> float:
        return self.scale * self.decoding_share * self.sizes.decoding * self.megapixels

    def denoiser(self, df11: bool, offloaded: int = 0, *, whole: bool = False) -> float:
        """Decoding begins when denoising is over, so the two use the same room."""
        room = max(_LEAST_ROOM, _ROW_PER_MEGAPIXEL * self.megapixels, self.decoding)
        return self.weights(df11, offloaded, whole=whole) + room

    @property
    def offload_choices(self) -> Sequence[int]:
        if self.offload_blocks is not None:
            return [self.offload_blocks]
        return range(math.floor(self.sizes.blocks * _MOST_OFFLOADED) + 1)

    def offloaded(self, device: Device, df11: bool) -> int | None:
        """The fewest blocks to offload so that a denoiser fits, or None if it never does."""
        counts = self.offload_choices if df11 else [0]
        return next((n for n in counts if self.denoiser(df11, n) <= device.free), None)

    def fitting(self, devices: Sequence[Device], df11: bool) -> list[Device]:
        return [device for device in devices if self.offloaded(device, df11) is not None]


def plan(
    devices: Sequence[Device],
    sizes: Sizes,
    sampling: Sampling,
    *,
    layout: str | None = None,
    df11: str = "auto",
    interactive: bool = False,
    llm: float = 0.0,
    offload_blocks: int | None = None,
) -> Plan:
    """Choose a layout and whether to use DFloat11, or refuse with advice.

    `interactive` work prefers `split`, which gives the first image soonest. `llm` is the size in
    bf16 of a language model that has to sit beside the encoder in that layout.
    `offload_blocks` fixes the number of blocks in CPU memory for every GPU.
    """
    if layout not in (None, "auto", *LAYOUTS) or df11 not in ("auto", "on", "off"):
        raise InputError(f"Expected a layout of {', '.join(LAYOUTS)} and df11 auto, on or off.")
    if not devices[0].name.startswith("cuda"):
        # The CPU and Apple's GPU share one memory, so moving layers frees none.
        sizes = replace(sizes, modulation=0.0)
    megapixels = _megapixels(sampling)
    needs = _Needs(sizes, megapixels, 2 if devices[0].name == "cpu" else 1, llm, offload_blocks)
    layouts = [known for known in LAYOUTS if known == layout]
    # A user who counts the blocks is held only to what tiled decoding needs.
    least = _TIGHT_DECODING if offload_blocks is None else _TILED_DECODING
    for share in (1.0, least):
        needs = replace(needs, decoding_share=share)
        formats = _formats(devices, needs, df11)
        for compressed in formats:
            for candidate in layouts or _layouts(devices, needs, compressed, interactive):
                if chosen := _arrange(candidate, devices, needs, compressed):
                    return replace(chosen, may_tile=share == least)
    raise _refusal(devices, needs, formats, layout, df11)


def generating_gigabytes(sizes: Sizes, sampling: Sampling) -> float:
    """The estimate by which a GPU is taken to hold a bf16 denoiser, generating one image."""
    return _Needs(sizes, _megapixels(sampling), scale=1, llm=0).denoiser(False, whole=True)


def _megapixels(sampling: Sampling) -> float:
    return (sampling.height or 1024) * (sampling.width or 1024) / 1e6


def _formats(devices: Sequence[Device], needs: _Needs, df11: str) -> list[bool]:
    """Whether to use DFloat11, the better choice first."""
    on_cuda = devices[0].name.startswith("cuda")
    if blocks := needs.offload_blocks:
        if df11 == "off" or not on_cuda or needs.sizes.df11 is None:
            raise InputError(
                f"--offload-blocks {blocks}: only DFloat11 weights on a CUDA GPU can be offloaded."
                f"\nDrop {'it, or --df11 off' if df11 == 'off' else 'the flag'}."
            )
        if not 0 < blocks <= needs.sizes.blocks:
            raise InputError(f"--offload-blocks {blocks}: expected 0 to {needs.sizes.blocks}.")
        return [True]
    if df11 == "on":
        if not on_cuda:
            raise InputError("--df11 on: DFloat11 runs on CUDA GPUs only. Use --df11 off.")
        if needs.sizes.df11 is None:
            raise InputError(
                "--df11 on: this model has no DFloat11 weights, and those of Qwen/Qwen-Image "
                "would audit the wrong model. Use --df11 off."
            )
        return [True]
    if df11 == "off" or not on_cuda or needs.sizes.df11 is None:
        return [False]
    # DFloat11 is slower on each GPU, so it has to bring in more than twice as many.
    more = len(needs.fitting(devices, True)) > 2 * len(needs.fitting(devices, False))
    return [more, not more]


def _layouts(
    devices: Sequence[Device], needs: _Needs, df11: bool, interactive: bool
) -> list[Layout]:
    denoisers = needs.fitting(devices, df11)
    staged: Layout = "replicas" if len(denoisers) > 1 else "single"
    # A GPU that is too small to denoise may still hold the encoder.
    spare = any(
        device not in denoisers and device.free >= needs.encoder(with_llm=True)
        for device in devices
    )
    split = len(devices) > 1 and needs.sizes.encoder and (interactive or spare)
    return ["split", staged] if split else [staged]


def _arrange(layout: Layout, devices: Sequence[Device], needs: _Needs, df11: bool) -> Plan | None:
    encoding = needs.encoder(with_llm=layout == "split")
    hosts = [device for device in devices if device.free >= encoding]
    if not hosts:
        return None
    host, free = max(hosts, key=lambda device: device.free), list(devices)
    if layout == "split":
        host = min(hosts, key=lambda device: device.free)
        free.remove(host)
        free = free or [Device(host.name, host.free - encoding)]
    denoisers = needs.fitting([host] if layout == "single" else free, df11)
    if not denoisers:
        return None
    offload = {device.name: needs.offloaded(device, df11) or 0 for device in denoisers}
    usual = replace(needs, decoding_share=1.0).denoiser(df11=False, whole=True)
    tight = [d for d in denoisers if needs.sizes.modulation and not df11 and d.free < usual]
    room = min(
        device.free - needs.weights(df11, offload[device.name], whole=device not in tight)
        for device in denoisers
    )
    used = {host.name, *offload}
    return Plan(
        layout=layout,
        df11=df11,
        offload={name: blocks for name, blocks in offload.items() if blocks},
        encoder_device=host.name,
        denoiser_devices=tuple(device.name for device in denoisers),
        batch_size=_batch_size(needs, room, df11, host.name.startswith("cuda")),
        unused=tuple(device.name for device in devices if device.name not in used),
        modulation_on_cpu=tuple(device.name for device in tight),
    )


def _batch_size(needs: _Needs, room: float, df11: bool, on_cuda: bool) -> int:
    """As many images as keep the device busy and fit. A larger batch only loses more on a stop."""
    # One large image saturates a large model, but DFloat11 unpacks its weights once a batch.
    large = needs.sizes.transformer > 10 and not df11
    useful = (4.2 if on_cuda and not large else 1.05) / needs.megapixels
    per_row = _ROW_PER_MEGAPIXEL * needs.megapixels if on_cuda else needs.decoding
    return max(1, int(min(16, useful, room / per_row)))


def _refusal(
    devices: Sequence[Device],
    needs: _Needs,
    formats: Sequence[bool],
    layout: str | None,
    df11: str,
) -> DoesNotFit:
    denoiser = min(needs.denoiser(compressed, needs.offload_choices[-1]) for compressed in formats)
    split = layout == "split"
    free = ", ".join(f"{device.name} has {device.free:.1f}" for device in devices)
    hints = ["a GPU with more free memory"]
    if needs.encoder() <= max(device.free for device in devices):
        hints.append("a smaller --height and --width")
    if df11 == "off" and needs.sizes.df11 is not None:
        hints.insert(0, "--df11 auto")
    if needs.offload_blocks is not None and any(formats):
        hints.insert(0, "a larger --offload-blocks")
    if split:
        hints.insert(0, "another --layout")
    small = replace(needs, sizes=SANA_SPRINT, llm=0)
    is_enough = small.sizes != needs.sizes and _arrange("single", devices, small, df11=False)
    return DoesNotFit(
        f"The image model does not fit: encoding needs {needs.encoder(with_llm=split):.1f} GB and "
        f"generating {denoiser:.1f} GB{' at the same time' if split else ''}; {free} GB free.\n"
        f"Try {', '.join(hints)}, or a smaller model{' (--preset small)' if is_enough else ''}."
    )
