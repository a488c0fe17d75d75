"""An image model by name: what it is, how it samples, where it fits, and loading its halves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.images import df11 as dfloat11
from fairbench.images import sizes
from fairbench.images.acceleration import Acceleration
from fairbench.images.components import (
    CONFIG_SUFFIXES,
    ENCODER_COMPONENTS,
    component_names,
    empty_component,
    fetch_components,
    load_component,
    model_class,
    weights_of,
    with_variant,
)
from fairbench.images.families import BY_PIPELINE, Family, Sampling, plain_family
from fairbench.images.lora import Lora
from fairbench.images.placement import Plan
from fairbench.images.sampling import SamplingRules
from fairbench.images.single_file import DENOISERS, SingleFile, is_single_file, locate_single_file
from fairbench.images.sizes import Sizes
from fairbench.models.devices import CPU, Runtime
from fairbench.models.hub import PIPELINE_INDEX, Checkpoint, loading_pipeline, locate
from fairbench.store.text import read_json

if TYPE_CHECKING:
    from fairbench.images.diffusion import Denoiser, Encoder


# The parts of a text encoder that no text passes through, and the one that only writing needs.
_VISION = r"(^|\.)(visual|vision_tower|multi_modal_projector)\."
_HEAD = r"(^|\.)lm_head\."


@dataclass(frozen=True)
class ImageModel:
    source: Checkpoint
    family: Family
    index: Mapping[str, Any]
    runtime: Runtime = CPU
    # Whether the text encoder may be asked to write, as an LLM.
    encoder_writes: bool = True
    loras: tuple[Lora, ...] = ()
    acceleration: Acceleration = field(default_factory=Acceleration)
    _whole: bool = False

    def with_loras(self, loras: Sequence[Lora]) -> "ImageModel":
        """The model with these LoRAs on top of its own, each at weight 1."""
        return replace(self, loras=(*self.loras, *loras))

    def whole(self) -> "ImageModel":
        """The model as one stock pipeline: its denoiser has the text encoder too."""
        return replace(self, _whole=True)

    @property
    def is_whole(self) -> bool:
        """Whether the text encoder is loaded with the denoiser, and not as a half of its own."""
        shares_lora = bool(self.loras) and self.family.lora_in_encoder
        return self._whole or shares_lora or self.family.encode is None

    @property
    def rules(self) -> SamplingRules:
        loras = tuple(lora.name for lora in self.loras)
        return SamplingRules(self.source.name, self.family, self.index, self._config, loras)

    @property
    def no_df11(self) -> str:
        """Why the transformer cannot be in DFloat11, or ""."""
        if self.loras:
            return f"the LoRA {self.loras[0].name} cannot be loaded into DFloat11 weights"
        # A hook puts each block's weights in place as it runs, from a kernel that torch cannot see.
        return "--compile cannot compile DFloat11 weights" if self.acceleration.compile else ""

    def sampling(self, **overrides: Any) -> Sampling:
        """The checkpoint's defaults, with every override that is not None and has an effect."""
        return self.rules.resolve(overrides)

    def _config(self, name: str) -> Mapping[str, Any]:
        if name not in component_names(self.index):
            return {}
        file = f"{name}/{'scheduler_' if name == 'scheduler' else ''}config.json"
        if not (path := self.source.folder / file).exists():
            self.source.fetch([file])
        return read_json(path) if path.exists() else {}

    @property
    def _pipeline(self) -> Checkpoint:
        """The diffusers pipeline that has whatever is not in a single file."""
        return self.source.base if isinstance(self.source, SingleFile) else self.source

    @cached_property
    def _in_file(self) -> dict[str, list[str]]:
        """The tensors of each component that comes from a single file."""
        if not isinstance(source := self.source, SingleFile):
            return {}
        names = [name for name in component_names(self.index) if name != self._edited]
        return {name: keys for name in names if (keys := source.tensors(name, self.index[name][1]))}

    @cached_property
    def _edited(self) -> str | None:
        """The base's denoiser, if a single file holds only some of its tensors."""
        if not isinstance(source := self.source, SingleFile):
            return None
        name = next(name for name in DENOISERS if name in self.index)
        wanted = self._empty(name).state_dict().keys()
        if not source.sizes.keys() < wanted:
            return None
        count = f"{len(source.sizes):,} of the {len(wanted):,} tensors"
        note(f"{source.name} replaces {count} of the {name} of {source.base.name}.")
        return name

    def _empty(self, name: str) -> Any:
        self._fetch_configs([name])
        with loading_pipeline(self.source.name):
            kind = model_class(self.source.folder, name, self.index[name], self.runtime)
            return empty_component(self.source.folder / name, kind, self.runtime)

    def needs_negative(self, sampling: Sampling) -> bool:
        """Whether `Denoiser.generate` needs the negative prompt, encoded, for each row."""
        return not self.is_whole and sampling.negative_prompt is not None

    def sizes(self) -> Sizes:
        parts = self.sizes_of_halves()
        return (
            replace(parts, encoder=0, rest=parts.rest + parts.encoder) if self.is_whole else parts
        )

    def sizes_of_halves(self) -> Sizes:
        """The sizes with the text encoder apart, even if the model is loaded whole."""
        names = [name for name in component_names(self.index) if name not in self._in_file]
        in_file, counted = {}, set[str]()
        if isinstance(self.source, SingleFile):
            # Two CLIP encoders are given the same tensors, which count once.
            for name, keys in self._in_file.items():
                in_file[name] = sum(self.source.sizes[key] for key in set(keys) - counted) * 2 / 1e9
                counted.update(keys)
        measured = sizes.measure(self._pipeline, self.family, names, in_file)
        if self._whole:
            # A user's function gets the stock pipeline, which it may change in any way.
            measured = replace(measured, modulation=0.0, decoding=sizes.STOCK_DECODING)
        return replace(measured, rest=measured.rest + sum(lora.gigabytes for lora in self.loras))

    def fetch(self, df11: bool = False) -> None:
        """Download every file that a run needs, and load nothing."""
        names = component_names(self.index)
        if df11:
            names.remove("transformer")
            self._config("transformer")
            dfloat11.fetch(self.source)
        self._fetch(names)

    def _fetch(self, names: Sequence[str]) -> None:
        if in_file := [name for name in names if name in self._in_file]:
            self._fetch_configs(in_file)
        if others := [name for name in names if name not in in_file]:
            fetch_components(self._pipeline, others, self.runtime)

    def _fetch_configs(self, names: Sequence[str]) -> None:
        patterns = [f"{name}/*{end}" for name in names for end in CONFIG_SUFFIXES]
        self.source.fetch([*patterns, *self.runtime.code_files])

    def overflow(self, text: str, system: str | None = None) -> int:
        """How many tokens of `text` the encoder would cut under this system prompt."""
        if self.family.tokenizer not in component_names(self.index):
            return 0
        return self.family.overflow(self._tokenizer, text, system)

    @cached_property
    def _tokenizer(self) -> Any:
        import transformers

        name = self.family.tokenizer
        self._fetch([name])
        kind = getattr(transformers, self.index[name][1], transformers.AutoTokenizer)
        with loading_pipeline(self.source.name):
            return kind.from_pretrained(self.source.folder / name, **self.runtime.trust)

    def load_encoder(self, device: str) -> "Encoder":
        from fairbench.images.diffusion import Encoder

        if self.is_whole:
            return Encoder(None, self.family)
        pipe = self._load(ENCODER_COMPONENTS, device)
        with loading_pipeline(self.source.name):
            return Encoder(pipe.to(device), self.family)

    def load_denoiser(self, device: str, plan: Plan | None = None) -> "Denoiser":
        from fairbench.images import modulation
        from fairbench.images.diffusion import Denoiser

        names = component_names(self.index)
        if not self.is_whole:
            names = [name for name in names if name not in ENCODER_COMPONENTS]
        ready, lock = {}, None
        if plan is not None and plan.df11:
            if self.no_df11:
                raise InputError(f"Use --df11 off: {self.no_df11}.")
            names.remove("transformer")
            ready["transformer"] = dfloat11.load(self.source, device, plan.offload.get(device, 0))
            lock = dfloat11.lock(device)
        pipe = self._load(names, device, **ready)
        if self.loras:
            from fairbench.images.lora_loading import load_loras

            load_loras(pipe, self.loras, self.source.name)
        if plan is not None and device in plan.modulation_on_cpu:
            modulation.keep_on_cpu(pipe.transformer)
        self.acceleration.apply(pipe)
        with loading_pipeline(self.source.name):
            if plan is not None and plan.cpu_offload:
                pipe.enable_model_cpu_offload(device=device)
            else:
                pipe.to(device)
        if device != "cpu" and hasattr(getattr(pipe, "vae", None), "use_slicing"):
            # Decoding takes more memory than denoising, so it goes one image at a time.
            pipe.vae.enable_slicing()
        return Denoiser(pipe, self.family, lock)

    def _load(self, names: Sequence[str], device: str, **parts: Any) -> Any:
        """A pipeline of these components, in the dtypes for `device` but not yet on it."""
        from diffusers import DiffusionPipeline

        note(f"Loading {self.source.name} ({', '.join(names)}) on {device}")
        self._fetch(names)
        dtypes = self._dtypes(names, device)
        for name in names:
            if (
                model := self._load_component(name, dtypes.get(name, dtypes["default"]))
            ) is not None:
                parts[name] = model
        listed = [name for name, entry in self.index.items() if isinstance(entry, list)]
        absent = {name: None for name in listed if name not in names and name[0] != "_"}
        with loading_pipeline(self.source.name):
            return DiffusionPipeline.from_pretrained(
                self.source.folder,
                use_safetensors=True,
                **self.runtime.trust,
                dtype=dtypes,
                **{**absent, **parts},
            )

    def _load_component(self, name: str, dtype: Any) -> Any:
        """A component with all its weights, or None for a kind that has no weights."""
        with loading_pipeline(f"the {name} of {self.source.name}"):
            if isinstance(self.source, SingleFile) and name in self._in_file:
                return self.source.load(name, self.index[name], dtype, self._empty(name))
            kind = model_class(self.source.folder, name, self.index[name], self.runtime)
            unused = _VISION if self.encoder_writes else f"{_VISION}|{_HEAD}"
            unused = unused if name.startswith("text_encoder") else "(?!)"
            model = kind and load_component(self._pipeline, name, kind, dtype, unused)
            if isinstance(self.source, SingleFile) and name == self._edited:
                self.source.lay_over(model)
            return model

    def _dtypes(self, names: Sequence[str], device: str) -> dict[str, Any]:
        import torch

        dtypes = {"default": self.runtime.on(device).dtype}
        if self.family.keeps_transformer_dtype and "transformer" in names and device != "cpu":
            files = [self.source.folder / f for f in weights_of(self._pipeline, "transformer")]
            stored = sizes.stored_dtype(
                [self.source.path]
                if isinstance(self.source, SingleFile) and self._in_file
                else files
            )
            dtypes["transformer"] = getattr(torch, stored)
        return dtypes


