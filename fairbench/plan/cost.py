"""What a plan has still to do, and how long that takes. Nothing here loads weights or writes."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from fairbench.hosted_generation import HostedGeneration
from fairbench.images.df11 import PUBLISHED
from fairbench.images.samples import to_generate
from fairbench.methods.faircot import stored_thought
from fairbench.methods.method import Task, reason_to_leave
from fairbench.methods.registry import split_methods
from fairbench.methods.requests import Arms
from fairbench.plan.audit_plan import AuditPlan
from fairbench.plan.detectable import detectable
from fairbench.plan.downloads import Download, PlannedModels, is_at_hand, is_cached
from fairbench.plan.judging import LabelJudging
from fairbench.plan.machine import cache_problems, run_disk, run_problems
from fairbench.records import PER_PROMPT
from fairbench.setups import open_setups
from fairbench.stats.stopping import round_sizes, visiting_order
from fairbench.store.ranks import ALONE


@dataclass(frozen=True)
class Replies:
    """The replies that an LLM has to write if each is usable at once.

    `most` has every retry, and `questions` are those that it answers in one token.
    """

    replies: int = 0
    most: int = 0
    questions: int = 0


def cost(plan: AuditPlan) -> dict[str, Any]:
    """The figures of `audit --dry-run`. docs/cost.md lists the keys."""
    options, work, run, models = plan.options, plan.work, plan.run, PlannedModels(plan)
    arms = models.open_arms()
    _require(models, arms)
    generated = _generated(plan, arms)
    methods = {name: _of_method(plan, name, generated[name]) for name in plan.methods}
    hours = [own["hours"] for own in methods.values()]
    downloads = _downloads(models, generates=bool(generated.total()))
    disk, images = (
        run_disk(models, fp32=options.runtime.device == "cpu"),
        sum(plan.lacking.values()),
    )
    # A judge labels a copy with its original, and GenEval scores each file.
    new = generated.total() if isinstance(plan.judging, LabelJudging) else images
    # A complete arm of the user's is kept without its code, and so is not among the methods.
    count = len({*plan.methods, *(x for x in split_methods(options.methods) if x in run.methods)})
    return {
        "images": images,
        "total_images": count * len(work.prompts) * len(work.seeds),
        "first_round_images": _first_round(plan) if plan.stopping else None,
        "model_images": generated.total(),
        "images_to_judge": new + plan.judging.left(run),
        "llm_replies": sum(own["replies"] for own in methods.values()),
        "hours": None if None in hours else round(sum(hours), 6),
        "arms": count,
        "prompts": len(work.prompts),
        "seeds": len(work.seeds),
        "methods": methods,
        "downloads": [asdict(row) for row in downloads],
        "disk": disk.record(),
        "missing": cache_problems(downloads) + run_problems(disk),
        **detectable(plan),
    }


def _require(models: PlannedModels, arms: Arms) -> None:
    """Make the audit's own checks of each stage whose models need no download."""
    plan = models.plan

    def at_hand(downloads: Sequence[Download]) -> bool:
        return all(is_at_hand(row.name) for row in downloads)

    if plan.image.is_hosted:
        HostedGeneration(plan.image, plan.methods, ALONE, plan.task).require(plan.run, Arms([]))
    elif at_hand(models.of_images(df11=False)):
        open_setups(plan.image, plan.methods, plan.task).require(plan.run, plan.methods)
    elif plan.run.samples:
        image = plan.image
        noise = {"noise": PER_PROMPT if image.noise == PER_PROMPT else None}
        chosen = {
            "model": models.name,
            **image.given_sampling,
            **image.acceleration.settings(),
        } | noise
        plan.run.require("image", plan.run.settings["image"] | chosen)
    if plan.run.requests and at_hand(models.of_prompts()):
        arms.require(plan.run)
    judging = plan.judging.on("cpu")
    is_stored = isinstance(judging, LabelJudging) and judging.table(plan.run).exists()
    if is_stored and not plan.options.judge.url and at_hand(models.of_judging()):
        judging.require(plan.run)


def _first_round(plan: AuditPlan) -> int:
    prompts = plan.work.prompts
    first = {prompt.text for prompt in visiting_order(prompts)[: round_sizes(len(prompts))[0]]}
    return sum(count for (_, text, _), count in plan.lacking.items() if text in first)


