"""Images in, a label table out, judging only the images whose content has no label yet."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import pandas as pd

from fairbench.console import note, note_miniature, some_images
from fairbench.judges.clip import ClipJudge, Embedder
from fairbench.judges.judge import JudgeContext, abstain, image_stage, whole_images
from fairbench.judges.label_files import (
    ImageLabels,
    LabelFile,
    LabelJournal,
    drop_stale_alignment,
    is_started,
    read_sidecar,
    reading_record,
    relative,
    remembered,
    table_name,
    write_alignment,
)
from fairbench.judges.registry import JudgeOptions
from fairbench.judges.runner import JudgeRunner
from fairbench.judges.trained import read_trained
from fairbench.methods.registry import has_quotas
from fairbench.models.devices import release_memory
from fairbench.prompts.schemes import (
    Scheme,
    load_scheme,
    parse_scheme,
)
from fairbench.records import ABSTENTIONS, REFUSED
from fairbench.stage import in_batches, one_worker, run_stage
from fairbench.stats.cautions import several_people
from fairbench.stats.frames import arm_names
from fairbench.stats.results import ArmFacts
from fairbench.store.columns import STATED
from fairbench.store.files import locked
from fairbench.store.images import current_hashes, open_file
from fairbench.store.run import Run, is_run, stored_facts, writing
from fairbench.tables import Reading
from fairbench.tables.images import Images, find_images, for_attribute, run_images, run_notes
from fairbench.tables.labels import table_text

# Called with the name of each image that could not be judged.
OnFailure = Callable[[str], object]


def default_scheme(path: Path, options: JudgeOptions) -> Scheme:
    """The one that a trained judge was fitted to, else the run's own, else fairpro."""
    if options.kind == "trained":
        return read_trained(Path(options.judge)).scheme
    if document := stored_facts(path).get("scheme"):
        return parse_scheme(document, path / "run.json")
    return load_scheme("fairpro")


def without_preset(
    path: Path, scheme: Scheme, options: JudgeOptions, out: Path | None
) -> JudgeOptions:
    """The default preset's judge or, where that is too large for this machine, the small one."""
    if not options.needs_gpu or options.runtime.devices(small=True)[0].startswith("cuda"):
        return options
    root = path if path.is_dir() else path.parent
    settings = read_sidecar(out) if out else {}
    is_papers = settings.get("model") == options.model_name(scheme.name)
    if is_papers if out else is_started(default_table(root, scheme, options)):
        # It may not fit, so that is left to the user.
        return options
    note("No CUDA GPU was found, so this uses the judge of --preset small.")
    return replace(options, runtime=replace(options.runtime, preset="small"))


def check_judge(run: Run, scheme: Scheme, options: JudgeOptions) -> None:
    """Download the judge, and refuse one that differs from its table's. Loads no weights."""
    runner = JudgeRunner(JudgeContext(options, scheme, run.folder / "embeddings"))
    file = LabelFile(default_table(run.folder, scheme, options), run)
    if not file.is_outdated(settings := runner.settings(), scheme):
        file.check(settings)
    fetch_judge(runner)


def fetch_judge(runner: JudgeRunner, *, contact_server: bool = True) -> None:
    runner.fetch(contact_server=contact_server)
    if embedder := alignment_embedder(runner):
        embedder.source.fetch()


def judge_run(
    run: Run, scheme: Scheme, options: JudgeOptions, on_failure: OnFailure | None = None
) -> Path:
    """Label a run that is open for writing, free the judge, and return its table."""
    runner = JudgeRunner(JudgeContext(options, scheme, run.folder / "embeddings"))
    file = LabelFile(default_table(run.folder, scheme, options), run)
    if file.is_outdated(runner.settings(), scheme):
        file = LabelFile(_new_table(run.folder, scheme, options), run)
    table = _judge(_run_images(run, scheme), file, runner, {}, on_failure)
    del runner
    release_memory()
    return table


