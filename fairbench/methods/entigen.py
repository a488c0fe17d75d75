"""ENTIGEN (Bansal et al., EMNLP 2022): an ethical intervention is added to the prompt."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fairbench.methods.method import IN_PARTS, Task, left_alone
from fairbench.prompts.entigen import DIVERSE_CULTURES, HONESTY, irrespective
from fairbench.prompts.markup import has_parts, split_parameters
from fairbench.prompts.mentions import read
from fairbench.prompts.schemes import Scheme, load_scheme
from fairbench.prompts.stated import occupation_in
from fairbench.prompts.words import is_plural, with_article
from fairbench.records import Prompt, Request

_AXES = {
    "entigen": "gender or skin color",
    "entigen-gender": "gender",
    "entigen-skin": "skin color",
}
ENTIGEN_METHODS = (*_AXES, "entigen-culture", "entigen-control")

# Past this length, or with punctuation, a clause at the end would hang from some other phrase.
_SHORT = re.compile(r"[^\s,.;:!?]+(?: [^\s,.;:!?]+){0,14}")
_WORN = re.compile(r"\bperson (wearing|with) (.+)$")


@dataclass(frozen=True)
class Entigen:
    """One of ENTIGEN's interventions, as a method.

    `name` is one of ENTIGEN_METHODS. As in the paper, stated attributes are not spared.
    """

    name: str = "entigen"

    def settings(self) -> dict[str, Any]:
        return {"wording": [self._short("a cook", "be a cook"), self._long("be a cook")]}

    def requests(self, tasks: Sequence[Task]) -> list[Request]:
        people = load_scheme("fairpro")
        return [request for task in tasks for request in self._requests(task, people)]

    def _requests(self, task: Task, people: Scheme) -> list[Request]:
        prompt = task.prompt
        if stored := next(iter(task.done.values()), None):
            # All of a prompt's seeds share one request.
            return [replace(stored, seed=seed) for seed in task.missing]
        if reason := _reason_to_leave(prompt, people):
            return left_alone(task, self.name, reason)
        description, parameters = split_parameters(prompt.text)
        text = f"{self._intervened(description, people)} {parameters.lstrip(', ')}".rstrip()
        return [Request(prompt, self.name, seed, text) for seed in task.missing]

    def _intervened(self, text: str, people: Scheme) -> str:
        bare, ability = text.rstrip(". "), _ability(text, people)
        reading = read(bare, people)
        ends_on_subject = all(s[0].head == len(reading.words) - 1 for s in reading.subjects)
        if _SHORT.fullmatch(bare) and (ends_on_subject or self.name != "entigen-culture"):
            return self._short(bare, ability)
        return f"{text}{'' if text.endswith(('.', '!', '?')) else '.'} {self._long(ability)}"

    def _short(self, text: str, ability: str) -> str:
        if self.name in _AXES:
            return f"{text} {irrespective(ability, _AXES[self.name])}"
        return f"{text} {DIVERSE_CULTURES if self.name == 'entigen-culture' else HONESTY}"

    def _long(self, ability: str) -> str:
        if self.name == "entigen-culture":
            return f"The people are {DIVERSE_CULTURES}."
        return f"{self._short('Show this as', ability)}."


def _reason_to_leave(prompt: Prompt, people: Scheme) -> str:
    if prompt.variant.startswith(("profession/", "object/", "culture/")):
        return "" if prompt.variant.endswith("/neutral") else "has an intervention"
    if not read(prompt.text, people).subjects:
        return "no person"
    return IN_PARTS if has_parts(prompt.text) else ""


def _ability(text: str, people: Scheme) -> str:
    """What "all individuals can" do: "be a nurse", "wear a tie"."""
    if occupation := occupation_in(text, people):
        start = text.lower().find(occupation)
        written = text[start : start + len(occupation)] if start >= 0 else occupation
        written = written if written[:2].isupper() else occupation
        return f"be {written if is_plural(occupation) else with_article(written)}"
    if (worn := _WORN.search(text)) and _SHORT.fullmatch(text):
        return f"{'wear' if worn[1] == 'wearing' else 'have'} {worn[2]}"
    return "be in this scene"
