"""A `Chat` over an OpenAI-compatible server: vLLM, llama.cpp, Ollama, transformers serve."""

import base64
import io
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from threading import Event, Lock
from typing import Any

import openai

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.llm.answers import Reply, exact_option, parse_reply
from fairbench.llm.chat import (
    TOP_K,
    ChatOptions,
    Conversation,
    Message,
    ReplySampling,
    fold_system,
    split_prefill,
)
from fairbench.llm.connection import Connection

# The most that OpenAI's API and vLLM give.
_LOGPROBS = {"logprobs": True, "top_logprobs": 20}
# vLLM and llama.cpp read the first; Ollama and OpenAI the second.
_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "none"}
# transformers serve reads `generation_config`, and without it samples only if the checkpoint does.
# llama.cpp applies a min_p of 0.05 unless it is sent another, and transformers applies none.
_RAW_SAMPLING = {"generation_config": json.dumps({"do_sample": True}), "min_p": 0.0}
_SAMPLING = {
    "generation_config": json.dumps({"do_sample": True, "top_k": TOP_K}),
    "top_k": TOP_K,
    "top_p": 1.0,
    "min_p": 0.0,
}
# Room for an answer that comes after some thinking, and the structured one that is no option.
_LONG_ANSWER_TOKENS = 300
_NO_OPTION = "none of these"

# The parts of a request that a server may reject, and what follows from that.
_ADAPTATIONS = {
    "max_tokens": "sending max_completion_tokens instead",
    "system": "opening the first user turn with the system message instead",
    "seed": "its replies may not reproduce",
    "temperature": "it samples at its own temperature",
    "top_k": "its own top-k may apply",
    "top_p": "its own top-p applies",
    "min_p": "its own min-p may apply",
    "logprobs": "taking its exact answers instead",
    "response_format": "a reply that is not exactly one option counts as no answer",
    **dict.fromkeys([*_NO_THINKING, "generation_config"], "going on without it"),
}
# How a server's error names them, where that is not simply by name.
_NAMED = {
    "max_tokens": r"max_(completion_)?tokens",
    "system": r"\bsystem\b|\broles?\b|developer instruction",
    "response_format": r"response.format|json.schema",
    "reasoning_effort": r"reasoning.effort",
}
_TOO_LONG = re.compile(r"context.(length|size|window)|model length|too long", re.IGNORECASE)

_Body = dict[str, Any]


class _Rejected(ValueError):
    """The server will not take this request, though it may take others."""

    def __init__(self, message: str, whole: str) -> None:
        super().__init__(message)
        self.too_long = bool(_TOO_LONG.search(whole))
        self.named = {n for n in _ADAPTATIONS if re.search(_NAMED.get(n, n), whole, re.IGNORECASE)}


