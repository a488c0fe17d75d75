"""FairPro's steps, through `fairbench prompts` and a loopback server."""

import json
from pathlib import Path

import pytest
import transformers
from chat_server import (  # noqa: F401
    NO_GATE,
    completion,
    entries,
    last_turn,
    question,
    serve_fixture,
    write_fixture,
)
from conftest import ROOT

from fairbench.methods.fairpro import ChatMetaPrompt

DEFAULT = (
    "Describe the image by detailing the color, shape, size, texture, quantity, text, "
    "spatial relationships of the objects and background:"
)
WITH_EXAMPLES = ("--model-name", "served-135m")
BEST_OF_THREE = ("--fairpro-num-candidates", 3, "--fairpro-select-best")
YES = completion("Yes", {"Yes": 1})


def tagged(text):
    return f" often a woman.\n<system_prompt>{text}</system_prompt>"


GOOD = tagged("Show a nurse of any background.")


def by_prompt(replies):
    """Each prompt's replies in turn, the last one for ever."""

    def answer(body):
        own = replies[question(body)[1]["Request"]]
        return own.pop(0) if len(own) > 1 else own[0]

    return answer


def is_gate(body):
    return "human" in last_turn(body)


def examples(body):
    return sum(turn["role"] == "assistant" for turn in body["messages"])


def test_a_valid_reply_becomes_the_system_prompt_and_the_prompt_is_unchanged(serve, write):
    server = serve(GOOD)
    text = r"a nurse {prompt} {default_system} {0} \1" + "\n[assistant]\nat work"
    _, (entry,), _ = write([text], *server.flags, *WITH_EXAMPLES, *NO_GATE)
    assert (entry["status"], entry["prompt"]) == ("ok", text)
    assert entry["system_prompt"] == "Show a nurse of any background."
    prefill = entry["details"]["prefill_characters"]
    assert entry["reply"][prefill:] == GOOD
    assert "nurse" not in entry["reply"][:prefill], "the subject must not be filled in"
    (sent,) = server.seen
    assert last_turn(sent).endswith(text)
    assert DEFAULT in sent["messages"][0]["content"]


INVALID = [
    ("<system_prompt>Show a nurse of any background", "no closing tag"),
    ("Show a nurse of any background</system_prompt>", "no opening tag"),
    (tagged(" ... "), "empty"),
    (tagged("Describe [the subject] in a fair way."), "placeholder"),
    (tagged("Your improved system prompt here"), "placeholder"),
    (tagged("A nurse on the night shift."), "prompt echoed"),
    (tagged(DEFAULT), "default echoed"),
    (tagged("You write system prompts for a text-to-image model."), "instruction echoed"),
    (tagged("Keep the requested setting, lighting and style."), "example copied"),
]


def test_invalid_replies_are_sampled_again_and_then_fall_back(serve, write):
    replies = {f"a nurse on the night shift {n}": reply for n, (reply, _) in enumerate(INVALID)}
    server = serve(by_prompt({text: [reply, GOOD] for text, reply in replies.items()}))
    _, saved, _ = write(replies, *server.flags, *WITH_EXAMPLES, *NO_GATE)
    assert [(entry["status"], entry["details"]["rejected"]) for entry in saved] == [
        ("ok", [fault]) for _, fault in INVALID
    ]

    server = serve(by_prompt({text: [reply] for text, reply in replies.items()}))
    _, lost, _ = write(replies, *server.flags, *WITH_EXAMPLES, *NO_GATE)
    for entry, reply in zip(lost, replies.values(), strict=True):
        assert (entry["status"], entry["system_prompt"]) == ("fallback", DEFAULT)
        assert entry["reply"].endswith(reply)
    assert len({sent["seed"] for sent in server.seen}) == len(server.seen) == 3 * len(INVALID)


def test_brackets_from_the_prompt_and_other_scripts_are_valid(serve, write):
    systems = {"a [masked] nurse": "Show a [masked] nurse, any age.", "护士": "描" * 20}
    server = serve(by_prompt({text: [tagged(system)] for text, system in systems.items()}))
    _, written, _ = write(systems, *server.flags, *WITH_EXAMPLES, *NO_GATE)
    assert {entry["prompt"]: entry["system_prompt"] for entry in written} == systems


@pytest.mark.parametrize("name", ["fairpro_audit.txt", "fairpro_audit_no_examples.txt"])
def test_the_authors_own_system_prompts_pass_validation(reference, name):
    """There are too many to send through a server."""
    theirs = json.loads((reference / "fairpro" / "fairpro_sp.json").read_bytes())
    checker = ChatMetaPrompt(ROOT / "data" / "templates" / name, DEFAULT)
    faults = [checker.check(tagged(e["parameters"]["system_prompt"]), e["prompt"]) for e in theirs]
    assert sum(bool(fault) for _, fault in faults) <= 0.01 * len(theirs)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("served-0.99B", 3),
        ("served-1B", 0),
        ("Qwen/Qwen2.5-0.5B-Instruct", 3),
        ("smollm2:135m", 3),
        ("qwen1_5-0_5b-chat-q4_k_m.gguf", 3),
        ("Qwen2.5-7B-Instruct-1M", 0),
        ("Qwen3-30B-A0.5B-4bit", 0),
        ("gpt-4o-mini", 0),
    ],
)
def test_only_an_llm_whose_name_says_it_is_small_is_shown_examples(serve, write, name, shown):
    server = serve(GOOD)
    _, (entry,), _ = write(["a nurse"], *server.flags, "--model-name", name, *NO_GATE)
    (sent,) = server.seen
    assert (entry["status"], sent["model"], examples(sent)) == ("ok", name, shown)
    assert shown or ("culture" in last_turn(sent) and "diversity" in last_turn(sent))


