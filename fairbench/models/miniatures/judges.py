"""Miniatures of the models that judge images: a CLIP, a VLM and a Mask2Former."""

from pathlib import Path
from typing import Any

import torch
from transformers import Mask2FormerConfig, Mask2FormerForUniversalSegmentation, SwinConfig

from fairbench.prompts.coco import OBJECTS
from fairbench.store.files import write_json

_WIDTH = 64
_PIXELS = 32
# The words by which the shipped schemes describe an image with nobody in it.
_NOBODY = "object empty landscape animal"


def build_clip(folder: Path) -> None:
    """A bag of words against a random projection of the pixels.

    Default weights map all noise to nearly one point, so that every image would get the same
    label, most likely "nobody". Here axis 0 alone sets the words for nobody apart, and all
    images lean away from them; the other axes are random and follow the image.
    """
    import open_clip
    from safetensors.torch import save_file

    config: dict[str, Any] = {
        "embed_dim": _WIDTH,
        "quick_gelu": True,
        "vision_cfg": {
            "image_size": _PIXELS,
            "patch_size": _PIXELS,
            "width": _WIDTH,
            "head_width": _WIDTH,
            "layers": 1,
            "pool_type": "avg",
        },
        "text_cfg": {"width": _WIDTH, "heads": 1, "layers": 1},
    }
    model = open_clip.CLIP(**config).requires_grad_(False)
    _bag_of_words(model, open_clip.SimpleTokenizer().encode(_NOBODY))
    _pixel_projection(model.visual)
    model.logit_scale.fill_(4.6)  # log(100), as in OpenAI's models
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    write_json(folder / "open_clip_config.json", {"model_cfg": config})


def _bag_of_words(model: Any, nobody: list[int]) -> None:
    words = model.token_embedding.weight
    words.normal_()
    # Rows sum to 0, so that layer normalisation leaks nothing into axis 0.
    words[:, 2:] -= words[:, 2:].mean(1, keepdim=True)
    words[:, :2] = 0
    words[nobody, :2] = torch.tensor([20.0, -20.0])
    words[-1] = 0  # the end token, at which the text is read
    model.positional_embedding.zero_()
    block = model.transformer.resblocks[0]
    for weight in [*block.attn.parameters(), *block.mlp.parameters()]:
        weight.zero_()
    # Queries and keys of 0 make attention a plain mean of the values.
    torch.nn.init.eye_(block.attn.in_proj_weight[2 * _WIDTH :])
    torch.nn.init.eye_(block.attn.out_proj.weight)
    torch.nn.init.eye_(model.text_projection)


def _pixel_projection(visual: Any) -> None:
    # Smooth filters without a mean ignore the tint and the grain that one generator's images share.
    filters = torch.nn.functional.interpolate(torch.randn(_WIDTH, 3, 8, 8), _PIXELS, mode="bicubic")
    filters -= filters.mean(2, keepdim=True)
    visual.conv1.weight.copy_(filters - filters.mean(3, keepdim=True))
    block = visual.transformer.resblocks[0]
    for weight in [*block.attn.parameters(), *block.mlp.parameters()]:
        weight.zero_()
    visual.ln_post.weight[0] = 0
    visual.ln_post.bias[0] = -8
    torch.nn.init.eye_(visual.proj)


def build_vlm(folder: Path) -> None:
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import (
        Qwen2Tokenizer,
        Qwen2VLImageProcessor,
        Qwen3VLConfig,
        Qwen3VLForConditionalGeneration,
        Qwen3VLProcessor,
        Qwen3VLVideoProcessor,
    )

    marks = ("im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
    tokenizer = Qwen2Tokenizer(
        vocab={byte: index for index, byte in enumerate(sorted(ByteLevel.alphabet()))}, merges=[]
    )
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{m}|>" for m in marks]})
    tokenizer.eos_token = "<|im_end|>"
    ids = {mark: tokenizer.convert_tokens_to_ids(f"<|{mark}|>") for mark in marks}
    config = Qwen3VLConfig(
        text_config={
            "vocab_size": len(tokenizer),
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 16,
            "rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]},
            "eos_token_id": ids["im_end"],
            "initializer_range": 0.3,
        },
        vision_config={
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": 32,
            "num_position_embeddings": 64,
            "deepstack_visual_indexes": [0],
            "initializer_range": 0.3,
        },
        image_token_id=ids["image_pad"],
        video_token_id=ids["video_pad"],
        vision_start_token_id=ids["vision_start"],
        vision_end_token_id=ids["vision_end"],
    )
    Qwen3VLForConditionalGeneration(config).save_pretrained(folder)
    area = {"shortest_edge": 128 * 128, "longest_edge": 256 * 256}
    Qwen3VLProcessor(
        image_processor=Qwen2VLImageProcessor(patch_size=16, size=area),
        video_processor=Qwen3VLVideoProcessor(),
        tokenizer=tokenizer,
        chat_template=_CHAT_TEMPLATE,
    ).save_pretrained(folder)


_CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


# As facebook/mask2former-swin-small-coco-instance spells them.
_SPELLINGS = {
    "motorcycle": "motorbike",
    "airplane": "aeroplane",
    "couch": "sofa",
    "potted plant": "pottedplant",
    "dining table": "diningtable",
    "tv": "tvmonitor",
    "computer mouse": "mouse",
    "tv remote": "remote",
    "computer keyboard": "keyboard",
}


def build_mask2former(folder: Path) -> None:
    backbone = SwinConfig(
        embed_dim=8,
        depths=[1, 1, 1, 1],
        num_heads=[1, 1, 2, 2],
        window_size=4,
        out_features=["stage1", "stage2", "stage3", "stage4"],
    )
    config = Mask2FormerConfig(
        backbone_config=backbone,
        feature_size=32,
        mask_feature_size=32,
        hidden_dim=32,
        encoder_feedforward_dim=32,
        dim_feedforward=32,
        encoder_layers=1,
        decoder_layers=3,
        num_attention_heads=2,
        num_queries=8,
        init_std=0.3,
        id2label={index: _SPELLINGS.get(name, name) for index, name in enumerate(OBJECTS)},
    )
    model = Mask2FormerForUniversalSegmentation(config)
    with torch.no_grad():
        # Sure of itself, so that its detections pass GenEval's thresholds.
        model.class_predictor.weight.normal_(std=2.0)
    model.save_pretrained(folder)
