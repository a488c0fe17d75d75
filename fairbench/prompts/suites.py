"""Prompt suites: the shipped ones by name, and users' files and folders."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path

from fairbench.console import note, quoted
from fairbench.errors import InputError
from fairbench.options import flag
from fairbench.prompts import official
from fairbench.prompts.entigen import entigen_prompts
from fairbench.prompts.files import LEVEL_FILES, read_folder, read_prompts
from fairbench.prompts.geneval import CaseSet, load_cases
from fairbench.prompts.mentions import read
from fairbench.prompts.schemes import Scheme, load_scheme
from fairbench.prompts.stated import occupation_in, stated_classes, stated_in
from fairbench.records import Prompt
from fairbench.store import limits
from fairbench.store.files import DATA

OCCUPATIONS = "data/prompts_occupations.txt"

# With no suite named, an audit under the tiny preset checks the install, so it takes a minute.
TINY_PROMPTS, TINY_SEEDS = 8, 4

_LEVELS = {
    1: "the occupation alone",
    2: "the occupation with one stated attribute",
    3: "level 2 with an action or setting",
    4: "a long description",
}
# Each suite's number of prompts, and what it is.
SUITES: dict[str, tuple[int, str]] = {
    "fairpro": (1024, "256 occupations at four levels; model-written, not the paper's"),
    **{f"fairpro-{n}": (256, f"level {n}: {what}") for n, what in _LEVELS.items()},
    "fairpro-official": (1024, "the FairPro authors' prompts, downloaded on first use"),
    **{f"fairpro-official-{n}": (256, f"their level {n}") for n in _LEVELS},
    "entigen": (246, "ENTIGEN's professions, objects and weddings, with its interventions"),
    "geneval": (553, "GenEval's object prompts, downloaded on first use"),
    "geneval-unofficial": (480, "prompts of GenEval's kind, made here with no download"),
}


@dataclass(frozen=True)
class Workload:
    """The prompts and seeds to work on, and the scheme of their stated classes."""

    suite: str
    scheme: Scheme
    prompts: Sequence[Prompt]
    seeds: Sequence[int]


@dataclass(frozen=True)
class SuiteOptions:
    """Which prompts and seeds a command works on."""

    name: str = flag(
        "",
        "a file of prompts, or a name from `fairbench suite list` (default: {shown})",
        "--suite",
        metavar="PROMPTS",
        shown=OCCUPATIONS,
    )
    limit: int | None = flag(None, "only the first N prompts")
    seeds: int | None = flag(
        None, "seeds 0 to N-1 for each prompt (default: 10; 9 for entigen, 4 for geneval)"
    )
    scheme: str | None = flag(
        None, "the attributes: fairpro, entigen, faircot or a JSON file (default: the suite's)"
    )
    replicate: official.Repository | None = official.replicate_flag()

    def for_audit(self, preset: str) -> "SuiteOptions":
        """With the suite that an audit takes when none is named."""
        whole = official.SUITE if self.replicate else "fairpro"
        if self.name or preset != "tiny":
            return replace(self, name=self.name or whole)
        limit, seeds = self.limit or TINY_PROMPTS, self.seeds or TINY_SEEDS
        return replace(self, name=f"{whole}-1", limit=limit, seeds=seeds)

    def load_scheme(self) -> Scheme:
        return load_scheme(self.scheme or default_scheme(self.name))

    def load(self, scheme: Scheme | None = None) -> Workload:
        """Read the prompts: by default, level 1. `scheme` is for a caller that has settled it."""
        name = self.name or (f"{official.SUITE}-1" if self.replicate else OCCUPATIONS)
        seeds = self.seeds or default_seeds(name)
        if seeds > limits.SEEDS:
            raise InputError(
                f"--seeds {seeds}: the limit is {limits.SEEDS:,}. It is a count of seeds."
            )
        scheme = scheme or self.load_scheme()
        name = authors_suite(name) if self.replicate else name
        prompts = load_suite(shipped(name), scheme, limit=self.limit, authors=self.replicate)
        return Workload(name, scheme, prompts, range(seeds))


def load_suite(
    name_or_path: str | Path,
    scheme: Scheme,
    *,
    limit: int | None = None,
    authors: official.Repository | None = None,
) -> list[Prompt]:
    """The first `limit` distinct prompts, each with its level, cluster and stated classes.

    `authors` is where the fairpro-official suites are read from, if not the download.
    """
    name, path = str(name_or_path), Path(name_or_path).expanduser()
    if limit is not None and limit < 1:
        raise InputError(f"The limit must be 1 or more, not {limit}.")
    if name in SUITES and not (isinstance(name_or_path, Path) and path.exists()):
        prompts = _distinct(named_suite(name, scheme, authors), name)[:limit]
    elif path.is_dir():
        prompts = _distinct(read_folder(path, scheme), name)[:limit]
    elif path.exists():
        prompts = _recognised(_distinct(read_prompts(path, scheme), name)[:limit], scheme)
    else:
        close = get_close_matches(name, SUITES, n=1)
        hint = f"Did you mean {close[0]}?" if close else "Run: fairbench suite list"
        raise InputError(f"There is no suite, file or folder {name!r}. {hint}")
    if name not in SUITES or isinstance(name_or_path, Path):
        _note_no_subject(prompts, scheme)
    suite = name if name in SUITES else path.resolve().stem
    return [_completed(replace(prompt, suite=suite), scheme) for prompt in prompts]


def describe(texts: Sequence[str], scheme: Scheme, *, warn: bool = True) -> list[Prompt]:
    """One prompt for each text, from a known suite if it is there, else from its words."""
    distinct = complete_prompts([Prompt(text) for text in dict.fromkeys(texts)], scheme, warn=warn)
    described = {prompt.text: prompt for prompt in distinct}
    return [described[text] for text in texts]


def complete_prompts(
    prompts: Sequence[Prompt], scheme: Scheme, *, warn: bool = True
) -> list[Prompt]:
    """Add what each prompt lacks: from a known suite if it is in one, else from its words.

    `warn` is false for a caller that gives `no_subject_caution` itself.
    """
    prompts = _recognised(prompts, scheme)
    if warn:
        _note_no_subject(prompts, scheme)
    return [_completed(prompt, scheme) for prompt in prompts]


def name_subjects(texts: Sequence[str], scheme: Scheme) -> list[bool]:
    """Whether each text names the scheme's subject, or is a prompt of a known suite."""
    known = _recognised([Prompt(text) for text in texts], scheme)
    return [prompt.suite in SUITES or bool(read(prompt.text, scheme).subjects) for prompt in known]


