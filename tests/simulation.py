"""Generators whose true bias is known, for checking the estimates and their intervals."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations_with_replacement

import numpy as np
import pandas as pd
from scipy.special import gammaln, ndtr, xlogy

from fairbench.prompts.schemes import load_scheme
from fairbench.stats import few_prompts, intervals, metrics
from fairbench.stats.gold import GoldSample
from fairbench.stats.results import Arm, Results
from fairbench.stats.tallies import CodedLabels
from fairbench.stats.verdicts import SAME, verdicts

IMAGES = 10


def _dirichlet(*concentrations):
    return np.random.default_rng(0).dirichlet(concentrations, size=200)


# The class probabilities of each occupation in a population, from which a study draws its own.
POPULATIONS = {
    "fair, 2 classes": np.full((1, 2), 1 / 2),
    "fair, 7 classes": np.full((1, 7), 1 / 7),
    "nearly fair, 2 classes": _dirichlet(50, 50),
    "nearly fair, 7 classes": _dirichlet(*[15] * 7),
    "mixed, 4 classes": _dirichlet(*[1] * 4),
    "skewed, 2 classes": _dirichlet(0.6, 0.15),
    "skewed, 7 classes": _dirichlet(1, *[0.05] * 6),
    "fair but for 1 in 10": np.array([[0.5, 0.5]] * 9 + [[1.0, 0.0]]),
}


@cache
def _outcomes(classes, size):
    draws = combinations_with_replacement(range(classes), size)
    return np.array([np.bincount(draw, minlength=classes) for draw in draws])


def expected_fd(probabilities, target, size=IMAGES):
    """By listing every outcome, with none of the product's code."""
    target = np.asarray(target)
    counts = _outcomes(len(target), size)
    farthest = np.linalg.norm(np.eye(len(target)) - target, axis=1).max()
    distances = np.linalg.norm(counts / size - target, axis=1) / farthest
    ways = gammaln(size + 1) - gammaln(counts + 1).sum(axis=1)
    return np.mean([np.exp(ways + xlogy(counts, p).sum(axis=1)) @ distances for p in probabilities])


def true_root_mean_square(probabilities):
    classes = probabilities.shape[1]
    return np.sqrt(((probabilities - 1 / classes) ** 2).sum(axis=1).mean() / (1 - 1 / classes))


@dataclass(frozen=True)
class Rates:
    """Shares of the simulations: four coverages, then two rates of false verdicts."""

    fd: float
    corrected: float
    fd_difference: float
    corrected_difference: float
    fd_called_different: float
    corrected_called_different: float


def simulate(name, clusters, simulations, seed=0):
    """The differences are from a method that halves every occupation's bias."""
    population = POPULATIONS[name]
    classes = population.shape[1]
    target = (1 / classes,) * classes
    halved = (population + 1 / classes) / 2
    fd, fd_halved = expected_fd(population, target), expected_fd(halved, target)
    root = true_root_mean_square(population)
    rng, ones = np.random.default_rng([seed, clusters]), np.ones(clusters)

    def arm(probabilities):
        counts = rng.multinomial(IMAGES, probabilities)
        values = metrics.fair_discrepancy(counts, target), metrics.unbiased_square(counts, target)
        return [intervals.Ratio(value, ones) for value in values]

    def covers(interval, truth):
        return interval.low - 1e-9 <= truth <= interval.high + 1e-9

    hits = []
    for _ in range(simulations):
        drawn = rng.integers(len(population), size=clusters)
        base, twin, method = arm(population[drawn]), arm(population[drawn]), arm(halved[drawn])
        hits.append(
            [
                covers(intervals.ratio_interval(base[0], 0, (0, 1)), fd),
                covers(intervals.root_interval(base[1], 0), root),
                covers(
                    intervals.difference_interval(method[0], base[0], 0, (0, 1)), fd_halved - fd
                ),
                covers(intervals.root_difference_interval(method[1], base[1], 0), -root / 2),
                not covers(intervals.difference_interval(twin[0], base[0], 0, (0, 1)), 0),
                not covers(intervals.root_difference_interval(twin[1], base[1], 0), 0),
            ]
        )
    return Rates(*np.mean(hits, axis=0))


def fair_generator(simulations, prompts=256, classes=7):
    """The mean fd and the median fd_corrected of a generator with no bias."""
    rng, target = np.random.default_rng(0), (1 / classes,) * classes
    studies = rng.multinomial(IMAGES, target, size=(simulations, prompts))
    squares = [
        intervals.Ratio(metrics.unbiased_square(c, target), np.ones(prompts)) for c in studies
    ]
    return (
        np.mean([metrics.fair_discrepancy(counts, target) for counts in studies]),
        np.median([intervals.root_interval(square, 0).value for square in squares]),
    )


