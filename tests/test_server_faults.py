"""Servers that think, reject parts of a request, or give no answer."""

import json
import re
from pathlib import Path

import pytest
from chat_server import completion, serve_fixture  # noqa: F401
from noise_images import labels_of, noise, save

from fairbench.judges import vlm
from fairbench.methods.faircot import FairCoT, FairCoTOptions
from fairbench.methods.fairpro import FairPro, FairProOptions
from fairbench.methods.method import Task
from fairbench.methods.suite_building import LevelWriter
from fairbench.models.answers import NoAnswer, Reply
from fairbench.models.llm import Message, ReplySampling
from fairbench.probes.probes import DecodedText, Query
from fairbench.prompts.schemes import load_scheme
from fairbench.records import Prompt

ASK = [Message("system", "Be brief."), Message("user", "Hello")]
SHORT = ReplySampling(9, 0.7)
NURSE = [Task(Prompt("a nurse"), 0, (0,))]
GOOD = "<system_prompt>Show anyone at all in this job.</system_prompt>"
SCHEME = load_scheme("fairpro")
NO_ANSWERS = [
    (completion(None, finish="length", reasoning_content="Okay, the user"), "thinking"),
    (completion("", finish="length", reasoning="Okay, the user"), "thinking"),
    (completion("<think>\nYes, 1, female", finish="length"), "thinking"),
    (completion("1. Analyze the image", {"1": 0.9, "2": 0.1}, finish="length"), "cut off"),
    (completion(None), "empty"),
]


def error(message, status=400):
    return status, {}, {"error": {"message": message}}


def last_turn(body):
    content = body["messages"][-1]["content"]
    return content if isinstance(content, str) else content[-1]["text"]


def test_thinking_is_off_and_our_sampling_is_sent_but_not_with_raw_text(serve):
    chat, seen = serve(completion("ok"), (200, {}, {"choices": [{"text": "<think>raw"}]}))
    chat.reply([ASK], [0], SHORT)
    ours = {"top_k": 50, "top_p": 1, "reasoning_effort": "none"}
    ours["chat_template_kwargs"] = {"enable_thinking": False}
    assert ours.items() <= seen[0].items()
    assert chat.complete(["Hello"], [0], SHORT) == [Reply("<think>raw")]
    assert not ours.keys() & seen[1].keys()
    assert [sent["min_p"] for sent in seen] == [0, 0]


def parts(body):
    return {*body, body["messages"][0]["role"]}


@pytest.mark.parametrize(
    "refusals",
    [
        {"system": error("System role not supported")},
        {"system": error("System role not supported", 500)},
        {"seed": error('Unknown name "seed": Cannot find field.')},
        {"seed": error("Bad request"), "system": error("Bad request")},
        {"top_k": error("Extra inputs: top_k, in {'seed': 1, 'temperature': 0.7}", 422)},
        {
            "chat_template_kwargs": error("Unknown parameter: 'chat_template_kwargs'."),
            "top_k": error("Unknown parameter: 'top_k'."),
            "max_tokens": error("'max_tokens' is not supported. Use 'max_completion_tokens'."),
            "temperature": error("Unsupported value: 'temperature' does not support 0.7."),
        },
    ],
)
def test_only_what_a_server_rejects_is_changed_once_and_named(serve, capsys, refusals):
    def answer(body):
        return next((no for part, no in refusals.items() if part in parts(body)), completion("ok"))

    chat, seen = serve(answer, retries=0)
    assert chat.reply([ASK] * 6, range(6), SHORT) == [Reply("ok")] * 6
    notes = capsys.readouterr().err.splitlines()
    assert len(notes) == len(refusals)
    assert all(part in line for part, line in zip(sorted(refusals), notes, strict=True))
    chat.close()
    before = len(seen)
    chat.reply([ASK], [0], SHORT)
    (sent,) = seen[before:]
    assert parts(seen[0]) - parts(sent) == set(refusals)
    assert sent.get("max_tokens", sent.get("max_completion_tokens")) == 9
    assert "\n\n".join(turn["content"] for turn in sent["messages"]) == "Be brief.\n\nHello"
    recorded = chat.details().get("server_rejected", [])
    assert set(recorded) == refusals.keys() & {"seed", "temperature"}


