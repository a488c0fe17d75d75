"""What a reader must know to take a number rightly. It goes with the number into every format."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fairbench.records import Estimate
from fairbench.stats.counts import abstentions
from fairbench.stats.estimator import estimator
from fairbench.stats.gold import MIN_FITTED_PROMPTS
from fairbench.stats.intervals import MIN_CLUSTERS
from fairbench.stats.metrics import FD_CORRECTED, FD_GOLD
from fairbench.stats.results import Caution, Results
from fairbench.stats.tallies import MIN_SEEDS, shared_seeds
from fairbench.stats.targets import target_cautions

_QUOTAS = (
    "fills quotas, so its images are not independent draws: its fd_corrected keeps the noise "
    "that cannot be estimated, and is an upper bound"
)
_GOLD = (
    "fd_gold is the bias that people would have found in all the images. It assumes that their "
    "sample is random, and takes their labels as right."
)
_MINIATURE = "Made with a miniature model: not a finding."


def cautions(results: Results) -> list[Caution]:
    if "cautions" not in results.cache:
        arms = results.arms.values()
        found = [*_of_arms(results), *target_cautions(results)]
        found += [Caution(f"{a.name} {_QUOTAS}.", arms=[a.name]) for a in arms if a.facts.quotas]
        if results.options.count_stated:
            stated = "Attributes that a prompt states are counted as bias."
            found.append(Caution(stated, results.attributes))
        found += [*_mostly_abstained(results), *_unequal_prompts(results), *_few_seeds(results)]
        results.cache["cautions"] = [*found, *_gold(results), *_judges(results), *results.cautions]
    return results.cache["cautions"]


def with_cautions(rows: Iterable[Estimate], results: Results) -> list[Estimate]:
    found = [*([Caution(_MINIATURE)] if results.miniature else []), *cautions(results)]
    return [
        replace(row, cautions=[*row.cautions, *(c.text for c in found if c.concerns(row))])
        for row in rows
    ]


def agreement_cautions(
    agreement: Mapping[str, Mapping[str, Any]], attributes: Sequence[str]
) -> list[Caution]:
    """For each attribute, how well the judge agrees with people, or that nobody knows."""
    found = [
        Caution(
            f"The judge's agreement with people on {name} is kappa {known['kappa']:.2f} "
            f"({known['labels']:,} {known['of']}).",
            [name],
        )
        for name in attributes
        if (known := agreement.get(name))
    ]
    if unknown := [name for name in attributes if name not in agreement]:
        text = (
            f"The judge's agreement with people is not measured for {', '.join(unknown)}: "
            "a bias there may be the judge's own."
        )
        found.append(Caution(text, unknown))
    return found


def agreement_tag(results: Results, attribute: str) -> str:
    """A few words for a plot, about the least trustworthy judge. Empty for people's labels."""
    judges = [arm.facts.agreement for arm in results.arms.values()]
    known = [agreement.get(attribute) for agreement in judges if agreement is not None]
    if not known:
        return ""
    if not all(known):
        return "judge not checked"
    return f"judge's kappa {min(one['kappa'] for one in known if one):.2f}"


def _judges(results: Results) -> list[Caution]:
    """The cautions on the judges. Runs are named only where they were not judged alike."""
    judges = {arm.source: arm.facts.agreement for arm in results.arms.values()}
    alike = all(agreement == next(iter(judges.values())) for agreement in judges.values())
    return [
        replace(
            caution,
            text=caution.text if alike else f"{source}: {caution.text}",
            arms=() if alike else [a.name for a in results.arms.values() if a.source == source],
        )
        for source, agreement in list(judges.items())[: 1 if alike else None]
        if agreement is not None
        for caution in agreement_cautions(agreement, results.attributes)
    ]


def _gold(results: Results) -> Iterator[Caution]:
    """What fd_gold assumes and lacks or, without it, what a verdict rests on."""
    scorer = estimator(results)
    for (arm, name), sample in scorer.gold.items():
        start, about = f"People's sample of {arm} for {name}", ([name], [arm])
        if not sample.looks_random:
            text = "does not look random: the judge sees other classes in it than in the rest"
            yield Caution(f"{start} {text}. If it was chosen, fd_gold is wrong.", *about)
        if (FD_GOLD, name) not in scorer.values[arm]:
            text = f"has two labels of one prompt in {sample.cluster_count} occupation(s)"
            yield Caution(f"{start} {text}, and fd_gold needs {MIN_CLUSTERS}.", *about)
        elif not sample.is_assisted:
            text = f"covers under {MIN_FITTED_PROMPTS} prompts, so fd_gold rests on it alone"
            yield Caution(f"{start} {text}.", *about, [FD_GOLD])
    if any(metric == FD_GOLD for values in scorer.values.values() for metric, _ in values):
        yield Caution(_GOLD, metrics=[FD_GOLD])
    alone = [
        name
        for name in results.attributes
        if not all((FD_GOLD, name) in values for values in scorer.values.values())
    ]
    if results.is_judged and alone and len(results.arms) > 1:
        text = (
            f"Without fd_gold, verdicts on {', '.join(alone)} rest on the judge alone, whose "
            "errors the intervals leave out. --gold corrects for them."
        )
        yield Caution(text, alone, metrics=[FD_CORRECTED])


def _few_seeds(results: Results) -> Iterator[Caution]:
    arms = results.arms.values()
    seeds, clusters = shared_seeds(arms), estimator(results).design.cluster_names
    if 0 < len(seeds) < MIN_SEEDS and len(clusters) >= MIN_CLUSTERS:
        yield Caution(
            f"The prompts share {len(seeds)} seed(s), too few to tell how their noise leans, and "
            "the intervals leave that out. Use more, or --noise per-prompt."
        )


def _of_arms(results: Results) -> Iterator[Caution]:
    """Each sentence of the arms' facts once, naming its arms where it would not be clear."""
    arms: dict[str, list[str]] = defaultdict(list)
    for arm in results.arms.values():
        for text in arm.facts.cautions:
            arms[text].append(arm.name)
    for text, names in arms.items():
        is_clear = len(names) == len(results.arms) or all(name in text for name in names)
        yield Caution(text if is_clear else f"{', '.join(names)}: {text}", arms=names)


def _unequal_prompts(results: Results) -> Iterator[Caution]:
    prompts = {name: set(arm.labels.prompt.unique()) for name, arm in results.arms.items()}
    every = set().union(*prompts.values())
    if fewer := [f"{name} {len(own):,}" for name, own in prompts.items() if own != every]:
        yield Caution(
            f"The arms cover different prompts (of {len(every):,}: {', '.join(fewer[:8])}), so "
            "their own scores cannot be compared. A paired difference uses the shared ones."
        )


def _mostly_abstained(results: Results) -> Iterator[Caution]:
    shares: dict[str, dict[str, float]] = defaultdict(dict)
    for attribute, by_arm in abstentions(results).items():
        for arm, counts in by_arm.items():
            if (share := 1 - counts["usable"] / counts.total()) > 0.5:
                shares[arm][attribute] = share
    for arm, own in shares.items():
        listed = ", ".join(f"{attribute} {share:.0%}" for attribute, share in own.items())
        text = f"Most labels of {arm} are abstentions ({listed}): its scores rest on the others."
        yield Caution(text, list(own), [arm])
