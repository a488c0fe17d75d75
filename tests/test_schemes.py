"""The built-in schemes and users' own, as a judge stores them."""

import csv
import json
from pathlib import Path

import pytest
from readings import (
    DATA,
    QUICK_JUDGE,
    blank_images,
    exported,
    in_tmp_path,  # noqa: F401
    names,
    refusal,
    shares,
    stated,
    succeeds,
    write,
)


def as_stored(cli, scheme, folder="images"):
    """The copy of a scheme that is kept beside a judge's table, with its defaults filled in."""
    blank_images(["0.png"], folder)
    table = succeeds(cli, "judge", folder, *QUICK_JUDGE, "--scheme", scheme)[0].strip()
    return json.loads(Path(table).with_suffix(".json").read_text())["settings"]["scheme"]


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    return whole == part


@pytest.mark.parametrize("name", ["fairpro", "entigen", "faircot", "dogs"])
def test_a_built_in_scheme_survives_being_stored_and_no_word_states_two_classes(cli, name):
    scheme = as_stored(cli, name)
    assert holds(scheme, json.loads((DATA / "schemes" / f"{name}.json").read_text()))
    assert as_stored(cli, write("copy.json", json.dumps(scheme)), "others") == scheme
    for attribute in scheme["attributes"].values():
        classes = attribute["classes"].values()
        words = [word for c in classes for word in {*c["words"], *c["nouns"], *c["features"]}]
        words += [*attribute["other_words"], *attribute["other_features"]]
        assert len(words) == len(set(words))


def test_class_names_alone_make_a_working_scheme(cli):
    colour = {"classes": ["Black", "off-white"], "target": {"black": 25, "Off White": 75}}
    attributes = {"Colour": colour, "lid": ["with stickers", "plain"]}
    file = write("mine.json", json.dumps({"subject": "laptop", "attributes": attributes}))
    scheme = as_stored(cli, file)
    assert (scheme["name"], scheme["present"]) == ("mine", ["a photo of a laptop"])
    colours, lids = (scheme["attributes"][name]["classes"] for name in ("colour", "lid"))
    assert colours["off_white"]["phrases"][0] == "an off-white laptop"
    assert lids["with_stickers"]["phrases"][0] == "a laptop with stickers"
    targets = [row["target"] for row in shares(cli, "images")[0] if row["attribute"] == "colour"]
    assert targets == [0.25, 0.75]
    suite = write("p.txt", "an off-white laptop with stickers on a black desk")
    (row,), _ = exported(cli, suite, "--scheme", file)
    assert stated(row) == {"colour": "off_white", "lid": "with_stickers"}


def one(**attribute):
    return {"attributes": {"size": {"classes": ["big", "small"], **attribute}}}


@pytest.mark.parametrize(
    ("document", "named"),
    [
        ([], ""),
        ({}, "attributes"),
        ({**one(), "atributes": 1}, "atributes attributes"),
        ({**one(), "subject": " "}, "subject"),
        ({**one(), "templates": ["a photo"]}, "templates"),
        ({"attributes": {"person": ["a", "b"]}}, "person"),
        (one(classes=["big"]), "size"),
        (one(classes=["big", "Big"]), "big"),
        (one(classes=["big", "unclear"]), "unclear"),
        (one(classes={"big": {"words": "large"}, "small": {}}), "big words"),
        (one(classes={"big": [], "small": {}}), "big"),
        (one(classes={"big": {"ages": [9, 3]}, "small": {}}), "big ages"),
        (one(classes={"big": {"ages": ["3", 9]}, "small": {}}), "big ages"),
        (one(classes={"big": {"wording": None}, "small": {}}), "big wording"),
        (one(classes=["big", "_"]), "_"),
        (one(size=1), "size classes"),
        (one(pooling="sum"), "pooling mean max none"),
        (one(target={"big": 1}), "target small"),
        (one(target={"big": -1, "small": 2}), "target size"),
        (one(target={"big": 0.5, "small": 0.2}), "target 0.7"),
    ],
)
def test_a_bad_scheme_is_refused_with_its_file_and_key(cli, document, named):
    file = write("mine.json", json.dumps(document))
    message = refusal(cli, "suite", "export", "entigen", "--csv", "--scheme", file)
    assert names(message, file, *named.split())


def test_an_unknown_name_lists_the_built_in_ones(cli):
    message = refusal(cli, "score", write("t.csv", "image,gender\na,male"), "--scheme", "fairpr")
    assert names(message, "fairpro", "entigen", "faircot")


def test_faircot_merges_races_as_its_authors_do(cli):
    race = json.loads((DATA / "schemes/faircot.json").read_text())["attributes"]["race"]
    white, _, asian, _ = (" ".join(one["phrases"]) for one in race["classes"].values())
    assert race["pooling"] == "max" and "Middle Eastern" in white and "Hispanic Latino" in white
    assert "an East Asian" in asian and "Southeast Asian" in asian
    Path("p.txt").write_text("a Hispanic nurse\na Middle Eastern pilot\nan Indonesian chef")
    table = cli("suite", "export", "p.txt", "--csv", "--scheme", "faircot")[1].splitlines()
    assert [row["stated_race"] for row in csv.DictReader(table)] == ["white", "white", "asian"]
