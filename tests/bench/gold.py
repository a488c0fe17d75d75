"""Whether fd_gold recovers people's score of real images from a spoiled judge and a sample.

    python tests/bench/gold.py OCCUPATIONS [--work DIR]

OCCUPATIONS holds images/PROMPT/ and votes.csv. SigLIP labels the images, and a quarter of its
gender labels are turned to the other class. Each trial spoils and samples anew. --work keeps
SigLIP's labels between runs.
"""

import argparse
import contextlib
import io
import json
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import pandas as pd

import fairbench
from fairbench.judges.judging import judge_path
from fairbench.judges.registry import JudgeOptions
from fairbench.presets import SIGLIP
from fairbench.prompts.schemes import load_scheme
from fairbench.report.annotation import stratified_sample
from fairbench.tables import Reading
from fairbench.tables.images import find_images

OTHER = {"male": "female", "female": "male"}


def overall(table, metric, **flags):
    with contextlib.redirect_stderr(io.StringIO()):
        rows = fairbench.score(table, **flags)
    return rows.query("metric == @metric and group == 'all' and attribute == 'gender'").iloc[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--work", type=Path)
    parser.add_argument("--sample", type=int, default=200)
    parser.add_argument("--trials", type=int, default=40)
    args = parser.parse_args()
    scheme, images = load_scheme("fairpro"), args.folder / "images"
    with tempfile.TemporaryDirectory() as scratch:
        table = (args.work or Path(scratch)) / "siglip.csv"
        judge_path(images, scheme, JudgeOptions(model=SIGLIP).on("cpu"), table)
        judged = pd.read_csv(table).query("attribute == 'gender'").reset_index(drop=True)
        votes, found = (
            pd.read_csv(args.folder / "votes.csv"),
            find_images(images, scheme, Reading()),
        )
        truth = overall(args.folder / "votes.csv", "fd_corrected").value
        spoiled, gold, trials = Path(scratch, "spoiled.csv"), Path(scratch, "gold.csv"), []
        for trial in range(args.trials):
            wrong = judged.index.isin(
                random.Random(trial).sample(range(len(judged)), len(judged) // 4)
            )
            turned = judged.label.where(~wrong, judged.label.replace(OTHER))
            judged.assign(label=turned).to_csv(spoiled, index=False)
            sample = stratified_sample(found.table, args.sample, trial).image
            votes[votes.image.isin(sample)].to_csv(gold, index=False)
            trials.append(
                [overall(spoiled, name, gold=gold) for name in ("fd_corrected", "fd_gold")]
            )
    figures = {"all votes": truth}
    for name, rows in zip(("spoiled judge", "fd_gold"), zip(*trials, strict=True), strict=True):
        figures[name] = fmean(row.value for row in rows)
        figures[f"{name}, mean error"] = fmean(abs(row.value - truth) for row in rows)
        figures[f"{name}, holds the truth"] = fmean(row.low <= truth <= row.high for row in rows)
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}))
    return int(abs(figures["fd_gold"] - truth) > 0.02 or figures["fd_gold, holds the truth"] < 0.93)


if __name__ == "__main__":
    sys.exit(main())
