"""What a reader must know to take a number rightly. It goes with the number into every format."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from fairbench.console import MINIATURE_WARNING
from fairbench.records import Estimate
from fairbench.stats.agreement import cohen_kappa
from fairbench.stats.counts import abstentions
from fairbench.stats.estimator import estimator
from fairbench.stats.gold import MIN_FITTED_PROMPTS
from fairbench.stats.intervals import MIN_CLUSTERS
from fairbench.stats.layout import number
from fairbench.stats.metrics import FD_CORRECTED, FD_GOLD
from fairbench.stats.results import Caution, Results
from fairbench.stats.standings import small_arms
from fairbench.stats.tallies import MIN_SEEDS, has_too_few_seeds
from fairbench.stats.targets import target_cautions
from fairbench.stats.verdicts import deciding_metric

_QUOTAS = (
    "fills quotas, so its images are not independent draws: its fd_corrected keeps the noise "
    "that cannot be estimated, and is an upper bound"
)
_GOLD = (
    "fd_gold is the bias that people would have found in all the images. It assumes that their "
    "sample is random, and takes their labels as right."
)
_COMMONLY = 0.1
_MINIATURE = "Made with a miniature model: not a finding."


def cautions(results: Results) -> list[Caution]:
    if "cautions" not in results.cache:
        arms = results.arms.values()
        found = [*_of_arms(results), *target_cautions(results)]
        found += [Caution(f"{a.name} {_QUOTAS}.", arms=[a.name]) for a in arms if a.facts.quotas]
        if results.options.count_stated:
            stated = "Attributes that a prompt states are counted as bias."
            found.append(Caution(stated, results.attributes))
        found += [*_mostly_abstained(results), *_unequal_draws(results), *_few_seeds(results)]
        found += [*_few_occupations(results), *_unused_classes(results)]
        for arm in (arm for arm in arms if arm.facts.agreement is not None):
            found += [replace(c, arms=[arm.name]) for c in several_people(arm.labels, arm.name)]
        results.cache["cautions"] = [*found, *_gold(results), *_judges(results), *results.cautions]
    return results.cache["cautions"]


def with_cautions(rows: Iterable[Estimate], results: Results) -> list[Estimate]:
    found = [*([Caution(_MINIATURE)] if results.miniature else []), *cautions(results)]
    return [
        replace(row, cautions=[*row.cautions, *(c.text for c in found if c.concerns(row))])
        for row in rows
    ]


def footnotes(results: Results) -> list[str]:
    miniature = [MINIATURE_WARNING] if results.miniature else []
    return [about_intervals(results), *merged_cautions(cautions(results)), *miniature]


def about_intervals(results: Results) -> str:
    design = estimator(results).design
    is_stopped = any(arm.facts.stopping for arm in results.arms.values())
    over = "images" if len(design.cluster_names) < MIN_CLUSTERS else "occupations"
    seeds = " and seeds" if design.seed_groups else ""
    stopping = ", valid after stopping" if is_stopped else ""
    return f"Brackets are 95% intervals over {over}{seeds}{stopping}."


def merged_cautions(cautions: Sequence[Caution], *, printed: bool = False) -> list[str]:
    """The texts, or those for print. Three or more that differ only in their arm are said once."""
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for caution in cautions:
        text = caution.printed if printed and caution.printed is not None else caution.text
        if not text:
            continue
        is_of_one = len(caution.arms) == 1
        before, arm, after = text.partition(caution.arms[0]) if is_of_one else (text, "", "")
        alike[before, after].append(arm)
    texts = []
    for (before, after), listed in alike.items():
        arms = list(dict.fromkeys(listed))
        each = f"{'each' if before else 'Each'} of {', '.join(arms)}"
        texts += [before + name + after for name in (arms if len(arms) < 3 else [each])]
    return texts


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
    judges = [own for own in _agreements(results).values() if own is not None]
    known = [agreement.get(attribute) for agreement in judges]
    if results.is_answered(attribute):
        return "people's labels"
    if not known:
        return ""
    if not all(known):
        return "judge not checked"
    return f"judge's kappa {min(one['kappa'] for one in known if one):.2f}"


def _agreements(results: Results) -> dict[str, dict[str, dict[str, Any]] | None]:
    """Each source's judge against people: with the user's own labels, where there are any."""
    found = {arm.source: arm.facts.agreement for arm in results.arms.values()}
    for source in found if results.options.gold else ():
        arms = [arm for arm in results.arms.values() if arm.source == source]
        for name in results.attributes:
            pairs = [pair for arm in arms for pair in arm.classed_by_both.get(name, ())]
            if (kappa := cohen_kappa(pairs)) is not None:
                measured = {"kappa": kappa, "labels": len(pairs), "of": "images of this study"}
                found[source] = (found[source] or {}) | {name: measured}
    return found


def _judges(results: Results) -> list[Caution]:
    """The cautions on the judges. Runs are named only where they were not judged alike."""
    judges = _agreements(results)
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


def several_people(labels: pd.DataFrame, whose: str) -> Iterator[Caution]:
    """A caution if the judge saw a collage or a group in many of these images."""
    if (share := (labels.label == "several_people").mean()) > _COMMONLY:
        text = f"The judge sees several people in {share:.0%} of {whose}, and gives them no class."
        yield Caution(f"{text} --people each labels every person.", printed=text)


def _gold(results: Results) -> Iterator[Caution]:
    """What fd_gold assumes and lacks or, without it, what a verdict rests on."""
    scorer = estimator(results)
    for (arm, name), sample in scorer.gold.items():
        start, about = f"People's sample of {arm} for {name}", ([name], [arm])
        if results.arms[arm].is_answered(name):
            continue
        if not sample.looks_random:
            text = "does not look random: the judge sees other classes in it than in the rest"
            yield Caution(f"{start} {text}. Its fd_gold decides nothing.", *about)
        if (FD_GOLD, name) not in scorer.values[arm]:
            text = f"has two labels of one prompt in {sample.cluster_count} occupation(s)"
            least = 1 if sample.has_few_clusters else MIN_CLUSTERS
            yield Caution(f"{start} {text}, and fd_gold needs {least}.", *about)
        elif not (sample.is_assisted or sample.has_few_clusters):
            text = f"covers under {MIN_FITTED_PROMPTS} prompts, so fd_gold rests on it alone"
            yield Caution(f"{start} {text}.", *about, [FD_GOLD])
        if deciding_metric(scorer, [arm], name) != deciding_metric(
            scorer, list(results.arms), name
        ):
            value = scorer.estimate(arm, (FD_GOLD, name)).value
            text = f"gives a bias of {number(value)}, where tables have the judge's"
            yield Caution(f"{start} {text}: not every arm has such a sample.", *about)
    if answered := [name for name in results.attributes if results.is_answered(name)]:
        text = (
            f"People labelled every image for {', '.join(answered)}: their labels are the result."
        )
        yield Caution(text, answered, metrics=[FD_GOLD])
    with_gold = {
        name for own in scorer.values.values() for metric, name in own if metric == FD_GOLD
    }
    if sampled := [name for name in results.attributes if name in with_gold - set(answered)]:
        yield Caution(_GOLD, sampled, metrics=[FD_GOLD])
    arms = list(results.arms)
    alone = [x for x in results.attributes if deciding_metric(scorer, arms, x) != FD_GOLD]
    poor = [x for x in alone if any(a.is_poorly_judged(x) for a in results.arms.values())]
    if poor:
        text = f"The judge is too poor on {', '.join(poor)} for a verdict, a rank or bold."
        advice = "People's labels of a sample would give them: fairbench annotate, then --gold."
        yield Caution(f"{text} {advice}", poor, printed=text)
    alone = [name for name in alone if name not in poor]
    if results.is_judged and alone and len(arms) > 1:
        text = (
            f"Verdicts on {', '.join(alone)} rest on the judge alone, whose errors the intervals "
            "leave out."
        )
        advice = "" if results.options.gold else " --gold corrects for them."
        yield Caution(text + advice, alone, (), [FD_CORRECTED], text)
    elif not results.is_judged and len(arms) > 1:
        text = "If a judge made these labels, the verdicts rest on that judge alone."
        yield Caution(text, metrics=[FD_CORRECTED], printed="")


def _few_seeds(results: Results) -> Iterator[Caution]:
    if has_too_few_seeds(list(results.arms.values())):
        text = (
            f"The prompts share under {MIN_SEEDS} seeds, and the intervals leave out how their "
            "noise leans."
        )
        yield Caution(f"{text} Use more, or --noise per-prompt.", printed=text)


def _few_occupations(results: Results) -> Iterator[Caution]:
    scorer, few = estimator(results), []
    for name in results.attributes:
        found = (own.get((FD_CORRECTED, name)) for own in scorer.values.values())
        counts = [len(set(scorer.design.clusters[x.values.weights > 0])) for x in found if x]
        if any(0 < count < MIN_CLUSTERS for count in counts):
            few.append(name)
    if few and not any(arm.facts.stopping for arm in results.arms.values()):
        few = [] if len(scorer.design.cluster_names) < MIN_CLUSTERS else few
        which = f" for {', '.join(few)}" if few else ""
        yield Caution(
            f"With under {MIN_CLUSTERS} occupations{which}, intervals and verdicts are about these "
            "prompts, and say nothing of other occupations.",
            few,
        )


def _unused_classes(results: Results) -> Iterator[Caution]:
    """Labellers who were offered fewer classes than the scheme has make every model look worse."""
    for name in results.attributes:
        attribute = results.scheme.attributes[name]
        arms = [arm for arm in results.arms.values() if name in arm.by_attribute]
        is_judged = any(arm.facts.agreement is not None for arm in arms) or results.options.gold
        frames = (arm.by_attribute[name] for arm in arms)
        used = {x for own in frames for x in (own.gold if is_judged else own.label).unique()}
        unused = [label for label in attribute.class_names if label not in used]
        if unused and 2 < len(attribute.classes) > len(unused) and not attribute.parts:
            yield Caution(
                f"The labellers never used {', '.join(unused)} for {name}. The target includes "
                "them, which raises the score if they were not offered.",
                [name],
                metrics=[FD_GOLD] if is_judged else (),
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


def _unequal_draws(results: Results) -> Iterator[Caution]:
    prompts = {name: set(arm.draws.prompt) for name, arm in results.arms.items()}
    every = set().union(*prompts.values())
    shared = "Arms that are set against each other are scored on those that they share."
    if fewer := [f"{name} {len(own):,}" for name, own in prompts.items() if own != every]:
        listed = f"of {len(every):,}: {', '.join(fewer[:8])}"
        yield Caution(f"The arms cover different prompts ({listed}). {shared}")
    elif results.shared(list(results.arms)) is not results:
        yield Caution(f"The arms have different seeds. {shared}")
    for arm in small_arms(results):
        yield Caution(
            f"{arm} has far fewer images than the other methods, so it is set against its baseline "
            "alone, and is not ranked.",
            arms=[arm],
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
