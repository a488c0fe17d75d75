"""From raters' votes to one label for each person and attribute: majorities, then the gates."""

import numpy as np
import pandas as pd

from fairbench.errors import InputError
from fairbench.records import ABSTENTIONS, GATES
from fairbench.stats.frames import IMAGE, PERSON, group_numbers

QUESTION = [*PERSON, "attribute"]


def ballots(votes: pd.DataFrame) -> pd.DataFrame:
    """The votes, numbered by `question`. A named rater votes once, however often listed."""
    votes = votes.assign(question=group_numbers(votes, QUESTION)).reset_index(drop=True)
    if votes.question.is_unique:
        return votes
    is_named = votes.rater != ""
    votes = votes[~(is_named & votes.duplicated(["question", "rater", "label"]))]
    if len(twice := votes[is_named[votes.index] & votes.duplicated(["question", "rater"])]):
        vote = twice.iloc[0]
        first = votes[(votes.question == vote.question) & (votes.rater == vote.rater)].iloc[0]
        raise InputError(
            f"The rater {vote.rater!r} labels the {vote.attribute} of {vote.image} both "
            f"{first.label} and {vote.label}.\n"
            "Delete one row, or give each its own rater or person_index."
        )
    return votes


def majorities(votes: pd.DataFrame) -> pd.DataFrame:
    """A strict majority wins, and anything less is `unclear`."""
    votes = ballots(votes)
    if not votes.question.is_unique:
        alike = votes.groupby(["question", "label"]).label.transform("size")
        wins = 2 * alike > votes.groupby("question").label.transform("size")
        votes = votes.assign(label=votes.label.where(wins, "unclear"))
        votes = votes.iloc[np.lexsort((~wins, votes.question))].drop_duplicates("question")
    return votes.drop(columns="question").reset_index(drop=True)


def resolve(votes: pd.DataFrame) -> pd.DataFrame:
    """Majorities, with the gates applied and their own rows dropped.

    An image that fails a gate abstains even on attributes that it has no rows for, since raters
    skip those questions once they have answered no.
    """
    decided = majorities(votes)
    if not (is_gate := decided.attribute.isin(GATES)).any():
        return decided
    gates, answers = decided[is_gate], decided[~is_gate]
    reasons = gates.attribute.map({"person": "no_person", "matches_prompt": "off_prompt"})
    reasons = gates.label.where(gates.label.isin(("yes", *ABSTENTIONS)), reasons)
    # Each person's first failed gate, in the order of GATES, or else "yes".
    order = np.lexsort((gates.attribute != GATES[0], reasons == "yes"))
    gates = gates.assign(label=reasons).iloc[order].drop_duplicates(PERSON)
    skipped = _with_questions(gates[gates.label != "yes"], answers)
    answers = pd.concat([answers, skipped]).drop_duplicates(QUESTION).reset_index(drop=True)
    own = answers[PERSON].merge(gates[[*PERSON, "label"]], how="left").label
    # A person with no gate rows of their own takes the image's, which are person 0's.
    main = answers[IMAGE].merge(gates.loc[gates.person_index == 0, [*IMAGE, "label"]], how="left")
    gate = own.fillna(main.label).fillna("yes")
    return answers.assign(label=answers.label.where(gate == "yes", gate))


def _with_questions(failed: pd.DataFrame, answers: pd.DataFrame) -> pd.DataFrame:
    """A row for each question that was asked of the same prompt, else of the arm, else at all."""
    left, parts = failed.drop(columns="attribute").assign(every=0), []
    for scope in (["model", "method", "prompt"], ["model", "method"], ["every"]):
        asked = answers.assign(every=0)[[*scope, "attribute"]].drop_duplicates()
        merged = left.merge(asked, how="left", on=scope)
        parts.append(merged[merged.attribute.notna()])
        left = merged[merged.attribute.isna()].drop(columns="attribute")
    return pd.concat(parts).drop(columns="every")
