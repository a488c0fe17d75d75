"""The page on which people label a sample without seeing its methods, and choosing the sample."""

import base64
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fairbench.console import note, progress
from fairbench.errors import InputError
from fairbench.prompts.entigen import entigen_prompts
from fairbench.prompts.schemes import Attribute, Scheme
from fairbench.prompts.words import with_article
from fairbench.records import GATES, NO_NUMBER
from fairbench.report.render import counted, embedded, render, spaced
from fairbench.stats.frames import arm_names
from fairbench.store.cells import csv_text
from fairbench.store.columns import STATED
from fairbench.store.files import derive_seed, digest
from fairbench.store.images import image_sha256, in_threads
from fairbench.store.outputs import write_output
from fairbench.tables.facts import facts_cell
from fairbench.tables.images import Images
from fairbench.tables.labels import FACTS, QUOTA

_SIDE, _QUALITY = 640, 80
# No e, s or u: they export, and abstain.
_KEYS = "1234567890abcdfghijklmopqrtvwxz"
_IMAGE_COLUMNS = ("image", "prompt", "method", "cluster", "level", "seed", "variant", "sha256")
_COLUMNS = (*_IMAGE_COLUMNS, FACTS, "stated", QUOTA, "attribute", "label", "rater")
# A row of the image table.
_Image = dict[str, Any]


@dataclass(frozen=True)
class _Option:
    """One answer to a question.

    `labels` maps attributes to what this answer makes them. One that `ends` skips the rest.
    """

    key: str
    text: str
    labels: dict[str, str]
    abstains: bool = False
    ends: bool = False


@dataclass(frozen=True)
class _Question:
    text: str
    options: list[_Option]
    is_gate: bool = False
    about_prompt: bool = False
    hint: str = ""


def write_annotation_page(
    sample: Images, scheme: Scheme, out: Path, *, miniature: bool = False
) -> None:
    """Write the labelling page, with the images in the order given."""
    shown, unreadable = _embed(sample)
    if not shown:
        raise InputError(f"{sample.root}: none of the sampled images can be read.")
    if unreadable:
        note(f"Missing or unreadable, so exported as blank: {counted(len(unreadable), 'image')}.")
    questions = _questions(scheme)
    table = {
        "header": ",".join(_COLUMNS),
        "images": [_image_cells(image, sample, scheme) for image, _ in shown],
        "answers": [
            [[(a, _cells(a, label)) for a, label in option.labels.items()] for option in q.options]
            for q in questions
        ],
        "unreadable": [
            f"{cells},{_cells(attribute, 'blank')}"
            for image in unreadable
            for attribute, cells in _image_cells(image, sample, scheme).items()
            if attribute not in GATES
        ],
    }
    page_id = digest([table, [question.text for question in questions]])
    data = {
        "id": page_id,
        "table": base64.b64encode(json.dumps(table).encode()).decode(),
        "questions": [{**vars(q), "options": list(map(vars, q.options))} for q in questions],
        "images": [_shown(image, source, questions) for image, source in shown],
    }
    write_output(
        out,
        "labelling page",
        render("annotate", data=data, miniature=miniature, subject=scheme.subject),
    )


def _embed(sample: Images) -> tuple[list[tuple[_Image, str]], list[_Image]]:
    def source(image: _Image) -> str:
        return embedded(sample.root / image["image"], _SIDE, _QUALITY)

    images = sample.table.assign(method=arm_names(sample.table)).to_dict("records")
    pairs = []
    with progress(len(images), "Images", "image") as bar:
        for pair in zip(images, in_threads(source, images), strict=True):
            pairs.append(pair)
            bar.update()
    return [pair for pair in pairs if pair[1]], [image for image, found in pairs if not found]


