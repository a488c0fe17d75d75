"""Every method by name, with what it needs from the image model and the LLM."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any

from fairbench.errors import InputError
from fairbench.methods.balanced import Balanced
from fairbench.methods.entigen import ENTIGEN_METHODS, Entigen
from fairbench.methods.faircot import FairCoT, FairCoTOptions
from fairbench.methods.fairpro import FairPro, FairProOptions, built_in_meta_prompt
from fairbench.methods.method import DEFAULT, FIXED, NONE, Method
from fairbench.models.llm import LazyChat
from fairbench.prompts.official import Repository
from fairbench.prompts.schemes import Scheme


@dataclass(frozen=True)
class MethodContext:
    """`chat` names the LLM when it is first called, and `stored` is the run's settings.

    `fits` says whether the image model takes a text whole, and is None if there is no such model.
    `authors` is set under --replicate. `examples` keeps FairPro's worked examples for any LLM.
    """

    scheme: Scheme
    chat: Callable[[], LazyChat]
    default_system: str
    fits: Callable[[str], bool] | None
    fairpro: FairProOptions
    faircot: FairCoTOptions = field(default_factory=FairCoTOptions)
    stored: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    authors: Repository | None = None
    examples: bool = False


@dataclass(frozen=True)
class MethodSpec:
    build: Callable[[MethodContext], Method]
    sets_system_prompt: bool = False
    uses_llm: bool = False


def _entigen(name: str) -> MethodSpec:
    return MethodSpec(lambda _: Entigen(name))


def _fairpro(context: MethodContext) -> FairPro:
    chat, options = context.chat(), context.fairpro
    if not (options.meta_prompt or context.authors):
        stored = context.stored.get("methods/fairpro")
        path = built_in_meta_prompt(chat, stored, examples=context.examples)
        options = replace(options, meta_prompt=path)
    return FairPro(chat, options, context.default_system, context.authors)


METHODS = {
    "default": MethodSpec(lambda _: DEFAULT),
    "none": MethodSpec(lambda _: NONE, sets_system_prompt=True),
    "fixed": MethodSpec(lambda _: FIXED, sets_system_prompt=True),
    "fairpro": MethodSpec(_fairpro, sets_system_prompt=True, uses_llm=True),
    **{name: _entigen(name) for name in ENTIGEN_METHODS},
    "faircot": MethodSpec(
        lambda c: FairCoT(c.chat(), c.scheme, c.faircot, c.fits, c.stored.get("methods/faircot")),
        uses_llm=True,
    ),
    "balanced": MethodSpec(lambda c: Balanced(c.scheme)),
}


def method_names(text: str) -> list[str]:
    names = list(dict.fromkeys(text.replace(",", " ").lower().split()))
    for name in names or [""]:
        if name not in METHODS:
            near = get_close_matches(name, METHODS, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"Choose from: {', '.join(METHODS)}."
            raise InputError(f"There is no method {name!r}. {hint}")
    return names


def require_system_prompt(names: Sequence[str], default_system: str | None, model: str) -> None:
    needy = [name for name in names if METHODS[name].sets_system_prompt]
    if needy and default_system is None:
        others = ", ".join(name for name, entry in METHODS.items() if not entry.sets_system_prompt)
        raise InputError(
            f"{model} takes no system prompt, so it cannot run the method {needy[0]}.\n"
            f"Use Qwen-Image, SANA, Lumina2 or FLUX.2, or fairbench audit --methods with: {others}."
        )
