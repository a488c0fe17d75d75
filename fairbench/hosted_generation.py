"""From prompts to images through a server: `Generation`'s counterpart, with no image model."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Lock
from typing import Any

from PIL.Image import Image

from fairbench.console import note, quoted
from fairbench.errors import InputError, server_not_named
from fairbench.generation import Generation
from fairbench.images.families import STABLE_DIFFUSION
from fairbench.images.options import ImageOptions
from fairbench.images.samples import Generated, copy_identical, noise_seed, save_images, to_generate
from fairbench.llm.chat import ChatOptions, check_url
from fairbench.methods.registry import AuthorsTask, MethodOptions, Methods, open_arms
from fairbench.methods.requests import Arms, request_stage, stored_requests
from fairbench.prompts.schemes import Scheme
from fairbench.records import PER_PROMPT, Prompt, Request
from fairbench.stage import Stage, Worker, in_batches, run_stage
from fairbench.store.attempts import stopped
from fairbench.store.files import digest
from fairbench.store.images import open_image
from fairbench.store.ranks import Ranks
from fairbench.store.run import REJECTED, TAKES_SEED, Run

# More images than this are asked for only if the size of the run was given.
MOST_UNASKED = 200
_IN_FLIGHT = 4
# What a method may assume of a hosted model: like this family, it takes no system prompt.
FAMILY = replace(STABLE_DIFFUSION, name="hosted", encode=None)


def open_generation(
    options: ImageOptions,
    methods: Methods,
    llm: ChatOptions,
    ranks: Ranks,
    task: AuthorsTask,
    *,
    borrow: bool = False,
) -> "Generation | HostedGeneration":
    if options.is_hosted:
        return HostedGeneration(options, methods, ranks, task)
    return Generation(options, methods, llm, ranks, task, borrow=borrow)


def require_url(options: ImageOptions, folder: Path) -> str:
    if not options.url:
        raise server_not_named(folder, "image model", "--model-url")
    return options.url


def note_price(images: int, *, is_sized: bool, flags: str) -> None:
    """Images cost money, so a large run needs its size to have been given."""
    if images > MOST_UNASKED and not is_sized:
        raise InputError(
            f"This would ask the server for up to {images:,} images, which may cost money.\n"
            f"Over {MOST_UNASKED}, give the size of the run: {flags}."
        )
    note(f"Up to {images:,} images will be asked of the server.")


@dataclass(frozen=True)
class HostedGeneration:
    """Generates through a server, and refuses the methods and flags that it would ignore."""

    options: ImageOptions
    methods: Methods
    ranks: Ranks
    task: AuthorsTask

    def __post_init__(self) -> None:
        options = self.options
        if options.url:
            check_url(options.url, "image")
        if not options.model:
            raise InputError("--model-url needs --model, the model's name on that server.")
        if self.ranks.count > 1:
            raise InputError("One process asks the server for every image. Start it alone.")
        local: dict[str, Any] = {
            "lora": options.lora,
            "variant": options.variant,
            "base_model": options.base_model,
            **options.given_sampling,
            **options.acceleration.settings(),
            "replicate": options.replicate,
        }
        if unused := [
            key for key, value in local.items() if value and key not in ("height", "width")
        ]:
            raise InputError(
                f"--{unused[0].replace('_', '-')} cannot be sent to an images API. "
                "Of the sampling, only --height and --width are."
            )
        for name, spec in self.methods.items():
            if spec.sets_system_prompt or spec.has_own_pipeline:
                part = "a system prompt" if spec.sets_system_prompt else "its own pipeline"
                raise InputError(
                    f"The method {name} needs {part}, which an images API does not take.\n"
                    "Give --methods that rewrite the prompt, such as default,entigen,balanced."
                )

    @property
    def device(self) -> str:
        """Where the LLM and the judge are loaded."""
        return self.options.runtime.devices(small=True)[0]

    def open_arms(self, options: MethodOptions, methods: Methods, scheme: Scheme) -> Arms:
        return open_arms(options, methods, scheme, FAMILY, device=self.device, task=self.task)

    def settings(self) -> dict[str, Any]:
        """The server's address is left out: it may be private."""
        given = {**self.options.run_sampling, **self.options.given_sampling}
        height, width = given.get("height"), given.get("width")
        size = {"height": height or width, "width": width or height}
        noise = {"noise": PER_PROMPT} if self.options.noise == PER_PROMPT else {}
        return {"model": self.options.model, "served": True, **size, **noise}

    def require(self, run: Run, arms: Arms) -> None:
        run.require("image", self.settings())
        arms.require(run)

    def require_dtype(self, run: Run) -> None:
        """A server chooses its own dtype, so there is nothing to check."""

    def produce(
        self,
        run: Run,
        arms: Arms,
        names: Sequence[str],
        prompts: Sequence[Prompt],
        seeds: Sequence[int],
        *,
        suite: Sequence[Prompt] = (),
        image_seeds: Sequence[int] = (),
        reuse_from: Sequence[Run] = (),
    ) -> int:
        """As `Generation.produce`."""
        writers = arms.only(names)
        run_stage(request_stage(run, writers, prompts, seeds, suite=suite))
        wanted = image_seeds or seeds
        requests = stored_requests(run, names, prompts, wanted)
        # A server may have changed, so an arm that is begun afresh takes none of its old images.
        alike = [
            other
            for other in reuse_from
            if other.settings.get("image") == run.settings["image"]
            and set(other.methods).isdisjoint(run.methods)
        ]
        if left := list(to_generate(run, requests, alike)):
            asking = _Asking(run, self)
            # The first goes alone, so that a bad key or a rejected seed is met once.
            for part in (left[:1], left[1:]):
                run_stage(asking.stage(part, self.options.batch_size or _IN_FLIGHT))
        copy_identical(run, requests, alike)
        keys = ((name, p.text, seed) for p in prompts for name in names for seed in wanted)
        return sum(not run.has_image(key) for key in keys)


