"""What a run has stored about how an arm's images came to be, as cautions."""

from dataclasses import fields

from fairbench.images.families import Sampling
from fairbench.methods.replay import repeatability
from fairbench.methods.statuses import Statuses, count_statuses
from fairbench.store.run import Run


def arm_statuses(run: Run, method: str) -> Statuses:
    own = count_statuses(request for key, request in run.requests.items() if key[0] == method)
    return own.get(method, Statuses())


def arm_cautions(run: Run, method: str, name: str) -> list[str]:
    """The same sentences go to the terminal, the scores and GenEval. They call the arm `name`."""
    found = arm_statuses(run, method).cautions(name)
    if tiled := sum(sample.tiled for key, sample in run.samples.items() if key[0] == method):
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
