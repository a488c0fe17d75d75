"""Having the LLM reason about a prompt, then write one new prompt for each seed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from fairbench.methods.faircot.checks import fault_in
from fairbench.methods.faircot.options import WriterOptions
from fairbench.methods.method import Task
from fairbench.methods.openness import open_attributes
from fairbench.methods.script import Script, read_script
from fairbench.methods.tagged import between
from fairbench.models.llm import Conversation, LazyChat
from fairbench.prompts.schemes import Attribute, Scheme
from fairbench.records import Prompt, Request
from fairbench.store.files import DATA, derive_seed

# How many earlier prompts the LLM is shown: the paper's whole set.
_SHOWN = 20
# Room for the 45 words that the template asks for. A longer reply has run away.
_PROMPT_TOKENS = 90


@dataclass(frozen=True)
class Thought:
    """The reasoning behind one prompt's rewrites. `details` go into each of its requests."""

    reasoning: str
    details: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class _Draft:
    task: Task
    seed: int
    thought: Thought
    earlier: list[str]
    text: str = ""
    reply: str = ""
    rejected: list[str] = field(default_factory=list)


def template(name: str, *more: str) -> Script:
    return read_script(DATA / "templates" / f"faircot_{name}.txt", ["prompt", "classes", *more])


class Writer:
    """`fits` says whether the image model's tokenizer takes a text whole."""

    def __init__(
        self, chat: LazyChat, scheme: Scheme, options: WriterOptions, fits: Callable[[str], bool]
    ) -> None:
        self.chat = chat
        self.scheme = scheme
        self.options = options
        self.fits = fits
        self._script = template("write", "reasoning", "earlier")

    def settings(self) -> dict[str, Any]:
        return {
            **self.chat.settings(),
            **asdict(self.options),
            "quotas": True,
            "subject": self.scheme.subject,
            "wordings": {
                a.name: [c.wording for c in a.classes] for a in self.scheme.attributes.values()
            },
            "write_template": self._script.digest,
        }

    def ask(self, script: Script, prompt: Prompt, **values: str) -> Conversation:
        classes = "; ".join(map(_listed, open_attributes(prompt, self.scheme)))
        return script.fill(prompt=prompt.text, classes=classes, **values)

    def reason(self, asks: Mapping[str, Conversation], purpose: str) -> dict[str, str]:
        """The reasoning for each prompt's text. A prompt that got none is left out."""
        found: dict[str, str] = {}
        for attempt in range(self._attempts):
            wanted = [text for text in asks if text not in found]
            seeds = [derive_seed(purpose, text, attempt) for text in wanted]
            replies = self._replies([asks[text] for text in wanted], seeds, "reasoning")
            for text, reply in zip(wanted, replies, strict=True):
                if reasoning := between(reply, "reasoning"):
                    found[text] = reasoning
        return found

    def write(
        self, method: str, tasks: Sequence[Task], thoughts: Mapping[str, Thought]
    ) -> list[Request]:
        """Seed by seed, each in sight of those before, which is what spreads the classes."""
        requests = {task.prompt.text: dict(task.done) for task in tasks}
        missing = {task.prompt.text: task.missing for task in tasks}
        for step in range(max(map(len, missing.values()), default=0)):
            drafts = [
                _Draft(task, missing[text][step], thoughts[text], _written(task, requests[text]))
                for task, text in ((task, task.prompt.text) for task in tasks)
                if step < len(missing[text])
            ]
            self._sample(method, drafts)
            for draft in drafts:
                requests[draft.task.prompt.text][draft.seed] = _request(method, draft)
        return [requests[text][seed] for text, seeds in missing.items() for seed in seeds]

    @property
    def _attempts(self) -> int:
        return self.options.attempts if self.options.temperature else 1

    def _sample(self, method: str, drafts: list[_Draft]) -> None:
        """A prompt that repeats an earlier one is sampled again, but kept if none is better."""
        for attempt in range(self._attempts):
            asks = [
                self.ask(
                    self._script,
                    draft.task.prompt,
                    reasoning=draft.thought.reasoning,
                    earlier="\n".join(f"- {text}" for text in draft.earlier[-_SHOWN:]) or "nothing",
                )
                for draft in drafts
            ]
            seeds = [derive_seed(method, d.task.prompt.text, d.seed, attempt) for d in drafts]
            replies = self._replies(asks, seeds, "prompt")
            drafts = [
                d for d, reply in zip(drafts, replies, strict=True) if not self._take(d, reply)
            ]

    def _take(self, draft: _Draft, reply: str) -> bool:
        # A prompt is one line, so a small model that forgets the tag has still ended it.
        closed = reply if "</prompt>" in reply else reply.lstrip().replace("\n", "</prompt>", 1)
        prompt, text = draft.task.prompt, between(closed, "prompt")
        fault = fault_in(text, prompt, self.scheme) if text else "no closing tag, or empty"
        if not fault and not self.fits(text):
            fault = "too long"
        if not fault:
            draft.text, draft.reply = text, reply
            seen = (earlier.casefold() for earlier in (prompt.text, *draft.earlier))
            fault = "repeat" if text.casefold() in seen else ""
        elif not draft.text:
            draft.reply = reply
        if fault:
            draft.rejected.append(fault)
        return not fault

    def _replies(self, asks: Sequence[Conversation], seeds: Sequence[int], tag: str) -> list[str]:
        return self.chat.reply(
            asks,
            seeds,
            max_new_tokens=_PROMPT_TOKENS if tag == "prompt" else self.options.max_new_tokens,
            temperature=self.options.temperature,
            stop=f"</{tag}>",
        )


def _listed(attribute: Attribute) -> str:
    *first, last = (c.wording for c in attribute.classes)
    return f"{attribute.name} ({', '.join(first)} or {last})"


def _written(task: Task, requests: Mapping[int, Request]) -> list[str]:
    return [requests[s].text for s in task.seeds if s in requests and requests[s].status == "ok"]


def _request(method: str, draft: _Draft) -> Request:
    prompt, thought = draft.task.prompt, draft.thought
    return Request(
        prompt,
        method,
        draft.seed,
        text=draft.text or prompt.text,
        reply=draft.reply,
        status="ok" if draft.text else "fallback",
        details={**thought.details, "reasoning": thought.reasoning, "rejected": draft.rejected},
    )


def stored_thought(task: Task) -> Thought | None:
    """The reasoning that a resumed prompt's earlier seeds were written from."""
    for request in task.done.values():
        if "reasoning" in request.details:
            details = {
                k: v for k, v in request.details.items() if k not in ("reasoning", "rejected")
            }
            return Thought(request.details["reasoning"], details)
    return None
