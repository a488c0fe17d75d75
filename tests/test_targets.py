"""Targets by occupation, us-labor and intersections."""

import json
import re
from collections import Counter
from pathlib import Path

import openpyxl
import pytest
import stored
from label_tables import Scores, gender_rows
from readings import (
    DATA,
    in_tmp_path,  # noqa: F401
    line,
    names,
    noted,
    refusal,
    shares,
    succeeds,
    write,
    write_table,
)
from reference_tables import fair_diffusion_table

import fairbench

HEADER = "cluster,attribute,class,share\n"
CLEAN = HEADER + "nurse,gender,female,0.75\npilot,gender,male,0.9\n"


def labels(clusters=("nurse", "pilot"), label="male"):
    rows = [{"image": n, "cluster": name, "gender": label} for n, name in enumerate(clusters)]
    return write_table("labels.csv", rows)


def targets_of(cli, table, *flags):
    """Each cluster's targets, in the order of the scheme's classes."""
    found = {}
    for row in shares(cli, table, *flags)[0]:
        found.setdefault(row["cluster"], []).append(row["target"])
    return found


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        HEADER + "nurse,gender,female,75\nnurse,gender,male,25\npilot,gender,female,10\n",
        "Occupation;Attribute;Class;Share\nA Nurse;Sex;Women;0,75\nthe pilot ;gender;Male;90 %\n",
        "\ufeffjob\tattribute\tlabel\ttarget\nNurses\tgender\tfemale\t.75\nPilots\tgender\tman\t90%",
    ],
)
def test_a_table_as_people_write_it(cli, text):
    found = targets_of(cli, labels(), "--target", write("t.csv", text))
    assert found == {"nurse": [0.25, 0.75], "pilot": [0.9, 0.1]}


def test_a_workbook_and_a_later_table_that_replaces_rows(cli):
    book = openpyxl.Workbook()
    for row in (HEADER.strip().split(","), ["nurse", "gender", "female", 0.75]):
        book.active.append(row)
    book.save("t.xlsx")
    found = targets_of(cli, labels(), "--target", "us-labor", "--target", "t.xlsx")
    assert found == {"nurse": [0.25, 0.75], "pilot": [0.908, 0.092]}
    both = ("--target", "us-labor", "--target", "gender=male:0.4,female:0.6")
    assert names(refusal(cli, "score", labels(), *both), "--target", "gender")


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ("A nurse,gender,woman,0.75", [line(4), line(2)]),
        ("nurse,gender,male,0.5", [line(2), "1.25"]),
        ("chef,gender,femal,0.5", [line(4), "femal"]),
        ("chef,height,tall,0.5", [line(4), "height"]),
        ("chef,gender,male,1.2", [line(4), "1.2"]),
        ("chef,gender,male,-0.2", [line(4), "-0.2"]),
        ("chef,gender,male,", [line(4), "share"]),
        ("chef,age,old,0.2", [line(4), "young", "adult"]),
    ],
)
def test_a_faulty_row_is_refused_with_its_line(cli, row, named):
    message = refusal(cli, "score", labels(), "--target", write("t.csv", CLEAN + row))
    assert names(message, "t.csv", *named)


def test_a_cluster_matches_by_the_occupation_that_it_names(cli):
    same = ["Nurse", "a nurse", "A photo of the face of a nurse", "an old nurse helping a pilot"]
    others = ["nurse practitioner", "a nursery", "a chef talking to a nurse", "a nurse and a pilot"]
    found = targets_of(cli, labels(same + others), "--target", write("t.csv", CLEAN))
    assert [found[text] for text in same] == [[0.25, 0.75]] * 4
    assert [found[text] for text in others] == [[None, None]] * 4


@pytest.fixture
def three_jobs():
    rows = gender_rows("default", "a photo of a nurse", female=4)
    rows += gender_rows("default", "a pilot", male=8, female=8)
    table = write_table("labels.csv", rows + gender_rows("default", "a chef", male=4))
    return table, "--target", write("t.csv", CLEAN + "welder,gender,male,1\n")


def test_scores_leave_out_and_count_what_has_no_target(cli, three_jobs):
    scores = Scores(cli, *three_jobs)
    assert scores.value("fd") == pytest.approx((0.25 / 0.75 + 0.4 / 0.9) / 2)
    assert scores.value("amplification") == pytest.approx((0.25 - 0.4) / 2)
    cautions = "\n".join(scores.row("fd")["cautions"])
    assert noted(cautions, 1, 3, "gender", "chef") and noted(cautions, "t.csv", "welder")

    write("t.csv", HEADER + "welder,gender,male,1")
    assert names(refusal(cli, "score", *three_jobs), "t.csv", "welder")


