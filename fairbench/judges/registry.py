"""The judges by name, and the steps that all share: blank images and finding the people."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fairbench.console import note
from fairbench.judges.clip import ClipJudge
from fairbench.judges.judge import Judge, Setup, View, abstain, measurements
from fairbench.judges.label_files import Verdict
from fairbench.judges.people import PeopleFinder
from fairbench.judges.trained import TrainedJudge
from fairbench.judges.vlm import VlmJudge
from fairbench.prompts.coco import object_name
from fairbench.prompts.schemes import scheme_document
from fairbench.store.images import Opened

JUDGES: dict[str, Callable[[Setup], Judge]] = {
    "clip": ClipJudge,
    "vlm": VlmJudge,
    "trained": TrainedJudge,
}


class Examiner:
    """A judge, with a detector where it is to see single people or cannot tell if there are any."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        if not setup.options.url:
            setup.options.pick_device()  # Refuses a missing GPU before anything is downloaded.
        self.judge = JUDGES[setup.options.kind](setup)
        checks = not self.judge.sees_absence and object_name(setup.scheme.subject) is not None
        self._finder = PeopleFinder(setup) if self.judge.people != "whole" or checks else None

    def settings(self) -> dict[str, Any]:
        detector = {"detector": self._finder.settings()} if self._finder else {}
        return {
            "judge": self.setup.options.kind,
            **self.judge.settings(),
            "people": self.judge.people,
            **detector,
            "scheme": scheme_document(self.setup.scheme),
        }

    def agreement(self) -> dict[str, dict[str, Any]]:
        """The `kappa` with people, over so many `labels` `of` what, of each measured attribute."""
        if isinstance(self.judge, TrainedJudge):
            return self.judge.agreement()
        settings = self.settings()
        return {
            name: row["agreement"]
            for name, row in measurements(settings, self.setup.scheme).items()
            if row.get("abstain") == settings.get("abstain", {}).get(name)
        }

    def fetch(self) -> None:
        self.judge.fetch()
        if self._finder:
            self._finder.fetch()

    def note_gaps(self) -> None:
        scheme, kind = self.setup.scheme, self.setup.options.kind
        if skipped := [name for name in scheme.attributes if name not in self.judge.attributes]:
            note(
                f"This {kind} judge does not label {', '.join(skipped)}. "
                "For that, use --judge vlm or fairbench annotate."
            )
        if not (self.judge.sees_absence or self._finder):
            note(f"Nothing checks that an image shows a {scheme.subject}: all of them get a class.")
        settings = self.judge.settings()
        may_abstain = settings.get("abstain") or any(a.unclear for a in scheme.attributes.values())
        if kind == "clip" and not (may_abstain or settings["miniature"]):
            note(
                "No rule for abstaining has been measured for this model and scheme, so even "
                f"a {scheme.subject} seen from behind or as a silhouette gets a class."
            )

    def verdicts(self, files: Sequence[Opened]) -> list[tuple[str, Verdict]]:
        images = [View(file.key, file.image) for file in files if file.image is not None]
        views = {image.key: [image] for image in images}
        if self._finder and images:
            views = self._finder.views(images, self.judge.people)
        distinct = {view.key: view for group in views.values() for view in group}
        by_view = defaultdict(list)
        for label in self.judge.label(list(distinct.values())) if distinct else ():
            by_view[label.image].append(label)
        verdicts = []
        for file in files:
            labels = [
                replace(label, person_index=person)
                for person, view in enumerate(views.get(file.key, ()))
                for label in by_view[view.key]
            ]
            parsed = bool(labels) and not self.judge.gives_probabilities
            reason = "blank" if file.image is None else "no_person"
            labels = labels or abstain(file.key, self.judge.attributes, reason)
            verdicts.append((file.key, Verdict(labels, bool(file.fault), parsed)))
        return verdicts
