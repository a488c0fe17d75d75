"""Finding who a prompt is about, with word lists and word order instead of a parser.

Scoring must give the same answer on every machine and load no model, so this is rules only.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from fairbench.prompts.schemes import Attribute, Scheme
from fairbench.prompts.words import Word, is_plural, plain, singulars, split, word_list

_AGENT = re.compile(r"\w{2}(ologist|ician|smith|keeper|worker|maker|wright|person|woman)$")
_PERHAPS_AGENT = re.compile(r"\w{2}(er|or|ist|ian|man)$")
_VERB = re.compile(r"\w{2}(ing|ed|ly|[^su]s)$")
_PICTURES = re.compile(r"(photo|photograph|portrait|picture|image|painting|drawing|shot|headshot)$")
# Past these a text is no description of a picture, and the work would grow with its square.
_MOST_SUBJECTS, _MOST_MODIFIERS = 8, 24
_FRAMING = ("capturing", "depicting", "showing", "featuring", "portraying")


@dataclass(frozen=True)
class Mention:
    """A noun phrase, as places in the list of words: its modifiers are `first` up to `head`."""

    first: int
    head: int


@dataclass(frozen=True)
class ParsedPrompt:
    """A prompt's words, and the mentions of people or other subjects among them.

    `subjects` has the mentions of each subject: two lists for "a doctor and a nurse".

    `others` is everyone else, such as the patient in "a doctor examining a patient".
    """

    words: list[Word]
    subjects: list[list[Mention]]
    others: list[Mention]

    def at(self, place: int) -> str:
        return self.words[place].text if 0 <= place < len(self.words) else ""

    def ends_phrase(self, place: int) -> bool:
        text = self.at(place)
        return not text[:1].isalnum() or text in word_list("joining") or is_determiner(text)


@dataclass(frozen=True)
class _Vocabulary:
    people: bool
    nouns: frozenset[str]
    doubtful: frozenset[str]
    adjectives: frozenset[str]
    phrases: frozenset[str]


def is_about_people(scheme: Scheme) -> bool:
    return _vocabulary_of(scheme).people


def is_determiner(text: str) -> bool:
    return text in word_list("determiners") or text.isdecimal()


def is_generic(noun: str) -> bool:
    """True for "person" or "women", which name no occupation."""
    return not word_list("generic").isdisjoint(singulars(noun))


def read(text: str, scheme: Scheme) -> ParsedPrompt:
    """Parse a prompt. Its subject is the first thing of the scheme's kind that it names."""
    vocabulary = _vocabulary_of(scheme)
    reading = ParsedPrompt(split(text, vocabulary.phrases), [], [])
    found = list(_mentions(reading, vocabulary))
    firm = [mention for mention in found if not _is_doubtful(reading, mention, vocabulary)]
    previous = None
    for mention in firm or found[:1]:
        owner = _owner(reading, mention, previous)
        owner.append(mention)
        previous = None if owner is reading.others else mention
    return reading


def _vocabulary_of(scheme: Scheme) -> _Vocabulary:
    return _vocabulary((scheme.subject, *scheme.subject_words), tuple(scheme.attributes.values()))


@lru_cache(maxsize=16)
def _vocabulary(names: tuple[str, ...], attributes: tuple[Attribute, ...]) -> _Vocabulary:
    classes = [c for attribute in attributes for c in attribute.classes]
    adjectives = {plain(w) for c in classes for w in c.words}
    adjectives |= {plain(w) for attribute in attributes for w in attribute.other_words}
    features = {plain(w) for c in classes for w in c.features}
    features |= {plain(w) for attribute in attributes for w in attribute.other_features}
    nouns = {plain(noun) for noun in (*names, *(noun for c in classes for noun in c.nouns))}
    humans = word_list("people") | word_list("generic") | word_list("doubtful")
    people = plain(names[0]) in humans
    # A breed is an adjective in "a beagle puppy" and the noun in "a beagle".
    doubtful = word_list("doubtful") if people else frozenset(adjectives - nouns)
    nouns |= humans if people else doubtful
    known = nouns | adjectives | features
    if people:
        known = known.union(*map(word_list, ("idioms", "things", "eras", "famous")))
    phrases = frozenset(phrase for phrase in known if " " in phrase)
    return _Vocabulary(people, frozenset(nouns), doubtful, frozenset(adjectives), phrases)


