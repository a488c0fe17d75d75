"""Numbers as text, and tables for a terminal, Markdown or LaTeX, with names escaped in each."""

import re
import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from fairbench.console import printable
from fairbench.records import Estimate
from fairbench.stats.intervals import Interval

NOTHING = "n/a"
DECIMALS = ".3f"
SCREEN = 100
_WRAP = 70
_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\N{DAGGER}": r"$\dagger$",
    "\N{DOUBLE DAGGER}": r"$\ddagger$",
    "\N{SECTION SIGN}": r"$\mathsection$",
}
_PAGE_ROWS = 32
_LONG_CAPTION = 500
# LaTeX first sets a caption on one line, and has no length over 16,384 pt.
_LONGEST_CAPTION = 2500
_FIT = (
    r"\ifdim\wd0>\linewidth\ifdefined\resizebox\setbox0=\hbox{\resizebox{\linewidth}{!}{\box0}}"
    r"\fi\fi\leavevmode\box0"
)
# The default font encoding lacks a few European letters, and the ogonek accent, \k.
_FROM_T1 = (
    r"\def\TextSymbolUnavailable#1"
    r"{\ifx#1\k\expandafter\UseTextAccent\else\expandafter\UseTextSymbol\fi{T1}#1}"
)


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def number(value: float | None, *, signed: bool = False, style: str = DECIMALS) -> str:
    """A number in a format such as ".3g" or ".2%", or n/a."""
    if value is None:
        return NOTHING
    if style.endswith("f"):
        value = float(format(value, style)) + 0.0  # Adding zero turns -0.0 into 0.0.
    return format(value, f"+{style}" if signed else style)


def with_interval(row: Estimate | Interval, *, signed: bool = False, style: str = DECIMALS) -> str:
    """The text `value [low, high]`, or the value alone where there is no interval."""
    value, low, high = (
        number(end, signed=signed, style=style) for end in (row.value, row.low, row.high)
    )
    return value if row.low is None else f"{value} [{low}, {high}]"


def terminal(table: Table, *, is_brief: bool = False) -> str:
    """A table as aligned text. Unless it `is_brief`, it has a rule, and its last column wraps."""
    rows = [[_one_line(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(_width(row[i]) for row in rows) for i in range(len(table.header) - 1)]
    if not is_brief:
        rows.insert(1, ["-" * n for n in (*widths, min(_WRAP, max(len(row[-1]) for row in rows)))])
    lines = [_one_line(table.title)]
    for row in rows:
        start = "".join(c + " " * (w + 2 - _width(c)) for c, w in zip(row, widths, strict=False))
        parts = row[-1:] if is_brief else textwrap.wrap(row[-1], _WRAP, break_on_hyphens=False)
        for part in parts or [""]:
            lines.append((start + part).rstrip())
            start = " " * _width(start)
    return "\n".join(lines)


def markdown(table: Table) -> str:
    rows = [[markdown_text(cell) for cell in row] for row in (table.header, *table.rows)]
    rows.insert(1, ["---"] * len(table.header))
    body = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"### {markdown_text(table.title)}\n\n{body}"


def markdown_text(text: str) -> str:
    # An underscore inside a word, and a bracket with no link after it, mean nothing in Markdown.
    return re.sub(
        r"[\\`*|<>&~$#]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(text)
    )


def latex(table: Table, footnote: str) -> str:
    """A booktabs table. It travels alone into a paper, so its caption carries the footnote."""
    wide = max((len(row[-1]) for row in table.rows), default=0) > _WRAP
    columns = "l" * (len(table.header) - 1) + (r"p{0.6\linewidth}" if wide else "l")
    header, *rows = (latex_row(list(map(latex_text, row))) for row in (table.header, *table.rows))
    # A float cannot break across pages, and LaTeX holds back only so many of them.
    return "\n\\clearpage\n".join(
        latex_float(
            columns,
            [header, r"\midrule", *rows[start : start + _PAGE_ROWS]],
            f"{table.title}, continued" if start else table.title,
            "" if start else footnote,
        )
        for start in range(0, len(rows) or 1, _PAGE_ROWS)
    )


def latex_row(cells: Sequence[str]) -> str:
    # The braces keep a leading [ or * from being read as part of the \\ before it.
    guard = "{}" if cells[0].startswith(("[", "*")) else ""
    return guard + " & ".join(cells) + r" \\"


def latex_float(
    columns: str, lines: Sequence[str], title: str, footnote: str, *, label: str = ""
) -> str:
    """A table around `lines` of LaTeX. It shrinks to the line's width if graphicx is loaded."""
    caption, below = f"{title}. {footnote}".strip(), []
    if len(caption) > _LONGEST_CAPTION:
        caption, below = (
            f"{title}.",
            [rf"\par\smallskip\raggedright\scriptsize {latex_text(footnote)}"],
        )
    size = r"\footnotesize " * (len(caption) > _LONG_CAPTION)
    parts = [
        rf"\caption{{{size}{latex_text(caption)}}}" + (rf"\label{{{label}}}" if label else ""),
        r"\medskip\setlength{\tabcolsep}{3pt}\setbox0=\hbox{%",
        *(rf"\begin{{tabular}}{{{columns}}}", r"\toprule", *lines),
        *(r"\bottomrule", r"\end{tabular}}", _FIT, *below),
    ]
    start = [r"\begin{table}", r"\centering\small", *_fallbacks("".join(parts))]
    return "\n".join([*start, *parts, r"\end{table}"])


def _fallbacks(text: str) -> list[str]:
    """Lines that keep pdflatex going at a letter that its fonts lack. Other engines ignore them."""
    foreign = sorted(character for character in set(text) if not character.isascii())
    return ([_FROM_T1] if foreign else []) + [
        rf"\expandafter\providecommand\csname u8:\detokenize{{{c}}}\endcsname{{[U+{ord(c):04X}]}}"
        for c in foreign
    ]


def latex_text(text: str) -> str:
    composed = unicodedata.normalize("NFC", _one_line(text))
    escaped = "".join(_LATEX.get(character, character) for character in composed)
    # Two hyphens would be set as a dash.
    return re.sub(r"(?<!\w)-(?=\d\.\d)", "$-$", re.sub("-(?=-)", "-{}", escaped))


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    return len(text) + wide - sum(map(bool, map(unicodedata.combining, text)))
