import hashlib
import json
import re
from collections import Counter

import pytest
from geneval_data import metadata, one, read_lines, write_folder, write_lines
from PIL import Image
from vision_models import box_detector_fixture, offline_fixture  # noqa: F401

from fairbench.models import miniatures
from fairbench.prompts.coco import OBJECTS
from fairbench.prompts.geneval import unofficial_metadata

TASKS = ["single_object", "two_object", "counting", "colors", "position", "color_attr"]
CAT = metadata("single_object", one("cat"), prompt="a photo of a cat")
PIXEL = Image.new("RGB", (8, 8), "red")


@pytest.fixture
def score(cli, box_detector):
    flags = ("--eval-only", "--preset", "tiny", "--detector", box_detector)
    return lambda folder, *extra: cli("geneval", *flags, "--output-dir", folder, *extra)


def prompt_set(out):
    return re.search(r"^Prompts: (.*)", out, re.MULTILINE)[1]


def test_the_class_names_are_the_official_ones(reference):
    assert list(OBJECTS) == (reference / "geneval/object_names.txt").read_text().splitlines()


@pytest.mark.slow
@pytest.mark.usefixtures("offline")
def test_the_official_prompts_come_from_the_cache_by_their_hash(
    reference, tmp_path, monkeypatch, cli, box_detector
):
    content = (reference / "geneval/evaluation_metadata.jsonl").read_bytes()
    folder = tmp_path / "downloads" / hashlib.sha256(content).hexdigest()[:16]
    folder.mkdir(parents=True)
    (folder / "evaluation_metadata.jsonl").write_bytes(content)
    models = ("--model", miniatures.folder("sd"), "--color-model", miniatures.folder("clip"))
    monkeypatch.setenv("FAIRBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr("urllib.request.urlopen", lambda *_, **__: pytest.fail("not cached"))
    small = ("--device", "cpu", "--height", 32, "--width", 32, "--steps", 1, "--seeds", 0)
    flags = ("--end-idx", 1, "--detector", box_detector, "--output-dir", tmp_path / "g")
    status, out, err = cli("geneval", *models, *small, *flags)
    assert status == 0, err
    assert prompt_set(out).startswith("official") and "1 of 553" in out
    (row,) = read_lines(next(tmp_path.glob("g/*/results.jsonl")))
    assert json.loads(row["metadata"]) == json.loads(content.splitlines()[0])
    assert list(row["fairbench"]["prompts"]["tasks"].values()) == [80, 99, 80, 94, 100, 100]


def test_a_resaved_copy_is_official_and_a_shortened_one_is_not(reference, tmp_path, score):
    lines = (reference / "geneval/evaluation_metadata.jsonl").read_text().splitlines()
    folder = write_folder(tmp_path / "images", [(json.loads(lines[0]), [PIXEL])])
    path = tmp_path / "mine.jsonl"
    path.write_bytes("\r\n".join(lines).encode("utf-16"))
    assert prompt_set(score(folder, "--metadata-file", path)[1]).startswith("official")
    path.write_text("\n".join(lines[:-1]))
    name = prompt_set(score(folder, "--metadata-file", path)[1])
    assert name.startswith("unofficial") and "mine.jsonl" in name


def test_our_prompts_are_seeded_distinct_and_take_turns():
    ours = unofficial_metadata(0)
    prompts = [row["prompt"] for row in ours]
    assert [row["tag"] for row in ours] == TASKS * 80
    assert len(set(prompts)) == 480
    assert ours == unofficial_metadata(0)
    assert prompts != [row["prompt"] for row in unofficial_metadata(1)]
    relations = Counter(c["position"][0] for row in ours for c in row["include"] if "position" in c)
    assert list(relations.values()) == [20] * 4


def test_our_prompts_say_what_is_checked():
    for row in unofficial_metadata(0):
        for clause in row["include"]:
            if clause["count"] > 1:
                assert ("two", "three", "four")[clause["count"] - 2] == row["prompt"].split()[3]
            else:
                assert f"{clause.get('color', '')} {clause['class']}" in row["prompt"]
            if "position" in clause:
                subject, target = row["prompt"].split(f" {clause['position'][0]} ")
                assert subject.endswith(clause["class"])
                assert target.endswith(row["include"][0]["class"])


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ("a cat", "object"),
        (CAT | {"prompt": " "}, "prompt"),
        ({"tag": "colors", "include": [one("cat")]}, "prompt"),
        (CAT | {"prompt": "x" * 20_001}, "20,000"),
        (CAT | {"tag": "countng"}, "counting"),
        (CAT | {"include": []}, "include"),
        (CAT | {"include": one("cat")}, "include"),
        (metadata("colors", one("sofa")), "couch"),
        (metadata("colors", one("wombat")), "wombat"),
        (metadata("colors", one(["cat"])), "cat"),
        (metadata("colors", one("cat", colour="red")), r"colour.*\bcolor"),
        (metadata("colors", one("cat", color="teal")), "red, orange"),
        (metadata("counting", one("cat", 0)), "16"),
        (metadata("counting", one("cat", 17)), "16"),
        (metadata("counting", one("cat", True)), "16"),
        (metadata("counting", one("cat", "2")), "16"),
        (metadata("counting", one("cat"), exclude=[one("cat", color="red")]), "exclude"),
        (metadata("position", one("cat", position=["above", 0])), "above"),
        (metadata("position", one("dog"), one("cat", position=["on", 0])), "left of, right of"),
        (CAT | {"include": [one("dog")]}, "line 1"),
    ],
)
def test_bad_metadata_names_its_line_and_the_fault(tmp_path, monkeypatch, cli, row, named):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "mine.jsonl", [CAT, row])
    status, _, err = cli("geneval", "--preset", "tiny", "--metadata-file", "mine.jsonl")
    assert status == 2 and "mine.jsonl" in err and "line 2" in err
    assert re.search(rf"\b{named}\b", err, re.DOTALL)
    assert len(err.splitlines()) <= 2
    assert not list(tmp_path.rglob("*.png"))


