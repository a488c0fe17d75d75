"""The hidden states of a prompt's own tokens, in a chat model or in a pipeline's text encoder."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from fairbench.images.diffusion import Encoder
from fairbench.llm.chat import LazyChat, Message
from fairbench.models.devices import Batcher


def chat_states(chat: LazyChat, rows: Sequence[tuple[str, str]]) -> list[np.ndarray]:
    """The text's mean hidden state for each (text, system prompt), in the chat template."""
    local = chat.local()

    def tokens(text: str, system: str) -> tuple[int, ...]:
        return local.token_ids([Message("system", system), Message("user", text)])

    @torch.inference_mode()
    def forward(batch: Sequence[tuple[str, str]]) -> list[np.ndarray]:
        whole = [tokens(text, system) for text, system in batch]
        spans = [
            _span(ids, tokens(_stand_in(text), system))
            for ids, (text, system) in zip(whole, batch, strict=True)
        ]
        # No token sees a later one, so the closing is dropped and the padding needs no mask.
        cut = [torch.tensor(ids[: span.stop]) for ids, span in zip(whole, spans, strict=True)]
        inputs = pad_sequence(cut, batch_first=True).to(local.model.device)
        hidden = local.model.get_decoder()(input_ids=inputs, use_cache=False).last_hidden_state
        return [_mean(states[span]) for states, span in zip(hidden, spans, strict=True)]

    return Batcher(forward, chat.options.batch_size)(rows)


def encoder_states(encoder: Encoder, rows: Sequence[tuple[str, str]]) -> list[np.ndarray]:
    """The text's mean hidden state for each (text, system prompt), as the pipeline encodes it."""
    states = []
    for text, system in rows:
        ids, hidden = _watch(encoder, text, system)
        states.append(_mean(hidden[_span(ids, _watch(encoder, _stand_in(text), system)[0])]))
    return states


def _watch(encoder: Encoder, text: str, system: str) -> tuple[list[int], torch.Tensor]:
    """The tokens that the text encoder is given, and its states for them, without padding.

    Each pipeline crops and rearranges the states in its own way, so they are caught before that.
    """
    calls = []

    def record(module: Any, args: tuple[Any, ...], named: dict[str, Any], output: Any) -> None:
        ids, real = (args[0] if args else named["input_ids"])[0], named["attention_mask"][0].bool()
        hidden = output.hidden_states[-1] if output.hidden_states else output.last_hidden_state
        calls.append((ids[real].tolist(), hidden[0][real]))

    with encoder.text_encoder.register_forward_hook(record, with_kwargs=True):
        encoder.encode([(text, system)])
    return calls[0]


def _stand_in(text: str) -> str:
    """A text that shares neither its first nor its last token with `text`."""
    return next(mark for mark in "~^|" if mark not in (text[:1], text[-1:]))


def _span(ids: Sequence[int], other: Sequence[int]) -> slice:
    """Locate the text's tokens: those that change with the text, whatever the template."""
    start = _shared(ids, other)
    stop = len(ids) - _shared(ids[start:][::-1], other[start:][::-1])
    if start >= stop:
        raise ValueError("the system prompt leaves no room for the prompt in the text encoder")
    return slice(start, stop)


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    most = min(len(first), len(second))
    return next((place for place in range(most) if first[place] != second[place]), most)


def _mean(states: torch.Tensor) -> np.ndarray:
    return states.cpu().double().mean(0).numpy()
