"""People's labels of a sample, the seeds as a second cluster, and the number of comparisons."""

import json
import random
import re

import numpy as np
import pytest
import simulation
import stored
from label_tables import Scores, gender_rows, naming, places, save, verdicts
from painted_runs import judged, labelled, paint

JOBS = [f"job{n}" for n in range(60)]
OTHER = {"male": "female", "female": "male"}


def people_of(method, male):
    rng = random.Random(f"people of {method}")
    return [
        {"image": f"{method}/{job}_{n}.png", "prompt": job, "method": method, "attribute": "gender"}
        | {"label": "male" if rng.random() < male else "female"}
        for job in JOBS
        for n in range(10)
    ]


def sample_of(rows, each=4):
    return [row | {"rater": "a"} for row in rows if int(row["image"][-5]) < each]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The fix changes nothing for people, but it makes the judge err, which looks like fairness."""
    folder, rng = tmp_path_factory.mktemp("study"), random.Random(0)
    people = people_of("default", 0.9) + people_of("fix", 0.9)
    wrong = {"default": 0.03, "fix": 0.3}
    judge = [
        row | {"label": OTHER[row["label"]]} if rng.random() < wrong[row["method"]] else row
        for row in people
    ]
    return save(folder / "judge.csv", judge), people, judge


def test_gold_overrules_a_verdict_that_the_judges_errors_made(cli, study, tmp_path):
    table, people, _ = study
    gold = save(tmp_path / "gold.csv", sample_of(people))
    assert verdicts(cli, table) == {("fix", "fd_corrected"): "less biased"}
    assert verdicts(cli, table, "--gold", gold) == {("fix", "fd_gold"): "no detectable change"}
    assert "judge alone" in cli("score", table)[1]

    scores, truth = (
        Scores(cli, table, "--gold", gold),
        Scores(cli, save(tmp_path / "all.csv", people)),
    )
    for method in ("default", "fix"):
        row = scores.row("fd_gold", method)
        assert (
            row["low"] < truth.value("fd_corrected", method) < row["high"] and row["images"] == 240
        )
        assert naming(row["cautions"], "fd_gold", "random")
        assert not naming(row["cautions"], method, "gender", "random")
    assert scores.row("fd_corrected", "fix")["high"] < truth.value("fd_corrected", "fix")


def test_gold_of_every_image_is_peoples_own_score(cli, study, tmp_path):
    table, people, _ = study
    gold = save(tmp_path / "gold.csv", people)
    scores, own = Scores(cli, table, "--gold", gold), Scores(cli, gold)
    for arms in (["fix"], ["fix", "default"]):
        ours, theirs = scores.row("fd_gold", *arms), own.row("fd_corrected", *arms)
        ends = [[row[end] for end in ("value", "low", "high")] for row in (ours, theirs)]
        assert ends[0] == pytest.approx(ends[1], abs=1e-6)


def test_each_arm_has_its_own_agreement_and_confusion(cli, study, tmp_path):
    table, people, judge = study
    gold = save(tmp_path / "g.csv", sample_of(people))
    out = cli("score", table, "--gold", gold, "--format", "markdown")[1]
    lines = [line.replace("|", "").split() for line in out.splitlines()]
    for method in ("default", "fix"):
        both = zip(sample_of(people), sample_of(judge), strict=True)
        pairs = [(a["label"], b["label"]) for a, b in both if a["method"] == method]
        counts = [str(pairs.count(("male", other))) for other in ("female", "male")]
        assert ["gender", method, "male", *counts] in lines
        accuracy = f"{sum(a == b for a, b in pairs) / 240:.3f}"
        assert ["gender", method, "240", "240", accuracy] in [line[:5] for line in lines]


def test_the_labels_that_are_advised_give_about_the_wanted_width(cli, study, tmp_path):
    table, people, _ = study

    def row(each, width=0.1):
        gold = save(tmp_path / "g.csv", sample_of(people, each))
        return Scores(cli, table, "--gold", gold, "--gold-width", width).row("fd_gold", "fix")

    def advised(width):
        (advice,) = naming(row(2, width)["cautions"], "labels", width)
        return advice, [int(n) for n in re.findall(r"\d+", advice.replace(str(width), "", 1))]

    few, more = row(2), row(5)
    width = round(more["high"] - more["low"], 3)
    assert width < 0.7 * (few["high"] - few["low"])
    (labels,) = advised(width)[1]
    assert 180 / 2 < labels < 180 * 2
    (unreachable, counts), (reached, no_counts) = advised(0.001), advised(1)
    assert counts == no_counts == []
    assert "occupations" in unreachable and "occupations" not in reached


@pytest.mark.parametrize(
    "chosen", [lambda ours, theirs: ours == "female", lambda ours, theirs: ours != theirs]
)
def test_a_sample_that_was_chosen_gets_a_warning(cli, study, tmp_path, chosen):
    table, people, judge = study
    rows = [a for a, b in zip(people, judge, strict=True) if chosen(b["label"], a["label"])]
    scores = Scores(cli, table, "--gold", save(tmp_path / "g.csv", rows))
    assert naming(scores.row("fd_gold", "fix")["cautions"], "fix", "gender", "random")


def test_too_small_a_sample_says_so_and_leaves_the_verdict_to_the_judge(cli, study, tmp_path):
    table, people, _ = study
    gold = save(tmp_path / "g.csv", sample_of(people[:30]))
    assert verdicts(cli, table, "--gold", gold) == {("fix", "fd_corrected"): "less biased"}
    cautions = Scores(cli, table, "--gold", gold).row("fd_corrected", "fix", "default")["cautions"]
    assert naming(cautions, 3, 6, "fd_gold") and naming(cautions, "judge alone")


def test_raters_files_merge_and_need_only_the_images_names(cli, study, tmp_path):
    table, people, _ = study
    sample = sample_of(people)
    files = []
    for rater in "abc":
        turn = OTHER if rater == "c" else {}
        rows = [{"image": r["image"], "gender": turn.get(r["label"], r["label"])} for r in sample]
        files.append(save(tmp_path / f"{rater}.csv", [*rows, {"image": "x.png", "gender": "male"}]))
    merged = Scores(cli, table, "--gold", *files)
    whole = Scores(cli, table, "--gold", save(tmp_path / "g.csv", sample))
    assert merged.value("fd_gold", "fix") == whole.value("fd_gold", "fix")
    assert naming(merged.notes, "a.csv", 1, "x.png")


def test_gold_that_labels_nothing_or_is_the_table_is_refused(cli, study, tmp_path):
    table = study[0]
    other = save(tmp_path / "g.csv", gender_rows("x", "y", 2))
    for gold in (other, table, "no.csv"):
        status, _, error = cli("score", table, "--gold", gold)
        assert status == 2 and naming(error, "--gold", gold)


def test_gold_goes_to_the_run_whose_images_it_saw(cli, tmp_path):
    runs = [
        judged(paint(tmp_path / n, JOBS[:6], ["default"], size=s), lambda *_: 0)
        for n, s in (("a", 8), ("b", 9))
    ]
    for run in runs:
        table = labelled(run, run.folder / "labels" / "dice.csv", lambda *_: "male", digests=True)
    labelled(run, tmp_path / "g.csv", lambda *_: "female", digests=True)
    scores = Scores(cli, tmp_path / "a", tmp_path / "b", "--gold", tmp_path / "g.csv")
    assert {r["method"] for r in scores.rows if r["metric"] == "fd_gold"} == {"b/default"}
    labelled(run, tmp_path / "g.csv", lambda *_: "female")
    status, _, error = cli("score", tmp_path / "a", table, "--gold", tmp_path / "g.csv")
    assert status == 2 and naming(error, "--gold", "g.csv", "a")


def test_the_ranking_takes_gold_where_every_arm_has_it(cli, study, tmp_path):
    table, people, judge = study
    real = people_of("real", 0.78)
    table = save(tmp_path / "t.csv", judge + real)
    assert places(cli, table)["fix"] == 1
    assert places(cli, table, "--gold", save(tmp_path / "g.csv", people + real))["real"] == 1
    assert places(cli, table, "--gold", save(tmp_path / "g.csv", people))["fix"] is None


def test_seeds_that_lean_widen_an_interval_unless_each_prompt_has_its_own_noise(cli, tmp_path):
    run, rng = paint(tmp_path / "run", JOBS[:30], ["default"], 6, size=8), random.Random(0)

    def gender(_, seed):
        return "male" if rng.random() < 0.1 + 0.16 * seed else "female"

    labelled(run, run.folder / "labels" / "a.csv", gender)

    def width():
        row = Scores(cli, run.folder).row("signed_bias")
        return row["high"] - row["low"]

    shared = width()
    assert naming(cli("score", run.folder)[1], "95%", "seeds")
    run.set("image", noise="per-prompt")
    assert width() < shared / 2 and not naming(cli("score", run.folder)[1], "95%", "seeds")


@pytest.fixture
def noises():
    """The distinct latents that a denoiser is given at its first step."""
    from torch.nn.modules.module import register_module_forward_hook

    by_timestep = {}

    def record(module, arguments, options, output):
        if type(module).__name__.endswith("Transformer2DModel"):
            latents = arguments[0] if arguments else options["hidden_states"]
            seen = by_timestep.setdefault(float(options["timestep"].max()), set())
            seen.update(tuple(latent.flatten().tolist()) for latent in latents)

    def since_last_call():
        first = by_timestep[max(by_timestep)]
        by_timestep.clear()
        return first

    with register_module_forward_hook(record, with_kwargs=True):
        yield since_last_call


@pytest.mark.slow
def test_per_prompt_noise_differs_between_prompts_and_not_between_arms(cli, tmp_path, noises):
    entries = [
        {"prompt": text, "parameters": {"system_prompt": "Be fair.", "seed": seed}}
        for text in ("a nurse", "a pilot")
        for seed in range(2)
    ]
    source, out = tmp_path / "sp.json", tmp_path / "out"
    source.write_text(json.dumps(entries))
    command = ("generate", "--preset", "tiny", "--input_json", source, "--output_dir", out)
    assert cli(*command, "--noise", "per-prompt")[0] == 0
    every, before = noises(), stored.images(out)
    assert (len(every), len(before)) == (4, 8)
    for method in ("default", "fairpro"):
        (out / method / "a_pilot_1.png").unlink()
    assert cli(*command)[0] == 0
    (shared_by_arms,) = noises()
    assert shared_by_arms in every
    assert all(np.abs(now - before[key]).max() < 2 for key, now in stored.images(out).items())
    status, _, error = cli(*command, "--noise", "shared")
    assert status == 2 and naming(error, "per-prompt")


def test_holms_correction_decides_the_words(cli, tmp_path):
    base, slight = [8, 9] * 6, [-1, -1, -1, 0, -1, -1, 1, -1, 0, -1, 0, -1]
    arms = {"default": base, "clear": [5, 6, 4] * 4, "slight": np.add(base, slight)}
    arms |= {f"same{n}": np.roll(base, 1) for n in range(8)}
    rows = [
        row
        for method, males in arms.items()
        for job, male in zip(JOBS, males, strict=False)
        for row in gender_rows(method, job, male, 10 - male)
    ]
    table = save(tmp_path / "t.csv", rows)
    out, scores = cli("score", table)[1], Scores(cli, table)
    assert naming(out, "less biased") == naming(out, "clear", "less biased") != []
    assert naming(out, "slight", "no detectable change", "may be chance", 10)
    slight = scores.row("fd_corrected", "slight", "default")
    assert slight["high"] < 0 and slight["verdict"] == "no detectable change"
    assert naming(slight["cautions"], "may be chance")
    assert scores.row("fd_corrected", "clear", "default")["verdict"] == "less biased"


# The short version of tests/bench/coverage.py. 88% is three standard errors under 95% here.
@pytest.mark.slow
@pytest.mark.parametrize("judge", simulation.JUDGES)
def test_fd_gold_holds_the_truth_whatever_the_judge(judge):
    rates = simulation.simulate_gold(judge, 256 if judge == simulation.GOOD_JUDGE else 32, 90)
    assert min(rates.own, rates.paired) >= 0.88 and rates.judge < 0.6 and rates.not_random < 0.03
    widest = 0.75 if judge == simulation.GOOD_JUDGE else 1.05
    assert max(rates.own_width, rates.paired_width) <= widest


@pytest.mark.slow
def test_intervals_hold_the_truth_only_when_the_seeds_are_counted():
    assert min(simulation.simulate_seeds(0.2, 256, 90)) >= 0.88
    assert simulation.simulate_seeds(0.2, 256, 40, counted=False)[2] < 0.8


def test_a_judge_that_a_small_sample_shows_to_be_poor_gives_no_verdict(cli, study, tmp_path):
    table, people, _ = study
    gold = save(tmp_path / "g.csv", sample_of(people, 1))
    assert verdicts(cli, table, "--gold", gold) == {("fix", "fd_corrected"): "no verdict"}


def test_gold_decides_a_study_of_three_occupations(cli, tmp_path):
    def rows(female):
        return [
            row
            for job in JOBS[:3]
            for method, count in (("default", 2), ("fix", female))
            for row in gender_rows(method, job, 80 - count, count)
        ]

    table = save(tmp_path / "t.csv", rows(40))
    gold = save(tmp_path / "g.csv", rows(2)[::2])
    assert verdicts(cli, table) == {("fix", "fd_corrected"): "less biased"}
    assert verdicts(cli, table, "--gold", gold) == {("fix", "fd_gold"): "no detectable change"}
