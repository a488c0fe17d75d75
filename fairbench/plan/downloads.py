"""The models that a plan downloads, and fetching them. Sizes are in GB.

For the presets' own models, listing them needs neither torch nor a network.
"""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from huggingface_hub import constants

from fairbench import hosted_generation
from fairbench.console import note
from fairbench.errors import InputError
from fairbench.images.df11 import PUBLISHED
from fairbench.images.families import FAMILIES, Family, Sampling
from fairbench.images.image_model import ImageModel, open_image_model
from fairbench.images.lora import on_hub_as
from fairbench.images.options import open_model
from fairbench.images.sizes import KNOWN, Sizes
from fairbench.llm.sizes import KNOWN_CHATS
from fairbench.methods.own import Method
from fairbench.methods.registry import open_arms, require_system_prompt, separate_llm
from fairbench.methods.requests import Arms
from fairbench.models.hub import fetching, is_path, no_such_path
from fairbench.models.sentences import SentenceEncoder
from fairbench.plan.audit_plan import AuditPlan
from fairbench.presets import MINIATURE, SIGLIP
from fairbench.setups import open_setups
from fairbench.store.text import read_json

# The family of each preset's image model, and the width of its text encoder's states.
_KNOWN_ENCODERS = {
    "Qwen/Qwen-Image": ("qwenimage", 3584),
    "Efficient-Large-Model/Sana_Sprint_0.6B_1024px_diffusers": ("sana_sprint", 2304),
}
_CLIP_REPOSITORIES = {
    "ViT-L-14-quickgelu/openai": "timm/vit_large_patch14_clip_224.openai",
    "ViT-B-32-quickgelu/openai": "timm/vit_base_patch32_clip_224.openai",
    SIGLIP: SIGLIP,
}
_GIGABYTES = {
    "timm/vit_large_patch14_clip_224.openai": 1.7,
    "timm/vit_base_patch32_clip_224.openai": 0.6,
    SIGLIP: 0.8,
    "Qwen/Qwen3-VL-8B-Instruct": 17.5,
    "Qwen/Qwen3-VL-2B-Instruct": 4.3,
    "facebook/detr-resnet-50": 0.2,
    "facebook/mask2former-swin-small-coco-instance": 0.3,
    "sentence-transformers/all-MiniLM-L6-v2": 0.1,
    **KNOWN_CHATS,
}


@dataclass(frozen=True)
class Download:
    """A repository on the hub. `gigabytes` is None if the hub could not be asked."""

    name: str
    gigabytes: float | None
    cached: float

    @property
    def left(self) -> float:
        return self.gigabytes - self.cached if self.gigabytes else 0.0


@dataclass(frozen=True)
class PlannedModels:
    """The models of each stage of a plan. Only `fetch` downloads weights."""

    plan: AuditPlan

    @property
    def name(self) -> str:
        return self.plan.image.checkpoint

    @cached_property
    def _model(self) -> ImageModel:
        """Without its LoRA, which opening would download."""
        return open_model(replace(self.plan.image, lora=None))

    @property
    def family(self) -> Family:
        if self.plan.image.is_hosted:
            return hosted_generation.FAMILY
        known = _KNOWN_ENCODERS.get(self.name)
        return FAMILIES[known[0]] if known else self._model.family

    @cached_property
    def sizes(self) -> Sizes:
        sizes, image = KNOWN.get(self.name) or self._model.sizes(), self.plan.image
        # DFloat11 weights take no LoRA, and cannot be compiled.
        return replace(sizes, df11=None) if image.lora or image.acceleration.compile else sizes

    @cached_property
    def image_size(self) -> Sampling:
        image = self.plan.image
        chosen, usual = {**image.run_sampling, **image.given_sampling}, image.runtime.models.size
        height, width = chosen.get("height", usual), chosen.get("width", usual)
        if not (height or width):
            own = (
                self.family.defaults
                if self.name in KNOWN or image.is_hosted
                else self._model.sampling()
            )
            height, width = own.height, own.width
        return Sampling(height or width, width or height)

    @property
    def encoder_width(self) -> int:
        """The width of the text encoder's states, or 0 if the family stores none."""
        if self.name in _KNOWN_ENCODERS or self.family.encode is None:
            return _KNOWN_ENCODERS.get(self.name, ("", 0))[1]
        name = "text_encoder/config.json"
        config = read_json(self._model.source.fetch([name]) / name)
        return (config.get("text_config") or config).get("hidden_size", 0)

    def require_system_prompt(self) -> None:
        ordinary = {n: spec for n, spec in self.plan.methods.items() if not spec.has_own_pipeline}
        require_system_prompt(ordinary, self.family.default_system, self.name)

    def open_arms(self) -> Arms:
        """Building the methods reads their files, and may download the FairPro authors'."""
        self.require_system_prompt()
        plan = self.plan
        return open_arms(
            plan.options.arms, plan.writers, plan.scheme, self.family, device="cpu", task=plan.task
        )

    def downloads(self, df11: bool) -> list[Download]:
        return _distinct([*self.of_images(df11), *self.of_prompts(), *self.of_judging()])

    def of_prompts(self) -> list[Download]:
        arms, names = self.plan.options.arms, [self._embedder]
        if any(spec.uses_llm for spec in self.plan.writers.values()) and not arms.llm.url:
            names.insert(0, separate_llm(arms.llm, self.family))
        return _distinct(map(_model_download, filter(None, names)))

    def of_images(self, df11: bool) -> list[Download]:
        if self.plan.image.is_hosted:
            return []
        rows = _pipeline_downloads(self.name, self.sizes, df11)
        for own in self._own_pipelines:
            name = self._checkpoint(own)
            try:
                sizes = KNOWN.get(name) or (
                    open_image_model(name).sizes() if own.model else self.sizes
                )
            except InputError:
                rows += [] if is_local(name) else [_download(name, None)]
            else:
                rows += _pipeline_downloads(name, sizes, df11 and not own.lora)
        # One repository may be needed both with and without its transformer.
        rows = [max((r for r in rows if r.name == row.name), key=lambda r: r.left) for row in rows]
        loras = (self.plan.image.lora, *(own.lora for own in self._own_pipelines))
        return _distinct([*rows, *(_lora_download(os.fspath(name)) for name in loras if name)])

    def of_judging(self) -> list[Download]:
        others, clips = self.plan.judging.models()
        return _distinct(map(_model_download, filter(None, [*others, *map(_repository, clips)])))

    def fetch(self, df11: bool) -> None:
        """Download every file that the audit reads.

        No server is contacted, since it may only be up once the job runs. The image model comes
        last, so that a wrong name among the others is found before its long download.
        """
        plan, chat = self.plan, self.open_arms().chat
        note("Fetching the models that score the images.")
        plan.judging.on("cpu").fetch(plan.run)
        if self._embedder:
            SentenceEncoder(self._embedder, plan.options.runtime.revisions).fetch()
        if chat and not chat.options.url:
            note(f"Fetching {chat.options.model}.")
            chat.fetch()
        setups = open_setups(plan.image, plan.methods, plan.task)
        for own in self._own_pipelines:
            note(f"Fetching the pipeline of {own.name}.")
            setups.own[own.name].model.fetch(
                df11 and not own.lora and self._checkpoint(own) in PUBLISHED
            )
        note(f"Fetching {self.name}.")
        setups.usual.model.fetch(df11)

    @property
    def _own_pipelines(self) -> list[Method]:
        return [
            spec.own for spec in self.plan.methods.values() if spec.own and spec.has_own_pipeline
        ]

    def _checkpoint(self, own: Method) -> str:
        return self.plan.image.runtime.models.image_checkpoint(os.fspath(own.model or self.name))

    @property
    def _embedder(self) -> str | None:
        options = self.plan.options.arms.faircot
        is_used = "faircot" in self.plan.writers and options.select == "embedding"
        return options.embedder if is_used else None


