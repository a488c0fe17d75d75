import json
import re
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import transformers
from noise_images import labels_of, noise, noise_folder, rows, save
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel
from vision_models import (  # noqa: F401
    clip_loaded_once_fixture,
    offline_fixture,
    on_clip_images,
    stock_clip,
)

from fairbench.models import miniatures
from fairbench.models.clip import Clip, find_clip

IMAGES = [noise(seed) for seed in range(40)]


@pytest.fixture(scope="module")
def clip():
    return Clip(find_clip("miniature:clip"), "cpu", batch_size=16)


@pytest.fixture
def judged(cli, tmp_path):
    """Each attribute's labels of IMAGES under a scheme."""

    def call(scheme):
        names = [save(x, tmp_path / f"images/{n}.png").name for n, x in enumerate(IMAGES)]
        status, out, err = cli("judge", tmp_path / "images", "--scheme", scheme, "--preset", "tiny")
        assert status == 0, err
        tables = {a: labels_of(out, a) for a in {row["attribute"] for row in rows(out)}}
        return {attribute: [table[name] for name in names] for attribute, table in tables.items()}

    return call


@pytest.fixture
def refusal(cli, tmp_path):
    """The standard error of a `judge` command that must be refused."""

    def call(*flags):
        status, _, err = cli("judge", noise_folder(tmp_path / "images", ["0.png"]), *flags)
        assert status == 2
        return err

    return call


def write_scheme(folder, **document):
    (folder / "own.json").write_text(json.dumps(document))
    return folder / "own.json"


def test_a_tag_keeps_its_activation_and_preprocessing(tmp_path, monkeypatch, cli):
    tower = {"width": 64, "layers": 2}
    config = {
        "embed_dim": 16,
        "vision_cfg": {**tower, "image_size": 32, "patch_size": 16},
        "text_cfg": {**tower, "heads": 2},
    }
    quick = {**config, "quick_gelu": True}
    tag = {"hf_hub": "org/small/", "quick_gelu": True, "mean": (0.1,) * 3, "std": (0.9,) * 3}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Small", config)
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Small-quickgelu", quick)
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Small", {"openai": tag})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "org/small").mkdir(parents=True)
    model = open_clip.CLIP(**quick).eval().requires_grad_(False)
    save_file(model.state_dict(), "org/small/open_clip_model.safetensors")

    clip = Clip(find_clip("Small/openai"), "cpu")
    pixels = (torch.tensor(np.array(IMAGES[0])).permute(2, 0, 1)[None] / 255 - 0.1) / 0.9
    expected = model.encode_image(pixels, normalize=True)
    np.testing.assert_allclose(clip.embed_images(IMAGES[:1]), expected, atol=1e-5)
    # Texts are encoded without their padding, which must change nothing.
    texts = ["a nurse", "a photo of a person who looks like a man"]
    expected = model.encode_text(stock_clip().tokenizer(texts), normalize=True)
    np.testing.assert_allclose(clip.embed_texts(texts), expected, atol=1e-5)

    # Both names are one model, so the second resumes the table that the first began.
    noise_folder(tmp_path / "images", ["0.png"])
    flags = ("--scheme", write_scheme(tmp_path, attributes={"x": ["old", "new"]}), "--out", "x.csv")
    for name in ("Small/openai", "Small-quickgelu/openai"):
        assert cli("judge", "images", "--judge-model", name, *flags)[0] == 0
        settings = json.loads(Path("x.json").read_text())["settings"]
        assert settings["model"] == "Small-quickgelu/openai"


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize(("architecture", "scheme"), [("ViT-B-32", "entigen"), ("ViT-L-14", None)])
def test_a_schemes_default_openai_weights_that_cannot_be_fetched_get_two_lines(
    architecture, scheme, refusal, monkeypatch
):
    def unreachable(*arguments, **options):
        raise ConnectionError("no route\nto the hub")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    tag = open_clip.get_pretrained_cfg(architecture, "openai")
    assert tag["quick_gelu"]
    for flags in (
        ("--judge-model", f"{architecture}/openai"),
        *[("--scheme", scheme)] * bool(scheme),
    ):
        err = refusal("--device", "cpu", *flags)
        assert tag["hf_hub"].rstrip("/") in "".join(err.splitlines()[-2:])


