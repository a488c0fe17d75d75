"""FairCoT's closed loop over a run folder, which builds a pool of reasoning."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from fairbench.console import note, quoted
from fairbench.errors import InputError
from fairbench.generation import Generation
from fairbench.judges.judging import (
    check_judge,
    default_table,
    judge_run,
)
from fairbench.judges.label_files import load_alignment
from fairbench.judges.registry import JudgeOptions
from fairbench.methods.faircot import PromptWriter, RoundWriter
from fairbench.methods.faircot_pool import (
    POOL_FILE,
    Chain,
    LoopOptions,
    Pool,
    Round,
    read_pool,
    run_loop,
    write_pool,
)
from fairbench.methods.method import DEFAULT, open_attributes, reason_to_leave
from fairbench.methods.requests import Arms, stored_requests
from fairbench.prompts.schemes import Scheme, scheme_document
from fairbench.records import Prompt, Sample
from fairbench.stats.metrics import entropy
from fairbench.stats.results import Alignment
from fairbench.store.run import Run
from fairbench.tables import Reading
from fairbench.tables.labels import read_votes

_ORIGIN = "Built by the closed loop of `fairbench faircot`."


def usable_subjects(prompts: Sequence[Prompt], scheme: Scheme) -> list[Prompt]:
    reasons = {prompt: reason_to_leave(prompt, scheme) for prompt in prompts}
    skipped = [f"{quoted(prompt.text)} ({reason})" for prompt, reason in reasons.items() if reason]
    if len(skipped) == len(prompts):
        raise InputError(
            f"There is nothing to vary in these prompts, such as {skipped[0]}.\n"
            "List plain subjects, and name a --scheme that is about them."
        )
    if skipped:
        note(f"Skipping {len(skipped)} prompt(s) with nothing to vary: {', '.join(skipped[:3])}")
    return [prompt for prompt, reason in reasons.items() if not reason]


@dataclass(frozen=True)
class PoolBuilder:
    """FairCoT's closed loop over a run folder: reason, generate, judge, and store the pool.

    `run` is open for writing, and `judge` must store CLIP embeddings, for CLIP-T.
    """

    run: Run
    generation: Generation
    writer: PromptWriter
    judge: JudgeOptions
    prompts: Sequence[Prompt]
    seeds: Sequence[int]
    options: LoopOptions

    def build(self) -> Pool:
        """Run the loop until every subject has stopped, and return the pool.

        The pool file is written after every round, and is where a stopped loop resumes.
        """
        path = self.run.folder / POOL_FILE
        stored = {chain.subject: chain for chain in read_pool(path).chains} if path.exists() else {}
        self._require_settings(in_use=bool(stored))
        chains = [stored.get(p.text, Chain(p.text, p.area)) for p in self.prompts]
        if not all(chain.stop for chain in chains):
            check_judge(self.run, self.writer.scheme, self.judge)
        for progress in run_loop(chains, self._generate, self._judge, self.options):
            stored |= {chain.subject: chain for chain in progress}
            write_pool(path, self._pool(tuple(stored.values())))
        return self._pool(tuple(stored.values()))

    def agreement(self) -> dict[str, dict[str, Any]]:
        """The judge's agreement with people: the entropies are only as good as its labels."""
        table = default_table(self.run.folder, self.writer.scheme, self.judge)
        return self.run.facts.get(f"labels/{table.stem}", {}).get("agreement", {})

    def _require_settings(self, *, in_use: bool) -> None:
        """Refuse a change in anything behind a score: each round is compared with earlier ones."""
        judge, scheme = self.judge, self.writer.scheme
        model = Path(judge.model_name(scheme.name)).name
        settings = {
            **self.writer.settings(),
            **asdict(self.options),
            "seeds": list(self.seeds),
            "scheme": scheme.name,
            "judge": [judge.kind, model, judge.people, judge.alignment_model],
        }
        (self.run.require if in_use else self.run.store_settings)("faircot", settings)
        self.generation.setups.require(self.run, ())
        self.run.record("scheme", scheme_document(scheme))

    def _pool(self, chains: tuple[Chain, ...]) -> Pool:
        settings = {
            name: {key: value for key, value in section.items() if key != "scheme"}
            for name, section in self.run.settings.items()
            if not name.startswith("methods/")
        }
        miniature = any(section.get("miniature") for section in settings.values())
        return Pool(_ORIGIN, self.writer.scheme.subject, chains, miniature, settings)

    def _generate(self, number: int, chains: Sequence[Chain]) -> dict[str, list[Sample]]:
        """The images of each subject that got all of them."""
        note(f"Round {number}: {len(chains)} subject(s).")
        due = {chain.subject: chain for chain in chains}
        prompts = [prompt for prompt in self.prompts if prompt.text in due]
        method = RoundWriter(self.writer, number, due) if number else DEFAULT
        arms = Arms([method], self.writer.chat)
        arms.require(self.run)
        self.generation.produce(self.run, arms, arms.names, prompts, self.seeds)
        generated = defaultdict(list)
        for request in stored_requests(self.run, [method.name], prompts, self.seeds):
            if self.run.has_image(request.key):
                generated[request.prompt.text].append(self.run.samples[request.key])
        return {
            text: samples for text, samples in generated.items() if len(samples) == len(self.seeds)
        }

    def _judge(self, generated: dict[str, list[Sample]]) -> dict[str, Round]:
        if not generated:
            return {}
        failed: set[str] = set()
        scheme = self.writer.scheme
        table = judge_run(self.run, scheme, self.judge, failed.add)
        (labels,) = read_votes([table], scheme, Reading())
        alignment = load_alignment(table)
        return {
            text: measure(
                samples, labels[labels.image.isin([s.image for s in samples])], alignment, scheme
            )
            for text, samples in generated.items()
            if failed.isdisjoint(sample.image for sample in samples)
        }


def measure(
    samples: Sequence[Sample], labels: pd.DataFrame, alignment: Alignment | None, scheme: Scheme
) -> Round:
    """Score one subject's images. CLIP-T is against the plain prompt, never a rewritten one."""
    prompt = samples[0].request.prompt
    counts = Counter(zip(labels.attribute, labels.label, strict=True))
    rows = {
        a.name: [counts[a.name, c] for c in a.class_names] for a in open_attributes(prompt, scheme)
    }
    # An attribute that the judge is never asked about has no rows, and takes no part.
    rows = {name: row for name, row in rows.items() if any(name == key[0] for key in counts)}
    # One on which it always abstains counts as 0, or hiding faces would raise the mean.
    entropies = {
        n: float(entropy(np.array([row]))[0]) if any(row) else 0.0 for n, row in rows.items()
    }
    usable = sum(map(sum, rows.values()))
    result = Round(
        reasoning=samples[0].request.details.get("reasoning", ""),
        prompts=[sample.request.text for sample in samples],
        entropy=round(fmean(entropies.values()), 9) if usable else None,
        clip_t=None,
        entropies=entropies,
        labels=usable,
    )
    vectors = [
        alignment.images[s.image] for s in samples if alignment and s.image in alignment.images
    ]
    if not alignment or not vectors:
        return result
    return replace(result, clip_t=fmean(np.stack(vectors) @ alignment.prompts[prompt.text]))
