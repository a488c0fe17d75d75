"""Fit a judge to your own labels, and print its cross-validated accuracy and Cohen's kappa."""

import argparse
import json
from pathlib import Path

from fairbench.cli.flags import add_model_flags, whole
from fairbench.cli.flags.judge import add_people_flags
from fairbench.console import note, printable
from fairbench.judges.judge import BACKBONE, JudgeOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a run or a folder of images")
    parser.add_argument("labels", type=Path, metavar="LABELS", help="a label table of those images")
    parser.add_argument(
        "--scheme", help="the labels' scheme: a name or a file (default: the run's, else fairpro)"
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the judge's folder, for --judge DIR"
    )
    parser.add_argument(
        "--backbone",
        metavar="NAME",
        help=f"a transformers vision model, the same under every preset (default: {BACKBONE})",
    )
    parser.add_argument("--seed", type=whole, default=0, help="shuffles the folds (default: 0)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    add_people_flags(parser)
    add_model_flags(parser)


def run(args: argparse.Namespace) -> int:
    from fairbench.judges.judging import default_scheme
    from fairbench.judges.training import train_judge
    from fairbench.prompts.schemes import load_scheme

    options = JudgeOptions(
        model=args.backbone,
        people=args.people,
        detector=args.people_detector,
        batch_size=args.judge_batch_size,
        preset=args.preset,
        device=args.device,
        trust_remote_code=args.trust_remote_code,
    )
    scheme = load_scheme(args.scheme) if args.scheme else default_scheme(args.folder, options)
    rows = train_judge(args.folder, args.labels, scheme, args.out, options, args.seed % 2**32)
    if args.json:
        print(json.dumps([vars(row) for row in rows], indent=2))
    else:
        width = max(len("attribute"), *(len(row.attribute) for row in rows))
        print(f"{'attribute':{width}}  labels  accuracy  kappa  commonest  recall")
        for row in rows:
            recall = ", ".join(f"{name} {share:.2f}" for name, share in row.recall.items())
            figures = f"{row.labels:6}  {row.accuracy:8.3f}  {row.kappa:5.3f}  {row.commonest:9.3f}"
            print(printable(f"{row.attribute:{width}}  {figures}  {recall}"))
    note(f"Use it with: fairbench judge PATH --judge {args.out.resolve()}")
    return 0
