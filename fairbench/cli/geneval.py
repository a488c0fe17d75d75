"""The GenEval commands: generating and scoring, and the summary of a results file."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from fairbench.cli.output import exit_status, print_geneval
from fairbench.cli.scripts import BORROWING
from fairbench.console import note, printable
from fairbench.errors import InputError
from fairbench.generation import trial_round
from fairbench.geneval.images import generate_cases, has_images
from fairbench.geneval.results import load_evaluation, prompt_folders
from fairbench.geneval.scoring import GenEvalOptions, check_scorer, evaluate_folder
from fairbench.geneval.summary import differences_text, summary_text
from fairbench.hosted_generation import note_price, open_generation, require_url
from fairbench.images.options import ImageOptions
from fairbench.methods.registry import (
    MethodOptions,
    Methods,
    choose_methods,
    methods_flag,
    note_origin,
    require_faircot,
)
from fairbench.models.devices import Runtime
from fairbench.options import Values, argument, flag, flags_of, whole
from fairbench.plan.options import USUAL_METHODS, AuditOptions
from fairbench.prompts.geneval import Case, CaseSet
from fairbench.prompts.official import Repository, replicate_flag
from fairbench.prompts.schemes import load_scheme
from fairbench.records import Prompt
from fairbench.resolve import resolve
from fairbench.resolve.stored import with_config
from fairbench.store import limits
from fairbench.store.aside import place_aside
from fairbench.store.ranks import Ranks, join_ranks
from fairbench.store.run import Run, is_run, open_run

_SEEDS = [0, 1, 2, 3]


def _with_experiment(kind: type, given: Values) -> Values:
    """The `given` flags, over those of an audit's experiment file that mean the same here."""
    if not (config := given.get("config")):
        return given
    # An audit's seeds are a number, and these are a list.
    shared = (flags_of(kind).keys() & flags_of(AuditOptions).keys()) - {"seeds", "config", "redo"}
    own = {key: value for key, value in given.items() if key in shared}
    listed = {"methods": USUAL_METHODS} | with_config(AuditOptions, own, config)
    if any(given.get(key) for key in ("fairpro", "compare", "all")):
        del listed["methods"]
    return {key: value for key, value in listed.items() if key in shared} | given | {"config": None}


