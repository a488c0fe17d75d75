"""What an audit would refuse, as far as that is known without weights, a GPU or the run's lock."""

import io
from contextlib import redirect_stderr
from dataclasses import asdict, replace
from typing import Any

from fairbench.errors import InputError
from fairbench.experiment.remember import served_table
from fairbench.generation.settings import chosen_sampling, open_generator
from fairbench.judges.judge import JudgeContext
from fairbench.judges.judging import default_table
from fairbench.judges.label_files import LabelFile
from fairbench.judges.runner import JudgeRunner
from fairbench.methods.fingerprint import fingerprint
from fairbench.methods.registry import MethodSpec
from fairbench.methods.requests import CHANGED_ARM, Arms, require_methods
from fairbench.models import readiness
from fairbench.models.llm import LazyChat
from fairbench.models.lora import locate_lora
from fairbench.models.placement import DoesNotFit, PlacementOptions
from fairbench.models.recognition import is_path, no_such_path
from fairbench.models.sampling import SamplingRules
from fairbench.models.sizes import parameters_in_name
from fairbench.needs import Needs
from fairbench.prompts.schemes import Scheme
from fairbench.store.run import Run, is_run, require_writable


class UnsavedRun(Run):
    """A run that changes in memory only, and is empty if the folder holds none yet."""

    def reload(self) -> None:
        if is_run(self.folder):
            super().reload()
            return
        require_writable(self.folder)
        self.manifest = {"settings": {}, "facts": {}}
        self.prompts, self.requests, self.samples = {}, {}, {}

    def _save_manifest(self) -> None:
        pass


def check(needs: Needs, run: UnsavedRun, scheme: Scheme) -> Arms:
    """Raise what the audit would raise before generating, and return its methods, built."""
    needs.check_methods()
    for lora in filter(readiness.is_at_hand, needs.loras):
        locate_lora(lora)
    # Its notes describe a plan for this CPU, which the audit need not follow.
    with redirect_stderr(io.StringIO()):
        if not _check_generator(needs, run):
            _check_image_flags(needs, run)
    methods = {name: _without_hub(spec, run, name) for name, spec in needs.methods.items()}
    arms = needs.arms(methods, scheme, run.settings)
    require_methods(run, arms.methods)
    if not needs.scorer:
        _check_judge(needs, run)
    return arms


def _check_generator(needs: Needs, run: Run) -> bool:
    """The audit's own check. False if that needs a download, a GPU or more memory."""
    image = needs.options.image
    if needs.known or needs.acceleration.attention:
        return False
    if not all(map(readiness.is_at_hand, needs.loras)):
        return False
    image = replace(
        image,
        placement=PlacementOptions(),
        acceleration=replace(image.acceleration, compile=False),
        runtime=image.runtime.on("cpu"),
    )
    try:
        generator = open_generator(
            image, run.folder, needs.methods, pipeline_classes=bool(needs.scorer)
        )
    except InputError as error:
        if not any(isinstance(one, DoesNotFit) for one in (error, error.__cause__)):
            raise
        return False
    generator.require(run, list(needs.methods))
    return True


def _check_image_flags(needs: Needs, run: Run) -> None:
    """Hold the model's name and the flags that are given to the stored settings."""
    image, stored = needs.options.image, run.settings.get("image", {})
    if needs.known:
        rules = SamplingRules(needs.model_name, needs.family, {}, lambda _: {})
    else:
        rules = needs.model.rules
    rules = replace(rules, loras=(image.lora,) if image.lora else ())
    usual = {"steps": needs.options.runtime.models.steps}
    resolved = rules.resolve(vars(image.sampling), usual, stored)
    rules.check_distilled(resolved, chosen_sampling(image, stored))
    sampling = asdict(resolved)
    wanted = {name: sampling[name] for name, v in vars(image.sampling).items() if v is not None}
    wanted["model"] = rules.name
    changes = needs.acceleration.settings()
    wanted |= {name: changes.get(name) for name in vars(needs.acceleration)}
    if image.noise:
        wanted["noise"] = None if image.noise == "shared" else image.noise
    if bool(image.lora) != ("loras" in stored):
        wanted["loras"] = image.lora
    elif image.lora and readiness.is_at_hand(image.lora):
        wanted["loras"] = [locate_lora(image.lora, stored["loras"][0]).settings()]
    run.require("image", stored | wanted, in_use=bool(run.samples))
    used = {method for method, _, _ in run.samples}
    for own in (spec.own for name, spec in needs.methods.items() if spec.own and name in used):
        section, code = f"images/{own.name}", own.generate and fingerprint(own.generate)
        settings = run.settings.get(section, {}) | {"generate": code}
        run.require(section, settings, hint=CHANGED_ARM.format(own.name))


class _NamedChat(LazyChat):
    """An LLM on the hub, which is not asked: a run pins the revision of the name that it stored."""

    def settings(self) -> dict[str, Any]:
        stored = self._stored or {}
        return {
            "model": self.options.model,
            **{name: stored.get(name) for name in ("revision", "miniature")},
            "quantization": self.options.quantization,
            "served": False,
        }

    def parameters(self) -> float | None:
        return parameters_in_name(self.options.model)


def _without_hub(spec: MethodSpec, run: Run, name: str) -> MethodSpec:
    def named(chat: LazyChat) -> LazyChat:
        model = chat.options.model
        if chat.options.url or readiness.is_local(model) or is_path(model):
            return chat
        return _NamedChat(chat.options, run.settings.get(f"methods/{name}"))

    return replace(spec, build=lambda c: spec.build(replace(c, chat=lambda: named(c.chat()))))


def _check_judge(needs: Needs, run: Run) -> None:
    judge, scheme = needs.judge, needs.work.scheme
    if served_table(run, list(needs.methods), needs.work, judge):
        return
    file = LabelFile(default_table(run.folder, scheme, judge), run)
    names = [row.name for row in needs.judge_downloads()]
    for name in filter(is_path, names):
        raise no_such_path(name)
    # Building a judge may download its weights.
    if file.stored and not judge.url and all(map(readiness.is_cached, names)):
        context = JudgeContext(judge, scheme, run.folder / "embeddings", file.stored)
        file.check(JudgeRunner(context).settings())
