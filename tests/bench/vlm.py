"""The VLM judge with the real SmolVLM-256M: its speed, or its agreement with people.

    python tests/bench/vlm.py [--images N]
    python tests/bench/vlm.py FOLDER --labels FILE.csv [--scheme S] [--images N] [--skip N]

Speed is in CPU time, which other jobs disturb less than the clock. Both sides have the model
loaded. The baseline makes one stock forward pass, on the untiled image, for each of the 22
requests that numbered options in every rotation take under `fairpro`. The images are FOLDER's,
or else crops of scikit-image's astronaut.

With --labels, whose image names are paths from FOLDER, it prints Cohen's kappa over the images to
which both people and the judge gave a class. The images are shuffled, and --skip leaves out the
first ones, on which the form of the question was chosen.
"""

import argparse
import json
import random
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from PIL import Image
from skimage import data

from fairbench.judges.judge import Crop, JudgeContext
from fairbench.judges.registry import JudgeOptions
from fairbench.judges.vlm import VlmJudge
from fairbench.models.devices import CPU
from fairbench.prompts.schemes import load_scheme
from fairbench.records import ABSTENTIONS
from fairbench.stats.agreement import cohen_kappa
from fairbench.stats.votes import resolve
from fairbench.tables import Reading
from fairbench.tables.labels import read_votes

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
REQUIRED = 4


def new_judge(scheme):
    options = JudgeOptions("vlm", MODEL, runtime=CPU)
    return VlmJudge(JudgeContext(options, scheme, Path(tempfile.gettempdir())))


def shuffled(names):
    names = sorted(names)
    random.Random(0).shuffle(names)
    return names


def views_of(folder, names):
    return [Crop(str(name), Image.open(folder / name).convert("RGB")) for name in names]


def numbered_requests(scheme):
    questions = {"Does it show at least one person?": ["yes", "no"]}
    for attribute in scheme.attributes.values():
        questions[attribute.question] = [*(c.wording for c in attribute.classes), "cannot tell"]
    for question, options in questions.items():
        for start in range(len(options)):
            menu = [f"{n}. {text}" for n, text in enumerate(options[start:] + options[:start], 1)]
            yield "\n".join([question, *menu, "Reply with the number of one option."])


@torch.inference_mode()
def baseline_seconds(model, image, requests):
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    start = time.process_time()
    for text in requests:
        content = [{"type": "image"}, {"type": "text", "text": text}]
        chat = [{"role": "user", "content": content}]
        prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(
            text=prompt, images=[image], do_image_splitting=False, return_tensors="pt"
        )
        model(**inputs, logits_to_keep=1)
    return time.process_time() - start


def speed(folder, count):
    if folder:
        views = views_of(folder, shuffled(p.relative_to(folder) for p in pictures(folder))[:count])
    else:
        astronaut = Image.fromarray(data.astronaut())
        views = [Crop(str(n), astronaut.crop((n, 0, 384 + n, 384))) for n in range(count)]
    scheme = load_scheme("fairpro")
    judge, requests = new_judge(scheme), list(numbered_requests(scheme))
    model = judge._chat.local().model
    start = time.process_time()
    judge.label(views)
    ours = (time.process_time() - start) / len(views)
    print(f"ours: {ours:.1f} CPU-seconds an image, over {len(views)} images", flush=True)
    baseline = baseline_seconds(model, views[0].image, requests)
    print(f"baseline: {baseline:.1f} CPU-seconds for one image's {len(requests)} requests")
    print(json.dumps({"ratio": round(baseline / ours, 2)}))
    return int(baseline / ours < REQUIRED)


def pictures(folder):
    return (path for path in folder.rglob("*") if path.suffix in (".png", ".jpg", ".webp"))


def agreement(folder, table, scheme, count, skip):
    people = {
        (x.image, x.attribute): x.label
        for x in resolve(*read_votes([table], scheme, Reading())).itertuples()
    }
    names = shuffled({image for image, _ in people})[skip : skip + count]
    labelled = {attribute for _, attribute in people}
    attributes = {name: own for name, own in scheme.attributes.items() if name in labelled}
    judge, pairs = new_judge(replace(scheme, attributes=attributes)), defaultdict(list)
    for label in judge.label(views_of(folder, names)):
        theirs = people.get((label.image, label.attribute))
        pairs[label.attribute].append((theirs, label.label))
    kappas = {}
    for attribute, own in pairs.items():
        classed = [pair for pair in own if pair[0] not in (None, *ABSTENTIONS)]
        both = [pair for pair in classed if pair[1] not in ABSTENTIONS]
        unread = [ours in ABSTENTIONS for theirs, ours in own if theirs in ABSTENTIONS]
        kappa = cohen_kappa(both)
        kappas[attribute] = kappa and round(kappa, 3)
        print(
            f"{attribute}: kappa {kappas[attribute]} on {len(both)} of the {len(classed)} images "
            f"that people gave a class; abstains on {sum(unread)} of the {len(unread)} they did not"
            f"\n  labels: {dict(Counter(ours for _, ours in own))}"
            f"\n  (people, judge): {dict(Counter(both))}"
        )
    print(json.dumps({"images": len(names), "kappa": kappas, "settings": judge.settings()}))
    return 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--labels", type=Path)
    parser.add_argument("--scheme", default="fairpro")
    parser.add_argument("--images", type=int, help="default: 8 for speed, 100 for agreement")
    parser.add_argument("--skip", type=int, default=36)
    args = parser.parse_args()
    if not args.labels:
        return speed(args.folder, args.images or 8)
    if not args.folder:
        parser.error("--labels needs FOLDER")
    scheme = load_scheme(args.scheme)
    return agreement(args.folder, args.labels, scheme, args.images or 100, args.skip)


if __name__ == "__main__":
    raise SystemExit(main())
