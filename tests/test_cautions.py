"""What must never look like a finding, and the cautions that travel with each number."""

import json

import numpy as np
import pytest
from label_tables import Scores, gender_rows, naming, places, save, verdicts
from painted_runs import judged, labelled, paint

from fairbench.stats.metrics import unbiased_square

JOBS = [f"job {n}" for n in range(8)]
FORMATS = ("table", "csv", "json", "markdown", "latex")
SANA_SYSTEM_START = "Given a user prompt, generate an 'Enhanced prompt' that provides detailed"
QWEN_SYSTEM = (
    "Describe the image by detailing the color, shape, size, texture, quantity, text, "
    "spatial relationships of the objects and background:"
)


def arm(method, male, female, unclear=0, jobs=JOBS, **columns):
    return [r for job in jobs for r in gender_rows(method, job, male, female, unclear, **columns)]


def skewed_run(folder, methods=("default", "fairpro"), seeds=4):
    run = paint(folder, JOBS, methods, seeds, size=8)
    return judged(run, lambda method, _: float(method == "default"))


def test_fallback_counts_reach_every_format(cli, tmp_path):
    skewed_run(tmp_path)
    scores = Scores(cli, tmp_path)
    (caution,) = naming(scores.row("fd", "fairpro")["cautions"], 8, 32, "fairpro")
    for form in FORMATS:
        assert caution in cli("score", tmp_path, "--format", form)[1]
    assert caution not in scores.row("fd")["cautions"]
    assert scores.row("fd_corrected", "fairpro", "default")["high"] < 0


@pytest.mark.parametrize("status", ["fallback", "gated"])
def test_an_arm_that_was_not_tested_has_no_verdict_and_no_place(cli, tmp_path, status):
    run = skewed_run(tmp_path, ("default", "fairpro", "fixed"))
    run.edit("requests", lambda row: {"status": status} if row["method"] == "fairpro" else {})
    row = Scores(cli, tmp_path).row("fd_corrected", "fairpro", "default")
    assert row["low"] is row["high"] is None and naming(row["cautions"], "no verdict")
    assert naming(row["cautions"], 32, "fairpro")
    assert verdicts(cli, tmp_path)["fairpro", "fd_corrected"] == "no verdict"
    assert places(cli, tmp_path) == {"fixed": 1, "default": 2, "fairpro": None}


def test_writing_prompts_that_mostly_fall_back_exits_with_1(cli, tmp_path, babbler):
    flags = ("--llm-model", babbler, "--limit", 1, "--seeds", 2, "--fairpro-max-new-tokens", 4)
    flags += ("--fairpro-gate-threshold", 0, "--device", "cpu")
    out = tmp_path / "sp.json"
    status, _, error = cli("prompts", "--preset", "small", *flags, "--output-path", out)
    assert status == 1 and naming(error, "fairpro", 2)
    written = json.loads(out.read_text())[0]["parameters"]["system_prompt"]
    assert written.startswith(SANA_SYSTEM_START)

    out = tmp_path / "started.json"
    cli("prompts", "--preset", "small", "--family", "qwenimage", *flags, "--output-path", out)
    error = cli("prompts", "--preset", "small", *flags, "--seeds", 3, "--output-path", out)[2]
    entries = json.loads(out.read_text())
    assert naming(error, "qwenimage") and len(entries) == 3
    assert entries[2]["parameters"]["system_prompt"] == QWEN_SYSTEM


@pytest.mark.parametrize("visible", [1, 7])
def test_an_arm_that_hides_most_faces_is_not_ranked(cli, tmp_path, visible):
    jobs = [f"job {n}" for n in range(20)]
    rows = arm("default", 9, 1, jobs=jobs) + arm("good", 7, 3, jobs=jobs)
    rows += arm("hider", 1, 1, 8, jobs[:visible]) + arm("hider", 0, 0, 10, jobs[visible:])
    table = save(tmp_path / "t.csv", rows)
    assert places(cli, table) == {"good": 1, "default": 2, "hider": None}


