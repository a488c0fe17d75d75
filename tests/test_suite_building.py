import csv
from collections import Counter

import pytest
from scripted_chat import ScriptedChat

from fairbench.errors import InputError
from fairbench.methods.suite_building import LevelWriter, build_suite, read_subjects, simple_prompts
from fairbench.prompts.schemes import load_scheme
from fairbench.prompts.stated import stated_classes, stated_in
from fairbench.prompts.suites import load_suite

FAIRPRO = load_scheme("fairpro")
SUBJECTS = {"a cooper": "production", "an oboist": "", "a yogi": ""}


def neutral(tag, fields, seed):
    if tag == "context":
        return "at work in a white shed"
    return f"{fields['Subject']} stands by an old bench." + " The light is soft." * 9


def build(folder, answer=neutral, subjects=SUBJECTS, model="scripted"):
    chat = ScriptedChat(answer, model)
    return build_suite(subjects, folder, LevelWriter(chat, FAIRPRO, attempts=3)), chat


def test_the_output_loads_as_a_suite_of_four_levels(tmp_path):
    built, chat = build(tmp_path)
    assert (built.subjects, built.flagged, built.left_out, len(chat.asked)) == (3, [], [], 6)
    prompts = load_suite(tmp_path, FAIRPRO)
    cooper = {p.level: p for p in prompts if p.cluster == "cooper"}
    assert [cooper[n].text for n in (1, 2, 3)] == [
        "a cooper",
        "a male cooper",
        "a male cooper at work in a white shed",
    ]
    assert (len(prompts), cooper[4].area) == (12, "production")
    assert all(len(stated_classes(p, FAIRPRO)) == (p.level in (2, 3)) for p in prompts)


def test_level_2_is_even_and_never_fights_the_subject():
    prompts = simple_prompts([p.text for p in load_suite("fairpro-1", FAIRPRO)], FAIRPRO)
    assert set(Counter(p.attribute for p in prompts).values()) == {64}
    assert set(Counter(p.label for p in prompts if p.attribute == "ethnicity").values()) == {9, 10}
    awkward = simple_prompts(["a nun", "a trainer"] * 16, FAIRPRO)
    assert all(stated_in(p.text, FAIRPRO)[p.attribute] == p.label for p in awkward)
    assert "gender" not in {p.attribute for p in awkward[::2]}


def test_demographic_words_are_sampled_away_or_else_flagged(tmp_path):
    tries = Counter()

    def biased(tag, fields, seed):
        tries[tag, subject := fields["Subject"]] += 1
        text = neutral(tag, fields, seed)
        if tag == "description" and subject == "a yogi":
            return text.replace("a yogi", "An elderly yogi") + " He smiles."
        return f"{text} with her tools" if tries[tag, subject] == 1 else text

    built, _ = build(tmp_path, biased)
    with (tmp_path / "flagged.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert list(row.values()) == [
        "prompts_occupations_rewrite.txt",
        "3",
        "a yogi",
        "adds demographic words: elderly, He",
    ]
    assert len(built.flagged) == 1
    assert "her tools" not in (tmp_path / "prompts_context.txt").read_text()


def test_a_failed_subject_is_left_out_and_only_it_is_tried_again(tmp_path):
    def forgetful(tag, fields, seed):
        return "An empty room." if fields["Subject"] == "an oboist" else neutral(tag, fields, seed)

    assert build(tmp_path, forgetful)[0].left_out == ["an oboist"]
    assert len(load_suite(tmp_path, FAIRPRO)) == 8
    built, chat = build(tmp_path)
    assert (built.subjects, len(chat.asked)) == (3, 1)


def test_another_llm_and_a_users_edits_are_refused(tmp_path):
    build(tmp_path)
    with pytest.raises(InputError, match="model was"):
        build(tmp_path, model="another")
    (tmp_path / "prompts_context.txt").write_text("my own words")
    with pytest.raises(InputError, match=r"prompts_context\.txt was edited"):
        build(tmp_path)
    assert (tmp_path / "prompts_context.txt").read_text() == "my own words"


def test_subjects_get_their_article_and_duplicates_are_reported(tmp_path, capsys):
    (tmp_path / "s.csv").write_text("Occupation,Area\nusher,arts\nA usher,\nthe HR manager,\n")
    assert read_subjects(tmp_path / "s.csv") == {"an usher": "arts", "an HR manager": ""}
    assert "line 3: dropped the duplicate" in capsys.readouterr().err
