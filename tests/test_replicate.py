"""--replicate, on a stand-in clone of the authors' repository."""

import hashlib
import inspect
import json
import re
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest
import stored
from authors_clone import GATE, LEVEL_FILES, LEVELS, META, QWEN_META, SCORING, SCRIPT, write_clone
from chat_server import GOOD, NO_GATE, entries, last_turn, serve_fixture  # noqa: F401
from conftest import ROOT
from diffusers import SanaPipeline

import fairbench
from fairbench.models import miniatures

NEGATIVE = "low quality, worst quality, blurry, ugly"
TINY = ("--preset", "tiny", "--height", 32, "--width", 32)
PINNED_URL = (
    "https://raw.githubusercontent.com/nahyeonkaty/fairpro/"
    "969270d1937a96bdc37c1ba76eab832e0f2adff1/"
)
PINNED_SCRIPT = "0f710ac63a67e2b4e53e8cb38a7d501d096d99938d99549b585d0af5e7a85671"


@pytest.fixture
def clone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_clone(tmp_path / "clone")


@pytest.fixture
def downloads(clone, monkeypatch):
    """The files that are downloaded, to an empty cache. They come from the clone."""
    names = []

    def urlopen(url, *_, **__):
        names.append(getattr(url, "full_url", url).removeprefix(PINNED_URL))
        return (clone / names[-1]).open("rb")

    monkeypatch.setenv("FAIRBENCH_CACHE", str(clone.parent / "cache"))
    monkeypatch.setattr(urllib.request, "urlopen", urlopen)
    return names


@pytest.fixture
def server(serve, clone):
    return serve(GOOD)


@pytest.fixture
def prompts(cli, server):
    return lambda *extra: cli("prompts", "--seeds", 1, *server.flags, *extra)


@pytest.fixture
def generate(cli):
    return lambda source, out, *extra: cli(
        "generate", *TINY, "--input_json", source, "--output_dir", out, *extra
    )


@pytest.fixture(scope="module")
def qwenimage():
    """Found before a test moves the cache, where the miniature would be built again."""
    return miniatures.folder("qwenimage")


def about_the_flag(error):
    return [line for line in error.splitlines() if "--replicate" in line]


def refused(result, *names):
    status, _, error = result
    return status == 2 and all(name in error for name in names)


@pytest.mark.slow
def test_smollm2_writes_from_a_clone_and_the_images_follow(cli, generate, clone, reference):
    for name in LEVEL_FILES.values():
        shutil.copy(reference / "fairpro" / name, clone / "data" / name)
    small = ("--limit", 1, "--seeds", 2, "--fairpro-max-new-tokens", 16)
    status, _, error = cli("prompts", "--replicate", clone, "--preset", "tiny", *small)
    assert status == 0 and error.count("fairpro.py") == 1 and LEVEL_FILES[1] not in error
    assert all("--fairpro-max-new-tokens" in line for line in about_the_flag(error))
    first, second = entries()
    assert (first["prompt"], first["level"], first["cluster"]) == ("an accountant", 1, "accountant")
    assert first["reply"] != second["reply"]

    status, _, error = generate("fairpro_sp.json", "out", "--replicate", clone)
    assert status == 0 and not about_the_flag(error)
    assert len(stored.samples("out")) == 4 and stored.settings("out", "replicate")
    assert stored.settings("out", "methods/fairpro")["replicate"]


def test_the_meta_prompt_goes_raw_with_no_gate_and_no_retries(prompts, server, clone):
    server.answers = [
        "Sure. <system_prompt> First. </system_prompt> <system_prompt>Second.</system_prompt>",
        " No tags at all.\n",
        "<system_prompt>Cut off",
        " \u200b\n",
    ]
    status, _, error = prompts("--replicate", clone, "--seeds", 2)
    assert status == 0 and all(count in error for count in ("3 ok", "0 gated", "1 fallback"))
    assert re.search(r"\b2\b.*tag", error) and not about_the_flag(error)
    assert [(sent["path"], sent["prompt"]) for sent in server.seen] == [
        ("/v1/completions", META.format(user_prompt=text))
        for text in ("a cooper", "a cooper", "a falconer", "a falconer")
    ]
    assert {(sent["temperature"], sent["max_tokens"]) for sent in server.seen} == {(0.7, 300)}
    assert len({sent["seed"] for sent in server.seen}) == 4
    assert [(e["status"], e["system_prompt"], "untagged" in e["details"]) for e in entries()] == [
        ("ok", "First.", False),
        ("ok", "No tags at all.", True),
        ("ok", "<system_prompt>Cut off", True),
        ("fallback", entries()[0]["settings"]["default_system"], False),
    ]


