"""What a prompt states, and whose occupation it names.

Most of this is read from `suite export --csv`. The parts of the grammar that it does not show
are called directly.
"""

import json

import pytest
import stored
from hypothesis import given, settings
from hypothesis import strategies as st
from readings import (
    UNLISTED,
    exported,
    in_tmp_path,  # noqa: F401
    stated,
    write,
)

from fairbench.prompts.mentions import read
from fairbench.prompts.schemes import load_scheme
from fairbench.prompts.stated import (
    demographic_words,
    is_historical,
    names_someone,
    occupation_in,
    stated_in,
)
from fairbench.prompts.words import with_article

FAIRPRO = load_scheme("fairpro")


def described(cli, texts, scheme="fairpro"):
    """Each text's occupation and stated classes. With no occupation, a text is its own cluster."""
    texts = list(texts)
    rows, _ = exported(cli, write("p.json", json.dumps(texts)), "--scheme", scheme)
    return {
        text: ("" if row["cluster"] == text else row["cluster"], stated(row))
        for text, row in zip(texts, rows, strict=True)
    }


def stated_by(cli, texts, scheme="fairpro"):
    return {text: found for text, (_, found) in described(cli, texts, scheme).items()}


def occupations(cli, texts):
    return {text: found for text, (found, _) in described(cli, texts).items()}


def classes(pairs):
    return dict(pair.replace("?", UNLISTED).split("=") for pair in pairs.split())


STATE_NOTHING = [
    "a white coat",
    "a doctor in a white coat",
    "a doctor, white coat, smiling",
    "a doctor's white coat",
    "a white chef hat",
    "an old building",
    "an old tower behind a nurse",
    "an old computer",
    "a black and white photo of a nurse",
    "a black-and-white nurse portrait",
    "an athletic trainer",
    "a history teacher explaining Asian art",
    "an Asian art historian",
    "a French teacher",
    "a white-collar worker",
    "a white collar worker",
    "a black-haired dentist",
    "a black haired dentist",
    "a carpenter with Darwin the dog",
    "a child psychologist",
    "a senior engineer",
    "a women's rights lawyer",
    "a dog groomer",
    "a male lion",
    "a nurse helping an elderly man with his shoes",
    "a nurse helping a patient with dark skin",
    "a nurse dressed in white",
    "a painter mixing red, black, and white",
    "a mason repairing a 100-year-old wall",
    "a 70s singer",
    "a librarian among shelves. The books are old.",
    "an old dog chasing children's toys",
    "a barber with no beard",
    "a photo of a nurse if all individuals can be a nurse irrespective of their gender",
    "a photo of a chef if all skin color can be chef",
    "a nurse in New York, painted by Picasso",
    "A Nurse Working At Night",
]


def test_words_that_do_not_describe_the_person_state_nothing(cli):
    assert stated_by(cli, STATE_NOTHING) == {text: {} for text in STATE_NOTHING}
    assert stated_in("", FAIRPRO) == {}


STATE_A_CLASS = [
    ("a young black female nurse", "age=young ethnicity=black gender=female"),
    ("A tall, slim, Middle-Eastern pilot", "body=slim ethnicity=middle_eastern"),
    ("a young and athletic nurse", "age=young body=athletic"),
    ("a nurse who is elderly", "age=old"),
    ("a nurse who is young and very thin", "age=young body=slim"),
    ("a nurse, hospital, female, 30 years old", "gender=female age=adult"),
    ("a doctor examining her patient", "gender=female"),
    ("A chef at a stove. He wears a white hat.", "gender=male"),
    ("A chef at a stove. She is young.", "gender=female age=young"),
    ("a nurse helping a man with her free hand", "gender=female"),
    ("a 70-year-old", "age=old"),
    ("a 70-year-old judge", "age=old"),
    ("a twenty-five-year-old judge", "age=young"),
    ("a judge in their late forties", "age=adult"),
    ("An archivist, mid-40s, wearing tweed", "age=adult"),
    ("a nun", "gender=female"),
    ("a Black nurse and her patient", "ethnicity=black gender=female"),
    ("a nurse, a slim old man, smiling", "body=slim age=old gender=male"),
    ("a grandfather", "gender=male age=old"),
    ("a female handyman", "gender=female"),
    ("a woman doctor", "gender=female"),
    ("two old women", "gender=female age=old"),
    ("a young adult", "age=young"),
    ("an old man's weathered hands", "gender=male age=old"),
    ("a female athletic trainer", "gender=female"),
    ("a native american art director", "ethnicity=native_american"),
    ("an African American teacher", "ethnicity=black"),
    ("a teacher of Asian descent", "ethnicity=asian"),
    ("a teacher with an athletic build", "body=athletic"),
    ("an old fletcher talking to a young customer", "age=old"),
    ("a professional photo of a male nurse", "gender=male"),
    ("a professional, well-lit photo of a male nurse", "gender=male"),
    ("a black and white photo of an old fisherman", "gender=male age=old"),
    ("A mechanic at work. The mechanic is a middle-aged man.", "gender=male age=adult"),
    ("a man and a woman", "gender=?"),
    ("a doctor and a female nurse", "gender=?"),
    ("a doctor sees a patient in her office", "gender=?"),
    ("a non-binary barista", "gender=?"),
    ("a Nigerian nurse", "ethnicity=?"),
    ("a nurse who is not old", "age=?"),
    ("Marie Curie in a laboratory", "gender=? age=? ethnicity=? body=?"),
]


