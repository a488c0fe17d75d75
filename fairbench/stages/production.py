"""The first two stages in a row, in the order that the placement calls for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fairbench.errors import InputError
from fairbench.methods.method import Method
from fairbench.models.llm import LazyChat
from fairbench.prompts.schemes import Scheme
from fairbench.records import Prompt
from fairbench.stages.drawing import Studio
from fairbench.stages.requests import (
    ROWS,
    note_statuses,
    stored_requests,
    stream_requests,
    write_requests,
)
from fairbench.store.run import Run, is_run, stored_settings


@dataclass(frozen=True)
class Work:
    """What to draw, and the scheme under which the prompts' stated classes were read."""

    suite: str
    scheme: Scheme
    prompts: Sequence[Prompt]
    seeds: Sequence[int]


@dataclass(frozen=True)
class Arms:
    """The methods to compare, and the LLM that they share if any of them needs one.

    `replicate` says that they run under the FairPro authors' settings.
    """

    methods: Sequence[Method]
    chat: LazyChat | None = None
    replicate: bool = False

    @property
    def names(self) -> list[str]:
        return [method.name for method in self.methods]

    @property
    def rows(self) -> int:
        return self.chat.options.batch_size if self.chat else ROWS

    def close(self) -> None:
        if self.chat:
            self.chat.close()


def produce(
    run: Run,
    studio: Studio,
    arms: Arms,
    prompts: Sequence[Prompt],
    seeds: Sequence[int],
    twins: Sequence[Run] = (),
) -> int:
    """Give every method, prompt and seed an image, and return how many are still without."""
    studio.require(run)
    record_replicate(run, arms.replicate)
    total = len(arms.methods) * len(prompts) * len(seeds)
    if studio.overlaps:
        flowing = stream_requests(run, arms.methods, prompts, seeds, arms.rows)
        done = sum(run.has_image(r.key) for r in stored_requests(run, arms.names, prompts, seeds))
        undrawn = studio.draw(run, flowing, twins, expected=total - done)
        arms.close()
    else:
        write_requests(run, arms.methods, prompts, seeds, rows=arms.rows, ranks=studio.ranks)
        arms.close()
        undrawn = studio.draw(run, stored_requests(run, arms.names, prompts, seeds), twins)
    requests = stored_requests(run, arms.names, prompts, seeds)
    if studio.ranks.is_main:
        note_statuses(requests)
    return total - len(requests) + undrawn


def record_replicate(run: Run, replicate: bool) -> None:
    """A run that never had the FairPro authors' settings has no such section."""
    if replicate or "replicate" in run.settings:
        settings = {"settings_of": "FairPro (Park et al.)"} if replicate else {}
        run.require("replicate", settings, in_use=False)


def require_replicate(folder: Path, replicate: bool) -> None:
    """Refuse to mix work made under the FairPro authors' settings with work made under ours."""
    differs = bool(stored_settings(folder).get("replicate")) != replicate
    if differs and is_run(folder) and Run(folder).requests:
        raise mixing_error(folder, replicate)


def mixing_error(path: Path, replicate: bool) -> InputError:
    was, cure = ("without", "Drop") if replicate else ("with", "Add")
    return InputError(
        f"{path} was made {was} --replicate.\n"
        f"{cure} the flag to resume it, or write to a new place."
    )
