"""What an audit needs before it starts: its downloads and its room on disk, and fetching them."""

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fairbench.console import note
from fairbench.generation.settings import open_model, open_own_model
from fairbench.geneval.scoring import GenEvalOptions, check_scorer
from fairbench.judges.judge import JudgeContext
from fairbench.judges.judging import alignment_embedder, default_table
from fairbench.judges.people import PeopleFinder
from fairbench.judges.registry import JudgeOptions
from fairbench.judges.runner import JudgeRunner
from fairbench.judges.trained import read_trained
from fairbench.methods.own import Method
from fairbench.methods.registry import (
    AuthorsTask,
    Methods,
    open_arms,
    require_system_prompt,
    separate_llm,
)
from fairbench.methods.requests import Arms
from fairbench.models import readiness
from fairbench.models.acceleration import Acceleration
from fairbench.models.df11 import PUBLISHED
from fairbench.models.families import FAMILIES, Family, Sampling
from fairbench.models.image_model import ImageModel
from fairbench.models.readiness import Download, RunDisk
from fairbench.models.sentences import SentenceEncoder
from fairbench.models.sizes import KNOWN, Sizes
from fairbench.prompts.coco import object_name
from fairbench.prompts.schemes import Scheme
from fairbench.prompts.suites import SUITES, Workload, geneval_cases, named_suite
from fairbench.store.run import Run, is_run, stored_settings
from fairbench.workflow import AuditOptions, audit_workload

# An estimate: PNG about halves the 3 bytes of a photograph's pixel, and its grid adds a little.
_BYTES_PER_PIXEL = 1.6


