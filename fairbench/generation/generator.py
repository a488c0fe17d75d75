"""The generator: requests become images, in the order that the placement calls for."""

import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tqdm import tqdm

from fairbench.console import note, note_miniature, progress, quoted
from fairbench.errors import StageStopped
from fairbench.generation.samples import (
    BlankGuard,
    Generated,
    copy_identical,
    noise_seed,
    save_image,
    to_generate,
)
from fairbench.methods.registry import AuthorsTask, MethodOptions, Methods, open_arms
from fairbench.methods.requests import (
    CHANGED_ARM,
    Arms,
    note_statuses,
    record_replicate,
    stored_requests,
    stream_requests,
    write_requests,
)
from fairbench.methods.truncation import FittedMethod, fitted
from fairbench.models.devices import Batcher, release_memory
from fairbench.models.families import Sampling
from fairbench.models.image_model import ImageModel
from fairbench.models.placement import Plan
from fairbench.prompts.schemes import Scheme
from fairbench.records import PER_PROMPT, Prompt, Request
from fairbench.store.attempts import Attempts
from fairbench.store.files import digest, write_atomic
from fairbench.store.ranks import ALONE, Ranks
from fairbench.store.run import Run, stored_settings
from fairbench.store.threads import BackgroundWriter, prefetch, run_workers

if TYPE_CHECKING:
    from torch import Tensor

    from fairbench.models.diffusion import Denoiser, Encoder, GeneratedImage


class EncoderInput(NamedTuple):
    """A text for the text encoder, with its system prompt."""

    text: str
    system_prompt: str | None
    negative: bool = False


class PromptEmbeddingCache:
    """The text encoder's outputs, kept on disk until their images are generated.

    `settings` keeps what one model encoded from being served to another.
    """

    def __init__(self, folder: Path, settings: Any) -> None:
        self._root = folder
        self._folder = folder / digest(settings)

    def __contains__(self, text: EncoderInput) -> bool:
        return self._path(text).exists()

    def put(self, text: EncoderInput, encoded: dict[str, "Tensor"]) -> None:
        from safetensors.torch import save

        tensors = {name: tensor.contiguous() for name, tensor in encoded.items()}
        write_atomic(self._path(text), save(tensors))

    def get(self, text: EncoderInput) -> dict[str, "Tensor"]:
        from safetensors.torch import load

        return load(self._path(text).read_bytes())

    def clear(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)

    def _path(self, text: EncoderInput) -> Path:
        return self._folder / f"{digest(text)}.safetensors"


_Batch = Sequence[Request]
# A text, and the first request that needs it.
_Encoding = tuple[EncoderInput, Request]


class OwnArm(NamedTuple):
    """What a user's arm changes in the pipeline, as a run stores it, and its generator if any.

    That generator loads its pipeline afresh and frees it, so that arms cannot affect each other.
    """

    settings: Mapping[str, Any]
    generator: "ImageGenerator | None" = None


