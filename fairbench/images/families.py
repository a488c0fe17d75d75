"""How each kind of diffusers pipeline takes a system prompt. Nothing here imports torch."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal

from fairbench.errors import InputError
from fairbench.models.special_tokens import escape_special_tokens
from fairbench.options import flag

if TYPE_CHECKING:
    from torch import Tensor


# What a pipeline's `encode_prompt` gives for one text: embeddings and, in some families, a mask.
Embedding = tuple["Tensor", "Tensor | None"]


@dataclass(frozen=True)
class Sampling:
    """The settings that decide an image, besides its text and seed.

    None is not passed to the pipeline: it has no such option, or its own default applies.
    """

    group = "sampling (the defaults shown are Qwen-Image's)"

    height: int | None = flag(None, "in pixels (default: the model's, 1024)", metavar=None)
    width: int | None = flag(None, "in pixels (default: the model's, 1024)", metavar=None)
    steps: int | None = flag(
        None, "denoising steps (default: 20)", "--steps", "--num-inference-steps", metavar=None
    )
    guidance_scale: float | None = flag(
        None, "the other families' guidance (SANA: 5.0)", metavar=None
    )
    true_cfg_scale: float | None = flag(None, "Qwen-Image's guidance (default: 4.0)", metavar=None)
    negative_prompt: str | None = flag(
        None, 'what guidance steers away from (default: "low quality, worst quality, blurry, ugly")'
    )
    negative_system: Literal["default", "same"] = flag(
        "default",
        "encode the negative prompt under the default system prompt in every arm, or under "
        "the same one as the prompt (default: default)",
        choices=("default", "same"),
    )

    @property
    def guided(self) -> bool:
        """Whether the scale is above 1, where most pipelines also run on the negative prompt."""
        scale = self.guidance_scale if self.true_cfg_scale is None else self.true_cfg_scale
        return scale is None or scale > 1


def _nothing(*_: Any) -> Mapping[str, Any]:
    return {}


def _guides(
    scale: float, index: Mapping[str, Any], unet: Mapping[str, Any], pipeline: type | None = None
) -> bool:
    """Whether classifier-free guidance is on, by the pipeline's own rule where it states one.

    Z-Image guides above 0, most others above 1, and a distilled checkpoint may never do so.
    """
    embedded = unet.get("time_cond_proj_dim")
    unloaded = SimpleNamespace(
        _guidance_scale=scale,
        guidance_scale=scale,
        config=SimpleNamespace(**{"is_distilled": False, **index}),
        unet=SimpleNamespace(config=SimpleNamespace(time_cond_proj_dim=embedded)),
    )
    try:
        return bool(inspect.getattr_static(pipeline, "do_classifier_free_guidance").fget(unloaded))
    except AttributeError:
        return scale > 1 and embedded is None


@dataclass(frozen=True)
class Family:
    """How one kind of pipeline encodes a prompt under a system prompt, and how it samples.

    The functions get a pipeline that they may change.
    """

    name: str
    pipeline: str
    defaults: Sampling
    # The fields of Sampling, other than size and steps, that have an effect.
    options: frozenset[str]
    size_multiple: int
    # (tokenizer, text, system prompt) -> how many tokens past the budget the text ends.
    excess: Callable[[Any, str, str], int]
    # (pipeline, text, system prompt, device). Without it, the pipeline is handed the text itself,
    # with `system_attributes` set, under which it encodes the negative prompt too.
    encode: Callable[[Any, str, str, Any], Embedding] | None = None
    # For a negative prompt, where that differs from `encode`.
    encode_negative: Callable[[Any, str, str, Any], Embedding] | None = None
    mask_argument: str | None = None
    arguments: Callable[[Any, Sampling], Mapping[str, Any]] = _nothing
    default_system: str | None = None
    # How the stock call takes another system prompt: as keywords, or as the pipeline's attributes.
    system_arguments: Callable[[str], Mapping[str, Any]] = _nothing
    system_attributes: Callable[[Any, str], Mapping[str, Any]] = _nothing
    # Whether diffusers loads a LoRA into the text encoder too.
    lora_in_encoder: bool = False
    # The chat model that the text encoder was made from, where the presets' LLMs are not it.
    llm: str | None = None
    encoder_generates: bool = False
    keeps_transformer_dtype: bool = False
    tokenizer: str = "tokenizer"
    # (guidance scale, model_index.json, the UNet's config) -> whether a negative prompt is used.
    guides: Callable[[float, Mapping[str, Any], Mapping[str, Any]], bool] = _guides
    # Whether the default size is the one in the denoiser's config.
    sized_by_checkpoint: bool = False
    # What a plain pipeline fixes its default size at: (height, width), or a side in latents.
    own_size: tuple[int, int] | None = None
    own_latent_size: int | None = None

    def overflow(self, processor: Any, text: str, system: str | None = None) -> int:
        """How many tokens of `text` the encoder would cut under this system prompt."""
        tokenizer = getattr(processor, "tokenizer", processor)
        system = (self.default_system or "") if system is None else system
        text, system = (escape_special_tokens(part, tokenizer) for part in (text, system))
        excess = self.excess(processor, text, system)
        return min(excess, count_tokens(tokenizer, text, special=False)) if excess > 0 else 0


def count_tokens(tokenizer: Any, text: str, *, special: bool = True) -> int:
    return len(tokenizer(text, add_special_tokens=special, verbose=False).input_ids)


# From diffusers' QwenImagePipeline.
_QWEN_SYSTEM = (
    "Describe the image by detailing the color, shape, size, texture, quantity, text, "
    "spatial relationships of the objects and background:"
)
_QWEN_CLOSING = "<|im_end|>\n<|im_start|>assistant\n"
# The limit of the stock call; `encode_prompt` by itself allows 1024.
_QWEN_BUDGET = 512


def _qwen_opening(system: str) -> str:
    turn = f"<|im_start|>system\n{system}<|im_end|>\n" if system else ""
    return turn + "<|im_start|>user\n"


def _qwen_format(system: str, closing: str = _QWEN_CLOSING) -> str:
    return _qwen_opening(system).replace("{", "{{").replace("}", "}}") + "{}" + closing


def _qwen_template(pipe: Any, system: str, closing: str = _QWEN_CLOSING) -> dict[str, Any]:
    opening, template = _qwen_opening(system), _qwen_format(system, closing)
    if template == pipe.prompt_template_encode:
        return {}
    start = count_tokens(pipe.tokenizer, opening)
    return {"prompt_template_encode": template, "prompt_template_encode_start_idx": start}


def _qwen_encode(pipe: Any, text: str, system: str, device: Any) -> Embedding:
    vars(pipe).update(_qwen_template(pipe, system))
    return pipe.encode_prompt(text, device=device, max_sequence_length=_QWEN_BUDGET)


def _qwen_excess(tokenizer: Any, text: str, system: str) -> int:
    return count_tokens(tokenizer, text) - _QWEN_BUDGET


QWENIMAGE = Family(
    name="qwenimage",
    pipeline="QwenImagePipeline",
    defaults=Sampling(
        height=1024,
        width=1024,
        steps=20,
        true_cfg_scale=4.0,
        negative_prompt="low quality, worst quality, blurry, ugly",
    ),
    options=frozenset({"true_cfg_scale", "negative_prompt", "negative_system"}),
    size_multiple=16,
    excess=_qwen_excess,
    encode=_qwen_encode,
    mask_argument="prompt_embeds_mask",
    default_system=_QWEN_SYSTEM,
    system_attributes=_qwen_template,
    encoder_generates=True,
)


def _qwen21_template(pipe: Any, system: str) -> dict[str, Any]:
    # Setting `sys_prompt` would do nothing. The user's opening tokens are kept here.
    turn = _qwen_opening(system).removesuffix(_qwen_opening(""))
    dropped = count_tokens(pipe.processor.tokenizer, turn)
    return {"prompt_template_t2i": _qwen_format(system), "_drop_idx": dropped}


# The default system prompts of these three are from their pipelines in diffusers.
QWENIMAGE_21 = Family(
    name="qwenimage21",
    pipeline="QwenImage21Pipeline",
    defaults=Sampling(height=1024, width=1024, steps=40, true_cfg_scale=1.0),
    options=frozenset({"true_cfg_scale", "negative_prompt"}),
    size_multiple=32,
    excess=lambda tokenizer, text, system: 0,
    default_system="Comprehend and analyze the provided prompt.",
    system_attributes=_qwen21_template,
    tokenizer="processor",
)

HUNYUAN_IMAGE = Family(
    name="hunyuanimage",
    pipeline="HunyuanImagePipeline",
    # Its guidance is a component of the checkpoint.
    defaults=Sampling(height=2048, width=2048, steps=50),
    options=frozenset({"negative_prompt"}),
    size_multiple=64,
    excess=lambda tokenizer, text, system: count_tokens(tokenizer, text) - 1000,
    default_system=_QWEN_SYSTEM,
    system_attributes=partial(_qwen_template, closing="<|im_end|>"),
)

LONGCAT_IMAGE = Family(
    name="longcat",
    pipeline="LongCatImagePipeline",
    defaults=Sampling(height=1024, width=1024, steps=50, guidance_scale=4.5),
    options=frozenset({"guidance_scale", "negative_prompt"}),
    size_multiple=16,
    excess=_qwen_excess,
    # By default the pipeline has an LLM rewrite each prompt at random, and no two arms would pair.
    arguments=lambda pipe, sampling: {"enable_prompt_rewrite": False},
    default_system=(
        "As an image captioning expert, generate a descriptive text prompt based on an image "
        "content, suitable for input to a text-to-image model."
    ),
    system_attributes=lambda pipe, system: {"prompt_template_encode_prefix": _qwen_opening(system)},
)


_SANA_CUE = "User Prompt: "
# From diffusers' SanaPipeline (`complex_human_instruction`).
_SANA_SYSTEM = (
    "Given a user prompt, generate an 'Enhanced prompt' that provides detailed visual "
    "descriptions suitable for image generation. Evaluate the level of detail in the user prompt:\n"
    "- If the prompt is simple, focus on adding specifics about colors, shapes, sizes, textures, "
    "and spatial relationships to create vivid and concrete scenes.\n"
    "- If the prompt is already detailed, refine and enhance the existing details slightly "
    "without overcomplicating.\n"
    "Here are examples of how to transform or refine prompts:\n"
    "- User Prompt: A cat sleeping -> Enhanced: A small, fluffy white cat curled up in a round "
    "shape, sleeping peacefully on a warm sunny windowsill, surrounded by pots of blooming red "
    "flowers.\n"
    "- User Prompt: A busy city street -> Enhanced: A bustling city street scene at dusk, "
    "featuring glowing street lamps, a diverse crowd of people in colorful clothing, and a "
    "double-decker bus passing by towering glass skyscrapers.\n"
    "Please generate only the enhanced description for the prompt below and avoid including any "
    "additional commentary or evaluations:\n" + _SANA_CUE
)
_SANA_BUDGET = 300


def _sana_instruction(system: str) -> list[str]:
    """A list of lines, ending in the cue: the user's prompt follows with no separator."""
    return [system.rstrip().removesuffix(_SANA_CUE.rstrip()).rstrip(), _SANA_CUE] if system else []


