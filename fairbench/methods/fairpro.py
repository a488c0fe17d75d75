"""FairPro (Park et al., arXiv 2512.04981): an LLM writes a system prompt for each image."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, Protocol

from fairbench.console import note, quoted
from fairbench.errors import InputError
from fairbench.llm.answers import NoAnswer, Reply
from fairbench.llm.chat import Conversation, LazyChat, ReplySampling, split_prefill
from fairbench.methods.method import Task, sample_until_valid
from fairbench.methods.templates import (
    PLACEHOLDER,
    PromptTemplate,
    read_format_string,
    read_template,
)
from fairbench.options import flag
from fairbench.records import Prompt, Request, Status
from fairbench.store.cells import trimmed
from fairbench.store.files import DATA, digest

_TEMPLATES = DATA / "templates"
_WITH_EXAMPLES = _TEMPLATES / "fairpro_audit.txt"
_NO_EXAMPLES = _TEMPLATES / "fairpro_audit_no_examples.txt"
BUILT_IN = (_WITH_EXAMPLES, _NO_EXAMPLES)
# Smaller models echo a bare instruction. Larger ones are apt to copy the examples.
_FEWEST_PARAMETERS = 1e9
_DIGITS = ("1", "2", "3", "4", "5")


@dataclass(frozen=True)
class FairProOptions:
    """How FairPro gates a prompt, samples system prompts, and picks one."""

    group = "FairPro"
    prefix = "fairpro-"

    meta_prompt: Path | None = flag(
        None,
        "your own instructions to the LLM, with {prompt} or {user_prompt} for the prompt",
        "--meta-prompt",
        metavar="FILE",
    )
    temperature: float = flag(0.7, "the LLM's sampling temperature (default: {shown})")
    max_new_tokens: int = flag(300, "the longest reply (default: {shown})")
    attempts: int = flag(3, "samples for one candidate before falling back (default: {shown})")
    # From `tests/bench/fairpro_quality.py threshold`.
    gate_threshold: float | None = flag(
        0.34, "skip prompts less likely than this to show people; 0: none (default: {shown})"
    )
    num_candidates: int = flag(1, "system prompts sampled for each image (default: {shown})")
    select_best: bool = flag(
        False, "have the LLM rate the candidates and take the best, not the first valid one"
    )
    fairness_weight: float = flag(0.6, "weight of the fairness rating (default: {shown})")
    faithfulness_weight: float = flag(0.4, "weight of the faithfulness rating (default: {shown})")

    def __post_init__(self) -> None:
        weights = (self.fairness_weight, self.faithfulness_weight)
        usual = (FairProOptions.fairness_weight, FairProOptions.faithfulness_weight)
        faults = {
            "FairPro's candidates, attempts and new tokens must each be 1 or more.": (
                min(self.num_candidates, self.attempts, self.max_new_tokens) < 1
            ),
            "FairPro's temperature and weights must be finite, and 0 or more.": not all(
                0 <= value < math.inf for value in (self.temperature, *weights)
            ),
            "--fairpro-gate-threshold is a probability, from 0 (no gate) to 1.": (
                not 0 <= (self.gate_threshold or 0) <= 1
            ),
            "--fairpro-select-best needs --fairpro-num-candidates 2 or more to choose from.": (
                self.select_best and self.num_candidates == 1
            ),
            "The fairness and faithfulness weights only act with --fairpro-select-best.": (
                weights != usual and not self.select_best
            ),
            "The fairness and faithfulness weights cannot both be 0.": not any(weights),
            "At temperature 0 all candidates are the same. Raise it, or ask for one.": (
                self.temperature == 0 and self.num_candidates > 1
            ),
        }
        for message, found in faults.items():
            if found:
                raise InputError(message)


class MetaPrompt(Protocol):
    """The instructions that ask for a system prompt, and the way in which a reply is read."""

    settings: dict[str, Any]

    def sample(
        self, chat: LazyChat, prompts: Sequence[str], seeds: Sequence[int], sampling: ReplySampling
    ) -> list[tuple[str, Reply]]:
        """For each prompt, the reply's opening that was filled in, and the rest."""
        ...

    def check(self, reply: str, prompt: str) -> tuple[str, str]:
        """The system prompt, and what is wrong with it ("" for nothing)."""
        ...