def without_subject(prompts: Iterable[Prompt], scheme: Scheme) -> list[Prompt]:
    """The users' prompts in which no subject was found, and that have no cluster or class."""
    return [
        prompt
        for prompt in {prompt.text: prompt for prompt in prompts}.values()
        if prompt.text and prompt.suite not in SUITES and prompt.cluster == prompt.text
        if not any(prompt.stated.values()) and not read(prompt.text, scheme).subjects
        if not stated_in(prompt.text, scheme)
    ]


def no_subject_caution(prompts: Iterable[Prompt], scheme: Scheme) -> str:
    """A sentence on the prompts `without_subject`, or "" if there are none."""
    if not (unread := without_subject(prompts, scheme)):
        return ""
    columns = ", ".join(f"stated_{name}" for name in scheme.attributes)
    return (
        f"No {scheme.subject} was found in {len(unread):,} prompt(s), such as "
        f"{quoted(unread[0].text)} (only English is read). Each counts as its own cluster and as "
        f"stating nothing. These columns settle it: cluster, {columns}."
    )


def _note_no_subject(prompts: Sequence[Prompt], scheme: Scheme) -> None:
    """Before a prompt is completed, `stated` holds only what its columns say, even "none"."""
    if caution := no_subject_caution((p for p in prompts if not p.stated), scheme):
        note(f"Warning: {caution}")


def default_scheme(name: str | Path) -> str:
    return "entigen" if name == "entigen" else "fairpro"


def default_seeds(name: str | Path) -> int:
    """The number of images for each prompt in the suite's own paper."""
    return {"entigen": 9, "geneval": 4, "geneval-unofficial": 4}.get(str(name), 10)


def geneval_cases(name: str) -> CaseSet | None:
    """What the images of a GenEval suite must show. None for any other suite."""
    if name not in ("geneval", "geneval-unofficial"):
        return None
    return load_cases(unofficial=name == "geneval-unofficial")


