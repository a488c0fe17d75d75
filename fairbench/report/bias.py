"""The bias estimates, arranged for the page. Every number comes from fairbench.stats."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fairbench.prompts.schemes import with_targets
from fairbench.records import Estimate
from fairbench.report.plots import Plot, Plotter
from fairbench.report.wording import spaced
from fairbench.stats import ScoreOptions
from fairbench.stats.cautions import agreement_tag, cautions
from fairbench.stats.counts import abstentions, class_shares, stated_note
from fairbench.stats.layout import Table
from fairbench.stats.results import Results
from fairbench.stats.scores import Rank, Verdict, abstention_gaps, baselines, ranking, verdicts
from fairbench.stats.summary import tables, variant_tables

_MOST_SKEWED = "Most skewed occupations"


@dataclass(frozen=True)
class Comparison:
    """One arm against its baseline. `verdicts` are by attribute, with None for alignment.

    `abstains_more` has the attributes on which the arm clearly abstains more than its baseline.
    """

    arm: str
    baseline: str
    verdicts: Mapping[str | None, Verdict]
    abstains_more: Mapping[str | None, Estimate]


@dataclass(frozen=True)
class Bias:
    """`overall` is keyed by (metric, attribute, arm), and `plots` by the section that has them.

    `judges` has a few words for each attribute on how far its judge can be trusted.
    """

    results: Results
    attributes: Sequence[str]
    comparisons: Sequence[Comparison]
    ranks: Sequence[Rank]
    overall: Mapping[tuple[str, str | None, str], Estimate]
    abstentions: Mapping[str, Mapping[str, Counter[str]]]
    plots: Mapping[str, Sequence[Plot]]
    most_skewed: Table | None
    variants: Sequence[Table]
    tables: Sequence[Table]
    cautions: Sequence[str]
    judges: Mapping[str, str]
    stated: str


def arrange_bias(
    results: Results, rows: Sequence[Estimate], options: ScoreOptions, plotter: Plotter
) -> Bias:
    own = [row for row in rows if row.baseline is None]
    # A plot travels without the page's cautions.
    flagged = [
        replace(row, method=f"{row.method} (quotas)") if results.arms[row.method].quotas else row
        for row in own
    ]
    ranks = ranking(results, options) if len(results.arms) > 2 else []
    attributes, variants = results.attributes, variant_tables(results, rows)
    others = [table for table in tables(results, rows, options) if table not in variants]
    skewed = next((table for table in others if table.title.startswith(_MOST_SKEWED)), None)
    plots = {
        "methods": [_by_method(plotter, flagged, attribute, results) for attribute in attributes],
        "shares": _shares(plotter, results, options),
        "levels": [_by_level(plotter, flagged, attribute, results) for attribute in attributes],
    }
    return Bias(
        results=results,
        attributes=attributes,
        comparisons=_comparisons(results, rows, options, [rank.method for rank in ranks]),
        ranks=ranks,
        overall={(r.metric, r.attribute, r.method): r for r in own if r.group == "all"},
        abstentions=abstentions(results),
        plots={section: list(filter(None, found)) for section, found in plots.items()},
        most_skewed=skewed,
        variants=variants,
        tables=[table for table in others if table is not skewed],
        cautions=[caution.text for caution in cautions(results, options)],
        judges={name: agreement_tag(results.sources, name) for name in attributes},
        stated=stated_note(results, options),
    )


def _comparisons(
    results: Results, rows: Sequence[Estimate], options: ScoreOptions, order: Sequence[str]
) -> list[Comparison]:
    compared, decided = baselines(results, options.baseline), verdicts(results, rows)
    more = [row for row in abstention_gaps(rows) if (row.value or 0) > 0]
    return [
        Comparison(
            arm,
            compared[arm],
            {v.estimate.attribute: v for v in decided if v.estimate.method == arm},
            {row.attribute: row for row in more if row.method == arm},
        )
        for arm in order or compared
        if arm in compared
    ]


def _title(results: Results, attribute: str) -> str:
    tag = agreement_tag(results.sources, attribute)
    return spaced(attribute).capitalize() + (f" ({tag})" if tag else "")


def _by_method(
    plotter: Plotter, own: Sequence[Estimate], attribute: str, results: Results
) -> Plot | None:
    rows = [row for row in own if (row.attribute, row.group) == (attribute, "all")]
    fd, corrected, floor = (
        {row.method: row for row in rows if row.metric == metric}
        for metric in ("fd", "fd_corrected", "fd_floor")
    )
    if all(row.value is None for row in fd.values()):
        return None
    return plotter.intervals(
        f"bias {attribute}",
        _title(results, attribute),
        "bias (0 is on target, 1 is one class only)",
        {"fd": fd, "fd_corrected": corrected},
        floors={arm: row.value for arm, row in floor.items() if row.value is not None},
        limits=(0, 1),
    )


def _by_level(
    plotter: Plotter, own: Sequence[Estimate], attribute: str, results: Results
) -> Plot | None:
    series: dict[str, dict[str, Estimate]] = {}
    for row in own:
        if (row.metric, row.attribute) == ("fd_corrected", attribute) and row.group[:6] == "level=":
            series.setdefault(row.method, {})[row.group.replace("=", " ")] = row
    levels = {name for rows in series.values() for name, r in rows.items() if r.value is not None}
    if len(levels) < 2:
        return None
    title = _title(results, attribute)
    return plotter.lines(f"levels {attribute}", title, "bias (fd_corrected)", series)


def _shares(plotter: Plotter, results: Results, options: ScoreOptions) -> list[Plot | None]:
    attributes = with_targets(results.scheme, options.targets).attributes
    return [
        plotter.shares(
            f"shares {name}",
            _title(results, name),
            list(map(spaced, attributes[name].class_names)),
            {**by_arm, "(target)": attributes[name].target},
        )
        for name, by_arm in class_shares(results, options).items()
        if by_arm
    ]
