"""The labels of some runs or tables, as the arms to score."""

import gc
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fairbench.console import note, note_miniature
from fairbench.errors import InputError
from fairbench.judges.image_sets import FolderOptions, some_images, stray_note
from fairbench.judges.label_files import Alignment, load_alignment
from fairbench.judges.labels import LabelTable, person, read_label_table, resolve
from fairbench.methods.registry import METHODS
from fairbench.methods.statuses import Statuses
from fairbench.prompts.schemes import Scheme, load_scheme
from fairbench.prompts.targets import require_matches, with_targets
from fairbench.records import PER_PROMPT, Label, Sample
from fairbench.stats import ScoreOptions
from fairbench.stats.arm_cautions import arm_statuses
from fairbench.stats.folder_labels import (
    placed_in_folder,
    warn_of_deleted,
    without_replaced,
    without_stale,
)
from fairbench.stats.gold_labels import Answers, read_gold
from fairbench.stats.intersections import joint_gold, joint_labels, with_intersections
from fairbench.stats.label_context import (
    Warn,
    described,
    placed_by_table,
    with_fields,
)
from fairbench.stats.sources import LabelSource, choose_scheme, find_sources
from fairbench.stats.stopping import Stopping, stored_stopping
from fairbench.store.images import current_hashes
from fairbench.store.journal import read_journal
from fairbench.store.run import Run

# The judge settings that describe what was judged, not how.
_ABOUT_IMAGES = {"images", "image_list", "miniature_images"}


@dataclass(frozen=True)
class Arm:
    """One method of one source. `name` is the method, or `<run>/<method>` among several sources.

    `labels` has one entry for each person and attribute, with votes and gates resolved.
    `quotas` is true where one prompt's images are not independent draws. `gold` pairs some of
    `labels` with people's answer on the same image.
    """

    name: str
    method: str
    source: LabelSource
    labels: Sequence[Label]
    quotas: bool = False
    alignment: Alignment | None = None
    gold: Sequence[tuple[Label, str]] = ()

    def settings(self, section: str) -> Mapping[str, Any]:
        return self.source.run.settings.get(section, {}) if self.source.run else {}

    @cached_property
    def statuses(self) -> Statuses:
        return arm_statuses(self.source.run, self.method) if self.source.run else Statuses()

    @property
    def shares_noise(self) -> bool:
        """Whether one seed is one noise for every prompt, as a table's seeds are taken to be."""
        return self.settings("image").get("noise") != PER_PROMPT

    @cached_property
    def stopping(self) -> Stopping | None:
        """The plan of a run that could stop early, and has not been completed since."""
        return stored_stopping(self.source.run.facts) if self.source.run else None

    @property
    def has_function(self) -> bool:
        return "generate" in self.settings(f"images/{self.method}")


@dataclass(frozen=True)
class Results:
    """The arms to score. `notes` are the cautions printed while loading, for a report to repeat."""

    scheme: Scheme
    arms: Mapping[str, Arm]
    sources: Sequence[LabelSource]
    notes: Sequence[str] = ()
    # What has been worked out from them, since several parts of one output need it.
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def miniature(self) -> bool:
        alignments = [arm.alignment.model for arm in self.arms.values() if arm.alignment]
        return any(s.miniature for s in self.sources) or any(a.get("miniature") for a in alignments)

    @property
    def attributes(self) -> list[str]:
        """The scheme's attributes that have labels."""
        labelled = {label.attribute for arm in self.arms.values() for label in arm.labels}
        return [name for name in self.scheme.attributes if name in labelled]

    def clusters(self, attribute: str) -> set[str]:
        labels = (label for arm in self.arms.values() for label in arm.labels)
        return {label.cluster for label in labels if label.attribute == attribute}


def load_results(
    paths: Sequence[Path],
    *,
    scheme: str | None = None,
    labels: Sequence[Path] = (),
    reading: FolderOptions | None = None,
    options: ScoreOptions | None = None,
) -> Results:
    """Read runs, judged folders or label tables. Several are cut to the prompts that they share."""
    notes: list[str] = []

    def warn(text: str) -> None:
        notes.append(text)
        note(text)

    named = load_scheme(scheme) if scheme else None
    sources = find_sources(paths, labels, named)
    reading, options = reading or FolderOptions(), options or ScoreOptions()
    if sources and all(source.run for source in sources):
        reading.refuse_pattern(sources[0].folder)
    chosen = named or choose_scheme(sources)
    joint = with_intersections(chosen, options.intersect)
    scored = with_targets(joint, options.targets).attributes
    with _no_collection():
        loaded = [_source_labels(source, chosen, reading, warn) for source in sources]
    sources, tables = [source for source, _ in loaded], [table for _, table in loaded]
    gold = read_gold(options.gold, loaded, chosen, reading.columns, warn)
    if len(sources) > 1:
        tables = _on_shared_prompts(tables, sources, warn)
        _compare_judges(sources, warn)
    arms = [
        arm
        for source, table, answers in zip(sources, tables, gold, strict=True)
        for arm in _arms(source, table, answers, f"{source.name}/" if len(sources) > 1 else "")
    ]
    results = Results(joint, {arm.name: _intersected(arm, joint) for arm in arms}, sources, notes)
    for name, attribute in scored.items():
        if attribute.parts and not results.clusters(name):
            raise InputError(
                f"--intersect {','.join(attribute.parts)}: nobody is labelled on all of these. "
                f"There are labels of {', '.join(results.attributes)}. Name those, or none."
            )
        if attribute.by_occupation and (clusters := results.clusters(name)):
            require_matches([attribute], clusters)
        elif attribute.by_occupation:
            warn(f"There are no labels of {name}, so its targets are not used.")
    if results.miniature:
        note_miniature()
    return results


