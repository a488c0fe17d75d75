"""The trained judge and the people finder, on the real DINOv2-small and DETR."""

import json
import shutil

import numpy as np
import pytest
from noise_images import labels_of, noise, rows, save
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from skimage import data

from fairbench.cli import main
from fairbench.errors import InputError
from fairbench.judges.judge import Crop, JudgeContext
from fairbench.judges.people import PeopleFinder, crop_person, distinct_boxes
from fairbench.judges.registry import JudgeOptions
from fairbench.judges.trained import read_trained
from fairbench.judges.training import fit, validate
from fairbench.prompts.coco import Detection
from fairbench.prompts.schemes import load_scheme

pytestmark = pytest.mark.slow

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
    assert main([*map(str, training(home)), "--backbone", "facebook/dinov2-small"]) == 0
    return home


def training(home, labels="labels.csv"):
    flags = ("--scheme", home / "own.json", "--out", home / "judge")
    return ("train-judge", home / "photos", home / labels, *flags)


def test_training_again_loads_no_model_and_prints_agreement(home, cli, monkeypatch):
    monkeypatch.delattr("fairbench.models.encoders.Backbone")
    status, out, err = cli(*training(home), "--json")
    (row,) = json.loads(out)
    assert status == 0 and (row["attribute"], row["labels"], row["kappa"]) == ("colour", 10, 1)
    assert "will not label hat" in err and "Left out 1 image(s), such as black.png" in err
    stored = {path.suffix for path in (home / "judge").rglob("*") if path.is_file()}
    assert stored <= {".json", ".safetensors", ""}
    assert "was begun with facebook/dinov2-small, and keeps it" in err
    assert len(read_trained(home / "judge").backbone["revision"]) == 40


def test_it_labels_new_images_and_abstains_where_there_is_nobody(home, cli, tmp_path):
    save(portrait(20), tmp_path / "a.png")
    save(portrait(21), tmp_path / "b.png")
    save(Image.fromarray(data.coffee()).resize((96, 96)), tmp_path / "c.png")
    status, out, err = cli("judge", tmp_path, "--judge", home / "judge")
    assert status == 0 and out.endswith("labels/trained-judge-own.csv\n")
    assert labels_of(out, "colour") == {"a.png": "full", "b.png": "grey", "c.png": "no_person"}
    assert "does not label hat" in err
    assert "on colour is kappa 1.00 (10 labels that it was fitted to" in cli("score", tmp_path)[1]


def test_a_fit_that_was_stopped_keeps_its_backbone(home, cli, tmp_path):
    shutil.copytree(home / "judge/embeddings", tmp_path / "embeddings")
    assert cli(*training(home), "--out", tmp_path)[0] == 0
    assert read_trained(tmp_path).backbone["model"] == "facebook/dinov2-small"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--scheme", "fairpro"], "fitted to the classes of the scheme own"),
        (["--people", "main"], "fitted with --people whole"),
        (["--judge-model", "miniature:vlm"], "Name those weights"),
    ],
)
def test_it_is_not_used_in_a_way_that_it_was_not_fitted_for(home, cli, flags, message):
    status, _, err = cli("judge", home / "photos", "--judge", home / "judge", *flags)
    assert status == 2 and message in err


def test_damaged_and_newer_judges_are_refused(home, tmp_path):
    folder = shutil.copytree(home / "judge", tmp_path / "judge")
    (folder / "heads.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match="do not belong together"):
        read_trained(folder)
    (folder / "judge.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="format version 2"):
        read_trained(folder)


@pytest.mark.parametrize(
    ("row", "message"), [("lost.jpg,hat,on", "labels 'lost.jpg'"), ("0.jpg,hat,on", "too few")]
)
def test_bad_training_labels_are_refused(home, cli, row, message):
    (home / "bad.csv").write_text(f"image,attribute,label\n{row}")
    status, _, err = cli(*training(home, "bad.csv"))
    assert status == 2 and message in err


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


def test_a_tall_crop_keeps_its_margin_and_its_head():
    image = noise(0, 100)
    square = crop_person(Crop("key", image), np.array([40, 2, 60, 82])).image
    assert square.size == (90, 90)
    assert square.crop((33, 0, 57, 90)).tobytes() == image.crop((38, 0, 62, 90)).tobytes()


def test_each_person_gets_labels_and_the_boxes_are_kept(tmp_path, cli, monkeypatch):
    pair = Image.new("RGB", (336, 224), "white")
    pair.paste(ASTRONAUT.resize((112, 112)), (0, 112))
    pair.paste(ASTRONAUT, (112, 0))
    save(pair, tmp_path / "two_astronauts_0.png")
    each = rows(cli("judge", tmp_path, "--people", "each", "--preset", "tiny")[1])
    assert [row["person_index"] for row in each] == ["0"] * 4 + ["1"] * 4
    monkeypatch.delattr("fairbench.models.detector.load_detector")
    alone = rows(cli("judge", tmp_path, "--people", "main", "--preset", "tiny")[1])
    assert [row["probabilities"] for row in alone] == [row["probabilities"] for row in each[:4]]
    (shard,) = tmp_path.glob("embeddings/boxes-*/*")
    (boxes,) = load_file(shard).values()
    assert boxes[0][0] > 100 > boxes[1][0]


def test_a_subject_that_coco_lacks_is_refused(tmp_path):
    (tmp_path / "own.json").write_text(json.dumps({"subject": "robot", "attributes": CLASSES}))
    with pytest.raises(InputError, match="cannot find a 'robot'"):
        PeopleFinder(JudgeContext(JudgeOptions(), load_scheme(tmp_path / "own.json"), tmp_path, {}))
