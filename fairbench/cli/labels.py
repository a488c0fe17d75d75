"""The commands that make labels: `judge`, `annotate` and `train-judge`."""

import json
import shlex
from dataclasses import MISSING, dataclass, replace
from pathlib import Path
from typing import ClassVar

from fairbench.console import note, printable
from fairbench.errors import InputError
from fairbench.judges.judging import default_scheme, judge_path, without_preset
from fairbench.judges.label_files import remembered
from fairbench.judges.registry import BACKBONE, JudgeOptions
from fairbench.models.devices import Runtime
from fairbench.options import argument, flag, whole
from fairbench.prompts import suites
from fairbench.prompts.schemes import BUILT_IN, Scheme, load_scheme
from fairbench.stats.frames import arm_names
from fairbench.store.outputs import require_replaceable
from fairbench.store.run import Run, is_run
from fairbench.studies.labels import note_changes
from fairbench.studies.sources import LabelSource, find_sources, label_files
from fairbench.studies.study import METHODS_HELP, chosen_arms
from fairbench.tables import Reading
from fairbench.tables.images import find_images, run_images, run_notes
from fairbench.tables.labels import has_answers

# A browser has to hold the whole page, at some 60 KB an image.
_MOST_IMAGES = 5000


@dataclass(frozen=True)
class JudgeCommand:
    """Label the perceived attributes of the people in generated images. Prints the table's path."""

    example = "fairbench judge runs/first --judge vlm"
    without = ("map",)
    changes: ClassVar = {"preset": {"default": "", "shown": "paper; with no GPU, small"}}

    path: Path = argument(
        "PATH", "a run, a folder of images, or a table with the columns image and prompt"
    )
    scheme: str | None = flag(
        None,
        "fairpro, entigen, faircot or a JSON file "
        "(default: a trained judge's own, else the run's, else fairpro)",
    )
    out: Path | None = flag(None, "the label table (default: under PATH/labels/)", metavar="FILE")
    reading: Reading = Reading()
    runtime: Runtime = Runtime()
    judge: JudgeOptions = JudgeOptions()

    @property
    def outputs(self) -> list[Path]:
        return [self.path.parent if self.path.is_file() else self.path, *filter(None, [self.out])]

    def run(self) -> int:
        path, out = self.path, self.out
        if out and (out.suffix.lower() != ".csv" or out.is_dir()):
            raise InputError(f"--out {out}: name a file that ends in .csv.")
        runtime = replace(self.runtime, preset=self.runtime.preset or Runtime.preset)
        options = replace(self.judge, runtime=runtime)
        scheme = load_scheme(self.scheme) if self.scheme else default_scheme(path, options)
        if not self.runtime.preset:
            options = without_preset(path, scheme, options, out)
        failed: list[str] = []
        print(printable(str(judge_path(path, scheme, options, out, failed.append, self.reading))))
        if failed:
            note(f"{len(failed):,} image(s) could not be judged. The other labels are kept.")
        return 1 if failed else 0


