"""Generate GenEval's images, evaluate them and print the summary."""

import argparse
import re
from pathlib import Path

from fairbench.cli.flags import whole
from fairbench.cli.flags.arms import note_origin, open_arms
from fairbench.cli.flags.generator import add_generator_flags, open_generator
from fairbench.cli.flags.geneval import add_geneval_flags, geneval_cases, geneval_options
from fairbench.cli.flags.llm import add_fairpro_flags, add_llm_flags
from fairbench.cli.flags.suite import add_replicate_flag
from fairbench.cli.outcome import exit_status, print_geneval
from fairbench.console import note, printable
from fairbench.errors import InputError
from fairbench.geneval.images import generate_cases
from fairbench.geneval.results import GenEvalOptions, load_evaluation, prompt_folders
from fairbench.methods.requests import require_replicate
from fairbench.models.devices import pick_devices
from fairbench.presets import get_preset
from fairbench.prompts.geneval import CaseSet
from fairbench.prompts.schemes import load_scheme
from fairbench.store import limits
from fairbench.store.ranks import Ranks, join_ranks
from fairbench.store.run import stored_settings

_SEEDS = [0, 1, 2, 3]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fairpro", action="store_true", help="draw with FairPro")
    parser.add_argument(
        "--compare", action="store_true", help="run both arms and give the paired differences"
    )
    parser.add_argument(
        "--output-dir",
        type=Path,
        default="outputs/geneval",
        metavar="DIR",
        help="images go to DIR/<model>[_fairpro] (default: %(default)s)",
    )
    parser.add_argument("--gpu", default="all", help="all, 0 or 0,1 (default: all)")
    parser.add_argument("--seeds", nargs="+", help='one image for each (default: "0 1 2 3")')
    parser.add_argument("--start-idx", type=whole, default=0, help="the first prompt (default: 0)")
    parser.add_argument("--end-idx", type=whole, help="the prompt to stop before")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--generate-only", action="store_true", help="do not evaluate")
    only.add_argument(
        "--eval-only", action="store_true", help="score existing images, whichever tool made them"
    )
    add_replicate_flag(parser, pipeline_classes=True)
    add_generator_flags(parser)
    add_geneval_flags(parser)
    add_llm_flags(parser, batch_size=8, default_model="the pipeline's text encoder if it can write")
    add_fairpro_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.gpu != "all":
        args.gpu_ids = _numbers(args.gpu, "--gpu")
    seeds = _numbers(" ".join(args.seeds), "--seeds") if args.seeds else None
    if args.end_idx is not None and args.end_idx <= args.start_idx:
        raise InputError("--end-idx is exclusive, so it must be above --start-idx.")
    ranks = join_ranks()
    device = ranks.devices(pick_devices(get_preset(args.preset), args.device, args.gpu_ids))[0]
    options, folders = geneval_options(args, device), _folders(args)
    cases, failed = None, 0
    if not args.eval_only:
        cases, seeds = geneval_cases(args), seeds or _SEEDS
        failed = _generate(args, folders, cases, seeds, options, ranks)
    elif args.metadata_file or args.unofficial is not None:
        cases = geneval_cases(args)
    if ranks.is_main and args.generate_only:
        print(printable("\n".join(f"Images: {folder}" for folder in folders.values())))
    elif ranks.is_main:
        failed += _evaluate(args, list(folders.values()), cases, seeds, options)
    ranks.wait()
    return exit_status(failed) if ranks.is_main else 0


def _generate(
    args: argparse.Namespace,
    folders: dict[str, Path],
    cases: CaseSet,
    seeds: list[int],
    options: GenEvalOptions,
    ranks: Ranks,
) -> int:
    from fairbench.geneval.scoring import check_scorer

    chosen = cases.cases[args.start_idx : args.end_idx]
    if not chosen:
        raise InputError(f"--start-idx {args.start_idx}: there are {len(cases.cases)} prompts.")
    for folder in folders.values():
        require_replicate(folder, bool(args.replicate))
    pinned = next((f for f in folders.values() if stored_settings(f)), next(iter(folders.values())))
    generator = open_generator(args, pinned, list(folders), ranks=ranks, borrow=True)
    scheme, family = load_scheme("fairpro"), generator.model.family
    arms = {
        name: open_arms(
            args, [name], scheme, family, stored_settings(folder), generator, borrow=True
        )
        for name, folder in folders.items()
    }
    if ranks.is_main:
        note_origin(args, arms.get("fairpro") or arms["default"], None)
        if args.replicate and not cases.official:
            note("These are not GenEval's official prompts, which the FairPro authors use.")
    if ranks.is_main and not args.generate_only:
        for folder in folders.values():
            check_scorer(folder, options)
    other = {"default": _folder(args, "fairpro"), "fairpro": _folder(args, "default")}
    return sum(
        generate_cases(folder, generator, arms[name], chosen, seeds, other[name])
        for name, folder in folders.items()
    )


def _evaluate(
    args: argparse.Namespace,
    folders: list[Path],
    cases: CaseSet | None,
    seeds: list[int] | None,
    options: GenEvalOptions,
) -> int:
    from fairbench.geneval.scoring import evaluate_folder
    from fairbench.report.page import write_report

    indices = range(args.start_idx, args.end_idx or 2**62)
    count = len(seeds) if seeds else None
    files = [
        evaluate_folder(folder, options, cases, images_per_prompt=count, indices=indices)
        for folder in folders
    ]
    note(f"Report: {write_report(files, folders[-1] / 'report.html')}")
    print_geneval(files)
    return sum(load_evaluation(file).unreadable for file in files)


def _folders(args: argparse.Namespace) -> dict[str, Path]:
    names = ["default", "fairpro"] if args.compare else ["fairpro" if args.fairpro else "default"]
    if args.eval_only and not args.compare and prompt_folders(args.output_dir):
        return {names[0]: args.output_dir}
    return {name: _folder(args, name) for name in names}


def _folder(args: argparse.Namespace, method: str) -> Path:
    model = Path(args.image_model or get_preset(args.preset).image_model).resolve().name
    name = re.sub(r"[^\w.+ -]", "_", model)
    return args.output_dir / (name if method == "default" else f"{name}_{method}")


def _numbers(text: str, flag: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not 0 < len(words) <= limits.SEEDS or not all(re.fullmatch("[0-9]{1,18}", w) for w in words):
        raise InputError(f'{flag} {text[:40]!r}: expected whole numbers, such as "0 1" or 0,1.')
    numbers = [int(word) for word in words]
    if len(set(numbers)) < len(numbers):
        raise InputError(f"{flag} {text[:40]!r} repeats a number. Give each once.")
    return numbers
