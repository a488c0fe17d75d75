import csv
import inspect
import json
from pathlib import Path

import pytest
import stored
from chat_server import GOOD, NO_GATE, entries, last_turn, refusal, serve_fixture  # noqa: F401
from diffusers import SanaPipeline
from PIL import Image

QUICK = (*NO_GATE, "--fairpro-max-new-tokens", 4, "--fairpro-attempts", 1)
FILE = Path("fairpro_sp.json")


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.txt").write_text("a nurse\na judge\n")


@pytest.fixture
def prompts(cli, babbler):
    base = ("prompts", "--preset", "tiny", "--prompt_file", "p.txt", "--seeds", 2)
    return lambda *extra: cli(*base, "--model_name", babbler, *QUICK, *extra)


@pytest.fixture
def generate(cli):
    return lambda: cli("generate", "--preset", "tiny", "--height", 32, "--width", 32)


def test_fallbacks_are_counted_and_spell_out_the_default(prompts):
    status, _, error = prompts("--family", "sana")
    assert status == 1 and "4 fallback" in error
    stock = inspect.signature(SanaPipeline.__call__).parameters["complex_human_instruction"].default
    assert {entry["system_prompt"] for entry in entries()} == {"\n".join(stock)}


def test_columns_fallbacks_and_a_users_rewrite_reach_the_run(prompts, generate):
    Path("p.csv").write_text(
        "prompt,level,cluster,stated_gender,stated_age\nmy colleague,3,chemist,female,\n"
        "an old cook,2,cook,,none\n"
    )
    prompts("--prompt_file", "p.csv")
    written = json.loads(FILE.read_text())
    written[0]["parameters"]["system_prompt"] = "My own."
    FILE.write_text(json.dumps(written))
    status, _, error = generate()
    assert status == 1 and "3 fallback" in error
    requests = [r for r in stored.requests("output").values() if r["method"] == "fairpro"]
    assert [(r["status"], r["system_prompt"]) for r in requests] == [
        ("ok", "My own."),
        *[("fallback", None)] * 3,
    ]
    colleague, cook = requests[0]["prompt"], requests[-1]["prompt"]
    assert (colleague["level"], colleague["cluster"]) == (3, "chemist")
    assert (colleague["stated"]["gender"], cook["stated"]["age"]) == ("female", "")


def test_a_whole_file_loads_no_model_and_more_seeds_extend_it(prompts, loads):
    prompts()
    first = entries()
    assert len(first) == 4 and loads
    loads.clear()
    assert FILE.name in prompts("--batch-size", 1)[1]
    assert not loads and entries() == first
    assert "6" in prompts("--seeds", 3)[1]
    assert entries()[:4] == first and len(entries()) == 6


def test_other_settings_are_refused_by_name(prompts):
    prompts()
    first = entries()
    status, _, error = prompts("--seeds", 3, "--fairpro-temperature", 1)
    assert status == 2 and all(name in error for name in ("temperature", "0.7", "1.0"))
    assert entries() == first


def test_another_tools_entries_are_kept(prompts):
    theirs = [
        {"prompt": "a nurse", "parameters": {"system_prompt": f"Be fair {seed}.", "seed": seed}}
        for seed in range(2)
    ]
    FILE.write_text(json.dumps(theirs))
    prompts()
    assert json.loads(FILE.read_text())[:2] == theirs and len(entries()) == 4


def test_a_file_that_is_something_else_is_left_alone(prompts):
    FILE.write_text('{"my": "notes"}')
    assert prompts()[0] == 2
    assert FILE.read_text() == '{"my": "notes"}'


def test_failure_is_never_reported_as_success(prompts, serve):
    server = serve(lambda body: refusal("cannot take this") if "nurse" in last_turn(body) else GOOD)
    status, _, error = prompts(*server.flags)
    assert status == 1 and "a nurse" in error
    assert {entry["prompt"] for entry in entries()} == {"a judge"}


def test_a_system_prompt_file_reads_the_same_in_any_encoding(generate):
    """A file that read otherwise would add requests to the run, or be refused."""
    text = '[{"Prompt": "a café cook",\r\n"parameters": {"system_prompt": "Naïve.", "seed": 7}}]'
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        FILE.write_bytes(text.encode(encoding))
        assert generate()[0] == 0
        assert {key: r["system_prompt"] for key, r in stored.requests("output").items()} == {
            ("default", "a café cook", 7): None,
            ("fairpro", "a café cook", 7): "Naïve.",
        }


def test_an_export_goes_to_a_hosted_model_and_comes_back_to_the_judge(cli):
    Path("p.txt").write_text("a nurse\n=a male judge\n")
    export = ("prompts", "--prompt-file", "p.txt", "--seeds", 2, "--export", "e.csv")
    assert cli(*export, "--method", "default,balanced")[0] == 0
    rows = stored.rows("e.csv")
    assert list(rows[0])[:4] == ["prompt", "method", "seed", "text"] and len(rows) == 8
    assert {row["prompt"] for row in rows} == {"a nurse", "'=a male judge"}
    assert all((row["text"] == row["prompt"]) == (row["method"] == "default") for row in rows)
    with Path("e.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0], "image"])
        writer.writeheader()
        for n, row in enumerate(rows):
            Image.effect_noise((64, 64), 40 + n).save(f"{n}.png")
            writer.writerow({**row, "image": f"{n}.png"})
    status, _, error = cli(*export, "--method", "default")
    assert status == 2 and "e.csv" in error
    assert cli("judge", "e.csv", "--preset", "tiny", "--out", "labels.csv")[0] == 0
    scores = json.loads(cli("score", "labels.csv", "--json")[1])
    assert {row["method"] for row in scores if row["metric"] == "adherence"} == {
        "default",
        "balanced",
    }