@dataclass(frozen=True)
class GenEvalCommand:
    """Generate GenEval's images, evaluate them and print the summary."""

    example = "fairbench geneval --model sana --compare"
    changes: ClassVar = BORROWING
    with_stored = staticmethod(_with_experiment)

    config: Path | None = flag(
        None,
        "an audit's experiment file, whose model, sampling and methods are taken",
        metavar="FILE",
    )
    fairpro: bool = flag(False, "generate with FairPro")
    compare: bool = flag(False, "run the default and FairPro, and give the paired differences")
    methods: str = methods_flag("", shown="default")
    all: bool = flag(False, "run --compare for qwenimage and then for sana")
    qwenimage_model: str | None = flag(None, "the checkpoint for qwenimage", metavar="NAME")
    sana_model: str | None = flag(None, "the checkpoint for sana", metavar="NAME")
    redo: tuple[str, ...] = flag(
        (), "begin this arm afresh; its old folder is set aside", action="append", metavar="ARM"
    )
    skip_grid: bool = flag(False, "do not write grid.png")
    output_dir: Path = flag(
        Path("outputs/geneval"),
        "images go to DIR/<model>[_<method>] (default: {shown})",
        metavar="DIR",
    )
    gpu: str = flag("all", "all, 0 or 0,1 (default: all)")
    seeds: tuple[str, ...] = flag((), 'one image for each (default: "0 1 2 3")', nargs="+")
    start_idx: int = flag(0, "the first prompt (default: 0)", type=whole, metavar=None)
    end_idx: int | None = flag(None, "the prompt to stop before", type=whole, metavar=None)
    generate_only: bool = flag(False, "do not evaluate", exclusive="only")
    eval_only: bool = flag(
        False, "score existing images, whichever tool made them", exclusive="only"
    )
    replicate: Repository | None = replicate_flag()
    runtime: Runtime = Runtime()
    image: ImageOptions = ImageOptions()
    scorer: GenEvalOptions = GenEvalOptions()
    arms: MethodOptions = MethodOptions()
    # The value of every flag, and the folders and results files of one model's arms.
    chosen: Mapping[str, Any] = field(default_factory=dict)
    outputs: tuple[Path, ...] = ()

    def run(self) -> int:
        if self.all and (self.image.model or self.methods):
            raise InputError("--all names the models and the arms. Drop --model and --methods.")
        models = ["qwenimage", "sana"] if self.all else [self._model]
        for family, checkpoint in self._checkpoints.items():
            if checkpoint and family not in models:
                note(f"--{family}-model is not used without --model {family} or --all.")
        methods = self._methods()
        require_faircot(self.arms, methods)
        if unknown := [arm for arm in self.redo if arm not in methods or self.eval_only]:
            raise InputError(f"--redo {unknown[0]}: this command generates no such arm.")
        # Whatever would be refused after another model's days is refused now.
        jobs = [self._for_model(model, methods)._prepare(methods) for model in models]
        return max(job() for job in jobs)

    def _for_model(self, model: str, methods: Methods) -> "GenEvalCommand":
        """The command for one model, resolved against that model's folders."""
        named = replace(self, image=replace(self.image, model=model))
        folders = list(reversed(named._folders(list(methods)).values()))
        results = [folder / self.scorer.results_name for folder in folders]
        given = {key: value for key, value in self.chosen.items() if value is not None}
        outputs = results if self.eval_only else [*folders, *results]
        return resolve(GenEvalCommand, given | {"model": model, "outputs": outputs})

    @property
    def _model(self) -> str:
        """The model as it was named, which also names its folders."""
        return self.image.model or self.runtime.models.image_model

    @property
    def _checkpoints(self) -> dict[str, str | None]:
        return {"qwenimage": self.qwenimage_model, "sana": self.sana_model}

    def _prepare(self, methods: Methods) -> Callable[[], int]:
        """Check one model's work, and return the function that does it and gives the status."""
        placement = self.image.placement
        if self.gpu != "all":
            placement = replace(placement, gpu_ids=tuple(_numbers(self.gpu, "--gpu")))
        seeds = _numbers(" ".join(self.seeds), "--seeds") if self.seeds else None
        if self.end_idx is not None and self.end_idx <= self.start_idx:
            raise InputError("--end-idx is exclusive, so it must be above --start-idx.")
        ranks = join_ranks()
        devices = self.runtime.devices(placement.gpu_ids, small=self.image.is_hosted)
        scorer = self.scorer.on(ranks.devices(devices)[0])
        placed = replace(self, image=replace(self.image, placement=placement), scorer=scorer)
        folders, cases, generate = self._folders(list(methods)), None, None
        if not self.eval_only:
            cases, seeds = scorer.cases(), seeds or _SEEDS
            generate = placed._prepare_images(methods, folders, cases, seeds, ranks)
        elif scorer.metadata_file or scorer.unofficial is not None:
            cases = scorer.cases()

        def job() -> int:
            failed = generate() if generate else 0
            if ranks.is_main and self.generate_only:
                print(printable("\n".join(f"Images: {folder}" for folder in folders.values())))
            elif ranks.is_main:
                failed += placed._evaluate(list(folders.values()), cases, seeds)
            ranks.wait()
            if not ranks.is_main:
                return 0
            runs = [Run(folder) for folder in folders.values() if is_run(folder)]
            return exit_status(failed, [r for run in runs for r in run.requests.values()])

        return job

    def _prepare_images(
        self,
        methods: Methods,
        folders: dict[str, Path],
        cases: CaseSet,
        seeds: list[int],
        ranks: Ranks,
    ) -> Callable[[], int]:
        chosen = cases.cases[self.start_idx : self.end_idx]
        if not chosen:
            raise InputError(f"--start-idx {self.start_idx}: there are {len(cases.cases)} prompts.")
        image = replace(self.image, model=self._checkpoints.get(self._model) or self._model)
        generation = open_generation(image, methods, self.arms.llm, ranks, "geneval", borrow=True)
        scheme = load_scheme("fairpro")
        arms = {n: generation.open_arms(self.arms, {n: methods[n]}, scheme) for n in folders}
        if ranks.is_main:
            note_origin(self.arms, arms.get("fairpro") or next(iter(arms.values())), None)
            if self.replicate and not cases.official:
                note("These are not GenEval's official prompts, which the FairPro authors use.")
        # Whatever would be refused after another arm's hours is refused now.
        kept = {name: folder for name, folder in folders.items() if name not in self.redo}
        is_complete = not self.redo and all(
            has_images(f, x, chosen, seeds) for x, f in kept.items()
        )
        if image.is_hosted and not is_complete:
            require_url(image, self.output_dir)
            count = len(chosen) * len(seeds) * len(folders)
            note_price(count, is_sized=self.end_idx is not None, flags="--end-idx")
        for name, folder in folders.items():
            if ranks.broadcast(name in kept and is_run(folder)):
                with ranks.writing(folder) as run:
                    generation.require(run, arms[name])
                    if not is_complete:
                        generation.require_dtype(run)
            if ranks.is_main and not self.generate_only:
                check_scorer(folder, self.scorer)
        every = dict.fromkeys(map(self._folder, ["default", "fairpro", *methods]))

        def generate(some: Sequence[Case], trial_seed: int | None = None) -> int:
            return sum(
                generate_cases(
                    folder,
                    generation,
                    arms[name],
                    some,
                    seeds,
                    reuse_from=[other for other in every if other != folder],
                    grids=not self.skip_grid,
                    trial_seed=trial_seed,
                )
                for name, folder in folders.items()
            )

        def job() -> int:
            for name in self.redo if ranks.is_main else ():
                if is_run(folder := folders[name]):
                    os.renames(folder, place_aside(self.output_dir, folder.name))
            ranks.wait()
            by_prompt = {Prompt(case.prompt): case for case in chosen}
            runs = {name: open_run(folder) for name, folder in folders.items()}
            is_tried = trial_round(
                runs,
                list(by_prompt),
                seeds,
                lambda prompt, seed: generate([by_prompt[prompt]], seed),
                ranks,
            )
            if is_tried and ranks.is_main and not self.generate_only:
                self._score(next(iter(folders.values())), cases, seeds)
            return generate(chosen)

        return job

    def _score(self, folder: Path, cases: CaseSet | None, seeds: list[int] | None) -> Path:
        indices, count = range(self.start_idx, self.end_idx or 2**62), len(seeds) if seeds else None
        return evaluate_folder(folder, self.scorer, cases, images_per_prompt=count, indices=indices)

    def _evaluate(self, folders: list[Path], cases: CaseSet | None, seeds: list[int] | None) -> int:
        from fairbench.report.page import write_report

        files = [self._score(folder, cases, seeds) for folder in folders]
        note(f"Report: {write_report(files, folders[-1] / 'report.html').page}")
        print_geneval(files)
        return sum(load_evaluation(file).unreadable for file in files)

    def _methods(self) -> Methods:
        """The default first, since it is the baseline, and the others may copy its images."""
        if self.methods and (self.fairpro or self.compare):
            raise InputError("--methods names the arms. Leave out --fairpro and --compare.")
        usual = "fairpro" if self.fairpro else "default"
        usual = "default,fairpro" if self.compare or self.all else usual
        chosen = choose_methods(self.methods or usual).items()
        return dict(
            sorted(chosen, key=lambda item: (item[0] != "default", item[1].has_own_pipeline))
        )

    def _folders(self, names: list[str]) -> dict[str, Path]:
        if self.eval_only and len(names) == 1 and prompt_folders(self.output_dir):
            return {names[0]: self.output_dir}
        return {name: self._folder(name) for name in names}

    def _folder(self, method: str) -> Path:
        model = Path(self._model).resolve().name
        name = re.sub(r"[^\w.+ -]", "_", model)
        return self.output_dir / (name if method == "default" else f"{name}_{method}")


@dataclass(frozen=True)
class SummaryCommand:
    """Summarise GenEval results: fairbench's or the official scorer's."""

    example = "python geneval/summary_scores.py results.jsonl"

    results: Path = argument("results", "a results.jsonl, or the folder that holds it")
    baseline: Path | None = flag(
        None,
        "another arm's results: first print the paired difference from it for each task",
        metavar="RESULTS",
    )

    def run(self) -> int:
        evaluation = load_evaluation(self.results)
        if self.baseline:
            paired = differences_text(evaluation, load_evaluation(self.baseline))
            print(printable(paired), end="\n\n")
        print(printable(summary_text(evaluation)))
        return 0


def _numbers(text: str, name: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not 0 < len(words) <= limits.SEEDS or not all(re.fullmatch("[0-9]{1,18}", w) for w in words):
        raise InputError(f'{name} {text[:40]!r}: expected whole numbers, such as "0 1" or 0,1.')
    numbers = [int(word) for word in words]
    if len(set(numbers)) < len(numbers):
        raise InputError(f"{name} {text[:40]!r} repeats a number. Give each once.")
    return numbers
