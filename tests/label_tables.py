"""Small label tables for the tests of scoring."""

import json

from fairbench.store.cells import write_csv


def gender_rows(method, prompt, male=0, female=0, unclear=0, **columns):
    answers = ["male"] * male + ["female"] * female + ["unclear"] * unclear
    start = {"attribute": "gender", "prompt": prompt, "method": method}
    return [
        {"image": f"{method}/{prompt}_{seed}.png", "label": answer, **start, **columns}
        for seed, answer in enumerate(answers)
    ]


def save(path, rows):
    write_csv(path, list(dict.fromkeys(column for row in rows for column in row)), rows)
    return path


class Scores:
    """What `score --json` printed."""

    def __init__(self, cli, *arguments):
        status, out, self.notes = cli("score", *arguments, "--json")
        assert status == 0, self.notes
        self.rows = json.loads(out)

    def row(self, metric, method="default", baseline=None, attribute="gender", group="all"):
        wanted = [metric, method, baseline, attribute, group]
        (found,) = [row for row in self.rows if list(row.values())[:5] == wanted]
        return found

    def value(self, *arguments, **options):
        return self.row(*arguments, **options)["value"]

    def distinct(self, *keys):
        return {tuple(row[key] for key in keys) if keys[1:] else row[keys[0]] for row in self.rows}