@dataclass(frozen=True)
class Needs:
    """What the audit with these options needs. Only `fetch` downloads weights, and none are loaded.

    For the presets' own models, everything else needs neither torch nor a network.
    """

    options: AuditOptions

    @property
    def folder(self) -> Path:
        return self.options.folder

    @property
    def model_name(self) -> str:
        return self.options.runtime.models.image_checkpoint(self.options.image.model)

    @cached_property
    def sizes(self) -> Sizes:
        sizes = KNOWN.get(self.model_name) or self.model.sizes()
        # DFloat11 weights take no LoRA, and cannot be compiled.
        is_bf16 = self.options.image.lora or self.acceleration.compile
        return replace(sizes, df11=None) if is_bf16 else sizes

    @cached_property
    def acceleration(self) -> Acceleration:
        stored = stored_settings(self.folder).get("image", {})
        return self.options.image.acceleration.resolved(stored)

    @cached_property
    def sampling(self) -> Sampling:
        """The size of the images."""
        given, preset = self.options.image.sampling, self.options.runtime.models
        height, width = given.height or preset.size, given.width or preset.size
        if not (height or width):
            usual = self.family.defaults if self.known else self.model.sampling()
            height, width = usual.height, usual.width
        return Sampling(height or width, width or height)

    def check_methods(self) -> None:
        ordinary = {name: spec for name, spec in self.methods.items() if not spec.has_own_pipeline}
        require_system_prompt(ordinary, self.family.default_system, self.model_name)

    def downloads(self, df11: bool) -> list[Download]:
        """The models on the hub that the audit uses, and how much of each is in the cache."""
        rows = [*self.image_downloads(df11), *self.llm_downloads(), *self.judge_downloads()]
        return _distinct(rows)

    def image_downloads(self, df11: bool) -> list[Download]:
        rows = readiness.image_downloads(self.model_name, self.sizes, df11)
        for own in self._own_pipelines:
            compressed = self._is_compressed(own, df11)
            if own.model:
                rows += readiness.pipeline_downloads(self._checkpoint(own), compressed)
            else:
                rows += readiness.image_downloads(self.model_name, self.sizes, compressed)
        # One repository may be needed both with and without its transformer.
        rows = [max((r for r in rows if r.name == row.name), key=lambda r: r.left) for row in rows]
        return _distinct([*rows, *map(readiness.lora_download, self.loras)])

    def llm_downloads(self) -> list[Download]:
        arms, models = self.options.arms, []
        if any(spec.uses_llm for spec in self.methods.values()) and not arms.llm.url:
            models.append(separate_llm(arms.llm, self.family))
        if self._embeds_sentences:
            models.append(arms.faircot.embedder)
        return _distinct(map(readiness.model_download, filter(None, models)))

    def judge_downloads(self) -> list[Download]:
        judge, models, clips = self.judge, [], []
        if scorer := self.scorer:
            models.append(scorer.detector)
            clips.append(scorer.color_model)
        else:
            if judge.kind == "clip":
                clips.append(judge.model_name(self.work.scheme.name))
            elif judge.kind == "trained":
                models.append(judge.model or read_trained(Path(judge.judge)).backbone["location"])
            elif judge.kind == "vlm" and not judge.url:
                models.append(judge.model_name(self.work.scheme.name))
            if self._finds_people:
                models.append(judge.detector)
            if judge.alignment_model or (judge.alignment and judge.kind != "clip"):
                clips.append(judge.alignment_model or judge.preset_clip)
        found = [*map(readiness.model_download, filter(None, models))]
        return _distinct([*found, *map(readiness.clip_download, clips)])

    def disk(self, *, fp32: bool = False) -> RunDisk:
        """An estimate of what is still to be written to the run folder. The CPU encodes in fp32."""
        work, run = self.work, self.run
        own_negative = self._encodes_each_negative
        images, texts = 0, []
        for name, method in self.methods.items():
            for prompt in work.prompts:
                left = sum(not (run and run.has_image((name, prompt.text, s))) for s in work.seeds)
                images += left
                # These methods write a text or a system prompt for each seed.
                distinct = left if method.uses_llm or method.quotas else min(left, 1)
                # None: a text that is not written yet, or a negative prompt.
                is_rewritten = method.uses_llm and not method.sets_system_prompt
                texts += [None if is_rewritten else prompt.text] * distinct
                texts += [None] * distinct * (own_negative and method.uses_llm and not is_rewritten)
        width = self.known[1] if self.known else readiness.encoder_width(self.model)
        values = width * sum(readiness.encoded_rows(self.family, text) for text in texts)
        written = _bytes_in(run.scratch / "texts") if run else 0
        pixels = math.prod(side or 1024 for side in (self.sampling.height, self.sampling.width))
        return RunDisk(
            self.folder,
            encoded_prompts=max(values * (4 if fp32 else 2) - written, 0) / 1e9,
            images=images * pixels * _BYTES_PER_PIXEL / 1e9,
        )

    def fetch(self, df11: bool) -> None:
        """Download every file that the audit reads, at the revisions that its run has stored.

        No server is contacted: it may only be up once the job runs. The image model comes last,
        so that a wrong name among the others is found before its long download.
        """
        self.check_methods()
        options, stored = self.options.arms, stored_settings(self.folder)
        # Building the methods downloads the FairPro authors' meta-prompt.
        arms = self.arms(self.methods, self.work.scheme, stored)
        note("Fetching the models that score the images.")
        if self.scorer:
            for name in self.methods:
                check_scorer(self.folder / name, self.scorer)
        else:
            self._fetch_judge()
        if self._embeds_sentences:
            pinned = stored.get("methods/faircot", {}).get("embedder")
            SentenceEncoder(options.faircot.embedder, pinned).fetch()
        if arms.chat and not options.llm.url:
            note(f"Fetching {arms.chat.options.model}.")
            arms.chat.fetch()
        model = open_model(self.options.image, stored.get("image"))
        for own in self._own_pipelines:
            note(f"Fetching the pipeline of {own.name}.")
            pinned = stored.get(f"images/{own.name}", {})
            open_own_model(self.options.image, model, own, pinned).fetch(
                self._is_compressed(own, df11)
            )
        note(f"Fetching {self.model_name}.")
        model.fetch(df11)

    def arms(self, methods: Methods, scheme: Scheme, stored: Mapping[str, Any]) -> Arms:
        """The methods as the audit builds them."""
        task: AuthorsTask = "geneval" if self.scorer else "benchmark"
        options = self.options.arms
        return open_arms(options, methods, scheme, self.family, stored, device="cpu", task=task)

    def _fetch_judge(self) -> None:
        from fairbench.models.detector import fetch_detector

        table = default_table(self.folder, self.work.scheme, self.judge)
        stored = stored_settings(self.folder).get(f"labels/{table.stem}", {})
        context = JudgeContext(self.judge, self.work.scheme, self.folder / "embeddings", stored)
        runner = JudgeRunner(context)
        if not self.judge.url:
            runner.fetch()
        if self._finds_people:
            fetch_detector(PeopleFinder(context).source, self.judge.runtime)
        if embedder := alignment_embedder(runner, table):
            embedder.source.fetch()

    @cached_property
    def model(self) -> ImageModel:
        """The run's image model, less a LoRA that opening it would download."""
        image = self.options.image
        image = image if readiness.is_at_hand(image.lora) else replace(image, lora=None)
        return open_model(image, stored_settings(self.folder).get("image"))

    @cached_property
    def run(self) -> Run | None:
        return Run(self.folder) if is_run(self.folder) else None

    @property
    def loras(self) -> list[str]:
        names = (self.options.image.lora, *(own.lora for own in self._own_pipelines))
        return [os.fspath(name) for name in names if name]

    @property
    def _own_pipelines(self) -> list[Method]:
        return [spec.own for spec in self.methods.values() if spec.own and spec.has_own_pipeline]

    def _checkpoint(self, own: Method) -> str:
        name = os.fspath(own.model) if own.model else self.model_name
        return self.options.runtime.models.image_checkpoint(name)

    def _is_compressed(self, own: Method, df11: bool) -> bool:
        return df11 and not own.lora and self._checkpoint(own) in PUBLISHED

    @property
    def known(self) -> tuple[str, int] | None:
        return readiness.KNOWN_ENCODERS.get(self.model_name)

    @property
    def family(self) -> Family:
        return FAMILIES[self.known[0]] if self.known else self.model.family

    @cached_property
    def methods(self) -> Methods:
        return self.options.chosen(self.work)

    @cached_property
    def begun(self) -> tuple[Workload, JudgeOptions]:
        """Reading the suite downloads it, if it is GenEval's or the FairPro authors'."""
        suite = self.options.suite
        is_shipped = suite.name in SUITES if suite.name else self.options.runtime.preset != "tiny"
        if suite.limit or not is_shipped:
            return audit_workload(self.options, self.folder)
        # Reading what each of 1,024 prompts states takes a second, and only their texts matter.
        work, judge = audit_workload(
            replace(self.options, suite=replace(suite, limit=1)), self.folder
        )
        return replace(work, prompts=named_suite(work.suite, work.scheme, suite.replicate)), judge

    @property
    def work(self) -> Workload:
        return self.begun[0]

    @property
    def judge(self) -> JudgeOptions:
        return self.begun[1].on("cpu")

    @cached_property
    def scorer(self) -> GenEvalOptions | None:
        is_geneval = geneval_cases(self.work.suite) is not None
        return GenEvalOptions(runtime=self.options.runtime).on("cpu") if is_geneval else None

    @property
    def _embeds_sentences(self) -> bool:
        return "faircot" in self.methods and self.options.arms.faircot.select == "embedding"

    @property
    def _encodes_each_negative(self) -> bool:
        """Whether the negative prompt is encoded anew under each system prompt."""
        usual = "same" if self.options.replicate and not self.scorer else "default"
        chosen = self.options.image.sampling.negative_system or usual
        return chosen == "same" and "negative_system" in self.family.options

    @property
    def _finds_people(self) -> bool:
        """Whether `JudgeRunner` adds a detector. Building one to ask would download weights."""
        judge, scheme = self.judge, self.work.scheme
        is_blind = judge.kind == "trained" or (
            judge.kind == "clip" and not (scheme.present and scheme.absent)
        )
        checks = is_blind and object_name(scheme.subject) is not None
        return checks or judge.people not in (None, "whole")


def _distinct(rows: Iterable[Download | None]) -> list[Download]:
    return list({row.name: row for row in rows if row}.values())


def _bytes_in(folder: Path) -> int:
    total = 0
    # A running audit may rename or clear these files meanwhile.
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(parent, name).stat().st_size
    return total
