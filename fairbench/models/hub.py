"""Finding a model by hub name, folder or miniature, pinning it, and loading its parts."""

import re
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatch
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from fairbench.errors import InputError, first_line
from fairbench.models import miniatures
from fairbench.models.devices import Runtime, is_out_of_memory
from fairbench.presets import MINIATURE
from fairbench.store.files import digest
from fairbench.store.hashes import cached_hashes
from fairbench.store.migration import CONTENT_HASH, format_1_revision
from fairbench.store.text import read_json

PIPELINE_INDEX = "model_index.json"
# Pairs of a model's name and a revision of it that stored work was made with.
Revisions = Collection[tuple[str, str]]

# The files of a local model that loading it can read.
_LOADED = (".safetensors", ".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
_VOCABULARY = re.compile(r"^(tokenizer|tekken)\.json$|vocab|\.(model|tiktoken)$")
_LISTING_SECONDS = 20
_CLIP_TYPES = ("clip", "siglip", "siglip2")


@dataclass(frozen=True)
class Checkpoint:
    """A model's files at one revision, on the hub or in a local folder.

    `folder` holds at least the file that `locate` asked for; `fetch` downloads the others.
    """

    name: str
    revision: str
    folder: Path
    on_hub: bool
    variant: str | None = None
    # Only where the revision is not this hash itself.
    content_hash: str | None = None

    @cached_property
    def files(self) -> list[str]:
        """The paths, one folder deep, on the hub or, where it is out of reach, on this machine."""
        listed = hub_files(self.name, self.revision) if self.on_hub else None
        here = (path for path in sorted(self.folder.glob("*/*")) if path.exists())
        return listed or [path.relative_to(self.folder).as_posix() for path in here]

    @property
    def miniature(self) -> bool:
        return (self.folder / miniatures.MARKER).exists()

    @property
    def is_clip(self) -> bool:
        """Whether this transformers model is a CLIP, a SigLIP or a SigLIP 2."""
        config = read_json(self.folder / "config.json")
        return isinstance(config, dict) and config.get("model_type") in _CLIP_TYPES

    def settings(self) -> dict[str, Any]:
        """What a run stores. A folder is known by its content, so it may move."""
        settings = {"model": self.name, "revision": self.revision, "miniature": self.miniature}
        optional = {"variant": self.variant, CONTENT_HASH: self.content_hash}
        return settings | {name: value for name, value in optional.items() if value}

    def fetch(self, patterns: Sequence[str], ignore: Sequence[str] = ()) -> Path:
        """Download the matching files, or without a network require them to be in the cache."""
        if not self.on_hub:
            return self.folder
        from huggingface_hub import snapshot_download

        download = partial(
            snapshot_download,
            self.name,
            revision=self.revision,
            allow_patterns=list(patterns),
            ignore_patterns=list(ignore),
        )
        with fetching(self.name):
            try:
                folder = Path(download())
            except Exception:
                if hub_files(self.name, self.revision) is not None:
                    raise
                # Some clients ask the hub for a listing even when every file is in the cache.
                folder = Path(download(local_files_only=True))
        # The client hands out whatever an older client left in the cache, complete or not.
        lacking = next(_lacking(folder, patterns, ignore), None)
        if lacking and hub_files(self.name, self.revision) is None:
            raise _incomplete(self.name, lacking)
        return folder


def hub_files(name: str, revision: str | None) -> list[str] | None:
    """The files of a repository, or None if the hub does not say."""
    from huggingface_hub import HfApi

    try:
        info = HfApi().model_info(name, revision=revision, timeout=_LISTING_SECONDS)
    except Exception:  # The client's errors share no base class across its versions.
        return None
    return [file.rfilename for file in info.siblings or ()]


def cached_files(name: str, revision: str | None) -> list[str]:
    """The files of a repository that are in the cache."""
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, revision=revision, local_files_only=True))
    except Exception as error:  # New clients refuse a snapshot that is not whole, and name it.
        if not (partial_folder := getattr(error, "snapshot_path", None)):
            return []
        folder = Path(partial_folder)
    paths = sorted(folder.rglob("*"))
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _lacking(folder: Path, patterns: Sequence[str], ignore: Sequence[str]) -> Iterator[str]:
    """The files that were asked for and are absent, as far as the files that are there show."""

    def wanted(path: Path) -> bool:
        name = path.relative_to(folder).as_posix()
        return any(fnmatch(name, p) for p in patterns) and not any(fnmatch(name, p) for p in ignore)

    for parent in sorted({Path(pattern).parent for pattern in patterns}):
        part = folder / parent
        names = [path.name for path in part.glob("*") if path.exists()]
        asked = [Path(pattern).name for pattern in patterns if Path(pattern).parent == parent]
        weights = [pattern for pattern in asked if pattern.endswith(".safetensors")]
        has_weights = any(name.endswith(".safetensors") and wanted(part / name) for name in names)
        if not names or (weights and "config.json" in names and not has_weights):
            yield (parent / (weights if names else asked)[0]).as_posix()
        if "config.json" in asked and "config.json" not in names:
            yield (parent / "config.json").as_posix()
        for index in filter(wanted, part.glob("*.safetensors.index*.json")):
            for shard in sorted(set(read_json(index).get("weight_map", {}).values())):
                if wanted(part / shard) and shard not in names:
                    yield (parent / shard).as_posix()
        # Without its vocabulary, transformers builds a tokenizer that knows no word.
        needs_vocabulary = "tokenizer_config.json" in names and wanted(part / "tokenizer.json")
        if needs_vocabulary and not any(map(_VOCABULARY.search, names)):
            yield (parent / "tokenizer.json").as_posix()


