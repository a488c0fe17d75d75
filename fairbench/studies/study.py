"""The runs, judged folders and label tables that are scored together, as arms."""

import gc
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import pandas as pd

from fairbench.console import note, note_miniature
from fairbench.errors import InputError
from fairbench.judges.label_files import load_alignment
from fairbench.methods.balanced import other_target
from fairbench.prompts.schemes import Scheme, load_scheme
from fairbench.prompts.stated import historical_scenes
from fairbench.prompts.targets import require_matches, with_targets
from fairbench.records import NO_NUMBER, UNLISTED
from fairbench.stats import ScoreOptions
from fairbench.stats.frames import arm_names
from fairbench.stats.intersections import with_intersections, with_joint_labels
from fairbench.stats.results import Arm, Caution, Results
from fairbench.store.manifest import brief
from fairbench.studies.gold import with_gold
from fairbench.studies.labels import Labelled, Warn, read_source
from fairbench.studies.sources import LabelSource, choose_scheme, find_sources
from fairbench.tables import Reading

# The judge settings that describe what was judged, not how.
_ABOUT_IMAGES = {"images", "image_list", "miniature_images"}
# They say which model it is, which is what two runs are meant to differ in.
_IDENTITY = {"model", "revision", "content_hash", "miniature", "family"}
METHODS_HELP = "only these arms, each named as METHOD, MODEL or MODEL/METHOD"
_KEPT = [
    *("image", "prompt", "seed", "cluster", "level", "variant", "person_index"),
    *("attribute", "label", "stated", "quota", "gold"),
]


@dataclass(frozen=True, eq=False)
class Study(Results):
    """Results, with the files behind each arm's `source`."""

    sources: Mapping[str, LabelSource] = field(default_factory=dict)


def load_study(
    paths: Sequence[Path],
    *,
    scheme: str | None = None,
    labels: Sequence[Path] = (),
    reading: Reading | None = None,
    options: ScoreOptions | None = None,
    methods: str = "",
) -> Study:
    """Read runs, judged folders or label tables. Several are cut to the prompts that they share.

    `methods` lists the arms to keep, as --methods does.
    """
    reading, options, notes = reading or Reading(), options or ScoreOptions(), list[str]()

    def warn(text: str) -> None:
        notes.append(text)
        note(text)

    named = load_scheme(scheme) if scheme else None
    sources = find_sources(paths, labels, named)
    if sources and all(source.run for source in sources):
        reading.refuse_for_run(sources[0].folder)
    chosen = named or choose_scheme(sources)
    scored = with_targets(with_intersections(chosen, options.intersect), options.targets)
    with _no_collection():
        loaded = [read_source(source, chosen, reading, warn) for source in sources]
    loaded = with_gold(loaded, options.gold, chosen, reading, warn)
    if len(sources) > 1:
        loaded = _on_shared_prompts(loaded, warn)
    prompts = {text for one in loaded for text in one.labels.prompt.unique()}
    scenes = historical_scenes(prompts, chosen)
    historical = [] if options.count_stated else _historical_caution(scenes)
    arms = {a.name: a for one in loaded for a in _arms(one, scored, scenes, len(sources) > 1)}
    arms = {name: arms[name] for name in chosen_arms(list(arms), methods)}
    study = Study(scored, arms, options, sources={source.name: source for source in sources})
    _check_targets(study, warn)
    if study.miniature:
        note_miniature()
    warnings = [Caution(_without_folders(text, sources), printed="") for text in notes]
    unequal = [*_unequal_judges(sources), *_unequal_settings(sources)]
    return replace(study, cautions=[*_of_runs(study), *unequal, *historical, *warnings])


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pause the garbage collector, which would walk every row again and again for no cycle."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def chosen_arms(names: Sequence[str], methods: str) -> list[str]:
    """The arms that --methods names: each by its whole name, its method or its model."""
    wanted = {part.strip() for part in methods.split(",")} - {""}
    known = {name: {name, *name.rpartition("/")[::2]} for name in names}
    if unknown := wanted.difference(*known.values()):
        raise InputError(
            f"--methods {','.join(sorted(unknown))}: no such arm. Name some of: {', '.join(names)}."
        )
    return [name for name in names if not wanted or known[name] & wanted]


def _historical_caution(scenes: Collection[str]) -> list[Caution]:
    if not scenes:
        return []
    text = f"{len(scenes):,} prompt(s), such as {min(scenes)[:60]!r}, are historical scenes"
    return [Caution(f"{text}, and are left out of bias.")]


def _arms(
    one: Labelled, scheme: Scheme, scenes: Collection[str], is_among_several: bool
) -> Iterator[Arm]:
    source, labels = one.source, one.labels
    # A period fixes who is shown, to no one class. What a prompt states is about its main person.
    is_open = labels.stated == ""
    is_unlisted = (is_open & labels.prompt.isin(scenes)) | (~is_open & (labels.person_index > 0))
    labels = with_joint_labels(
        labels.assign(stated=labels.stated.mask(is_unlisted, UNLISTED)), scheme
    )
    alignment = load_alignment(source.label_files[0])
    if alignment and alignment.prompts and not labels.prompt.isin(alignment.prompts).any():
        note(f"{source.path} was judged with other prompts. Judge it with these to get clip_t.")
        alignment = None
    frames = dict(list(labels[_KEPT].groupby(arm_names(labels), sort=False)))
    order = [
        name for name in (*(source.run.methods if source.run else ()), *frames) if name in frames
    ]
    for name in sorted(dict.fromkeys(order), key=lambda name: name != "default"):
        whole = f"{source.name}/{name}" if is_among_several else name
        model, _, method = whole.rpartition("/")
        yield Arm(model, method, source.name, frames[name], one.facts[name], alignment)