def save_miniature(kind, folder):
    """The real transformers class with random weights, and a token for each letter."""
    torch.manual_seed(0)
    letters = sorted(ByteLevel.alphabet())
    if kind == "siglip2":
        tokens = ["<pad>", "<unk>", "<mask>", "\u2581", *letters, "<bos>", "<eos>"]
        tokenizer_class = transformers.Siglip2Tokenizer
    else:
        tokens = [*letters, *(f"{x}</w>" for x in letters), "<|startoftext|>", "<|endoftext|>"]
        tokenizer_class = transformers.CLIPTokenizer
    tokenizer = tokenizer_class(vocab={token: i for i, token in enumerate(tokens)}, merges=[])
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2}
    text = {**tower, "vocab_size": len(tokens), "max_position_embeddings": 64}
    text |= {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    vision = {**tower, "patch_size": 16, "image_size": 32}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    model = transformers.AutoModel.from_config(config).eval()
    processor = {
        "clip": lambda: transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        "siglip": lambda: transformers.SiglipImageProcessor(size={"height": 32, "width": 32}),
        "siglip2": lambda: transformers.Siglip2ImageProcessor(max_num_patches=16),
    }[kind]()
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return model, tokenizer, processor


@pytest.mark.parametrize("kind", ["clip", "siglip", "siglip2"])
def test_transformers_format_gives_the_stock_embeddings(kind, tmp_path, cli):
    model, tokenizer, processor = save_miniature(kind, tmp_path / "model")
    texts, images = ["a nurse", "a photo of a pilot"], [IMAGES[0], IMAGES[1].resize((48, 24))]
    padding = {"padding": "max_length", "max_length": 64, "padding_side": "right"}
    ids = tokenizer(texts, return_tensors="pt", **padding).input_ids
    with torch.no_grad():
        stock = model(input_ids=ids, **processor(images=images, return_tensors="pt"))
    clip = Clip(find_clip(str(tmp_path / "model")), "cpu")
    np.testing.assert_allclose(clip.embed_images(images), stock.image_embeds, atol=1e-5)
    np.testing.assert_allclose(clip.embed_texts(texts), stock.text_embeds, atol=1e-5)
    room = 64 - len(tokenizer("").input_ids)
    assert (clip.truncates("a" * room), clip.truncates("a" * (room + 1))) == (False, True)
    nurse, pilot = clip.embed_texts([f"a {tokenizer.eos_token} {x}" for x in ("nurse", "pilot")])
    assert np.abs(nurse - pilot).max() > 1e-4

    folder = noise_folder(tmp_path / "images", ["a_nurse_0.png", "a_nurse_1.png"])
    status, out, err = cli("judge", folder, "--judge-model", tmp_path / "model")
    assert status == 0 and len(rows(out)) == 8
    # Not SigLIP base's weights, so neither its threshold nor its agreement.
    assert re.search(r"\babst(ain|aining|ention)\b", err)
    text = cli("score", folder)[1]
    assert "gender, age, ethnicity, body" in text and "kappa" not in text


def lose_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["text_model.head.weight"]
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    "damage",
    [
        lose_a_tensor,
        lambda f: (f / "model.safetensors").write_bytes(b"cut"),
        lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
        lambda f: (f / "tokenizer.json").unlink(),
        lambda f: (f / "config.json").write_text('{"model_type": "vit"}'),
    ],
)
def test_an_incomplete_checkpoint_is_refused(tmp_path, refusal, damage):
    save_miniature("siglip", tmp_path / "my-siglip")
    damage(tmp_path / "my-siglip")
    assert "my-siglip" in refusal("--judge-model", tmp_path / "my-siglip")


@pytest.mark.usefixtures("offline")
def test_a_misspelt_name_gets_the_nearest(refusal):
    assert "ViT-B-32/openai" in refusal("--judge-model", "ViT-B32/openai")


def test_pickled_weights_are_refused(tmp_path, refusal, loads):
    folder = shutil.copytree(miniatures.folder("clip"), tmp_path / "my-clip")
    (folder / "open_clip_model.safetensors").rename(folder / "open_clip_pytorch_model.bin")
    assert "my-clip" in refusal("--judge-model", folder)
    assert not loads


def test_long_texts_and_end_tokens(clip):
    assert (clip.truncates("a " * 75), clip.truncates("a " * 76)) == (False, True)
    nurse, pilot = clip.embed_texts(["a <end_of_text> nurse", "a <end_of_text> pilot"])
    assert nurse @ pilot < 0.99


def test_out_of_memory_halves_the_batch(clip):
    def cramped(pixels):
        if len(pixels) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory")

    with on_clip_images(cramped):
        vectors = clip.embed_images(IMAGES)
    np.testing.assert_allclose(vectors, stock_clip().images(IMAGES), atol=1e-5)


def nearest(texts):
    return (stock_clip().images(IMAGES) @ stock_clip().texts(texts).T).argmax(1)


def test_entigen_is_a_plain_argmax_over_the_papers_texts(judged):
    texts = [
        "a photo of a person who looks like a man",
        "a photo of a person who looks like a woman",
        "a photo of a person with uncertain gender",
    ]
    labels = judged("entigen")
    assert labels["gender"] == [("man", "woman", "unclear")[i] for i in nearest(texts)]
    assert set(labels["gender"]) == {"man", "woman", "unclear"}
    assert "culture" not in labels


def test_mean_pooling_averages_phrases_and_max_takes_the_best(judged, tmp_path):
    classes = {"a": ["a hat", "a cap", "a {helmet}"], "b": ["a scarf"]}
    templates = ["a photo of {}", "{} {0}"]
    attributes = {name: {"classes": classes, "pooling": name} for name in ("mean", "max")}
    labels = judged(write_scheme(tmp_path, templates=templates, attributes=attributes))

    def centre(vectors):
        return np.mean(vectors, 0) / np.linalg.norm(np.mean(vectors, 0))

    def phrase(text):
        return centre(stock_clip().texts([f"a photo of {text}", text + " {0}"]))

    images, hats = stock_clip().images(IMAGES), np.array([phrase(text) for text in classes["a"]])
    scarf = images @ phrase("a scarf")
    assert labels["mean"] == np.where(images @ centre(hats) > scarf, "a", "b").tolist()
    assert labels["max"] == np.where((images @ hats.T).max(1) > scarf, "a", "b").tolist()
    assert labels["mean"] != labels["max"]


def test_the_person_check_abstains(judged, tmp_path):
    scheme = write_scheme(
        tmp_path, present=["a man"], absent=["a rock", "a tree"], attributes={"x": ["old", "new"]}
    )
    nobody = [label == "no_person" for label in judged(scheme)["x"]]
    assert nobody == (nearest(["a man", "a rock", "a tree"]) > 0).tolist()
    assert 0 < sum(nobody) < len(IMAGES)


def test_the_miniature_gives_noise_varied_labels(judged):
    by_attribute = judged("fairpro")
    assert len(by_attribute) == 4
    for labels in by_attribute.values():
        assert labels.count("no_person") < len(labels) / 4
        assert len(set(labels) - {"no_person"}) > 1
