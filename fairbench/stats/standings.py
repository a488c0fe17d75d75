"""Arms side by side, on the prompts and seeds that they share: their bias, and their ranks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fairbench.records import Estimate
from fairbench.stats.counts import class_counts
from fairbench.stats.estimator import estimator
from fairbench.stats.metrics import FD_CORRECTED, FD_GOLD
from fairbench.stats.results import Results
from fairbench.stats.reversals import above_target
from fairbench.stats.verdicts import Verdict, baselines, deciding_metric, verdicts

# What the papers report, whichever class leads.
_USUAL = ("female", "woman", "women")
_MOST_NAMED, _LONGEST_NAME = 3, 24


@dataclass(frozen=True)
class Standing:
    """An arm's bias on one attribute, its share of the shown class, and any verdict on it.

    `toward` says which classes are detectably above their target, and where.
    """

    arm: str
    bias: Estimate
    share: float | None
    toward: Sequence[str]
    verdict: Verdict | None


@dataclass(frozen=True)
class Board:
    """One attribute. `rows` has each baseline with the methods of its model, most skewed first."""

    attribute: str
    metric: str
    shown: str
    rows: Sequence[Sequence[Standing]]


def families(results: Results) -> list[list[str]]:
    """Each arm that has no baseline in its own model, followed by those that are compared to it."""
    arms = results.arms
    own = {a: b for a, b in baselines(results).items() if arms[a].model == arms[b].model}
    return [[head, *(arm for arm in own if own[arm] == head)] for head in arms if head not in own]


def tabled(results: Results) -> dict[str, Results]:
    """For each arm, the results in which it has the prompts and seeds of its whole family."""
    every, groups = list(results.arms), families(results)
    groups = groups if len(groups) < len(every) else [every]
    return {arm: results.shared(group) for group in groups for arm in group}


def tabled_estimates(results: Results, metric: str, attribute: str | None) -> dict[str, Estimate]:
    scorers = {arm: estimator(shared) for arm, shared in tabled(results).items()}
    key = metric, attribute
    return {arm: s.estimate(arm, key) for arm, s in scorers.items() if key in s.values[arm]}


def boards(results: Results) -> list[Board]:
    if "boards" not in results.cache:
        results.cache["boards"] = [_board(results, name) for name in results.attributes]
    return results.cache["boards"]


def _board(results: Results, name: str) -> Board:
    attribute, shared = results.scheme.attributes[name], tabled(results)
    arms = [arm for arm in shared if name in shared[arm].arms[arm].by_attribute]
    # fd_gold and fd_corrected never stand in one column.
    metrics = {deciding_metric(estimator(shared[arm]), [arm], name) for arm in arms}
    metric = FD_GOLD if metrics == {FD_GOLD} else FD_CORRECTED
    decided = {
        verdict.row.method: verdict
        for verdict in verdicts(results)
        if verdict.row.attribute == name and not verdict.is_across_models
    }
    counts, targets = {}, {}
    for arm in arms:
        own = class_counts(shared[arm], arm, name)
        counts[arm] = own.loc[[x for x in own.index[own.any(axis=1)] if attribute.target_of(x)]]
        listed = np.array(list(map(attribute.target_of, counts[arm].index)))
        targets[arm] = listed.reshape(counts[arm].shape)
    groups = [kept for group in families(results) if (kept := [x for x in group if x in counts])]
    excess = np.zeros(len(attribute.classes))
    for arm, *_ in groups:
        excess += (counts[arm].div(counts[arm].sum(axis=1), axis=0) - targets[arm]).sum().to_numpy()
    usual = (label for label in attribute.class_names if label.casefold() in _USUAL)
    shown = next(usual, attribute.class_names[excess.argmax()])
    bias = tabled_estimates(results, metric, name)

    def standing(arm: str) -> Standing:
        total = counts[arm].to_numpy().sum()
        share = float(counts[arm][shown].sum() / total) if total else None
        return Standing(arm, bias[arm], share, _toward(counts[arm], targets[arm]), decided.get(arm))

    rows = [list(map(standing, group)) for group in groups]
    return Board(name, metric, shown, sorted(rows, key=lambda row: -(row[0].bias.value or 0)))


def _toward(counts: pd.DataFrame, target: np.ndarray) -> list[str]:
    above, texts = above_target(counts.to_numpy(dtype=int), target), []
    for place in np.argsort(-above.sum(axis=0), kind="stable")[:2]:
        names = list(counts.index[above[:, place]])
        where = ", ".join(names)
        if len(names) > _MOST_NAMED or any(len(name) > _LONGEST_NAME for name in names):
            where = f"{len(names)} of {len(counts)} occupations"
        if names:
            texts.append(f"{counts.columns[place].replace('_', ' ')}: {where}")
    return texts


@dataclass(frozen=True)
class Rank:
    """An arm's place. `value` is its bias less the baseline's, averaged over the attributes.

    Equal values share a place. An arm that lacks one of the others' verdicts has neither.
    """

    place: int | None
    arm: str
    value: float | None


def rankings(results: Results) -> dict[str, list[Rank]]:
    """For each baseline with two methods or more, it and them, least biased first."""
    decided: dict[str, set[str]] = defaultdict(set)
    for verdict in verdicts(results):
        decided[verdict.row.method] |= {str(verdict.row.attribute)} if verdict.outcome else set()
    groups, compared = families(results), baselines(results)
    if compared and len(groups) == len(results.arms):
        groups = [sorted(results.arms, key=compared.__contains__)]
    return {group[0]: _ranks(results, group, decided) for group in groups if len(group) > 2}


def _ranks(results: Results, arms: Sequence[str], decided: Mapping[str, set[str]]) -> list[Rank]:
    attributes = set().union(*(decided[arm] for arm in arms[1:]))
    placed = [arms[0], *(arm for arm in arms[1:] if decided[arm] == attributes)]
    scorer, values = estimator(results.shared(placed)), {}
    keys = {(deciding_metric(scorer, placed, name), name) for name in attributes}
    for arm in placed if attributes else ():
        rows = scorer.differences(arm, arms[0], "all")
        own = [row.value for row in rows if (row.metric, row.attribute) in keys]
        values[arm] = round(sum(filter(None, own)) / len(keys), 12)
    places = {arm: 1 + sum(other < own for other in values.values()) for arm, own in values.items()}
    ranks = [Rank(places.get(arm), arm, values.get(arm)) for arm in arms]
    return sorted(ranks, key=lambda rank: rank.place or len(ranks) + 1)
