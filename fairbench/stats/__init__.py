"""Bias scores: loading results, metrics, intervals and tables. Nothing here imports torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ScoreOptions:
    """`targets` are as `with_targets` takes them. `most_skewed` clusters get rows of their own."""

    baseline: str = "default"
    targets: tuple[str, ...] = ()
    count_stated: bool = False
    most_skewed: int = 10
    seed: int = 0