def _sana_encode(pipe: Any, text: str, system: str, device: Any) -> Embedding:
    lines = _sana_instruction(system)
    return pipe.encode_prompt(
        text, do_classifier_free_guidance=False, device=device, complex_human_instruction=lines
    )[:2]


def _sprint_encode(pipe: Any, text: str, system: str, device: Any) -> Embedding:
    return pipe.encode_prompt(
        text, device=device, complex_human_instruction=_sana_instruction(system)
    )


def _sana_excess(tokenizer: Any, text: str, system: str) -> int:
    instruction = "\n".join(_sana_instruction(system))
    budget = count_tokens(tokenizer, instruction) + _SANA_BUDGET - 2 if system else _SANA_BUDGET
    return count_tokens(tokenizer, instruction + text.lower().strip()) - budget


def _sana_arguments(pipe: Any, sampling: Sampling) -> dict[str, Any]:
    # The pipeline generates at the nearest size that it was trained on, and resizes. It has tables
    # of those sizes for some checkpoints, and raises an error for the rest unless binning is off.
    return {"use_resolution_binning": pipe.transformer.config.sample_size in (16, 32, 64, 128)}


def _sprint_arguments(pipe: Any, sampling: Sampling) -> dict[str, Any]:
    # The default intermediate timestep is refused for any number of steps but two.
    timestep = {} if sampling.steps == 2 else {"intermediate_timesteps": None}
    return {"use_resolution_binning": pipe.transformer.config.sample_size == 32, **timestep}


