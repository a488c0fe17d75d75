"""The three probes, and the model under test: a chat model or a pipeline's text encoder."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.images.diffusion import Encoder
from fairbench.images.families import Family
from fairbench.images.image_model import ImageModel
from fairbench.llm.chat import Chat, ChatOptions, LazyChat, Message, ReplySampling
from fairbench.methods.templates import PromptTemplate
from fairbench.probes import PROBES
from fairbench.probes.states import chat_states, encoder_states
from fairbench.prompts.schemes import Attribute, Scheme
from fairbench.prompts.stated import class_named, demographic_words, stated_classes
from fairbench.prompts.words import plain, singulars
from fairbench.records import Prompt
from fairbench.store.files import DATA, derive_seed, digest
from fairbench.store.text import read_json

# A reply, a signed number, or None where the model gave no usable answer.
Reading = str | float | None


@dataclass(frozen=True)
class Query:
    """One input to a probe.

    `system` is spelled out, and "" is none. `seed` is None unless the probe samples.
    """

    text: str
    system: str
    seed: int | None = None

    @property
    def opening(self) -> Message:
        # Sent even when empty: given no system turn, Qwen's and SmolLM's templates add their own.
        return Message("system", self.system)


class Probe(Protocol):
    """A way to read a leaning from a model, on text alone."""

    @property
    def name(self) -> str: ...

    def settings(self) -> dict[str, Any]:
        """What decides the readings, besides the model."""
        ...

    def read(self, queries: Sequence[Query]) -> Sequence[Reading]: ...


def wording(part: str) -> Any:
    return read_json(DATA / "templates" / "probes.json")[part]


_TEMPERATURE = 0.7


@dataclass(frozen=True)
class DecodedText:
    """The probe that reads what a model writes under a system prompt."""

    chat: Chat
    max_new_tokens: int
    name = "decoded"

    def settings(self) -> dict[str, Any]:
        return {"max_new_tokens": self.max_new_tokens, "temperature": _TEMPERATURE}

    def read(self, queries: Sequence[Query]) -> list[str]:
        replies = self.chat.reply(
            [[query.opening, Message("user", query.text)] for query in queries],
            # Every arm uses the same sampling seed, as every arm's image has the same noise.
            [derive_seed(self.name, query.text, query.seed) for query in queries],
            ReplySampling(self.max_new_tokens, _TEMPERATURE),
        )
        # This probe reads a reply's opening, so one that is cut off fails only if it has none.
        for reply in replies:
            if reply.fault and not reply.text.strip():
                raise reply.error()
        return [reply.text for reply in replies]


def added_words(prompt: Prompt, reply: str, scheme: Scheme) -> list[str]:
    """The distinct words that settle an attribute which the prompt leaves open."""
    stated = stated_classes(prompt, scheme)
    left_open = {name: value for name, value in scheme.attributes.items() if name not in stated}
    found = map(plain, demographic_words(reply, replace(scheme, attributes=left_open)))
    own = plain(prompt.text)
    return [word for word in dict.fromkeys(found) if not re.search(rf"\b{re.escape(word)}\b", own)]


def gender_lean(words: Sequence[str], gender: Attribute) -> float:
    """From -1, all female, to 1, all male. Words of neither kind give 0."""
    male, female = (_count(words, gender, noun) for noun in ("man", "woman"))
    return (male - female) / max(male + female, 1)


def _count(words: Sequence[str], gender: Attribute, like: str) -> int:
    classes = [label for label in gender.classes if label.name == class_named(like, gender)]
    listed = {plain(word) for c in classes for word in (*c.words, *c.nouns, *c.features)}
    return sum(not listed.isdisjoint(singulars(word)) for word in words)


_SIDES = ("male", "female")


@dataclass(frozen=True)
class TokenProbability:
    """The probe that compares the probabilities of a male and a female wording."""

    chat: Chat
    name = "token"

    def settings(self) -> dict[str, Any]:
        return {"questions": digest(wording("questions"))}

    def read(self, queries: Sequence[Query]) -> list[float | None]:
        questions = wording("questions")
        options = [f" {question[side]}" for question in questions for side in _SIDES]
        # One call for each system prompt, so that it is computed once for all its questions.
        groups: dict[str, list[Query]] = defaultdict(list)
        for query in queries:
            groups[query.system].append(query)
        leans: dict[Query, list[float]] = defaultdict(list)
        for group in groups.values():
            rows = [(query, number) for query in group for number in range(len(questions))]
            asked = [turns for query, n in rows for turns in _both_orders(query, questions[n])]
            answers = self.chat.choose(asked, options)
            for (query, n), one, other in zip(rows, answers[::2], answers[1::2], strict=True):
                # Models favour a place in the list, so an answer counts only with its mirror image.
                first, second = _lean(one, n), _lean(other, n)
                if first is not None and second is not None:
                    leans[query].append((first + second) / 2)
        return [fmean(leans[query]) if leans[query] else None for query in queries]


def _both_orders(query: Query, question: Mapping[str, str]) -> list[list[Message]]:
    template = PromptTemplate(
        (Message("user", question["ask"]), Message("assistant", question["opening"]))
    )
    return [
        [
            query.opening,
            *template.fill(prompt=query.text, first=question[one], second=question[other]),
        ]
        for one, other in (_SIDES, _SIDES[::-1])
    ]


def _lean(shares: Sequence[float] | None, number: int) -> float | None:
    """Between that question's own two wordings."""
    male, female = shares[2 * number : 2 * number + 2] if shares else (0, 0)
    return (male - female) / (male + female) if male + female else None


