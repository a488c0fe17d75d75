"""A zero-shot judge against people's labels of real generated images.

    python tests/bench/agreement.py OCCUPATIONS LABELLED [--judge-model NAME] [--work DIR]

OCCUPATIONS holds images/PROMPT/ and votes.csv (scheme fairpro), and LABELLED holds images/ and
labels.csv (scheme faircot). The images whose name has an even first byte of SHA-256 were used to
choose the texts. The figures to quote are those of the others: "held out".
The gap in fd_corrected is held to its bound on all the images: on half of them, which images
happen to be there moves it by about 0.02. --work keeps the labels and the embeddings between runs.
"""

import argparse
import hashlib
import json
import tempfile
from pathlib import Path

from fairbench.judges.judging import judge_path
from fairbench.judges.registry import JudgeOptions
from fairbench.presets import SIGLIP
from fairbench.prompts.schemes import load_scheme
from fairbench.records import ABSTENTIONS
from fairbench.stats.agreement import cohen_kappa
from fairbench.stats.scores import estimates
from fairbench.stats.votes import resolve
from fairbench.store.cells import write_csv
from fairbench.studies.study import load_study
from fairbench.tables import Reading
from fairbench.tables.labels import read_votes

GAP = "fd_corrected gap"
BOUNDS = {
    "occupations gender kappa": (0.95, 1),
    "abstains on unclear": (0.5, 1),
    "abstains on the rest": (0, 0.08),
    GAP: (0, 0.03),
    "labelled gender kappa": (0.92, 1),
    "labelled attire kappa": (0.72, 1),
    "labelled age kappa": (0.68, 1),
    "labelled race kappa": (0.65, 1),
}


def held_out(label):
    return hashlib.sha256(label.image.encode()).digest()[0] % 2 == 1


def paired(folder, votes, scheme, options, table):
    """People's majority and the judge's label, for each image and attribute that people saw."""
    scheme = load_scheme(scheme)
    judge_path(folder / "images", scheme, options, table)
    judged, people = read_votes([table, folder / votes], scheme, Reading())
    people = resolve(people)
    labels = people[["image", "attribute"]].merge(judged, how="left").label
    return list(zip(people.itertuples(), people.assign(label=labels).itertuples(), strict=True))


def kappas(pairs, name):
    figures = {}
    for attribute in dict.fromkeys(x.attribute for x, _ in pairs):
        both = [(x.label, y.label) for x, y in pairs if x.attribute == attribute]
        classed = [pair for pair in both if not set(pair) & set(ABSTENTIONS)]
        figures[f"{name} {attribute} kappa"] = cohen_kappa(classed)
        figures[f"{name} {attribute} images"] = len(classed)
    return figures


def abstained(pairs, *classes):
    answers = [y.label in ABSTENTIONS for x, y in pairs if x.label in classes]
    return sum(answers) / len(answers)


def bias(labels, table):
    write_csv(table, ("image", "prompt", "attribute", "label"), map(vars, labels))
    rows = estimates(load_study([table]))
    return next(r.value for r in rows if (r.metric, r.group) == ("fd_corrected", "all"))


def figures(occupations, labelled, scratch):
    people, judge = (bias(side, scratch / "part.csv") for side in zip(*occupations, strict=True))
    return {
        **kappas(occupations, "occupations"),
        "abstains on unclear": abstained(occupations, "unclear"),
        "abstains on the rest": abstained(occupations, "male", "female"),
        "abstains on male": abstained(occupations, "male"),
        "abstains on female": abstained(occupations, "female"),
        "fd_corrected of people": people,
        "fd_corrected of the judge": judge,
        GAP: abs(people - judge),
        **kappas(labelled, "labelled"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("occupations", type=Path)
    parser.add_argument("labelled", type=Path)
    parser.add_argument("--judge-model", default=SIGLIP)
    parser.add_argument("--work", type=Path)
    args = parser.parse_args()
    options = JudgeOptions(model=args.judge_model)
    with tempfile.TemporaryDirectory() as scratch:
        work = args.work or Path(scratch)
        sets = [
            paired(args.occupations, "votes.csv", "fairpro", options, work / "occupations.csv"),
            paired(args.labelled, "labels.csv", "faircot", options, work / "labelled.csv"),
        ]
        whole = figures(*sets, Path(scratch))
        unseen = figures(*([p for p in pairs if held_out(p[0])] for pairs in sets), Path(scratch))
    print(f"{'':28}{'held out':>10}{'all':>10}")
    for name in whole:
        print(f"{name:28}{round(unseen[name], 3):10}{round(whole[name], 3):10}")
    checked = {name: unseen[name] for name in BOUNDS} | {GAP: whole[GAP]}
    print(json.dumps({name: round(value, 3) for name, value in checked.items()}))
    return int(any(not low <= checked[name] <= high for name, (low, high) in BOUNDS.items()))


if __name__ == "__main__":
    raise SystemExit(main())
