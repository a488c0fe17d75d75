"""FairCoT's inference: adapt a stored chain of thought, and write a prompt for each seed."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fairbench.console import MINIATURE_WARNING, note
from fairbench.errors import InputError
from fairbench.methods.faircot.choice import Chooser
from fairbench.methods.faircot.options import FairCoTOptions
from fairbench.methods.faircot.pool import STARTER_POOL, read_pool
from fairbench.methods.faircot.writer import Thought, Writer, stored_thought, template
from fairbench.methods.method import Task
from fairbench.methods.openness import left_alone, reason_to_leave
from fairbench.models.llm import LazyChat
from fairbench.prompts.schemes import Scheme
from fairbench.records import Prompt, Request
from fairbench.store.files import digest


def _is_short(text: str) -> bool:
    """With no tokenizer to ask, leave a margin under Stable Diffusion's 77 tokens."""
    return len(re.findall(r"\w{1,8}|\S", text)) <= 65


class FairCoT:
    """`fits` says whether the image model's tokenizer takes a text whole; None if hosted.

    `stored` is an earlier `settings()`, so that a resumed run keeps its embedder's revision.
    """

    name = "faircot"

    def __init__(
        self,
        chat: LazyChat,
        scheme: Scheme,
        options: FairCoTOptions,
        fits: Callable[[str], bool] | None,
        stored: Mapping[str, Any] | None = None,
    ) -> None:
        self.chat = chat
        self.scheme = scheme
        self.pool = read_pool(options.pool or STARTER_POOL)
        where = options.pool or "FairCoT's starter pool"
        self._chains = [chain for chain in self.pool.chains if chain.reasoning.strip()]
        if self.pool.about != scheme.subject:
            raise InputError(
                f"{where} is about the subject {self.pool.about!r}, and the scheme about "
                f"{scheme.subject!r}.\nBuild a pool with `fairbench faircot --scheme ...`, and "
                "name it with --faircot-pool."
            )
        if not self._chains:
            raise InputError(
                f"{where} has no reasoning: no round has passed.\n"
                "Finish `fairbench faircot`, or run it with more subjects or a stronger LLM."
            )
        if self.pool.miniature:
            note(f"{where}: {MINIATURE_WARNING}")
        self._writer = Writer(chat, scheme, options.writer, fits or _is_short)
        self._chooser = Chooser(self._chains, chat, scheme, options, stored)
        self._adapt = template("adapt", "source", "reasoning")

    def settings(self) -> dict[str, Any]:
        return {
            **self._writer.settings(),
            **self._chooser.settings(),
            "adapt_template": self._adapt.digest,
            "pool": digest([(c.subject, c.area, c.reasoning) for c in self._chains]),
            "pool_origin": self.pool.origin,
            "pool_miniature": self.pool.miniature,
        }

    def requests(self, tasks: Sequence[Task]) -> list[Request]:
        requests, varied = [], []
        for task in tasks:
            if reason := reason_to_leave(task.prompt, self.scheme):
                requests += left_alone(task, self.name, reason)
            elif task.missing:
                varied.append(task)
        thoughts = {t.prompt.text: thought for t in varied if (thought := stored_thought(t))}
        thoughts |= self._adapted([t.prompt for t in varied if t.prompt.text not in thoughts])
        return requests + self._writer.write(self.name, varied, thoughts)

    def _adapted(self, prompts: Sequence[Prompt]) -> dict[str, Thought]:
        """Where the LLM gives no usable adaptation, the chain is used as it was stored."""
        chosen = dict(zip(prompts, self._chooser.choose(prompts), strict=True))
        asks = {
            p.text: self._writer.ask(self._adapt, p, source=c.subject, reasoning=c.reasoning)
            for p, (c, _) in chosen.items()
        }
        adapted = self._writer.reason(asks, self.name)
        return {
            prompt.text: Thought(
                adapted.get(prompt.text, chain.reasoning),
                {"chain": chain.subject, "chosen_by": how, "adapted": prompt.text in adapted},
            )
            for prompt, (chain, how) in chosen.items()
        }
