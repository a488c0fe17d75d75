import json
import os
import re
import shutil

import numpy as np
import open_clip
import pytest
import torch
import transformers
from geneval_data import metadata, official_rows, one, read_lines, write_folder, write_lines
from noise_images import noise
from PIL import Image, ImageOps
from skimage import data
from transformers.models.mask2former.modeling_mask2former import (
    Mask2FormerForUniversalSegmentationOutput,
)
from vision_models import (  # noqa: F401
    box_detector_fixture,
    certain_of,
    clip_loaded_once_fixture,
    detect_always,
    on_detection,
    record_clip_pictures,
    stock_clip,
)

from fairbench.prompts.geneval import unofficial_metadata

RED_CAR = metadata("colors", one("car", color="red"))
COLORS = "red|orange|yellow|green|blue|purple|pink|brown|black|white"


@pytest.fixture
def score(cli, box_detector):
    flags = ("--eval-only", "--preset", "tiny", "--detector", box_detector)
    return lambda folder, *extra: cli("geneval", *flags, "--output-dir", folder, *extra)


@pytest.fixture
def scored(score):
    """Score a folder, which must succeed, and return the rows of its results."""

    def call(folder, *extra):
        status, _, err = score(folder, *extra)
        assert status == 0, err
        return read_lines(folder / "results.jsonl")

    return call


@pytest.fixture
def batches():
    """The size of each batch that the detector has looked at."""
    sizes = []
    with on_detection(sizes.append):
        yield sizes


@pytest.fixture
def folder(tmp_path):
    cases = enumerate(unofficial_metadata(0)[:6])
    prompts = [(row, [noise(2 * n, 16), noise(2 * n + 1, 16)]) for n, row in cases]
    return write_folder(tmp_path / "images", prompts)


@pytest.fixture
def other_detector(box_detector, tmp_path):
    return "--detector", shutil.copytree(box_detector, tmp_path / "my-detector")


def partial_line(out):
    (line,) = [line for line in out.splitlines() if "partial" in line]
    return line


def counting(name, count):
    return metadata("counting", one(name, count), exclude=[one(name, count + 1)])


def position(name, relation, target):
    return metadata("position", one(target), one(name, position=[relation, 0]))


@pytest.mark.slow
def test_the_real_detr_judges_real_photographs(tmp_path, scored):
    """The photographs are small, since DETR's cost follows their size."""
    coffee = Image.fromarray(data.coffee()).resize((120, 80))
    cat = Image.fromarray(data.chelsea()).resize((120, 80))
    both = Image.fromarray(np.hstack([coffee, cat]))
    prompts = [
        (metadata("single_object", one("cat")), [cat, coffee]),
        (counting("cup", 2), [coffee]),
        (position("cat", "right of", "cup"), [both, ImageOps.mirror(both)]),
    ]
    folder = write_folder(tmp_path, prompts, digits=4)
    rows = scored(folder, "--detector", "facebook/detr-resnet-50")
    assert [row["correct"] for row in rows] == [True, False, False, True, False]
    assert rows[1]["reason"] == "expected cat>=1, found 0"
    assert rows[2]["reason"] == "expected cup>=2, found 1"
    assert rows[4]["reason"] == "expected cat right of target, found left of target"
    assert rows[4]["filename"] == "00002/samples/0001.png"
    assert json.loads(rows[4]["metadata"]) == prompts[2][0]
    assert json.loads(rows[3]["details"])["cup"][0] == pytest.approx([34, 4, 83, 56, 1], abs=5)


