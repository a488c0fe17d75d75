"""The comparisons that --until asks for."""

from collections.abc import Sequence

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.judges.judge import JudgeContext
from fairbench.judges.runner import JudgeRunner
from fairbench.plan.judging import LabelJudging
from fairbench.prompts.schemes import Scheme
from fairbench.prompts.suites import Workload, geneval_cases
from fairbench.stats.intervals import FIRST_LOOK
from fairbench.stats.results import ArmFacts
from fairbench.stats.stopping import MARGIN, Stopping, UntilOptions, round_sizes, stored_stopping
from fairbench.store.cells import canonical
from fairbench.store.columns import attribute_synonyms
from fairbench.store.run import Run


def plan_stopping(
    options: UntilOptions,
    work: Workload,
    scheme: Scheme,
    names: Sequence[str],
    baseline: str,
    run: Run,
) -> Stopping | None:
    """The comparisons that --until asks for, if a run of this size can stop early.

    `scheme` has the intersections.
    """
    if not options.attributes:
        if options.margin is not None:
            raise InputError("--margin is for stopping early. Give --until too, or drop it.")
        return None
    if geneval_cases(work.suite):
        raise InputError("--until decides on bias, which a GenEval suite lacks. Drop one of them.")
    known = {canonical(name): name for name in scheme.attributes}
    known = attribute_synonyms(scheme.attributes) | known
    if unknown := [name for name in options.attributes if canonical(name) not in known]:
        raise InputError(
            f"--until: there is no attribute {unknown[0]!r}. "
            f"Name some of {','.join(scheme.attributes)}."
        )
    if baseline not in names or len(names) < 2:
        raise InputError(
            f"--until compares methods with the baseline, {baseline}, and generates both.\n"
            "Name it and at least one other in --methods, or name another --baseline."
        )
    if len(work.seeds) < 2:
        raise InputError("--until needs --seeds 2 or more: one image of a prompt has no bias.")
    stored = stored_stopping(run.facts)
    margin = (stored.margin if stored else MARGIN) if options.margin is None else options.margin
    if margin >= 1:
        raise InputError(f"--margin {margin:g}: bias runs from 0 to 1. Give one such as {MARGIN}.")
    clusters = len({prompt.cluster for prompt in work.prompts})
    if clusters < FIRST_LOOK or len(round_sizes(len(work.prompts))) == 1:
        note(
            f"Warning: --until first looks after {FIRST_LOOK} occupations, and this suite has "
            f"{clusters}. It is run whole, with the usual intervals."
        )
        return None
    attributes = sorted({known[canonical(name)] for name in options.attributes})
    methods = sorted(name for name in names if name != baseline)
    return Stopping(attributes, methods, baseline, margin, len(work.prompts), len(work.seeds))


def require_labelled(plan: Stopping | None, labelled: Sequence[str]) -> None:
    """An attribute that the judge passes over would never be decided."""
    for name in plan.attributes if plan else ():
        if name not in labelled and not set(name.split("+")) <= set(labelled):
            raise InputError(
                f"--until {name}: this judge labels only {', '.join(labelled)}.\n"
                "Name some of those, or use --judge vlm."
            )


def require_trusted(plan: Stopping, judging: LabelJudging, run: Run) -> None:
    """An attribute on which the judge is known to be poor would never be decided."""
    context = JudgeContext(judging.options, judging.scheme, run.folder / "embeddings")
    facts = ArmFacts(agreement=JudgeRunner(context).agreement())
    if poor := list(filter(facts.is_poorly_judged, plan.attributes)):
        raise InputError(
            f"--until {','.join(poor)}: this judge agrees too poorly with people for a verdict.\n"
            "Name other attributes, or use another judge."
        )
