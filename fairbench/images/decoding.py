"""Decoding latents within the memory that is left, so that no image is denoised twice."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from fairbench.console import note
from fairbench.models.devices import is_out_of_memory, release_memory


class DecodingOutOfMemory(torch.OutOfMemoryError):
    """Not even one image can be decoded, so neither a smaller batch nor another prompt helps."""

    def __init__(self) -> None:
        super().__init__("out of memory while decoding one image")


class Decoder:
    """Stands between a pipeline and its VAE.

    When memory runs out it goes on one image at a time, and then in tiles. It keeps to that, so
    that later images are decoded alike in every arm.
    """

    def __init__(self) -> None:
        self.sliced = self.tiled = False

    def wrap(self, vae: Any) -> Any:
        """A shallow copy of the VAE that decodes through this object."""
        wrapped = copy.copy(vae)
        wrapped.decode = lambda *arguments, **options: self._decode(vae, *arguments, **options)
        return wrapped

    def _decode(self, vae: Any, z: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        side = max(z.shape[-2:])
        while True:
            try:
                with self._saving_memory(vae, side), _without_video_cache(vae, z):
                    return vae.decode(z, *arguments, **options)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, so that the traceback no longer holds the decoder's tensors.
            release_memory()
            if len(z) > 1 and not (self.sliced or getattr(vae, "use_slicing", True)):
                self.sliced = True
            elif not self.tiled and hasattr(vae, "use_tiling") and _tile(vae, side) < side:
                self.sliced = self.tiled = True
                note("Out of memory while decoding: going on in tiles, which changes pixels.")
            else:
                self.sliced = self.tiled = False
                raise DecodingOutOfMemory

    @contextmanager
    def _saving_memory(self, vae: Any, side: int) -> Iterator[None]:
        settings = ("use_slicing", "use_tiling", "tile_")
        before = {name: value for name, value in vars(vae).items() if name.startswith(settings)}
        try:
            if self.sliced:
                vae.use_slicing = True
            if self.tiled:
                _enable_tiling(vae, side)
            yield
        finally:
            vars(vae).update(before)


def _without_video_cache(vae: Any, z: torch.Tensor) -> AbstractContextManager[Any]:
    """Qwen-Image's VAE keeps every layer's input for a next frame, which an image does not have."""
    if type(vae).__name__ != "AutoencoderKLQwenImage" or z.shape[2] > 1:
        return nullcontext()
    return vae.decoder.register_forward_pre_hook(
        lambda module, arguments, cache: (arguments, {}), with_kwargs=True
    )


def _tile(vae: Any, side: int) -> int:
    """Half of a latent's side. AutoencoderKL's tiles line up only at a multiple of 4."""
    step = 4 if hasattr(vae, "tile_latent_min_size") else 1
    return step * max(1, side // 2 // step)


def _enable_tiling(vae: Any, side: int) -> None:
    """diffusers decodes an image whole unless it is larger than a tile, which may be 1024 px."""
    vae.enable_tiling()
    tile = _tile(vae, side)
    if hasattr(vae, "tile_latent_min_size"):
        if tile < vae.tile_latent_min_size:
            vae.tile_sample_min_size = tile * 2 ** (len(vae.config.block_out_channels) - 1)
            vae.tile_latent_min_size = tile
    elif hasattr(vae, "tile_sample_stride_height"):
        ratio = vae.spatial_compression_ratio
        pixels, stride = tile * ratio, max(1, tile * 3 // 4) * ratio
        if pixels < vae.tile_sample_min_height:
            vae.enable_tiling(
                tile_sample_min_height=pixels,
                tile_sample_min_width=pixels,
                tile_sample_stride_height=stride,
                tile_sample_stride_width=stride,
            )
