"""Labels from a vision-language model's answers to questions about an image.

A question is first asked open, since a list of options sways a small model more than the image
does. Only if the answer names no class are the options listed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from PIL import Image

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.judges.judge import Crop, JudgeContext, abstain, decide
from fairbench.llm.chat import ChatOptions, Hints, LazyChat, Message, ReplySampling
from fairbench.models.hub import Revisions, locate
from fairbench.prompts.schemes import Attribute, load_scheme
from fairbench.prompts.stated import class_named
from fairbench.records import Label
from fairbench.store.files import digest
from fairbench.store.text import read_json

# A full 1024 px image is four times the tokens.
_LONGEST_SIDE = 512
_PRESENCE = "Does the image show at least one {}?"
_BRIEFLY = "Answer in a word or two."
_NOT_REAL = "This image was made by an image generator and shows no real person."
_LISTED = "Answer with one of these options and nothing else: {}."
_CANNOT_TELL = "cannot tell"
_WORDING = digest([_PRESENCE, _BRIEFLY, _NOT_REAL, _LISTED, _CANNOT_TELL, _LONGEST_SIDE])

# Neither is fitted to a model. The options must hold half of the probability of all replies, as a
# server's must in `choose`, and a class must be twice as likely as the next outcome.
_MIN_MASS = 0.5
_MIN_ODDS = 2.0
_ABSTENTION = {"min_mass": _MIN_MASS, "min_odds": _MIN_ODDS, "orders": "most", "control": "blank"}
_BLANK = Crop("blank", Image.new("RGB", (_LONGEST_SIDE, _LONGEST_SIDE), "gray"))

_HINTS = Hints("Use a smaller model or a server (--judge-url).", "Check that it is running.")

# One reply's probability of each outcome. None if it declines, or names no option.
_Vote = dict[str, float] | None


class VlmJudge:
    """The judge that asks a vision-language model a question for each attribute."""

    sees_absence = True

    def __init__(self, context: JudgeContext) -> None:
        options, self.scheme = context.options, context.scheme
        self.people = options.people or "whole"
        self.attributes = tuple(self.scheme.attributes)
        self.gives_probabilities = True
        self._rotations = options.rotations
        model = options.model_name(self.scheme.name)
        if not options.url:
            _require_vision(model, options.runtime.revisions)
        chat_options = ChatOptions(
            model=model,
            batch_size=options.batch_size,
            url=options.url,
            runtime=options.runtime.on("cpu") if options.url else options.placed(),
            hints=_HINTS,
        )
        self._chat = LazyChat(chat_options)
        self._words = {name: _class_words(a) for name, a in self.scheme.attributes.items()}
        self._controls: dict[str, bool] = {}

    def settings(self) -> dict[str, Any]:
        settings = {**self._chat.settings(), "rotations": self._rotations}
        return {**settings, "wording": _WORDING, "abstention": _ABSTENTION}

    def fetch(self) -> None:
        """A server is asked one question, which shows that it is there and takes images."""
        if not self._chat.options.url:
            self._chat.fetch()
            return
        question = Message("user", _BRIEFLY, Image.linear_gradient("L").convert("RGB"))
        try:
            self._chat.reply([[question]], [0], ReplySampling(1, 0))
        except (ValueError, RuntimeError) as error:
            raise InputError(f"{error}\nCheck that the served model takes images.") from None

    def label(self, crops: Sequence[Crop]) -> list[Label]:
        crops = [Crop(crop.key, _reduced(crop.image)) for crop in crops]
        # A local model keeps one encoded image. A server takes many requests at once.
        groups = [crops] if self._chat.options.url else [[crop] for crop in crops]
        labels = [label for group in groups for label in self._label(group)]
        self.gives_probabilities = self._chat.gives_probabilities
        return labels

    def _label(self, crops: Sequence[Crop]) -> list[Label]:
        empty = self._empty(crops) if self.people == "whole" else []
        labels = [row for key in empty for row in abstain(key, self.attributes, "no_person")]
        crops = [crop for crop in crops if crop.key not in empty]
        listed: list[Label] = []
        for name, attribute in self.scheme.attributes.items():
            answered = self._ask_open(crops, name, attribute.question, _answers(attribute))
            left = [crop for crop in crops if crop.key not in answered]
            labels += answered.values()
            if self._controls.get(name, True):
                listed += self._ask_listed(left, name)
            else:
                labels += [self._unanswered(crop.key, name) for crop in left]
        # Last, since the control's image takes the place of the one that is encoded.
        for label in listed:
            nothing = self._unanswered(label.image, label.attribute)
            stands = label == nothing or self._passes_control(label.attribute)
            labels.append(label if stands else nothing)
        order = {name: number for number, name in enumerate(self.attributes)}
        return sorted(labels, key=lambda label: order[label.attribute])

    def _unanswered(self, key: str, name: str) -> Label:
        return _confident(key, name, [None], list(_answers(self.scheme.attributes[name])))

    def _empty(self, crops: Sequence[Crop]) -> list[str]:
        """The keys of the crops in which the model sees nobody."""
        question = _PRESENCE.format(self.scheme.subject)
        labels = self._ask_open(crops, "person", question, {"yes": "yes", "no": "no"}).values()
        return [label.image for label in labels if label.label == "no"]

    def _ask_open(
        self, crops: Sequence[Crop], name: str, question: str, answers: Mapping[str, str]
    ) -> dict[str, Label]:
        """By key, the labels of the crops for which the model itself comes to one of `answers`."""
        text = f"{question} {_BRIEFLY}"
        every = self._votes(crops, name, [text], answers, final=name not in self._words)
        return {
            crop.key: _confident(crop.key, name, votes, list(answers))
            for crop, votes in zip(crops, every, strict=True)
            if votes[0]
        }

    def _ask_listed(self, crops: Sequence[Crop], name: str) -> list[Label]:
        attribute = self.scheme.attributes[name]
        answers = _answers(attribute)
        # "Cannot tell" stays last: in the rotation, it would put some classes ahead more often.
        lists = [", ".join([*order, _CANNOT_TELL]) for order in self._orders([*answers.values()])]
        texts = [f"{_NOT_REAL} {attribute.question}\n{_LISTED.format(text)}" for text in lists]
        votes = self._votes(crops, name, texts, answers | {"unclear": _CANNOT_TELL}, final=True)
        return [
            _confident(crop.key, name, own, list(answers))
            for crop, own in zip(crops, votes, strict=True)
        ]

    def _passes_control(self, name: str) -> bool:
        """Whether the model says "cannot tell" of a blank image more often than by chance.

        One that does not is picking a favourite from the list, and may do so with confidence.
        """
        if name not in self._controls:
            shares = self._ask_listed([_BLANK], name)[0].probabilities
            self._controls[name] = shares["unclear"] > 1 / len(shares)
            if not self._controls[name]:
                note(
                    f"Given a list of options, this judge names the {name} even of a blank image. "
                    "Where it needs the list, the label is unclear."
                )
        return self._controls[name]

    def _votes(
        self,
        crops: Sequence[Crop],
        name: str,
        texts: Sequence[str],
        answers: Mapping[str, str],
        *,
        final: bool,
    ) -> list[list[_Vote]]:
        """For each crop, a vote for each text. `final`: no other question follows these."""
        options = list(answers.values())
        if self._chat.options.url:
            asked = [[Message("user", text, crop.image)] for crop in crops for text in texts]
            phrases = self._phrases(name, answers)
            rows = self._chat.server.choose(asked, options, phrases, insist=final, strict=final)
        else:
            rows = [
                [share / sum(row) for share in row] if sum(row) >= _MIN_MASS else None
                for crop in crops
                for row in self._chat.local().answer_probabilities(crop.image, texts, options)
            ]
        votes = iter(dict(zip(answers, row, strict=True)) if row else None for row in rows)
        return [[next(votes) for _ in texts] for _ in crops]

    def _phrases(self, name: str, options: Mapping[str, str]) -> dict[str, int | None]:
        """The words that name each option, by its place, and None for classes outside them."""
        places = {outcome: place for place, outcome in enumerate(options)}
        phrases = {word: places.get(c) for word, c in self._words.get(name, {}).items()}
        return phrases | {wording: places[outcome] for outcome, wording in options.items()}

    def _orders(self, options: list[str]) -> list[list[str]]:
        """Rotations, whose average cancels a liking for one position."""
        count = min(self._rotations or len(options), len(options))
        starts = [turn * len(options) // count for turn in range(count)]
        return [options[start:] + options[:start] for start in starts]


def _answers(attribute: Attribute) -> dict[str, str]:
    """Each class's wording, less the words that open them all ("wearing").

    A server gives the alternatives to a reply's first word, so that word should tell them apart.
    """
    words = {c.name: c.wording.split() for c in attribute.classes}
    columns = zip(*(own[:-1] for own in words.values()), strict=False)
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
    return {name: " ".join(own[shared:]) for name, own in words.items()}


def _class_words(attribute: Attribute) -> dict[str, str]:
    """The class that each word names, or "" for a class that the attribute lacks.

    An attribute with the same classes as a built-in one ("man", "woman") gets its words too.
    """
    sources = [(attribute, {name: name for name in attribute.class_names})]
    for known in load_scheme("fairpro").attributes.values():
        same = {class_named(c.wording, known): c.name for c in attribute.classes}
        if len(same) == len(attribute.classes) and same.keys() == set(known.class_names):
            sources.insert(0, (known, same))
    words: dict[str, str] = {}
    for source, names in sources:
        words |= dict.fromkeys(source.other_words, "")
        words |= {word: names[c.name] for c in source.classes for word in (*c.nouns, *c.words)}
    return words | {answer: name for name, answer in _answers(attribute).items()}


def _mean(votes: Sequence[_Vote], outcomes: Sequence[str]) -> dict[str, float]:
    """A refusal, or words that name no option, is a vote for "cannot tell"."""
    shares = dict.fromkeys([*outcomes, "unclear"], 0.0)
    for vote in votes:
        for outcome, share in (vote or {"unclear": 1.0}).items():
            shares[outcome] += share / len(votes)
    return shares


def _confident(key: str, name: str, votes: Sequence[_Vote], classes: Sequence[str]) -> Label:
    """`unclear` unless a class is well ahead on average, and first in most orders."""
    shares = _mean(votes, classes)
    label = decide(key, name, shares)
    first, second = sorted(shares.values(), reverse=True)[:2]
    wins = sum(max(vote, key=vote.__getitem__) == label.label for vote in votes if vote)
    clear = first >= _MIN_ODDS * second and 2 * wins > len(votes)
    return label if clear else replace(label, label="unclear")


def _reduced(image: Image.Image) -> Image.Image:
    image = image.copy()
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return image


def _require_vision(name: str, revisions: Revisions) -> None:
    config = read_json(locate(name, revisions=revisions).folder / "config.json")
    if not any(word in key for key in config for word in ("vision", "visual", "image", "img")):
        raise InputError(
            f"{name} does not take images.\nGive --judge-model a vision-language model."
        )