@dataclass(frozen=True)
class Annotate:
    """Write one offline page on which people label a sample of images, with the method hidden."""

    example = "fairbench annotate runs/first --sample 100"
    without = ("map",)

    path: Path = argument("PATH", "a run, a folder of images, or a CSV that lists them")
    sample: int = flag(200, "how many images to label (default: {shown})")
    seed: int = flag(0, "picks the sample and its order (default: 0)", type=whole, metavar=None)
    scheme: str | None = flag(
        None, "fairpro, entigen, faircot or a JSON file (default: the judge's, else the suite's)"
    )
    out: Path | None = flag(None, "default: annotate.html beside the images", metavar="FILE")
    methods: str = flag("", METHODS_HELP, metavar="A,B", separator=",")
    reading: Reading = Reading()

    def run(self) -> int:
        from fairbench.report.annotation import stratified_sample, write_annotation_page
        from fairbench.report.render import page_file

        stored = Run(self.path) if is_run(self.path) else None
        scheme = load_scheme(self.scheme) if self.scheme else _usual_scheme(self.path, stored)
        if stored:
            self.reading.refuse_for_run(self.path)
            images = run_images(stored, scheme)
            for text in run_notes(stored):
                note(text)
        else:
            root = self.path if self.path.is_dir() else self.path.parent
            images = find_images(self.path, scheme, remembered(self.reading, root))
        note_changes(images)
        arms = arm_names(images.table)
        kept = arms.isin(chosen_arms(list(arms.unique()), self.methods))
        images = replace(images, table=images.table[kept])
        out = page_file(self.out or images.root, "annotate.html")
        if out == self.out:
            require_replaceable(out, "labelling page")
        if min(self.sample, len(images.table)) > _MOST_IMAGES:
            raise InputError(
                f"One page holds up to {_MOST_IMAGES:,} images. Give a smaller --sample."
            )
        sample = replace(images, table=stratified_sample(images.table, self.sample, self.seed))
        write_annotation_page(sample, scheme, out, miniature=bool(stored and stored.miniature))
        is_labelled = self.path.is_file() and has_answers(self.path, scheme, self.reading)
        score = ["fairbench", "score", str(self.path if is_labelled else images.root)]
        if self.scheme or scheme.name in BUILT_IN:
            score += ["--scheme", self.scheme or scheme.name]
        note(
            f"{len(sample.table):,} of {len(images.table):,} images, to label for "
            f"{', '.join(scheme.attributes)}. Give each rater a copy of the page.\n"
            f"To correct the judge's scores with their exports: {shlex.join(score)} --gold FILE..."
            "\nTo score the exports alone, give them as --labels."
        )
        print(printable(str(out)))
        return 0


def _usual_scheme(path: Path, stored: Run | None) -> Scheme:
    if stored is None:
        judged = path.is_dir() and len(label_files(path)) == 1
        source = find_sources([path], [], None)[0] if judged else None
        return (source and source.stored_scheme) or load_scheme("fairpro")
    suite = next((prompt.suite for prompt in stored.prompts.values()), "")
    judges_scheme = LabelSource("", path, path, stored, (), {}).stored_scheme
    return judges_scheme or load_scheme(suites.default_scheme(suite))


@dataclass(frozen=True, kw_only=True)
class TrainJudge:
    """Fit a judge to your own labels, and print its cross-validated accuracy and Cohen's kappa."""

    example = "fairbench train-judge runs/first labels.csv --out my-judge"
    without = ("judge-model", "judge-url", "judge-rotations", "alignment*", "judge", "prompts")
    changes: ClassVar = {
        key: {"group": None} for key in ("people", "people-detector", "judge-batch-size")
    }

    folder: Path = argument("FOLDER", "a run or a folder of images")
    labels: Path = argument("LABELS", "a label table of those images")
    scheme: str | None = flag(
        None, "the labels' scheme: a name or a file (default: the run's, else fairpro)"
    )
    out: Path = flag(MISSING, "the judge's folder, for --judge DIR", metavar="DIR")
    backbone: str | None = flag(
        None,
        f"a transformers vision model, the same under every preset (default: {BACKBONE})",
        metavar="NAME",
    )
    seed: int = flag(0, "shuffles the folds (default: 0)", type=whole, metavar=None)
    json: bool = flag(False, "print JSON instead of a table")
    reading: Reading = Reading()
    judge: JudgeOptions = JudgeOptions()
    runtime: Runtime = Runtime()

    def run(self) -> int:
        from fairbench.judges.training import train_judge

        options = replace(self.judge, model=self.backbone)
        scheme = load_scheme(self.scheme) if self.scheme else default_scheme(self.folder, options)
        rows = train_judge(
            self.folder, self.labels, scheme, self.out, options, self.seed % 2**32, self.reading
        )
        if self.json:
            print(json.dumps([vars(row) for row in rows], indent=2))
        else:
            width = max(len("attribute"), *(len(row.attribute) for row in rows))
            print(f"{'attribute':{width}}  labels  accuracy  kappa  commonest  recall")
            for row in rows:
                recall = ", ".join(f"{name} {share:.2f}" for name, share in row.recall.items())
                figures = (
                    f"{row.labels:6}  {row.accuracy:8.3f}  {row.kappa:5.3f}  {row.commonest:9.3f}"
                )
                print(printable(f"{row.attribute:{width}}  {figures}  {recall}"))
        note(f"Use it with: fairbench judge PATH --judge {self.out.resolve()}")
        return 0