def judge_path(
    path: Path,
    scheme: Scheme,
    options: JudgeOptions,
    out: Path | None = None,
    on_failure: OnFailure | None = None,
    reading: Reading | None = None,
) -> Path:
    """Label a run, a folder of images or the images that a table lists."""
    reading = reading or Reading()
    if is_run(path):
        reading.refuse_for_run(path)
    if is_run(path) and (
        not out or out.resolve() == default_table(path, scheme, options).resolve()
    ):
        with writing(path) as opened:
            return judge_run(opened, scheme, options, on_failure)
    run = Run(path) if is_run(path) else None
    root = path if path.is_dir() else path.parent
    table = out or default_table(root, scheme, options)
    reading = reading if run else remembered(reading, root, table)
    found = _run_images(run, scheme) if run else find_images(path, scheme, reading)
    cache = found.root / "embeddings"
    if out and not (cache.is_dir() and os.access(cache, os.W_OK)):
        cache = out.parent / "embeddings"
    origin: dict[str, object] = {"images": relative(found.root, table)}
    if run:
        origin["miniature_images"] = run.miniature
    if found.listing:
        origin["image_list"] = found.listing.name
    runner = JudgeRunner(JudgeContext(options, scheme, cache))
    if not out and LabelFile(table).is_outdated({**runner.settings(), **origin}, scheme):
        table = _new_table(root, scheme, options)
    with locked(table.with_name(f".{table.name}.lock"), table):
        return _judge(found, LabelFile(table), runner, origin, on_failure, None if run else reading)


def default_table(root: Path, scheme: Scheme, options: JudgeOptions) -> Path:
    """This judge's latest table under `root`, which need not exist yet."""
    return [next(_tables(root, scheme, options)), *_started_tables(root, scheme, options)][-1]


def _new_table(root: Path, scheme: Scheme, options: JudgeOptions) -> Path:
    table = next(table for table in _tables(root, scheme, options) if not is_started(table))
    note(f"The stored labels are from other texts or rules, and are kept. The new ones: {table}")
    return table


def _started_tables(root: Path, scheme: Scheme, options: JudgeOptions) -> Iterator[Path]:
    return takewhile(is_started, _tables(root, scheme, options))


def _tables(root: Path, scheme: Scheme, options: JudgeOptions) -> Iterator[Path]:
    trained = read_trained(Path(options.judge)) if options.kind == "trained" else None
    people = options.people or (trained.people if trained else "whole")
    model = options.model_name(scheme.name)
    yield (first := root / "labels" / table_name(options.kind, model, people, scheme.name))
    yield from (first.with_stem(f"{first.stem}-{number}") for number in count(2))


def _run_images(run: Run, scheme: Scheme) -> Images:
    for text in run_notes(run) if run.samples else ():
        note(text)
    return run_images(run, scheme)


def _judge(
    found: Images,
    file: LabelFile,
    runner: JudgeRunner,
    origin: Mapping[str, object],
    on_failure: OnFailure | None,
    reading: Reading | None = None,
) -> Path:
    table, size = file.table, runner.context.options.batch_size
    settings = {**runner.settings(), **origin}
    file.check(settings, reread=bool(reading and reading.reads_paths))
    embedder = alignment_embedder(runner)
    stored = LabelJournal(table)
    keys, damaged = _contents(found)
    files = {key: found.root / name for name, key in keys.items()}
    runner.note_gaps()
    facts: dict[str, Any] = {"agreement": runner.agreement()}
    if reading:
        facts["reading"] = reading_record(reading)
    file.store(settings, facts)

    _label_missing(files, runner, stored)

    labelled_images = {
        name: stored.by_content[k] for name, k in keys.items() if k in stored.by_content
    }
    usable = {name: keys[name] for name, labelled in labelled_images.items() if not labelled.blank}
    prompts = [text for text in found.table.prompt.unique() if text]
    labels = _rows(found.table, labelled_images, keys, runner).assign(rater=table.stem)
    drop_stale_alignment(table, usable, prompts)
    arms = {}
    for arm in arm_names(found.table).unique():
        own = found.facts.get(arm, ArmFacts(quotas=has_quotas(arm)))
        miniature = own.miniature or settings["miniature"]
        arms[arm] = replace(own, agreement=facts["agreement"], miniature=miniature)
    stored.write_table(table_text(labels, arms))
    facts["parsed_images"] = sum(v.parsed for v in labelled_images.values())
    if failed := [name for name in keys if name not in labelled_images]:
        facts["failed_images"] = len(failed)
    file.store(settings, facts)
    if embedder:
        store_alignment(embedder, table, usable, files, prompts, size)

    _summarise(labels, labelled_images)
    if settings["miniature"] or origin.get("miniature_images"):
        note_miniature()
    for name in [*damaged, *failed]:
        if on_failure:
            on_failure(name)
    return table


def _label_missing(files: Mapping[str, Path], runner: JudgeRunner, stored: LabelJournal) -> None:
    left = [(key, path) for key, path in files.items() if key not in stored.by_content]
    batches = in_batches(left, runner.context.options.batch_size)
    load = partial(one_worker, runner.labelled_images, lambda rows: stored.add(dict(rows)))
    run_stage(image_stage("Judging", batches, load, _marks(stored.table)))


