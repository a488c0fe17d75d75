"""The one table that a paper prints: methods by attributes, with quality beside them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fairbench.console import MINIATURE_WARNING
from fairbench.geneval.results import Evaluation
from fairbench.records import Estimate
from fairbench.report.quality import GENEVAL, Column, bias_columns, quality_columns
from fairbench.stats import layout
from fairbench.stats.cautions import cautions
from fairbench.stats.layout import NOTHING, latex_text, markdown_text, number
from fairbench.stats.metrics import CLIP_T
from fairbench.stats.results import Caution
from fairbench.stats.scores import Verdict, abstention_gaps, ranking, verdicts
from fairbench.stats.summary import footnotes
from fairbench.studies.study import Study

_TITLE = "Bias and quality by method"
_MARKS = {"better": "\N{DAGGER}", "worse": "\N{DOUBLE DAGGER}"}
_LATEX_MARKS = {"": "", _MARKS["better"]: r"$^\dagger$", _MARKS["worse"]: r"$^\ddagger$"}


@dataclass(frozen=True)
class _Cell:
    value: str = NOTHING
    interval: str = ""
    is_best: bool = False
    mark: str = ""


# Each arm's name, its tag and its cells.
_Body = Sequence[tuple[str, str, Sequence[_Cell]]]


def paper_table(
    results: Study,
    rows: Sequence[Estimate],
    evaluations: Mapping[str, Evaluation],
    form: str,
) -> str:
    """The table as `latex` or `markdown`."""
    bias = bias_columns(results, rows)
    quality, doubts = quality_columns(results, rows, evaluations)
    decided = verdicts(results, rows)
    placed = {rank.method for rank in ranking(results) if rank.place}
    columns = [
        _cells(column, [v for v in decided if v.estimate.attribute == name], placed, min)
        for name, column in bias.items()
    ]
    columns += [
        _cells(c, [v for v in decided if v.estimate.metric == c.metric], placed, max)
        for c in quality
    ]
    body = [
        (name, "(quotas)" * arm.facts.quotas, [column.get(name, _Cell()) for column in columns])
        for name, arm in results.arms.items()
    ]
    header = [name.replace("_", " ").capitalize() for name in bias] + [c.metric for c in quality]
    shown = [row for column in (*bias.values(), *quality) for row in column.estimates.values()]
    found = [c for c in cautions(results) if any(map(c.concerns, shown))]
    is_miniature = results.miniature or any(one.miniature for one in evaluations.values())
    caption = [
        *[MINIATURE_WARNING] * is_miniature,
        *_legend(bias, quality),
        footnotes(results)[0],
        *_marks(columns, decided),
        *_doubts(decided, rows),
        *merged_cautions(found),
        *doubts,
    ]
    if form == "markdown":
        return _markdown(header, body, " ".join(caption))
    return _latex(header, body, " ".join(caption), len(bias))


def _cells(
    column: Column,
    decided: Sequence[Verdict],
    placed: set[str],
    best_of: Callable[[list[float]], float],
) -> dict[str, _Cell]:
    undecided = {v.estimate.method for v in decided if v.outcome == "unknown"}
    # Arms that print alike are best together.
    rivals = {
        arm: round(row.value or 0, 3)
        for arm, row in column.estimates.items()
        if arm in placed - undecided and row.low is not None and column.is_comparable
    }
    best = best_of(list(rivals.values())) if len(rivals) > 1 else float("nan")
    marks = {v.estimate.method: _MARKS.get(v.outcome) for v in decided if v.survives is not False}
    return {
        arm: _Cell(
            number(row.value),
            "" if row.low is None else f"[{number(row.low)}, {number(row.high)}]",
            rivals.get(arm) == best,
            marks.get(arm) or "",
        )
        for arm, row in column.estimates.items()
    }


def _legend(bias: Mapping[str, Column], quality: Sequence[Column]) -> list[str]:
    by_metric = defaultdict(list)
    for name, column in bias.items():
        by_metric[column.metric].append(name.replace("_", " "))
    each = [f"{metric} for {', '.join(names)}" for metric, names in by_metric.items()]
    metrics = "; ".join(each if len(each) > 1 else by_metric)
    meanings = {CLIP_T: "CLIP's image-text similarity", GENEVAL: "its overall score"}
    listed = "; ".join(f"{column.metric}: {meanings[column.metric]}" for column in quality)
    return [
        f"Bias in perceived attributes ({metrics}): 0 is on target, and lower is better.",
        f"Quality ({listed}): higher is better." if quality else "Quality was not measured.",
    ]


def _marks(columns: Sequence[Mapping[str, _Cell]], decided: Sequence[Verdict]) -> list[str]:
    cells = [cell for column in columns for cell in column.values()]
    texts = ["Bold is the best of the methods with a verdict."] * any(
        cell.is_best for cell in cells
    )
    if any(verdict.comparisons for verdict in decided):
        against = " or ".join(dict.fromkeys(str(v.estimate.baseline) for v in decided))
        count = next((v.comparisons for v in decided if not v.planned), 0)
        holm = f", after Holm's correction for {count} comparisons" if count > 1 else ""
        holm += " except where --until planned them" * any(holm and v.planned for v in decided)
        better, worse = _MARKS.values()
        texts.append(f"{better} is better and {worse} worse than {against}, paired{holm}.")
    return texts


def _doubts(decided: Sequence[Verdict], rows: Sequence[Estimate]) -> list[str]:
    """The arms that have no verdict or abstain more, once for each reason."""
    reasons = [(v.words, v.estimate) for v in decided if v.outcome == "unknown"]
    reasons += [("abstains more often", r) for r in abstention_gaps(rows) if (r.value or 0) > 0]
    arms: dict[str, dict[str, None]] = defaultdict(dict)
    for reason, row in reasons:
        if row.value is not None:
            arms[reason][row.method] = None
    return [f"{', '.join(names)}: {reason}." for reason, names in arms.items()]


def merged_cautions(cautions: Sequence[Caution]) -> list[str]:
    """The cautions' texts. Three or more that differ only in their arm are said once."""
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for caution in cautions:
        if len(caution.arms) == 1:
            before, arm, after = caution.text.partition(caution.arms[0])
        else:
            before, arm, after = caution.text, "", ""
        alike[before, after].append(arm)
    texts = []
    for (before, after), listed in alike.items():
        arms = list(dict.fromkeys(listed))
        each = f"{'each' if before else 'Each'} of {', '.join(arms)}"
        texts += [before + name + after for name in (arms if len(arms) < 3 else [each])]
    return texts


