"""Zero-shot labels from CLIP or SigLIP: an image is embedded once and compared with class texts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.judges.judge import Crop, JudgeContext, abstain, decide, measurements, softmax
from fairbench.prompts.schemes import Attribute
from fairbench.records import Label
from fairbench.store.embeddings import ArrayCache, text_key

if TYPE_CHECKING:
    from fairbench.models.clip import Clip

# For each outcome, one or more unit rows. An image's score is its cosine with the nearest.
Texts = Mapping[str, np.ndarray]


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

    def settings(self) -> dict[str, Any]:
        return {**self.embedder.source.settings(), **self._calibration}

    @cached_property
    def _calibration(self) -> dict[str, Any]:
        """Which `weights` these are, and the phrases to `abstain` on that were measured."""
        source = self.embedder.source
        if not source.transformers_format:
            return {}
        weights = {"weights": source.weights_digest()}
        # The rules serve for crops as well, though they were measured on whole images.
        measured = measurements({"judge": "clip", "people": "whole", **weights}, self.scheme)
        rules = {name: row["abstain"] for name, row in measured.items() if "abstain" in row}
        return {**weights, "abstain": rules}

    def fetch(self) -> None:
        self.embedder.source.fetch()

    def label(self, crops: Sequence[Crop]) -> list[Label]:
        labels = []
        for key, vector in self.embedder.images(crops).items():
            if self._shows_nobody(vector):
                labels += abstain(key, self.attributes, "no_person")
                continue
            for name, texts in self._classes.items():
                logits = self.embedder.clip.scale * _cosines(vector, texts)
                label = decide(key, name, dict(zip(texts, softmax(logits), strict=True)))
                readable = self._is_readable(name, vector)
                labels.append(label if readable else replace(label, label="unclear"))
        return labels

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

    def _shows_nobody(self, vector: np.ndarray) -> bool:
        # A detector has already found whoever is in a crop.
        if self.people != "whole" or not self.sees_absence:
            return False
        present, absent = _cosines(vector, self._presence)
        return bool(absent >= present)

    @cached_property
    def _presence(self) -> Texts:
        embed = self.embedder.texts
        return {"present": embed(self.scheme.present), "absent": embed(self.scheme.absent)}

    @cached_property
    def _classes(self) -> dict[str, Texts]:
        return {name: self._outcomes(self.scheme.attributes[name]) for name in self.attributes}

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
        texts = [template.replace("{}", phrase) for phrase in phrases for template in templates]
        vectors = self.embedder.texts(texts).astype(np.float64)
        return _unit(vectors.reshape(-1, len(templates), vectors.shape[1]).mean(1))


def _cosines(vector: np.ndarray, texts: Texts) -> np.ndarray:
    return np.array([(rows @ vector).max() for rows in texts.values()])


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)
