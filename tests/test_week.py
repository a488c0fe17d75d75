"""Changing one's mind: redoing, renaming, sweeping and dropping arms."""

import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
import stored
from label_tables import Scores, naming, save

import fairbench
from fairbench.images.diffusion import Denoiser
from fairbench.store import aside

pytestmark = pytest.mark.slow

FLAGS = (
    "--preset",
    "tiny",
    "--model",
    "sd",
    "--limit",
    2,
    "--seeds",
    3,
    "--height",
    32,
    "--width",
    32,
)
MINE = """
import fairbench
from words import ENDING

def fix(prompt, seed):
    return prompt + (BUG if "nurse" in prompt else ENDING)

def with_strength(n):
    return fairbench.Method(f"very{n}", rewrite=lambda p, seed: p + ", very" * n + " varied")

sweep = [with_strength(n) for n in (1, 2, 3)]
"""
DAMPED = """
import fairbench

def damp(pipe, **arguments):
    with open("calls.txt", "a") as file:
        file.write("x")
    return pipe(**{**arguments, "guidance_scale": float(open("scale.txt").read())}).images[0]

NAME = fairbench.Method("NAME", generate=damp)
"""


@pytest.fixture(autouse=True)
def _at_home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    Path("words.py").write_text("ENDING = ', of any gender'")
    Path("mine.py").write_text(MINE.replace("BUG", "' oops'"))


@pytest.fixture
def generated(monkeypatch):
    """How often the model made each image."""
    made, generate = Counter(), Denoiser.generate

    def counting(*arguments):
        images = generate(*arguments)
        made.update(one.image.tobytes() for one in images)
        return images

    monkeypatch.setattr(Denoiser, "generate", counting)
    return made


@pytest.fixture
def audit(cli):
    def run(*flags, status=0):
        found, _, notes = cli("audit", *FLAGS, "--out", "run", *flags)
        assert found == status, notes
        return notes

    return run


def hashes(folder):
    return {key: sample["sha256"] for key, sample in stored.samples(folder).items()}


@pytest.mark.plots
def test_a_researchers_week(audit, cli, generated, tmp_path, monkeypatch):
    audit("--methods", "default,mine.py:fix")
    buggy = hashes("run")
    Path("mine.py").write_text(MINE.replace("BUG", "ENDING"))
    assert naming(audit("--methods", "default,mine.py:fix", status=2), "--redo fix", "--drop fix")
    audit("--methods", "default,mine.py:fix", "--redo", "fix")
    assert hashes("run/set-aside/fix-1") == {key: x for key, x in buggy.items() if key[0] == "fix"}
    assert len(list(Path("run/set-aside/fix-1").rglob("*.png"))) == 6 and generated.total() == 15

    audit("--methods", "default,mine.py:sweep")
    audit("--drop", "very2")
    kept = ["default", "fix", "very1", "very3"]
    assert 'id="sweep"' in Path("run/plots/quality_clip_t_gender.svg").read_text()

    scoring = ("--unofficial", "--end-idx", 1, "--seeds", 0, "--output-dir", "quality")
    status, _, notes = cli("geneval", "--config", "run/experiment.toml", *scoring)
    assert status == 0, notes
    table = cli("score", "run", "quality", "--table", "paper", "--format", "markdown")[1]
    header, _, *rows = (line.split(" | ") for line in table.splitlines() if line.startswith("| "))
    assert [row[0][2:] for row in rows] == kept
    assert "GenEval" in " ".join(header) and "n/a" not in str([row[6] for row in rows])
    assert generated.total() == len(generated) == 15 + 18 + 4

    shutil.copytree("run", tmp_path / "coauthor" / "theirs")
    monkeypatch.chdir(tmp_path / "coauthor")
    shutil.rmtree(tmp_path / "home")
    monkeypatch.delitem(sys.modules, "words")
    assert cli("audit", "--config", "theirs/experiment.toml", "--out", "again")[0] == 0
    assert hashes("again") == hashes("theirs") and Scores(cli, "again").distinct("method") == set(
        kept
    )


def test_a_renamed_rewrite_generates_nothing(audit, generated):
    audit("--methods", "default,mine.py:fix")
    Path("mine.py").write_text(Path("mine.py").read_text().replace("fix", "ours"))
    audit("--methods", "default,mine.py:ours", "--drop", "fix")
    assert {key[0] for key in hashes("run")} == {"default", "ours"} and generated.total() == 12


