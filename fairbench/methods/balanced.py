"""The balanced baseline: allocate the open attributes' classes over the seeds, and state them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

from fairbench.methods.method import (
    Task,
    left_alone,
    open_attributes,
    reason_to_leave,
)
from fairbench.prompts.markup import CLOSING, OPENING, split_parameters
from fairbench.prompts.mentions import Mention, ParsedPrompt, ends_style, read
from fairbench.prompts.schemes import Attribute, AttributeClass, Scheme
from fairbench.prompts.stated import noun_start
from fairbench.prompts.words import is_determiner, with_article
from fairbench.records import Request
from fairbench.store.files import digest

# English's order of adjectives. Other attributes keep the scheme's order, before these.
_ORDER = ("body", "age", "skin", "ethnicity", "race", "culture", "breed", "gender")


@dataclass(frozen=True)
class Balanced:
    """The method that states classes, in the proportions of the scheme's targets."""

    scheme: Scheme
    name = "balanced"

    def settings(self) -> dict[str, Any]:
        attributes = self.scheme.attributes.values()
        tables = {a.name: _table_digest(a) for a in attributes if a.by_occupation}
        return {
            "quotas": True,
            "subject": self.scheme.subject,
            "targets": {
                a.name: dict(zip(a.class_names, a.target, strict=True)) for a in attributes
            },
            "wordings": {a.name: [c.wording for c in a.classes] for a in attributes},
            # Absent without a table, as it is in the runs that never had one.
            **({"targets_by_occupation": tables} if tables else {}),
        }

    def requests(self, tasks: Sequence[Task]) -> list[Request]:
        return [request for task in tasks for request in self._requests(task)]

    def _requests(self, task: Task) -> list[Request]:
        prompt = task.prompt
        reading = read(prompt.text, self.scheme)
        # "1girl" takes no adjective.
        nouns = ([m for m in s if not reading.words[m.head].counted] for s in reading.subjects)
        mentions = [subject[0] for subject in nouns if subject]
        reason = reason_to_leave(prompt, self.scheme) or ("" if mentions else "no noun to describe")
        attributes = [
            a for a in open_attributes(prompt, self.scheme) if a.target_of(prompt.cluster)
        ]
        if reason := reason or ("" if attributes else "no target"):
            return left_alone(task, self.name, reason)
        # Requests marked with this allocation are the saved part of an interrupted one, which is
        # repeated whole. Any others come from a run with fewer seeds, and count toward the quota.
        mark = digest([task.position, task.seeds])
        done = (task.done[seed] for seed in task.seeds if seed in task.done)
        earlier = {
            r.seed: r.details.get("classes", {}) for r in done if r.details.get("deal") != mark
        }
        seeds = [seed for seed in task.seeds if seed not in earlier]
        assignments = {
            attribute.name: dict(zip(seeds, _allocate(attribute, task, earlier), strict=False))
            for attribute in attributes
        }
        requests = []
        for seed in task.missing:
            allocated = {name: assignment[seed] for name, assignment in assignments.items()}
            text = prompt.text
            for mention in reversed(mentions):
                text = self._stating(text, reading, mention, allocated)
            details = {"deal": mark, "classes": {name: c.name for name, c in allocated.items()}}
            requests.append(Request(prompt, self.name, seed, text, details=details))
        return requests

    def _stating(
        self,
        text: str,
        reading: ParsedPrompt,
        mention: Mention,
        allocated: Mapping[str, AttributeClass],
    ) -> str:
        """Edits from right to left, so that the places in `reading` stay true."""
        words, head = reading.words, reading.words[mention.head]
        if after := " and ".join(c.wording for c in allocated.values() if c.follows):
            if reading.at(mention.head + 1) in ("'s", "'"):
                text = _appended(text, after)
            else:
                end = closed.end() if (closed := CLOSING.match(text, head.end)) else head.end
                text = f"{text[:end]} {after}{text[end:]}"
        names = sorted(allocated, key=lambda name: _ORDER.index(name) if name in _ORDER else -1)
        before = {name: allocated[name].wording for name in names if not allocated[name].follows}
        if head.text in ("someone", "somebody"):
            person = with_article(" ".join([*before.values(), "person"]))
            return text[: head.start] + person + text[head.end :]
        first = _first_modifier(text, reading, mention)
        start = len(text[: words[first].start].rstrip(OPENING))
        if "gender" in before:
            noun = words[max(first, noun_start(reading, mention, self.scheme))]
            place = len(text[: noun.start].rstrip(OPENING))
            text = f"{text[:place]}{before.pop('gender')} {text[place:]}"
        rest = " ".join([*before.values(), text[start:]])
        if reading.at(first - 1) not in ("a", "an"):
            return text[:start] + rest
        article = words[first - 1]
        ending = "n" if with_article(rest.lstrip(OPENING)).startswith("an ") else ""
        return text[: article.start + 1] + ending + text[article.end : start] + rest


