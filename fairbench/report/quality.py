"""Each arm's bias and quality, as the report's plot and the paper's table set them side by side."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fairbench.geneval.results import Evaluation
from fairbench.geneval.summary import NotComparable, differences, summarise
from fairbench.records import Estimate
from fairbench.stats.costs import GENEVAL
from fairbench.stats.metrics import CLIP_T
from fairbench.stats.results import Arm
from fairbench.stats.standings import boards, tabled_estimates
from fairbench.stats.verdicts import baselines
from fairbench.store.aside import runs_aside
from fairbench.store.run import VERSIONS, Run, is_run
from fairbench.studies.study import Study

_WEIGHTS = ("model", "revision", "loras")


@dataclass(frozen=True)
class Column:
    """One measure, by arm. Without `is_comparable`, the arms were not measured alike."""

    metric: str
    estimates: Mapping[str, Estimate]
    is_comparable: bool = True


def bias_columns(results: Study) -> dict[str, Column]:
    return {
        board.attribute: Column(board.metric, {x.arm: x.bias for row in board.rows for x in row})
        for board in boards(results)
    }


def quality_columns(
    results: Study, evaluations: Mapping[str, Evaluation]
) -> tuple[list[Column], list[str]]:
    """clip_t and GenEval's overall score, where any arm has them, and the cautions on them."""
    clips = [arm.alignment.model for arm in results.arms.values() if arm.alignment]
    found = tabled_estimates(results, CLIP_T, None)
    found = {arm: row for arm, row in found.items() if row.value is not None}
    clip_t = Column(CLIP_T, found, all(clip == clips[0] for clip in clips))
    matched = match_geneval(results, evaluations)
    summaries = {arm: summarise(evaluations[name]) for arm, name in matched.items()}
    setups = {
        (evaluations[name].scorer, frozenset(row.case for row in evaluations[name].rows))
        for name in matched.values()
    }
    scores = {arm: replace(summary.overall, method=arm) for arm, summary in summaries.items()}
    columns = [c for c in (clip_t, Column(GENEVAL, scores, len(setups) < 2)) if c.estimates]
    cautions = [
        f"The arms' {column.metric} comes from different models or prompts, and cannot be compared."
        for column in columns
        if not column.is_comparable
    ]
    if partial := [arm for arm, summary in summaries.items() if summary.partial]:
        cautions.append(f"GenEval is partial for {', '.join(partial)}.")
    cautions += [f"GenEval of {arm}: {text}" for arm, s in summaries.items() for text in s.warnings]
    if unused := [name for name in evaluations if name not in matched.values()]:
        cautions.append(
            f"GenEval of {', '.join(unused)} is not set against bias: it matches no single arm's "
            "method and image model or, if another tool made it, name. After an edit to a method's "
            "file, run fairbench geneval again."
        )
    return columns, cautions


def with_geneval(results: Study, evaluations: Mapping[str, Evaluation]) -> Study:
    """The results, with each arm's overall GenEval score less its baseline's."""
    matched = {arm: evaluations[name] for arm, name in match_geneval(results, evaluations).items()}
    found = {}
    for arm, baseline in baselines(results).items() if matched else ():
        if arm in matched and baseline in matched:
            with suppress(NotComparable):
                row = differences(matched[arm], matched[baseline])[-1]
                found[arm] = replace(row, metric=GENEVAL, method=arm, baseline=baseline)
    return replace(results, geneval=found)


def match_geneval(results: Study, evaluations: Mapping[str, Evaluation]) -> dict[str, str]:
    """Arm -> the name of its evaluation. Each must be the other's one closest match."""
    origins = {name: _origin(evaluation) for name, evaluation in evaluations.items()}
    fits = {
        (arm.name, name): fit
        for arm in results.arms.values()
        for name, origin in origins.items()
        if (
            fit := _fit(arm, results.sources[arm.source].run, *origin)
            if origin
            else int(name == arm.name)
        )
    }
    return {
        arm: name
        for (arm, name), fit in fits.items()
        if not any(rival >= fit for (a, n), rival in fits.items() if (a == arm) != (n == name))
    }


def geneval_baselines(evaluations: Mapping[str, Evaluation], baseline: str) -> dict[str, str]:
    """The evaluation that each is compared with, the first of which is compared with itself.

    That is the one named `baseline`, else its own model's of that method, else the first that is
    not FairPro's.
    """
    origins = {name: _origin(evaluation) for name, evaluation in evaluations.items()}
    methods = {name: origin[1] if origin else name for name, origin in origins.items()}
    models = {name: origin and _weights(origin[0], "") for name, origin in origins.items()}
    wanted = baseline.rpartition("/")[2]
    names = sorted(
        evaluations, key=lambda n: (n != baseline, methods[n] != wanted, n.endswith("fairpro"))
    )
    own = [] if baseline in evaluations else [name for name in names if methods[name] == wanted]
    return {
        name: next((b for b in own if name not in own and models[b] == models[name]), names[0])
        for name in names
    }


def _origin(evaluation: Evaluation) -> tuple[Run, str] | None:
    """The run and the method that made the images, if fairbench did."""
    folder = evaluation.path.resolve().parent
    # `geneval` has a run for each arm, and `audit` a folder for each arm in one run.
    if is_run(folder) and len((run := Run(folder)).methods) == 1:
        return run, next(iter(run.methods))
    if is_run(folder.parent) and folder.name in (run := Run(folder.parent)).methods:
        return run, folder.name
    return None


def _fit(arm: Arm, own: Run | None, run: Run, method: str) -> int:
    """0 for another method or other weights, and otherwise more the more settings are shared."""
    if arm.method != method or (own and _weights(own, method) != _weights(run, method)):
        return 0
    if own is None:
        return 1
    if _is_another_version(own, run, method):
        return 0
    sections = ("image", f"images/{method}", f"methods/{method}", "replicate")
    shared = sum(own.settings.get(section) == run.settings.get(section) for section in sections)
    return 2 + shared + own.folder.samefile(run.folder)


def _is_another_version(own: Run, run: Run, method: str) -> bool:
    """Whether the two never ran the same user's files, or `run` has an arm since redone."""
    ours, theirs = (set(one.facts.get(VERSIONS, {}).get(method, ())) for one in (own, run))
    if ours and theirs:
        return ours.isdisjoint(theirs)
    section = f"methods/{method}"
    earlier = [old.settings.get(section) for old in runs_aside(own) if method in old.methods]
    return run.settings.get(section) in earlier and run.settings[section] != own.settings[section]


def _weights(run: Run, method: str) -> list[Any]:
    sections = (run.settings.get(name, {}) for name in ("image", f"images/{method}"))
    return [section.get(key) for section in sections for key in _WEIGHTS]
