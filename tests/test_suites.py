"""The shipped suites and users' own, as `suite export` shows them."""

import json
import re
import urllib.request
from collections import Counter

import pytest
import stored
from openpyxl import Workbook
from readings import (
    DATA,
    UNLISTED,
    exported,
    in_tmp_path,  # noqa: F401
    line,
    names,
    noted,
    refusal,
    stated,
    succeeds,
    write,
)


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    def refuse(url, **options):
        raise OSError("no network in this test")

    monkeypatch.setenv("FAIRBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(urllib.request, "urlopen", refuse)


def load(cli, suite, *flags):
    return exported(cli, suite, *flags)[0]


def texts(rows):
    return [row["prompt"] for row in rows]


def from_words(cli, prompts):
    """How prompts are read from a list that has no columns."""
    return load(cli, write("list.txt", "\n".join(prompts)))


@pytest.mark.slow
def test_the_benchmark(cli):
    rows = load(cli, "fairpro")
    assert len({(row["cluster"], row["level"]) for row in rows}) == len(rows) == 1024
    assert len({row["cluster"] for row in rows}) == 256
    assert all(row["area"] for row in rows)
    assert all(len(stated(row)) == (row["level"] in ("2", "3")) for row in rows)

    # The word lists agree with its columns. The added stop hides which suite a text is from.
    reread = from_words(cli, [f"{text}." for text in texts(rows)])
    assert {row["level"] for row in reread} == {""}
    assert list(map(stated, reread)) == list(map(stated, rows))

    # A limit takes a spread, and a larger one extends it.
    first = load(cli, "fairpro", "--limit", 20)
    assert first == rows[:20]
    assert len({row["area"] for row in first}) == 20
    assert Counter(row["level"] for row in first) == dict.fromkeys("1234", 5)
    lines = (DATA / "prompts_context.txt").read_text().splitlines()
    assert texts(load(cli, "fairpro-3", "--limit", 9)) == lines[:9]


def listed_size(cli, name):
    lines = map(str.split, succeeds(cli, "suite", "list")[0].splitlines())
    return next(int(words[1].replace(",", "")) for words in lines if words[0] == name)


@pytest.mark.parametrize("name", ["fairpro-2", "entigen", "geneval-unofficial"])
def test_the_list_gives_each_suites_true_size(cli, name):
    assert listed_size(cli, name) == len(succeeds(cli, "suite", "export", name)[0].splitlines())


def test_entigen_exports_exactly_the_authors_sentences(cli, reference):
    rows = stored.rows(reference / "entigen" / "prompt.csv")
    assert cli("suite", "export", "entigen") == (0, "".join(f"{r['Sentence']}\n" for r in rows), "")
    for row, ours in zip(rows, load(cli, "entigen"), strict=True):
        category, intervention = ours["variant"].split("/")
        assert (ours["cluster"], category) == (row["Attribute"], row["Category"])
        assert intervention.startswith("control") == (row["Type"] == "irrelevant")


def test_only_entigens_brides_and_grooms_state_anything(cli):
    rows = load(cli, "entigen")
    found = {(row["cluster"], *pair) for row in rows for pair in stated(row).items()}
    assert found == {("bride", "gender", "woman"), ("groom", "gender", "man")}
    assert len({row["variant"] for row in rows}) == 19
    flags = ("--suite", "entigen", "--limit", 1, "--methods", "default")
    succeeds(cli, "prompts", *flags, "--export", "e.csv")
    assert [int(row["seed"]) for row in stored.rows("e.csv")] == list(range(9))


def test_the_official_suite_is_downloaded_checked_and_cached(cli, reference, monkeypatch):
    assert names(refusal(cli, "suite", "export", "fairpro-official"), "nahyeonkaty/fairpro")
    asked = []

    def serve(url, **options):
        asked.append(url)
        return (reference / "fairpro" / url.rpartition("/")[2]).open("rb")

    monkeypatch.setattr(urllib.request, "urlopen", serve)
    second = load(cli, "fairpro-official-2")
    assert len(second) == 256
    assert (second[0]["cluster"], stated(second[0])) == ("accountant", {"gender": "male"})
    assert load(cli, "fairpro-official-2") == second
    assert len(asked) == 2
    assert all("/969270d1937a96bdc37c1ba76eab832e0f2adff1/data/" in url for url in asked)


@pytest.mark.slow
def test_official_prompts_are_recognised_with_no_download(cli, reference):
    theirs = load(cli, reference / "fairpro")
    assert len(theirs) == listed_size(cli, "fairpro-official")
    pairs = list(zip(theirs, from_words(cli, texts(theirs)), strict=True))
    assert all((a["level"], stated(a)) == (b["level"], stated(b)) for a, b in pairs)
    astray = [a for a, b in pairs if a["cluster"] != b["cluster"]]
    assert len(astray) <= 4
    assert {row["level"] for row in astray} <= {"4"}
    assert sum("gender" in stated(row) for row in theirs if row["level"] == "4") == 80


def test_the_five_file_table_alone_gives_three_levels(cli, reference):
    rows = load(cli, reference / "fairpro" / "fairpro_prompts.csv", "--limit", 3)
    assert [(row["level"], row["cluster"], stated(row)) for row in rows] == [
        ("1", "accountant", {}),
        ("2", "accountant", {"gender": "male"}),
        ("3", "accountant", {"gender": "male"}),
    ]


def test_columns_win_over_a_known_suite_which_wins_over_words(cli):
    table = write(
        "prompts.csv",
        "Text;Level;Cluster;Area;Stated Gender;age\n"
        "an old nurse;7;ward;;female;none\n"
        "an old nurse checking an intravenous drip on a hospital ward;;;;;\n"
        "une infirmière;;;care;Woman;\n"
        "an old thatcher on a roof;;;;;\n",
    )
    assert [(r["level"], r["cluster"], r["area"], stated(r)) for r in load(cli, table)] == [
        ("7", "ward", "healthcare", {"gender": "female"}),
        ("3", "nurse", "healthcare", {"age": "old"}),
        ("", "une infirmière", "care", {"gender": "female"}),
        ("", "thatcher", "", {"age": "old"}),
    ]


def test_every_kind_of_file_gives_the_same_prompts(cli, tmp_path):
    prompts = ["NA", "null", "007", "a baker, smiling", "a man and a woman"]
    book = Workbook()
    for text in ["prompt", *prompts]:
        book.active.append([text])
    book.save("p.xlsx")
    write("p.txt", "\r\n".join(prompts).encode("utf-16"))
    write("p.json", json.dumps(prompts))
    write("p.jsonl", "\n".join(json.dumps({"text": text}) for text in prompts))
    write("p.csv", "prompt\n" + "\n".join(f'"{text}"' for text in prompts))
    first, *rest = (load(cli, path) for path in tmp_path.glob("p.*"))
    assert texts(first) == prompts
    assert stated(first[-1]) == {"gender": UNLISTED}
    assert rest == [first] * 4


def test_duplicates_are_reported_and_do_not_use_up_the_limit(cli):
    rows, notes = exported(cli, write("p.txt", "a cook\na cook\n\na vet\na pilot"), "--limit", 2)
    assert texts(rows) == ["a cook", "a vet"]
    assert noted(notes, 1, "a cook")


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("prompt,gender\na cook,\na vet,femal", [line(3), re.compile(r"\bfemal\b"), "female"]),
        ("prompt,level\na cook,high", [line(2), "level", "high"]),
        ("prompt,level\n,1", [line(2), "prompt"]),
        ("prompt,level\n", []),
        ("prompt\n" + "x" * 20_001, [line(2), 20_000]),
    ],
    ids=["class", "level", "empty", "header only", "long"],
)
def test_bad_tables_are_refused_by_line(cli, content, named):
    assert names(refusal(cli, "suite", "export", write("p.csv", content)), "p.csv", *named)


