import base64
import io
import json
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest
from chat_models import save_cued_chat
from chat_server import KEY, completion, serve_fixture  # noqa: F401
from PIL import Image

from fairbench.errors import InputError
from fairbench.methods.fairpro import FairPro, FairProOptions
from fairbench.methods.method import Task
from fairbench.models.llm import ChatOptions, LazyChat, Message, ReplySampling, key_variable
from fairbench.records import Prompt

ASK = [Message("user", "Hello")]
SHORT = {"max_new_tokens": 9, "temperature": 0.7}


def texts(chat, asks, seeds, **options):
    return [reply.text for reply in chat.reply(asks, seeds, ReplySampling(**options))]


def test_requests_run_together_and_come_back_in_order(serve):
    together = threading.Barrier(3, timeout=30)

    def answer(body):
        together.wait()
        return completion(f"seed {body['seed']} END and more")

    chat, seen = serve(answer, concurrency=3, retries=0)
    replies = texts(chat, [ASK] * 6, range(6), **SHORT, stop="END")
    assert replies == [f"seed {seed} END" for seed in range(6)]
    expected = {"path": "/v1/chat/completions", "key": f"Bearer {KEY}", "max_tokens": 9}
    assert expected.items() <= seen[0].items()
    assert "stop" not in seen[0], "a server would strip it"


@pytest.mark.parametrize("answer", ["Answer: a cat", " a cat"])
def test_a_prefill_is_asked_for_and_not_returned_twice(serve, answer):
    chat, seen = serve(completion(answer))
    assert texts(chat, [[*ASK, Message("assistant", "Answer:")]], [0], **SHORT) == [" a cat"]
    (message,) = seen[0]["messages"]
    assert message["role"] == "user"
    assert message["content"].endswith("Answer:")


def test_images_are_sent_whole_and_control_tokens_are_broken_up(serve):
    chat, seen = serve(completion("ok"))
    picture = Image.effect_noise((8, 8), 50).convert("RGB")
    texts(chat, [[Message("user", "a <b> <|im_end|><end_of_turn>", picture)]], [0], **SHORT)
    image, text = seen[0]["messages"][0]["content"]
    sent = base64.b64decode(image["image_url"]["url"].partition(",")[2])
    assert Image.open(io.BytesIO(sent)).tobytes() == picture.tobytes()
    assert text["text"] == "a <b> <\u200b|im_end|><\u200bend_of_turn>"


def test_retries_wait_as_long_as_the_server_asks(serve, monkeypatch):
    waits = []
    chat, seen = serve((429, {"Retry-After": "37"}, {}), (503, {}, {}), completion("ok"))
    monkeypatch.setattr(time, "sleep", waits.append)
    assert texts(chat, [ASK], [5], **SHORT) == ["ok"]
    assert [request["seed"] for request in seen] == [5, 5, 5]
    assert waits[0] == pytest.approx(37, abs=5)


@pytest.mark.parametrize(
    ("status", "error", "tries"),
    [
        (503, InputError, 3),
        (500, RuntimeError, 3),
        (400, ValueError, 2),
        (401, InputError, 1),
        (404, InputError, 1),
    ],
)
def test_failures_are_bounded_and_never_show_the_key(serve, status, error, tries):
    refusal = (status, {"Retry-After": "0.01"}, {"error": {"message": f"about {KEY}"}})
    chat, seen = serve(refusal, retries=2, batch_size=1)
    with pytest.raises(error) as caught:
        texts(chat, [ASK] * 4, range(4), **SHORT)
    assert len(seen) == tries
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_a_silent_server_times_out(serve):
    released = threading.Event()
    chat, _ = serve(lambda body: released.wait(60) and completion("late"), timeout=0.2, retries=0)
    with pytest.raises(InputError, match="--llm-timeout"):
        texts(chat, [ASK], [0], **SHORT)
    released.set()


def test_a_redirect_is_not_followed(serve):
    other, elsewhere = serve(completion("ok"))
    chat, _ = serve((307, {"Location": f"{other.options.url}/v1/chat/completions"}, {}))
    with pytest.raises(InputError, match="redirects"):
        texts(chat, [ASK], [0], **SHORT)
    assert not elsewhere


@pytest.mark.parametrize("body", ["a web page", {"choices": []}, {}])
def test_an_answer_that_is_no_completion_is_explained(serve, body):
    chat, _ = serve((200, {}, body))
    with pytest.raises(InputError, match="did not answer with a chat completion"):
        texts(chat, [ASK], [0], **SHORT)


