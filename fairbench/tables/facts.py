"""What a run knows of how an arm's images came to be. A label table that we write carries it."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, fields

from fairbench.errors import InputError
from fairbench.images.acceleration import image_cautions
from fairbench.images.families import Sampling
from fairbench.methods.replay import repeatability
from fairbench.methods.statuses import Statuses, count_statuses
from fairbench.prompts.schemes import Scheme
from fairbench.records import PER_PROMPT, REFUSED, Request
from fairbench.stats.results import ArmFacts
from fairbench.stats.stopping import Stopping, stored_stopping
from fairbench.store.files import digest
from fairbench.store.run import AUDIT, REJECTED, TAKES_SEED, Run
from fairbench.store.validation import validated

_SEEDED = "The image server accepted the seeds, and does not say whether it used them."
_UNSEEDED = "The image server takes no seed, so the arms are paired by prompt, and not by noise."


def arm_facts(run: Run, method: str) -> ArmFacts:
    requests = [request for key, request in run.requests.items() if key[0] == method]
    stopping = stored_stopping(run.facts)
    image, is_seeded = run.settings.get("image", {}), run.facts.get(TAKES_SEED, True)
    reference = run.facts.get(AUDIT, {}).get("references", {}).get(method, "")
    by_seed = bool(run.settings.get(f"methods/{method}", {}).get("own")) and _deals_texts(requests)
    return ArmFacts(
        quotas=by_seed or method in run.quota_methods,
        # A function that chooses by the seed ties the prompts together, as shared noise does.
        shares_noise=by_seed or (is_seeded and image.get("noise") != PER_PROMPT),
        stopping=stopping,
        no_verdict=_statuses(requests).no_verdict,
        miniature=run.miniature,
        sweep=reference.rpartition(":")[2].rpartition("[")[0],
        cautions=(
            *([_stopped_early(run, stopping)] if stopping else []),
            *image_cautions(image),
            *([_SEEDED if is_seeded else _UNSEEDED] if image.get("served") else []),
            *arm_cautions(run, method, method),
        ),
    )


def _deals_texts(requests: Sequence[Request]) -> bool:
    """Whether every prompt that was changed splits its seeds into the same counts of equal texts.

    There must be more than one text, and fewer than one a seed.
    """
    texts: dict[str, Counter[tuple[str, str | None]]] = defaultdict(Counter)
    for request in requests:
        texts[request.prompt.text][request.text, request.system_prompt] += 1
    changed = (own for prompt, own in texts.items() if set(own) != {(prompt, None)})
    splits = {tuple(sorted(own.values())) for own in changed}
    return len(splits) == 1 and all(1 < len(split) < sum(split) for split in splits)


def quotas_of(request: Request, run: Run, scheme: Scheme) -> dict[str, str]:
    """For each attribute, a key that is equal for a prompt's images that were asked for alike."""
    if classes := request.details.get("classes"):
        return {name: classes.get(name) or "(any)" for name in scheme.attributes}
    # A function that makes the image may treat each seed in its own way.
    has_function = "generate" in run.settings.get(f"images/{request.method}", {})
    key = "" if has_function else "text " + digest([request.text, request.system_prompt])[:8]
    return dict.fromkeys(scheme.attributes, key)


def _statuses(requests: Sequence[Request]) -> Statuses:
    return next(iter(count_statuses(requests).values()), Statuses())


def arm_cautions(run: Run, method: str, name: str) -> list[str]:
    """The same sentences go to the terminal, the scores and GenEval. They call the arm `name`."""
    found = _statuses([r for key, r in run.requests.items() if key[0] == method]).cautions(name)
    samples = [sample for key, sample in run.samples.items() if key[0] == method]
    if refused := sum(sample.blank == REFUSED for sample in samples):
        found.append(
            f"The server's moderation refused {refused:,} of {len(samples):,} images of {name}."
        )
    rejected = set(run.facts.get(REJECTED, {}).get(method, ()))
    if again := sum(digest(sample.request.key) in rejected for sample in samples if rejected):
        found.append(
            f"{again:,} of {len(samples):,} images of {name} came after the server had turned "
            "their request down. If that was its moderation, they are those that passed it."
        )
    if revised := sum(bool(sample.revised) for sample in samples):
        found.append(
            f"The server rewrote the prompt of {revised:,} of {len(samples):,} images of {name}."
        )
    if tiled := sum(sample.tiled for sample in samples):
        found.append(
            f"{tiled:,} images of {name} were decoded in tiles, which changes their pixels."
        )
    usual, own = run.settings.get("image", {}), run.settings.get(f"images/{method}", {})
    sampling = [field.name for field in fields(Sampling) if field.name in own]
    if changed := [key for key in sampling if own[key] != usual.get(key)]:
        found.append(f"{name} is another kind of pipeline, with other {', '.join(changed)}.")
    if any(value is False for value in repeatability(run, method).values()):
        found.append(
            f"The function of {name} is not repeatable, so an edit between two commands would have "
            "gone unnoticed."
        )
    return found


def _stopped_early(run: Run, plan: Stopping) -> str:
    sizes = Counter(method for method, _, _ in run.samples)
    made = sum(sizes[arm] for arm in plan.arms)
    count = f"{made:,} of {plan.images:,} images"
    if not plan.finished:
        text = f"has not finished its rounds ({count})"
    elif made < plan.images:
        text = f"stopped early, at {count}, which saved {plan.images - made:,}"
    else:
        text = "could have stopped early, and needed all its images"
    shared = (
        f", and its {plan.comparisons} comparisons share the 5%" if plan.comparisons > 1 else ""
    )
    return (
        f"The run {text}, under --until {','.join(plan.attributes)}. Its intervals are valid "
        f"after stopping, so they are wider{shared}. A change that stops a run tends to be "
        "overstated."
    )


def facts_cell(arm: str, facts: ArmFacts) -> str:
    """The facts that differ from those of any other table, as JSON, or "" if none does."""
    usual = asdict(ArmFacts())
    own = {name: value for name, value in asdict(facts).items() if value != usual[name]}
    return json.dumps({"arm": arm, **own}) if own else ""


def parse_facts(cell: str, where: str) -> tuple[str, ArmFacts]:
    hint = "Restore the cell from the table that fairbench wrote."
    try:
        document = json.loads(cell)
        arm = str(document.pop("arm"))
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise InputError(f"{where}: the column fairbench_arm is damaged.\n{hint}") from None
    return arm, validated(ArmFacts, document, where, "fairbench_arm", extra="ignore", hint=hint)
