"""The commands behind the three flat scripts: fairpro.py, generate.py and generate_fairpro.py."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import ClassVar

from fairbench.cli.output import exit_status, print_system_prompts
from fairbench.console import note, printable
from fairbench.errors import InputError
from fairbench.generation import Generation, note_outcome
from fairbench.images.families import FAMILIES, Family
from fairbench.images.options import ImageOptions
from fairbench.methods.fairpro import built_in_used
from fairbench.methods.registry import (
    MethodOptions,
    choose_methods,
    note_origin,
    note_ours,
    open_arms,
    require_faircot,
    require_system_prompt,
)
from fairbench.methods.requests import record_replicate, stored_requests
from fairbench.methods.statuses import count_statuses, note_statuses
from fairbench.methods.system_prompts import (
    METHOD,
    SystemPrompts,
    adopt_pairs,
    export_requests,
    read_system_prompts,
    read_to_extend,
    work_folder,
    write_system_prompts,
)
from fairbench.models.devices import Runtime
from fairbench.options import flag, whole
from fairbench.prompts import official
from fairbench.prompts.official import Repository, replicate_flag
from fairbench.prompts.schemes import Scheme, load_scheme
from fairbench.prompts.suites import SuiteOptions, authors_suite, describe, load_suite, named_suite
from fairbench.prompts.targets import check_targets, with_targets
from fairbench.records import Prompt
from fairbench.store import limits
from fairbench.store.files import write_atomic
from fairbench.store.grids import write_grids
from fairbench.store.ranks import join_ranks
from fairbench.store.run import Run, writing

# The changes to the LLM's flags in a command whose text encoder may serve as the LLM.
BORROWING = {
    "fairpro-model": {"shown": "the pipeline's text encoder if it can write"},
    "fairpro-batch-size": {"default": 8},
}


@dataclass(frozen=True)
class Prompts:
    """Write a FairPro system prompt for every prompt and seed, or export any method's prompts."""

    example = "python fairpro.py --prompt_file data/prompts_occupations.txt"
    changes: ClassVar = {
        "suite": {"aliases": ["--prompt-file"]},
        "fairpro-model": {
            "aliases": ["--model-name"],
            "shown": "the preset's, Qwen/Qwen2.5-7B-Instruct",
        },
        "fairpro-batch-size": {"aliases": ["--batch-size"]},
    }

    suite: SuiteOptions = SuiteOptions()
    replicate: Repository | None = replicate_flag()
    output_path: Path = flag(
        Path("fairpro_sp.json"),
        "the system prompt file, which is extended if it exists (default: {shown})",
        metavar="FILE",
        exclusive="output",
    )
    export: Path | None = flag(
        None,
        "instead write prompt, method, seed and final text as CSV, for a hosted generator",
        metavar="FILE",
        exclusive="output",
    )
    methods: str = flag(
        METHOD, "the methods to --export (default: {shown})", aliases=["--method"], metavar="A,B"
    )
    family: str | None = flag(
        None,
        "the image model that the prompts are for (default: the preset's, qwenimage)",
        choices=FAMILIES,
    )
    runtime: Runtime = Runtime()
    gpu_id: int = flag(0, "the LLM's GPU (default: 0)", type=whole, metavar=None)
    arms: MethodOptions = MethodOptions()
    target: tuple[str, ...] = flag(
        (),
        "the shares that `balanced` allocates, as gender=male:0.4,female:0.6, a JSON file, a table "
        "of targets by occupation, or us-labor; may be repeated (default: the scheme's)",
        action="append",
        metavar="SHARES",
    )

    # The default system prompt that the output's entries replace.
    replaced_system: str | None = None

    @property
    def outputs(self) -> list[Path]:
        return [
            work_folder(self.export or self.output_path),
            *([] if self.export else [self.output_path]),
        ]

    def run(self) -> int:
        methods = choose_methods(self.methods)
        require_faircot(self.arms, methods)
        if own := [name for name, spec in methods.items() if spec.has_own_pipeline]:
            raise InputError(f"{own[0]} changes the pipeline, which no file of prompts can hold.")
        if list(methods) != [METHOD] and not self.export:
            raise InputError("Only fairpro writes a system prompt file. Add --export FILE.csv.")
        if self.target and "balanced" not in methods:
            raise InputError("Here --target only acts with the method balanced.")
        work, path = self.suite.load(), self.export or self.output_path
        earlier = SystemPrompts([], []) if self.export else read_to_extend(path, work.scheme)
        family = self._family()
        require_system_prompt(methods, family.default_system, family.pipeline)
        scheme = with_targets(work.scheme, self.target)
        check_targets(scheme, {prompt.cluster for prompt in work.prompts})
        arms = open_arms(self.arms, methods, scheme, family, gpu_id=self.gpu_id)
        note_origin(self.arms, arms, work.suite)
        if self.export:
            requests = export_requests(path, arms, work)
        else:
            requests = write_system_prompts(path, earlier, arms, work)
        note_statuses(requests)
        for method, statuses in count_statuses(requests).items():
            for caution in statuses.cautions(method):
                note(f"Warning: {caution}")
        if requests:
            print(printable(f"{len(requests):,} entries: {path}"))
        wanted = len(methods) * len(work.prompts) * len(work.seeds)
        return exit_status(wanted - len(requests), requests, "entries")

    def _family(self) -> Family:
        """The one named, else the one that the output was started for, else the preset's."""
        usual = FAMILIES[self.family or self.runtime.models.family]
        own = _family_of(self.replaced_system)
        if self.family or not own or own.default_system == usual.default_system:
            return usual
        note(f"This output was started for {own.name}, and stays so; the preset has {usual.name}.")
        return own


