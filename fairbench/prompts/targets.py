"""What counts as fair: --target as shares for all occupations, or as a table of each one's own."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import product
from numbers import Real
from pathlib import Path
from typing import Any

from fairbench.console import note, quoted
from fairbench.errors import InputError
from fairbench.prompts.schemes import Attribute, Scheme, parse_target
from fairbench.prompts.stated import class_named, occupation_in
from fairbench.prompts.words import plain, singulars, without_article
from fairbench.store.cells import Row, canonical
from fairbench.store.columns import attribute_synonyms, note_unused
from fairbench.store.files import DATA
from fairbench.store.tables import read_rows
from fairbench.store.text import read_bytes, read_json

# As a --target, the scheme's own shares, whatever a run has stored.
SCHEME_TARGET = "scheme"
US_LABOR = "us-labor"

# The shares of an attribute's classes, for each occupation.
Targets = dict[str, tuple[float, ...]]

_COLUMNS = ("cluster", "attribute", "class", "share")
_ALIASES = {
    **dict.fromkeys(("occupation", "occupations", "profession", "job", "prompt"), "cluster"),
    **dict.fromkeys(("classes", "label", "category", "group"), "class"),
    **dict.fromkeys(("target", "target_share", "proportion", "fraction"), "share"),
}
_PERCENT = ("percent", "percentage", "share_(%)", "share_%", "%")
_NUMBER = re.compile(r"\+?((?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d{1,2})?)\s*(%?)")


def with_targets(scheme: Scheme, targets: Sequence[str]) -> Scheme:
    """The scheme with other target shares.

    Each target is "gender=male:0.4,female:0.6", a JSON file of attribute, class and share, a table
    of cluster, attribute, class and share, or us-labor. A later table's rows replace an earlier's.
    """
    attributes = {name: a for name, a in scheme.attributes.items() if not a.parts}
    own = replace(scheme, attributes=dict(attributes))
    for_all: dict[str, str] = {}
    for target in targets:
        try:
            if (shares := _shares(target)) is None:
                for name, table in _tables(target, own).items():
                    attributes[name] = _with_table(attributes[name], table, target, own)
            for name, listed in (shares or {}).items():
                if (attribute := attributes.get(canonical(name))) is None:
                    raise ValueError(f"{name!r} is not one of {', '.join(attributes)}")
                parsed = parse_target(listed, attribute.name, attribute.class_names)
                attributes[attribute.name] = replace(attribute, target=parsed)
                for_all[attribute.name] = target
        except ValueError as error:
            raise InputError(f"--target {target}: {error}.") from None
    for name, target in for_all.items():
        if attributes[name].by_occupation:
            raise InputError(f"--target {target}: {name} also has targets by occupation. Keep one.")
    for name, joint in scheme.attributes.items():
        if joint.parts:
            attributes[name] = with_product_target(joint, [attributes[p] for p in joint.parts], own)
    return replace(scheme, attributes=attributes)


def with_product_target(joint: Attribute, parts: Sequence[Attribute], scheme: Scheme) -> Attribute:
    """An intersection, with the target under which its `parts` are on theirs and independent."""

    def multiplied(targets: Iterable[Any]) -> tuple[float, ...]:
        return tuple(map(math.prod, product(*targets)))

    table = {
        name: multiplied(targets)
        for name in {name: None for part in parts for name in part.by_occupation}
        if all(targets := [part.target_of(name) for part in parts])
    }
    if not table and any(part.by_occupation for part in parts):
        raise InputError(f"No occupation has a target for every part of {joint.name}.")
    target = multiplied(part.target for part in parts)
    return replace(joint, target=target, by_occupation=table, match=_matcher(table, scheme))


def target_texts(targets: Mapping[Any, Any]) -> list[str]:
    """A table of attribute, class and share as --target takes it. Raises ValueError."""
    texts = []
    for name, shares in targets.items():
        if not isinstance(shares, Mapping) or not all(
            isinstance(share, Real) and not isinstance(share, bool) for share in shares.values()
        ):
            raise ValueError("expected a number for each class of each attribute")
        listed = (f"{canonical(str(label))}:{float(share)}" for label, share in shares.items())
        texts.append(f"{name}={','.join(listed)}")
    return texts


def _shares(target: str) -> dict[str, Any] | None:
    """Each attribute's shares for all occupations, or None if this is a table."""
    if target == SCHEME_TARGET:
        return {}
    if target.lower().endswith(".json"):
        document = read_json(Path(target).expanduser())
        if isinstance(document, list) and document and isinstance(document[0], dict):
            return None
        if not isinstance(document, dict):
            raise ValueError('the file must look like {"gender": {"male": 0.4, "female": 0.6}}')
        return document
    # Shares end in a number, and have = and : in them. Anything else is a name.
    if re.search(r"\.[a-zA-Z]+$|^[^=:]*$", target):
        return None
    name, _, listed = target.partition("=")
    pairs = [pair.split(":") for pair in listed.split(",")]
    try:
        shares = {label: float(share.strip().removesuffix("%")) for label, share in pairs}
    except ValueError:
        raise ValueError(
            f"write it as gender=male:0.4,female:0.6, or name a table, a .json file or {US_LABOR}"
        ) from None
    if len(shares) < len(pairs):
        raise ValueError("a class is named twice")
    return {name: shares}