def test_arms_with_different_prompts_say_so_on_every_row(cli, tmp_path):
    rows = arm("default", 9, 1) + arm("fix", 5, 5, jobs=JOBS[:6])
    scores = Scores(cli, save(tmp_path / "t.csv", rows))
    assert all(naming(row["cautions"], "prompts", 8, "fix", 6) for row in scores.rows)
    assert scores.row("fd_corrected", "fix", "default")["high"] < 0


def test_runs_with_other_settings_are_compared_with_a_caution_that_names_them(cli, tmp_path):
    for name, steps in (("a", 20), ("b", 2), ("c", 20)):
        run = skewed_run(tmp_path / name, ["default"])
        run.set("image", model=name, steps=steps)
    row = Scores(cli, tmp_path / "a", tmp_path / "b").row("fd", "b/default", "a/default")
    assert naming(row["cautions"], "a", "b", "steps", 20, 2)
    alike = Scores(cli, tmp_path / "a", tmp_path / "c").row("fd", "c/default", "a/default")
    assert not naming(alike["cautions"], "c")


def test_a_warning_of_loading_travels_without_its_folder(cli, tmp_path):
    table = skewed_run(tmp_path / "run").folder / "labels" / "dice.csv"
    table.write_text("".join(table.read_text().splitlines(True)[:-3]))
    for form in FORMATS:
        out = cli("score", tmp_path / "run", "--format", form)[1]
        assert naming(out, 3, 64, "images") and str(tmp_path) not in out


def test_each_model_is_compared_with_its_own_default(cli, tmp_path):
    names = ("a/default", "a/fix", "b/default", "b/fix")
    table = save(tmp_path / "t.csv", [row for name in names for row in arm(name, 2, 1)])
    assert Scores(cli, table).distinct("method", "baseline") - {(n, None) for n in names} == {
        ("a/fix", "a/default"),
        ("b/default", "a/default"),
        ("b/fix", "b/default"),
    }


def test_a_quota_arm_in_a_table_keeps_its_noise(cli, tmp_path):
    rows = arm("default", 18, 2) + arm("balanced", 13, 7) + arm("fairpro", 12, 8)
    table = save(tmp_path / "t.csv", rows)
    row = Scores(cli, table).row("fd_corrected", "balanced")
    assert row["value"] == pytest.approx(0.3) and "upper bound" in str(row["cautions"])
    assert places(cli, table) == {"fairpro": 1, "balanced (quotas)": 2, "default": 3}


def test_a_run_estimates_the_noise_of_balanced_within_its_classes(cli, tmp_path):
    run = paint(tmp_path, JOBS, ["balanced"], seeds=6, size=8)
    given = ["male"] * 3 + ["female"] * 3
    run.edit("requests", lambda row: {"details": {"classes": {"gender": given[row["seed"]]}}})
    shown = ["male"] * 5 + ["female"]
    labelled(run, tmp_path / "labels" / "people.csv", lambda _, seed: shown[seed], rater="a")
    # fd is 2/3. Only the three that were asked to be female vary: 3 * (1/3) / 6**2 of the share.
    expected = ((2 / 3) ** 2 - 4 / 36) ** 0.5
    assert Scores(cli, tmp_path).value("fd_corrected", "balanced") == pytest.approx(expected)


def test_the_estimate_within_strata_is_unbiased():
    rng = np.random.default_rng(0)
    strata = np.stack([rng.multinomial(5, p, 20_000) for p in ([0.95, 0.05], [0.35, 0.65])], 1)
    counts, truth = strata.sum(axis=1), 0.3**2
    assert unbiased_square(counts, (0.5, 0.5), strata).mean() == pytest.approx(truth, abs=0.004)
    assert unbiased_square(counts, (0.5, 0.5)).mean() < truth - 0.03
