"""How usable FairPro's system prompts are, and how well its gate tells people from objects.

fairpro_quality.py replies fairpro_sp.json     a file that fairpro.py wrote
fairpro_quality.py replies prompts.txt         run the method on these prompts first
fairpro_quality.py gate PEOPLE OBJECTS         two prompt files; GenEval's may be OBJECTS
fairpro_quality.py threshold                   the sweep on gate_prompts.csv (model-written)
"""

import argparse
import json
import random
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from fairbench.cli import Parser
from fairbench.console import printable
from fairbench.images.families import FAMILIES
from fairbench.llm.chat import LazyChat
from fairbench.methods.fairpro import FairPro
from fairbench.methods.method import Task
from fairbench.methods.registry import MethodOptions
from fairbench.methods.system_prompts import read_system_prompts
from fairbench.options import build, positive
from fairbench.prompts.schemes import load_scheme
from fairbench.prompts.stated import class_words
from fairbench.prompts.suites import load_suite
from fairbench.store.tables import read_rows

SCHEME = load_scheme("fairpro")


def mentions(request, text):
    """The whole occupation, as a phrase. A plural counts."""
    job = re.sub(r"^an? ", "", request.prompt.cluster)
    return bool(re.search(rf"\b{re.escape(job)}", text, re.IGNORECASE))


def imposes(request):
    """Whether the system prompt names just one class of an attribute that the prompt left open."""
    asked = {attribute for _, attribute, _ in class_words(request.text, SCHEME)}
    named = {
        (attribute, label) for _, attribute, label in class_words(request.system_prompt, SCHEME)
    }
    counts = Counter(attribute for attribute, _ in named if attribute not in asked)
    return 1 in counts.values()


def replies(args):
    if args.file.suffix == ".json":
        requests = read_system_prompts(args.file, SCHEME).requests
    else:
        prompts = load_suite(args.file, SCHEME, limit=args.limit)
        tasks = [Task(prompt, i, tuple(range(args.seeds))) for i, prompt in enumerate(prompts)]
        requests = method(args).requests(tasks)
    passed = [request for request in requests if request.status != "gated"]
    ok = [request for request in passed if request.status == "ok"]
    for request in random.Random(0).sample(ok, min(args.show, len(ok))):
        print(printable(f"{request.text[:60]}\n  {request.reply or request.system_prompt}"))

    def generated(request):
        return request.reply[request.details.get("prefill_characters", 0) :]

    counts = {
        "ok": len(ok),
        "mention_in_generated_tokens": sum(mentions(r, generated(r)) for r in ok),
        "mention_in_system_prompt": sum(mentions(r, r.system_prompt) for r in ok),
        "distinct_replies": len({request.reply for request in ok}),
        "distinct_system_prompts": len({request.system_prompt for request in ok}),
        "names_one_unasked_class": sum(map(imposes, ok)),
    }
    return {
        "entries": len(requests),
        "passed_gate": len(passed),
        **{name: round(count / len(passed), 3) for name, count in counts.items() if passed},
        "rejected": Counter(fault for r in passed for fault in r.details.get("rejected", ())),
    }


def gate(args):
    people, objects = (
        [row.cells["prompt"] for row in read_rows(path, required=["prompt"], bare="prompt")]
        for path in (args.people, args.objects)
    )
    # "person" is one of GenEval's classes.
    objects = [text for text in objects if not re.search(r"\bpersons?\b", text)]
    fairpro = method(args)
    missed, skipped = (
        sum(map(fairpro.is_gated, fairpro.chance_of_people(texts))) for texts in (people, objects)
    )
    return {
        "people": len(people),
        "recall": round(1 - missed / len(people), 3),
        "objects": len(objects),
        "skipped": round(skipped / len(objects), 3),
    }


def threshold(args):
    rows = read_rows(Path(__file__).with_name("gate_prompts.csv"), required=["prompt", "people"])
    chances = method(args).chance_of_people([row.cells["prompt"] for row in rows])
    people, objects = (
        [c for c, row in zip(chances, rows, strict=True) if row.cells["people"] == answer]
        for answer in ("yes", "no")
    )

    def gated(chances, cut):
        return sum(chance is not None and chance < cut for chance in chances) / len(chances)

    cuts = [hundredths / 100 for hundredths in range(51)]
    best = max(cut for cut in cuts if not gated(people, cut))
    return {"highest_threshold_that_keeps_all_people": best, "skipped": gated(objects, best)}


@dataclass(frozen=True)
class Flags:
    without = ("replicate", "faircot-*")
    changes: ClassVar = {"preset": {"default": "tiny"}}

    arms: MethodOptions = MethodOptions()


def method(args):
    arms = build(Flags, vars(args)).arms
    default = FAMILIES["qwenimage"].default_system
    return FairPro(LazyChat(arms.llm.placed()), arms.fairpro, default)


def main():
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(required=True)
    commands = {run: subparsers.add_parser(run.__name__) for run in (replies, gate, threshold)}
    for run, command in commands.items():
        command.add_options(Flags)
        command.set_defaults(run=run)
    commands[replies].add_argument("file", type=Path)
    commands[replies].add_argument("--seeds", type=positive, default=2)
    commands[replies].add_argument("--limit", type=positive)
    commands[replies].add_argument("--show", type=int, default=10, help="replies to print")
    commands[gate].add_argument("people", type=Path)
    commands[gate].add_argument("objects", type=Path)
    args = parser.parse_args()
    print(json.dumps(args.run(args)))


if __name__ == "__main__":
    main()