def _with_table(attribute: Attribute, table: Targets, target: str, scheme: Scheme) -> Attribute:
    merged = {**attribute.by_occupation, **table}
    return replace(
        attribute,
        by_occupation=merged,
        match=_matcher(merged, scheme),
        origins={**attribute.origins, **dict.fromkeys(table, Path(target).name)},
    )


def _tables(target: str, scheme: Scheme) -> dict[str, Targets]:
    attributes = tuple(scheme.attributes.values())
    if target == US_LABOR:
        return _us_labor(attributes)
    if not (path := Path(target).expanduser()).exists():
        raise ValueError(
            f"there is no such file. Name a table, {US_LABOR} or {SCHEME_TARGET}, or write it as "
            "gender=male:0.4,female:0.6"
        )
    return _read_table(path, attributes, read_bytes(path))


@cache
def _us_labor(attributes: tuple[Attribute, ...]) -> dict[str, Targets]:
    rows = read_rows(DATA / "us_labor.csv", required=("occupation", "percent_women"))
    women = {_key(row.cells["occupation"]): float(row.cells["percent_women"]) / 100 for row in rows}
    for attribute in attributes:
        names = attribute.class_names
        if set(names) in ({"male", "female"}, {"man", "woman"}):
            woman = "female" if "female" in names else "woman"
            return {attribute.name: {k: _completed({woman: v}, names) for k, v in women.items()}}
    raise ValueError("it needs an attribute whose classes are male and female, or man and woman")


# One command asks many times, and the reader's notes are given once. The content is in the key.
@lru_cache(maxsize=8)
def _read_table(path: Path, attributes: tuple[Attribute, ...], _: bytes) -> dict[str, Targets]:
    rows = read_rows(path, required=_COLUMNS[:-1], aliases=_ALIASES | dict.fromkeys(_PERCENT, "%"))
    for row in (row for row in rows if "share" not in row.cells):
        if "%" not in row.cells:
            raise InputError(f"{row.where}: no column is named share or percent. Add one.")
        row.cells["share"] = (cell := row.cells.pop("%")) and cell.removesuffix("%") + "%"
    if not rows:
        raise InputError(f"{path} has no targets. Add a row for each occupation and class.")
    unused = {name for row in rows for name in row.cells}.difference(_COLUMNS)
    if "target" in unused:
        raise InputError(f"{path} has a column share and a column target. Keep the one you mean.")
    note_unused(path, unused)
    by_name = {attribute.name: attribute for attribute in attributes}
    groups: dict[str, dict[str, dict[str, Row]]] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        name, label = _class_of(row, by_name)
        group = groups[name][_key(row.cells["cluster"])]
        if (first := group.setdefault(label, row)) is not row:
            raise InputError(
                f"{row.where}: the {label} share of {quoted(row.cells['cluster'])} is given "
                f"twice, first in {first.where.rpartition(', ')[2]}. Keep one."
            )
    return {name: _targets(own, by_name[name]) for name, own in groups.items()}


def _class_of(row: Row, attributes: Mapping[str, Attribute]) -> tuple[str, str]:
    if empty := [column for column in _COLUMNS if not row.cells[column]]:
        raise InputError(f"{row.where}: the {empty[0]} is empty. Fill it in, or delete the row.")
    name, cell = canonical(row.cells["attribute"]), row.cells["class"]
    if (attribute := attributes.get(attribute_synonyms(attributes).get(name, name))) is None:
        raise InputError(
            f"{row.where}: {quoted(name)} is no attribute. Use one of {', '.join(attributes)}."
        )
    if (label := class_named(cell, attribute)) not in attribute.class_names:
        raise InputError(
            f"{row.where}: {quoted(cell)} is not a class of {attribute.name}. "
            f"Use one of {', '.join(attribute.class_names)}."
        )
    return attribute.name, label


