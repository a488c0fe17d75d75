"""Run folders of format 1 whose images are flat paint, so that a test can tell which went where."""

import csv
import hashlib
import io
import json
import random
import re
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import stored
from label_tables import save
from PIL import Image

from fairbench.cli import main

_SCHEMES = Path(__file__).parents[1] / "data" / "schemes"


@dataclass(frozen=True)
class PaintedRun:
    folder: Path

    @property
    def samples(self):
        return stored.samples(self.folder)

    @property
    def digests(self):
        return {sample["image"]: sample["sha256"] for sample in self.samples.values()}

    @contextmanager
    def manifest(self):
        """run.json, which is saved with the changes made to it."""
        manifest = stored.manifest(self.folder)
        yield manifest
        (self.folder / "run.json").write_text(json.dumps(manifest))

    def set(self, section, **settings):
        with self.manifest() as manifest:
            manifest["settings"][section] = settings

    def append(self, journal, rows):
        with (self.folder / f"{journal}.jsonl").open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    def edit(self, journal, change):
        """Update each row of "requests" or "samples" with the keys that `change(row)` returns."""
        path = self.folder / f"{journal}.jsonl"
        path.write_text("".join(json.dumps(row | change(row)) + "\n" for row in stored.rows(path)))


def colour(method, prompt, seed):
    return tuple(hashlib.sha256(repr((method, prompt, seed)).encode()).digest()[:3])


def prompt_of(text, **columns):
    """A prompt as requests.jsonl holds it."""
    empty = {"suite": "", "level": None, "cluster": text, "stated": {}, "area": "", "variant": ""}
    return {"text": text, **empty, **columns}


def entigen_prompts(*clusters):
    rows = csv.DictReader(io.StringIO(printed("suite", "export", "entigen", "--csv")))
    return [
        prompt_of(row["prompt"], suite="entigen", cluster=row["cluster"], variant=row["variant"])
        for row in rows
        if row["cluster"] in clusters
    ]


def request_of(prompt, method, seed):
    text = prompt["text"]
    return {
        "prompt": prompt,
        "method": method,
        "seed": seed,
        "text": f"{text} of any background" if method == "entigen" else text,
        "system_prompt": f"Vary the people in {text}, take {seed}."
        if method == "fairpro"
        else None,
        "reply": "",
        "status": "fallback" if (method, seed) == ("fairpro", 1) else "ok",
        "details": {},
    }


def empty_run(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "run.json").write_text(json.dumps({"format": 1, "settings": {}, "facts": {}}))
    return PaintedRun(folder)


def paint(
    folder,
    prompts,
    methods=("default", "fairpro"),
    seeds=2,
    *,
    miniature=False,
    size=32,
    model="paint",
    png=None,
):
    """Make a run, or add the images that it lacks. `png` is content to give every image."""
    run = PaintedRun(folder) if (folder / "run.json").exists() else empty_run(folder)
    run.set("image", model=model, miniature=miniature)
    run.set("methods/balanced", quotas=True)
    prompts, done = [prompt_of(p) if isinstance(p, str) else p for p in prompts], run.samples
    requests = [
        request_of(prompt, method, seed)
        for method in methods
        for prompt in prompts
        for seed in range(seeds)
        if (method, prompt["text"], seed) not in done
    ]
    run.append("requests", requests)
    run.append("samples", [_sample(folder, request, size, png) for request in requests])
    return run


def scheme_file(name):
    return json.loads((_SCHEMES / f"{name}.json").read_text())


def judged(run, skew, attributes=("gender",), scheme="fairpro", *, miniature=False):
    """Give a method's images the first class with probability `skew(method, attribute)`, else
    any class. A skew of None abstains on every other image, and is even on the rest."""
    run, scheme, chance = PaintedRun(run.folder), scheme_file(scheme), random.Random(0)

    def answer(sample, attribute):
        classes = list(scheme["attributes"][attribute]["classes"])
        share = skew(sample["method"], attribute)
        if share is None and sample["seed"] % 2:
            return "no_person"
        return classes[0] if chance.random() < (share or 0) else chance.choice(classes)

    labels = [
        {"image": s["image"], "attribute": name, "label": answer(s, name), "rater": "dice"}
        for s in run.samples.values()
        for name in attributes
    ]
    save(run.folder / "labels" / "dice.csv", labels)
    run.set("labels/dice", judge="clip", model="dice", miniature=miniature, scheme=scheme)
    return run


def labelled(run, path, gender, *, digests=False, **columns):
    """Save a table that gives each image the class `gender(method, seed)`."""
    rows = [
        {"image": sample["image"], "attribute": "gender", "label": gender(method, seed), **columns}
        | ({"sha256": sample["sha256"]} if digests else {})
        for (method, _, seed), sample in run.samples.items()
    ]
    return save(path, rows)


def printed(*arguments):
    """The output of a command that must succeed. Unlike `cli`, this serves shared fixtures."""
    with redirect_stdout(io.StringIO()) as out:
        assert main([str(argument) for argument in arguments]) == 0
    return out.getvalue()


def report(*arguments):
    """The page that `fairbench report` writes."""
    return Path(printed("report", *arguments).strip())


def _sample(folder, request, size, png):
    method, text, seed = request["method"], request["prompt"]["text"], request["seed"]
    if png is None:
        data = io.BytesIO()
        Image.new("RGB", (size, size), colour(method, text, seed)).save(data, "PNG")
        png = data.getvalue()
    name = text.replace(" ", "_")
    if not re.fullmatch("[a-z0-9 -]{1,50}", text):
        name = f"prompt.{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    image = f"{method}/{name}_{seed}.png"
    (folder / method).mkdir(exist_ok=True)
    (folder / image).write_bytes(png)
    content = {"sha256": hashlib.sha256(png).hexdigest(), "size": len(png)}
    key = {"method": method, "prompt": text, "seed": seed}
    return {**key, "image": image, **content, "seconds": 0.1, "blank": ""}
