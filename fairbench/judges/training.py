"""Fitting a judge to a label table, and measuring it on images that it has not seen."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import cohen_kappa_score
from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.judges.image_sets import FolderOptions, some_images
from fairbench.judges.judge import JudgeContext, image_stage, whole_images
from fairbench.judges.label_files import remembered
from fairbench.judges.labels import read_label_table, resolve
from fairbench.judges.path_patterns import Pattern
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
from fairbench.records import ABSTENTIONS, Label
from fairbench.stage import in_batches, one_worker, run_stage
from fairbench.store.files import locked
from fairbench.store.images import DecodedImage, ImageFinder, hashes
from fairbench.store.text import read_json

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
    reading: FolderOptions | None = None,
) -> list[Validation]:
    """Fit a judge, write it to `out`, and return its cross-validated agreement.

    `options.model` is the backbone. Features are kept in `out`, so a second fit is quick.
    """
    _check_output(out)
    earlier = _earlier(out)
    people = options.people or "whole"
    labels, keys, files = _examples(folder, table, scheme, people, reading or FolderOptions())
    _trainable(labels, keys, scheme, table)
    location = options.model or (earlier.backbone["location"] if earlier else BACKBONE)
    # The backbone is named by now, so it starts on a CPU under any preset.
    context = JudgeContext(replace(options, model=location), scheme, out / "embeddings")
    features = Features(location, context, earlier)
    finder = PeopleFinder(context) if people != "whole" else None
    with locked(out / ".lock", out):
        vectors = _extract(files, features, finder, people, options.batch_size, out)
        found = [x for x in labels if x.person_index < len(vectors[keys[x.image]])]
        if lost := {x.image for x in labels} - {x.image for x in found}:
            note(
                f"Left out {len(lost):,} image(s), such as {min(lost)}: blank, unreadable, or the "
                "labelled person was not found."
            )
        heads, validations = {}, []
        for name, rows in _trainable(found, keys, scheme, table, explain=True).items():
            matrix = np.array([vectors[keys[x.image]][x.person_index] for x in rows])
            validations.append(validate(name, matrix, *_columns(rows, keys), seed))
            heads[name] = fit(matrix, *_columns(rows, keys), seed)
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
    folder: Path, table: Path, scheme: Scheme, people: str, reading: FolderOptions
) -> tuple[list[Label], dict[str, str], dict[str, Path]]:
    """The usable labels, the SHA-256 of each image that they name, and a file for each SHA-256."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the one that holds the labelled images.")
    stored = read_label_table(table, scheme, columns=reading.columns)
    labels = [x for x in resolve(stored.labels) if x.label not in ABSTENTIONS]
    if people != "each" and (others := sum(x.person_index > 0 for x in labels)):
        note(f"Left out {others:,} label(s) of further people. --people each uses them.")
        labels = [x for x in labels if x.person_index == 0]
    paths = _locate(sorted({x.image for x in labels}), folder, table)
    if text := remembered(reading, folder, table).pattern:
        inside = {n: Path(os.path.relpath(path, folder)).as_posix() for n, path in paths.items()}
        matched = Pattern(text).places(inside.values())
        if unmatched := [name for name in paths if inside[name] not in matched]:
            note(f"Left out {some_images(unmatched)} that the pattern {text} does not match.")
        paths = {name: path for name, path in paths.items() if inside[name] in matched}
        labels = [x for x in labels if x.image in paths]
    sha256 = hashes(list(paths.values()))
    keys = {name: sha256[path] for name, path in paths.items()}
    if changed := {n for n, key in keys.items() if not key.startswith(stored.digests.get(n, ""))}:
        note(f"Left out {len(changed):,} image(s) that changed after labelling ({min(changed)}).")
    labels = sorted((x for x in labels if x.image not in changed), key=lambda x: x.image)
    return labels, keys, {keys[x.image]: paths[x.image] for x in labels}


def _locate(names: Sequence[str], folder: Path, table: Path) -> dict[str, Path]:
    """The file of each name, which is a path, or the bare name of one file under the folder."""
    finder = ImageFinder(folder, search=True)
    found = {name: finder.matches(name) for name in names}
    for name, paths in found.items():
        if len(paths) != 1:
            raise InputError(
                f"{table} labels {name[:100]!r}, and {folder} has {len(paths)} such files.\n"
                "Give each image as a path from that folder."
            )
    return {name: paths[0] for name, paths in found.items()}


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
    labels: Sequence[Label],
    keys: Mapping[str, str],
    scheme: Scheme,
    table: Path,
    explain: bool = False,
) -> dict[str, list[Label]]:
    rows = {name: [x for x in labels if x.attribute == name] for name in scheme.attributes}
    usable = {name: some for name, some in rows.items() if can_fit(*_columns(some, keys))}
    if not usable:
        raise InputError(f"{table} has too few usable labels: an attribute needs {_ENOUGH}.")
    if explain and (short := [name for name in rows if name not in usable]):
        note(f"The judge will not label {', '.join(short)}: an attribute needs {_ENOUGH}.")
    return usable


def _columns(rows: Sequence[Label], keys: Mapping[str, str]) -> tuple[np.ndarray, np.ndarray]:
    """The classes, and the images by content, so that copies of one image share a fold."""
    return np.array([x.label for x in rows]), np.array([keys[x.image] for x in rows])
