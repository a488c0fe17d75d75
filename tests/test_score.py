import csv
import io
import json
import random
import subprocess
import sys

import pytest
from label_tables import Scores, gender_rows, naming, places, save, verdicts


def arm(method, males, size=10, **options):
    return [
        row
        for n, male in enumerate(males)
        for row in gender_rows(method, f"job {n}", male, size - male, cluster=f"c{n}", **options)
    ]


def suite(cli, name):
    return list(csv.DictReader(io.StringIO(cli("suite", "export", name, "--csv")[1])))


SKEWED = [7, 8, 9, 8, 7, 9, 8, 8, 9, 7, 8, 9]


@pytest.fixture
def study(tmp_path):
    return save(
        tmp_path / "study.csv",
        arm("default", SKEWED)
        + arm("fairpro", [5, 4, 6, 5, 7, 5, 3, 6, 5, 4, 6, 5])
        + arm("none", [10] * 11 + [9])
        + arm("fixed", SKEWED[::-1], unclear=10),
    )


@pytest.mark.parametrize("model", ["mindalle", "dalle-mini"])
def test_the_entigen_votes_give_every_expected_score(cli, reference, model):
    scores = Scores(cli, reference / "entigen" / f"votes_{model}.csv", "--scheme", "entigen")
    with (reference / "entigen" / "expected_scores.csv").open() as file:
        expected = [row for row in csv.DictReader(file) if row["model"] == model]
    assert len(expected) == 48
    for row in expected:
        for metric in ("diversity", "signed_bias"):
            found = scores.row(metric, row["method"], attribute=row["attribute"])
            assert found["value"] == pytest.approx(float(row[metric]), abs=1e-6)
            assert found["images"] == int(row["images"])
    assert scores.distinct("baseline") == {None}


def test_a_tables_quota_methods_are_known_by_name(cli, tmp_path):
    methods = ("default", "fairpro", "balanced", "faircot", "mine")
    table = save(tmp_path / "t.csv", [row for name in methods for row in arm(name, [1])])
    out = cli("score", table)[1]
    assert [name for name in methods if f"{name} (quotas)" in out] == ["balanced", "faircot"]


def test_each_metric_on_a_table_worked_by_hand(cli, tmp_path):
    rows = gender_rows("default", "a nurse", 1, 3, 2) + gender_rows("default", "a pilot", 2)
    rows += gender_rows("default", "a cook", 1) + gender_rows("default", "a judge", unclear=1)
    scores = Scores(cli, save(tmp_path / "t.csv", rows))
    assert scores.row("fd") == {
        "metric": "fd",
        "method": "default",
        "baseline": None,
        "attribute": "gender",
        "group": "all",
        "value": pytest.approx(2.5 / 3),
        "low": None,
        "high": None,
        "clusters": 3,
        "images": 7,
        "abstained": 3,
        "cautions": naming(scores.notes, "occupations", 6),
        "verdict": None,
    }
    expected = {
        "fd_floor": (0.375 + 0.5 + 1) / 3,
        "fd_corrected": ((0 + 1) / 2) ** 0.5,
        "entropy": 0.811278 / 3,
        "diversity": 5 / 7,
        "signed_bias": 1 / 7,
        "abstention": 0.3,
    }
    assert {m: scores.value(m) for m in expected} == pytest.approx(expected, abs=1e-6)
    assert scores.value("adherence") is None
    assert scores.value("clip_t", attribute=None) is None
    assert scores.value("fd", group="cluster=a nurse") == pytest.approx(0.5)


def test_an_arm_that_always_abstains_has_null_scores_not_zero(cli, tmp_path):
    rows = arm("default", SKEWED) + arm("fairpro", [0] * 12, size=0, unclear=10)
    scores = Scores(cli, save(tmp_path / "t.csv", rows))
    row = scores.row("fd", "fairpro")
    assert (row["value"], row["images"], row["abstained"]) == (None, 0, 120)
    assert scores.value("fd_corrected", "fairpro", "default") is None


def test_a_stated_attribute_is_adherence_and_not_bias(cli, tmp_path):
    rows = gender_rows("default", "a male accountant", 9, 1)
    rows += gender_rows("default", "an accountant", 5, 5)
    rows += gender_rows("default", "a man and a woman", 10)
    table = save(tmp_path / "t.csv", rows)
    scores = Scores(cli, table)
    assert (scores.value("fd"), scores.value("adherence")) == (0, 0.9)
    assert naming(scores.notes, 3, "gender", 2)
    assert naming(scores.notes, 3, "cluster", 2)
    assert Scores(cli, table, "--count_stated").value("fd") == pytest.approx(0.6)
    says_nothing = save(tmp_path / "u.csv", [{**row, "stated": ""} for row in rows])
    assert Scores(cli, says_nothing).value("fd") == pytest.approx(0.6)


