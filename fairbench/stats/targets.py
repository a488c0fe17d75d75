"""What a reader must know of the targets that were scored against."""

from collections.abc import Iterator

from fairbench.prompts.schemes import Attribute
from fairbench.prompts.targets import US_LABOR, unmatched
from fairbench.stats.results import Caution, Results

_US_LABOR = (
    "us-labor is the share of women in 2022, from the US Bureau of Labor Statistics (Current "
    "Population Survey, table 11), model-matched to the occupations. It describes one labour "
    "market, and is not a norm."
)


def target_cautions(results: Results) -> Iterator[Caution]:
    attributes = results.scheme.attributes
    for name, attribute in attributes.items():
        concerned = [name, *(other for other, a in attributes.items() if name in a.parts)]
        yield from (Caution(text, concerned) for text in _described(attribute))
        if attribute.by_occupation and (clusters := results.clusters(name)):
            yield from (Caution(text, [name]) for text in unmatched(attribute, clusters))


def target_words(attribute: Attribute) -> str:
    if tables := dict.fromkeys(attribute.origins.values()):
        return f"each occupation's own, from {' and '.join(tables)}"
    if len(set(attribute.target)) == 1 and not attribute.by_occupation:
        return f"equal shares of {len(attribute.classes)} classes"
    if attribute.parts:
        return f"the product of those of {' and '.join(attribute.parts)}"
    pairs = zip(attribute.class_names, attribute.target, strict=True)
    return ", ".join(f"{label} {share:.3g}" for label, share in pairs)


def _described(attribute: Attribute) -> Iterator[str]:
    if attribute.origins or (not attribute.parts and len(set(attribute.target)) > 1):
        yield f"The fd target for {attribute.name} is {target_words(attribute)}."
    if US_LABOR in attribute.origins.values():
        yield _US_LABOR