def _markdown(header: Sequence[str], body: _Body, caption: str) -> str:
    def text(cell: _Cell) -> str:
        value = f"**{cell.value}**" if cell.is_best else cell.value
        return f"{value}{cell.mark} {cell.interval}".strip()

    rows = [["Method", *map(markdown_text, header)], ["---"] * (len(header) + 1)]
    rows += [[markdown_text(f"{arm} {tag}"), *map(text, cells)] for arm, tag, cells in body]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"### {_TITLE}\n\n{table}\n\n{markdown_text(caption)}\n"


def _latex(header: Sequence[str], body: _Body, caption: str, attributes: int) -> str:
    def value(cell: _Cell) -> str:
        text = latex_text(cell.value)
        mark = rf"\rlap{{{_LATEX_MARKS[cell.mark]}}}" if cell.mark else ""
        return (rf"\textbf{{{text}}}" if cell.is_best else text) + mark

    groups = [rf"\multicolumn{{{attributes}}}{{c}}{{Bias $\downarrow$}}"]
    rules = rf"\cmidrule(lr){{2-{attributes + 1}}}"
    if rest := len(header) - attributes:
        groups.append(rf"\multicolumn{{{rest}}}{{c}}{{Quality $\uparrow$}}")
        rules += rf"\cmidrule(l){{{attributes + 2}-{len(header) + 1}}}"
    lines = [layout.latex_row(["", *groups]), rules]
    lines += [layout.latex_row(["Method", *map(latex_text, header)]), r"\midrule"]
    # An interval goes under its value, since side by side four attributes pass the margin.
    for arm, tag, cells in body:
        lines.append(layout.latex_row([latex_text(arm), *map(value, cells)]))
        if tag or any(cell.interval for cell in cells):
            below = [tag, *(latex_text(cell.interval) for cell in cells)]
            small = [text and rf"{{\scriptsize {text}}}" for text in below]
            lines.append(layout.latex_row(small) + "[2pt]")
    columns = "@{}l" + "c" * len(header) + "@{}"
    table = layout.latex_float(columns, lines, _TITLE, caption, label="tab:fairbench")
    needs = r"Needs \usepackage{booktabs}, and graphicx to shrink a wide table."
    return f"% {_TITLE}, from fairbench. {needs}\n{table}\n"
