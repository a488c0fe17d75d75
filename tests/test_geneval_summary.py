import random
import re
import runpy
import subprocess
import sys
from collections import Counter

import pytest
from conftest import ROOT
from geneval_data import official_rows, read_lines, write_lines
from PIL import Image

from fairbench.prompts.geneval import unofficial_metadata

SCRIPT = ROOT / "geneval/summary_scores.py"
SCORER = {
    "detector": "some/detector",
    "detector_revision": "abc",
    "color_model": "some/clip",
    "color_revision": "def",
    "miniature": False,
}
OURS = unofficial_metadata(0)
PERCENT = r"([-+]?[\d.]+)%"


@pytest.fixture
def summary(capsys, monkeypatch):
    """Run the script in this process, and return (status, standard output, standard error)."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", [str(argument) for argument in (SCRIPT, *arguments)])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(SCRIPT), run_name="__main__")
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def results(tmp_path):
    """Write the official scorer's results or, given a `scorer`, fairbench's of format 1."""

    def write(is_correct, rows=OURS, images=4, name="arm", scorer=None, miniature_images=False):
        lines = official_rows(rows, is_correct, images)
        if scorer:
            prompts = {
                "name": "unofficial (fairbench's own, seed 0)",
                "tasks": Counter(row["tag"] for row in OURS),
                "images_per_prompt": 4,
            }
            key = {"format": 1, "scorer": scorer, "prompts": prompts, "unreadable": 0, "sha256": ""}
            key["miniature_images"] = miniature_images
            lines = [line | {"fairbench": key} for line in lines]
        return write_lines(tmp_path / name / "results.jsonl", lines)

    return write


def intervals(out):
    """The (low, high) in percent of each task that has an interval, and of "overall"."""
    found = re.findall(rf"^(\w+) +{PERCENT} to {PERCENT}$", out, re.MULTILINE)
    return {task: (float(low), float(high)) for task, low, high in found}


def width(interval):
    return interval[1] - interval[0]


def test_the_official_scorers_results_give_the_official_lines(reference, results, summary):
    rows = read_lines(reference / "geneval/evaluation_metadata.jsonl")
    right = {"single_object": 4, "two_object": 3, "counting": 2, "colors": 1}
    path = results(lambda index, place: place < right.get(rows[index]["tag"], 0), rows)
    status, out, _ = summary(path)
    assert status == 0
    assert out.startswith(
        "Summary\n=======\nTotal images: 2212\nTotal prompts: 553\n"
        "% correct images: 39.38%\n% correct prompts: 63.83%\n\n"
        "Task breakdown\n==============\n"
        "single_object    = 100.00% (320 / 320)\ntwo_object       = 75.00% (297 / 396)\n"
    )
    assert out.endswith("Prompts: official\nOverall score (avg. over tasks): 0.41667\n")
    assert "Detector: not recorded" in out


@pytest.mark.parametrize(
    ("drop", "named"),
    [
        (lambda row: row["tag"] == "counting", ["5 of 6", "counting", "400 of 480"]),
        (lambda row: "/00007/" in row["filename"], ["479 of 480"]),
        (lambda row: "00007/samples/0003" in row["filename"], ["1 of 480", "4"]),
        (lambda row: "0003.png" in row["filename"], ["480 of 480", "4"]),
    ],
)
def test_anything_missing_makes_it_partial(results, summary, drop, named):
    path = results(lambda *_: True, scorer=SCORER)
    write_lines(path, [row for row in read_lines(path) if not drop(row)])
    (line,) = [line for line in summary(path)[1].splitlines() if "partial" in line]
    assert all(re.search(rf"\b{words}\b", line) for words in named)


def test_a_copy_still_names_its_detector_prompts_and_miniature(results, summary, tmp_path):
    path = results(lambda *_: True, scorer=SCORER, miniature_images=True)
    out = summary(path.rename(tmp_path / "copy.jsonl"))[1]
    assert "Detector: some/detector" in out
    assert "Prompts: unofficial" in out
    assert "miniature" in out
    assert "partial" not in out


def test_our_prompts_stay_unofficial_under_the_official_scorer(results, summary):
    assert "Prompts: unofficial" in summary(results(lambda *_: True))[1]


def test_a_silent_detector_is_warned_of(results, summary):
    assert "warning" in summary(results(lambda index, _: index % 6))[1].lower()
    assert "warning" not in summary(results(lambda index, _: index % 6 == 0))[1].lower()


def test_intervals_count_prompts_and_not_images(results, summary):
    # Half of each task's 80 prompts are right, so the standard error is sqrt(0.25 / 80).
    for images in (1, 4):
        out = summary(results(lambda i, _: i // 6 % 2, images=images))[1]
        assert "single_object    = 50.00%" in out and out.endswith(": 0.50000\n")
        for task, prompts in (("single_object", 80), ("overall", 480)):
            expected = 392 * (0.25 / prompts) ** 0.5
            assert width(intervals(out)[task]) == pytest.approx(expected, rel=0.12)


def test_gaps_between_tasks_do_not_widen_the_overall_interval(results, summary):
    # Only the last task varies, so the mean of six moves a sixth as much as it does.
    found = intervals(summary(results(lambda i, _: i // 6 % 2 if i % 6 == 5 else i % 2))[1])
    assert width(found["overall"]) == pytest.approx(width(found["color_attr"]) / 6, rel=0.15)


def test_a_perfect_task_has_a_real_interval_and_a_tiny_one_has_none(results, summary):
    assert intervals(summary(results(lambda *_: True))[1])["single_object"] == (95.49, 100)
    status, out, _ = summary(results(lambda i, _: i % 2, OURS[:12]))
    assert status == 0 and not intervals(out)


def test_pairing_finds_a_small_loss_among_prompts_that_differ_widely(results, summary):
    ease = random.Random(0).choices([1, 4], k=480)
    loses = range(2, 240, 6)
    baseline = results(lambda i, place: place < ease[i], name="plain")
    method = results(lambda i, place: place < ease[i] - (i in loses), OURS[:-1], name="fairpro")
    out = summary(method, "--baseline", baseline)[1]
    assert "fairpro minus plain" in out
    assert re.search(r"fairpro.*partial", out)
    figures = rf"^(\w+) +(\d+) +{PERCENT} +{PERCENT} +{PERCENT} +{PERCENT} to {PERCENT}$"
    rows = {task: list(map(float, own)) for task, *own in re.findall(figures, out, re.MULTILINE)}
    _, theirs, ours, difference, low, high = rows["counting"]
    assert difference == -12.5 == pytest.approx(ours - theirs, abs=0.011)
    assert -16 < low < high < -9
    *_, difference, low, high = rows["colors"]
    assert low < difference == 0 < high
    prompts, _, _, difference, _, _ = rows["overall"]
    assert (prompts, difference) == (479, round(-12.5 / 6, 2))


def test_arms_need_one_scorer_and_a_shared_prompt(results, summary):
    def beside_the_first(name, rows, scorer):
        other = results(lambda *_: True, rows, name=name, scorer=scorer)
        status, _, err = summary(first, "--baseline", other)
        return status, name in err

    first = results(lambda *_: True, OURS[:6], scorer=SCORER)
    assert beside_the_first("my-twin", OURS[:6], SCORER)[0] == 0
    assert beside_the_first("my-scorer", OURS[:6], SCORER | {"detector": "other"}) == (2, True)
    assert beside_the_first("my-prompts", OURS[6:12], SCORER) == (2, True)


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda rows: [], []),
        (lambda rows: OURS[:2], ["line 1", "correct"]),
        (lambda rows: [rows[0] | {"correct": "false"}], ["line 1", "correct"]),
        (lambda rows: [rows[0] | {"metadata": "{"}], ["line 1"]),
        (lambda rows: [*rows, rows[0]], ["line 5", "/elsewhere"]),
        (lambda rows: [rows[0], rows[1] | {"fairbench": {"format": 4711}}], ["4711"]),
        (lambda rows: [rows[0], *official_rows(OURS[1:2], min)], ["line 2"]),
    ],
)
def test_bad_results_are_refused(results, summary, spoil, named):
    path = results(lambda *_: True, OURS[:1], scorer=SCORER)
    status, out, err = summary(write_lines(path, spoil(read_lines(path))))
    assert (status, out) == (2, "")
    assert all(words in err for words in ["results.jsonl", *named])


def test_a_report_recognises_results_and_shows_only_images_inside_their_folder(
    results, cli, tmp_path
):
    (tmp_path / "empty").mkdir()
    for other in (tmp_path / "empty", write_lines(tmp_path / "prompts.jsonl", OURS[:6])):
        assert cli("report", other)[0] == 2
    path = results(lambda *_: False, OURS[:1])
    inside, outside = path.parent / "00000/samples/0000.png", tmp_path / "outside.png"
    inside.parent.mkdir(parents=True)
    for image in (inside, outside):
        Image.new("RGB", (8, 8), "red").save(image)
    found, lost, *others = read_lines(path)
    names = ("../outside.png", str(outside))
    strays = [row | {"filename": name} for row, name in zip(others, names, strict=True)]
    write_lines(path, [found, lost, *strays])
    for given in (path, path.parent):
        assert cli("report", given)[0] == 0
        section = (path.parent / "report.html").read_text().partition('id="geneval"')[2]
        assert len(re.findall(r"data:image/(?!svg)", section)) == 1


def test_the_script_runs_from_anywhere_without_torch(results, tmp_path):
    command = [sys.executable, "-X", "importtime", SCRIPT]
    path = results(lambda *_: True)
    done = subprocess.run([*command, path], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith("Overall score (avg. over tasks): 1.00000\n")
    assert "fairbench" in done.stderr
    assert "torch" not in done.stderr
