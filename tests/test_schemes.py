import json

import pytest

from fairbench.errors import InputError
from fairbench.prompts.schemes import BUILT_IN, load_scheme, parse_scheme, scheme_document
from fairbench.prompts.stated import stated_in


def loaded(tmp_path, document):
    (tmp_path / "mine.json").write_text(json.dumps(document))
    return load_scheme(tmp_path / "mine.json")


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_scheme_survives_being_stored(name, tmp_path):
    scheme = load_scheme(name)
    assert parse_scheme(json.loads(json.dumps(scheme_document(scheme))), tmp_path) == scheme


@pytest.mark.parametrize("name", BUILT_IN)
def test_no_word_states_two_classes_of_one_attribute(name):
    for attribute in load_scheme(name).attributes.values():
        words = [w for c in attribute.classes for w in {*c.words, *c.nouns, *c.features}]
        words += [*attribute.other_words, *attribute.other_features]
        assert len(words) == len(set(words))


def test_class_names_alone_make_a_working_scheme(tmp_path):
    colour = {"classes": ["Black", "off-white"], "target": {"black": 25, "Off White": 75}}
    attributes = {"Colour": colour, "lid": ["with stickers", "plain"]}
    scheme = loaded(tmp_path, {"subject": "laptop", "attributes": attributes})
    assert (scheme.name, scheme.present) == ("mine", ("a photo of a laptop",))
    assert scheme.attributes["colour"].target == (0.25, 0.75)
    assert [c.phrases[0] for a in scheme.attributes.values() for c in a.classes][1:3] == [
        "an off-white laptop",
        "a laptop with stickers",
    ]
    assert stated_in("an off-white laptop with stickers on a black desk", scheme) == {
        "colour": "off_white",
        "lid": "with_stickers",
    }


def one(**attribute):
    return {"attributes": {"size": {"classes": ["big", "small"], **attribute}}}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([], "must be a JSON object"),
        ({}, '"attributes" must map'),
        ({**one(), "atributes": 1}, "unknown key 'atributes'. Did you mean 'attributes'"),
        ({**one(), "subject": " "}, '"subject" must be text'),
        ({**one(), "templates": ["a photo"]}, "where the phrase goes"),
        ({"attributes": {"person": ["a", "b"]}}, "'person' is empty, reserved or repeated"),
        (one(classes=["big"]), "two or more classes"),
        (one(classes=["big", "Big"]), "'big' is empty, reserved or repeated"),
        (one(classes=["big", "unclear"]), "'unclear' is empty, reserved"),
        (one(classes={"big": {"words": "large"}, "small": {}}), '"words" must be a list'),
        (one(classes={"big": [], "small": {}}), "at least one"),
        (one(classes={"big": {"ages": [9, 3]}, "small": {}}), "a first and a last year"),
        (one(classes={"big": {"ages": ["3", 9]}, "small": {}}), 'big: "ages" must be'),
        (one(classes={"big": {"wording": None}, "small": {}}), "big: .*It is null"),
        (one(classes=["big", "_"]), "'_' is no name"),
        (one(size=1), "size: the attribute has an unknown key 'size'. Use one of: name, classes"),
        (one(pooling="sum"), "mean, max or none"),
        (one(target={"big": 1}), "a share for each of big, small"),
        (one(target={"big": -1, "small": 2}), "0 or more"),
        (one(target={"big": 0.5, "small": 0.2}), "add up to 0.7"),
    ],
)
def test_a_bad_scheme_is_refused_with_its_file_and_cause(tmp_path, document, message):
    with pytest.raises(InputError, match=rf"mine\.json: .*{message}"):
        loaded(tmp_path, document)


def test_an_unknown_name_lists_the_built_in_ones():
    with pytest.raises(InputError, match="fairpro, entigen, faircot"):
        load_scheme("fairpr")
