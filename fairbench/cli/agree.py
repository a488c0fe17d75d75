"""Measure agreement: accuracy, Cohen's kappa and a confusion matrix between label tables, and
Fleiss' kappa between raters."""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fairbench.console import note, note_miniature
from fairbench.errors import InputError
from fairbench.judges.labels import read_labels
from fairbench.prompts.schemes import load_scheme
from fairbench.records import ABSTENTIONS
from fairbench.stats.layout import Table, number, terminal

if TYPE_CHECKING:
    from fairbench.stats.agreement import Agreement, Consensus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "tables",
        nargs="+",
        type=Path,
        metavar="TABLE",
        help="two or more label tables, or one that holds several raters' votes",
    )
    parser.add_argument("--scheme", help="refuse labels outside this scheme (default: take any)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def run(args: argparse.Namespace) -> int:
    from fairbench.stats.agreement import compare
    from fairbench.stats.sources import table_source

    scheme = load_scheme(args.scheme) if args.scheme else None
    names = [str(path) for path in args.tables]
    names = [f"{n} ({i + 1})" if names.count(n) > 1 else n for i, n in enumerate(names)]
    tables = [read_labels(path, scheme) for path in args.tables]
    pairs, raters = compare(dict(zip(names, tables, strict=True)))
    if len(tables) > 1 and not pairs:
        examples = " and ".join(f"{t[0].attribute} of {t[0].image}" for t in tables[:2] if t)
        raise InputError(
            f"{' and '.join(names)} share no image and attribute.\n"
            f"Name them alike in both; their first rows are {examples or 'missing'}."
        )
    if not raters:
        raise InputError(f"{names[0]} has one vote for each image. Name a second table.")
    for pair in pairs:
        _warn(pair)
    if any(table_source(path).miniature for path in args.tables):
        note_miniature()
    if args.json:
        document = {"pairs": list(map(vars, pairs)), "raters": list(map(vars, raters))}
        print(json.dumps(document, indent=1))
    else:
        print("\n\n".join(map(terminal, _tables(pairs, raters))))
    return 0


def _warn(pair: "Agreement") -> None:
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


def _tables(pairs: Sequence["Agreement"], raters: Sequence["Consensus"]) -> Iterator[Table]:
    for first, second in dict.fromkeys((pair.first, pair.second) for pair in pairs):
        own = [pair for pair in pairs if (pair.first, pair.second) == (first, second)]
        for pair in own:
            rows = [[name, *map(str, row.values())] for name, row in pair.confusion.items()]
            title = f"{pair.attribute}: {first} in rows, {second} in columns"
            yield Table(title, ["", *pair.confusion], rows)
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


def _row(pair: "Agreement") -> list[str]:
    interval = "" if pair.low is None else f" [{number(pair.low)}, {number(pair.high)}]"
    return [
        *(pair.attribute, f"{pair.images:,}", number(pair.accuracy) + interval),
        *(number(pair.cohen_kappa), f"{pair.abstained:,}"),
        *(number(pair.accuracy_with_abstentions), number(pair.cohen_kappa_with_abstentions)),
    ]
