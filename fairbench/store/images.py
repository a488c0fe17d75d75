"""Image files: finding them, decoding them as people save them, hashing and shrinking them."""

import hashlib
import io
import os
import re
import struct
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypeVar

import numpy as np
from PIL import Image, ImageOps

from fairbench.console import progress
from fairbench.errors import InputError, first_line
from fairbench.store import limits
from fairbench.store.hashes import cached_hashes

# These start another program (EPS runs Ghostscript), wrap any other format, or are no pictures.
# Their decoders are never tried, whatever a file holds.
_NEVER = {"EPS", "WMF", "IPTC", "HDF5", "BUFR", "GRIB", "FITS", "MPEG"}
_BY_SUFFIX = {
    suffix: name
    for suffix, name in Image.registered_extensions().items()
    if name in Image.OPEN and name not in _NEVER
}
SUFFIXES = frozenset(_BY_SUFFIX)
# In Pillow's order, which tries last the formats that have no signature.
_FORMATS = tuple(name for name in Image.ID if name in _BY_SUFFIX.values())
_UNREAD = {".heic", ".heif", ".jxl", ".exr", ".svg", ".eps", ".avif"} - SUFFIXES

# Our own grids and plots.
_BY_PRODUCTS = re.compile("(.*/)?(grids|([^/]*-)?plots)/.*", re.DOTALL)
_GRID = re.compile(r"grid([_-]\d+)?|.*[_-]grid", re.IGNORECASE)
# Lossy compression leaves a few 8-bit levels of noise on an image of one colour.
_BLANK_RANGE = 4
# What Pillow raises for a broken file; a bad PNG chunk is a SyntaxError, bad AVIF a RuntimeError.
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, IndexError, struct.error)


class UnreadableImage(InputError):
    """The bytes are not a whole image."""


@dataclass(frozen=True)
class ImageFinder:
    """Finds the file that a table's cell names: a path from `folder`, or else from its images/.

    `confined` is for other people's tables, which must not reach outside the folder. With `moved`,
    a path that was written elsewhere is tried by its end, as in GenEval's 00000/samples/0000.png.
    """

    folder: Path
    confined: bool = False
    moved: bool = False

    def find(self, cell: str) -> Path | None:
        name = PurePosixPath(cell.replace("\\", "/"))
        ends = [PurePosixPath(*name.parts[-count:]) for count in (4, 3) if self.moved]
        for one in (name, *ends, "images" / name):
            is_outside = self.confined and (one.is_absolute() or ".." in one.parts)
            # Unlike Path.is_file, this is False for an impossible name.
            if not is_outside and os.path.isfile(self.folder / one):  # noqa: PTH113
                return self.folder / one
        return None


def is_image_name(name: str) -> bool:
    return without_ending(name.partition("?")[0]) != name.partition("?")[0]


def without_ending(name: str) -> str:
    stem, dot, ending = name.rpartition(".")
    return stem if dot and f".{ending.lower()}" in SUFFIXES else name


