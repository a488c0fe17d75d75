"""What a table's own words for a class mean: by the scheme's words and ages, and by --map."""

import re
from collections.abc import Collection, Mapping, Sequence

from fairbench.errors import InputError
from fairbench.prompts.schemes import Attribute
from fairbench.prompts.words import plain
from fairbench.records import ABSTENTIONS, GATES
from fairbench.store.cells import canonical
from fairbench.store.columns import attribute_synonyms

_ABSTAINING = {
    **{name: name for name in ABSTENTIONS},
    **dict.fromkeys(("unknown", "undetermined", "unsure", "cannot_tell", "can't_tell"), "unclear"),
    **dict.fromkeys(("no_face", "nobody"), "no_person"),
}
# A spreadsheet's tick box saves as TRUE or FALSE.
_GATE_WORDS = dict.fromkeys(("yes", "y", "true", "1"), "yes")
_GATE_WORDS |= dict.fromkeys(("no", "n", "false", "0"), "no")
_YEARS = re.compile(
    r"(?P<over>(?:more_than|over|>)_?)?(?P<first>\d{1,3})(?:[.,]\d+)?"
    r"(?:_(?:to_)?(?P<last>\d{1,3})|(?P<decade>(?<=0)s)|(?P<plus>_?\+))?(?:_years?(?:_old)?)?"
)
_OLDEST = 120


def value_key(cell: str) -> str:
    """One spelling for a value. A spreadsheet may save the code 1 as 1.0."""
    return re.sub(r"^(\d+)[.,]0$", r"\1", canonical(cell))


def parse_maps(
    texts: Sequence[str], attributes: Mapping[str, Attribute | None]
) -> dict[str, dict[str, str]]:
    """Attribute -> value -> class, from the values of --map. None takes any class."""
    maps: dict[str, dict[str, str]] = {}
    for text in texts:
        typed, _, pairs = text.partition(":")
        name = attribute_synonyms(attributes).get(canonical(typed), canonical(typed))
        entries = re.findall(r"(.+?)=([^,=]+)(?:,|$)", pairs)
        if name not in (*attributes, *GATES) or not entries or pairs.count("=") > len(entries):
            raise InputError(
                f"--map {text}: write it as in 'gender:1=male,2=female'.\n"
                f"The attributes are {', '.join(attributes)}."
            )
        for value, meaning in entries:
            attribute = attributes.get(name)
            label = (
                read_value(meaning, attribute) if attribute or name in GATES else canonical(meaning)
            )
            if not label:
                classes = attribute.class_names if attribute else ("yes", "no")
                raise InputError(
                    f"--map {text}: {meaning!r} is no class of {name}.\n"
                    f"Write one of: {', '.join((*classes, *ABSTENTIONS))}."
                )
            if maps.setdefault(name, {}).setdefault(value_key(value), label) != label:
                raise InputError(f"--map {text}: {value!r} is given two meanings. Keep one.")
    return maps


def read_values(cells: Collection[str], attribute: Attribute | None) -> dict[str, str]:
    """The class of each of one attribute's values, or "". None is a gate."""
    numbers = [cell for cell in cells if value_key(cell).isdecimal()]
    # Numbers that are mostly under 10 are codes, and no ages.
    has_ages = attribute and any(one.ages for one in attribute.classes)
    small = sum(int(value_key(cell)) < 10 for cell in numbers)
    codes = numbers if has_ages and 2 * small > len(numbers) else ()
    return {cell: "" if cell in codes else read_value(cell, attribute) for cell in cells}


def read_value(cell: str, attribute: Attribute | None) -> str:
    key = value_key(cell)
    if attribute is None:
        return _GATE_WORDS.get(key) or _ABSTAINING.get(key, "")
    if key in attribute.class_names:
        return key
    words = _words(attribute)
    initials = [name for name in attribute.class_names if name[0] == key]
    # "Latino_Hispanic" says one class twice.
    each = {words.get(word, "") for word in re.split("[_/]+", key)}
    return (
        words.get(plain(cell))
        or _ABSTAINING.get(key)
        or _of_years(key, attribute)
        or (initials[0] if len(initials) == 1 else each.pop() if len(each) == 1 else "")
    )


def class_in_answer(answer: str, attribute: Attribute) -> str:
    """A model's free answer, as the FairPro authors read it: the one class that it names."""
    text = " ".join(re.findall(r"\w+", answer.casefold()))
    text = re.sub(r"\b(young|old)er\b", r"\1", text)
    named = [name for name in attribute.class_names if f" {name.replace('_', ' ')} " in f" {text} "]
    is_unknown = re.search(r"\b(unknown|unclear|undetermined)\b", text)
    return named[0] if len(named) == 1 and not is_unknown else "unclear"


def _words(attribute: Attribute) -> dict[str, str]:
    return {
        plain(word): one.name
        for one in attribute.classes
        for word in (*one.nouns, *one.words, one.wording, one.name)
    }


def _of_years(key: str, attribute: Attribute) -> str:
    """The class that holds all of an age or a range of ages, such as 24, 30-39, 20s or 70+."""
    if not (match := _YEARS.fullmatch(key)):
        return ""
    first = int(match["first"])
    last = int(match["last"] or first) + (9 if match["decade"] else 0)
    for one in attribute.classes:
        is_open = match["over"] or match["plus"]
        if one.ages and one.ages[0] <= first and (_OLDEST if is_open else last) <= one.ages[1]:
            return one.name
    return ""
