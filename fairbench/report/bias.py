"""The report's sections on bias: how skewed each model is, where, at what cost, and how surely."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fairbench.geneval.results import Evaluation
from fairbench.records import Estimate
from fairbench.report.occupations import Occupations, arrange_occupations
from fairbench.report.plots import Plot, Plotter
from fairbench.report.quality import Column, bias_columns, quality_columns
from fairbench.report.render import spaced
from fairbench.stats.cautions import about_intervals, agreement_tag, cautions, merged_cautions
from fairbench.stats.costs import COSTS, GENEVAL
from fairbench.stats.counts import abstentions, stated_note
from fairbench.stats.estimator import differences, estimator
from fairbench.stats.gold_summary import gold_tables
from fairbench.stats.intervals import MIN_CLUSTERS
from fairbench.stats.layout import Table
from fairbench.stats.standings import Board, Rank, boards, rankings
from fairbench.stats.summary import tables
from fairbench.stats.targets import target_words
from fairbench.stats.verdicts import Verdict, refusals, verdicts
from fairbench.studies.study import Study


@dataclass(frozen=True)
class Bias:
    """`judges` has a few words for each attribute on how far its labels can be trusted.

    `models` has the verdicts between models, and `changes` the differences that could be costs,
    each by arm. `few` counts the occupations, if they are too few to speak for others.
    """

    results: Study
    boards: Sequence[Board]
    judges: Mapping[str, str]
    targets: Mapping[str, str]
    verdicts: Sequence[Verdict]
    refusals: Sequence[str]
    models: Mapping[str, Mapping[str | None, Verdict]]
    occupations: Sequence[Occupations]
    changes: Mapping[str, Mapping[str, tuple[Estimate, bool]]]
    quality: Sequence[Column]
    tradeoffs: Sequence[Plot]
    abstentions: Mapping[str, Mapping[str, Counter[str]]]
    rankings: Mapping[str, Sequence[Rank]]
    gold: Sequence[Table]
    tables: Sequence[Table]
    intervals: str
    few: int
    cautions: Sequence[str]


def arrange_bias(
    results: Study,
    rows: Sequence[Estimate],
    evaluations: Mapping[str, Evaluation],
    plotter: Plotter,
) -> Bias:
    found, models = verdicts(results), dict[str, dict[str | None, Verdict]]()
    for verdict in (verdict for verdict in found if verdict.is_across_models):
        models.setdefault(verdict.row.method, {})[verdict.row.attribute] = verdict
    judges = {name: agreement_tag(results, name) for name in results.attributes}
    titles = {x: spaced(x).capitalize() + (f" ({tag})" if tag else "") for x, tag in judges.items()}
    occupations = (
        arrange_occupations(results, x, titles[x.attribute], plotter) for x in boards(results)
    )
    quality, doubts = quality_columns(results, evaluations)
    gold, clusters = list(gold_tables(results, rows)), estimator(results).design.cluster_names
    counts = abstentions(results)
    has_abstentions = any(set(x) - {"usable"} for own in counts.values() for x in own.values())
    is_stated = any((arm.labels.stated != "").any() for arm in results.arms.values())
    stated = [stated_note(results)] if is_stated else []
    return Bias(
        results=results,
        boards=boards(results),
        judges=judges,
        targets={name: target_words(one) for name, one in results.scheme.attributes.items()},
        verdicts=found,
        refusals=refusals(found),
        models=models,
        occupations=list(filter(None, occupations)),
        changes=_changes(results),
        quality=quality,
        tradeoffs=list(_tradeoffs(results, quality, titles, plotter)),
        abstentions=counts if has_abstentions else {},
        rankings={arm: ranks for arm, ranks in rankings(results).items() if ranks[0].place},
        gold=gold if gold[-1].rows else [],
        tables=[table for table in tables(results, rows) if table not in gold],
        intervals=about_intervals(results),
        few=len(clusters) if len(clusters) < MIN_CLUSTERS else 0,
        cautions=[*merged_cautions(cautions(results)), *doubts, *stated],
    )


def _changes(results: Study) -> dict[str, dict[str, tuple[Estimate, bool]]]:
    """For each measure and method, its worst change on any attribute, and whether it is a cost."""
    changes: dict[str, dict[str, tuple[Estimate, bool]]] = {}
    by_arm = {v.row.method: v for v in verdicts(results) if not v.is_across_models}
    for metric, (sign, _) in COSTS.items():
        for arm, verdict in by_arm.items():
            own: list[Estimate] = [*differences(results, arm, str(verdict.row.baseline))]
            own += [results.geneval[arm]] if metric == GENEVAL and arm in results.geneval else []
            costs = [cost.row for cost in verdict.costs]
            own += costs
            if own := [row for row in own if row.metric == metric and row.value is not None]:
                worst = max(own, key=lambda row: (row in costs, sign * (row.value or 0)))
                changes.setdefault(metric, {})[arm] = worst, worst in costs
    return {name: own for name, own in changes.items() if any(x.value for x, _ in own.values())}


def _tradeoffs(
    results: Study, quality: Sequence[Column], titles: Mapping[str, str], plotter: Plotter
) -> Iterator[Plot]:
    sweeps: dict[tuple[str, str], list[str]] = {}
    for arm in (arm for arm in results.arms.values() if arm.facts.sweep):
        sweeps.setdefault((arm.model, arm.facts.sweep), []).append(results.title(arm.name))
    # GenEval, which is last, is the better measure. clip_t stays if it alone covers some arm.
    is_covered = quality and quality[-1].estimates.keys() >= quality[0].estimates.keys()
    for measure in quality[-1:] if is_covered else quality[::-1]:
        way = "higher is better" if measure.is_comparable else "not measured alike"
        for name, bias in bias_columns(results).items():
            points = {
                results.title(x): (measure.estimates.get(x), bias.estimates.get(x))
                for x in results.arms
            }
            if sum(map(all, points.values())) > 1:
                yield plotter.tradeoff(
                    f"quality {measure.metric.lower()} {name}",
                    titles[name],
                    f"{measure.metric} ({way})",
                    f"bias ({bias.metric}; 0 is on target)",
                    points,
                    sweeps.values(),
                )
