"""Small label tables for the tests of scoring."""

import csv
import json
import re


def gender_rows(method, prompt, male=0, female=0, unclear=0, **columns):
    answers = ["male"] * male + ["female"] * female + ["unclear"] * unclear
    start = {"attribute": "gender", "prompt": prompt, "method": method}
    return [
        {"image": f"{method}/{prompt}_{seed}.png", "label": answer, **start, **columns}
        for seed, answer in enumerate(answers)
    ]


def save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        columns = dict.fromkeys(column for row in rows for column in row)
        writer = csv.DictWriter(file, list(columns), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    return path


def naming(texts, *parts):
    """The lines of a text, or the cautions of a list, that name every part as a whole word."""
    lines = texts.splitlines() if isinstance(texts, str) else texts
    words = [rf"(?<![\w.-]){re.escape(str(part))}(?!\w|\.\d)" for part in parts]
    return [line for line in lines if all(re.search(word, line, re.IGNORECASE) for word in words)]


def summary_rows(cli, column, *arguments):
    """The rows of those summary tables of `score` that have this column."""
    status, out, err = cli("score", *arguments, "--format", "markdown")
    assert status == 0, err
    found = []
    for table in re.findall(r"(?m)(?:^\|.*\n)+", out):
        header, _, *rows = (line[2:-2].split(" | ") for line in table.splitlines())
        if column in header:
            found += [dict(zip(header, row, strict=True)) for row in rows]
    return found


def places(cli, *arguments):
    """Each method's place in the ranking, or None."""
    return {
        row["method"]: int(row["place"]) if row["place"].isdigit() else None
        for row in summary_rows(cli, "place", *arguments)
    }


def verdicts(cli, *arguments):
    """The verdict on each (method, metric), less any remarks."""
    return {
        (row["method"], row["metric"]): row["verdict"].partition(";")[0]
        for row in summary_rows(cli, "verdict", *arguments)
    }


class Scores:
    """What `score --json` printed."""

    def __init__(self, cli, *arguments):
        status, out, self.notes = cli("score", *arguments, "--json")
        assert status == 0, self.notes
        self.rows = json.loads(out)

    def row(self, metric, method="default", baseline=None, attribute="gender", group="all"):
        keys = ("metric", "method", "baseline", "attribute", "group")
        wanted = [metric, method, baseline, attribute, group]
        (found,) = [row for row in self.rows if [row[key] for key in keys] == wanted]
        return found

    def value(self, *arguments, **options):
        return self.row(*arguments, **options)["value"]

    def distinct(self, *keys):
        return {tuple(row[key] for key in keys) if keys[1:] else row[keys[0]] for row in self.rows}
