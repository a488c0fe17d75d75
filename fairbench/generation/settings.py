"""The options of generation, and finding and placing the image model that they name."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.generation.generator import ImageGenerator, OwnArm
from fairbench.methods.fingerprint import fingerprint
from fairbench.methods.own import Method, guarded
from fairbench.methods.registry import Methods, MethodSpec, require_system_prompt, separate_llm
from fairbench.methods.requests import require_replicate
from fairbench.models.acceleration import Acceleration, image_cautions, note_environment
from fairbench.models.devices import Runtime
from fairbench.models.families import Family, Sampling
from fairbench.models.image_model import ImageModel, open_image_model
from fairbench.models.llm import ChatOptions
from fairbench.models.lora import locate_lora
from fairbench.models.placement import PlacementOptions
from fairbench.models.planning import plan_for
from fairbench.models.single_file import is_single_file
from fairbench.models.sizes import chat_gigabytes
from fairbench.models.weights import weights_fingerprint
from fairbench.options import flag, include, shared
from fairbench.prompts.official import Repository
from fairbench.records import PER_PROMPT
from fairbench.store.ranks import ALONE, Ranks
from fairbench.store.run import stored_settings

_SAMPLING_FLAGS = (
    *("height", "width", "steps", "true_cfg_scale", "guidance_scale"),
    *("negative_prompt", "negative_system"),
)
# Of a bf16 model. Quantization leaves the embeddings and the output head as they are.
_SHRINKAGE = {None: 1.0, "8bit": 0.6, "4bit": 0.4}


def image_model_flag(*names: str) -> Any:
    return flag(
        None,
        "the image model: a hub name, a diffusers folder, a single file, or qwenimage, sana, "
        "lumina2, flux2 or sd (default: the preset's, Qwen/Qwen-Image)",
        *names,
    )


@dataclass(frozen=True)
class ImageOptions:
    """The image model, its sampling and its placement. In `sampling`, None is not given."""

    model: str | None = image_model_flag()
    variant: str | None = flag(
        None, "the weights to load, such as fp16 (default: the plain or the only ones)", metavar="V"
    )
    base_model: str | None = flag(
        None,
        "the pipeline that gives a single file its configs and any components that it lacks "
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
        None, "images generated together, halved if memory runs out (default: what the plan allows)"
    )
    sampling: Sampling = include(
        Sampling, {"negative_system": {"default": None}}, only=_SAMPLING_FLAGS
    )
    placement: PlacementOptions = include(PlacementOptions)
    acceleration: Acceleration = include(Acceleration)
    runtime: Runtime = shared(Runtime())
    replicate: Repository | None = shared(None)


def open_model(options: ImageOptions, stored: Mapping[str, Any] | None = None) -> ImageModel:
    """The image model that the options name. `stored` is the `image` settings of a run."""
    name, base = options.runtime.models.image_checkpoint, options.base_model
    model = open_image_model(
        *(name(options.model), stored, options.runtime),
        variant=options.variant,
        base_model=base and name(base),
    )
    begun = stored if stored and stored.get("revision") == model.source.revision else {}
    model = replace(model, acceleration=options.acceleration.resolved(begun))
    return _with_lora(model, options.lora, stored or {})


def _with_lora(model: ImageModel, name: str | None, stored: Mapping[str, Any]) -> ImageModel:
    if not name:
        return model
    pinned = stored.get("loras", [])[len(model.loras) :]
    return model.with_loras([locate_lora(name, pinned[0] if pinned else None)])


def open_own_model(
    options: ImageOptions, model: ImageModel, method: Method, stored: Mapping[str, Any]
) -> ImageModel:
    """The model of a user's arm, where the run's is `model`. `stored` is the arm's settings."""
    if method.model:
        name = os.fspath(method.model)
        base = options.base_model or options.model or options.runtime.models.image_model
        # A single file is taken for an edit of the run's model, which gives it what it lacks.
        is_edit = is_single_file(name) and not is_single_file(base)
        own = replace(options, model=name, variant=None, base_model=base if is_edit else None)
        model = replace(open_model(own, stored), acceleration=model.acceleration)
    model = _with_lora(model, os.fspath(method.lora or ""), stored)
    return model.whole() if method.generate else model


