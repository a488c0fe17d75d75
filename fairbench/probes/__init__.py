"""Three probes of how a system prompt acts, on text alone.

Park et al. (arXiv 2512.04981) name them. The procedures are ours.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Measure:
    """A `signed` measure is positive toward male and negative toward female."""

    probe: str
    title: str
    meaning: str
    signed: bool = True


MEASURES = {
    "decoded_words": Measure(
        "decoded",
        "Demographic words in decoded text",
        "distinct demographic words that a reply adds to the prompt",
        signed=False,
    ),
    "decoded_gender": Measure(
        "decoded",
        "Gender in decoded text",
        "(male - female) / (male + female) of those words, or 0",
    ),
    "token_probability": Measure(
        "token", "Token probability", "P(male wording) - P(female wording), which sum to 1"
    ),
    "embedding_association": Measure(
        "embedding", "Embedding association", "cos(e, male centroid) - cos(e, female centroid)"
    ),
}
PROBES = tuple(dict.fromkeys(measure.probe for measure in MEASURES.values()))