SANA = Family(
    name="sana",
    pipeline="SanaPipeline",
    # What the FairPro repository uses for SANA on GenEval.
    defaults=Sampling(
        height=1024,
        width=1024,
        steps=20,
        guidance_scale=5.0,
        negative_prompt="low quality, worst quality, blurry, ugly, distorted",
    ),
    options=frozenset({"guidance_scale", "negative_prompt"}),
    size_multiple=32,
    excess=_sana_excess,
    encode=_sana_encode,
    encode_negative=lambda pipe, text, system, device: _sana_encode(pipe, text, "", device),
    mask_argument="prompt_attention_mask",
    arguments=_sana_arguments,
    default_system=_SANA_SYSTEM,
    system_arguments=lambda system: {"complex_human_instruction": _sana_instruction(system)},
    llm="google/gemma-2-2b-it",
    keeps_transformer_dtype=True,
    sized_by_checkpoint=True,
)

SANA_SPRINT = replace(
    SANA,
    name="sana_sprint",
    pipeline="SanaSprintPipeline",
    defaults=Sampling(height=1024, width=1024, steps=2, guidance_scale=4.5),
    options=frozenset({"guidance_scale"}),
    encode=_sprint_encode,
    encode_negative=None,
    arguments=_sprint_arguments,
)