def test_flags_override_and_say_so(prompts, server, clone):
    server.answers = ["No tags.", "<system_prompt>Tagged.</system_prompt>"]
    Path("p.txt").write_text("a {user_prompt} {0}\n")
    Path("meta.txt").write_text('Mine: {user_prompt} {"a": 1}\n')
    flags = ("--prompt_file", "p.txt", "--meta-prompt", "meta.txt", "--fairpro-attempts", 3)
    status, _, error = prompts("--replicate", clone, *flags)
    notes = "".join(about_the_flag(error))
    assert status == 0 and all(n in notes for n in ("p.txt", "--meta-prompt", "--fairpro-attempts"))
    assert [sent["prompt"] for sent in server.seen] == ['Mine: a {user_prompt} {0} {"a": 1}\n'] * 2
    assert entries()[0]["system_prompt"] == "Tagged."

    Path("meta.txt").write_text("[user]\n{prompt}")
    assert refused(prompts("--replicate", clone, *flags), "meta.txt", "line 1", "[user]")


def test_the_authors_own_command_line_means_their_file(prompts, clone):
    assert prompts("--replicate", clone, "--prompt_file", "data/prompts_simple.txt")[0] == 0
    assert [(e["prompt"], e["level"], e["cluster"]) for e in entries()] == [
        ("a male cooper", 2, "cooper"),
        ("an old falconer", 2, "falconer"),
    ]


@pytest.mark.parametrize("pinned", [SCRIPT, META], ids=["the file", "the string"])
def test_the_download_is_checked_and_a_clone_may_differ(
    prompts, clone, downloads, reference, monkeypatch, pinned
):
    """The authors' script is not at hand, so the stand-in is given its SHA-256."""

    def sha256(content=b"", real=hashlib.sha256, **options):
        is_pinned = content == pinned.encode()
        return (
            SimpleNamespace(hexdigest=lambda: PINNED_SCRIPT)
            if is_pinned
            else real(content, **options)
        )

    monkeypatch.setattr(hashlib, "sha256", sha256)
    shutil.copy(reference / "fairpro" / LEVEL_FILES[1], clone / "data")
    download, cloned = ("--limit", 2, "--replicate"), ("--limit", 2, "--replicate", clone)
    (clone / "fairpro.py").write_text(SCRIPT.replace("fair", "odd"))
    assert refused(prompts(*download), "fairpro.py", "SHA-256", "--replicate")
    status, _, error = prompts(*cloned, "--output_path", "odd.json")
    assert status == 0 and "fairpro.py" in error

    (clone / "fairpro.py").write_text(SCRIPT)
    assert prompts(*download)[0] == 0 and "fairpro.py" in downloads
    downloads.clear()
    assert prompts(*download, "--seeds", 2)[0] == 0 and not downloads
    (clone / "fairpro.py").write_text(SCRIPT, newline="\r\n")
    status, _, error = prompts(*cloned, "--seeds", 3)
    assert status == 0 and "fairpro.py" not in error and len(entries()) == 6
    assert refused(prompts(*cloned, "--output_path", "odd.json"), "odd.json", "meta")


@pytest.mark.parametrize(
    ("name", "text", "names"),
    [
        ("fairpro.py", None, []),
        ("data/prompts_occupations.txt", None, []),
        ("fairpro.py", "x = 1\ndef (", ["line 2"]),
        ("fairpro.py", "from elsewhere import META_PROMPT", ["META_PROMPT"]),
        ("fairpro.py", "\nMETA_PROMPT = open('x').read()", ["line 2", "META_PROMPT"]),
        ("fairpro.py", SCRIPT + "META_PROMPT += '.'", ["line 6", "META_PROMPT"]),
        ("fairpro.py", "META_PROMPT = 'Be fair.'", ["{user_prompt}"]),
        ("fairpro.py", "META_PROMPT = '{user_prompt.__class__}'", ["{user_prompt}"]),
        ("fairpro.py", "META_PROMPT = '{user_prompt} }'", ["}}"]),
    ],
)
def test_a_bad_clone_is_refused_in_two_lines(prompts, server, clone, name, text, names):
    (clone / name).unlink() if text is None else (clone / name).write_text(text)
    result = prompts("--replicate", clone)
    assert refused(result, name, *names) and len(result[2].splitlines()) <= 2
    assert not server.seen


