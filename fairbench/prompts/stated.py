"""What a prompt settles: the classes that it states, and a particular person or time.

Generating a man for "a male accountant" is not bias.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from fairbench.prompts.markup import without_markup
from fairbench.prompts.mentions import (
    Mention,
    ParsedPrompt,
    ends_style,
    is_about_people,
    is_generic,
    names_occupation,
    read,
)
from fairbench.prompts.schemes import Attribute, Scheme
from fairbench.prompts.words import (
    Word,
    is_descriptive,
    is_determiner,
    nationalities,
    plain,
    singulars,
    word_list,
)
from fairbench.records import UNLISTED, Prompt

_PRONOUNS = ("he", "him", "his", "himself", "she", "her", "hers", "herself")
_TRAITS = ("build", "physique", "descent", "ancestry", "ethnicity", "skin", "complexion")
_BARE_AGE = re.compile("[1-9][0-9]")
_FILLERS = ("very", "focus", "solo")
_KEYS = ("gender", "sex", "age", "ethnicity", "race", "body", "build", "type")
_NEGATIONS = ("no", "not", "without", "never")


@dataclass(frozen=True)
class _Lists:
    """An attribute's word lists, each from a word to its class."""

    attribute: Attribute
    words: Mapping[str, str]
    nouns: Mapping[str, str]
    features: Mapping[str, str]

    def adjective(self, word: Word) -> str:
        bare = word.text.removesuffix(" presenting").removesuffix(" looking")
        return self.words.get(word.text) or self.words.get(bare) or self.age(word.years)

    def noun(self, text: str) -> str:
        return next((self.nouns[form] for form in singulars(text) if form in self.nouns), "")

    def age(self, years: int | None) -> str:
        ranges = [c for c in self.attribute.classes if c.ages]
        if years is None or not ranges:
            return ""
        return next((c.name for c in ranges if c.ages[0] <= years <= c.ages[1]), UNLISTED)


def stated_classes(prompt: Prompt, scheme: Scheme) -> dict[str, str]:
    """The attributes that the prompt states, each as a class of `scheme` or UNLISTED.

    What the prompt has on record wins over its words, even if another scheme recorded it.
    """
    recorded = prompt.stated
    missing = scheme.attributes.keys() - recorded.keys()
    worded = stated_in(prompt.text, scheme) if missing else {}
    foreign = [value for name, value in recorded.items() if name not in scheme.attributes]
    stated = {}
    for name, attribute in scheme.attributes.items():
        if name in recorded:
            value = recorded[name] and (class_named(recorded[name], attribute) or UNLISTED)
        else:
            shared = (value for value in foreign if value in attribute.class_names)
            value = worded.get(name) or next(shared, "")
        if value:
            stated[name] = value
    return stated


def stated_in(text: str, scheme: Scheme) -> dict[str, str]:
    """The attributes that the words about the subject state or imply."""
    reading = read(text, scheme)
    stated = {}
    for name, attribute in scheme.attributes.items():
        lists = _lists(attribute)
        each = {_class_of(reading, mentions, lists) for mentions in reading.subjects}
        if any(each) and not _offers_a_choice(reading, lists):
            stated[name] = _only(each)
    if is_about_people(scheme) and names_someone(text, reading, by_capitals=False):
        return dict.fromkeys(scheme.attributes, UNLISTED) | stated
    return stated


def class_named(name: str, attribute: Attribute) -> str:
    """The class that a cell such as "Woman" or "elderly" means, or "" if it means none."""
    lists, text = _lists(attribute), plain(name)
    names = {plain(label): label for label in (*attribute.class_names, UNLISTED)}
    years = int(text) if re.fullmatch(r"[0-9]{1,3}", text) else None
    return names.get(text) or lists.words.get(text) or lists.noun(text) or lists.age(years)


def demographic_words(text: str, scheme: Scheme) -> list[str]:
    """The words that give anyone in the text, subject or not, a class. In order, once each."""
    return list(dict.fromkeys(word for word, _, _ in class_words(text, scheme)))


def class_words(text: str, scheme: Scheme) -> Iterator[tuple[str, str, str]]:
    """Each demographic word, with its attribute and class."""
    reading = read(text, scheme)
    mentions = [*(m for subject in reading.subjects for m in subject), *reading.others]
    described = {n for m in mentions for n in (*range(m.first, m.head + 1), *_said_of(reading, m))}
    every = {name: _lists(attribute) for name, attribute in scheme.attributes.items()}
    for place, word in enumerate(reading.words):
        for name, lists in every.items():
            label = _feature(reading, place, lists)
            if not label and place in described:
                label = lists.adjective(word) or lists.noun(word.text)
            if label:
                yield text[word.start : word.end], name, label


