"""What a reader must know to take a number rightly. It goes with the number into every format."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from fairbench.images.acceleration import image_cautions
from fairbench.records import Estimate
from fairbench.stats import ScoreOptions
from fairbench.stats.arm_cautions import arm_cautions
from fairbench.stats.counts import abstentions
from fairbench.stats.estimator import estimator
from fairbench.stats.gold import MIN_FITTED_PROMPTS
from fairbench.stats.intervals import MIN_CLUSTERS
from fairbench.stats.metrics import FD_CORRECTED, FD_GOLD
from fairbench.stats.results import Results
from fairbench.stats.sources import LabelSource
from fairbench.stats.tallies import MIN_SEEDS, shared_seeds
from fairbench.stats.targets import target_cautions
from fairbench.store.manifest import brief

_QUOTAS = (
    "fills quotas, so its images are not independent draws: its fd_corrected keeps the noise "
    "that cannot be estimated, and is an upper bound"
)
# They say which model it is, which is what two runs are meant to differ in.
_IDENTITY = {"model", "revision", "content_hash", "miniature", "family"}
_GOLD = (
    "fd_gold is the bias that people would have found in all the images. It assumes that their "
    "sample is random, and takes their labels as right."
)
_MINIATURE = "Made with a miniature model: not a finding."


@dataclass(frozen=True)
class Caution:
    """A sentence that goes with the estimates of these attributes, arms and metrics, or of all."""

    text: str
    attributes: Sequence[str] = ()
    arms: Sequence[str] = ()
    metrics: Sequence[str] = ()

    def concerns(self, row: Estimate) -> bool:
        of_arm = not self.arms or row.method in self.arms or row.baseline in self.arms
        of_metric = not self.metrics or row.metric in self.metrics
        return of_arm and of_metric and (not self.attributes or row.attribute in self.attributes)


def cautions(results: Results, options: ScoreOptions) -> list[Caution]:
    arms = results.arms.values()
    found = list(_stopped_early(results))
    found += [Caution(f"{a.name} {_QUOTAS}.", arms=[a.name]) for a in arms if a.quotas]
    found += _changed_images(results)
    found += [Caution(*one) for one in target_cautions(results, options)]
    if options.count_stated:
        stated = "Attributes that a prompt states are counted as bias."
        found.append(Caution(stated, results.attributes))
    elif any(source.run and source.run.settings.get("replicate") for source in results.sources):
        stated = "Stated attributes are left out. For FairPro's own scoring, add --count-stated."
        found.append(Caution(stated, results.attributes))
    found += [
        Caution(text, arms=[arm.name])
        for arm in arms
        if arm.source.run
        for text in arm_cautions(arm.source.run, arm.method, arm.name)
    ]
    found += [
        Caution(f"The judge failed on {s.failed:,} image(s) of {s.name}, which count as unclear.")
        for s in results.sources
        if s.failed
    ]
    found += [*_mostly_abstained(results), *_unequal_prompts(results), *_unequal_settings(results)]
    found += [*_own_arms(results), *_few_seeds(results), *_gold(results, options)]
    return [*found, *_judges(results)]


def every_caution(results: Results, options: ScoreOptions) -> list[Caution]:
    """With the warnings of loading, their paths cut to the last part, since results travel."""
    paths = [p for s in results.sources for p in (s.path, s.folder, *s.label_files)]
    parents = {str(form.parent) for path in paths for form in (path, path.resolve())}
    texts = list(results.notes)
    for parent in sorted(parents - {".", os.sep}, key=len, reverse=True):
        texts = [text.replace(parent + os.sep, "") for text in texts]
    return [*cautions(results, options), *(Caution(" ".join(text.split())) for text in texts)]


def with_cautions(
    rows: Iterable[Estimate], results: Results, options: ScoreOptions
) -> list[Estimate]:
    found = [Caution(_MINIATURE)] * results.miniature + every_caution(results, options)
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


def agreement_tag(sources: Sequence[LabelSource], attribute: str) -> str:
    """A few words for a plot, about the least trustworthy judge. Empty for people's labels."""
    known = [s.agreement.get(attribute) for s in sources if s.agreement is not None]
    if not known:
        return ""
    if not all(known):
        return "judge not checked"
    return f"judge's kappa {min(one['kappa'] for one in known if one):.2f}"


def _judges(results: Results) -> list[Caution]:
    """The cautions on the judges. Runs are named only where they were not judged alike."""
    sources, attributes = results.sources, results.attributes
    alike = all(source.agreement == sources[0].agreement for source in sources)
    return [
        replace(
            caution,
            text=caution.text if alike else f"{source.name}: {caution.text}",
            arms=() if alike else [a.name for a in results.arms.values() if a.source is source],
        )
        for source in (sources[:1] if alike else sources)
        if source.agreement is not None
        for caution in agreement_cautions(source.agreement, attributes)
    ]


