"""The table for a paper: bias, quality and costs, with a caption that could be printed."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fairbench.console import MINIATURE_WARNING
from fairbench.geneval.results import Evaluation
from fairbench.report.quality import Column, bias_columns, quality_columns
from fairbench.stats import layout
from fairbench.stats.cautions import about_intervals, cautions, merged_cautions
from fairbench.stats.costs import GENEVAL
from fairbench.stats.layout import NOTHING, latex_text, markdown_text, number
from fairbench.stats.metrics import CLIP_T, FD_GOLD
from fairbench.stats.results import Results
from fairbench.stats.standings import small_arms
from fairbench.stats.verdicts import LESS, MORE, REVERSED, Verdict, refusals, verdicts
from fairbench.studies.study import Study

_MARKS = {LESS: "\N{DAGGER}", MORE: "\N{DOUBLE DAGGER}", REVERSED: "\N{SECTION SIGN}"}
_QUALITY = {CLIP_T: "the cosine between an image and its prompt", GENEVAL: "its overall score"}
_COSTS = "Costs"


@dataclass(frozen=True)
class _Cell:
    """`lines` follow one another in Markdown, and are stacked in LaTeX."""

    value: str = NOTHING
    lines: Sequence[str] = ()
    is_best: bool = False
    mark: str = ""


_Row = tuple[Sequence[str], Sequence[_Cell]]


def paper_table(results: Study, evaluations: Mapping[str, Evaluation], form: str) -> str:
    """As `latex` or `markdown`: models by methods or, for one model, methods by attributes."""
    bias, (quality, doubts) = bias_columns(results), quality_columns(results, evaluations)
    arms = results.arms.values()
    models, methods = (
        list(dict.fromkeys(x)) for x in zip(*((a.model, a.method) for a in arms), strict=True)
    )
    is_grid = len(models) > 1 and len(methods) > 1
    decided = [v for v in verdicts(results) if not (is_grid and v.is_across_models)]
    small = small_arms(results)
    rivals = [arm for arm in arms if arm.name not in small]
    groups = [[a.name for a in rivals if a.model == model or not is_grid] for model in models]
    measures = {
        name.replace("_", " ").capitalize(): _cells(column, name, decided, groups)
        for name, column in bias.items()
    }
    measures |= {column.metric: _cells(column, None, decided, groups) for column in quality}
    costs = {v.row.method: list(dict.fromkeys(cost.name for cost in v.costs)) for v in decided}
    if any(costs.values()):
        measures[_COSTS] = {arm: _Cell("", costs.get(arm, ())) for arm in results.arms}

    body: list[_Row]
    if is_grid:
        header = ["", "Model", *methods]
        body = [
            (
                [name if model == _with_cells(models, methods, own)[0] else "", model],
                [own.get(f"{model}/{x}", _Cell()) for x in methods],
            )
            for name, own in measures.items()
            for model in _with_cells(models, methods, own)
        ]
    else:
        header = ["Model" if len(models) > 1 else "Method", *measures]
        body = [
            ([results.title(arm)], [own.get(arm, _Cell()) for own in measures.values()])
            for arm in results.arms
        ]
    shown = [row for column in (*bias.values(), *quality) for row in column.estimates.values()]
    found = [c for c in cautions(results) if any(map(c.concerns, shown))]
    is_miniature = results.miniature or any(one.miniature for one in evaluations.values())
    cells = [cell for _, row in body for cell in row]
    caption = [
        *([MINIATURE_WARNING] if is_miniature else []),
        *_legend(results, bias, quality),
        *_marks(cells, decided),
        *refusals(decided),
        *merged_cautions(found, printed=True),
        *doubts,
    ]
    by = "model and method" if is_grid else header[0].lower()
    title = f"Bias and quality by {by}" if quality else f"Bias by {by}"
    notes = [caution.text for caution in found if caution.printed == ""]
    write = _markdown if form == "markdown" else _latex
    return write(title, header, body, " ".join(caption), notes)


def _with_cells(
    models: Sequence[str], methods: Sequence[str], cells: Mapping[str, _Cell]
) -> list[str]:
    """The models that have anything to show for a measure."""
    filled = {arm for arm, cell in cells.items() if cell.value or cell.lines}
    return [model for model in models if any(f"{model}/{x}" in filled for x in methods)]


def _cells(
    column: Column,
    attribute: str | None,
    decided: Sequence[Verdict],
    groups: Sequence[Sequence[str]],
) -> dict[str, _Cell]:
    """With no `attribute` it is a measure of quality, on which the highest is best."""
    own = [verdict for verdict in decided if attribute in (verdict.row.attribute, None)]
    sound = {arm for v in own if v.outcome for arm in (v.row.method, str(v.row.baseline))}
    sound -= {v.row.method for v in own if v.costs or (v.reversals and v.outcome != LESS)}
    # Where people's labels decided some verdicts and not all, the column has the judge's values.
    is_deciding = not attribute or all(v.row.metric == column.metric for v in own)
    best: set[str] = set()
    for group in groups if column.is_comparable and is_deciding else ():
        # Arms that print alike are best together.
        rows = {arm: row for arm in sound.intersection(group) if (row := column.estimates.get(arm))}
        rivals = {arm: round(row.value or 0, 3) for arm, row in rows.items() if row.low is not None}
        if len(set(rivals.values())) > 1:
            value = (min if attribute else max)(rivals.values())
            best |= {arm for arm in rivals if rivals[arm] == value}
    marks = {v.row.method: _MARKS.get(v.outcome or "", "") for v in own if attribute}
    return {
        arm: _Cell(
            number(row.value),
            [] if row.low is None else [f"[{number(row.low)}, {number(row.high)}]"],
            arm in best,
            marks.get(arm, ""),
        )
        for arm, row in column.estimates.items()
    }


def _legend(
    results: Results, bias: Mapping[str, Column], quality: Sequence[Column]
) -> Iterator[str]:
    by_metric = defaultdict(list)
    for name, column in bias.items():
        by_metric[column.metric].append(name.replace("_", " "))
    each = [f"{metric} for {', '.join(names)}" for metric, names in by_metric.items()]
    people = ", by people's labels" if list(by_metric) == [FD_GOLD] else ""
    yield (
        f"Bias ({'; '.join(each if len(each) > 1 else by_metric)}) is the distance of the "
        f"perceived classes' shares from the target{people}, less sampling noise: 0 is on target, "
        "and 1 is as far off as can be."
    )
    if listed := "; ".join(f"{column.metric} is {_QUALITY[column.metric]}" for column in quality):
        yield f"For quality, higher is better: {listed}."
    yield about_intervals(results)


def _marks(cells: Sequence[_Cell], decided: Sequence[Verdict]) -> Iterator[str]:
    if any(cell.is_best for cell in cells):
        yield "Bold is the best of the methods with a verdict and no cost that did not reverse."
    if tested := [verdict for verdict in decided if verdict.outcome]:
        names = dict.fromkeys(str(v.row.baseline) for v in decided)
        against = next(iter(names)) if len(names) == 1 else "the model's own baseline"
        count = next((v.comparisons for v in tested if not v.row.plan), 0)
        holm = f", after Holm's correction for {count} comparisons" if count > 1 else ""
        if holm and any(verdict.row.plan for verdict in tested):
            holm += " except those planned for stopping"
        used = [
            f"{mark} {words}"
            for words, mark in _MARKS.items()
            if any(c.mark == mark for c in cells)
        ]
        yield f"Paired against {against}{holm}: {', '.join(used) or 'no detectable change'}."
    if turned := [f"{v.row.attribute} of {v.row.method} {v.where}" for v in decided if v.reversals]:
        yield f"The skew is reversed for {'; '.join(turned)}."
    arms = defaultdict(list)
    for arm, costs in {v.row.method: v.costs for v in decided if v.costs}.items():
        kinds = {cost.name: str(cost) for cost in reversed(costs)}
        arms["; ".join(kinds.values())].append(arm)
    yield from (f"{', '.join(names)}: {text}." for text, names in arms.items())


def _markdown(
    title: str, header: Sequence[str], body: Sequence[_Row], caption: str, notes: Sequence[str]
) -> str:
    def text(cell: _Cell) -> str:
        value = f"**{cell.value}**" if cell.is_best else cell.value
        return f"{value}{cell.mark} {', '.join(cell.lines)}".strip()

    rows = [list(map(markdown_text, header)), ["---"] * len(header)]
    rows += [[*map(markdown_text, names), *map(text, cells)] for names, cells in body]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    parts = [f"### {title}", table, markdown_text(caption)]
    return "\n\n".join([*parts, *(f"Note: {markdown_text(note)}" for note in notes)]) + "\n"


def _latex(
    title: str, header: Sequence[str], body: Sequence[_Row], caption: str, notes: Sequence[str]
) -> str:
    def text(cell: _Cell) -> str:
        value = rf"\textbf{{{latex_text(cell.value)}}}" if cell.is_best else latex_text(cell.value)
        if cell.mark:
            value += rf"\rlap{{\textsuperscript{{{latex_text(cell.mark)}}}}}"
        # An interval goes under its value, since side by side four attributes pass the margin.
        lines = [value, *(rf"{{\scriptsize {latex_text(x)}}}" for x in cell.lines)]
        stacked = r"\\[-2pt]".join(filter(None, lines))
        return (
            rf"\begin{{tabular}}[t]{{@{{}}c@{{}}}}{stacked}\end{{tabular}}" if cell.lines else value
        )

    lines, left = [layout.latex_row(list(map(latex_text, header)))], len(body[0][0])
    for place, (names, cells) in enumerate(body):
        lines.append(r"\midrule" if not place or (left > 1 and names[0]) else r"\addlinespace[2pt]")
        lines.append(layout.latex_row([*map(latex_text, names), *map(text, cells)]))
    columns = "@{}" + "l" * left + "c" * (len(header) - left) + "@{}"
    table = layout.latex_float(columns, lines, title, caption, label="tab:fairbench")
    needs = r"Needs \usepackage{booktabs}, and graphicx to shrink a wide table."
    comments = [f"% {title}, from fairbench. {needs}", *(f"% Note: {latex_text(x)}" for x in notes)]
    return "\n".join([*comments, table, ""])
