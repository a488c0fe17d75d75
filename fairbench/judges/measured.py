"""What has been measured of particular judges: the rules that suit them, and their agreement.

data/judges.json holds it. An entry is for a model's weights and an attribute's texts, so another
model, or a scheme whose texts were edited, gets neither.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from fairbench.prompts.schemes import Scheme
from fairbench.store.files import DATA, digest
from fairbench.store.text import read_json

Record = dict[str, Any]


def texts_digest(scheme: Scheme, name: str) -> str:
    """Of all that a judge reads about one attribute, so that a measurement stays with its texts."""
    attribute = scheme.attributes[name]
    shared = scheme.subject, scheme.templates, scheme.present, scheme.absent
    classes = [(c.phrases, c.wording) for c in attribute.classes]
    return digest([shared, attribute.question, attribute.unclear, attribute.pooling, classes])


def measured_rules(weights: str, scheme: Scheme, people: str) -> Record:
    """A zero-shot judge's settings: the phrases to `abstain` on, its `rules` and `several`.

    They serve for crops as well, though they were measured on whole images.
    """
    found: Record = {"abstain": {}}
    settings = {"judge": "clip", "people": "whole", "weights": weights}
    for judge, name, row in _rows(settings, scheme):
        if "abstain" in row:
            found["abstain"][name] = row["abstain"]
        if "rule" in row:
            found.setdefault("rules", {})[name] = row["rule"]
        if people == "whole":
            found["several"] = judge["several"]
    return found


def measured_agreement(settings: Mapping[str, Any], scheme: Scheme) -> dict[str, Record]:
    """The `kappa` with people, over so many `labels` `of` what, of each measured attribute."""
    return {
        name: row["agreement"]
        for _, name, row in _rows(settings, scheme)
        if row.get("abstain") == settings.get("abstain", {}).get(name)
        if row.get("rule") == settings.get("rules", {}).get(name)
    }


def expected_agreement(model: str, scheme: Scheme, people: str) -> dict[str, Record]:
    """That of a zero-shot judge by its name alone, before its weights are downloaded."""
    for judge in read_json(DATA / "judges.json")["judges"]:
        if judge["name"] == model and (weights := judge["settings"].get("weights")):
            rules = measured_rules(weights, scheme, people)
            return measured_agreement(judge["settings"] | {"people": people} | rules, scheme)
    return {}


def _rows(settings: Mapping[str, Any], scheme: Scheme) -> Iterator[tuple[Record, str, Record]]:
    document = read_json(DATA / "judges.json")
    names = {texts_digest(scheme, name): name for name in scheme.attributes}

    def whole(rule: Record) -> Record:
        return document["texts"].get(rule.get("use"), {}) | rule

    for judge in document["judges"]:
        if judge["settings"].items() <= settings.items():
            judge["several"] = whole(judge.get("several", {}))
            for row in (row for row in judge["attributes"] if row["texts"] in names):
                rule = {"rule": whole(row["rule"])} if "rule" in row else {}
                yield judge, names[row["texts"]], row | rule
