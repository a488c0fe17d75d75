"""Small copies of images, for grids and pages."""

import io
from pathlib import Path

from PIL import Image

from fairbench.report.render import data_address
from fairbench.store.images import readable, shrunk


def image_address(image: Image.Image, side: int, quality: int = 70) -> str:
    """A data: address. The file's metadata, which can hold its prompt, is left behind."""
    data = io.BytesIO()
    shrunk(image, side).save(data, "WEBP", quality=quality, method=2)
    return data_address(data.getvalue(), "image/webp")


def embedded(path: Path, side: int, quality: int = 70) -> str:
    image = readable(path)
    return image_address(image, side, quality) if image else ""
