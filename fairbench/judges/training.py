"""Fitting a judge to a label table, and measuring it on images that it has not seen."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import cohen_kappa_score
from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold

from fairbench.console import note, some_images
from fairbench.errors import InputError
from fairbench.judges.judge import JudgeContext, image_stage, whole_images
from fairbench.judges.label_files import remembered
from fairbench.judges.people import PeopleFinder
from fairbench.judges.registry import BACKBONE, JudgeOptions
from fairbench.judges.trained import (
    INDEX,
    Features,
    Head,
    Trained,
    note_unseen,
    read_trained,
    write_trained,
)
from fairbench.prompts.schemes import Scheme
from fairbench.records import ABSTENTIONS
from fairbench.stage import in_batches, one_worker, run_stage
from fairbench.stats.votes import resolve
from fairbench.store.files import locked
from fairbench.store.images import DecodedImage, hashes, list_files
from fairbench.store.text import read_json
from fairbench.tables import Reading
from fairbench.tables.labels import read_votes
from fairbench.tables.paths import Pattern, locate

FOLDS = 5
_INNER_FOLDS = 3
# Inverse penalties, for features that are scaled to a length of about 1.
_STRENGTHS = (1.0, 10.0, 100.0, 1000.0)


@dataclass(frozen=True)
class Validation:
    """Out-of-fold agreement. `commonest` is the accuracy of always giving the commonest class."""

    attribute: str
    labels: int
    accuracy: float
    kappa: float
    commonest: float
    recall: dict[str, float]


def can_fit(labels: np.ndarray, images: np.ndarray) -> bool:
    """Whether two classes have an image for every fold."""
    return sum(len(set(images[labels == name])) >= FOLDS for name in set(labels)) >= 2


def fit(features: np.ndarray, labels: np.ndarray, images: np.ndarray, seed: int) -> Head:
    """Fit a logistic regression head, with its penalty chosen by cross-validation.

    Classes weigh the same, or the judge would lean to the skew of the sample that it saw.
    """
    features = features.astype(np.float64)
    mean = features.mean(0)
    scale = (features.std(0) + 1e-6) * np.sqrt(features.shape[1])
    scaled = (features - mean) / scale
    # The solution lies in the span of the examples, which is small when they are few.
    basis = np.linalg.svd(scaled, full_matrices=False).Vh
    search = GridSearchCV(
        LogisticRegression(class_weight="balanced", max_iter=1000),
        {"C": _STRENGTHS},
        scoring=_balanced_log_likelihood,
        cv=_folds(labels, images, _INNER_FOLDS, seed),
        error_score="raise",
    )
    model = search.fit(scaled @ basis.T, labels).best_estimator_
    weight = model.coef_ @ basis / scale
    bias = model.intercept_ - weight @ mean
    if len(model.classes_) == 2:  # sklearn keeps one row for two classes.
        weight, bias = np.vstack([-weight, weight]) / 2, np.hstack([-bias, bias]) / 2
    return Head(tuple(model.classes_.tolist()), weight, bias)


def validate(
    attribute: str, features: np.ndarray, labels: np.ndarray, images: np.ndarray, seed: int
) -> Validation:
    """Cross-validate the head of one attribute.

    Scaling and penalty are chosen inside each fold, and an image's people stay together.
    """
    guesses = np.empty_like(labels)
    for train, test in _folds(labels, images, FOLDS, seed):
        head = fit(features[train], labels[train], images[train], seed)
        logits = features[test] @ head.weight.T + head.bias
        guesses[test] = np.array(head.classes)[logits.argmax(1)]
    right = guesses == labels
    names, counts = np.unique(labels, return_counts=True)
    return Validation(
        attribute=attribute,
        labels=len(labels),
        accuracy=float(right.mean()),
        kappa=float(cohen_kappa_score(labels, guesses)),
        commonest=float(counts.max() / len(labels)),
        recall={str(name): float(right[labels == name].mean()) for name in names},
    )


def _folds(
    labels: np.ndarray, images: np.ndarray, count: int, seed: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    splitter = StratifiedGroupKFold(count, shuffle=True, random_state=seed)
    with warnings.catch_warnings():
        # A rare class stays in: leaving it out would flatter the judge.
        warnings.filterwarnings("ignore", "The least populated class")
        return [fold for fold in splitter.split(labels, labels, images) if len(fold[1])]


def _balanced_log_likelihood(
    model: LogisticRegression, features: np.ndarray, labels: np.ndarray
) -> float:
    logs = np.log(model.predict_proba(features).clip(1e-12))
    seen = [(i, labels == name) for i, name in enumerate(model.classes_) if name in labels]
    return float(np.mean([logs[rows, i].mean() for i, rows in seen])) if seen else 0.0


_ENOUGH = f"two classes with {FOLDS} or more images each"


def train_judge(
    folder: Path,
    table: Path,
    scheme: Scheme,
    out: Path,
    options: JudgeOptions,
    seed: int = 0,
    reading: Reading | None = None,
) -> list[Validation]:
    """Fit a judge, write it to `out`, and return its cross-validated agreement.

    `options.model` is the backbone. Features are kept in `out`, so a second fit is quick.
    """
    _check_output(out)
    earlier = _earlier(out)
    people = options.people or "whole"
    labels = _examples(folder, table, scheme, people, reading or Reading())
    _trainable(labels, scheme, table)
    files = dict(zip(labels.key, labels.path, strict=True))
    location = options.model or (earlier.backbone["location"] if earlier else BACKBONE)
    # The backbone is named by now, so it starts on a CPU under any preset.
    context = JudgeContext(replace(options, model=location), scheme, out / "embeddings")
    features = Features(location, context, earlier)
    finder = PeopleFinder(context) if people != "whole" else None
    with locked(out / ".lock", out):
        vectors = _extract(files, features, finder, people, options.batch_size, out)
        found = labels[labels.person_index < [len(vectors[key]) for key in labels.key]]
        if lost := set(labels.image) - set(found.image):
            note(
                f"Left out {len(lost):,} image(s), such as {min(lost)}: blank, unreadable, or the "
                "labelled person was not found."
            )
        heads, validations = {}, []
        for name, rows in _trainable(found, scheme, table, explain=True).items():
            matrix = np.array([vectors[x.key][x.person_index] for x in rows.itertuples()])
            validations.append(validate(name, matrix, *_columns(rows), seed))
            heads[name] = fit(matrix, *_columns(rows), seed)
            note_unseen(name, heads[name], scheme)
        if Path(location).expanduser().is_dir():
            location = str(features.source.folder.resolve())
        backbone = {**features.source.settings(), "location": location}
        measured = list(map(vars, validations))
        write_trained(out, Trained(scheme, people, backbone, features.kind, heads, measured))
    return validations


def _check_output(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Name a folder for the judge.")
    if (out / INDEX).exists() and "cross_validation" not in read_json(out / INDEX):
        raise InputError(f"{out / INDEX} is not a trained judge's. Name another folder with --out.")


def _earlier(out: Path) -> Trained | None:
    """The judge that is being fitted again. A damaged one is simply replaced."""
    with suppress(InputError):
        return read_trained(out)
    return None


def _examples(
    folder: Path, table: Path, scheme: Scheme, people: str, reading: Reading
) -> pd.DataFrame:
    """The usable labels, each with its image's `path` and SHA-256 as `key`."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the one that holds the labelled images.")
    labels = resolve(*read_votes([table], scheme, reading))
    labels = labels[~labels.label.isin(ABSTENTIONS)]
    if people != "each" and (others := (labels.person_index > 0).sum()):
        note(f"Left out {others:,} label(s) of further people. --people each uses them.")
        labels = labels[labels.person_index == 0]
    found = locate(labels.image.unique(), list_files(folder).images, table)
    for cell, names in found.items():
        if len(names) != 1:
            raise InputError(
                f"{table} labels {cell[:100]!r}, and {folder} has {len(names)} such files.\n"
                "Give each image as a path from that folder."
            )
    labels = labels.assign(image=[found[cell][0] for cell in labels.image]).sort_values(
        "image", kind="stable"
    )
    if text := remembered(reading, folder, table).pattern:
        is_read = labels.image.isin(Pattern(text).read(labels.image.unique()).image)
        if unmatched := list(labels.image[~is_read].unique()):
            note(f"Left out {some_images(unmatched)} that the pattern {text} does not match.")
        labels = labels[is_read]
    sha256 = hashes([folder / name for name in labels.image.unique()])
    labels["path"] = [folder / name for name in labels.image]
    labels["key"] = [sha256[path] for path in labels.path]
    is_same = np.array(list(map(str.startswith, labels.key, labels.sha256)), dtype=bool)
    if changed := list(labels.image[~is_same].unique()):
        note(f"Left out {some_images(changed)} that changed after labelling.")
    return labels[is_same]


