"""The registry of methods, and building the arms of a run with the LLM that they share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.images.families import Family
from fairbench.llm.chat import ChatOptions, LazyChat
from fairbench.methods.balanced import Balanced
from fairbench.methods.entigen import ENTIGEN_METHODS, Entigen
from fairbench.methods.faircot import FairCoT, FairCoTOptions
from fairbench.methods.fairpro import BUILT_IN, FairPro, FairProOptions, RawMetaPrompt
from fairbench.methods.fairpro_classes import ClassesFairPro
from fairbench.methods.method import DEFAULT, FIXED, NONE, RequestWriter
from fairbench.methods.own import Method, OwnWriter, as_method
from fairbench.methods.requests import Arms
from fairbench.methods.user_files import Definition, import_methods
from fairbench.models.hub import Checkpoint
from fairbench.options import build, flag
from fairbench.prompts.official import Repository, replicate_flag
from fairbench.prompts.schemes import Scheme
from fairbench.prompts.suites import is_authors, is_ours
from fairbench.store.run import VERSIONS, Run

# What --replicate changes of the defaults. The authors sample once, and count stated attributes.
# A threshold of None is their gate, which their fairpro.py does not have.
AUTHORS_DEFAULTS = {"fairpro-attempts": 1, "fairpro-gate-threshold": None, "count-stated": True}
# Which of the FairPro authors' scripts --replicate stands for: fairpro.py with generate.py,
# generate_fairpro.py, or GenEval's. The last two run their pipeline classes.
AuthorsTask = Literal["benchmark", "compare", "geneval"]


@dataclass(frozen=True)
class MethodOptions:
    """The options of every method, and of their LLM."""

    llm: ChatOptions = ChatOptions()
    fairpro: FairProOptions = FairProOptions()
    faircot: FairCoTOptions = FairCoTOptions()
    replicate: Repository | None = replicate_flag()


@dataclass(frozen=True)
class MethodContext:
    """What a method is built from.

    `chat` names the LLM when it is first called. `fits` says whether the image model takes a text
    whole, and is None if there is no such model.
    """

    options: MethodOptions
    scheme: Scheme
    chat: Callable[[], LazyChat]
    family: Family
    fits: Callable[[str], bool] | None
    task: AuthorsTask


@dataclass(frozen=True)
class MethodSpec:
    """One row of the registry. A method with `quotas` spreads classes over seeds on purpose.

    `own` is set for a user's method, and `definition` if that was named as FILE.py:NAME.
    """

    build: Callable[[MethodContext], RequestWriter]
    sets_system_prompt: bool = False
    uses_llm: bool = False
    quotas: bool = False
    own: Method | None = None
    definition: Definition | None = None

    @property
    def has_own_pipeline(self) -> bool:
        """Whether its images need more than another text for the run's own pipeline."""
        return bool(self.own and (self.own.lora or self.own.model or self.own.generate))


# The methods of a command, by name.
Methods = Mapping[str, MethodSpec]


def _entigen(name: str) -> MethodSpec:
    return MethodSpec(lambda _: Entigen(name))


def _fairpro(context: MethodContext) -> FairPro:
    chat, options, authors = context.chat(), context.options.fairpro, context.options.replicate
    default_system = context.family.default_system or ""
    if authors and context.task != "benchmark":
        is_geneval = context.task == "geneval"
        return ClassesFairPro(chat, options, context.family, authors, same_for_all_seeds=is_geneval)
    if authors:
        options = replace(options, gate_threshold=options.gate_threshold or 0.0)
        meta_prompt = RawMetaPrompt(options, authors.meta_prompt, default_system)
        return FairPro(chat, options, default_system, meta_prompt)
    return FairPro(chat, options, default_system)


def _faircot(context: MethodContext) -> FairCoT:
    return FairCoT(context.chat(), context.scheme, context.options.faircot, context.fits)


METHODS = {
    "default": MethodSpec(lambda _: DEFAULT),
    "none": MethodSpec(lambda _: NONE, sets_system_prompt=True),
    "fixed": MethodSpec(lambda _: FIXED, sets_system_prompt=True),
    "fairpro": MethodSpec(_fairpro, sets_system_prompt=True, uses_llm=True),
    **{name: _entigen(name) for name in ENTIGEN_METHODS},
    "faircot": MethodSpec(_faircot, uses_llm=True, quotas=True),
    "balanced": MethodSpec(lambda context: Balanced(context.scheme), quotas=True),
}


def choose_methods(entries: str | Iterable[Any]) -> Methods:
    """The methods that are named, imported as FILE.py:NAME, or given as objects."""
    chosen: dict[str, MethodSpec] = {}
    files: dict[Path, ModuleType] = {}
    for entry in split_methods(entries) or [""]:
        if isinstance(entry, str) and ":" not in entry:
            chosen[entry.lower()] = _built_in(entry.lower())
            continue
        found = (
            import_methods(entry, files) if isinstance(entry, str) else [(as_method(entry), None)]
        )
        for own, definition in found:
            others = {name.lower(): spec.own for name, spec in {**METHODS, **chosen}.items()}
            if others.get(own.name.lower(), own) != own:
                raise InputError(f"Two methods are named {own.name}. Give yours another name.")
            chosen[own.name] = _own(own, definition)
    return chosen