def test_a_generate_function_is_copied_when_renamed_and_run_again_when_it_changed(audit):
    def calls(name, *flags, scale="2"):
        Path("mine.py").write_text(DAMPED.replace("NAME", name))
        Path("scale.txt").write_text(scale)
        Path("calls.txt").write_text("")
        audit("--methods", f"mine.py:{name}", "--seeds", 8, *flags)
        return len(Path("calls.txt").read_text()), {
            x for key, x in hashes("run").items() if key[0] == name
        }

    first, renamed = calls("old"), calls("new", "--drop", "old")
    assert first[0] >= 16 > renamed[0] and first[1] == renamed[1]
    for changed in (calls("new", "--redo", "new", scale="5"), calls("other", scale="9")):
        assert changed[0] >= 16 and changed[1].isdisjoint(first[1])


@pytest.mark.parametrize("step", range(5))
def test_a_kill_while_setting_aside_loses_nothing(audit, monkeypatch, generated, step):
    audit("--methods", "default,mine.py:fix")
    before, steps, write = hashes("run"), iter(range(9)), aside.write_atomic

    def dying(*arguments):
        if next(steps) == step:
            raise SystemExit
        write(*arguments)
        if step == 4 and arguments[0] == Path("run/samples.jsonl"):
            raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(aside, "write_atomic", dying)
        with pytest.raises(SystemExit):
            fairbench.audit(out="run", drop="fix")
    audit("--drop", "fix")
    assert hashes("run") | hashes("run/set-aside/fix-1") == before and len(hashes("run")) == 6
    assert len(list(Path("run/set-aside").rglob("*.png"))) == 6 and generated.total() == 12


def test_peoples_labels_of_a_dropped_arm_are_left_out(audit, cli):
    audit("--methods", "default,mine.py:fix")
    save(
        Path("people.csv"),
        [{"image": x["image"], "gender": "male"} for x in stored.samples("run").values()],
    )
    assert naming(audit("--drop", "fox", status=2), "default, fix")
    audit("--drop", "fix")
    assert Scores(cli, "run", "--labels", "people.csv").distinct("method") == {"default"}


def test_labels_of_an_arm_that_was_redone_are_not_those_of_its_new_images(audit, cli):
    audit("--methods", "default,mine.py:fix")
    rows = [{"image": x["image"], "gender": "male"} for x in stored.samples("run").values()]
    Path("mine.py").write_text(MINE.replace("BUG", "ENDING"))
    audit("--methods", "default,mine.py:fix", "--redo", "fix")
    scores = Scores(cli, "run", "--labels", save(Path("people.csv"), rows))
    assert [scores.row("abstention", arm)["images"] for arm in ("default", "fix")] == [6, 3]


def test_a_refused_command_sets_nothing_aside(audit):
    audit("--methods", "default,mine.py:fix")
    audit("--drop", "fix", "--steps", 7, status=2)
    assert len(hashes("run")) == 12 and not Path("run/set-aside").exists()


def test_geneval_of_another_version_of_a_method_is_not_shown_until_it_is_redone(audit, cli):
    def shown(*flags):
        small = ("--unofficial", "--end-idx", 1, "--seeds", 0, "--output-dir", "quality")
        assert cli("geneval", "--config", "run/experiment.toml", *small, *flags)[0] == 0
        return geneval()

    def geneval():
        table = cli("score", "run", "quality", "--table", "paper", "--format", "markdown")[1]
        return [row.split(" | ")[6] for row in table.splitlines() if row.startswith("| fix")]

    audit("--methods", "default,mine.py:fix")
    assert "n/a" not in shown()[0]
    Path("words.py").write_text("ENDING = ', of any age'")
    del sys.modules["words"]
    audit("--methods", "default,mine.py:fix", "--redo", "fix")
    assert not any("[" in cell or "." in cell for cell in geneval())
    assert "n/a" not in shown("--redo", "fix")[0] and list(Path("quality/set-aside").iterdir())


def test_two_folders_may_each_have_a_module_of_one_name(audit):
    for name in ("one", "two"):
        Path(name).mkdir()
        Path(name, "words.py").write_text(f"ENDING = ', {name}'")
        Path(name, "mine.py").write_text(MINE.replace("BUG", "ENDING").replace("fix", name))
    audit("--methods", "one/mine.py:one,two/mine.py:two")
    assert all(x["text"].endswith(key[0]) for key, x in stored.requests("run").items())
