"""An arm is known by what it does, and weights by all their bytes, so no arm mixes two methods."""

import json
import shutil
from pathlib import Path

import pytest
import stored
from safetensors.torch import load_file, save_file

from fairbench.models import miniatures

REWRITE = "def who(prompt, seed):\n    return prompt + ', ' + {}\n"
# Each holds the word WHO in another way.
HOLDERS = {
    "list": "WORDS = []\nWORDS.append('WHO')\n" + REWRITE.format("WORDS[0]"),
    "object": "import types\nBOX = types.SimpleNamespace(a='WHO')\n" + REWRITE.format("BOX.a"),
    "factory": "def make(word):\n    return lambda: word\nGET = {1: make('WHO')}\n"
    + REWRITE.format("GET[1]()"),
    "file": "from pathlib import Path\n" + REWRITE.format("Path('word.txt').read_text()"),
}
DAMPED = """
import fairbench

def generate(pipe, **arguments):
    damp = lambda pipe, step, timestep, tensors: {"latents": tensors["latents"] * FACTOR[0]}
    return pipe(**arguments, callback_on_step_end=damp).images[0]

FACTOR = [0.9]
who = fairbench.Method("who", generate=generate)
"""
CHANCE = "import random\n" + REWRITE.format("str(random.SystemRandom().random())")


@pytest.fixture
def audit(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ("--preset", "tiny", "--limit", 1, "--height", 16, "--width", 16, "--out", "run")

    def run(source, seeds, model="sd"):
        Path("mine.py").write_text(source)
        methods = ("--methods", "mine.py:who", "--model", model)
        return cli("audit", *flags, *methods, "--seeds", seeds)

    return run


def is_refused(result, name):
    status, _, error = result
    return status == 2 and name in error.split("error:")[-1] and len(stored.samples("run")) == 1


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_changed_value_is_refused_wherever_the_function_keeps_it(audit, holder):
    Path("word.txt").write_text("male")
    assert audit(HOLDERS[holder].replace("WHO", "male"), 1)[0] == 0
    Path("word.txt").write_text("female")
    assert is_refused(audit(HOLDERS[holder].replace("WHO", "female"), 2), "who")


def test_a_generate_function_is_known_by_its_images_and_not_by_its_file(audit):
    assert audit(DAMPED, 1)[0] == 0
    assert is_refused(audit(DAMPED.replace("0.9", "0.5"), 2), "who")
    assert audit(DAMPED + "\ndef another(prompt, seed):\n    return prompt\n", 2)[0] == 0
    assert len(stored.samples("run")) == 2


def test_a_function_that_is_not_repeatable_is_extended_with_a_caution(audit, cli):
    assert audit(CHANCE, 1)[0] == 0
    assert audit(CHANCE, 2)[0] == 0
    rows = json.loads(cli("score", "run", "--json")[1])
    assert len(stored.samples("run")) == 2
    assert any("repeatable" in caution for row in rows for caution in row["cautions"])


def test_one_changed_value_of_a_local_model_is_refused(audit):
    source = REWRITE.format("'anyone'")
    shutil.copytree(miniatures.folder("sd"), "model")
    assert audit(source, 1, "model")[0] == 0
    tensors = load_file(file := Path("model/text_encoder/model.safetensors"))
    largest = max(tensors.values(), key=lambda tensor: tensor.numel())
    largest.view(-1)[largest.numel() // 3] += 1
    save_file(tensors, file, {"format": "pt"})
    assert is_refused(audit(source, 2, "model"), "revision")