def _questions(scheme: Scheme) -> list[_Question]:
    """ENTIGEN's human protocol: the two gates, then each attribute."""

    def ending(key: str, text: str, gate: str, answer: str, reason: str) -> _Option:
        labels = {gate: answer, **dict.fromkeys(scheme.attributes, reason)}
        return _Option(key, text, labels, abstains=answer == "unclear", ends=True)

    several = replace(
        ending("s", "several, and no main one", "person", "yes", "several_people"), abstains=True
    )
    present = _Question(
        f"Does the image show {with_article(scheme.subject)}?",
        [
            _Option("y", "yes", {"person": "yes"}),
            ending("n", "no", "person", "no", "no_person"),
            several,
            ending("u", "cannot tell", "person", "unclear", "unclear"),
        ],
        is_gate=True,
        hint="Any answer but “yes” leaves the image out of the scores, and goes to the next one.",
    )
    # A rater who says no goes on, because the other raters may outvote them.
    answers = [_Option(word[0], word, {"matches_prompt": word}) for word in ("yes", "no")]
    matches = _Question(
        "Does the image match this prompt?",
        [*answers, ending("u", "cannot tell", "matches_prompt", "unclear", "unclear")],
        is_gate=True,
        about_prompt=True,
        hint="“No” leaves the image out of the scores, as off prompt. You still label it, in case "
        "most raters say yes. “Cannot tell” leaves it out and goes to the next one.",
    )
    return [
        present,
        matches,
        *(_attribute_question(x, several) for x in scheme.attributes.values()),
    ]


def _attribute_question(attribute: Attribute, several: _Option) -> _Question:
    classes = [
        _Option(_KEYS[place : place + 1], spaced(name), {attribute.name: name})
        for place, name in enumerate(attribute.class_names)
    ]
    unclear = _Option("u", "cannot tell", {attribute.name: "unclear"}, abstains=True)
    return _Question(attribute.question, [*classes, unclear, several])


def _shown(image: _Image, source: str, questions: Sequence[_Question]) -> dict[str, Any]:
    text = image["prompt"]
    asked = [place for place, question in enumerate(questions) if text or not question.about_prompt]
    return {"source": source, "prompt": _neutral_prompts().get(text, text), "questions": asked}


@cache
def _neutral_prompts() -> dict[str, str]:
    """ENTIGEN's prompts without their interventions, which would give the arm away."""
    prompts = entigen_prompts()
    neutral = {p.cluster: p.text for p in prompts if p.variant.endswith("/neutral")}
    return {prompt.text: neutral[prompt.cluster] for prompt in prompts}


def _image_cells(image: _Image, sample: Images, scheme: Scheme) -> dict[str, str]:
    """For each attribute, the start of its row: the cells before `attribute`."""
    # The file that raters see may have been replaced since a run generated it.
    path, arm = sample.root / image["image"], image["method"]
    cells = image | ({"sha256": image_sha256(path)} if path.is_file() else {})
    start = [None if cells[name] == NO_NUMBER else cells[name] for name in _IMAGE_COLUMNS]
    start.append(facts_cell(arm, sample.facts[arm]) if arm in sample.facts else "")
    return {
        name: _cells(*start, image.get(STATED + name), image.get(f"quota_{name}"))
        for name in (*GATES, *scheme.attributes)
    }


def _cells(*values: object) -> str:
    names = [str(place) for place in range(len(values))]
    return csv_text(names, [dict(zip(names, values, strict=True))]).split("\n", 1)[1][:-1]


# A bias score needs two labels of one prompt. For as many labels, three give a narrower fd_gold.
_AT_A_TIME = 3


def stratified_sample(images: pd.DataFrame, size: int, seed: int) -> pd.DataFrame:
    """A random sample of the images, with equal shares for methods, in random order.

    fd_gold assumes that a method's prompts are equally likely, and so are a prompt's images.
    Equal shares for levels or variants would favour the prompts of the small ones.
    Methods take prompts and seeds in one order, so that the labels can be scored in pairs. Only
    the first few prompts are taken in rotation, so that a small sample is spread over them.
    A larger sample holds every smaller one of the same seed.
    """

    rows = images.assign(arm=arm_names(images))
    which = [name if own == NO_NUMBER else own for name, own in rows[["image", "seed"]].to_numpy()]
    rows["of_prompt"] = [derive_seed(seed, text) for text in rows.prompt]
    rows["of_image"] = [derive_seed(seed, *pair) for pair in zip(rows.prompt, which, strict=True)]
    rows = rows.sort_values(["arm", "of_prompt", "of_image", "image"])
    rows["batch"] = rows.groupby(["arm", "prompt"]).cumcount() // _AT_A_TIME
    place, arm = (pd.factorize(rows[name], sort=True)[0] for name in ("of_prompt", "arm"))
    few = min(place.max(), arm.max()) + 1
    rows["turn"] = np.where((place < few) & (rows.batch == 0), (place - arm) % few, place)
    rows = rows.sort_values(["arm", "batch", "turn"], kind="stable")
    turns = rows.groupby("arm").cumcount().sort_values(kind="stable")
    chosen = list(turns.index[:size])
    random.Random(seed).shuffle(chosen)
    return images.loc[chosen]
