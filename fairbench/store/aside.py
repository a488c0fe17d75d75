"""Taking an arm out of a run. Its requests and images become a run of their own under set-aside/.

The run's manifest first records what is to be done, and the next writer finishes it after a kill.
"""

import json
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from fairbench.store.files import write_atomic
from fairbench.store.journal import read_journal
from fairbench.store.manifest import write_manifest
from fairbench.store.run import PENDING, Run, is_run

ASIDE = "set-aside"
_JOURNALS = ("requests.jsonl", "samples.jsonl")


def set_aside(run: Run, arms: Sequence[str] = (), dropped: Sequence[str] = ()) -> None:
    """Set these arms aside, and any that an interrupted command had begun to.

    The `dropped` ones also leave the run's options, so that resuming does not bring them back.
    """
    places = dict(run.facts.get(PENDING, {}))
    for arm in (arm for arm in arms if arm in run.methods and arm not in places):
        places[arm] = place_aside(run.folder, arm).name
    if not places:
        return
    if "methods" in run.options:
        run.options["methods"] = [arm for arm in run.options["methods"] if arm not in dropped]
    run.facts[PENDING] = places
    run.save_manifest()
    for arm, name in places.items():
        _move(run, arm, name)
    run.reload()
    run.forget(list(places))
    del run.facts[PENDING]
    run.save_manifest()


def place_aside(folder: Path, name: str) -> Path:
    places = (folder / ASIDE / f"{name}-{number}" for number in count(1))
    return next(place for place in places if not place.exists())


def _move(run: Run, arm: str, name: str) -> None:
    folder = run.folder / ASIDE / name

    def lines(journal: str, *, of_arm: bool) -> str:
        rows = (row for _, row in read_journal(run.folder / journal))
        kept = (row for row in rows if (row["method"] == arm) == of_arm)
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in kept)

    if not is_run(folder):
        for journal in _JOURNALS:
            write_atomic(folder / journal, lines(journal, of_arm=True))
        facts = {key: fact for key, fact in run.facts.items() if key != PENDING}
        settings = {key: part for key, part in run.settings.items() if key[:7] != "labels/"}
        manifest = {"format": run.manifest["format"], "settings": settings, "facts": facts}
        write_manifest(folder / "run.json", manifest)
    if (run.folder / arm).is_dir():
        (run.folder / arm).rename(folder / arm)
    for journal in _JOURNALS:
        write_atomic(run.folder / journal, lines(journal, of_arm=False))


def runs_aside(run: Run) -> list[Run]:
    return [Run(folder) for folder in sorted(run.folder.glob(f"{ASIDE}/*")) if is_run(folder)]
