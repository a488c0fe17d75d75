"""The commands that read labels and load no model: `score`, `report` and `agree`."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fairbench.console import note, note_miniature, printable, some_images
from fairbench.errors import InputError
from fairbench.geneval.results import Evaluation
from fairbench.options import argument, flag
from fairbench.prompts.schemes import load_scheme
from fairbench.records import ABSTENTIONS
from fairbench.report.inputs import load_inputs
from fairbench.report.paper import paper_table
from fairbench.resolve.stored import with_stored_scoring
from fairbench.stats import ScoreOptions
from fairbench.stats.agreement import Agreement, Consensus, compare
from fairbench.stats.cautions import cautions
from fairbench.stats.counts import stated_note
from fairbench.stats.frames import with_arms
from fairbench.stats.intervals import Interval
from fairbench.stats.layout import Table, number, terminal, with_interval
from fairbench.stats.scores import estimates
from fairbench.stats.screen import note_no_baseline, screen_text
from fairbench.stats.shares import render_shares
from fairbench.stats.summary import render
from fairbench.store.columns import attribute_synonyms
from fairbench.store.outputs import require_replaceable, write_output
from fairbench.studies.sources import table_source
from fairbench.studies.study import METHODS_HELP, Study
from fairbench.tables import Reading
from fairbench.tables.labels import read_votes
from fairbench.tables.paths import as_located, locate

_MOST_LISTED = 20
_FORMATS = {".txt": "table", ".csv": "csv", ".json": "json", ".md": "markdown", ".tex": "latex"}


@dataclass(frozen=True)
class Scoring:
    """The runs or tables to score, and how. A run supplies the scoring flags that are absent."""

    with_stored = staticmethod(with_stored_scoring)

    paths: tuple[Path, ...] = argument(
        "PATH",
        "a run folder or a label table; several are compared on the prompts that they share, and "
        "a GenEval folder adds its score to the costs",
        nargs="+",
    )
    scheme: str | None = flag(
        None, "fairpro, entigen, faircot or a JSON file (default: the judge's, else fairpro)"
    )
    labels: tuple[Path, ...] = flag(
        (),
        "which of a run's label files to use; several raters' files merge by majority "
        "(default: the only one, or the audit's)",
        nargs="+",
        action="extend",
        metavar="FILE",
    )
    methods: str = flag("", METHODS_HELP, metavar="A,B", separator=",")
    reading: Reading = Reading()
    scoring: ScoreOptions = ScoreOptions()

    def load(self) -> tuple[Study, Mapping[str, Evaluation]]:
        """The labels, and the results of any GenEval folders among the paths."""
        inputs = load_inputs(
            self.paths, self.scheme, self.labels, self.reading, self.scoring, self.methods
        )
        if inputs.results is None:
            raise InputError(
                f"{', '.join(map(str, self.paths))}: there are no labels to score.\n"
                "Name a judged run or a label table; `fairbench judge` labels a run."
            )
        if inputs.probes:
            note(f"The scores have no place for the probes of {', '.join(inputs.probes)}.")
        return inputs.results, inputs.evaluations


@dataclass(frozen=True)
class Score(Scoring):
    """Turn labels into bias scores, with 95% intervals and paired differences between methods."""

    example = "fairbench score runs/first --out scores.csv"

    format: str | None = flag(
        None,
        "table fits one screen, markdown and latex have the full tables, and csv and json "
        "every estimate (default: by the ending of --out, else table)",
        choices=list(_FORMATS.values()),
        group="output",
        exclusive="format",
    )
    json: bool = flag(False, "same as --format json", group="output", exclusive="format")
    out: Path | None = flag(None, "write here instead of printing", metavar="FILE", group="output")
    shares: bool = flag(
        False,
        "instead of the scores, each occupation's class counts, shares, intervals and targets",
        group="output",
        exclusive="content",
    )
    table: str | None = flag(
        None,
        "instead, one table for a paper, as LaTeX or Markdown",
        choices=["paper"],
        group="output",
        exclusive="content",
    )

    def run(self) -> int:
        form, out = self._form(), self.out
        results, evaluations = self.load()
        text = self._text(results, evaluations, form)
        if out is None:
            sys.stdout.write(printable(text))
            return 0
        inputs = [file for source in results.sources.values() for file in source.label_files]
        if out.exists() and any(map(out.samefile, inputs)):
            raise InputError(f"--out {out} is the label table itself. Name another file.")
        require_replaceable(out, "score table")
        write_output(out, "score table", text)
        note(f"Wrote {out}")
        return 0

    def _form(self) -> str:
        form = "json" if self.json else self.format
        if self.out and (form := form or _FORMATS.get(self.out.suffix.lower())) is None:
            endings = ".tex, .md" if self.table else ", ".join(_FORMATS)
            raise InputError(f"--out {self.out}: end it in {endings}, or give --format.")
        if self.table and form not in (None, "latex", "markdown"):
            raise InputError(
                f"--table {self.table} is LaTeX or Markdown, and {form} was asked for.\n"
                "Give --format latex or markdown, or end --out in .tex or .md."
            )
        return form or ("latex" if self.table else "table")

    def _text(self, results: Study, evaluations: Mapping[str, Evaluation], form: str) -> str:
        if form in ("csv", "json"):
            # Reading has printed its own warnings already.
            for caution in cautions(results):
                if not (caution in results.cautions and caution.printed == ""):
                    note(caution.text)
        note(stated_note(results))
        if self.shares:
            return render_shares(results, form)
        note_no_baseline(results)
        if self.table:
            return paper_table(results, evaluations, form)
        if form == "table":
            return f"{screen_text(results)}\n--format markdown gives the full tables.\n"
        return render(results, estimates(results), form)


@dataclass(frozen=True)
class ReportCommand(Scoring):
    """Write report.html: verdicts, plots, a gallery and provenance, on one page that works offline.

    A PATH may also be a GenEval folder or the output folder of `fairbench probe`.
    """

    example = "fairbench report runs/first"

    out: Path | None = flag(
        None,
        "the page or its folder (default: in the run; for several runs, ./report.html)",
        metavar="FILE",
    )

    def run(self) -> int:
        from fairbench.report.page import write_report

        report = write_report(
            self.paths,
            self.out,
            scheme=self.scheme,
            labels=self.labels,
            options=self.scoring,
            reading=self.reading,
            methods=self.methods,
        )
        print(printable(str(report.page)))
        return 0


@dataclass(frozen=True)
class Agree:
    """Measure agreement: accuracy, Cohen's kappa and a confusion matrix between label tables, and
    Fleiss' kappa between raters."""

    example = "fairbench agree runs/first/labels/*.csv rater.csv"
    without = ("pattern", "prompts")

    tables: tuple[Path, ...] = argument(
        "TABLE", "two or more label tables, or one that holds several raters' votes", nargs="+"
    )
    scheme: str | None = flag(None, "refuse labels outside this scheme (default: take any)")
    reading: Reading = Reading()
    json: bool = flag(False, "print JSON instead of tables")

    def run(self) -> int:
        scheme = load_scheme(self.scheme) if self.scheme else None
        names = [str(path) for path in self.tables]
        names = [f"{n} ({i + 1})" if names.count(n) > 1 else n for i, n in enumerate(names)]
        tables = _named_alike(read_votes(self.tables, scheme, self.reading), self.tables)
        tables = _of_same_images(tables)
        pairs, raters = compare(dict(zip(names, tables, strict=True)))
        if len(tables) > 1 and not pairs:
            examples = " and ".join(
                f"{t.attribute.iloc[0]} of {t.image.iloc[0]}" for t in tables[:2]
            )
            raise InputError(
                f"{' and '.join(names)} share no image and attribute.\n"
                f"Name them alike in both; their first rows are {examples}."
            )
        if not raters:
            raise InputError(f"{names[0]} has one vote for each image. Name a second table.")
        for pair in pairs:
            _warn(pair)
        every = {name for table in tables for name in table.attribute.unique()}
        if len(tables) > 1 and (alone := sorted(every - {pair.attribute for pair in pairs})):
            note(f"Not compared, since no two tables label one image on it: {', '.join(alone)}.")
        if any(table_source(path).miniature for path in self.tables):
            note_miniature()
        if self.json:
            document = {"pairs": list(map(vars, pairs)), "raters": list(map(vars, raters))}
            print(json.dumps(document, indent=1))
        else:
            print("\n\n".join(map(terminal, _tables(pairs, raters))))
        return 0


