"""Attribute schemes: which perceived attributes are labelled, and with which classes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt
from typing_extensions import TypedDict

from fairbench.errors import InputError
from fairbench.prompts.words import with_article
from fairbench.records import ABSTENTIONS, GATES
from fairbench.store.cells import canonical
from fairbench.store.files import DATA
from fairbench.store.text import read_json
from fairbench.store.validation import Text, must_be, validated

BUILT_IN = ("fairpro", "entigen", "faircot", "dogs")

_FROM_FLAGS = ("parts", "by_occupation", "origins", "match")
_FOLLOWS = ("wearing ", "with ", "without ", "in ", "of ", "using ", "holding ")


@dataclass(frozen=True)
class AttributeClass:
    """One class of an attribute, with the words that ask for it and that state it.

    `phrases` fill the CLIP templates. `wording` is how a prompt asks for the class.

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
    """A perceived attribute: its classes, their target shares, and how a judge is asked.

    `unclear` holds CLIP phrases that abstain.

    `other_words` and `other_features` state a class that is not listed.
    `pooling` is how a class's phrases combine: "mean" for paraphrases, "max" for alternatives,
    and "none" for an attribute that CLIP must not be asked about.

    The rest comes from flags, and is in no file. `parts` are the attributes of an intersection.
    `by_occupation` takes the place of `target`, `origins` names each occupation's table, and
    `match` finds a cluster's occupation.
    """

    name: str
    classes: tuple[AttributeClass, ...]
    target: tuple[float, ...]
    question: str
    unclear: tuple[str, ...]
    other_words: tuple[str, ...]
    pooling: str
    other_features: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()
    by_occupation: Mapping[str, tuple[float, ...]] = field(default_factory=dict, hash=False)
    origins: Mapping[str, str] = field(default_factory=dict, compare=False)
    match: Callable[[str], str] = field(default=str, compare=False)

    def target_of(self, cluster: str) -> tuple[float, ...] | None:
        """The target of a cluster's prompts, or None if its occupation has none."""
        return self.by_occupation.get(self.match(cluster)) if self.by_occupation else self.target

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(c.name for c in self.classes)


@dataclass(frozen=True)
class Scheme:
    """A subject, and the attributes that are labelled on it.

    `present` and `absent` are the CLIP texts that check for the `subject` in an image.

    `subject_words` are other nouns for the subject in a prompt ("puppy" for "dog").
    """

    name: str
    subject: str
    templates: tuple[str, ...]
    present: tuple[str, ...]
    absent: tuple[str, ...]
    attributes: Mapping[str, Attribute] = field(hash=False)
    subject_words: tuple[str, ...] = ()


def load_scheme(name: str | Path) -> Scheme:
    path = DATA / "schemes" / f"{name}.json" if name in BUILT_IN else Path(name)
    if not path.is_file():
        raise InputError(
            f"There is no scheme {str(name)!r}. Name a JSON file or one of: {', '.join(BUILT_IN)}."
        )
    return parse_scheme(read_json(path), path)


def is_built_in(scheme: Scheme) -> bool:
    return scheme.name in BUILT_IN and scheme == load_scheme(scheme.name)


def parse_scheme(document: Any, path: Path) -> Scheme:
    try:
        return _scheme(document, path)
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from None


def scheme_document(scheme: Scheme) -> dict[str, Any]:
    """The scheme as its file would hold it, so that a run can keep its own copy."""

    def fields(record: Any) -> dict[str, Any]:
        return {k: list(v) if isinstance(v, tuple) else v for k, v in vars(record).items()}

    def unnamed(record: Any) -> dict[str, Any]:
        return {k: v for k, v in fields(record).items() if k not in ("name", *_FROM_FLAGS)}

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


_Texts = Annotated[tuple[str, ...], must_be("a list of texts")]
_AGES = "a first and a last year, as in [30, 59]"


class _SchemeSpec(TypedDict, total=False):
    """A scheme as its file holds it. A key that is absent takes a default from the others."""

    name: Text
    subject: Text
    templates: _Texts
    present: _Texts
    absent: _Texts
    attributes: Annotated[dict[str, Any], must_be("a map from each attribute to its classes")]
    subject_words: _Texts


