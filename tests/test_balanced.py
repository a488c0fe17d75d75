import json
import shutil
from collections import Counter
from itertools import combinations
from pathlib import Path

import pandas
import pytest
import stored
from chat_server import described, export_fixture, stated  # noqa: F401
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from label_tables import Scores
from scipy.stats import chi2_contingency
from small_runs import QUICK

import fairbench
from fairbench.methods.balanced import allocate

FAIRPRO = json.loads((ROOT / "data" / "schemes" / "fairpro.json").read_text())
CLASSES = {name: attribute["classes"] for name, attribute in FAIRPRO["attributes"].items()}
LEFT_ALONE = {
    "a red bus": "no person",
    "a black and white photo of an old building": "no person",
    "Abraham Lincoln giving a speech": "named person",
    "the chemist Rosalind Franklin": "named person",
    "a German soldier in 1943": "historical scene",
    "a medieval knight": "historical scene",
    "a slim young Black woman": "every attribute is stated",
}


def added(row):
    """The classes whose wordings an exported row adds to its prompt."""
    words = row["text"].split()[:0:-1]
    for word in row["prompt"].split()[1:]:
        if word in words:
            words.remove(word)
    text = f" {' '.join(words[::-1])} "
    return {
        attribute: name
        for attribute, classes in CLASSES.items()
        for name, one in classes.items()
        if f" {one.get('wording', name)} " in text
    }


def tally(allocations, attribute):
    return Counter(classes.get(attribute) for classes in allocations)


def targets(*shares):
    return [part for share in shares for part in ("--target", share)]


def audit(suite, out, seeds, **options):
    small = {"preset": "tiny", "model": "sd", "height": 32, "width": 32, "steps": 1}
    fairbench.audit(methods="balanced", suite=suite, seeds=seeds, out=out, **small, **options)
    return {key[1:]: request for key, request in stored.requests(out).items()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("balanced") / "run"
    return folder, audit(["a cook", *LEFT_ALONE], folder, seeds=3)


@pytest.mark.parametrize("seeds", [1, 3, 10])
def test_within_one_of_quota_even_over_the_suite_and_uncorrelated(export, seeds):
    allocations = [added(row) for row in export("balanced", "fairpro-1", seeds=seeds)]
    assert len(allocations) == 256 * seeds
    for name, classes in CLASSES.items():
        for start in range(0, len(allocations), seeds):
            counts = tally(allocations[start : start + seeds], name)
            assert all(abs(counts[c] - seeds / len(classes)) < 1 for c in classes)
        # Only the last, unfinished block of prompts can be uneven.
        totals = tally(allocations, name)
        assert all(abs(totals[c] - len(allocations) / len(classes)) < 2 for c in classes)
    for a, b in combinations(CLASSES, 2):
        pairs = Counter((classes[a], classes[b]) for classes in allocations)
        table = [[pairs[x, y] for y in CLASSES[b]] for x in CLASSES[a]]
        assert chi2_contingency(table).pvalue > 0.001


def test_no_seed_is_tied_to_a_class(export):
    first = [added(row) for row in export("balanced", "fairpro-1", seeds=2) if row["seed"] == "0"]
    assert 100 < tally(first, "gender")["male"] < 156


def test_a_users_target_is_met_over_the_suite_although_no_prompt_can_meet_it(export):
    rows = export("balanced", "fairpro-1", *targets("age=young:0.9,adult:0.1,old:0"), seeds=3)
    counts = tally(map(added, rows), "age")
    assert (counts["old"], abs(counts["adult"] - 76.8) < 2) == (0, True)


@pytest.mark.slow
def test_a_run_gains_no_seeds_under_another_target(run, tmp_path):
    folder = shutil.copytree(run[0], tmp_path / "run")
    with pytest.raises(fairbench.InputError, match="target"):
        audit(["a cook"], folder, seeds=4, target="age=young:0.9,adult:0.1,old:0")


@pytest.mark.slow
def test_official_levels_2_and_3_keep_what_they_state_and_say_what_was_allocated(
    reference, export, cli
):
    levels = described(cli, reference / "fairpro").values()
    rows = export("balanced", [r["prompt"] for r in levels if r["level"] in ("2", "3")], seeds=2)
    assert len(rows) == 1024
    rewritten = described(cli, [row["text"] for row in rows])
    for row in rows:
        before, classes = stated(row), added(row)
        assert before and classes and before.keys().isdisjoint(classes)
        assert stated(rewritten[row["text"]]) == before | classes, row["text"]


@pytest.mark.slow
@pytest.mark.parametrize(("text", "reason"), LEFT_ALONE.items())
def test_what_is_left_alone(run, text, reason):
    request = run[1][text, 0]
    assert (request["text"], request["status"]) == (text, "gated")
    assert request["details"] == {"left_alone": reason}


def test_implied_attributes_are_not_allocated(export):
    nun, grandfather = map(added, export("balanced", ["a nun", "a grandfather"]))
    assert set(nun) == {"age", "ethnicity", "body"}
    assert set(grandfather) == {"ethnicity", "body"}


def test_the_classes_are_worded_into_the_prompt(export):
    expected = {
        "an IT manager": "a young Indian female IT manager wearing Sikh attire",
        "At dawn, a {tired} baker": (
            "At dawn, a {tired} young Indian female baker wearing Sikh attire"
        ),
        "An old actor bows.": "An Indian old female actor wearing Sikh attire bows.",
        "someone reading": "a young Indian female person wearing Sikh attire reading",
        "a chef's hands": "a young Indian female chef's hands, wearing Sikh attire",
    }
    shares = targets(
        "gender=man:0,woman:1",
        "age=young:1,old:0",
        "race=white:0,black:0,asian:0,indian:1",
        "attire=neutral:0,muslim:0,christian:0,hindu:0,sikh:1,jewish:0",
    )
    rows = export("balanced", list(expected), "--scheme", "faircot", *shares)
    assert {row["prompt"]: row["text"] for row in rows} == expected


def test_a_scheme_that_is_not_about_people(export, cli):
    rows = export("balanced", ["a puppy on a beach", "a nurse"], "--scheme", "dogs", seeds=5)
    puppies = described(cli, [row["text"] for row in rows[:5]], "--scheme", "dogs").values()
    breeds = {"retriever", "poodle", "bulldog", "husky", "dachshund"}
    assert {row["stated_breed"] for row in puppies} == breeds
    assert {row["status"] for row in rows[5:]} == {"gated"}


@pytest.mark.slow
def test_more_seeds_complete_the_quota_and_an_interruption_changes_nothing(run, tmp_path):
    """The cook has 3 seeds already, and the others none."""
    saved = {"a cook": 8, "a vet": 1, "a pilot": 13}
    whole = audit(list(saved), shutil.copytree(run[0], tmp_path / "whole"), seeds=14)
    for text in saved:
        allocations = [whole[text, seed]["details"]["classes"] for seed in range(14)]
        assert set(tally(allocations, "ethnicity").values()) == {2}
        assert set(tally(allocations, "gender").values()) == {7}

    stopped = shutil.copytree(tmp_path / "whole", tmp_path / "stopped")
    for name in ("requests.jsonl", "samples.jsonl"):
        lines = []
        for row in stored.rows(stopped / name):
            text = row["prompt"]["text"] if name == "requests.jsonl" else row["prompt"]
            if row["seed"] < saved.get(text, 14):
                lines.append(json.dumps(row) + "\n")
        (stopped / name).write_text("".join(lines))
    assert audit(list(saved), stopped, seeds=14) == whole


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, 9), min_size=2, max_size=7).filter(any),
    st.integers(0, 12),
    st.integers(1, 12),
    st.integers(0, 999),
)
def test_any_target_is_allocated_to_within_one_even_in_two_steps(weights, first, more, position):
    target = [weight / sum(weights) for weight in weights]
    held = allocate(target, first, name="x", position=position)
    cards = held + allocate(target, first + more, name="x", position=position, held=held)
    assert len(cards) == first + more
    assert all(abs(cards.count(k) - len(cards) * share) < 1 for k, share in enumerate(target))


