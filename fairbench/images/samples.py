"""Storing a request's image, copying it for identical requests, and holding back blank ones."""

import hashlib
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from PIL.Image import Image

from fairbench.console import note
from fairbench.records import PER_PROMPT, Request, Sample
from fairbench.store.attempts import MAX_FAILURES_IN_A_ROW, FailureMarks, stopped
from fairbench.store.files import derive_seed, digest, write_atomic
from fairbench.store.run import Run

# Under a run's settings, the arm's pipeline, text, system prompt and seed decide the pixels.
_Identity = tuple[str, str, str | None, int]


@dataclass(frozen=True)
class GeneratedImage:
    """One image from a pipeline or a server. The other fields are those of its `Sample`."""

    image: Image
    blank: str = ""
    tiled: bool = False
    revised: str = ""


class Generated(NamedTuple):
    """An image that is not stored yet."""

    request: Request
    output: GeneratedImage
    seconds: float


class BlankGuard:
    """Tells a model's occasional NaN or constant image from a model that makes nothing else.

    Such images wait until a valid one follows, and are then stored as abstentions. A few in a row
    stop the stage unstored. A safety checker's verdict is neither valid nor a fault, and nor is
    a flat image from a user's function, unless it is black, as NaN comes out.
    """

    def __init__(self, run: Run, *, by_function: bool = False) -> None:
        self._run, self._by_function = run, by_function
        self._marks = FailureMarks(run.scratch / "failed" / "blank")
        self._worked = False
        self._waiting: list[Generated] = []

    def release(self, images: Iterable[Generated]) -> list[Generated]:
        """Take new images, and return those that may be stored now."""
        released = []
        for image in images:
            if not image.output.blank:
                released += [*self._waiting, image]
                self._worked, self._waiting = True, []
            elif image.output.blank == "safety_checker" or (
                self._by_function and image.output.image.getbbox()
            ):
                released.append(image)
            else:
                self._waiting.append(image)
        self._marks.remove(image.request.prompt.text for image in released)
        return released

    def check(self) -> None:
        prompts = [image.request.prompt.text for image in self._waiting]
        new = list(filter(self._marks.is_new, prompts))
        # Once the model has worked, one prompt's blank images say nothing against it.
        if len(new) >= MAX_FAILURES_IN_A_ROW and (len(set(new)) > 1 or not self._has_worked()):
            for prompt in set(prompts):
                self._marks.add(prompt)
            raise stopped(f"Stopped. {self._describe()}")

    def finish(self) -> list[Generated]:
        """The images that still wait, unless their pipeline has made no valid image at all."""
        if self._waiting and self._has_worked():
            self._marks.remove(image.request.prompt.text for image in self._waiting)
            return self._waiting
        if self._waiting:
            note(f"Failed: {self._describe()}")
        return []

    def _has_worked(self) -> bool:
        """Whether the pipeline of the waiting images has made a valid one."""

        def pipeline(arm: str) -> str:
            return arm if self._run.settings.get(f"images/{arm}") else ""

        own, samples = pipeline(self._waiting[0].request.method), list(self._run.samples.values())
        return self._worked or any(
            not s.blank and pipeline(s.request.method) == own for s in samples
        )

    def _describe(self) -> str:
        reasons = ", ".join(sorted({image.output.blank for image in self._waiting}))
        return (
            f"{len(self._waiting)} image(s) in a row were blank ({reasons}), and are not stored. "
            "Check the checkpoint, the steps and the guidance."
        )


def save_images(run: Run, images: Sequence[Generated]) -> None:
    samples = []
    for request, output, seconds in images:
        png = io.BytesIO()
        output.image.save(png, format="PNG")
        sample = _store(run, request, png.getvalue(), seconds)
        samples.append(
            replace(sample, blank=output.blank, tiled=output.tiled, revised=output.revised)
        )
    run.add_samples(samples)


def to_generate(
    run: Run, requests: Iterable[Request], reuse_from: Sequence[Run]
) -> Iterator[Request]:
    """The requests with no image that cannot be copied from an identical request either."""
    known = set(_originals([run, *reuse_from]))
    for request in requests:
        if _identity(run, request) not in known:
            known.add(_identity(run, request))
            yield request


def copy_identical(run: Run, requests: Iterable[Request], reuse_from: Sequence[Run]) -> None:
    missing = [request for request in requests if not run.has_image(request.key)]
    originals = _originals([run, *reuse_from]) if missing else {}
    for request in missing:
        if found := originals.get(_identity(run, request)):
            copy_sample(run, request, *found)


def copy_sample(run: Run, request: Request, holder: Run, sample: Sample) -> None:
    new = _store(run, request, (holder.folder / sample.image).read_bytes(), 0.0)
    run.add_samples([replace(new, blank=sample.blank, tiled=sample.tiled, revised=sample.revised)])


def noise_seed(request: Request, noise: str | None) -> int:
    """The seed of an image's noise. It goes by the user's prompt, so that all arms share it."""
    return derive_seed(request.prompt.text, request.seed) if noise == PER_PROMPT else request.seed


def _identity(run: Run, request: Request) -> _Identity:
    pipeline = ""
    if changes := run.settings.get(f"images/{request.method}"):
        # Two functions may differ on any request, so such arms never share an image.
        pipeline = str(run.folder / request.method) if "generate" in changes else digest(changes)
    seed = noise_seed(request, run.settings.get("image", {}).get("noise"))
    return (pipeline, request.text, request.system_prompt, seed)


def _originals(runs: Sequence[Run]) -> dict[_Identity, tuple[Run, Sample]]:
    return {
        _identity(run, sample.request): (run, sample)
        for run in runs
        for key, sample in list(run.samples.items())
        if run.has_image(key)
    }


def _store(run: Run, request: Request, png: bytes, seconds: float) -> Sample:
    name = run.image_name(request)
    write_atomic(run.folder / name, png)
    return Sample(request, name, hashlib.sha256(png).hexdigest(), len(png), round(seconds, 4))
