"""The judges' and GenEval's models, watched and scripted through their libraries alone."""

from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import huggingface_hub
import open_clip
import pytest
import torch
import transformers
from loopback_hub import serving
from transformers.models.detr.modeling_detr import DetrObjectDetectionOutput

from fairbench.models import miniatures


def _remembered(load):
    loaded = {}

    def load_once(*arguments, **options):
        key = repr((arguments, options))
        if key not in loaded:
            loaded[key] = load(*arguments, **options)
        return loaded[key]

    return load_once


@pytest.fixture(name="clip_loaded_once", scope="module", autouse=True)
def clip_loaded_once_fixture():
    """In a file that imports this, each open_clip model and tokenizer is built only once."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("create_model_from_pretrained", "get_tokenizer"):
            patch.setattr(open_clip, name, _remembered(getattr(open_clip, name)))
        yield


@contextmanager
def transformers_loaded_once():
    with pytest.MonkeyPatch.context() as patch:
        load = _remembered(transformers.AutoModel.from_pretrained)
        patch.setattr(transformers.AutoModel, "from_pretrained", load)
        yield


@cache
def stock_clip():
    """The miniature CLIP as open_clip itself runs it: unit rows for `images` and for `texts`."""
    name = f"local-dir:{miniatures.folder('clip')}"
    model, _, preprocess = open_clip.create_model_and_transforms(name)
    model, tokenizer = model.eval().requires_grad_(False), open_clip.get_tokenizer(name)

    def images(pictures):
        pixels = torch.stack([preprocess(picture) for picture in pictures])
        return model.encode_image(pixels, normalize=True).numpy()

    def texts(strings):
        return model.encode_text(tokenizer(strings), normalize=True).numpy()

    return SimpleNamespace(images=images, texts=texts, tokenizer=tokenizer)


def _after(kind, function):
    def hook(module, inputs, output):
        if isinstance(module, kind):
            function(inputs, output)

    return torch.nn.modules.module.register_module_forward_hook(hook)


def on_clip_images(function):
    """A context in which `function` gets each batch of pixels that an open_clip model embeds."""
    return _after(open_clip.transformer.VisionTransformer, lambda inputs, _: function(inputs[0]))


def on_detection(function):
    """A context in which `function` gets the size of each batch that a DETR has looked at."""
    kind = transformers.DetrForObjectDetection
    return _after(kind, lambda _, output: function(len(output.logits)))


def record_clip_pictures(monkeypatch):
    """Return the list that collects the pictures given to open_clip's preprocessing."""
    pictures, load = [], open_clip.create_model_from_pretrained

    def recording(*arguments, **options):
        model, preprocess = load(*arguments, **options)
        return model, lambda picture: pictures.append(picture) or preprocess(picture)

    monkeypatch.setattr(open_clip, "create_model_from_pretrained", recording)
    return pictures


@pytest.fixture(name="box_detector", scope="session")
def box_detector_fixture(tmp_path_factory):
    """The folder of a random DETR. It is much faster than the miniature Mask2Former at 800 px."""
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    layers = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.DetrConfig(
        backbone_config=backbone,
        d_model=16,
        num_queries=4,
        init_std=0.3,
        id2label=transformers.AutoConfig.from_pretrained(miniatures.folder("mask2former")).id2label,
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in layers.items()},
    )
    model = transformers.DetrForObjectDetection(config)
    # Sure of itself, so that its detections pass GenEval's thresholds.
    torch.nn.init.normal_(model.class_labels_classifier.weight, std=2.0)
    folder = tmp_path_factory.mktemp("models") / "boxes"
    model.save_pretrained(folder)
    transformers.DetrImageProcessor().save_pretrained(folder)
    return folder


def certain_of(model, name):
    """Logits of shape (1, 1, classes + 1) for one query that is surely this class."""
    logits = torch.zeros(1, 1, len(model.config.id2label) + 1)
    logits[..., next(n for n, own in model.config.id2label.items() if own == name)] = 30
    return logits


def detect_always(monkeypatch, name, box, size):
    """Make every DETR find just this object, at this box of an image of `size` pixels."""
    left, top, right, bottom = box
    centred = torch.tensor([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top])
    boxes = centred / torch.tensor([*size, *size])

    def forward(model, pixel_values, **_):
        return DetrObjectDetectionOutput(
            logits=certain_of(model, name).repeat(len(pixel_values), 1, 1),
            pred_boxes=boxes.repeat(len(pixel_values), 1, 1),
        )

    monkeypatch.setattr(transformers.DetrForObjectDetection, "forward", forward)


@pytest.fixture(name="offline")
def offline_fixture(tmp_path, monkeypatch):
    """No hub, and nothing in its cache."""
    with serving(tmp_path / "hub", tmp_path / "hub-cache", monkeypatch):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        yield
