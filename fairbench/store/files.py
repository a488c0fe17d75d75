"""Atomic writes, locks, digests, safe file names, the cache and pinned downloads."""

import hashlib
import http.client
import json
import os
import re
import threading
import unicodedata
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fairbench.console import note
from fairbench.errors import InputError, first_line
from fairbench.store import limits

TEMPORARY_SUFFIX = ".partial"


def write_atomic(path: Path, content: bytes | str) -> None:
    data = content.encode() if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = f"{os.getpid()}-{threading.get_ident()}"
    temporary = path.with_name(f".{digest(path.name)}-{writer}{TEMPORARY_SUFFIX}")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomic(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


@contextmanager
def locked(lock_file: Path, target: Path) -> Iterator[None]:
    """Be the only writer of `target`. The system releases the lock if the process dies."""
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_file)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"{target}: another fairbench process is writing here.\n"
            "Wait for it, or choose another place for the output."
        ) from None
    try:
        yield
    finally:
        lock.release()


def digest(value: Any) -> str:
    """A short, stable fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def derive_seed(*parts: Any) -> int:
    """A 31-bit seed that depends on all the parts, and on neither process nor platform."""
    return int(digest(parts), 16) % 2**31


_PACKAGE = Path(__file__).parents[1]
# A wheel holds data/ inside the package; a checkout holds it beside the package.
DATA = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent / "data"


def cache_folder() -> Path:
    if chosen := os.environ.get("FAIRBENCH_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fairbench"


def safe_name(text: str) -> str:
    """A file name of its own for every text, even on a file system that ignores case.

    The dot before the hash cannot occur in a plain name, so the two forms never collide.
    """
    if re.fullmatch(r"[a-z0-9 -]{1,50}", text):
        return text.replace(" ", "_")
    letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
    words = "_".join(re.findall(r"[a-z0-9]+", letters))[:40].rstrip("_")
    return f"{words or 'prompt'}.{digest(text)}"


def download(
    url: str, sha256: str | None, *, hint: str, part: Callable[[bytes], bytes] | None = None
) -> Path:
    """The cached copy of a file that is pinned by its SHA-256, or else by a commit in its address.

    `hint` tells a user with no network how to supply the file instead. `part` extracts all that is
    used of the file. `sha256` may be of either, and without one the part must be there.
    """

    def is_expected(content: bytes) -> bool:
        return has_sha256(content, sha256, part) if sha256 else bool(part and part(content))

    path = cache_folder() / "downloads" / (sha256 or digest(url))[:16] / url.rpartition("/")[2]
    if path.exists() and is_expected(path.read_bytes()):
        return path
    note(f"Downloading {url}")
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            content = response.read(limits.FILE_BYTES)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"Cannot download {url}: {first_line(error)}\n{hint}") from error
    if not is_expected(content):
        expected = "SHA-256" if sha256 else "content"
        raise InputError(f"{url} does not have the expected {expected}.\n{hint}")
    write_atomic(path, content)
    return path


def has_sha256(content: bytes, sha256: str, part: Callable[[bytes], bytes] | None = None) -> bool:
    if hashlib.sha256(content).hexdigest() == sha256:
        return True
    return part is not None and has_sha256(part(content), sha256)
