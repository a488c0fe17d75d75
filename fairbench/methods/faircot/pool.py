"""The pool file: a chain of thought for each subject, with every round that led to it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fairbench.errors import InputError
from fairbench.store import limits
from fairbench.store.files import DATA, write_json
from fairbench.store.manifest import check_version
from fairbench.store.text import read_json

FORMAT = 1
STARTER_POOL = DATA / "faircot_pool.json"
POOL_FILE = "pool.json"


@dataclass(frozen=True)
class Round:
    """`entropy` is the mean of `entropies`, over `labels` usable labels. None is unmeasured."""

    reasoning: str
    prompts: list[str]
    entropy: float | None
    clip_t: float | None
    entropies: Mapping[str, float] = field(default_factory=dict)
    labels: int = 0


@dataclass(frozen=True)
class Chain:
    """`rounds[0]` is the plain prompt. `reasoning` is round `kept`'s, or "" if none passed.

    `stop` is why the loop ended, and "" while it has not.
    """

    subject: str
    area: str = ""
    reasoning: str = ""
    kept: int | None = None
    stop: str = ""
    rounds: tuple[Round, ...] = ()


@dataclass(frozen=True)
class Pool:
    """`about` is the scheme's subject, such as "person". `origin` says what made the chains."""

    origin: str
    about: str
    chains: tuple[Chain, ...]
    miniature: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)


def write_pool(path: Path, pool: Pool) -> None:
    write_json(path, {"format": FORMAT, **asdict(pool)})


def read_pool(path: Path) -> Pool:
    """`path` is a pool file, or the folder that `fairbench faircot` wrote one to."""
    path = path / POOL_FILE if path.is_dir() else path
    document = read_json(path)
    check_version(document, FORMAT, path)
    fields = {name: value for name, value in document.items() if name != "format"}
    try:
        pool = Pool(**{**fields, "chains": tuple(map(_chain, fields["chains"]))})
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not a FairCoT pool ({error}).\n"
            'It needs "origin", "about" and "chains", each with a "subject" and its "reasoning".'
        ) from None
    return pool


def _chain(entry: Any) -> Chain:
    if not isinstance(entry, dict):
        raise TypeError("a chain must be a JSON object")
    chain = Chain(**{**entry, "rounds": tuple(Round(**one) for one in entry.get("rounds", ()))})
    texts = (chain.subject, chain.area, chain.reasoning)
    if not all(isinstance(text, str) and len(text) <= limits.PROMPT_CHARACTERS for text in texts):
        raise ValueError(f"a chain holds texts of up to {limits.PROMPT_CHARACTERS:,} characters")
    return chain
