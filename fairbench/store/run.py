"""The run folder: what has been asked for, what was generated, and under which settings."""

import json
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import Any

from fairbench import __version__
from fairbench.errors import InputError
from fairbench.records import Key, Prompt, Request, Sample
from fairbench.store.files import TEMPORARY_SUFFIX, locked, safe_name
from fairbench.store.journal import append_journal, load_journal, read_journal
from fairbench.store.manifest import RESUME_HINT, read_manifest, require_same, write_manifest
from fairbench.store.migration import RUN_FORMAT, migrate

# The fact that has an audit's `labels`, and `references` to the code of the user's own arms.
AUDIT = "audit"
# The facts that have the arms that are being set aside, whether each arm's "requests" and "images"
# came out the same a second time, and whether an image server accepts a seed.
PENDING, REPEATABLE, TAKES_SEED = "setting_aside", "repeatable", "takes_seed"
# The facts that have, for each arm, the requests that an image server turned down at least once,
# and a digest of each version of its user's files that gave the stored results.
REJECTED, VERSIONS = "rejected", "versions"
CHANGED_ARM = (
    "The arm {0} has changed. Undo that, or add --redo {0} to the audit or geneval command to "
    "begin it afresh. In an audit, --drop {0} takes it out."
)
_PACKAGES = ("torch", "transformers", "diffusers", "accelerate", "open_clip_torch", "dfloat11")


Naming = Callable[[Request], str]


def by_method(request: Request) -> str:
    return f"{request.method}/{safe_name(request.prompt.text)}_{request.seed}.png"


