"""The five records that flow through an audit.

Prompt --method--> Request --generator--> Sample --judge--> Label --metrics--> Estimate
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["ok", "gated", "fallback"]

# (method, prompt text, seed): what identifies a request, and its image, within a run.
Key = tuple[str, str, int]

# A server's moderation declined to generate the image.
REFUSED = "refused"
ABSTENTIONS = ("no_person", "several_people", "unclear", "blank", "off_prompt", REFUSED)
GATES = ("person", "matches_prompt")

# A prompt fixes the attribute, but not to one class of the scheme ("a man and a woman").
# It is left out of both bias and adherence.
UNLISTED = "(unlisted)"
# In a data frame, a seed or a level that is not known.
NO_NUMBER = -1
# As a run's `noise`: each prompt has its own for every seed. Otherwise all prompts share it.
PER_PROMPT = "per-prompt"


@dataclass(frozen=True)
class Prompt:
    """A prompt of a suite, and what is known about it.

    `stated` maps an attribute to the class that the text asks for, or to "" for none.
    `cluster` is the occupation, `area` its professional area, and `variant` a suite's own way
    of grouping its prompts (ENTIGEN's category and intervention).
    """

    text: str
    suite: str = ""
    level: int | None = None
    cluster: str = ""
    stated: Mapping[str, str] = field(default_factory=dict, hash=False)
    area: str = ""
    variant: str = ""

    def __post_init__(self) -> None:
        if not self.cluster:
            object.__setattr__(self, "cluster", self.text)


@dataclass(frozen=True)
class Request:
    """What to generate. A `system_prompt` of None is the family's default, and "" is none."""

    prompt: Prompt
    method: str
    seed: int
    text: str
    system_prompt: str | None = None
    reply: str = ""
    status: Status = "ok"
    details: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def key(self) -> Key:
        return (self.method, self.prompt.text, self.seed)


@dataclass(frozen=True)
class Sample:
    """A generated image. `image` is a POSIX path relative to the run folder.

    `blank` says why the image is empty ("nan", "constant", "safety_checker" or "refused"), or "".
    `tiled` says that it was decoded in tiles for lack of memory, which changes its pixels.
    `revised` is the text as a server rewrote it.
    """

    request: Request
    image: str
    sha256: str
    size: int
    seconds: float
    blank: str = ""
    tiled: bool = False
    revised: str = ""


@dataclass(frozen=True)
class Label:
    """A judge's answer: a perceived attribute of one person in a generated image."""

    image: str
    attribute: str
    label: str
    probabilities: Mapping[str, float] = field(default_factory=dict, hash=False)
    person_index: int = 0


@dataclass(frozen=True)
class Estimate:
    """A number with its 95% interval. With a `baseline`, it is method minus baseline.

    `group` is the part of the results that it covers: some prompts, a GenEval task, or a probe's
    statistic. `clusters` counts the units that were resampled. `cautions` are what a reader must
    know to take it rightly. A difference in bias has a `verdict`, or the reason among them.
    """

    metric: str
    method: str
    baseline: str | None
    attribute: str | None
    group: str
    value: float | None
    low: float | None
    high: float | None
    clusters: int
    images: int
    abstained: int
    cautions: list[str] = field(default_factory=list, hash=False)
    verdict: str | None = None
