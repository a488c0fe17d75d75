"""What every judge is: its options, and images and a scheme in, labels out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL.Image import Image

from fairbench.errors import InputError
from fairbench.models.devices import Runtime
from fairbench.options import flag, shared
from fairbench.presets import MINIATURE, SIGLIP
from fairbench.prompts.schemes import Scheme
from fairbench.records import Label
from fairbench.store.files import DATA, digest
from fairbench.store.images import DecodedImage
from fairbench.store.text import read_json

PEOPLE = ("whole", "main", "each")
_NAMED = ("clip", "vlm")
# Part of ENTIGEN's protocol, as its class texts are.
_ENTIGEN_CLIP = "ViT-B-32-quickgelu/openai"
DETECTOR = "facebook/detr-resnet-50"
BACKBONE = SIGLIP
# The edition of the judges' defaults. Work begun under an earlier one is finished under it.
DEFAULTS = 2
_FIRST_CLIPS = {"small": "ViT-B-32-quickgelu/openai"}
FIRST_BACKBONE = "facebook/dinov2-small"


@dataclass(frozen=True)
class JudgeOptions:
    """Which judge labels the images, and how.

    `defaults` is the edition of the defaults that fill in what is not given.
    """

    group = "judge"
    prefix = "judge-"

    judge: str = flag(
        "clip",
        "zero-shot CLIP or SigLIP, a vision-language model, or train-judge's folder "
        "(default: clip)",
        "--judge",
        metavar="{clip,vlm,DIR}",
    )
    model: str | None = flag(
        None,
        "clip: a CLIP or SigLIP by hub name, folder or open_clip's ARCHITECTURE/TAG; "
        "vlm: a hub name, a folder or the server's name for it; "
        "DIR: its backbone, if that has moved (default: the preset's)",
        metavar="NAME",
    )
    url: str | None = flag(None, "vlm: an OpenAI-compatible server, which gets the images")
    rotations: int | None = flag(
        None, "vlm: ask each question with its options in at most N orders (default: all rotations)"
    )
    people: str | None = flag(
        None,
        "look at the whole image, the main person or each person "
        "(default: whole, or what a trained judge was fitted to)",
        "--people",
        choices=PEOPLE,
    )
    detector: str = flag(
        DETECTOR,
        "the COCO detector that finds people (default: {shown})",
        "--people-detector",
        metavar="NAME",
    )
    batch_size: int = flag(32, "images judged together, or requests in flight (default: {shown})")
    alignment: bool = flag(
        False,
        "store CLIP embeddings for clip_t and image_similarity (the clip judge always does)",
        "--alignment",
    )
    alignment_model: str | None = flag(
        None,
        "the CLIP for --alignment (default: the preset's)",
        "--alignment-model",
        metavar="NAME",
    )
    runtime: Runtime = shared(Runtime())
    defaults: int = DEFAULTS

    def __post_init__(self) -> None:
        if self.people not in (None, *PEOPLE):
            raise InputError(f"--people {self.people}: choose one of {', '.join(PEOPLE)}.")
        if (self.url or self.rotations) and self.judge != "vlm":
            raise InputError("--judge-url and --judge-rotations are for --judge vlm.")
        if self.url and not self.model:
            raise InputError("--judge-url needs --judge-model, the model's name on that server.")
        if self.batch_size < 1 or (self.rotations is not None and self.rotations < 1):
            raise InputError("--judge-batch-size and --judge-rotations must be 1 or more.")

    @property
    def kind(self) -> str:
        return self.judge if self.judge in _NAMED else "trained"

    @property
    def preset_clip(self) -> str:
        first = _FIRST_CLIPS.get(self.runtime.preset) if self.defaults == 1 else None
        return first or self.runtime.models.clip

    @property
    def needs_gpu(self) -> bool:
        """Only the preset's own judges are too large to start on a CPU unasked."""
        chosen = self.model or self.runtime.device or self.kind == "trained"
        return self.runtime.models.needs_gpu and not chosen

    def model_name(self, scheme: str) -> str:
        if self.kind == "trained":
            return self.judge
        if self.model or self.kind == "vlm":
            return self.model or self.runtime.models.vlm
        is_entigen = scheme == "entigen" and not self.preset_clip.startswith(MINIATURE)
        return _ENTIGEN_CLIP if is_entigen else self.preset_clip

    def on(self, device: str) -> "JudgeOptions":
        return replace(self, runtime=self.runtime.on(device))

    def placed(self) -> Runtime:
        """Where the judge's models are loaded."""
        runtime = self.runtime.placed(small=True)
        if self.needs_gpu and not str(runtime.device).startswith("cuda"):
            raise InputError(
                f"No CUDA GPU was found, and the {runtime.preset} preset's judge is meant for one."
                "\nUse --preset small, or insist with --device cpu."
            )
        return runtime