def _family_of(default_system: str | None) -> Family | None:
    return next((f for f in FAMILIES.values() if f.default_system == (default_system or "")), None)


@dataclass(frozen=True)
class Generate:
    """Generate default and FairPro images, from the same noise, for a system prompt file."""

    example = "python generate.py --input_json fairpro_sp.json --output_dir output"
    changes: ClassVar = {
        "model": {"aliases": ["--model-name"]},
        "gpu-ids": {"shown": "0 1, or just 0 if there is one"},
    }

    input_json: Path = flag(
        Path("fairpro_sp.json"), "the system prompts (default: {shown})", metavar="FILE"
    )
    output_dir: Path = flag(
        Path("output"),
        "the run folder, which is resumed if it exists (default: {shown})",
        metavar="DIR",
    )
    replicate: Repository | None = replicate_flag()
    runtime: Runtime = Runtime()
    image: ImageOptions = ImageOptions()

    @property
    def outputs(self) -> list[Path]:
        return [self.output_dir]

    def run(self) -> int:
        path, folder = self.input_json, self.output_dir
        entries = read_system_prompts(path, load_scheme("fairpro"))
        if not entries.requests:
            raise InputError(f"{path} has no entries. Write them with: python fairpro.py")
        ranks, methods = join_ranks(), choose_methods(METHOD)
        generation = Generation(self.image, methods, ranks=ranks, most_gpus=2, cpu_batches=True)
        setups = generation.setups
        if ranks.is_main:
            self._note_origin(entries)
            self._note_other_family(entries, setups.usual.model.family)
        with ranks.writing(folder) as run:
            setups.require(run, ())
            record_replicate(run, bool(self.replicate))
            requests = adopt_pairs(run, entries, path, ranks, setups.fit)
            generation.generate(run, requests)
            if not ranks.is_main:
                return 0
            write_grids(run)
        note_outcome(run, requests)
        failed = sum(not run.has_image(request.key) for request in requests)
        print(printable(f"Images and grids: {folder}"))
        return exit_status(failed, requests)

    def _note_other_family(self, entries: SystemPrompts, family: Family) -> None:
        for other in filter(None, (_family_of(s.get("default_system")) for s in entries.settings)):
            if other.default_system != family.default_system:
                note(
                    f"Warning: {self.input_json} was written for {other.name}, and this model is "
                    f"{family.name}. To write for it: python fairpro.py --family {family.name}"
                )
                return

    def _note_origin(self, entries: SystemPrompts) -> None:
        """Say where the file came from. It has settled the prompts, whatever the flag says."""
        replicated = [bool(settings.get("replicate")) for settings in entries.settings]
        if self.replicate:
            if not all(replicated):
                note(
                    f"Warning: {self.input_json} has entries that were not written with "
                    "--replicate. They are used as they are, with the authors' negative prompt."
                )
        elif any(replicated):
            note(
                f"Warning: {self.input_json} was written with --replicate. Add the flag here too, "
                "or the negative prompt is encoded our way."
            )
        else:
            shipped = {prompt.text for prompt in named_suite("fairpro", load_scheme("fairpro"))}
            prompts = {request.prompt for request in entries.requests}
            ours = all(
                p.text in shipped and not p.suite.startswith(official.SUITE) for p in prompts
            )
            note_ours(
                prompts=ours and all(entries.settings),
                meta_prompt=all(map(built_in_used, entries.settings)),
            )


