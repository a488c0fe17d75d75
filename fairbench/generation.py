"""From prompts to images: every arm's pipeline, and the stages in the order that they run."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from fairbench.console import note, note_miniature
from fairbench.images.acceleration import image_cautions, note_environment
from fairbench.images.generator import ImageGenerator
from fairbench.images.options import (
    ImageOptions,
    ImageSetup,
)
from fairbench.images.planning import plan_for
from fairbench.images.samples import copy_identical, copy_sample, to_generate
from fairbench.llm.chat import ChatOptions
from fairbench.llm.sizes import chat_gigabytes
from fairbench.methods.own import Method
from fairbench.methods.registry import (
    AuthorsTask,
    MethodOptions,
    Methods,
    open_arms,
    separate_llm,
)
from fairbench.methods.replay import Replay, record_repeatability, repeatability, to_replay
from fairbench.methods.requests import Arms, request_stage, stored_requests
from fairbench.methods.statuses import note_statuses
from fairbench.models.devices import release_memory
from fairbench.prompts.schemes import Scheme
from fairbench.records import Prompt, Request, Sample
from fairbench.setups import in_arm, open_setups
from fairbench.stage import run_stage, stream_stage
from fairbench.store.attempts import stopped
from fairbench.store.files import digest
from fairbench.store.images import open_image
from fairbench.store.ranks import ALONE, Ranks
from fairbench.store.run import AUDIT, Run
from fairbench.tables.facts import arm_cautions

# Of a bf16 model. Quantization leaves the embeddings and the output head as they are.
_SHRINKAGE = {None: 1.0, "8bit": 0.6, "4bit": 0.4}
# A user's `generate` is checked on so many stored images.
_REPLAYED = 2
# With more images than this to generate, one prompt first goes through every stage.
_LONG_RUN, _TRIAL_PROMPTS = 50, 3


class Generation:
    """Every arm's image model on this machine. Making one prints the plan, or refuses with advice.

    `borrow` lets the text encoder be the `llm`. `most_gpus` bounds a lone process that names no
    GPU. `cpu_batches` gives up `Plan.exact` for speed.
    """

    def __init__(
        self,
        options: ImageOptions,
        methods: Methods,
        llm: ChatOptions | None = None,
        ranks: Ranks = ALONE,
        task: AuthorsTask = "benchmark",
        *,
        borrow: bool = False,
        most_gpus: int | None = None,
        cpu_batches: bool = False,
    ) -> None:
        devices = ranks.devices(options.runtime.devices(options.placement.gpu_ids))
        self._devices = devices if options.placement.gpu_ids else devices[:most_gpus]
        setups = open_setups(options, methods, task, borrow=borrow)
        self.methods, self.setups, self.ranks, self._borrow = methods, setups, ranks, borrow
        self.usual = self._place(setups.usual, "", self._llm_gigabytes(llm), cpu_batches)
        self.device = self.usual.plan.encoder_device
        if ranks.is_main:
            note_environment(options.acceleration)
            if options.acceleration.step_cache and (options.batch_size or 1) > 1:
                note("--batch-size is left out: a step cache would make an image depend on it.")
            for caution in image_cautions(setups.usual.settings()):
                note(caution)
        self._own = {}
        for name, setup in setups.own.items():
            with in_arm(name):
                self._own[name] = self._place(setup, f"Arm {name}. ")

    def _llm_gigabytes(self, llm: ChatOptions | None) -> float:
        """The size of an LLM that would sit beside the text encoder while images are generated."""
        may_split = len(self._devices) > 1 or self.setups.options.placement.layout == "split"
        is_used = any(spec.uses_llm for spec in self.setups.methods.values())
        if not (may_split and is_used and llm and not llm.url):
            return 0.0
        name = separate_llm(llm, self.setups.usual.model.family, borrow=self._borrow)
        return chat_gigabytes(name) * _SHRINKAGE[llm.quantization] if name else 0.0

    def _place(
        self, setup: ImageSetup, start: str, llm: float = 0.0, cpu_batches: bool = False
    ) -> ImageGenerator:
        options, ranks, model = self.setups.options, self.ranks, setup.model
        interactive = self.setups.task == "compare"
        plan = plan_for(
            model,
            self._devices,
            setup.sampling,
            options.placement,
            interactive=interactive,
            llm=llm,
        )
        model.acceleration.check(model.family.pipeline, plan, options.batch_size)
        plan = plan if cpu_batches else plan.exact()
        generator = ImageGenerator(setup, plan, options.batch_size, ranks)
        rank = f"Rank {ranks.index} of {ranks.count}. " if ranks.count > 1 else ""
        note(rank + start + generator.describe())
        if ranks.is_main:
            note(start + model.rules.describe(setup.sampling))
        return generator

    def fits(self, text: str) -> bool:
        """Whether the text encoder takes the text whole."""
        return not self.setups.overflow()(text, None)

    def open_arms(self, options: MethodOptions, methods: Methods, scheme: Scheme) -> Arms:
        """The methods, with their LLM beside the text encoder, or as it."""

        def text_encoder() -> tuple[Any, Any]:
            return self.usual.encoder().text_encoder, self.usual.encoder().tokenizer

        model = self.setups.usual.model
        borrow = (model.source, text_encoder) if self._borrow else None
        return open_arms(
            options,
            methods,
            scheme,
            model.family,
            device=self.device,
            fits=self.fits,
            borrow=borrow,
            task=self.setups.task,
        )

    def require(self, run: Run, arms: Arms) -> None:
        """Refuse to add to a run whose settings, weights or functions were other ones."""
        self.setups.require(run, arms.names)
        arms.require(run)
        for name in arms.names:
            self._replay_images(run, name)

    def require_dtype(self, run: Run) -> None:
        self.usual.require_dtype(run)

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
        """Give each of these arms, prompts and seeds an image, and return how many lack one.

        With `image_seeds`, the requests of the other seeds are only written.
        """
        wanted = image_seeds or seeds
        keys = [(name, p.text, seed) for p in prompts for name in names for seed in wanted]
        if missing := sum(not run.has_image(key) for key in keys):
            self.usual.require_dtype(run)
        writers = arms.only(names)
        rows, fit = self.ranks.smallest(arms.rows), self.setups.fit
        stage = request_stage(run, writers, prompts, seeds, rows=rows, suite=suite, fit=fit)
        if self.usual.overlaps:
            written = stream_stage(stage)
            # Every method's first turn comes first, so that its LLM loads before a thread starts.
            for _ in islice(written, len(writers.methods)):
                pass
            rest = (request for batch in written for request in batch if request.seed in wanted)
            requests = chain(stored_requests(run, names, prompts, wanted), rest)
            self.generate(run, requests, reuse_from, missing)
        else:
            run_stage(stage, self.ranks)
            self.ranks.synchronise(run)
            self.generate(run, stored_requests(run, names, prompts, wanted), reuse_from)
        return self.ranks.broadcast(sum(not run.has_image(key) for key in keys))

    def generate(
        self,
        run: Run,
        requests: Iterable[Request],
        reuse_from: Sequence[Run] = (),
        expected: int = 0,
    ) -> None:
        """Give every request its image. An identical request's is copied, from `reuse_from` too."""
        alike = [other for other in reuse_from if _image_settings(other) == _image_settings(run)]
        every: list[Request] = []

        def ordinary() -> Iterator[Request]:
            for request in requests:
                every.append(request)
                if request.method not in self._own:
                    yield request

        try:
            # These come first: nothing that an arm's code does to this process can then reach them.
            self.usual.generate(run, to_generate(run, ordinary(), alike), expected)
            for name, generator in self._own.items():
                own = [request for request in every if request.method == name]
                with in_arm(name):
                    self._copy_renamed(run, name, own, alike)
                    generator.generate(run, to_generate(run, own, alike), len(own))
                    self._replay_images(run, name, is_fresh=True)
        finally:
            _record_tiling(run)
        if self.ranks.is_main:
            copy_identical(run, every, alike)
            _record_tiling(run)
        self.ranks.synchronise(run)

    def _copy_renamed(
        self, run: Run, name: str, requests: Sequence[Request], others: Sequence[Run]
    ) -> None:
        """Copy the images of an arm whose `generate` was defined alike under another name.

        The function must also give two of them again, since it may read other files.
        """
        method, generator = self.setups.methods[name].own, self._own[name]
        if not (method and method.generate and method.repeatable and self.ranks.count == 1):
            return
        missing = [request for request in requests if not run.has_image(request.key)]
        for holder, arm in _twins(run, name, [run, *others]):
            if pairs := list(_same_requests(missing, holder, arm)):
                is_same = _gives_again(generator, holder, pairs[:_REPLAYED])
                release_memory()
                for request, sample in pairs if is_same else ():
                    copy_sample(run, request, holder, sample)
                return

    def _replay_images(self, run: Run, name: str, *, is_fresh: bool = False) -> None:
        """Check the `generate` function of an arm, if it has one, against its stored images."""
        method, generator = self.setups.methods[name].own, self._own.get(name)
        if not (method and method.generate and generator and self.ranks.is_main):
            return
        made = [s.request for k, s in run.samples.items() if k[0] == name and run.has_image(k)]
        requests = to_replay(run, method, "images", made, is_fresh)[:_REPLAYED]
        if requests and run.dtype == generator.plan.dtype:
            _replay(run, method, generator, requests, is_fresh)
            release_memory()