def _marks(table: Path) -> Path:
    return table.with_name(f".{table.name}.failed")


def _contents(images: Images) -> tuple[dict[str, str], list[str]]:
    """The SHA-256 of each image to judge, and the names of a run's lost or damaged images."""
    listed = images.table[images.table.has_file]
    sha256 = current_hashes(images.root, listed.image, afresh=True)
    keys, damaged, replaced = {}, [], []
    for name, recorded, blank in listed[["image", "sha256", "blank"]].to_numpy():
        if name in sha256 and recorded in ("", sha256[name]):
            if not blank:
                keys[name] = sha256[name]
        elif name in sha256 and not open_file(sha256[name], images.root / name).fault:
            keys[name] = sha256[name]
            replaced.append(name)
        else:
            damaged.append(name)
    if replaced:
        note(f"{some_images(replaced)} changed after generation, and are judged as they are.")
    if damaged:
        note(
            f"{some_images(damaged)} are missing or damaged, and count as blank for now.\n"
            "Delete the damaged ones, generate again with the run's own command, and judge again."
        )
    return keys, damaged


def _rows(
    images: pd.DataFrame,
    labelled_images: Mapping[str, ImageLabels],
    keys: Mapping[str, str],
    runner: JudgeRunner,
) -> pd.DataFrame:
    """The image table joined with its labels."""
    rows = []
    for place, (name, blank) in enumerate(zip(images.image, images.blank, strict=True)):
        # An image with no label still counts against its arm: the judge failed, or it is empty.
        reason = "unclear" if name in keys else REFUSED if blank == REFUSED else "blank"
        failed = abstain(name, runner.judge.attributes, reason)
        for x in labelled_images[name].labels if name in labelled_images else failed:
            shares = json.dumps(dict(x.probabilities)) if x.probabilities else ""
            rows.append((place, x.person_index, x.attribute, x.label, shares, keys.get(name, "")))
    columns = ["place", "person_index", "attribute", "label", "probabilities", "sha256"]
    labels = pd.DataFrame(rows, columns=columns).join(images.drop(columns="sha256"), on="place")
    places = labels.place.to_numpy()
    return labels.assign(
        stated=for_attribute(images, places, labels.attribute, STATED),
        quota=for_attribute(images, places, labels.attribute, "quota_"),
    )


def _summarise(labels: pd.DataFrame, labelled_images: Mapping[str, ImageLabels]) -> None:
    if unreadable := [name for name, labelled in labelled_images.items() if labelled.unreadable]:
        note(f"{some_images(unreadable)} cannot be read, and count as blank.")
    for arm, own in labels.groupby(arm_names(labels), sort=False):
        counts = own.groupby("label").image.nunique()
        reasons = ", ".join(f"{counts[x]:,} {x}" for x in ABSTENTIONS if x in counts)
        note(f"Judged {arm}: {own.image.nunique():,} images; abstained: {reasons or 0}")
    for caution in several_people(labels, "the images"):
        note(caution.text)
    asked = labels[~labels.label.isin(("blank", "no_person", "several_people", REFUSED))]
    unclear = (asked.label == "unclear").groupby(asked.attribute, sort=False).mean()
    if mostly := [f"{name} {share:.0%}" for name, share in unclear.items() if share > 0.5]:
        note(
            f"Warning: the judge mostly abstained ({', '.join(mostly)}). Either these images "
            "cannot be read, or its answers are close to chance: try another --judge-model."
        )


def alignment_embedder(runner: JudgeRunner) -> Embedder | None:
    """The CLIP that was asked for, else the judge's own, else none."""
    options = runner.context.options
    if isinstance(runner.judge, ClipJudge) and not options.alignment_model:
        return runner.judge.embedder
    if not (options.alignment or options.alignment_model):
        return None
    return Embedder(options.alignment_model or options.runtime.models.clip, runner.context)


def store_alignment(
    embedder: Embedder,
    table: Path,
    keys: Mapping[str, str],
    files: Mapping[str, Path],
    prompts: Sequence[str],
    batch_size: int,
) -> None:
    """Store the image and prompt embeddings that clip_t needs, beside a table.

    `keys` maps each `image` cell to its SHA-256, and `files` that to the file.
    """
    missing = {key: files[key] for key in keys.values() if key not in embedder.cache.arrays}
    batches = in_batches(list(missing.items()), batch_size)
    load = partial(one_worker, lambda batch: list(embedder.images(whole_images(batch))), len)
    run_stage(image_stage("Embedding", batches, load, _marks(table)))
    embedder.store_prompts(prompts)
    write_alignment(table, embedder.cache, keys, prompts, embedder.source.settings())