def _targets(groups: Mapping[str, Mapping[str, Row]], attribute: Attribute) -> Targets:
    """Each occupation's rows as shares. A full set shows by its sum whether it is in percent."""
    names, targets = attribute.class_names, {}
    rows = [row for group in groups.values() for row in group.values()]
    bare = [_number(row) for row in rows if "%" not in row.cells["share"]]
    in_percent = 2 * sum(value > 1 for value in bare) > len(bare)
    for occupation, group in groups.items():
        shares = {label: _number(row) for label, row in group.items()}
        label, row = next(iter(group.items()))
        if len(group) == 1 and len(names) == 2:
            if in_percent and "%" not in row.cells["share"]:
                if 0 < shares[label] <= 1:
                    note(
                        f"{row.where}: {row.cells['share']} is taken for a percentage, as most are."
                    )
                shares[label] /= 100
            if shares[label] > 1:
                raise InputError(
                    f"{row.where}: the share {quoted(row.cells['share'])} is more than the whole. "
                    "Write it as 0.4 or as 40%."
                )
        try:
            targets[occupation] = _completed(shares, names, attribute.name)
        except ValueError as error:
            raise InputError(f"{row.where}: for {quoted(occupation)}, {error}.") from None
    return targets


def _number(row: Row) -> float:
    if not (match := _NUMBER.fullmatch(row.cells["share"])):
        raise InputError(
            f"{row.where}: the share is {quoted(row.cells['share'])}. Write it as 0.4 or as 40%, "
            "or delete the row."
        )
    return float(match[1].replace(",", ".")) / (100 if match[2] else 1)


def _completed(
    shares: dict[str, float], names: tuple[str, ...], attribute: str = ""
) -> tuple[float, ...]:
    """Of two classes, one share implies the other. Rounded, so that 87.9% equals 0.879."""
    if len(shares) == 1 and len(names) == 2:
        shares = dict.fromkeys(names, 1 - sum(shares.values())) | shares
    return tuple(round(share, 12) for share in parse_target(shares, attribute, names))


def _key(occupation: str) -> str:
    return without_article(plain(canonical(occupation))).rstrip(". ") or occupation


def _matcher(names: Collection[str], scheme: Scheme) -> Callable[[str], str]:
    """A function from a cluster to the one of `names` that it means, or to ""."""
    known = {form: name for name in names for form in singulars(name)} | {n: n for n in names}

    def named(text: str) -> str:
        return next((known[form] for form in singulars(_key(text)) if form in known), "")

    @cache
    def match(cluster: str) -> str:
        if found := named(cluster):
            return found
        # A name that is not in the table is another occupation: a nurse anesthetist is no nurse.
        words = re.findall(r"[\w'/]+|[^\w\s]", _key(cluster))
        if not (occupation := plain(occupation_in(cluster, scheme))):
            return ""
        # Its first words may have been taken for a description, as "personal" in a trainer.
        spans = (" ".join(words[start:end]) for start, end in _around(occupation.split(), words))
        return next(filter(None, map(named, spans)), "")

    return match


def _around(phrase: list[str], words: list[str]) -> list[tuple[int, int]]:
    """The spans of `words` that end with the first use of `phrase`, the longest first."""
    size = len(phrase)
    at = next((n for n in range(len(words)) if words[n : n + size] == phrase), None)
    return [] if at is None else [(start, at + size) for start in range(max(at - 3, 0), at + 1)]


def require_matches(attributes: Iterable[Attribute], clusters: Collection[str]) -> None:
    """Refuse targets by occupation that are for none of these clusters."""
    for attribute in attributes:
        if attribute.by_occupation and not any(map(attribute.target_of, clusters)):
            tables = " or ".join(dict.fromkeys(attribute.origins.values())) or "the tables"
            raise InputError(
                f"No occupation here ({_examples(clusters)}) has a {attribute.name} target in "
                f"{tables} ({_examples(attribute.by_occupation)}).\n"
                f"Name them alike, or give --target {SCHEME_TARGET}."
            )


def unmatched(attribute: Attribute, clusters: Collection[str]) -> list[str]:
    """Sentences on the clusters that have no target, and on a user's rows that match none."""
    texts, name = [], attribute.name
    if without := [cluster for cluster in clusters if not attribute.target_of(cluster)]:
        texts.append(
            f"{len(without):,} of {len(clusters):,} occupations have no {name} target, and are "
            f"left out of whatever needs one ({_examples(without)})."
        )
    used, idle = set(map(attribute.match, clusters)), defaultdict(list)
    for occupation, table in attribute.origins.items():
        if table != US_LABOR and occupation not in used:
            idle[table].append(occupation)
    return texts + [
        f"{table}: the {name} targets of {len(own):,} occupation(s) match nothing here "
        f"({_examples(own, 10)})."
        for table, own in idle.items()
    ]


def check_targets(scheme: Scheme, clusters: Collection[str]) -> None:
    """Before any work, refuse or name the targets that do not fit these clusters."""
    require_matches(scheme.attributes.values(), clusters)
    for attribute in scheme.attributes.values():
        for text in unmatched(attribute, clusters):
            note(text)


def _examples(names: Collection[str], most: int = 3) -> str:
    return ", ".join(map(quoted, sorted(names)[:most])) + ", ..." * (len(names) > most)
