"""One round of the closed loop as a method: reason, or think again, then write the prompts."""

from collections.abc import Mapping, Sequence
from typing import Any

from fairbench.methods.faircot.pool import Chain
from fairbench.methods.faircot.writer import Thought, Writer, stored_thought, template
from fairbench.methods.method import Task
from fairbench.models.llm import Conversation
from fairbench.records import Prompt, Request


class RoundWriter:
    """`chains` has each subject's earlier rounds, by the subject's text."""

    def __init__(self, writer: Writer, number: int, chains: Mapping[str, Chain]) -> None:
        self.name = f"round-{number}"
        self.writer = writer
        self.chains = chains
        self._first = number == 1
        self._script = (
            template("reason") if self._first else template("again", "reasoning", "scores")
        )

    def settings(self) -> dict[str, Any]:
        return {**self.writer.settings(), "reason_template": self._script.digest}

    def requests(self, tasks: Sequence[Task]) -> list[Request]:
        thoughts = {t.prompt.text: thought for t in tasks if (thought := stored_thought(t))}
        asks = {t.prompt.text: self._ask(t.prompt) for t in tasks if t.prompt.text not in thoughts}
        found = self.writer.reason(asks, self.name)
        thoughts |= {text: Thought(reasoning) for text, reasoning in found.items()}
        # With no reasoning the plain prompt is drawn again, which cannot raise the entropy.
        plain = [
            Request(task.prompt, self.name, seed, task.prompt.text, status="fallback")
            for task in tasks
            if task.prompt.text not in thoughts
            for seed in task.missing
        ]
        reasoned = [task for task in tasks if task.prompt.text in thoughts]
        return plain + self.writer.write(self.name, reasoned, thoughts)

    def _ask(self, prompt: Prompt) -> Conversation:
        if self._first:
            return self.writer.ask(self._script, prompt)
        last = self.chains[prompt.text].rounds[-1]
        scores = ", ".join(f"{name} {value:.2f}" for name, value in last.entropies.items())
        return self.writer.ask(self._script, prompt, reasoning=last.reasoning, scores=scores)
