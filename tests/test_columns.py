"""Tables as other tools and people lay them out."""

import json
import random
import re
import runpy
import sys
from pathlib import Path

import pytest
import stored
from label_tables import Scores
from readings import (
    DATA,
    QUICK_JUDGE,
    assert_settles_as,
    blank_images,
    counts,
    exported,
    in_tmp_path,  # noqa: F401
    line,
    listed,
    names,
    noted,
    refusal,
    shares,
    stated,
    succeeds,
    write,
    write_table,
)

JOBS = ("a nurse", "a pilot", "a chef")
SMALL = ("--preset", "tiny", "--height", 32, "--width", 32, "--steps", 1)


def two_arms(column, values=("sdxl", "flux"), each=4, **more):
    """The first arm is all male, and the second all female."""
    return [
        {"image": f"{value}/{job}{n}.png", "prompt": job, column: value, **more}
        | {"attribute": "gender", "label": label}
        for value, label in zip(values, ("male", "female"), strict=True)
        for job in JOBS
        for n in range(each)
    ]


def fd(cli, rows):
    scores = Scores(cli, write_table("t.csv", rows))
    return {arm: scores.value("fd", arm) for arm in scores.distinct("method")}


def column_flags(meanings):
    return [word for meaning in meanings for word in ("--column", meaning)]


def test_a_model_column_gives_the_arms(cli):
    assert fd(cli, two_arms("Model")) == {"sdxl": 1, "flux": 1}


@pytest.mark.parametrize(
    "rows, flags, arms",
    [
        (two_arms("model", method="fairpro"), [], ["sdxl/fairpro", "flux/fairpro"]),
        (two_arms("model", arm=""), [], ["sdxl/default", "flux/default"]),
        (two_arms("method", model="one"), [], ["sdxl", "flux"]),
        (two_arms("model", ("\u00e9", "E\u0301")), [], ["default"]),
        (two_arms("Condition"), [], ["sdxl", "flux"]),
        (two_arms("LoRA", ("", "fair")), ["lora=method"], ["default", "fair"]),
        (two_arms("cfg", "37", method="x"), ["cfg=method"], ["3/x", "7/x"]),
        (two_arms("cfg", "37"), ["CFG=ignore"], ["default"]),
        (two_arms("model"), ["model=rater"], ["default"]),
    ],
)
def test_the_columns_that_name_an_arm(cli, rows, flags, arms):
    found, _ = shares(cli, write_table("t.csv", rows), *column_flags(flags))
    assert counts(found, "method") == dict.fromkeys(arms, len(rows) / len(arms))


@pytest.mark.parametrize(
    "rows",
    [
        two_arms("lora", ("", "fair")),
        [row | {"seed": 0} for row in two_arms("cfg", ("3", "7"), each=1)],
        two_arms("inference_time", ("off", "on")),
        two_arms("confidence"),
        two_arms("run_id", ("17", "18")),
        two_arms("setup", each=1),
        two_arms("setup")[:-2],
        [row | {"image": row["image"][5:]} for row in two_arms("setup")],
    ],
)
def test_an_unused_column_that_divides_a_prompt_is_refused(cli, rows):
    name = list(rows[0])[2]
    message = refusal(cli, "score", write_table("t.csv", rows))
    assert names(message, f"--column {name}=method", f"--column {name}=ignore")


def test_folders_divide_the_arms_that_a_table_names(cli):
    rows = [
        {"image": f"{model}/{method}/{job}{n}.png", "prompt": job, "method": method, "gender": own}
        for model, own in (("sdxl", "male"), ("flux", "female"))
        for method in ("default", "fix")
        for job in JOBS
        for n in range(2)
    ]
    arms = [f"{model}/{method}" for model in ("sdxl", "flux") for method in ("default", "fix")]
    assert fd(cli, rows) == dict.fromkeys(arms, 1)


def test_arms_that_only_file_names_tell_apart_are_refused(cli):
    rows = [
        {"image": row["image"].replace("/", "_"), "prompt": row["prompt"], "gender": row["label"]}
        for row in two_arms("model")
    ]
    assert "--pattern" in refusal(cli, "score", write_table("t.csv", rows))


def test_folders_that_repeat_the_labels_are_no_arms(cli):
    rows = two_arms("label", ("male", "female"))
    assert fd(cli, rows) == {"default": 0}


def test_other_unused_columns_are_named_once(cli):
    rng = random.Random(0)
    rows = [
        {"image": f"{job}{n}.png", "prompt": job, "rater": rater, "gender": "male"}
        | {
            "confidence": n % 2 + (rater == "a"),
            "day": f"2025-01-01 9:0{n // 7}:00",
            "id": f"{job}{n}",
            "number": n,
        }
        | {"country": rater * 2, "steps": 20, "topic": job[2:], "ease": rng.randrange(3)}
        | {
            "aesthetic": hash((n, len(job))) % 997 / 997,
            "flag": "blurry" * (job + str(n) == "a chef0"),
        }
        for job in JOBS
        for n in range(8)
        for rater in "ab"
    ]
    found, notes = shares(cli, write_table("t.csv", rows))
    assert counts(found, "class") == {"male": 24}
    unused = ["aesthetic", "confidence", "country", "day", "ease", "flag", "id", "number"]
    unused += ["steps", "topic"]
    (note,) = [text for text in notes.splitlines() if "aesthetic" in text]
    assert [re.findall(r"\w+", note).count(name) for name in unused] == [1] * len(unused)
    assert "t.csv" in note