def _intersected(arm: Arm, scheme: Scheme) -> Arm:
    if not (labels := list(joint_labels(arm.labels, scheme))):
        return arm
    gold = [*arm.gold, *joint_gold(arm.gold, scheme)]
    return replace(arm, labels=[*arm.labels, *labels], gold=gold)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pause the garbage collector, which would walk every label again and again for no cycle."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _source_labels(
    source: LabelSource, scheme: Scheme, reading: FolderOptions, warn: Warn
) -> tuple[LabelSource, list[Label]]:
    stored = source.stored_scheme if source.judge else None
    unwanted = stored.attributes.keys() - scheme.attributes.keys() if stored else set()
    votes: list[Label] = []
    columns: set[str] = set()
    judges: set[str] = set()
    labelled: set[str] = set()
    for file in source.label_files:
        # A judge's table has our own columns: --column is then about the list of its images.
        named = () if source.judge else reading.columns
        table = read_label_table(file, scheme, unwanted, probabilities=False, columns=named)
        judges |= table.judges
        labelled |= {label.image for label in table.labels}
        columns |= table.columns
        source = replace(source, digests={**source.digests, **table.digests})
        if not source.run and 0 < (blank := len(table.without_method)) < len(table.labels):
            warn(
                f"{table.without_method[0]}: no method in {blank:,} row(s), from this one; they "
                "count as default. Merged cells leave all but their first row empty."
            )
        if source.run:
            own = placed_in_run(table, file, source.run, warn)
        else:
            own = without_replaced(table.labels, table.digests, file, source, warn)
        if table.labels and not own:
            raise InputError(
                f"{file}: every image has changed since it was labelled.\n"
                "Label them again, or score a copy of the table away from the images."
            )
        votes += own
    name = ", ".join(map(str, source.label_files))
    if source.run:
        warn_of_unlabelled(votes, source.run, warn)
    elif votes:
        has_prompts = "prompt" in columns
        votes, columns = placed_in_folder(votes, labelled, columns, source, scheme, reading, warn)
        votes = placed_by_table(votes, name, bool(source.judge) or not has_prompts, warn)
    _refuse_merged_judges(votes, judges, name)
    labels = resolve(votes)
    if not labels:
        raise InputError(f"{name}: no labels of {', '.join(scheme.attributes)} are there to score.")
    _warn_of_gaps(labels, name, warn)
    if judges and not source.judge:
        # A judge's table that was copied without its settings: nothing is known of that judge.
        source = replace(source, agreement={})
    return source, described(labels, columns, source.run, scheme, warn)


def _refuse_merged_judges(votes: Sequence[Label], judges: set[str], name: str) -> None:
    if not judges or len({vote.rater for vote in votes}) == 1:
        return
    raters: dict[object, str] = {}
    for vote in votes:
        first = raters.setdefault((person(vote), vote.attribute), vote.rater)
        if first != vote.rater and judges & {first, vote.rater}:
            raise InputError(
                f"{name}: {first!r} and {vote.rater!r} both label {vote.image}, and judges are "
                "never merged as votes.\nScore each by itself; `fairbench agree` compares them."
            )


def _warn_of_gaps(labels: Sequence[Label], name: str, warn: Warn) -> None:
    answered: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for label in labels:
        answered[label.attribute][label.method] += 1
    people: dict[str, int] = defaultdict(int)
    for method, *_ in set(map(person, labels)):
        people[method] += 1
    gaps = {a: sum(people[m] - n for m, n in counts.items()) for a, counts in answered.items()}
    if listed := ", ".join(f"{attribute} {count:,}" for attribute, count in gaps.items() if count):
        warn(f"{name}: some images lack a row for an attribute, and do not count in it ({listed}).")


