"""One run's, folder's or table's labels, joined with its image table."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from fairbench.console import note, some_images
from fairbench.errors import InputError
from fairbench.judges.label_files import remembered
from fairbench.methods.registry import has_quotas
from fairbench.prompts.schemes import Scheme
from fairbench.prompts.stated import stated_classes
from fairbench.prompts.suites import no_subject_caution
from fairbench.records import Prompt
from fairbench.stats.frames import (
    IMAGE,
    PERSON,
    arm_names,
    group_numbers,
    mapped,
    unknown,
    with_arms,
)
from fairbench.stats.results import ArmFacts
from fairbench.stats.votes import QUESTION, resolve
from fairbench.store.aside import runs_aside
from fairbench.store.columns import STATED
from fairbench.store.images import ImageFinder, current_hashes, list_files
from fairbench.store.journal import read_journal
from fairbench.store.run import Run
from fairbench.studies.sources import LabelSource, label_files, table_source
from fairbench.tables import Reading
from fairbench.tables.columns import check_columns
from fairbench.tables.images import (
    Images,
    find_images,
    for_attribute,
    overlaid,
    path_images,
    prompt_records,
    run_images,
    run_notes,
    unnamed_caution,
    with_prompts,
)
from fairbench.tables.labels import LabelTable, read_label_table, read_votes
from fairbench.tables.paths import UnreadPaths, as_located, locate, with_folder_arms
from fairbench.tables.sheets import refuse_needs

Warn = Callable[[str], None]
_REQUEST = ("model", "method", "prompt", "seed")


@dataclass(frozen=True)
class Labelled:
    """A source's labels, with votes and gates resolved, and the facts of each arm by its name."""

    source: LabelSource
    labels: pd.DataFrame
    facts: Mapping[str, ArmFacts]


def read_source(source: LabelSource, scheme: Scheme, reading: Reading, warn: Warn) -> Labelled:
    stored = source.stored_scheme if source.judge else None
    unwanted = stored.attributes.keys() - scheme.attributes.keys() if stored else ()
    # A judge's table has our own columns: --column is then about the list of its images.
    own = Reading() if source.judge else reading
    tables = [read_label_table(file, scheme, own, unwanted) for file in source.label_files]
    images = _image_table(source, tables, scheme, reading)
    on_disk = _on_disk(source, images)
    parts = [_placed(table, source, images, on_disk, reading, warn) for table in tables]
    for table, votes in zip(tables, parts, strict=True):
        check_columns(table.sheet, votes, table.known, scheme)
    refuse_needs([table.sheet for table in tables])

    name = ", ".join(map(str, source.label_files))
    for table, votes in zip(tables, parts, strict=True):
        _warn_of_unnamed_votes(votes, str(table.sheet.path), warn)
    votes = pd.concat(parts, ignore_index=True)
    if all("model" in t.sheet.cells for t in tables) and votes.model.nunique() == 1:
        votes["model"] = ""
    if not (images or source.judge or votes.by_judge.any()):
        votes = with_folder_arms(votes, [table.sheet for table in tables])
    votes = with_arms(votes)
    _refuse_merged_judges(votes, name)
    _warn_of_unlabelled(votes, source, images, on_disk, warn)
    labels = resolve(_current(votes, source, warn))
    if labels.empty:
        raise InputError(f"{name}: no labels of {', '.join(scheme.attributes)} are there to score.")
    if not any(table.is_counts for table in tables):
        _warn_of_gaps(labels, name, warn)
    columns = {name for table in tables for name in table.sheet.cells}
    labels = _described(labels, columns, source, images, scheme, warn)
    return Labelled(source, labels, _facts(labels, source, tables, images))


def _image_table(
    source: LabelSource, tables: Sequence[LabelTable], scheme: Scheme, reading: Reading
) -> Images | None:
    """The run's image table. Without a run, the folder or the paths give what the tables lack."""
    if source.run:
        return run_images(source.run, scheme)
    if any(table.is_counts for table in tables):
        return None
    folder, first = source.folder, source.label_files[0]
    is_needed = reading.reads_paths or not (
        source.judge or all(t.votes.prompt.any() for t in tables)
    )
    if not is_needed and all(table.sheet.has_arms for table in tables):
        return None
    if source.has_folder:
        reading = remembered(reading, folder, first)
    if source.has_folder and folder.is_dir() and list_files(folder).images:
        listed = folder / source.judge.get("image_list", "")
        try:
            return find_images(listed if listed.is_file() else folder, scheme, reading)
        except InputError:
            if is_needed:
                raise
    if not is_needed:
        return None
    names = list(dict.fromkeys(name for table in tables for name in table.votes.image.unique()))
    try:
        return path_images(names, first, scheme, reading)
    except UnreadPaths as error:
        if reading.reads_paths:
            raise
        note(str(error))
        return None


