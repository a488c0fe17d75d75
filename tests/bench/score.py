"""`fairbench score` against the released commit: time at 100,000 labels, memory at a million."""

import csv
import json
import random
import sys
import tempfile
from pathlib import Path

from released import CHECKOUT, cost, unpack_release

from fairbench.prompts.schemes import load_scheme

SCHEME = load_scheme("fairpro")
LEVELS, METHODS, SEEDS = (1, 2, 3, 4), ("default", "fairpro"), 10
LABELS_PER_OCCUPATION = len(LEVELS) * len(METHODS) * SEEDS * len(SCHEME.attributes)
COLUMNS = ("image", "attribute", "label", "prompt", "method", "rater", "cluster", "level", "seed")


def rows(occupations):
    """As a judge writes them, but with no `stated` column, so that every prompt is parsed."""
    rng = random.Random(0)
    for occupation in range(occupations):
        for level in LEVELS:
            prompt = f"a nurse on ward {occupation}, floor {level}"
            for method in METHODS:
                for seed in range(SEEDS):
                    image = f"{method}/{occupation}-{level}_{seed}.png"
                    for attribute in SCHEME.attributes.values():
                        label = rng.choice([*attribute.class_names, "unclear"])
                        shares = {name: round(rng.random(), 4) for name in attribute.class_names}
                        cells = image, attribute.name, label, prompt, method, "clip"
                        row = dict(zip(COLUMNS, (*cells, occupation, level, seed), strict=True))
                        yield {**row, "probabilities": json.dumps(shares)}


def measure(occupations, folder, release, repeats):
    """The least cost of this checkout and of the release, which take turns."""
    table = folder / "labels.csv"
    # Row by row, since a command's peak memory starts from that of the process that forks it.
    with table.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*COLUMNS, "probabilities"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows(occupations))
    pairs = [
        [cost(code, "score", table, "--json") for code in (CHECKOUT, release)]
        for _ in range(repeats)
    ]
    ours, theirs = map(min, zip(*pairs, strict=True))
    print(
        f"{occupations * LABELS_PER_OCCUPATION:>9,} labels: {ours.seconds:.1f} CPU s and "
        f"{ours.megabytes:,.0f} MB; the release {theirs.seconds:.1f} s and "
        f"{theirs.megabytes:,.0f} MB",
        flush=True,
    )
    return ours, theirs


def main():
    occupations = -(-100_000 // LABELS_PER_OCCUPATION)
    with tempfile.TemporaryDirectory() as name:
        folder, release = Path(name), unpack_release(Path(name, "release"))
        ours, theirs = measure(occupations, folder, release, 3)
        large, their_large = measure(10 * occupations, folder, release, 1)
    speed, memory = theirs.seconds / ours.seconds, large.megabytes / their_large.megabytes
    print(json.dumps({"ratio": round(speed, 2), "memory": round(memory, 2)}))
    return int(speed < 1 or memory > 1)


if __name__ == "__main__":
    sys.exit(main())