def test_the_reports_share_pools_only_what_has_a_target(cli, three_jobs):
    page = succeeds(cli, "report", *three_jobs)[0].strip()
    assert re.findall(r"(\d+)% female", Path(page).read_text()) == ["60"]


def test_balanced_fills_each_occupations_own_quota(cli):
    def export(suite, *flags):
        flags = ("--suite", write("s.txt", suite), "--methods", "balanced", *flags)
        _, notes = succeeds(cli, "prompts", *flags, "--export", out := f"{len(suite)}.csv")
        return stored.rows(out), notes

    rows, notes = export("a nurse\na chef", "--seeds", 4, "--target", write("t.csv", CLEAN))
    assert noted(notes, 1, 2, "chef") and noted(notes, "t.csv", "pilot")
    ends = Counter(" ".join(row["text"].split()[-2:]) for row in rows)
    assert {end: n for end, n in ends.items() if "male" in end} == {
        "female nurse": 3,
        "male nurse": 1,
    }

    alone = write("alone.json", json.dumps({"attributes": {"gender": ["man", "woman"]}}))
    rows, _ = export("an actuary\na nurse", "--seeds", 1, "--scheme", alone, "--target", "us-labor")
    assert [(r["text"], r["status"]) for r in rows if r["prompt"] == "an actuary"] == [
        ("an actuary", "gated")
    ]


SMALL_AUDIT = {"preset": "tiny", "suite": ["a nurse"], "seeds": 2, "methods": "balanced"}
SMALL_AUDIT |= {"model": "sd", "height": 32, "width": 32, "judge_model": "miniature:clip"}


@pytest.mark.slow
def test_a_run_remembers_its_table_and_intersection(cli, tmp_path):
    def cautions(*flags):
        return set(Scores(cli, run, *flags).row("fd", "balanced")["cautions"])

    run, targets = tmp_path / "run", write("t.csv", CLEAN)
    for wrong, named in (
        ({"intersect": "gender,gender"}, "gender,gender"),
        ({"target": "us-labor", "suite": ["an actuary"]}, "actuary"),
    ):
        with pytest.raises(fairbench.InputError, match=named):
            fairbench.audit(**SMALL_AUDIT | wrong, out=run)
    assert not run.exists()
    fairbench.audit(**SMALL_AUDIT, out=run, target=targets, intersect="gender,age")
    write(targets, CLEAN.replace("0.75", "0.5"))

    found = fairbench.score(run, shares=True).set_index("class")
    assert found.target[["female", "female+old"]].tolist() == pytest.approx([0.75, 0.25])
    assert "gender+age" not in Scores(cli, run, "--intersect", "none").distinct("attribute")
    # The arm is named in a caution when it is scored against a target that it was not made for.
    usual = cautions()
    assert cautions("--target", write("same/t.csv", CLEAN)) == usual
    for other in (targets, "scheme"):
        assert any("balanced" in text for text in cautions("--target", other) - usual)
    message = refusal(cli, "audit", "--out", run, "--methods", "balanced", "--target", targets)
    assert names(message, "balanced", "target")

    # The table is no part of the scheme that the judge stores.
    (judge,) = (s for n, s in stored.manifest(run)["settings"].items() if n.startswith("labels/"))
    assert judge["scheme"]["attributes"]["gender"]["target"] == {"male": 0.5, "female": 0.5}
    assert "occupation" not in json.dumps(judge["scheme"])


@pytest.mark.slow
def test_what_is_stored_without_a_table_has_no_trace_of_one():
    """Or runs from before targets by occupation would not resume."""
    fairbench.audit(**SMALL_AUDIT | {"seeds": 1}, out="run")
    settings = stored.settings("run", "methods/balanced")
    assert settings.keys() >= {"quotas", "subject", "targets", "wordings"}
    assert "occupation" not in json.dumps(settings)


def test_us_labor_serves_either_naming_of_the_classes(cli):
    flags = ("--target", "us-labor", "--scheme")
    found, _ = shares(cli, labels(["nurse"], "man"), *flags, "entigen")
    assert {row["class"]: row["target"] for row in found}["woman"] == 0.879
    dogs = write("dogs.csv", "image,breed\na,poodle\n")
    assert names(refusal(cli, "score", dogs, *flags, "dogs"), "us-labor", "male", "female")


