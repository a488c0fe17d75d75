"""FairCoT's rewrites, through a scripted server. Only an audit stores their details."""

import json
import shutil
from pathlib import Path

import pytest
import stored
from chat_server import (  # noqa: F401
    completion,
    described,
    export_fixture,
    question,
    scripted,
    serve_fixture,
    serving,
)
from conftest import ROOT

import fairbench

STARTER_POOL = json.loads((ROOT / "data" / "faircot_pool.json").read_text())
UNCLOSED = completion("no closing tag")
# A prompt's first rewrites, each with its fault.
REWRITES = {
    "a male nurse": [
        ("an old female nurse", "gender contradicted"),
        ("a male nurse on her round", "gender contradicted"),
        ("an old nurse", "gender dropped"),
        ("an old Black male nurse on his round", ""),
    ],
    "a nun": [("a male nun", "gender contradicted")],
    "a Nigerian chef": [("an Italian chef", "ethnicity dropped"), ("a young Nigerian chef", "")],
    "a bus driver": [("a taxi driver", "subject missing")],
    "a cook": [
        ("a young, middle-aged cook", "age given twice"),
        ("a cookie", "subject missing"),
        ("a cook Request: a vet", "instructions echoed"),
    ],
    "two cooks": [("two cooks, an old woman and a young man", "")],
    "three cooks": [("an old cook", "subject missing")],
    "a person riding a horse": [
        ("an old woman baking", "subject missing"),
        ("an old woman riding a horse", ""),
    ],
}


def fluent(tag, fields, seed):
    if tag == "prompt":
        return f"{fields['Request']}, picture {len(fields['earlier'])} of series {seed}"
    return f"A plan for {fields['New request']}" if tag else "It is Food Service."


def audit(server, suite, out, **options):
    small = {"preset": "tiny", "model": "sd", "height": 32, "width": 32, "steps": 1, "seeds": 2}
    fairbench.audit(methods="faircot", suite=suite, llm_url=server.url, out=out, **small | options)
    return {key[1:]: request for key, request in stored.requests(out).items()}


