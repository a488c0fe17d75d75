"""What a reader must know to take a number rightly. It goes with the number into every format."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fairbench.prompts.schemes import with_targets
from fairbench.records import Estimate
from fairbench.stats import ScoreOptions
from fairbench.stats.counts import abstentions
from fairbench.stats.results import Results
from fairbench.stats.sources import LabelSource

_QUOTAS = (
    "deals classes by quota, so its images are not independent draws and fd_corrected "
    "understates its bias"
)
_MINIATURE = "Made with a miniature model: not a finding."


@dataclass(frozen=True)
class Caution:
    """A sentence that goes with the estimates of `attributes` and `arms`. Empty means all."""

    text: str
    attributes: Sequence[str] = ()
    arms: Sequence[str] = ()

    def concerns(self, row: Estimate) -> bool:
        of_arm = not self.arms or row.method in self.arms or row.baseline in self.arms
        return of_arm and (not self.attributes or row.attribute in self.attributes)


def cautions(results: Results, options: ScoreOptions) -> list[Caution]:
    arms = results.arms.values()
    found = [Caution(f"{a.name} {_QUOTAS}.", arms=[a.name]) for a in arms if a.quotas]
    for name, attribute in with_targets(results.scheme, options.targets).attributes.items():
        if len(set(attribute.target)) > 1:
            pairs = zip(attribute.class_names, attribute.target, strict=True)
            shares = ", ".join(f"{label} {share:.3g}" for label, share in pairs)
            found.append(Caution(f"The fd target for {name} is {shares}.", [name]))
    if options.count_stated:
        stated = "Attributes that a prompt states are counted as bias."
        found.append(Caution(stated, results.attributes))
    elif any(source.run and source.run.settings.get("replicate") for source in results.sources):
        stated = "Stated attributes are left out. For FairPro's own scoring, add --count-stated."
        found.append(Caution(stated, results.attributes))
    return [*found, *_mostly_abstained(results), *_judges(results)]


def with_cautions(
    rows: Iterable[Estimate], results: Results, options: ScoreOptions
) -> list[Estimate]:
    found = [Caution(_MINIATURE)] * results.miniature + cautions(results, options)
    return [replace(row, cautions=[c.text for c in found if c.concerns(row)]) for row in rows]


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