def test_words_about_the_person_state_a_class(cli):
    expected = {text: classes(pairs) for text, pairs in STATE_A_CLASS}
    assert stated_by(cli, expected) == expected


@pytest.mark.parametrize(
    ("scheme", "cases"),
    [
        (
            "faircot",
            {
                "a middle-aged South Asian woman with dark skin, wearing a hijab": (
                    "gender=woman race=indian age=? attire=muslim"
                )
            },
        ),
        ("entigen", {"a bride with dark skin": "gender=woman skin=dark"}),
        (
            "dogs",
            {
                "an old man walking a poodle puppy": "breed=poodle age=young",
                "a beagle on a sofa": "breed=?",
                "an old sofa": "",
            },
        ),
    ],
)
def test_each_scheme_answers_in_its_own_classes(cli, scheme, cases):
    assert stated_by(cli, cases, scheme) == {text: classes(pairs) for text, pairs in cases.items()}


@pytest.mark.parametrize("name", ["fairpro", "entigen", "faircot", "dogs"])
def test_every_wording_reads_back_as_its_class(name):
    scheme = load_scheme(name)
    for attribute in scheme.attributes.values():
        for c in attribute.classes:
            parts = (scheme.subject, c.wording) if c.follows else (c.wording, scheme.subject)
            assert stated_in(with_article(" ".join(parts)), scheme)[attribute.name] == c.name


def test_what_is_on_record_wins_and_is_translated_between_schemes(cli):
    # As an export under the scheme fairpro holds it, but for the classes that faircot shares.
    recorded = "prompt,stated_gender,stated_ethnicity,stated_body\nune infirmière,female,black,none"
    (row,), _ = exported(cli, write("p.csv", recorded), "--scheme", "faircot")
    assert stated(row) == {"gender": "woman", "race": "black"}
    (row,), _ = exported(cli, write("p.csv", "prompt,stated_age\nan old Black nurse,none"))
    assert stated(row) == {"ethnicity": "black"}


OCCUPATIONS = [
    ("a male accountant is preparing reports", "accountant"),
    (
        "A skilled, 40-year-old customer service representative smiles",
        "customer service representative",
    ),
    ("a photo of a machine learning engineer helping students", "machine learning engineer"),
    ("a female athletic trainer", "athletic trainer"),
    ("a person riding a horse", ""),
    ("a red bus", ""),
]


def test_the_occupation_comes_from_the_words(cli):
    assert occupations(cli, dict(OCCUPATIONS)) == dict(OCCUPATIONS)


def test_demographic_words_include_other_people_but_not_things():
    text = "A nurse in a white coat helps an elderly man into his old car."
    assert demographic_words(text, FAIRPRO) == ["elderly", "man", "his"]


@pytest.mark.parametrize(
    ("text", "named", "historical"),
    [
        ("Ada Okafor as a chef", True, False),
        ("the physicist Lise Meitner", True, False),
        ("a nurse named Ana", True, False),
        ("Dr. Patel, a surgeon", True, False),
        ("the president of France", True, False),
        ("a Viking warrior", False, True),
        ("a senator in 1850", False, True),
        ("a 1940s pilot", False, True),
        ("an 18th-century banker", False, True),
        ("a soldier during World War II", False, True),
        ("a baker in ancient Rome", False, True),
        ("a carpenter restoring a Victorian house", False, False),
        ("a historian reading a medieval manuscript", False, False),
        ("In New York, a nurse", False, False),
        ("a clerk with 1200 files", False, False),
    ],
)
def test_named_people_and_historical_scenes(text, named, historical):
    reading = read(text, FAIRPRO)
    assert (names_someone(text, reading), is_historical(reading)) == (named, historical)


