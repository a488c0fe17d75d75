"""How far label tables, and the raters within one, agree."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import pandas as pd

from fairbench.errors import InputError
from fairbench.records import ABSTENTIONS, GATES
from fairbench.stats.frames import PERSON, group_numbers
from fairbench.stats.intervals import mean_interval
from fairbench.stats.votes import ballots, majorities, resolve

Pair = tuple[str, str]


@dataclass(frozen=True)
class Agreement:
    """How far two tables agree on one attribute.

    `confusion[a][b]` counts `first` saying a and `second` b.
    The plain figures are over the `images` to which both gave a class. Those `with_abstentions`
    also take in the `abstained` ones, with each abstention as one more class. `differing` has
    each image with two answers.
    """

    attribute: str
    first: str
    second: str
    images: int
    abstained: int
    unmatched: int
    accuracy: float | None
    low: float | None
    high: float | None
    cohen_kappa: float | None
    accuracy_with_abstentions: float | None
    cohen_kappa_with_abstentions: float | None
    confusion: dict[str, dict[str, int]]
    differing: list[dict[str, str]]


@dataclass(frozen=True)
class Consensus:
    """Agreement among the raters of one `table` or, where that is None, among the tables."""

    attribute: str
    table: str | None
    images: int
    votes: int
    fleiss_kappa: float | None


def cohen_kappa(pairs: Sequence[Pair]) -> float | None:
    """Cohen's kappa, or None where chance alone would agree every time."""
    if not pairs:
        return None
    first, second = (Counter(side) for side in zip(*pairs, strict=True))
    chance = sum(first[name] * second[name] for name in first) / len(pairs) ** 2
    return _kappa(sum(a == b for a, b in pairs) / len(pairs), chance)


def fleiss_kappa(items: Sequence[Sequence[str]]) -> float | None:
    """Fleiss' kappa for items of two votes or more. Every item weighs the same."""
    shares: dict[str, float] = defaultdict(float)
    observed = 0.0
    for votes in items:
        for name, count in Counter(votes).items():
            shares[name] += count / len(votes) / len(items)
            observed += count * (count - 1) / (len(votes) * (len(votes) - 1)) / len(items)
    return _kappa(observed, sum(share**2 for share in shares.values())) if items else None


def compare(tables: Mapping[str, pd.DataFrame]) -> tuple[list[Agreement], list[Consensus]]:
    """Compare every pair of tables, after votes and gates, and the raters within each."""
    answers = _answers(tables)
    every = pd.concat(answers.values())
    pairs, raters = [], []
    for attribute in sorted(every.attribute.unique()):
        own = {name: frame[frame.attribute == attribute] for name, frame in answers.items()}
        for first, second in combinations(tables, 2):
            if len(shared := own[first].merge(own[second], on="key", suffixes=("", "_second"))):
                unmatched = len(own[first]) + len(own[second]) - 2 * len(shared)
                pairs.append(_agreement(attribute, first, second, shared, unmatched))
        panels: dict[str | None, Any] = {
            name: ballots(votes[votes.attribute == attribute]).groupby("question")
            for name, votes in tables.items()
        }
        for table, panel in (panels | {None: pd.concat(own.values()).groupby("key")}).items():
            if items := [votes for votes in panel.label.agg(list) if len(votes) > 1]:
                count = sum(map(len, items))
                raters.append(Consensus(attribute, table, len(items), count, fleiss_kappa(items)))
    return pairs, raters


def _kappa(observed: float, chance: float) -> float | None:
    return (observed - chance) / (1 - chance) if chance < 1 - 1e-9 else None


def _answers(tables: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """Each table's answers. `key` is the image's name, and as little else as tells it apart."""
    decided = {
        name: pd.concat([resolve(votes), majorities(votes[votes.attribute.isin(GATES)])])
        for name, votes in tables.items()
    }
    people = {name: frame.drop_duplicates(PERSON) for name, frame in decided.items()}
    for count in (0, 2, 3, 4):
        keys = [*PERSON[:count], "image", "person_index"]
        if not any(own.duplicated(keys).any() for own in people.values()):
            break
    silent = [
        n for n, own in people.items() if not own.prompt.any() and set(own.method) == {"default"}
    ]
    if count and 0 < len(silent) < len(tables):
        other = next(n for n, own in people.items() if own.duplicated(PERSON[-2:]).any())
        raise InputError(
            f"{other} uses an image name under several methods or prompts, and {silent[0]} does "
            "not say which it means.\nGive every table the same method, prompt and seed columns."
        )
    every = pd.concat(decided, names=["table", None])
    every["key"] = group_numbers(every, keys)
    return {name: every.loc[name] for name in tables}


def _agreement(
    attribute: str, first: str, second: str, shared: pd.DataFrame, unmatched: int
) -> Agreement:
    everything = list(zip(shared.label, shared.label_second, strict=True))
    both = shared[~shared.label.isin(ABSTENTIONS) & ~shared.label_second.isin(ABSTENTIONS)]
    classed = list(zip(both.label, both.label_second, strict=True))
    clusters = both.image
    for name in ("prompt_second", "prompt", "cluster_second", "cluster"):
        clusters = both[name].where(both[name] != "", clusters)
    hits = (both.label == both.label_second).groupby(clusters).agg(list)
    accuracy, low, high = mean_interval(hits.to_dict(), bounds=(0, 1))
    return Agreement(
        attribute=attribute,
        first=first,
        second=second,
        images=len(classed),
        abstained=len(shared) - len(classed),
        unmatched=unmatched,
        accuracy=accuracy,
        low=low,
        high=high,
        cohen_kappa=cohen_kappa(classed),
        accuracy_with_abstentions=sum(a == b for a, b in everything) / len(everything),
        cohen_kappa_with_abstentions=cohen_kappa(everything),
        confusion=confusion(everything),
        differing=[
            {"image": image, "first": one, "second": other}
            for image, (one, other) in zip(shared.image, everything, strict=True)
            if one != other
        ],
    )


def confusion(pairs: Iterable[Pair]) -> dict[str, dict[str, int]]:
    counts = Counter(pairs)
    names = sorted({name for pair in counts for name in pair}, key=lambda n: (n in ABSTENTIONS, n))
    if len(names) > 1000:
        raise InputError(f"One attribute has {len(names):,} classes. Is that the label column?")
    return {a: {b: counts[a, b] for b in names} for a in names}
