"""The image model and the sampling of each arm, found without a device or weights."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache

from fairbench.errors import InputError
from fairbench.images.options import (
    ImageOptions,
    ImageSetup,
    choose_sampling,
    open_model,
    with_own_model,
)
from fairbench.methods.own import Method, guarded
from fairbench.methods.registry import (
    AuthorsTask,
    Methods,
    require_system_prompt,
)
from fairbench.methods.truncation import Overflow, fitted
from fairbench.records import Request
from fairbench.store.run import Run


@dataclass(frozen=True)
class Setups:
    """The image model of each method, found without a device and without weights.

    `own` has the arms that need a pipeline of their own. Each is loaded afresh and freed, so that
    arms cannot affect each other.
    """

    options: ImageOptions
    methods: Methods
    task: AuthorsTask
    usual: ImageSetup
    own: Mapping[str, ImageSetup]
    _overflows: dict[str, Overflow] = field(default_factory=dict)

    def require(self, run: Run, names: Iterable[str]) -> None:
        """Store the settings of these arms' images, or refuse ones that have changed."""
        run.require("image", self.usual.settings())
        for name in names:
            if name in self.methods and (method := self.methods[name].own):
                settings = self.own[name].settings() if method.model or method.lora else {}
                if method.lora and not method.model:
                    settings = {"loras": settings["loras"]}
                function = {"generate": True} if method.generate else {}
                run.require(f"images/{name}", settings | function)

    def overflow(self, arm: str = "") -> Overflow:
        if arm not in self._overflows:
            # A prompt's seeds mostly share their text.
            self._overflows[arm] = lru_cache(1024)(self.own.get(arm, self.usual).model.overflow)
        return self._overflows[arm]

    def fit(self, request: Request) -> Request:
        """The request as its arm's text encoder can take it."""
        spec = self.methods.get(request.method)
        own = spec.own if spec else None
        # A user's function may encode a long text in a way of its own.
        fall_back = not (own and own.generate)
        return fitted(request, self.overflow(request.method), shorten=not own, fall_back=fall_back)


def open_setups(
    options: ImageOptions,
    methods: Methods,
    task: AuthorsTask = "benchmark",
    *,
    borrow: bool = False,
) -> Setups:
    """Find each method's image model, and refuse a method or a sampling that it cannot take.

    `borrow` lets the text encoder be the LLM.
    """
    model = replace(open_model(options), encoder_writes=borrow)
    ordinary = {name: spec for name, spec in methods.items() if not spec.has_own_pipeline}
    require_system_prompt(ordinary, model.family.default_system, model.source.name)
    sampling = choose_sampling(options, model, as_classes=task != "benchmark")
    model.rules.check_distilled(sampling, {*options.given_sampling, *options.run_sampling})
    usual, own = ImageSetup(model, sampling, options.noise), {}
    for name, spec in methods.items():
        if spec.own and spec.has_own_pipeline:
            with in_arm(name):
                own[name] = _own_setup(options, usual, spec.own)
                default_system = own[name].model.family.default_system
                require_system_prompt({name: spec}, default_system, own[name].model.source.name)
    return Setups(options, methods, task, usual, own)


def _own_setup(options: ImageOptions, usual: ImageSetup, method: Method) -> ImageSetup:
    named = with_own_model(options, os.fspath(method.model)) if method.model else options
    model = replace(open_model(named, [os.fspath(method.lora or "")]), encoder_writes=False)
    sampling = usual.sampling
    if model.family.pipeline != usual.model.family.pipeline:
        sampling = choose_sampling(replace(options, run_sampling={}), model, as_classes=False)
    if method.generate:
        # The function may choose its own steps.
        function = guarded(method.generate, f"The generate of {method.name}")
        return ImageSetup(model.whole(), sampling, usual.noise, function)
    model.rules.check_distilled(sampling, options.given_sampling)
    return ImageSetup(model, sampling, usual.noise)


@contextmanager
def in_arm(name: str) -> Iterator[None]:
    """Say which arm a refusal is about."""
    try:
        yield
    except InputError as error:
        error.args = (f"The arm {name}: {error}",)
        raise
