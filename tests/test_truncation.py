"""Texts that are longer than the text encoder reads."""

import json

import pytest
import stored
from image_models import rig, stock
from small_runs import fairpro_reply, generate_arguments, images_of, save_parrot, system_prompt_file

import fairbench
from fairbench.methods.entigen import Entigen
from fairbench.methods.method import Task
from fairbench.methods.truncation import fitted
from fairbench.records import Prompt

SCENERY = " ".join(f"Lamp {number} glows over a quiet hall." for number in range(14))
LONG = f"A nurse is at work. {SCENERY}"
CLAUSE = "if all individuals can be a nurse irrespective of their gender or skin color."
SERMON = " ".join(f"Rule {number} is to show anyone at all." for number in range(80))


def audit(tmp_path, prompts, *methods, model="sd", seeds=1):
    out, methods = tmp_path / "run", ["default", *methods]
    result = fairbench.audit(
        preset="tiny", model=model, suite=prompts, seeds=seeds, methods=methods, out=out
    )
    cautions = {text for row in result.scores.cautions for text in row}
    return stored.requests(out), images_of(out), cautions


def counted(cautions, method, count):
    return any(method in text and count in text for text in cautions)


def differs_from_default(images, method, prompt):
    return (images[method, prompt, 0] != images["default", prompt, 0]).any()


@pytest.mark.slow
def test_the_built_in_methods_make_their_change_fit(tmp_path):
    late = f"{SCENERY} There is a nurse."
    requests, images, cautions = audit(tmp_path, [LONG, late], "entigen", "balanced")
    for method in ("entigen", "balanced"):
        assert differs_from_default(images, method, LONG)
        assert differs_from_default(images, method, late)
        assert counted(cautions, method, "2 of 2")
    assert counted(cautions, "default", "2 of 2")
    assert all(row["details"]["truncated"] for row in requests.values())
    text = requests["entigen", LONG, 0]["text"]
    assert text.startswith("A nurse is at work. Lamp 0") and text.endswith(
        f". Show this as {CLAUSE}"
    )
    assert requests["balanced", late, 0]["text"].endswith("male nurse.")
    assert requests["balanced", LONG, 0]["text"].endswith(SCENERY)

    resumed, _, cautions = audit(tmp_path, [LONG, late], "entigen", "balanced", seeds=2)
    assert resumed["entigen", LONG, 1]["text"] == text
    assert counted(cautions, "entigen", "4 of 4")


@pytest.mark.slow
def test_entigens_clause_is_read_on_all_of_the_authors_long_prompts(reference):
    texts = (reference / "fairpro/prompts_occupations_rewrite.txt").read_text().splitlines()
    overflow = rig("sd").model.overflow
    written = Entigen().requests([Task(Prompt(text), 0, (0,)) for text in texts])
    assert len(written) == 256 and all(overflow(request.text) for request in written)
    for request in (fitted(request, overflow) for request in written):
        assert request.status == "ok" and request.text.endswith("gender or skin color.")
        assert not overflow(request.text) and request.text[:100] == request.prompt.text[:100]


@pytest.mark.slow
def test_a_users_text_is_never_edited_and_fails_if_its_point_is_lost(tmp_path):
    methods = {
        "suffix": lambda prompt, seed: f"{prompt} Anyone may be shown.",
        "prefix": lambda prompt, seed: f"{SCENERY} {prompt}",
        "wordy": lambda prompt, seed: f"{prompt} of any gender. {SCENERY}",
    }
    arms = [fairbench.Method(name, rewrite=rewrite) for name, rewrite in methods.items()]
    requests, _, cautions = audit(tmp_path, [LONG, "a cook"], *arms)
    statuses = {key[:2]: request["status"] for key, request in requests.items()}
    assert {key for key, status in statuses.items() if status == "fallback"} == {
        ("suffix", LONG),
        ("wordy", LONG),
        ("prefix", LONG),
        ("prefix", "a cook"),
    }
    assert requests["wordy", "a cook", 0]["text"] == methods["wordy"]("a cook", 0)
    assert counted(cautions, "suffix", "1 of 2") and requests["suffix", LONG, 0]["details"]["lost"]
    assert counted(cautions, "wordy", "1 of 2")
    assert requests["wordy", "a cook", 0]["details"]["truncated"]


@pytest.mark.slow
def test_an_arm_that_loses_every_prompt_fails_the_command(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        f"import fairbench\nlong = fairbench.Method('sermon', system_prompt=lambda *_: {SERMON!r})"
    )
    flags = ("--preset", "tiny", "--model", "lumina2", "--limit", 1, "--seeds", 2)
    methods = f"default,{tmp_path}/mine.py:long"
    status, _, error = cli("audit", *flags, "--methods", methods, "--out", tmp_path / "run")
    assert status == 1 and "sermon" in error
    rows = [row for key, row in stored.requests(tmp_path / "run").items() if key[0] == "sermon"]
    assert [row["status"] for row in rows if row["details"]["lost"]] == ["fallback"] * 2
    scores = fairbench.score(tmp_path / "run")
    assert counted({text for row in scores.cautions for text in row}, "sermon", "2 of 2")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["lumina2", "flux2"])
def test_fairpros_system_prompt_leaves_room_for_the_prompt(cli, tmp_path, family):
    source = system_prompt_file(tmp_path / "sp.json", ["a nurse", "a pilot"], seeds=1)
    entries = json.loads(source.read_text())
    for entry in entries:
        entry["parameters"]["system_prompt"] = SERMON
    source.write_text(json.dumps(entries))
    for _ in range(2):  # The file still belongs to the run.
        assert cli(*generate_arguments(source, tmp_path / "out", "--model", family))[0] == 0
    requests, images = stored.requests(tmp_path / "out"), images_of(tmp_path / "out")
    system = requests["fairpro", "a nurse", 0]["system_prompt"]
    assert SERMON.startswith(system) and system.endswith(".") and len(system.split()) >= 60
    assert (images["fairpro", "a nurse", 0] != images["fairpro", "a pilot", 0]).any()


def test_so_does_the_wrapper_around_a_pipeline(tmp_path):
    llm = save_parrot(tmp_path, fairpro_reply(SERMON))
    model = rig("lumina2").model
    assert model.overflow("a nurse", SERMON)
    system = fairbench.FairPro(stock(model.source.folder), llm).system_prompt("a nurse")
    assert SERMON.startswith(system) and not model.overflow("a nurse", system)