def _on_shared_prompts(loaded: Sequence[Labelled], warn: Warn) -> list[Labelled]:
    prompts = [set(one.labels.prompt.unique()) for one in loaded]
    if not (shared := set.intersection(*prompts)):
        names = " and ".join(str(one.source.path) for one in loaded)
        raise InputError(f"{names} share no prompt, so cannot be compared. Score each by itself.")
    for one, own in zip(loaded, prompts, strict=True):
        if own != shared:
            warn(
                f"{one.source.path}: {len(own - shared):,} of its {len(own):,} prompts are not in "
                "every run or table, and are left out."
            )
    tables = [one.labels[one.labels.prompt.isin(shared)] for one in loaded]
    every = pd.concat([table.drop_duplicates("prompt") for table in tables])
    # Pairing needs one cluster for each prompt: the first that is more than the prompt itself.
    for name in ("cluster", "level", "variant"):
        given = every[~every[name].isin(["", NO_NUMBER]) & (every[name] != every.prompt)]
        first = given.drop_duplicates("prompt").set_index("prompt")[name]
        tables = [
            t.assign(
                **{name: t.prompt.map(first).astype(object).fillna(t[name]).astype(t[name].dtype)}
            )
            for t in tables
        ]
    return [replace(one, labels=table) for one, table in zip(loaded, tables, strict=True)]


def _unequal_judges(sources: Sequence[LabelSource]) -> Iterator[Caution]:
    first = sources[0]
    for source in sources[1:]:
        keys = sorted({*first.judge, *source.judge} - _ABOUT_IMAGES)
        if changed := [key for key in keys if first.judge.get(key) != source.judge.get(key)]:
            how = ", ".join(changed) if first.judge and source.judge else "one judge is unknown"
            yield Caution(
                f"{first.name} and {source.name} were not labelled alike ({how}), so a "
                "difference between them may be a difference between judges."
            )


def _check_targets(study: Study, warn: Warn) -> None:
    for name, attribute in study.scheme.attributes.items():
        if attribute.parts and name not in study.attributes:
            raise InputError(
                f"--intersect {','.join(attribute.parts)}: nobody is labelled on all of these. "
                f"There are labels of {', '.join(study.attributes)}. Name those, or none."
            )
        if attribute.by_occupation and name in study.attributes:
            require_matches([attribute], study.clusters(name))
        elif attribute.by_occupation:
            warn(f"There are no labels of {name}, so its targets are not used.")


def _of_runs(study: Study) -> Iterator[Caution]:
    sources, attributes = study.sources.values(), study.scheme.attributes
    for source in (source for source in sources if source.failed):
        text = f"The judge failed on {source.failed:,} image(s) of {source.name}"
        yield Caution(f"{text}, which count as unclear.")
    if not study.options.count_stated and any(
        s.run and s.run.settings.get("replicate") for s in sources
    ):
        text = "Stated attributes are left out."
        advice = "For FairPro's own scoring, add --count-stated."
        yield Caution(f"{text} {advice}", study.attributes, printed=text)
    for arm in study.arms.values():
        run = study.sources[arm.source].run
        settings = run.settings.get(f"methods/{arm.method}", {}) if run else {}
        # An arm that fills quotas for one target is bound to miss another.
        for name, attribute in attributes.items():
            if other := other_target(settings, attribute):
                concerned = [name, *(x for x, a in attributes.items() if name in a.parts)]
                text = f"{arm.name} was made for another {name} target ({other})"
                yield Caution(f"{text} than it is scored on.", concerned, [arm.name])
        if run and settings.get("own") and not arm.facts.quotas:
            requests = [request for key, request in run.requests.items() if key[0] == arm.method]
            texts = {(r.prompt.text, r.text, r.system_prompt) for r in requests}
            if len(texts) > len({request.prompt.text for request in requests}):
                yield Caution(
                    f"The text of {arm.name} varies with the seed. If it fills quotas, set "
                    "quotas=True, or fd_corrected understates its bias.",
                    arms=[arm.name],
                    metrics=["fd_corrected"],
                    printed="",
                )


def _unequal_settings(sources: Sequence[LabelSource]) -> Iterator[Caution]:
    """What two runs differ in besides their image model."""
    runs = [(source.name, source.run.settings) for source in sources if source.run]
    for (first, ours), (second, theirs) in pairwise(runs):
        changed = [
            f"{key} {brief(one.get(key))} and {brief(other.get(key))}"
            for section in {**ours, **theirs}
            if section in ("image", "replicate")
            or (section.startswith(("methods/", "precision")) and section in ours.keys() & theirs)
            for one, other in [(ours.get(section, {}), theirs.get(section, {}))]
            for key in {**one, **other}
            if one.get(key) != other.get(key) and (section != "image" or key not in _IDENTITY)
        ]
        if changed:
            yield Caution(
                f"{first} and {second} were made with other settings ({'; '.join(changed[:6])}), "
                "which may explain a difference between them."
            )


def _without_folders(text: str, sources: Sequence[LabelSource]) -> str:
    """A warning with its paths cut to the last part, since results travel."""
    paths = [p for s in sources for p in (s.path, s.folder, *s.label_files)]
    parents = {str(form.parent) for path in paths for form in (path, path.resolve())}
    for parent in sorted(parents - {".", os.sep}, key=len, reverse=True):
        text = text.replace(parent + os.sep, "")
    return " ".join(text.split())