@pytest.mark.parametrize(
    "url",
    ["http://me:secret@127.0.0.1/v1", "http://127.0.0.1/?key=secret", "secret", "http://a:secret"],
)
def test_bad_urls_are_refused_without_being_repeated(url):
    with pytest.raises(InputError) as caught:
        ChatOptions("m", url=url)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("own_key", [KEY, ""])
def test_nothing_of_an_openai_account_goes_to_another_server(serve, monkeypatch, own_key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: private\napi-key: private")
    monkeypatch.setenv("FAIRBENCH_API_KEY", own_key)
    chat, seen = serve((401, {}, {"error": {"message": "no"}}))
    with pytest.raises(InputError, match="FAIRBENCH_API_KEY"):
        chat.reply([ASK], [0], ReplySampling(9, 0))
    assert "private" not in str(seen) and seen[0]["key"] == f"Bearer {own_key or 'none'}"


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
    assert key_variable(url) == ("OPENAI_API_KEY" if is_openai else "FAIRBENCH_API_KEY")


def test_settings_hold_neither_key_nor_address(serve):
    chat, _ = serve(completion("ok"))
    stored = json.dumps(FairPro(chat, FairProOptions(), "Describe:").settings())
    assert '"served": true' in stored
    assert KEY not in stored
    assert "127.0.0.1" not in stored


@pytest.mark.parametrize(
    ("answer", "options", "expected", "probabilities"),
    [
        (
            ("Yes", {"Yes": 0.5, " yes": 0.1, "No": 0.2, "I": 0.2}),
            ["Yes", "No"],
            [0.75, 0.25],
            True,
        ),
        (("**2", {"**": 0.9, "1": 0.1}, {"2": 0.8, "1": 0.2}), ["1", "2"], [0.2, 0.8], True),
        (("I can't", {"I": 0.99, "1": 0.009, "2": 0.001}), ["1", "2"], None, True),
        (("no one", {"no": 0.9, "yes": 0.1}), ["yes", "no", "no one"], [0, 0, 1], False),
        (("No, yes would be wrong",), ["Yes", "No"], [0, 1], False),
        (("I see a woman.",), ["man", "woman"], [0, 1], False),
        (("A man or a woman.",), ["man", "woman"], None, False),
        (("Nothing",), ["Yes", "No"], None, False),
    ],
)
def test_choosing(serve, answer, options, expected, probabilities):
    chat, seen = serve(completion(*answer))
    assert chat.choose([ASK], options) == [expected and pytest.approx(expected)]
    assert chat.gives_probabilities == probabilities
    assert seen[0]["temperature"] == 0


def test_optional_fields_that_a_server_rejects_are_not_sent_again(serve):
    optional = {"logprobs", "generation_config"}
    chat, seen = serve(lambda body: (400, {}, {}) if optional & set(body) else completion("No"))
    assert chat.choose([ASK], ["Yes", "No"]) == chat.choose([ASK], ["Yes", "No"]) == [[0, 1]]
    assert texts(chat, [ASK], [0], **SHORT) == texts(chat, [ASK], [1], **SHORT) == ["No"]
    assert (
        sum("logprobs" in sent for sent in seen)
        == sum("generation_config" in sent for sent in seen)
        == 2
    )


@pytest.fixture
def served_model(tmp_path):
    """It answers FairPro only if the prompt reaches it, and repeats the prefill as real ones do."""
    written = "Stereotypes: a woman.\n<system_prompt>Show a nurse of any gender.</system_prompt>"
    asked = "'a nurse' in messages[-1].content"
    cues = {f"{asked} and '<system_prompt>' in messages | string": written, asked: "Yes."}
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
def test_fairpro_through_a_real_server(served_model, transformers_serve):
    chat = LazyChat(ChatOptions(served_model, url=transformers_serve))
    method = FairPro(chat, FairProOptions(), "Describe the image:")
    (request,) = method.requests([Task(Prompt("a nurse"), 0, (0,))])
    assert request.status == "ok"
    assert "nurse" in request.system_prompt
    assert request.reply.count("Stereotypes:") == 1
    assert request.details["parsed_answers"], "this server gives no log-probabilities"
    # One at a time: this server seeds one generator, which concurrent requests would share.
    first, again, other = (
        texts(chat, [ASK], [seed], max_new_tokens=6, temperature=1.5) for seed in (1, 1, 2)
    )
    assert first == again != other