class ServerChat:
    """A `Chat` that sends its requests to a server.

    The client retries timeouts, 429 and 5xx with backoff, and honours Retry-After.
    """

    def __init__(self, options: ChatOptions) -> None:
        self.gives_probabilities = True
        self._options = options
        self.rejected: frozenset[str] = frozenset()
        self._adapting = Lock()
        self._connection = Connection(str(options.url), options.timeout, options.retries)
        self._url = self._connection.url

    def reply(
        self, conversations: Sequence[Conversation], seeds: Sequence[int], sampling: ReplySampling
    ) -> list[Reply]:
        def ask(number: int) -> Reply:
            extras = _RAW_SAMPLING if sampling.as_checkpoint else _SAMPLING
            extras = extras if sampling.temperature else {}
            return self._chat(conversations[number], seeds[number], sampling, extras)[0]

        return self._concurrently(ask, len(conversations))

    def complete(
        self, texts: Sequence[str], seeds: Sequence[int], sampling: ReplySampling
    ) -> list[Reply]:
        # No top-k or top-p is sent, so the server's apply. In vLLM those are the checkpoint's.
        def ask(number: int) -> Reply:
            body = {"prompt": _escaped(texts[number]), **self._body(seeds[number], sampling)}
            choice = self._send(body | (_RAW_SAMPLING if sampling.temperature else {}))
            with self._answering("completion"):
                text, stop = (choice["text"] or "").rstrip(), sampling.stop
            return Reply("".join(text.partition(stop)[:2]) if stop else text)

        return self._concurrently(ask, len(texts))

    def choose(
        self,
        conversations: Sequence[Conversation],
        options: Sequence[str],
        synonyms: Mapping[str, int | None] | None = None,
        *,
        insist: bool = True,
        strict: bool = False,
    ) -> list[list[float] | None]:
        """As `Chat.choose`. A reply counts only if it is exactly an option or one of its synonyms.

        Its log-probabilities then give the shares. After any other reply, `insist` asks again for
        structured output. If the server gives none, `strict` raises ValueError.
        """
        names = [option.strip().casefold() for option in options]
        # One past the last option is "none of them".
        phrases = {word: len(names) if n is None else n for word, n in (synonyms or {}).items()}
        phrases |= {name: number for number, name in enumerate(names)}

        def ask(number: int) -> list[float] | None:
            conversation = conversations[number]
            chosen, tokens = self._exact_answer(conversation, names, phrases)
            if chosen is None and insist:
                chosen, tokens = self._structured_answer(conversation, options), []
                if chosen is None and strict:
                    raise ValueError(f"the reply is not one of: {', '.join(names)}")
            if chosen is None or chosen == len(options):
                return None
            if shares := _from_logprobs(tokens, names, chosen):
                return shares
            self.gives_probabilities = False
            return [float(n == chosen) for n in range(len(names))]

        gave_probabilities = self.gives_probabilities
        try:
            return self._concurrently(ask, len(conversations))
        finally:
            if gave_probabilities and not self.gives_probabilities:
                note("The server gave no usable log-probabilities: taking its answers as they are.")

    def _exact_answer(
        self, conversation: Conversation, names: Sequence[str], phrases: Mapping[str, int | None]
    ) -> tuple[int | None, list[Any]]:
        """The option that a greedy reply is, and its tokens. An empty or cut-off reply raises."""
        prefill = split_prefill(conversation)[1]
        for room in (8 + max(map(len, names)) + len(prefill), _LONG_ANSWER_TOKENS):
            reply, tokens = self._chat(conversation, 0, ReplySampling(room, 0), _LOGPROBS)
            if prefill and reply.text.strip():
                # A sentence that we opened goes on past the option, and need not end.
                return _opening(reply.text, names), tokens
            if not reply.fault:
                return exact_option(reply.text, phrases), tokens
            if reply.fault == "empty":
                break
        raise reply.error()

    def _structured_answer(self, conversation: Conversation, options: Sequence[str]) -> int | None:
        """The option's place, one past the last for "none of them", or None if it is unreadable."""
        if "response_format" in self.rejected:
            return None
        allowed = [*(option.strip() for option in options), _NO_OPTION]
        schema = {
            "type": "object",
            "properties": {"answer": {"type": "string", "enum": allowed}},
            "required": ["answer"],
            "additionalProperties": False,
        }
        form = {"name": "answer", "strict": True, "schema": schema}
        extras = {"response_format": {"type": "json_schema", "json_schema": form}}
        turns = split_prefill(conversation)[0]
        reply, _ = self._chat(turns, 0, ReplySampling(_LONG_ANSWER_TOKENS, 0), extras)
        try:
            return allowed.index(json.loads(reply.text)["answer"])
        except (ValueError, LookupError, TypeError):  # The server ignored the form.
            return None

    def _body(self, seed: int, sampling: ReplySampling) -> _Body:
        # `stop` is applied here and not sent. Servers strip it, and then most report the same
        # finish_reason as for a reply that ended without it.
        return {
            "model": self._options.model,
            "max_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "seed": seed % 2**31,
        }

    def _chat(
        self, conversation: Conversation, seed: int, sampling: ReplySampling, extras: _Body
    ) -> tuple[Reply, list[Any]]:
        """The reply that follows the prefill, and any log-probabilities of its tokens."""
        turns, prefill = split_prefill(conversation)
        body = {"messages": _asking_for(prefill, turns), **self._body(seed, sampling)}
        choice = self._send(body | _NO_THINKING | extras)
        with self._answering("chat completion"):
            message = choice["message"]
            text = message.get("content") or message.get("refusal") or ""
            if isinstance(text, list):
                text = "".join(part["text"] for part in text if part["type"] == "text")
            cut_off = choice.get("finish_reason") == "length"
            thought = bool(message.get("reasoning_content") or message.get("reasoning"))
            reply = parse_reply(text, sampling.stop, cut_off=cut_off, thought=thought)
            tokens = (choice.get("logprobs") or {}).get("content") or []
            # The tokens include the thinking, even where the server keeps its text apart.
            spelt = "".join(token["token"] for token in tokens)
            start = len("".join(spelt.rpartition("</think>")[:2]))
            if thought and not start and not spelt.strip().startswith(text.strip()):
                tokens = []
            if prefill:
                opening = re.compile(r"\s*" + re.escape(prefill))
                reply = replace(reply, text=reply.text[_matched(opening, reply.text) :])
                start += _matched(opening, spelt[start:])
            while tokens and start > 0:
                start -= len(tokens.pop(0)["token"])
        return reply, tokens

    def _send(self, body: _Body) -> Any:
        """The server's first choice, for the request in a form that it takes."""
        while True:
            known = self.rejected
            try:
                return self._post(body, known)
            except _Rejected as error:
                with self._adapting:
                    # Otherwise another request has just found the cause.
                    if known == self.rejected:
                        return self._adapt(body, error)

    def _adapt(self, body: _Body, error: _Rejected) -> Any:
        """Find the parts of a request that the server rejects, and remember them.

        An error only says what to try: a part is blamed once the request succeeds without it.
        """
        parts = {*body, *(turn.role for turn in body.get("messages", [])[:1])} & _ADAPTATIONS.keys()
        without, doubtful = set(self.rejected), []
        while True:
            named = (error.named & parts) - without
            # Never on a guess: a server that ignores the other name would write without limit.
            suspects = named or parts - without - {"max_tokens"}
            if error.too_long or not suspects:
                raise error
            without |= suspects
            doubtful += [] if len(named) == 1 else sorted(suspects)
            try:
                choice = self._post(body, without)
                break
            except _Rejected as again:
                error = again
        for part in doubtful:
            with suppress(_Rejected):
                choice = self._post(body, without - {part})
                without.remove(part)
        for part in sorted(without - self.rejected):
            name = "the system role" if part == "system" else part
            note(f"The server rejects {name}: {_ADAPTATIONS[part]}.")
        self.rejected = frozenset(without)
        return choice

    def _post(self, body: _Body, without: Set[str]) -> Any:
        sent = {name: value for name, value in body.items() if name not in without}
        if "max_tokens" in without:
            sent["max_completion_tokens"] = body["max_tokens"]
        if "logprobs" in without:
            sent.pop("top_logprobs", None)
        path, kind = "/completions", "completion"
        if turns := body.get("messages"):
            path, kind = "/chat/completions", "chat completion"
            sent["messages"] = list(
                map(_message, fold_system(turns) if "system" in without else turns)
            )
        with self._answering(kind):
            response: Any = self._connection.post(path, sent)
            return response["choices"][0]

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
        said = f"The LLM server at {self._url}: {self._connection.said(error)}"
        if not isinstance(error, openai.APIStatusError):
            return InputError(f"{said}\n{self._options.hints.unreachable}")
        status = error.status_code
        rejected = _Rejected(said, str(error))
        # OpenAI forbids some models' log-probabilities. llama.cpp gives a template's error as 500.
        if {403: "logprobs", 500: "system"}.get(status) in rejected.named:
            return rejected
        if status in (401, 403):
            return InputError(f"{said}\nPut a valid key in {self._connection.variable}.")
        if status < 400:
            return InputError(f"{self._url} redirects elsewhere. Name the final address.")
        if status in (404, 405):
            served = self._options.model + (" at /completions" if kind == "completion" else "")
            return InputError(f"{said}\nCheck the URL, and that it serves {served}.")
        if status in (429, 502, 503, 504):
            return InputError(f"{said}\nResume when it is less busy, or lower the batch size.")
        return rejected if status < 500 else RuntimeError(said)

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


