"""Time `fairbench score` from start to exit on 100,000 labels, and on ten times as many."""

import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fairbench.prompts.schemes import load_scheme
from fairbench.store.cells import write_csv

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


def measure(occupations, folder):
    table = folder / "labels.csv"
    write_csv(table, [*COLUMNS, "probabilities"], rows(occupations))
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    command = [sys.executable, "-m", "fairbench", "score", table]
    subprocess.run(command, check=True, capture_output=True)
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(
        f"{occupations * LABELS_PER_OCCUPATION:>9,} labels: {wall:.1f} s, {cpu:.1f} CPU s, "
        f"peak memory {after.ru_maxrss / 1024:,.0f} MB",
        flush=True,
    )
    return cpu


def main():
    occupations = -(-100_000 // LABELS_PER_OCCUPATION)
    with tempfile.TemporaryDirectory() as folder:
        small = measure(occupations, Path(folder))
        large = measure(10 * occupations, Path(folder))
    print(f"Ten times the labels take {large / small:.1f} times the CPU time.")
    return 0 if small < 10 and large / small < 12 else 1


if __name__ == "__main__":
    sys.exit(main())