def occupation_in(text: str, scheme: Scheme) -> str:
    """The subject's occupation, such as "bus driver". It is "" for "a person" and for nobody."""
    reading = read(text, scheme)
    if len(reading.subjects) != 1 or not is_about_people(scheme):
        return ""
    named = [m for m in reading.subjects[0] if not is_generic(reading.at(m.head))]
    mention = max(named, key=lambda m: names_occupation(reading.words[m.head]), default=None)
    if mention is None or reading.words[mention.head].years is not None:
        return ""
    first = reading.words[noun_start(reading, mention, scheme)]
    written = without_markup(text)[first.start : reading.words[mention.head].end]
    return re.sub(r"[\s_()\[\]{}]+", " ", written).casefold()


def noun_start(reading: ParsedPrompt, mention: Mention, scheme: Scheme) -> int:
    """Where the adjectives end: the place of "bus" in "a cheerful old bus driver"."""
    every = [_lists(attribute) for attribute in scheme.attributes.values()]
    first = mention.head
    while first > mention.first and not reading.ends_phrase(first - 1):
        word = reading.words[first - 1]
        if word.counted or is_descriptive(word.text) or ends_style(reading, mention, first - 1):
            break
        if word.years or any(lists.adjective(word) for lists in every):
            break
        first -= 1
    return first


@lru_cache(maxsize=64)
def _lists(attribute: Attribute) -> _Lists:
    def table(kind: str, others: tuple[str, ...] = ()) -> dict[str, str]:
        listed = {plain(word): c.name for c in attribute.classes for word in getattr(c, kind)}
        return dict.fromkeys(map(plain, others), UNLISTED) | listed

    return _Lists(
        attribute,
        words=table("words", attribute.other_words),
        nouns=table("nouns"),
        features=table("features", attribute.other_features),
    )


def _offers_a_choice(reading: ParsedPrompt, lists: _Lists) -> bool:
    """True for the gender of "male or female" and of "Latina or Latino", which is left open."""
    for first, joint, second in zip(
        reading.words, reading.words[1:], reading.words[2:], strict=False
    ):
        if joint.text == "or" and {first.text, second.text} <= reading.adjectives:
            classes = {lists.adjective(first), lists.adjective(second)}
            if any(classes) and ("" in classes or classes == set(lists.attribute.class_names)):
                return True
    return False


def _only(classes: set[str]) -> str:
    return next(iter(classes)) if len(classes) == 1 else UNLISTED


def _class_of(reading: ParsedPrompt, mentions: list[Mention], lists: _Lists) -> str:
    """A subject's class. The plainest evidence decides, so "a female handyman" is female."""
    adjectives, nouns = set(), set()
    for mention in mentions:
        for place in range(mention.first, mention.head):
            adjectives.add(lists.adjective(reading.words[place]))
        for place in _said_of(reading, mention):
            word = reading.words[place]
            age = int(word.text) if _BARE_AGE.fullmatch(word.text) else word.decade
            origin = lists.words.get(nationalities().get(word.text, ""))
            label = lists.adjective(word) or origin or lists.age(age)
            adjectives.add(label and (UNLISTED if _negated(reading, place) else label))
        head = reading.at(mention.head)
        as_adjective = lists.adjective(reading.words[mention.head])
        nouns.add(lists.noun(head) or as_adjective or lists.words.get(singulars(head)[-1], ""))
    for evidence in (adjectives, nouns, set(_features(reading, mentions, lists))):
        if found := evidence - {""}:
            # "a black Nigerian nurse" is Black, whatever else is said.
            return _only(found - {UNLISTED} or found)
    return ""


def _said_of(reading: ParsedPrompt, mention: Mention) -> Iterator[int]:
    """The places of "young" in "a nurse who is young" and "a nurse, smiling, young"."""
    place, linked = mention.head + 1, False
    if reading.at(place) == "from":
        country = place + 1 + (reading.at(place + 1) == "the")
        if reading.at(country) in nationalities():
            yield country
    while text := reading.at(place):
        if text in word_list("linking") or (linked and text in ("and", "not")):
            linked = True
        elif _BARE_AGE.fullmatch(text) and reading.breaks(place - 1) and reading.breaks(place + 1):
            yield place
        elif linked and not reading.ends_phrase(place) and reading.ends_phrase(place + 1):
            if text not in nationalities():
                yield place
        elif not (linked and text.endswith("ly")):
            break
        place += 1
    if len(reading.subjects) == 1 and mention is reading.subjects[0][0]:
        yield from _tags_about(reading, mention)