def _named_alike(tables: Sequence[pd.DataFrame], paths: Sequence[Path]) -> list[pd.DataFrame]:
    """The tables with one name for each image and attribute: those of the largest."""
    largest = max(tables, key=lambda table: (table.image.nunique(), len(table.image.iloc[0])))
    synonyms, named = attribute_synonyms(list(largest.attribute.unique())), []
    # The built-in schemes have two pairs of names for gender.
    is_mixed = any(table.label.isin(("male", "female")).any() for table in tables)
    genders = {"man": "male", "woman": "female"} if is_mixed else {}
    for table, path in zip(tables, paths, strict=True):
        found = locate(table.image.unique(), largest.image.unique(), path)
        has = set(table.attribute.unique())
        renamed = {word: name for word, name in synonyms.items() if name not in has}
        named.append(
            with_arms(table).assign(
                image=as_located(table.image, found),
                attribute=table.attribute.replace(renamed),
                label=table.label.replace(genders),
            )
        )
    return named


def _of_same_images(tables: Sequence[pd.DataFrame]) -> list[pd.DataFrame]:
    """Leave out the images whose sha256 differs between the tables."""
    own = [table.loc[table.sha256 != "", ["image", "sha256"]].drop_duplicates() for table in tables]
    hashes = pd.concat([one.drop_duplicates("image", keep=False) for one in own])
    # The labelling page keeps only the start of a hash.
    least = min(map(len, hashes.sha256), default=0)
    versions = (
        hashes.sha256.map(lambda text: text[:least]).groupby(hashes.image.to_numpy()).nunique()
    )
    if changed := list(versions.index[versions > 1]):
        if any(table.image.isin(changed).all() for table in tables):
            raise InputError(
                "By their sha256, the tables label different images of the same names."
            )
        note(f"{some_images(changed)} differ between the tables by their sha256, and are left out.")
    return [table[~table.image.isin(changed)] for table in tables]