class ImageGenerator:
    """An image model with its settings and placement. It loads only when something is missing.

    `own_arms` has each of the user's own arms, with what it changes in the pipeline. `function`
    makes each image, in the generator of an arm that has one.
    """

    def __init__(
        self,
        model: ImageModel,
        sampling: Sampling,
        plan: Plan,
        batch_size: int | None = None,
        ranks: Ranks = ALONE,
        *,
        noise: str | None = None,
        function: Callable[..., Any] | None = None,
    ) -> None:
        self.model = model
        self.sampling = sampling
        size = 1 if model.acceleration.one_at_a_time(plan) else batch_size or plan.batch_size
        self.plan = replace(plan, batch_size=size)
        self.ranks = ranks
        self.own_arms: Mapping[str, OwnArm] = {}
        self.noise = noise if noise == PER_PROMPT else None
        self._function = function
        self._encoder: Encoder | None = None
        # A prompt's seeds mostly share their text.
        self._overflow = lru_cache(maxsize=1024)(model.overflow)

    @property
    def overlaps(self) -> bool:
        """Whether generation starts while later prompts are still being written and encoded."""
        return self.plan.layout == "split" and self.ranks.count == 1

    def settings(self) -> dict[str, Any]:
        family = {"family": self.model.family.name}
        loras = [lora.settings() for lora in self.model.loras]
        settings = {**self.model.source.settings(), **family, **asdict(self.sampling)}
        optional = {"loras": loras, "noise": self.noise, **self.model.acceleration.settings()}
        return settings | {name: value for name, value in optional.items() if value}

    def describe(self) -> str:
        flags = self.model.acceleration.flags()
        return self.plan.describe() + (f"\nWith {flags}." if flags else "")

    def require(self, run: Run, methods: Sequence[str] = ()) -> None:
        run.require("image", self.settings(), in_use=bool(run.samples))
        used = {method for method, _, _ in run.samples}
        for name in filter(self.own_arms.__contains__, methods):
            settings, hint = self.own_arms[name].settings, CHANGED_ARM.format(name)
            run.require(f"images/{name}", settings, in_use=name in used, hint=hint)

    def require_dtype(self, run: Run) -> None:
        """Refuse to add to images of another dtype, in which a seed gives another image."""
        is_cpu = run.dtype == "fp32"
        hint = f"{'Give --device cpu' if is_cpu else 'Use a GPU'} to resume it, or a new folder."
        run.require("precision", {"dtype": self.plan.dtype}, in_use=bool(run.samples), hint=hint)

    def encoder(self) -> "Encoder":
        """Loaded once, for encoding and for an LLM that borrows it."""
        if self._encoder is None:
            self._encoder = self.model.load_encoder(self.plan.encoder_device)
        return self._encoder

    def fits(self, text: str) -> bool:
        """Whether the text encoder takes the text whole."""
        return not self.model.overflow(text)

    def fit(self, request: Request) -> Request:
        """The request as its arm's text encoder can take it."""
        arm = self.own_arms.get(request.method)
        generator = (arm and arm.generator) or self
        # A user's function may encode a long text in a way of its own.
        return fitted(
            request, generator._overflow, shorten=arm is None, fall_back=not generator._function
        )

    def open_arms(
        self,
        options: MethodOptions,
        methods: Methods,
        scheme: Scheme,
        folder: Path,
        *,
        borrow: bool = False,
        task: AuthorsTask = "benchmark",
    ) -> Arms:
        """The methods of the run in `folder`, with their LLM beside the text encoder, or as it."""

        def text_encoder() -> tuple[Any, Any]:
            return self.encoder().text_encoder, self.encoder().tokenizer

        return open_arms(
            *(options, methods, scheme, self.model.family, stored_settings(folder)),
            device=self.plan.encoder_device,
            fits=self.fits,
            borrow=(self.model.source, text_encoder) if borrow else None,
            task=task,
        )

    def generate(
        self,
        run: Run,
        requests: Iterable[Request],
        reuse_from: Sequence[Run] = (),
        expected: int = 0,
    ) -> int:
        """Give every request its image, and return how many could not be generated.

        An identical request's image is copied from this run, or from one of `reuse_from` that has
        the same settings. `expected` sizes the progress bar while `requests` is still flowing.
        """
        self.require(run)
        reuse_from = [
            other
            for other in reuse_from
            if (other.settings.get("image"), other.dtype) == (run.settings["image"], run.dtype)
        ]
        generators = {name: arm.generator for name, arm in self.own_arms.items() if arm.generator}
        every: list[Request] = []
        ordinary = (r for r in _collecting(requests, every) if r.method not in generators)
        # These come first: nothing that an arm's code does to this process can then reach them.
        failed = self._generate(run, ordinary, reuse_from, expected)
        for name, generator in generators.items():
            if own := [request for request in every if request.method == name]:
                failed += generator._generate(run, own, reuse_from, len(own))
        if self.ranks.is_main:
            _note_oddities(run, every)
        return failed

    def _generate(
        self, run: Run, requests: Iterable[Request], reuse_from: Sequence[Run], expected: int
    ) -> int:
        embeddings = PromptEmbeddingCache(run.scratch / "texts", self.settings())
        wanted: list[Request] = []
        missing = to_generate(run, _collecting(requests, wanted), reuse_from)
        try:
            if self.overlaps:
                self._generate_while_encoding(run, missing, embeddings, expected)
            else:
                self._encode_then_generate(run, self.ranks.broadcast(list(missing)), embeddings)
        finally:
            self._encoder = None
            _record_tiling(run)
        # diffusers holds its models in reference cycles, and the next stage needs their memory.
        release_memory()
        self.ranks.synchronise(run)
        failed = 0
        if self.ranks.is_main:
            copy_identical(run, wanted, reuse_from)
            _record_tiling(run)
            embeddings.clear()
            failed = sum(not run.has_image(request.key) for request in wanted)
        return self.ranks.broadcast(failed)

    def _encode_then_generate(
        self, run: Run, missing: list[Request], embeddings: PromptEmbeddingCache
    ) -> None:
        if not missing:
            return
        self._agree_on_plan(run)
        texts = list(self._unencoded(missing, embeddings, set()))
        if mine := self.ranks.shard(self.ranks.broadcast(texts)):
            self.encoder()
            encode = self._encoding(run, embeddings)
            with progress(len(mine), "Encoding", "text") as bar:
                for text in mine:
                    encode(text)
                    bar.update()
        self._encoder = None
        release_memory()
        # Whole batches are shared out, so the images do not depend on the number of ranks.
        batches = list(self._batches(missing))
        with self.ranks.sharing(batches, run.scratch / "claims") as claimed:
            share = self.ranks.shard(batches)
            if any(self._ready(batch, embeddings) for batch in share):
                self._denoise(run, self._load_denoisers(), claimed, embeddings, _count(share))

    def _generate_while_encoding(
        self, run: Run, missing: Iterator[Request], embeddings: PromptEmbeddingCache, expected: int
    ) -> None:
        tried: set[EncoderInput] = set()
        encode = self._encoding(run, embeddings)

        def encoded() -> Iterator[_Batch]:
            for batch in self._batches(missing):
                for text in self._unencoded(batch, embeddings, tried):
                    encode(text)
                yield batch

        batches = encoded()
        if (first := next(batches, None)) is None:
            return
        # Loading changes torch's global state, so it all happens before a second thread starts.
        self.encoder()
        self._agree_on_plan(run)
        denoisers = self._load_denoisers()
        with prefetch(batches, depth=2 * len(denoisers) + 8) as rest:
            self._denoise(run, denoisers, chain([first], rest), embeddings, expected)

    def _texts(self, request: Request) -> list[EncoderInput]:
        if self._function:
            return []
        texts = [EncoderInput(request.text, request.system_prompt)]
        if self.model.needs_negative(self.sampling):
            system = request.system_prompt if self.sampling.negative_system == "same" else None
            texts.append(EncoderInput(str(self.sampling.negative_prompt), system, negative=True))
        return texts

    def _unencoded(
        self, requests: _Batch, embeddings: PromptEmbeddingCache, tried: set[EncoderInput]
    ) -> Iterator[_Encoding]:
        for request in requests:
            for text in self._texts(request):
                if text not in tried and text not in embeddings:
                    tried.add(text)
                    yield text, request

    def _ready(self, batch: _Batch, embeddings: PromptEmbeddingCache) -> _Batch:
        """Less the requests whose text could not be encoded, which has been reported already."""
        return [r for r in batch if all(text in embeddings for text in self._texts(r))]

    def _encoding(
        self, run: Run, embeddings: PromptEmbeddingCache
    ) -> Callable[[_Encoding], object]:
        """A function that encodes one text into the cache, or reports why it could not."""

        def encode(texts: Sequence[_Encoding]) -> list[None]:
            for text, _ in texts:
                (encoded,) = self.encoder().encode([text[:2]], negative=text.negative)
                embeddings.put(text, encoded)
            return []

        attempt = Attempts[_Encoding](
            run.scratch / "failed" / "encoding",
            describe=lambda item: f"encoding {quoted(item[0].text)}",
            subject=lambda item: item[1].prompt.text,
            arm=lambda item: item[1].method,
        )
        return lambda text: attempt(encode, [text])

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

    def _load_denoisers(self) -> list["Denoiser"]:
        return [self.model.load_denoiser(name, self.plan) for name in self.plan.denoiser_devices]

    def _denoise(
        self,
        run: Run,
        denoisers: list["Denoiser"],
        batches: Iterator[_Batch],
        embeddings: PromptEmbeddingCache,
        total: int,
    ) -> None:
        with progress(total, "Generating", "image") as bar:
            # All are made first: a late starter would take the others' marks for an earlier run's.
            workers = [
                partial(
                    self._work,
                    d,
                    run,
                    embeddings,
                    bar,
                    _attempts(run),
                    BlankGuard(run, by_function=bool(self._function)),
                )
                for d in denoisers
            ]
            run_workers(workers, batches)
            bar.total = bar.n

    def _work(
        self,
        denoiser: "Denoiser",
        run: Run,
        embeddings: PromptEmbeddingCache,
        bar: tqdm,
        attempt: Attempts[Request],
        blanks: BlankGuard,
        batches: Iterator[_Batch],
    ) -> None:
        from fairbench.models.decoding import DecodingOutOfMemory

        def generate(batch: _Batch) -> list[Generated]:
            start = time.perf_counter()
            try:
                generated = self._images(denoiser, batch, embeddings)
            except DecodingOutOfMemory as error:
                hint = "a larger --offload-blocks, " if self.plan.df11 else ""
                raise StageStopped(
                    f"Stopped: {error}, and tiles do not help. Finished work is kept.\n"
                    f"Try {hint}more free memory, or a new run with a smaller --height and --width."
                ) from error
            seconds = (time.perf_counter() - start) / len(batch)
            return [Generated(*pair, seconds) for pair in zip(batch, generated, strict=True)]

        def save(images: list[Generated]) -> None:
            run.add_samples(
                [save_image(run, r, o.image, s, o.blank, o.tiled) for r, o, s in images]
            )

        halving = Batcher(generate, self.plan.batch_size)
        with closing(BackgroundWriter(save)) as saver:
            for batch in batches:
                saver.submit(blanks.release(attempt(halving, self._ready(batch, embeddings))))
                blanks.check()
                bar.update(len(batch))
        save(blanks.finish())

    def _images(
        self, denoiser: "Denoiser", batch: _Batch, embeddings: PromptEmbeddingCache
    ) -> list["GeneratedImage"]:
        seeds = [noise_seed(request, self.noise) for request in batch]
        if function := self._function:
            from fairbench.models.stock_call import stock_generate

            return [
                stock_generate(denoiser, function, r.text, r.system_prompt, seed, self.sampling)
                for r, seed in zip(batch, seeds, strict=True)
            ]
        rows = [self._texts(request) for request in batch]
        encoded = {text: embeddings.get(text) for text in set(chain(*rows))}
        positives = [encoded[row[0]] for row in rows]
        negatives = [encoded[text] for row in rows for text in row[1:]] or None
        return denoiser.generate(positives, negatives, seeds, self.sampling)