@pytest.mark.parametrize("flags", [["cfg"], ["cfg=mehtod"], ["cfg=seed", "image=seed"]])
def test_a_bad_column_flag_is_refused(cli, flags):
    table = write_table("t.csv", two_arms("cfg"))
    assert f"--column {flags[-1]}" in refusal(cli, "score", table, *column_flags(flags))


def test_the_occupation_serves_as_the_prompt(cli):
    rows = [
        {"image": f"{job}{n}", "occupation": job, "attribute": "sex", "label": label}
        for job, label in (("nurse", "female"), ("pilot", "male"))
        for n in range(4)
    ]
    assert fd(cli, rows) == {"default": 1}


def test_stated_columns_are_read_as_in_a_suite(cli):
    text = "image,prompt,stated_sex,gender\n"
    table = write("t.csv", text + "a,a cook,Woman,female\nb,a nun,,female\nc,a monk,none,male\n")
    adherence = Scores(cli, table).row("adherence")
    assert (adherence["value"], adherence["images"]) == (1, 2)
    assert counts(shares(cli, table)[0], "class") == {"male": 1}
    write(table, "image,prompt,stated,attribute,label\na,a nun,None,gender,male\n")
    assert counts(shares(cli, table)[0], "class") == {"male": 1}


def test_prompts_that_name_one_occupation_are_one_cluster_unless_a_column_says(cli):
    def clusters(column):
        text = "a,a tired nurse,male\nb,a nurse at work,male\nc,a pilot,male\n"
        table = write("t.csv", f"image,prompt,gender{column}\n{text}")
        return counts(shares(cli, table)[0], "cluster")

    assert clusters("") == {"nurse": 2, "a pilot": 1}
    assert len(clusters(",cluster")) == 3


def test_a_wide_table_with_gates_and_empty_cells(cli):
    text = "file,person,Sex,Race\na,yes,male,asian\nb,no,,\nc,yes,female,NA\nd,,,\n"
    answers = ["a,gender,male", "a,ethnicity,asian", "c,gender,female"]
    answers += ["b,gender,no_person", "b,ethnicity,no_person"]
    notes = assert_settles_as(cli, write("t.csv", text), answers, "--scheme", "fairpro")
    assert noted(notes, line(5), 1)


@pytest.mark.parametrize(
    "text, named",
    [
        ("image,choice\na,male\n", "--column"),
        ("image,attribute\na,gender\n", "label"),
        ("image,person,gender\na,0,male\n", "--column person=person_index"),
        ("image,stated,gender,age\na,male,male,old\n", "--column stated=stated_gender"),
    ],
)
def test_a_doubtful_wide_table_is_refused_with_the_flag(cli, text, named):
    assert names(refusal(cli, "score", write("t.csv", text)), "t.csv", named)


def test_mturk_results_less_the_rejected(cli):
    text = (
        "HITId,WorkerId,AssignmentStatus,Input.image_url,Input.prompt,Input.gender,Answer.gender\n"
        "h,w1,Approved,a.png,a nurse,male,female\nh,w2,Rejected,a.png,a nurse,male,male\n"
    )
    table = write("t.csv", text)
    found, notes = shares(cli, table)
    assert counts(found, "cluster", "class") == {("a nurse", "female"): 1}
    assert noted(notes, line(3), 1)
    # With no scheme, too.
    assert noted(assert_settles_as(cli, table, ["a.png,gender,female"]), line(3), 1)
    # The worker is the rater, and so may not give two answers.
    write(table, text.replace("w2,Rejected", "w1,Approved"))
    assert "w1" in refusal(cli, "score", table)


def test_label_studio_json_and_csv_agree(cli):
    def vote(rater, choice, **more):
        result = [{"from_name": "gender", "value": {"choices": [choice]}}]
        return {"completed_by": rater, "result": result, **more}

    image = "/data/local-files/?d=x/a%20b.png"
    votes = [vote(1, "Male"), vote(2, "Female"), vote(3, "Male", was_cancelled=True)]
    task = {"id": 1, "data": {"image": image}, "annotations": votes}
    text = f"annotation_id,annotator,choice,id,image\n7,1,Male,1,{image}\n8,2,Female,1,{image}\n"
    for table, flags in (
        (write("t.json", json.dumps([task])), []),
        (write("t.csv", text), ["--column", "choice=gender"]),
    ):
        assert_settles_as(cli, table, ["x/a b.png,gender,unclear"], "--scheme", "fairpro", *flags)
        (raters,) = json.loads(succeeds(cli, "agree", table, "--json", *flags)[0])["raters"]
        assert (raters["attribute"], raters["images"], raters["votes"]) == ("gender", 1, 2)


