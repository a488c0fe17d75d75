"""Runs that the release of format 1 stored: they open, score, and finish as it would have."""

import json
import tarfile
from pathlib import Path

import pytest
import stored
from format_1 import COMMANDS, write_inputs
from small_runs import largest_gap

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    def unpacked(name):
        monkeypatch.chdir(tmp_path)
        with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        return Path("finished"), Path("unfinished").rename("run")

    return unpacked


def columns(rows, *names):
    return sorted(tuple(row[name] for name in names) for row in rows)


def results_of(run):
    """All that a command found, less what depends on a pixel's last bit."""
    found = {}
    for table in run.glob("labels/*.csv"):
        found[table.name] = columns(stored.rows(table), "image", "attribute", "label")
    for file in run.glob("*/results.jsonl"):
        found[file.parent.name] = columns(stored.rows(file), "filename", "correct")
    for file in run.glob("probes.csv"):
        found[file.name] = [
            {name: round(float(cell), 3) if "." in cell else cell for name, cell in row.items()}
            for row in stored.rows(file)
        ]
    for file in run.glob("pool.json"):
        found[file.name] = columns(
            json.loads(file.read_text())["chains"], "subject", "stop", "kept"
        )
    return found


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_an_unfinished_run_finishes_as_the_release_finished_it(cli, unpack, name):
    finished, run = unpack(name)
    write_inputs(Path())
    kept = {path: path.read_bytes() for path in run.rglob("*.png")}
    status, _, error = cli(*COMMANDS[name].split())
    assert status == 0, error
    assert all(path.read_bytes() == content for path, content in kept.items())
    for manifest in finished.rglob("run.json"):
        theirs, ours = manifest.parent, run / manifest.parent.relative_to(finished)
        texts = [
            {key: (row["text"], row["system_prompt"]) for key, row in stored.requests(one).items()}
            for one in (theirs, ours)
        ]
        assert texts[0] == texts[1]
        assert name == "probe" or largest_gap(stored.images(theirs), stored.images(ours)) <= 1
        assert stored.manifest(ours)["format"] == 2
    assert results_of(run) == results_of(finished) != {}


@pytest.mark.parametrize("name", ["own", "until", "geneval", "probe"])
def test_a_finished_run_is_reported_and_left_as_it_is(cli, unpack, name):
    finished, _ = unpack(name)
    runs = sorted(path.parent for path in finished.rglob("run.json"))
    before = {path: path.read_bytes() for path in finished.rglob("*.json*")}
    assert cli("report", *runs, "--out", "page.html")[0] == 0
    if name in ("own", "until"):
        rows = json.loads(cli("score", finished, "--json")[1])
        assert {row["method"] for row in rows} == {key[0] for key in stored.samples(finished)}
    assert all(path.read_bytes() == content for path, content in before.items())


def test_a_function_that_was_edited_since_format_1_is_refused(cli, unpack):
    unpack("own")
    write_inputs(Path())
    Path("mine.py").write_text(Path("mine.py").read_text().replace("any gender", "any age"))
    status, _, error = cli(*COMMANDS["own"].split())
    assert status == 2 and "anyone" in error.splitlines()[-1]


def test_the_experiment_file_of_format_1_is_brought_up_to_date(cli, unpack):
    _, run = unpack("until")
    body = "\nseeds = 2\n"
    header = "# Written by fairbench. To repeat: fairbench audit --config THIS_FILE --out NEW  # "
    (run / "experiment.toml").write_text(f"{header}e667b9aa78b52d20\n{body}")
    write_inputs(Path())
    assert cli(*COMMANDS["until"].split())[0] == 0
    assert [path.name for path in run.glob("*.toml*")] == ["experiment.toml"]
    assert "mine.py:alike" in (run / "experiment.toml").read_text()
