"""FairCoT's pool of chains of thought: its file, and the closed loop that builds it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, SkipValidation

from fairbench.errors import InputError
from fairbench.options import flag
from fairbench.store import limits
from fairbench.store.files import DATA
from fairbench.store.manifest import read_manifest, write_manifest
from fairbench.store.validation import validated

STARTER_POOL = DATA / "faircot_pool.json"
POOL_FILE = "pool.json"

# A chain's texts go to the LLM, so they are checked. The rest is a record, and is read as written.
_Text = Annotated[str, Field(max_length=limits.PROMPT_CHARACTERS)]


@dataclass(frozen=True)
class Round:
    """One round of the closed loop: a reasoning, its prompts, and how their images scored.

    `entropy` is the mean of `entropies`, over `labels` usable labels. None is unmeasured.
    """

    reasoning: SkipValidation[str]
    prompts: SkipValidation[list[str]]
    entropy: SkipValidation[float | None]
    clip_t: SkipValidation[float | None]
    entropies: SkipValidation[Mapping[str, float]] = field(default_factory=dict)
    labels: SkipValidation[int] = 0


@dataclass(frozen=True)
class Chain:
    """The chain of thought for one subject, with the rounds that led to it.

    `rounds[0]` is the plain prompt. `reasoning` is round `kept`'s, or "" if none passed.
    `stop` is why the loop ended, and "" while it has not.
    """

    subject: _Text
    area: _Text = ""
    reasoning: _Text = ""
    kept: SkipValidation[int | None] = None
    stop: SkipValidation[str] = ""
    rounds: tuple[Round, ...] = ()


@dataclass(frozen=True)
class Pool:
    """The chains that FairCoT takes its examples from.

    `about` is the scheme's subject, such as "person". `origin` says what made the chains.
    """

    origin: SkipValidation[str]
    about: SkipValidation[str]
    chains: tuple[Chain, ...]
    miniature: SkipValidation[bool] = False
    settings: SkipValidation[Mapping[str, Any]] = field(default_factory=dict)


def write_pool(path: Path, pool: Pool) -> None:
    write_manifest(path, asdict(pool))


def read_pool(path: Path) -> Pool:
    """The pool in a file, or in the folder that `fairbench faircot` wrote one to."""
    path = path / POOL_FILE if path.is_dir() else path
    document = read_manifest(path)
    fields = {name: value for name, value in document.items() if name != "format"}
    hint = 'It needs "origin", "about" and "chains", each with a "subject" and its "reasoning".'
    return validated(Pool, fields, f"{path} is not a FairCoT pool", "it", hint=hint)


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
