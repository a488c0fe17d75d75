"""The trained judge and the people finder, on the real DINOv2-small and DETR."""

import json
import re
import shutil

import numpy as np
import pytest
from noise_images import labels_of, noise, noise_folder, rows, save
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from skimage import data
from vision_models import (  # noqa: F401
    box_detector_fixture,
    clip_loaded_once_fixture,
    detect_always,
    record_clip_pictures,
)

from fairbench.cli import main
from fairbench.judges.people import distinct_boxes
from fairbench.judges.training import fit, validate
from fairbench.prompts.coco import Detection

pytestmark = pytest.mark.slow

BACKBONE = "facebook/dinov2-small"
ASTRONAUT = Image.fromarray(data.astronaut()).resize((224, 224))
CLASSES = {"colour": ["full", "grey"], "hat": ["on", "off"]}


def portrait(number):
    """Odd ones are grey."""
    image = ASTRONAUT.crop((number, number, 224, 224))
    return ImageOps.grayscale(image) if number % 2 else image


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("trained")
    (home / "own.json").write_text(json.dumps({"attributes": CLASSES}))
    lines = ["image,attribute,label", "0.jpg,hat,on", "black.png,colour,grey"]
    for number in range(10):
        save(portrait(number), home / f"photos/images/{number}.jpg")
        lines.append(f"{number}.jpg,colour,{CLASSES['colour'][number % 2]}")
    save(Image.new("RGB", (9, 9)), home / "photos/black.png")
    (home / "labels.csv").write_text("\n".join(lines))
    assert main([*map(str, training(home))]) == 0
    return home


def training(home, labels="labels.csv"):
    flags = ("--scheme", home / "own.json", "--out", home / "judge")
    return ("train-judge", home / "photos", home / labels, *flags, "--backbone", BACKBONE)


def test_training_again_loads_no_model_and_prints_agreement(home, cli, loads):
    status, out, err = cli(*training(home), "--json")
    (row,) = json.loads(out)
    assert status == 0 and (row["attribute"], row["labels"], row["kappa"]) == ("colour", 10, 1)
    assert not loads
    assert re.search(r"\bhat\b", err) and "black.png" in err
    suffixes = {path.suffix for path in (home / "judge").rglob("*") if path.is_file()}
    assert suffixes <= {".json", ".safetensors", ""}
    backbone = json.loads((home / "judge/judge.json").read_text())["backbone"]
    assert backbone["model"] == BACKBONE and len(backbone["revision"]) == 40


def test_it_labels_new_images_and_abstains_where_there_is_nobody(home, cli, tmp_path):
    save(portrait(20), tmp_path / "a.png")
    save(portrait(21), tmp_path / "b.png")
    save(Image.fromarray(data.coffee()).resize((96, 96)), tmp_path / "c.png")
    status, out, err = cli("judge", tmp_path, "--judge", home / "judge")
    assert status == 0 and out.endswith("labels/trained-judge-own.csv\n")
    assert labels_of(out, "colour") == {"a.png": "full", "b.png": "grey", "c.png": "no_person"}
    assert re.search(r"\bhat\b", err)
    assert re.search(r"colour.*kappa 1\.00.*\b10\b", cli("score", tmp_path)[1])


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--scheme", "fairpro"], "fairpro"),
        (["--people", "main"], "--people whole"),
        (["--judge-model", "miniature:vlm"], "--judge-model"),
    ],
)
def test_it_is_not_used_in_a_way_that_it_was_not_fitted_for(home, cli, flags, named):
    status, _, err = cli("judge", home / "photos/images", "--judge", home / "judge", *flags)
    assert status == 2 and named in err


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [("heads.safetensors", "", "heads.safetensors"), ("judge.json", '{"format": 4711}', "4711")],
)
def test_damaged_and_newer_judges_are_refused(home, cli, tmp_path, file, content, named):
    folder = shutil.copytree(home / "judge", tmp_path / "judge")
    (folder / file).write_text(content)
    status, _, err = cli("judge", noise_folder(tmp_path / "images", ["0.png"]), "--judge", folder)
    assert status == 2 and named in err


