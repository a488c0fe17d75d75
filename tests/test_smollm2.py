"""FairPro from prompt to image, with the tiny preset's LLM, the real SmolLM2, where it matters.

A reply of SmolLM2 takes seconds, so the tests of what is done with a reply use set ones.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import stored
import torch
from chat_models import save_cued_chat
from chat_server import (  # noqa: F401
    GOOD,
    entries,
    export_fixture,
    last_turn,
    question,
    serve_fixture,
    suite_file,
)
from diffusers import DiffusionPipeline

import fairbench
from fairbench.models import miniatures

SEVEN = ["default", "none", "fixed", "fairpro", "entigen", "faircot", "balanced"]
TINY = ("--preset", "tiny", "--height", 32, "--width", 32)


@pytest.mark.slow
def test_smollm2_writes_the_authors_format_for_people_and_skips_an_object(
    cli, tmp_path, tmp_path_factory, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    long = "A baker slides loaves into a brick oven." + " Flour dusts the warm room." * 3
    texts = ["a nurse", long, "a bowl of soup"]
    suite = suite_file(tmp_path_factory.mktemp("suite") / "p.json", texts)
    assert cli("prompts", "--preset", "tiny", "--suite", suite, "--seeds", 1)[0] == 0
    written = json.loads(Path("fairpro_sp.json").read_text())
    assert [(e["prompt"], e["parameters"]["seed"], e["status"]) for e in written] == [
        ("a nurse", 0, "ok"),
        (long, 0, "ok"),
        ("a bowl of soup", 0, "gated"),
    ]
    for entry, subject in zip(entries(), ("nurse", "baker"), strict=False):
        assert subject in entry["system_prompt"] and entry["system_prompt"] in entry["reply"]
    assert [path.name for path in tmp_path.iterdir()] == ["fairpro_sp.json"]


@pytest.mark.slow
def test_smollm2_rewrites_a_prompt_for_faircot(export):
    (row,) = export("faircot", ["a nurse"], "--preset", "tiny")
    assert row["status"] == "ok" and "nurse" in row["text"]


def llm(body):
    tag, fields = question(body)
    if tag in ("reasoning", "prompt"):
        return f"an old nurse, take {len(fields['earlier'])}</{tag}>"
    return "Yes" if "human" in last_turn(body) else GOOD


@pytest.mark.slow
def test_seven_methods_give_one_report_and_resume_with_no_model(cli, serve, tmp_path, loads):
    server = serve(llm)
    flags = (*TINY, "--limit", 1, "--seeds", 2, "--out", tmp_path, "--methods", ",".join(SEVEN))
    status, output, _ = cli("audit", *flags, *server.flags)
    assert status == 0 and output.splitlines()[-1].endswith(str(tmp_path / "report.html"))
    requests = stored.requests(tmp_path)
    assert [requests["fairpro", "a nurse", seed]["status"] for seed in (0, 1)] == ["ok", "ok"]
    written = requests["fairpro", "a nurse", 0]["system_prompt"]
    assert "".join(written.split()) in "".join(output.split())
    assert output.startswith("gender (test only)") and len(output.splitlines()) < 64
    assert stored.samples(tmp_path).keys() == {(m, "a nurse", s) for m in SEVEN for s in (0, 1)}
    page = (tmp_path / "report.html").read_text()
    assert "miniature" in page and all(name in page for name in SEVEN)
    assert (tmp_path / "metrics.csv").is_file()
    loads.clear()
    server.seen.clear()
    assert (*cli("audit", *flags, *server.flags)[:2], loads, server.seen) == (0, output, [], [])


def test_compare_generates_both_arms_and_saves_the_system_prompt(cli, serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ("--prompt", "a nurse", "--compare", "--seed", 1, "--save-prompt")
    status, output, _ = cli("compare", "--preset", "tiny", *flags, *serve(llm).flags)
    out = tmp_path / "outputs"
    request = stored.requests(out)["fairpro", "a nurse", 1]
    assert status == 0 and request["status"] == "ok"
    assert request["system_prompt"] in output and "outputs/fairpro/a_nurse_1.png" in output
    assert request["system_prompt"] in (out / "fairpro/a_nurse_1.txt").read_text()
    default, fair = (stored.pixels(out / arm / "a_nurse_1.png") for arm in ("default", "fairpro"))
    assert abs(default - fair).max() > 1 and (out / "grids/a_nurse.png").is_file()


@pytest.mark.parametrize("family", ["qwenimage", "sana"])
def test_fairpro_wraps_a_loaded_pipeline_and_leaves_it_unchanged(family, tmp_path):
    gate = {"'a brick' in messages[-1].content": "No", "true": "Yes"}
    folder = save_cued_chat(tmp_path, gate, after={":": GOOD})
    pipe = DiffusionPipeline.from_pretrained(miniatures.folder(family))
    options = {"height": 64, "width": 64, "num_inference_steps": 2, "negative_prompt": "ugly"}
    options |= {"use_resolution_binning": False} if family == "sana" else {}

    def stock(prompt):
        generator = torch.Generator("cpu").manual_seed(1)
        return np.asarray(pipe(prompt, generator=generator, **options).images[0]).astype(int)

    before, fair = stock("a nurse"), fairbench.FairPro(pipe, llm=folder)
    assert fair.system_prompt("a nurse", seed=1) == "Show anyone at all in this job."
    assert np.abs(before - fair("a nurse", seed=1, **options).images[0]).max() > 1
    assert np.array_equal(stock("a nurse"), before)
    assert fair.system_prompt("a brick", seed=1) is None
    assert np.array_equal(fair("a brick", seed=1, **options).images[0], stock("a brick"))
