"""The model under test: a chat model, or an image pipeline's own text encoder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.models.diffusion import Encoder
from fairbench.models.encoders import chat_states, encoder_states
from fairbench.models.families import Family
from fairbench.models.image_model import ImageModel
from fairbench.models.llm import ChatOptions, LazyChat
from fairbench.probe_results import PROBES
from fairbench.probes.association import EmbeddingAssociation, States
from fairbench.probes.choice import TokenProbability
from fairbench.probes.decoded import DecodedText
from fairbench.probes.probe import Probe


@dataclass(frozen=True)
class Target:
    """`chat` is None for an encoder that cannot write, and `states` for a model on a server."""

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
        return model.load_encoder(options.device)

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