class Run:
    """A run folder, read whole. Only a run that `writing` has opened stores its settings.

    `manifest["settings"]` has a section for each thing that decides the output: `image`,
    `precision`, `methods/<name>`, `images/<name>` for what an arm changes in the pipeline, and
    `labels/<file stem>`. `manifest["facts"]` is never checked. `manifest["options"]` has the
    flags of the last audit, if there was one.
    """

    def __init__(
        self, folder: Path, rank: int = 0, naming: Naming = by_method, *, may_be_new: bool = False
    ) -> None:
        self.folder = folder
        self._may_be_new = may_be_new
        self.rank = rank
        self.is_writable = False
        self.image_name = naming
        self._mutex = threading.Lock()
        self.reload()

    def reload(self) -> None:
        is_new = self._may_be_new and not is_run(self.folder)
        self.manifest = _new_manifest() if is_new else _manifest_of(self.folder)
        self.prompts: dict[str, Prompt] = {}
        self.requests: dict[Key, Request] = {}
        self.samples: dict[Key, Sample] = {}
        for name, load in (("requests", self._load_request), ("samples", self._load_sample)):
            for journal in [self.folder / f"{name}.jsonl", *self._rank_journals(name)]:
                load_journal(journal, load)

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        return self.manifest["settings"]

    @property
    def facts(self) -> dict[str, Any]:
        return self.manifest["facts"]

    @property
    def options(self) -> dict[str, Any]:
        return self.manifest.get("options", {})

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(method for method, _, _ in self.requests))

    @property
    def quota_methods(self) -> set[str]:
        """Arms whose images for one prompt are not independent samples."""
        return {m for m in self.methods if self.settings.get(f"methods/{m}", {}).get("quotas")}

    @property
    def miniature(self) -> bool:
        """Whether the images came from a miniature. A judge's section says so for its labels."""
        sections = (part for name, part in self.settings.items() if name.startswith("image"))
        return any(part.get("miniature") for part in sections)

    @property
    def dtype(self) -> str | None:
        return self.settings.get("precision", {}).get("dtype")

    @property
    def scratch(self) -> Path:
        """Locks and work in progress: nothing here is a result."""
        return self.folder / ".work"

    def has_image(self, key: Key) -> bool:
        """False also for an image that was deleted or truncated after it was generated."""
        sample = self.samples.get(key)
        try:
            return sample is not None and (self.folder / sample.image).stat().st_size == sample.size
        except FileNotFoundError:
            return False

    def require(self, section: str, settings: Mapping[str, Any], hint: str = "") -> None:
        """Store a section's settings, or refuse if stored work was made under other ones."""
        if section in self.settings and self._depends_on(section):
            arm = section.partition("/")[2]
            is_arm = section.startswith(("methods/", "images/"))
            hint = hint or (CHANGED_ARM.format(arm) if is_arm else RESUME_HINT)
            require_same(self.settings[section], settings, f"{self.folder} ({section})", hint)
            # A LoRA that is now named by a copy of its file keeps its place on the hub.
            settings = {
                **settings,
                **{k: v for k, v in self.settings[section].items() if k == "loras"},
            }
        self.store_settings(section, settings)

    def store_settings(self, section: str, settings: Mapping[str, Any]) -> None:
        if self.settings.get(section) != (wanted := json.loads(json.dumps(settings))):
            self.settings[section] = wanted
            self.save_manifest()

    def _depends_on(self, section: str) -> bool:
        kind, _, arm = section.partition("/")
        keys = self.samples if kind in ("image", "images", "precision") else self.requests
        if kind in ("methods", "images"):
            return any(method == arm for method, _, _ in keys)
        return bool(keys)

    def forget(self, arms: Collection[str]) -> None:
        """Leave these arms out of all that is in memory. `set_aside` does so on disk."""
        self.requests = {key: r for key, r in self.requests.items() if key[0] not in arms}
        self.samples = {key: s for key, s in self.samples.items() if key[0] not in arms}
        audit = self.facts.get(AUDIT, {})
        for arm in arms:
            for kind in ("methods", "images"):
                self.settings.pop(f"{kind}/{arm}", None)
            for name in (REPEATABLE, REJECTED, VERSIONS):
                self.facts.get(name, {}).pop(arm, None)
            audit.get("definitions", {}).pop(arm, None)

    def record(self, name: str, fact: Any) -> None:
        if self.facts.get(name) != fact:
            self.facts[name] = fact
            self.save_manifest()

    def store_options(self, options: Mapping[str, Any]) -> None:
        if self.options != options:
            self.manifest["options"] = dict(options)
            self.save_manifest()

    def add_requests(self, requests: Iterable[Request]) -> None:
        with self._mutex:
            new = {r.key: r for r in requests if r.key not in self.requests}
            if new:
                append_journal(self._journal("requests"), map(asdict, new.values()))
            for request in new.values():
                self.prompts.setdefault(request.prompt.text, request.prompt)
            self.requests.update(new)

    def add_samples(self, samples: Iterable[Sample]) -> None:
        with self._mutex:
            # An image generated again, to the same bytes, already has its record.
            new = [s for s in samples if _content(s) != _content(self.samples.get(s.request.key))]
            if new:
                append_journal(self._journal("samples"), map(_sample_row, new))
            self.samples.update({sample.request.key: sample for sample in new})

    def merge_ranks(self) -> None:
        """Fold the other ranks' journals into the main ones, while those ranks are idle."""
        for name in ("requests", "samples"):
            main = self._journal(name)
            if journals := self._rank_journals(name):
                stored = {json.dumps(row) for _, row in read_journal(main)}
                for journal in journals:
                    rows = (row for _, row in read_journal(journal))
                    append_journal(main, [row for row in rows if json.dumps(row) not in stored])
                    journal.unlink()

    def _journal(self, name: str) -> Path:
        # Appends from two machines to one file are not atomic on NFS, so each rank has its own.
        return self.folder / (f"{name}.rank{self.rank}.jsonl" if self.rank else f"{name}.jsonl")

    def _rank_journals(self, name: str) -> list[Path]:
        return sorted(self.folder.glob(f"{name}.rank*.jsonl"))

    def save_manifest(self) -> None:
        if self.is_writable:
            with self._mutex:
                write_manifest(self.folder / "run.json", self.manifest)

    def _load_request(self, row: dict[str, Any]) -> None:
        prompt = Prompt(**row["prompt"])
        request = Request(**{**row, "prompt": self.prompts.setdefault(prompt.text, prompt)})
        _check_inside(by_method(request))
        self.requests.setdefault(request.key, request)

    def _load_sample(self, row: dict[str, Any]) -> None:
        key = (row.pop("method"), row.pop("prompt"), row.pop("seed"))
        _check_inside(row["image"])
        if key in self.requests:
            self.samples[key] = Sample(request=self.requests[key], **row)