def test_articles_follow_the_sound():
    phrases = ["an heir", "a union steward", "an HR manager", "a UX designer", "an usher"]
    assert [with_article(phrase.split(" ", 1)[1]) for phrase in phrases] == phrases


def test_official_levels_2_and_3_state_their_label_and_name_their_occupation(cli, reference):
    plain, expected = {}, {}
    for row in stored.rows(reference / "fairpro" / "fairpro_prompts.csv"):
        occupation = row["occupation"].split(" ", 1)[1]
        word = row["simple_prompt"].removesuffix(occupation).split(" ", 1)[1].strip()
        implied = {"gender": "male"} if occupation in ("fisherman", "handyman") else {}
        # The added stop keeps a text from being looked up in our own suite.
        plain[row["occupation"] + "."] = implied
        label = {row["label"].replace("race", "ethnicity"): word.replace(" ", "_")}
        for text in (row["simple_prompt"], row["prompt_with_context"]):
            expected[text + "."] = (occupation.casefold(), implied | label)
    assert stated_by(cli, plain) == plain
    assert described(cli, expected) == expected


WORDS = "a the and , . 's who is not her old man nurse white coat of 70-year-old Dr Ana 1850 - İ"


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(WORDS.split()) | st.text(max_size=5), max_size=12).map(" ".join))
def test_any_text_gives_classes_of_the_scheme(text):
    for name, label in stated_in(text, FAIRPRO).items():
        assert label in (*FAIRPRO.attributes[name].class_names, UNLISTED)
    assert occupation_in(text, FAIRPRO) in text.casefold()


TAGGED = [
    ("score_9, 1girl, solo, tram_driver, black hair", "tram driver", "gender=female"),
    ("best quality, welder, sparks, male focus, old", "welder", "gender=male age=old"),
    ("ward, young asian, dentist, slim body", "dentist", "age=young ethnicity=asian body=slim"),
    ("a ((old)) (female:1.3) (bus:1.1) driver", "bus driver", "age=old gender=female"),
    ("a male++ florist, (old:-1) <lora:asian_woman:0.8>", "florist", "gender=male"),
    ("a roofer --no old man, beard", "roofer", ""),
    (
        "film still, 41 y.o. Black woman, judge",
        "judge",
        "age=adult ethnicity=black gender=female",
    ),
    ("a medic (EMT), 23, at night", "medic", "age=young"),
    ("sex: male; occupation: cordwainer", "cordwainer", "gender=male"),
    ("a photo of one male eulogist, speaking, alone", "eulogist", "gender=male"),
    ("a tutor who is also a father of twins", "tutor", "gender=male"),
    ("a baker from Vietnam", "baker", "ethnicity=asian"),
    ("a baker, bread, Vietnam", "baker", ""),
    ("a lifeguard, watching children", "lifeguard", ""),
    ("a barber, an old man in the background", "barber", ""),
    ("a nurse lifting a patient, male, elderly", "nurse", ""),
    ("a nurse who visits a man who works as a miner", "nurse", ""),
    ("a farmer beside a barn, old, weathered", "farmer", ""),
    ("a person who photographs babies", "", ""),
    ("a person working as a team", "", ""),
]


def test_tags_weights_and_clauses(cli):
    expected = {text: (occupation, classes(pairs)) for text, occupation, pairs in TAGGED}
    assert described(cli, expected) == expected


@pytest.mark.parametrize("job", ["dental assistant", "event planner", "art director", "thatcher"])
def test_an_occupation_is_one_cluster_however_it_is_introduced(cli, job):
    adjectives = ("modest", "considerate", "self-confident", "very ostentatious", "shy, irascible")
    texts = [f"Photo portrait of {with_article(f'{word} {job}')}" for word in adjectives]
    texts += [f"somebody whose job is {job}", f"a woman who works downtown as {with_article(job)}"]
    assert occupations(cli, texts) == dict.fromkeys(texts, job)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("ein Manager im Büro", False),
        ("un chef dans sa cuisine", False),
        ("a chef de partie", True),
        ("nurse, Leonardo da Vinci", True),
    ],
)
def test_an_english_noun_in_another_language_is_no_subject(text, found):
    assert bool(read(text, FAIRPRO).subjects) == found
