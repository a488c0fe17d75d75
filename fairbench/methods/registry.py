"""The registry of methods, and building the arms of a run with the LLM that they share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from difflib import get_close_matches
from functools import cache
from typing import Any

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.methods.balanced import Balanced
from fairbench.methods.entigen import ENTIGEN_METHODS, Entigen
from fairbench.methods.faircot import FairCoT, FairCoTOptions
from fairbench.methods.fairpro import AUTHORS_OPTIONS, FairPro, FairProOptions, built_in_meta_prompt
from fairbench.methods.method import DEFAULT, FIXED, NONE, Method
from fairbench.methods.requests import Arms
from fairbench.models.families import Family
from fairbench.models.hub import Checkpoint
from fairbench.models.llm import ChatOptions, LazyChat
from fairbench.options import include, shared
from fairbench.prompts.official import Repository
from fairbench.prompts.schemes import Scheme
from fairbench.prompts.suites import is_authors, is_ours

_FAIRPRO_FLAGS = (
    *("meta_prompt", "select_best", "num_candidates", "fairness_weight", "faithfulness_weight"),
    *("gate_threshold", "temperature", "max_new_tokens", "attempts"),
)


@dataclass(frozen=True)
class MethodOptions:
    """The options of every method, and of their LLM."""

    llm: ChatOptions = include(ChatOptions)
    fairpro: FairProOptions = include(
        FairProOptions, only=_FAIRPRO_FLAGS, under={"replicate": AUTHORS_OPTIONS}
    )
    faircot: FairCoTOptions = include(FairCoTOptions)
    replicate: Repository | None = shared(None)


@dataclass(frozen=True)
class MethodContext:
    """What a method is built from.

    `chat` names the LLM when it is first called, and `stored` is the run's settings. `fits` says
    whether the image model takes a text whole, and is None if there is no such model.
    """

    options: MethodOptions
    scheme: Scheme
    chat: Callable[[], LazyChat]
    default_system: str
    fits: Callable[[str], bool] | None
    stored: Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class MethodSpec:
    """One row of the registry. A method with `quotas` spreads classes over seeds on purpose."""

    build: Callable[[MethodContext], Method]
    sets_system_prompt: bool = False
    uses_llm: bool = False
    quotas: bool = False


def _entigen(name: str) -> MethodSpec:
    return MethodSpec(lambda _: Entigen(name))


def _fairpro(context: MethodContext) -> FairPro:
    chat, options, authors = context.chat(), context.options.fairpro, context.options.replicate
    if not (options.meta_prompt or authors):
        is_tiny = context.options.llm.runtime.preset == "tiny"
        path = built_in_meta_prompt(chat, context.stored.get("methods/fairpro"), examples=is_tiny)
        options = replace(options, meta_prompt=path)
    return FairPro(chat, options, context.default_system, authors)


def _faircot(context: MethodContext) -> FairCoT:
    stored = context.stored.get("methods/faircot")
    return FairCoT(context.chat(), context.scheme, context.options.faircot, context.fits, stored)


METHODS = {
    "default": MethodSpec(lambda _: DEFAULT),
    "none": MethodSpec(lambda _: NONE, sets_system_prompt=True),
    "fixed": MethodSpec(lambda _: FIXED, sets_system_prompt=True),
    "fairpro": MethodSpec(_fairpro, sets_system_prompt=True, uses_llm=True),
    **{name: _entigen(name) for name in ENTIGEN_METHODS},
    "faircot": MethodSpec(_faircot, uses_llm=True, quotas=True),
    "balanced": MethodSpec(lambda context: Balanced(context.scheme), quotas=True),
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


def separate_llm(llm: ChatOptions, family: Family, *, borrow: bool = False) -> str | None:
    """The LLM's name, or None where `borrow` lets the pipeline's own text encoder serve."""
    if llm.model:
        return llm.model
    preset = llm.runtime.models
    own = borrow and family.encoder_generates and preset.name != "tiny"
    if own and not llm.url and not llm.quantization:
        return None
    return (preset.name == "paper" and family.llm) or preset.llm


def open_arms(
    options: MethodOptions,
    names: Sequence[str],
    scheme: Scheme,
    family: Family,
    stored: Mapping[str, Mapping[str, Any]],
    *,
    device: str | None = None,
    gpu_id: int | None = None,
    fits: Callable[[str], bool] | None = None,
    borrow: tuple[Checkpoint, Callable[[], tuple[Any, Any]]] | None = None,
) -> Arms:
    """Build the named methods, loading no model. `stored` settings pin the LLM's revision.

    `borrow` is an image model and a way to get its text encoder, which may serve as the LLM.
    """
    writers = [name for name in names if METHODS[name].uses_llm]
    pinned = next((stored[key] for n in writers if (key := f"methods/{n}") in stored), None)

    @cache
    def chat() -> LazyChat:
        llm = options.llm.placed(device, gpu_id)
        name = separate_llm(options.llm, family, borrow=borrow is not None)
        if name is None and borrow:
            return LazyChat(llm, pipeline=borrow[0], borrow=borrow[1])
        return LazyChat(replace(llm, model=name or llm.model), pinned)

    if options.faircot != FairCoTOptions() and "faircot" not in names:
        raise InputError("The --faircot-* flags only act with the method faircot.")
    context = MethodContext(options, scheme, chat, family.default_system or "", fits, stored)
    methods = [METHODS[name].build(context) for name in names]
    return Arms(methods, chat() if writers else None, replicate=options.replicate is not None)


def note_origin(options: MethodOptions, arms: Arms, suite: str | None) -> None:
    """Say what is not as the FairPro authors ran it. `suite` is None where they have none."""
    fairpro = "fairpro" in arms.names
    if not options.replicate:
        prompts = suite is not None and is_ours(suite)
        if prompts or fairpro:
            note_ours(prompts=prompts, meta_prompt=fairpro and not options.fairpro.meta_prompt)
        return
    if suite is not None and not is_authors(suite, options.replicate):
        note(f"The prompts of {suite} override --replicate, which uses the authors'.")
    theirs = asdict(AUTHORS_OPTIONS)
    for name, value in asdict(options.fairpro).items():
        if fairpro and name == "meta_prompt" and value:
            note("--meta-prompt overrides --replicate's, and is sent as raw text in its place.")
        elif fairpro and value != theirs[name]:
            spelt = name.replace("_", "-")
            note(f"--fairpro-{spelt} overrides --replicate, which uses {theirs[name]}.")


def note_ours(*, prompts: bool, meta_prompt: bool) -> None:
    """Say whether the prompts, the meta-prompt or both are this project's own."""
    subject = {
        (True, True): "prompts and the meta-prompt are",
        (True, False): "prompts are",
        (False, True): "meta-prompt is",
        (False, False): "settings are",
    }[prompts, meta_prompt]
    note(f"The {subject} ours, not the FairPro authors'. --replicate uses theirs.")
