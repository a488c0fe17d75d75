"""Draw a few prompts with FairPro, with the default system prompt, or with both."""

import argparse
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from fairbench.cli.flags import whole
from fairbench.cli.flags.arms import note_origin, open_arms
from fairbench.cli.flags.generator import add_generator_flags, open_generator
from fairbench.cli.flags.llm import add_fairpro_flags, add_llm_flags
from fairbench.cli.flags.suite import add_replicate_flag, authors_suite
from fairbench.cli.outcome import exit_status, print_system_prompts
from fairbench.console import note, printable
from fairbench.errors import InputError
from fairbench.generation import produce
from fairbench.methods.requests import stored_requests
from fairbench.prompts.schemes import Scheme, load_scheme
from fairbench.prompts.suites import describe, load_suite
from fairbench.records import Prompt
from fairbench.store import limits
from fairbench.store.files import write_atomic
from fairbench.store.run import Run, stored_settings, writing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", help="one prompt")
    source.add_argument("--prompt-file", type=Path, metavar="FILE", help="a file of prompts")
    arms = parser.add_mutually_exclusive_group()
    arms.add_argument("--compare", action="store_true", help="draw default and FairPro images")
    arms.add_argument("--no-fairpro", action="store_true", help="draw the default image only")
    parser.add_argument(
        "--seed",
        type=whole,
        help="of the noise and the LLM (default: the first, from 0, that is not fully drawn yet)",
    )
    parser.add_argument(
        "--save-prompt", action="store_true", help="save each image's prompts beside it, as .txt"
    )
    parser.add_argument(
        "--output-dir",
        type=Path,
        default="outputs",
        metavar="DIR",
        help="the run folder (default: %(default)s)",
    )
    add_replicate_flag(parser, pipeline_classes=True)
    add_generator_flags(parser)
    add_llm_flags(parser, batch_size=8, default_model="the pipeline's text encoder if it can write")
    add_fairpro_flags(parser)


def run(args: argparse.Namespace) -> int:
    from fairbench.store.grids import write_grids

    scheme = load_scheme("fairpro")
    suite = args.prompt_file and str(args.prompt_file)
    if suite and args.replicate and (theirs := authors_suite(suite)) != suite:
        suite, prompts = theirs, load_suite(theirs, scheme, authors=args.replicate)
    else:
        prompts = _prompts(args, scheme)
    names = ["default"] * (args.compare or args.no_fairpro) + ["fairpro"] * (not args.no_fairpro)
    generator = open_generator(args, args.output_dir, names, interactive=True, borrow=True)
    family, stored = generator.model.family, stored_settings(args.output_dir)
    arms = open_arms(args, names, scheme, family, stored, generator, borrow=True)
    note_origin(args, arms, suite)
    with writing(args.output_dir) as run:
        seed = _next_seed(run, names, prompts) if args.seed is None else args.seed
        failed = produce(run, generator, arms, prompts, [seed])
        requests = stored_requests(run, names, prompts, [seed])
        if args.compare:
            write_grids(run)
        print_system_prompts(request for request in requests if request.method == "fairpro")
        for request in (request for request in requests if run.has_image(request.key)):
            image = run.folder / run.samples[request.key].image
            print(printable(str(image)))
            if args.save_prompt:
                system = request.system_prompt or family.default_system or ""
                text = f"User prompt: {request.text}\n\nSystem prompt:\n{system}\n"
                write_atomic(image.with_suffix(".txt"), text)
    return exit_status(failed)


def _prompts(args: argparse.Namespace, scheme: Scheme) -> list[Prompt]:
    if args.prompt_file:
        return load_suite(args.prompt_file, scheme)
    # A shell can pass bytes that are no text, which Python keeps as lone surrogates.
    text = args.prompt.strip().encode(errors="replace").decode()
    if not 0 < len(text) <= limits.PROMPT_CHARACTERS or text != args.prompt.strip():
        raise InputError(f"--prompt needs 1 to {limits.PROMPT_CHARACTERS:,} characters of UTF-8.")
    return describe([text], scheme)


def _next_seed(run: Run, names: Sequence[str], prompts: Sequence[Prompt]) -> int:
    """So that the same command finishes an interrupted job, and otherwise draws new images."""
    seed = next(
        seed
        for seed in count()
        if not all(run.has_image((name, prompt.text, seed)) for prompt in prompts for name in names)
    )
    note(f"Using --seed {seed}.")
    return seed
