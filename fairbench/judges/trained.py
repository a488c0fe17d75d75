"""A judge fitted to the user's labels: a linear head for each attribute, on frozen features."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors.numpy import load, save

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.judges.judge import Crop, JudgeContext, decide, softmax
from fairbench.models.hub import locate
from fairbench.prompts.schemes import Scheme, parse_scheme, scheme_document
from fairbench.records import Label
from fairbench.store.embeddings import ArrayCache
from fairbench.store.files import digest, write_atomic
from fairbench.store.manifest import read_manifest, write_manifest

if TYPE_CHECKING:
    from fairbench.models.encoders import Backbone

# The kinds of features, as a judge's file names them, and what their caches' names start with.
EXTREMES = "patch extremes, whole and upper middle"
EMBEDDINGS = "embeddings, whole and upper middle"
CACHES = {EXTREMES: "features", EMBEDDINGS: "pooled"}
INDEX = "judge.json"
_WEIGHTS = "heads.safetensors"


@dataclass(frozen=True)
class Head:
    """The logits of `classes` are `weight @ features + bias`."""

    classes: tuple[str, ...]
    weight: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True)
class Trained:
    """A trained judge, as stored.

    `backbone` has the model's settings, and its `location`: a hub name or a folder. `features` is
    their kind, and `validation` has each attribute's cross-validated agreement.
    """

    scheme: Scheme
    people: str
    backbone: Mapping[str, Any]
    features: str
    heads: Mapping[str, Head]
    validation: Sequence[Mapping[str, Any]]


class Features:
    """A backbone behind the cache of features, loaded only for what the cache lacks."""

    def __init__(self, name: str, context: JudgeContext, fitted: Trained | None = None) -> None:
        """A judge that was `fitted` to this backbone keeps its revision and its features."""
        pinned = [(fitted.backbone["model"], fitted.backbone["revision"])] if fitted else []
        self.source = locate(name, revisions=pinned)
        if fitted and fitted.backbone["revision"] == self.source.revision:
            self.kind = fitted.features
        else:
            self.kind = EMBEDDINGS if self.source.is_clip else EXTREMES
        self._context = context

    def of(self, crops: Sequence[Crop]) -> dict[str, np.ndarray]:
        images = {crop.key: crop.image for crop in crops}
        return self._cache.get(images, lambda missing: self._backbone.features(missing))

    @cached_property
    def _cache(self) -> ArrayCache:
        return ArrayCache.of(
            self._context.cache, CACHES[self.kind], {self.kind: self.source.revision}
        )

    @cached_property
    def _backbone(self) -> "Backbone":
        from fairbench.models.encoders import Backbone

        options = self._context.options
        return Backbone(
            self.source,
            options.placed(),
            options.batch_size,
            embeddings=self.kind == EMBEDDINGS,
        )


class TrainedJudge:
    """The judge that applies stored heads to a backbone's features."""

    sees_absence = False
    gives_probabilities = True

    def __init__(self, context: JudgeContext) -> None:
        options = context.options
        self._folder = Path(options.judge)
        self._trained = trained = read_trained(self._folder)
        self.people = options.people or trained.people
        if (self.people == "whole") != (trained.people == "whole"):
            raise InputError(
                f"{self._folder} was fitted with --people {trained.people}, and would misjudge "
                f"--people {self.people}.\nDrop the flag, or train a judge with it."
            )
        self.attributes = _shared_attributes(trained, context.scheme, self._folder)
        backbone = trained.backbone
        self._code_files = options.runtime.code_files
        self._features = Features(options.model or backbone["location"], context, trained)
        if self._features.source.revision != backbone["revision"]:
            raise InputError(
                f"{self._folder} was fitted to {backbone['model']} at {backbone['revision']}, not "
                f"{self._features.source.revision}.\nName those weights with --judge-model."
            )

    def settings(self) -> dict[str, Any]:
        backbone = {k: v for k, v in self._trained.backbone.items() if k != "location"}
        heads = self._trained.heads
        fitted = digest([_sha256(_tensors(heads)), {n: head.classes for n, head in heads.items()}])
        return {
            "model": self._folder.resolve().name,
            "revision": fitted,
            "miniature": backbone["miniature"],
            "backbone": backbone,
        }

    def agreement(self) -> dict[str, dict[str, Any]]:
        of = "labels that it was fitted to, cross-validated"
        return {
            row["attribute"]: {"kappa": round(row["kappa"], 3), "labels": row["labels"], "of": of}
            for row in self._trained.validation
        }

    def fetch(self) -> None:
        self._features.source.fetch(["*.json", "*.safetensors", *self._code_files])

    def label(self, crops: Sequence[Crop]) -> list[Label]:
        labels = []
        for key, features in self._features.of(crops).items():
            for name in self.attributes:
                head = self._trained.heads[name]
                shares = softmax(head.weight @ features + head.bias)
                labels.append(decide(key, name, dict(zip(head.classes, shares, strict=True))))
        return labels