@dataclass(frozen=True)
class Crop:
    """A whole image, or one person cut out of it. Views with one `key` have the same pixels."""

    key: str
    image: Image


def whole_images(files: Iterable[DecodedImage]) -> list[Crop]:
    """The images that show anything: neither blank nor unreadable."""
    return [Crop(file.key, file.image) for file in files if file.image and not file.blank]


@dataclass(frozen=True)
class JudgeContext:
    """What a judge is made from.

    `cache` is the embeddings/ folder. `stored` holds the settings of the table that is being
    resumed, if any, so that a hub model keeps its revision.
    """

    options: JudgeOptions
    scheme: Scheme
    cache: Path
    stored: Mapping[str, Any]


class Judge(Protocol):
    """Making one checks its options. Weights are loaded only when `label` needs them."""

    # The attributes of the scheme that it labels.
    attributes: tuple[str, ...]
    # What it looks at: "whole", "main" or "each".
    people: str
    # Whether it can say by itself that a whole image shows nobody. If not, a detector does.
    sees_absence: bool
    # False once it has had to parse an answer in words.
    gives_probabilities: bool

    def settings(self) -> dict[str, Any]:
        """All that decides its labels, with at least "model", "revision" and "miniature"."""
        ...

    def fetch(self) -> None:
        """Download the weights."""
        ...

    def label(self, crops: Sequence[Crop]) -> list[Label]:
        """A label for each view and attribute, whose `image` is the view's key."""
        ...


def measurements(settings: Mapping[str, Any], scheme: Scheme) -> dict[str, dict[str, Any]]:
    """What has been measured of each attribute, with a judge of these settings and these texts."""
    measured = {
        row["texts"]: row
        for judge in read_json(DATA / "judges.json")["judges"]
        if judge["settings"].items() <= settings.items()
        for row in judge["attributes"]
    }
    texts = {name: texts_digest(scheme, name) for name in scheme.attributes}
    return {name: measured[key] for name, key in texts.items() if key in measured}


def texts_digest(scheme: Scheme, name: str) -> str:
    """Of all that a judge reads about one attribute, so that a measurement stays with its texts."""
    attribute = scheme.attributes[name]
    shared = scheme.subject, scheme.templates, scheme.present, scheme.absent
    classes = [(c.phrases, c.wording) for c in attribute.classes]
    return digest([shared, attribute.question, attribute.unclear, attribute.pooling, classes])


def decide(key: str, attribute: str, probabilities: Mapping[str, float]) -> Label:
    """The likeliest outcome, which may be an abstention. A tie for first place is `unclear`."""
    first, second = sorted(probabilities, key=probabilities.__getitem__, reverse=True)[:2]
    label = "unclear" if probabilities[first] - probabilities[second] < 1e-9 else first
    rounded = {name: round(float(share), 4) for name, share in probabilities.items()}
    return Label(key, attribute, label, probabilities=rounded)


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def abstain(key: str, attributes: Iterable[str], reason: str) -> list[Label]:
    return [Label(key, attribute, reason) for attribute in attributes]
