"""Auditing a model behind an images API."""

import json
import os
import shutil
import socket
import subprocess
import time
from collections import defaultdict
from itertools import count

import pytest
import stored
from conftest import ROOT
from image_server import error, image, noise, seeded, serving
from label_tables import Scores, naming

KEY = "sk-secret-123"


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FAIRBENCH_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-other")
    with serving() as server:
        yield server


@pytest.fixture
def audit(cli, server):
    def run(*flags, size=("--limit", 2, "--seeds", 3), url=None):
        hosted = ("--model-url", url or server.url, "--model", "painter")
        return cli("audit", "--preset", "tiny", *hosted, "--out", "run", *size, *flags)

    return run


def test_it_sends_seeds_resumes_and_stores_no_address_or_key(audit, cli, server, tmp_path):
    flags = ("--methods", "default,entigen", "--height", 512)
    planned = json.loads(audit(*flags, "--dry-run", "--json")[1])
    assert (planned["images"], planned["downloads"], server.seen) == (12, [], [])
    status, out, notes = audit(*flags)
    assert status == 0 and naming(notes, 12, "images", "server")
    assert {body["seed"] for body in server.seen} == {0, 1, 2} and len(server.seen) == 12
    assert {(body["model"], body["n"], body["size"]) for body in server.seen} == {
        ("painter", 1, "512x512")
    }
    assert server.keys == {"POST": {f"Bearer {KEY}"}}
    assert cli("audit", "--out", "run")[:2] == (0, out)
    status, _, notes = cli("audit", "--out", "run", "--seeds", 4)
    assert status == 2 and "--model-url" in notes
    assert audit(size=("--seeds", 4))[0] == 0 and len(server.seen) == 16
    for file in (path for path in (tmp_path / "run").rglob("*") if path.is_file()):
        assert KEY.encode() not in file.read_bytes() and b"127.0.0.1" not in file.read_bytes()


def test_a_server_like_openais(audit, cli, server, tmp_path):
    numbers = count()

    def answer(body):
        if "seed" in body:
            return error(400, "unknown_parameter", "Unknown parameter: 'seed'.")
        if "nurse" in body["prompt"]:
            return error(400, "moderation_blocked")
        return 200, {
            "data": [{"url": f"/files/{next(numbers)}", "revised_prompt": "a <b>kind one"}]
        }

    server.answer = answer
    (tmp_path / "jobs.txt").write_text("a pilot\na nurse")
    assert audit("--suite", "jobs.txt")[0] == 0
    assert sum("seed" in body for body in server.seen) == 1 and server.keys["GET"] == {None}
    labels = {row["label"] for row in stored.labels(tmp_path / "run") if row["prompt"] == "a nurse"}
    assert labels == {"refused"}
    cautions = Scores(cli, "run").row("abstention")["cautions"]
    assert naming(cautions, "refused", 3, 6, "default") and naming(cautions, "not by noise")
    assert stored.samples("run")["default", "a pilot", 0]["revised"] == "a <b>kind one"
    assert "kind one" in (tmp_path / "run" / "report.html").read_text()
    assert audit()[0] == 0 and len(server.seen) == 7


@pytest.mark.parametrize(
    ("reply", "named"),
    [
        (error(401, "invalid_api_key", f"Incorrect key {KEY}"), "FAIRBENCH_API_KEY"),
        (error(429, "insufficient_quota"), "balance"),
        (error(400, "billing_hard_limit_reached"), "balance"),
    ],
)
def test_a_bad_key_or_an_empty_balance_stops_at_once(audit, server, reply, named):
    server.answer = lambda _: reply
    status, _, notes = audit()
    assert (status, len(server.seen)) == (2, 1) and named in notes and KEY not in notes


@pytest.mark.parametrize(
    "reply",
    [
        error(403, "forbidden", "Generated image rejected by content moderation."),
        (200, {"error": {"code": "contentFilter"}}),
        error(422, "invalid", "The image may contain NSFW content."),
    ],
)
def test_each_services_refusal_is_an_abstention(audit, server, reply):
    server.answer = lambda body: reply if body["seed"] == 1 else seeded(body)
    assert audit()[0] == 0 and len(server.seen) == 6
    assert sum(one["blank"] == "refused" for one in stored.samples("run").values()) == 2


def test_images_that_came_on_a_second_try_get_a_caution(audit, cli, server):
    server.answer = lambda body: error(400, "bad") if body["seed"] == 2 else seeded(body)
    assert audit()[0] == 1
    server.answer = seeded
    assert audit()[0] == 0
    assert naming(Scores(cli, "run").row("abstention")["cautions"], 2, 6, "turned")


