"""What every judge is: its options, and images and a scheme in, labels out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL.Image import Image

from fairbench.errors import InputError
from fairbench.models.devices import pick_devices
from fairbench.presets import MINIATURE, SIGLIP, get_preset
from fairbench.prompts.schemes import Scheme
from fairbench.records import Label
from fairbench.store.files import DATA, digest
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
    """`judge` is "clip", "vlm" or the folder of a trained judge.

    A `model` of None is the preset's. A `people` of None is "whole", or whatever a trained judge
    was fitted to. `rotations` caps the orders in which a VLM sees a question's options.
    `alignment` stores CLIP embeddings under a judge that is not CLIP. `defaults` is the edition
    of the defaults that fill in the rest.
    """

    judge: str = "clip"
    model: str | None = None
    url: str | None = None
    rotations: int | None = None
    people: str | None = None
    detector: str = DETECTOR
    alignment: bool = False
    alignment_model: str | None = None
    batch_size: int = 32
    preset: str = "paper"
    device: str | None = None
    trust_remote_code: bool = False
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
        first = _FIRST_CLIPS.get(self.preset) if self.defaults == 1 else None
        return first or get_preset(self.preset).clip

    @property
    def needs_gpu(self) -> bool:
        """Only the preset's own judges are too large to start on a CPU unasked."""
        chosen = self.model or self.device or self.kind == "trained"
        return get_preset(self.preset).needs_gpu and not chosen

    def model_name(self, scheme: str) -> str:
        if self.kind == "trained":
            return self.judge
        if self.model or self.kind == "vlm":
            return self.model or get_preset(self.preset).vlm
        is_entigen = scheme == "entigen" and not self.preset_clip.startswith(MINIATURE)
        return _ENTIGEN_CLIP if is_entigen else self.preset_clip

    def pick_device(self) -> str:
        device = pick_devices(replace(get_preset(self.preset), needs_gpu=False), self.device)[0]
        if self.needs_gpu and not device.startswith("cuda"):
            raise InputError(
                f"No CUDA GPU was found, and the {self.preset} preset's judge is meant for one.\n"
                "Use --preset small, or insist with --device cpu."
            )
        return device


@dataclass(frozen=True)
class Crop:
    """A whole image, or one person cut out of it. Views with one `key` have the same pixels."""

    key: str
    image: Image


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
