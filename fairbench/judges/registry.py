"""The registry of judges, and the options that choose one."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from fairbench.errors import InputError
from fairbench.judges.clip import ClipJudge
from fairbench.judges.judge import Judge, JudgeContext
from fairbench.judges.vlm import VlmJudge
from fairbench.models.devices import Runtime
from fairbench.options import flag
from fairbench.presets import MINIATURE, SIGLIP

# Any other value of --judge is the folder of a trained judge.
JUDGES: dict[str, Callable[[JudgeContext], Judge]] = {
    "clip": ClipJudge,
    "vlm": VlmJudge,
}

PEOPLE = ("whole", "main", "each")
# Part of ENTIGEN's protocol, as its class texts are.
_ENTIGEN_CLIP = "ViT-B-32-quickgelu/openai"
DETECTOR = "facebook/detr-resnet-50"
BACKBONE = SIGLIP


@dataclass(frozen=True)
class JudgeOptions:
    """Which judge labels the images, and how."""

    group = "judge"
    prefix = "judge-"

    judge: str = flag(
        "clip",
        "zero-shot CLIP or SigLIP, a vision-language model, or train-judge's folder "
        "(default: clip)",
        "--judge",
        metavar=f"{{{','.join(JUDGES)},DIR}}",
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
    runtime: Runtime = Runtime()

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
        return self.judge if self.judge in JUDGES else "trained"

    @property
    def needs_gpu(self) -> bool:
        """Only the preset's own VLM is too large to start on a CPU unasked."""
        chosen = self.model or self.runtime.device
        return self.kind == "vlm" and self.runtime.models.needs_gpu and not chosen

    def model_name(self, scheme: str) -> str:
        if self.kind == "trained":
            return self.judge
        if self.model or self.kind != "clip":
            return self.model or (self.runtime.models.vlm if self.kind == "vlm" else self.judge)
        is_entigen = scheme == "entigen" and not self.runtime.models.clip.startswith(MINIATURE)
        return _ENTIGEN_CLIP if is_entigen else self.runtime.models.clip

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
