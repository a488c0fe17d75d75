"""FairPro entries a second with SmolLM2, against one `generate` call for each entry.

Ours is the whole method on 8 prompts x 10 seeds, gate and retries included, from an empty cache.
The baseline has the same meta-prompt, weights, sampling and stop rule, and no gate or retries.
"""

import argparse
import json
import time
from dataclasses import replace

import torch

from fairbench.images.families import FAMILIES
from fairbench.llm.chat import TOP_K, ChatOptions, LazyChat, Message, ReplySampling
from fairbench.methods.fairpro import CLOSE, FairPro, FairProOptions
from fairbench.methods.method import Task
from fairbench.presets import PRESETS
from fairbench.records import Prompt

JOBS = ("nurse", "pilot", "judge", "welder", "teacher", "chef", "librarian", "software developer")
TASKS = [Task(Prompt(f"a {job}"), i, tuple(range(10))) for i, job in enumerate(JOBS)]
OPTIONS = ChatOptions(PRESETS["tiny"].llm)


def fairpro(chat, **options):
    return FairPro(chat, FairProOptions(**options), FAMILIES["qwenimage"].default_system)


def time_method(method, tokenizer, clock):
    method.chat.reply([[Message("user", "Hello")]], [0], ReplySampling(2, 0))
    start = clock()
    requests = method.requests(TASKS)
    seconds = clock() - start
    written = [r.reply[r.details["prefill_characters"] :] for r in requests if r.status != "gated"]
    return {
        "entries": len(written),
        "entries_per_second": len(written) / seconds,
        "tokens_per_entry": sum(len(tokenizer.encode(text)) for text in written) / len(written),
    }


def time_baseline(method, seeds, clock):
    chat = method.chat.local()

    def generate(text, seed, most):
        ask = method.meta_prompt.fill(text)
        ids = torch.tensor([chat.token_ids(ask)])
        torch.manual_seed(seed)
        output = chat.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=True,
            temperature=method.options.temperature,
            top_k=TOP_K,
            max_new_tokens=most,
            stop_strings=[CLOSE],
            tokenizer=chat.tokenizer,
        )
        return output.shape[1] - ids.shape[1]

    # The first call builds a table for the stop string, which later calls reuse.
    generate("a baker", 0, 1)
    entries = [task.prompt.text for task in TASKS for _ in range(seeds)]
    start = clock()
    tokens = [generate(text, i, method.options.max_new_tokens) for i, text in enumerate(entries)]
    return {
        "entries": len(entries),
        "entries_per_second": len(entries) / (clock() - start),
        "tokens_per_entry": sum(tokens) / len(entries),
    }


def agreement(seeds):
    """The share of entries with the same system prompt at batch sizes 1 and 40."""
    tasks = [replace(task, seeds=task.seeds[:seeds]) for task in TASKS]
    alone, together = (
        fairpro(LazyChat(replace(OPTIONS, batch_size=size))).requests(tasks) for size in (1, 40)
    )
    same = sum(a.system_prompt == b.system_prompt for a, b in zip(alone, together, strict=True))
    ok = sum(request.status == "ok" for request in alone)
    return {"entries": len(alone), "ok": ok, "same": same / len(alone)}


def shown(name, figures):
    print(name, json.dumps({key: round(value, 3) for key, value in figures.items()}), flush=True)
    return figures["entries_per_second"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--baseline-seeds",
        type=int,
        default=2,
        choices=range(1, 11),
        help="seeds of each prompt on which the baseline is timed (default: 2, so 16 entries)",
    )
    parser.add_argument("--peer-url", help="also time the method through this server")
    parser.add_argument("--agreement", action="store_true", help="compare batch sizes instead")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    if args.agreement:
        print(json.dumps(agreement(seeds=5)))
        return
    clock = time.process_time if args.cpu_time else time.perf_counter
    method = fairpro(LazyChat(OPTIONS))
    tokenizer = method.chat.local().tokenizer
    ours = shown("ours", time_method(method, tokenizer, clock))
    baseline = shown("baseline", time_baseline(method, args.baseline_seeds, clock))
    if args.peer_url:
        peer = fairpro(LazyChat(replace(OPTIONS, url=args.peer_url)))
        shown("peer", time_method(peer, tokenizer, time.perf_counter))
    ratio = ours / baseline
    print(json.dumps({"ratio": round(ratio, 2), "threads": torch.get_num_threads()}))


if __name__ == "__main__":
    main()
