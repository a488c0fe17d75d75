"""Reading what a command stored, by the formats in docs/reference.md alone."""

import csv
import json
from pathlib import Path

import numpy as np
from PIL import Image


def rows(path):
    """The rows of a JSON Lines or CSV file. A file that does not exist has none."""
    path = Path(path)
    if not path.exists():
        return []
    with path.open(encoding="utf-8-sig", newline="") as file:
        if path.suffix == ".csv":
            return list(csv.DictReader(file))
        return [json.loads(line) for line in file]


def manifest(run):
    return json.loads(Path(run, "run.json").read_text())


def settings(run, section):
    """One section of a run's settings, such as "image" or "methods/fairpro"."""
    return manifest(run)["settings"][section]


def requests(run):
    """Each request by (method, prompt, seed)."""
    found = rows(Path(run, "requests.jsonl"))
    return {(row["method"], row["prompt"]["text"], row["seed"]): row for row in found}


def samples(run):
    """Each image's record by (method, prompt, seed)."""
    found = rows(Path(run, "samples.jsonl"))
    return {(row["method"], row["prompt"], row["seed"]): row for row in found}


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image).astype(int)


def images(run):
    """Each image's pixels by (method, prompt, seed)."""
    return {key: pixels(Path(run, row["image"])) for key, row in samples(run).items()}


def labels(folder):
    """The rows of the only label table in a run or a judged folder."""
    (table,) = Path(folder, "labels").glob("*.csv")
    return rows(table)
