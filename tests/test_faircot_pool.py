"""`fairbench faircot` on the miniatures with a scripted server, and its rules as formulas."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import stored
import torch
from chat_server import question, refusal, scripted, serve_fixture  # noqa: F401
from diffusers.models.autoencoders.vae import Decoder
from skimage import data
from torch.nn.modules.module import register_module_forward_hook

from fairbench.methods.faircot_pool import Chain, Round, run_loop
from fairbench.pool_loop import measure
from fairbench.prompts.schemes import load_scheme
from fairbench.records import Prompt, Request, Sample


def answer(tag, fields, seed):
    if tag == "reasoning":
        return f"Plan {seed}"
    # Every other sample overflows Stable Diffusion's 77 tokens.
    return f"{fields['Request']}, take {seed}" + ", again" * 40 * (seed % 2)


@pytest.fixture
def server(serve):
    return serve(scripted(answer))


@pytest.fixture
def build(cli, server, tmp_path):
    (tmp_path / "subjects.txt").write_text("a nurse\na pilot\na baker\na red bus\n")

    def call(out, *flags):
        server.seen.clear()
        common = ("--preset", "tiny", "--device", "cpu", "--model", "sd", "--seeds", 4)
        size = ("--height", 32, "--width", 32, "--rounds", 2)
        where = ("--suite", tmp_path / "subjects.txt", "--out", tmp_path / out)
        return cli("faircot", *common, *size, *where, *server.flags, *flags)

    return call


def pool_in(folder):
    return json.loads((folder / "pool.json").read_text())


@pytest.mark.slow
def test_the_loop_runs_on_a_plain_family_and_resumes_to_the_same_pool(
    build, server, loads, tmp_path
):
    status, out, error = build("whole")
    assert (status, "a red bus" in error, "miniature" in error) == (0, True, True)
    pool, requests = pool_in(tmp_path / "whole"), stored.requests(tmp_path / "whole").values()
    chains = pool["chains"]
    assert pool["miniature"] and [c["subject"] for c in chains] == ["a nurse", "a pilot", "a baker"]
    assert all(chain["stop"] for chain in chains) and "pool.json" in out
    reasoned = [(chain["subject"], one) for chain in chains for one in chain["rounds"][1:]]
    assert reasoned and all(one["reasoning"].startswith("Plan") for _, one in reasoned)
    assert len(stored.samples(tmp_path / "whole")) == 4 * sum(len(c["rounds"]) for c in chains)
    assert any("too long" in request["details"].get("rejected", ()) for request in requests)
    assert not any("again" in request["text"] for request in requests)

    subject = reasoned[0][0]

    def failing(tag, fields, seed):
        return refusal("broken") if fields["Request"] == subject else answer(tag, fields, seed)

    server.answers = [scripted(failing)]
    status, _, error = build("broken")
    assert (status, subject in error) == (1, True)
    assert [c["subject"] for c in pool_in(tmp_path / "broken")["chains"] if not c["stop"]] == [
        subject
    ]
    server.answers = [scripted(answer)]
    assert build("broken")[0] == 0
    assert {question(sent)[1]["Request"] for sent in server.seen} == {subject}
    for fixed, chain in zip(pool_in(tmp_path / "broken")["chains"], chains, strict=True):
        assert [r["prompts"] for r in fixed["rounds"]] == [r["prompts"] for r in chain["rounds"]]
        assert (fixed["stop"], fixed["kept"]) == (chain["stop"], chain["kept"])

    loads.clear()
    assert (*build("whole")[:2], server.seen, loads) == (0, out, [], [])
    status, _, error = build("whole", "--alpha", 0.5)
    assert status == 2 and "alpha" in error and "0.85" in error


@pytest.mark.slow
def test_with_people_each_everyone_that_detr_finds_is_counted(build, server, tmp_path):
    """The miniature draws nobody, so a photograph replaces its images until the LLM is asked."""
    one = data.astronaut()[::4, :384:4]
    photo = torch.tensor(np.hstack([one, one[:, ::-1]])).permute(2, 0, 1) / 127.5 - 1

    def paint(module, inputs, output):
        if isinstance(module, Decoder) and not server.seen:
            return photo.repeat(len(output), 1, 1, 1)
        return None

    (tmp_path / "subjects.txt").write_text("two astronauts")
    with register_module_forward_hook(paint):
        size = ("--height", 128, "--width", 192, "--steps", 1)
        status, _, error = build("group", "--people", "each", "--seeds", 2, *size)
    assert status == 0, error
    (chain,) = pool_in(tmp_path / "group")["chains"]
    assert [one["labels"] for one in chain["rounds"]] == [2 * 2 * 4, 0]
    assert chain["stop"] == "unmeasured"


@pytest.mark.parametrize(
    ("flags", "name"),
    [(("--seeds", 1), "--seeds"), (("--alpha", 2), "--alpha"), (("--scheme", "dogs"), "--scheme")],
)
def test_bad_settings_are_refused_before_any_work(build, tmp_path, flags, name):
    status, _, error = build("out", *flags)
    assert (status, name in error, (tmp_path / "out").exists()) == (2, True, False)


def loop(scores, chains=None, rounds=6):
    """`scores` has each subject's (entropy, CLIP-T) by round. Returns chains and rounds made."""
    generated = []

    def generate(number, due):
        generated.extend((chain.subject, number) for chain in due)
        return {chain.subject: number for chain in due}

    def judge(rounds):
        known = {s: n for s, n in rounds.items() if n < len(scores[s])}
        return {s: Round(f"thought {n}", [s], *scores[s][n]) for s, n in known.items()}

    chains = chains or [Chain(subject) for subject in scores]
    *_, last = run_loop(chains, generate, judge, SimpleNamespace(alpha=0.85, rounds=rounds))
    return last, generated


