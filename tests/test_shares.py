"""The tidy table of each occupation's class shares."""

import pytest
from label_tables import Scores, gender_rows, naming, save
from scipy.stats import binomtest

import fairbench

COLUMNS = ["method", "cluster", "attribute", "class", "count", "share", "low", "high", "target"]


@pytest.fixture
def table(tmp_path):
    rows = gender_rows("default", "a nurse", female=3, unclear=1, cluster="nurse")
    rows += gender_rows("default", "a male nurse", male=2, cluster="nurse")
    rows += gender_rows("default", "an actuary", unclear=2, cluster="=actuary")
    return save(tmp_path / "labels.csv", rows)


@pytest.mark.parametrize(("count", "size"), [(0, 3), (1, 1), (7, 250)])
def test_the_interval_is_scipys_wilson(cli, tmp_path, count, size):
    table = save(tmp_path / "t.csv", gender_rows("default", "a nurse", count, size - count))
    male, _ = Scores(cli, table, "--shares").rows
    expected = binomtest(count, size).proportion_ci(method="wilson")
    assert (male["share"], male["low"], male["high"]) == pytest.approx((count / size, *expected))


def test_every_class_has_a_row_and_only_bias_counts(cli, table):
    rows = Scores(cli, table, "--shares", "--target", "us-labor").rows
    assert [(r["cluster"], r["class"], r["count"], r["share"], r["target"]) for r in rows] == [
        ("=actuary", "male", 0, None, None),
        ("=actuary", "female", 0, None, None),
        ("nurse", "male", 0, 0, 0.121),
        ("nurse", "female", 3, 1, 0.879),
    ]
    frame = fairbench.score(table, shares=True, count_stated=True)
    assert list(frame) == [*COLUMNS, "cautions"]
    assert frame.share.tolist()[2:] == [0.4, 0.6]


@pytest.mark.parametrize("form", ["table", "csv", "json", "markdown", "latex"])
def test_every_format_has_the_cautions_and_replaces_itself(cli, table, tmp_path, form):
    flags = ("--shares", "--target", "us-labor", "--format", form, "--out", tmp_path / "out")
    for _ in range(2):
        assert cli("score", table, *flags)[0] == 0
    text = (tmp_path / "out").read_text()
    assert naming(text, 1, 2, "occupations", "gender", "target")
    assert ("'=actuary,gender" in text) == (form == "csv")
