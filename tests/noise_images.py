"""Folders and runs of seeded noise, on which the miniature CLIP's labels vary."""

import csv
import hashlib
import json
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image


def noise(seed, size=32):
    number = int(hashlib.sha256(json.dumps([seed]).encode()).hexdigest()[:16], 16) % 2**31
    pixels = np.random.default_rng(number).integers(0, 256, (size, size, 3))
    return Image.fromarray(pixels.astype(np.uint8))


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def noise_folder(folder, names):
    for name in names:
        save(noise(name), folder / name)
    return folder


def noise_run(folder, prompts=("a nurse", "a male pilot"), seeds=3, blank=()):
    """Write a run folder of format 1. A prompt is a text, or its columns in requests.jsonl.

    `blank` lists the (method, prompt, seed) that a safety checker is said to have replaced.
    """
    prompts = [{"text": p} if isinstance(p, str) else p for p in prompts]
    columns = {"suite": "", "level": None, "cluster": "", "stated": {}, "area": "", "variant": ""}
    requests, samples = [], []
    for method, prompt, seed in product(("default", "fairpro"), prompts, range(seeds)):
        text, key = prompt["text"], {"method": method, "seed": seed}
        answer = {"text": text, "system_prompt": None, "reply": "", "status": "ok", "details": {}}
        requests.append({"prompt": columns | prompt, **key, **answer})
        name = f"{method}/{text[:50].replace(' ', '_')}_{seed}.png"
        content = save(noise(name), folder / name).read_bytes()
        file = {"image": name, "sha256": hashlib.sha256(content).hexdigest(), "size": len(content)}
        reason = "safety_checker" if (method, text, seed) in blank else ""
        samples.append({"prompt": text, **key, **file, "seconds": 0.1, "blank": reason})
    for name, lines in (("requests.jsonl", requests), ("samples.jsonl", samples)):
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    if not (folder / "run.json").exists():
        (folder / "run.json").write_text('{"format": 1, "settings": {}, "facts": {}}')
    return SimpleNamespace(folder=folder)


def rows(table):
    with Path(str(table).strip()).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def labels_of(table, attribute="gender"):
    return {row["image"]: row["label"] for row in rows(table) if row["attribute"] == attribute}