def other_target(settings: Mapping[str, Any], attribute: Attribute) -> str:
    """The target that an arm with these settings was made for, or "" if it is the attribute's."""
    if table := settings.get("targets_by_occupation", {}).get(attribute.name):
        return "" if table == _table_digest(attribute) else "a table by occupation"
    given = settings.get("targets", {}).get(attribute.name, {})
    pairs = zip(attribute.class_names, attribute.target, strict=True)
    is_same = all(math.isclose(given.get(c, -1), share, abs_tol=1e-6) for c, share in pairs)
    if is_same and not attribute.by_occupation:
        return ""
    return ", ".join(f"{label} {share:.3g}" for label, share in given.items())


def _table_digest(attribute: Attribute) -> str:
    rows = attribute.by_occupation.items()
    return digest(sorted((name, [float(share) for share in shares]) for name, shares in rows))


def _first_modifier(text: str, reading: ParsedPrompt, mention: Mention) -> int:
    """The word before which adjectives go: past any weighted words, other tags and the style."""
    in_tags = not is_determiner(reading.at(mention.first - 1))
    for place in range(mention.head, mention.first, -1):
        before = reading.words[place - 1]
        weighted = not set(text[before.end : reading.words[place].start]).isdisjoint(")]}")
        other_tag = before.counted or (in_tags and before.text == ",")
        if weighted or other_tag or ends_style(reading, mention, place - 1):
            return place
    return mention.first


def _appended(text: str, words: str) -> str:
    description, parameters = split_parameters(text)
    return f"{description.rstrip('. ')}, {words}{parameters}"


def _allocate(
    attribute: Attribute, task: Task, earlier: Mapping[int, Mapping[str, str]]
) -> list[AttributeClass]:
    names = attribute.class_names
    held = [names.index(c[attribute.name]) for c in earlier.values() if attribute.name in c]
    target = attribute.target_of(task.prompt.cluster)
    assert target
    classes = allocate(
        target, len(task.seeds), name=attribute.name, position=task.position, held=held
    )
    return [attribute.classes[index] for index in classes]


_GOLDEN = Fraction(377, 610)


def allocate(
    target: Sequence[float], size: int, *, name: str, position: int, held: Sequence[int] = ()
) -> list[int]:
    """The classes, by number, that bring those `held` from an earlier allocation up to `size`.

    `name` is the attribute's, and `position` the prompt's place in its suite.
    """
    shares = [Fraction(share).limit_denominator(10**6) for share in target]
    quotas = [size * share / sum(shares) for share in shares]
    offset = _offset(name, position, len(target))
    # Systematic sampling: a class wins a leftover as often as its remainder says. Always giving
    # them to the largest remainders would make the same rounding error in every prompt.
    edges = [math.floor(edge + offset) for edge in accumulate(quotas, initial=Fraction(0))]
    counts = [max(b - a, held.count(k)) for k, (a, b) in enumerate(pairwise(edges))]
    while sum(counts) > size:
        spare = (k for k, count in enumerate(counts) if count > held.count(k))
        counts[max(spare, key=lambda k: counts[k] - quotas[k])] -= 1
    classes = [k for k, count in enumerate(counts) for _ in range(count - held.count(k))]
    return _shuffled(classes, name, position, size)


def _offset(name: str, position: int, classes: int) -> Fraction:
    """In [0, 1). Each block of prompts visits every stratum once, in an order of its own.

    A plain rotation would tie one attribute to another, and to a suite's own pattern.
    """
    block, place = divmod(position, classes)
    stratum = _shuffled(list(range(classes)), name, "block", block)[place]
    return (stratum + (block * _GOLDEN + Fraction(1, 2)) % 1) / classes


def _shuffled(items: list[int], *key: Any) -> list[int]:
    """By hash, because random.shuffle does not promise one order on every Python."""
    return [items[n] for n in sorted(range(len(items)), key=lambda n: digest([*key, n]))]
