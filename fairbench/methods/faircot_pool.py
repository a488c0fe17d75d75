"""FairCoT's pool of chains of thought: its file, and the closed loop that builds it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from fairbench.errors import InputError
from fairbench.options import flag
from fairbench.store import limits
from fairbench.store.files import DATA
from fairbench.store.manifest import read_manifest, write_manifest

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
    write_manifest(path, asdict(pool))


def read_pool(path: Path) -> Pool:
    """`path` is a pool file, or the folder that `fairbench faircot` wrote one to."""
    path = path / POOL_FILE if path.is_dir() else path
    document = read_manifest(path)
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


@dataclass(frozen=True)
class LoopOptions:
    """When the closed loop stops."""

    group = "FairCoT"

    alpha: float = flag(
        0.85,
        "CLIP-T must stay above this share of the plain prompt's (default: {shown})",
        metavar=None,
    )
    rounds: int = flag(6, "the most rounds of reasoning (default: {shown})")

    def __post_init__(self) -> None:
        if not 0 <= self.alpha <= 1 or self.rounds < 1:
            raise InputError("--alpha must be from 0 to 1, and --rounds 1 or more.")


Images = TypeVar("Images")

STOPS = {
    "entropy": "the entropy did not rise",
    "clip_t": "CLIP-T fell to the threshold",
    "rounds": "the last round was reached",
    "unmeasured": "the judge gave no usable label",
}


def run_loop(
    chains: Sequence[Chain],
    generate: Callable[[int, Sequence[Chain]], Images],
    judge: Callable[[Images], Mapping[str, Round]],
    options: LoopOptions,
) -> Iterator[list[Chain]]:
    """Yield all the chains after each round. They move in step, so a model loads once a round.

    `generate` gets a round's number and the chains that have reached it. `judge` returns each
    subject's round; a subject that it leaves out stays unfinished, for a later call to resume.
    """
    chains = list(chains)
    for number in range(options.rounds + 1):
        if due := [chain for chain in chains if not chain.stop and len(chain.rounds) == number]:
            rounds = judge(generate(number, due))
            new = {
                c.subject: _after(c, rounds[c.subject], options) for c in due if c.subject in rounds
            }
            chains = [new.get(chain.subject, chain) for chain in chains]
            yield chains


def _after(chain: Chain, latest: Round, options: LoopOptions) -> Chain:
    chain = replace(chain, rounds=(*chain.rounds, latest))
    number = len(chain.rounds) - 1
    if latest.entropy is None or latest.clip_t is None:
        return replace(chain, stop="unmeasured")
    if number == 0:
        return chain
    plain, previous = chain.rounds[0].clip_t or 0.0, chain.rounds[-2].entropy or 0.0
    # alpha x CLIP-T0, written so that it is still a drop if CLIP-T0 is below 0.
    if latest.clip_t <= plain - (1 - options.alpha) * abs(plain):
        return replace(chain, stop="clip_t")
    if latest.entropy <= previous:
        return replace(chain, stop="entropy")
    stop = "rounds" if number == options.rounds else ""
    return replace(chain, reasoning=latest.reasoning, kept=number, stop=stop)