def _tags_about(reading: ParsedPrompt, subject: Mention) -> Iterator[int]:
    """The words that stand alone between commas, before or after the subject."""
    sentence = reading.words[subject.head].sentence
    others = {mention.head for mention in reading.others}
    first, theirs = 0, False
    for end in range(len(reading.words) + 1):
        if not reading.breaks(end):
            continue
        tag, first = range(first, end), end + 1
        places = [n for n in tag if reading.at(n) not in _FILLERS]
        # "a nurse helping a man, elderly, frail" describes the man.
        theirs = end - 1 in others or (theirs and len(places) == 1)
        if theirs or not places or reading.words[tag.start].sentence != sentence:
            continue
        if len(places) > 1:
            yield from places if _lists_traits(reading, places) else ()
        elif reading.at(end + 1) not in ("and", "or") and _describes(reading, places[0], subject):
            yield places[0]


def _lists_traits(reading: ParsedPrompt, places: list[int]) -> bool:
    """True for the tags "62yo male", "young asian" and "slim body"; not for "old books"."""
    words = [reading.words[n] for n in places]
    if any(map(reading.ends_phrase, places)):
        return False
    if words[-1].text in ("male", "female"):
        return True
    if words[-1].text in _KEYS:
        return len(words) == 2 and words[0].text not in word_list("colours")
    traits = [word for word in words if word.text in reading.adjectives or word.years]
    return traits == words and any(word.text not in word_list("ambiguous") for word in words)


def _describes(reading: ParsedPrompt, place: int, subject: Mention) -> bool:
    """Whether a word that is a tag of its own is about the subject, not the scene or the style."""
    word = reading.words[place]
    if word.text in nationalities() or word.text.isdecimal() or abs(place - subject.head) > 60:
        return False
    if reading.at(place - 1) == ":":
        return reading.at(place - 2) in _KEYS
    if word.text in word_list("colours") or (word.text in ("60s", "70s", "80s", "90s")):
        return False
    # After "beside a barn", "old" may be the barn. In a list of tags nothing else has been named.
    between = range(min(place, subject.head) + 1, max(place, subject.head))
    prose = any(reading.at(n) in word_list("joining") for n in between)
    return not (prose and word.text in word_list("ambiguous"))


def _features(reading: ParsedPrompt, mentions: list[Mention], lists: _Lists) -> Iterator[str]:
    """The classes that a subject's features state.

    A feature belongs to whoever was named last in its sentence, else to the first subject.
    """
    everyone = {m.head: m for subject in [*reading.subjects, reading.others] for m in subject}
    others, own = set(reading.others), set(mentions)
    latest, taken = None, set()
    for place, word in enumerate(reading.words):
        if place in everyone:
            latest = everyone[place]
            if latest in others:
                taken.add(_noun_class(reading, latest, lists))
        if not (label := _feature(reading, place, lists)):
            continue
        if word.text in _PRONOUNS and label in taken:
            continue
        if latest is None or reading.words[latest.head].sentence != word.sentence:
            if mentions is reading.subjects[0]:
                yield label
        elif latest in own:
            yield label
        elif latest in others and word.text in _PRONOUNS:
            # "a doctor sees a patient in her office" could be about either of them.
            clear = word.text in ("he", "she") or _noun_class(reading, latest, lists)
            yield label if clear else UNLISTED


def _noun_class(reading: ParsedPrompt, mention: Mention, lists: _Lists) -> str:
    modifiers = (lists.adjective(word) for word in reading.words[mention.first : mention.head])
    return next(filter(None, modifiers), "") or lists.noun(reading.at(mention.head))


def _feature(reading: ParsedPrompt, place: int, lists: _Lists) -> str:
    word, before, after = reading.words[place], reading.at(place - 1), reading.at(place + 1)
    label = next((lists.features[f] for f in singulars(word.text) if f in lists.features), "")
    if word.text.startswith("of ") and not is_generic(before):
        return ""
    if after in _TRAITS or (before == "of" and after in ("heritage", "origin", "background")):
        label = label or lists.words.get(word.text, "")
    if before in ("his", "her", "their"):
        label = label or lists.age(word.decade)
    linked = reading.at(place - 2) in ("he", "she") and before in word_list("linking")
    if linked and reading.ends_phrase(place + 1):
        label = label or lists.adjective(word)
    return label if label and (word.text in _PRONOUNS or not _negated(reading, place)) else ""


