"""The protocol of a judge: images and a scheme in, labels out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from PIL.Image import Image

from fairbench.prompts.schemes import Scheme
from fairbench.records import Label
from fairbench.stage import Stage, Worker
from fairbench.store.images import DecodedImage, decoded

if TYPE_CHECKING:
    from fairbench.judges.registry import JudgeOptions


@dataclass(frozen=True)
class Crop:
    """A whole image, or one person cut out of it. Crops with one `key` have the same pixels."""

    key: str
    image: Image


def whole_images(files: Iterable[DecodedImage]) -> list[Crop]:
    """The images that show anything: neither blank nor unreadable."""
    return [Crop(file.key, file.image) for file in files if file.image and not file.blank]


@dataclass(frozen=True)
class JudgeContext:
    """What a judge is made from. `cache` is the embeddings/ folder."""

    options: "JudgeOptions"
    scheme: Scheme
    cache: Path


class Judge(Protocol):
    """A model that labels the perceived attributes of images.

    Making one checks its options. Weights are loaded only when `label` needs them.
    """

    # The attributes of the scheme that it labels.
    attributes: tuple[str, ...]
    # What it looks at: "whole", "main" or "each".
    people: str
    # Whether it can say by itself that a whole image shows nobody. If not, a detector does.
    sees_absence: bool
    # False once it has had to take an answer with no probabilities.
    gives_probabilities: bool

    def settings(self) -> dict[str, Any]:
        """All that decides its labels, with at least "model", "revision" and "miniature"."""
        ...

    def fetch(self) -> None:
        """Download the weights."""
        ...

    def label(self, crops: Sequence[Crop]) -> list[Label]:
        """A label for each crop and attribute, whose `image` is the crop's key."""
        ...


def image_stage(
    title: str,
    batches: Sequence[Sequence[tuple[str, Path]]],
    load: Callable[[], AbstractContextManager[Sequence[Worker]]],
    marks: Path,
    subject: Callable[[DecodedImage], str] = lambda file: file.key,
) -> Stage[DecodedImage]:
    """A stage that looks at images, which `batches` list as (SHA-256, path)."""
    return Stage[DecodedImage](
        title=title,
        unit="image",
        batches=decoded(batches),
        total=sum(map(len, batches)),
        load=load,
        marks=marks,
        describe=lambda file: str(file.path),
        subject=subject,
    )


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