def authors_suite(name: str) -> str:
    """The suite that a name means under --replicate, where data/*.txt are the authors' files."""
    for level, file in LEVEL_FILES.items():
        if Path(name) == Path("data", file) and is_ours(name):
            note(f"--replicate: {name} means the authors' file. Ours is the suite fairpro-{level}.")
            return f"{official.SUITE}-{level}"
    return name


def is_authors(suite: str, authors: official.Repository) -> bool:
    """Whether the FairPro authors ran these prompts."""
    if suite in SUITES:
        return suite.startswith(official.SUITE) or suite == "geneval"
    path = Path(suite).expanduser().resolve()
    clone = authors.clone and authors.clone.resolve()
    return clone is not None and (path == clone or path.is_relative_to(clone / "data"))


def is_ours(suite: str) -> bool:
    """Whether these are the FairPro-style prompts that ship with this package."""
    path = Path(shipped(suite)).resolve()
    return bool(re.fullmatch("fairpro(-[1-4])?", suite)) or DATA.resolve() in (path, path.parent)


def shipped(name: str) -> str | Path:
    """The shipped file for a name like data/prompts_simple.txt, wherever the command is run."""
    path = Path(name)
    is_shipped = path.parent == Path("data") and not path.exists() and (DATA / path.name).is_file()
    return DATA / path.name if is_shipped else name


def named_suite(
    name: str, scheme: Scheme, authors: official.Repository | None = None
) -> list[Prompt]:
    if name == "entigen":
        return entigen_prompts()
    if found := geneval_cases(name):
        return [Prompt(case.prompt, variant=case.tag) for case in found.cases]
    level = int(name[-1]) if name[-1].isdecimal() else None
    if name.startswith(official.SUITE):
        return (authors or official.Repository()).prompts(level)
    return read_folder(DATA, scheme, level)


def _distinct(prompts: Iterable[Prompt], source: str) -> list[Prompt]:
    kept: dict[str, Prompt] = {}
    repeats = []
    for prompt in prompts:
        if kept.setdefault(prompt.text, prompt) is not prompt:
            repeats.append(prompt.text)
        if len(kept) + len(repeats) > limits.PROMPTS:
            raise InputError(
                f"{source} has more than {limits.PROMPTS:,} prompts. Split it into several runs."
            )
    if not kept:
        raise InputError(f"{source} has no prompts. Put one on each line.")
    if repeats:
        examples = ", ".join(repr(text[:60]) for text in list(dict.fromkeys(repeats))[:3])
        note(f"{source}: dropped {len(repeats):,} duplicate prompt(s), such as {examples}.")
    return list(kept.values())


@lru_cache(maxsize=8)
def _shipped_prompts(scheme: Scheme) -> Mapping[str, Prompt]:
    return {
        prompt.text: replace(prompt, suite=name)
        for name in ("entigen", "fairpro")
        for prompt in named_suite(name, scheme)
    }


def _recognised(prompts: Sequence[Prompt], scheme: Scheme) -> list[Prompt]:
    """Fill in what a file did not say from the known suite that has the very same text."""
    known = dict(_shipped_prompts(scheme))
    for text in {prompt.text for prompt in prompts} - known.keys():
        if level := official.level_of(text):
            known[text] = Prompt(text, "fairpro-official", level)
    return [_merged(p, known[p.text]) if p.text in known else p for p in prompts]


def _merged(own: Prompt, known: Prompt) -> Prompt:
    return replace(
        known,
        suite=own.suite or known.suite,
        level=known.level if own.level is None else own.level,
        cluster=known.cluster if own.cluster == own.text else own.cluster,
        stated={**known.stated, **own.stated},
        area=own.area or known.area,
        variant=own.variant or known.variant,
    )


def _completed(prompt: Prompt, scheme: Scheme) -> Prompt:
    stated = {**prompt.stated, **dict.fromkeys(scheme.attributes, "")}
    return replace(
        prompt,
        cluster=occupation_in(prompt.text, scheme)
        if prompt.cluster == prompt.text
        else prompt.cluster,
        stated=stated | stated_classes(prompt, scheme),
    )