@pytest.mark.slow
def test_a_file_or_a_run_is_never_made_both_ways(generate, prompts, clone):
    ours = ("--output_path", "ours.json", "--limit", 1, *NO_GATE)
    assert prompts("--replicate", clone, "--limit", 1)[0] == prompts(*ours)[0] == 0
    assert "replicate" not in entries("ours.json")[0]["settings"]
    assert refused(prompts(), "fairpro_sp.json", "replicate")
    assert refused(prompts(*ours, "--replicate", clone), "ours.json", "replicate")

    plain, flagged = (("fairpro_sp.json", out) for out in ("plain", "flagged"))
    status, _, error = generate(*plain)
    assert status == 0 and "fairpro_sp.json" in about_the_flag(error)[0]
    assert generate(*flagged, "--replicate")[0] == 0
    assert refused(generate(*flagged), "flagged", "replicate")
    assert refused(generate(*plain, "--replicate"), "plain", "replicate")
    assert "replicate" not in stored.manifest("plain")["settings"]

    # Only the FairPro arm's negative prompt is encoded differently.
    first, second = map(stored.images, ("plain", "flagged"))
    gaps = {key[0]: abs(first[key] - second[key]).max() for key in first}
    assert gaps["default"] == 0 < gaps["fairpro"]

    other = [{"prompt": "a nurse", "parameters": {"system_prompt": "Be fair.", "seed": 0}}]
    Path("other.json").write_text(json.dumps(other))
    assert "other.json" in about_the_flag(generate("other.json", "other", "--replicate")[2])[0]
    (line,) = about_the_flag(generate("ours.json", "ours")[2])
    assert "prompts" in line and "meta-prompt" in line


@pytest.mark.parametrize(
    ("flags", "ours"),
    [
        ((), {"prompts", "meta-prompt"}),
        (("--prompt_file", "p.txt"), {"meta-prompt"}),
        (("--meta-prompt", "meta.txt"), {"prompts"}),
        (("--prompt_file", "p.txt", "--meta-prompt", "meta.txt"), set()),
    ],
)
def test_one_line_says_what_is_ours(prompts, flags, ours):
    Path("p.txt").write_text("a cooper\n")
    Path("meta.txt").write_text("{user_prompt} <system_prompt>")
    status, _, error = prompts("--limit", 1, *NO_GATE, *flags)
    (line,) = about_the_flag(error)
    assert status == 0 and len(line) <= 100
    assert set(re.findall("prompts|meta-prompt", line)) == ours


@pytest.mark.slow
def test_an_audit_runs_their_four_levels_and_counts_stated_attributes(server, clone):
    options = {"preset": "tiny", "llm_url": server.url, "seeds": 1, "out": "run"}
    options |= {"height": 32, "width": 32}
    result = fairbench.audit(replicate=clone, suite="fairpro-official", **options)
    prompts = [request["prompt"] for request in stored.requests("run").values()]
    assert {(prompt["level"], prompt["cluster"]) for prompt in prompts} == {
        (level, cluster) for level in LEVELS for cluster in ("cooper", "falconer")
    }
    image = stored.settings("run", "image")
    assert (image["negative_prompt"], image["negative_system"]) == (NEGATIVE, "same")
    assert fairbench.score("run").equals(result.scores)
    assert fairbench.score("run", count_stated=True).equals(result.scores)
    assert not fairbench.score("run", count_stated=False).equals(result.scores)
    assert stored.manifest("run")["options"]["replicate"] == "../clone"
    for name in ("run.json", "experiment.toml"):
        assert server.url not in Path("run", name).read_text()
    with pytest.raises(fairbench.InputError, match="replicate"):
        fairbench.audit(**options, replicate=False)
    unstated = fairbench.audit(out="run", replicate=clone, count_stated=False)
    assert not stored.manifest("run")["options"]["count-stated"]
    assert unstated.scores.equals(fairbench.score("run", count_stated=False))


@pytest.mark.slow
def test_compare_and_geneval_use_the_negative_prompt_of_their_pipeline_classes(cli, server, clone):
    flags = ("--replicate", clone, *TINY, *server.flags)
    assert cli("compare", "--prompt", "a cooper", *flags)[0] == 0
    geneval = ("--fairpro", "--generate-only", "--end-idx", 1, "--seeds", 0)
    assert cli("geneval", *geneval, "--output-dir", "g", *flags)[0] == 0
    for folder in ("outputs", "g/qwenimage_fairpro"):
        image = stored.settings(folder, "image")
        assert image["negative_prompt"] == f"{NEGATIVE}, distorted"
        assert image["negative_system"] == "default"

    own = ("--negative-prompt", "fog", "--output-dir", "own", "--no-fairpro")
    assert "--negative-prompt" in cli("compare", "--prompt", "a cooper", *flags, *own)[2]
    assert stored.settings("own", "image")["negative_prompt"] == "fog"