def _incomplete(name: str, lacking: str) -> InputError:
    return InputError(
        f"Cannot fetch the model {name}: the hub is out of reach, and the cache lacks {lacking}.\n"
        "Where there is a network, download it first: fairbench doctor --download"
    )


def locate(name: str, index: str = "config.json", revisions: Revisions = ()) -> Checkpoint:
    """Identify a model, downloading only its `index` file.

    A hub model among `revisions` keeps its weights when the hub moves on, and needs no network.
    """
    folder = Path(name).expanduser()
    if name.startswith(MINIATURE):
        folder = miniatures.folder(name.removeprefix(MINIATURE))
    elif folder.exists():
        if not (folder / index).is_file():
            inside = sorted([*folder.glob(f"*/{index}"), *folder.glob(f"snapshots/*/{index}")])
            example = f", such as {inside[0].parent}" if inside else "."
            raise InputError(f"{name} is not a folder with a {index}.\nName a whole model{example}")
        name = folder.resolve().name
    elif is_path(name):
        raise no_such_path(name)
    else:
        with fetching(name):
            path = _download_index(name, index, dict(revisions).get(name))
        snapshot = path.parents[len(Path(index).parts) - 1]
        return Checkpoint(name, snapshot.name, snapshot, on_hub=True)
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    visible = [p for p in paths if not any(x.startswith(".") for x in p.relative_to(folder).parts)]
    revision, content = identify(name, folder, visible, revisions)
    return Checkpoint(name, revision, folder, on_hub=False, content_hash=content)


def identify(
    name: str, root: Path, paths: Sequence[Path], revisions: Revisions
) -> tuple[str, str | None]:
    """The revision and the `content_hash` of a local model: a hash of its whole files."""
    names = [path.relative_to(root).as_posix() for path in paths if path.suffix in _LOADED]
    content = f"sha256-{digest(cached_hashes(root, names))}"
    stored = [revision for model, revision in revisions if model == name]
    earlier = None if content in stored else format_1_revision(root, paths, stored)
    return (earlier, content) if earlier else (content, None)


def is_on_hub(revision: str | None) -> bool:
    """Whether a stored revision is a commit, and not a hash of local files."""
    return bool(revision) and "-" not in str(revision)


def is_path(name: str) -> bool:
    """Whether a name cannot be a hub repository's."""
    endings = (".safetensors", ".gguf", ".ckpt", ".bin", ".pt", ".pth")
    is_file = name.lower().endswith(endings) and "/" not in name
    return is_file or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)


def no_such_path(name: str) -> InputError:
    path = Path(name).expanduser()
    near = get_close_matches(path.name, [other.name for other in path.parent.glob("*")], 1)
    hint = f"Did you mean {path.parent / near[0]}?" if near else "A hub name is OWNER/NAME."
    return InputError(f"There is no file or folder {name}.\n{hint}")


