"""Servers that think, reject parts of a request, or give no answer."""

import base64
import io
import json
import re
from pathlib import Path

import pytest
import stored
from authors_clone import write_clone
from chat_server import (  # noqa: F401
    GOOD,
    NO_GATE,
    completion,
    last_turn,
    refusal,
    serve_fixture,
    suite_file,
    write_fixture,
)
from conftest import ROOT
from PIL import Image

NURSE = ["a nurse"]
BEST_OF_TWO = ("--fairpro-num-candidates", 2, "--fairpro-select-best")
NO_ANSWERS = {
    "a baker": completion(None, finish="length", reasoning_content="Okay, the user"),
    "a judge": completion("", finish="length", reasoning="Okay, the user"),
    "a pilot": completion("<think>\nYes, 1, female", finish="length"),
    "a tailor": completion("1. Analyze the image", finish="length"),
    "a welder": completion(None),
}


@pytest.fixture
def brief(write):
    """Flags for a meta-prompt of a system turn and a user's turn, with no gate."""
    Path("meta.txt").write_text("[system]\nBe brief.\n[user]\n{prompt} <system_prompt>")
    return ("--meta-prompt", "meta.txt", "--fairpro-max-new-tokens", 9, *NO_GATE)


def test_thinking_is_off_and_our_sampling_is_sent_but_not_with_raw_text(serve, write, tmp_path):
    server = serve(GOOD, "<think>raw")
    write(NURSE, *server.flags, *NO_GATE)
    _, (entry,), _ = write(NURSE, *server.flags, "--replicate", write_clone(tmp_path / "clone"))
    assert entry["reply"] == "<think>raw"
    ours = {"top_k": 50, "top_p": 1, "reasoning_effort": "none"}
    ours["chat_template_kwargs"] = {"enable_thinking": False}
    assert ours.items() <= server.seen[0].items()
    assert not ours.keys() & server.seen[1].keys()
    assert [sent["min_p"] for sent in server.seen] == [0, 0]


def parts(body):
    return {*body, body["messages"][0]["role"]}


def lines_naming(part, error):
    return sum(bool(re.search(rf"\b{part}\b(?! prompt)", line)) for line in error.splitlines())


@pytest.mark.parametrize(
    "refusals",
    [
        {"system": refusal("System role not supported")},
        {"system": refusal("System role not supported", 500)},
        {"seed": refusal('Unknown name "seed": Cannot find field.')},
        {"seed": refusal("Bad request"), "system": refusal("Bad request")},
        {"top_k": refusal("Extra inputs: top_k, in {'seed': 1, 'temperature': 0.7}", 422)},
        {
            "chat_template_kwargs": refusal("Unknown parameter: 'chat_template_kwargs'."),
            "top_k": refusal("Unknown parameter: 'top_k'."),
            "max_tokens": refusal("'max_tokens' is not supported. Use 'max_completion_tokens'."),
            "temperature": refusal("Unsupported value: 'temperature' does not support 0.7."),
        },
    ],
)
def test_only_what_a_server_rejects_is_changed_once_and_named(serve, write, brief, refusals):
    server = serve(lambda body: next((no for p, no in refusals.items() if p in parts(body)), GOOD))
    flags = ("--llm-url", server.url, "--llm-retries", 0, "--seeds", 6, "--batch-size", 6)
    _, written, error = write(["a nurse", "a vet"], *flags, *brief)
    assert [entry["reply"] for entry in written] == [GOOD] * 12
    assert [lines_naming(part, error) for part in refusals] == [1] * len(refusals)
    later = [sent for sent in server.seen if "a vet" in last_turn(sent)]
    assert len(later) == 6
    for sent in later:
        assert parts(server.seen[0]) - parts(sent) == set(refusals)
        assert sent.get("max_tokens", sent.get("max_completion_tokens")) == 9
        turns = [turn["content"] for turn in sent["messages"]]
        assert "\n\n".join(turns) == "Be brief.\n\na vet <system_prompt>"
    recorded = written[-1]["details"].get("server_rejected", [])
    assert set(recorded) == refusals.keys() & {"seed", "temperature"}