class _Asking:
    """The stage that asks the server, and stops if one text gets one image for two seeds."""

    def __init__(self, run: Run, generation: HostedGeneration) -> None:
        from fairbench.images.hosted import ImageServer

        url = require_url(generation.options, run.folder)
        settings = generation.settings()
        size = settings["width"] and f"{settings['width']}x{settings['height']}"
        takes_seed = run.facts.get(TAKES_SEED, True)
        self.server = ImageServer(url, settings["model"], size, takes_seed=takes_seed)
        self.run, self.noise, self._storing = run, settings.get("noise"), Lock()
        self._seen: dict[str, dict[bytes, int]] = {}

    def stage(self, requests: Sequence[Request], in_flight: int) -> Stage[Request]:
        @contextmanager
        def load() -> Iterator[list[Worker]]:
            yield [Worker(self._ask, self._store)] * min(in_flight, len(requests))

        return Stage[Request](
            title="Asking the server",
            unit="image",
            batches=in_batches(requests, 1),
            total=len(requests),
            load=load,
            marks=self.run.scratch / "failed" / "images",
            describe=lambda r: f"{quoted(r.prompt.text)}, seed {r.seed} ({r.method})",
            subject=lambda request: request.prompt.text,
        )

    def _ask(self, requests: Sequence[Request]) -> list[Generated]:
        from fairbench.images.hosted import Rejected

        (request,), start = requests, time.perf_counter()
        try:
            output = self.server.image(request.text, noise_seed(request, self.noise))
        except Rejected:
            # This may have been moderation, so an image from a later try gets a caution.
            with self._storing:
                rejected = self.run.facts.get(REJECTED, {})
                own = {*rejected.get(request.method, ()), digest(request.key)}
                self.run.record(REJECTED, rejected | {request.method: sorted(own)})
            raise
        return [Generated(request, output, time.perf_counter() - start)]

    def _store(self, images: Sequence[Generated]) -> None:
        with self._storing:
            for request, output, *_ in images:
                if not output.blank:
                    self._require_new(request, _pixels(output.image))
                self.run.record(TAKES_SEED, self.server.takes_seed)
            save_images(self.run, images)

    def _require_new(self, request: Request, pixels: bytes) -> None:
        run, text = self.run, request.text
        if text not in self._seen:
            stored = (
                s for key, s in run.samples.items() if s.request.text == text and run.has_image(key)
            )
            self._seen[text] = {
                _pixels(open_image(run.folder / s.image)): s.request.seed for s in stored
            }
        if (seed := self._seen[text].setdefault(pixels, request.seed)) != request.seed:
            raise stopped(
                f"The server gave the same image for seeds {seed} and {request.seed} of "
                f"{quoted(text)}: it ignores the seed and does not vary, or it caches its replies."
            )


def _pixels(image: Image) -> bytes:
    return hashlib.sha256(image.tobytes()).digest()
