"""What `import fairbench` offers. Everything else in the package is internal."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fairbench import auditing
from fairbench.cli.scores import Scoring
from fairbench.errors import InputError, MethodError
from fairbench.llm.chat import ChatOptions, LazyChat
from fairbench.methods import fairpro
from fairbench.methods.method import Task
from fairbench.methods.own import Method as Method
from fairbench.methods.registry import choose_methods, require_system_prompt
from fairbench.methods.truncation import fitted
from fairbench.models.devices import CPU
from fairbench.options import from_keywords
from fairbench.plan.options import AuditOptions
from fairbench.presets import get_preset
from fairbench.records import Estimate, Prompt
from fairbench.resolve import resolve
from fairbench.resolve.paths import from_literal
from fairbench.stats.scores import estimates
from fairbench.stats.shares import share_records

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class Audit:
    """The result of `audit`.

    `scores` has the rows of `fairbench score --json`. `failed` counts missing images.
    """

    report: Path
    scores: "pandas.DataFrame"
    failed: int


def audit(**options: Any) -> Audit | None:
    """Run `fairbench audit`, with its flags as keywords: audit(preset="tiny", seeds=2, out="a").

    `suite` may be a list of prompts, `target` a dict of attribute, class and share, and `methods`
    may hold Method objects and functions. Raises InputError for bad input, and whatever the user's
    own code raises. Under several ranks, all but the first return None.
    """
    if options.get("dry_run"):
        raise InputError(
            "dry_run is not offered in Python, and nothing was run.\n"
            "For the cost as JSON, run: fairbench audit --dry-run --json"
        )
    try:
        given = from_keywords(AuditOptions, options, from_literal)
        outcome = auditing.audit(resolve(AuditOptions, given))
    except MethodError as error:
        own = error.__cause__ or error
    else:
        if outcome is None:
            return None
        return Audit(outcome.report.page, _frame(outcome.report.estimates), outcome.failed)
    # Outside the handler, so that its traceback is the user's alone.
    raise own


def score(
    path: str | PathLike[str], *paths: str | PathLike[str], shares: bool = False, **flags: Any
) -> "pandas.DataFrame":
    """The rows of `fairbench score --json` for runs, judged folders or label tables.

    The keywords are that command's flags, less those of its output. With `shares`, the rows are
    those of --shares.
    """
    if wrong := [one for one in (path, *paths) if not isinstance(one, str | PathLike)]:
        raise InputError(
            f"score takes paths, and got a {type(wrong[0]).__name__}.\n"
            "Name each run, folder or label table as an argument of its own."
        )
    named = [Path(one).expanduser() for one in (path, *paths)]
    command = resolve(Scoring, from_keywords(Scoring, flags, from_literal) | {"paths": named})
    if shares:
        import pandas

        return pandas.DataFrame(share_records(command.load()[0]))
    return _frame(estimates(command.load()[0]))


def _frame(rows: Iterable[Estimate]) -> "pandas.DataFrame":
    import pandas

    return pandas.DataFrame(map(vars, rows), columns=[field.name for field in fields(Estimate)])


class FairPro:
    """FairPro for a diffusers pipeline that is already loaded, which it leaves unchanged.

    `llm` is a hub name or a folder. Without it, the pipeline's own text encoder writes the
    system prompts where it can, and otherwise the chat model that the encoder was made from.
    """

    def __init__(
        self, pipe: Any, llm: str | Path | None = None, *, num_candidates: int = 1
    ) -> None:
        from fairbench.images.diffusion import Encoder

        encoder = Encoder(pipe)
        family = encoder.family
        require_system_prompt(choose_methods("fairpro"), family.default_system, family.pipeline)
        name = str(llm or family.llm or get_preset("paper").llm)
        own = llm is None and family.encoder_generates
        chat = LazyChat(
            ChatOptions(name, runtime=CPU.on(str(pipe._execution_device))),
            borrow=(lambda: (encoder.text_encoder, encoder.tokenizer)) if own else None,
        )
        options = fairpro.FairProOptions(
            num_candidates=num_candidates, select_best=num_candidates > 1
        )
        self._pipe = pipe
        self._method = fairpro.FairPro(chat, options, family.default_system or "")
        self._overflow = partial(family.overflow, getattr(pipe, family.tokenizer))
        self._written: dict[tuple[str, int], str | None] = {}

    def system_prompt(self, prompt: str, seed: int = 0) -> str | None:
        """FairPro's system prompt for a prompt and seed.

        None where the default is kept: the prompt shows nobody, or no reply was usable.
        """
        if (prompt, seed) not in self._written:
            (request,) = self._method.requests([Task(Prompt(prompt), 0, (seed,))])
            self._written[prompt, seed] = fitted(request, self._overflow).system_prompt
        return self._written[prompt, seed]

    def __call__(self, prompt: str, seed: int = 0, **options: Any) -> Any:
        """Call the pipeline for one image. `seed` seeds the LLM and, by default, the noise."""
        import torch

        from fairbench.images.diffusion import call_arguments, family_of, under_system

        if not isinstance(prompt, str) or options.get("num_images_per_prompt", 1) != 1:
            raise InputError("FairPro makes one image a call. Call it for each prompt and seed.")
        systems, negative = [self.system_prompt(prompt, seed)], options.pop("negative_prompt", None)
        options.setdefault("generator", torch.Generator("cpu").manual_seed(seed))
        pipe, family = under_system(self._pipe, systems[0]), family_of(self._pipe)
        usual = {} if family.encode else family.arguments(pipe, family.defaults)
        return pipe(**call_arguments(pipe, [prompt], systems, negative), **{**usual, **options})