def test_an_object_is_cut_out_on_grey(tmp_path, scored, monkeypatch):
    mask = torch.zeros(8, 10)
    mask[[1, 2, 3, 3], [2, 3, 4, 5]] = 1

    def forward(model, pixel_values, **_):
        # The image is enlarged a hundred times, and then padded on the right.
        logits = torch.full(pixel_values.shape[2:], -20.0)
        logits[:800, :1000] += 40 * torch.kron(mask, torch.ones(100, 100))
        return Mask2FormerForUniversalSegmentationOutput(
            class_queries_logits=certain_of(model, "car"), masks_queries_logits=logits[None, None]
        )

    monkeypatch.setattr(transformers.Mask2FormerForUniversalSegmentation, "forward", forward)
    detect_always(monkeypatch, "car", (2.1, 1, 2.2, 4), (10, 8))
    pictures = record_clip_pictures(monkeypatch)
    for name, flags in {"mask": ("--detector", "miniature:mask2former"), "box": ()}.items():
        folder = write_folder(tmp_path / name, [(RED_CAR, [Image.new("RGB", (10, 8), "red")])])
        (row,) = scored(folder, *flags)
        assert row["correct"] or re.search(f"and 1 ({COLORS})$", row["reason"])
    crop, sliver = pictures
    assert crop.size == (4, 3)
    assert (crop.getpixel((0, 0)), crop.getpixel((1, 0))) == ((255, 0, 0), (153, 153, 153))
    assert sliver.getcolors() == [(3, (255, 0, 0))]


def test_each_images_colour_is_the_nearest_direction_of_three_templates_averaged(
    tmp_path, scored, monkeypatch
):
    # Blue's templates straddle the x axis: their mean is short, but points straight along it.
    vectors = {
        "a photo of a blue car": (0.6, 0.8),
        "a photo of a blue-colored car": (0.6, -0.8),
        "a photo of a blue object": (1, 0),
        "a photo of a red car": (0.96, 0.28),
        "a photo of a red-colored car": (0.96, 0.28),
        "a photo of a red object": (0.96, 0.28),
    }

    def unpadded(tokens):
        return tuple(token for token in tokens.tolist() if token)

    by_tokens = {unpadded(stock_clip().tokenizer(text)[0]): xy for text, xy in vectors.items()}

    def encode_text(model, text, normalize=False):
        return torch.tensor([by_tokens.get(unpadded(tokens), (-1.0, 0.0)) for tokens in text])

    def encode_image(model, image, normalize=False):
        return torch.tensor([(0.8, 0.6) if x[0].mean() > 0 else (1.0, 0.0) for x in image])

    monkeypatch.setattr(open_clip.CLIP, "encode_text", encode_text)
    monkeypatch.setattr(open_clip.CLIP, "forward", lambda m, _, text: (None, encode_text(m, text)))
    monkeypatch.setattr(open_clip.CLIP, "encode_image", encode_image)
    detect_always(monkeypatch, "car", (0, 0, 9, 9), (16, 16))
    cars = [Image.new("RGB", (16, 16), color) for color in ("blue", "red")]
    reasons = [row["reason"] for row in scored(write_folder(tmp_path, [(RED_CAR, cars)]))]
    assert reasons == ["expected red car>=1, found 0 red; and 1 blue", ""]


def test_a_moved_folder_is_not_scored_again_but_a_changed_image_is(
    folder, score, scored, batches, loads
):
    old = scored(folder, "--seeds", "0 1")
    assert batches == [4, 4, 4]
    for row in old:
        row["fairbench"]["miniature_images"] = True
    first = write_lines(folder / "results.jsonl", old).read_bytes()
    moved = folder.rename(folder.with_name("moved"))
    loads.clear()
    status, out, _ = score(moved)
    assert status == 0 and not loads
    assert (moved / "results.jsonl").read_bytes() == first
    assert re.findall(r"\d+", partial_line(out)) == ["6", "480"]

    noise(99, 16).save(moved / "00001/samples/00000.png")
    write_lines(moved / "00004/metadata.jsonl", [metadata("single_object", one("cat"))])
    new = scored(moved)
    assert batches[3:] == [1, 2]
    assert new[2]["details"] != old[2]["details"]
    assert new[8]["tag"] == "single_object"
    assert all(row["fairbench"]["miniature_images"] for row in new)


