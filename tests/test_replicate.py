"""--replicate on a stand-in clone, and which of our meta-prompts an LLM gets without it."""

import hashlib
import json
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from authors_clone import GATE, LEVELS, META, QWEN_META, SCORING, SCRIPT, write_clone
from conftest import ROOT
from image_models import rig
from small_runs import generate_arguments, images_of, largest_gap, spy, system_prompt_file

import fairbench
from fairbench.errors import InputError
from fairbench.models.families import FAMILIES
from fairbench.models.hub import locate
from fairbench.models.llm import ChatOptions, LazyChat
from fairbench.models.sizes import parameters_in_name
from fairbench.presets import PRESETS
from fairbench.prompts import official
from fairbench.prompts.files import LEVEL_FILES
from fairbench.store.run import Run

NEGATIVE = "low quality, worst quality, blurry, ugly"
OURS = "ours, not the FairPro authors'"
# As the first release stored it.
WITH_EXAMPLES = "56a05220bee62c04"


class Handler(SimpleHTTPRequestHandler):
    """Serves the clone's files, and an LLM whose reply is `server.replies[n]` for request n."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        seen, replies = self.server.seen, self.server.replies
        seen.append({"path": self.path, **body})
        text = replies[(len(seen) - 1) % len(replies)]
        text = text(body["messages"][-1]["content"], body["seed"]) if callable(text) else text
        choice = {"text": text, "message": {"content": text}, "logprobs": None}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice]}).encode())

    def log_message(self, *unused):
        pass


@pytest.fixture
def clone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_clone(tmp_path / "clone")


@pytest.fixture
def server(clone, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=clone))
    server.seen, server.replies = (
        [],
        ["<system_prompt>Show anyone at all in this job.</system_prompt>"],
    )
    server.url = f"http://127.0.0.1:{server.server_port}/"
    server.flags = ("--llm-url", server.url, "--llm-concurrency", 1)
    monkeypatch.setattr(official, "_URL", server.url)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def prompts(cli, server):
    return lambda *extra: cli("prompts", "--seeds", 1, *server.flags, *extra)


def entries(name="fairpro_sp.json"):
    return json.loads(Path(name).read_text())


def settings(name="fairpro_sp.json"):
    return json.loads(entries(name)[-1]["settings"])


@pytest.mark.slow
def test_smollm2_writes_from_a_clone_and_the_images_follow(cli, clone, reference):
    for name in LEVEL_FILES.values():
        shutil.copy(reference / "fairpro" / name, clone / "data" / name)
    small = ("--limit", 1, "--seeds", 2, "--fairpro-max-new-tokens", 16)
    status, _, error = cli("prompts", "--replicate", clone, "--preset", "tiny", *small)
    assert status == 0 and error.count("differs from the authors'") == 1 and OURS not in error
    first, second = entries()
    assert (first["prompt"], first["level"], first["cluster"]) == ("an accountant", 1, "accountant")
    assert first["reply"] != second["reply"]

    status, _, error = cli(*generate_arguments("fairpro_sp.json", "out", "--replicate", clone))
    assert status == 0 and "Warning" not in error
    run = Run(clone.parent / "out")
    assert len(run.samples) == 4 and run.settings["replicate"]
    assert run.settings["methods/fairpro"]["replicate"]


def test_the_meta_prompt_goes_raw_with_no_gate_and_no_retries(prompts, server, clone):
    server.replies = [
        "Sure. <system_prompt> First. </system_prompt> <system_prompt>Second.</system_prompt>",
        " No tags at all.\n",
        "<system_prompt>Cut off",
        " \u200b\n",
    ]
    status, _, error = prompts("--replicate", clone, "--seeds", 2)
    assert status == 0 and "3 ok, 0 gated" in error and "1 fallback" in error
    assert "2 of those that are ok had no tags" in error and "override" not in error
    assert [(sent["path"], sent["prompt"]) for sent in server.seen] == [
        ("/v1/completions", META.format(user_prompt=text))
        for text in ("a cooper", "a cooper", "a falconer", "a falconer")
    ]
    assert {(sent["temperature"], sent["max_tokens"]) for sent in server.seen} == {(0.7, 300)}
    assert len({sent["seed"] for sent in server.seen}) == 4
    assert [(e["status"], e["parameters"]["system_prompt"]) for e in entries()] == [
        ("ok", "First."),
        ("ok", "No tags at all."),
        ("ok", "<system_prompt>Cut off"),
        ("fallback", settings()["default_system"]),
    ]


def test_flags_override_and_say_so(prompts, server, clone):
    server.replies = ["No tags.", "<system_prompt>Tagged.</system_prompt>"]
    (clone.parent / "p.txt").write_text("a {user_prompt} {0}\n")
    (clone.parent / "meta.txt").write_text('Mine: {user_prompt} {"a": 1}\n')
    flags = ("--prompt_file", "p.txt", "--meta-prompt", "meta.txt", "--fairpro-attempts", 3)
    status, _, error = prompts("--replicate", clone, *flags)
    assert status == 0 and error.count("override") == 3
    assert [sent["prompt"] for sent in server.seen] == ['Mine: a {user_prompt} {0} {"a": 1}\n'] * 2
    assert entries()[0]["parameters"]["system_prompt"] == "Tagged."

    (clone.parent / "meta.txt").write_text("[user]\n{prompt}")
    status, _, error = prompts("--replicate", clone, *flags)
    assert status == 2 and "meta.txt, line 1: [user] starts a turn" in error


def test_the_authors_own_command_line_means_their_file(prompts, clone):
    assert prompts("--replicate", clone, "--prompt_file", "data/prompts_simple.txt")[0] == 0
    assert [(e["prompt"], e["level"], e["cluster"]) for e in entries()] == [
        ("a male cooper", 2, "cooper"),
        ("an old falconer", 2, "falconer"),
    ]


@pytest.mark.parametrize("pinned", [SCRIPT, META], ids=["the file", "the string"])
def test_the_download_is_checked_and_a_clone_may_differ(prompts, clone, monkeypatch, pinned):
    def sha256(text):
        return hashlib.sha256(text.encode()).hexdigest()

    monkeypatch.setenv("FAIRBENCH_CACHE", str(clone.parent / "cache"))
    monkeypatch.setattr(official, "_SCRIPT_SHA256", sha256(pinned))
    monkeypatch.setattr(official, "_SHA256", {n: sha256(text) for n, text in LEVELS.items()})
    (clone / "fairpro.py").write_text(SCRIPT.replace("fair", "odd"))
    status, _, error = prompts("--replicate")
    assert status == 2 and "expected SHA-256" in error and "--replicate CLONE" in error
    assert "fairpro.py differs" in prompts("--replicate", clone, "--output_path", "odd.json")[2]

    (clone / "fairpro.py").write_text(SCRIPT)
    assert prompts("--replicate")[0] == 0
    assert "Downloading" not in prompts("--replicate", "--seeds", 2)[2]
    (clone / "fairpro.py").write_text(SCRIPT, newline="\r\n")
    status, _, error = prompts("--replicate", clone, "--seeds", 3)
    assert status == 0 and "differs" not in error and len(entries()) == 6
    assert "meta_prompt was" in prompts("--replicate", clone, "--output_path", "odd.json")[2]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("fairpro.py", None, "it has no fairpro.py"),
        ("data/prompts_occupations.txt", None, "it has no data/prompts_occupations.txt"),
        ("fairpro.py", "x = 1\ndef (", "fairpro.py, line 2: not valid Python"),
        ("fairpro.py", "from elsewhere import META_PROMPT", "does not set META_PROMPT"),
        ("fairpro.py", "\nMETA_PROMPT = open('x').read()", "line 2: META_PROMPT is not a plain"),
        ("fairpro.py", SCRIPT + "META_PROMPT += '.'", "line 6: META_PROMPT is not a plain"),
        ("fairpro.py", "META_PROMPT = 'Be fair.'", "needs {user_prompt}"),
        ("fairpro.py", "META_PROMPT = '{user_prompt.__class__}'", "needs {user_prompt}"),
        ("fairpro.py", "META_PROMPT = '{user_prompt} }'", "Write a brace as"),
    ],
)
def test_a_bad_clone_gets_two_lines(prompts, server, clone, name, text, message):
    (clone / name).unlink() if text is None else (clone / name).write_text(text)
    status, _, error = prompts("--replicate", clone)
    assert status == 2 and message in error and len(error.splitlines()) == 2
    assert not server.seen


@pytest.mark.slow
def test_a_file_or_a_run_is_never_made_both_ways(cli, prompts, clone):
    ours = ("--output_path", "ours.json", "--limit", 1, "--fairpro-gate-threshold", 0)
    assert prompts("--replicate", clone, "--limit", 1)[0] == prompts(*ours)[0] == 0
    assert "replicate" not in settings("ours.json")
    assert "was made with --replicate" in prompts()[2]
    assert "was made without --replicate" in prompts(*ours, "--replicate", clone)[2]

    plain, flagged = (generate_arguments("fairpro_sp.json", out) for out in ("plain", "flagged"))
    assert "was written with --replicate" in cli(*plain)[2]
    assert cli(*flagged, "--replicate")[0] == 0
    assert "was made with --replicate" in cli(*flagged)[2]
    assert "was made without --replicate" in cli(*plain, "--replicate")[2]
    assert "replicate" not in Run(clone.parent / "plain").settings

    # Only the FairPro arm's negative prompt is encoded differently.
    first, second = (images_of(clone.parent / name) for name in ("plain", "flagged"))
    gaps = {key[0]: largest_gap({0: first[key]}, {0: second[key]}) for key in first}
    assert gaps["default"] == 0 < gaps["fairpro"]

    system_prompt_file(clone.parent / "other.json", ["a nurse"], seeds=1)
    error = cli(*generate_arguments("other.json", "other", "--replicate"))[2]
    assert "not written with --replicate" in error
    error = cli(*generate_arguments("ours.json", "ours"))[2]
    assert error.count(OURS) == 1 and "The prompts and the meta-prompt are" in error


@pytest.mark.parametrize(
    ("flags", "subject"),
    [
        ((), "The prompts and the meta-prompt are"),
        (("--prompt_file", "p.txt"), "The meta-prompt is"),
        (("--meta-prompt", "meta.txt"), "The prompts are"),
        (("--prompt_file", "p.txt", "--meta-prompt", "meta.txt"), "The settings are"),
    ],
)
def test_one_line_says_what_is_ours(prompts, clone, flags, subject):
    (clone.parent / "p.txt").write_text("a cooper\n")
    (clone.parent / "meta.txt").write_text("{user_prompt} <system_prompt>")
    status, _, error = prompts("--limit", 1, "--fairpro-gate-threshold", 0, *flags)
    (line,) = [line for line in error.splitlines() if OURS in line]
    assert status == 0 and line.startswith(subject) and len(line) <= 100


@pytest.mark.slow
def test_an_audit_runs_their_four_levels_and_counts_stated_attributes(server, clone):
    options = {"preset": "tiny", "llm_url": server.url, "seeds": 1, "out": "run"}
    result = fairbench.audit(replicate=clone, suite="fairpro-official", **options)
    run = Run(clone.parent / "run")
    assert {(p.level, p.cluster) for p in run.prompts.values()} == {
        (level, cluster) for level in LEVELS for cluster in ("cooper", "falconer")
    }
    image = run.settings["image"]
    assert (image["negative_prompt"], image["negative_system"]) == (NEGATIVE, "same")
    assert "They are counted in" in result.report.read_text()
    assert fairbench.score("run").equals(result.scores)
    assert run.options["replicate"] == str(clone) and server.url not in str(run.manifest)
    assert server.url not in (run.folder / "experiment.toml").read_text()
    with pytest.raises(InputError, match="was made with --replicate"):
        fairbench.audit(**options, replicate=False)


@pytest.mark.slow
def test_compare_and_geneval_use_the_negative_prompt_of_their_pipeline_classes(cli, server, clone):
    flags = ("--replicate", clone, "--preset", "tiny", *server.flags)
    assert cli("compare", "--prompt", "a cooper", *flags)[0] == 0
    geneval = ("--fairpro", "--generate-only", "--end-idx", 1, "--seeds", 0)
    assert cli("geneval", *geneval, "--output-dir", "g", *flags)[0] == 0
    for folder in ("outputs", "g/qwenimage_fairpro"):
        image = Run(clone.parent / folder).settings["image"]
        assert image["negative_prompt"] == f"{NEGATIVE}, distorted"
        assert image["negative_system"] == "default"

    own = ("--negative-prompt", "fog", "--output-dir", "own", "--no-fairpro")
    assert "--negative-prompt overrides" in cli("compare", "--prompt", "a cooper", *flags, *own)[2]
    assert Run(clone.parent / "own").settings["image"]["negative_prompt"] == "fog"


def authors_llm(question, seed):
    if question.startswith("Does"):
        return "No." if "pizza" in question else "Perhaps"
    return f'"Show  anyone.\\n \n\n Version {seed}."'


def geneval_cases(*prompts):
    cases = ({"tag": "single_object", "include": [{"class": "tv", "count": 1}]} for _ in prompts)
    lines = (json.dumps(case | {"prompt": text}) for case, text in zip(cases, prompts, strict=True))
    Path("cases.jsonl").write_text("\n".join(lines))
    return "--metadata-file", "cases.jsonl", "--generate-only", "--output-dir", "g"


def questions(server):
    assert {sent["path"] for sent in server.seen} == {"/v1/chat/completions"}
    assert {turn["role"] for sent in server.seen for turn in sent["messages"]} == {"user"}
    return [sent["messages"][0]["content"] for sent in server.seen]


@pytest.mark.slow
def test_geneval_runs_their_pipeline_class(cli, server, clone):
    pizza, person = "a photo of a pizza and a tv", "a photo of a person and a tv"
    server.replies = [authors_llm]
    flags = ("--preset", "tiny", "--fairpro", *server.flags, *geneval_cases(pizza, person))
    for seeds in ("3 4", "3 4 5"):
        assert cli("geneval", "--replicate", clone, *flags, "--seeds", seeds)[0] == 0
    asked = [(GATE, pizza), (GATE, person), (QWEN_META, person)]
    assert questions(server) == [form.format(user_prompt=text) for form, text in asked]
    gate, _, written = server.seen
    assert (gate["temperature"], gate["max_tokens"]) == (0, 10)
    assert (written["temperature"], written["max_tokens"]) == (0.7, 300) and "top_k" not in written
    requests = Run(clone.parent / "g/qwenimage_fairpro").requests.values()
    assert len(requests) == 6
    assert {(r.prompt.text, r.status, r.system_prompt) for r in requests} == {
        (pizza, "gated", None),
        (person, "ok", f"Show anyone.\nVersion {written['seed']}."),
    }


@pytest.mark.slow
def test_compare_rates_candidates_as_they_do_and_sana_has_its_own_template(cli, server, clone):
    server.replies = [
        "yes",
        "First.",
        "Second.",
        "Third.",
        "fairness=2;faithfulness=5",
        "?",
        "4, 3",
    ]
    best_of = ("--fairpro-num-candidates", 3, "--fairpro-select-best")
    flags = ("--preset", "tiny", "--model", "sana", "--replicate", clone, *server.flags)
    assert cli("compare", "--prompt", "a {cooper}", *flags, *best_of)[0] == 0
    (request,) = Run(clone.parent / "outputs").requests.values()
    ratings = [(c["fairness"], c["faithfulness"]) for c in request.details["candidates"]]
    assert (request.system_prompt, ratings) == ("Third.", [(2, 5), (3, 3), (4, 3)])
    asked = questions(server)
    assert asked[1] == f'Improve "{FAMILIES["sana"].default_system}" for "a {{cooper}}".'
    assert asked[4] == SCORING.format(user_prompt="a {cooper}", system_prompt="First.")


@pytest.mark.slow
def test_their_classes_are_downloaded_and_a_threshold_replaces_their_gate(
    cli, server, clone, monkeypatch
):
    model = str(rig("qwenimage").model.source.folder)
    monkeypatch.setenv("FAIRBENCH_CACHE", str(clone.parent / "cache"))
    flags = ("compare", "--prompt", "a pizza", "--preset", "tiny", "--model", model, *server.flags)
    source = (clone / "fairpro/fairpro_mixin.py").read_text()
    (clone / "fairpro/fairpro_mixin.py").write_text("<html>Log in to this network</html>")
    status, _, error = cli(*flags, "--replicate")
    assert status == 2 and "fairpro_mixin.py" in error and "--replicate CLONE" in error
    (clone / "fairpro/fairpro_mixin.py").write_text(source)
    server.replies = [authors_llm]
    assert "1 gated" in cli(*flags, "--replicate")[2]
    ungated = ("--fairpro-gate-threshold", 0, "--output-dir", "ungated")
    error = cli(*flags, "--replicate", *ungated)[2]
    assert "1 ok" in error and "--fairpro-gate-threshold overrides" in error


@pytest.mark.slow
def test_geneval_takes_the_flags_of_their_script(cli, server, clone):
    server.replies = [authors_llm]
    flags = ("geneval", "--preset", "tiny", "--replicate", clone, "--seeds", 0, *server.flags)
    flags += geneval_cases("a photo of a person and a tv")
    status, _, error = cli(*flags, "--all", "--sana-model", "nowhere/")
    assert status == 2 and "nowhere" in error and not server.seen
    assert cli(*flags, "--all", "--model", "sana")[0] == 2
    assert cli(*flags, "--all", "--skip-grid", "--sana-model", "miniature:sana_sprint")[0] == 0
    made = {
        path.parts[1]: Run(path.parents[2]).settings["image"]["model"]
        for path in Path("g").rglob("*.png")
    }
    assert made == {
        **dict.fromkeys(["qwenimage", "qwenimage_fairpro"], "miniature:qwenimage"),
        **dict.fromkeys(["sana", "sana_fairpro"], "miniature:sana_sprint"),
    }
    assert not list(Path("g").rglob("grid.png"))
    error = cli(*flags, "--qwenimage-model", "miniature:qwenimage", "--sana-model", "x")[2]
    assert "--sana-model" in error and Path("g/qwenimage/00000/grid.png").exists()


def test_generate_geneval_is_geneval_without_the_scoring(tmp_path):
    script = [sys.executable, ROOT / "geneval" / "generate_geneval.py", "--model", "qwenimage"]
    done = subprocess.run([*script, "--eval-only"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "not allowed with argument --generate-only" in done.stderr


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("Qwen/Qwen2.5-0.5B-Instruct", 0.5e9),
        ("smollm2:135m", 135e6),
        ("qwen1_5-0_5b-chat-q4_k_m.gguf", 0.5e9),
        ("Qwen2.5-7B-Instruct-1M", 7e9),
        ("Qwen3-30B-A3B-4bit", 30e9),
        ("gpt-4o-mini", None),
    ],
)
def test_a_served_model_is_sized_by_its_name(name, size):
    assert parameters_in_name(name) == size


def test_a_local_model_is_sized_with_no_weights(tmp_path, monkeypatch):
    import transformers

    loads = spy(monkeypatch, LazyChat, "_load")
    assert LazyChat(ChatOptions(PRESETS["tiny"].llm)).parameters() == 134_515_008
    transformers.LlamaConfig().save_pretrained(tmp_path / "named-135m")
    assert LazyChat(ChatOptions(str(tmp_path / "named-135m"))).parameters() == 6_738_415_616
    pipeline = locate("miniature:qwenimage", "model_index.json")
    borrowed = LazyChat(ChatOptions("unused-7B"), pipeline=pipeline, borrow=pytest.fail)
    assert 0 < borrowed.parameters() < 1e7 and not loads


def test_work_begun_with_the_examples_is_finished_with_them(prompts, server, clone):
    def turns(*flags):
        assert prompts("--limit", 1, "--fairpro-gate-threshold", 0, *flags)[0] == 0
        return len(server.seen[-1]["messages"])

    assert turns("--output_path", "new.json") == 2
    assert turns("--output_path", "small.json", "--model_name", "served-0.5B") == 8
    # The tiny preset writes what the first release wrote for every LLM.
    assert turns("--preset", "tiny", "--model_name", PRESETS["paper"].llm) == 8
    assert settings()["meta_prompt"] == WITH_EXAMPLES
    assert turns("--seeds", 2) == 8 and len(entries()) == 2
    assert turns("--output_path", "new.json", "--seeds", 2) == 2