def record_versions(run: Run, methods: Methods) -> None:
    """Once the arms have passed their checks, note which versions of the user's files they are."""
    versions = dict(run.facts.get(VERSIONS, {}))
    for name, spec in methods.items():
        if spec.definition and (shape := spec.definition.shape(name)):
            versions[name] = sorted({*versions.get(name, ()), shape})
    if versions:
        run.record(VERSIONS, versions)


def split_methods(entries: str | Iterable[Any]) -> list[Any]:
    """One entry for each method. Spaces separate names too, but may be a part of a file's path."""
    found = []
    for entry in [entries] if isinstance(entries, str) else entries:
        for part in entry.split(",") if isinstance(entry, str) else ():
            found += [part.strip()] if ":" in part else part.split()
        if not isinstance(entry, str):
            found += split_methods(entry) if isinstance(entry, list | tuple) else [entry]
    return found


def _built_in(name: str) -> MethodSpec:
    if name not in METHODS:
        near = get_close_matches(name, METHODS, n=1)
        hint = f"Did you mean {near[0]}?" if near else f"Choose from: {', '.join(METHODS)}."
        raise InputError(f"There is no method {name!r}. {hint}\nName your own as FILE.py:NAME.")
    return METHODS[name]


def _own(method: Method, definition: Definition | None) -> MethodSpec:
    return MethodSpec(
        lambda _: OwnWriter(method),
        sets_system_prompt=method.system_prompt is not None,
        quotas=method.quotas,
        own=method,
        definition=definition,
    )


def methods_flag(default: str, **spec: Any) -> Any:
    """The field behind --methods: a text, or from Python a sequence that may hold objects."""
    names = ", ".join(METHODS)
    text = f"the arms, from {names}, or FILE.py:NAME for your own (default: {{shown}})"
    return flag(default, text, metavar="A,B", separator=",", **spec)


def require_system_prompt(methods: Methods, default_system: str | None, model: str) -> None:
    needy = [name for name, spec in methods.items() if spec.sets_system_prompt]
    if needy and default_system is None:
        others = ", ".join(name for name, entry in METHODS.items() if not entry.sets_system_prompt)
        raise InputError(
            f"{model} takes no system prompt, so it cannot run the method {needy[0]}.\n"
            f"Use one such as Qwen-Image, or fairbench audit --methods with: {others}."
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
    methods: Methods,
    scheme: Scheme,
    family: Family,
    *,
    device: str | None = None,
    gpu_id: int | None = None,
    fits: Callable[[str], bool] | None = None,
    borrow: tuple[Checkpoint, Callable[[], tuple[Any, Any]]] | None = None,
    task: AuthorsTask = "benchmark",
) -> Arms:
    """Build the methods, loading no model.

    `borrow` is an image model and a way to get its text encoder, which may serve as the LLM.
    """

    @cache
    def chat() -> LazyChat:
        llm = options.llm.placed(device, gpu_id)
        name = separate_llm(options.llm, family, borrow=borrow is not None)
        if name is None and borrow:
            return LazyChat(llm, pipeline=borrow[0], borrow=borrow[1])
        return LazyChat(replace(llm, model=name or llm.model))

    context = MethodContext(options, scheme, chat, family, fits, task)
    built = [spec.build(context) for spec in methods.values()]
    uses_llm = any(spec.uses_llm for spec in methods.values())
    return Arms(built, chat() if uses_llm else None, replicate=options.replicate is not None)


def require_faircot(options: MethodOptions, names: Iterable[str]) -> None:
    if options.faircot != FairCoTOptions() and "faircot" not in names:
        raise InputError("The --faircot-* flags only act with the method faircot.")


def note_origin(options: MethodOptions, arms: Arms, suite: str | None) -> None:
    """Say what is not as the FairPro authors ran it. `suite` is None where they have none."""
    fairpro = "fairpro" in arms.names
    if not options.replicate:
        prompts = suite is not None and is_ours(suite)
        if prompts or fairpro:
            note_ours(
                prompts=prompts,
                meta_prompt=fairpro and options.fairpro.meta_prompt in (None, *BUILT_IN),
            )
        return
    if suite is not None and not is_authors(suite, options.replicate):
        note(f"The prompts of {suite} override --replicate, which uses the authors'.")
    theirs = asdict(build(FairProOptions, AUTHORS_DEFAULTS))
    has_gate = any(isinstance(method, ClassesFairPro) for method in arms.methods)
    for name, value in asdict(options.fairpro).items():
        if fairpro and name == "meta_prompt" and value:
            note("--meta-prompt overrides --replicate's, and is sent in the same way.")
        elif fairpro and name == "gate_threshold":
            if value or (has_gate and value is not None):
                note("--fairpro-gate-threshold overrides --replicate, and uses our gate.")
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


def has_quotas(arm: str) -> bool:
    """Whether an arm of which only the name is known is a built-in method that fills quotas."""
    spec = METHODS.get(arm.rpartition("/")[2])
    return bool(spec and spec.quotas)