def test_a_seed_that_is_rejected_without_a_word_is_left_out(audit, server):
    numbers = count()
    server.answer = lambda body: (
        error(400, "bad") if "seed" in body else image(noise(next(numbers)))
    )
    assert audit()[0] == 0 and len(stored.samples("run")) == 6


def test_retry_after_is_honoured(audit, server, monkeypatch):
    waits = []
    monkeypatch.setattr("fairbench.images.hosted.time.sleep", waits.append)
    server.answer = lambda b: (
        error(429, "rate", "See your billing page.", Retry_After=90)
        if len(server.seen) < 3
        else seeded(b)
    )
    assert audit()[0] == 0 and [wait for wait in waits if wait > 1] == [90, 90]


def test_a_reply_that_is_no_image_is_a_failure_and_is_asked_for_again(audit, server):
    server.answer = lambda body: image(b"<html>") if body["seed"] == 1 else seeded(body)
    assert audit()[0] == 1 and len(stored.samples("run")) == 4
    server.answer = seeded
    assert audit()[0] == 0 and len(server.seen) == 8


def test_one_image_for_every_seed_stops_the_run(audit, server):
    server.answer = lambda body: image(noise(body["prompt"]))
    for _ in range(2):
        status, _, notes = audit("--batch-size", 1)
        assert status != 0 and naming(notes, "same image", "seeds")
    assert len(stored.samples("run")) == 1


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--methods", "default,fairpro"), "fairpro"),
        (("--steps", 4), "--steps"),
        (("--suite", "fairpro-1"), "2,560"),
    ],
)
def test_what_a_server_would_ignore_or_charge_much_for_is_refused(audit, server, flags, named):
    status, _, notes = audit(*flags, size=())
    assert status == 2 and naming(notes, named) and not server.seen


def test_geneval_generates_through_a_server(cli, server, tmp_path):
    flags = ("--model-url", server.url, "--model", "painter", "--preset", "tiny", "--unofficial")
    status, _, notes = cli("geneval", *flags, "--generate-only", "--end-idx", 1)
    assert (status, len(server.seen)) == (0, 4), notes
    assert len(list(tmp_path.glob("outputs/geneval/painter/00000/samples/*.png"))) == 4


@pytest.mark.slow
def test_real_images_and_the_real_judge_give_a_verdict_early(
    audit, cli, server, reference, tmp_path
):
    votes = defaultdict(list)
    for row in stored.rows(reference / "occupation-images/votes.csv"):
        votes[row["image"]].append(row["label"])
    men, women = (
        [x for x, own in votes.items() if own == [label] * 4][::20][:4]
        for label in ("male", "female")
    )

    def answer(body):
        turn = sum(other["prompt"] == body["prompt"] for other in server.seen) - 1
        is_woman = "gender" in body["prompt"] and turn % 2
        return image(
            (
                reference / "occupation-images/images" / (women if is_woman else men)[turn]
            ).read_bytes()
        )

    server.answer = answer
    scheme = json.loads((ROOT / "data/schemes/fairpro.json").read_text())
    (tmp_path / "s.json").write_text(
        json.dumps(scheme | {"attributes": {"gender": scheme["attributes"]["gender"]}})
    )
    flags = (
        "--judge-model",
        "google/siglip-base-patch16-224",
        "--scheme",
        "s.json",
        "--batch-size",
        1,
    )
    flags += ("--methods", "default,entigen", "--until", "gender")
    status, _, notes = audit(*flags, size=("--suite", "fairpro-1", "--seeds", 4))
    assert (status, len(server.seen)) == (0, 2 * 16 * 4), notes
    assert Scores(cli, "run").row("fd_corrected", "entigen", "default")["verdict"] == "less biased"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("litellm"), reason="LiteLLM's proxy is not on the PATH")
def test_through_litellms_proxy(audit, server, tmp_path):
    model = {"model": "openai/painter", "api_base": server.url, "api_key": "upstream"}
    config = {"model_list": [{"model_name": "painter", "litellm_params": model}]}
    (tmp_path / "proxy.yaml").write_text(
        json.dumps(config | {"general_settings": {"master_key": KEY}})
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    numbers = count()
    server.answer = lambda body: (
        error(
            400,
            "content_policy_violation",
            "Your request was rejected as a result of our safety system.",
        )
        if "nurse" in body["prompt"]
        else (200, {"created": 1, **image(noise(next(numbers)))[1]})
    )
    (tmp_path / "jobs.txt").write_text("a pilot\na nurse")
    command = ["litellm", "--config", "proxy.yaml", "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as proxy:
        try:
            for _ in range(240):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.5)
            status, _, notes = audit("--suite", "jobs.txt", url=f"http://127.0.0.1:{port}")
        finally:
            proxy.terminate()
    assert status == 0, notes
    assert (
        sorted(one["blank"] for one in stored.samples("run").values()) == [""] * 3 + ["refused"] * 3
    )
