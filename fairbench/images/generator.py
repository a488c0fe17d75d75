"""The two stages of one pipeline: texts are encoded, and then requests become images."""

import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fairbench.console import note, quoted
from fairbench.errors import StageStopped
from fairbench.images.options import ImageSetup
from fairbench.images.placement import Plan
from fairbench.images.samples import BlankGuard, Generated, GeneratedImage, noise_seed, save_images
from fairbench.models.devices import Batcher, release_memory
from fairbench.records import Request
from fairbench.stage import Stage, Worker, in_batches, run_stage, stream_stage
from fairbench.store.files import digest, write_atomic
from fairbench.store.ranks import ALONE, Ranks
from fairbench.store.run import Run
from fairbench.store.threads import BackgroundWriter, prefetch

if TYPE_CHECKING:
    from torch import Tensor

    from fairbench.images.diffusion import Denoiser, Encoder

_Batch = Sequence[Request]


class EncoderInput(NamedTuple):
    """A text for the text encoder, with its system prompt."""

    text: str
    system_prompt: str | None
    negative: bool = False


# A text, and the first request that needs it.
_Encoding = tuple[EncoderInput, Request]


class PromptEmbeddingCache:
    """The text encoder's outputs, kept on disk until their images are generated.

    `settings` keeps what one model encoded from being served to another.
    """

    def __init__(self, folder: Path, settings: Any) -> None:
        self._folder = folder / digest(settings)

    def __contains__(self, text: EncoderInput) -> bool:
        return self._path(text).exists()

    def put(self, rows: Iterable[tuple[EncoderInput, dict[str, "Tensor"]]]) -> None:
        from safetensors.torch import save

        for text, encoded in rows:
            tensors = {name: tensor.contiguous() for name, tensor in encoded.items()}
            write_atomic(self._path(text), save(tensors))

    def get(self, text: EncoderInput) -> dict[str, "Tensor"]:
        from safetensors.torch import load

        return load(self._path(text).read_bytes())

    def clear(self) -> None:
        shutil.rmtree(self._folder.parent, ignore_errors=True)

    def _path(self, text: EncoderInput) -> Path:
        return self._folder / f"{digest(text)}.safetensors"


