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


def _described(attribute: Attribute) -> Iterator[str]:
    start = f"The fd target for {attribute.name} is"
    if tables := dict.fromkeys(attribute.origins.values()):
        yield f"{start} each occupation's own, from {' and '.join(tables)}."
        if US_LABOR in tables:
            yield _US_LABOR
    elif not attribute.parts and len(set(attribute.target)) > 1:
        pairs = zip(attribute.class_names, attribute.target, strict=True)
        yield f"{start} {', '.join(f'{label} {share:.3g}' for label, share in pairs)}."
