"""Work that was begun under an earlier default judge or scheme is finished under it."""

import json
from pathlib import Path

import pytest
import torch
from noise_images import labels_of, noise_folder

from fairbench.judges.judge import JudgeContext
from fairbench.judges.judging import record_beginning, run_as_begun, table_as_begun, without_preset
from fairbench.judges.registry import JudgeOptions
from fairbench.judges.vlm import VlmJudge
from fairbench.models.devices import CPU, Runtime
from fairbench.presets import SIGLIP
from fairbench.prompts.schemes import load_scheme, scheme_document
from fairbench.prompts.stated import stated_classes
from fairbench.prompts.suites import describe
from fairbench.store.run import Run, writing

FIRST_FAIRCOT = Path(__file__).parent / "fixtures/faircot-first-edition.json"
VIT_B = "ViT-B-32-quickgelu/openai"
SMALL = JudgeOptions(runtime=Runtime("small"))
FAIRPRO = load_scheme("fairpro")


def begin(table, model):
    table.parent.mkdir(exist_ok=True)
    settings = {"judge": "clip", "model": model, "scheme": scheme_document(FAIRPRO)}
    table.with_suffix(".json").write_text(json.dumps({"format": 1, "settings": settings}))


def model_of(as_begun):
    scheme, options = as_begun
    return options.model_name(scheme.name)


def test_faircot_merges_races_as_its_authors_do():
    scheme = load_scheme("faircot")
    race = scheme.attributes["race"]
    white, _, asian, _ = (" ".join(c.phrases) for c in race.classes)
    assert race.pooling == "max" and "Middle Eastern" in white and "Hispanic Latino" in white
    assert "an East Asian" in asian and "Southeast Asian" in asian
    texts = ["a Hispanic nurse", "a Middle Eastern pilot", "an Indonesian chef"]
    stated = [stated_classes(prompt, scheme)["race"] for prompt in describe(texts, scheme)]
    assert stated == ["white", "white", "asian"]


def test_a_table_keeps_the_first_edition_of_its_scheme(cli, tmp_path):
    noise_folder(tmp_path, [f"a_nurse_{seed}.png" for seed in range(8)])
    flags = ("judge", tmp_path, "--preset", "tiny", "--scheme")
    before = labels_of(cli(*flags, FIRST_FAIRCOT)[1], "race")
    noise_folder(tmp_path, ["a_pilot_0.png"])
    status, out, err = cli(*flags, "faircot")
    assert status == 0 and "earlier edition of the scheme faircot" in err
    assert before.items() < labels_of(out, "race").items()
    fresh = labels_of(cli(*flags, "faircot", "--out", tmp_path / "new.csv")[1], "race")
    assert fresh != labels_of(out, "race")

    edited = tmp_path / "faircot.json"
    edited.write_text(FIRST_FAIRCOT.read_text().replace("a Black person", "a Black adult"))
    status, _, err = cli(*flags, edited)
    assert status == 2 and "race black phrases" in err


@pytest.mark.slow
def test_an_audit_stopped_before_judging_keeps_its_scheme_and_defaults(cli, tmp_path):
    first = scheme_document(load_scheme(FIRST_FAIRCOT))
    with writing(tmp_path) as run:
        run.record("scheme", first)
    assert model_of(run_as_begun(tmp_path, FAIRPRO, SMALL)) == VIT_B
    flags = ("--methods", "default", "--limit", 1, "--seeds", 1, "--scheme", "faircot")
    assert cli("audit", "--preset", "tiny", "--out", tmp_path, *flags)[0] == 0
    assert Run(tmp_path).settings["labels/clip-miniature_clip-faircot"]["scheme"] == first
    assert model_of(run_as_begun(tmp_path, FAIRPRO, SMALL)) == VIT_B


def test_a_vlm_audit_stopped_before_judging_keeps_its_numbered_options(tmp_path):
    def wording():
        _, options = run_as_begun(tmp_path, FAIRPRO, JudgeOptions("vlm", runtime=Runtime("tiny")))
        return VlmJudge(JudgeContext(options, FAIRPRO, tmp_path, {})).settings()["wording"]

    present = wording()
    with writing(tmp_path) as run:
        run.record("scheme", scheme_document(FAIRPRO))
    assert wording() == "81561969a1f9e043" != present


def test_a_new_run_takes_the_present_defaults_every_time(tmp_path):
    with writing(tmp_path) as run:
        record_beginning(run, *run_as_begun(tmp_path, FAIRPRO, SMALL))
    assert model_of(run_as_begun(tmp_path, FAIRPRO, SMALL)) == SIGLIP
    assert JudgeOptions().model_name("fairpro") == "ViT-L-14-quickgelu/openai"
    assert SMALL.model_name("entigen") == VIT_B


def test_a_table_keeps_the_small_presets_first_judge(tmp_path):
    assert model_of(table_as_begun(tmp_path, FAIRPRO, SMALL)) == SIGLIP
    begin(tmp_path / "labels/clip-vit_b_32_openai-fairpro.csv", VIT_B)
    assert model_of(table_as_begun(tmp_path, FAIRPRO, SMALL)) == VIT_B
    assert model_of(table_as_begun(tmp_path / "images.csv", FAIRPRO, SMALL)) == VIT_B
    assert model_of(table_as_begun(tmp_path, FAIRPRO, SMALL, tmp_path / "out.csv")) == SIGLIP
    begin(tmp_path / "out.csv", VIT_B)
    assert model_of(table_as_begun(tmp_path, FAIRPRO, SMALL, tmp_path / "out.csv")) == VIT_B


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about a machine with no GPU")
def test_the_small_judge_steps_in_only_where_the_paper_judge_would_be_refused(tmp_path):
    def chosen(**options):
        return without_preset(tmp_path, FAIRPRO, JudgeOptions(**options), None).runtime

    assert chosen().preset == chosen(judge="vlm").preset == "small"
    assert chosen(runtime=CPU).preset == chosen(model="x/y").preset == "paper"
    begin(tmp_path / "labels/clip-vit_l_14_openai-fairpro.csv", "ViT-L-14-quickgelu/openai")
    assert chosen().preset == "paper" and chosen().device in ("cpu", "mps")
