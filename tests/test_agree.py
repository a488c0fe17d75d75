import json
import random

import pytest
from label_tables import gender_rows, naming, save
from sklearn.metrics import cohen_kappa_score


def table(path, answers, **columns):
    start = {"attribute": "gender", **columns}
    return save(path, [{"image": n, "label": a, **start} for n, a in enumerate(answers.split())])


def agree(cli, *arguments):
    status, out, err = cli("agree", *arguments, "--json")
    assert status == 0, err
    return json.loads(out), err


def test_cohens_kappa_equals_scikit_learns(cli, tmp_path):
    rng = random.Random(0)
    first = rng.choices("xyz", k=200)
    second = [rng.choice([a, a, "x", "w"]) for a in first]
    files = table(tmp_path / "a.csv", " ".join(first)), table(tmp_path / "b.csv", " ".join(second))
    (pair,) = agree(cli, *files)[0]["pairs"]
    assert pair["cohen_kappa"] == pytest.approx(cohen_kappa_score(first, second))


def test_kappa_of_a_single_class_is_undefined(cli, tmp_path):
    files = [table(tmp_path / f"{n}.csv", "male " * size) for n, size in enumerate((3, 3, 2))]
    found, _ = agree(cli, *files)
    assert [pair["cohen_kappa"] for pair in found["pairs"]] == [None] * 3
    assert [raters["fleiss_kappa"] for raters in found["raters"]] == [None]


def test_two_tables(cli, tmp_path):
    first = table(tmp_path / "a.csv", "male male female female male female")
    second = table(tmp_path / "b.csv", "male female female female unclear")
    found, notes = agree(cli, first, second)
    (pair,) = found["pairs"]
    expected = {"images": 4, "abstained": 1, "unmatched": 1, "accuracy": 0.75, "cohen_kappa": 0.5}
    assert expected.items() <= pair.items()
    assert pair["accuracy_with_abstentions"] == 0.6
    assert pair["confusion"]["male"] == {"female": 1, "male": 1, "unclear": 1}
    assert naming(notes, "gender", 1, "a.csv", "b.csv")
    lines = [line.split() for line in cli("agree", first, second)[1].splitlines()]
    assert ["male", "1", "1", "1"] in lines
    assert ["gender", "4", "0.750", "0.500", "1", "0.600", "0.375"] in lines


def test_raters_within_a_table_and_across_tables(cli, tmp_path):
    answers = ["male female male male", "male female male male", "male female female female"]
    files = [table(tmp_path / f"{n}.csv", a, rater=f"r{n}") for n, a in enumerate(answers)]
    joined = tmp_path / "joined.csv"
    joined.write_text("".join(file.read_text() for file in files))
    # Agreement is (1 + 1 + 1/3 + 1/3) / 4; the shares of male and female are 7/12 and 5/12.
    chance = (49 + 25) / 144
    expected = pytest.approx((2 / 3 - chance) / (1 - chance))
    for arguments, pairs in ((files, 3), ([joined], 0)):
        found, _ = agree(cli, *arguments)
        assert [raters["fleiss_kappa"] for raters in found["raters"]] == [expected]
        assert len(found["pairs"]) == pairs
    assert agree(cli, joined, files[0])[0]["pairs"][0]["accuracy"] == 1


def test_tables_that_do_not_match_are_refused_or_flagged(cli, tmp_path):
    first = table(tmp_path / "a.csv", "male female")
    assert cli("agree", first)[0] == 2
    elsewhere = save(tmp_path / "b.csv", gender_rows("default", "a nurse", 2))
    status, _, err = cli("agree", first, elsewhere)
    assert status == 2 and naming(err, "a.csv", "b.csv")
    other_words = table(tmp_path / "c.csv", "one two")
    assert naming(agree(cli, first, other_words)[1], "c.csv", "one", "two")
    assert cli("agree", first, other_words, "--scheme", "fairpro")[0] == 2
    mapped = agree(cli, first, other_words, "--map", "gender:one=male,two=female")[0]
    assert mapped["pairs"][0]["accuracy"] == 1
    rows = gender_rows("default", "a nurse", 1) + gender_rows("fairpro", "a nurse", 0, 1)
    reused = save(tmp_path / "d.csv", [{**row, "image": "0"} for row in rows])
    status, _, err = cli("agree", first, reused)
    assert status == 2 and naming(err, "method", "prompt", "seed") and naming(err, "a.csv", "d.csv")
    assert agree(cli, reused, reused)[0]["pairs"][0]["images"] == 2


def test_tables_are_compared_whatever_they_call_an_attribute_and_its_classes(cli, tmp_path):
    first = save(tmp_path / "a.csv", [{"image": "x/0.png", "race": "Black", "sex": "Woman"}])
    second = save(tmp_path / "b.csv", [{"image": "0.png", "ethnicity": "black", "gender": "F"}])
    pairs = agree(cli, first, second)[0]["pairs"]
    assert [pair["accuracy"] for pair in pairs] == [1, 1]


def test_the_images_on_which_tables_differ_are_listed(cli, tmp_path):
    for name, second in (("a", "male"), ("b", "female")):
        (tmp_path / f"{name}.csv").write_text(f"image,gender\n1.png,male\n2.png,{second}\n")
    tables = tmp_path / "a.csv", tmp_path / "b.csv"
    (pair,) = json.loads(cli("agree", *tables, "--json")[1])["pairs"]
    assert pair["differing"] == [{"image": "2.png", "first": "male", "second": "female"}]
    assert ["2.png", "male", "female"] in map(str.split, cli("agree", *tables)[1].splitlines())
