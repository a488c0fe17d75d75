"""A long run first takes one prompt through every stage."""

from pathlib import Path

import pytest
import stored
import torch
from safetensors.torch import save_file
from small_runs import QUICK

LONG = ("--preset", "tiny", "--suite", "fairpro-1", "--limit", 13, "--seeds", 2, "--out", "run")
BROKEN = """
import fairbench
import PIL.Image

black = fairbench.Method("black", generate=lambda pipe, **a: PIL.Image.new("RGB", (32, 32)))
misfit = fairbench.Method("misfit", lora="misfit.safetensors")
"""


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(BROKEN)
    tensors = {f"transformer.nowhere.lora_{side}.weight": torch.ones(2, 2) for side in "AB"}
    save_file(tensors, "misfit.safetensors")


@pytest.mark.parametrize("name", ["misfit", "black"])
def test_an_arm_that_cannot_generate_stops_the_audit_before_the_other_arms_images(cli, name):
    status, _, error = cli("audit", *LONG, *QUICK, "--methods", f"default,mine.py:{name}")
    assert status and name in error.split("error:")[-1]
    assert 1 <= sum(key[0] == "default" for key in stored.samples("run")) <= 3


def out_of_memory(*_, **__):
    raise RuntimeError("CUDA out of memory")


def test_a_judge_that_cannot_load_stops_the_audit_after_one_prompt(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("open_clip.create_model_from_pretrained", out_of_memory)
        assert cli("audit", *LONG, *QUICK, "--methods", "default,fixed")[0]
    assert len(stored.samples("run")) == 2
    assert not list(Path("run").glob("labels/*.csv"))
    assert cli("audit", "--out", "run")[0] == 0
    assert len({row["image"] for row in stored.labels("run")}) == 52


def test_more_seeds_alone_are_tried_through_the_judge_first(cli, monkeypatch):
    flags = ("--preset", "tiny", "--suite", "fairpro-1", "--limit", 2, "--out", "run")
    assert cli("audit", *flags, *QUICK, "--methods", "default", "--seeds", 1)[0] == 0
    monkeypatch.setattr("open_clip.create_model_from_pretrained", out_of_memory)
    assert cli("audit", "--out", "run", "--seeds", 30)[0]
    assert len(stored.samples("run")) == 3


def test_geneval_tries_every_arm_before_it_finishes_the_first(cli):
    flags = ("--preset", "tiny", "--end-idx", 7, "--generate-only", "--output-dir", "run")
    assert cli("geneval", *flags, *QUICK, "--methods", "default,mine.py:misfit")[0] == 2
    assert len(stored.samples("run/qwenimage")) == 1


def test_a_refused_command_leaves_no_options_behind(cli):
    flags = ("--preset", "tiny", "--limit", 1, "--seeds", 1, "--methods", "default", "--out", "run")
    assert cli("audit", *flags, *QUICK, "--lora", "misfit.safetensors")[0] == 2
    assert cli("audit", *flags, *QUICK)[0] == 0
    assert "loras" not in stored.settings("run", "image")