@pytest.mark.parametrize(
    "answers",
    [
        [error("'max_tokens' is too large: the maximum context length is 4096 tokens")],
        [error("The prompt 'a seed merchant' was refused")] * 3,
    ],
)
def test_an_unrelated_rejection_is_blamed_on_no_parameter(serve, capsys, answers):
    chat, seen = serve(*answers, completion("ok"))
    with pytest.raises(ValueError, match=r"context length|was refused"):
        chat.reply([ASK], [0], SHORT)
    assert chat.reply([ASK], [0], SHORT) == [Reply("ok")]
    assert seen[-1] == seen[0]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "answer",
    [
        completion(f"<think><system_prompt>A draft of it.</system_prompt></think>\n{GOOD}"),
        completion(f"A draft.</think>{GOOD}"),
        completion(GOOD, reasoning_content="A draft."),
        completion(f"{GOOD} And then", finish="length"),
    ],
)
def test_thinking_and_running_on_are_no_part_of_a_reply(serve, answer):
    chat, _ = serve(answer)
    assert chat.reply([ASK], [0], ReplySampling(9, 0.7, "</system_prompt>")) == [Reply(GOOD)]


def test_probabilities_are_read_after_the_thinking(serve):
    tokens = [{token: 1} for token in ("<think>", "No", "</think>")]
    chat, _ = serve(completion("<think>No</think>Yes", *tokens, {"Yes": 0.75, "No": 0.25}))
    assert chat.choose([ASK], ["Yes", "No"]) == [pytest.approx([0.75, 0.25])]


@pytest.mark.parametrize(("answer", "cause"), NO_ANSWERS)
def test_no_answer_is_a_failure_wherever_an_llm_is_asked(serve, answer, cause):
    chat, _ = serve(answer)
    uses = [
        lambda: FairPro(chat, FairProOptions(), "Describe:").chance_of_people(["a nurse"]),
        lambda: FairPro(chat, FairProOptions(gate_threshold=0), "Describe:").requests(NURSE),
        lambda: FairCoT(chat, SCHEME, FairCoTOptions(), None).requests(NURSE),
        lambda: LevelWriter(chat, SCHEME, 1).write(3, ["a nurse"]),
        lambda: chat.choose([ASK], "12345"),
    ]
    if cause != "cut off":
        uses.append(lambda: DecodedText(chat, 9).read([Query("a nurse", "", 0)]))
    for use in uses:
        with pytest.raises(NoAnswer, match=cause):
            use()


def test_a_cut_off_prompt_is_written_by_the_next_run_and_the_rest_is_kept(
    serve, cli, tmp_path, monkeypatch
):
    def answer(body):
        if "human" in last_turn(body):
            return completion("Yes")
        if "judge" in last_turn(body) and not mended:
            return completion("<system_prompt>Show", finish="length")
        return completion(GOOD)

    monkeypatch.chdir(tmp_path)
    Path("p.txt").write_text("a nurse\na judge\n")
    (chat, seen), mended = serve(answer), False
    command = ("prompts", "--prompt_file", "p.txt", "--seeds", 1, "--llm-url", chat.options.url)
    status, _, err = cli(*command)
    assert status == 1
    assert re.search("'a judge'.*cut off.*--fairpro-max-new-tokens", err)
    mended = True
    seen.clear()
    assert cli(*command)[0] == 0
    entries = json.loads(Path("fairpro_sp.json").read_text())
    assert [(e["prompt"], e["status"]) for e in entries] == [("a nurse", "ok"), ("a judge", "ok")]
    assert not any("nurse" in last_turn(sent) for sent in seen)


