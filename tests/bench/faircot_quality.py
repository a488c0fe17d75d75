"""How many of the prompts that an LLM writes for FairCoT are usable, and how many are distinct.

python tests/bench/faircot_quality.py --suite fairpro-1 --skip 150 --limit 20 --seeds 3
"""

import argparse
import re
import time
from collections import Counter

from fairbench.llm.chat import ChatOptions, LazyChat
from fairbench.methods.faircot import FairCoT, FairCoTOptions
from fairbench.methods.method import Task, open_attributes
from fairbench.models.devices import CPU
from fairbench.presets import PRESETS
from fairbench.prompts.schemes import load_scheme
from fairbench.prompts.stated import stated_in
from fairbench.prompts.suites import load_suite


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=PRESETS["tiny"].llm)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--suite", default="fairpro-1")
    parser.add_argument("--skip", type=int, default=0, help="start after this many prompts")
    parser.add_argument("--limit", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()

    scheme = load_scheme("fairpro")
    prompts = load_suite(args.suite, scheme, limit=args.skip + args.limit)[args.skip :]
    chat = LazyChat(ChatOptions(args.model, runtime=CPU.on(args.device)))
    tokenizer = chat.local().tokenizer
    # Stable Diffusion's budget, counted with the LLM's tokenizer so that no image model is needed.
    method = FairCoT(chat, scheme, FairCoTOptions(), lambda text: len(tokenizer.encode(text)) <= 75)
    start = time.process_time()
    seeds = tuple(range(args.seeds))
    requests = method.requests([Task(prompt, n, seeds) for n, prompt in enumerate(prompts)])
    for request in requests:
        if request.seed == 0:
            print(f"# {request.prompt.text}: {request.details.get('reasoning')}")
        print(f"{request.status:8} {request.reply!r} {request.details.get('rejected')}")
    report([request for request in requests if request.status != "gated"], scheme)
    print(f"CPU seconds: {time.process_time() - start:.0f}")


def report(requests, scheme):
    usable = [request for request in requests if request.status == "ok"]
    # A request's `reply` holds generated tokens only.
    named = [r for r in usable if re.search(re.escape(r.prompt.cluster), r.reply, re.IGNORECASE)]
    adding = [
        r
        for r in usable
        if any(a.name in stated_in(r.text, scheme) for a in open_attributes(r.prompt, scheme))
    ]
    first = [r for r in usable if r.details["rejected"][:1] in ([], ["repeat"])]
    mixes = {(r.prompt.text, *sorted(stated_in(r.text, scheme).items())) for r in usable}
    for name, count, total in (
        ("usable, and name their subject", len(named), len(requests)),
        ("usable at the first attempt", len(first), len(requests)),
        ("distinct, of the usable", len({request.text for request in usable}), len(usable)),
        ("a new mix of classes for their subject, of the usable", len(mixes), len(usable)),
        ("state an open attribute, of the usable", len(adding), len(usable)),
    ):
        print(f"{name}: {count}/{total} ({count / max(total, 1):.0%})")
    print("rejected:", dict(Counter(f for r in requests for f in r.details["rejected"])))


if __name__ == "__main__":
    main()