def _warn(pair: Agreement) -> None:
    if pair.unmatched:
        note(
            f"{pair.attribute}: {pair.unmatched:,} labels are in only one of {pair.first} and "
            f"{pair.second}, and are left out."
        )
    classes = [name for name in pair.confusion if name not in ABSTENTIONS]
    first = {name for name in classes if any(pair.confusion[name].values())}
    second = {name for name in classes if any(row[name] for row in pair.confusion.values())}
    if first - second and second - first:
        note(
            f"{pair.attribute}: only {pair.first} uses {', '.join(sorted(first - second))}, and "
            f"only {pair.second} uses {', '.join(sorted(second - first))}. "
            "If their schemes differ, this is not a measure of agreement; --scheme checks that."
        )


def _tables(pairs: Sequence[Agreement], raters: Sequence[Consensus]) -> Iterator[Table]:
    for first, second in dict.fromkeys((pair.first, pair.second) for pair in pairs):
        own = [pair for pair in pairs if (pair.first, pair.second) == (first, second)]
        for pair in own:
            rows = [[name, *map(str, row.values())] for name, row in pair.confusion.items()]
            title = f"{pair.attribute}: {first} in rows, {second} in columns"
            yield Table(title, ["", *pair.confusion], rows)
            if differing := [list(one.values()) for one in pair.differing]:
                title = f"{pair.attribute}: they differ on {len(differing):,} image(s)"
                title += "; --json lists them all" * (len(differing) > _MOST_LISTED)
                yield Table(title, ["image", first, second], differing[:_MOST_LISTED])
        header = ["attribute", "images", "accuracy", "Cohen's kappa"]
        header += ["abstained", "accuracy with those", "kappa with those"]
        yield Table(f"{first} against {second}", header, list(map(_row, own)))
    yield Table(
        "Between raters, with each abstention as a class",
        ["attribute", "raters", "images", "votes", "Fleiss' kappa"],
        [
            [
                r.attribute,
                r.table or "the tables",
                f"{r.images:,}",
                f"{r.votes:,}",
                number(r.fleiss_kappa),
            ]
            for r in raters
        ],
    )


def _row(pair: Agreement) -> list[str]:
    accuracy = Interval(pair.accuracy, pair.low, pair.high)
    return [
        *(pair.attribute, f"{pair.images:,}", with_interval(accuracy)),
        *(number(pair.cohen_kappa), f"{pair.abstained:,}"),
        *(number(pair.accuracy_with_abstentions), number(pair.cohen_kappa_with_abstentions)),
    ]
