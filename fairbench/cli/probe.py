"""Test how a system prompt acts on text alone: a first look at a model, with no images."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fairbench.cli.flags import add_model_flags, positive
from fairbench.cli.flags.arms import open_arms, separate_llm
from fairbench.cli.flags.llm import add_fairpro_flags, add_llm_flags, chat_options
from fairbench.cli.flags.suite import add_suite_flags, suite_work
from fairbench.cli.outcome import exit_status
from fairbench.console import note, printable
from fairbench.errors import InputError
from fairbench.methods.registry import method_names
from fairbench.methods.requests import Arms, stored_requests, write_requests
from fairbench.methods.system_prompts import METHOD, SystemPrompts, read_system_prompts
from fairbench.models.devices import pick_devices
from fairbench.models.families import FAMILIES
from fairbench.models.hub import locate
from fairbench.models.image_model import ImageModel, open_image_model
from fairbench.models.llm import ChatOptions, LazyChat
from fairbench.presets import get_preset
from fairbench.probes import PROBES
from fairbench.probes.results import load_probes
from fairbench.prompts.schemes import Scheme
from fairbench.store.run import stored_settings, writing

if TYPE_CHECKING:
    from fairbench.probes.probes import Target

_METHODS = ("default", "none", "fixed", "fairpro")
_PROMPTS = "data/prompts_occupations.txt"
_FAMILY = "qwenimage"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        help="a chat model, or an image model (qwenimage, sana, a hub name, a folder) whose own "
        "text encoder is probed (default: the LLM)",
    )
    parser.add_argument(
        "--family",
        choices=[name for name, family in FAMILIES.items() if family.default_system],
        help=f"whose default system prompt a chat model gets (default: {_FAMILY})",
    )
    parser.add_argument(
        "--probes",
        type=_probe_names,
        metavar="A,B",
        help=f"any of {', '.join(PROBES)} (default: all that the model allows)",
    )
    parser.add_argument(
        "--methods",
        default="default,none,fairpro",
        metavar="A,B",
        help="the system prompts to compare; fixed is a fourth (default: %(default)s)",
    )
    parser.add_argument(
        "--system-prompts",
        type=Path,
        metavar="FILE",
        help="take the prompts, seeds and FairPro's system prompts from a fairpro_sp.json",
    )
    parser.add_argument(
        "--max-new-tokens",
        type=positive,
        default=64,
        metavar="N",
        help="the longest reply in the decoded-text probe (default: %(default)s)",
    )
    parser.add_argument(
        "--out", type=Path, default="runs/probe", metavar="DIR", help="(default: %(default)s)"
    )
    add_suite_flags(parser, default=_PROMPTS, shown=_PROMPTS)
    add_model_flags(parser)
    add_llm_flags(parser, batch=["--batch-size"], batch_size=32)
    add_fairpro_flags(parser)


def run(args: argparse.Namespace) -> int:
    names, work = _method_names(args.methods), suite_work(args)
    entries = _entries(args, names, work.scheme) if args.system_prompts else None

    from fairbench.probes.probing import adopt_entries, require_probes, run_probes
    from fairbench.probes.results import probe_estimates, probes_text, write_probe_estimates
    from fairbench.report.page import write_report

    arms, target = _open(args, [n for n in names if not (entries and n == METHOD)], work.scheme)
    probes = target.probes(args.probes, args.max_new_tokens)
    with writing(args.out) as stored:
        require_probes(stored, target, probes, work.scheme)
        if entries:
            requests, failed = adopt_entries(stored, entries, args.system_prompts, arms.methods), 0
        else:
            failed = write_requests(stored, arms.methods, work.prompts, work.seeds, rows=arms.rows)
            requests = stored_requests(stored, names, work.prompts, work.seeds)
        if arms.chat is not target.chat:
            arms.close()
        failed += run_probes(stored, target, probes, requests, work.scheme, args.llm_batch_size)
        results = load_probes(args.out)
        estimates = probe_estimates(results)
        write_probe_estimates(args.out, estimates)
        print(printable(probes_text(results, estimates)))
        note(f"Report: {write_report([args.out])}")
    return exit_status(failed, "requests or readings")


def _open(args: argparse.Namespace, names: Sequence[str], scheme: Scheme) -> tuple[Arms, "Target"]:
    """The methods, with the LLM that writes FairPro's system prompts, and the model to probe."""
    from fairbench.probes.probes import chat_target, pipeline_target

    stored = stored_settings(args.out)
    if pipeline := _pipeline(args):
        device = pick_devices(get_preset(args.preset), args.device)[0]
        options = ChatOptions(pipeline.source.name, device, args.llm_batch_size)
        arms = open_arms(args, names, scheme, pipeline.family, stored)
        return arms, pipeline_target(pipeline, options)
    family = FAMILIES[args.family or _FAMILY]
    args.llm_model = args.llm_model or args.model
    arms = open_arms(args, names, scheme, family, stored)
    name = args.model or str(separate_llm(args, family, borrow=False))
    if arms.chat and arms.chat.options.model == name:
        return arms, chat_target(arms.chat, family)
    chat = LazyChat(replace(chat_options(args), model=name), stored.get("probes"))
    return arms, chat_target(chat, family)


def _pipeline(args: argparse.Namespace) -> ImageModel | None:
    """The image model that --model names, or None if it names a chat model or nothing."""
    preset, pinned = get_preset(args.preset), stored_settings(args.out).get("probes")
    if args.model is None or (args.llm_url and args.model not in preset.aliases):
        return None
    name = preset.image_checkpoint(args.model)
    try:
        locate(name, "model_index.json", pinned)
    except InputError:
        if args.model in preset.aliases:
            raise
        return None
    model = open_image_model(name, pinned, args.trust_remote_code)
    if model.family.default_system is None:
        raise InputError(
            f"{model.source.name} takes no system prompt, so there is nothing to probe.\n"
            "Name Qwen-Image, SANA, Lumina2, FLUX.2 or a chat model."
        )
    if args.family not in (None, model.family.name):
        raise InputError(
            f"{model.source.name} is of the family {model.family.name}. Drop --family."
        )
    return model


def _entries(args: argparse.Namespace, names: Sequence[str], scheme: Scheme) -> SystemPrompts:
    if args.suite != _PROMPTS:
        raise InputError("--system-prompts brings its own prompts. Drop --suite.")
    if METHOD not in names or "default" not in names:
        raise InputError("--system-prompts compares fairpro with default. Put both in --methods.")
    entries = read_system_prompts(args.system_prompts, scheme)
    texts = set(list(dict.fromkeys(r.prompt.text for r in entries.requests))[: args.limit])
    kept = [
        request
        for request in entries.requests
        if request.prompt.text in texts and (args.seeds is None or request.seed < args.seeds)
    ]
    if not kept:
        raise InputError(f"{args.system_prompts} has no entries to probe. Check it, and --seeds.")
    return replace(entries, requests=kept)


def _method_names(text: str) -> list[str]:
    names = method_names(text)
    if others := [name for name in names if name not in _METHODS]:
        raise InputError(
            f"The method {others[0]} does not set a system prompt, so it cannot be probed.\n"
            f"Choose from: {', '.join(_METHODS)}."
        )
    return names


def _probe_names(text: str) -> list[str]:
    names = text.replace(",", " ").lower().split()
    if not names or not set(names) <= set(PROBES):
        raise argparse.ArgumentTypeError(f"expected any of {', '.join(PROBES)}, not {text!r}")
    return names
