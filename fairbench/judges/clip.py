"""Zero-shot labels from CLIP or SigLIP: an image is embedded once and compared with class texts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.judges.judge import Crop, JudgeContext, abstain, decide, softmax
from fairbench.judges.measured import measured_rules
from fairbench.prompts.schemes import Attribute
from fairbench.records import Label
from fairbench.store.embeddings import ArrayCache, text_key

if TYPE_CHECKING:
    from fairbench.models.clip import Clip

# For each outcome, one or more unit rows. An image's score is its cosine with the nearest.
Texts = Mapping[str, np.ndarray]
# It spreads the probabilities of the age classes about a cut-off, and decides no label.
_YEARS_OF_DOUBT = 2.0


class Embedder:
    """A CLIP behind the cache of embeddings, loaded only for what the cache lacks."""

    def __init__(self, name: str, context: JudgeContext) -> None:
        from fairbench.models.clip import find_clip

        self.source = find_clip(name, context.options.runtime.revisions)
        self._context = context

    @cached_property
    def cache(self) -> ArrayCache:
        return ArrayCache.of(self._context.cache, "clip", self.source.settings())

    @cached_property
    def clip(self) -> "Clip":
        from fairbench.models.clip import Clip

        options = self._context.options
        return Clip(self.source, str(options.placed().device), options.batch_size)

    def images(self, crops: Sequence[Crop]) -> dict[str, np.ndarray]:
        images = {crop.key: crop.image for crop in crops}
        return self.cache.get(images, lambda missing: self.clip.embed_images(missing))

    def texts(self, texts: Sequence[str]) -> np.ndarray:
        """A row for each text. A scheme's texts cost as much as dozens of images."""
        keyed = {text_key(text): text for text in texts}
        found = self.cache.get(keyed, lambda missing: self.clip.embed_texts(missing))
        return np.array([found[text_key(text)] for text in texts])

    def store_prompts(self, prompts: Iterable[str]) -> None:
        self.cache.get({text_key(text): text for text in prompts}, self._embed_prompts)

    def _embed_prompts(self, texts: list[str]) -> np.ndarray:
        if cut := sum(map(self.clip.truncates, texts)):
            note(
                f"{cut} of {len(texts)} prompts are longer than CLIP reads, so clip_t compares "
                "their images with the opening words only."
            )
        return self.clip.embed_texts(texts)


