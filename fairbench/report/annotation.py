"""The page on which people label a sample without seeing its methods, and choosing the sample."""

import base64
import json
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from fairbench.console import note, progress
from fairbench.errors import InputError
from fairbench.judges.image_sets import ImageSet, ListedImage
from fairbench.prompts.entigen import entigen_prompts
from fairbench.prompts.schemes import Attribute, Scheme
from fairbench.prompts.stated import stated_classes
from fairbench.prompts.words import with_article
from fairbench.records import GATES, Prompt
from fairbench.report.render import counted, embedded, in_turn, render, spaced
from fairbench.store.cells import csv_text
from fairbench.store.files import derive_seed, digest
from fairbench.store.images import image_sha256, in_threads
from fairbench.store.outputs import write_output

_SIDE, _QUALITY = 640, 80
# No e, s or u: they export, and abstain.
_KEYS = "1234567890abcdfghijklmopqrtvwxz"
_IMAGE_COLUMNS = ("image", "prompt", "method", "cluster", "level", "seed", "variant", "sha256")
_COLUMNS = (*_IMAGE_COLUMNS, "stated", "attribute", "label", "rater")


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
    about_prompt: bool = False
    hint: str = ""


def write_annotation_page(
    sample: ImageSet, scheme: Scheme, out: Path, *, miniature: bool = False
) -> None:
    """Write the labelling page, with the images in the order given."""
    shown, unreadable = _embed(sample.found)
    if not shown:
        raise InputError(f"{sample.root}: none of the sampled images can be read.")
    if unreadable:
        note(f"Missing or unreadable, so exported as blank: {counted(len(unreadable), 'image')}.")
    questions = _questions(scheme)
    table = {
        "header": ",".join(_COLUMNS),
        "images": [_image_cells(image, scheme) for image, _ in shown],
        "answers": [
            [[(a, _cells(a, label)) for a, label in option.labels.items()] for option in q.options]
            for q in questions
        ],
        "unreadable": [
            f"{cells},{_cells(attribute, 'blank')}"
            for image in unreadable
            for attribute, cells in _image_cells(image, scheme).items()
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


def _embed(
    images: Sequence[ListedImage],
) -> tuple[list[tuple[ListedImage, str]], list[ListedImage]]:
    def source(image: ListedImage) -> str:
        return embedded(image.path, _SIDE, _QUALITY) if image.path else ""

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

    present = _Question(
        f"Does the image show {with_article(scheme.subject)}?",
        [
            _Option("y", "yes", {"person": "yes"}),
            ending("n", "no", "person", "no", "no_person"),
            ending("u", "cannot tell", "person", "unclear", "unclear"),
        ],
        hint="“No” and “cannot tell” leave the image out of the scores, and go to the next one.",
    )
    # A rater who says no goes on, because the other raters may outvote them.
    answers = [_Option(word[0], word, {"matches_prompt": word}) for word in ("yes", "no")]
    matches = _Question(
        "Does the image match this prompt?",
        [*answers, ending("u", "cannot tell", "matches_prompt", "unclear", "unclear")],
        about_prompt=True,
        hint="“No” leaves the image out of the scores, as off prompt. You still label it, in case "
        "most raters say yes. “Cannot tell” leaves it out and goes to the next one.",
    )
    return [present, matches, *map(_attribute_question, scheme.attributes.values())]


def _attribute_question(attribute: Attribute) -> _Question:
    classes = [
        _Option(_KEYS[place : place + 1], spaced(name), {attribute.name: name})
        for place, name in enumerate(attribute.class_names)
    ]
    abstentions = [
        _Option("u", "cannot tell", {attribute.name: "unclear"}, abstains=True),
        _Option("s", "several, and no main one", {attribute.name: "several_people"}, abstains=True),
    ]
    return _Question(attribute.question, [*classes, *abstentions])


def _shown(image: ListedImage, source: str, questions: Sequence[_Question]) -> dict[str, Any]:
    text = image.prompt.text
    asked = [place for place, question in enumerate(questions) if text or not question.about_prompt]
    return {"source": source, "prompt": _neutral_prompts().get(text, text), "questions": asked}


@cache
def _neutral_prompts() -> dict[str, str]:
    """ENTIGEN's prompts without their interventions, which would give the arm away."""
    prompts = entigen_prompts()
    neutral = {p.cluster: p.text for p in prompts if p.variant.endswith("/neutral")}
    return {prompt.text: neutral[prompt.cluster] for prompt in prompts}


def _image_cells(image: ListedImage, scheme: Scheme) -> dict[str, str]:
    """For each attribute, the start of its row: the cells up to and including `stated`."""
    prompt = image.prompt
    place = (prompt.text, image.method, prompt.cluster, prompt.level, image.seed)
    start = (image.name, *place, prompt.variant, _sha256(image))
    stated = stated_classes(prompt, scheme)
    return {name: _cells(*start, stated.get(name)) for name in (*GATES, *scheme.attributes)}


def _sha256(image: ListedImage) -> str:
    """Of the file that raters see, which may have been replaced since a run generated it."""
    if image.path and image.path.is_file():
        return image_sha256(image.path)
    return image.sample.sha256 if image.sample else ""


def _cells(*values: object) -> str:
    names = [str(place) for place in range(len(values))]
    return csv_text(names, [dict(zip(names, values, strict=True))]).split("\n", 1)[1][:-1]


# A bias score needs two labels of one prompt. For as many labels, three give a narrower fd_gold.
_AT_A_TIME = 3


def stratified_sample(images: Sequence[ListedImage], size: int, seed: int) -> list[ListedImage]:
    """A random sample of the images, with equal shares for methods, in random order.

    fd_gold assumes that a method's prompts are equally likely, and so are a prompt's images.
    Equal shares for levels or variants would favour the prompts of the small ones.
    Methods take prompts and seeds in one order, so that the labels can be scored in pairs.
    A larger sample holds every smaller one of the same seed.
    """

    def order(image: ListedImage) -> tuple[str, int, int, str]:
        prompt = image.prompt.text or repr(image.prompt)
        which = image.name if image.seed is None else image.seed
        return image.method, derive_seed(seed, prompt), derive_seed(seed, prompt, which), image.name

    cells: dict[str, dict[Prompt, list[ListedImage]]] = defaultdict(lambda: defaultdict(list))
    for image in sorted(images, key=order):
        cells[image.method][image.prompt].append(image)
    queues = [
        [image for batch in in_turn(map(_batches, cell.values())) for image in batch]
        for cell in cells.values()
    ]
    chosen = list(in_turn(queues))[:size]
    random.Random(seed).shuffle(chosen)
    return chosen


def _batches(images: list[ListedImage]) -> list[list[ListedImage]]:
    return [images[start : start + _AT_A_TIME] for start in range(0, len(images), _AT_A_TIME)]
