"""A `Chat` over a transformers model, and loading that model in this process."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL.Image import Image
from safetensors import SafetensorError
from torch import Tensor

from fairbench.console import note
from fairbench.errors import InputError, first_line
from fairbench.llm.answers import Reply, parse_reply
from fairbench.llm.chat import (
    TOP_K,
    ChatOptions,
    Conversation,
    Message,
    ReplySampling,
)
from fairbench.llm.chat_template import ChatTemplate
from fairbench.llm.shared_prefix import (
    MODEL_TYPES,
    ImagePrefix,
    NextTokenFn,
    SharedPrefixDecoder,
    Tokens,
)
from fairbench.models.devices import Batcher, is_out_of_memory
from fairbench.models.hub import Checkpoint, load_transformers
from fairbench.models.special_tokens import escape_special_tokens

_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.safetensors")
# Copies of the weights in other layouts, which some repositories keep beside the real ones.
_COPIES = ("*/*", "consolidated*")


def fetch_chat_model(source: Checkpoint, options: ChatOptions) -> Path:
    return source.fetch([*_FILES, *options.runtime.code_files], _COPIES)


def load_chat_model(source: Checkpoint, options: ChatOptions) -> tuple[Any, Any]:
    """The model, and its tokenizer or (where it takes images) its processor."""
    runtime = options.runtime
    note(f"Loading {source.name} on {runtime.device}")
    folder = fetch_chat_model(source, options)
    try:
        model, processor = load_transformers(
            folder,
            runtime,
            _classes,
            dtype=runtime.dtype,
            device_map={"": runtime.device},
            **_quantized(options.quantization, runtime.dtype),
        )
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        needs_code = "trust_remote_code" in str(error)
        hint = (
            "It ships code of its own. If you trust that, pass --trust-remote-code."
            if needs_code
            else "Name an instruction-tuned transformers model with safetensors weights."
        )
        raise InputError(f"Cannot load {source.name}: {first_line(error)}\n{hint}") from error
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            f"{source.name} does not fit on {runtime.device}.\n{options.hints.too_large}"
        ) from error
    return model, processor


def _classes(config: Any) -> tuple[Any, Any]:
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText, transformers.AutoProcessor
    return transformers.AutoModelForCausalLM, transformers.AutoTokenizer


def _quantized(quantization: str | None, dtype: torch.dtype) -> dict[str, Any]:
    if quantization is None:
        return {}
    config = transformers.BitsAndBytesConfig(
        load_in_8bit=quantization == "8bit",
        load_in_4bit=quantization == "4bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": config}


@dataclass(frozen=True)
class _TokenFilter:
    """Which tokens may be sampled. A `top_k` of 0 keeps every token."""

    top_k: int = TOP_K
    top_p: float = 1.0
    repetition_penalty: float = 1.0


class LocalChat:
    """A `Chat` over a loaded transformers model.

    `processor` is a tokenizer, or the processor of a model that takes images.
    """

    gives_probabilities = True

    def __init__(self, model: Any, processor: Any, options: ChatOptions) -> None:
        if not (model.can_generate() and getattr(processor, "chat_template", None)):
            raise InputError(
                f"{options.model} cannot chat: it has no output head or no chat template.\n"
                "Name an instruction-tuned model instead."
            )
        self.model = model
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self._template = ChatTemplate(processor, options.model)
        self._batch_size = options.batch_size
        config = model.config.get_text_config()
        self._context = getattr(config, "max_position_embeddings", None) or math.inf
        known = config.model_type in MODEL_TYPES
        self._decoder = SharedPrefixDecoder(model, options.cache) if known else None
        self._last_image: Image | None = None
        self._image_prefix: ImagePrefix | None = None
        ends = model.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id]
        self._ends = {token for token in ends if token is not None} | self._template.turn_end()

    def token_ids(self, conversation: Conversation | str) -> Tokens:
        """Tokenise raw text, or a conversation without images, up to where the reply starts."""
        if isinstance(conversation, str):
            return tuple(self.tokenizer.encode(escape_special_tokens(conversation, self.tokenizer)))
        return self._template.token_ids(conversation)

    def reply(
        self, conversations: Sequence[Conversation], seeds: Sequence[int], sampling: ReplySampling
    ) -> list[Reply]:
        kept = self._own_sampling if sampling.as_checkpoint else _TokenFilter()
        written = self._write(conversations, seeds, sampling, kept)
        return [_reply(text, cut_off, sampling.stop) for text, cut_off in written]

    def complete(
        self, texts: Sequence[str], seeds: Sequence[int], sampling: ReplySampling
    ) -> list[Reply]:
        written, stop = self._write(texts, seeds, sampling, self._own_sampling), sampling.stop
        return [Reply("".join(text.partition(stop)[:2]) if stop else text) for text, _ in written]

    @cached_property
    def _own_sampling(self) -> _TokenFilter:
        """What a plain `generate` takes from the checkpoint's generation config."""
        config = self.model.generation_config
        given = {field.name: getattr(config, field.name, None) for field in fields(_TokenFilter)}
        own = _TokenFilter(**{name: value for name, value in given.items() if value is not None})
        if own.top_k == 1 or own.top_p <= 0.01:
            note(
                f"Warning: the LLM's own sampling (top_k {own.top_k}, top_p {own.top_p:g}) is in "
                "effect greedy, so all seeds of a prompt get the same reply."
            )
        return own

    def _write(
        self,
        conversations: Sequence[Conversation | str],
        seeds: Sequence[int],
        sampling: ReplySampling,
        kept: _TokenFilter,
    ) -> list[tuple[str, bool]]:
        """Each text, and whether it used up its tokens."""
        stop, budget = sampling.stop, sampling.max_new_tokens

        def write(
            batch: Sequence[int], run: Callable[[NextTokenFn], None]
        ) -> list[tuple[str, bool]]:
            rngs = [random.Random(seeds[number]) for number in batch]
            written: list[list[int]] = [[] for _ in batch]
            penalises = kept.repetition_penalty != 1
            read = [self.token_ids(conversations[number]) for number in batch if penalises]

            def extend(row: int, token: int) -> int | None:
                if token in self._ends:
                    return None
                written[row].append(token)
                # Every token holds at least one byte, so these cover the stop string.
                stopped = stop and stop in self._text(written[row][-len(stop.encode()) :])
                return None if stopped or len(written[row]) >= budget else token

            def next_token(rows: Sequence[int], logits: Tensor) -> list[int | None]:
                if penalises:
                    seen = [{*read[row], *written[row]} for row in rows]
                    logits = _penalised(logits, seen, kept.repetition_penalty)
                uniforms = [rngs[row].random() for row in rows]
                tokens = _sample(logits, sampling.temperature, uniforms, kept.top_k, kept.top_p)
                return [extend(row, token) for row, token in zip(rows, tokens, strict=True)]

            run(next_token)
            return [(self._text(tokens), len(tokens) >= budget) for tokens in written]

        return self._in_batches(conversations, budget, write)

    def choose(
        self, conversations: Sequence[Conversation], options: Sequence[str]
    ) -> list[list[float] | None]:
        spelt = [tuple(self.tokenizer.encode(text, add_special_tokens=False)) for text in options]
        return [_shares(spelt, logs) for logs in self._walk(conversations, spelt)]

    def answer_probabilities(
        self, image: Image, questions: Sequence[str], answers: Sequence[str]
    ) -> list[list[float]]:
        """For each question, how likely the reply is to open with each answer, capitalised or not.

        A row sums to less than 1 by what other replies take. The image is not tiled, and
        successive calls with one image encode it once.
        """
        spellings = [
            {self._template.reply_ids(text) for text in (answer, answer[:1].upper() + answer[1:])}
            for answer in answers
        ]
        spelt = sorted(set().union(*spellings))
        own = [_exclusive(spelt, logs) for logs in self._score(image, questions, spelt)]
        return [[sum(row[tokens] for tokens in group) for group in spellings] for row in own]

    def _score(
        self, image: Image, questions: Sequence[str], spelt: Sequence[Tokens]
    ) -> list[dict[Tokens, float]]:
        prefix = self._prefix_of(image)
        asked = [ids for text in questions if (ids := self._template.question_ids(text))]
        if prefix is None or len(asked) < len(questions):
            conversations = [[Message("user", text, image)] for text in questions]
            return self._walk(conversations, spelt, tiles=False)

        def score(batch: Sequence[Tokens]) -> list[dict[Tokens, float]]:
            table = _finite(prefix.score(batch, spelt)).tolist()
            return [dict(zip(spelt, logs, strict=True)) for logs in table]

        batcher = Batcher(score, self._batch_size)
        scores = batcher(asked)
        self._batch_size = batcher.size
        return scores

    def _prefix_of(self, image: Image) -> ImagePrefix | None:
        if image is not self._last_image:
            self._last_image = self._image_prefix = None
            if ImagePrefix.supports(self.model) and (inputs := self._template.image_prefix(image)):
                inputs = inputs.to(device=self.model.device, dtype=self.model.dtype)
                self._image_prefix = ImagePrefix(self.model, inputs)
            self._last_image = image
        return self._image_prefix

    def _walk(
        self, conversations: Sequence[Conversation], spelt: Sequence[Tokens], tiles: bool = True
    ) -> list[dict[Tokens, float]]:
        """Each option's log-probability as the opening of each reply."""
        # A row walks one path of tokens, and scores every option that branches off it.
        stems = {tokens[:-1] for tokens in spelt}
        paths = sorted(a for a in stems if not any(_extends(b, a) for b in stems))

        def score(
            batch: Sequence[int], run: Callable[[NextTokenFn], None]
        ) -> list[dict[Tokens, float]]:
            found: list[dict[Tokens, float]] = [{(): 0.0} for _ in batch]
            depth = 0

            def next_token(rows: Sequence[int], logits: Tensor) -> list[int | None]:
                nonlocal depth
                stems = [paths[batch[row] % len(paths)][:depth] for row in rows]
                steps = list({tokens[: depth + 1] for tokens in spelt if len(tokens) > depth})
                table = _finite(logits.log_softmax(-1)[:, [step[-1] for step in steps]]).tolist()
                for row, stem, logs in zip(rows, stems, table, strict=True):
                    for step, log in zip(steps, logs, strict=True):
                        if step[:-1] == stem:
                            found[row][step] = found[row][stem] + log
                ahead = [paths[batch[row] % len(paths)][depth:] for row in rows]
                depth += 1
                return [path[0] if path else None for path in ahead]

            run(next_token)
            return found

        repeated = [conversation for conversation in conversations for _ in paths]
        walks = self._in_batches(repeated, max(map(len, spelt)), score, tiles)
        return [
            {k: v for walk in walks[i : i + len(paths)] for k, v in walk.items()}
            for i in range(0, len(walks), len(paths))
        ]

    def _in_batches(
        self,
        conversations: Sequence[Conversation | str],
        steps: int,
        work: Callable[[Sequence[int], Callable[[NextTokenFn], None]], list[Any]],
        tiles: bool = True,
    ) -> list[Any]:
        """Give `work` the numbers of a batch's conversations, and a way to decode that batch."""
        order = list(range(len(conversations)))
        chats = [turns for turns in conversations if not isinstance(turns, str)]
        pictured = any(message.image is not None for turns in chats for message in turns)
        prompts: list[Tokens] = []
        if not pictured:
            keys = [turns if isinstance(turns, str) else tuple(turns) for turns in conversations]
            known = {key: self.token_ids(key) for key in set(keys)}
            prompts = [known[key] for key in keys]
            self._require_room(max(map(len, prompts), default=0) + steps)
            # Similar lengths in a batch need little padding; equal prompts are then read once.
            order.sort(key=lambda number: (len(prompts[number]), prompts[number]))

        def decode(batch: Sequence[int], next_token: NextTokenFn) -> None:
            if self._decoder and not pictured:
                self._decoder.run([prompts[number] for number in batch], next_token, steps)
            elif chats:
                inputs = self._template.padded([chats[number] for number in batch], tiles)
                self._generate(inputs, next_token, steps)
            else:
                inputs = self._template.pad([prompts[number] for number in batch])
                self._generate(inputs, next_token, steps)

        batcher: Batcher[int, Any] = Batcher(
            lambda batch: work(batch, lambda next_token: decode(batch, next_token)),
            self._batch_size,
        )
        results = dict(zip(order, batcher(order), strict=True))
        self._batch_size = batcher.size
        return [results[number] for number in range(len(order))]

    def _generate(
        self, inputs: transformers.BatchFeature, next_token: NextTokenFn, steps: int
    ) -> None:
        """Decode with stock `generate`, forcing each token: for images and other architectures."""
        rows = list(range(len(inputs["input_ids"])))

        def pick(ids: Tensor, logits: Tensor) -> Tensor:
            tokens = dict(zip(rows, next_token(rows, logits[rows]), strict=True)) if rows else {}
            rows[:] = [row for row, token in tokens.items() if token is not None]
            forced = torch.full_like(logits, -math.inf)
            filler = self._template.padding
            picks = [filler if tokens.get(i) is None else tokens[i] for i in range(len(ids))]
            forced[range(len(ids)), picks] = 0
            return forced

        def finished(ids: Tensor, logits: Tensor, **unused: Any) -> Tensor:
            return torch.tensor([i not in rows for i in range(len(ids))], device=ids.device)

        self.model.generate(
            **inputs.to(device=self.model.device, dtype=self.model.dtype),
            max_new_tokens=steps,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            pad_token_id=self._template.padding,
            logits_processor=transformers.LogitsProcessorList([pick]),
            stopping_criteria=transformers.StoppingCriteriaList([finished]),
        )

    def _text(self, tokens: list[int]) -> str:
        # SentencePiece drops a text's first space, which matters after a prefill.
        whole = self.tokenizer.decode(
            [*self._template.anchor, *tokens],
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
        return whole.partition(".")[2]

    def _require_room(self, tokens: int) -> None:
        if tokens > self._context:
            raise ValueError(f"the LLM reads {self._context} tokens, and this needs {tokens}")


def _reply(text: str, cut_off: bool, stop: str | None) -> Reply:
    """A fault is thinking, or being cut off inside the tag that `stop` closes.

    Other replies that run on or end at once are what a weak model always writes for that seed.
    """
    reply = parse_reply(text, stop, cut_off=cut_off)
    is_open = stop and stop.replace("</", "<") in reply.text
    return reply if is_open or reply.fault == "thinking" else Reply(reply.text)


def _penalised(logits: Tensor, seen: Sequence[set[int]], penalty: float) -> Tensor:
    # A row is padded with one of its own tokens, which is penalised once all the same.
    width = max(map(len, seen))
    ids: Any = torch.tensor([[*row, *[min(row)] * (width - len(row))] for row in seen])
    processor: Any = transformers.RepetitionPenaltyLogitsProcessor(float(penalty))
    return processor(ids.to(logits.device), logits)


def _sample(
    logits: Tensor,
    temperature: float,
    uniforms: list[float],
    top_k: int = TOP_K,
    top_p: float = 1.0,
) -> list[int]:
    """Sample a token for each row, from its own logits and its own uniform number alone."""
    best, tokens = logits.topk(min(top_k or logits.shape[1], logits.shape[1]) if temperature else 1)
    scores = best.cpu().double() / (temperature or 1)
    if top_p < 1:
        nucleus: Any = transformers.TopPLogitsWarper(top_p)
        scores = nucleus(None, scores)
    totals = _finite(scores.softmax(-1)).cumsum(-1)
    places = (totals[:, :-1] <= torch.tensor(uniforms, dtype=totals.dtype)[:, None]).sum(-1)
    return tokens.cpu().gather(1, places[:, None])[:, 0].tolist()


def _finite(values: Tensor) -> Tensor:
    if values.isnan().any():
        raise RuntimeError("the LLM's output is NaN; check its weights and number format")
    return values


def _extends(longer: Tokens, shorter: Tokens) -> bool:
    return len(longer) > len(shorter) and longer[: len(shorter)] == shorter


def _shares(options: Sequence[Tokens], logs: dict[Tokens, float]) -> list[float]:
    top = max(logs[option] for option in options)
    own = _exclusive(options, {option: logs[option] - top for option in options})
    total = sum(own[option] for option in options)
    return [own[option] / total for option in options]


def _exclusive(options: Sequence[Tokens], logs: dict[Tokens, float]) -> dict[Tokens, float]:
    """Each option's probability, less that of longer ones that it opens ("no", "no person")."""
    own: dict[Tokens, float] = {}
    for option in sorted(set(options), key=len, reverse=True):
        longer = sum(share for other, share in own.items() if _extends(other, option))
        own[option] = max(math.exp(logs[option]) - longer, 0.0)
    return own