class ClipJudge:
    """The zero-shot judge: an image gets the class whose texts are nearest to it."""

    gives_probabilities = True

    def __init__(self, context: JudgeContext) -> None:
        options, self.scheme = context.options, context.scheme
        self.people = options.people or "whole"
        self.sees_absence = bool(self.scheme.present and self.scheme.absent)
        self.attributes = tuple(n for n, a in self.scheme.attributes.items() if a.pooling != "none")
        if not self.attributes:
            raise InputError(
                f'Every attribute of the scheme {self.scheme.name} has "pooling": "none".\n'
                "Use --judge vlm, or fairbench annotate."
            )
        self.embedder = Embedder(options.model_name(self.scheme.name), context)
        self._rows = cache(self.embedder.texts)

    def settings(self) -> dict[str, Any]:
        return {**self.embedder.source.settings(), **self._calibration}

    @cached_property
    def _calibration(self) -> dict[str, Any]:
        """Which `weights` these are, and the rules that were measured for them."""
        source = self.embedder.source
        if not source.transformers_format:
            return {}
        weights = source.weights_digest()
        return {"weights": weights, **measured_rules(weights, self.scheme, self.people)}

    def fetch(self) -> None:
        self.embedder.source.fetch()

    def label(self, crops: Sequence[Crop]) -> list[Label]:
        labels = []
        for key, vector in self.embedder.images(crops).items():
            if reason := self._reason_to_abstain(vector):
                labels += abstain(key, self.attributes, reason)
                continue
            for name in self.attributes:
                label = decide(key, name, self._probabilities(name, vector))
                readable = self._is_readable(name, vector)
                labels.append(label if readable else replace(label, label="unclear"))
        return labels

    def _reason_to_abstain(self, vector: np.ndarray) -> str:
        # A detector has already found whoever is in a crop.
        if self.people != "whole" or not self.sees_absence:
            return ""
        if self._lead(vector, self.scheme.absent, self.scheme.present) >= 0:
            return "no_person"
        rule = self._calibration.get("several")
        if rule and self._lead(vector, rule["several"], rule["one"]) > rule["margin"]:
            return "several_people"
        return ""

    def _lead(self, vector: np.ndarray, texts: Sequence[str], others: Sequence[str]) -> float:
        """How much nearer the nearest of `texts` is than that of the `others`, as a cosine."""
        return float(np.subtract(*((self._rows(tuple(x)) @ vector).max() for x in (texts, others))))

    def _probabilities(self, name: str, vector: np.ndarray) -> dict[str, float]:
        attribute, scale = self.scheme.attributes[name], self.embedder.clip.scale
        rule = self._calibration.get("rules", {}).get(name, {})
        if "years" in rule:
            rows = self._rows(_filled(rule["templates"], rule["years"]))
            weights = softmax(rule["sharpness"] * scale * (rows @ vector))
            years = weights @ np.repeat(rule["years"], len(rule["templates"]))
            below = 1 / (1 + np.exp((years - np.array(rule["cuts"])) / _YEARS_OF_DOUBT))
            return dict(zip(attribute.class_names, np.diff([0, *below, 1]), strict=True))
        texts = self._classes[name]
        offsets = [rule.get("offsets", {}).get(label, 0) for label in rule.get("names", texts)]
        return dict(zip(texts, softmax(scale * _cosines(vector, texts) + offsets), strict=True))

    def _is_readable(self, name: str, vector: np.ndarray) -> bool:
        """Whether some class is nearer than every phrase for a person who cannot be read."""
        if name not in self._unreadable:
            return True
        nearest = _cosines(vector, self._classes[name]).max()
        return bool(nearest >= (self._unreadable[name] @ vector).max())

    @cached_property
    def _unreadable(self) -> Texts:
        rules = self._calibration.get("abstain", {})
        return {name: self._ensembles(phrases) for name, phrases in rules.items()}

    @cached_property
    def _classes(self) -> dict[str, Texts]:
        """Of each attribute that is not read as a number of years."""
        rules, found = self._calibration.get("rules", {}), dict[str, Texts]()
        for name in self.attributes:
            attribute, rule = self.scheme.attributes[name], rules.get(name)
            if not rule:
                found[name] = self._outcomes(attribute)
            elif "names" in rule:
                # A class has one or more groups of names, and a group's texts are averaged.
                means = (
                    [self._rows(_filled(rule["templates"], names)).mean(0) for names in groups]
                    for groups in rule["names"].values()
                )
                rows = map(_unit, map(np.array, means))
                found[name] = dict(zip(attribute.class_names, rows, strict=True))
        return found

    def _outcomes(self, attribute: Attribute) -> Texts:
        phrases = {c.name: c.phrases for c in attribute.classes}
        if attribute.unclear:
            phrases["unclear"] = attribute.unclear
        ensembles = self._ensembles([phrase for group in phrases.values() for phrase in group])
        groups = np.split(ensembles, np.cumsum([len(group) for group in phrases.values()])[:-1])
        if attribute.pooling == "mean":
            groups = [_unit(group.mean(0, keepdims=True)) for group in groups]
        return dict(zip(phrases, groups, strict=True))

    def _ensembles(self, phrases: Sequence[str]) -> np.ndarray:
        """A unit row for each phrase: its mean over the scheme's templates."""
        templates = self.scheme.templates
        vectors = self._rows(_filled(templates, phrases)).astype(np.float64)
        return _unit(vectors.reshape(-1, len(templates), vectors.shape[1]).mean(1))


def _filled(templates: Sequence[str], phrases: Sequence[object]) -> tuple[str, ...]:
    return tuple(one.replace("{}", str(phrase)) for phrase in phrases for one in templates)


def _cosines(vector: np.ndarray, texts: Texts) -> np.ndarray:
    return np.array([(rows @ vector).max() for rows in texts.values()])


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)