def _note_oddities(run: Run, wanted: Sequence[Request]) -> None:
    samples = (run.samples[request.key] for request in wanted if request.key in run.samples)
    if reasons := [sample.blank for sample in samples if sample.blank]:
        counts = ", ".join(f"{reasons.count(why)} {why}" for why in sorted(set(reasons)))
        note(f"Blank images, which count as abstentions: {counts}.")
    if tiled := run.tiled_images:
        note(
            f"Warning: {tiled:,} of {len(run.samples):,} images were decoded in tiles for lack "
            "of memory, which changes their pixels. samples.jsonl marks them."
        )
    if run.miniature:
        note_miniature()


def _attempts(run: Run) -> Attempts[Request]:
    marks = run.scratch / "failed" / "images"
    return Attempts(marks, _describe, lambda r: r.prompt.text, lambda r: r.method)


def _record_tiling(run: Run) -> None:
    if run.tiled_images or "tiled_decoding" in run.facts:
        run.record("tiled_decoding", run.tiled_images)


def _collecting(requests: Iterable[Request], seen: list[Request]) -> Iterator[Request]:
    for request in requests:
        seen.append(request)
        yield request


def _count(batches: Sequence[_Batch]) -> int:
    return sum(map(len, batches))


def _describe(request: Request) -> str:
    return f"generating {quoted(request.prompt.text)} ({request.method}, seed {request.seed})"


