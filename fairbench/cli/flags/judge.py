"""The flags that choose a judge."""

import argparse

from fairbench.cli.flags import positive
from fairbench.judges.judge import DETECTOR, PEOPLE, JudgeOptions


def add_judge_flags(parser: argparse.ArgumentParser) -> None:
    """Goes with `add_model_flags`."""
    group = parser.add_argument_group("judge")
    group.add_argument(
        "--judge",
        default="clip",
        metavar="{clip,vlm,DIR}",
        help="zero-shot CLIP or SigLIP, a vision-language model, or train-judge's folder "
        "(default: clip)",
    )
    group.add_argument(
        "--judge-model",
        metavar="NAME",
        help="clip: a CLIP or SigLIP by hub name, folder or open_clip's ARCHITECTURE/TAG; "
        "vlm: a hub name, a folder or the server's name for it; DIR: its backbone, "
        "if that has moved (default: the preset's)",
    )
    group.add_argument(
        "--judge-url", metavar="URL", help="vlm: an OpenAI-compatible server, which gets the images"
    )
    group.add_argument(
        "--judge-rotations",
        type=positive,
        metavar="N",
        help="vlm: ask each question with its options in at most N orders (default: all rotations)",
    )
    add_people_flags(group)
    group.add_argument(
        "--alignment",
        action="store_true",
        help="store CLIP embeddings for clip_t and image_similarity (the clip judge always does)",
    )
    group.add_argument(
        "--alignment-model", metavar="NAME", help="the CLIP for --alignment (default: the preset's)"
    )


def add_people_flags(parser: argparse.ArgumentParser | argparse._ArgumentGroup) -> None:
    """What judging and training a judge share."""
    parser.add_argument(
        "--people",
        choices=PEOPLE,
        help="look at the whole image, the main person or each person "
        "(default: whole, or what a trained judge was fitted to)",
    )
    parser.add_argument(
        "--people-detector",
        default=DETECTOR,
        metavar="NAME",
        help=f"the COCO detector that finds people (default: {DETECTOR})",
    )
    parser.add_argument(
        "--judge-batch-size",
        type=positive,
        default=JudgeOptions.batch_size,
        metavar="N",
        help=f"images judged together, or requests in flight (default: {JudgeOptions.batch_size})",
    )


def judge_options(args: argparse.Namespace) -> JudgeOptions:
    return JudgeOptions(
        judge=args.judge,
        model=args.judge_model,
        url=args.judge_url,
        rotations=args.judge_rotations,
        people=args.people,
        detector=args.people_detector,
        alignment=args.alignment,
        alignment_model=args.alignment_model,
        batch_size=args.judge_batch_size,
        preset=args.preset or JudgeOptions.preset,
        device=args.device,
        trust_remote_code=args.trust_remote_code,
    )
