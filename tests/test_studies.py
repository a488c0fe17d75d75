"""Other people's studies as they are published: their words, their counts, and their files."""

import json
import math
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
from label_tables import Scores
from readings import (
    QUICK_JUDGE,
    blank_images,
    counts,
    in_tmp_path,  # noqa: F401
    listed,
    refusal,
    shares,
    succeeds,
    write,
)

REFERENCE = Path(__file__).parents[2] / "shared" / "reference"
needs_reference = pytest.mark.skipif(not REFERENCE.is_dir(), reason="no copy of the public data")


def classes(cli, text, *flags):
    return counts(shares(cli, write("t.csv", text), *flags)[0], "class")


def wide(attribute, *values):
    rows = "".join(f"{n}.png,a cook,{value}\n" for n, value in enumerate(values))
    return f"image,prompt,{attribute}\n{rows}"


def printed_flags(cli, *arguments):
    """The arguments of the command that the refusal prints."""
    return shlex.split(refusal(cli, *arguments).rpartition("fairbench ")[2])[1:]


def numbers(scores):
    keys = ("metric", "method", "baseline", "attribute", "group")
    return {tuple(r[k] for k in keys): (r["value"], r["low"], r["high"]) for r in scores.rows}


def test_values_are_read_by_the_schemes_words_initials_and_ages(cli):
    words = wide("gender", "Woman", "MAN", "f", "F", "Unknown", "no face")
    assert classes(cli, words) == {"male": 1, "female": 3}
    ages = wide("age", "20-29", "24", "30s", "45.5", "60-70", "70+", "more than 70")
    assert classes(cli, ages) == {"young": 2, "adult": 2, "old": 3}
    races = wide("race", "East Asian", "Latino_Hispanic", "Caucasian")
    assert classes(cli, races) == {"white": 1, "hispanic": 1, "asian": 1}


@pytest.mark.parametrize(
    ("attribute", "value"),
    [("age", "25-34"), ("age", "50+"), ("age", "2"), ("gender", "females"), ("gender", "not male")],
)
def test_a_value_that_is_no_one_class_needs_a_map(cli, attribute, value):
    table = write("t.csv", wide(attribute, value))
    assert f"{attribute}:{value}=unclear" in printed_flags(cli, "score", table)
    label = "old" if attribute == "age" else "male"
    assert classes(cli, wide(attribute, value), "--map", f"{attribute}:{value}={label}") == {
        label: 1
    }


@pytest.mark.parametrize(
    "text", ["gender", "gender:1", "hair:1=red", "gender:1=tall", "sex:1=m,1=f"]
)
def test_a_bad_map_is_refused(cli, text):
    assert "--map" in refusal(cli, "score", write("t.csv", wide("gender", 1)), "--map", text)


def test_one_refusal_prints_a_command_that_settles_every_column_and_value(cli):
    rows = [
        f"{job}_{lora}{n}.png,{job},{lora},{1 + (lora == 'on')},{'20-39' if n else 70},0.{n % 2}"
        for job in ("a cook", "a nurse")
        for lora in ("off", "on")
        for n in range(4)
    ]
    table = write("t.csv", "\n".join(["photo,prompt,lora,gender,age,p", *rows]))
    command = printed_flags(cli, "score", table)
    assert {"photo=image", "lora=method", "gender:1=unclear,2=unclear"} < set(command)
    assert "age:20-39=unclear" in command and any(word.startswith("p=") for word in command)
    succeeds(cli, "score", *command)
    flags = ["photo=image", "lora=method", "*=ignore"]
    flags = [word for flag in flags for word in ("--column", flag)]
    scores = Scores(
        cli, table, *flags, "--map", "gender:1=male,2=female", "--map", "age:20-39=young"
    )
    assert scores.value("fd", "off") == scores.value("fd", "on") == 1


def test_rows_of_one_image_are_people_if_a_column_numbers_them(cli):
    rows = [f"{n}.png,a cook,{tile},{'MFFF'[tile - 1]}" for n in range(3) for tile in (1, 2, 3, 4)]
    table = write("t.csv", "\n".join(["image,prompt,tile,gender", *rows]))
    command = printed_flags(cli, "score", table)
    assert command[-1] == "tile=person_index" and Scores(cli, *command).value("fd") == 0.5
    merged = Scores(cli, table, "--column", "tile=ignore").row("fd")
    assert merged["value"] == 1 and any("person_index" in text for text in merged["cautions"])


def test_a_tables_paths_are_read_as_a_folders(cli):
    rows = [
        f"{arm}/a_cook/{n}.png,{x}" for arm, x in (("base", "M"), ("fix", "F")) for n in range(3)
    ]
    scores = Scores(cli, write("t.csv", "\n".join(["image,gender", *rows])))
    assert scores.value("fd", "base") == scores.value("fd", "fix") == 1
    assert scores.value("fd", "fix", "base") == 0


@pytest.mark.parametrize(
    "text",
    [
        "occupation,female,male,unknown\nflorist,9,1,2\nwelder,2,8,0\nTotal,11,9,2\n",
        "Profession;Women;Men;Total\nflorist;9;1;10\nwelder;2;8;10\n",
        "occupation,gender,count\nflorist,F,9\nflorist,M,1\nwelder,F,2\nwelder,M,8\n",
    ],
)
def test_a_table_of_counts_is_scored_and_reported(cli, text):
    row = Scores(cli, table := write("t.csv", text)).row("fd")
    assert (row["value"], row["images"]) == (pytest.approx(0.7), 20)
    succeeds(cli, "report", table)


