"""Which judge to use, and how. Light to import."""

from dataclasses import dataclass, replace

from fairbench.errors import InputError
from fairbench.models.devices import pick_devices
from fairbench.presets import MINIATURE, SIGLIP, get_preset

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