class ImageGenerator:
    """An image model on its devices. It is loaded for each call, and freed afterwards."""

    def __init__(
        self, setup: ImageSetup, plan: Plan, batch_size: int | None = None, ranks: Ranks = ALONE
    ) -> None:
        one_at_a_time = setup.function or setup.model.acceleration.one_at_a_time(plan)
        self.setup = setup
        self.plan = replace(plan, batch_size=1 if one_at_a_time else batch_size or plan.batch_size)
        self.ranks = ranks
        self._encoder: Encoder | None = None

    @property
    def overlaps(self) -> bool:
        """Whether generation starts while later prompts are still being written and encoded."""
        return self.plan.layout == "split" and self.ranks.count == 1

    def describe(self) -> str:
        flags = self.setup.model.acceleration.flags()
        return self.plan.describe() + (f"\nWith {flags}." if flags else "")

    def require_dtype(self, run: Run) -> None:
        """Refuse to add to images of another dtype, in which a seed gives another image."""
        device = "Give --device cpu" if run.dtype == "fp32" else "Use a GPU"
        hint = f"{device} to resume it, or write to a new folder."
        run.require("precision", {"dtype": self.plan.dtype}, hint)

    def encoder(self) -> "Encoder":
        """Loaded once, for encoding and for an LLM that borrows it."""
        if self._encoder is None:
            self._encoder = self.setup.model.load_encoder(self.plan.encoder_device)
        return self._encoder

    def generate(self, run: Run, requests: Iterable[Request], expected: int = 0) -> None:
        """Generate and store an image for each request.

        `expected` sizes the progress bar while the requests are still being written.
        """
        embeddings = PromptEmbeddingCache(run.scratch / "texts", self.setup.settings())
        try:
            if self.overlaps:
                with closing(self._while_encoding(run, requests, embeddings)) as batches:
                    run_stage(self._generating(run, batches, expected, embeddings))
            elif requests := self.ranks.broadcast(list(requests)):
                self._agree_on_plan(run)
                texts = self.ranks.broadcast(self._unencoded(requests, embeddings, set()))
                stage = self._encoding(run, in_batches(texts, 1), len(texts), embeddings)
                run_stage(stage, self.ranks)
                self._free_encoder()
                # Whole batches are shared out, so the images do not depend on the number of ranks.
                ready = self.ranks.broadcast(self._encoded(requests, embeddings))
                stage = self._generating(run, list(self._batches(ready)), len(ready), embeddings)
                run_stage(stage, self.ranks)
        finally:
            self._free_encoder()
        self.ranks.synchronise(run)
        if self.ranks.is_main:
            embeddings.clear()

    def images(
        self,
        denoiser: "Denoiser",
        batch: _Batch,
        embeddings: PromptEmbeddingCache | None = None,
    ) -> list[GeneratedImage]:
        """The images of a batch. A user's function needs no `embeddings`."""
        setup = self.setup
        seeds = [noise_seed(request, setup.noise) for request in batch]
        if function := setup.function:
            from fairbench.images.stock_call import stock_generate

            return [
                stock_generate(denoiser, function, r.text, r.system_prompt, seed, setup.sampling)
                for r, seed in zip(batch, seeds, strict=True)
            ]
        assert embeddings
        rows = [self._texts(request) for request in batch]
        encoded = {text: embeddings.get(text) for text in {text for row in rows for text in row}}
        positives = [encoded[row[0]] for row in rows]
        negatives = [encoded[text] for row in rows for text in row[1:]] or None
        return denoiser.generate(positives, negatives, seeds, setup.sampling)

    def _free_encoder(self) -> None:
        if self._encoder is not None:
            self._encoder = None
            release_memory()

    def _while_encoding(
        self, run: Run, requests: Iterable[Request], embeddings: PromptEmbeddingCache
    ) -> Any:
        """The batches, each encoded on another thread before it is asked for."""
        batches, ahead = tee(self._batches(requests))
        tried: set[EncoderInput] = set()
        texts = (self._unencoded(batch, embeddings, tried) for batch in ahead)
        encoding = stream_stage(self._encoding(run, texts, 0, embeddings))
        ready = (
            self._encoded(batch, embeddings) for _, batch in zip(encoding, batches, strict=True)
        )
        # Loading changes torch's global state, so it all happens before a second thread starts:
        # the encoder for the first batch, and the denoisers when that batch is handed over.
        if (first := next(ready, None)) is not None:
            self._agree_on_plan(run)
            yield first
            with prefetch(ready, depth=2 * len(self.plan.denoiser_devices) + 8) as rest:
                yield from rest

    def _texts(self, request: Request) -> list[EncoderInput]:
        sampling = self.setup.sampling
        if self.setup.function:
            return []
        texts = [EncoderInput(request.text, request.system_prompt)]
        if self.setup.model.needs_negative(sampling):
            system = request.system_prompt if sampling.negative_system == "same" else None
            texts.append(EncoderInput(str(sampling.negative_prompt), system, negative=True))
        return texts

    def _unencoded(
        self, requests: _Batch, embeddings: PromptEmbeddingCache, tried: set[EncoderInput]
    ) -> list[_Encoding]:
        found = []
        for request in requests:
            for text in self._texts(request):
                if text not in tried and text not in embeddings:
                    tried.add(text)
                    found.append((text, request))
        return found

    def _encoded(self, requests: _Batch, embeddings: PromptEmbeddingCache) -> _Batch:
        """Less the requests whose text could not be encoded, which has been reported already."""
        return [r for r in requests if all(text in embeddings for text in self._texts(r))]

    def _batches(self, requests: Iterable[Request]) -> Iterator[_Batch]:
        """Each batch is of one arm, since rounding may depend on what else a batch holds."""
        filling: dict[str, list[Request]] = defaultdict(list)
        for request in requests:
            filling[request.method].append(request)
            if len(filling[request.method]) == self.plan.batch_size:
                yield filling.pop(request.method)
        yield from filling.values()

    def _agree_on_plan(self, run: Run) -> None:
        """Take the batch size that every rank can hold, and record each rank's plan."""
        self.require_dtype(run)
        size = self.ranks.smallest(self.plan.batch_size)
        if size < self.plan.batch_size:
            note(f"Rank {self.ranks.index} takes batches of {size}, the most that all ranks hold.")
            self.plan = replace(self.plan, batch_size=size)
        placements = [*run.facts.get("placements", []), *self.ranks.gather(self.describe())]
        run.record("placements", list(dict.fromkeys(placements)))

    def _encoding(
        self,
        run: Run,
        batches: Iterable[Sequence[_Encoding]],
        total: int,
        embeddings: PromptEmbeddingCache,
    ) -> Stage[Any]:
        def encode(batch: Sequence[_Encoding]) -> list[Any]:
            encoder = self.encoder()
            return [(t, encoder.encode([t[:2]], negative=t.negative)[0]) for t, _ in batch]

        @contextmanager
        def load() -> Iterator[list[Worker]]:
            self.encoder()
            yield [Worker(encode, embeddings.put)]
            self._encoder = None

        return Stage[_Encoding](
            title="Encoding",
            unit="text",
            batches=batches,
            total=total,
            load=load,
            marks=run.scratch / "failed" / "encoding",
            describe=lambda item: f"encoding {quoted(item[0].text)}",
            subject=lambda item: item[1].prompt.text,
            arm=lambda item: item[1].method,
        )

    def _generating(
        self, run: Run, batches: Iterable[_Batch], total: int, embeddings: PromptEmbeddingCache
    ) -> Stage[Any]:
        @contextmanager
        def load() -> Iterator[list[Worker]]:
            with ExitStack() as stack:
                yield [
                    stack.enter_context(self._worker(run, device, embeddings))
                    for device in self.plan.denoiser_devices
                ]

        return Stage[Request](
            title="Generating",
            unit="image",
            batches=batches,
            total=total,
            load=load,
            marks=run.scratch / "failed" / "images",
            describe=lambda r: f"generating {quoted(r.prompt.text)} ({r.method}, seed {r.seed})",
            subject=lambda request: request.prompt.text,
            arm=lambda request: request.method,
        )

    @contextmanager
    def _worker(self, run: Run, device: str, embeddings: PromptEmbeddingCache) -> Iterator[Worker]:
        from fairbench.images.decoding import DecodingOutOfMemory

        denoiser = self.setup.model.load_denoiser(device, self.plan)
        blanks = BlankGuard(run, by_function=bool(self.setup.function))

        def generate(batch: _Batch) -> list[Generated]:
            start = time.perf_counter()
            try:
                images = self.images(denoiser, batch, embeddings)
            except DecodingOutOfMemory as error:
                hint = "a larger --offload-blocks, " if self.plan.df11 else ""
                raise StageStopped(
                    f"Stopped: {error}, and tiles do not help. Finished work is kept.\n"
                    f"Try {hint}more free memory, or a new run with a smaller --height and --width."
                ) from error
            seconds = (time.perf_counter() - start) / len(batch)
            return [Generated(*pair, seconds) for pair in zip(batch, images, strict=True)]

        def store(images: list[Generated]) -> None:
            saver.submit(blanks.release(images))
            blanks.check()

        with closing(BackgroundWriter[Any](lambda images: save_images(run, images))) as saver:
            yield Worker(Batcher(generate, self.plan.batch_size), store)
        save_images(run, blanks.finish())