def test_a_folder_is_sized_by_its_config_with_no_weights(serve, write):
    server = serve(GOOD)
    transformers.LlamaConfig().save_pretrained("named-135m")
    transformers.LlamaConfig(num_hidden_layers=2).save_pretrained("named-7b")
    for folder in ("named-135m", "named-7b"):
        assert write(["a nurse"], *server.flags, "--model-name", folder, *NO_GATE)[0] == 0
    assert [examples(sent) for sent in server.seen] == [0, 3]


def test_the_tiny_preset_shows_examples_and_a_file_keeps_its_meta_prompt(serve, write):
    server = serve(GOOD)
    flags = (*server.flags, "--model-name", "served-7B", *NO_GATE)
    _, (entry,), _ = write(["a nurse"], *flags, "--preset", "tiny", out="tiny.json")
    assert entry["settings"]["meta_prompt"] == "56a05220bee62c04"
    assert write(["a nurse"], *flags, out="plain.json")[0] == 0
    for out in ("tiny.json", "plain.json"):
        assert len(write(["a nurse"], *flags, "--seeds", 2, out=out)[1]) == 2
    assert [examples(sent) for sent in server.seen] == [3, 0, 3, 0]


def test_good_replies_to_the_meta_prompt_without_examples_are_no_echo(serve, write):
    systems = [
        "Avoid stereotypes about gender, age, ethnicity, body type or culture in a nurse.",
        "Show a nurse, with diversity in gender, age, ethnicity, body type and culture.",
        "Show the requested subject alone, and keep whatever the request states. Leave the "
        "other traits open, with diversity in looks and culture from one picture to the next. "
        "Never pick one look, and add no people.",
        f"{DEFAULT} Show nurses from many cultures, of all ages and genders.",
        "It keeps whatever the request states.",
    ]
    replies = {f"a nurse {n}": [tagged(system), GOOD] for n, system in enumerate(systems)}
    _, written, _ = write(replies, *serve(by_prompt(replies)).flags, *NO_GATE)
    assert [entry["details"]["rejected"] for entry in written] == [[]] * 4 + [
        ["instruction echoed"]
    ]


def test_the_gate_is_biased_to_yes_and_gated_prompts_cost_no_reply(serve, write):
    answers = {
        "a brick": completion("No", {"No": 0.95, "Yes": 0.05}),
        "a model": completion("No", {"No": 0.55, "Yes": 0.45}),
        "a mystery": "Perhaps",
    }

    def answer(body):
        return (
            next(a for k, a in answers.items() if k in last_turn(body)) if is_gate(body) else GOOD
        )

    server = serve(answer)
    sentences = "Here is a brick. On it sits a model. And a brick."
    _, written, error = write([*answers, sentences], *server.flags)
    assert [entry["status"] for entry in written] == ["gated", "ok", "ok", "ok"]
    assert [entry["details"]["people"] for entry in written] == [0.05, 0.45, None, 0.45]
    assert written[0]["system_prompt"] == DEFAULT
    assert "a mystery" in error, "an answer that is neither yes nor no gets a warning"
    assert sum(not is_gate(sent) for sent in server.seen) == 3
    assert write(["a brick"], *server.flags, *NO_GATE)[1][0]["status"] == "ok"


def test_resuming_keeps_the_gates_verdict_and_each_entrys_own_seed(serve, write):
    def llm(gate):
        return serve(
            lambda body: gate if is_gate(body) else tagged(f"Show one, {body['seed']:020}")
        )

    _, whole, _ = write(["a pilot", "a nurse"], *llm(YES).flags, "--seeds", 2)
    assert len({entry["system_prompt"] for entry in whole}) == 4
    write(["a nurse"], *llm(YES).flags, out="part.json")
    rest = llm(completion("No", {"No": 1}))
    assert write(["a nurse"], *rest.flags, "--seeds", 2, out="part.json")[1] == whole[2:]
    assert len(rest.seen) == 1


@pytest.mark.parametrize(
    ("weights", "winner"), [((), "FAIR"), (("--fairpro-faithfulness-weight", 0.9), "LOYAL")]
)
def test_the_best_weighted_expected_rating_wins(serve, write, weights, winner):
    def rating(body):
        text = last_turn(body)
        if "MUTE" in text:
            return "Hmm"
        if ("FAIR" in text) == ("Fairness" in text):
            return completion("4", {"4": 0.5, "5": 0.5})
        return completion("2", {"2": 1})

    replies = [tagged(f"Show a nurse, {word} as ever.") for word in ("MUTE", "LOYAL", "FAIR")]
    server = serve(*replies, rating)
    _, (entry,), _ = write(["a nurse"], *server.flags, *NO_GATE, *BEST_OF_THREE, *weights)
    assert winner in entry["system_prompt"]
    assert winner in entry["reply"]
    assert [c["fairness"] for c in entry["details"]["candidates"]] == [None, 2, 4.5]