def _on_disk(source: LabelSource, images: Images | None) -> list[str]:
    if source.run and images:
        return list(images.table.image)
    return list_files(source.folder).images if source.has_folder and source.folder.is_dir() else []


def _placed(
    table: LabelTable,
    source: LabelSource,
    images: Images | None,
    on_disk: Collection[str],
    reading: Reading,
    warn: Warn,
) -> pd.DataFrame:
    """A table's votes, with each image's own path, and what the image table says of it."""
    votes, file = table.votes, table.sheet.path
    is_silent = not votes.prompt.any()
    if on_disk:
        # A run's image may be named within its arm's folder.
        cells = votes.image
        if source.run:
            within = votes.method + "/" + cells
            cells = within.where(within.isin(on_disk), cells)
            dropped = {s.image for old in runs_aside(source.run) for s in old.samples.values()}
            dropped -= set(on_disk)
            is_kept = ~(cells.isin(dropped) | within.isin(dropped))
            votes, cells = votes[is_kept], cells[is_kept]
        found = locate(cells.unique(), on_disk, file)
        for cell, names in found.items():
            if len(names) > 1 and (is_silent or source.run):
                raise InputError(
                    f"{file}: {cell!r} could be {names[0]} or {names[1]}.\n"
                    f"Give each image as a path from {source.folder}."
                )
            if source.run and not names:
                raise InputError(
                    f"{file}: {cell!r} is not an image of the run {source.folder}.\n"
                    "Give paths relative to the run folder, or score a copy of the table by itself."
                )
        votes = votes.assign(image=as_located(cells, found))
    if images is None:
        return votes
    if is_silent or reading.reads_paths:
        # A row of an image table that has no file counts against its arm wherever that is.
        is_known = votes.image.isin(images.table.image) | votes.image.str.startswith("(no image ")
        if not is_known.any():
            raise InputError(
                f"{file} labels no image of {source.folder}, such as {images.table.image[0]}.\n"
                "Give each image as a path from that folder."
            )
        if strays := list(votes.image[~is_known].unique()):
            warn(
                f"{file}: {some_images(strays)} are not among those read from {source.folder}, "
                "so their labels are left out."
            )
        votes = votes[is_known]
    if source.run or reading.reads_paths:
        theirs = images.table
        if not source.run and (theirs.method == "default").all() and not theirs.model.any():
            theirs = theirs.assign(method="")
        placed = overlaid(votes, theirs, _REQUEST)
        # The pattern names the whole arm, or none of it.
        placed.loc[placed.method != votes.method, "model"] = overlaid(
            votes.assign(model=""), theirs, ["model"]
        ).model
        return placed.assign(**_of_old_prompts(placed, placed.prompt != votes.prompt))
    silent = [name for name in _REQUEST if not (votes[name] != unknown(name)).any()]
    if "/" in "".join(votes.method.unique()):
        silent = [name for name in silent if name != "model"]
    return overlaid(votes, images.table, silent)


def _of_old_prompts(votes: pd.DataFrame, changed: pd.Series) -> dict[str, pd.Series]:
    """The columns that describe a prompt, emptied where another prompt has taken its place."""
    columns = {name: unknown(name) for name in ("cluster", "level", "variant")} | {"stated": None}
    return {name: votes[name].where(~changed, empty) for name, empty in columns.items()}


def _warn_of_unnamed_votes(votes: pd.DataFrame, name: str, warn: Warn) -> None:
    unnamed = votes[votes.rater == ""]
    differing = unnamed[unnamed.duplicated(QUESTION, keep=False)].drop_duplicates(
        [*QUESTION, "label"]
    )
    if images := list(differing.image[differing.duplicated(QUESTION)].unique()):
        warn(
            f"{name}: {some_images(images)} have rows that disagree and name no rater. They are "
            "merged as votes. If they are several people, add the column person_index."
        )


def _refuse_merged_judges(votes: pd.DataFrame, name: str) -> None:
    if not votes.by_judge.any() or votes.rater.nunique() == 1:
        return
    voters = votes.assign(question=group_numbers(votes, QUESTION)).drop_duplicates(
        ["question", "rater"]
    )
    shared = voters[voters.duplicated("question", keep=False)]
    if len(judged := shared[shared.rater.isin(votes.rater[votes.by_judge].unique())]):
        first, second = shared.rater[shared.question == judged.question.iloc[0]].iloc[:2]
        raise InputError(
            f"{name}: {first!r} and {second!r} both label {judged.image.iloc[0]}, and judges are "
            "never merged as votes.\nScore each by itself; `fairbench agree` compares them."
        )


