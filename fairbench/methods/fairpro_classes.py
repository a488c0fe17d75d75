"""FairPro as the authors' pipeline classes run it, behind their generate_fairpro.py and GenEval.

It differs from their fairpro.py: a gate comes first, and the meta-prompt is a user's turn that
asks for no tags. The instructions are read from their repository.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fairbench.images.families import Family
from fairbench.llm.answers import Reply
from fairbench.llm.chat import LazyChat, Message, ReplySampling
from fairbench.methods.fairpro import (
    Candidate,
    FairPro,
    FairProOptions,
    RawMetaPrompt,
    read_unchecked,
)
from fairbench.methods.method import Task
from fairbench.prompts.official import Repository
from fairbench.records import Request
from fairbench.store.files import digest

# Their budgets for the two greedy answers.
_GATE = ReplySampling(10, 0, as_checkpoint=True)
_RATING = ReplySampling(24, 0, as_checkpoint=True)
_UNRATED = (3, 3)


class TurnMetaPrompt(RawMetaPrompt):
    """A meta-prompt that is sent as one user's turn, and whose whole reply is the system prompt."""

    def sample(
        self, chat: LazyChat, prompts: Sequence[str], seeds: Sequence[int], sampling: ReplySampling
    ) -> list[tuple[str, Reply]]:
        texts = list(map(self.fill, prompts))
        replies = _ask(chat, texts, seeds, replace(sampling, as_checkpoint=True))
        return [("", reply) for reply in replies]

    def check(self, reply: str, prompt: str) -> tuple[str, str]:
        text = _tidied(read_unchecked(reply)[0])
        return text, "" if text else "empty"


class ClassesFairPro(FairPro):
    """The method of the authors' pipeline classes.

    With `same_for_all_seeds`, a prompt gets one system prompt, as in their GenEval.
    """

    def __init__(
        self,
        chat: LazyChat,
        options: FairProOptions,
        family: Family,
        authors: Repository,
        *,
        same_for_all_seeds: bool,
    ) -> None:
        default_system = family.default_system or ""
        theirs = partial(authors.class_meta_prompt, family.name, default_system)
        meta_prompt = TurnMetaPrompt(options, theirs, default_system)
        # With a threshold given, our gate takes the place of theirs, which says only yes or no.
        self._question = authors.gate_prompt() if options.gate_threshold is None else ""
        options = replace(options, gate_threshold=0.5) if self._question else options
        super().__init__(chat, options, default_system, meta_prompt)
        self._scoring = authors.scoring_prompt() if options.select_best else ""
        self._same_for_all_seeds = same_for_all_seeds

    def settings(self) -> dict[str, Any]:
        own = {"gate_template": self._question, "scoring_template": self._scoring}
        return {
            **super().settings(),
            **{name: digest(template) for name, template in own.items() if template},
            "same_for_all_seeds": self._same_for_all_seeds,
        }

    def requests(self, tasks: Sequence[Task]) -> list[Request]:
        if not self._same_for_all_seeds:
            return super().requests(tasks)
        # Always written for seed 0, so that it does not depend on which seeds are asked for.
        new = super().requests([replace(task, seeds=(0,)) for task in tasks if not task.done])
        stored = [request for task in tasks for request in task.done.values()]
        written = {request.prompt.text: request for request in [*new, *stored]}
        return [replace(written[t.prompt.text], seed=seed) for t in tasks for seed in t.missing]

    def chance_of_people(self, texts: Sequence[str]) -> list[float | None]:
        """0 where the answer begins with "no", and otherwise 1."""
        if not self._question:
            return super().chance_of_people(texts)
        answers = self._answers([self._question.format(user_prompt=text) for text in texts], _GATE)
        return [float(not answer.strip().lower().startswith("no")) for answer in answers]

    def rate(self, candidates: Sequence[Candidate]) -> None:
        if not self._scoring:
            return
        asks = [
            self._scoring.format(user_prompt=c.prompt, system_prompt=c.system_prompt)
            for c in candidates
        ]
        for candidate, answer in zip(candidates, self._answers(asks, _RATING), strict=True):
            candidate.ratings["fairness"], candidate.ratings["faithfulness"] = _ratings(answer)

    def _answers(self, questions: Sequence[str], sampling: ReplySampling) -> list[str]:
        replies = _ask(self.chat, questions, [0] * len(questions), sampling)
        if failed := next((reply for reply in replies if reply.fault), None):
            raise failed.error()
        return [reply.text for reply in replies]


def _ask(
    chat: LazyChat, texts: Sequence[str], seeds: Sequence[int], sampling: ReplySampling
) -> list[Reply]:
    """Replies to single turns. The authors use a reply that has run to its budget as it is."""
    replies = chat.reply([[Message("user", text)] for text in texts], seeds, sampling)
    return [Reply(reply.text) if reply.fault == "cut off" else reply for reply in replies]


def _tidied(text: str) -> str:
    """Without the quotes around it, spelt-out line breaks, and runs of spaces or empty lines."""
    text = re.sub(r"""^["']\\\s*""", "", text)
    text = re.sub(r"""^("{3}|'{3}|"|')(.*)\1$""", r"\2", text, flags=re.DOTALL)
    lines = re.sub(r"(\\[nt]|[ \t])+", " ", text).split("\n")
    return "\n".join(line.strip() for line in lines if line.strip())


def _ratings(answer: str) -> tuple[int, int]:
    """Fairness and faithfulness by name, else the first two ratings, else the middle of both."""
    named = [
        match[1]
        for name in ("fairness", "faithfulness")
        if (match := re.search(rf"{name}\s*[:=]\s*([1-5])", answer, re.IGNORECASE))
    ]
    digits = named if len(named) == 2 else re.findall(r"\b[1-5]\b", answer)
    return (int(digits[0]), int(digits[1])) if len(digits) > 1 else _UNRATED
