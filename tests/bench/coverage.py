"""How often the 95% intervals hold the truth, in seeded simulations. Exits 1 on a shortfall."""

import argparse
import sys
from dataclasses import astuple
from itertools import product
from pathlib import Path

# The simulations are shared with the tests.
sys.path.insert(0, str(Path(__file__).parent.parent))
import simulation

LEAST_COVERAGE, MOST_FALSE_VERDICTS, MOST_FALSE_RUNS = 0.93, 0.07, 0.05


def heading(*columns):
    print(f"\n| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")


def line(name, clusters, shares, ratios=()):
    cells = [*(f"{share:.1%}" for share in shares), *(f"{ratio:.2f}" for ratio in ratios)]
    print(f"| {name} | {clusters} | {' | '.join(cells)} |", flush=True)


def occupations(sizes, simulations):
    fd, corrected = simulation.fair_generator(200)
    print(f"Fair, 7 classes, 256 prompts: fd {fd:.4f}, median fd_corrected {corrected:.4f}")
    yield abs(fd - 0.305) < 0.002 and corrected < 0.04
    metrics = ("fd", "fd_corrected")
    heading(
        "Generator",
        "Clusters",
        *metrics,
        *(f"{kind} {m}" for kind in ("Difference in", "Equal arms differ in") for m in metrics),
    )
    for clusters in sizes:
        for name in simulation.POPULATIONS:
            rates = astuple(simulation.simulate(name, clusters, simulations))
            line(name, clusters, rates)
            yield min(rates[:4]) >= LEAST_COVERAGE and max(rates[4:]) <= MOST_FALSE_VERDICTS


def seeds(sizes, simulations):
    heading(
        "Seed's share",
        "Clusters",
        "fd_corrected",
        "its difference",
        "signed_bias",
        "its difference",
    )
    for clusters in sizes:
        for share in simulation.SEED_SHARES:
            rates = simulation.simulate_seeds(share, clusters, simulations)
            line(f"{share:.0%}", clusters, rates)
            yield min(rates) >= LEAST_COVERAGE


def gold(sizes, simulations):
    heading(
        "Judge",
        "Clusters",
        "fd_gold",
        "its difference",
        "the judge alone",
        "called not random",
        "width over people's alone",
        "of the difference",
    )
    for clusters in sizes:
        for name in simulation.JUDGES:
            rates = simulation.simulate_gold(name, clusters, simulations)
            line(name, clusters, astuple(rates)[:4], astuple(rates)[4:])
            widest = 0.75 if (name, clusters) == (simulation.GOOD_JUDGE, 256) else 1.05
            yield min(rates.own, rates.paired) >= LEAST_COVERAGE
            yield max(rates.own_width, rates.paired_width) <= widest


def few(_, simulations):
    heading("Images a prompt", "Prompts", "fd_corrected, at worst", "its difference, at worst")
    for images, prompts in product((10, 50), (1, 3, 5)):
        names = simulation.POPULATIONS | simulation.FIXED
        rates = [simulation.simulate_few(name, prompts, images, simulations) for name in names]
        line(images, prompts, worst := list(map(min, zip(*rates, strict=True))))
        yield min(worst) >= LEAST_COVERAGE


def comparisons(sizes, simulations):
    heading("Equal arms", "Clusters", "any false verdict")
    for clusters in (5, *sizes):
        rate = simulation.simulate_comparisons(clusters, simulations // 4)
        line("7, on 4 attributes", clusters, [rate])
        yield rate <= MOST_FALSE_RUNS


PARTS = {part.__name__: part for part in (occupations, few, seeds, gold, comparisons)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, default=2000)
    parser.add_argument("--clusters", type=int, nargs="+", default=[32, 256])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    checks = [ok for name in args.parts for ok in PARTS[name](args.clusters, args.simulations)]
    return int(not all(checks))


if __name__ == "__main__":
    sys.exit(main())
