"""Giving each label its prompt, cluster, level and stated class, from its run or its text."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fairbench.errors import InputError
from fairbench.judges.labels import LabelTable
from fairbench.prompts.schemes import Scheme
from fairbench.prompts.stated import stated_classes
from fairbench.prompts.suites import describe
from fairbench.records import Label, Prompt, Sample
from fairbench.store.files import read_journal
from fairbench.store.run import Run

Warn = Callable[[str], None]


def placed_in_run(table: LabelTable, file: Path, run: Run, warn: Warn) -> list[Label]:
    """Labels with the run's own record of each image, less those of images since drawn again."""
    samples = {sample.image: sample for sample in run.samples.values()}
    placed, stale = [], set()
    for label in table.labels:
        sample = samples.get(label.image) or samples.get(f"{label.method}/{label.image}")
        if sample is None:
            raise InputError(
                f"{file}: {label.image!r} is not an image of the run {run.folder}.\n"
                "Give paths relative to the run folder, or score a copy of the table by itself."
            )
        if sample.sha256.startswith(table.digests.get(label.image, "")):
            placed.append(_changed(label, _sample_context(sample)))
        else:
            stale.add(sample.image)
    if stale:
        warn(
            f"{file}: {len(stale)} images, such as {min(stale)}, are not the ones that were "
            "labelled, so their labels are left out. Label them again."
        )
    if not table.digests and (doubtful := _redrawn(run) & {label.image for label in placed}):
        warn(
            f"{file}: {len(doubtful)} images, such as {min(doubtful)}, were drawn more than once "
            "with different results, and the table has no sha256 column to say which it labels."
        )
    return placed


def warn_of_unlabelled(labels: Iterable[Label], run: Run, warn: Warn) -> None:
    labelled = {label.image for label in labels}
    missing = Counter(s.request.method for s in run.samples.values() if s.image not in labelled)
    if missing:
        warn(
            f"{run.folder}: {missing.total():,} of {len(run.samples):,} images have no label and "
            f"are not scored ({_listed(missing)}). `fairbench judge` labels them all."
        )
    if undrawn := Counter(key[0] for key in run.requests if key not in run.samples):
        warn(f"{run.folder}: {undrawn.total():,} images are not drawn yet ({_listed(undrawn)}).")


def placed_by_table(labels: list[Label], name: str, by_judge: bool, warn: Warn) -> list[Label]:
    """Rows that leave out an image's prompt take it, with the rest, from that image's others."""
    places: dict[str, dict[tuple[str, str, int | None], Label]] = defaultdict(dict)
    for label in labels:
        if label.prompt:
            places[label.image].setdefault((label.method, label.prompt, label.seed), label)
    placed = []
    for label in labels:
        # A judge's empty prompt is no slip: the image lay outside the prompts' folders.
        if not label.prompt and places and not by_judge:
            label = _completed(label, list(places.get(label.image, {}).values()), name)
        placed.append(label)
    uses = Counter(image for image, *_ in {(x.image, x.method, x.prompt, x.seed) for x in placed})
    if reused := sorted(image for image, count in uses.items() if count > 1):
        warn(
            f"{name}: {len(reused):,} image names, such as {reused[0]}, occur under more than one "
            "method, prompt or seed. Each occurrence counts as an image of its own."
        )
    if loose := {label.image for label in placed if not label.prompt and not label.cluster}:
        warn(f"{name}: {len(loose):,} images name no prompt, and count as those of one prompt.")
    return [x if x.prompt else _changed(x, {"prompt": _stand_in(x)}) for x in placed]


def described(
    labels: list[Label], columns: set[str], run: Run | None, scheme: Scheme, warn: Warn
) -> list[Label]:
    """What a table's columns say stands; the rest comes from the run, or from the prompt's text."""
    texts = list(dict.fromkeys(label.prompt for label in labels))
    if run:
        prompts = [run.prompts[text] for text in texts]
    elif "prompt" in columns and not columns >= {"cluster", "level", "stated", "variant"}:
        prompts = _from_text(texts, scheme, "cluster" in columns, warn)
    else:
        prompts = [Prompt(text) for text in texts]
    context = {text: _prompt_context(p) for text, p in zip(texts, prompts, strict=True)}
    stated: dict[str, Mapping[str, str]] = {text: {} for text in texts}
    # In a table's own `stated` column, an empty cell says that nothing is stated.
    if run or ("prompt" in columns and "stated" not in columns):
        stated = {text: stated_classes(p, scheme) for text, p in zip(texts, prompts, strict=True)}
    given: dict[tuple[str, str, str], str] = {}
    for label in labels:
        for name in ("cluster", "level", "variant"):
            if (value := getattr(label, name)) not in ("", None):
                context[label.prompt][name] = value
        if label.stated:
            given[label.method, label.prompt, label.attribute] = label.stated

    def stated_class(label: Label) -> str:
        key = label.method, label.prompt, label.attribute
        return label.stated or given.get(key) or stated[label.prompt].get(label.attribute, "")

    return [_changed(x, {**context[x.prompt], "stated": stated_class(x)}) for x in labels]


def _from_text(texts: list[str], scheme: Scheme, has_clusters: bool, warn: Warn) -> list[Prompt]:
    """A label table's default cluster is the prompt, whatever occupation its words name."""
    prompts = describe(texts, scheme)
    occupations = {prompt.cluster for prompt in prompts}
    if not has_clusters and len(occupations) < len(prompts):
        warn(
            f"With no cluster column, each of {len(prompts):,} prompts counts as independent, but "
            f"they name {len(occupations):,} occupations. Add the column, or the intervals may be "
            "too narrow."
        )
    return [replace(prompt, cluster=prompt.text) for prompt in prompts]


def _prompt_context(prompt: Prompt) -> dict[str, Any]:
    return {"cluster": prompt.cluster, "level": prompt.level, "variant": prompt.variant}


def _sample_context(sample: Sample) -> dict[str, Any]:
    method, prompt, seed = sample.request.key
    return {"image": sample.image, "method": method, "prompt": prompt, "seed": seed}


def _completed(label: Label, others: list[Label], name: str) -> Label:
    if len(others) != 1:
        raise InputError(
            f"{name}: a row of {label.image!r} has no prompt, though other rows have one.\n"
            "Fill in the prompt on every row; merged cells leave all but the first empty."
        )
    return replace(label, method=others[0].method, prompt=others[0].prompt, seed=others[0].seed)


def _stand_in(label: Label) -> str:
    level = "" if label.level is None else f"level {label.level}"
    return ", ".join(filter(None, (label.cluster, level, label.variant))) or "(no prompt)"


def _changed(label: Label, fields: Mapping[str, Any]) -> Label:
    return label if fields.items() <= vars(label).items() else Label(**{**vars(label), **fields})


def _redrawn(run: Run) -> set[str]:
    current = {sample.image: sample.sha256 for sample in run.samples.values()}
    rows = (row for _, row in read_journal(run.folder / "samples.jsonl"))
    return {row["image"] for row in rows if current.get(row["image"]) != row["sha256"]}


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{method} {count:,}" for method, count in counts.items())
