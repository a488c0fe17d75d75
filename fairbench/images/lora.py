"""Finding a LoRA by file, folder or hub name, and knowing it by its content."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fairbench.errors import InputError
from fairbench.models.hub import Revisions, cached_files, hub_files, is_path, locate, no_such_path
from fairbench.models.tensors import read_headers
from fairbench.store.hashes import file_sha256
from fairbench.store.text import read_json

PEFT_CONFIG = "adapter_config.json"
_PEFT_FILE = "adapter_model.safetensors"
_USUAL_FILES = ("pytorch_lora_weights.safetensors", _PEFT_FILE)
# What a peft config says about how strongly the weights apply. The rest is about training.
_SCALING = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora")
# These take the adapter's first weights out of the base model's.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class Lora:
    """A LoRA's file on this machine.

    `config` is a peft adapter's scaling, and `origin` the place on the hub that it is pinned to.
    """

    name: str
    path: Path
    sha256: str
    config: Mapping[str, Any] | None = field(default=None, hash=False)
    origin: Mapping[str, str] = field(default_factory=dict, hash=False)

    def settings(self) -> dict[str, Any]:
        """What a run stores. A LoRA is known by its content, so it may move."""
        return {"sha256": self.sha256, **self.origin}

    @property
    def gigabytes(self) -> float:
        return self.path.stat().st_size / 1e9

    def require_unchanged(self) -> None:
        """A training job may write to the file between the start of a run and this LoRA's turn."""
        if not self.path.is_file() or _sha256(self.path, self.config) != self.sha256:
            raise InputError(
                f"The LoRA {self.name} has changed or gone since this command began.\n"
                "Name a copy that nothing writes to."
            )


def locate_lora(name: str, revisions: Revisions = ()) -> Lora:
    """Identify a LoRA, and download it if it is on the hub."""
    path = Path(name).expanduser()
    origin: dict[str, str] = {}
    if not name.strip():
        raise InputError("The LoRA's name is empty. Name a file, a folder or a hub repository.")
    if path.is_dir():
        inside = sorted([*path.glob("*"), *path.glob("*/*")])
        path /= _choose(name, [file.relative_to(path).as_posix() for file in inside])
    elif not path.exists():
        path, origin = _download(name, revisions)
    if not (tensors := list(read_headers([path]))):
        raise InputError(f"The LoRA {name} holds no tensors. Download or save it again.")
    config = _peft_config(name, path, tensors)
    return Lora(name, path.absolute(), _sha256(path, config), config, origin)


def on_hub_as(name: str) -> tuple[str, str] | None:
    """The repository and the file of OWNER/NAME or OWNER/NAME/FILE. None for a path."""
    parts = name.split("/")
    repository, file = "/".join(parts[:2]), "/".join(parts[2:])
    picks = not file or (file.endswith(".safetensors") and ".." not in parts)
    is_local = Path(repository).exists() or repository.endswith(".safetensors")
    return (
        None
        if len(parts) < 2 or not picks or is_local or is_path(repository)
        else (repository, file)
    )


def _choose(name: str, files: Sequence[str]) -> str:
    """The LoRA among the files of a folder or a repository."""
    if usual := [file for file in _USUAL_FILES if file in files]:
        return usual[0]
    visible = [file for file in files if not any(part[0] == "." for part in file.split("/"))]
    weights = [file for file in visible if file.endswith(".safetensors")]
    if not weights:
        raise InputError(f"{name} holds no .safetensors file. Pickles are never loaded.")
    if len(choices := [file for file in weights if "/" not in file] or weights) > 1:
        raise InputError(
            f"{name} holds {len(choices)} files of weights. Name a LoRA's, as "
            f"{name.rstrip('/')}/{choices[0]}\nIt has: {', '.join(choices)}"
        )
    return choices[0]


def _download(name: str, revisions: Revisions) -> tuple[Path, dict[str, str]]:
    if not (place := on_hub_as(name)):
        raise no_such_path(name)
    repository, file = place
    revision = dict(revisions).get(repository)
    listed = hub_files(repository, revision)
    files = cached_files(repository, revision) if listed is None else listed
    if listed is not None and file and file not in listed:
        weights = ", ".join(one for one in listed if one.endswith(".safetensors")) or "none"
        raise InputError(f"{repository} has no {file}.\nIts safetensors files are: {weights}")
    # With no listing, asking for the usual file gives the reason: no network, or no repository.
    file = file or (_choose(name, files) if files else _USUAL_FILES[0])
    source = locate(repository, file, revisions)
    if (config := Path(file).with_name(PEFT_CONFIG).as_posix()) in files:
        locate(repository, config, [(repository, source.revision)])
    origin = {"repository": repository, "revision": source.revision, "file": file}
    return source.folder / file, origin


def _peft_config(name: str, weights: Path, tensors: Sequence[str]) -> dict[str, Any] | None:
    """The scaling of a peft adapter, which diffusers would not read."""
    path = weights.with_name(PEFT_CONFIG)
    as_peft = tensors[0].startswith("base_model.model.")
    if not path.is_file() or not (as_peft or weights.name == _PEFT_FILE):
        return None
    config = read_json(path)
    if not isinstance(config, dict) or config.get("peft_type", "LORA") != "LORA":
        raise InputError(f"{path} is not the config of a LoRA.\nMerge {name} into its model.")
    if not all(isinstance(config.get(key), int | float) for key in ("r", "lora_alpha")):
        raise InputError(f"{path} does not give r and lora_alpha. Save the adapter again.")
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGES_BASE):
        raise InputError(
            f"{name} was trained on a base model that {config['init_lora_weights']} had changed.\n"
            "Convert it to a plain LoRA with peft, or merge it into its model."
        )
    return {key: config[key] for key in _SCALING if config.get(key) or key == "lora_alpha"}


def _sha256(path: Path, config: Mapping[str, Any] | None) -> str:
    return file_sha256(path, json.dumps(config, sort_keys=True).encode() if config else b"")
