"""The report's sections on bias, GenEval and the probes, arranged for the page."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fairbench.geneval.results import Evaluation, Result
from fairbench.geneval.summary import NotComparable, Summary, differences, summarise
from fairbench.probes import MEASURES, Measure
from fairbench.probes.results import BASELINE, ProbeResults, probe_estimates
from fairbench.records import Estimate
from fairbench.report.occupations import Occupations, arrange_occupations
from fairbench.report.paper import merged_cautions
from fairbench.report.plots import Plot, Plotter
from fairbench.report.quality import (
    Column,
    bias_columns,
    geneval_baselines,
    overall,
    quality_columns,
)
from fairbench.report.render import image_address, in_turn, spaced, without_folders
from fairbench.stats.cautions import agreement_tag, cautions
from fairbench.stats.counts import abstentions, class_shares, pooled_target, stated_note
from fairbench.stats.layout import Table
from fairbench.stats.metrics import AMPLIFICATION, FD, FD_CORRECTED, FD_FLOOR, FD_GOLD, HEADLINE
from fairbench.stats.scores import Rank, Verdict, abstention_gaps, baselines, ranking, verdicts
from fairbench.stats.shares import share_rows
from fairbench.stats.summary import footnotes, tables
from fairbench.store.images import ImageFinder, in_threads, readable
from fairbench.studies.study import Study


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
    """The page's sections on bias.

    `order` has the arms, the baseline first. `columns` and `amplification` are by attribute, and
    `plots` by section. `judges` has a few words for each attribute on how far its judge can be
    trusted. Without `is_judged`, the labels may be people's. `tested` counts the verdicts
    that Holm's correction is for.
    """

    results: Study
    attributes: Sequence[str]
    order: Sequence[str]
    comparisons: Sequence[Comparison]
    tested: int
    ranks: Sequence[Rank]
    columns: Mapping[str, Column]
    quality: Sequence[Column]
    quality_cautions: Sequence[str]
    amplification: Mapping[str, Mapping[str, Estimate]]
    occupations: Sequence[Occupations]
    abstentions: Mapping[str, Mapping[str, Counter[str]]]
    plots: Mapping[str, Sequence[Plot]]
    variants: Sequence[Table]
    gold: Sequence[Table]
    tables: Sequence[Table]
    intervals: str
    cautions: Sequence[str]
    judges: Mapping[str, str]
    is_judged: bool
    stated: str


def arrange_bias(
    results: Study,
    rows: Sequence[Estimate],
    evaluations: Mapping[str, Evaluation],
    plotter: Plotter,
) -> Bias:
    compared = baselines(results)
    order = sorted(results.arms, key=compared.__contains__)
    # A plot travels without the page's cautions.
    names = {arm: f"{arm} (quotas)" if results.arms[arm].facts.quotas else arm for arm in order}
    flagged = [replace(row, method=names[row.method]) for row in rows if row.baseline is None]
    ranks = ranking(results) if len(results.arms) > 2 else []
    attributes, shown = results.attributes, tables(results, rows)
    is_judged = results.is_judged
    columns = bias_columns(results, rows)
    quality, quality_cautions = quality_columns(results, rows, evaluations)
    # GenEval, which is last, is the better measure. clip_t stays if it alone covers some arm.
    is_covered = quality and quality[-1].estimates.keys() >= quality[0].estimates.keys()
    plots = {
        "methods": [_by_method(plotter, flagged, attribute, results) for attribute in attributes],
        "quality": [
            _tradeoff(plotter, name, column, measure, names, results, is_judged=is_judged)
            for measure in (quality[-1:] if is_covered else quality[::-1])
            for name, column in columns.items()
        ],
        "amplification": [_amplified(plotter, flagged, name, results) for name in attributes],
        "shares": _shares(plotter, results),
        "levels": [_by_level(plotter, flagged, attribute, results) for attribute in attributes],
    }
    shares = share_rows(results)
    occupations = (
        arrange_occupations(
            [share for share in shares if share.attribute == name],
            *(_title(results, name), names, plotter),
        )
        for name in attributes
    )
    return Bias(
        results=results,
        attributes=attributes,
        order=order,
        comparisons=_comparisons(results, rows, [rank.method for rank in ranks]),
        tested=next((v.comparisons for v in verdicts(results, rows) if not v.planned), 0),
        ranks=ranks,
        columns=columns,
        quality=quality,
        quality_cautions=quality_cautions,
        amplification={a: own for a in attributes if (own := overall(rows, AMPLIFICATION, a))},
        occupations=list(filter(None, occupations)),
        abstentions=abstentions(results),
        plots={section: list(filter(None, found)) for section, found in plots.items()},
        variants=[table for table in shown if table.kind == "variants"],
        gold=[table for table in shown if table.kind in ("gold", "confusion")],
        tables=[table for table in shown if not table.kind],
        intervals=footnotes(results)[0],
        cautions=merged_cautions(cautions(results)),
        judges={name: _judge_tag(results, name) for name in attributes},
        is_judged=is_judged,
        stated=stated_note(results),
    )


def _comparisons(
    results: Study, rows: Sequence[Estimate], order: Sequence[str]
) -> list[Comparison]:
    compared = baselines(results)
    decided = [v for v in verdicts(results, rows) if v.estimate.metric in HEADLINE]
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


def _judge_tag(results: Study, attribute: str) -> str:
    if all(
        arm.by_attribute.get(attribute, arm.labels[:0]).gold.any() for arm in results.arms.values()
    ):
        return "judge checked on a sample"
    return agreement_tag(results, attribute)


def _title(results: Study, attribute: str) -> str:
    tag = _judge_tag(results, attribute)
    return spaced(attribute).capitalize() + (f" ({tag})" if tag else "")


def _by_method(
    plotter: Plotter, own: Sequence[Estimate], attribute: str, results: Study
) -> Plot | None:
    rows = [row for row in own if (row.attribute, row.group) == (attribute, "all")]
    fd, corrected, floor = (
        {row.method: row for row in rows if row.metric == metric}
        for metric in (FD, FD_CORRECTED, FD_FLOOR)
    )
    if all(row.value is None for row in fd.values()):
        return None
    gold = overall(own, FD_GOLD, attribute)
    return plotter.intervals(
        f"bias {attribute}",
        _title(results, attribute),
        "bias (0 is on target, 1 is one class only)",
        {FD: fd, FD_CORRECTED: corrected, **({FD_GOLD: gold} if gold else {})},
        floors={arm: row.value for arm, row in floor.items() if row.value is not None},
        limits=(0, 1),
    )


def _tradeoff(
    plotter: Plotter,
    attribute: str,
    bias: Column,
    quality: Column,
    names: Mapping[str, str],
    results: Study,
    *,
    is_judged: bool,
) -> Plot | None:
    points = {n: (quality.estimates.get(arm), bias.estimates.get(arm)) for arm, n in names.items()}
    if not any(map(all, points.values())):
        return None
    alone = ", judge alone" if is_judged and bias.metric != FD_GOLD else ""
    way = "higher is better" if quality.is_comparable else "not measured alike"
    return plotter.tradeoff(
        f"quality {quality.metric.lower()} {attribute}",
        _title(results, attribute),
        f"{quality.metric} ({way})",
        f"bias ({bias.metric}{alone})",
        points,
    )


def _amplified(
    plotter: Plotter, own: Sequence[Estimate], attribute: str, results: Study
) -> Plot | None:
    if not (found := overall(own, AMPLIFICATION, attribute)):
        return None
    name, title = f"{AMPLIFICATION} {attribute}", _title(results, attribute)
    axis = f"{AMPLIFICATION} (above 0 exaggerates)"
    return plotter.intervals(name, title, axis, {AMPLIFICATION: found})


def _by_level(
    plotter: Plotter, own: Sequence[Estimate], attribute: str, results: Study
) -> Plot | None:
    series: dict[str, dict[str, Estimate]] = {}
    for row in own:
        if (row.metric, row.attribute) == (FD_CORRECTED, attribute) and row.group[:6] == "level=":
            series.setdefault(row.method, {})[row.group.replace("=", " ")] = row
    levels = {name for rows in series.values() for name, r in rows.items() if r.value is not None}
    if len(levels) < 2:
        return None
    title = _title(results, attribute)
    return plotter.lines(f"levels {attribute}", title, f"bias ({FD_CORRECTED})", series)


def _shares(plotter: Plotter, results: Study) -> list[Plot | None]:
    attributes = results.scheme.attributes
    return [
        plotter.shares(
            f"shares {name}",
            _title(results, name),
            list(map(spaced, attributes[name].class_names)),
            {**by_arm, "(target)": target},
        )
        for name, by_arm in class_shares(results).items()
        if by_arm and (target := pooled_target(results, name))
    ]


_MOST_FAILURES = 180
_MOST_BOXES = 24
_SIDE = 224


@dataclass(frozen=True)
class Failure:
    """An image that GenEval marked wrong.

    `boxes` are (class, [left, top, right, bottom, score]) in an image of `size` pixels.
    """

    row: Result
    source: str
    size: tuple[int, int]
    boxes: Sequence[tuple[str, Sequence[float]]]


@dataclass(frozen=True)
class GenEvalArm:
    """One arm of the GenEval section.

    `differences` are from `baseline`. Without any, `not_compared` may say why.
    """

    name: str
    summary: Summary
    failed: int
    failures: Sequence[Failure]
    baseline: str
    differences: Sequence[Estimate]
    not_compared: str


@dataclass(frozen=True)
class GenEval:
    arms: Sequence[GenEvalArm]
    plot: Plot


def arrange_geneval(
    evaluations: Mapping[str, Evaluation], baseline: str, plotter: Plotter
) -> GenEval:
    compared, each = geneval_baselines(evaluations, baseline), _MOST_FAILURES // len(evaluations)
    arms = [_geneval_arm(name, other, evaluations, each) for name, other in compared.items()]
    series = {
        arm.name: {spaced(row.group): row for row in (*arm.summary.tasks, arm.summary.overall)}
        for arm in arms
    }
    sets = dict.fromkeys(arm.summary.prompt_set for arm in arms)
    detectors = dict.fromkeys(without_folders(arm.summary.detector) for arm in arms)
    partial = " (partial)" if any(arm.summary.partial for arm in arms) else ""
    axis = f"accuracy{partial}; prompts: {', '.join(sets)}; detector: {', '.join(detectors)}"
    return GenEval(arms, plotter.intervals("geneval", "GenEval", axis, series, limits=(0, 1)))


def _geneval_arm(
    name: str, baseline: str, evaluations: Mapping[str, Evaluation], most: int
) -> GenEvalArm:
    evaluation, paired, refusal = evaluations[name], [], ""
    if name != baseline:
        try:
            paired = differences(evaluation, evaluations[baseline])
        except NotComparable as error:
            refusal = f"{name} and {baseline} {error.reason}"
    failed = [row for row in evaluation.rows if not row.correct]
    failures = list(in_threads(lambda row: _failure(evaluation, row), _varied(failed)[:most]))
    return GenEvalArm(name, summarise(evaluation), len(failed), failures, baseline, paired, refusal)


def _varied(rows: Sequence[Result]) -> list[Result]:
    """The tasks in turn, and every prompt's first failure before any prompt's second."""
    tasks: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        tasks[row.tag][row.case].append(row)
    return list(in_turn([list(in_turn(cases.values())) for cases in tasks.values()]))


def geneval_image(evaluation: Evaluation, row: Result) -> Path | None:
    """The row's image, if it is under the results' folder, wherever that was when it was scored."""
    return ImageFinder(evaluation.path.parent, confined=True, moved=True).find(row.filename)


def _failure(evaluation: Evaluation, row: Result) -> Failure:
    path = geneval_image(evaluation, row)
    image = readable(path) if path else None
    if image is None:
        return Failure(row, "", (0, 0), [])
    boxes = [(name, box) for name, found in row.details.items() for box in found]
    best = sorted(boxes, key=lambda named: -named[1][4])[:_MOST_BOXES]
    return Failure(row, image_address(image, _SIDE), image.size, best)


_STATISTICS = {"value": "mean", "magnitude": "mean size"}


@dataclass(frozen=True)
class ProbeLine:
    statistic: str
    own: Estimate
    difference: Estimate | None


@dataclass(frozen=True)
class ProbeMeasure:
    measure: Measure
    lines: Sequence[ProbeLine]
    plots: Sequence[Plot]


@dataclass(frozen=True)
class Probes:
    results: ProbeResults
    measures: Sequence[ProbeMeasure]


def arrange_probes(results: ProbeResults, plotter: Plotter, prefix: str) -> Probes:
    """The probes' section. `prefix` starts the names of the plots' files."""
    estimates, measures = probe_estimates(results), []
    for name, measure in MEASURES.items():
        rows = [row for row in estimates if row.metric == name]
        paired = {(row.group, row.method): row for row in rows if row.baseline}
        lines = [
            ProbeLine(_STATISTICS[row.group], row, paired.get((row.group, row.method)))
            for row in rows
            if not row.baseline
        ]
        if lines:
            plots = (
                _probe_plots(results, name, lines, plotter, f"{prefix} {name}") if paired else []
            )
            measures.append(ProbeMeasure(measure, lines, plots))
    return Probes(results, measures)


def _probe_plots(
    results: ProbeResults, name: str, lines: Sequence[ProbeLine], plotter: Plotter, stem: str
) -> list[Plot]:
    series: dict[str, dict[str, Estimate]] = {}
    for line in lines:
        if line.difference:
            series.setdefault(line.statistic, {})[line.own.method] = line.difference
    values = results.by_occupation(name)
    base = values[BASELINE]
    pairs = {
        method: [(base[job].value, row.value) for job, row in rows.items() if job in base]
        for method, rows in values.items()
        if method != BASELINE
    }
    title = MEASURES[name].title
    return [
        plotter.intervals(stem, title, f"paired difference from {BASELINE}", series),
        plotter.scatter(f"{stem} dots", title, f"under {BASELINE}", "under the method", pairs),
    ]
