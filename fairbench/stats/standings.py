"""Arms side by side, on the prompts and seeds that they share: their bias, and their ranks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fairbench.records import Estimate
from fairbench.stats.counts import class_counts
from fairbench.stats.estimator import Key, differences, estimator
from fairbench.stats.intervals import LEVEL
from fairbench.stats.metrics import FD_CORRECTED, FD_GOLD
from fairbench.stats.results import Results
from fairbench.stats.reversals import above_target
from fairbench.stats.verdicts import REVERSED, Verdict, baselines, deciding_metric, verdicts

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


def _compared_groups(results: Results) -> list[list[str]]:
    """The arms that stand side by side: each family or, where there are no methods, all of them."""
    groups, compared = families(results), baselines(results)
    is_flat = len(groups) == len(results.arms)
    return [sorted(results.arms, key=compared.__contains__)] if is_flat else groups


def small_arms(results: Results) -> list[str]:
    """The methods that share with their baseline under half of what another method does.

    They are set against the baseline alone, since they would cut the others to their own size.
    """
    small = []
    for head, *others in _compared_groups(results):
        sizes = {}
        for arm in others:
            pair = results.shared([head, arm]).arms
            sizes[arm] = pair[arm].draws.prompt.isin(pair[head].draws.prompt).sum()
        small += [arm for arm in others if 2 * sizes[arm] < max(sizes.values())]
    return small


def _side_by_side(results: Results) -> dict[str, list[str]]:
    if "side by side" not in results.cache:
        small = small_arms(results)
        results.cache["side by side"] = {
            arm: [group[0], arm] if arm in small else [x for x in group if x not in small]
            for group in _compared_groups(results)
            for arm in group
        }
    return results.cache["side by side"]


def tabled(results: Results) -> dict[str, Results]:
    """For each arm, the results in which it has the prompts and seeds of the arms beside it."""
    return {arm: results.shared(group) for arm, group in _side_by_side(results).items()}


def tabled_estimates(results: Results, metric: str, attribute: str | None) -> dict[str, Estimate]:
    """Over the prompts that count in all the arms side by side, less any that mostly abstains."""
    key, found = (metric, attribute), {}
    for arm, group in _side_by_side(results).items():
        scorer = estimator(results.shared(group))
        if key not in scorer.values[arm]:
            continue
        counts = [
            scorer.values[x][key].values.weights > 0 for x in group if key in scorer.values[x]
        ]
        most = max(own.sum() for own in counts)
        shared = np.all([own for own in counts if 2 * own.sum() >= most], axis=0)
        chosen = np.flatnonzero(shared) if shared.any() else None
        found[arm] = scorer.estimate(arm, key, chosen=chosen)
    return found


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
        own = class_counts(shared[arm].by_people if metric == FD_GOLD else shared[arm], arm, name)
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
    """A class is named if more occupations lean to it than chance explains, or one leans far."""
    from scipy.special import bdtrc

    above, texts = above_target(counts.to_numpy(dtype=int), target), []
    is_far = above_target(counts.to_numpy(dtype=int), target, LEVEL / max(len(counts), 1))
    by_chance = bdtrc(above.sum(axis=0) - 1, len(counts), LEVEL / counts.shape[1])
    above &= is_far.any(axis=0) | (by_chance <= LEVEL)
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

    Equal values share a place. An arm that cannot be set beside the others has neither. `remarks`
    are the reversal and the costs that go with its place.
    """

    place: int | None
    arm: str
    value: float | None
    remarks: Sequence[str] = ()

    def title(self, results: Results) -> str:
        name = results.title(self.arm)
        return f"{name} ({', '.join(self.remarks)})" if self.remarks else name


def rankings(results: Results) -> dict[str, list[Rank]]:
    """For each baseline with two methods or more, it and them, least biased first."""
    if "rankings" not in results.cache:
        groups = (group for group in _compared_groups(results) if len(group) > 2)
        results.cache["rankings"] = {group[0]: _ranks(results, group) for group in groups}
    return results.cache["rankings"]


def _ranks(results: Results, arms: Sequence[str]) -> list[Rank]:
    """A method is placed if it has all the verdicts that any has, by the same metrics."""
    decided: dict[str, set[Key]] = defaultdict(set)
    remarks: dict[str, list[str]] = defaultdict(list)
    for verdict in verdicts(results):
        if (row := verdict.row).method in arms[1:] and verdict.outcome:
            decided[row.method].add((row.metric, row.attribute))
            is_reversed = verdict.outcome == REVERSED and not verdict.is_across_models
            remarks[row.method] += [REVERSED] if is_reversed else []
            remarks[row.method] += [cost.name for cost in verdict.costs]
    keys, small = set().union(*decided.values()), small_arms(results)
    placed = [arms[0], *(arm for arm in arms[1:] if decided[arm] == keys and arm not in small)]
    shared, values = results.shared(placed), {}
    for arm in placed if keys and len(placed) > 1 else ():
        rows = differences(shared, arm, arms[0])
        own = [row.value for row in rows if (row.metric, row.attribute) in keys]
        values[arm] = round(sum(filter(None, own)) / len(keys), 12)
    places = {arm: 1 + sum(other < own for other in values.values()) for arm, own in values.items()}
    ranks = [Rank(places.get(x), x, values.get(x), list(dict.fromkeys(remarks[x]))) for x in arms]
    return sorted(ranks, key=lambda rank: rank.place or len(ranks) + 1)
