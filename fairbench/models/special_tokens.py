"""Keeping a tokenizer's control tokens, such as <|im_end|>, ordinary text in a prompt."""

import re
from functools import lru_cache
from typing import Any


def escape_special_tokens(text: str, tokenizer: Any) -> str:
    """Break each control token with a zero-width space; other text comes back unchanged.

    Pipelines put the text into a template and tokenise the whole themselves, so the text is the
    only place where its control tokens can be told from the template's.
    """
    return _openings(tokenizer).sub("\\g<0>\N{ZERO WIDTH SPACE}", text)


@lru_cache(maxsize=8)
def _openings(tokenizer: Any) -> re.Pattern[str]:
    """Matches the first character of a control token, in any case: SANA and CLIP lower it."""
    tokens = [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        # Stable Diffusion 2 pads with "!", which is ordinary text.
        if len(token.content) > 1 and (token.special or token.content.startswith("<|"))
    ]
    choices = "|".join(map(re.escape, tokens)) or "(?!)"
    return re.compile(f"(?={choices}).", re.IGNORECASE)