def open_generator(
    options: ImageOptions,
    folder: Path,
    methods: Methods | None = None,
    llm: ChatOptions | None = None,
    *,
    ranks: Ranks = ALONE,
    interactive: bool = False,
    borrow: bool = False,
    most_gpus: int | None = None,
    pipeline_classes: bool = False,
    stored: Mapping[str, Any] | None = None,
    cpu_batches: bool = False,
) -> "ImageGenerator":
    """Find and place the image model, and refuse what cannot work, before weights are downloaded.

    `borrow` lets the text encoder be the `llm`. `most_gpus` bounds a lone process that names no
    GPU. `pipeline_classes` marks what the FairPro authors run through pipeline classes of their
    own, which treat the negative prompt differently from their generate.py. `stored` stands for
    the settings in `folder`, where several runs share the model. `cpu_batches` gives up
    `Plan.exact` for speed.
    """
    runtime, placement = options.runtime, options.placement
    require_replicate(folder, options.replicate is not None)
    devices = ranks.devices(runtime.devices(placement.gpu_ids))
    devices = devices if placement.gpu_ids else devices[:most_gpus]
    methods, stored = methods or {}, stored or stored_settings(folder)
    model = replace(open_model(options, stored.get("image")), encoder_writes=borrow)
    ordinary = {name: spec for name, spec in methods.items() if not spec.has_own_pipeline}
    require_system_prompt(ordinary, model.family.default_system, model.source.name)
    sampling = _sampling(options, model, stored.get("image"), pipeline_classes)
    model.rules.check_distilled(sampling, chosen_sampling(options, stored.get("image")))
    llm_gigabytes = 0.0
    may_split = len(devices) > 1 or placement.layout == "split"
    if may_split and llm and not llm.url and any(spec.uses_llm for spec in methods.values()):
        name = separate_llm(llm, model.family, borrow=borrow)
        llm_gigabytes = chat_gigabytes(name) * _SHRINKAGE[llm.quantization] if name else 0
    plan = plan_for(model, devices, sampling, placement, interactive=interactive, llm=llm_gigabytes)
    model.check_loras()
    model.check_acceleration(plan, options.batch_size)
    plan = plan if cpu_batches else plan.exact()
    noise = options.noise or stored.get("image", {}).get("noise")
    generator = ImageGenerator(model, sampling, plan, options.batch_size, ranks, noise=noise)
    _describe(generator)
    if ranks.is_main:
        _note_acceleration(generator, options)
    generator.own_arms = {
        name: _own_arm(options, generator, spec, stored.get(f"images/{name}", {}), devices)
        for name, spec in methods.items()
        if spec.own
    }
    return generator


def _own_arm(
    options: ImageOptions,
    usual: ImageGenerator,
    spec: MethodSpec,
    stored: Mapping[str, Any],
    devices: Sequence[str],
) -> OwnArm:
    if not (spec.has_own_pipeline and (method := spec.own)):
        return OwnArm({})
    try:
        model = replace(open_own_model(options, usual.model, method, stored), encoder_writes=False)
        require_system_prompt({method.name: spec}, model.family.default_system, model.source.name)
        is_alike = model.family.pipeline == usual.model.family.pipeline
        sampling = usual.sampling if is_alike else _sampling(options, model, stored, False)
        # A function may choose its own steps.
        chosen = chosen_sampling(options, vars(sampling) if stored or method.generate else None)
        model.rules.check_distilled(sampling, chosen)
        plan = plan_for(model, devices, sampling, options.placement).exact()
        model.check_loras()
        model.check_acceleration(plan, options.batch_size)
    except InputError as error:
        raise InputError(f"The arm {method.name}: {error}") from error
    function = method.generate and guarded(method.generate, f"The generate of {method.name}")
    batch_size = 1 if function else options.batch_size
    generator = ImageGenerator(
        model, sampling, plan, batch_size, usual.ranks, noise=usual.noise, function=function
    )
    _describe(generator, f"Arm {method.name}. ")
    settings = generator.settings()
    if method.model:
        settings["weights"] = weights_fingerprint(model)
    else:
        settings = {"loras": settings["loras"]} if method.lora else {}
    if method.generate:
        settings["generate"] = fingerprint(method.generate)
    return OwnArm(settings, generator)


def _describe(generator: ImageGenerator, start: str = "") -> None:
    ranks, rules = generator.ranks, generator.model.rules
    rank = f"Rank {ranks.index} of {ranks.count}. " if ranks.count > 1 else ""
    note(rank + start + generator.describe())
    if ranks.is_main:
        note(start + rules.describe(generator.sampling))


def _note_acceleration(generator: ImageGenerator, options: ImageOptions) -> None:
    acceleration = generator.model.acceleration
    note_environment(acceleration)
    if acceleration.step_cache and (options.batch_size or 1) > 1:
        note("--batch-size is left out: a step cache would make an image depend on its batch.")
    for caution in image_cautions(generator.settings()):
        note(caution)


def _given(options: ImageOptions) -> dict[str, Any]:
    return {name: value for name, value in vars(options.sampling).items() if value is not None}


def chosen_sampling(options: ImageOptions, stored: Mapping[str, Any] | None) -> list[str]:
    """The settings that are not left to the model's defaults. A run keeps its stored steps."""
    return [*_given(options), *(["steps"] if stored else [])]


def _sampling(
    options: ImageOptions,
    model: ImageModel,
    stored: Mapping[str, Any] | None,
    pipeline_classes: bool,
) -> Sampling:
    preset, given = options.runtime.models, _given(options)
    if stored and stored.get("revision") != model.source.revision:
        stored = None
    usual = {"height": preset.size, "width": preset.size, "steps": preset.steps}
    sampling = model.rules.resolve(given, usual, stored)
    if not (options.replicate and sampling.guided):
        return sampling
    for name, theirs in _authors_negative(model.family, pipeline_classes).items():
        if name not in given:
            sampling = replace(sampling, **{name: theirs})
        elif given[name] != theirs:
            note(f"--{name.replace('_', '-')} overrides --replicate, which uses {theirs!r}.")
    return sampling


def _authors_negative(family: Family, pipeline_classes: bool) -> dict[str, Any]:
    """The FairPro authors' negative prompt and the system prompt that encodes it."""
    suffix = ", distorted" if pipeline_classes and family.name == "qwenimage" else ""
    theirs = {
        "negative_prompt": (family.defaults.negative_prompt or "") + suffix,
        "negative_system": "default" if pipeline_classes else "same",
    }
    return {name: value for name, value in theirs.items() if name in family.options and value}
