"""A user's own method: declaring it, and calling its functions."""

import inspect
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from fairbench.console import quoted
from fairbench.errors import InputError, MethodError
from fairbench.methods.method import Task
from fairbench.records import Request
from fairbench.store import limits

_NAME = re.compile(r"[A-Za-z0-9](?:[\w.+-]{0,58}[A-Za-z0-9+])?", re.ASCII)
# An arm's images go to a folder of its name, beside these.
_TAKEN = re.compile(
    r"labels|grids|embeddings|plots|inputs|set-aside|.*\.(jsonl?|csv|html|toml)", re.I
)
_CALLS = {
    "rewrite": ("(prompt, seed)", ("", 0), {}),
    "system_prompt": ("(prompt, seed)", ("", 0), {}),
    "generate": ("(pipe, **arguments)", (None,), {"prompt": "", "generator": None, "height": 0}),
}


@dataclass(frozen=True)
class Method:
    """An arm of your own. Its parts may be combined.

    `rewrite(prompt, seed)` gives the text to generate from, and `system_prompt(prompt, seed)` the
    system prompt, or None for the model's own. `lora` and `model` are a hub name or a path, for
    this arm alone. `generate(pipe, **arguments)` gives a PIL image, where `pipe` is the whole
    stock pipeline and `pipe(**arguments).images[0]` is what the arm would be without it.
    Set `quotas` if the functions spread classes over a prompt's seeds on purpose, and clear
    `repeatable` if they may give another result for the same prompt and seed.
    """

    name: str
    _: KW_ONLY
    rewrite: Callable[[str, int], str] | None = None
    system_prompt: Callable[[str, int], str | None] | None = None
    lora: str | os.PathLike[str] | None = None
    model: str | os.PathLike[str] | None = None
    generate: Callable[..., Any] | None = None
    quotas: bool = False
    repeatable: bool = True

    def __post_init__(self) -> None:
        name = self.name
        if not (isinstance(name, str) and _NAME.fullmatch(name)) or _TAKEN.fullmatch(name):
            raise InputError(
                f"{name!r:.70} cannot name a method's folder of images.\n"
                'Use up to 60 letters, digits and "-_.+", as in fairbench.Method("mine", ...).'
            )
        if all(getattr(self, part) is None for part in (*_CALLS, "lora", "model")):
            raise InputError(
                f"The method {name} changes nothing. Give it rewrite, system_prompt, lora, model "
                "or generate."
            )
        for part in ("lora", "model"):
            value = getattr(self, part)
            if value is not None and not (value and isinstance(value, str | os.PathLike)):
                raise InputError(f"{name}: {part} is {value!r:.60}. Give a hub name or a path.")
        for part, (shown, arguments, keywords) in _CALLS.items():
            function = getattr(self, part)
            if function is not None and not _accepts(function, arguments, keywords):
                raise InputError(f"{name}: {part} must be a function of {shown}.")


def _accepts(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    except ValueError:  # A built-in function may not tell its signature.
        pass
    return not inspect.iscoroutinefunction(function)


def as_method(value: Any, name: str = "") -> Method:
    """A Method as it is, or a plain function as its `rewrite`."""
    if isinstance(value, Method):
        return value
    if not callable(value) or isinstance(value, type):
        raise InputError(
            f"{name or repr(value)[:60]} is not a method.\n"
            "Give a method's name, a fairbench.Method, or a function of (prompt, seed)."
        )
    if not (name := name or getattr(value, "__name__", "")).isidentifier():
        raise InputError('This function has no name. Wrap it: fairbench.Method("mine", rewrite=f)')
    return Method(name.strip("_"), rewrite=value)


def guarded(function: Callable[..., Any], what: str) -> Callable[..., Any]:
    """The user's function, with its exceptions told apart from ours."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except InputError:
            raise
        except Exception as error:
            own_frames = error.__traceback__ and error.__traceback__.tb_next
            raise MethodError(
                f"{what} raised {type(error).__name__}. Finished work is kept."
            ) from error.with_traceback(own_frames)

    return call


@dataclass(frozen=True)
class OwnWriter:
    """Writes the requests of a user's method."""

    method: Method

    @property
    def name(self) -> str:
        return self.method.name

    def settings(self) -> dict[str, Any]:
        """The functions themselves are known by what they return: see replay.py."""
        return {"own": True, **({"quotas": True} if self.method.quotas else {})}

    def requests(self, tasks: Sequence[Task]) -> list[Request]:
        return [
            Request(task.prompt, self.name, seed, *self.write(task.prompt.text, seed))
            for task in tasks
            for seed in task.missing
        ]

    def write(self, prompt: str, seed: int) -> tuple[str, str | None]:
        """The text and the system prompt."""
        text = self._call("rewrite", prompt, seed) or prompt
        return text, self._call("system_prompt", prompt, seed)

    def _call(self, part: str, prompt: str, seed: int) -> str | None:
        if (function := getattr(self.method, part)) is None:
            return None
        what = f"The {part} of {self.name}, on {quoted(prompt)} and seed {seed},"
        text = guarded(function, what)(prompt, seed)
        if text is None and part == "system_prompt":
            return None
        is_text = isinstance(text, str) and text.encode(errors="ignore").decode() == text
        least = int(part == "rewrite")
        if not (is_text and least <= len(text.strip()) <= limits.PROMPT_CHARACTERS):
            raise InputError(
                f"{what} returned {text!r:.60}.\n"
                f"Return a text of up to {limits.PROMPT_CHARACTERS:,} characters."
            )
        return str(text)
