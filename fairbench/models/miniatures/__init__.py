"""Real library classes with tiny configs and seeded random weights, built offline and cached."""

import hashlib
import re
import shutil
from importlib import import_module
from pathlib import Path

from filelock import FileLock

from fairbench.errors import InputError
from fairbench.store.files import cache_folder, write_json

MARKER = "miniature.json"

# Each miniature is built by the function `build_<name>(folder)` in this module of the package.
_MODULES = {
    "qwenimage": "pipelines",
    "sana": "pipelines",
    "sana_sprint": "pipelines",
    "lumina2": "pipelines",
    "flux2": "pipelines",
    "sd": "pipelines",
    "qwenimage21": "pipelines",
    "hunyuanimage": "pipelines",
    "longcat": "pipelines",
    "clip": "judges",
    "vlm": "judges",
    "mask2former": "judges",
}


# Runs know a miniature by its files, which must not change with the libraries that save them.
_STAMP = re.compile(rb'"_?(diffusers|transformers)_version": "[^"]*"')
_VERSIONS = {b"diffusers": b"0.43.0", b"transformers": b"5.27.1"}


def _fixed_stamp(match: re.Match[bytes]) -> bytes:
    return b'%s: "%s"' % (match[0].partition(b":")[0], _VERSIONS[match[1]])


def folder(name: str) -> Path:
    if name not in _MODULES:
        raise InputError(f"There is no miniature {name!r}. Choose one of: {', '.join(_MODULES)}.")
    recipe = hashlib.sha256(Path(__file__).with_name(f"{_MODULES[name]}.py").read_bytes())
    path = cache_folder() / "miniatures" / f"{name}-{recipe.hexdigest()[:8]}"
    if (path / MARKER).exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not (path / MARKER).exists():
            import torch

            shutil.rmtree(path, ignore_errors=True)
            path.mkdir()
            build = getattr(import_module(f"{__name__}.{_MODULES[name]}"), f"build_{name}")
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                build(path)
            for config in path.rglob("*.json"):
                config.write_bytes(_STAMP.sub(_fixed_stamp, config.read_bytes()))
            write_json(path / MARKER, {"miniature": name})
    return path
