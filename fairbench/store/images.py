"""Image files: finding them, decoding them as people save them, hashing and shrinking them."""

import hashlib
import io
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TypeVar

import numpy as np
from PIL import Image, ImageOps

from fairbench.console import progress
from fairbench.errors import InputError, first_line
from fairbench.store import limits

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")

_NOT_SAMPLES = ("grids", "plots", "embeddings", "__MACOSX")
_GRID = re.compile(r"grid([_-]\d+)?|.*[_-]grid", re.IGNORECASE)
# Decoders for other formats (EPS starts Ghostscript) are never tried, whatever a file holds.
_FORMATS = ("PNG", "JPEG", "WEBP")
# Lossy compression leaves a few 8-bit levels of noise on an image of one colour.
_BLANK_RANGE = 4
# What Pillow raises for a broken file; a bad PNG chunk is a SyntaxError.
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError)


class UnreadableImage(InputError):
    """The bytes are not a whole PNG, JPEG or WebP image."""


@dataclass(frozen=True)
class ImageFinder:
    """Finds the file that a table's cell names: a path from `folder`, or else from its images/.

    `confined` is for other people's tables, which must not reach outside the folder. Two looser
    readings are a guess, and so are asked for. With `moved`, a path that was written elsewhere
    is tried by its end, as in GenEval's 00000/samples/0000.png. With `search`, a bare file name
    is looked for everywhere under the folder.
    """

    folder: Path
    confined: bool = False
    moved: bool = False
    search: bool = False

    def find(self, cell: str) -> Path | None:
        """The file, or None unless there is exactly one."""
        found = self.matches(cell)
        return found[0] if len(found) == 1 else None

    def matches(self, cell: str) -> list[Path]:
        """The files that the cell can mean. Only a search finds more than one."""
        name = PurePosixPath(cell.replace("\\", "/"))
        ends = [PurePosixPath(*name.parts[-count:]) for count in (4, 3) if self.moved]
        found = self._first([name, *ends])
        if not found and self.search:
            found = self._by_name.get(cell, [])
        return found or self._first(["images" / name])

    def _first(self, names: Sequence[PurePosixPath]) -> list[Path]:
        for name in names:
            if self.confined and (name.is_absolute() or ".." in name.parts):
                continue
            # Unlike Path.is_file, this is False for an impossible name.
            if os.path.isfile(self.folder / name):  # noqa: PTH113
                return [self.folder / name]
        return []

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        files = defaultdict(list)
        for name in image_names(self.folder):
            files[PurePosixPath(name).name].append(self.folder / name)
        return files


def image_names(root: Path) -> Iterator[str]:
    """Every image under `root` but grids and hidden files, as POSIX paths relative to it."""
    seen = set()

    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(f for f in folders if f[0] != "." and f not in _NOT_SAMPLES)
        for path in sorted(Path(parent, file) for file in files if file[0] != "."):
            if path.suffix.lower() in SUFFIXES and not _GRID.fullmatch(path.stem):
                yield _storable(path.relative_to(root).as_posix(), root)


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
        cause = "not a PNG, JPEG or WebP image" if unknown else first_line(error)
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


def decoded_batches(
    files: Iterable[tuple[str, Path]], size: int, doing: str, skip: Container[Path] = ()
) -> Iterator[list[DecodedImage]]:
    """The loop of every stage that reads images: decode (SHA-256, path) pairs a batch ahead.

    Batches are cut before `skip` is taken out, so that a resumed job forms the same ones.
    """
    pairs = list(files)
    cut = (pairs[start : start + size] for start in range(0, len(pairs), size))
    batches = [left for batch in cut if (left := [pair for pair in batch if pair[1] not in skip])]
    if not batches:
        return
    total = sum(map(len, batches))
    with ThreadPoolExecutor(_THREADS) as pool, progress(total, doing, "image") as bar:
        coming = [pool.submit(open_file, *pair) for pair in batches[0]]
        for following in [*batches[1:], []]:
            batch = [future.result() for future in coming]
            coming = [pool.submit(open_file, *pair) for pair in following]
            yield batch
            bar.update(len(batch))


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