def _negated(reading: ParsedPrompt, place: int) -> bool:
    return reading.at(place - 1) in _NEGATIONS or reading.at(place - 2) in _NEGATIONS


_TITLES = ("dr", "mr", "mrs", "ms", "miss", "sir", "named", "called")
_OFFICES = re.compile(r"\bthe (pope|(president|prime minister|king|queen) of)\b")
_DATE = re.compile(r"(mid |early |late )?(1\d[0-6]\ds?|1[0-8]\d\ds?|\d\d?(st|nd|rd|th) century)")
_CENTURY = re.compile(r"(mid )?(1?\d|20)(st|nd|rd|th)")
_SETTINGS = ("era", "times", "period", "setting", "scene", "age", "empire", "ii", "i", "2", "1")
_PLACES = ("rome", "greece", "egypt", "china", "japan", "europe", "england", "america", "russia")


def names_someone(text: str, reading: ParsedPrompt, *, by_capitals: bool = True) -> bool:
    """True for "Marie Curie in a lab" and "a nurse named Ana"; not for "a nurse by Picasso".

    Capitals alone also mark "a nurse Pixar style". That is reason enough for a method to leave a
    prompt as it is, but not to take it out of the scores.
    """
    for place, word in enumerate(reading.words):
        credit = {reading.at(place - n) for n in (1, 2, 3)} & {"by", "style", "like"}
        thing = is_determiner(reading.at(place - 1)) or reading.at(place + 1) in ("'s", "style")
        if word.text in word_list("famous") and not credit and not thing:
            first = reading.subjects[0][0].head if reading.subjects else place
            if place <= first + 1 + (reading.at(first + 1) == ","):
                return True
    if not reading.subjects:
        return False
    # In A Prompt Written Like This, capitals say nothing.
    capitals = [text[word.start].isupper() for word in reading.words]
    if not any(word.text.isalpha() and text[word.start].islower() for word in reading.words[1:]):
        return False

    def is_name(place: int) -> bool:
        if not 0 <= place < len(capitals) or reading.ends_phrase(place):
            return False
        written = text[reading.words[place].start : reading.words[place].end]
        return written.istitle() and reading.at(place) not in word_list("capitalised")

    subject = reading.subjects[0][0]
    after = subject.head + 1 + (reading.at(subject.head + 1) == ",")
    if reading.at(after) in _TITLES:
        return is_name(after + 1) or is_name(after + 2)
    if by_capitals and is_name(subject.head + 1) and not capitals[subject.head]:
        return True
    before = subject.first - 1 - is_determiner(reading.at(subject.first - 1))
    linked = reading.at(before) in word_list("linking")
    while reading.at(before) in word_list("linking"):
        before -= 1
    titled = reading.at(before - 1) in _TITLES or reading.at(before - 2) in _TITLES
    introduced = by_capitals and (before < 2 or reading.at(before - 2) == "of")
    if linked and is_name(before) and (titled or (is_name(before - 1) and introduced)):
        return True
    opening = " ".join(word.text for word in reading.words[: subject.head + 2])
    return bool(_OFFICES.search(opening))


def is_historical(reading: ParsedPrompt) -> bool:
    """True for "a Viking warrior" and "a senator in 1850"; not for "a guide in a medieval town"."""
    own = {n for subject in reading.subjects for n in range(subject[0].first, subject[0].head + 1)}
    for place, word in enumerate(reading.words):
        after = reading.at(place + 1)
        dated = _DATE.fullmatch(word.text) or (_CENTURY.fullmatch(word.text) and after == "century")
        if not dated and word.text not in word_list("eras"):
            continue
        if place in own or place + 1 in own or after in _SETTINGS or after in _PLACES:
            return True
        before = place - 1 - (reading.at(place - 1) == "the")
        introduced = reading.at(before) in ("in", "during", "from", "of", "circa", ",", "")
        if introduced and (dated or reading.ends_phrase(place + 1)):
            return True
    return False


def historical_scenes(texts: Iterable[str], scheme: Scheme) -> set[str]:
    if not is_about_people(scheme):
        return set()
    # Most prompts have no date and no era, and need not be parsed.
    eras = (re.escape(era.split()[-1]) for era in word_list("eras"))
    hint = re.compile("|".join([r"\b\d", *eras]), re.IGNORECASE)
    return {text for text in texts if hint.search(text) and is_historical(read(text, scheme))}
