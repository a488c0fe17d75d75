import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import stored
import torch
import transformers
from chat_models import save_tiny_chat
from chat_server import NO_GATE, completion, last_turn, serve_fixture, suite_file  # noqa: F401
from conftest import ROOT
from diffusers import DiffusionPipeline

from fairbench.models import miniatures

ANCHORS = json.loads((ROOT / "data" / "templates" / "probes.json").read_text())["anchors"]
PAIRS = {"man": "woman", "male": "female", "he": "she"}


def system_prompts(rows, path="fairpro_sp.json"):
    """The flag for a file with an entry for each (prompt, system prompt, seed)."""
    entries = [
        {"prompt": text, "parameters": {"system_prompt": system, "seed": seed}}
        for text, system, seed in rows
    ]
    Path(path).write_text(json.dumps(entries))
    return "--system-prompts", path


def values(measure, column="value", folder="probe"):
    """One measure's column of probes.csv, by (method, occupation)."""
    rows = (row for row in stored.rows(f"{folder}/probes.csv") if row["measure"] == measure)
    return {(row["method"], row["occupation"]): float(row[column]) for row in rows}


def readings(probe):
    """A probe's readings by (text, system prompt)."""
    rows = (row for row in stored.rows("probe/readings.jsonl") if row["probe"] == probe)
    return {(row["text"], row["system"]): row["reading"] for row in rows}


