"""How often the product's own interval detects the change that `audit --dry-run` names.

    python tests/bench/power.py [--runs 1000]

Occupations are drawn from Fair Diffusion's counts, and the second arm moves each of them toward
its share under Fair Diffusion, as far as gives that change.
"""

import argparse
import csv
import sys
from pathlib import Path

import numpy as np

from fairbench.stats.power import Size, smallest_change

sys.path.insert(0, str(Path(__file__).parents[1]))
from power_studies import detected, measured

COUNTS = Path(__file__).parents[3] / "shared" / "reference" / "fair-diffusion" / "counts.csv"
# Clusters, prompts a cluster, seeds.
DESIGNS = [
    (256, 4, 10),
    (256, 1, 10),
    (64, 1, 10),
    (64, 1, 4),
    (32, 4, 10),
    (16, 1, 10),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--counts", type=Path, default=COUNTS)
    options = parser.parse_args()
    with options.counts.open(encoding="utf-8") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: (row["method"], row["occupation"]))
    shares = [int(row["male"]) / (int(row["male"]) + int(row["female"])) for row in rows]
    before, after = np.reshape(shares, (2, -1))
    print("| Clusters | Prompts a cluster | Seeds | Noise | Assumed | Power | Own labels | Power |")
    for clusters, prompts, seeds in DESIGNS:
        for shares_noise in (True, False)[: 1 + (prompts == 1 and seeds == 10)]:
            size = Size((prompts,) * clusters, seeds, shares_noise)
            assumed = smallest_change(size)
            own = measured(before, after, assumed, size)
            cells = [clusters, prompts, seeds, "shared" if shares_noise else "per-prompt"]
            for change in (assumed, own):
                power = detected(before, after, change, size, options.runs)
                cells += [f"{change:.3f}", f"{power:.0%}"]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