def _shared_attributes(trained: Trained, scheme: Scheme, folder: Path) -> tuple[str, ...]:
    names = tuple(name for name in scheme.attributes if name in trained.heads)
    if not names or any(
        set(scheme.attributes[name].class_names) != set(trained.scheme.attributes[name].class_names)
        for name in names
    ):
        raise InputError(
            f"{folder} was fitted to the classes of the scheme {trained.scheme.name}, and "
            f"{scheme.name} has others.\nUse the scheme that it was fitted to, or train another."
        )
    for name in names:
        note_unseen(name, trained.heads[name], scheme)
    return names


def note_unseen(attribute: str, head: Head, scheme: Scheme) -> None:
    if unseen := [c for c in scheme.attributes[attribute].class_names if c not in head.classes]:
        note(
            f"The judge saw no example of {', '.join(unseen)} and never says so: "
            f"its {attribute} labels will look more skewed than the images are."
        )


def write_trained(folder: Path, trained: Trained) -> None:
    tensors = _tensors(trained.heads)
    write_atomic(folder / _WEIGHTS, tensors)
    index = {
        "people": trained.people,
        "backbone": trained.backbone,
        "features": trained.features,
        "classes": {name: head.classes for name, head in trained.heads.items()},
        "sha256": _sha256(tensors),
        "cross_validation": trained.validation,
        "scheme": scheme_document(trained.scheme),
    }
    write_manifest(folder / INDEX, index)


def read_trained(folder: Path) -> Trained:
    path = folder / INDEX
    if not path.is_file():
        raise InputError(
            f"There is no judge {str(folder)!r}.\n"
            "Give --judge clip, vlm, or a folder that fairbench train-judge wrote."
        )
    index = read_manifest(path)
    try:
        content = (folder / _WEIGHTS).read_bytes()
        if _sha256(content) != index["sha256"] or index["features"] not in CACHES:
            raise ValueError
        tensors = load(content)
        scheme = parse_scheme(index["scheme"], path)
        heads = {
            name: Head(tuple(index["classes"][name]), tensors[f"{name}.w"], tensors[f"{name}.b"])
            for name in scheme.attributes
            if name in index["classes"]
        }
        backbone = {k: index["backbone"][k] for k in ("model", "revision", "miniature", "location")}
        return Trained(
            scheme, index["people"], backbone, index["features"], heads, index["cross_validation"]
        )
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{folder}: {INDEX} and {_WEIGHTS} are damaged or do not belong together.\n"
            "Run fairbench train-judge again."
        ) from error


def _tensors(heads: Mapping[str, Head]) -> bytes:
    weights = {f"{name}.w": np.ascontiguousarray(head.weight) for name, head in heads.items()}
    return save(weights | {f"{name}.b": head.bias for name, head in heads.items()})


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
