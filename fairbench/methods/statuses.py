"""Counting what became of a method's requests: changed, passed over, or fallen back."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fairbench.console import note
from fairbench.methods.fairpro import UNTAGGED
from fairbench.methods.truncation import LOST, TRUNCATED
from fairbench.records import Request


@dataclass(frozen=True)
class Statuses:
    """How many of a method's requests it changed (`ok`), passed over (`gated`) or failed at.

    `lost` counts the fallbacks that the text encoder caused, and `truncated` its other cuts.
    """

    ok: int = 0
    gated: int = 0
    fallback: int = 0
    untagged: int = 0
    lost: int = 0
    truncated: int = 0

    @property
    def failed(self) -> bool:
        """Whether most of the requests that the method tried to change fell back."""
        return self.fallback > self.ok

    @property
    def no_verdict(self) -> str:
        """Why the arm says nothing about its method, or "" if it does."""
        if self.failed:
            return "most requests fell back"
        return "every prompt was left as it was" if self.gated and not self.ok else ""

    def cautions(self, arm: str) -> list[str]:
        total = self.ok + self.gated + self.fallback
        counts = (
            (self.fallback - self.lost, "fell back to the default, for want of a usable reply"),
            (
                self.lost,
                "fell back to the default: the text encoder lost their change or prompt",
            ),
            (self.truncated, "were too long for the text encoder, and lost some words"),
            (self.gated if self.gated > self.ok else 0, "were gated, and left as they were"),
            (self.untagged, "had a reply with no tags, which was taken whole"),
        )
        return [f"{n:,} of {total:,} requests of {arm} {what}." for n, what in counts if n]


def count_statuses(requests: Iterable[Request]) -> dict[str, Statuses]:
    """The statuses of each method's requests."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for request in requests:
        counts[request.method][request.status] += 1
        for mark in (UNTAGGED, LOST, TRUNCATED):
            counts[request.method][mark] += bool(request.details.get(mark))
    return {method: Statuses(**own) for method, own in counts.items()}


def note_statuses(requests: Sequence[Request]) -> None:
    counts = count_statuses(requests)
    for method in dict.fromkeys(r.method for r in requests if r.reply or r.status != "ok"):
        own = counts[method]
        note(
            f"{method}: {own.ok} ok, {own.gated} gated (left as they were), "
            f"{own.fallback} fallback (unusable, and left as they were)"
        )