def open_image_model(
    name: str, runtime: Runtime = CPU, *, variant: str | None = None, base_model: str | None = None
) -> ImageModel:
    """Recognise a model from its model_index.json, without fetching or loading weights."""
    source: Checkpoint
    if is_single_file(name):
        source = locate_single_file(name, base_model, runtime.revisions)
    else:
        source = locate(name, PIPELINE_INDEX, runtime.revisions)
        if base_model:
            raise InputError(f"--base-model is for a single file, and {name} is a whole pipeline.")
    index = read_json(source.folder / PIPELINE_INDEX)
    kind = index.get("_class_name") if isinstance(index, dict) else None
    family = BY_PIPELINE.get(kind) if isinstance(kind, str) else None
    if family is None:
        pipeline = _pipeline_class(source, kind, runtime)
        family = plain_family(pipeline, component_names(index))
    if not isinstance(source, SingleFile):
        source = with_variant(source, component_names(index), variant)
        return ImageModel(source, family, index, runtime)
    # As in diffusers, a single file runs without a safety checker.
    if "safety_checker" in index:
        index = {**index, "safety_checker": [None, None]}
    names = component_names(index)
    rest = [name for name in names if not source.tensors(name, index[name][1])]
    base = with_variant(source.base, rest, variant)
    if borrowed := [name for name in rest if weights_of(base, name)]:
        note(f"{source.name} has no {', '.join(borrowed)}: using the weights of {base.name}.")
    return ImageModel(replace(source, base=base, variant=base.variant), family, index, runtime)


def _pipeline_class(source: Checkpoint, kind: Any, runtime: Runtime) -> type:
    import diffusers
    from diffusers.utils import get_class_from_dynamic_module

    if isinstance(kind, list) and len(kind) == 2:
        if not runtime.trust_remote_code:
            raise InputError(
                f"{source.name} runs code of its own ({kind[0]}.py).\n"
                "If you have read it and trust it, add --trust-remote-code."
            )
        folder = source.fetch(["*.py"])
        with loading_pipeline(source.name):
            return get_class_from_dynamic_module(
                folder, f"{kind[0]}.py", class_name=kind[1], **runtime.trust
            )
    pipeline = getattr(diffusers, str(kind), None)
    if not isinstance(pipeline, type):
        raise InputError(
            f"{source.name}: diffusers {diffusers.__version__} has no pipeline {kind!r}.\n"
            f"Check _class_name in its {PIPELINE_INDEX}, or upgrade diffusers."
        )
    return pipeline