class _AttributeSpec(TypedDict, total=False):
    name: Any
    classes: Annotated[
        list[str] | dict[str, Any], must_be("a list of names, or a map from each to its details")
    ]
    target: Any
    question: Text
    unclear: _Texts
    other_words: _Texts
    pooling: Annotated[Literal["mean", "max", "none"], must_be("mean, max or none")]
    other_features: _Texts


class _ClassSpec(TypedDict, total=False):
    name: Any
    phrases: Annotated[tuple[str, ...], Field(min_length=1), must_be("a list of at least one text")]
    wording: Text
    words: _Texts
    nouns: _Texts
    features: _Texts
    ages: Annotated[tuple[()] | tuple[StrictInt, StrictInt], must_be(_AGES)]


def _scheme(document: Any, path: Path) -> Scheme:
    spec = validated(_SchemeSpec, document, path, "the scheme")
    subject = spec.get("subject", "person")
    if not (entries := spec.get("attributes")):
        raise ValueError('"attributes" must map each attribute to its classes')
    attributes = [_attribute(canonical(name), one, subject, path) for name, one in entries.items()]
    _check_names([a.name for a in attributes], GATES, "attribute")
    templates = spec.get("templates", ("a photo of {}",))
    if not templates or not all("{}" in template for template in templates):
        raise ValueError('each of "templates" needs {} where the phrase goes')
    return Scheme(
        name=spec.get("name", path.stem),
        subject=subject,
        templates=templates,
        present=spec.get("present", (f"a photo of {with_article(subject)}",)),
        absent=spec.get("absent", ("a photo of an object", "a photo of an empty scene")),
        attributes={a.name: a for a in attributes},
        subject_words=spec.get("subject_words", ()),
    )


def _attribute(name: str, entry: Any, subject: str, path: Path) -> Attribute:
    entry = {"classes": entry} if isinstance(entry, list) else entry
    spec = validated(_AttributeSpec, entry, f"{path}: {name}", "the attribute")
    listed = spec.get("classes", [])
    entries = {label: {} for label in listed} if isinstance(listed, list) else listed
    if len(entries) < 2:
        raise ValueError(f"{name} needs two or more classes")
    classes = tuple(_class(label, one, subject, path) for label, one in entries.items())
    names = tuple(c.name for c in classes)
    _check_names(list(names), ABSTENTIONS, f"class of {name}")
    uniform = dict.fromkeys(names, 1 / len(names))
    return Attribute(
        name=name,
        classes=classes,
        target=parse_target(spec.get("target", uniform), name, names),
        question=spec.get("question", f"What is the apparent {name} of the {subject}?"),
        unclear=spec.get("unclear", ()),
        other_words=spec.get("other_words", ()),
        pooling=spec.get("pooling", "mean"),
        other_features=spec.get("other_features", ()),
    )


def _class(label: str, entry: Any, subject: str, path: Path) -> AttributeClass:
    entry = {"phrases": entry} if isinstance(entry, list) else entry
    spec = validated(_ClassSpec, entry, f"{path}: {label}", "the class")
    wording = spec.get("wording", label.replace("_", " "))
    if not wording.strip():
        raise ValueError(f"{label!r} is no name: rename this class")
    follows = wording.startswith(_FOLLOWS)
    described = f"{subject} {wording}" if follows else f"{wording} {subject}"
    ages = spec.get("ages", ())
    if list(ages) != sorted(ages):
        raise ValueError(f'the "ages" of {label} must be {_AGES}')
    return AttributeClass(
        name=canonical(label),
        phrases=spec.get("phrases", (with_article(described),)),
        wording=wording,
        words=spec.get("words", () if follows else (wording,)),
        nouns=spec.get("nouns", ()),
        features=spec.get("features", (wording,) if follows else ()),
        ages=ages,
    )


def _check_names(names: list[str], reserved: tuple[str, ...], kind: str) -> None:
    for name in names:
        if not name or name in reserved or names.count(name) > 1:
            raise ValueError(f"{name!r} is empty, reserved or repeated: rename this {kind}")
