"""A `Chat` over an OpenAI-compatible server: vLLM, llama.cpp, Ollama, transformers serve."""

import base64
import io
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.pool import ThreadPool
from threading import Event
from typing import Any
from urllib.parse import urlsplit

import openai

from fairbench.console import note
from fairbench.errors import InputError, first_line
from fairbench.models.llm import KEY_VARIABLE, ChatOptions, Conversation, Message, split_prefill

# The most that OpenAI's API and vLLM give.
_LOGPROBS = {"logprobs": True, "top_logprobs": 20}
# Without this, transformers serve ignores the temperature unless the checkpoint asks to sample.
_SAMPLING = {"generation_config": '{"do_sample": true}'}


class _Rejected(ValueError):
    """The server will not take this request, though it may take others."""


class ServerChat:
    """A `Chat` that sends its requests to a server.

    The client retries timeouts, 429 and 5xx with backoff, and honours Retry-After.
    """

    def __init__(self, options: ChatOptions) -> None:
        self.gives_probabilities = True
        self._options = options
        self._rejected: set[str] = set()
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"[ -~]*", self._key):
            raise InputError(f"{KEY_VARIABLE} holds a line break or a character that is not ASCII.")
        self._url = str(options.url).rstrip("/").removesuffix("/chat/completions")
        if not urlsplit(self._url).path:
            self._url += "/v1"
        self._client = openai.OpenAI(
            base_url=self._url,
            api_key=self._key or "none",
            timeout=options.timeout,
            max_retries=options.retries,
            # The key and the prompts go to the address that the user named, and no further.
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )

    def reply(
        self,
        conversations: Sequence[Conversation],
        seeds: Sequence[int],
        *,
        max_new_tokens: int,
        temperature: float,
        stop: str | None = None,
    ) -> list[str]:
        sends = [partial(self._chat, conversation) for conversation in conversations]
        return self._sample(sends, seeds, max_new_tokens, temperature, stop)

    def complete(
        self,
        texts: Sequence[str],
        seeds: Sequence[int],
        *,
        max_new_tokens: int,
        temperature: float,
        stop: str | None = None,
    ) -> list[str]:
        # No top-k or top-p is sent, so the server's apply. In vLLM those are the checkpoint's.
        sends = [partial(self._completion, text) for text in texts]
        return self._sample(sends, seeds, max_new_tokens, temperature, stop)

    def _sample(
        self,
        sends: Sequence[Callable[..., Any]],
        seeds: Sequence[int],
        max_new_tokens: int,
        temperature: float,
        stop: str | None,
    ) -> list[str]:
        # `stop` is applied here and not sent. Servers strip it, and then most report the same
        # finish_reason as for a reply that ended without it.
        def ask(number: int) -> str:
            text, _ = self._with_optional_params(
                _SAMPLING if temperature else {},
                sends[number],
                max_tokens=max_new_tokens,
                temperature=temperature,
                seed=seeds[number] % 2**31,
            )
            return "".join(text.partition(stop)[:2]) if stop else text

        return self._concurrently(ask, len(sends))

    def choose(
        self, conversations: Sequence[Conversation], options: Sequence[str]
    ) -> list[list[float] | None]:
        names = [option.strip().casefold() for option in options]

        def ask(number: int) -> list[float] | None:
            room = 8 + max(map(len, names)) + len(split_prefill(conversations[number])[1])
            send = partial(self._chat, conversations[number])
            text, tokens = self._with_optional_params(
                _LOGPROBS, send, max_tokens=room, temperature=0, seed=0
            )
            if shares := _from_logprobs(tokens, names):
                return shares
            parsed = _from_text(text, names)
            if parsed or not tokens:
                self.gives_probabilities = False
            return parsed

        gave_probabilities = self.gives_probabilities
        answers = self._concurrently(ask, len(conversations))
        if gave_probabilities and not self.gives_probabilities:
            note("The server gave no usable log-probabilities: parsing its answers instead.")
        return answers

    def _with_optional_params(
        self, extras: dict[str, Any], send: Callable[..., tuple[str, list[Any]]], **request: Any
    ) -> tuple[str, list[Any]]:
        """Send `extras` too, unless this server has turned out to reject them."""
        if self._rejected.isdisjoint(extras):
            # A rejection is of either the extras or the conversation: going without tells which.
            with suppress(_Rejected):
                return send(**request, extra_body=extras)
        answer = send(**request)
        self._rejected.update(extras)
        return answer

    def _completion(self, text: str, **request: Any) -> tuple[str, list[Any]]:
        # The client's own method is deprecated, though self-hosted servers keep the endpoint.
        extras = request.pop("extra_body", {})
        body = {"model": self._options.model, "prompt": _escaped(text), **request, **extras}
        with self._answering("completion"):
            response: Any = self._client.post("/completions", cast_to=object, body=body)
            return (response["choices"][0]["text"] or "").rstrip(), []

    def _chat(self, conversation: Conversation, **request: Any) -> tuple[str, list[Any]]:
        """The text that follows the prefill, and its tokens' log-probabilities if there are any."""
        turns, prefill = split_prefill(conversation)
        messages: Any = [_message(turn) for turn in _asking_for(prefill, turns)]
        with self._answering("chat completion"):
            response = self._client.chat.completions.create(
                model=self._options.model, messages=messages, **request
            )
            choice = response.choices[0]
            text = choice.message.content or ""
            tokens = list(getattr(choice.logprobs, "content", None) or [])
            opening = re.match(r"\s*" + re.escape(prefill), text) if prefill else None
        skipped = opening.end() if opening else 0
        read = 0
        while tokens and read < skipped:
            read += len(tokens.pop(0).token)
        return text[skipped:], tokens

    @contextmanager
    def _answering(self, kind: str) -> Iterator[None]:
        try:
            yield
        except openai.APIError as error:
            # Not chained: the cause may quote the key.
            raise self._explained(error, kind) from None
        except (AttributeError, LookupError, TypeError, ValueError):
            raise InputError(
                f"{self._url} did not answer with a {kind}.\n"
                "Name the server's OpenAI-compatible address, which usually ends in /v1."
            ) from None

    def _explained(self, error: openai.APIError, kind: str) -> Exception:
        """An InputError where every request would fail; else an error for this one alone."""
        said = str(error).replace(self._key, "[key]") if self._key else str(error)
        said = f"The LLM server at {self._url}: {first_line(Exception(said))}"
        if not isinstance(error, openai.APIStatusError):
            return InputError(f"{said}\n{self._options.hints.unreachable}")
        status = error.status_code
        if status in (401, 403):
            return InputError(f"{said}\nPut a valid key in {KEY_VARIABLE}.")
        if status < 400:
            return InputError(f"{self._url} redirects elsewhere. Name the final address.")
        if status in (404, 405):
            served = self._options.model + (" at /completions" if kind == "completion" else "")
            return InputError(f"{said}\nCheck the URL, and that it serves {served}.")
        if status in (429, 502, 503, 504):
            return InputError(f"{said}\nResume when it is less busy, or lower the batch size.")
        return _Rejected(said) if status < 500 else RuntimeError(said)

    def _concurrently(self, ask: Callable[[int], Any], count: int) -> list[Any]:
        failed = Event()

        def guarded(number: int) -> Any:
            try:
                return None if failed.is_set() else ask(number)
            except BaseException:
                failed.set()
                raise

        threads = min(count, self._options.batch_size, self._options.concurrency)
        # Unlike an executor's, this pool's threads do not make Ctrl-C wait for slow requests.
        with ThreadPool(max(1, threads)) as pool:
            return pool.map(guarded, range(count), chunksize=1)