def _tasks(plan: AuditPlan, method: str) -> list[Task]:
    """The prompts with a request still to write."""
    run, tasks = plan.run, []
    for position, prompt in enumerate(plan.work.prompts):
        seeds = tuple(sorted(plan.seed_counts[prompt.text]))
        stored = (run.requests.get((method, prompt.text, seed)) for seed in seeds)
        done = {request.seed: request for request in stored if request}
        if len(done) < len(seeds):
            tasks.append(Task(run.prompts.get(prompt.text, prompt), position, seeds, done))
    return tasks


def _unwritten(plan: AuditPlan, task: Task) -> int:
    return sum(plan.seed_counts[task.prompt.text][seed] for seed in task.missing)


def _generated(plan: AuditPlan, arms: Arms) -> Counter[str]:
    """How many images each arm needs from the model. The others are copies.

    A request that an LLM or the user's code has yet to write is taken to be unlike any other.
    """
    requests = dict(plan.run.requests)
    for writer in arms.methods:
        spec = plan.methods[writer.name]
        if not (spec.uses_llm or spec.own):
            requests |= {r.key: r for r in writer.requests(_tasks(plan, writer.name))}
    known = (requests[key] for key in plan.lacking if key in requests)
    distinct = {request.key for request in to_generate(plan.run, known, ())}
    counts = Counter[str]()
    for key, count in plan.lacking.items():
        counts[key[0]] += count if key in distinct or key not in requests else 0
    return counts


def _of_method(plan: AuditPlan, name: str, generated: int) -> dict[str, Any]:
    timings = defaultdict(list)
    for (method, _, _), sample in plan.run.samples.items():
        if sample.seconds > 0:  # A copy takes none.
            timings[method].append(sample.seconds)
    timed = [name] if name in timings else []
    if not (timed or plan.methods[name].has_own_pipeline):
        timed = [other for other in timings if not plan.run.settings.get(f"images/{other}")]
    seconds = fmean(one for other in timed for one in timings[other]) if timed else None
    hours = generated * seconds / 3600 if seconds else None if generated else 0.0
    replies = {"fairpro": _fairpro_replies, "faircot": _faircot_replies}.get(name)
    return {
        "images": sum(count for key, count in plan.lacking.items() if key[0] == name),
        "model_images": generated,
        **asdict(replies(plan, _tasks(plan, name)) if replies else Replies()),
        "seconds_per_image": seconds and round(seconds, 4),
        "timed_on": timed,
        "hours": hours and round(hours, 6),
    }


def _fairpro_replies(plan: AuditPlan, tasks: Sequence[Task]) -> Replies:
    options, images, questions = plan.options.arms.fairpro, 0, 0
    for task in tasks:
        if options.gate_threshold and not task.done:
            questions += len(re.split(r"(?<=[.!?])\s+", task.prompt.text.strip()))
        if not any(request.status == "gated" for request in task.done.values()):
            images += _unwritten(plan, task)
    replies = images * (options.num_candidates if options.select_best else 1)
    most = images * options.num_candidates * (options.attempts if options.temperature else 1)
    return Replies(replies, most, questions + 2 * replies * options.select_best)


def _faircot_replies(plan: AuditPlan, tasks: Sequence[Task]) -> Replies:
    options = plan.options.arms.faircot
    varied = [task for task in tasks if not reason_to_leave(task.prompt, plan.scheme)]
    unreasoned = sum(not stored_thought(task) for task in varied)
    replies = unreasoned + sum(_unwritten(plan, task) for task in varied)
    most = replies * (options.writer.attempts if options.writer.temperature else 1)
    # The LLM names the area of a prompt whose own is not in the pool.
    return Replies(replies, most + unreasoned * (options.select == "area"))


def _downloads(models: PlannedModels, *, generates: bool) -> list[Download]:
    """With no GPU to plan for, DFloat11 is taken only if it is asked for or cached."""
    placement, published = models.plan.image.placement, PUBLISHED.get(models.name)
    df11 = placement.df11 == "on" or bool(placement.offload_blocks)
    if placement.df11 == "auto" and published and models.sizes.df11:
        df11 = df11 or is_cached(published)
    rows = models.downloads(df11) if generates else [*models.of_prompts(), *models.of_judging()]
    return [row for row in rows if row.left > 0 or not (row.cached or is_at_hand(row.name))]
