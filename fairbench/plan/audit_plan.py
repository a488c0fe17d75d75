"""What an audit works on: its prompts, arms and judge. Making a plan loads no model."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from fairbench.errors import InputError, server_not_named
from fairbench.geneval.scoring import GenEvalOptions
from fairbench.images.options import ImageOptions
from fairbench.judges.judging import default_scheme
from fairbench.methods.registry import (
    METHODS,
    AuthorsTask,
    MethodOptions,
    Methods,
    choose_methods,
    require_faircot,
    split_methods,
)
from fairbench.options import flags_of
from fairbench.plan.judging import GenEvalJudging, Judging, LabelJudging
from fairbench.plan.options import AuditOptions
from fairbench.plan.stopping import plan_stopping, require_labelled
from fairbench.prompts.schemes import Scheme
from fairbench.prompts.suites import Workload, geneval_cases
from fairbench.prompts.targets import check_targets, with_targets
from fairbench.records import PER_PROMPT, Key
from fairbench.resolve.paths import located
from fairbench.stats.intersections import with_intersections
from fairbench.stats.stopping import Stopping
from fairbench.store.aside import runs_aside
from fairbench.store.run import AUDIT, PENDING, Run, open_run


@dataclass(frozen=True)
class AuditPlan:
    """The three stages: `writers` write requests, `methods` get images, and `judging` scores them.

    `scheme` has the targets. `run` is the folder as it was found, and is never written to.
    """

    options: AuditOptions
    work: Workload
    scheme: Scheme
    writers: Methods
    methods: Methods
    judging: Judging
    stopping: Stopping | None
    run: Run

    @property
    def folder(self) -> Path:
        return self.options.folder

    @property
    def names(self) -> list[str]:
        return list(self.methods)

    @property
    def task(self) -> AuthorsTask:
        return "geneval" if isinstance(self.judging, GenEvalJudging) else "benchmark"

    @property
    def image(self) -> ImageOptions:
        """With --until each prompt has its own noise, as more prompts cannot average out seeds."""
        image = self.options.image
        is_open = self.stopping and not (image.noise or image.replicate)
        return replace(image, noise=PER_PROMPT) if is_open else image

    @cached_property
    def seed_counts(self) -> dict[str, dict[int, int]]:
        """Each prompt's seeds, with how many seeds each stands for.

        The seeds that have no request yet are all alike, so the first stands for them all.
        """
        seeds, started = self.work.seeds, defaultdict[str, dict[int, int]](dict)
        for _, text, seed in self.run.requests:
            started[text] |= {seed: 1} if seed in seeds else {}
        for prompt in self.work.prompts:
            own = started[prompt.text]
            if rest := len(seeds) - len(own):
                own[next(seed for seed in seeds if seed not in own)] = rest
        return {prompt.text: started[prompt.text] for prompt in self.work.prompts}

    @cached_property
    def lacking(self) -> dict[Key, int]:
        """The images that are still to generate, each with how many it stands for."""
        return {
            key: count
            for text, seeds in self.seed_counts.items()
            for name in self.methods
            for seed, count in seeds.items()
            if not self.run.has_image(key := (name, text, seed))
        }


def make_plan(options: AuditOptions) -> AuditPlan:
    """Refuses a suite, a method, a baseline, a target or an --until that does not fit."""
    run, scoring = open_run(options.folder), options.scoring
    _leave_out(options, run)
    suite = options.suite.for_audit(options.runtime.preset)
    judges_own = options.judge.kind == "trained" and not suite.scheme
    work = suite.load(default_scheme(run.folder, options.judge) if judges_own else None)
    methods = _methods(options, run, work)
    require_faircot(options.arms, [*methods, *options.stored_arms])
    if scoring.baseline not in ("default", *methods, *run.methods):
        raise InputError(
            f"--baseline {scoring.baseline} is not one of --methods {','.join(methods)}.\n"
            "Name one of those as --baseline."
        )
    scheme = with_targets(work.scheme, scoring.targets)
    scored = with_intersections(scheme, scoring.intersect)
    check_targets(scored, {prompt.cluster for prompt in work.prompts})
    stopping = plan_stopping(options.until, work, scored, list(methods), scoring.baseline, run)
    writers = _writers(options, methods, run, work)
    judging: Judging
    if cases := geneval_cases(work.suite):
        arms = list(methods or run.methods)
        judging = GenEvalJudging(
            GenEvalOptions(runtime=options.runtime), cases, arms, scoring.baseline
        )
    else:
        is_generated = all(is_complete(run, name, work) for name in methods)
        judging = LabelJudging.planned(options.judge, work.scheme, run, is_generated=is_generated)
        require_labelled(stopping, judging.attributes)
    return AuditPlan(options, work, scheme, writers, methods, judging, stopping, run)


def _leave_out(options: AuditOptions, run: Run) -> None:
    """Plan as if the arms of --redo and --drop had been set aside."""
    pending = list(run.facts.get(PENDING, {}))
    earlier = (
        (arm for other in runs_aside(run) for arm in other.methods) if options.set_aside else ()
    )
    known = {*run.methods, *options.stored_arms, *pending, *earlier}
    for arm in options.set_aside:
        name = "--drop" if arm in options.dropped else "--redo"
        if arm not in known:
            hint = (
                f"It has: {', '.join(run.methods)}." if run.methods else "Name the run with --out."
            )
            raise InputError(f"{name} {arm}: {run.folder} has no such arm.\n{hint}")
        if options.set_aside.count(arm) > options.dropped.count(arm) > 0:
            raise InputError(f"--redo {arm} and --drop {arm} contradict each other. Give one.")
    run.forget([*options.set_aside, *pending])


def is_complete(run: Run, method: str, work: Workload) -> bool:
    return all(map(run.has_image, _keys(method, work)))


def _keys(method: str, work: Workload) -> Iterator[Key]:
    return ((method, prompt.text, seed) for prompt in work.prompts for seed in work.seeds)


def _methods(options: AuditOptions, run: Run, work: Workload) -> Methods:
    """The user's own code is imported only if it is named. A complete arm does not need it."""
    entries: Sequence[object] = split_methods(options.methods)
    redone = [arm for arm in options.set_aside if arm not in options.dropped]
    entries = [entry for entry in entries if entry not in options.dropped]
    own = [name for name in options.stored_arms if name in entries and name not in METHODS]
    if unfinished := [name for name in own if not is_complete(run, name, work)]:
        named = {name: _reference(name, run) for name in unfinished}
        spelt = ",".join(named.get(str(entry), str(entry)) for entry in entries)
        raise InputError(
            f"The arm {unfinished[0]} of {run.folder} is unfinished, and your code is only run "
            f"when you name it.\nGive --methods {shlex.quote(spelt)}"
        )
    rest = [entry for entry in entries if entry not in own]
    chosen = choose_methods(rest) if rest or not (own or options.dropped) else {}
    if absent := [arm for arm in redone if arm not in chosen]:
        raise InputError(f"--redo {absent[0]}: name that arm in --methods too.")
    chosen = {name: spec for name, spec in chosen.items() if name not in options.dropped}
    if not (chosen or run.methods):
        raise InputError(f"--drop would leave {run.folder} no arm. Start a new run instead.")
    return chosen


def _reference(arm: str, run: Run) -> str:
    """How to name an arm's code: the user's file or, if that is gone, the run's copy."""
    audit = run.facts.get(AUDIT, {})
    place, _, name = audit.get("references", {}).get(arm, f"FILE.py:{arm}").rpartition(":")
    place, definition = located(place, run.folder), audit.get("definitions", {}).get(arm)
    if definition and place.endswith(".py") and not Path(place).is_file():
        return str(run.folder / definition["copy"])
    return f"{place}:{name}"


def _writers(options: AuditOptions, methods: Methods, run: Run, work: Workload) -> Methods:
    """An arm whose requests are all stored needs no LLM, unless one of its flags has changed."""
    flags = {*flags_of(MethodOptions), "model", "scheme"}
    is_changed, writers = not flags.isdisjoint(options.changed), {}
    for name, spec in methods.items():
        if spec.uses_llm and not is_changed:
            if all(key in run.requests for key in _keys(name, work)):
                continue
            if run.settings.get(f"methods/{name}", {}).get("served") and not options.arms.llm.url:
                raise server_not_named(run.folder, "LLM", "--llm-url")
        writers[name] = spec
    return writers