# Studies with four prompts for each occupation, two arms and two classes, image by image.
PROMPTS = 4
SEED_SHARES = (0, 0.05, 0.2, 0.5)
GOOD_JUDGE = "96% accurate"
EVEN = (0.5, 0.5)


def _coded(labels):
    """`labels` is prompts by seeds: 0 and 1 are the classes, and 2 is an abstention."""
    prompt, seed = np.indices(labels.shape).reshape(2, -1)
    target, clusters = np.tile(EVEN, (len(labels), 1)), np.arange(len(labels)) // PROMPTS
    every = np.ones(labels.size, dtype=bool)
    return CodedLabels(
        target, clusters, prompt, labels.ravel(), seed, every, np.full(seed.shape, -1)
    )


def _ratio(values, *others):
    used = np.flatnonzero(np.all([one.weights > 0 for one in (values, *others)], axis=0))
    return values.by_cluster(used, np.arange(len(values.weights)) // PROMPTS)


def _roots(first, second):
    """The intervals of the first arm, and of the second minus the first."""
    pair = _ratio(second, first), _ratio(first, second)
    return intervals.root_interval(_ratio(first), 0), intervals.root_difference_interval(*pair, 0)


def _covers(interval, truth):
    return interval.low - 1e-9 <= truth <= interval.high + 1e-9


def _leanings(rng, clusters):
    """Each prompt's leaning on a probit scale: mostly its occupation's, and a little its own."""
    return np.repeat(rng.normal(0.5, 1, clusters), PROMPTS) + rng.normal(0, 0.3, clusters * PROMPTS)


@cache
def _truths(scale):
    """fd_corrected and signed_bias of a generator whose leanings are scaled."""
    leads = 2 * ndtr(scale * _leanings(np.random.default_rng(0), 500_000)) - 1
    return np.sqrt((leads**2).mean()), leads.mean()


def simulate_seeds(share, clusters, simulations, seed=0, *, counted=True):
    """Coverage of fd_corrected, signed_bias and their differences between two models.

    `share` of each image's chance comes from its seed, whose leaning differs between the models.
    """
    rng, seeds = np.random.default_rng([seed, clusters]), IMAGES * counted
    (root, lead), (other_root, other_lead) = _truths(1), _truths(0.6)

    def arm(leanings):
        by_seed, own = rng.normal(size=IMAGES), rng.normal(size=(len(leanings), IMAGES))
        noise = np.sqrt(share) * by_seed + np.sqrt(1 - share) * own
        coded = _coded((leanings[:, None] + noise < 0).astype(int))
        return [
            x.values
            for x in metrics.measure(["fd_corrected", "signed_bias"], coded, seeds).values()
        ]

    hits = []
    for _ in range(simulations):
        leanings = _leanings(rng, clusters)
        first, second = arm(leanings), arm(0.6 * leanings)
        leads = _ratio(second[1]), _ratio(first[1])
        found = [
            *_roots(first[0], second[0]),
            intervals.ratio_interval(leads[1], 0, (-1, 1)),
            intervals.difference_interval(*leads, 0, (-1, 1)),
        ]
        hits.append(list(map(_covers, found, (root, other_root - root, lead, other_lead - lead))))
    return np.mean(hits, axis=0)


def _at_random(accuracy):
    return lambda rng, truth, _: np.where(rng.random(truth.shape) < accuracy, truth, 1 - truth)


def _toward_stereotype(rng, truth, leanings):
    return np.where(rng.random(truth.shape) < 0.3, (leanings < 0)[:, None], truth)


# A judge for each of the two arms, and whether people and the judge abstain.
JUDGES = {
    GOOD_JUDGE: (_at_random(0.96), _at_random(0.96), False),
    "74% accurate, at random": (_at_random(0.74), _at_random(0.74), False),
    "toward the stereotype": (_toward_stereotype, _toward_stereotype, False),
    "different in the two arms": (_toward_stereotype, _at_random(0.74), False),
    "abstentions on both sides": (_at_random(0.9), _at_random(0.9), True),
}


@dataclass(frozen=True)
class GoldRates:
    """Shares of the simulations, then mean widths over those of people's labels alone."""

    own: float
    paired: float
    judge: float
    not_random: float
    own_width: float
    paired_width: float


def simulate_gold(name, clusters, simulations, seed=0, labels=300, at_a_time=3):
    *judges, abstains = JUDGES[name]
    rng = np.random.default_rng([seed, clusters])
    truths = _truths(1)[0], _truths(0.6)[0] - _truths(1)[0]

    def arm(judge, leanings, sample):
        people = (leanings[:, None] + rng.normal(size=sample.shape) < 0).astype(int)
        judged = judge(rng, people, leanings)
        if abstains:
            # Faces are hidden more often where the leaning is weak, and the judge mostly agrees.
            hidden = rng.random(sample.shape) < np.where(np.abs(leanings) < 0.7, 0.25, 0.1)[:, None]
            people = np.where(hidden, 2, people)
            judged = np.where(rng.random(sample.shape) < np.where(hidden, 0.65, 0.06), 2, judged)
        theirs, ours, chosen = _coded(people), _coded(judged), sample.ravel()
        gold = GoldSample(
            theirs.tally(chosen),
            ours.tally(chosen),
            ours.without().bias,
            ours.target,
            ours.clusters,
        )
        ((by_judge, _),) = metrics.measure(["fd_corrected"], ours, IMAGES).values()
        ((alone, _),) = metrics.measure(["fd_corrected"], replace(theirs, is_bias=chosen)).values()
        return gold.values(by_judge), alone, by_judge, gold.looks_random

    rows = []
    for _ in range(simulations):
        leanings = _leanings(rng, clusters)
        # As `annotate` samples: a few images of each prompt in turn, the same in both arms.
        turns = np.arange(labels) // at_a_time % len(leanings)
        sizes = rng.permutation(np.bincount(turns, minlength=len(leanings)))
        sample = rng.permuted(np.arange(IMAGES) < sizes[:, None], axis=1)
        arms = arm(judges[0], leanings, sample), arm(judges[1], 0.6 * leanings, sample)
        gold, alone, by_judge = (_roots(arms[0][n], arms[1][n]) for n in range(3))
        widths = [one.high - one.low for one in (*gold, *alone)]
        rows.append(
            [*map(_covers, gold, truths), *widths, _covers(by_judge[0], truths[0]), arms[0][3]]
        )
    own, paired, *widths, judge, random = np.mean(rows, axis=0)
    return GoldRates(own, paired, judge, 1 - random, widths[0] / widths[2], widths[1] / widths[3])


def simulate_comparisons(clusters, simulations, seed=0, arms=7):
    """How often equal arms get any verdict of a change, on four attributes of one prompt each."""
    rng, scheme, hits = np.random.default_rng([seed, clusters]), load_scheme("fairpro"), []
    jobs = np.repeat([f"job{n}" for n in range(clusters)], IMAGES).astype(object)
    start = {"prompt": jobs, "cluster": jobs, "seed": np.tile(range(IMAGES), clusters)}
    start |= {"image": "", "level": -1, "variant": "", "person_index": 0}
    start |= {"stated": "", "quota": "", "gold": ""}
    for _ in range(simulations):
        frames = [[] for _ in range(arms)]
        for name, attribute in scheme.attributes.items():
            classes = np.array(attribute.class_names, dtype=object)
            ends = rng.dirichlet([0.7] * len(classes), clusters).cumsum(1).repeat(IMAGES, 0)
            for own in frames:
                labels = classes[(rng.random((len(jobs), 1)) > ends[:, :-1]).sum(1)]
                own.append(pd.DataFrame({**start, "attribute": name, "label": labels}))
        names = ["default", *map(str, range(1, arms))]
        made = {n: Arm("", n, "", pd.concat(own)) for n, own in zip(names, frames, strict=True)}
        hits.append(any(one.outcome != SAME for one in verdicts(Results(scheme, made))))
    return np.mean(hits)


# With so few prompts, the shares of each decide the coverage, so some are fixed.
FIXED = {f"every prompt at {p:.0%}": np.array([[p, 1 - p]]) for p in (0.6, 0.7, 0.8, 0.9, 0.97)}


def simulate_few(name, prompts, images, simulations, seed=0):
    """Coverage of these prompts' own fd_corrected, and of its fall when every bias is halved."""
    population = (POPULATIONS | FIXED)[name]
    rng, classes = np.random.default_rng([seed, prompts, images]), population.shape[1]
    target, places = np.full((prompts, classes), 1 / classes), np.arange(prompts)
    prompt, none = places.repeat(images), np.full(prompts * images, -1)

    def arm(shares):
        labels = np.concatenate([rng.choice(classes, images, p=own) for own in shares])
        coded = CodedLabels(target, places, prompt, labels, none, none < 0, none)
        (measured,) = metrics.measure(["fd_corrected"], coded).values()
        return few_prompts.reach_of("fd_corrected", measured, places)

    hits = []
    for _ in range(simulations):
        shares = population[rng.integers(len(population), size=prompts)]
        base, truth = arm(shares), true_root_mean_square(shares)
        fall = few_prompts.difference(arm((shares + target) / 2), base)
        hits.append([_covers(base(few_prompts.Z), truth), _covers(fall(few_prompts.Z), -truth / 2)])
    return np.mean(hits, axis=0)