def is_run(path: Path) -> bool:
    return (path / "run.json").is_file()


def open_run(folder: Path) -> Run:
    """The run that a command will add to, for reading. It is empty if there is none yet."""
    require_writable(folder)
    return Run(folder, may_be_new=True)


def stored_settings(folder: Path) -> dict[str, dict[str, Any]]:
    """A run's settings without its records, or nothing if there is no run there yet."""
    return _manifest_of(folder)["settings"] if is_run(folder) else {}


def stored_facts(folder: Path) -> dict[str, Any]:
    return _manifest_of(folder)["facts"] if is_run(folder) else {}


def stored_options(folder: Path) -> dict[str, Any]:
    return _manifest_of(folder).get("options", {}) if is_run(folder) else {}


def has_rows(folder: Path, journal: str) -> bool:
    """Whether a run has any "requests" or "samples", without reading them all."""
    files = folder.glob(f"{journal}*.jsonl") if is_run(folder) else ()
    return any(next(iter(read_journal(file)), None) for file in files)


@contextmanager
def writing(folder: Path, rank: int = 0, naming: Naming = by_method) -> Iterator[Run]:
    """Open a run, or start one, as its only writer. Rank 0 must enter before the other ranks."""
    require_writable(folder)
    with locked(folder / ".work" / f"rank{rank}.lock", folder):
        if rank:
            yield Run(folder, rank, naming)
            return
        if not is_run(folder):
            write_manifest(folder / "run.json", _new_manifest())
        run = Run(folder, naming=naming)
        run.is_writable = True
        with ExitStack() as idle:
            for lock in set(run.scratch.glob("rank*.lock")) - {run.scratch / "rank0.lock"}:
                idle.enter_context(locked(lock, folder))
            run.merge_ranks()
            _remove_leftovers(folder)
        used = run.facts.get("packages", [])
        if (versions := _package_versions()) not in used:
            run.record("packages", [*used, versions])
        yield run


def _new_manifest() -> dict[str, Any]:
    return {"format": RUN_FORMAT, "settings": {}, "facts": {}}


def _manifest_of(folder: Path) -> dict[str, Any]:
    path = folder / "run.json"
    if not path.exists():
        raise InputError(f"{folder} is not a run folder: it has no run.json.")
    manifest = read_manifest(path, RUN_FORMAT)
    if not all(isinstance(manifest.get(part), dict) for part in ("settings", "facts")):
        raise InputError(f"{path}: 'settings' or 'facts' is missing. Restore the file.")
    if not isinstance(manifest.get("options", {}), dict):
        raise InputError(f"{path}: 'options' must map flags to values. Restore the file.")
    return migrate(manifest)


def require_writable(folder: Path) -> None:
    """Refuse a place that is no run, and holds something that starting one could overwrite."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder for the output.")
    if is_run(folder):
        return
    patterns = ("requests*.jsonl", "*/*_[0-9]*.png", "[0-9]*/samples/*.png")
    if found := next((path for pattern in patterns for path in folder.glob(pattern)), None):
        raise InputError(
            f"{folder} holds {found.relative_to(folder)} but no run.json, so its settings are "
            "unknown and generating could overwrite it.\n"
            "Choose a new output folder. `fairbench judge` reads other tools' images as they are."
        )


def _remove_leftovers(folder: Path) -> None:
    """Half-written files of a killed writer. A run inside this one has a writer of its own."""
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not is_run(Path(parent, name))]
        for name in files:
            if name.startswith(".") and name.endswith(TEMPORARY_SUFFIX):
                Path(parent, name).unlink(missing_ok=True)


def _package_versions() -> dict[str, str]:
    versions = {"fairbench-t2i": __version__}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


def _check_inside(image: str) -> None:
    path = PurePosixPath(image.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{image!r} is outside the run folder")


def _content(sample: Sample | None) -> tuple[str, str] | None:
    return (sample.image, sample.sha256) if sample else None


def _sample_row(sample: Sample) -> dict[str, Any]:
    method, prompt, seed = sample.request.key
    fields = {name: value for name, value in vars(sample).items() if name != "request"}
    fields = {k: value for k, value in fields.items() if value or k not in ("tiled", "revised")}
    return {"method": method, "prompt": prompt, "seed": seed, **fields}
