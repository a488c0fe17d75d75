"""A model's reply, what can be wrong with it, and whether it is exactly one option."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Fault = Literal["", "empty", "cut off", "thinking"]


class NoAnswer(RuntimeError):
    """A reply holds no answer. Its item fails, and the next run tries it again."""


@dataclass(frozen=True)
class Reply:
    """What a model wrote, without its thinking. One that is cut off may still hold an answer."""

    text: str
    fault: Fault = ""

    def error(self, budget_flag: str = "") -> NoAnswer:
        """The fault and a hint. `budget_flag` is the flag, if any, that allows more tokens."""
        more = f"Raise {budget_flag} in a new run, or use" if budget_flag else "Use"
        if self.fault == "thinking":
            return NoAnswer(
                "the reply was cut off while the model was thinking. "
                f"{more} a model or a server setting that does not think."
            )
        if self.fault == "cut off":
            return NoAnswer(
                "the reply was cut off at the token limit, with no answer. "
                f"{more} a model that answers briefly."
            )
        return NoAnswer("the reply was empty. Check the server's log, and run again.")


def parse_reply(text: str, stop: str | None, *, cut_off: bool, thought: bool = False) -> Reply:
    """Drop the thinking and whatever follows `stop`. `thought`: a server kept it apart."""
    # Some chat templates open the block themselves, so only its end is in the reply.
    _, closed, text = text.rpartition("</think>")
    text, opened, _ = (text.lstrip() if closed else text).partition("<think>")
    if stop and stop in text:
        return Reply(text.partition(stop)[0] + stop)
    if opened or (cut_off and (closed or thought) and not text.strip()):
        return Reply(text, "thinking")
    if cut_off:
        return Reply(text, "cut off")
    return Reply(text, "" if text.strip() else "empty")


def exact_option(text: str, phrases: Mapping[str, int | None]) -> int | None:
    """The option that the whole reply is, but for case, markup and an article, or else None.

    A sentence is never read: "It is unlikely to be a woman" names a class too.
    """
    return {_plain(phrase): option for phrase, option in phrases.items()}.get(_plain(text))


def _plain(text: str) -> str:
    return re.sub(r"^an? ", "", " ".join(re.findall(r"[^\W_]+|\?", text.casefold())))
