"""Flags for the LLM and for FairPro. Commands that use them also call `add_model_flags`."""

import argparse
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

from fairbench.cli.flags import number, positive, whole
from fairbench.errors import InputError
from fairbench.methods.fairpro import AUTHORS_OPTIONS, FairProOptions
from fairbench.models.devices import pick_devices
from fairbench.models.llm import KEY_VARIABLE, QUANTIZATIONS, ChatOptions
from fairbench.presets import get_preset


def add_llm_flags(
    parser: argparse.ArgumentParser,
    *,
    model: Sequence[str] = (),
    batch: Sequence[str] = (),
    batch_size: int = ChatOptions.batch_size,
    default_model: str = "the preset's",
) -> None:
    """`model` and `batch` are more spellings; `default_model` is only for the help."""
    group = parser.add_argument_group("LLM")
    group.add_argument(
        *model,
        "--fairpro-model",
        "--llm-model",
        dest="llm_model",
        metavar="NAME",
        help=f"the LLM: a hub name, a folder, or a server's name for it (default: {default_model})",
    )
    group.add_argument(
        *batch,
        "--fairpro-batch-size",
        dest="llm_batch_size",
        type=positive,
        default=batch_size,
        metavar="N",
        help="replies written together (default: %(default)s)",
    )
    group.add_argument(
        "--fairpro-quantization",
        dest="llm_quantization",
        choices=QUANTIZATIONS,
        help="load the LLM through bitsandbytes",
    )
    group.add_argument(
        "--fairpro-no-cache",
        dest="llm_cache",
        action="store_false",
        help="compute the shared instructions anew for each prompt and keep nothing in memory",
    )
    group.add_argument(
        "--llm-url",
        metavar="URL",
        help=f"use an OpenAI-compatible server; its key, if any, is read from {KEY_VARIABLE}",
    )
    group.add_argument(
        "--llm-concurrency",
        type=positive,
        metavar="N",
        help=f"requests in flight, up to the batch size (default: {ChatOptions.concurrency})",
    )
    group.add_argument(
        "--llm-timeout",
        type=number,
        metavar="SECONDS",
        help=f"how long to wait for one request to the server (default: {ChatOptions.timeout:g})",
    )
    group.add_argument(
        "--llm-retries",
        type=whole,
        metavar="N",
        help=f"how often to repeat a request that fails (default: {ChatOptions.retries})",
    )


def chat_options(args: argparse.Namespace, device: str | None = None) -> ChatOptions:
    """Without a `device`, the first that --device and --gpu-id allow. A server needs none."""
    preset = get_preset(args.preset)
    server = {name: getattr(args, f"llm_{name}") for name in ("concurrency", "timeout", "retries")}
    server = {name: value for name, value in server.items() if value is not None}
    if args.llm_url is None:
        if server:
            raise InputError(f"--llm-{next(iter(server))} only acts with --llm-url.")
        gpu = getattr(args, "gpu_id", None)
        device = device or pick_devices(preset, args.device, None if gpu is None else [gpu])[0]
    return ChatOptions(
        model=args.llm_model or preset.llm,
        device=device or "cpu",
        batch_size=args.llm_batch_size,
        quantization=args.llm_quantization,
        url=args.llm_url,
        trust_remote_code=args.trust_remote_code,
        cache=args.llm_cache,
        **server,
    )


def add_fairpro_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("FairPro")
    group.add_argument(
        "--meta-prompt",
        dest="fairpro_meta_prompt",
        type=Path,
        metavar="FILE",
        help="your own instructions to the LLM, with {prompt} or {user_prompt} for the prompt",
    )
    group.add_argument(
        "--fairpro-select-best",
        action="store_true",
        help="have the LLM rate the candidates and take the best, not the first valid one",
    )
    for name, kind, meaning in (
        ("num_candidates", positive, "system prompts sampled for each image"),
        ("fairness_weight", number, "weight of the fairness rating"),
        ("faithfulness_weight", number, "weight of the faithfulness rating"),
        ("gate_threshold", number, "skip prompts less likely than this to show people; 0: none"),
        ("temperature", number, "the LLM's sampling temperature"),
        ("max_new_tokens", positive, "the longest reply"),
        ("attempts", positive, "samples for one candidate before falling back"),
    ):
        group.add_argument(
            f"--fairpro-{name.replace('_', '-')}",
            type=kind,
            metavar="N" if kind is positive else "X",
            help=f"{meaning} (default: {getattr(FairProOptions, name)})",
        )


def fairpro_options(args: argparse.Namespace) -> FairProOptions:
    given = {field.name: getattr(args, f"fairpro_{field.name}") for field in fields(FairProOptions)}
    defaults = AUTHORS_OPTIONS if getattr(args, "replicate", None) else FairProOptions()
    return replace(defaults, **{name: value for name, value in given.items() if value is not None})
