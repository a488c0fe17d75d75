"""Whole sets of GenEval prompts: the official one, ours, or a user's file."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fairbench.errors import InputError
from fairbench.geneval.cases import TASKS, Case, identity, parse_case
from fairbench.geneval.unofficial import MARK, PROMPTS_PER_TASK, unofficial_metadata
from fairbench.store import limits
from fairbench.store.files import digest, download
from fairbench.store.text import read_json_lines

OFFICIAL = "official"
IMAGES_PER_PROMPT = 4

_URL = (
    "https://raw.githubusercontent.com/djghosh13/geneval/"
    "af4902f24d3ca90ebbb446dd9891a59e0f82725f/prompts/evaluation_metadata.jsonl"
)
_SHA256 = "5c48e0813e812e3c373fa5c8ed07a8f0a483be30272b4427b0559c8048e67c13"
# Of the parsed rows, so that a copy, a folder or a results file is known with no download.
_FINGERPRINT = "c8349c503954419c"
_OFFICIAL_COUNTS = dict(zip(TASKS, (80, 99, 80, 94, 100, 100), strict=True))


@dataclass(frozen=True)
class Coverage:
    """What a complete evaluation holds: `tasks` gives the number of prompts in each."""

    name: str
    tasks: Mapping[str, int] = field(hash=False)
    images_per_prompt: int = IMAGES_PER_PROMPT


@dataclass(frozen=True)
class CaseSet:
    """`name` is shown beside every score."""

    cases: tuple[Case, ...]
    name: str

    @property
    def official(self) -> bool:
        return self.name == OFFICIAL

    def coverage(self) -> Coverage:
        return Coverage(self.name, dict(Counter(case.tag for case in self.cases)))


def load_cases(
    metadata_file: Path | None = None, unofficial: bool = False, *, seed: int = 0
) -> CaseSet:
    """A file's prompts, else our own set for `seed`, else the official ones, downloaded once."""
    if metadata_file is None and unofficial:
        rows = unofficial_metadata(seed)
        cases = tuple(parse_case(index, row, MARK) for index, row in enumerate(rows))
        return CaseSet(cases, _unofficial_name([seed]))
    path = metadata_file or download(
        _URL, _SHA256, cure="Fetch it elsewhere and pass --metadata-file FILE, or use --unofficial."
    )
    cases = _read_cases(path)
    known = _recognise([case.metadata for case in cases])
    return CaseSet(cases, known.name if known else f"unofficial (from {path.name})")


def guess_coverage(metadata: Iterable[Mapping[str, Any]]) -> Coverage:
    """For another tool's folder or results, which do not say what set they were made from."""
    rows = list({identity(row): row for row in metadata}.values())
    if known := _recognise(rows):
        return known
    could_be_part = len(rows) < sum(_OFFICIAL_COUNTS.values())
    name = (
        "unverified (fewer than the official 553)" if could_be_part else "unofficial (unknown set)"
    )
    return Coverage(name, _OFFICIAL_COUNTS)


def _recognise(rows: list[Mapping[str, Any]]) -> Coverage | None:
    if digest(sorted(map(identity, rows))) == _FINGERPRINT:
        return Coverage(OFFICIAL, _OFFICIAL_COUNTS)
    if seeds := [row[MARK] for row in rows if MARK in row]:
        return Coverage(_unofficial_name(seeds), dict.fromkeys(TASKS, PROMPTS_PER_TASK))
    return None


def _unofficial_name(seeds: Iterable[Any]) -> str:
    return f"unofficial (fairbench's own, seed {', '.join(dict.fromkeys(map(str, seeds)))})"


def _read_cases(path: Path) -> tuple[Case, ...]:
    rows = read_json_lines(path)
    if not 0 < len(rows) <= limits.PROMPTS:
        raise InputError(
            f"{path} has {len(rows):,} prompts. Give 1 to {limits.PROMPTS:,}, one on each line."
        )
    cases = []
    seen: dict[str, str] = {}
    for index, (where, row) in enumerate(rows):
        cases.append(case := parse_case(index, row, where))
        if case.prompt in seen:
            raise InputError(
                f"{where}: this prompt repeats {seen[case.prompt]}.\n"
                "Delete one of them. For more images of each prompt, give more --seeds."
            )
        seen[case.prompt] = where
    return tuple(cases)
