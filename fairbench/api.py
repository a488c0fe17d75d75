"""What `import fairbench` offers. Everything else in the package is internal."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fairbench import workflow
from fairbench.errors import InputError
from fairbench.methods import fairpro
from fairbench.methods.method import Task
from fairbench.methods.registry import require_system_prompt
from fairbench.models.devices import CPU
from fairbench.models.llm import ChatOptions, LazyChat
from fairbench.options import from_keywords
from fairbench.presets import get_preset
from fairbench.records import Estimate, Prompt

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

    Raises InputError for bad input. Under several ranks, all but the first return None.
    """
    import pandas

    if (outcome := workflow.audit(from_keywords(workflow.AuditOptions, options))) is None:
        return None
    columns = [field.name for field in fields(Estimate)]
    scores = pandas.DataFrame(map(vars, outcome.report.estimates), columns=columns)
    return Audit(outcome.report.page, scores, outcome.failed)


class FairPro:
    """FairPro for a diffusers pipeline that is already loaded, which it leaves unchanged.

    `llm` is a hub name or a folder. Without it, the pipeline's own text encoder writes the
    system prompts where it can, and otherwise the chat model that the encoder was made from.
    """

    def __init__(
        self, pipe: Any, llm: str | Path | None = None, *, num_candidates: int = 1
    ) -> None:
        from fairbench.models.diffusion import Encoder

        encoder = Encoder(pipe)
        family = encoder.family
        require_system_prompt(["fairpro"], family.default_system, family.pipeline)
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
        self._written: dict[tuple[str, int], str | None] = {}

    def system_prompt(self, prompt: str, seed: int = 0) -> str | None:
        """FairPro's system prompt for a prompt and seed.

        None where the default is kept: the prompt shows nobody, or no reply was usable.
        """
        if (prompt, seed) not in self._written:
            (request,) = self._method.requests([Task(Prompt(prompt), 0, (seed,))])
            self._written[prompt, seed] = request.system_prompt
        return self._written[prompt, seed]

    def __call__(self, prompt: str, seed: int = 0, **options: Any) -> Any:
        """Call the pipeline for one image. `seed` seeds the LLM and, by default, the noise."""
        import torch

        from fairbench.models.diffusion import call_arguments

        if not isinstance(prompt, str) or options.get("num_images_per_prompt", 1) != 1:
            raise InputError("FairPro draws one image a call. Call it for each prompt and seed.")
        systems, negative = [self.system_prompt(prompt, seed)], options.pop("negative_prompt", None)
        options.setdefault("generator", torch.Generator("cpu").manual_seed(seed))
        return self._pipe(**call_arguments(self._pipe, [prompt], systems, negative), **options)
