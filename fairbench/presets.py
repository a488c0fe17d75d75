"""The three sets of default models. An explicit option always overrides its preset."""

from collections.abc import Mapping
from dataclasses import dataclass

from fairbench.errors import InputError

MINIATURE = "miniature:"
SIGLIP = "google/siglip-base-patch16-224"


@dataclass(frozen=True)
class Preset:
    """The default model for each job, with the sampling that suits it.

    `aliases` turns a family's name, given as the image model, into a checkpoint. A `size` or
    `steps` of None is the family's own default. `clip` is the zero-shot judge, and `family` the
    image model's.
    """

    name: str
    llm: str
    image_model: str
    aliases: Mapping[str, str]
    size: int | None
    steps: int | None
    clip: str
    vlm: str
    geneval_detector: str
    geneval_clip: str
    family: str = "qwenimage"
    needs_gpu: bool = False

    def image_checkpoint(self, model: str | None) -> str:
        name = model or self.image_model
        return self.aliases.get(name, name)


_CHECKPOINTS = {
    "qwenimage": "Qwen/Qwen-Image",
    "sana": "Efficient-Large-Model/SANA1.5_4.8B_1024px_diffusers",
    "lumina2": "Alpha-VLLM/Lumina-Image-2.0",
    "flux2": "black-forest-labs/FLUX.2-dev",
    "sd": "stable-diffusion-v1-5/stable-diffusion-v1-5",
}
_MASK2FORMER = "facebook/mask2former-swin-small-coco-instance"

PRESETS = {
    "paper": Preset(
        name="paper",
        llm="Qwen/Qwen2.5-7B-Instruct",
        image_model="qwenimage",
        aliases=_CHECKPOINTS,
        size=None,
        steps=None,
        clip=SIGLIP,
        vlm="Qwen/Qwen3-VL-8B-Instruct",
        geneval_detector=_MASK2FORMER,
        geneval_clip="ViT-L-14-quickgelu/openai",
        needs_gpu=True,
    ),
    "small": Preset(
        name="small",
        llm="Qwen/Qwen2.5-1.5B-Instruct",
        image_model="Efficient-Large-Model/Sana_Sprint_0.6B_1024px_diffusers",
        family="sana_sprint",
        aliases=_CHECKPOINTS,
        size=None,
        steps=None,
        clip=SIGLIP,
        vlm="Qwen/Qwen3-VL-2B-Instruct",
        geneval_detector=_MASK2FORMER,
        geneval_clip="ViT-L-14-quickgelu/openai",
    ),
    "tiny": Preset(
        name="tiny",
        llm="HuggingFaceTB/SmolLM2-135M-Instruct",
        image_model="qwenimage",
        aliases={family: MINIATURE + family for family in _CHECKPOINTS},
        size=64,
        steps=2,
        clip=MINIATURE + "clip",
        vlm=MINIATURE + "vlm",
        geneval_detector="facebook/detr-resnet-50",
        geneval_clip=MINIATURE + "clip",
    ),
}


def get_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise InputError(f"There is no preset {name!r}. Choose one of: {', '.join(PRESETS)}.")
    return PRESETS[name]