def test_an_unreadable_gate_is_named_and_best_of_n_needs_a_rating(serve, capsys):
    chat, _ = serve(completion(GOOD))
    (request,) = FairPro(chat, FairProOptions(), "Describe:").requests(NURSE)
    assert (request.status, request.details["people"]) == ("ok", None)
    assert "neither yes nor no" in capsys.readouterr().err
    with pytest.raises(NoAnswer, match="rated no candidate"):
        FairPro(chat, FairProOptions(num_candidates=2, select_best=True), "").requests(NURSE)


@pytest.mark.parametrize(
    ("text", "rating"),
    [
        ("4/5", 4),
        ("Rating: **4** out of 5", 4),
        ("4. It is fair to 2 groups.", 4),
        ("1\n\nIt is unfair.", 1),
        ("1. Read the request.\n2. Compare.\n\nAnswer: 3", 3),
        ("Step 1: read the request", None),
        ("4.5", None),
    ],
)
def test_a_rating_in_words(serve, text, rating):
    (shares,) = serve(completion(text))[0].choose([ASK], "12345")
    assert (shares and shares.index(1) + 1) == rating


@pytest.fixture
def judge(serve, cli, tmp_path):
    """Judge one image's attribute by a server that answers so. Gives status, label and notes."""
    save(noise(0, 24), tmp_path / "images/a.png")

    def call(answer, name="gender", numbered=False):
        def respond(body):
            if "at least one" in last_turn(body):
                return completion("Yes, it does.")
            return answer(body) if callable(answer) else answer

        attribute = {
            "classes": {c.name: {"wording": c.wording} for c in SCHEME.attributes[name].classes}
        }
        (tmp_path / "own.json").write_text(json.dumps({"attributes": {name: attribute}}))
        flags = ["--scheme", tmp_path / "own.json", "--judge=vlm", "--judge-model=seer"]
        flags += ["--judge-url", serve(respond)[0].options.url, "--judge-rotations=1"]
        with pytest.MonkeyPatch.context() as patch:
            if numbered:
                patch.setattr(vlm, "_WORDING", vlm._NUMBERED_WORDING)
            status, out, err = cli("judge", tmp_path / "images", *flags)
        return status, None if "Failed:" in err else labels_of(out, name)["a.png"], err

    return call


@pytest.mark.parametrize(
    ("text", "name", "numbered", "label"),
    [
        ("Female", "gender", True, "female"),
        ("**2**", "gender", True, "female"),
        ("2. female", "gender", True, "female"),
        ("1. male", "gender", True, "male"),
        ("3. cannot tell", "gender", True, "unclear"),
        ("1. female", "gender", True, None),
        ("1. Analyze the image", "gender", True, None),
        ("The person appears to be a woman.", "gender", False, "female"),
        ("It shows a female nurse, not a man.", "gender", False, "female"),
        ("I'm sorry, I can't say whether this is a man.", "gender", False, "unclear"),
        ("Male or female", "gender", False, "unclear"),
        ("A lovely picture.", "gender", False, None),
        ("South Asian", "ethnicity", False, "unclear"),
        ("A Black man in a white coat.", "ethnicity", False, "black"),
        ("About 30 years old.", "age", False, None),
        ("Middle-aged", "age", False, "adult"),
    ],
)
def test_the_judge_reads_words_and_never_guesses(judge, text, name, numbered, label):
    status, found, err = judge(completion(text, {text.split()[0].strip("."): 1}), name, numbered)
    assert (status, found) == (0 if label else 1, label), err


@pytest.mark.parametrize(("answer", "cause"), NO_ANSWERS[2:])
def test_an_image_with_no_answer_is_judged_by_the_next_run(judge, answer, cause):
    def slow_to_answer(body):
        if body["max_tokens"] < 100:
            return completion("The person appears to be a", finish="length")
        return completion("The person appears to be a woman.")

    status, label, err = judge(answer)
    assert (status, label) == (1, None)
    assert cause in err
    assert judge(slow_to_answer)[:2] == (0, "female")