def png_text(path: Path) -> dict[str, str]:
    """The texts that a PNG holds before its pixels, where image tools write theirs."""
    with suppress(*_DAMAGE, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as png:
        return {str(key): text for key, text in png.info.items() if isinstance(text, str)}
    return {}


@dataclass(frozen=True)
class FolderFiles:
    """POSIX paths from a folder. `passed_over` are grids, and pictures that Pillow cannot open."""

    images: list[str]
    passed_over: list[str]
    others: list[str]


def list_files(root: Path) -> FolderFiles:
    """Every file under `root`, but for hidden ones."""
    found = FolderFiles([], [], [])
    seen = set()

    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(f for f in folders if f[0] != "." and f != "__MACOSX")
        start = "".join(f"{part}/" for part in Path(parent).relative_to(root).parts)
        is_ours = _BY_PRODUCTS.fullmatch(start)
        for file in sorted(file for file in files if file[0] != "."):
            stem, dot, ending = file.rpartition(".")
            suffix = dot + ending.lower()
            if suffix in SUFFIXES and not (_GRID.fullmatch(stem) or is_ours):
                found.images.append(_storable(start + file, root))
            elif suffix in SUFFIXES or (suffix in _UNREAD and not is_ours):
                found.passed_over.append(start + file)
            else:
                found.others.append(start + file)
    return found


def _storable(name: str, root: Path) -> str:
    if re.search("[\ud800-\udfff]", name):
        raise InputError(f"{root}: the name {name!a} is not UTF-8. Rename the file.")
    return name


def open_image(path: Path) -> Image.Image:
    """The image in 8-bit RGB as a viewer shows it: upright, with transparency on white."""
    return decode_image(_read(path), path)


def decode_image(content: bytes, path: Path) -> Image.Image:
    try:
        image = _header(content, path)
        image.load()
    except _DAMAGE as error:
        unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = "not an image of a known format" if unknown else first_line(error)
        raise UnreadableImage(f"{path} cannot be read: {cause}.") from error
    return _rgb(_upright(image))


def image_sha256(path: Path) -> str:
    """Hash the file, and refuse one that is past the limits without decoding it."""
    content = _read(path)
    with suppress(*_DAMAGE):  # Decoding it will say what is wrong.
        _header(content, path)
    return hashlib.sha256(content).hexdigest()


def is_blank(image: Image.Image) -> bool:
    """Whether the image is one flat colour, as after a NaN or a safety checker."""
    bands = image.convert("RGB").split()
    return all(np.ptp(np.array(band.getextrema())) <= _BLANK_RANGE for band in bands)


def _read(path: Path) -> bytes:
    if path.stat().st_size > limits.FILE_BYTES:
        raise InputError(
            f"{path} is larger than the limit of {limits.FILE_BYTES // 2**20} MB.\n"
            "Scale the image down, or move it away."
        )
    return path.read_bytes()


def _header(content: bytes, path: Path) -> Image.Image:
    too_large = InputError(
        f"{path} has more than the limit of {limits.IMAGE_PIXELS:,} pixels.\n"
        "Scale the image down, or move it away."
    )
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    if image.width * image.height > limits.IMAGE_PIXELS:
        raise too_large
    return image


def _upright(image: Image.Image) -> Image.Image:
    try:
        return ImageOps.exif_transpose(image)
    except (*_DAMAGE, TypeError):
        return image  # Damaged EXIF data does not spoil the pixels.


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" and np.asarray(image).max() <= 1:
        image = image.point(lambda level: level * 255)
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey at 255, which turns a picture white.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


# Pillow warns only above our own limit, and such a file gets our refusal instead.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True)
class DecodedImage:
    """An image file. `key` is its SHA-256; it has no `image` if it has a `fault`."""

    key: str
    path: Path
    image: Image.Image | None
    fault: str = ""
    blank: bool = False


def open_file(key: str, path: Path) -> DecodedImage:
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != key:
        raise InputError(f"{path} changed while it was being judged. Run the command again.")
    try:
        image = decode_image(content, path)
    except UnreadableImage as error:
        return DecodedImage(key, path, None, str(error))
    return DecodedImage(key, path, image, blank=is_blank(image))


_THREADS = min(8, os.cpu_count() or 1)


def hashes(paths: Sequence[Path], digest: Callable[[Path], str] = image_sha256) -> dict[Path, str]:
    """The SHA-256 of every file. An image past the limits is refused here, before a model loads."""
    found: dict[Path, str] = {}
    with progress(len(paths), "Reading", "image") as bar:
        for path, sha256 in zip(paths, in_threads(digest, paths), strict=True):
            found[path] = sha256
            bar.update()
    return found


def current_hashes(root: Path, names: Iterable[str], *, afresh: bool = False) -> dict[str, str]:
    """The SHA-256 of each named image that is there, reading only those that may have changed.

    `afresh` reads every file, and refuses one that is past the limits.
    """
    if afresh:
        return cached_hashes(
            root, names, lambda paths: map(hashes(paths).__getitem__, paths), afresh=True
        )
    return cached_hashes(root, names, lambda paths: in_threads(_sha256, paths))


def _sha256(path: Path) -> str:
    """Empty for a file that cannot be read, of which nothing is then known."""
    try:
        return hashlib.sha256(_read(path)).hexdigest()
    except (InputError, OSError):
        return ""


def decoded(batches: Sequence[Sequence[tuple[str, Path]]]) -> Iterator[list[DecodedImage]]:
    """Batches of (SHA-256, path) as images, each decoded while the one before it is in use."""
    with ThreadPoolExecutor(_THREADS) as pool:
        coming = [pool.submit(open_file, *pair) for batch in batches[:1] for pair in batch]
        for following in [*batches[1:], []] if batches else ():
            batch = [future.result() for future in coming]
            coming = [pool.submit(open_file, *pair) for pair in following]
            yield batch


_Job = TypeVar("_Job")
_Result = TypeVar("_Result")


def readable(path: Path) -> Image.Image | None:
    """The image, or None for a file that is gone or broken, which must not cost a whole page."""
    try:
        return open_image(path)
    except (InputError, OSError):
        return None


def shrunk(image: Image.Image, side: int) -> Image.Image:
    small = image.copy()
    small.thumbnail((side, side), Image.Resampling.LANCZOS)
    return small


def in_threads(work: Callable[[_Job], _Result], jobs: Sequence[_Job]) -> Iterator[_Result]:
    """Map `work` over the jobs in order, on every core: Pillow works without the interpreter lock.

    Jobs are handed out a few at a time, so that little is wasted when the reader stops.
    """
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(jobs), 8 * _THREADS):
            yield from pool.map(work, jobs[start : start + 8 * _THREADS])