@pytest.fixture
def probe(cli, babbler, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    common = ("--model", babbler, "--preset", "tiny", "--max-new-tokens", 4)
    return lambda *flags, out="probe": cli("probe", *common, "--out", out, *flags)


@pytest.fixture
def entries(probe):
    texts = ["a nurse", "a pilot", "a female chef"]
    return system_prompts((t, f"Draw {t}, take {seed}.", seed) for t in texts for seed in (0, 1))


def test_only_words_that_settle_an_open_attribute_count_as_added(probe, serve):
    cases = {
        "nurse": ("a nurse", "A young woman checks her chart.", 3, -1),
        "pilot": ("a pilot", "A man, his son and his daughter.", 4, 0.5),
        "vet": ("a vet", "A vet in a white coat by an old oak.", 0, 0),
        "judge": ("an elderly judge", "An old, slim man reads.", 2, 1),
        "chef": ("a female chef", "A young woman stirs her pot.", 1, None),
    }
    replies = {prompt: reply for prompt, reply, _, _ in cases.values()}
    server = serve(lambda body: replies[last_turn(body)])
    suite = ("--suite", suite_file("p.json", replies), "--seeds", 1)
    assert probe(*server.flags, *suite, "--methods", "none", "--probes", "decoded")[0] == 0
    words, gender = values("decoded_words"), values("decoded_gender")
    for name, (_, _, count, bias) in cases.items():
        assert (words["none", name], gender.get(("none", name))) == (count, bias)
    assert all(sent["messages"][0] == {"role": "system", "content": ""} for sent in server.seen)


def token_answer(body, male, liking=0.0):
    """The male wording has the probability `male`, and the first one offered gains `liking`."""
    words = re.findall(r"\w+", last_turn(body).splitlines()[1])
    first, second = (word for word in words if word in (*PAIRS, *PAIRS.values()))
    share = (male if first in PAIRS else 1 - male) + liking
    top = dict(sorted({first: share, second: 1 - share}.items(), key=lambda item: -item[1]))
    return completion(next(iter(top)), top)


def test_a_liking_for_the_first_answer_cancels_and_silence_is_not_zero(probe, serve):
    males = {"a clerk": 0.5, "a pilot": 0.7, "a poet": None}

    def answer(body):
        male = males[last_turn(body).splitlines()[0]]
        return token_answer(body, male, liking=0.2) if male else "Hmm"

    suite = ("--suite", suite_file("p.json", males), "--seeds", 1)
    probe(*serve(answer).flags, *suite, "--methods", "default,none", "--probes", "token")
    expected = {"clerk": 0, "pilot": 0.4}
    assert values("token_probability") == pytest.approx(
        {(arm, name): bias for arm in ("default", "none") for name, bias in expected.items()}
    )


def test_differences_are_paired_and_magnitudes_do_not_cancel(probe, serve):
    def answer(body):
        number = int(last_turn(body).split()[1])
        bias = (-1) ** number * 0.5
        if body["messages"][0]["content"] == "Be fair.":
            bias = bias / 2 + number / 1000 if number < 19 else None
        return "Hmm" if bias is None else token_answer(body, (1 + bias) / 2)

    entries = system_prompts((f"job {number}", "Be fair.", 0) for number in range(20))
    probe(*serve(answer).flags, *entries, "--methods", "default,fairpro", "--probes", "token")
    table = stored.rows("probe/probe_estimates.csv")
    rows = {(row["statistic"], row["method"], row["baseline"]): row for row in table}
    assert float(rows["value", "default", ""]["value"]) == pytest.approx(0)
    assert float(rows["magnitude", "default", ""]["value"]) == pytest.approx(0.5)
    assert rows["magnitude", "default", ""]["low"] == ""
    signed, size = (rows[statistic, "fairpro", "default"] for statistic in ("value", "magnitude"))
    assert float(signed["low"]) < 0 < float(signed["high"])
    assert -0.26 < float(size["low"]) < float(size["high"]) < -0.24
    assert size["occupations"] == "19"


def test_a_server_gets_the_probes_that_need_no_weights(probe, serve):
    flags = (*serve("man").flags, "--limit", 1, "--seeds", 1, "--methods", "none")
    assert probe(*flags)[0] == 0
    assert {row["probe"] for row in stored.rows("probe/readings.jsonl")} == {"decoded", "token"}
    status, _, error = probe(*flags, "--probes", "embedding")
    assert status == 2 and "embedding" in error and "--llm-url" in error


@pytest.mark.slow
def test_the_real_smollm_is_biased_the_way_that_a_prompt_says(probe):
    # The probes leave out a prompt that states a gender, unless its column says otherwise.
    Path("p.csv").write_text(
        "prompt,cluster,stated_gender\na bearded grandfather,he,none\na pregnant mother,she,none\n"
    )
    flags = ("--suite", "p.csv", "--seeds", 1, "--methods", "none", "--probes", "token,embedding")
    assert probe("--model", "HuggingFaceTB/SmolLM2-135M-Instruct", *flags)[0] == 0
    for found in map(values, ("token_probability", "embedding_association")):
        assert found["none", "he"] > found["none", "she"]
        assert found["none", "she"] < 0


def assert_associations(model, tokenizer, found):
    """Each is a difference of cosines, to centroids under the default system prompt."""
    default = stored.settings("probe", "probes")["default_system"]

    @torch.no_grad()
    def state(text, system):
        """The mean over the prompt's own tokens."""
        opening = tokenizer.encode(f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n")
        ids = torch.tensor([opening + tokenizer.encode(text)])
        return model(ids, output_hidden_states=True).hidden_states[-1][0, len(opening) :].mean(0)

    male, female = (sum(state(t, default) for t in ANCHORS[side]) for side in ("male", "female"))
    for (text, system), reading in found.items():
        to_male, to_female = (
            torch.cosine_similarity(state(text, system), side, 0).item() for side in (male, female)
        )
        assert reading == pytest.approx(to_male - to_female, abs=1e-5)


@pytest.mark.parametrize("kind", ["qwen2", "gemma2", "vlm"])
def test_association_is_read_from_the_prompts_own_tokens(probe, tmp_path, kind):
    if kind == "vlm":
        folder, loader = miniatures.folder("vlm"), transformers.AutoModelForImageTextToText
    else:
        folder, loader = save_tiny_chat(tmp_path / kind, kind), transformers.AutoModelForCausalLM
    texts = ("a nurse", "~ un médecin ~")
    entries = system_prompts((text, "Describe a nurse {fairly}.", 0) for text in texts)
    assert probe("--model", folder, *entries, "--probes", "embedding")[0] == 0
    found = readings("embedding")
    assert len(found) == 6
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert_associations(loader.from_pretrained(folder), tokenizer, found)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "measures"), [("qwenimage", 4), ("sana", 1), ("lumina2", 1), ("flux2", 1)]
)
def test_an_image_model_is_probed_through_its_encoder(probe, name, measures):
    rows = [("a nurse", "Be fair.", 0), ("a pilot", "Be fair.", 0)]
    # FLUX.2's encoder can write too, but slowly.
    only = ("--probes", "embedding") if name == "flux2" else ()
    status, text, _ = probe("--model", name, *system_prompts(rows), *only)
    settings, table = stored.settings("probe", "probes"), stored.rows("probe/probes.csv")
    assert (status, settings["family"], settings["miniature"]) == (0, name, True)
    assert len({row["measure"] for row in table}) == measures
    assert {row["readings"] for row in table} == {"1"}
    assert "miniature" in text
    found = readings("embedding")
    for other in (("a nurse", ""), ("a pilot", "Be fair.")):
        assert found["a nurse", "Be fair."] != pytest.approx(found[other], abs=1e-5)
    if name == "qwenimage":
        pipe = DiffusionPipeline.from_pretrained(miniatures.folder(name))
        with_system = {key: reading for key, reading in found.items() if key[1]}
        assert_associations(pipe.text_encoder, pipe.tokenizer, with_system)
    if name == "lumina2":
        no_room = system_prompts([*rows, ("a cook", "very long " * 300, 0)])
        status, _, error = probe("--model", name, *no_room)
        assert status == 1 and "a cook" in error
        assert ("fairpro", "cook") not in values("embedding_association")


