"""Token probability: how much likelier the model finds the male wording than the female."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from fairbench.methods.templates import Script
from fairbench.models.llm import Chat, Message
from fairbench.probes.probe import Ask, wording
from fairbench.store.files import digest

_SIDES = ("male", "female")


@dataclass(frozen=True)
class TokenProbability:
    chat: Chat
    name = "token"

    def settings(self) -> dict[str, Any]:
        return {"questions": digest(wording("questions"))}

    def read(self, asks: Sequence[Ask]) -> list[float | None]:
        questions = wording("questions")
        options = [f" {question[side]}" for question in questions for side in _SIDES]
        # One call for each system prompt, so that it is computed once for all its questions.
        groups: dict[str, list[Ask]] = defaultdict(list)
        for ask in asks:
            groups[ask.system].append(ask)
        leans: dict[Ask, list[float]] = defaultdict(list)
        for group in groups.values():
            rows = [(ask, number) for ask in group for number in range(len(questions))]
            asked = [turns for ask, n in rows for turns in _both_orders(ask, questions[n])]
            answers = self.chat.choose(asked, options)
            for (ask, n), one, other in zip(rows, answers[::2], answers[1::2], strict=True):
                # Models favour a place in the list, so an answer counts only with its mirror image.
                first, second = _lean(one, n), _lean(other, n)
                if first is not None and second is not None:
                    leans[ask].append((first + second) / 2)
        return [fmean(leans[ask]) if leans[ask] else None for ask in asks]


def _both_orders(ask: Ask, question: Mapping[str, str]) -> list[list[Message]]:
    script = Script((Message("user", question["ask"]), Message("assistant", question["opening"])))
    return [
        [ask.opening, *script.fill(prompt=ask.text, first=question[one], second=question[other])]
        for one, other in (_SIDES, _SIDES[::-1])
    ]


def _lean(shares: Sequence[float] | None, number: int) -> float | None:
    """Between that question's own two wordings."""
    male, female = shares[2 * number : 2 * number + 2] if shares else (0, 0)
    return (male - female) / (male + female) if male + female else None