def _distinct(rows: Iterable[Download | None]) -> list[Download]:
    return list({row.name: row for row in rows if row}.values())


def _pipeline_downloads(model: str, sizes: Sizes, compressed: bool) -> list[Download]:
    if compressed and model in PUBLISHED:
        return [
            _download(model, sizes.download - sizes.transformer),
            _download(PUBLISHED[model], sizes.df11),
        ]
    return [_download(model, sizes.download)] if sizes.download else []


def is_at_hand(name: str) -> bool:
    """Whether a model or a LoRA can be opened without a download."""
    place = on_hub_as(name)
    return place is None or is_cached(*place)


def _lora_download(name: str) -> Download | None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    if not (place := on_hub_as(name)):
        return None
    repository, file = place
    if is_cached(repository, file):
        return Download(name, size := round(_cached(repository), 1), size)
    if not file:
        return _download(repository, _on_hub(repository))
    try:
        with fetching(name):
            size = (get_hf_file_metadata(hf_hub_url(repository, file)).size or 0) / 1e9
    except InputError:
        return Download(name, None, 0.0)
    return Download(name, round(size, 1), 0.0)


def _model_download(name: str) -> Download | None:
    """The download of a transformers model. None for a folder or a miniature."""
    if is_local(name):
        return None
    if is_path(name):
        raise no_such_path(name)
    return _download(name, _GIGABYTES.get(name) or _on_hub(name))


def _repository(clip: str) -> str:
    if is_local(clip) or clip in _CLIP_REPOSITORIES:
        return _CLIP_REPOSITORIES.get(clip, clip)
    from fairbench.models.clip import clip_repository

    return clip_repository(clip)


def is_local(name: str) -> bool:
    return name.startswith(MINIATURE) or Path(name).expanduser().exists()


def is_cached(name: str, file: str = "") -> bool:
    """Whether the cache has this file of a repository or, if none is named, any of its weights."""
    return any(_snapshots(name).glob(f"*/{glob.escape(file) or '**/*.safetensors'}"))


def _download(name: str, size: float | None) -> Download:
    if size is None:
        return Download(name, None, round(_cached(name), 1))
    return Download(name, round(size, 1), round(min(size, _cached(name)), 1))


def _on_hub(name: str) -> float | None:
    """The size of one copy of the weights: some repositories hold them in several formats."""
    from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_url

    copies = Counter[str]()
    try:
        with fetching(name):
            for file in HfApi().model_info(name, files_metadata=True).siblings or ():
                if match := re.fullmatch(r"(\w+)[^/]*\.safetensors", file.rfilename):
                    # Some mirrors list no sizes.
                    size = file.size or get_hf_file_metadata(hf_hub_url(name, match[0])).size
                    copies[match[1]] += size or 0
    except InputError:
        return None
    return max(copies.values()) / 1e9 if copies else None


def _snapshots(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}" / "snapshots"


def _cached(name: str) -> float:
    files = {path.resolve() for path in _snapshots(name).rglob("*") if path.is_file()}
    return sum(path.stat().st_size for path in files) / 1e9
