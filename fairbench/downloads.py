"""Other projects' prompt files, fetched at a pinned commit and checked by SHA-256."""

import hashlib
import http.client
import urllib.request
from collections.abc import Callable
from pathlib import Path

from fairbench import limits
from fairbench.console import note
from fairbench.errors import InputError, first_line
from fairbench.paths import cache_folder
from fairbench.storage import write_atomic


def download(
    url: str, sha256: str, *, cure: str, part: Callable[[bytes], bytes] | None = None
) -> Path:
    """`cure` tells a user with no network how to supply the file instead.

    `part` extracts all that is used of the file, and `sha256` may then be of either.
    """
    path = cache_folder() / "downloads" / sha256[:16] / url.rpartition("/")[2]
    if path.exists() and has_sha256(path.read_bytes(), sha256, part):
        return path
    note(f"Downloading {url}")
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            content = response.read(limits.FILE_BYTES)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"Cannot download {url}: {first_line(error)}\n{cure}") from error
    if not has_sha256(content, sha256, part):
        raise InputError(f"{url} does not have the expected SHA-256.\n{cure}")
    write_atomic(path, content)
    return path


def has_sha256(content: bytes, sha256: str, part: Callable[[bytes], bytes] | None = None) -> bool:
    if hashlib.sha256(content).hexdigest() == sha256:
        return True
    return part is not None and has_sha256(part(content), sha256)