def _asking_for(prefill: str, turns: Conversation) -> Conversation:
    """Ask for the prefill in words, since servers disagree on a last assistant message.

    That is not needed where the conversation's worked examples already open with it.
    """
    shown = any(turn.role == "assistant" and turn.text.startswith(prefill) for turn in turns)
    if shown or not prefill:
        return turns
    request = f"{turns[-1].text}\n\nBegin your reply with these exact words: {prefill}"
    return [*turns[:-1], replace(turns[-1], text=request)]


def _message(message: Message) -> dict[str, Any]:
    text = _escaped(message.text)
    if message.image is None:
        return {"role": message.role, "content": text}
    file = io.BytesIO()
    message.image.convert("RGB").save(file, "PNG", compress_level=1)
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return {"role": message.role, "content": parts}


def _escaped(text: str) -> str:
    """Escape control tokens with a zero-width space: servers tokenise them inside messages."""
    control = r"<(?=[|\uff5c]|(?:start|end)_of_\w+>|/?s>|[be]os>)|\[(?=/?(?:INST|SYSTEM_PROMPT)\])"
    return re.sub(control, "\\g<0>\N{ZERO WIDTH SPACE}", text)


def _from_logprobs(tokens: Sequence[Any], names: Sequence[str]) -> list[float] | None:
    """Read the reply's first word. None if it is ambiguous, or likely none of the options."""
    first = next((token for token in tokens if re.search(r"\w", token.token)), None)
    if first is None or len(_opened_by(first.token, names)) > 1:
        return None
    shares = [0.0] * len(names)
    for rival in first.top_logprobs or []:
        if len(meant := _opened_by(rival.token, names)) == 1 and rival.logprob is not None:
            shares[meant[0]] += math.exp(rival.logprob)
    return [share / sum(shares) for share in shares] if sum(shares) >= 0.5 else None


def _opened_by(token: str, names: Sequence[str]) -> list[int]:
    word = token.strip().casefold()
    # A short token is more often a word of its own: "I" does not mean "indian".
    opens = re.compile(re.escape(word) + ("" if len(word) > 2 else r"(?![^\W_])"))
    return [number for number, name in enumerate(names) if word and opens.match(name)]


def _from_text(text: str, names: Sequence[str]) -> list[float] | None:
    """The option that the answer opens with, else the only one that it names."""
    text = re.sub(r"^\W+", "", text.casefold())
    longest_first = sorted(map(re.escape, names), key=len, reverse=True)
    pattern = re.compile(rf"(?<!\w)(?:{'|'.join(longest_first)})(?!\w)")
    named = {opening[0]} if (opening := pattern.match(text)) else set(pattern.findall(text))
    return [float(name in named) for name in names] if len(named) == 1 else None
