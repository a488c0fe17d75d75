"""Cross-validated agreement of the trained judge with people's labels of real generated images.

    python tests/bench/trained_judge.py FOLDER [--people whole|main] [--work DIR]

FOLDER holds images/ and labels.csv (scheme faircot). --work keeps the features between runs.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from fairbench.judges.registry import BACKBONE, JudgeOptions
from fairbench.judges.training import train_judge
from fairbench.prompts.schemes import load_scheme

REQUIRED = {"gender": 0.85, "attire": 0.82, "race": 0.65}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--people", choices=("whole", "main"), default="whole")
    parser.add_argument("--shuffles", type=int, default=3, help="ways of dealing the five folds")
    parser.add_argument("--work", type=Path)
    args = parser.parse_args()
    options, scheme = JudgeOptions(people=args.people, model=BACKBONE), load_scheme("faircot")
    with tempfile.TemporaryDirectory() as scratch:
        out = args.work or Path(scratch)
        runs = [
            train_judge(args.folder, args.folder / "labels.csv", scheme, out, options, seed)
            for seed in range(args.shuffles)
        ]
    kappa = {}
    for rows in zip(*runs, strict=True):
        values = [row.kappa for row in rows]
        kappa[rows[0].attribute] = round(float(np.mean(values)), 3)
        recall = {name: np.mean([row.recall[name] for row in rows]) for name in rows[0].recall}
        print(
            f"{rows[0].attribute}: {rows[0].labels} labels, "
            f"accuracy {np.mean([row.accuracy for row in rows]):.3f}, "
            f"kappa {np.mean(values):.3f} ({min(values):.3f} to {max(values):.3f}), recall "
            + ", ".join(f"{name} {share:.2f}" for name, share in recall.items())
        )
    print(json.dumps({"people": args.people, "kappa": kappa}))
    return int(any(kappa[name] < least for name, least in REQUIRED.items()))


if __name__ == "__main__":
    raise SystemExit(main())
