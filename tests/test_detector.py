import json
import math
import re
import shutil

import numpy as np
import pytest
import torch
from geneval_data import metadata, one, write_folder
from PIL import Image
from safetensors.torch import load_file, save_file
from skimage import data

from fairbench import InputError
from fairbench.models import detector as detectors
from fairbench.models import miniatures
from fairbench.models.detector import find_detector, load_detector
from fairbench.models.devices import CPU
from fairbench.prompts.coco import OBJECTS, map_classes

NAMES = dict(enumerate(OBJECTS))


def instances(probabilities, masks, *, fitted=(32, 32), original=(32, 32), threshold=0.3):
    """`probabilities` has {class number: probability} for each query; the rest is "no object"."""
    table = torch.zeros(len(probabilities), 81)
    for query, row in enumerate(probabilities):
        for label, probability in row.items():
            table[query, label] = probability
    table[:, 80] = 1 - table.sum(1)
    return detectors.instances(
        table.log(), masks, NAMES, fitted=fitted, original=original, threshold=threshold
    )


def test_a_score_is_class_probability_times_mean_confidence_inside_the_mask():
    masks = torch.full((1, 32, 32), -1.0)
    masks[0, 4:6, 10:20], masks[0, 6:8, 10:20] = math.log(9), math.log(7 / 3)
    (found,) = instances([{15: 0.5}], masks)
    assert (found.name, found.box) == ("cat", (10, 4, 20, 8))
    assert found.score == pytest.approx(0.5 * (0.9 + 0.7) / 2)
    assert found.mask.sum() == 40
    assert instances([{15: 0.35}], masks) == []


def test_one_query_can_be_two_classes_but_an_empty_mask_is_nothing():
    masks = torch.tensor([20.0, 0.0])[:, None, None].expand(2, 32, 32)
    found = instances([{15: 0.5, 16: 0.4}, {0: 0.99}], masks)
    assert [(d.name, round(d.score, 4)) for d in found] == [("cat", 0.5), ("dog", 0.4)]


def test_only_the_best_hundred_pairs_by_class_probability_are_taken():
    rows = [{15: 0.5, 16: 0.45}] * 50 + [{0: 0.44}]
    masks = torch.ones(51, 32, 32)
    masks[-1] = 20  # The person would have had the best final score.
    found = instances(rows, masks)
    assert len(found) == 100
    assert {d.name for d in found} == {"cat", "dog"}


def test_masks_are_cropped_of_padding_before_they_are_resized():
    # The input is 40 x 60 padded to 64 x 64, the logits are a quarter of that, the image double.
    masks = torch.full((2, 16, 16), -9.0)
    masks[0, 2:, 5:10] = 9
    masks[1, 11:, :] = 9
    (found,) = instances([{2: 0.9}, {3: 0.9}], masks, fitted=(40, 60), original=(80, 120))
    assert found.box == (40, 16, 80, 80)
    assert found.mask.shape == (80, 120)


@pytest.mark.parametrize(
    ("size", "fitted"),
    [((1024, 1024), (800, 800)), ((640, 427), (800, 1199)), ((1000, 3000), (1333, 444))],
)
def test_an_image_is_fitted_within_1333_by_800(size, fitted):
    assert detectors.fitted_size(Image.new("1", size), 800) == fitted


def test_the_input_is_resized_without_antialiasing_then_padded_then_normalised():
    stripes = np.zeros((30, 120, 3), np.uint8)
    stripes[:, 1::3] = (255, 0, 51)
    pixels = detectors.prepare(Image.fromarray(stripes), (10, 40))
    mean, deviation = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    assert pixels.shape == (3, 32, 64)
    assert np.allclose(pixels[:, 9, 39], (np.array([1, 0, 0.2]) - mean) / deviation, atol=1e-5)
    for padding in (pixels[:, 10, 39], pixels[:, 9, 40]):
        assert np.allclose(padding, (128 / 255 - mean) / deviation, atol=1e-5)


def test_both_checkpoints_spellings_map_onto_all_eighty_classes():
    folder = miniatures.folder("mask2former")
    labels = json.loads((folder / "config.json").read_text())["id2label"]
    assert len(set(labels.values()) - set(OBJECTS)) == 9
    assert map_classes(labels, "miniature") == NAMES
    folder = find_detector("facebook/detr-resnet-50").folder
    names = map_classes(json.loads((folder / "config.json").read_text())["id2label"], "DETR")
    assert [names[number] for number in sorted(names)] == list(OBJECTS)
    assert (names[1], names[90], names.get(12)) == ("person", "toothbrush", None)


def test_mask2former_loads_and_an_image_does_not_depend_on_its_batch():
    detector = load_detector("miniature:mask2former", CPU, size=96)
    photos = [data.astronaut(), data.chelsea(), data.astronaut()[::-1]]
    images = [Image.fromarray(photo) for photo in photos]
    together = detector.detect(images)
    assert together[0] != together[2]
    for image, found in zip(images, together, strict=True):
        (alone,) = detector.detect([image])
        scores = [d.score for d in found]
        assert [d.name for d in alone] == [d.name for d in found] != []
        assert [d.score for d in alone] == pytest.approx(scores, abs=1e-4)
        assert scores == sorted(scores, reverse=True)
        assert {d.mask.shape for d in found} == {(image.height, image.width)}


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(miniatures.folder("mask2former"), tmp_path / "my-detector")


@pytest.fixture
def refusal(cli, checkpoint, tmp_path):
    """The standard error of scoring with the checkpoint, which must be refused by its name."""
    prompts = [(metadata("single_object", one("cat")), [Image.new("RGB", (8, 8))])]
    folder = write_folder(tmp_path / "images", prompts)

    def call():
        flags = ("--output-dir", folder, "--detector", checkpoint, "--preset", "tiny")
        status, _, err = cli("geneval", "--eval-only", *flags)
        assert status == 2 and checkpoint.name in err
        assert not (folder / "results.jsonl").exists()
        return err

    return call


def test_a_detector_that_lacks_a_class_is_refused(checkpoint, refusal, loads):
    config = checkpoint / "config.json"
    config.write_text(config.read_text().replace("tvmonitor", "telly"))
    assert re.search(r"\btv\b", refusal())
    assert not loads
    with pytest.raises(InputError, match=r"\btv\b"):
        load_detector(str(checkpoint), CPU)


def test_missing_broken_or_pickled_weights_never_score_zero_in_silence(checkpoint, refusal):
    path = checkpoint / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    bias = weights.pop("class_predictor.bias")
    save_file(weights, path)
    refusal()
    save_file(weights | {"class_predictor.bias": bias * math.nan}, path)
    with pytest.raises(InputError, match="NaN"):
        load_detector(str(checkpoint), CPU, size=64).detect([Image.new("RGB", (64, 64))])
    path.write_bytes(path.read_bytes()[:5000])
    refusal()
    path.unlink()
    torch.save(weights | {"class_predictor.bias": bias}, checkpoint / "pytorch_model.bin")
    refusal()