@pytest.mark.parametrize(
    ("scores", "stop", "kept"),
    [
        ([(0.2, 0.30), (0.5, 0.29), (0.7, 0.28), (0.6, 0.30)], "entropy", 2),
        ([(0.2, 0.30), (0.5, 0.29), (0.5, 0.29)], "entropy", 1),
        ([(0.2, 0.30), (0.5, 0.27), (0.9, 0.25)], "clip_t", 1),
        ([(0.1 * n, 0.30) for n in range(7)], "rounds", 6),
        ([(0.5, 0.30), (0.4, 0.30)], "entropy", None),
        ([(0.2, -0.10), (0.5, -0.11), (0.9, -0.12)], "clip_t", 1),
        ([(0.2, 0.30), (0.5, 0.30), (None, 0.30)], "unmeasured", 1),
        ([(None, None)], "unmeasured", None),
    ],
)
def test_the_loop_stops_for_each_reason_and_keeps_the_last_round_that_passed(scores, stop, kept):
    (chain,), generated = loop({"a cook": [*scores, (1.0, 1.0)]})
    assert (chain.stop, chain.kept) == (stop, kept)
    assert chain.reasoning == (f"thought {kept}" if kept else "")
    assert [(one.entropy, one.clip_t) for one in chain.rounds] == scores
    assert len(generated) == len(scores)


def test_a_subject_that_fails_waits_while_the_rest_go_on_and_then_resumes():
    whole = {"a": [(0.1, 1), (0.2, 1), (0.3, 1)], "b": [(0.1, 1), (0.2, 1), (0.1, 1)]}
    chains, _ = loop({**whole, "a": whole["a"][:1]}, rounds=2)
    assert [chain.stop for chain in chains] == ["", "entropy"]
    assert loop(whole, chains, rounds=2) == (loop(whole, rounds=2)[0], [("a", 1), ("a", 2)])


def test_a_rounds_scores_count_each_person_and_use_the_plain_prompt():
    prompt = Prompt("two old cooks")
    samples = [
        Sample(Request(prompt, "round-1", n, "two old cooks, rewritten"), f"{n}.png", "", 0, 0)
        for n in range(2)
    ]
    genders = ("man", "man", "man", "woman")
    rows = [
        *(("gender", g) for g in genders),
        ("age", "old"),
        ("age", "young"),
        ("race", "unclear"),
    ]
    labels = pd.DataFrame(rows, columns=["attribute", "label"])
    images = {"0.png": np.array([1.0, 0.0]), "1.png": np.array([0.6, 0.8])}
    alignment = SimpleNamespace(images=images, prompts={prompt.text: np.array([1.0, 0.0])})
    scores = measure(samples, labels, alignment, load_scheme("faircot"))
    gender = -(0.75 * math.log2(0.75) + 0.25 * math.log2(0.25))
    # Age is stated, the judge was not asked about attire, and it could never tell the race.
    assert scores.entropies == pytest.approx({"gender": gender, "race": 0})
    assert (scores.entropy, scores.clip_t) == pytest.approx((gender / 2, 0.8))