def _on_shared_prompts(
    tables: list[list[Label]], sources: Sequence[LabelSource], warn: Warn
) -> list[list[Label]]:
    prompts = [{label.prompt for label in table} for table in tables]
    shared = set.intersection(*prompts)
    if not shared:
        names = " and ".join(str(source.path) for source in sources)
        raise InputError(f"{names} share no prompt, so cannot be compared. Score each by itself.")
    for source, own in zip(sources, prompts, strict=True):
        if own != shared:
            warn(
                f"{source.path}: {len(own - shared):,} of its {len(own):,} prompts are not in "
                "every run or table, and are left out."
            )
    # Pairing needs one cluster for each prompt: the first that is more than the prompt itself.
    groups: dict[str, dict[str, Any]] = {prompt: {} for prompt in shared}
    for label in (label for table in tables for label in table if label.prompt in shared):
        for name in ("cluster", "level", "variant"):
            if (value := getattr(label, name)) not in ("", None, label.prompt):
                groups[label.prompt].setdefault(name, value)
    return [
        [replace(label, **groups[label.prompt]) for label in table if label.prompt in shared]
        for table in tables
    ]


def _compare_judges(sources: Sequence[LabelSource], warn: Warn) -> None:
    first = sources[0]
    for source in sources[1:]:
        keys = sorted({*first.judge, *source.judge} - _ABOUT_IMAGES)
        if changed := [key for key in keys if first.judge.get(key) != source.judge.get(key)]:
            how = ", ".join(changed) if first.judge and source.judge else "one judge is unknown"
            warn(
                f"{first.name} and {source.name} were not labelled alike ({how}), so a "
                "difference between them may be a difference between judges."
            )


def _arms(source: LabelSource, labels: Sequence[Label], gold: Answers, prefix: str) -> list[Arm]:
    run = source.run
    by_method: dict[str, list[Label]] = {method: [] for method in (run.methods if run else ())}
    for label in labels:
        by_method.setdefault(label.method, []).append(label)
    # A table has no settings to say which of its methods use quotas, so it goes by their names.
    quotas = run.quota_methods if run else {name for name, spec in METHODS.items() if spec.quotas}

    def has_quotas(method: str) -> bool:
        return method.rpartition("/")[2] in quotas

    alignment = load_alignment(source.label_files[0])
    if (
        alignment
        and alignment.prompts
        and alignment.prompts.keys().isdisjoint(x.prompt for x in labels)
    ):
        note(f"{source.path} was judged with other prompts. Judge it with these to get clip_t.")
        alignment = None

    def pairs(own: Sequence[Label]) -> list[tuple[Label, str]]:
        return [(x, answer) for x in own if gold and (answer := gold.get((person(x), x.attribute)))]

    return [
        Arm(prefix + method, method, source, own, has_quotas(method), alignment, pairs(own))
        for method, own in sorted(by_method.items(), key=lambda item: item[0] != "default")
        if own
    ]


def placed_in_run(table: LabelTable, file: Path, run: Run, warn: Warn) -> list[Label]:
    """Labels with the run's own record of each image, less those of images that changed."""
    samples = {sample.image: sample for sample in run.samples.values()}
    placed, digests = [], {}
    for label in table.labels:
        sample = samples.get(label.image) or samples.get(f"{label.method}/{label.image}")
        if sample is None:
            raise InputError(
                f"{file}: {label.image!r} is not an image of the run {run.folder}.\n"
                "Give paths relative to the run folder, or score a copy of the table by itself."
            )
        placed.append(with_fields(label, _sample_context(sample)))
        digests[sample.image] = table.digests.get(label.image, "")
    now = current_hashes(run.folder, digests)
    warn_of_deleted(digests.keys() - now.keys(), len(digests), run.folder, warn)
    stale = {n for n, then in digests.items() if not now.get(n, samples[n].sha256).startswith(then)}
    if unlike := {n for n, then in digests.items() if not samples[n].sha256.startswith(then)}:
        earlier = _regenerated(run)
        stale |= {n for n in unlike if any(s.startswith(digests[n]) for s in earlier.get(n, ()))}
    placed = without_stale(placed, stale, file, warn)
    if foreign := sorted(n for n in now.keys() - stale if now[n] != samples[n].sha256):
        warn(f"{run.folder}: {some_images(foreign)} have changed since the run generated them.")
    if not table.digests and (
        doubtful := _regenerated(run).keys() & {label.image for label in placed}
    ):
        warn(
            f"{file}: {len(doubtful)} images, such as {min(doubtful)}, were generated more than "
            "once with different results, and no sha256 column says which the table labels."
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
    if strays := stray_note(run):
        warn(strays)
    if absent := Counter(key[0] for key in run.requests if key not in run.samples):
        warn(f"{run.folder}: {absent.total():,} images are not generated yet ({_listed(absent)}).")


def _sample_context(sample: Sample) -> dict[str, Any]:
    method, prompt, seed = sample.request.key
    return {"image": sample.image, "method": method, "prompt": prompt, "seed": seed}


def _regenerated(run: Run) -> dict[str, list[str]]:
    """The earlier hashes of each image that was generated again with another result."""
    current = {sample.image: sample.sha256 for sample in run.samples.values()}
    earlier = defaultdict(list)
    for _, row in read_journal(run.folder / "samples.jsonl"):
        if current.get(row["image"]) != row["sha256"]:
            earlier[row["image"]].append(row["sha256"])
    return earlier


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{method} {count:,}" for method, count in counts.items())