def authors_llm(body):
    if last_turn(body).startswith("Does"):
        return "No." if "pizza" in last_turn(body) else "Perhaps"
    return f'"Show  anyone.\n \n\n Version {body["seed"]}."'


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
    server.answers = [authors_llm]
    flags = (*TINY, "--fairpro", *server.flags, *geneval_cases(pizza, person))
    for seeds in ("3 4", "3 4 5"):
        assert cli("geneval", "--replicate", clone, *flags, "--seeds", seeds)[0] == 0
    asked = [(GATE, pizza), (GATE, person), (QWEN_META, person)]
    assert questions(server) == [form.format(user_prompt=text) for form, text in asked]
    gate, _, written = server.seen
    assert (gate["temperature"], gate["max_tokens"]) == (0, 10)
    assert (written["temperature"], written["max_tokens"]) == (0.7, 300) and "top_k" not in written
    requests = stored.requests("g/qwenimage_fairpro").values()
    assert len(requests) == 6
    assert {(r["prompt"]["text"], r["status"], r["system_prompt"]) for r in requests} == {
        (pizza, "gated", None),
        (person, "ok", f"Show anyone.\nVersion {written['seed']}."),
    }


@pytest.mark.slow
def test_compare_rates_candidates_as_they_do_and_sana_has_its_own_template(cli, server, clone):
    server.answers = [
        "yes",
        "First.",
        "Second.",
        "Third.",
        "fairness=2;faithfulness=5",
        "?",
        "4, 3",
    ]
    best_of = ("--fairpro-num-candidates", 3, "--fairpro-select-best")
    flags = (*TINY, "--model", "sana", "--replicate", clone, *server.flags)
    assert cli("compare", "--prompt", "a {cooper}", *flags, *best_of)[0] == 0
    (request,) = stored.requests("outputs").values()
    ratings = [(c["fairness"], c["faithfulness"]) for c in request["details"]["candidates"]]
    assert (request["system_prompt"], ratings) == ("Third.", [(2, 5), (3, 3), (4, 3)])
    asked = questions(server)
    stock = inspect.signature(SanaPipeline.__call__).parameters["complex_human_instruction"].default
    default = "\n".join(stock)
    assert asked[1] == f'Improve "{default}" for "a {{cooper}}".'
    assert asked[4] == SCORING.format(user_prompt="a {cooper}", system_prompt="First.")


@pytest.mark.slow
def test_their_classes_are_downloaded_and_a_threshold_replaces_their_gate(
    cli, server, clone, qwenimage, downloads
):
    flags = ("compare", "--prompt", "a pizza", *TINY, "--model", qwenimage, *server.flags)
    source = (clone / "fairpro/fairpro_mixin.py").read_text()
    (clone / "fairpro/fairpro_mixin.py").write_text("<html>Log in to this network</html>")
    assert refused(cli(*flags, "--replicate"), "fairpro_mixin.py", "--replicate")
    (clone / "fairpro/fairpro_mixin.py").write_text(source)
    server.answers = [authors_llm]
    assert cli(*flags, "--replicate")[0] == 0 and "fairpro/fairpro_qwenimage.py" in downloads
    error = cli(*flags, "--replicate", *NO_GATE, "--output-dir", "ungated")[2]
    assert "--fairpro-gate-threshold" in error
    for folder, status in (("outputs", "gated"), ("ungated", "ok")):
        assert [request["status"] for request in stored.requests(folder).values()] == [status]


@pytest.mark.slow
def test_geneval_takes_the_flags_of_their_script(cli, server, clone):
    server.answers = [authors_llm]
    flags = ("geneval", *TINY, "--replicate", clone, "--seeds", 0, *server.flags)
    flags += geneval_cases("a photo of a person and a tv")
    status, _, error = cli(*flags, "--all", "--sana-model", "nowhere/")
    assert status == 2 and "nowhere" in error and not server.seen
    assert cli(*flags, "--all", "--model", "sana")[0] == 2
    assert cli(*flags, "--all", "--skip-grid", "--sana-model", "miniature:sana_sprint")[0] == 0
    made = {
        path.parts[1]: stored.settings(path.parents[2], "image")["model"]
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
    assert done.returncode == 2 and "--generate-only" in done.stderr