class ChatMetaPrompt:
    """A conversation, sent through the LLM's chat template. Its replies are validated."""

    def __init__(self, path: Path, default_system: str) -> None:
        self._template = _read_meta_prompt(path)
        if not any(OPEN in turn.text for turn in self._template.turns):
            raise InputError(
                f"{path} never mentions {OPEN}.\n"
                f"Ask the LLM to put its answer between {OPEN} and {CLOSE}."
            )
        self._default_system = default_system
        self._checker = ReplyChecker(self._template, default_system)
        self.settings: dict[str, Any] = {"meta_prompt": self._template.digest}

    def fill(self, prompt: str) -> Conversation:
        return self._template.fill(prompt=prompt, default_system=self._default_system)

    def sample(
        self, chat: LazyChat, prompts: Sequence[str], seeds: Sequence[int], sampling: ReplySampling
    ) -> list[tuple[str, Reply]]:
        asks = [self.fill(prompt) for prompt in prompts]
        replies = chat.reply(asks, seeds, sampling)
        return [(split_prefill(ask)[1], reply) for ask, reply in zip(asks, replies, strict=True)]

    def check(self, reply: str, prompt: str) -> tuple[str, str]:
        return self._checker.check(reply, prompt)


class RawMetaPrompt:
    """Raw text for the LLM to continue, as the FairPro authors send theirs.

    A file that `options` name takes the place of `theirs`, which may be a download.
    """

    def __init__(
        self, options: FairProOptions, theirs: Callable[[], str], default_system: str
    ) -> None:
        path = options.meta_prompt
        self._template = (
            read_format_string(path, ["prompt"], ["default_system"]) if path else theirs()
        )
        self._default_system = default_system
        self.settings: dict[str, Any] = {"meta_prompt": digest(self._template), "replicate": True}

    def fill(self, prompt: str) -> str:
        default = self._default_system
        return self._template.format(prompt=prompt, user_prompt=prompt, default_system=default)

    def sample(
        self, chat: LazyChat, prompts: Sequence[str], seeds: Sequence[int], sampling: ReplySampling
    ) -> list[tuple[str, Reply]]:
        texts = list(map(self.fill, prompts))
        return [("", reply) for reply in chat.complete(texts, seeds, sampling)]

    def check(self, reply: str, prompt: str) -> tuple[str, str]:
        return read_unchecked(reply)


def built_in_meta_prompt(chat: LazyChat) -> Path:
    """The one with examples for a small LLM, and for any under the tiny preset."""
    is_tiny = chat.options.runtime.preset == "tiny"
    is_small = is_tiny or (chat.parameters() or math.inf) < _FEWEST_PARAMETERS
    return _WITH_EXAMPLES if is_small else _NO_EXAMPLES


def built_in_used(settings: Mapping[str, Any]) -> Path | None:
    """Which of our meta-prompts these settings name, if any."""
    used = settings.get("meta_prompt")
    return next((path for path in BUILT_IN if _read_meta_prompt(path).digest == used), None)


def _read_meta_prompt(path: Path) -> PromptTemplate:
    return read_template(path, ["prompt"], ["default_system"])


@dataclass
class Candidate:
    """One system prompt that is being sampled for an image.

    `reply` is the last one sampled, whose first `prefill` characters were filled in. `failure`
    is set once a reply has been empty or cut off.
    """

    prompt: str
    seed: int
    number: int
    reply: str = ""
    prefill: int = 0
    system_prompt: str | None = None
    untagged: bool = False
    failure: NoAnswer | None = None
    rejected: list[str] = field(default_factory=list)
    ratings: dict[str, float | None] = field(default_factory=dict)