def trial_round(
    runs: Mapping[str, Run],
    prompts: Sequence[Prompt],
    seeds: Sequence[int],
    generate: Callable[[Prompt, int], int],
    ranks: Ranks,
) -> bool:
    """Before long work, generate one image in each arm, and return whether that was done.

    A bad model, LoRA or card then shows in minutes. `runs` has each arm's run, and `generate` gives
    a prompt the images of one seed and counts those that failed.
    """
    missing = {
        prompt: [
            seed
            for seed in seeds
            if not all(run.has_image((arm, prompt.text, seed)) for arm, run in runs.items())
        ]
        for prompt in prompts
    }
    left = [(prompt, own[0]) for prompt, own in missing.items() if own]
    is_long = len(left) > 1 and sum(map(len, missing.values())) * len(runs) > _LONG_RUN
    # A prompt that has its requests and no image may be one that fails every time.
    left.sort(key=lambda x: all((arm, x[0].text, x[1]) in r.requests for arm, r in runs.items()))
    if not (tried := ranks.broadcast(left[:_TRIAL_PROMPTS] if is_long else [])):
        return False
    if ranks.is_main:
        note("Trying one prompt through every stage first.")
    if any(not generate(prompt, seed) for prompt, seed in tried):
        return True
    for arm, run in runs.items():
        run.reload()
        if arm in run.methods and not any(method == arm for method, _, _ in run.samples):
            raise stopped(
                f"The arm {arm} failed on each of the {len(tried)} prompts that it tried."
            )
    return False