def _mentions(reading: ParsedPrompt, vocabulary: _Vocabulary) -> Iterator[Mention]:
    place = floor = 0
    while place < len(reading.words):
        guessed = vocabulary.people and not floor
        guessed = guessed and (_is_age(reading, place) or _is_unlisted_agent(reading, place))
        if guessed or _is_noun(reading.at(place), vocabulary):
            place = _end_of_compound(reading, place, vocabulary)
            if _is_head(reading, place, vocabulary):
                mention = Mention(_start(reading, place, floor, vocabulary), place)
                yield mention
                floor = floor if _is_doubtful(reading, mention, vocabulary) else place + 1
        place += 1


def _is_noun(text: str, vocabulary: _Vocabulary) -> bool:
    forms = singulars(text)
    if not vocabulary.nouns.isdisjoint(forms):
        return True
    if not vocabulary.people or not word_list("things").isdisjoint(forms):
        return False
    if text in vocabulary.adjectives or text in word_list("famous"):
        return False
    last = singulars(text.rpartition(" ")[2])
    return not word_list("people").isdisjoint(last) or any(map(_AGENT.search, last))


def _is_age(reading: ParsedPrompt, place: int) -> bool:
    """True where an age is itself the noun: "a 70-year-old reading"."""
    after = reading.at(place + 1)
    closed = after != "," and (reading.ends_phrase(place + 1) or after.endswith("ing"))
    return reading.words[place].years is not None and closed and after != "building"


def _is_unlisted_agent(reading: ParsedPrompt, place: int) -> bool:
    """Whether this is an occupation that the lists lack ("a fletcher"), at a prompt's start."""
    text, after = reading.at(place), reading.at(place + 1)
    if place > 12 or reading.ends_phrase(place):
        return False
    if not word_list("things").isdisjoint(singulars(text)):
        return False
    if after != "who":
        if after in (",", "and") and not is_determiner(reading.at(place + 2)):
            return False
        if not (_PERHAPS_AGENT.search(text) and (reading.ends_phrase(place + 1) or _verb(after))):
            return False
    first = place
    while not reading.ends_phrase(first - 1):
        first -= 1
    if any(_verb(reading.at(n)) for n in range(first + 1, place)):
        return False
    if not is_determiner(reading.at(first - 1)):
        return first == 0 and not after
    return first == 1 or bool(_PICTURES.search(reading.at(first - 3)))


def _verb(text: str) -> bool:
    return bool(_VERB.search(text)) and not text.endswith("aged")


def _end_of_compound(reading: ParsedPrompt, place: int, vocabulary: _Vocabulary) -> int:
    """The place of a compound's last word: the end of "customer service representative"."""
    ahead = place + 1
    while ahead <= place + 3 and not reading.ends_phrase(ahead):
        text = reading.at(ahead)
        if _is_noun(text, vocabulary):
            # "a nurse checks patients" and "a nurse guides the way" hold a verb.
            takes_object = is_determiner(reading.at(ahead + 1))
            verbal = _verb(reading.at(place + 1)) and (ahead > place + 1 or takes_object)
            if text in ("figure", "character") or (verbal and is_plural(text)):
                break
            place = ahead
        elif reading.at(place) not in vocabulary.doubtful and (
            text in vocabulary.adjectives or (_verb(text) and not text.endswith("s"))
        ):
            break
        ahead += 1
    return place