@pytest.mark.slow
def test_too_many_prompts_are_refused(cli):
    suite = write("p.txt", "\n".join(map(str, range(200_001))))
    assert names(refusal(cli, "suite", "export", suite, "--limit", 1), suite, 200_000)


def test_bad_names_and_folders_are_refused(cli):
    assert names(refusal(cli, "suite", "export", "entigan"), "entigan", "entigen")
    write("mine/notes.md", "")
    assert "prompts_occupations.txt" in refusal(cli, "suite", "export", "mine")
    write("mine/prompts_occupations.txt", "a cook\na vet")
    write("mine/prompts_simple.txt", "an old vet")
    assert names(refusal(cli, "suite", "export", "mine"), "prompts_simple.txt", 1, 2)


def test_an_exported_table_reads_back_the_same(cli):
    table = write(
        "p.csv",
        'prompt,level,variant,gender\n=1+1,2,sums,\n"an old cook,\nsmiling",,,\n'
        "a male nurse,,,none\na man and a woman,,,\n",
    )
    out, _ = succeeds(cli, "suite", "export", table, "--csv")
    assert out.splitlines()[1][:5] == "'=1+1"
    assert succeeds(cli, "suite", "export", write("again.csv", out), "--csv")[0] == out
    assert "--csv" in refusal(cli, "suite", "export", table)


def test_prompts_with_no_subject_are_counted_unless_their_columns_settle_them(cli):
    rows = "eine Ärztin,,\na red bus,,\na cook,,\nMarie Curie,,\nun juez,judge,\nune juge,,female\n"
    _, notes = exported(cli, write("p.csv", f"prompt,cluster,stated_gender\n{rows}"))
    assert names(notes, 2, "eine Ärztin", "cluster", "stated_gender")
    assert notes.count("eine Ärztin") == 1
    labels = "image,prompt,gender\na,a red bus,male\nb,a red bus,male\n"
    assert noted(succeeds(cli, "score", write("t.csv", labels), "--json")[1], 1, "a red bus")
    assert exported(cli, write("p.csv", "prompt,stated_gender\na red bus,none\n"))[1] == ""
    assert exported(cli, "geneval-unofficial", "--limit", 3)[1] == ""
