"""Real library classes with tiny configs and seeded random weights, built offline and cached."""

import hashlib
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
    "clip": "judges",
    "vlm": "judges",
    "mask2former": "judges",
}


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
            write_json(path / MARKER, {"miniature": name})
    return path