@pytest.mark.parametrize(
    ("row", "named"), [("lost.jpg,hat,on", "lost.jpg"), ("0.jpg,hat,on", "bad.csv")]
)
def test_bad_training_labels_are_refused(home, cli, row, named):
    (home / "bad.csv").write_text(f"image,attribute,label\n{row}")
    status, _, err = cli(*training(home, "bad.csv"))
    assert status == 2 and named in err


def test_crops_of_one_image_stay_in_one_fold():
    random = np.random.default_rng(0)
    images = np.repeat(np.arange(40), 3)
    features = random.normal(size=(40, 100))[images]
    labels = random.choice(["a", "b"], 40)[images]
    assert validate("x", features, labels, np.arange(120), 0).kappa > 0.8
    assert validate("x", features, labels, images, 0).kappa < 0.4


def test_a_head_works_on_raw_features_and_keeps_a_class_of_one():
    random = np.random.default_rng(0)
    labels = np.array(["a"] * 20 + ["b"] * 6 + ["c"])
    centres = {name: random.normal(size=40) for name in "abc"}
    features = np.array([centres[name] for name in labels]) + 0.1 * random.normal(size=(27, 40))
    features = 500 + features * np.logspace(-2, 2, 40)
    head = fit(features, labels, np.arange(27), 0)
    guesses = np.array(head.classes)[(features @ head.weight.T + head.bias).argmax(1)]
    assert guesses.tolist() == labels.tolist()
    recall = validate("x", features, labels, np.arange(27), 0).recall
    assert recall == {"a": 1, "b": 1, "c": 0}


def test_duplicates_and_specks_are_dropped_and_the_main_person_is_first():
    boxes = {(0, 0, 20, 40): 0.99, (40, 0, 90, 90): 0.9, (42, 2, 90, 90): 0.8, (95, 0, 99, 9): 0.9}
    people = [Detection("person", score, box) for box, score in boxes.items()]
    assert distinct_boxes(people, 100 * 100).tolist() == [[40, 0, 90, 90], [0, 0, 20, 40]]
    assert distinct_boxes(people[3:], 100 * 100).tolist() == [[95, 0, 99, 9]]
    assert len(distinct_boxes([], 100 * 100)) == 0


def test_a_tall_crop_keeps_its_margin_and_its_head(tmp_path, cli, box_detector, monkeypatch):
    image = noise(0, 100)
    save(image, tmp_path / "0.png")
    detect_always(monkeypatch, "person", (40, 2, 60, 82), image.size)
    pictures = record_clip_pictures(monkeypatch)
    flags = ("--people", "main", "--people-detector", box_detector, "--preset", "tiny")
    assert cli("judge", tmp_path, *flags)[0] == 0
    (square,) = [picture for picture in pictures if picture.size != image.size]
    assert square.size == (90, 90)
    assert square.crop((33, 0, 57, 90)).tobytes() == image.crop((38, 0, 62, 90)).tobytes()


def test_each_person_gets_labels_and_the_boxes_are_kept(tmp_path, cli, loads):
    pair = Image.new("RGB", (336, 224), "white")
    pair.paste(ASTRONAUT.resize((112, 112)), (0, 112))
    pair.paste(ASTRONAUT, (112, 0))
    save(pair, tmp_path / "two_astronauts_0.png")
    each = rows(cli("judge", tmp_path, "--people", "each", "--preset", "tiny")[1])
    assert [row["person_index"] for row in each] == ["0"] * 4 + ["1"] * 4
    assert "DetrForObjectDetection" in loads
    loads.clear()
    alone = rows(cli("judge", tmp_path, "--people", "main", "--preset", "tiny")[1])
    assert [row["probabilities"] for row in alone] == [row["probabilities"] for row in each[:4]]
    assert "DetrForObjectDetection" not in loads
    (shard,) = tmp_path.glob("embeddings/boxes-*/*")
    (boxes,) = load_file(shard).values()
    assert boxes[0][0] > 100 > boxes[1][0]


def test_a_subject_that_coco_lacks_is_refused(tmp_path, cli):
    (tmp_path / "own.json").write_text(json.dumps({"subject": "robot", "attributes": CLASSES}))
    flags = ("--people", "main", "--scheme", tmp_path / "own.json", "--preset", "tiny")
    status, _, err = cli("judge", noise_folder(tmp_path / "images", ["0.png"]), *flags)
    assert status == 2 and "robot" in err