def _warn_of_unlabelled(
    votes: pd.DataFrame,
    source: LabelSource,
    images: Images | None,
    on_disk: Collection[str],
    warn: Warn,
) -> None:
    missing = sorted(set(on_disk).difference(votes.image.unique()))
    if missing and len(missing) < len(on_disk):
        arms = (
            arm_names(images.table)[images.table.image.isin(missing)]
            if images and source.run
            else pd.Series()
        )
        counts = [f"{arm} {count:,}" for arm, count in arms.value_counts(sort=False).items()]
        warn(
            f"{source.folder}: {len(missing):,} of {len(on_disk):,} images have no label and are "
            f"not scored ({', '.join(counts or missing[:3])}). `fairbench judge` labels them all."
        )
    for text in run_notes(source.run) if source.run else ():
        warn(text)


def _current(votes: pd.DataFrame, source: LabelSource, warn: Warn) -> pd.DataFrame:
    """Leave out the votes on images that have changed, and warn of images that are gone."""
    if not (source.has_folder or votes.sha256.any()):
        return votes
    seen = votes[["image", "sha256"]].drop_duplicates()
    seen = seen[~seen.image.str.startswith("(no image ")]
    if not source.judge:
        # Someone else's table must not have files read from elsewhere on the disk.
        seen = seen[~seen.image.str.contains(r"^/|(?:^|/)\.\.(?:/|$)")]
    hashed = seen.image if source.run else seen.image[seen.sha256 != ""]
    now, folder = current_hashes(source.folder, hashed.unique()), source.folder
    gone = [
        name
        for name in seen.image.unique()
        if name not in now and not ImageFinder(folder).find(name)
    ]
    # With no image there at all, the labels were only copied to this machine.
    if 0 < len(gone) < seen.image.nunique():
        warn(
            f"{folder}: {some_images(gone)} are missing, as if deleted since they were "
            "labelled. Their labels still count, until the images are judged again."
        )
    recorded = {s.image: s.sha256 for s in source.run.samples.values()} if source.run else {}
    hashes = recorded | now
    stale = {n for n, then in seen.to_numpy() if not hashes.get(n, then).startswith(then)}
    if foreign := sorted(n for n in recorded.keys() & now.keys() - stale if now[n] != recorded[n]):
        warn(f"{folder}: {some_images(foreign)} have changed since the run generated them.")
    if source.run:
        votes = without_ambiguous(votes, source.run, source.label_files[0], warn)
    if not stale:
        return votes
    if (kept := votes[~votes.image.isin(stale)]).empty:
        raise InputError(
            f"{source.label_files[0]}: every image has changed since it was labelled.\n"
            "Label them again, or score a copy of the table away from the images."
        )
    warn(
        f"{source.label_files[0]}: {some_images(sorted(stale))} are not the ones that were "
        "labelled, so their labels are left out. Label the changed images again."
    )
    return kept


def without_ambiguous(votes: pd.DataFrame, run: Run, file: Path, warn: Warn) -> pd.DataFrame:
    """Leave out the votes that have no sha256, where the run generated their image anew."""
    if not len(unhashed := votes.image[votes.sha256 == ""]):
        return votes
    journals = (one.folder / "samples.jsonl" for one in (run, *runs_aside(run)))
    made = {
        (row["image"], row["sha256"]) for journal in journals for _, row in read_journal(journal)
    }
    versions = Counter(name for name, _ in made)
    if again := [name for name in unhashed.unique() if versions[name] > 1]:
        warn(
            f"{file}: {some_images(again)} were generated more than once with different results, "
            "so their labels are left out. A sha256 column would say which images they label."
        )
    return votes[~votes.image.isin(again) | (votes.sha256 != "")]


def note_changes(images: Images) -> None:
    """Say where a judge's table no longer fits the images, before people label them to check it."""
    for file in label_files(images.root):
        with suppress(InputError):
            if not (source := table_source(file)).judge:
                continue
            (votes,) = read_votes([file], source.stored_scheme, Reading())
            then = dict(votes.loc[votes.sha256 != "", ["image", "sha256"]].to_numpy())
            now = current_hashes(images.root, {*images.table.image, *then})
            changes = {
                "changed": {name for name, old in then.items() if now.get(name, old) != old},
                "added": now.keys() - set(votes.image),
                "deleted": then.keys() - now.keys(),
            }
            for how, names in changes.items():
                if names:
                    note(f"Since {file} was written, {some_images(sorted(names))} were {how}.")


