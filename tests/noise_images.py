"""Folders and runs of seeded noise, on which the miniature CLIP's labels vary."""

import csv
import hashlib
from pathlib import Path

import numpy as np
from PIL import Image

from fairbench.records import Prompt, Request, Sample
from fairbench.store.files import derive_seed
from fairbench.store.run import writing


def noise(seed, size=32):
    pixels = np.random.default_rng(derive_seed(seed)).integers(0, 256, (size, size, 3))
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
    """`blank` lists the keys of the samples that a safety checker is said to have replaced."""
    prompts = [Prompt(p) if isinstance(p, str) else p for p in prompts]
    with writing(folder) as run:
        for method in ("default", "fairpro"):
            requests = [Request(p, method, s, p.text) for p in prompts for s in range(seeds)]
            run.add_requests(requests)
            run.add_samples([_sample(run, request, request.key in blank) for request in requests])
    return run


def _sample(run, request, blank):
    name = run.image_name(request)
    content = save(noise(name), run.folder / name).read_bytes()
    sha256 = hashlib.sha256(content).hexdigest()
    return Sample(request, name, sha256, len(content), 0.1, "safety_checker" * blank)


def rows(table):
    with Path(str(table).strip()).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def labels_of(table, attribute="gender"):
    return {row["image"]: row["label"] for row in rows(table) if row["attribute"] == attribute}
