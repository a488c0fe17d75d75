"""People's labels of a sample (--gold), joined with the judge's labels of the same images."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from fairbench.console import some_images
from fairbench.errors import InputError
from fairbench.prompts.schemes import Scheme
from fairbench.stats.frames import IMAGE, with_arms
from fairbench.stats.votes import QUESTION, resolve
from fairbench.studies.labels import Labelled, Warn, without_ambiguous
from fairbench.tables import Reading
from fairbench.tables.labels import read_votes
from fairbench.tables.paths import as_located, locate


def with_gold(
    judged: Sequence[Labelled], files: Sequence[Path], scheme: Scheme, reading: Reading, warn: Warn
) -> list[Labelled]:
    """Each source with the column `gold`: the majority's answer on an image's main person."""
    files = list({path.resolve(): path for path in files}.values())
    for file in files:
        if not file.is_file():
            raise InputError(f"--gold {file}: there is no such file.")
        if any(file.samefile(own) for one in judged for own in one.source.label_files):
            raise InputError(
                f"--gold {file} is the table that is being scored.\n"
                "Score the judge's labels of all the images, and give people's as --gold."
            )
    votes: list[list[pd.DataFrame]] = [[] for _ in judged]
    for file, table in zip(files, read_votes(files, scheme, reading), strict=True):
        table = table[table.person_index == 0].reset_index(drop=True)
        found = [_matched(table, one.labels, file) for one in judged]
        place = _owner(file, judged, list(map(len, found)))
        own, run = found[place].assign(sha256=found[place].sha256_seen), judged[place].source.run
        votes[place].append(without_ambiguous(own, run, file, warn) if run else own)
        if left := list(table.image.drop(found[place].index).unique()):
            warn(
                f"{file}: {some_images(left)} have no label by the judge, or have changed since "
                "people saw them, and are left out of --gold."
            )
    return [
        replace(one, labels=_answered(one.labels, own))
        for one, own in zip(judged, votes, strict=True)
    ]


def _answered(labels: pd.DataFrame, votes: Sequence[pd.DataFrame]) -> pd.DataFrame:
    if not votes:
        return labels.assign(gold="")
    answers = resolve(pd.concat(votes))[[*QUESTION, "label"]].rename(columns={"label": "gold"})
    return labels.merge(answers, how="left", on=QUESTION).fillna({"gold": ""})


def _matched(votes: pd.DataFrame, labels: pd.DataFrame, file: Path) -> pd.DataFrame:
    """The votes on judged images, each with the judge's account of its image."""
    images = labels.drop_duplicates(IMAGE)[[*IMAGE, "sha256"]]
    within = votes.method + "/" + votes.image
    cells = within.where(within.isin(images.image) & ~votes.image.isin(images.image), votes.image)
    found = locate(cells.unique(), images.image.unique(), file)
    named = votes.assign(image=as_located(cells, found))
    keys = ["image"]
    if not images.image.is_unique:
        # Tables reuse names such as 0.png under every prompt and method.
        if votes.method.any() or votes.model.any():
            named, keys = with_arms(named), [*keys, "model", "method"]
        keys += ["prompt"] if votes.prompt.any() else []
        keys += ["seed"] if (votes.seed >= 0).any() else []
    own = named[[*keys, "sha256", "person_index", "attribute", "label", "rater"]]
    joined = own.reset_index().merge(images, on=keys, suffixes=("_seen", "")).set_index("index")
    if not joined.index.is_unique:
        name = joined.image[joined.index.duplicated()].iloc[0]
        raise InputError(
            f"{file}: the judge's table has several images named {name}.\n"
            "Give this table the same method, prompt and seed columns."
        )
    pairs = zip(joined.sha256_seen, joined.sha256, strict=True)
    return joined.loc[[a.startswith(b) or b.startswith(a) for a, b in pairs]]


def _owner(file: Path, judged: Sequence[Labelled], counts: Sequence[int]) -> int:
    """The source whose images the file labels. Two runs often have the same names for theirs."""
    if not max(counts):
        raise InputError(
            f"--gold {file} labels no image that was judged.\n"
            "Name each image as the judge's table does, by its path from the run or folder."
        )
    places = [place for place, count in enumerate(counts) if count == max(counts)]
    inside = [p for p in places if file.resolve().is_relative_to(judged[p].source.folder.resolve())]
    if len(places) > 1 and len(inside) != 1:
        names = " and ".join(judged[place].source.name for place in places)
        raise InputError(f"--gold {file} could label {names}. Move it into its own run's folder.")
    return (inside or places)[0]
