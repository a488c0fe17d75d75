"""The smallest change in bias that a plan could detect, once every image is there."""

from contextlib import suppress
from typing import Any

from fairbench.errors import InputError
from fairbench.judges.measured import expected_agreement
from fairbench.plan.audit_plan import AuditPlan
from fairbench.plan.judging import LabelJudging
from fairbench.prompts.schemes import Attribute
from fairbench.prompts.stated import stated_classes
from fairbench.records import PER_PROMPT
from fairbench.stats.power import Size, measured_spread, smallest_change
from fairbench.stats.results import ArmFacts
from fairbench.stats.tallies import Design
from fairbench.studies.study import load_study


def detectable(plan: AuditPlan) -> dict[str, Any]:
    """A row for each method and attribute, or why there are none. Stored work counts too."""
    run, scoring, judging, results = plan.run, plan.options.scoring, plan.judging, None
    arms = list(dict.fromkeys([*plan.methods, *(key[0] for key in run.samples)]))
    record: dict[str, Any] = {"detectable": [], "no_verdict": None, "miniature": run.miniature}
    if not isinstance(judging, LabelJudging):
        return record | {"no_verdict": "a GenEval suite has its own score, and no fd_corrected"}
    # The audit writes this table anew, so one that cannot be scored is no reason to refuse.
    with suppress(InputError):
        if (table := judging.table(run)).exists():
            results = load_study([plan.folder], labels=[table])
            record["miniature"] = run.miniature or results.miniature
    if len(arms) < 2:
        return record | {"no_verdict": "there is one arm, and nothing to compare it with"}
    if scoring.baseline not in arms:
        return record | {"no_verdict": f"the baseline, {scoring.baseline}, is not among the arms"}
    scored = results.arms if results else {}
    attributes = [a for a in plan.scheme.attributes.values() if a.name in judging.attributes]
    judge = judging.options
    known = expected_agreement(
        judge.model_name(plan.scheme.name), plan.scheme, judge.people or "whole"
    )
    poor = {a.name for a in attributes if ArmFacts(agreement=known).is_poorly_judged(a.name)}
    rows, comparisons = [], (len(attributes) - len(poor)) * (len(arms) - 1)
    for attribute in attributes:
        size = _size(plan, attribute)
        for arm in (name for name in arms if name != scoring.baseline):
            spread, change, reason = None, None, size.obstacle
            reason = "the judge is too poor for a verdict" if attribute.name in poor else reason
            if not reason and {arm, scoring.baseline} <= scored.keys():
                design = Design([scored[arm], scored[scoring.baseline]], scoring.count_stated)
                spread = measured_spread(design, scored[arm], scored[scoring.baseline], attribute)
            if not reason and (change := smallest_change(size, spread, comparisons)) is None:
                reason = "not even a fall to 0 would be detected"
            rows.append(
                {
                    "method": arm,
                    "attribute": attribute.name,
                    "change": change,
                    "clusters": len(size.prompts),
                    "prompts": sum(size.prompts),
                    "measured_on": spread.clusters if spread else 0,
                    "reason": reason or None,
                }
            )
    return record | {"detectable": rows}


def _size(plan: AuditPlan, attribute: Attribute) -> Size:
    """The clusters and seeds that count toward an attribute's score."""
    run, counts_stated = plan.run, plan.options.scoring.count_stated
    prompts = {prompt.text: prompt for prompt in plan.work.prompts}
    prompts |= {text: run.prompts[text] for _, text, _ in run.samples}
    clusters = (
        prompt.cluster
        for prompt in prompts.values()
        if counts_stated or attribute.name not in stated_classes(prompt, plan.scheme)
        if attribute.target_of(prompt.cluster)
    )
    seeds = len({*plan.work.seeds, *(seed for _, _, seed in run.samples)})
    return Size.of(clusters, seeds, plan.image.noise != PER_PROMPT)