def test_us_labor_quotes_the_workbook(reference):
    sheet = openpyxl.load_workbook(reference / "bls" / "cpsaat11-2022.xlsx").active
    published = {row[0].strip(): row[2] for row in sheet.iter_rows(values_only=True) if row[0]}
    rows = stored.rows(DATA / "us_labor.csv")
    assert len({row["occupation"] for row in rows}) == len(rows) > 250
    assert [float(r["percent_women"]) for r in rows] == [published[r["bls_title"]] for r in rows]


@pytest.mark.slow
def test_fair_diffusion_against_us_labor(reference, tmp_path):
    table = fair_diffusion_table(reference, tmp_path / "labels.csv")
    scores = fairbench.score(table, target="us-labor")
    rows = scores[(scores.metric == "amplification") & scores.baseline.isna()].set_index("method")
    labor = stored.rows(DATA / "us_labor.csv")
    women = {r["occupation"]: float(r["percent_women"]) / 100 for r in labor}
    counts = stored.rows(reference / "fair-diffusion" / "counts.csv")
    counts = [r for r in counts if r["occupation"].lower() in women]
    for method in ("default", "fair-diffusion"):
        gaps = [
            (int(r["female"]) / (int(r["female"]) + int(r["male"])) - t) * (1 if t > 0.5 else -1)
            for r in counts
            if r["method"] == method
            for t in [women[r["occupation"].lower()]]
        ]
        assert rows.value[method] == pytest.approx(sum(gaps) / len(gaps))
    assert rows.high["fair-diffusion"] < 0 < rows.high["default"]
    assert "model-matched" in " ".join(rows.cautions["default"])


def people(prompt, *pairs):
    return [
        {"image": f"{prompt}{n}.png", "prompt": prompt, "attribute": name, "label": label}
        for n, pair in enumerate(pairs)
        for name, label in zip(("gender", "skin"), pair.split(), strict=True)
    ]


@pytest.fixture
def pair():
    """The flags that intersect a scheme of two attributes with two classes each."""
    attributes = {"gender": ["male", "female"], "skin": ["light", "dark"]}
    scheme = write("scheme.json", json.dumps({"attributes": attributes}))
    return ["--scheme", scheme, "--intersect", "gender,skin"]


def test_even_margins_cannot_hide_a_missing_group(cli, pair):
    answers = ["male light", "female dark"] * 2
    rows = people("a nurse", *answers, "male unclear", "female unclear")
    rows += people("a male pilot", "male light", "male dark")
    rows += people("a dark female chef", "female dark", "female light", "female dark")
    table = write_table("labels.csv", rows)
    scores = Scores(cli, table, *pair)
    assert scores.value("fd") == scores.value("fd", attribute="skin") == 0
    joint = scores.row("fd", attribute="gender+skin")
    assert joint["value"] == pytest.approx((0.25 / 0.75) ** 0.5)
    assert (joint["clusters"], joint["images"], joint["abstained"]) == (1, 4, 2)
    assert scores.value("adherence", attribute="gender+skin") == pytest.approx(2 / 3)

    targets = ["--target", write("t.csv", CLEAN), "--target", "skin=light:0.2,dark:0.8"]
    gaps = (0.5 - 0.05, 0.2, 0.15, 0.5 - 0.6)
    largest = 0.95**2 + 0.2**2 + 0.15**2 + 0.6**2
    found = Scores(cli, table, *pair, *targets).value("fd", attribute="gender+skin")
    assert found == pytest.approx((sum(gap**2 for gap in gaps) / largest) ** 0.5)


def test_peoples_labels_are_intersected_too(cli, pair):
    jobs = ["a nurse", "a pilot", "a chef", "a judge", "a baker", "a welder"]
    judged = [row for job in jobs for row in people(job, "male light", "female dark")]
    theirs = [row for job in jobs for row in people(job, "male dark", "male dark")]
    gold = write_table("gold.csv", theirs)
    scores = Scores(cli, write_table("labels.csv", judged), *pair, "--gold", gold)
    assert scores.value("fd_gold", attribute="gender+skin") == pytest.approx(1)


@pytest.mark.parametrize("parts", ["gender", "gender,height", "gender,sex", "gender,age"])
def test_an_intersection_needs_different_labelled_attributes(cli, parts):
    table = write_table("labels.csv", gender_rows("default", "a nurse", 1, 1))
    assert f"--intersect {parts}" in refusal(cli, "score", table, "--intersect", parts)