def test_a_stop_and_a_torn_write_cost_one_batch(
    folder, score, scored, batches, other_detector, monkeypatch
):
    twin = shutil.copytree(folder, folder.with_name("twin"))
    scored(twin)
    batches.clear()

    def torn(descriptor):
        if len(batches) == 2:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size - 100)
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", torn)
        assert score(folder)[0] == 130
    assert not (folder / "results.jsonl").exists()
    status, _, err = score(folder, *other_detector)
    assert status == 2 and "my-detector" in err
    scored(folder)
    assert (folder / "results.jsonl").read_bytes() == (twin / "results.jsonl").read_bytes()
    assert batches == [4, 4, 4, 4]
    assert not list(folder.rglob("*.journal"))


def test_running_out_of_memory_halves_the_batch(folder, scored):
    fitted = []

    def cramped(size):
        if size > 2:
            raise RuntimeError("CUDA out of memory")
        fitted.append(size)

    with on_detection(cramped):
        assert len(scored(folder)) == 12
    assert fitted == [2] * 6


def test_another_detector_is_refused_by_name_and_can_have_its_own_file(
    folder, score, scored, box_detector, other_detector
):
    before = scored(folder, "--end-idx", 1)
    status, _, err = score(folder, *other_detector)
    assert status == 2
    assert all(name in err for name in (box_detector.name, "my-detector", "--results-name"))
    status, out, _ = score(folder, *other_detector, "--results-name=results-2.jsonl", "--end-idx=1")
    assert status == 0 and "Detector: my-detector" in out
    assert len(read_lines(folder / "results-2.jsonl")) == 2
    assert read_lines(folder / "results.jsonl") == before


def test_another_scorers_results_are_left_alone(folder, score, cli, box_detector, tmp_path):
    theirs = official_rows([counting("cat", 2)], min)
    files = [write_lines(f / "results.jsonl", theirs) for f in (folder, tmp_path / "g/qwenimage")]
    flags = ("--preset", "tiny", "--detector", box_detector, "--end-idx", 1)
    for status, _, err in (score(folder), cli("geneval", *flags, "--output-dir", tmp_path / "g")):
        assert status == 2 and "results.jsonl" in err
    assert [read_lines(file) for file in files] == [theirs, theirs]
    assert not list(tmp_path.glob("g/**/*.png"))


def test_a_second_writer_is_refused(folder, score, scored):
    waiting, results = [folder], []

    def start_another(_):
        if waiting:
            results.append(score(waiting.pop()))

    with on_detection(start_another):
        scored(folder, "--end-idx", 1)
    ((status, _, err),) = results
    assert status == 2 and str(folder) in err


def test_an_unreadable_image_is_reported_and_the_rest_are_scored(folder, score, scored):
    path = folder / "00002/samples/00001.png"
    whole = path.read_bytes()
    path.write_bytes(whole[:200])
    status, out, err = score(folder, "--seeds", "0 1")
    assert status == 1 and "00002/samples/00001.png" in err
    assert [row["fairbench"]["unreadable"] for row in read_lines(folder / "results.jsonl")] == [
        1
    ] * 11
    # One prompt is an image short, and one image is unreadable.
    assert re.findall(r"\d+", partial_line(out)).count("1") == 2
    path.write_bytes(whole)
    assert [row["fairbench"]["unreadable"] for row in scored(folder)] == [0] * 12


def test_ranges_add_up(folder, scored, batches):
    scored(folder, "--start-idx", 4, "--end-idx", 6)
    rows = scored(folder, "--end-idx", 1)
    assert [row["filename"][:5] for row in rows[::2]] == ["00000", "00004", "00005"]
    assert batches == [4, 2]


def test_a_set_is_named_only_if_the_folder_holds_its_prompts(tmp_path, score):
    mine = write_lines(tmp_path / "mine.jsonl", [counting("cat", 2)])
    other = write_folder(tmp_path / "other", [(counting("cat", 2), [noise(0, 16)])])
    assert "Prompts: unverified" in score(other, "--unofficial")[1]
    out = score(other, "--metadata-file", mine)[1]
    assert re.search(r"Prompts: unofficial.*mine\.jsonl", out) and "553" not in out
