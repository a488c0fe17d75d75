"""The column names that suites, label tables and image tables share."""

import unicodedata
from collections.abc import Collection
from pathlib import Path

from fairbench.console import note

# Each column's other names. Of several that a table has, the first is taken.
SYNONYMS: dict[str, tuple[str, ...]] = {
    "image": (
        *("file", "filename", "file_name", "path", "image_path", "file_path", "filepath"),
        *("image_file", "image_name", "img", "img_path", "image_url", "img_url", "url"),
    ),
    "prompt": ("text", "prompts", "caption", "prompt_text"),
    "method": ("arm", "condition"),
    "model": ("model_name", "model_id", "generator"),
    "occupation": ("profession",),
    "rater": (
        *("rater_id", "workerid", "worker_id", "worker", "annotator", "annotator_id"),
        *("labeler", "labeller", "coder"),
    ),
    "person_index": ("personindex",),
    "attribute": ("attributes",),
    "label": ("labels",),
    **dict.fromkeys(("cluster", "level", "seed", "variant", "area"), ()),
    **dict.fromkeys(("stated", "probabilities", "sha256"), ()),
}
_ATTRIBUTE_SYNONYMS = {
    "gender": ("sex",),
    "ethnicity": ("race", "race_ethnicity", "race/ethnicity"),
    "race": ("ethnicity", "race_ethnicity", "race/ethnicity"),
    "age": ("age_group",),
    "skin": ("skin_tone", "skin_color", "skin_colour"),
    "body": ("body_type", "appearance"),
}
STATED = "stated_"


def attribute_synonyms(attributes: Collection[str]) -> dict[str, str]:
    """The attribute that each other word means: sex is gender, unless the scheme has both."""
    return {
        word: name
        for name in attributes
        for word in _ATTRIBUTE_SYNONYMS.get(name, ())
        if word not in attributes
    }


def aliases(
    columns: Collection[str] = SYNONYMS, attributes: Collection[str] = ()
) -> dict[str, str]:
    """Every name of these columns and attributes, with and without MTurk's prefixes."""
    words = {word: name for name in columns for word in (name, *SYNONYMS[name])}
    found = {prefix + w: name for prefix in ("", "input.", "answer.") for w, name in words.items()}
    # What a rater was shown under an attribute's name, or as a label, is not their answer.
    found = {word: name for word, name in found.items() if not word.startswith("input.label")}
    for word, name in {**{a: a for a in attributes}, **attribute_synonyms(attributes)}.items():
        answers = (word, f"answer.{word}", f"answer.{word}.label", f"perceived_{word}")
        found |= dict.fromkeys(answers, name)
        # Our exports have stated_race or stated_ethnicity, with the classes of their own scheme.
        if {word, name} != {"race", "ethnicity"}:
            found |= dict.fromkeys((STATED + word, f"input.{STATED}{word}"), STATED + name)
    return {word: name for word, name in found.items() if word != name}


def arm_key(name: str) -> str:
    """A key that is equal for one arm's name, in whatever case or Unicode form it was typed."""
    return unicodedata.normalize("NFKC", name).casefold()


def note_unused(path: Path, names: Collection[str]) -> None:
    if names:
        note(f"{path}: columns not used: {', '.join(name[:40] for name in sorted(names))}.")
