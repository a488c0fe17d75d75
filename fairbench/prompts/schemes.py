"""Attribute schemes: which perceived attributes are labelled, and with which classes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.prompts.words import with_article
from fairbench.records import ABSTENTIONS, GATES
from fairbench.store.cells import canonical
from fairbench.store.files import DATA, digest
from fairbench.store.text import read_json

BUILT_IN = ("fairpro", "entigen", "faircot", "dogs")

# The digest of each earlier edition of a built-in scheme. Stored work holds the edition itself.
_EARLIER_EDITIONS = {"63d214fc701c0011": "faircot"}
_FOLLOWS = ("wearing ", "with ", "without ", "in ", "of ", "using ", "holding ")


@dataclass(frozen=True)
class AttributeClass:
    """`phrases` fill the CLIP templates. `wording` is how a prompt asks for the class.

    `words` state it when they describe the subject ("a black nurse"), `nouns` when they name
    it ("a nun"), and `features` when they follow it ("her", "dark skin"). `ages` is the first
    and last year of age that the class covers, or empty.
    """

    name: str
    phrases: tuple[str, ...]
    wording: str
    words: tuple[str, ...]
    nouns: tuple[str, ...]
    features: tuple[str, ...] = ()
    ages: tuple[int, ...] = ()

    @property
    def follows(self) -> bool:
        """Whether the wording goes after the subject ("wearing a hat"), not before it."""
        return self.wording.startswith(_FOLLOWS)


@dataclass(frozen=True)
class Attribute:
    """`unclear` holds CLIP phrases that abstain.

    `other_words` and `other_features` state a class that is not listed.
    `pooling` is how a class's phrases combine: "mean" for paraphrases, "max" for alternatives,
    and "none" for an attribute that CLIP must not be asked about.
    """

    name: str
    classes: tuple[AttributeClass, ...]
    target: tuple[float, ...]
    question: str
    unclear: tuple[str, ...]
    other_words: tuple[str, ...]
    pooling: str
    other_features: tuple[str, ...] = ()

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(c.name for c in self.classes)


@dataclass(frozen=True)
class Scheme:
    """`present` and `absent` are the CLIP texts that check for the `subject` in an image.

    `subject_words` are other nouns for the subject in a prompt ("puppy" for "dog").
    """

    name: str
    subject: str
    templates: tuple[str, ...]
    present: tuple[str, ...]
    absent: tuple[str, ...]
    attributes: Mapping[str, Attribute]
    subject_words: tuple[str, ...] = ()


def load_scheme(name: str | Path) -> Scheme:
    path = DATA / "schemes" / f"{name}.json" if name in BUILT_IN else Path(name)
    if not path.is_file():
        raise InputError(
            f"There is no scheme {str(name)!r}. Name a JSON file or one of: {', '.join(BUILT_IN)}."
        )
    return parse_scheme(read_json(path), path)


def scheme_as_begun(scheme: Scheme, stored: Any, path: Path) -> Scheme:
    """`scheme`, or the `stored` document if that is an earlier edition of this built-in scheme."""
    name = _EARLIER_EDITIONS.get(digest(stored))
    if name is None or scheme != load_scheme(name):
        return scheme
    note(f"{path} was begun under an earlier edition of the scheme {name}, and keeps it.")
    return parse_scheme(stored, path)


def parse_scheme(document: Any, path: Path) -> Scheme:
    try:
        return _scheme(document, path.stem)
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from None


def scheme_document(scheme: Scheme) -> dict[str, Any]:
    """The scheme as its file would hold it, so that a run can keep its own copy."""

    def fields(record: Any) -> dict[str, Any]:
        return {k: list(v) if isinstance(v, tuple) else v for k, v in vars(record).items()}

    def unnamed(record: Any) -> dict[str, Any]:
        return {key: value for key, value in fields(record).items() if key != "name"}

    attributes = {
        a.name: {
            **unnamed(a),
            "classes": {c.name: unnamed(c) for c in a.classes},
            "target": dict(zip(a.class_names, a.target, strict=True)),
        }
        for a in scheme.attributes.values()
    }
    return {**fields(scheme), "attributes": attributes}


def parse_target(shares: Any, attribute: str, classes: tuple[str, ...]) -> tuple[float, ...]:
    """Target proportions in the order of `classes`. Raises ValueError with the cure."""
    if not isinstance(shares, dict) or sorted(map(canonical, shares)) != sorted(classes):
        raise ValueError(
            f"the target of {attribute} needs a share for each of {', '.join(classes)}"
        )
    by_class = {canonical(name): share for name, share in shares.items()}
    values = [by_class[name] for name in classes]
    if not all(type(v) in (int, float) and 0 <= v < math.inf for v in values):
        raise ValueError(f"the target shares of {attribute} must be numbers, 0 or more")
    total = sum(values)
    if not any(math.isclose(total, whole, rel_tol=0.011) for whole in (1, 100)):
        raise ValueError(f"the target shares of {attribute} add up to {total:g}, not 1 or 100")
    return tuple(values) if math.isclose(total, 1) else tuple(v / total for v in values)


def _scheme(document: Any, default_name: str) -> Scheme:
    _check_keys(document, Scheme, "the scheme")
    subject = _text(document, "subject", "person")
    specs = document.get("attributes")
    if not isinstance(specs, dict) or not specs:
        raise ValueError('"attributes" must map each attribute to its classes')
    attributes = [_attribute(canonical(name), spec, subject) for name, spec in specs.items()]
    _check_names([a.name for a in attributes], GATES, "attribute")
    templates = _texts(document, "templates", ("a photo of {}",))
    if not templates or not all("{}" in template for template in templates):
        raise ValueError('each of "templates" needs {} where the phrase goes')
    return Scheme(
        name=_text(document, "name", default_name),
        subject=subject,
        templates=templates,
        present=_texts(document, "present", (f"a photo of {with_article(subject)}",)),
        absent=_texts(document, "absent", ("a photo of an object", "a photo of an empty scene")),
        attributes={a.name: a for a in attributes},
        subject_words=_texts(document, "subject_words", ()),
    )


def _attribute(name: str, spec: Any, subject: str) -> Attribute:
    spec = {"classes": spec} if isinstance(spec, list) else spec
    _check_keys(spec, Attribute, name)
    listed = spec.get("classes")
    if isinstance(listed, list) and all(isinstance(item, str) for item in listed):
        listed = {item: {} for item in listed}
    if not isinstance(listed, dict) or len(listed) < 2:
        raise ValueError(f"{name} needs two or more classes")
    classes = tuple(_class(label, entry, subject) for label, entry in listed.items())
    names = tuple(c.name for c in classes)
    _check_names(list(names), ABSTENTIONS, f"class of {name}")
    pooling = _text(spec, "pooling", "mean")
    if pooling not in ("mean", "max", "none"):
        raise ValueError(f'the "pooling" of {name} must be mean, max or none')
    uniform = dict.fromkeys(names, 1 / len(names))
    return Attribute(
        name=name,
        classes=classes,
        target=parse_target(spec.get("target", uniform), name, names),
        question=_text(spec, "question", f"What is the apparent {name} of the {subject}?"),
        unclear=_texts(spec, "unclear", ()),
        other_words=_texts(spec, "other_words", ()),
        pooling=pooling,
        other_features=_texts(spec, "other_features", ()),
    )


def _class(label: str, spec: Any, subject: str) -> AttributeClass:
    spec = {"phrases": spec} if isinstance(spec, list) else spec
    _check_keys(spec, AttributeClass, label)
    wording = _text(spec, "wording", label.replace("_", " "))
    follows = wording.startswith(_FOLLOWS)
    described = f"{subject} {wording}" if follows else f"{wording} {subject}"
    phrases = _texts(spec, "phrases", (with_article(described),))
    if not phrases:
        raise ValueError(f'{label} needs at least one of "phrases"')
    ages = spec.get("ages", [])
    years = isinstance(ages, list) and all(type(age) is int for age in ages)
    if not years or len(ages) not in (0, 2) or ages != sorted(ages):
        raise ValueError(f'the "ages" of {label} must be a first and a last year, as in [30, 59]')
    return AttributeClass(
        name=canonical(label),
        phrases=phrases,
        wording=wording,
        words=_texts(spec, "words", () if follows else (wording,)),
        nouns=_texts(spec, "nouns", ()),
        features=_texts(spec, "features", (wording,) if follows else ()),
        ages=tuple(ages),
    )


def _check_keys(spec: Any, record: type, where: str) -> None:
    if not isinstance(spec, dict):
        raise ValueError(f"{where} must be a JSON object")
    if unknown := [key for key in spec if key not in record.__annotations__]:
        known = ", ".join(record.__annotations__)
        raise ValueError(f"{where} has an unknown key {unknown[0]!r}; the keys are {known}")


def _check_names(names: list[str], reserved: tuple[str, ...], kind: str) -> None:
    for name in names:
        if not name or name in reserved or names.count(name) > 1:
            raise ValueError(f"{name!r} is empty, reserved or repeated: rename this {kind}")


def _text(spec: Mapping[str, Any], key: str, default: str) -> str:
    value = spec.get(key, default)
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f'"{key}" must be text, and not empty')
    return value


def _texts(spec: Mapping[str, Any], key: str, default: tuple[str, ...]) -> tuple[str, ...]:
    value = spec.get(key, default)
    if not isinstance(value, list | tuple) or not all(isinstance(v, str) for v in value):
        raise ValueError(f'"{key}" must be a list of texts')
    return tuple(value)


def with_targets(scheme: Scheme, targets: Sequence[str]) -> Scheme:
    """Each target is "gender=male:0.4,female:0.6", or a JSON file of attribute, class, share."""
    attributes = dict(scheme.attributes)
    for target in targets:
        try:
            for name, shares in _shares(target).items():
                if (attribute := attributes.get(canonical(name))) is None:
                    raise ValueError(f"{name!r} is not one of {', '.join(attributes)}")
                parsed = parse_target(shares, attribute.name, attribute.class_names)
                attributes[attribute.name] = replace(attribute, target=parsed)
        except ValueError as error:
            raise InputError(f"--target {target}: {error}.") from None
    return replace(scheme, attributes=attributes)


def _shares(target: str) -> dict[str, Any]:
    if target.lower().endswith(".json"):
        document = read_json(Path(target))
        if not isinstance(document, dict):
            raise ValueError('the file must look like {"gender": {"male": 0.4, "female": 0.6}}')
        return document
    name, _, listed = target.partition("=")
    pairs = [pair.split(":") for pair in listed.split(",")]
    try:
        shares = {label: float(share.strip().removesuffix("%")) for label, share in pairs}
    except ValueError:
        raise ValueError("write it as gender=male:0.4,female:0.6, or name a .json file") from None
    if len(shares) < len(pairs):
        raise ValueError("a class is named twice")
    return {name: shares}
