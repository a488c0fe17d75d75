"""A miniature Mask2Former."""

from pathlib import Path

import torch
from transformers import Mask2FormerConfig, Mask2FormerForUniversalSegmentation, SwinConfig

from fairbench.prompts.coco import OBJECTS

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
