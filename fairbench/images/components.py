"""A pipeline's components: choosing among their variants, downloading them, and loading them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.models.devices import CPU, Runtime
from fairbench.models.hub import Checkpoint
from fairbench.models.tensors import require_fit

ENCODER_COMPONENTS = ("text_encoder", "tokenizer")
CONFIG_SUFFIXES = (".json", ".txt", ".model", ".jinja")

# As in model.fp16.safetensors. A shard's number stands before the variant or after it.
_SHARD = r"(?:-\d+-of-\d+)?"
_WEIGHT_FILE = re.compile(rf"[^.]+(?:\.([^.]+?){_SHARD})?\.safetensors")


def component_names(index: Mapping[str, Any]) -> list[str]:
    """The components that a model_index.json lists and does not leave empty."""
    return [
        name
        for name, value in index.items()
        if not name.startswith("_") and isinstance(value, list) and value and value[0]
    ]


def _by_variant(source: Checkpoint, name: str) -> dict[str | None, list[str]]:
    """A component's weight files. The plain ones are under None."""
    found: dict[str | None, list[str]] = {}
    for file in map(PurePosixPath, source.files):
        if str(file.parent) == name and (match := _WEIGHT_FILE.fullmatch(file.name)):
            found.setdefault(match[1], []).append(str(file))
    return found


def with_variant(source: Checkpoint, names: Sequence[str], variant: str | None) -> Checkpoint:
    """Settle which weights are loaded: `variant`, else the plain ones, else the only ones."""
    held = {name: set(found) for name in names if (found := _by_variant(source, name))}
    known = sorted({one for variants in held.values() for one in variants if one})
    if variant and variant not in known:
        # An offline cache need not hold the weights that the hub has.
        where = " within reach" if source.on_hub else ""
        others = f"It has: {', '.join(known)}." if known else "Leave the flag out."
        raise InputError(
            f"--variant {variant}: {source.name} has no such weights{where}.\n{others}"
        )
    for name, variants in held.items():
        if not variant and None not in variants and len(variants) == 1:
            (variant,) = variants
            note(f"{source.name} has only {variant} weights for its {name}: using that variant.")
    for name, variants in held.items():
        if len(variants) > 1 and not variants & {None, variant}:
            choices = " or ".join(f"--variant {one}" for one in sorted(map(str, variants)))
            raise InputError(f"{source.name} has several variants of its {name}.\nAdd {choices}.")
    if variant and (plain := [name for name in held if variant not in held[name]]):
        note(f"There is no {variant} variant of {', '.join(plain)}: the other weights are used.")
    return replace(source, variant=variant) if variant else source


def variant_of(source: Checkpoint, name: str) -> str | None:
    """The variant that one component is loaded from. Not every component has every variant."""
    held = _by_variant(source, name) if source.variant else {}
    return next((one for one in (source.variant, None, *held) if one in held), None)


def weights_of(source: Checkpoint, name: str) -> list[str]:
    """The files that one component is loaded from, within the pipeline."""
    return _by_variant(source, name).get(variant_of(source, name), [])


def fetch_components(source: Checkpoint, names: Sequence[str], runtime: Runtime = CPU) -> Path:
    patterns = [f"{name}/*{suffix}" for name in names for suffix in CONFIG_SUFFIXES]
    ignore = []
    for name in names:
        if variant := variant_of(source, name):
            patterns += [f"{name}/*.{variant}{shard}.safetensors" for shard in ("", "-*")]
        else:
            patterns.append(f"{name}/*.safetensors")
            ignore += [f"{name}/*.*.safetensors", f"{name}/*.index.*.json"]
    return source.fetch([*patterns, *runtime.code_files], ignore)


def model_class(folder: Path, name: str, entry: Sequence[str], runtime: Runtime) -> Any:
    """The class of a component that has weights, from its entry in the index. Otherwise None."""
    import diffusers
    import transformers
    from diffusers.pipelines.pipeline_loading_utils import get_class_obj_and_candidates

    library, class_name = entry
    kind, _ = get_class_obj_and_candidates(
        library,
        class_name,
        {},
        diffusers.pipelines,
        hasattr(diffusers.pipelines, library),
        component_name=name,
        cache_dir=str(folder),
        **runtime.trust,
    )
    return kind if issubclass(kind, diffusers.ModelMixin | transformers.PreTrainedModel) else None


def empty_component(folder: Path, kind: Any, runtime: Runtime) -> Any:
    """A component built from its config, with weights on the meta device."""
    import diffusers
    from accelerate import init_empty_weights

    with init_empty_weights():
        if issubclass(kind, diffusers.ModelMixin):
            return kind.from_config(kind.load_config(folder))
        return kind(kind.config_class.from_pretrained(folder, **runtime.trust))


def load_component(source: Checkpoint, name: str, kind: Any, dtype: Any, unused: str) -> Any:
    """Load one component whole. A pipeline's own loader fills what is missing at random.

    `unused` matches the names of the tensors that no prompt passes through.
    """
    import diffusers

    options = {"torch_dtype" if issubclass(kind, diffusers.ModelMixin) else "dtype": dtype}
    if variant := variant_of(source, name):
        options["variant"] = variant
    model, report = kind.from_pretrained(
        source.folder / name,
        use_safetensors=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # To have them in the report, by name.
        **options,
    )
    missing = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    require_fit(
        f"The {name} of {source.name}",
        model.state_dict(),
        unused=[key for key in report["unexpected_keys"] if not re.search(unused, key)],
        missing=[key for key in missing if not re.search(unused, key)],
        cause="by the shapes in its config.json" if report["mismatched_keys"] else "",
    )
    return model