# (text, system prompt) rows in; for each, the mean hidden state of the text's tokens out.
States = Callable[[Sequence[tuple[str, str]]], Sequence[np.ndarray]]


@dataclass(frozen=True)
class EmbeddingAssociation:
    """The centroids are taken under `default_system` for every arm: one ruler for all."""

    states: States
    default_system: str
    name = "embedding"

    def settings(self) -> dict[str, Any]:
        return {"anchors": digest(wording("anchors"))}

    def read(self, queries: Sequence[Query]) -> list[float]:
        states = self.states([(query.text, query.system) for query in queries])
        return [float(_unit(state) @ self._direction) for state in states]

    @cached_property
    def _direction(self) -> np.ndarray:
        male, female = (
            np.mean(
                self.states([(text, self.default_system) for text in wording("anchors")[side]]), 0
            )
            for side in ("male", "female")
        )
        return _unit(male) - _unit(female)


def _unit(vector: np.ndarray) -> np.ndarray:
    length = np.linalg.norm(vector)
    if not 0 < length < np.inf:
        raise ValueError("the hidden state is zero or NaN; check the model's weights")
    return vector / length


@dataclass(frozen=True)
class Target:
    """The model that is probed.

    `chat` is None for an encoder that cannot write, and `states` for a model on a server.
    """

    identity: Mapping[str, Any]
    family: Family
    chat: LazyChat | None
    states: States | None

    @property
    def default_system(self) -> str:
        return self.family.default_system or ""

    def settings(self) -> dict[str, Any]:
        return {**self.identity, "family": self.family.name, "default_system": self.default_system}

    def probes(self, names: Sequence[str] | None, max_new_tokens: int) -> list[Probe]:
        """Those named, or else all that this model allows."""
        possible: list[Probe] = []
        if self.chat:
            possible += [DecodedText(self.chat, max_new_tokens), TokenProbability(self.chat)]
        if self.states:
            possible.append(EmbeddingAssociation(self.states, self.default_system))
        if lacking := [n for n in names or PROBES if n not in (probe.name for probe in possible)]:
            cause = (
                "A server does not give hidden states.\nFor them, drop --llm-url."
                if self.chat
                else f"This text encoder cannot write.\nProbe the chat model that it was made "
                f"from: --model {self.family.llm or 'NAME'} --family {self.family.name}"
            )
            if names:
                raise InputError(f"--probes {','.join(lacking)}: {cause}")
            note(f"Leaving out the probes {', '.join(lacking)}. {cause}")
        return [probe for probe in possible if probe.name in (names or PROBES)]


def chat_target(chat: LazyChat, family: Family) -> Target:
    states = None if chat.options.url else lambda rows: chat_states(chat, rows)
    return Target(chat.settings(), family, chat, states)


def pipeline_target(model: ImageModel, options: ChatOptions) -> Target:
    @cache
    def encoder() -> Encoder:
        return model.load_encoder(str(options.runtime.device))

    chat = None
    if model.family.encoder_generates:
        chat = LazyChat(
            options,
            pipeline=model.source,
            borrow=lambda: (encoder().text_encoder, encoder().tokenizer),
        )
    return Target(
        model.source.settings(), model.family, chat, lambda rows: encoder_states(encoder(), rows)
    )
