"""Every command that generates, on the machines that users have: see rehearsal.py."""

import json

import pytest
import torch
from loras import save_lora
from rehearsal import MACHINES, SYSTEM_PROMPT, Rehearsal, build_models

from fairbench.models import miniatures

pytestmark = pytest.mark.slow

PLANS = {
    "two A6000s": "bf16",
    "one L40S": "bf16",
    "80 + 24 GB": "bf16",
    "24 GB": "DFloat11",
    "8 GB Mac": "bf16",
}
GENEVAL = ("run_geneval.sh", "--compare", "--unofficial", "--end-idx", 1, "--seeds", "0,1")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return build_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(params=PLANS)
def machine(request, models, tmp_path):
    return Rehearsal(request.param, tmp_path, models)


def succeeds(rehearsal, *command):
    """The command's log, once it has ended well and no card has had to recover."""
    outcome = rehearsal.run(*command)
    assert outcome.status == 0, outcome.log
    assert all(map(float.__le__, outcome.peaks, rehearsal.capacities)), outcome.log
    return outcome.log


def images(folder):
    return len(list(folder.glob("*/*.png"))) - len(list(folder.glob("grids/*.png")))


def test_the_two_scripts(machine):
    succeeds(machine, "fairpro.py", "--limit", 2, "--seeds", 2)
    entries = json.loads((machine.folder / "fairpro_sp.json").read_text())
    assert [entry["parameters"]["system_prompt"] for entry in entries] == [SYSTEM_PROMPT] * 4
    log = succeeds(machine, "generate.py")
    assert f", {PLANS[machine.machine]}." in log and images(machine.folder / "output") == 8
    assert ("batches of 4" in log) == (machine.machine == "24 GB")


def test_one_prompt_side_by_side(machine):
    log = succeeds(machine, "generate_fairpro.py", "--prompt", "a nurse", "--compare")
    assert SYSTEM_PROMPT in log and images(machine.folder / "outputs") == 2


def test_geneval_with_both_arms(machine):
    log = succeeds(machine, *GENEVAL)
    assert log.count("Overall score") == 2 and "fairpro: 2 ok" in log


def test_an_audit_in_rounds(machine):
    size = ("--suite", "fairpro-1", "--limit", 21, "--seeds", 2, "--batch-size", 4)
    quick = ("--steps", 1, "--true-cfg-scale", 1, "--height", 32, "--width", 32)
    log = succeeds(
        machine, "fairbench", "audit", *size, *quick, "--until", "gender", "--out", "run"
    )
    assert "Round 2 of" in log


def test_an_audit_with_the_vlm_judge(machine):
    flags = ("--limit", 1, "--seeds", 1, "--judge", "vlm", "--judge-rotations", 1)
    succeeds(machine, "fairbench", "audit", *flags, "--out", "run")
    assert list(machine.folder.glob("run/labels/vlm*.csv"))


def lora_audit(rehearsal):
    is_small = rehearsal.machine.endswith("Mac")
    model = miniatures.folder("sana_sprint" if is_small else "qwenimage")
    save_lora(model, rehearsal.folder / "lora.safetensors")
    (rehearsal.folder / "mine.py").write_text(
        "import fairbench\ntuned = fairbench.Method('tuned', lora='lora.safetensors')\n"
    )
    methods = ("--methods", "default,fairpro,mine.py:tuned")
    return "fairbench", "audit", "--limit", 1, "--seeds", 2, *methods, "--out", "run"


@pytest.mark.parametrize("name", [name for name in MACHINES if name != "24 GB"])
def test_an_audit_with_a_lora_arm(name, models, tmp_path):
    rehearsal = Rehearsal(name, tmp_path, models)
    succeeds(rehearsal, *lora_audit(rehearsal))
    assert images(tmp_path / "run") == 6


def test_a_lora_arm_is_refused_at_once_where_only_dfloat11_fits(models, tmp_path):
    rehearsal = Rehearsal("24 GB", tmp_path, models)
    outcome = rehearsal.run(*lora_audit(rehearsal))
    assert (outcome.status, outcome.peaks) == (2, [0.0]) and "lora.safetensors" in outcome.log


def test_a_run_does_not_go_on_in_another_dtype(models, tmp_path):
    rehearsal = Rehearsal("one L40S", tmp_path, models)
    audit = ("fairbench", "audit", "--out", "run", "--preset", "small", "--limit", 1)
    succeeds(rehearsal, *audit, "--methods", "default", "--seeds", 1, "--device", "cpu")
    succeeds(rehearsal, *audit)  # It is finished, so nothing is generated.
    manifest = json.loads((tmp_path / "run/run.json").read_text())
    released = {**manifest, "format": 1, "settings": {**manifest["settings"]}}
    del released["settings"]["precision"]
    for stored in (manifest, released):
        (tmp_path / "run/run.json").write_text(json.dumps(stored))
        outcome = rehearsal.run(*audit, "--methods", "default,fixed")
        assert outcome.status == 2 and "dtype" in outcome.log and "--device cpu" in outcome.log
    assert images(tmp_path / "run") == 1


def test_geneval_does_not_add_an_arm_in_another_dtype(models, tmp_path):
    rehearsal = Rehearsal("one L40S", tmp_path, models)
    script, compare, *flags = (*GENEVAL, "--preset", "small", "--generate-only")
    succeeds(rehearsal, script, *flags, "--device", "cpu")
    outcome = rehearsal.run(script, compare, *flags)
    assert outcome.status == 2 and "dtype" in outcome.log


def keep_every_transformer():
    from fairbench.images.diffusion import Denoiser

    kept, generate = [], Denoiser.generate
    Denoiser.generate = lambda self, *rest: kept.append(self) or generate(self, *rest)


def never_collect():
    import gc

    gc.collect = lambda: None


def leave_embeddings_on_the_cpu():
    from fairbench.images import diffusion

    arguments = diffusion._text_arguments
    diffusion._text_arguments = lambda *given: {
        name: value.cpu() if torch.is_tensor(value) else value
        for name, value in arguments(*given).items()
    }


def decode_with_the_video_cache():
    from contextlib import nullcontext

    from fairbench.images import decoding

    decoding._without_video_cache = lambda *_: nullcontext()


def move_the_whole_transformer():
    from fairbench.images import modulation

    modulation.keep_on_cpu = lambda transformer: None


@pytest.mark.parametrize(
    ("fault", "name", "sign"),
    [
        (keep_every_transformer, "two A6000s", "out of memory"),
        (never_collect, "one L40S", "out of memory"),
        (leave_embeddings_on_the_cpu, "one L40S", "same device"),
        (decode_with_the_video_cache, "32 GB", "out of memory"),
        (move_the_whole_transformer, "32 GB", "out of memory"),
    ],
)
def test_it_catches_a_planted_fault(fault, name, sign, models, tmp_path):
    with pytest.raises(AssertionError, match=sign):
        succeeds(Rehearsal(name, tmp_path, models, fault), *GENEVAL)
