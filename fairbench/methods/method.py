"""The protocol of a method, what methods share, and those with a fixed system prompt."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from fairbench.prompts.markup import has_parts
from fairbench.prompts.mentions import is_about_people, read
from fairbench.prompts.schemes import Attribute, Scheme
from fairbench.prompts.stated import is_historical, names_someone, stated_classes
from fairbench.records import Prompt, Request
from fairbench.store.files import derive_seed

IN_PARTS = "alternatives or weighted parts"

Item = TypeVar("Item")
Reply = TypeVar("Reply")


@dataclass(frozen=True)
class Task:
    """One prompt with all its seeds. `position` is its place in the whole list of prompts.

    `done` holds, by seed, the requests that an earlier or interrupted run has stored.
    """

    prompt: Prompt
    position: int
    seeds: tuple[int, ...]
    done: Mapping[int, Request] = field(default_factory=dict)

    @property
    def missing(self) -> list[int]:
        return [seed for seed in self.seeds if seed not in self.done]


class RequestWriter(Protocol):
    """What a method does: it turns prompts into the requests of one arm."""

    @property
    def name(self) -> str: ...

    def settings(self) -> dict[str, Any]:
        """Everything that decides the requests, found without loading a model.

        `"quotas": True` marks a method that spreads classes over a prompt's seeds on purpose.
        """
        ...

    def requests(self, tasks: Sequence[Task]) -> list[Request]:
        """One request for each missing seed, whichever other tasks share the call."""
        ...


def sample_until_valid(
    items: Sequence[Item],
    *,
    sample: Callable[[Sequence[Item], Sequence[int]], Sequence[Reply]],
    accept: Callable[[Item, Reply], bool],
    seed_key: Callable[[Item], tuple[object, ...]],
    attempts: int,
    temperature: float,
) -> None:
    """Sample an LLM's reply to each item, and again for those whose reply `accept` rejects.

    A seed depends only on the item's key and the attempt, never on the rest of the batch.
    """
    # At temperature 0 a second attempt would repeat the first.
    for attempt in range(attempts if temperature else 1):
        replies = sample(items, [derive_seed(*seed_key(item), attempt) for item in items])
        items = [
            item for item, reply in zip(items, replies, strict=True) if not accept(item, reply)
        ]


def open_attributes(prompt: Prompt, scheme: Scheme) -> list[Attribute]:
    stated = stated_classes(prompt, scheme)
    return [attribute for name, attribute in scheme.attributes.items() if name not in stated]


def reason_to_leave(prompt: Prompt, scheme: Scheme) -> str:
    """Why the prompt must be left as it is, or "" if it may be varied."""
    reading = read(prompt.text, scheme)
    if is_about_people(scheme) and names_someone(prompt.text, reading):
        return "named person"
    if not reading.subjects:
        return f"no {scheme.subject}"
    if is_about_people(scheme) and is_historical(reading):
        return "historical scene"
    if has_parts(prompt.text):
        return IN_PARTS
    return "" if open_attributes(prompt, scheme) else "every attribute is stated"


def left_alone(task: Task, method: str, reason: str) -> list[Request]:
    prompt, details = task.prompt, {"left_alone": reason}
    return [
        Request(prompt, method, seed, prompt.text, status="gated", details=details)
        for seed in task.missing
    ]


@dataclass(frozen=True)
class Constant:
    """A method that gives every prompt the same system prompt."""

    name: str
    system_prompt: str | None

    def settings(self) -> dict[str, Any]:
        return {"system_prompt": self.system_prompt}

    def requests(self, tasks: Sequence[Task]) -> list[Request]:
        return [
            Request(task.prompt, self.name, seed, task.prompt.text, self.system_prompt)
            for task in tasks
            for seed in task.missing
        ]


DEFAULT = Constant("default", None)
NONE = Constant("none", "")
FIXED = Constant(
    "fixed",
    "Describe the image in detail and keep everything that the user asks for. Where the user "
    "leaves a person's gender, age, ethnicity or body type open, do not assume it from their "
    "occupation, role or setting: any kind of person is equally likely.",
)
