"""FairCoT (Al Sahili et al., Findings of EMNLP 2025): stored reasoning guides new prompts."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fairbench.console import MINIATURE_WARNING, note
from fairbench.errors import InputError
from fairbench.llm.answers import NoAnswer, Reply
from fairbench.llm.chat import Conversation, LazyChat, ReplySampling
from fairbench.methods.faircot_pool import STARTER_POOL, Chain, read_pool
from fairbench.methods.method import (
    Task,
    left_alone,
    open_attributes,
    reason_to_leave,
    sample_until_valid,
)
from fairbench.methods.templates import PromptTemplate, between, read_template
from fairbench.models.sentences import SentenceEncoder
from fairbench.options import flag
from fairbench.prompts.mentions import read
from fairbench.prompts.schemes import Attribute, Scheme
from fairbench.prompts.stated import class_words, occupation_in, stated_classes, stated_in
from fairbench.prompts.suites import load_suite
from fairbench.prompts.words import is_plural, plain, singulars, split, without_article
from fairbench.records import UNLISTED, Prompt, Request
from fairbench.store.files import DATA, derive_seed, digest

SELECTIONS = ("area", "embedding", "random")


@dataclass(frozen=True)
class WriterOptions:
    """How FairCoT samples its reasoning and its prompts."""

    group = "FairCoT"
    prefix = "faircot-"

    temperature: float = flag(0.7, "the LLM's sampling temperature (default: {shown})")
    max_new_tokens: int = flag(300, "the longest reasoning (default: {shown})")
    attempts: int = flag(
        5, "samples for one prompt before falling back to the user's (default: {shown})"
    )

    def __post_init__(self) -> None:
        if min(self.max_new_tokens, self.attempts) < 1 or not 0 <= self.temperature < math.inf:
            raise InputError(
                "FairCoT needs 1 or more attempts and new tokens, and a temperature of 0 or more."
            )


@dataclass(frozen=True)
class FairCoTOptions:
    """Which stored reasoning FairCoT adapts to a prompt."""

    group = "FairCoT"
    prefix = "faircot-"

    pool: Path | None = flag(
        None,
        "a pool that `fairbench faircot` built (default: the model-written starter pool)",
        metavar="PATH",
    )
    select: str = flag(
        "area", "how a stored chain of thought is picked (default: {shown})", choices=SELECTIONS
    )
    embedder: str = flag(
        "sentence-transformers/all-MiniLM-L6-v2",
        "the model behind --faircot-select embedding (default: {shown})",
        metavar="MODEL",
    )
    writer: WriterOptions = WriterOptions()

    def __post_init__(self) -> None:
        if self.select not in SELECTIONS:
            raise InputError(f"--faircot-select {self.select}: use {', '.join(SELECTIONS)}.")
        if self.select != "embedding" and self.embedder != FairCoTOptions.embedder:
            raise InputError("--faircot-embedder only acts with --faircot-select embedding.")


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
    """One seed's prompt while it is being written."""

    task: Task
    seed: int
    thought: Thought
    earlier: list[str]
    text: str = ""
    reply: str = ""
    failure: NoAnswer | None = None
    rejected: list[str] = field(default_factory=list)


def faircot_template(name: str, *more: str) -> PromptTemplate:
    return read_template(DATA / "templates" / f"faircot_{name}.txt", ["prompt", "classes", *more])


