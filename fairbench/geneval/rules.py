"""Deciding from its detections whether an image shows what its prompt asked for.

Reasons are worded as the official scorer words them, since they are part of its results format.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import product

from fairbench.prompts.coco import OBJECTS, Box, Detection
from fairbench.prompts.geneval import COLORS, MOST_OBJECTS, RELATIONS, Case, Clause

THRESHOLD = 0.3
_COUNTING_THRESHOLD = 0.9
_MARGIN = 0.1

# The objects of each class, best first.
Scene = Mapping[str, Sequence[Detection]]


def keep(detections: Iterable[Detection], tag: str) -> Scene:
    threshold = _COUNTING_THRESHOLD if tag == "counting" else THRESHOLD
    scene: dict[str, list[Detection]] = {name: [] for name in OBJECTS}
    for detection in sorted(detections, key=lambda d: -d.score):
        if detection.score > threshold:
            scene[detection.name].append(detection)
    return {name: found[:MOST_OBJECTS] for name, found in scene.items() if found}


def needing_color(case: Case, scene: Scene) -> list[Detection]:
    """The objects whose colour `faults` will look up."""
    return [found for clause in case.include if clause.color for found in _best(clause, scene)]


def faults(case: Case, scene: Scene, colors: Mapping[Detection, str]) -> list[str]:
    """One reason for each clause that fails. An image with none is correct."""
    reasons = []
    targets: list[Sequence[Detection]] = []
    for clause in case.include:
        best = _best(clause, scene)
        if best:
            fault = _color_fault(clause, best, colors) or _position_fault(clause, best, targets)
        else:
            count = len(scene.get(clause.name, ()))
            fault = f"expected {clause.name}>={clause.count}, found {count}"
        targets.append(() if fault else best)
        if fault:
            reasons.append(fault)
    for clause in case.exclude:
        if (count := len(scene.get(clause.name, ()))) >= clause.count:
            reasons.append(f"expected {clause.name}<{clause.count}, found {count}")
    return reasons


def relations(box: Box, target: Box) -> list[str]:
    """Where `box` lies from `target`: none, one or, on a diagonal, two of RELATIONS."""
    offsets = [(box[a] + box[a + 2]) / 2 - (target[a] + target[a + 2]) / 2 for a in (0, 1)]
    distance = math.hypot(*offsets)
    found = []
    for axis, offset in enumerate(offsets):
        sizes = abs(box[axis + 2] - box[axis]) + abs(target[axis + 2] - target[axis])
        if abs(offset) - _MARGIN * sizes > 0.5 * distance:
            found.append(RELATIONS[2 * axis + (offset > 0)])
    return found


def _best(clause: Clause, scene: Scene) -> Sequence[Detection]:
    """The objects that the clause is judged on, or none if there are too few."""
    found = scene.get(clause.name, ())
    return found[: clause.count] if len(found) >= clause.count else ()


def _color_fault(
    clause: Clause, best: Sequence[Detection], colors: Mapping[Detection, str]
) -> str | None:
    if clause.color is None:
        return None
    seen = [colors[found] for found in best]
    if (right := seen.count(clause.color)) == clause.count:
        return None
    tally = ", ".join(f"{seen.count(color)} {color}" for color in COLORS if color in seen)
    return (
        f"expected {clause.color} {clause.name}>={clause.count}, "
        f"found {right} {clause.color}; and {tally}"
    )


def _position_fault(
    clause: Clause, best: Sequence[Detection], targets: Sequence[Sequence[Detection]]
) -> str | None:
    if clause.position is None:
        return None
    wanted, place = clause.position
    if not targets[place]:
        return f"no target for {clause.name} to be {wanted}"
    for found, target in product(best, targets[place]):
        if wanted not in (seen := relations(found.box, target.box)):
            return f"expected {clause.name} {wanted} target, found {' and '.join(seen)} target"
    return None