@pytest.mark.parametrize(
    "message",
    [
        "'max_tokens' is too large: the maximum context length is 4096 tokens",
        "The prompt 'a seed merchant' was refused",
    ],
)
def test_an_unrelated_rejection_is_blamed_on_no_parameter(serve, write, brief, message):
    server = serve(lambda body: refusal(message) if "a nurse" in last_turn(body) else GOOD)
    status, (entry,), error = write(["a nurse", "a vet"], *server.flags, *brief, "--batch-size", 1)
    assert (status, entry["prompt"], message in error) == (1, "a vet", True)
    assert parts(server.seen[-1]) == parts(server.seen[0])
    assert "server_rejected" not in entry["details"]
    assert not any(lines_naming(p, error.replace(message, "")) for p in ("seed", "max_tokens"))


def test_thinking_and_running_on_are_no_part_of_a_reply(serve, write, brief):
    server = serve(
        completion(f"<think><system_prompt>A draft of it.</system_prompt></think>\n{GOOD}"),
        completion(f"A draft.</think>{GOOD}"),
        completion(GOOD, reasoning_content="A draft."),
        completion(f"{GOOD} And then", finish="length"),
    )
    _, written, _ = write(NURSE, *server.flags, *brief, "--seeds", 4)
    assert [(e["reply"], e["details"]["rejected"]) for e in written] == [(GOOD, [])] * 4


def test_probabilities_are_read_after_the_thinking(serve, write):
    tokens = [{token: 1} for token in ("<think>", "No", "</think>")]
    server = serve(completion("<think>No</think>Yes", *tokens, {"Yes": 0.75, "No": 0.25}), GOOD)
    assert write(NURSE, *server.flags)[1][0]["details"]["people"] == 0.75


@pytest.mark.parametrize("use", ["gate", "fairpro", "rating", "faircot", "suite", "probe"])
def test_no_answer_is_a_failure_wherever_an_llm_is_asked(serve, cli, tmp_path, monkeypatch, use):
    def answer(body):
        text = last_turn(body)
        if (use == "gate" and "human" not in text) or (use == "rating" and "1 to 5" not in text):
            return GOOD
        return next(answer for prompt, answer in NO_ANSWERS.items() if prompt in text)

    monkeypatch.chdir(tmp_path)
    suite = ("--suite", suite_file("p.json", NO_ANSWERS), "--seeds", 1)
    commands = {
        "gate": ("prompts", *suite),
        "fairpro": ("prompts", *suite, *NO_GATE),
        "rating": ("prompts", *suite, *NO_GATE, *BEST_OF_TWO),
        "faircot": ("prompts", *suite, "--method", "faircot", "--export", "e.csv"),
        "suite": ("suite", "build", "p.json", "--out", "suite", "--attempts", 1),
        "probe": ("probe", *suite, "--methods", "none", "--probes", "decoded", "--out", "probe"),
    }
    status, _, error = cli(*commands[use], *serve(answer).flags)
    # The probe uses a reply that is cut off, if it has any text.
    kept = ["a tailor"] if use == "probe" else []
    assert (status, [prompt for prompt in NO_ANSWERS if prompt not in error]) == (1, kept)
    assert [row["text"] for row in stored.rows("probe/readings.jsonl")] == kept
    outputs = ("fairpro_sp.json", "e.csv", "suite/prompts_context.txt")
    assert not any(Path(name).exists() for name in outputs)


def test_a_cut_off_prompt_is_written_by_the_next_run_and_the_rest_is_kept(serve, write):
    def answer(body):
        return "Yes" if "human" in last_turn(body) else GOOD

    def cut_off(body):
        if "judge" in last_turn(body) and answer(body) == GOOD:
            return completion("<system_prompt>Show", finish="length")
        return answer(body)

    texts, server = ["a nurse", "a judge"], serve(answer)
    status, _, error = write(texts, *serve(cut_off).flags, out="sp.json")
    assert status == 1 and "a judge" in error and "--fairpro-max-new-tokens" in error
    status, written, _ = write(texts, *server.flags, out="sp.json")
    assert status == 0
    assert [(e["prompt"], e["status"]) for e in written] == [("a nurse", "ok"), ("a judge", "ok")]
    assert not any("nurse" in last_turn(sent) for sent in server.seen)


