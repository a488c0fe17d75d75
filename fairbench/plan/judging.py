"""The last stage of an audit: a judge's labels or, for a GenEval suite, GenEval's verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from fairbench.errors import server_not_named
from fairbench.geneval.results import RESULTS_NAME, Store, load_evaluation
from fairbench.geneval.scoring import GenEvalOptions, check_scorer, evaluate_run
from fairbench.judges.judge import JudgeContext
from fairbench.judges.judging import check_judge, default_table, fetch_judge, judge_run
from fairbench.judges.label_files import LabelJournal
from fairbench.judges.registry import JUDGES, JudgeOptions
from fairbench.judges.runner import JudgeRunner
from fairbench.judges.trained import read_trained
from fairbench.prompts.coco import object_name
from fairbench.prompts.geneval import CaseSet, identity
from fairbench.prompts.schemes import Scheme
from fairbench.store.run import AUDIT, Run
from fairbench.tables import Reading
from fairbench.tables.labels import read_votes


class Judged(NamedTuple):
    """The label table or each arm's results file, and how many images could not be judged."""

    tables: list[Path]
    failed: int


class Models(NamedTuple):
    """The names of a stage's transformers models, and of its CLIPs."""

    others: Sequence[str | None]
    clips: Sequence[str]


@dataclass(frozen=True)
class LabelJudging:
    """Labelling perceived attributes. `finished` is the table of a server that is not named."""

    options: JudgeOptions
    scheme: Scheme
    finished: Path | None = None

    @classmethod
    def planned(
        cls, options: JudgeOptions, scheme: Scheme, run: Run, *, is_generated: bool
    ) -> "LabelJudging":
        """Refuses a judge on a server that has work left and is not named."""
        table = default_table(run.folder, scheme, options)
        section = f"labels/{table.stem}"
        # A table has no settings until judging begins.
        is_awaited = run.requests and run.facts.get(AUDIT, {}).get("served") == table.name
        if options.url or not run.settings.get(section, {}).get("served", is_awaited):
            return cls(options, scheme)
        labelled = set(read_votes([table], scheme, Reading())[0].image if table.exists() else ())
        is_labelled = labelled >= {sample.image for sample in run.samples.values()}
        if run.facts.get(section, {}).get("failed_images") or not (is_labelled and is_generated):
            raise server_not_named(run.folder, "judge", "--judge-url")
        return cls(options, scheme, table)

    @property
    def attributes(self) -> list[str]:
        """Those that the judge labels."""
        kind, attributes = self.options.kind, self.scheme.attributes.values()
        if kind == "trained":
            return list(read_trained(Path(self.options.judge)).heads)
        if kind in ("clip", "vlm"):  # Building these may download them.
            return [a.name for a in attributes if kind == "vlm" or a.pooling != "none"]
        return list(JUDGES[kind](JudgeContext(self.options, self.scheme, Path())).attributes)

    def on(self, device: str) -> "LabelJudging":
        return replace(self, options=self.options.on(device))

    def table(self, run: Run) -> Path:
        return default_table(run.folder, self.scheme, self.options)

    def models(self) -> Models:
        """Found by name alone, since building the judge may download it."""
        options, scheme = self.options, self.scheme
        kind, name = options.kind, options.model_name(scheme.name)
        others, clips = [name] if kind == "vlm" and not options.url else [], []
        if kind == "trained":
            others.append(options.model or read_trained(Path(options.judge)).backbone["location"])
        if kind == "clip":
            clips.append(name)
        is_blind = kind == "trained" or (kind == "clip" and not (scheme.present and scheme.absent))
        if (is_blind and object_name(scheme.subject)) or options.people not in (None, "whole"):
            others.append(options.detector)
        if options.alignment_model or (options.alignment and kind != "clip"):
            clips.append(options.alignment_model or options.runtime.models.clip)
        return Models(others, clips)

    def fetch(self, run: Run) -> None:
        """Download the models, and contact no server."""
        runner = JudgeRunner(JudgeContext(self.options, self.scheme, run.folder / "embeddings"))
        fetch_judge(runner, contact_server=False)

    def require(self, run: Run) -> None:
        """Download the judge, and refuse one that differs from its table's."""
        if not self.finished:
            check_judge(run, self.scheme, self.options)

    def left(self, run: Run) -> int:
        """The stored images with no label. Each content is labelled once."""
        there = (sample for key, sample in run.samples.items() if run.has_image(key))
        contents = {sample.sha256 for sample in there if not sample.blank}
        return len(contents - LabelJournal(self.table(run)).by_content.keys())

    def __call__(self, run: Run) -> Judged:
        failed: list[str] = []
        table = self.finished or judge_run(run, self.scheme, self.options, failed.append)
        run.record(AUDIT, run.facts.get(AUDIT, {}) | {"labels": table.name})
        return Judged([table], len(failed))


@dataclass(frozen=True)
class GenEvalJudging:
    """Checking each arm's images against what their prompts ask for."""

    options: GenEvalOptions
    cases: CaseSet
    arms: Sequence[str]
    baseline: str

    def on(self, device: str) -> "GenEvalJudging":
        return replace(self, options=self.options.on(device))

    def models(self) -> Models:
        options = self.options.on("cpu")
        return Models([options.detector], [options.color_model])

    def require(self, run: Run) -> None:
        for arm in self.arms:
            check_scorer(run.folder / arm, self.options)

    fetch = require

    def left(self, run: Run) -> int:
        """The stored images with no verdict. Each file is scored."""
        known = {case.prompt: identity(case.metadata) for case in self.cases.cases}
        stores = {arm: Store(run.folder / arm / RESULTS_NAME) for arm in run.methods}
        return sum(
            not stores[arm].get(sample.image.partition("/")[2], sample.sha256, known[text])
            for (arm, text, _), sample in run.samples.items()
            if text in known and run.has_image(sample.request.key)
        )

    def __call__(self, run: Run) -> Judged:
        tables = evaluate_run(run, self.cases, self.options, self.baseline)
        return Judged(tables, sum(load_evaluation(table).unreadable for table in tables))


Judging = LabelJudging | GenEvalJudging
