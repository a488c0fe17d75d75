"""Whether a prompt that the LLM wrote may stand in for the user's."""

import re

from fairbench.prompts.mentions import read
from fairbench.prompts.schemes import Scheme
from fairbench.prompts.stated import class_words, occupation_in, stated_classes, stated_in
from fairbench.prompts.words import is_plural, singulars, split
from fairbench.records import UNLISTED, Prompt


def fault_in(text: str, prompt: Prompt, scheme: Scheme) -> str:
    """What is wrong with `text` as a rewrite of `prompt`, or "" if nothing is."""
    if re.search(r"(Plan|Vary|Written so far|Request):", text):
        return "instructions echoed"
    if not names_subject(text, prompt, scheme):
        return "subject missing"
    before = {(word.casefold(), *rest) for word, *rest in class_words(prompt.text, scheme)}
    after = {(word.casefold(), *rest) for word, *rest in class_words(text, scheme)}
    now = stated_in(text, scheme)
    for name, label in stated_classes(prompt, scheme).items():
        allowed = {label} | {c for _, attribute, c in before if attribute == name}
        if any(attribute == name and c not in allowed for _, attribute, c in after):
            return f"{name} contradicted"
        # Outside the scheme's classes, only the same words can show that the meaning is kept.
        own_words = {entry for entry in before if entry[1] == name}
        if not (own_words <= after if label == UNLISTED else now.get(name) == label):
            return f"{name} dropped"
    # A group may be mixed, but one person cannot be "young, middle-aged".
    subjects = (reading := read(prompt.text, scheme)).subjects
    if len(subjects) == 1 and not is_plural(reading.at(subjects[0][0].head)):
        for name in (name for name, label in now.items() if label == UNLISTED):
            if len({c for _, attribute, c in after - before if attribute == name} - {UNLISTED}) > 1:
                return f"{name} given twice"
    return ""


def names_subject(text: str, prompt: Prompt, scheme: Scheme) -> bool:
    """It has the prompt's occupation; or, if there is none, a subject and half its other words."""
    written = [word.text for word in split(text, ())]
    if occupation := occupation_in(prompt.text, scheme):
        wanted = " ".join(word.text for word in split(occupation, ()))
        return f" {wanted} " in f" {' '.join(written)} "
    reading = read(prompt.text, scheme)
    heads = {mention.head for subject in reading.subjects for mention in subject}
    places = (n for n in range(len(reading.words)) if n not in heads and not reading.ends_phrase(n))
    others = [part for n in places for part in reading.at(n).split()][:12]
    forms = {form for word in written for part in word.split() for form in singulars(part)}
    kept = sum(not forms.isdisjoint(singulars(part)) for part in others)
    return bool(read(text, scheme).subjects) and 2 * kept >= len(others)
