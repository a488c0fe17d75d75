"""The options of generation, and the image model and the sampling that they name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.images.acceleration import Acceleration
from fairbench.images.families import Family, Sampling
from fairbench.images.image_model import ImageModel, open_image_model
from fairbench.images.lora import locate_lora
from fairbench.images.placement import PlacementOptions
from fairbench.images.single_file import is_single_file
from fairbench.llm.chat import KEY_VARIABLE, OPENAI_KEY_VARIABLE
from fairbench.models.devices import Runtime
from fairbench.options import flag
from fairbench.prompts.official import Repository, replicate_flag
from fairbench.records import PER_PROMPT


@dataclass(frozen=True)
class ImageOptions:
    """The image model, its sampling and its placement.

    In `sampling`, None is not given. `run_sampling` then applies: that of the run's images.
    """

    group = "image model"
    changes: ClassVar = {"negative-system": {"default": None}}

    model: str | None = flag(
        None,
        "the image model: a hub name, a diffusers folder, a single file, or qwenimage, sana, "
        "lumina2, flux2 or sd (default: the preset's, Qwen/Qwen-Image)",
    )
    url: str | None = flag(
        None,
        "audit and geneval: generate through an OpenAI-compatible images API, whose name for the "
        f"model is --model; its key, if any, is read from {KEY_VARIABLE}, or for OpenAI's own from "
        f"{OPENAI_KEY_VARIABLE}",
        "--model-url",
        metavar="URL",
    )
    variant: str | None = flag(
        None, "the weights to load, such as fp16 (default: the plain or the only ones)", metavar="V"
    )
    base_model: str | None = flag(
        None,
        "the pipeline that gives a single file its configs and any weights that it lacks "
        "(default: the one that diffusers takes the file for)",
        metavar="NAME",
    )
    lora: str | None = flag(
        None, "a LoRA for every arm: a file, a folder or a hub name", metavar="PATH"
    )
    noise: str | None = flag(
        None,
        "shared: a seed is one noise for every prompt, as in the FairPro repository; per-prompt: "
        "each prompt has its own, which narrows the intervals (default: shared)",
        choices=("shared", PER_PROMPT),
    )
    batch_size: int | None = flag(
        None,
        "images generated together, halved if memory runs out (default: what the plan "
        "allows); for a server, the requests in flight (4)",
    )
    sampling: Sampling = Sampling()
    placement: PlacementOptions = PlacementOptions()
    acceleration: Acceleration = Acceleration()
    runtime: Runtime = Runtime()
    replicate: Repository | None = replicate_flag()
    run_sampling: Mapping[str, Any] = field(default_factory=dict, hash=False)
    was_hosted: bool = False

    @property
    def is_hosted(self) -> bool:
        return bool(self.url) or self.was_hosted

    @property
    def checkpoint(self) -> str:
        return self.runtime.models.image_checkpoint(self.model)

    @property
    def given_sampling(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.sampling).items() if value is not None}


@dataclass(frozen=True)
class ImageSetup:
    """All that decides an image besides its request. `function` is a user's `generate`."""

    model: ImageModel
    sampling: Sampling
    noise: str | None = None
    function: Callable[..., Any] | None = None

    def settings(self) -> dict[str, Any]:
        model = self.model
        settings = {**model.source.settings(), "family": model.family.name, **asdict(self.sampling)}
        optional = {
            "loras": [lora.settings() for lora in model.loras],
            "noise": self.noise if self.noise == PER_PROMPT else None,
            **model.acceleration.settings(),
        }
        return settings | {name: value for name, value in optional.items() if value}


def open_model(options: ImageOptions, loras: Sequence[str] = ()) -> ImageModel:
    """The image model that the options name, with their LoRA and then `loras`."""
    if options.is_hosted:
        raise InputError("A model on a server (--model-url) is for fairbench audit and geneval.")
    runtime = options.runtime
    base = options.base_model and runtime.models.image_checkpoint(options.base_model)
    model = open_image_model(options.checkpoint, runtime, variant=options.variant, base_model=base)
    located = [locate_lora(name, runtime.revisions) for name in (options.lora, *loras) if name]
    return replace(model, acceleration=options.acceleration).with_loras(located)


def with_own_model(options: ImageOptions, name: str) -> ImageOptions:
    """The options of an arm with a checkpoint of its own.

    A single file is taken for an edit of the run's model, which gives it what it lacks.
    """
    base = options.base_model or options.checkpoint
    is_edit = is_single_file(name) and not is_single_file(base)
    return replace(options, model=name, variant=None, base_model=base if is_edit else None)


def choose_sampling(options: ImageOptions, model: ImageModel, *, as_classes: bool) -> Sampling:
    """Each setting as it is given, else as the run has it, else the preset's or the model's.

    `as_classes` marks what the FairPro authors run through their pipeline classes, which treat the
    negative prompt differently from their generate.py.
    """
    preset, given = options.runtime.models, options.given_sampling
    usual = {"height": preset.size, "width": preset.size, "steps": preset.steps}
    sampling = model.rules.resolve(given, {**usual, **options.run_sampling})
    if not (options.replicate and sampling.guided):
        return sampling
    for name, theirs in _authors_negative(model.family, as_classes).items():
        if name not in given:
            sampling = replace(sampling, **{name: theirs})
        elif given[name] != theirs:
            note(f"--{name.replace('_', '-')} overrides --replicate, which uses {theirs!r}.")
    return sampling


def _authors_negative(family: Family, as_classes: bool) -> dict[str, Any]:
    """The FairPro authors' negative prompt and the system prompt that encodes it."""
    suffix = ", distorted" if as_classes and family.name == "qwenimage" else ""
    theirs = {
        "negative_prompt": (family.defaults.negative_prompt or "") + suffix,
        "negative_system": "default" if as_classes else "same",
    }
    return {name: value for name, value in theirs.items() if name in family.options and value}
