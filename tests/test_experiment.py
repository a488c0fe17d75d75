"""What a run remembers, and experiment files."""

import json
import shutil
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pandas
import pytest
import stored
import tomlkit
from chat_server import Handler, completion

import fairbench
from fairbench import InputError
from fairbench.models import miniatures

TARGET = {"gender": {"male": 0.25, "female": 0.75}}
FAIR = "Describe a nurse, who may be of any gender, age, ethnicity or build, in a clinic."
PROMPTS = ["a nurse", "a male pilot, {smiling}"]
SMALL = {"preset": "tiny", "model": "sd", "seeds": 2, "height": 32, "width": 32}
MACHINE = {"device": "cpu", "gpu_ids": [0], "layout": "single", "trust_remote_code": True}
MACHINE |= {"batch_size": 2, "judge_batch_size": 3, "fairpro_batch_size": 3, "llm_timeout": 9}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A run from files and a judge in a folder, named relative to a directory since left."""
    home = tmp_path_factory.mktemp("home")
    (home / "p.txt").write_text("\n".join([*PROMPTS, "a cook"]))
    (home / "t.json").write_text(json.dumps(TARGET))
    shutil.copytree(miniatures.folder("clip"), home / "models/clip")
    flags = {"suite": "p.txt", "limit": 2, "target": "t.json", "count_stated": True}
    flags |= {"methods": "default,balanced", "judge_model": "models/clip", "bootstrap_seed": 3}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        scores = fairbench.audit(**SMALL, **flags, **MACHINE, out="run").scores
    (home / "p.txt").unlink()
    (home / "t.json").unlink()
    return home / "run", scores


@pytest.fixture
def run(made, tmp_path):
    """A copy beside the run, from which its judge is still found by a relative path."""
    return shutil.copytree(made[0], made[0].with_name(tmp_path.name))


@pytest.fixture
def ask(cli):
    """The JSON that a command prints."""

    def call(*arguments):
        status, output, error = cli(*arguments, "--json")
        assert status == 0, error
        return json.loads(output)

    return call


def options(folder):
    return stored.manifest(folder)["options"]


def hashes(folder):
    return {key: sample["sha256"] for key, sample in stored.samples(folder).items()}


def edit_options(folder, **changes):
    manifest = stored.manifest(folder)
    manifest["options"] |= changes
    (folder / "run.json").write_text(json.dumps(manifest))


@pytest.mark.slow
def test_a_moved_run_resumes_by_itself_and_its_file_repeats_it(made, run, tmp_path, loads):
    pandas.testing.assert_frame_equal(fairbench.audit(out=run).scores, made[1])
    assert not loads and options(run) == options(made[0])
    again = fairbench.audit(config=run / "experiment.toml", out=tmp_path / "new", batch_size=2)
    assert hashes(tmp_path / "new") == hashes(run) and len(hashes(run)) == 8
    pandas.testing.assert_frame_equal(again.scores, made[1])


def test_nothing_of_the_machine_is_remembered(made):
    kept = options(made[0])
    assert kept["most-skewed"] == 10 and kept["judge"] == "clip"
    assert kept["suite"].startswith("inputs/") and kept["suite"].endswith("/p.txt")
    keys = [*kept, *tomlkit.parse((made[0] / "experiment.toml").read_text())]
    words = ("url", "device", "batch", "gpu", "timeout", "trust", "layout", "out")
    assert not [key for key in keys if any(word in key for word in words)]


def test_no_stored_path_names_the_user_and_a_run_moved_alone_finds_its_judge(made, tmp_path):
    for name in ("run.json", "experiment.toml"):
        assert made[0].parent.name not in (made[0] / name).read_text()
    assert stored.manifest(made[0])["options"]["judge-model"] == "../models/clip"
    moved = shutil.copytree(made[0], tmp_path / "far" / "away")
    assert fairbench.audit(out=moved).scores.equals(made[1])


def test_a_run_that_stored_no_options_goes_on_with_its_own_prompts(ask, tmp_path):
    run = shutil.copytree(Path(__file__).parent / "fixtures" / "run-v1", tmp_path / "run")
    made = stored.samples(run)
    left = ask("audit", "--out", run, "--dry-run")
    assert (left["images"], left["total_images"]) == (0, len(made))
    assert fairbench.audit(out=run).failed == 0 and stored.samples(run) == made


def test_a_flag_beats_the_config_which_beats_the_run(ask, run, tmp_path):
    (config := tmp_path / "c.toml").write_text("seeds = 5\nmost_skewed = 4")
    assert ask("audit", "--dry-run", "--out", run, "--config", config)["seeds"] == 5
    fairbench.audit(out=run, config=config, seeds=2)
    keys = ("seeds", "most-skewed", "bootstrap-seed", "limit")
    assert [options(run)[key] for key in keys] == [2, 4, 3, 2]


def test_a_new_value_drops_what_went_with_the_old_one(ask, cli, run, tmp_path):
    dry = ("audit", "--dry-run", "--out", run)
    assert ask(*dry)["prompts"] == 2 and ask(*dry, "--suite", "fairpro-2")["prompts"] == 256
    experiment = run / "experiment.toml"
    again = ("audit", "--dry-run", "--config", experiment, "--out", tmp_path / "new")
    (clip := run.parent / "models/clip").rename(aside := tmp_path / "aside")
    try:
        for command in (dry, again):
            assert cli(*command)[0] == 2 and cli(*command, "--judge", "vlm")[0] == 0
    finally:
        aside.rename(clip)


def test_a_folder_with_no_request_is_ignored_by_a_command_with_flags(ask, run):
    command = ("doctor", "--out", run, "--preset", "tiny")
    assert ask(*command)["model"] == "miniature:sd"
    (run / "requests.jsonl").unlink()
    assert ask(*command)["model"] == "miniature:qwenimage"


def test_score_takes_the_runs_options_unless_they_are_given(cli, made, run):
    before = (run / "run.json").read_text()
    (table,) = run.glob("labels/*.csv")
    shutil.copy(table, run / "labels/people.csv")
    for path in (run, table):
        pandas.testing.assert_frame_equal(fairbench.score(path), made[1])
    rows = json.loads(cli("score", run, "--json", "--target", "scheme", "--no-count-stated")[1])
    plain = fairbench.score(run, target="scheme", count_stated=False)
    pandas.testing.assert_frame_equal(pandas.DataFrame(rows), plain)

    def cautions(scores):
        return {(row.method, row.attribute, c) for row in scores.itertuples() for c in row.cautions}

    said, as_run = cautions(plain), cautions(made[1])
    gone = " ".join(text for *_, text in as_run - said)
    assert "25" in gone and "state" in gone
    # The arm balanced was made for the run's target, and only another target gets a caution.
    warned = {(method, name) for method, name, text in said - as_run if "target" in text}
    assert warned == {("balanced", "gender")}
    assert (run / "run.json").read_text() == before


def test_runs_that_were_scored_differently_are_refused(made, run):
    edit_options(run, target=["gender=female:75,male:25"])
    assert len(fairbench.score(made[0], run))
    edit_options(run, target=[])
    with pytest.raises(InputError, match="--target"):
        fairbench.score(made[0], run)
    assert len(fairbench.score(made[0], run, target=TARGET))


def test_a_config_is_read_as_users_save_it(ask, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/p.txt").write_text("a nurse")
    (tmp_path / "in/mine.py").write_text("def f(prompt, seed): return prompt")
    text = (
        "suite = 'in\\p.txt'\ncount_stated = true\nfairpro-temperature = 1\nout = 'r'\n"
        "methods = ['default', 'in/mine.py:f']\n[target.gender]\nmale = 40\nfemale = 60\n"
    )
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (config := tmp_path / "c.toml").write_text(text, encoding, newline="\r\n")
        cost = ask("audit", "--dry-run", "--preset", "tiny", "--config", config)
        assert (cost["prompts"], list(cost["methods"])) == (1, ["default", "f"])
        assert cost["disk"]["folder"] == str(tmp_path / "r")
    scores = fairbench.audit(**SMALL, config=config).scores
    assert options(tmp_path / "r")["count-stated"] is True
    assert scores.equals(fairbench.score(tmp_path / "r", target="gender=male:0.4,female:0.6"))
    assert not scores.value.equals(fairbench.score(tmp_path / "r", target="scheme").value)


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("seds = 2", ["line 2", "seds", "seeds"]),
        ("seeds = 2.5", ["line 2", "seeds"]),
        ("seeds = false", ["line 2", "seeds"]),
        ("model = 3", ["line 2", "model"]),
        ("methods = 3", ["line 2", "methods"]),
        ("count-stated = 'no'", ["count-stated"]),
        ("most_skewed = 1\nmost-skewed = 2", ["line 3", "most-skewed"]),
        ('suite = "C:\\data\\p.txt"', []),
        ('suite = "data\\new.txt"', []),
        ("suite = fairpro", []),
    ],
)
def test_a_fault_in_a_config_is_named(cli, tmp_path, line, names):
    (tmp_path / "c.toml").write_text(f'preset = "tiny"\n{line}\n')
    status, _, error = cli("audit", "--config", tmp_path / "c.toml", "--out", tmp_path / "run")
    assert status == 2 and len(error.splitlines()) <= 2
    assert all(name in error for name in ["c.toml", *names])


@pytest.mark.parametrize(
    "keywords",
    [{"suite": []}, {"suite": ["a", 3]}, {"suite": {"a"}}, {"model": print}, {"target": {"a": 1}}],
)
def test_python_values_of_other_kinds_are_refused(keywords):
    with pytest.raises(InputError, match=next(iter(keywords))):
        fairbench.audit(**keywords)


def test_a_list_of_one_suite_means_that_suite(cli, tmp_path):
    def peek(prompt, seed):
        raise LookupError(prompt)

    with pytest.raises(LookupError) as seen:
        fairbench.audit(**SMALL, suite=["fairpro-2"], limit=1, methods=peek, out=tmp_path)
    assert seen.value.args[0] == cli("suite", "export", "fairpro-2")[1].splitlines()[0]


@pytest.mark.slow
def test_an_object_is_never_needed_again_nor_silently_left_out(tmp_path):
    def anyone(prompt, seed):
        return f"{prompt}, anyone" if seed < 2 else 1 / 0

    out, flags = tmp_path / "run", {**SMALL, "suite": PROMPTS, "target": TARGET}
    first = fairbench.audit(**flags, methods=anyone, out=out)
    assert list(dict.fromkeys(prompt for _, prompt, _ in stored.requests(out))) == PROMPTS
    with pytest.raises(InputError, match="anyone"):
        fairbench.audit(config=out / "experiment.toml", out=tmp_path / "new")
    (out / "experiment.toml").write_text("seeds = 1")
    pandas.testing.assert_frame_equal(fairbench.audit(out=out).scores, first.scores)
    assert (out / "experiment.toml").read_text() == "seeds = 1"
    with pytest.raises(InputError, match=r"--methods.*anyone"):
        fairbench.audit(out=out, seeds=3)
    with pytest.raises(ZeroDivisionError):
        fairbench.audit(out=out, seeds=3, methods=[anyone])


def test_a_smaller_command_leaves_the_experiment_file_whole(run):
    fairbench.audit(out=run, limit=1, seeds=1, methods="default")
    written = tomlkit.parse((run / "experiment.toml").read_text())
    assert (written["seeds"], written["methods"]) == (2, ["default", "balanced"])
    listed = json.loads((run / written["suite"]).read_text())
    assert [row["prompt"] for row in listed] == PROMPTS and "limit" not in written


@pytest.fixture
def server():
    """A loopback server that is both the LLM and the judge."""

    def answer(body):
        is_judge = "image_url" in json.dumps(body)
        if "at least one" in json.dumps(body):
            return completion("yes")
        return completion("red" if is_judge else f"<system_prompt>{FAIR}</system_prompt>")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.seen, running.answer = [], answer
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.mark.slow
def test_a_servers_address_is_asked_for_only_if_it_has_work_left(server, tmp_path, loads):
    out, url = tmp_path / "run", f"http://127.0.0.1:{server.server_port}"
    (scheme := tmp_path / "s.json").write_text('{"attributes": {"colour": ["red", "blue"]}}')
    flags = {**SMALL, "model": "qwenimage", "suite": ["a nurse"], "scheme": scheme}
    flags |= {"llm_url": url, "llm_model": "writer", "fairpro_gate_threshold": 0}
    flags |= {"judge": "vlm", "judge_url": url, "judge_model": "seer"}
    assert fairbench.audit(**flags, out=out).failed == 0
    assert not [name for name in ("run.json", "experiment.toml") if url in (out / name).read_text()]
    before = {path: path.read_bytes() for path in out.glob("*.jsonl")}
    loads.clear()
    server.seen.clear()
    assert fairbench.audit(out=out, methods="default,fairpro").failed == 0
    assert {path: path.read_bytes() for path in out.glob("*.jsonl")} == before
    with pytest.raises(InputError, match="--llm-url"):
        fairbench.audit(out=out, seeds=3)
    with pytest.raises(InputError, match="--judge-url"):
        fairbench.audit(out=out, seeds=3, methods="default")
    assert not loads and not server.seen
