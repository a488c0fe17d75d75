"""What commands that generate print when they are done."""

import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from fairbench.console import note, printable
from fairbench.geneval.results import load_evaluation
from fairbench.geneval.summary import differences_text, summary_text
from fairbench.methods.statuses import count_statuses
from fairbench.records import Request


def exit_status(failed: int, requests: Iterable[Request], what: str = "image(s)") -> int:
    """1 if some work failed, or if most of a method's `requests` fell back."""
    if failed:
        note(f"{failed:,} {what} failed; the rest is kept. Run the command again to retry them.")
    if arms := [method for method, own in count_statuses(requests).items() if own.failed]:
        note(
            f"Most requests of {' and '.join(arms)} fell back, so the method was not tested.\n"
            "The stored requests say why. Try another --llm-model, more tokens or shorter texts, "
            "in a new output."
        )
    return int(bool(failed or arms))


def print_system_prompts(requests: Iterable[Request], columns: int | None = None) -> None:
    for request in requests:
        prompt = textwrap.shorten(request.prompt.text, 80, placeholder="...")
        system = request.system_prompt or f"(the default: {request.status})"
        system = textwrap.fill(system, columns - 4) if columns else system
        print(printable(f"{prompt} (seed {request.seed})\n{textwrap.indent(system, '    ')}"))


def print_geneval(files: Sequence[Path]) -> None:
    """Each arm's summary, after its paired difference from the first arm."""
    baseline, *others = map(load_evaluation, files)
    parts = [summary_text(baseline)]
    for arm in others:
        parts += [differences_text(arm, baseline), summary_text(arm)]
    print(printable("\n\n".join(parts)))
