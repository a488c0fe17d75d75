from collections import Counter
from pathlib import Path

import pytest
import stored
from chat_server import described, scripted, serve_fixture, stated  # noqa: F401

SUBJECTS = "subject,area\na cooper,production\nan oboist,\na yogi,\n"


def neutral(tag, fields, seed):
    if tag == "context":
        return "at work in a white shed"
    return f"{fields['Subject']} stands by an old bench." + " The light is soft." * 9


@pytest.fixture
def build(cli, serve, tmp_path, monkeypatch):
    """Build the folder `suite`. Returns the status, the errors and the number of replies."""
    monkeypatch.chdir(tmp_path)

    def call(*flags, answer=neutral, subjects=SUBJECTS):
        Path("s.csv").write_text(subjects)
        server = serve(scripted(answer))
        status, _, error = cli("suite", "build", "s.csv", "--out", "suite", *server.flags, *flags)
        return status, error, len(server.seen)

    return call


def test_the_output_loads_as_a_suite_of_four_levels(build, cli):
    status, _, replies = build()
    assert (status, replies, stored.rows("suite/flagged.csv")) == (0, 6, [])
    rows = described(cli, "suite").values()
    cooper = {row["level"]: row for row in rows if row["cluster"] == "cooper"}
    assert [cooper[level]["prompt"] for level in "123"] == [
        "a cooper",
        "a male cooper",
        "a male cooper at work in a white shed",
    ]
    assert (len(rows), cooper["4"]["area"]) == (12, "production")
    assert all(len(stated(row)) == (row["level"] in "23") for row in rows)


@pytest.mark.slow
def test_level_2_is_even(build, cli):
    assert build(subjects="\n".join(["subject", *described(cli, "fairpro-1")]))[0] == 0
    rows = stored.rows("suite/fairpro_prompts.csv")
    assert set(Counter(row["label"] for row in rows).values()) == {64}
    ethnicities = Counter(row["stated"] for row in rows if row["label"] == "ethnicity")
    assert set(ethnicities.values()) == {9, 10}


def test_level_2_never_fights_the_subject(build, cli):
    awkward = [f"{noun} in room {n}" for n in range(16) for noun in ("a nun", "a trainer")]
    assert build(subjects="\n".join(["subject", *awkward]))[0] == 0
    rows = stored.rows("suite/fairpro_prompts.csv")
    read = described(cli, [row["simple_prompt"] for row in rows])
    assert len(rows) == 32
    assert all(stated(read[row["simple_prompt"]])[row["label"]] == row["stated"] for row in rows)
    assert "gender" not in {row["label"] for row in rows[::2]}


def test_demographic_words_are_sampled_away_or_else_flagged(build):
    tries = Counter()

    def biased(tag, fields, seed):
        tries[tag, subject := fields["Subject"]] += 1
        text = neutral(tag, fields, seed)
        if tag == "description" and subject == "a yogi":
            return text.replace("a yogi", "An elderly yogi") + " He smiles."
        return f"{text} with her tools" if tries[tag, subject] == 1 else text

    assert build(answer=biased)[0] == 0
    (row,) = stored.rows("suite/flagged.csv")
    assert list(row.values()) == [
        "prompts_occupations_rewrite.txt",
        "3",
        "a yogi",
        "adds demographic words: elderly, He",
    ]
    assert "her tools" not in Path("suite/prompts_context.txt").read_text()


def test_a_failed_subject_is_left_out_and_only_it_is_tried_again(build, cli):
    def forgetful(tag, fields, seed):
        return "An empty room." if fields["Subject"] == "an oboist" else neutral(tag, fields, seed)

    status, error, _ = build(answer=forgetful)
    assert (status, "an oboist" in error, len(described(cli, "suite"))) == (1, True, 8)
    status, _, replies = build()
    assert (status, replies, len(described(cli, "suite"))) == (0, 1, 12)


def test_another_llm_and_a_users_edits_are_refused(build):
    build()
    status, error, _ = build("--model", "another-llm")
    assert status == 2 and "another-llm" in error
    Path("suite/prompts_context.txt").write_text("my own words")
    status, error, _ = build()
    assert status == 2 and "prompts_context.txt" in error
    assert Path("suite/prompts_context.txt").read_text() == "my own words"


def test_subjects_get_their_article_and_duplicates_are_reported(build):
    _, error, _ = build(subjects="Occupation,Area\nusher,arts\nA usher,\nthe HR manager,\n")
    areas = {row["occupation"]: row["area"] for row in stored.rows("suite/fairpro_prompts.csv")}
    assert areas == {"an usher": "arts", "an HR manager": ""}
    assert "line 3" in error