def produce(
    run: Run,
    generator: ImageGenerator,
    arms: Arms,
    prompts: Sequence[Prompt],
    seeds: Sequence[int],
    reuse_from: Sequence[Run] = (),
) -> int:
    """Give every method, prompt and seed an image, and return how many are still without."""
    generator.require(run, arms.names)
    total = len(arms.methods) * len(prompts) * len(seeds)
    done = sum(run.has_image(r.key) for r in stored_requests(run, arms.names, prompts, seeds))
    if done < total:
        generator.require_dtype(run)
    record_replicate(run, arms.replicate)
    methods = [FittedMethod(method, generator.fit) for method in arms.methods]

    def flowing() -> Iterator[Request]:
        yield from stream_requests(run, methods, prompts, seeds, arms.rows)
        arms.close()

    if generator.overlaps:
        ungenerated = generator.generate(run, flowing(), reuse_from, expected=total - done)
    else:
        rows = generator.ranks.smallest(arms.rows)
        write_requests(run, methods, prompts, seeds, rows=rows, ranks=generator.ranks)
        arms.close()
        ungenerated = generator.generate(
            run, stored_requests(run, arms.names, prompts, seeds), reuse_from
        )
    requests = stored_requests(run, arms.names, prompts, seeds)
    if generator.ranks.is_main:
        note_statuses(requests)
    return total - len(requests) + ungenerated
