"""GenEval's prompts and scorer."""

import argparse
from pathlib import Path

from fairbench.cli.flags import positive, whole
from fairbench.geneval.results import RESULTS_NAME, GenEvalOptions
from fairbench.presets import PRESETS
from fairbench.prompts.geneval import CaseSet, load_cases


def add_geneval_flags(parser: argparse.ArgumentParser) -> None:
    """The parser also needs `add_model_flags`."""
    group = parser.add_argument_group("GenEval's prompts and scorer")
    prompts = group.add_mutually_exclusive_group()
    prompts.add_argument(
        "--metadata-file",
        type=Path,
        metavar="FILE",
        help="prompts in GenEval's JSON Lines format (default: the official 553, downloaded)",
    )
    prompts.add_argument(
        "--unofficial",
        type=whole,
        nargs="?",
        const=0,
        metavar="SEED",
        help="use fairbench's own 480 prompts for the same six tasks, as the tiny preset does",
    )
    group.add_argument(
        "--detector",
        metavar="MODEL",
        help="Mask2Former or a box detector trained on COCO, by hub name or folder "
        "(default: Mask2Former Swin-S; tiny: DETR)",
    )
    group.add_argument(
        "--color-model",
        metavar="CLIP",
        help="the CLIP or SigLIP that names colours, as for --judge-model "
        "(default: ViT-L-14-quickgelu/openai; tiny: a miniature)",
    )
    group.add_argument(
        "--eval-batch-size",
        type=positive,
        default=GenEvalOptions.batch_size,
        metavar="N",
        help="images scored together, halved if memory runs out (default: %(default)s)",
    )
    group.add_argument(
        "--results-name",
        type=_results_name,
        default=RESULTS_NAME,
        metavar="NAME",
        help="the results file in the image folder, one for each scorer (default: %(default)s)",
    )


def geneval_options(args: argparse.Namespace, device: str) -> GenEvalOptions:
    preset = PRESETS[args.preset]
    return GenEvalOptions(
        detector=args.detector or preset.geneval_detector,
        color_model=args.color_model or preset.geneval_clip,
        device=device,
        batch_size=args.eval_batch_size,
        results_name=args.results_name,
        trust_remote_code=args.trust_remote_code,
    )


def geneval_cases(args: argparse.Namespace) -> CaseSet:
    unofficial = args.unofficial is not None or args.preset == "tiny"
    return load_cases(args.metadata_file, unofficial, seed=args.unofficial or 0)


def _results_name(text: str) -> str:
    # The prefix keeps it from being one of a run's own journals.
    if Path(text).name != text or not (text.startswith("results") and text.endswith(".jsonl")):
        raise argparse.ArgumentTypeError(f"expected a name like results-detr.jsonl, not {text!r}")
    return text
