"""The options of an audit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from fairbench.geneval.results import RESULTS_NAME
from fairbench.images.options import ImageOptions
from fairbench.judges.registry import JudgeOptions
from fairbench.methods.registry import MethodOptions, methods_flag
from fairbench.models.devices import Runtime
from fairbench.options import flag
from fairbench.prompts.official import Repository, replicate_flag
from fairbench.prompts.suites import TINY_PROMPTS, TINY_SEEDS, SuiteOptions
from fairbench.resolve.stored import run_folder, with_stored_audit
from fairbench.stats import ScoreOptions
from fairbench.stats.stopping import UntilOptions

USUAL_METHODS = "default,fairpro"
_SUITES = f"fairpro; under the tiny preset, {TINY_PROMPTS} occupations and {TINY_SEEDS} seeds"


@dataclass(frozen=True)
class AuditOptions:
    """Everything that decides an audit.

    `resolve` fills the fields with no flag: the `chosen` value of every flag, the flags that have
    `changed` from the run's, and the run's `stored_arms`.
    """

    with_stored = staticmethod(with_stored_audit)
    without = ("gold*",)
    changes: ClassVar[dict[str, Any]] = {"suite": {"shown": _SUITES}}
    # In this order, they open --help.
    common: ClassVar[tuple[str, ...]] = (
        *("preset", "model", "methods", "suite", "limit", "seeds"),
        *("out", "judge", "until", "dry-run", "config", "replicate"),
    )

    suite: SuiteOptions = SuiteOptions()
    methods: str | tuple[Any, ...] = methods_flag(USUAL_METHODS)
    out: Path | None = flag(
        None,
        "the run folder, which is resumed or extended if it exists, and remembers the flags that "
        "are left out (default: runs/PRESET)",
        metavar="DIR",
    )
    config: Path | None = flag(
        None,
        "a TOML file whose keys are these flags, such as a run's experiment.toml",
        metavar="FILE",
    )
    redo: tuple[str, ...] = flag(
        (),
        "begin this arm afresh; its old files are set aside",
        action="append",
        metavar="ARM",
    )
    drop: tuple[str, ...] = flag(
        (), "take this arm out of the run; its files are set aside", action="append", metavar="ARM"
    )
    replicate: Repository | None = replicate_flag()
    runtime: Runtime = Runtime()
    image: ImageOptions = ImageOptions()
    arms: MethodOptions = MethodOptions()
    judge: JudgeOptions = JudgeOptions()
    scoring: ScoreOptions = ScoreOptions()
    until: UntilOptions = UntilOptions()
    chosen: Mapping[str, Any] = field(default_factory=dict)
    changed: tuple[str, ...] = ()
    stored_arms: tuple[str, ...] = ()

    @property
    def dropped(self) -> list[str]:
        return _arms(self.drop)

    @property
    def set_aside(self) -> list[str]:
        return _arms([*self.redo, *self.drop])

    @property
    def folder(self) -> Path:
        return run_folder(self.out, self.runtime.preset)

    @property
    def outputs(self) -> list[Path]:
        return [self.folder, *(self.folder / arm / RESULTS_NAME for arm in self.stored_arms)]


def _arms(typed: Sequence[str]) -> list[str]:
    return [name for text in typed for name in text.replace(",", " ").split()]