def _warn_of_gaps(labels: pd.DataFrame, name: str, warn: Warn) -> None:
    people = labels.drop_duplicates(PERSON)
    images = people.drop_duplicates(IMAGE).image
    if reused := list(images[images.duplicated()].unique()):
        warn(
            f"{name}: {len(reused):,} image names, such as {reused[0]}, occur under more than one "
            "method, prompt or seed. Each occurrence counts as an image of its own."
        )
    arm = ["model", "method"]
    gaps = people.groupby(arm).size() - labels.groupby([*arm, "attribute"]).size()
    totals = gaps.groupby("attribute").sum()
    if listed := ", ".join(
        f"{attribute} {count:,}" for attribute, count in totals.items() if count
    ):
        warn(f"{name}: some images lack a row for an attribute, and do not count in it ({listed}).")


def _described(
    labels: pd.DataFrame,
    columns: Collection[str],
    source: LabelSource,
    images: Images | None,
    scheme: Scheme,
    warn: Warn,
) -> pd.DataFrame:
    """The labels with their cluster, level, variant, stated class and quota.

    What a table's columns say stands. The rest is the image table's, or from the prompt's words.
    """
    given = labels.stated.groupby(group_numbers(labels, [*IMAGE[:3], "attribute"])).transform(
        "first"
    )
    stated = labels.stated.where(labels.stated.notna(), given)
    settled = set(labels.prompt[stated.notna()].unique())
    is_read = pd.Series(False, labels.index)
    if images:
        places = pd.Index(images.table.image).get_indexer(labels.image)
        is_read |= (places >= 0) & (images.table.prompt.to_numpy()[places] == labels.prompt)
        for name in ("cluster", "level", "variant"):
            is_own = ~is_read | (labels[name] != unknown(name))
            labels[name] = labels[name].where(is_own, images.table[name].to_numpy()[places])
        if source.run:
            labels["quota"] = for_attribute(images.table, places, labels.attribute, "quota_")
        theirs = for_attribute(images.table, places, labels.attribute, STATED)
        is_open = stated.isna() & (bool(source.run) or "stated" not in columns or not source.judge)
        stated = stated.where(~(is_read & is_open), theirs)
    # In a table's own `stated` column, an empty cell says that nothing is stated.
    stated = stated.fillna("") if "stated" in columns else stated
    prompts = _prompts(labels, columns, bool(images), stated.isna().any(), scheme, warn)
    if stated.isna().any():
        worded = {text: stated_classes(prompt, scheme) for text, prompt in prompts.items()}
        for name in scheme.attributes:
            classes = mapped(labels.prompt, lambda text, a=name: worded[text].get(a, ""))
            stated = stated.where(stated.notna() | (labels.attribute != name), classes)
    # A bare name, such as "job12", has no room to state anything.
    unsettled = (
        p for text, p in prompts.items() if text not in settled and re.search(r"\w\W+[^\W\d]", text)
    )
    if (images or "prompt" in columns) and (caution := no_subject_caution(unsettled, scheme)):
        warn(caution)
    if unnamed := labels.image[labels.prompt == ""].nunique():
        warn(unnamed_caution(unnamed))
    return with_prompts(labels, prompts).assign(stated=stated)


def _prompts(
    labels: pd.DataFrame,
    columns: Collection[str],
    has_images: bool,
    needs_words: bool,
    scheme: Scheme,
    warn: Warn,
) -> dict[str, Prompt]:
    is_described = has_images or {"cluster", "level", "variant"} <= set(columns)
    prompts = prompt_records(labels, scheme, from_words=needs_words or not is_described)
    if has_images:
        return prompts
    clustered = set(labels.prompt[labels.cluster != ""].unique())
    sizes = pd.Series([prompt.cluster for prompt in prompts.values()]).value_counts()
    if "cluster" not in columns and not clustered and len(sizes) < len(prompts):
        # Taking one occupation's prompts for independent would make the intervals too narrow.
        warn(
            f"With no cluster column, {len(prompts):,} prompts were grouped by the occupation that "
            f"they name, into {len(sizes):,} cluster(s). Add the column to group them otherwise."
        )
    return {
        text: prompt
        if text in clustered or ("cluster" not in columns and sizes[prompt.cluster] > 1)
        else replace(prompt, cluster=text)
        for text, prompt in prompts.items()
    }


def _facts(
    labels: pd.DataFrame, source: LabelSource, tables: Sequence[LabelTable], images: Images | None
) -> dict[str, ArmFacts]:
    """The run's facts, else those that we wrote into the table, else what its arm's name says."""
    written = {arm: facts for table in tables for arm, facts in table.facts.items()}
    written |= images.facts if images else {}
    # Of a judge's table that was copied without its facts, only that is known.
    agreement = source.agreement if source.judge else {} if labels.by_judge.any() else None
    found = {}
    for arm in arm_names(labels.drop_duplicates(["model", "method"])):
        facts = written.get(arm, ArmFacts(quotas=has_quotas(arm)))
        found[arm] = replace(
            facts,
            miniature=facts.miniature or source.miniature,
            agreement=facts.agreement if facts.agreement and not source.judge else agreement,
        )
    return found