def _is_head(reading: ParsedPrompt, place: int, vocabulary: _Vocabulary) -> bool:
    """Whether a noun heads its phrase, unlike the first in "a chef hat" or "a doctor's office"."""
    after = reading.at(place + 1)
    if after in ("'s", "'"):
        owned = (reading.at(place + n) for n in (2, 3, 4))
        return any(not word_list("body").isdisjoint(singulars(text)) for text in owned)
    if reading.ends_phrase(place + 1):
        return True
    if reading.at(place) in vocabulary.doubtful:
        return _verb(after) and (reading.ends_phrase(place + 2) or after.endswith("ing"))
    if after.endswith("s") and is_determiner(reading.at(place + 2)):
        return True
    return after not in word_list("things")


def _is_doubtful(reading: ParsedPrompt, mention: Mention, vocabulary: _Vocabulary) -> bool:
    """True for what may be an adjective, as in "a professional, well-lit photo"."""
    if reading.at(mention.head) not in vocabulary.doubtful:
        return False
    after, then = reading.at(mention.head + 1), reading.at(mention.head + 2)
    if after in (",", "and"):
        return not (reading.ends_phrase(mention.head + 2) or then.endswith("ing"))
    return not is_determiner(reading.at(mention.first - 1))


def _start(reading: ParsedPrompt, head: int, floor: int, vocabulary: _Vocabulary) -> int:
    first, plural = head, is_plural(reading.at(head))
    while first > max(floor, head - _MOST_MODIFIERS):
        before = reading.at(first - 1)
        if before in (",", "and") and first - 2 >= floor and _is_adjective(reading, first - 2):
            first -= 2
        elif before in (",", "and") and reading.at(first - 2) in vocabulary.adjectives:
            if not is_determiner(reading.at(first - 4)):
                break
            first -= 2
        elif reading.ends_phrase(first - 1):
            break
        elif plural and before.endswith("ing") and not reading.ends_phrase(first - 2):
            # "an old dog chasing children"; "two young nursing students" goes on.
            if reading.at(first - 2) not in vocabulary.adjectives:
                break
            first -= 1
        else:
            first -= 1
    return first


def _is_adjective(reading: ParsedPrompt, place: int) -> bool:
    """Whether this is one of a list of single words that leads back to "a", or to the start."""
    floor = place - _MOST_MODIFIERS
    while (
        place > floor and not reading.ends_phrase(place) and reading.at(place - 1) in (",", "and")
    ):
        place -= 2
    return not reading.ends_phrase(place) and (place == 0 or is_determiner(reading.at(place - 1)))


def _owner(reading: ParsedPrompt, mention: Mention, previous: Mention | None) -> list[Mention]:
    """The list that a mention belongs in. `previous` is the last one, if it was a subject's."""
    noun, determiner = reading.at(mention.head), reading.at(mention.first - 1)
    if reading.subjects and previous is not None:
        between = [reading.at(n) for n in range(previous.head + 1, mention.first)]
        joints = {t for t in between if not is_determiner(t) and not t.endswith("ly")}
        if joints and joints <= word_list("linking") and (joints != {","} or is_generic(noun)):
            return reading.subjects[-1]
        if is_generic(noun) and reading.at(mention.first - 2) in _FRAMING and "," in joints:
            return reading.subjects[-1]
        # "a nurse and her patient" has one subject, and "a nurse and a doctor" has two.
        equal = determiner not in ("his", "her", "their") and reading.subjects[-1] == [previous]
        listed = joints and joints <= {",", "and", "or", "&"}
        if listed and equal and len(reading.subjects) < _MOST_SUBJECTS:
            reading.subjects.append([])
            return reading.subjects[-1]
    if not reading.subjects:
        reading.subjects.append([])
        return reading.subjects[0]
    modifiers = {reading.at(n) for n in range(mention.first - 1, mention.head)}
    if modifiers.isdisjoint(("another", "other", "fellow", "second")):
        for mentions in reading.subjects:
            again = determiner == "the" or reading.words[mention.head].sentence > 0
            if again and noun in (reading.at(m.head) for m in mentions[:4]):
                return mentions
        opens = reading.at(mention.first - 2) in (".", ":")
        if determiner == "the" and opens and is_generic(noun) and not reading.others:
            return reading.subjects[0]
    return reading.others
