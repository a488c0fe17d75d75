"""Scoring several attributes as one, so that even margins cannot hide a missing group."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import pandas as pd

from fairbench.errors import InputError
from fairbench.prompts.schemes import Attribute, AttributeClass, Scheme
from fairbench.prompts.targets import with_product_target
from fairbench.records import ABSTENTIONS, UNLISTED
from fairbench.stats.frames import PERSON
from fairbench.store.cells import canonical
from fairbench.store.columns import attribute_synonyms

# As an --intersect, none at all, whatever a run has stored.
NO_INTERSECTION = "none"


def with_intersections(scheme: Scheme, intersect: Sequence[str]) -> Scheme:
    """The scheme with an attribute a+b for each "a,b"."""
    attributes, synonyms = dict(scheme.attributes), attribute_synonyms(scheme.attributes)
    for text in (text for text in intersect if text != NO_INTERSECTION):
        typed = map(canonical, re.split("[,+]", text))
        names = tuple(synonyms.get(name, name) for name in typed)
        if not 1 < len(set(names)) == len(names) or set(names) - scheme.attributes.keys():
            raise InputError(
                f"--intersect {text}: name two or more different attributes, as A,B. "
                f"The scheme has {', '.join(scheme.attributes)}."
            )
        if any(set(names) == set(other.parts) for other in attributes.values()):
            continue
        if (name := "+".join(names)) in attributes:
            raise InputError(f"--intersect {text}: the scheme has an attribute {name} already.")
        parts = [scheme.attributes[part] for part in names]
        labels = map("+".join, product(*(part.class_names for part in parts)))
        classes = tuple(AttributeClass(label, (), "", (), ()) for label in labels)
        joint = Attribute(name, classes, (), "", (), (), "none", parts=names)
        attributes[name] = with_product_target(joint, parts, scheme)
    return replace(scheme, attributes=attributes)


def with_joint_labels(labels: pd.DataFrame, scheme: Scheme) -> pd.DataFrame:
    """With, for each intersection, a label of every person who has one of all its parts."""
    frames = [labels]
    for attribute in (one for one in scheme.attributes.values() if one.parts):
        joint = labels[labels.attribute == attribute.parts[0]]
        for name in attribute.parts[1:]:
            other = labels.loc[labels.attribute == name, [*PERSON, *_JOINED]]
            joint = joint.merge(other, on=PERSON, suffixes=("", " next"))
            for column, join in _JOINED.items():
                joint[column] = list(map(join, joint[column], joint.pop(f"{column} next")))
        frames.append(joint.assign(attribute=attribute.name))
    return pd.concat(frames, ignore_index=True) if len(frames) > 1 else labels


def _joint_class(first: str, second: str) -> str:
    if not (first and second):
        return ""
    return next((one for one in (first, second) if one in ABSTENTIONS), f"{first}+{second}")


def _joint_stated(first: str, second: str) -> str:
    """A prompt that fixes only some of the parts asks for no one class, and is not free either."""
    if first and second and UNLISTED not in (first, second):
        return f"{first}+{second}"
    return UNLISTED if first or second else ""


_JOINED = dict.fromkeys(("label", "gold", "quota"), _joint_class) | {"stated": _joint_stated}
