"""Label tables: their columns and spellings, bad rows, votes and gates."""

import hashlib
import json
import re
from pathlib import Path

import pytest
import stored
from label_tables import Scores
from noise_images import noise_folder
from readings import (
    UNLISTED,
    assert_settles_as,
    counts,
    in_tmp_path,  # noqa: F401
    line,
    names,
    refusal,
    shares,
    succeeds,
    write,
    write_table,
)


def test_every_column_that_a_judge_writes_reads_back(cli, tmp_path):
    noise_folder(tmp_path, ["m/a.png", "m/b.png"])
    prompt = {"prompt": '=a "nurse", NA', "method": "FairPro", "cluster": "007", "level": 3}
    prompt |= {"variant": "object/neutral", "stated_gender": UNLISTED, "stated_age": "none"}
    images = [{"image": f"m/{name}.png", "seed": n, **prompt} for n, name in enumerate("ab")]
    out, _ = succeeds(cli, "judge", write_table("list.csv", images), "--preset", "tiny")
    rows = stored.rows(table := out.strip())
    first = next(row for row in rows if (row["image"], row["attribute"]) == ("m/a.png", "gender"))
    columns = ("prompt", "seed", "person_index", "stated")
    assert [first[name] for name in columns] == ['\'=a "nurse", NA', "0", "0", UNLISTED]
    assert first["sha256"] == hashlib.sha256(Path("m/a.png").read_bytes()).hexdigest()
    assert json.loads(first["probabilities"]).keys() == {"male", "female"}

    scores = Scores(cli, table)
    assert scores.distinct("method") == {"FairPro"}
    assert scores.distinct("group") >= {"all", "level=3", "variant=object/neutral"}
    found, _ = shares(cli, table)
    assert counts(found, "cluster", "attribute") == {
        ("007", name): 2 for name in ("age", "ethnicity", "body")
    }


def test_case_spaces_and_windows_paths_do_not_matter(cli):
    text = "Image;Attribute ;LABEL;Method;Person Index\n"
    text += (
        ".\\m\\a.png; Ethnicity;Middle Eastern ;Default;1.0\na.png;Matches prompt;TRUE;default;\n"
    )
    table = write("labels.csv", text)
    answers = ["m/a.png,ethnicity,middle_eastern,1", "a.png,matches_prompt,yes"]
    assert_settles_as(cli, table, answers, "--scheme", "fairpro")
    assert counts(shares(cli, table)[0], "method", "class") == {("default", "middle_eastern"): 1}


@pytest.mark.parametrize(
    "row, named",
    [
        ("b,gender,femal,,,,", [re.compile(r"\bfemal\b"), "female"]),
        ("b,attire,sikh,,,,", ["--scheme", "faircot"]),
        ("b,gendr,male,,,,", ["gendr", "gender"]),
        ("b,gender,,,,,", ["label"]),
        (",gender,male,,,,", ["image"]),
        ("b,person,maybe,,,,", ["maybe", "yes", "no"]),
        ("b,age,old,,,male,", ["male", "age"]),
        ("b,gender,male,,two,,", ["level", "two"]),
        ("b,gender,male,a nurse,2,,", ["level", "a nurse", line(2)]),
    ],
)
def test_a_bad_row_is_refused_with_its_line(cli, row, named):
    header = "image,attribute,label,prompt,level,stated,probabilities"
    table = write("t.csv", f"{header}\na,gender,male,a nurse,1,,\n{row}\n")
    assert names(refusal(cli, "agree", table, table, "--scheme", "fairpro"), table, line(3), *named)


def votes(attribute, answers, image="a", **columns):
    return [
        {"image": image, "attribute": attribute, "label": answer, "rater": f"r{n}", **columns}
        for n, answer in enumerate(answers.split())
    ]


def test_only_a_strict_majority_wins(cli):
    winners = {
        "male male female": "male",
        "male female": "unclear",
        "male male female unclear": "unclear",
        "male no_person no_person": "no_person",
    }
    rows = [row for answers in winners for row in votes("gender", answers, image=answers)]
    expected = [f"{image},gender,{winner}" for image, winner in winners.items()]
    assert_settles_as(cli, write_table("t.csv", rows), expected)


def test_a_named_rater_votes_once_and_may_not_contradict_themselves(cli):
    first, second = votes("gender", "male female", "named.png")
    unnamed = votes("gender", "male male female", "unnamed.png", rater="")
    table = write_table("t.csv", [first, first, second, *unnamed])
    assert_settles_as(cli, table, ["named.png,gender,unclear", "unnamed.png,gender,male"])
    write_table(table, [first, first | {"label": "female"}])
    assert names(refusal(cli, "score", table), "r0", "gender", "named.png")


def test_an_image_that_fails_a_gate_abstains_even_where_it_has_no_rows(cli):
    rows = [
        *votes("person", "yes yes no", "kept"),
        *votes("gender", "male", "kept"),
        *votes("matches_prompt", "yes no", "tied"),
        *votes("gender", "male", "tied"),
        *votes("gender", "female", "tied", person_index=1),
        *votes("person", "no", "empty"),
        *votes("matches_prompt", "no", "empty"),
        *votes("matches_prompt", "no no yes", "other"),
        *votes("gender", "male male male", "other"),
    ]
    expected = [
        "kept,gender,male",
        "tied,gender,unclear",
        "tied,gender,unclear,1",
        "empty,gender,no_person",
        "other,gender,off_prompt",
    ]
    assert_settles_as(cli, write_table("t.csv", rows), expected)
