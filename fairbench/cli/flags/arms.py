"""From flags to the methods of a run, and the LLM that they share."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from typing import TYPE_CHECKING, Any

from fairbench.cli.flags.faircot import add_faircot_flags, faircot_options
from fairbench.cli.flags.llm import chat_options, fairpro_options
from fairbench.cli.flags.suite import is_authors, is_ours
from fairbench.console import note
from fairbench.errors import InputError
from fairbench.methods.faircot import FairCoTOptions
from fairbench.methods.fairpro import AUTHORS_OPTIONS
from fairbench.methods.registry import METHODS, MethodContext
from fairbench.methods.requests import Arms
from fairbench.models.families import Family
from fairbench.models.llm import LazyChat
from fairbench.presets import get_preset
from fairbench.prompts.schemes import Scheme, with_targets

if TYPE_CHECKING:
    from fairbench.generation import ImageGenerator


def add_method_flags(parser: argparse.ArgumentParser, *, scores: bool = True) -> None:
    """The flags of FairCoT and `balanced`. A command that `scores` has --target already."""
    add_faircot_flags(parser)
    if not scores:
        parser.add_argument(
            "--target",
            action="append",
            default=[],
            dest="deal_target",
            metavar="SHARES",
            help="the shares that `balanced` deals, as gender=male:0.4,female:0.6 or a JSON file; "
            "may be repeated (default: the scheme's)",
        )


def separate_llm(args: argparse.Namespace, family: Family, *, borrow: bool) -> str | None:
    """The LLM's name, or None where `borrow` lets the pipeline's own text encoder serve."""
    if args.llm_model:
        return args.llm_model
    own = borrow and family.encoder_generates and args.preset != "tiny"
    if own and not args.llm_url and not args.llm_quantization:
        return None
    return (args.preset == "paper" and family.llm) or get_preset(args.preset).llm


def note_origin(args: argparse.Namespace, arms: Arms, suite: str | None) -> None:
    """Say what is not as the FairPro authors ran it. `suite` is None where they have none."""
    fairpro = "fairpro" in arms.names
    if not args.replicate:
        prompts = suite is not None and is_ours(suite)
        if prompts or fairpro:
            note_ours(prompts=prompts, meta_prompt=fairpro and not args.fairpro_meta_prompt)
        return
    if suite is not None and not is_authors(suite, args.replicate):
        note(f"The prompts of {suite} override --replicate, which uses the authors'.")
    theirs = asdict(AUTHORS_OPTIONS)
    for name, value in asdict(fairpro_options(args)).items():
        if fairpro and name == "meta_prompt" and value:
            note("--meta-prompt overrides --replicate's, and is sent as raw text in its place.")
        elif fairpro and value != theirs[name]:
            flag = name.replace("_", "-")
            note(f"--fairpro-{flag} overrides --replicate, which uses {theirs[name]}.")


def note_ours(*, prompts: bool, meta_prompt: bool) -> None:
    subject = {
        (True, True): "prompts and the meta-prompt are",
        (True, False): "prompts are",
        (False, True): "meta-prompt is",
        (False, False): "settings are",
    }[prompts, meta_prompt]
    note(f"The {subject} ours, not the FairPro authors'. --replicate uses theirs.")


def open_arms(
    args: argparse.Namespace,
    names: Sequence[str],
    scheme: Scheme,
    family: Family,
    stored: Mapping[str, Mapping[str, Any]],
    generator: "ImageGenerator | None" = None,
    *,
    borrow: bool = False,
) -> Arms:
    """`stored` is the run's settings, which pin the LLM's revision. No model is loaded."""
    writers = [name for name in names if METHODS[name].uses_llm]
    pinned = next((stored[key] for n in writers if (key := f"methods/{n}") in stored), None)

    @cache
    def chat() -> LazyChat:
        options = chat_options(args, generator.plan.encoder_device if generator else None)
        name = separate_llm(args, family, borrow=borrow)
        if name is not None or generator is None:
            return LazyChat(replace(options, model=name or options.model), pinned)
        return LazyChat(
            options,
            pipeline=generator.model.source,
            borrow=lambda: (generator.encoder().text_encoder, generator.encoder().tokenizer),
        )

    faircot = faircot_options(args) if "faircot_pool" in args else FairCoTOptions()
    if faircot != FairCoTOptions() and "faircot" not in names:
        raise InputError("The --faircot-* flags only act with the method faircot.")
    if (targets := getattr(args, "deal_target", ())) and "balanced" not in names:
        raise InputError("Here --target only acts with the method balanced.")
    context = MethodContext(
        scheme=with_targets(scheme, targets),
        chat=chat,
        default_system=family.default_system or "",
        fits=(lambda text: not generator.model.overflow(text)) if generator else None,
        fairpro=fairpro_options(args),
        faircot=faircot,
        stored=stored,
        authors=getattr(args, "replicate", None),
        examples=args.preset == "tiny",
    )
    methods = [METHODS[name].build(context) for name in names]
    return Arms(methods, chat() if writers else None, replicate=context.authors is not None)
