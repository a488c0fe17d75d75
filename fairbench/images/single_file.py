"""Single-file checkpoints: a whole pipeline, a denoiser, or some of a denoiser's tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

from fairbench.console import note
from fairbench.errors import InputError, first_line
from fairbench.models.devices import is_out_of_memory
from fairbench.models.hub import PIPELINE_INDEX, Checkpoint, Revisions, identify, locate
from fairbench.models.tensors import NOT_WEIGHTS, read_headers, require_fit

DENOISERS = ("unet", "transformer")
# How the names of each part's tensors begin.
_DENOISER = "model.diffusion_model."
_VAE = ("first_stage_model.", "vae.")
_CLIP = ("cond_stage_model.", "conditioner.", "text_encoders.clip")
_T5 = ("text_encoders.t5xxl.",)


@dataclass(frozen=True, kw_only=True)
class SingleFile(Checkpoint):
    """A checkpoint in one file. `base` has its configs, and whatever weights it lacks."""

    path: Path
    base: Checkpoint

    def settings(self) -> dict[str, Any]:
        base = self.base.settings().items()
        known_by = {f"base_{k}": v for k, v in base if k not in ("miniature", "variant")}
        return {**super().settings(), **known_by}

    def fetch(self, patterns: Sequence[str], ignore: Sequence[str] = ()) -> Path:
        return self.base.fetch(patterns, ignore)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The number of values in each of the file's tensors."""
        return {key: prod(shape) for key, (_, shape) in read_headers([self.path]).items()}

    def tensors(self, name: str, class_name: str) -> list[str]:
        """The file's tensors that diffusers reads as this component of the base."""
        if name in DENOISERS:
            # Beside a denoiser under its prefix lie a trainer's averages and noise schedule.
            prefixed = [key for key in self.sizes if key.startswith(_DENOISER)]
            others = (*_VAE, *_CLIP, "text_encoders.")
            return prefixed or [key for key in self.sizes if not key.startswith(others)]
        parts = {"Autoencoder": _VAE, "CLIPTextModel": _CLIP, "T5EncoderModel": _T5}
        prefixes = next((found for kind, found in parts.items() if class_name.startswith(kind)), ())
        return [key for key in self.sizes if key.startswith(prefixes)]

    def load(self, name: str, entry: Sequence[str], dtype: Any, empty: Any) -> Any:
        """One component, of which `empty` is a copy with no weights."""
        import diffusers
        from diffusers.loaders.single_file import load_single_file_sub_model
        from safetensors.torch import load_file

        keys, wanted = self.tensors(name, entry[1]), empty.state_dict()
        foreign = [key for key in keys if key not in wanted] or keys
        # Converters rename, split and join tensors, so the values are counted instead.
        held = sum(self.sizes[key] for key in keys if not NOT_WEIGHTS.search(key))
        needed = sum(value.numel() for key, value in wanted.items() if not NOT_WEIGHTS.search(key))
        what = f"The {name} in {self.path}"
        try:
            model = load_single_file_sub_model(
                library_name=entry[0],
                class_name=entry[1],
                name=name,
                checkpoint=load_file(self.path),
                pipelines=diffusers.pipelines,
                is_pipeline_module=False,
                cached_model_config_path=str(self.folder),
                local_files_only=True,
                torch_dtype=dtype,
            )
        except Exception as error:  # The converters raise whatever an unknown name leads them to.
            if not is_out_of_memory(error):
                cause = f"{held:,} values for {needed:,}" if held != needed else first_line(error)
                if needed / 2 < held < needed:
                    raise InputError(f"{what} lacks weights: it has {cause}.") from error
                require_fit(what, wanted, unused=foreign, cause=cause)
            raise
        if hasattr(model, "tie_weights"):
            model.tie_weights()
        missing = [key for key, tensor in model.named_parameters() if tensor.is_meta]
        has_more = name in DENOISERS and held > needed
        unused = (_odd(foreign, self.sizes, wanted) or foreign) if has_more else []
        require_fit(what, wanted, unused=unused, missing=missing)
        return model

    def lay_over(self, model: Any) -> None:
        """Replace some of a denoiser's tensors, as editing methods such as UCE publish them."""
        from safetensors.torch import load_file

        report = model.load_state_dict(load_file(self.path), strict=False)
        require_fit(str(self.path), model.state_dict(), unused=report.unexpected_keys)


def _odd(keys: Sequence[str], sizes: Mapping[str, int], wanted: Mapping[str, Any]) -> list[str]:
    """The tensors of a size that none of the model's has."""
    usual = {value.numel() for value in wanted.values()}
    return [key for key in keys if sizes[key] not in usual]


def is_single_file(name: str) -> bool:
    return Path(name).expanduser().is_file()


def locate_single_file(name: str, base_model: str | None, revisions: Revisions) -> SingleFile:
    """Identify a file and its base: `base_model`, else the one that diffusers takes it for."""
    path = Path(name).expanduser()
    headers = read_headers([path])
    base_name = base_model or _usual_base(path, {key: shape for key, (_, shape) in headers.items()})
    try:
        base = locate(base_name, PIPELINE_INDEX, revisions)
    except InputError as error:
        if base_model:
            raise
        raise InputError(
            f"{path} holds no configs, and those of {base_name} could not be downloaded.\n"
            "Name a diffusers folder or repository of the same architecture with --base-model."
        ) from error
    note(f"{path.name} is read with the configs and scheduler of {base.name} (--base-model).")
    revision, content = identify(path.name, path.parent, [path], revisions)
    return SingleFile(
        path.name, revision, base.folder, on_hub=False, content_hash=content, path=path, base=base
    )


def _usual_base(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> str:
    import torch
    from diffusers.loaders.single_file_utils import fetch_diffusers_config

    if not all(any(key.startswith(part) for key in shapes) for part in (_VAE, _CLIP)):
        raise InputError(
            f"{path} is not a whole pipeline: it lacks a text encoder or a VAE.\n"
            "For a denoiser, name the pipeline that has the rest with --base-model. For a LoRA, "
            "use --lora."
        )
    if "v_pred" in shapes:
        # diffusers would sample it as one that predicts noise.
        raise InputError(
            f"{path} is a v-prediction checkpoint.\n"
            "Name a pipeline whose scheduler has that prediction_type with --base-model."
        )
    empty = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    return fetch_diffusers_config(empty)["pretrained_model_name_or_path"]
