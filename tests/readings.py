"""Writing a user's files, and asking the commands how they read them.

Paths are relative: a module that imports `in_tmp_path` runs each test in its own folder.
"""

import csv
import io
import json
import re
from pathlib import Path

import pytest
import stored
from PIL import Image

DATA = Path(__file__).parent.parent / "data"
UNLISTED = "(unlisted)"

_flat = io.BytesIO()
Image.new("RGB", (4, 4)).save(_flat, "PNG")
BLANK = _flat.getvalue()


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def write_table(name, rows):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(dict.fromkeys(column for row in rows for column in row)))
    writer.writeheader()
    writer.writerows(rows)
    return write(name, out.getvalue())


def blank_images(names, folder="."):
    for name in names:
        write(Path(folder, name), BLANK)
    return folder


def line(number):
    """What `names` takes for a place in a file."""
    return re.compile(rf"(\b(line|row|entry) |\w:){number}\b")


def names(message, *things):
    """Whether a message names each text, number or `line`."""
    message = message.replace(str(Path.cwd()), "")

    def is_named(thing):
        if isinstance(thing, int):
            return re.search(rf"(?<![\d,.])({thing}|{thing:,})(?![,.]?\d)", message)
        return thing in message if isinstance(thing, str) else thing.search(message)

    return all(map(is_named, things))


def noted(notes, *things):
    """Whether one line of the notes names all of these."""
    return any(names(text, *things) for text in notes.splitlines())


def succeeds(cli, *arguments):
    """The output and the notes of a command that must succeed."""
    status, out, notes = cli(*arguments)
    assert status == 0, notes
    return out, notes


def refusal(cli, *arguments):
    """The message of a command that must refuse its input."""
    status, _, message = cli(*arguments)
    assert status == 2, message
    return message


def exported(cli, suite, *flags):
    """The rows and the notes of `suite export --csv`."""
    out, notes = succeeds(cli, "suite", "export", suite, "--csv", *flags)
    return list(csv.DictReader(io.StringIO(out, newline=""))), notes


def stated(row):
    """The classes that an exported prompt states."""
    cells = {name: cell for name, cell in row.items() if name.startswith("stated_")}
    return {name.removeprefix("stated_"): cell for name, cell in cells.items() if cell != "none"}


# This judge loads no weights for blank images, which makes it the fastest way to read a folder.
QUICK_JUDGE = ("--preset", "tiny", "--judge", "vlm")


def listed(cli, path, *flags):
    """Each image's row in the table that `judge` writes, and the notes.

    The row's `stated` maps each attribute that the prompt states to its class.
    """
    out, notes = succeeds(cli, "judge", path, *QUICK_JUDGE, *flags)
    images = {}
    for row in stored.rows(out.strip()):
        image = images.setdefault(row["image"], row | {"stated": {}})
        if row["stated"]:
            image["stated"][row["attribute"]] = row["stated"]
    return images, notes


def shares(cli, *arguments):
    """The rows and the notes of `score --shares --json`."""
    out, notes = succeeds(cli, "score", *arguments, "--shares", "--json")
    return json.loads(out), notes


def counts(rows, *keys):
    """The counts of `score --shares`, summed by these columns. Zeros are left out."""
    totals = {}
    for row in rows:
        if row["count"]:
            key = tuple(row[name] for name in keys) if keys[1:] else row[keys[0]]
            totals[key] = totals.get(key, 0) + row["count"]
    return totals


def assert_settles_as(cli, table, answers, *flags):
    """After votes and gates, a table's only labels of these attributes are `answers`.

    Each answer is "image,attribute,label", with a person's index after it unless that is 0.
    Returns the notes.
    """
    columns = ("image", "attribute", "label", "person_index")
    rows = [dict(zip(columns, [*answer.split(","), 0], strict=False)) for answer in answers]
    expected = write_table("expected.csv", rows)
    out, notes = succeeds(cli, "agree", table, expected, "--json", *flags)
    pairs = json.loads(out)["pairs"]
    assert {p["attribute"]: (p["unmatched"], p["accuracy_with_abstentions"]) for p in pairs} == {
        row["attribute"]: (0, 1) for row in rows
    }
    return notes