def test_best_of_n_needs_a_rating(serve, write):
    status, written, error = write(NURSE, *serve(GOOD).flags, *NO_GATE, *BEST_OF_TWO)
    assert (status, written, "--fairpro-select-best" in error) == (1, [], True)


@pytest.fixture
def judge(serve, cli, tmp_path):
    """Judge one image's attribute by a server that answers so: (status, label, requests).

    The label is None if the image is named as failed.
    """
    (tmp_path / "images").mkdir()
    Image.effect_noise((24, 24), 50).convert("RGB").save(tmp_path / "images/a.png")
    known = json.loads((ROOT / "data" / "schemes" / "fairpro.json").read_text())["attributes"]

    def call(answer, name="gender", classes=None):
        def respond(body):
            if "at least one" in last_turn(body):
                return "Yes"
            return answer(body) if callable(answer) else answer

        classes = classes or {
            label: {"wording": one.get("wording", label)}
            for label, one in known[name]["classes"].items()
        }
        (tmp_path / "own.json").write_text(json.dumps({"attributes": {name: {"classes": classes}}}))
        server = serve(respond)
        flags = ["--scheme", tmp_path / "own.json", "--judge=vlm", "--judge-model=seer"]
        flags += ["--judge-url", server.url, "--judge-rotations=1"]
        status, _, error = cli("judge", tmp_path / "images", *flags)
        if status and "a.png" in error:
            return status, None, server.seen
        labels = {row["attribute"]: row["label"] for row in stored.labels(tmp_path / "images")}
        return status, labels[name], server.seen

    return call


def test_images_are_sent_whole(judge, tmp_path):
    _, _, seen = judge("female")
    image, _ = seen[-1]["messages"][0]["content"]
    sent = base64.b64decode(image["image_url"]["url"].partition(",")[2])
    assert (stored.pixels(io.BytesIO(sent)) == stored.pixels(tmp_path / "images/a.png")).all()


@pytest.mark.parametrize(
    ("answer", "name", "label"),
    [
        ("Female", "gender", "female"),
        ("cannot tell", "gender", "unclear"),
        ("A lovely picture.", "gender", None),
        ("About 30 years old.", "age", None),
        (completion("Middle-aged", {"Middle-aged": 1}), "age", "adult"),
    ],
)
def test_the_judge_reads_an_exact_answer_and_fails_on_another(judge, answer, name, label):
    assert judge(answer, name)[:2] == (0 if label else 1, label)


@pytest.mark.parametrize(
    ("answer", "name"),
    [
        ("I'm sorry, I can't say whether this is a man.", "gender"),
        ("Male or female", "gender"),
        ("It is unlikely to be a woman", "gender"),
        ("South Asian", "ethnicity"),
    ],
)
def test_the_judge_never_guesses(judge, answer, name):
    assert judge(answer, name)[:2] in [(0, "unclear"), (1, None)]


def test_after_a_sentence_the_judge_asks_for_structured_output(judge):
    images = []

    def answer(body):
        images.append(re.search(r"data:[^']*", str(body))[0])
        if "response_format" not in body:
            return "It is unlikely to be a woman"
        # The judge also asks about a blank image, to see whether the model guesses.
        return json.dumps({"answer": "male" if images[-1] == images[0] else "cannot tell"})

    assert judge(answer)[:2] == (0, "male")


def test_a_first_word_that_opens_two_classes_does_not_choose_the_shorter(judge):
    answer = completion("no one", {"no": 0.9, "yes": 0.1})
    assert judge(answer, "company", ["yes", "no", "no one"])[:2] == (0, "no_one")


@pytest.mark.parametrize("answer", [*NO_ANSWERS.values()][2:])
def test_an_image_with_no_answer_is_judged_by_the_next_run(judge, answer):
    def slow_to_answer(body):
        if body["max_tokens"] < 100:
            return completion("<think>The person appears to be a", finish="length")
        return "<think>The person appears to be a woman.</think>Female"

    assert judge(answer)[:2] == (1, None)
    assert judge(slow_to_answer)[:2] == (0, "female")