def _extract(
    files: Mapping[str, Path],
    features: Features,
    finder: PeopleFinder | None,
    people: str,
    batch_size: int,
    out: Path,
) -> dict[str, list[np.ndarray]]:
    """The features of each image's people, in the order in which a judge numbers them."""

    def extract(batch: Sequence[DecodedImage]) -> list[tuple[str, list[np.ndarray]]]:
        images = whole_images(batch)
        crops = finder.crops(images, people) if finder else {crop.key: [crop] for crop in images}
        found = features.of([crop for group in crops.values() for crop in group])
        return [(key, [found[crop.key] for crop in group]) for key, group in crops.items()]

    vectors: dict[str, list[np.ndarray]] = {key: [] for key in files}
    batches = in_batches(list(files.items()), batch_size)
    load = partial(one_worker, extract, vectors.update)
    run_stage(image_stage("Features", batches, load, out / ".failed"))
    return vectors


def _trainable(
    labels: pd.DataFrame, scheme: Scheme, table: Path, explain: bool = False
) -> dict[str, pd.DataFrame]:
    rows = {name: labels[labels.attribute == name] for name in scheme.attributes}
    usable = {name: some for name, some in rows.items() if can_fit(*_columns(some))}
    if not usable:
        raise InputError(f"{table} has too few usable labels: an attribute needs {_ENOUGH}.")
    if explain and (short := [name for name in rows if name not in usable]):
        note(f"The judge will not label {', '.join(short)}: an attribute needs {_ENOUGH}.")
    return usable


def _columns(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The classes, and the images by content, so that copies of one image share a fold."""
    return np.array(list(rows.label)), np.array(list(rows.key))
