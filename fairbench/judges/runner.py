"""Running a judge, with the steps that all share: blank images and finding the people."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fairbench.console import note
from fairbench.judges.judge import JudgeContext, abstain, whole_images
from fairbench.judges.label_files import ImageLabels
from fairbench.judges.measured import measured_agreement
from fairbench.judges.people import PeopleFinder
from fairbench.judges.registry import JUDGES
from fairbench.judges.trained import TrainedJudge
from fairbench.prompts.coco import object_name
from fairbench.prompts.schemes import scheme_document
from fairbench.store.images import DecodedImage


class JudgeRunner:
    """A judge, with a detector where it is to see single people or cannot tell if there are any."""

    def __init__(self, context: JudgeContext) -> None:
        self.context = context
        if not context.options.url:
            context.options.placed()  # Refuses a missing GPU before anything is downloaded.
        self.judge = JUDGES.get(context.options.judge, TrainedJudge)(context)
        checks = not self.judge.sees_absence and object_name(context.scheme.subject) is not None
        self._finder = PeopleFinder(context) if self.judge.people != "whole" or checks else None

    def settings(self) -> dict[str, Any]:
        detector = {"detector": self._finder.settings()} if self._finder else {}
        return {
            "judge": self.context.options.kind,
            **self.judge.settings(),
            "people": self.judge.people,
            **detector,
            "scheme": scheme_document(self.context.scheme),
        }

    def agreement(self) -> dict[str, dict[str, Any]]:
        """The `kappa` with people, over so many `labels` `of` what, of each measured attribute."""
        if isinstance(self.judge, TrainedJudge):
            return self.judge.agreement()
        return measured_agreement(self.settings(), self.context.scheme)

    def fetch(self, *, contact_server: bool = True) -> None:
        if contact_server or not self.context.options.url:
            self.judge.fetch()
        if self._finder:
            self._finder.fetch()

    def note_gaps(self) -> None:
        scheme, kind = self.context.scheme, self.context.options.kind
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

    def labelled_images(self, files: Sequence[DecodedImage]) -> list[tuple[str, ImageLabels]]:
        images = whole_images(files)
        crops = {image.key: [image] for image in images}
        if self._finder and images:
            crops = self._finder.crops(images, self.judge.people)
        distinct = {crop.key: crop for group in crops.values() for crop in group}
        by_crop = defaultdict(list)
        for label in self.judge.label(list(distinct.values())) if distinct else ():
            by_crop[label.image].append(label)
        labelled_images = []
        for file in files:
            labels = [
                replace(label, person_index=person)
                for person, crop in enumerate(crops.get(file.key, ()))
                for label in by_crop[crop.key]
            ]
            parsed = bool(labels) and not self.judge.gives_probabilities
            reason = "blank" if file.blank or file.fault else "no_person"
            labels = labels or abstain(file.key, self.judge.attributes, reason)
            labelled_images.append((file.key, ImageLabels(labels, bool(file.fault), parsed)))
        return labelled_images
