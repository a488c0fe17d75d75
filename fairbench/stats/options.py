"""The choices that scoring leaves to the user. Light enough for `--help` to import."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fairbench.errors import InputError
from fairbench.schemes import Scheme, parse_target
from fairbench.store.cells import canonical
from fairbench.store.text import read_json


@dataclass(frozen=True)
class ScoreOptions:
    """`targets` are as `with_targets` takes them. `most_skewed` clusters get rows of their own."""

    baseline: str = "default"
    targets: tuple[str, ...] = ()
    count_stated: bool = False
    most_skewed: int = 10
    seed: int = 0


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