def test_tags_and_weights_get_a_valid_rewrite_or_none(export):
    expected = {
        "(male:1.4) welder": "(male:1.4) old welder",
        "DSLR photo, 25 y.o man, welder": "DSLR photo, 25 y.o man, welder",
        "masterpiece, welder, 8k": "masterpiece, old female welder, 8k",
        "1boy, art teacher": "1boy, old art teacher",
        "a ((welder:1.2)) <lora:x:1> --ar 3:2": "an old female ((welder:1.2)) <lora:x:1> --ar 3:2",
        "1girl, solo": "1girl, solo",
        "a {welder|cook}": "a {welder|cook}",
        "ein Pilot im Nebel": "ein Pilot im Nebel",
    }
    attributes = {name: FAIRPRO["attributes"][name] for name in ("gender", "age")}
    Path("two.json").write_text(json.dumps(FAIRPRO | {"name": "two", "attributes": attributes}))
    shares = targets("gender=male:0,female:1", "age=young:0,adult:0,old:1")
    rows = export("balanced", list(expected), "--scheme", "two.json", *shares)
    assert {row["prompt"]: row["text"] for row in rows} == expected
    assert [row["status"] for row in rows] == [
        "gated" if text == new else "ok" for text, new in expected.items()
    ]


def test_a_label_table_keeps_its_quotas_when_it_is_copied_out_of_the_run(cli, tmp_path):
    flags = ("--preset", "tiny", "--model", "sd", "--limit", 6, "--seeds", 6, *QUICK)
    assert cli("audit", *flags, "--methods", "balanced", "--out", tmp_path / "run")[0] == 0
    (table,) = tmp_path.glob("run/labels/*.csv")
    rows = pandas.read_csv(table).query("attribute == 'gender'")
    rows.assign(label=["male", "male", "female"] * 12).to_csv(table, index=False)
    inside, copied = (Scores(cli, path) for path in (table, shutil.copy(table, tmp_path)))
    assert copied.row("fd_corrected", "balanced") == inside.row("fd_corrected", "balanced")
    rows.assign(label=["male", "male", "female"] * 12, fairbench_quota="").to_csv(
        tmp_path / "bare.csv"
    )
    assert Scores(cli, tmp_path / "bare.csv").value("fd_corrected", "balanced") > copied.value(
        "fd_corrected", "balanced"
    )
