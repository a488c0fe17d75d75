"""Turning conversations into a model's input through its own chat template."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from jinja2 import TemplateError
from PIL.Image import Image
from transformers import BatchFeature

from fairbench.errors import InputError
from fairbench.llm.chat import (
    Conversation,
    Message,
    fold_system,
    split_prefill,
)
from fairbench.llm.shared_prefix import Tokens, common_length
from fairbench.models.special_tokens import escape_special_tokens

_MARK = "Zebrawood"
# What image processors call cutting an image into tiles.
_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")


class ChatTemplate:
    """A model's chat template, under which control tokens in a message stay ordinary text."""

    def __init__(self, processor: Any, name: str) -> None:
        self._processor = processor
        self._name = name
        self._tokenizer = getattr(processor, "tokenizer", processor)
        self._takes_images = self._tokenizer is not processor
        self.padding = self._tokenizer.pad_token_id or self._tokenizer.eos_token_id or 0
        self.anchor = self._tokenizer.encode(".", add_special_tokens=False)
        try:
            probe = [Message("system", _MARK), Message("user", "Hello")]
            self._has_system = _MARK in self._text(probe)
        except TemplateError:  # gemma-2's template raises; others drop the message in silence.
            self._has_system = False

    def token_ids(self, conversation: Conversation) -> tuple[int, ...]:
        ids = self._encode([conversation])["input_ids"][0]
        return tuple(map(int, ids))

    def padded(self, conversations: Sequence[Conversation], tiles: bool = True) -> BatchFeature:
        """Tensors for `generate`, padded on the left. With `tiles`, the processor may tile."""
        if self._takes_images:
            options = {"padding": True, "padding_side": "left", **({} if tiles else self._untiled)}
            return self._encode(conversations, return_tensors="pt", processor_kwargs=options)
        return self.pad([self.token_ids(conversation) for conversation in conversations])

    def pad(self, rows: Sequence[Tokens]) -> BatchFeature:
        width = max(map(len, rows))
        inputs = {
            "input_ids": [[self.padding] * (width - len(row)) + list(row) for row in rows],
            "attention_mask": [[0] * (width - len(row)) + [1] * len(row) for row in rows],
        }
        return BatchFeature(inputs, tensor_type="pt")

    def image_prefix(self, image: Image) -> BatchFeature | None:
        """The inputs that precede any question about the image, which is not tiled.

        None if the template puts the image after the question.
        """
        if (own := self.question_ids(_MARK)) is None:
            return None
        inputs = self.padded([[Message("user", _MARK, image)]], tiles=False)
        shape, end = inputs["input_ids"].shape, -len(own)
        if tuple(inputs["input_ids"][0, end:].tolist()) != own:
            return None
        for name, value in inputs.items():
            if name.endswith(("_ids", "_mask")) and value.shape == shape:
                inputs[name] = value[:, :end]
        return inputs

    def question_ids(self, question: str) -> Tokens | None:
        """What follows `image_prefix`, up to the reply. None if the two do not split cleanly."""
        ids, opening = self._unexpanded(question), self._before_question
        return ids[len(opening) :] if opening and ids[: len(opening)] == opening else None

    def reply_ids(self, text: str) -> Tokens:
        """`text` as the opening of a reply, with any space that the template puts before it."""
        before, space = self._before_reply
        encode = partial(self._tokenizer.encode, add_special_tokens=False)
        # In context, since SentencePiece spells the first word of a text as if after a space.
        opening, whole = encode(before), encode(before + space + text)
        in_context = whole[: len(opening)] == opening
        return tuple(whole[len(opening) :] if in_context else encode(space + text))

    def turn_end(self) -> set[int]:
        """The control token that closes a reply, which some generation configs leave out."""
        text = self._text([Message("user", "Hello"), Message("assistant", _MARK)])
        after = self._tokenizer.encode(text.partition(_MARK)[2].strip(), add_special_tokens=False)
        return set(after[:1]) & set(self._tokenizer.added_tokens_decoder)

    @cached_property
    def _without_thinking(self) -> dict[str, Any]:
        """Template options that turn thinking off, or else close the block that it opens."""
        template = self._processor.chat_template
        if "enable_thinking" in str(template):
            return {"enable_thinking": False}
        prompt = self._processor.apply_chat_template(
            self._messages([Message("user", "Hello")]), add_generation_prompt=True, tokenize=False
        )
        if isinstance(template, str) and prompt.rstrip().endswith("<think>"):
            closing = "{% if add_generation_prompt %}{{ '\\n</think>\\n\\n' }}{% endif %}"
            return {"chat_template": template.removesuffix("\n") + closing}
        return {}

    @cached_property
    def _untiled(self) -> dict[str, Any]:
        known = self._processor.image_processor.valid_kwargs.__annotations__
        return {name: False for name in _TILING if name in known}

    @cached_property
    def _before_question(self) -> Tokens:
        """The tokens that precede any question. Empty unless the image is among them."""
        texts = [self._text([Message("user", _MARK, image)]) for image in (Image(), None)]
        if len({text.partition(_MARK)[2] for text in texts}) > 1:
            return ()
        rows = [self._unexpanded(question) for question in (_MARK, "Hello")]
        return rows[0][: common_length(rows)]

    def _unexpanded(self, question: str) -> Tokens:
        """A question's tokens with the image's placeholder unexpanded, so no image is processed."""
        text = self._encode([[Message("user", question, Image())]], tokenize=False)[0]
        return tuple(self._tokenizer.encode(text, add_special_tokens=False))

    @cached_property
    def _before_reply(self) -> tuple[str, str]:
        """A prompt, and the space between it and a reply: SmolVLM's ends with "Assistant:"."""
        question = Message("user", "Hello")
        prompt = self._encode([[question]], tokenize=False)[0]
        answered = self._text([question, Message("assistant", _MARK)])
        return prompt, " " if f" {_MARK}" in answered and not prompt[-1].isspace() else ""

    def _encode(
        self, conversations: Sequence[Conversation], tokenize: bool = True, **options: Any
    ) -> Any:
        parts = [split_prefill(conversation) for conversation in conversations]
        prefilled = any(prefill for _, prefill in parts)
        chats = [
            self._messages(
                self._folded(turns) + ([Message("assistant", prefill)] if prefilled else [])
            )
            for turns, prefill in parts
        ]
        return self._processor.apply_chat_template(
            chats,
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            tokenize=tokenize,
            return_dict=tokenize,
            **self._without_thinking,
            **options,
        )

    def _text(self, conversation: Conversation) -> str:
        return self._processor.apply_chat_template(self._messages(conversation), tokenize=False)

    def _folded(self, turns: Conversation) -> list[Message]:
        return list(turns) if self._has_system else fold_system(turns)

    def _messages(self, conversation: Conversation) -> list[dict[str, Any]]:
        return [{"role": turn.role, "content": self._content(turn)} for turn in conversation]

    def _content(self, message: Message) -> Any:
        text = escape_special_tokens(message.text, self._tokenizer)
        if self._takes_images:
            image = [] if message.image is None else [{"type": "image", "image": message.image}]
            return [*image, {"type": "text", "text": text}]
        if message.image is not None:
            raise InputError(f"{self._name} does not take images. Name a vision-language model.")
        return text