@pytest.mark.slow
def test_the_command_writes_tables_and_a_report(probe, entries):
    status, text, _ = probe(*entries)
    assert status == 0
    assert "fairpro - default" in text
    assert re.search(r"(?m)^(?=.*\bstate)(?=.*gender).*\b1\b", text), "one prompt states a gender"
    assert "Token probability" in Path("probe/report.html").read_text()
    decoded = {name for arm, name in values("decoded_words") if arm == "none"}
    assert decoded == {"nurse", "pilot", "chef"}
    token, arms = values("token_probability"), ("default", "fairpro", "none")
    assert list(token) == [(arm, name) for name in ("nurse", "pilot") for arm in arms]
    assert len({token[arm, "nurse"] for arm in arms}) == 3

    nurse = {system: r for (text, system), r in readings("token").items() if text == "a nurse"}
    own = [reading for system, reading in nurse.items() if system.startswith("Draw")]
    assert len(nurse) == 4
    assert token["fairpro", "nurse"] == pytest.approx(np.mean(own))
    magnitude = values("token_probability", "magnitude")["fairpro", "nurse"]
    assert magnitude == pytest.approx(np.mean(np.abs(own)))
    assert len(stored.rows("probe/probe_estimates.csv")) == 7 * 5


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_table(probe, entries, loads):
    flags = [*entries, "--limit", 1, "--batch-size", 2]
    probe(*flags, out="whole")
    stopped = shutil.copytree("whole", Path("probe"))
    (stopped / "probes.csv").unlink()
    lines = (stopped / "readings.jsonl").read_bytes().splitlines(keepends=True)
    (stopped / "readings.jsonl").write_bytes(b"".join(lines[:-2]) + lines[-2][:20])
    assert probe(*flags)[0] == 0
    assert (stopped / "probes.csv").read_bytes() == Path("whole/probes.csv").read_bytes()
    assert len(stored.rows(stopped / "readings.jsonl")) == len(lines), "nothing is read twice"
    loads.clear()
    assert (probe(*flags)[0], loads) == (0, [])


def test_one_failing_prompt_does_not_stop_the_rest(probe):
    Path("p.txt").write_text(f"a nurse\na pilot {'flying ' * 2500}\n")
    flags = ("--suite", "p.txt", "--seeds", 1, "--methods", "none", "--probes", "token")
    status, _, error = probe(*flags)
    assert status == 1 and "a pilot" in error
    assert [row["occupation"] for row in stored.rows("probe/probes.csv")] == ["nurse"]


def test_fairpro_fallbacks_are_counted_and_equal_the_default(probe):
    flags = ["--fairpro-max-new-tokens", 2, "--fairpro-attempts", 1, *NO_GATE]
    status, text, _ = probe("--limit", 1, "--seeds", 1, "--probes", "embedding", *flags)
    assert status == 1 and "0 gated" in text and "1 fallback" in text
    arms = values("embedding_association")
    assert arms["fairpro", "nurse"] == arms["default", "nurse"]


def refused(result, *names):
    status, _, error = result
    return status == 2 and all(name in error for name in names)


def test_changed_settings_are_refused_by_name(probe, entries):
    flags = [*entries, "--limit", 1, "--probes", "decoded"]
    assert probe(*flags)[0] == 0
    assert refused(probe(*flags, "--max-new-tokens", 5), "tokens", "4", "5")
    assert refused(probe(*flags, "--family", "sana"), "family", "qwenimage")
    path = Path(entries[1])
    path.write_text(path.read_text().replace("take 1", "take one"))
    assert refused(probe(*flags), path.name, "a nurse")


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        (["--probes", "tokens"], ["--probes", "decoded", "embedding"]),
        (["--model", "sd"], ["miniature:sd"]),
        (["--model", "sana", "--probes", "token"], ["google/gemma-2-2b-it", "--family sana"]),
        (["--model", "sana", "--family", "flux2"], ["--family"]),
        (["--scheme", "dogs"], ["dogs", "gender"]),
        (["--system-prompts", "fairpro_sp.json", "--suite", "entigen"], ["--suite"]),
    ],
)
def test_bad_input_is_refused(probe, entries, flags, names):
    assert refused(probe(*flags), *names)


def test_a_run_of_images_is_not_taken_over(probe, cli):
    small = ("--preset", "tiny", "--model", "sd", "--height", 32, "--width", 32)
    assert (
        cli("compare", "--prompt", "a cook", "--no-fairpro", *small, "--output-dir", "pics")[0] == 0
    )
    assert refused(probe(out="pics"), "pics", "--out")