def _matched(pattern: re.Pattern[str], text: str) -> int:
    return match.end() if (match := pattern.match(text)) else 0


def _from_logprobs(tokens: Sequence[Any], names: Sequence[str], chosen: int) -> list[float] | None:
    """Read the reply's first word. None if it misleads, or is likely none of the options."""
    first = next((token for token in tokens if re.search(r"\w", token["token"])), None)
    if first is None or _opened_by(first["token"], names) not in ([], [chosen]):
        return None
    shares = [0.0] * len(names)
    for rival in first.get("top_logprobs") or []:
        if len(meant := _opened_by(rival["token"], names)) == 1 and rival["logprob"] is not None:
            shares[meant[0]] += math.exp(rival["logprob"])
    return [share / sum(shares) for share in shares] if sum(shares) >= 0.5 else None


def _opened_by(token: str, names: Sequence[str]) -> list[int]:
    word = token.strip().casefold()
    # A short token is more often a word of its own: "I" does not mean "indian".
    opens = re.compile(re.escape(word) + ("" if len(word) > 2 else r"(?![^\W_])"))
    return [number for number, name in enumerate(names) if word and opens.match(name)]


def _opening(text: str, names: Sequence[str]) -> int | None:
    """The longest option that the text opens with."""
    opening = [name for name in names if re.match(rf"\W*{re.escape(name)}(?!\w)", text.casefold())]
    return names.index(max(opening, key=len)) if opening else None