def _twins(run: Run, name: str, holders: Sequence[Run]) -> Iterator[tuple[Run, str]]:
    def identity(holder: Run, arm: str) -> tuple[Any, Any]:
        definition = holder.facts.get(AUDIT, {}).get("definitions", {}).get(arm, {})
        return definition.get("shape"), holder.settings.get(f"images/{arm}")

    for holder in holders if identity(run, name)[0] else ():
        alike = (arm for arm in holder.methods if identity(holder, arm) == identity(run, name))
        yield from ((holder, arm) for arm in alike if arm != name)


def _same_requests(
    requests: Iterable[Request], holder: Run, arm: str
) -> Iterator[tuple[Request, Sample]]:
    """Each request with the image that another arm made from the same texts and seed."""
    for request in requests:
        if holder.has_image(key := (arm, request.prompt.text, request.seed)):
            theirs = holder.requests[key]
            if (theirs.text, theirs.system_prompt) == (request.text, request.system_prompt):
                yield request, holder.samples[key]


def _gives_again(
    generator: ImageGenerator, holder: Run, pairs: Iterable[tuple[Request, Sample]]
) -> bool:
    plan = generator.plan
    denoiser = generator.setup.model.load_denoiser(plan.denoiser_devices[0], plan)
    return all(
        _equal(
            generator.images(denoiser, [request])[0].image, open_image(holder.folder / one.image)
        )
        for request, one in pairs
    )


def _equal(first: Any, second: Any) -> bool:
    """Another number of threads moves a pixel by one level."""
    one, other = np.asarray(first, dtype=int), np.asarray(second, dtype=int)
    return one.shape == other.shape and bool(np.abs(one - other).max() <= 1)


def _replay(
    run: Run, method: Method, generator: ImageGenerator, requests: list[Request], is_fresh: bool
) -> None:
    """The stock pipeline's image is a control: another kind of GPU changes every image."""
    setup, plan = generator.setup, generator.plan
    denoiser = setup.model.load_denoiser(plan.denoiser_devices[0], plan)

    def image_by(function: Callable[..., Any] | None, request: Request) -> np.ndarray:
        other = ImageGenerator(replace(setup, function=function), plan)
        return np.asarray(other.images(denoiser, [request])[0].image, dtype=int)

    def stored(request: Request) -> np.ndarray:
        return np.asarray(open_image(run.folder / run.samples[request.key].image), dtype=int)

    sample = Request(Prompt("a person"), method.name, 0, "a person")
    control = digest(image_by(lambda pipe, **a: pipe(**a).images[0], sample).tolist())
    is_alike = repeatability(run, method.name).get("control") in (None, control)
    replay = Replay("images", lambda r: image_by(setup.function, r), stored, _equal, _REPLAYED)
    if is_alike or all(_equal(replay.again(request), stored(request)) for request in requests):
        replay.check(run, method, requests, is_fresh)
        record_repeatability(run, method.name, control=control)
    else:
        note(f"This machine rounds differently, so {method.name} cannot be checked for an edit.")
        record_repeatability(run, method.name, images=False)


def _image_settings(run: Run) -> tuple[Any, ...]:
    return run.settings.get("image"), run.dtype


def _record_tiling(run: Run) -> None:
    tiled = sum(sample.tiled for sample in list(run.samples.values()))
    if tiled or "tiled_decoding" in run.facts:
        run.record("tiled_decoding", tiled)


def note_outcome(run: Run, requests: Sequence[Request]) -> None:
    """Say what became of these requests, and what their arms' numbers will be cautioned of."""
    note_statuses(requests)
    samples = (run.samples[request.key] for request in requests if request.key in run.samples)
    if blanks := Counter(sample.blank for sample in samples if sample.blank):
        counts = ", ".join(f"{count} {why}" for why, count in sorted(blanks.items()))
        note(f"Blank images, which count as abstentions: {counts}.")
    for method in dict.fromkeys(request.method for request in requests):
        for caution in arm_cautions(run, method, method):
            note(f"Warning: {caution}")
    if run.miniature:
        note_miniature()