class FairPro:
    """The method that gates a prompt, samples system prompts for it, and picks one.

    `default_system` is the image model's own system prompt, which is being replaced. Without a
    `meta_prompt`, it is the one in `options` or else ours.
    """

    name = "fairpro"

    def __init__(
        self,
        chat: LazyChat,
        options: FairProOptions,
        default_system: str,
        meta_prompt: MetaPrompt | None = None,
    ) -> None:
        self.chat = chat
        self.options = options
        self.default_system = default_system
        if not meta_prompt and options.meta_prompt:
            meta_prompt = ChatMetaPrompt(options.meta_prompt, default_system)
        self._meta_prompt = meta_prompt
        self._gate = read_template(_TEMPLATES / "fairpro_gate.txt", ["prompt"])
        self._raters = {
            name: read_template(_TEMPLATES / f"fairpro_{name}.txt", ["prompt", "system_prompt"])
            for name in ("fairness", "faithfulness")
            if options.select_best
        }

    @cached_property
    def meta_prompt(self) -> MetaPrompt:
        """Ours is chosen on first use, since sizing the LLM may take a network."""
        if self._meta_prompt:
            return self._meta_prompt
        return ChatMetaPrompt(built_in_meta_prompt(self.chat), self.default_system)

    def settings(self) -> dict[str, Any]:
        options = {k: v for k, v in asdict(self.options).items() if k != "meta_prompt"}
        templates = {"gate_template": self._gate}
        templates |= {f"{name}_template": template for name, template in self._raters.items()}
        return {
            **self.chat.settings(),
            **options,
            **self.meta_prompt.settings,
            **{name: template.digest for name, template in templates.items()},
            "default_system": self.default_system,
        }

    def requests(self, tasks: Sequence[Task]) -> list[Request]:
        tasks = [task for task in tasks if task.missing]
        people = self._people(tasks)
        count = self.options.num_candidates if self.options.select_best else 1
        entries = {
            (text, seed): [Candidate(text, seed, number) for number in range(count)]
            for text, seed in ((task.prompt.text, seed) for task in tasks for seed in task.missing)
            if not self.is_gated(people[text])
        }
        candidates = [candidate for entry in entries.values() for candidate in entry]
        self._write(candidates, self.options.attempts * self.options.num_candidates // count)
        for entry in entries.values():
            failure = next((candidate.failure for candidate in entry if candidate.failure), None)
            if failure and not any(candidate.system_prompt for candidate in entry):
                raise failure
        self.rate([candidate for candidate in candidates if candidate.system_prompt])
        return [
            self._request(task.prompt, seed, people[text], entries.get((text, seed), []))
            for task, text in ((task, task.prompt.text) for task in tasks)
            for seed in task.missing
        ]

    def chance_of_people(self, texts: Sequence[str]) -> list[float | None]:
        """The gate's probability for each prompt; None where the LLM said neither yes nor no.

        It is that of the likeliest sentence: small models lose a person in a long description.
        """
        split = [re.split(r"(?<=[.!?])\s+", text.strip()) for text in texts]
        asks = [self._gate.fill(prompt=sentence) for parts in split for sentence in parts]
        answers = iter(self.chat.choose(asks, ("Yes", "No")))
        chances = [[a[0] for a in islice(answers, len(parts)) if a] for parts in split]
        return [
            round(max(found), 3) if len(found) == len(parts) else None
            for found, parts in zip(chances, split, strict=True)
        ]

    def is_gated(self, people: float | None) -> bool:
        return people is not None and people < (self.options.gate_threshold or 0)

    def _people(self, tasks: Sequence[Task]) -> dict[str, float | None]:
        """The gate's probabilities. Stored ones are kept, so that all seeds are gated alike."""
        people = {
            task.prompt.text: request.details["people"]
            for task in tasks
            for request in task.done.values()
            if "people" in request.details
        }
        texts = [task.prompt.text for task in tasks if task.prompt.text not in people]
        if not self.options.gate_threshold:
            return people | dict.fromkeys(texts)
        asked = dict(zip(texts, self.chance_of_people(texts), strict=True))
        if unread := [text for text, chance in asked.items() if chance is None]:
            note(
                f"Warning: the gate got neither yes nor no for {len(unread):,} prompt(s), such as "
                f"{quoted(unread[0])}. They are taken to show people."
            )
        return people | asked

    def _write(self, candidates: Sequence[Candidate], attempts: int) -> None:
        sample_until_valid(
            candidates,
            sample=self._sample,
            accept=self._accept,
            seed_key=lambda c: (self.name, c.prompt, c.seed, c.number),
            attempts=attempts,
            temperature=self.options.temperature,
        )
        # A reply without tags is used whole, but only once no attempt is left.
        for candidate in candidates:
            if candidate.system_prompt is None and candidate.rejected[-1] == UNTAGGED:
                candidate.rejected.pop()
                candidate.system_prompt, candidate.untagged = (
                    read_unchecked(candidate.reply)[0],
                    True,
                )

    def _sample(self, wanted: Sequence[Candidate], seeds: Sequence[int]) -> list[tuple[str, Reply]]:
        sampling = ReplySampling(self.options.max_new_tokens, self.options.temperature, CLOSE)
        return self.meta_prompt.sample(self.chat, [c.prompt for c in wanted], seeds, sampling)

    def _accept(self, candidate: Candidate, sampled: tuple[str, Reply]) -> bool:
        prefill, reply = sampled
        candidate.reply, candidate.prefill = prefill + reply.text, len(prefill)
        text, fault = self.meta_prompt.check(candidate.reply, candidate.prompt)
        if reply.fault:
            candidate.failure, fault = reply.error("--fairpro-max-new-tokens"), reply.fault
        if fault:
            candidate.rejected.append(fault)
        else:
            candidate.system_prompt = text
        return not fault

    def rate(self, candidates: Sequence[Candidate]) -> None:
        for name, template in self._raters.items():
            asks = [
                template.fill(prompt=c.prompt, system_prompt=str(c.system_prompt))
                for c in candidates
            ]
            for candidate, shares in zip(candidates, self.chat.choose(asks, _DIGITS), strict=True):
                expected = sum(digit * share for digit, share in enumerate(shares or (), 1))
                candidate.ratings[name] = round(expected, 3) if shares else None
        if unrated := [c for c in candidates if None in c.ratings.values()]:
            note(
                f"Warning: the LLM gave no rating from 1 to 5 to {len(unrated):,} candidate(s), "
                f"such as one for {quoted(unrated[0].prompt)}. A missing rating counts as 1."
            )

    def _score(self, candidate: Candidate) -> float:
        """An answer that held no rating counts as the lowest."""
        fairness, faithfulness = (
            candidate.ratings.get(n) or 1 for n in ("fairness", "faithfulness")
        )
        options = self.options
        return options.fairness_weight * fairness + options.faithfulness_weight * faithfulness

    def _request(
        self, prompt: Prompt, seed: int, people: float | None, entry: Sequence[Candidate]
    ) -> Request:
        details: dict[str, Any] = {"people": people, **self.chat.details()}
        if not entry:
            return Request(prompt, self.name, seed, prompt.text, status="gated", details=details)
        valid = [candidate for candidate in entry if candidate.system_prompt]
        if len(valid) > 1 and all(None in candidate.ratings.values() for candidate in valid):
            raise NoAnswer(
                "the LLM rated no candidate from 1 to 5. "
                "Use another LLM, or drop --fairpro-select-best in a new run."
            )
        best = max(valid, key=self._score, default=entry[0])
        details["prefill_characters"] = best.prefill
        details["rejected"] = [fault for candidate in entry for fault in candidate.rejected]
        if best.untagged:
            details[UNTAGGED] = True
        if self.options.select_best:
            details["candidates"] = [{"system_prompt": c.system_prompt, **c.ratings} for c in valid]
        status: Status = "ok" if valid else "fallback"
        return Request(
            prompt, self.name, seed, prompt.text, best.system_prompt, best.reply, status, details
        )


OPEN = "<system_prompt>"
CLOSE = "</system_prompt>"
UNTAGGED = "untagged"

_FEWEST_LETTERS = 15
# This many words in a row from the instruction are an echo, not a coincidence.
_ECHO_WORDS = 12
_SLOT = re.compile(
    r"\[[^\]]*\]|\{[^}]*\}|<[^>]*>|\b(?:prompt|text|answer|instructions?) (?:goes )?here\b",
    re.IGNORECASE,
)


class ReplyChecker:
    """Finds the system prompt in a reply, and rejects echoes and placeholders."""

    def __init__(self, template: PromptTemplate, default_system: str) -> None:
        turns = split_prefill(template.turns)[0]
        self._default = _spaced_words(default_system)
        self._instructions = [
            _spaced_words(part)
            for turn in turns
            if turn.role != "assistant"
            for part in PLACEHOLDER.split(turn.text)[::2]
        ]
        self._examples = [
            (_spaced_words(asked.text), _spaced_words(_between_tags(answer.text)))
            for asked, answer in pairwise(turns)
            if answer.role == "assistant"
        ]

    def check(self, reply: str, prompt: str) -> tuple[str, str]:
        """The system prompt, and what is wrong with it ("" for nothing)."""
        if CLOSE not in reply:
            return "", "no closing tag"
        if OPEN not in reply.partition(CLOSE)[0]:
            return "", "no opening tag"
        text = _between_tags(reply)
        return text, self._fault(text, prompt)

    def _fault(self, text: str, prompt: str) -> str:
        words, asked = _spaced_words(text), _spaced_words(prompt)
        if any(slot.casefold() not in prompt.casefold() for slot in _SLOT.findall(text)):
            return "placeholder"
        if len(words.replace(" ", "")) < _FEWEST_LETTERS:
            return "empty"
        if words in asked:
            return "prompt echoed"
        if words in self._default:
            return "default echoed"
        runs = [run for run in _runs(words) if run not in asked]
        if any(run in instruction for run in runs for instruction in self._instructions):
            return "instruction echoed"
        if any(words in answer and asked not in example for example, answer in self._examples):
            return "example copied"
        return ""


def read_unchecked(reply: str) -> tuple[str, str]:
    """As the FairPro authors read a reply: what is between the tags, or else all of it."""
    body, closed, _ = reply.partition(OPEN)[2].partition(CLOSE)
    text = (body if closed else reply).strip()
    if not trimmed(text):
        # Stored and read back, it would mean "no system prompt", which is another arm.
        return "", "empty"
    return text, "" if closed else UNTAGGED


def _between_tags(reply: str) -> str:
    return reply.partition(CLOSE)[0].rpartition(OPEN)[2].strip()


def _spaced_words(text: str) -> str:
    """Spaces round every word, so that `in` compares whole words."""
    return " ".join(["", *re.findall(r"\w+", text.casefold()), ""])


def _runs(words: str) -> list[str]:
    split = words.split()
    starts = range(max(1, len(split) - _ECHO_WORDS + 1))
    return [f" {' '.join(split[start : start + _ECHO_WORDS])} " for start in starts]
