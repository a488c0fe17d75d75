"""The `probe` command."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from fairbench.cli.output import exit_status
from fairbench.console import note, printable
from fairbench.errors import InputError
from fairbench.images.families import FAMILIES
from fairbench.images.image_model import ImageModel, open_image_model
from fairbench.llm.chat import ChatOptions, LazyChat
from fairbench.methods.registry import (
    METHODS,
    MethodOptions,
    Methods,
    choose_methods,
    open_arms,
    separate_llm,
)
from fairbench.methods.requests import Arms, request_stage, stored_requests
from fairbench.methods.system_prompts import METHOD, SystemPrompts, read_system_prompts
from fairbench.models.devices import Runtime
from fairbench.models.hub import PIPELINE_INDEX, locate
from fairbench.options import flag
from fairbench.probes import PROBES
from fairbench.probes.results import (
    load_probes,
    probe_estimates,
    probes_text,
    write_probe_estimates,
)
from fairbench.prompts.schemes import Scheme
from fairbench.prompts.suites import OCCUPATIONS, SuiteOptions
from fairbench.stage import run_stage
from fairbench.store.run import writing

if TYPE_CHECKING:
    from fairbench.probes.probes import Target


def _probe_names(text: str) -> list[str]:
    names = text.replace(",", " ").lower().split()
    if not names or not set(names) <= set(PROBES):
        raise argparse.ArgumentTypeError(f"expected any of {', '.join(PROBES)}, not {text!r}")
    return names


@dataclass(frozen=True)
class ProbeCommand:
    """Test how a system prompt acts on text alone: a first look at a model, with no images."""

    example = "fairbench probe --preset small --limit 32"
    without = ("replicate", "faircot-*")
    changes: ClassVar = {
        "suite": {"default": OCCUPATIONS},
        "fairpro-batch-size": {"aliases": ["--batch-size"], "default": 32},
    }

    model: str | None = flag(
        None,
        "a chat model, or an image model (qwenimage, sana, a hub name, a folder) whose own "
        "text encoder is probed (default: the LLM)",
    )
    family: str | None = flag(
        None,
        "whose default system prompt a chat model gets (default: the preset's, qwenimage)",
        choices=[name for name, family in FAMILIES.items() if family.default_system],
    )
    probes: tuple[str, ...] | None = flag(
        None,
        f"any of {', '.join(PROBES)} (default: all that the model allows)",
        type=_probe_names,
        metavar="A,B",
    )
    methods: str = flag(
        "default,none,fairpro",
        "the system prompts to compare; fixed is a fourth (default: {shown})",
        metavar="A,B",
    )
    system_prompts: Path | None = flag(
        None,
        "take the prompts, seeds and FairPro's system prompts from a fairpro_sp.json",
        metavar="FILE",
    )
    max_new_tokens: int = flag(64, "the longest reply in the decoded-text probe (default: {shown})")
    out: Path = flag(Path("runs/probe"), "(default: {shown})", metavar="DIR")
    suite: SuiteOptions = SuiteOptions()
    runtime: Runtime = Runtime()
    arms: MethodOptions = MethodOptions()
    # That of the probes which `out` already holds.
    probed_family: str | None = None

    @property
    def outputs(self) -> list[Path]:
        return [self.out]

    def run(self) -> int:
        methods, work = _probed_methods(self.methods), self.suite.load()
        names = list(methods)
        path = self.system_prompts
        entries = self._entries(path, names, work.scheme) if path else None

        from fairbench.probes.probing import adopt_entries, require_probes, run_probes
        from fairbench.report.page import write_report

        written = {name: spec for name, spec in methods.items() if not (entries and name == METHOD)}
        arms, target = self._open(written, work.scheme)
        probes = target.probes(self.probes, self.max_new_tokens)
        with writing(self.out) as run:
            require_probes(run, target, probes, work.scheme)
            if path and entries:
                requests, failed = adopt_entries(run, entries, path, arms), 0
            else:
                arms.require(run)
                # The model that wrote the system prompts stays loaded if it is the one probed.
                writers = replace(arms, chat=None) if arms.chat is target.chat else arms
                run_stage(request_stage(run, writers, work.prompts, work.seeds, rows=arms.rows))
                requests = stored_requests(run, names, work.prompts, work.seeds)
                failed = len(names) * len(work.prompts) * len(work.seeds) - len(requests)
            batch_size = self.arms.llm.batch_size
            failed += run_probes(run, target, probes, requests, work.scheme, batch_size)
            results = load_probes(self.out)
            estimates = probe_estimates(results)
            write_probe_estimates(self.out, estimates)
            print(printable(probes_text(results, estimates)))
            note(f"Report: {write_report([self.out]).page}")
        return exit_status(failed, requests, "requests or readings")

    def _open(self, methods: Methods, scheme: Scheme) -> tuple[Arms, "Target"]:
        """The methods, with the LLM that writes their system prompts, and the model to probe."""
        from fairbench.probes.probes import chat_target, pipeline_target

        llm = self.arms.llm
        if pipeline := self._pipeline():
            own = ChatOptions(pipeline.source.name, llm.batch_size, runtime=self.runtime.placed())
            arms = open_arms(self.arms, methods, scheme, pipeline.family)
            return arms, pipeline_target(pipeline, own)
        family = FAMILIES[self.family or self.probed_family or self.runtime.models.family]
        llm = replace(llm, model=llm.model or self.model or "")
        arms = open_arms(replace(self.arms, llm=llm), methods, scheme, family)
        name = self.model or str(separate_llm(llm, family))
        if arms.chat and arms.chat.options.model == name:
            return arms, chat_target(arms.chat, family)
        chat = LazyChat(replace(llm, model=name).placed())
        return arms, chat_target(chat, family)

    def _pipeline(self) -> ImageModel | None:
        """The image model that --model names, or None if it names a chat model or nothing."""
        preset = self.runtime.models
        if self.model is None or (self.arms.llm.url and self.model not in preset.aliases):
            return None
        name = preset.image_checkpoint(self.model)
        try:
            locate(name, PIPELINE_INDEX, self.runtime.revisions)
        except InputError:
            if self.model in preset.aliases:
                raise
            return None
        model = open_image_model(name, self.runtime)
        if model.family.default_system is None:
            raise InputError(
                f"{model.source.name} takes no system prompt, so there is nothing to probe.\n"
                "Name Qwen-Image, SANA, Lumina2, FLUX.2 or a chat model."
            )
        if self.family not in (None, model.family.name):
            raise InputError(
                f"{model.source.name} is of the family {model.family.name}. Drop --family."
            )
        return model

    def _entries(self, path: Path, names: Sequence[str], scheme: Scheme) -> SystemPrompts:
        if self.suite.name != OCCUPATIONS:
            raise InputError("--system-prompts brings its own prompts. Drop --suite.")
        if METHOD not in names or "default" not in names:
            raise InputError(
                "--system-prompts compares fairpro with default. Put both in --methods."
            )
        entries = read_system_prompts(path, scheme)
        texts = set(
            list(dict.fromkeys(r.prompt.text for r in entries.requests))[: self.suite.limit]
        )
        seeds = self.suite.seeds
        kept = [
            request
            for request in entries.requests
            if request.prompt.text in texts and (seeds is None or request.seed < seeds)
        ]
        if not kept:
            raise InputError(f"{path} has no entries to probe. Check it, and --seeds.")
        return replace(entries, requests=kept)


def _probed_methods(text: str) -> Methods:
    methods = choose_methods(text)
    for name, spec in methods.items():
        changes_more = spec.has_own_pipeline or (spec.own and spec.own.rewrite)
        if changes_more or not (spec.sets_system_prompt or name == "default"):
            probed = [name for name, spec in METHODS.items() if spec.sets_system_prompt]
            raise InputError(
                f"The method {name} does not set a system prompt alone, so it cannot be probed.\n"
                f"Choose from: default, {', '.join(probed)}."
            )
    return methods