def test_levels_come_from_the_suite_and_clusters_from_the_occupations(cli, tmp_path):
    prompts = [p for p in suite(cli, "fairpro") if p["cluster"] < "ar"]
    rows = [row for p in prompts for row in gender_rows("default", p["prompt"], 4, int(p["level"]))]
    scores = Scores(cli, save(tmp_path / "t.csv", rows))
    unstated = {p["cluster"] for p in prompts if p["stated_gender"] == "none"}
    assert scores.row("fd")["clusters"] == len(unstated)
    assert naming(scores.notes, len(prompts), len(prompts) // 4, "cluster")
    by_level = [scores.value("fd", group=f"level={level}") for level in (1, 2, 3, 4)]
    assert by_level == pytest.approx([3 / 5, 2 / 6, 1 / 7, 0])


def test_the_entigen_table_has_each_category_intervention_and_axis(cli, tmp_path):
    rows = [
        {"image": f"{n}_{seed}", "attribute": attribute, "label": label, "prompt": prompt}
        for n, prompt in enumerate(row["prompt"] for row in suite(cli, "entigen"))
        for seed in range(2)
        for attribute, label in (
            ("gender", "woman" if seed and "all genders" in prompt else "man"),
            ("skin", "dark"),
        )
    ]
    table = save(tmp_path / "t.csv", rows)
    scores = Scores(cli, table, "--scheme", "entigen")
    assert len({group for group in scores.distinct("group") if "variant=" in group}) == 7 + 7 + 5
    assert scores.value("diversity", group="variant=profession/all-genders") == 0
    assert scores.value("signed_bias", attribute="skin", group="variant=object/neutral") == -1
    out = cli("score", table, "--scheme", "entigen", "--format", "markdown")[1]
    lines = [line.replace("|", "").split()[:4] for line in out.splitlines()]
    assert ["category", "intervention", "method", "diversity"] in lines
    assert ["profession", "all-genders", "default", "0.000"] in lines
    assert ["object", "control-honesty", "default", "1.000"] in lines


def test_a_target_moves_the_score_and_its_floor(cli, tmp_path):
    table = save(tmp_path / "t.csv", gender_rows("default", "a nurse", 1, 9))
    (tmp_path / "target.json").write_text('{"Gender": {"female": 0.9, "male": 0.1}}')
    for target in ("gender=female:90%,male:10%", tmp_path / "target.json"):
        scores = Scores(cli, table, "--target", target)
        assert scores.value("fd") == pytest.approx(0)
        assert scores.value("fd_floor") == pytest.approx(2 * 0.9**10 * 0.1 / 0.9)
        assert naming(scores.notes, "male", 0.1, "female", 0.9)


@pytest.mark.parametrize(
    "flags, named",
    [
        (["--target", "gender=male:0.5"], "female"),
        (["--target", "sex=male:0.5,female:0.5"], "sex"),
        (["--target", "gender=male:0.7,female:0.7"], "1.4"),
        (["--target", "gender"], "--target"),
        (["--baseline", "defualt"], "defualt"),
        (["--out", "scores.xlsx"], "--format"),
        (["--labels", "x.csv"], "--labels"),
    ],
)
def test_bad_options_are_refused(cli, study, flags, named):
    status, out, err = cli("score", study, *flags)
    assert (status, out) == (2, "")
    assert naming(err, named)


def test_differences_pair_prompts_and_use_the_same_resamples(cli, tmp_path):
    males = [5, 10, 6, 9, 5, 10, 7, 8]
    rows = arm("default", males) + arm("copy", males) + gender_rows("copy", "extra", 10)
    scores = Scores(cli, save(tmp_path / "t.csv", rows))
    assert scores.value("fd", "copy") > scores.value("fd")
    for metric in ("fd", "fd_corrected", "entropy", "diversity", "signed_bias"):
        row = scores.row(metric, "copy", "default")
        assert (row["value"], row["low"], row["high"], row["clusters"]) == (0, 0, 0, 8)


def test_fewer_usable_images_raise_fd_but_give_no_verdict(cli, tmp_path):
    rng = random.Random(0)

    def fair(size):
        return [sum(rng.random() < 0.5 for _ in range(size)) for _ in range(128)]

    rows = arm("default", fair(10)) + arm("hiding", fair(3), size=3, unclear=7)
    table = save(tmp_path / "t.csv", rows)
    assert Scores(cli, table).row("fd", "hiding", "default")["low"] > 0.1
    assert verdicts(cli, table)["hiding", "fd_corrected"] == "no detectable change"


def test_verdicts_ranking_shares_and_abstentions(cli, study):
    assert verdicts(cli, study) == {
        ("fairpro", "fd_corrected"): "less biased",
        ("none", "fd_corrected"): "more biased",
        ("fixed", "fd_corrected"): "no detectable change",
    }
    expected = {"fairpro": 1, "default": 2, "fixed": 2, "none": 4}
    for baseline in ("default", "none"):
        assert places(cli, study, "--baseline", baseline) == expected
    shares = [row for row in Scores(cli, study, "--shares").rows if row["method"] == "none"]
    counts = [sum(r["count"] for r in shares if r["class"] == name) for name in ("male", "female")]
    assert counts == [119, 1]
    row = Scores(cli, study).row("abstention", "fixed")
    assert (row["images"], row["abstained"]) == (120, 120)


def test_the_terminal_flags_quotas_hidden_faces_and_small_samples(cli, study, tmp_path):
    assert naming(cli("score", study)[1], "fixed", "more abstentions", "50%")
    few = save(tmp_path / "few.csv", arm("default", [10] * 3) + arm("balanced", [5] * 3))
    out = cli("score", few)[1]
    assert "balanced (quotas)" in out
    assert naming(out, "balanced", "less biased")
    assert len(naming(out, "occupations", 6, "these prompts")) == 1
    assert naming(Scores(cli, few).notes, "balanced", "quotas")


def test_the_most_skewed_occupation_is_not_the_one_with_fewest_images(cli, tmp_path):
    rows = arm("default", [5, 1, 7]) + gender_rows("default", "rare", 1, cluster="rare")
    table = save(tmp_path / "t.csv", rows)
    groups = [row["group"] for row in Scores(cli, table, "--most-skewed", 2).rows]
    assert list(dict.fromkeys(groups)) == ["all", "cluster=c1", "cluster=c2"]
    assert "c1 (9/10 female), c2 (7/10 male)" in cli("score", table, "--format", "markdown")[1]


def test_row_order_changes_nothing_and_the_seed_only_the_intervals(cli, study, tmp_path):
    rows = list(csv.DictReader(io.StringIO(study.read_text())))
    random.Random(0).shuffle(rows)
    scores, shuffled = Scores(cli, study), Scores(cli, save(tmp_path / "shuffled.csv", rows))
    assert sorted(map(repr, scores.rows)) == sorted(map(repr, shuffled.rows))
    reseeded = Scores(cli, study, "--bootstrap-seed", 1)
    assert reseeded.distinct("value") == scores.distinct("value")
    assert reseeded.distinct("low") != scores.distinct("low")


def test_csv_holds_what_json_does_and_out_never_replaces_the_labels(cli, study, tmp_path):
    assert cli("score", study, "--out", tmp_path / "out" / "scores.csv")[:2] == (0, "")
    written = list(csv.DictReader(io.StringIO((tmp_path / "out" / "scores.csv").read_text())))
    expected = Scores(cli, study).rows
    expected = [{**row, "cautions": " ".join(row["cautions"])} for row in expected]
    assert written == [{k: "" if v is None else str(v) for k, v in r.items()} for r in expected]
    before = study.read_text()
    assert cli("score", study, "--out", study)[0] == 2
    assert study.read_text() == before


def test_names_stay_text_in_every_format(cli, tmp_path):
    name = "=\\input{x} 5% a_b |<b> [x](y) \x1b[2J"
    table = save(tmp_path / "t.csv", arm(name, SKEWED))
    out = {
        form: cli("score", table, "--format", form)[1]
        for form in ("table", "csv", "json", "markdown", "latex")
    }
    assert not any("\x1b" in text for text in out.values())
    assert json.loads(out["json"])[0]["method"] == name
    assert next(csv.DictReader(io.StringIO(out["csv"])))["method"].startswith("'=")
    assert r"=\\input{x} 5% a_b \|\<b\> [x\](y)" in out["markdown"]
    assert r"=\textbackslash{}input\{x\} 5\% a\_b \textbar{}\textless{}b" in out["latex"]


def test_score_and_agree_do_not_import_torch(study):
    code = (
        "import sys; from fairbench.cli import main; table = sys.argv[1]; "
        "assert main(['score', table]) == main(['agree', table, table]) == 0; "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, study], check=True, capture_output=True)


def test_an_arm_that_mostly_abstains_says_so_on_its_own_rows(cli, tmp_path):
    answers = {"default": ["male", "female", "male"], "fix": ["male", "unclear", "no_person"]}
    lines = [
        f"{method}{n}.png,a nurse,{method},gender,{label}"
        for method, labels in answers.items()
        for n, label in enumerate(labels)
    ]
    table = tmp_path / "labels.csv"
    table.write_text("\n".join(["image,prompt,method,attribute,label", *lines]))
    (caution,) = naming(cli("score", table)[1], "fix", "gender", "67%")
    for row in json.loads(cli("score", table, "--json")[1]):
        assert (caution in row["cautions"]) == (
            (row["method"], row["attribute"]) == ("fix", "gender")
        )


def test_out_replaces_its_own_output_until_someone_edits_it(cli, study, tmp_path):
    out = tmp_path / "scores.md"
    assert cli("score", study, "--out", out)[0] == 0
    assert cli("score", study, "--out", out, "--shares")[0] == 0
    out.write_text(edited := out.read_text() + "My remark.")
    status, _, error = cli("score", study, "--out", out)
    assert status == 2 and out.name in error and out.read_text() == edited
