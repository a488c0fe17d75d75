"""What `audit --dry-run` prints."""

import json
import os
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from fairbench.cli.doctor import storage_lines
from fairbench.console import MINIATURE_WARNING, note, printable
from fairbench.plan import cost as planned
from fairbench.plan.audit_plan import make_plan
from fairbench.plan.options import AuditOptions
from fairbench.stats.layout import SCREEN

_Record = dict[str, Any]


def print_cost(options: AuditOptions, *, as_json: bool) -> None:
    # A launcher's ranks are not joined, so none of them can wait for another.
    if os.environ.get("WORLD_SIZE", "1") != "1" and os.environ.get("RANK", "0") != "0":
        return
    cost = planned.cost(make_plan(options))
    parts = (_images(cost), _replies(cost), _hours(cost), _storage(cost), _detectable(cost))
    text = "\n\n".join("\n".join(map(_wrapped, part)) for part in parts)
    if options.set_aside:
        note(f"The audit would set aside: {', '.join(options.set_aside)}.")
    print(json.dumps(cost, indent=2) if as_json else printable(text))


def _wrapped(line: str) -> str:
    indent = "  " if line.startswith(" ") else ""
    return textwrap.fill(
        line, SCREEN, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _images(cost: _Record) -> Iterator[str]:
    methods = cost["methods"]
    yield (
        f"Images still to generate: {cost['images']:,} of {cost['total_images']:,} "
        f"({cost['arms']} arm(s) x {cost['prompts']:,} prompt(s) x {cost['seeds']:,} seed(s))"
    )
    if cost["images"]:
        yield "  " + ", ".join(f"{name} {own['images']:,}" for name, own in methods.items())
    if (least := cost["first_round_images"]) is not None:
        yield f"  With --until, that is the most. The least is the first round's {least:,}."
    if copies := cost["images"] - cost["model_images"]:
        yield f"  {copies:,} of them are copies for identical requests, and take no time."
    bound = "at most " if cost["images"] else ""
    yield f"Images still to judge: {bound}{cost['images_to_judge']:,}"


def _replies(cost: _Record) -> Iterator[str]:
    asking = {name: own for name, own in cost["methods"].items() if own["most"]}
    yield "LLM replies still needed: " + (f"about {cost['llm_replies']:,}" if asking else "none")
    for name, own in asking.items():
        questions = f", and {own['questions']:,} one-token answers" if own["questions"] else ""
        most = f"at most {own['most']:,} with retries"
        yield f"  {name}: about {own['replies']:,} ({most}){questions}"
    if asking:
        yield "  A prompt that is gated needs no reply, and its images are copies of the default's."


def _hours(cost: _Record) -> Iterator[str]:
    left = {name: own for name, own in cost["methods"].items() if own["model_images"]}
    if not left:
        yield "Hours of generating: none."
        return
    if not any(own["timed_on"] for own in left.values()):
        yield "Hours: unknown, since this run has no timings for these images yet."
        yield "  To get some, audit a few prompts first with --limit, and then raise the limit."
        return
    total = "unknown" if cost["hours"] is None else f"about {_duration(cost['hours'])}"
    yield f"Hours of generating on one device, by this run's own timings: {total}"
    for name, own in left.items():
        if not own["timed_on"]:
            yield f"  {name}: no timings of its pipeline yet"
            continue
        others = "" if own["timed_on"] == [name] else f", as timed on {', '.join(own['timed_on'])}"
        each = f"{own['seconds_per_image']:.3g} s an image"
        yield f"  {name}: {_duration(own['hours'])} at {each}{others}"
    yield "  Divide by the number of devices. Loading, encoding, the LLM and the judge are extra."


def _duration(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.1f} hours"
    return f"{hours:.3f} hours ({hours * 3600:,.0f} s)"


def _storage(cost: _Record) -> list[str]:
    return [*storage_lines(cost), *cost["missing"]]


def _detectable(cost: _Record) -> Iterator[str]:
    title = "Smallest detectable change in fd_corrected (80% power, 5% among all comparisons)"
    if cost["no_verdict"]:
        yield f"{title}: none. There can be no verdict: {cost['no_verdict']}."
        return
    yield f"{title}, once every image is there:"
    alike = defaultdict(list)
    for row in cost["detectable"]:
        size = f"{row['clusters']:,} clusters, {row['prompts']:,} prompts"
        basis = f"measured on {row['measured_on']:,}" if row["measured_on"] else "assumed"
        text = f"none: {row['reason']}"
        if row["change"] or row["measured_on"]:
            text = (f"about {row['change']:.3f}" if row["change"] else text) + f" ({size}; {basis})"
        alike[row["attribute"], text].append(row["method"])
    for (attribute, text), methods in alike.items():
        yield f"  {attribute} ({', '.join(methods)}): {text}"
    if any(row["change"] and not row["measured_on"] for row in cost["detectable"]):
        yield (
            "  Assumed, for want of labels: two classes, and a fall from 0.70 with occupations as "
            "varied as in Fair Diffusion's gender counts."
        )
    if any(row["measured_on"] for row in cost["detectable"]):
        yield "  Measured: from the paired differences of so many of this run's clusters."
    if cost["miniature"]:
        yield f"  {MINIATURE_WARNING}"