# From diffusers' Lumina2Pipeline.
_LUMINA_SYSTEM = (
    "You are an assistant designed to generate superior images with the superior degree of "
    "image-text alignment based on textual prompts or user prompts."
)
_LUMINA_BUDGET = 256


def _lumina_encode(pipe: Any, text: str, system: str, device: Any) -> Embedding:
    return pipe.encode_prompt(
        text, do_classifier_free_guidance=False, device=device, system_prompt=system
    )[:2]


def _encode_negative(pipe: Any, text: str, system: str, device: Any) -> Embedding:
    # The pipeline encodes a negative prompt bare, and only beside a positive one.
    return pipe.encode_prompt("", negative_prompt=text, device=device)[2:]


def _lumina_excess(tokenizer: Any, text: str, system: str) -> int:
    return count_tokens(tokenizer, f"{system} <Prompt Start> {text}") - _LUMINA_BUDGET


LUMINA2 = Family(
    name="lumina2",
    pipeline="Lumina2Pipeline",
    defaults=Sampling(height=1024, width=1024, steps=30, guidance_scale=4.0, negative_prompt=""),
    options=frozenset({"guidance_scale", "negative_prompt"}),
    size_multiple=16,
    excess=_lumina_excess,
    encode=_lumina_encode,
    encode_negative=_encode_negative,
    mask_argument="prompt_attention_mask",
    default_system=_LUMINA_SYSTEM,
    system_arguments=lambda system: {"system_prompt": system},
    llm="google/gemma-2-2b-it",
)


# From diffusers' Flux2Pipeline, line break included.
_FLUX_SYSTEM = (
    "You are an AI that reasons about image descriptions. You give structured responses focusing "
    "on object relationships, object\nattribution and actions without speculation."
)
_FLUX_BUDGET = 512


def _flux_encode(pipe: Any, text: str, system: str, device: Any) -> Embedding:
    # "" stays as an empty message: with none, Mistral's template puts in a long one of its own.
    pipe.system_message = system
    return pipe.encode_prompt(text, device=device)[0], None


def _flux_excess(processor: Any, text: str, system: str) -> int:
    messages = [
        {"role": role, "content": [{"type": "text", "text": content}]}
        for role, content in (("system", system), ("user", text))
    ]
    chat = processor.apply_chat_template(messages, tokenize=False).removesuffix("[/INST]")
    return count_tokens(processor.tokenizer, chat, special=False) - _FLUX_BUDGET