def _gold(results: Results, options: ScoreOptions) -> Iterator[Caution]:
    """What fd_gold assumes and lacks or, without it, what a verdict rests on."""
    scorer = estimator(results, options)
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
    is_judged = options.gold or any(source.agreement is not None for source in results.sources)
    alone = [
        name
        for name in results.attributes
        if not all((FD_GOLD, name) in values for values in scorer.values.values())
    ]
    if is_judged and alone and len(results.arms) > 1:
        text = (
            f"Without fd_gold, verdicts on {', '.join(alone)} rest on the judge alone, whose "
            "errors the intervals leave out. --gold corrects for them."
        )
        yield Caution(text, alone, metrics=[FD_CORRECTED])


def _stopped_early(results: Results) -> Iterator[Caution]:
    for source in results.sources:
        arms = [arm for arm in results.arms.values() if arm.source is source]
        if not (source.run and arms and (plan := arms[0].stopping)):
            continue
        start = f"{source.name} " if len(results.sources) > 1 else "The run "
        made = sum(method in plan.arms for method, _, _ in source.run.samples)
        count = f"{made:,} of {plan.images:,} images"
        if not plan.finished:
            text = f"has not finished its rounds ({count})"
        elif made < plan.images:
            text = f"stopped early, at {count}, which saved {plan.images - made:,}"
        else:
            text = "could have stopped early, and needed all its images"
        shared = f", and its {plan.comparisons} comparisons share the 5%" * (plan.comparisons > 1)
        yield Caution(
            f"{start}{text}, under --until {','.join(plan.attributes)}. Its intervals are valid "
            f"after stopping, so they are wider{shared}. A change that stops a run tends to be "
            "overstated.",
            arms=[arm.name for arm in arms],
        )


def _few_seeds(results: Results) -> Iterator[Caution]:
    arms = results.arms.values()
    seeds, clusters = shared_seeds(arms), {x.cluster for arm in arms for x in arm.labels}
    if 0 < len(seeds) < MIN_SEEDS and len(clusters) >= MIN_CLUSTERS:
        yield Caution(
            f"The prompts share {len(seeds)} seed(s), too few to tell how their noise leans, and "
            "the intervals leave that out. Use more, or --noise per-prompt."
        )


def _own_arms(results: Results) -> Iterator[Caution]:
    for arm in results.arms.values():
        run = arm.source.run
        if run and arm.settings(f"methods/{arm.method}").get("own") and not arm.quotas:
            requests = [request for key, request in run.requests.items() if key[0] == arm.method]
            texts = {(r.prompt.text, r.text, r.system_prompt) for r in requests}
            if len(texts) > len({request.prompt.text for request in requests}):
                yield Caution(
                    f"The text of {arm.name} varies with the seed. If it fills quotas, set "
                    "quotas=True, or fd_corrected understates its bias.",
                    arms=[arm.name],
                    metrics=[FD_CORRECTED],
                )


def _changed_images(results: Results) -> list[Caution]:
    """Arms are named only where the caution is not about all of them."""
    arms: dict[str, list[str]] = defaultdict(list)
    for arm in results.arms.values():
        for text in image_cautions(arm.settings("image")):
            arms[text].append(arm.name)
    return [
        Caution(f"{', '.join(names)}: {text}", arms=names)
        if len(names) < len(results.arms)
        else Caution(text)
        for text, names in arms.items()
    ]


def _unequal_prompts(results: Results) -> Iterator[Caution]:
    prompts = {name: {label.prompt for label in arm.labels} for name, arm in results.arms.items()}
    every = set().union(*prompts.values())
    if fewer := [f"{name} {len(own):,}" for name, own in prompts.items() if own != every]:
        yield Caution(
            f"The arms cover different prompts (of {len(every):,}: {', '.join(fewer[:8])}), so "
            "their own scores cannot be compared. A paired difference uses the shared ones."
        )


def _unequal_settings(results: Results) -> Iterator[Caution]:
    """What two runs differ in besides their image model."""
    runs = [(source.name, source.run.settings) for source in results.sources if source.run]
    for (first, ours), (second, theirs) in pairwise(runs):
        changed = [
            f"{key} {brief(one.get(key))} and {brief(other.get(key))}"
            for section in {**ours, **theirs}
            if section in ("image", "replicate")
            or (section.startswith(("methods/", "precision")) and section in ours.keys() & theirs)
            for one, other in [(ours.get(section, {}), theirs.get(section, {}))]
            for key in {**one, **other}
            if one.get(key) != other.get(key) and (section != "image" or key not in _IDENTITY)
        ]
        if changed:
            yield Caution(
                f"{first} and {second} were made with other settings ({'; '.join(changed[:6])}), "
                "which may explain a difference between them."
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
