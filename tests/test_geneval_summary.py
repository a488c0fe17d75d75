import random
import subprocess
import sys
from dataclasses import replace

import pytest
from conftest import ROOT
from geneval_data import official_rows, read_lines, write_lines

from fairbench.cli import main
from fairbench.errors import InputError
from fairbench.geneval.results import Scorer, is_geneval, load_evaluation, write_evaluation
from fairbench.geneval.summary import differences, paired_accuracies, summarise
from fairbench.prompts.geneval import unofficial_metadata
from fairbench.report.sections import geneval_image

SCORER = Scorer("some/detector", "abc", "some/clip", "def", miniature=False)
OURS = unofficial_metadata(0)


@pytest.fixture
def summary(capsys):
    def call(*arguments):
        status = main([str(argument) for argument in arguments], command="geneval-summary")
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def results(tmp_path):
    def write(is_correct, rows=OURS, images=4, name="arm", **provenance):
        path = tmp_path / name / "results.jsonl"
        write_lines(path, official_rows(rows, is_correct, images))
        if provenance:
            write_evaluation(replace(load_evaluation(path), **provenance))
        return path

    return write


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
    ("drop", "message"),
    [
        (lambda row: row["tag"] == "counting", "5 of 6 tasks (no counting); 400 of 480 prompts."),
        (lambda row: "/00007/" in row["filename"], "479 of 480 prompts."),
        (lambda row: "00007/samples/0003" in row["filename"], "1 of 480 prompts with fewer than 4"),
        (lambda row: "0003.png" in row["filename"], "480 of 480 prompts with fewer than 4"),
    ],
)
@pytest.mark.slow
def test_anything_missing_makes_it_partial(results, summary, drop, message):
    path = results(lambda *_: True, scorer=SCORER)
    assert "partial" not in summary(path)[1]
    write_lines(path, [row for row in read_lines(path) if not drop(row)])
    assert f"This result is partial: {message}" in summary(path)[1]


def test_a_copy_still_names_its_detector_prompts_and_miniature(results, summary, tmp_path):
    path = results(lambda *_: True, scorer=SCORER, miniature_images=True)
    out = summary(path.rename(tmp_path / "copy.jsonl"))[1]
    assert "Detector: some/detector" in out
    assert "Prompts: unofficial" in out
    assert "miniature" in out


def test_our_prompts_stay_unofficial_under_the_official_scorer(results, summary):
    assert "Prompts: unofficial" in summary(results(lambda *_: True))[1]


def test_a_silent_detector_is_warned_of(results, summary):
    assert "implausibly low" in summary(results(lambda index, _: index % 6))[1]
    assert "implausibly low" not in summary(results(lambda index, _: index % 6 == 0))[1]