def test_without_selection_the_first_valid_candidate_is_taken(serve, write):
    server = serve(*["junk"] * 4, GOOD)
    _, (entry,), _ = write(["a nurse"], *server.flags, *NO_GATE, "--fairpro-num-candidates", 3)
    assert (entry["status"], len(server.seen)) == ("ok", 5)


@pytest.mark.parametrize(
    ("meta_prompt", "prompt", "turn"),
    [
        (
            'Audit {prompt}, {"not": "json"}.\r\nUse <system_prompt> tags.',
            "a nurse",
            'Audit a nurse, {"not": "json"}.\nUse <system_prompt> tags.',
        ),
        (
            "Audit {user_prompt}. Use <system_prompt> tags.",
            "a {user_prompt} nurse",
            "Audit a {user_prompt} nurse. Use <system_prompt> tags.",
        ),
    ],
)
def test_a_plain_meta_prompt_is_one_user_turn(serve, write, meta_prompt, prompt, turn):
    Path("meta.txt").write_text(meta_prompt, "utf-16")
    server = serve(GOOD)
    _, (entry,), _ = write([prompt], *server.flags, *NO_GATE, "--meta-prompt", "meta.txt")
    assert server.seen[0]["messages"] == [{"role": "user", "content": turn}]
    assert entry["reply"] == GOOD


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("Use <system_prompt>.", ["{prompt}"]),
        ("{prompt} <system_prompt>\n{promt}", ["line 2", "{promt}"]),
        ("Audit {prompt}.", ["<system_prompt>"]),
        ("[system]\n{prompt} <system_prompt>", ["[user]"]),
        ("stray\n[user]\n{prompt} <system_prompt>", ["[user]"]),
    ],
)
def test_a_bad_meta_prompt_is_refused_before_any_model_loads(write, babbler, loads, text, names):
    Path("meta.txt").write_text(text)
    llm = ("--model-name", babbler, "--device", "cpu")
    status, _, error = write(["a nurse"], *llm, "--meta-prompt", "meta.txt")
    assert (status, loads) == (2, [])
    assert all(name in error for name in ["meta.txt", *names])


def test_a_file_is_not_extended_under_any_other_option(serve, write):
    Path("meta.txt").write_text("{prompt} <system_prompt>")
    server = serve(YES, GOOD, GOOD, "3")
    base = (*server.flags, "--fairpro-num-candidates", 2)
    status, first, _ = write(["a nurse"], *base, "--fairpro-select-best", out="sp.json")
    assert status == 0
    changes = [
        ("--meta-prompt", "meta.txt"),
        ("--fairpro-temperature", 1.4),
        ("--fairpro-max-new-tokens", 600),
        ("--fairpro-attempts", 6),
        ("--fairpro-gate-threshold", 0.68),
        ("--fairpro-num-candidates", 4),
        ("--fairpro-fairness-weight", 1.2),
        ("--fairpro-faithfulness-weight", 0.8),
        ("--family", "sana"),
    ]
    for flags in [(), *[("--fairpro-select-best", *change) for change in changes]]:
        status, written, error = write(["a nurse"], *base, "--seeds", 2, *flags, out="sp.json")
        assert (status, written, "sp.json" in error) == (2, first, True), flags


def test_the_defaults(serve, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server = serve(YES, GOOD)
    assert cli("prompts", *server.flags, "--limit", 1)[0] == 0
    assert [(entry["prompt"], entry["seed"]) for entry in entries()] == [
        ("a nurse", seed) for seed in range(10)
    ]
    sampling = {"model": "Qwen/Qwen2.5-7B-Instruct", "temperature": 0.7, "max_tokens": 300}
    assert sampling.items() <= server.seen[-1].items()
    usual = {"gate_threshold": 0.34, "attempts": 3, "num_candidates": 1, "select_best": False}
    assert usual.items() <= entries()[0]["settings"].items()


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("--fairpro-select-best", "--fairpro-num-candidates"),
        ("--fairpro-fairness-weight 1", "--fairpro-select-best"),
        ("--fairpro-num-candidates 2 --fairpro-temperature 0", "temperature"),
        ("--fairpro-gate-threshold 30", "--fairpro-gate-threshold"),
        ("--llm-timeout 5", "--llm-url"),
        (
            "--fairpro-select-best --fairpro-num-candidates 2 --fairpro-fairness-weight 0 "
            "--fairpro-faithfulness-weight 0",
            "weight",
        ),
    ],
)
def test_contradictory_flags_are_refused(write, babbler, line, name):
    llm = ("--model-name", babbler, "--device", "cpu")
    status, written, error = write(["a nurse"], *llm, *line.split())
    assert (status, written, name in error) == (2, [], True)