def _download_index(name: str, index: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    revision = revision if is_on_hub(revision) else None
    try:
        return Path(hf_hub_download(name, index, revision=revision))
    except Exception as error:
        # The client falls back on its cache for some network faults only: not for a proxy's.
        cached = try_to_load_from_cache(name, index, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        files = hub_files(name, revision)
        # The cache also remembers that the hub had no such file.
        if (files is not None and index not in files) or cached is not None:
            raise InputError(f"{name} has no {index}.\nName a whole model of that kind.") from error
        if files is None and "/" in name and Path(name).parent.is_dir():
            raise no_such_path(name) from error
        raise


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """Turn whatever the hub's client raises into a two-line error."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The client's errors share no base class across its versions.
        if hasattr(error, "snapshot_path"):  # IncompleteSnapshotError, which only new clients have.
            raise _incomplete(name, "some of its files") from error
        is_refused = getattr(getattr(error, "response", None), "status_code", 0) in (401, 403, 404)
        suspects = "the name" if is_refused else "the name, the network and the disk"
        raise InputError(
            f"Cannot fetch the model {name}: {first_line(error)}\n"
            f"Check {suspects}, log in if it is gated (hf auth login), "
            "or name a local folder."
        ) from error


class MissingWeights(ValueError):
    """A checkpoint lacks tensors, which transformers would fill at random and only log."""

    def __init__(self, keys: Sequence[str]) -> None:
        super().__init__(f"its weights lack {keys[0]}")
        self.keys = keys


def load_transformers(
    folder: Path,
    runtime: Runtime,
    classes: Callable[[Any], Sequence[Any]],
    *,
    unused: str = "(?!)",
    **options: Any,
) -> list[Any]:
    """Load a transformers model in fp32, unless `options` say otherwise, and its processors.

    `classes` gets the model's config and gives the classes to load, the model's first. `unused`
    matches the names of the tensors that the checkpoint may lack.
    """
    import torch
    import transformers

    # Its reports on SigLIP's token ids and DETR's spare tensors read like errors, and are not.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        kind, *others = classes(transformers.AutoConfig.from_pretrained(folder, **runtime.trust))
        processors = [other.from_pretrained(folder, **runtime.trust) for other in others]
        options = {"dtype": torch.float32, **runtime.trust, **options}
        model, report = kind.from_pretrained(
            folder, use_safetensors=True, use_kernels=False, output_loading_info=True, **options
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := sorted(key for key in report["missing_keys"] if not re.search(unused, key)):
        raise MissingWeights(missing)
    return [(model if "device_map" in options else model.to(runtime.device)).eval(), *processors]


@contextmanager
def loading(name: str, hint: str) -> Iterator[None]:
    """Turn what a damaged or unsuitable checkpoint raises into a two-line error."""
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, RuntimeError, TypeError, ValueError, SafetensorError) as error:
        raise InputError(f"Cannot load {name}: {first_line(error)}\n{hint}") from error


# While they load a model, the libraries change torch's global state.
_LOADING = threading.RLock()


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Load one model at a time, without the libraries' bars and logs."""
    from diffusers.utils import logging as diffusers_logging
    from transformers.utils import logging as transformers_logging

    with _LOADING:
        libraries = (diffusers_logging, transformers_logging)
        shown = [library for library in libraries if library.is_progress_bar_enabled()]
        for library in shown:
            library.disable_progress_bar()
        levels = {library: library.get_verbosity() for library in libraries}
        for library in libraries:
            library.set_verbosity_error()
        try:
            yield
        finally:
            for library in shown:
                library.enable_progress_bar()
            for library, level in levels.items():
                library.set_verbosity(level)


@contextmanager
def loading_pipeline(name: str) -> Iterator[None]:
    """Load a model quietly, and explain a damaged one."""
    from safetensors import SafetensorError

    with quiet_loading():
        try:
            yield
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            hint = (
                "Free the device's memory, then see: fairbench doctor"
                if is_out_of_memory(error)
                else "It must be a complete diffusers pipeline with safetensors weights; "
                "code of its own needs --trust-remote-code."
            )
            raise InputError(f"Cannot load {name}: {first_line(error)}\n{hint}") from error