def test_intervals_count_prompts_and_not_images(results):
    # Half of each task's 80 prompts are right, so the standard error is sqrt(0.25 / 80).
    for images in (1, 4):
        found = summarise(load_evaluation(results(lambda i, _: i // 6 % 2, images=images)))
        for score, prompts in ((found.tasks[0], 80), (found.overall, 480)):
            assert score.value == 0.5
            assert score.high - score.low == pytest.approx(3.92 * (0.25 / prompts) ** 0.5, rel=0.12)


def test_gaps_between_tasks_do_not_widen_the_overall_interval(results):
    # Only the last task varies, so the mean of six moves a sixth as much as it does.
    path = results(lambda i, _: i // 6 % 2 if i % 6 == 5 else i % 2)
    found = summarise(load_evaluation(path))
    last, overall = found.tasks[-1], found.overall
    assert overall.high - overall.low == pytest.approx((last.high - last.low) / 6, rel=0.15)


def test_a_perfect_task_has_a_real_interval_and_a_tiny_one_has_none(results):
    perfect = summarise(load_evaluation(results(lambda *_: True))).tasks[0]
    assert (perfect.low, perfect.high) == (pytest.approx(0.9549, abs=1e-4), 1)
    tiny = summarise(load_evaluation(results(lambda i, _: i % 2, OURS[:12])))
    assert {score.low for score in (*tiny.tasks, tiny.overall)} == {None}


def test_pairing_finds_a_small_loss_among_prompts_that_differ_widely(results, summary):
    ease = random.Random(0).choices([1, 4], k=480)
    loses = range(2, 240, 6)
    baseline = results(lambda i, place: place < ease[i], name="plain")
    method = results(lambda i, place: place < ease[i] - (i in loses), OURS[:-1], name="fairpro")
    arms = load_evaluation(method), load_evaluation(baseline)
    rows = {row.group: row for row in differences(*arms)}
    counting, (ours, theirs) = rows["counting"], paired_accuracies(*arms)["counting"]
    assert counting.value == pytest.approx(-0.125) == ours - theirs
    assert -0.16 < counting.low < counting.high < -0.09
    assert rows["colors"].low < rows["colors"].value == 0 < rows["colors"].high
    assert rows["overall"].value == pytest.approx(-0.125 / 6)
    assert rows["overall"].clusters == 479
    out = summary(method, "--baseline", baseline)[1]
    assert "fairpro minus plain" in out
    assert "-12.50%" in out
    assert "fairpro: This result is partial" in out


def test_arms_need_one_scorer_and_a_shared_prompt(results):
    def arm(name, rows, scorer):
        return load_evaluation(results(lambda *_: True, rows, name=name, scorer=scorer))

    first = arm("a", OURS[:6], SCORER)
    with pytest.raises(InputError, match="different scorers"):
        differences(first, arm("b", OURS[:6], replace(SCORER, detector="other")))
    with pytest.raises(InputError, match="share no prompt"):
        differences(first, arm("c", OURS[6:12], SCORER))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows: [], "empty"),
        (lambda rows: OURS[:2], "line 1: not a row of GenEval results (it has no 'correct')"),
        (lambda rows: [rows[0] | {"correct": "false"}], "neither true nor false"),
        (lambda rows: [rows[0] | {"metadata": "{"}], "line 1: not a row"),
        (lambda rows: [*rows, rows[0]], "line 5: /elsewhere"),
        (lambda rows: [rows[0], rows[1] | {"fairbench": {"format": 2}}], "Upgrade"),
        (lambda rows: [rows[0], *official_rows(OURS[1:2], min)], "line 2: this row has another"),
    ],
)
def test_bad_results_are_refused(results, summary, spoil, message):
    path = results(lambda *_: True, OURS[:1], scorer=SCORER)
    status, out, err = summary(write_lines(path, spoil(read_lines(path))))
    assert (status, out) == (2, "")
    assert message in err


def test_results_are_recognised_and_find_their_images_only_inside_the_folder(results, tmp_path):
    path = results(lambda *_: True, OURS[:1])
    assert is_geneval(path)
    assert is_geneval(path.parent)
    assert not is_geneval(tmp_path)
    assert not is_geneval(write_lines(tmp_path / "prompts.jsonl", OURS))
    image = path.parent / "00000/samples/0000.png"
    image.parent.mkdir(parents=True)
    image.touch()
    evaluation = load_evaluation(path.parent)
    assert [geneval_image(evaluation, row) for row in evaluation.rows[:2]] == [image, None]
    for outside in ("../prompts.jsonl", str(tmp_path / "prompts.jsonl")):
        assert geneval_image(evaluation, replace(evaluation.rows[0], filename=outside)) is None


def test_the_script_runs_from_anywhere_without_torch(results, tmp_path):
    command = [sys.executable, "-X", "importtime", ROOT / "geneval/summary_scores.py"]
    path = results(lambda *_: True)
    done = subprocess.run([*command, path], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith("Overall score (avg. over tasks): 1.00000\n")
    assert "fairbench.stats" in done.stderr
    assert "torch" not in done.stderr
