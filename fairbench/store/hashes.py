"""The SHA-256 of files, each read again only if its size or its times have changed."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG

from fairbench.console import note
from fairbench.store.files import cache_folder, digest, write_atomic

# A file that is written again within one tick of the file system's clock keeps its times.
_TICK_NS = 20_000_000
_SLOW_BYTES = 5e9


def file_sha256(path: Path, start: bytes = b"") -> str:
    hashed = hashlib.sha256(start)
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            hashed.update(block)
    return hashed.hexdigest()


def _read_whole(paths: Sequence[Path]) -> list[str]:
    if (size := sum(path.stat().st_size for path in paths)) > _SLOW_BYTES:
        note(f"Hashing {size / 1e9:.0f} GB of weights, which is done once.")
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(file_sha256, paths))


def cached_hashes(
    root: Path,
    names: Iterable[str],
    read: Callable[[Sequence[Path]], Iterable[str]] = _read_whole,
    *,
    afresh: bool = False,
) -> dict[str, str]:
    """The hash of each named file that is there. `read` gives "" for one that cannot be read.

    As in git's index, a cache has each file's size and times beside its hash.
    """
    cache = cache_folder() / "hashes" / f"{digest(str(root.resolve()))}.json"
    known: dict[str, list[str]] = {}
    with suppress(OSError, ValueError, TypeError):
        known = dict(json.loads(cache.read_bytes()))
    stamps, recent, start = {}, set(), f"{root}{os.sep}"
    for name in names:
        with suppress(OSError, ValueError):
            if S_ISREG((stat := os.stat(start + name)).st_mode):  # noqa: PTH116
                stamps[name] = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
                if abs(time.time_ns() - stat.st_ctime_ns) < _TICK_NS:
                    recent.add(name)
    if left := [n for n, stamp in stamps.items() if afresh or known.get(n, [""])[0] != stamp]:
        for name, sha256 in zip(left, read([root / name for name in left]), strict=True):
            known[name] = ["" if name in recent else stamps[name], sha256]
        with suppress(OSError):
            write_atomic(cache, json.dumps(known))
    return {name: known[name][1] for name in stamps if known[name][1]}
