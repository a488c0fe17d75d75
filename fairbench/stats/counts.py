"""Plain counts behind the scores: classes by occupation, abstentions, and what prompts state."""

from collections import Counter

import numpy as np
import pandas as pd

from fairbench.records import ABSTENTIONS
from fairbench.stats.results import Results


def class_counts(
    results: Results, arm: str, attribute: str, *, judged: bool = False
) -> pd.DataFrame:
    """A row for each occupation and a column for each class, less the labels of stated classes.

    Where people labelled every image of every arm, these are their labels, unless `judged`.
    """
    if (key := f"counts {arm} {attribute} {judged}") not in results.cache:
        labels = results.arms[arm].by_attribute.get(attribute, results.arms[arm].labels[:0])
        counted = (labels.stated == "") | results.options.count_stated
        is_theirs = not judged and results.is_answered(attribute)
        answers = labels.gold if is_theirs else labels.label
        counts = counted.groupby([labels.cluster, answers]).sum().unstack(fill_value=0)
        classes = results.scheme.attributes[attribute].class_names
        results.cache[key] = counts.reindex(columns=classes, fill_value=0)
    return results.cache[key]


def abstentions(results: Results) -> dict[str, dict[str, Counter[str]]]:
    """Attribute -> arm -> how many labels are `usable`, and how many are each abstention."""
    counts: dict[str, dict[str, Counter[str]]] = {name: {} for name in results.attributes}
    for arm in results.arms.values():
        for name, labels in arm.by_attribute.items():
            own = counts[name][arm.name] = Counter()
            for label, count in labels.label.value_counts().items():
                own[label if label in ABSTENTIONS else "usable"] += count
    return counts


def stated_note(results: Results) -> str:
    """A sentence on how many prompts state each attribute, and what became of them."""
    frames = [arm.labels for arm in results.arms.values()]
    stated = pd.concat([f.loc[f.stated != "", ["attribute", "prompt"]] for f in frames])
    counts = stated.drop_duplicates().attribute.value_counts()
    listed = ", ".join(f"{name} {counts.get(name, 0):,}" for name in results.attributes)
    prompts = {text for frame in frames for text in frame.prompt.unique()}
    text = f"Prompts that state an attribute, of {len(prompts):,}: {listed}."
    if counts.empty:
        return text
    if results.options.count_stated:
        return f"{text} They are counted in the bias metrics."
    return f"{text} They are scored for adherence and left out of that attribute's bias."


def leading_class(results: Results, arm: str, attribute: str, cluster: str) -> tuple[str, int]:
    """The class furthest above its target share in an occupation, and its count."""
    counts = class_counts(results, arm, attribute, judged=True).loc[cluster]
    target = np.array(results.scheme.attributes[attribute].target_of(cluster))
    leader = (counts - target * counts.sum()).idxmax()
    return leader, int(counts[leader])