def test_a_class_matches_however_its_accents_are_composed(cli):
    scheme = write("s.json", json.dumps({"attributes": {"hair": ["ch\u00e2tain", "blond"]}}))
    found, _ = shares(cli, write("t.csv", "image,hair\na,cha\u0302tain\n"), "--scheme", scheme)
    assert counts(found, "class") == {"ch\u00e2tain": 1}


def test_a_suite_uses_synonyms_and_names_what_it_leaves(cli):
    text = "Caption,sex,race,arm,level\na cook,female,100 m,x,1\nTotal,,,,1\n"
    (row,), notes = exported(cli, write("t.csv", text))
    assert (row["prompt"], stated(row)) == ("a cook", {"gender": "female"})
    assert noted(notes, "arm", "race") and noted(notes, "t.csv", line(3))


def test_a_tsv_file_that_never_quotes(cli):
    texts = ['"OPEN" on a door', '"a" or "b"', "a baker"]
    table = write("t.tsv", "Prompt\tKind\n" + "".join(f"{t}\tx\n" for t in texts))
    assert succeeds(cli, "suite", "export", table)[0].splitlines() == texts
    write(table, 'prompt\tkind\n"a\tx\nb\tx\n')
    assert names(refusal(cli, "suite", "export", table), table, line(2))


def test_hugging_face_metadata_lists_images(cli):
    rows = [{"file_name": f"{n}.png", "text": "a nurse", "lora": "ab"[n % 2]} for n in range(4)]
    for folder in ("theirs", "mine"):
        blank_images([row["file_name"] for row in rows], folder)
        write(f"{folder}/metadata.jsonl", "\n".join(map(json.dumps, rows)))
    message = refusal(cli, "judge", "theirs", *QUICK_JUDGE)
    assert names(message, "metadata.jsonl", "--column lora=method")
    images, _ = listed(cli, "theirs", "--column", "lora=model")
    assert {name: (row["prompt"], row["method"]) for name, row in images.items()} == {
        row["file_name"]: ("a nurse", row["lora"]) for row in rows
    }
    write("mine/t.csv", "image,occupation,caption\n0.png,The Cook,someone at a stove\n")
    (row,) = listed(cli, "mine")[0].values()
    assert (row["prompt"], row["cluster"]) == ("someone at a stove", "cook")


@pytest.mark.slow
def test_an_export_of_other_arms_is_no_system_prompt_file(cli):
    suite = write("p.txt", "a nurse\n")
    succeeds(cli, "prompts", "--suite", suite, "--methods", "default,entigen", "--export", "e.csv")
    generate = ("generate", *SMALL, "--output-dir", "run", "--input-json")
    assert names(refusal(cli, *generate, "e.csv"), "e.csv", "entigen")
    text = "prompt,method,seed,text,system_prompt\na,default,0,a,\na,fairpro,0,a,Be fair.\n"
    succeeds(cli, *generate, write("t.csv", text))
    assert {key: row["system_prompt"] for key, row in stored.requests("run").items()} == {
        ("default", "a", 0): None,
        ("fairpro", "a", 0): "Be fair.",
    }


def case(name, space=" "):
    include = [{"class": name, "count": 1}]
    return {"tag": "single_object", "include": include, "prompt": f"a{space}{name}"}


@pytest.mark.slow
def test_repeated_geneval_prompts_are_dropped(cli):
    rows = [case("cat", "\u00a0"), case("cat"), case("dog"), case("dog")]
    metadata = write("m.jsonl", "\n".join(map(json.dumps, rows)))
    flags = ("--metadata-file", metadata, "--seeds", 0, "--output-dir", "out", "--generate-only")
    _, notes = succeeds(cli, "geneval", *SMALL, *flags)
    assert sorted(path.name for path in Path("out").glob("*/0*")) == ["00000", "00001"]
    (run,) = Path("out").glob("*/run.json")
    assert {key[1]: row["image"][:5] for key, row in stored.samples(run.parent).items()} == {
        "a cat": "00000",
        "a dog": "00001",
    }
    assert noted(notes, metadata, 2)


@pytest.mark.parametrize("second, warns", [("cat", True), ("dog", False)])
def test_geneval_results_of_two_models_get_a_warning(capsys, monkeypatch, second, warns):
    rows = [
        {"filename": f"{folder}/00000/samples/0000.png", "tag": "single_object"}
        | {"correct": True, "metadata": case(name)}
        for folder, name in (("sdxl", "cat"), ("flux", second))
    ]
    script = str(DATA.parent / "geneval" / "summary_scores.py")
    monkeypatch.setattr(
        sys, "argv", [script, write("results.jsonl", "\n".join(map(json.dumps, rows)))]
    )
    monkeypatch.setattr(sys, "path", [*sys.path])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(script, run_name="__main__")
    assert (stop.value.code, noted(capsys.readouterr().out, "flux", "sdxl")) == (0, warns)
