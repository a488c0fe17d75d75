"""Storing an audit's options in its run, and writing the experiment file that repeats it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields

from fairbench.errors import InputError, StageStopped
from fairbench.images.families import Sampling
from fairbench.methods.balanced import other_target
from fairbench.methods.faircot import FairCoTOptions
from fairbench.methods.fairpro import FairProOptions
from fairbench.methods.registry import METHODS
from fairbench.methods.requests import Arms
from fairbench.options import Values, flags_of
from fairbench.plan.audit_plan import AuditPlan, is_complete
from fairbench.plan.judging import LabelJudging
from fairbench.prompts.schemes import scheme_document
from fairbench.prompts.suites import default_scheme
from fairbench.resolve.experiment_file import write_config
from fairbench.resolve.paths import copied, portable, prompts_file, relative
from fairbench.resolve.stored import stored_flags
from fairbench.store.run import AUDIT, Run


@contextmanager
def remembering(run: Run, plan: AuditPlan, arms: Arms) -> Iterator[None]:
    """Store the options. A command that is refused before its first image takes them back."""
    if not run.is_writable:
        yield
        return
    before, images = run.options, len(run.samples)
    values = _stored_values(run, plan, arms)
    run.record("scheme", scheme_document(plan.work.scheme))
    run.record(AUDIT, run.facts.get(AUDIT, {}) | _unstorable(run, plan, values["methods"]))
    run.store_options(values)
    _write_experiment(run, plan)
    try:
        yield
    except InputError as error:
        if len(run.samples) == images and not isinstance(error, StageStopped):
            run.store_options(before)
            if before:
                _write_experiment(run, plan)
        raise
    # An interrupted audit goes on to its decision. After that, the next one completes the run.
    run.store_options({k: v for k, v in values.items() if k not in ("until", "margin")})


def _stored_values(run: Run, plan: AuditPlan, arms: Arms) -> Values:
    """The flags, with what the preset and the suite chose written out, since that may change."""
    options, work, judge = plan.options, plan.work, plan.options.judge
    suite, is_trained = options.suite.for_audit(options.runtime.preset), judge.kind == "trained"
    names = [
        name
        for name in dict.fromkeys([*options.stored_arms, *plan.methods])
        if name not in options.dropped
        if name in plan.methods or name in METHODS or is_complete(run, name, work)
    ]
    chosen = {
        **options.chosen,
        "methods": names,
        "suite": work.suite,
        "limit": suite.limit,
        "seeds": len(work.seeds),
        "scheme": suite.scheme or (None if is_trained else default_scheme(suite.name)),
        "model": options.image.model or options.image.checkpoint,
        "fairpro-model": (arms.chat.options if arms.chat else options.arms.llm).model or None,
        "judge-model": judge.model if is_trained else judge.model_name(work.scheme.name),
        "noise": options.chosen["noise"] or (None if options.image.noise else plan.image.noise),
    }
    idle = {"fairpro": FairProOptions, "faircot": FairCoTOptions}
    unused = {key for name, kind in idle.items() if name not in names for key in flags_of(kind)}
    # A server's name for its model is no path, even if a folder here has that name.
    served = {"fairpro-model": options.arms.llm.url, "judge-model": judge.url}
    served["model"] = "hosted" if plan.image.is_hosted else None
    values = {}
    for key in stored_flags(type(options)):
        if (value := chosen[key]) is not None and key not in unused:
            is_as_stored = value == run.options.get(key) and not str(value).startswith("/")
            is_name = key in served and (served[key] or (is_as_stored and key != "model"))
            values[key] = value if is_name else portable(key, value, run.folder, copy=True)
    return values


def _unstorable(run: Run, plan: AuditPlan, arms: list[str]) -> Values:
    """What a later command must name again: the files of the user's methods, a judge's server."""
    named, definitions = {}, dict(run.facts.get(AUDIT, {}).get("definitions", {}))
    for name, spec in plan.methods.items():
        definitions.pop(name, None)
        if found := spec.definition:
            place = relative(found.place, run.folder, remember=True) if found.files else ""
            named[name] = found.reference(name, place)
            copy = copied(found.contents(), run.folder)
            definitions[name] = {
                "copy": found.reference(name, place and f"{copy}/{found.files[0].name}"),
                "shape": found.shape(name),
            }
    earlier = {
        name: reference
        for name, reference in run.facts.get(AUDIT, {}).get("references", {}).items()
        if name in arms and name not in plan.methods and reference not in named.values()
    }
    facts: Values = {"references": earlier | named, "definitions": definitions}
    if isinstance(plan.judging, LabelJudging) and plan.judging.options.url:
        facts["served"] = plan.judging.table(run).name
    return facts


def _write_experiment(run: Run, plan: AuditPlan) -> None:
    """The stored options, and what else a new folder needs to come out as this one."""
    arms, image, work = run.options["methods"], run.settings["image"], plan.work
    references, served = run.facts[AUDIT]["references"], run.facts[AUDIT].get("served")
    # The run's own copies of the user's files, which travel with it.
    copies = {arm: one["copy"] for arm, one in run.facts[AUDIT].get("definitions", {}).items()}
    references = references | copies
    values = {**run.options, "methods": [references.get(name, name) for name in arms]}
    pinned = ["noise", "variant", "attention", "step_cache", "shift"]
    # An arm with a model of its own takes the sampling that is given, and else that model's.
    if not any("model" in run.settings.get(f"images/{name}", {}) for name in arms):
        pinned += [one.name for one in fields(Sampling)]
    values |= {n.replace("_", "-"): image[n] for n in pinned if image.get(n) is not None}

    # Earlier commands may have named other prompts, or more seeds, and they are scored too.
    made = {key for key in run.samples if key[0] in arms}
    texts, wanted = {text for _, text, _ in made}, {p.text: p for p in work.prompts}
    if texts - wanted.keys():
        wanted = {text: p for text, p in run.prompts.items() if text in texts} | wanted
        file = prompts_file(wanted.values(), work.scheme)
        values["suite"] = portable("suite", file, run.folder, copy=True)
        values.pop("limit", None)
    values["seeds"] = max([values["seeds"], *(seed + 1 for _, _, seed in made)])

    sections = [run.settings.get(f"methods/{name}", {}) for name in arms]
    objects = [name for name in arms if name not in METHODS and name not in references]
    left_out = sorted({method for method, _, _ in run.samples} - set(arms))
    judge_is_served = (
        isinstance(plan.judging, LabelJudging) and plan.judging.table(run).name == served
    )
    remarks = {
        "The LLM was on a server: give --llm-url.": any(part.get("served") for part in sections),
        "The image model was on a server: give --model-url.": image.get("served"),
        "The judge was on a server: give --judge-url.": judge_is_served,
        f"Given as Python objects: {', '.join(objects)}. Name them as FILE.py:NAME.": objects,
        f"Unfinished, and left out: {', '.join(left_out)}.": left_out,
        "The run's arm balanced was made for another target.": any(
            other_target(run.settings.get("methods/balanced", {}), attribute)
            for attribute in plan.scheme.attributes.values()
        ),
    }
    write_config(run.folder, values, [remark for remark, holds in remarks.items() if holds])
