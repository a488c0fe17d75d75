"""Write one offline page on which people label a sample of images, with the method hidden."""

import argparse
import shlex
from dataclasses import replace
from pathlib import Path

from fairbench.cli.flags import positive, whole
from fairbench.console import note, printable
from fairbench.errors import InputError
from fairbench.prompts.schemes import BUILT_IN, Scheme, load_scheme
from fairbench.store.run import Run, is_run

# A browser has to hold the whole page, at some 60 KB an image.
_MOST_IMAGES = 5000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        type=Path,
        metavar="PATH",
        help="a run, a folder of images, or a CSV that lists them",
    )
    parser.add_argument(
        "--sample",
        type=positive,
        default=200,
        metavar="N",
        help="how many images to label (default: %(default)s)",
    )
    parser.add_argument(
        "--seed", type=whole, default=0, help="picks the sample and its order (default: 0)"
    )
    parser.add_argument(
        "--scheme",
        help="fairpro, entigen, faircot or a JSON file (default: the judge's, else the suite's)",
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="default: annotate.html beside the images"
    )


def run(args: argparse.Namespace) -> int:
    from fairbench.judges.image_sets import find_image_set, run_images
    from fairbench.report.annotation import stratified_sample, write_annotation_page
    from fairbench.report.render import page_file

    stored = Run(args.path) if is_run(args.path) else None
    scheme = load_scheme(args.scheme) if args.scheme else _usual_scheme(args.path, stored)
    pictures = run_images(stored) if stored else find_image_set(args.path, scheme)
    out = page_file(args.out or pictures.root, "annotate.html")
    if min(args.sample, len(pictures.found)) > _MOST_IMAGES:
        raise InputError(f"One page holds up to {_MOST_IMAGES:,} images. Give a smaller --sample.")
    sample = replace(pictures, found=stratified_sample(pictures.found, args.sample, args.seed))
    write_annotation_page(sample, scheme, out, miniature=bool(stored and stored.miniature))
    score = ["fairbench", "score", str(pictures.root)]
    if args.scheme or scheme.name in BUILT_IN:
        score += ["--scheme", args.scheme or scheme.name]
    note(
        f"{len(sample.found):,} of {len(pictures.found):,} images, to label for "
        f"{', '.join(scheme.attributes)}. Give each rater a copy of the page.\n"
        f"To score the files that they export: {shlex.join(score)} --labels FILE..."
    )
    print(printable(str(out)))
    return 0


def _usual_scheme(path: Path, stored: Run | None) -> Scheme:
    from fairbench.prompts.suites import default_scheme
    from fairbench.stats.sources import LabelSource, find_sources, label_files

    if stored is None:
        judged = path.is_dir() and len(label_files(path)) == 1
        source = find_sources([path], [], None)[0] if judged else None
        return (source and source.stored_scheme) or load_scheme("fairpro")
    suite = next((prompt.suite for prompt in stored.prompts.values()), "")
    judges_scheme = LabelSource("", path, path, stored, (), {}).stored_scheme
    return judges_scheme or load_scheme(default_scheme(suite))
