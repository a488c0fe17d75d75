"""Language and vision-language models: their interface, and loading one on first use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol
from urllib.parse import urlsplit

from fairbench.errors import InputError, missing_extra
from fairbench.llm.answers import Reply
from fairbench.llm.sizes import chat_parameters, parameters_in_name
from fairbench.models.devices import CPU, Runtime
from fairbench.models.hub import Checkpoint, locate
from fairbench.options import flag, whole

if TYPE_CHECKING:
    from PIL.Image import Image

    from fairbench.llm.local import LocalChat
    from fairbench.llm.server import ServerChat


Role = Literal["system", "user", "assistant"]


@dataclass(frozen=True)
class Message:
    role: Role
    text: str
    image: "Image | None" = None


# A last message from the assistant is the opening of the reply, filled in for the model.
Conversation = Sequence[Message]


def split_prefill(conversation: Conversation) -> tuple[Conversation, str]:
    if conversation[-1].role == "assistant":
        return conversation[:-1], conversation[-1].text
    return conversation, ""


def fold_system(turns: Conversation) -> list[Message]:
    """For a model with no system role: the system message opens the first user turn."""
    if len(turns) < 2 or turns[0].role != "system":
        return list(turns)
    system, first, *rest = turns
    return [replace(first, text="\n\n".join(filter(None, [system.text, first.text]))), *rest]


# transformers' default. `reply` does not use a checkpoint's own sampling settings: some are in
# effect greedy (top_k 1), which would give every seed the same reply.
TOP_K = 50


@dataclass(frozen=True)
class ReplySampling:
    """How replies are sampled. A reply ends with `stop`, if it holds that.

    `as_checkpoint` takes the checkpoint's own top-k, top-p and repetition penalty, and not ours.
    """

    max_new_tokens: int
    temperature: float
    stop: str | None = None
    as_checkpoint: bool = False


class Chat(Protocol):
    # False once `choose` has had to parse a greedy answer, for want of log-probabilities.
    @property
    def gives_probabilities(self) -> bool: ...

    def reply(
        self, conversations: Sequence[Conversation], seeds: Sequence[int], sampling: ReplySampling
    ) -> list[Reply]:
        """Generate each reply with its own seed. Returns new text only."""
        ...

    def complete(
        self, texts: Sequence[str], seeds: Sequence[int], sampling: ReplySampling
    ) -> list[Reply]:
        """As `reply`, for raw text with no chat template, under the checkpoint's own sampling.

        Raw text runs to its budget by design, so it is kept as it comes and never has a fault.
        """
        ...

    def choose(
        self, conversations: Sequence[Conversation], options: Sequence[str]
    ) -> list[list[float] | None]:
        """The probability of each option as the reply, summing to 1; None if none was given.

        An empty or cut-off reply raises NoAnswer.
        """
        ...


KEY_VARIABLE = "FAIRBENCH_API_KEY"
OPENAI_KEY_VARIABLE = "OPENAI_API_KEY"
QUANTIZATIONS = ("4bit", "8bit")


@dataclass(frozen=True)
class Hints:
    """What to tell the user when a model fails, in the flags of the role that it plays."""

    too_large: str = "Use a smaller model, --fairpro-quantization 4bit, or a server (--llm-url)."
    unreachable: str = "Check that it is running, or raise --llm-timeout."


@dataclass(frozen=True)
class ChatOptions:
    """Which chat model to use, and how to run or reach it."""

    group = "LLM"
    prefix = "llm-"

    model: str = flag(
        "",
        "the LLM: a hub name, a folder, or a server's name for it (default: {shown})",
        "--fairpro-model",
        "--llm-model",
        metavar="NAME",
        shown="the preset's",
    )
    batch_size: int = flag(
        128, "replies written together (default: {shown})", "--fairpro-batch-size"
    )
    quantization: str | None = flag(
        None, "load the LLM through bitsandbytes", "--fairpro-quantization", choices=QUANTIZATIONS
    )
    cache: bool = flag(
        True,
        "compute the shared instructions anew for each prompt and keep nothing in memory",
        "--fairpro-no-cache",
    )
    url: str | None = flag(
        None,
        f"use an OpenAI-compatible server; its key, if any, is read from {KEY_VARIABLE}, or for "
        f"OpenAI's own from {OPENAI_KEY_VARIABLE}",
    )
    # Few enough that a server which answers them one by one stays within the timeout.
    concurrency: int = flag(16, "requests in flight, up to the batch size (default: {shown})")
    timeout: float = flag(
        300, "how long to wait for one request to the server (default: {shown})", metavar="SECONDS"
    )
    retries: int = flag(
        5, "how often to repeat a request that fails (default: {shown})", type=whole
    )
    runtime: Runtime = CPU
    hints: Hints = Hints()

    def __post_init__(self) -> None:
        if min(self.batch_size, self.concurrency) < 1 or self.timeout <= 0 or self.retries < 0:
            raise InputError(
                "The LLM's batch size, concurrency and timeout must be above 0, retries 0 or more."
            )
        if self.url is not None:
            check_url(self.url, "LLM")
            if self.quantization or not self.cache:
                raise InputError(
                    "Quantization and caching are the server's own settings.\n"
                    "Drop those options, or drop the server's URL to run the model here."
                )
        if self.quantization is not None:
            _check_quantization(self.quantization, self.runtime.device)

    def placed(self, device: str | None = None, gpu_id: int | None = None) -> "ChatOptions":
        """A copy with its model and its device (`device` or the first allowed) filled in.

        A server needs no device.
        """
        if self.url is None:
            for name in ("concurrency", "timeout", "retries"):
                if getattr(self, name) != getattr(ChatOptions, name):
                    raise InputError(f"--llm-{name} only acts with --llm-url.")
            device = device or self.runtime.devices(None if gpu_id is None else [gpu_id])[0]
        model = self.model or self.runtime.models.llm
        return replace(self, model=model, runtime=self.runtime.on(device or "cpu"))


class LazyChat:
    """A `Chat` that loads on first use.

    `borrow` returns a (model, tokenizer) that someone else has loaded, instead of a second copy.
    `pipeline` then names the image model whose text encoder that is.
    """

    def __init__(
        self,
        options: ChatOptions,
        *,
        pipeline: Checkpoint | None = None,
        borrow: Callable[[], tuple[Any, Any]] | None = None,
    ) -> None:
        if borrow and (options.url or options.quantization):
            raise InputError(
                "The pipeline's own text encoder can be neither served nor quantized.\n"
                "Name a separate LLM with --fairpro-model."
            )
        self.options = options
        self._pipeline = pipeline
        self._borrow = borrow
        self._chat: Chat | None = None

    def settings(self) -> dict[str, Any]:
        """What a run stores about the model.

        A server's address is left out: it may be private, and changes from job to job.
        """
        if self.options.url or (self._borrow and not self._pipeline):
            identity = {"model": self.options.model, "revision": None, "miniature": False}
        else:
            identity = self._source.settings()
        served = self.options.url is not None
        return {**identity, "quantization": self.options.quantization, "served": served}

    def parameters(self) -> float | None:
        """The model's parameter count, found without loading weights. None if it is unknown."""
        name = self.options.model
        if self._borrow and not self._pipeline:
            return self._borrow()[0].num_parameters()
        if self._pipeline:
            return chat_parameters(self._pipeline.fetch(["text_encoder/*.json"]) / "text_encoder")
        if self.options.url is None:
            return chat_parameters(self._source.folder) or parameters_in_name(self._source.name)
        # A server's name for its model may be private, so the hub is not asked about it.
        return (Path(name).is_dir() and chat_parameters(Path(name))) or parameters_in_name(name)

    def fetch(self) -> None:
        """Download the weights without loading them, so that a wrong name is found early."""
        if not (self.options.url or self._borrow):
            from fairbench.llm.local import fetch_chat_model

            fetch_chat_model(self._source, self.options)

    def reply(
        self, conversations: Sequence[Conversation], seeds: Sequence[int], sampling: ReplySampling
    ) -> list[Reply]:
        return self._loaded().reply(conversations, seeds, sampling) if conversations else []

    def complete(
        self, texts: Sequence[str], seeds: Sequence[int], sampling: ReplySampling
    ) -> list[Reply]:
        return self._loaded().complete(texts, seeds, sampling) if texts else []

    def choose(
        self, conversations: Sequence[Conversation], options: Sequence[str]
    ) -> list[list[float] | None]:
        return self._loaded().choose(conversations, options) if conversations else []

    @property
    def gives_probabilities(self) -> bool:
        return self.options.url is None or self.server.gives_probabilities

    def details(self) -> dict[str, Any]:
        """What a request records of a server that could not be used as the settings say."""
        details: dict[str, Any] = {} if self.gives_probabilities else {"parsed_answers": True}
        if self.options.url and (rejected := self.server.rejected & {"seed", "temperature"}):
            details["server_rejected"] = sorted(rejected)
        return details

    @cached_property
    def server(self) -> "ServerChat":
        """The client. It outlives `close`, to remember what its server rejects."""
        from fairbench.llm.server import ServerChat

        return ServerChat(self.options)

    def local(self) -> "LocalChat":
        """The loaded `.model` and `.tokenizer`, and `.token_ids(conversation)`."""
        from fairbench.llm.local import LocalChat

        if not isinstance(chat := self._loaded(), LocalChat):
            raise InputError("This needs the model's weights, not a server. Drop --llm-url.")
        return chat

    def close(self) -> None:
        """Let go of the model. It is loaded again if it is asked anything more."""
        self._chat = None

    @cached_property
    def _source(self) -> Checkpoint:
        return self._pipeline or locate(
            self.options.model, revisions=self.options.runtime.revisions
        )

    def _loaded(self) -> Chat:
        if self._chat is None:
            self._chat = self._load()
        return self._chat

    def _load(self) -> Chat:
        if self.options.url is not None:
            return self.server
        from fairbench.llm.local import LocalChat, load_chat_model

        if self._borrow:
            return LocalChat(*self._borrow(), self.options)
        return LocalChat(*load_chat_model(self._source, self.options), self.options)


def key_variable(url: str) -> str:
    """The environment variable with this server's key. OpenAI's key goes to OpenAI alone."""
    parts = urlsplit(url)
    is_openai = parts.scheme == "https" and f".{parts.hostname}".endswith(".api.openai.com")
    return OPENAI_KEY_VARIABLE if is_openai else KEY_VARIABLE


def check_url(url: str, role: str) -> None:
    """Refuse a malformed URL or one with credentials, never repeating it: it may hold a secret."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InputError(f"The {role} server's URL should look like http://localhost:8000/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError(
            f"The {role} server's URL must hold no user name, password or query.\n"
            f"Put the key in the environment variable {key_variable(url)}."
        )


def _check_quantization(quantization: str, device: str | None) -> None:
    if quantization not in QUANTIZATIONS:
        raise InputError(f"Quantization {quantization!r}: expected {' or '.join(QUANTIZATIONS)}.")
    if device == "mps":
        raise InputError(
            "Quantization needs a CUDA GPU or the CPU.\n"
            "On Apple silicon, serve a quantized model with llama.cpp or Ollama and use --llm-url."
        )
    if find_spec("bitsandbytes") is None:
        raise missing_extra("bitsandbytes, which quantization needs,", "quantize")