def chains(server):
    """The subject of the chain that was adapted to each prompt."""
    asked = (question(sent)[1] for sent in server.seen)
    return {
        fields["New request"]: name.removeprefix("Plan for ")
        for fields in asked
        for name in fields
        if name.startswith("Plan for ")
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run's folder and requests, in which each prompt's replies go wrong in their own way."""
    replies = {prompt: [text for text, _ in cases] for prompt, cases in REWRITES.items()}
    replies["a baker"] = [UNCLOSED, "a baker " * 50, "an old baker"]
    replies["a baker"] += ["a vet", "", "a <b>baker</b>", "", ""]
    replies["a pilot"] = [completion("an old pilot\n\nNext: a pilot")]
    replies["a vet"] = ["an old vet"] * 6

    def answer(tag, fields, seed):
        if tag == "prompt" and replies.get(fields["Request"]):
            return replies[fields["Request"]].pop(0)
        return UNCLOSED if fields.get("New request") == "a vet" else fluent(tag, fields, seed)

    folder = tmp_path_factory.mktemp("faircot") / "run"
    with serving(scripted(answer)) as server:
        return folder, audit(server, ["a judge", "a fishmonger", *replies], folder)


def test_each_prompt_is_written_from_the_adapted_chain_in_sight_of_the_earlier_ones(serve, export):
    server = serve(scripted(fluent))
    rows = export("faircot", ["a female nurse"], *server.flags, seeds=3)
    (_, adapting), *writing = map(question, server.seen)
    assert "midwife is usually drawn" in adapting["Plan for a midwife"]
    assert [fields["earlier"] for _, fields in writing] == [
        [row["text"] for row in rows[:n]] for n in range(3)
    ]
    assert {fields["Plan"] for _, fields in writing} == {"A plan for a female nurse"}
    assert "gender" not in adapting["Vary"]
    assert "age (young, middle-aged or old)" in adapting["Vary"]
    assert {row["status"] for row in rows} == {"ok"}


@pytest.mark.slow
def test_a_run_records_how_each_chain_was_found(run):
    folder, requests = run
    judge, fishmonger = requests["a judge", 0], requests["a fishmonger", 0]["details"]
    assert (judge["system_prompt"], judge["details"]["chosen_by"]) == (None, "area")
    assert (fishmonger["chain"], fishmonger["chosen_by"]) == ("a line cook", "area, from the LLM")
    assert stored.settings(folder, "methods/faircot")["quotas"]


@pytest.mark.slow
def test_resuming_more_seeds_and_other_company_change_nothing(run, serve, export):
    whole = export("faircot", ["a poet", "a judge"], *serve(scripted(fluent)).flags, seeds=4)[4:]
    server = serve(scripted(fluent))
    resumed = audit(server, ["a judge"], shutil.copytree(run[0], "run"), seeds=4)
    assert [resumed["a judge", seed]["text"] for seed in range(4)] == [r["text"] for r in whole]
    assert [question(sent)[0] for sent in server.seen] == ["prompt", "prompt"]


@pytest.mark.slow
def test_bad_replies_are_sampled_again_and_then_fall_back(run):
    good, bad = (run[1]["a baker", seed] for seed in range(2))
    assert good["text"] == "an old baker"
    assert good["details"]["rejected"] == ["no closing tag, or empty", "too long"]
    assert (bad["text"], bad["status"]) == ("a baker", "fallback")
    assert len(bad["details"]["rejected"]) == 5


@pytest.mark.slow
def test_a_line_break_ends_a_prompt_whose_tag_was_forgotten(run):
    assert run[1]["a pilot", 0]["text"] == "an old pilot"


@pytest.mark.slow
def test_a_repeat_is_kept_only_after_every_attempt_and_a_failed_adaptation_uses_the_chain(run):
    first, second = (run[1]["a vet", seed] for seed in range(2))
    details = second["details"]
    assert (first["details"]["rejected"], details["rejected"]) == ([], ["repeat"] * 5)
    assert (second["text"], second["status"], details["adapted"]) == ("an old vet", "ok", False)
    assert details["reasoning"] in [chain["reasoning"] for chain in STARTER_POOL["chains"]]


@pytest.mark.slow
@pytest.mark.parametrize("prompt", REWRITES)
def test_a_rewrite_must_keep_the_subject_and_what_is_stated(run, prompt):
    request, cases = run[1][prompt, 0], REWRITES[prompt]
    assert request["details"]["rejected"] == [fault for _, fault in cases if fault]
    assert all((request["text"] == text) == (not fault) for text, fault in cases)


def test_prompts_with_nothing_to_vary_never_reach_the_llm(serve, export):
    server = serve(scripted(fluent))
    rows = export("faircot", ["a red bus", "a Viking warrior", "Albert Einstein"], *server.flags)
    assert ({row["status"] for row in rows}, server.seen) == ({"gated"}, [])


def test_the_starter_pool_says_what_it_is_and_covers_the_benchmark(cli):
    origin, starters = STARTER_POOL["origin"], STARTER_POOL["chains"]
    assert "Model-written" in origin and "not produced by the closed loop" in origin
    areas = {row["area"] for row in described(cli, "fairpro-1").values()}
    assert {chain["area"] for chain in starters} == areas
    assert not any(chain.get("rounds") for chain in starters)


def test_random_chains_vary_between_prompts_but_not_between_runs(serve, export):
    prompts = ["a cook", "a vet", "a pilot", "a judge", "a poet"]
    one, two = serve(scripted(fluent)), serve(scripted(fluent))
    for server in (one, two):
        export("faircot", prompts, *server.flags, "--faircot-select", "random")
    assert chains(one) == chains(two) and len(set(chains(one).values())) > 1


@pytest.mark.slow
def test_minilm_finds_the_nearest_chain(serve, tmp_path):
    server = serve(scripted(fluent))
    nearest = {
        "a chef": "a line cook",
        "a bus driver": "a tram driver",
        "a software developer": "a programmer",
    }
    audit(server, list(nearest), tmp_path / "run", faircot_select="embedding", seeds=1)
    assert chains(server) == nearest
    assert len(stored.settings(tmp_path / "run", "methods/faircot")["embedder"]["revision"]) == 40


def test_a_scheme_about_dogs_needs_and_uses_a_pool_about_dogs(serve, export, cli):
    flags = ("--scheme", "dogs", *serve(scripted(lambda *_: "an old poodle in a park")).flags)
    status, _, error = cli("prompts", "--method", "faircot", "--export", "e.csv", *flags)
    assert status == 2 and "--faircot-pool" in error
    pool = {"about": "dog", "chains": [{"subject": "a dog", "reasoning": "Vary it."}]}
    Path("pool").mkdir()
    Path("pool/pool.json").write_text(json.dumps(STARTER_POOL | pool))
    statuses = {"a dog in a park": "ok", "a husky in a park": "fallback", "a nurse": "gated"}
    rows = export("faircot", list(statuses), *flags, "--faircot-pool", "pool")
    assert {row["prompt"]: row["status"] for row in rows} == statuses


@pytest.mark.parametrize(
    "changes",
    [
        {"format": 99},
        {"chains": [{"subject": "a cook"}]},
        {"chains": [{"subject": "a cook", "reasoning": 3}]},
        {"chains": ["a cook"]},
        {"chains": None},
    ],
)
def test_a_bad_pool_is_refused(serve, cli, tmp_path, changes):
    (pool := tmp_path / "mine.json").write_text(json.dumps(STARTER_POOL | changes))
    server = serve(scripted(fluent))
    flags = ("--faircot-pool", pool, "--export", tmp_path / "e.csv", "--limit", 1, *server.flags)
    status, _, error = cli("prompts", "--method", "faircot", *flags)
    assert (status, "mine.json" in error, server.seen) == (2, True, [])