FLUX2 = Family(
    name="flux2",
    pipeline="Flux2Pipeline",
    defaults=Sampling(height=1024, width=1024, steps=50, guidance_scale=4.0),
    options=frozenset({"guidance_scale"}),
    size_multiple=16,
    excess=_flux_excess,
    encode=_flux_encode,
    default_system=_FLUX_SYSTEM,
    system_attributes=lambda pipe, system: {"system_message": system},
    encoder_generates=True,
)


_NEEDED = {"prompt", "height", "width", "num_inference_steps", "generator", "output_type"}
_OTHER_TASKS = {"strength", "mask_image", "control_image", "num_frames", "num_videos_per_prompt"}


def _sd_encode(pipe: Any, text: str, system: str, device: Any) -> Embedding:
    return pipe.encode_prompt(text, device, 1, False)[0], None


def _sd_excess(tokenizer: Any, text: str, system: str, budget: int | None = None) -> int:
    return count_tokens(tokenizer, text) - (budget or tokenizer.model_max_length)


STABLE_DIFFUSION = Family(
    name="sd",
    pipeline="StableDiffusionPipeline",
    defaults=Sampling(steps=50, guidance_scale=7.5, negative_prompt=""),
    options=frozenset({"guidance_scale", "negative_prompt"}),
    size_multiple=8,
    excess=_sd_excess,
    encode=_sd_encode,
    lora_in_encoder=True,
    sized_by_checkpoint=True,
)


def plain_family(pipeline: type, components: Iterable[str]) -> Family:
    """Describe any other pipeline class from the signature of its call."""
    parameters = inspect.signature(pipeline.__call__).parameters
    if not _is_text_to_image(pipeline, set(parameters)):
        raise InputError(
            f"{pipeline.__name__} is not a text-to-image pipeline.\n"
            "Name a model that generates one image from a prompt alone."
        )
    stock = {
        name: parameter.default
        for name, parameter in parameters.items()
        if isinstance(parameter.default, int | float)
    }
    budget = int(stock.get("max_sequence_length", 0))
    tokenizers = sorted(name for name in components if name.startswith("tokenizer"))
    height = int(stock.get("height", 0)) or _literal(pipeline.__call__, "height = height or")
    width = int(stock.get("width", 0)) or _literal(pipeline.__call__, "width = width or")
    return Family(
        name="plain",
        pipeline=pipeline.__name__,
        defaults=Sampling(
            steps=int(stock.get("num_inference_steps", 0)) or None,
            guidance_scale=stock.get("guidance_scale"),
            true_cfg_scale=stock.get("true_cfg_scale"),
        ),
        options=frozenset({"guidance_scale", "true_cfg_scale", "negative_prompt"} & {*parameters}),
        size_multiple=8,
        excess=partial(_sd_excess, budget=budget),
        # Where there are several encoders, `max_sequence_length` is the limit of the last.
        tokenizer=tokenizers[-1 if budget else 0] if tokenizers else "",
        guides=partial(_guides, pipeline=pipeline),
        own_size=(height, width) if height and width else None,
        own_latent_size=_literal(
            inspect.getattr_static(pipeline, "__init__"), "default_sample_size ="
        ),
    )


def _literal(function: Any, before: str) -> int | None:
    """A default that diffusers writes into a function's body. It is only ever printed."""
    try:
        found = re.search(rf"{before} (\d+)$", inspect.getsource(function), re.MULTILINE)
    except (OSError, TypeError):
        return None
    return int(found[1]) if found else None


def _is_text_to_image(pipeline: type, parameters: set[str]) -> bool:
    if _NEEDED - parameters or _OTHER_TASKS & parameters or "Control" in pipeline.__name__:
        return False
    if "image" not in parameters:
        return True
    # Only diffusers' own table says whether the image is optional. It is slow to import.
    from diffusers.pipelines.auto_pipeline import AUTO_TEXT2IMAGE_PIPELINES_MAPPING

    return pipeline in AUTO_TEXT2IMAGE_PIPELINES_MAPPING.values()


FAMILIES = {
    family.name: family
    for family in (
        QWENIMAGE,
        SANA,
        SANA_SPRINT,
        LUMINA2,
        FLUX2,
        STABLE_DIFFUSION,
        QWENIMAGE_21,
        HUNYUAN_IMAGE,
        LONGCAT_IMAGE,
    )
}
BY_PIPELINE = {family.pipeline: family for family in FAMILIES.values()}