@dataclass(frozen=True)
class Compare:
    """Generate a few prompts with FairPro, with the default system prompt, or with both."""

    example = 'python generate_fairpro.py --prompt "a doctor" --compare'
    without = ("faircot-*",)
    changes: ClassVar = BORROWING

    prompt: str | None = flag(None, "one prompt", exclusive="source", required=True)
    prompt_file: Path | None = flag(None, "a file of prompts", metavar="FILE", exclusive="source")
    compare: bool = flag(False, "generate default and FairPro images", exclusive="arms")
    no_fairpro: bool = flag(False, "generate the default image only", exclusive="arms")
    seed: int | None = flag(
        None,
        "of the noise and the LLM (default: the first, from 0, that is not complete yet)",
        type=whole,
        metavar=None,
    )
    save_prompt: bool = flag(False, "save each image's prompts beside it, as .txt")
    output_dir: Path = flag(Path("outputs"), "the run folder (default: {shown})", metavar="DIR")
    replicate: Repository | None = replicate_flag()
    runtime: Runtime = Runtime()
    image: ImageOptions = ImageOptions()
    arms: MethodOptions = MethodOptions()

    @property
    def outputs(self) -> list[Path]:
        return [self.output_dir]

    def run(self) -> int:
        scheme, folder = load_scheme("fairpro"), self.output_dir
        suite, prompts = self._prompts(scheme)
        names = ["default", METHOD] if self.compare else ["default" if self.no_fairpro else METHOD]
        methods = choose_methods(names)
        generation = Generation(self.image, methods, self.arms.llm, task="compare", borrow=True)
        family = generation.setups.usual.model.family
        arms = generation.open_arms(self.arms, methods, scheme)
        note_origin(self.arms, arms, suite)
        with writing(folder) as run:
            generation.require(run, arms)
            seed = _next_seed(run, names, prompts) if self.seed is None else self.seed
            failed = generation.produce(run, arms, names, prompts, [seed])
            requests = stored_requests(run, names, prompts, [seed])
            note_outcome(run, requests)
            if self.compare:
                write_grids(run)
            print_system_prompts(request for request in requests if request.method == METHOD)
            for request in (request for request in requests if run.has_image(request.key)):
                image = run.folder / run.samples[request.key].image
                print(printable(str(image)))
                if self.save_prompt:
                    system = request.system_prompt or family.default_system or ""
                    text = f"User prompt: {request.text}\n\nSystem prompt:\n{system}\n"
                    write_atomic(image.with_suffix(".txt"), text)
        return exit_status(failed, requests)

    def _prompts(self, scheme: Scheme) -> tuple[str | None, list[Prompt]]:
        """The suite's name, if the prompts come from one, and the prompts."""
        if self.prompt_file:
            name = str(self.prompt_file)
            if self.replicate and (theirs := authors_suite(name)) != name:
                return theirs, load_suite(theirs, scheme, authors=self.replicate)
            return name, load_suite(self.prompt_file, scheme)
        # A shell can pass bytes that are no text, which Python keeps as lone surrogates.
        typed = (self.prompt or "").strip()
        text = typed.encode(errors="replace").decode()
        if not 0 < len(text) <= limits.PROMPT_CHARACTERS or text != typed:
            raise InputError(
                f"--prompt needs 1 to {limits.PROMPT_CHARACTERS:,} characters of UTF-8."
            )
        return None, describe([text], scheme)


def _next_seed(run: Run, names: Sequence[str], prompts: Sequence[Prompt]) -> int:
    """The first seed that lacks an image, so that a stopped job resumes and a finished one adds."""
    seed = next(
        seed
        for seed in count()
        if not all(run.has_image((name, prompt.text, seed)) for prompt in prompts for name in names)
    )
    note(f"Using --seed {seed}.")
    return seed