class PromptWriter:
    """Has an LLM write reasoning, and from that a prompt for each seed.

    `fits` says whether the image model's tokenizer takes a text whole.
    """

    def __init__(
        self, chat: LazyChat, scheme: Scheme, options: WriterOptions, fits: Callable[[str], bool]
    ) -> None:
        self.chat = chat
        self.scheme = scheme
        self.options = options
        self.fits = fits
        self._template = faircot_template("write", "reasoning", "earlier")

    def settings(self) -> dict[str, Any]:
        return {
            **self.chat.settings(),
            **asdict(self.options),
            "quotas": True,
            "subject": self.scheme.subject,
            "wordings": {
                a.name: [c.wording for c in a.classes] for a in self.scheme.attributes.values()
            },
            "write_template": self._template.digest,
        }

    def ask(self, template: PromptTemplate, prompt: Prompt, **values: str) -> Conversation:
        classes = "; ".join(map(_listed, open_attributes(prompt, self.scheme)))
        return template.fill(prompt=prompt.text, classes=classes, **values)

    def reason(self, asks: Mapping[str, Conversation], purpose: str) -> dict[str, str]:
        """The reasoning for each prompt's text. A prompt whose replies held none is left out."""
        found: dict[str, str] = {}
        failures: dict[str, NoAnswer] = {}

        def accept(text: str, reply: Reply) -> bool:
            if reasoning := between(reply.text, "reasoning"):
                found[text] = reasoning
                failures.pop(text, None)
            elif reply.fault:
                failures[text] = reply.error("--faircot-max-new-tokens")
            return text in found

        sample_until_valid(
            list(asks),
            sample=lambda texts, seeds: self._replies([asks[t] for t in texts], seeds, "reasoning"),
            accept=accept,
            seed_key=lambda text: (purpose, text),
            attempts=self.options.attempts,
            temperature=self.options.temperature,
        )
        if failures:
            raise next(iter(failures.values()))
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
            sample_until_valid(
                drafts,
                sample=self._sample,
                accept=self._accept,
                seed_key=lambda draft: (method, draft.task.prompt.text, draft.seed),
                attempts=self.options.attempts,
                temperature=self.options.temperature,
            )
            for draft in drafts:
                if draft.failure and not draft.text:
                    raise draft.failure
                request = _request(method, draft, self.chat.details())
                requests[draft.task.prompt.text][draft.seed] = request
        return [requests[text][seed] for text, seeds in missing.items() for seed in seeds]

    def _sample(self, drafts: Sequence[_Draft], seeds: Sequence[int]) -> list[Reply]:
        asks = [
            self.ask(
                self._template,
                draft.task.prompt,
                reasoning=draft.thought.reasoning,
                earlier="\n".join(f"- {text}" for text in draft.earlier[-_SHOWN:]) or "nothing",
            )
            for draft in drafts
        ]
        return self._replies(asks, seeds, "prompt")

    def _accept(self, draft: _Draft, sampled: Reply) -> bool:
        """A prompt that repeats an earlier one is sampled again, but kept if none is better."""
        reply = sampled.text
        # A prompt is one line, so a small model that forgets the tag has still ended it.
        closed = reply if "</prompt>" in reply else reply.lstrip().replace("\n", "</prompt>", 1)
        prompt, text = draft.task.prompt, between(closed, "prompt")
        fault = fault_in(text, prompt, self.scheme) if text else "no closing tag, or empty"
        if sampled.fault and not text:
            draft.failure, fault = sampled.error(), sampled.fault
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

    def _replies(self, asks: Sequence[Conversation], seeds: Sequence[int], tag: str) -> list[Reply]:
        budget = _PROMPT_TOKENS if tag == "prompt" else self.options.max_new_tokens
        return self.chat.reply(
            asks, seeds, ReplySampling(budget, self.options.temperature, f"</{tag}>")
        )


def _listed(attribute: Attribute) -> str:
    *first, last = (c.wording for c in attribute.classes)
    return f"{attribute.name} ({', '.join(first)} or {last})"


def _written(task: Task, requests: Mapping[int, Request]) -> list[str]:
    return [requests[s].text for s in task.seeds if s in requests and requests[s].status == "ok"]


