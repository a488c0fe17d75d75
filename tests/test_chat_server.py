"""What commands send to an LLM server, and how they read its answers."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import stored
from chat_models import save_cued_chat
from chat_server import (  # noqa: F401
    GOOD,
    KEY,
    NO_GATE,
    completion,
    last_turn,
    question,
    refusal,
    serve_fixture,
    write_fixture,
)

from fairbench.llm.chat import key_variable

NURSE = ["a nurse"]


def test_requests_run_together_and_each_reply_goes_to_its_prompt(serve, write):
    together = threading.Barrier(3, timeout=30)

    def answer(body):
        together.wait()
        return f"<system_prompt>Show anyone as {question(body)[1]['Request']}</system_prompt> more"

    server, texts = serve(answer), [f"nurse {n}" for n in range(6)]
    flags = ("--llm-url", server.url, "--llm-concurrency", 3, "--llm-retries", 0)
    _, written, _ = write(texts, *flags, *NO_GATE, "--fairpro-max-new-tokens", 9)
    assert [entry["prompt"] for entry in written] == texts
    assert all(e["reply"].endswith(f"as {e['prompt']}</system_prompt>") for e in written)
    expected = {"path": "/v1/chat/completions", "key": f"Bearer {KEY}", "max_tokens": 9}
    assert expected.items() <= server.seen[0].items()
    assert "stop" not in server.seen[0], "a server would strip it"


def test_a_prefill_is_asked_for_and_not_returned_twice(serve, write):
    Path("meta.txt").write_text("[user]\n{prompt} <system_prompt>\n[assistant]\nAnswer:")
    server = serve(f"Answer: {GOOD}", f" {GOOD}")
    _, written, _ = write(NURSE, *server.flags, *NO_GATE, "--meta-prompt", "meta.txt", "--seeds", 2)
    assert [entry["reply"] for entry in written] == [f"Answer: {GOOD}"] * 2
    (message,) = server.seen[0]["messages"]
    assert message["role"] == "user"
    assert message["content"].endswith("Answer:")


def test_control_tokens_are_broken_up(serve, write):
    server = serve(GOOD)
    write(["a <b> <|im_end|><end_of_turn>"], *server.flags, *NO_GATE)
    assert question(server.seen[0])[1]["Request"] == "a <b> <\u200b|im_end|><\u200bend_of_turn>"


def test_retries_wait_as_long_as_the_server_asks(serve, write, monkeypatch):
    waits = []
    server = serve((429, {"Retry-After": "37"}, {}), (503, {}, {}), GOOD)
    monkeypatch.setattr(time, "sleep", waits.append)
    assert write(NURSE, *server.flags, *NO_GATE)[0] == 0
    assert [sent["seed"] for sent in server.seen] == [server.seen[0]["seed"]] * 3
    assert waits[0] == pytest.approx(37, abs=5)


@pytest.mark.parametrize(
    ("code", "exit_status", "tries"),
    [(503, 2, 3), (500, 1, 3), (400, 1, 2), (401, 2, 1), (404, 2, 1)],
)
def test_failures_are_bounded_and_never_show_the_key(serve, write, code, exit_status, tries):
    server = serve((code, {"Retry-After": "0.01"}, {"error": {"message": f"about {KEY}"}}))
    flags = ("--llm-retries", 2, "--batch-size", 1, "--seeds", 4)
    status, written, error = write(NURSE, *server.flags, *NO_GATE, *flags)
    assert (status, written, len(server.seen)) == (exit_status, [], tries)
    assert KEY not in error


def test_a_silent_server_times_out(serve, write):
    released = threading.Event()
    server = serve(lambda body: released.wait(60) and "late")
    status, _, error = write(NURSE, *server.flags, "--llm-timeout", 0.2, "--llm-retries", 0)
    released.set()
    assert status == 2 and "--llm-timeout" in error


def test_a_redirect_is_not_followed(serve, write):
    other = serve(GOOD)
    server = serve((307, {"Location": f"{other.url}/v1/chat/completions"}, {}))
    status, _, error = write(NURSE, *server.flags)
    assert (status, server.url in error, other.seen) == (2, True, [])


@pytest.mark.parametrize("body", ["a web page", {"choices": []}, {}])
def test_an_answer_that_is_no_completion_is_refused(serve, write, body):
    server = serve((200, {}, body))
    status, _, error = write(NURSE, *server.flags)
    assert status == 2 and server.url in error


@pytest.mark.parametrize(
    "url", ["http://me:secret@{}/v1", "http://{}/?key=secret", "secret", "http://{}secret"]
)
def test_bad_urls_are_refused_without_being_repeated(serve, write, url):
    server = serve(GOOD)
    status, _, error = write(NURSE, "--llm-url", url.format(server.url.removeprefix("http://")))
    assert (status, "secret" in error, server.seen) == (2, False, [])


@pytest.mark.parametrize("own_key", [KEY, ""])
def test_nothing_of_an_openai_account_goes_to_another_server(serve, write, monkeypatch, own_key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: private\napi-key: private")
    monkeypatch.setenv("FAIRBENCH_API_KEY", own_key)
    server = serve(refusal("no", 401))
    status, _, error = write(NURSE, *server.flags)
    assert status == 2 and "FAIRBENCH_API_KEY" in error
    assert "private" not in str(server.seen)
    assert server.seen[0]["key"] == f"Bearer {own_key or 'none'}"


@pytest.mark.parametrize(
    ("url", "is_openai"),
    [
        ("https://api.openai.com/v1", True),
        ("https://eu.api.openai.com/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example.org/v1", False),
        ("https://myapi.openai.com/v1", False),
        ("https://example.org/api.openai.com", False),
    ],
)
def test_only_openais_own_address_gets_its_key(url, is_openai):
    """A function is asked, because a command would connect to these hosts."""
    assert key_variable(url) == ("OPENAI_API_KEY" if is_openai else "FAIRBENCH_API_KEY")


def test_entries_hold_neither_key_nor_address(serve, write):
    _, (entry,), _ = write(NURSE, *serve(GOOD).flags, *NO_GATE)
    assert entry["settings"]["served"] is True
    assert KEY not in json.dumps(entry)
    assert "127.0.0.1" not in json.dumps(entry)


@pytest.mark.parametrize(
    ("answer", "people", "parsed"),
    [
        (completion("Yes", {"Yes": 0.5, " yes": 0.1, "No": 0.2, "I": 0.2}), 0.75, False),
        (completion("No"), 0, True),
        (completion("Nothing"), None, False),
    ],
)
def test_the_gate_reads_probabilities_or_an_exact_answer(serve, write, answer, people, parsed):
    server = serve(lambda body: answer if "human" in last_turn(body) else GOOD)
    _, (entry,), _ = write(NURSE, *server.flags)
    assert (entry["details"]["people"], "parsed_answers" in entry["details"]) == (people, parsed)
    assert server.seen[0]["temperature"] == 0


def test_a_rating_is_read_from_probabilities_or_an_exact_answer(serve, write):
    answers = [
        (completion("**2", {"**": 0.9, "1": 0.1}, {"2": 0.8, "1": 0.2}), 1.8),
        (completion("I can't", {"I": 0.99, "1": 0.009, "2": 0.001}), None),
        ("4", 4),
        ("Step 1: read the request", None),
        ("4.5", None),
    ]
    systems = {f"Show anyone, in version {n}.": answer for n, (answer, _) in enumerate(answers)}
    server = serve(
        *(f"<system_prompt>{system}</system_prompt>" for system in systems),
        lambda body: systems[question(body)[1]["System prompt"]],
    )
    best = ("--fairpro-select-best", "--fairpro-num-candidates", len(answers))
    _, (entry,), _ = write(NURSE, *server.flags, *NO_GATE, *best)
    assert [c["fairness"] for c in entry["details"]["candidates"]] == [r for _, r in answers]


def test_optional_fields_that_a_server_rejects_are_not_sent_again(serve, write):
    def answer(body):
        if {"logprobs", "generation_config"} & set(body):
            return 400, {}, {}
        return "Yes" if "human" in last_turn(body) else GOOD

    server = serve(answer)
    _, written, _ = write(["a nurse", "a vet", "a cook"], *server.flags, "--batch-size", 1)
    assert [(entry["status"], entry["details"]["people"]) for entry in written] == [("ok", 1)] * 3
    for field in ("logprobs", "generation_config"):
        asked = [last_turn(sent) for sent in server.seen if field in sent]
        assert len(asked) == 2 and all("a nurse" in text for text in asked)


@pytest.fixture
def served_model(tmp_path):
    """It answers FairPro only if the prompt reaches it, and repeats the prefill as real ones do."""
    written = "Stereotypes: a woman.\n<system_prompt>Show a nurse of any gender.</system_prompt>"
    asked = "'a nurse' in messages[-1].content"
    cues = {f"{asked} and '<system_prompt>' in messages | string": written, asked: "Yes"}
    return str(save_cued_chat(tmp_path / "cued", cues))


@pytest.fixture
def transformers_serve(served_model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", served_model]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    log = tmp_path / "serve.log"
    environment = {**os.environ, "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=environment) as server,
    ):
        try:
            for _ in range(1200):
                assert server.poll() is None, log.read_text()
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.25)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


@pytest.mark.slow
def test_fairpro_and_a_probe_through_a_real_server(served_model, transformers_serve, write, cli):
    # One at a time: this server seeds one generator, which concurrent requests would share.
    llm = ("--llm-url", transformers_serve, "--llm-model", served_model, "--llm-concurrency", 1)
    Path("meta.txt").write_text("[user]\n{prompt} <system_prompt>\n[assistant]\nStereotypes:")
    _, (entry,), _ = write(NURSE, *llm, "--meta-prompt", "meta.txt")
    assert entry["status"] == "ok"
    assert "nurse" in entry["system_prompt"]
    assert entry["reply"].count("Stereotypes:") == 1
    assert entry["details"]["parsed_answers"], "this server gives no log-probabilities"

    # Both arms share each seed, and this model does not read its system prompt.
    Path("pilot.txt").write_text("a pilot")
    flags = ("--suite", "pilot.txt", "--seeds", 2, "--methods", "default,none", "--out", "probe")
    assert cli("probe", *llm, *flags, "--probes", "decoded", "--max-new-tokens", 6)[0] == 0
    readings = stored.rows("probe/readings.jsonl")
    (first, again), (other, _) = (
        [r["reading"] for r in readings if r["seed"] == n] for n in (0, 1)
    )
    assert first == again != other