@pytest.mark.slow
def test_flags_choose_the_prompts(tmp_path, cli, score):
    def generated(name, *flags):
        small = ("--preset", "tiny", "--model", "sd", "--height", 32, "--width", 32, "--seeds", 0)
        flags = ("--generate-only", "--end-idx", 2, "--output-dir", tmp_path / name, *flags)
        assert cli("geneval", *small, *flags)[0] == 0
        return [read_lines(p)[0] for p in sorted(tmp_path.glob(f"{name}/sd/*/metadata.jsonl"))]

    assert generated("tiny") == generated("bare", "--unofficial") == unofficial_metadata(0)[:2]
    assert generated("seeded", "--unofficial", 3) == unofficial_metadata(3)[:2]
    assert generated("own", "--metadata_file", write_lines(tmp_path / "mine.jsonl", [CAT])) == [CAT]
    name = prompt_set(score(tmp_path / "seeded/sd")[1])
    assert name.startswith("unofficial") and "seed 3" in name


@pytest.mark.usefixtures("offline")
def test_the_default_detector_is_mask2former(tmp_path, cli):
    folder = write_folder(tmp_path / "images", [(CAT, [PIXEL])])
    flags = ("--device", "cpu", "--color-model", "miniature:clip", "--output-dir", folder)
    status, _, err = cli("geneval", "--eval-only", *flags)
    assert status == 2 and "facebook/mask2former-swin-small-coco-instance" in err


def test_another_tools_folder_is_read_and_strays_are_reported(tmp_path, score):
    folder = write_folder(tmp_path / "images", [(CAT, [PIXEL] * 2)], digits=4)
    (folder / "00000/metadata.jsonl").write_text(json.dumps(CAT, indent=2))
    PIXEL.save(folder / "00000/samples/0002.jpg")
    status, _, err = score(folder)
    assert status == 0 and "0002.jpg" in err
    names = [row["filename"] for row in read_lines(folder / "results.jsonl")]
    assert names == ["00000/samples/0000.png", "00000/samples/0001.png"]
    status, _, err = score(folder / "00000")
    assert status == 2 and str(folder / "00000") in err
    (folder / "00000/metadata.jsonl").unlink()
    status, _, err = score(folder)
    assert status == 2 and "00000" in err and "metadata.jsonl" in err