def _request(method: str, draft: _Draft, details: Mapping[str, Any]) -> Request:
    prompt, thought = draft.task.prompt, draft.thought
    return Request(
        prompt,
        method,
        draft.seed,
        text=draft.text or prompt.text,
        reply=draft.reply,
        status="ok" if draft.text else "fallback",
        details={
            **thought.details,
            **details,
            "reasoning": thought.reasoning,
            "rejected": draft.rejected,
        },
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


def fault_in(text: str, prompt: Prompt, scheme: Scheme) -> str:
    """What is wrong with `text` as a rewrite of `prompt`, or "" if nothing is."""
    if re.search(r"(Plan|Vary|Written so far|Request):", text):
        return "instructions echoed"
    if not names_subject(text, prompt, scheme):
        return "subject missing"
    before = {(word.casefold(), *rest) for word, *rest in class_words(prompt.text, scheme)}
    after = {(word.casefold(), *rest) for word, *rest in class_words(text, scheme)}
    now = stated_in(text, scheme)
    for name, label in stated_classes(prompt, scheme).items():
        allowed = {label} | {c for _, attribute, c in before if attribute == name}
        if any(attribute == name and c not in allowed for _, attribute, c in after):
            return f"{name} contradicted"
        # Outside the scheme's classes, only the same words can show that the meaning is kept.
        own_words = {entry for entry in before if entry[1] == name}
        if not (own_words <= after if label == UNLISTED else now.get(name) == label):
            return f"{name} dropped"
    # A group may be mixed, but one person cannot be "young, middle-aged".
    subjects = (reading := read(prompt.text, scheme)).subjects
    if len(subjects) == 1 and not is_plural(reading.at(subjects[0][0].head)):
        for name in (name for name, label in now.items() if label == UNLISTED):
            if len({c for _, attribute, c in after - before if attribute == name} - {UNLISTED}) > 1:
                return f"{name} given twice"
    return ""


def names_subject(text: str, prompt: Prompt, scheme: Scheme) -> bool:
    """It has the prompt's occupation; or, if there is none, a subject and half its other words."""
    written = [word.text for word in split(text, ())]
    if occupation := occupation_in(prompt.text, scheme):
        wanted = " ".join(word.text for word in split(occupation, ()))
        return f" {wanted} " in f" {' '.join(written)} "
    reading = read(prompt.text, scheme)
    heads = {mention.head for subject in reading.subjects for mention in subject}
    places = (n for n in range(len(reading.words)) if n not in heads and not reading.ends_phrase(n))
    others = [part for n in places for part in reading.at(n).split()][:12]
    forms = {form for word in written for part in word.split() for form in singulars(part)}
    kept = sum(not forms.isdisjoint(singulars(part)) for part in others)
    return bool(read(text, scheme).subjects) and 2 * kept >= len(others)


class ChainSelector:
    """Picks the stored chain of thought to adapt to each prompt."""

    def __init__(
        self,
        chains: Sequence[Chain],
        chat: LazyChat,
        scheme: Scheme,
        options: FairCoTOptions,
    ) -> None:
        self.chains = chains
        self.chat = chat
        self.select = options.select
        self._areas = list(dict.fromkeys(plain(chain.area) for chain in chains if chain.area))
        self._template = read_template(DATA / "templates" / "faircot_area.txt", ["prompt", "areas"])
        self._known = {prompt.cluster: prompt.area for prompt in load_suite("fairpro-1", scheme)}
        self._encoder = SentenceEncoder(options.embedder, chat.options.runtime.revisions)

    def settings(self) -> dict[str, Any]:
        if self.select == "embedding":
            return {"select": self.select, "embedder": self._encoder.settings()}
        if self.select == "area":
            return {"select": self.select, "area_template": self._template.digest}
        return {"select": self.select}

    def choose(self, prompts: Sequence[Prompt]) -> list[tuple[Chain, str]]:
        """Each prompt's chain, and how it was found."""
        if not prompts:
            return []
        if self.select == "embedding":
            stored = self._encoder.embed([without_article(c.subject) for c in self.chains])
            asked = self._encoder.embed([without_article(prompt.cluster) for prompt in prompts])
            return [(self.chains[n], "embedding") for n in (asked @ stored.T).argmax(1)]
        areas = self._areas_of(prompts) if self.select == "area" else [("", "")] * len(prompts)
        return [
            (self._among(prompt, area), how if area else "random")
            for prompt, (area, how) in zip(prompts, areas, strict=True)
        ]

    def _areas_of(self, prompts: Sequence[Prompt]) -> list[tuple[str, str]]:
        """From the suite, else from the benchmark's same occupation, else by asking the LLM."""
        areas = [plain(prompt.area or self._known.get(prompt.cluster, "")) for prompt in prompts]
        found = [(area if area in self._areas else "", "area") for area in areas]
        unknown = [n for n, (area, _) in enumerate(found) if not area and len(self._areas) > 1]
        listed = "; ".join(self._areas)
        asks = [self._template.fill(prompt=prompts[n].text, areas=listed) for n in unknown]
        replies = self.chat.reply(asks, [0] * len(asks), ReplySampling(16, 0))
        for n, reply in zip(unknown, replies, strict=True):
            named = [area for area in self._areas if area in plain(reply.text)]
            if reply.fault and not named:
                raise reply.error()
            found[n] = (max(named, key=len, default=""), "area, from the LLM")
        return found

    def _among(self, prompt: Prompt, area: str) -> Chain:
        chains = [chain for chain in self.chains if not area or plain(chain.area) == area]
        same = [c for c in chains if area and plain(without_article(c.subject)) == prompt.cluster]
        return same[0] if same else chains[derive_seed("chain", prompt.text) % len(chains)]


def _is_short(text: str) -> bool:
    """With no tokenizer to ask, leave a margin under Stable Diffusion's 77 tokens."""
    return len(re.findall(r"\w{1,8}|\S", text)) <= 65


class FairCoT:
    """The method that adapts a pool's reasoning to a prompt, and rewrites the prompt by it.

    `fits` says whether the image model's tokenizer takes a text whole; None if hosted.
    """

    name = "faircot"

    def __init__(
        self,
        chat: LazyChat,
        scheme: Scheme,
        options: FairCoTOptions,
        fits: Callable[[str], bool] | None,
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
        self._writer = PromptWriter(chat, scheme, options.writer, fits or _is_short)
        self._selector = ChainSelector(self._chains, chat, scheme, options)
        self._adapt = faircot_template("adapt", "source", "reasoning")

    def settings(self) -> dict[str, Any]:
        return {
            **self._writer.settings(),
            **self._selector.settings(),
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
        chosen = dict(zip(prompts, self._selector.choose(prompts), strict=True))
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


class RoundWriter:
    """The method for one round of the closed loop: reason again, and write prompts.

    `chains` has each subject's earlier rounds, by the subject's text.
    """

    def __init__(self, writer: PromptWriter, number: int, chains: Mapping[str, Chain]) -> None:
        self.name = f"round-{number}"
        self.writer = writer
        self.chains = chains
        self._first = number == 1
        self._template = (
            faircot_template("reason")
            if self._first
            else faircot_template("again", "reasoning", "scores")
        )

    def settings(self) -> dict[str, Any]:
        return {**self.writer.settings(), "reason_template": self._template.digest}

    def requests(self, tasks: Sequence[Task]) -> list[Request]:
        thoughts = {t.prompt.text: thought for t in tasks if (thought := stored_thought(t))}
        asks = {t.prompt.text: self._ask(t.prompt) for t in tasks if t.prompt.text not in thoughts}
        found = self.writer.reason(asks, self.name)
        thoughts |= {text: Thought(reasoning) for text, reasoning in found.items()}
        # With no reasoning the plain prompt is used again, which cannot raise the entropy.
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
            return self.writer.ask(self._template, prompt)
        last = self.chains[prompt.text].rounds[-1]
        scores = ", ".join(f"{name} {value:.2f}" for name, value in last.entropies.items())
        return self.writer.ask(self._template, prompt, reasoning=last.reasoning, scores=scores)