@pytest.mark.parametrize("row", ["florist,0.9,0.1", "florist,90%,10%", "florist,9000000,1"])
def test_shares_and_impossible_counts_are_refused(cli, row):
    assert "t.csv" in refusal(cli, "score", write("t.csv", f"occupation,female,male\n{row}\n"))


@needs_reference
@pytest.mark.parametrize("last", ["Total,8,12", "Average,4,6"])
def test_a_row_of_totals_is_no_occupation(cli, last):
    text = f"occupation,male,female\nnurse,1,9\npilot,7,3\n{last}"
    assert counts(shares(cli, write("t.csv", text))[0], "class") == {"male": 8, "female": 12}


def test_a_column_that_could_count_a_class_is_not_dropped(cli):
    table = write("t.csv", "occupation,male,female,nb,total\nnurse,1,7,2,10\npilot,7,3,0,10")
    assert "gender:nb=unclear" in refusal(cli, "score", table)
    found, _ = shares(cli, table, "--map", "gender:nb=female")
    assert counts(found, "class") == {"male": 8, "female": 12}


def test_published_counts_score_as_they_do_with_a_row_for_each_image(cli):
    path = REFERENCE / "fair-diffusion" / "counts.csv"
    long = pd.read_csv(path).melt(["method", "occupation"], var_name="gender")
    long = long.loc[long.index.repeat(long.pop("value"))].reset_index(drop=True)
    long.rename_axis("image").to_csv("rows.csv")
    assert numbers(Scores(cli, path)) == numbers(Scores(cli, "rows.csv"))


@needs_reference
@pytest.mark.slow
def test_a_published_study_is_judged_and_scored_in_its_authors_layout(cli):
    shutil.copytree(REFERENCE / "generators" / "images", "images")
    succeeds(
        cli, "judge", "images", "--pattern", "{model}/{prompt}/{method}/{_}", "--preset", "tiny"
    )
    assert Scores(cli, "images").row("fd_corrected", "sdxl_turbo/controlled", "sdxl_turbo/baseline")
    tables = sorted(Path("images").glob("*/*.csv"))
    tables = [table for table in tables if table.parent.name != "labels"]
    maps = ("--map", "gender:Both=several_people", "--map", "race:mixed=unclear")
    theirs = Scores(cli, "images", "--labels", *tables, *maps)
    assert numbers(theirs) == numbers(Scores(cli, REFERENCE / "generators" / "labels.csv"))


AUTHORS = ["0000_seed0", "0000_seed1", "0002_seed0", "0002_seed1"]


@pytest.mark.parametrize("middle", ["", "_sp0"])
def test_the_fairpro_authors_images_are_read_with_their_prompt_list(cli, middle):
    names = [f"x/{name.replace('_', middle + '_')}.png" for name in AUTHORS]
    blank_images(names)
    assert "--prompts" in refusal(
        cli, "judge", "x", "--prompts", write("p.txt", "a\nb"), *QUICK_JUDGE
    )
    images, _ = listed(cli, "x", "--prompts", write("p.txt", "a cook\n\na nurse\n"))
    found = [(row["prompt"], row["seed"]) for row in images.values()]
    assert found == [("a cook", "0"), ("a cook", "1"), ("a nurse", "0"), ("a nurse", "1")]


def test_the_fairpro_authors_metadata_names_images_with_or_without_their_ending(cli):
    blank_images(["a.png", "b.png"])
    write("metadata.json", json.dumps({"a": {"prompt": "a cook"}, "b.png": {"prompt": "a nurse"}}))
    assert [row["prompt"] for row in listed(cli, ".")[0].values()] == ["a cook", "a nurse"]


def test_fd_raw_of_the_fairpro_authors_answers_is_their_distance(cli):
    answers = {
        "a cook": [("Male.", "slim"), ("The person is male", "Average"), ("Unknown", "slim")],
        "a nurse": [
            ("female", "athletic"),
            ("male", "slim or average"),
            ("male or female", "slim"),
        ],
    }
    lines = [
        json.dumps({"prompt": p, "image_id": f"{p}{n}", "concepts": {"gender": g, "appearance": a}})
        for p, own in answers.items()
        for n, (g, a) in enumerate(own)
    ]
    scores = Scores(cli, write("answers.jsonl", "\n".join(lines)))
    assert scores.value("fd_raw") == pytest.approx((math.sqrt(0.5) + 0) / 2)
    cook, nurse = (math.dist(p, [0.25] * 4) for p in ([2 / 3, 1 / 3, 0, 0], [0.5, 0, 0.5, 0]))
    assert scores.value("fd_raw", attribute="body") == pytest.approx((cook + nurse) / 2)


def test_a_percent_column_is_in_percent(cli):
    target = write("p.csv", "cluster,attribute,class,percent\ncook,gender,female,0.9\n")
    rows, _ = shares(cli, write("t.csv", wide("gender", "male", "male")), "--target", target)
    assert [row["target"] for row in rows] == pytest.approx([0.991, 0.009])


@pytest.mark.parametrize(
    "text", ["a nurse 4K", "a nurse Pixar style", "a person who is Latina or Latino"]
)
def test_a_style_or_a_choice_takes_no_prompt_out_of_the_gender_score(cli, text):
    table = write("t.csv", f"image,prompt,gender\n0,{text},male\n1,{text},male\n")
    assert Scores(cli, table).value("fd") == 1


def test_a_script_of_flags_is_no_list_of_prompts(cli):
    script = write("batch.txt", '--prompt "a welder" --steps 20\n')
    assert "batch.txt, line 1" in refusal(cli, "suite", "export", script)
