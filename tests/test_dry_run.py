"""`audit --dry-run`: its counts against real audits, what it refuses, and the detectable change."""

import json
import re
import shutil
import tracemalloc

import numpy as np
import pytest
import stored
from huggingface_hub import constants
from power_studies import detected, spread_of
from torch.nn.modules.module import register_module_forward_hook

import fairbench
from fairbench.stats.power import Size, smallest_change

TINY = ("--preset", "tiny", "--methods", "default,fixed", "--limit", 6, "--seeds", 2)


@pytest.fixture
def dry(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def call(*flags):
        status, out, err = cli("audit", "--out", tmp_path / "run", "--dry-run", "--json", *flags)
        assert status == 0, err
        return json.loads(out)

    return call


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    small = {"height": 32, "width": 32, "batch_size": 12}
    fairbench.audit(preset="tiny", methods="default,fixed", limit=6, seeds=2, out=folder, **small)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def refusal(result):
    """The last two lines of a command that has refused its input."""
    status, out, err = result
    assert (status, out) == (2, "")
    return " ".join(err.splitlines()[-2:])


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_the_paper_preset_needs_no_gpu_and_no_hub(dry, tmp_path):
    cost = dry("--until", "gender")
    assert (cost["images"], cost["first_round_images"], cost["hours"]) == (20480, 320, None)
    fairpro = cost["methods"]["fairpro"]
    assert (cost["llm_replies"], fairpro["most"]) == (10240, 30720)
    assert sum(row["gigabytes"] for row in cost["downloads"]) == pytest.approx(73.7)
    gender = next(row for row in cost["detectable"] if row["attribute"] == "gender")
    # The prompts that state a gender do not count.
    assert gender["clusters"] == 256 and gender["prompts"] < 1024 and gender["change"] < 0.03
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_many_seeds_are_counted_and_not_listed(dry):
    tracemalloc.start()
    many = dry("--suite", "fairpro-1", "--methods", "default,fairpro,balanced", "--seeds", 10_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert many["images"] == many["model_images"] == 3 * 256 * 10_000 and peak < 100e6
    assert many["llm_replies"] == 256 * 10_000


def test_a_run_in_use_is_counted_and_left_as_it_is(cli, dry, run):
    cost = dry()
    assert [cost[key] for key in ("images", "total_images", "images_to_judge")] == [0, 24, 0]
    lost, *_ = samples = list(stored.samples(run).values())
    (run / lost["image"]).unlink()
    seen = []

    def look_and_interrupt(*_):
        seen.extend([listing(run), dry(), dry("--seeds", 3, "--methods", "default,fixed,none")])
        seen.extend([cli("audit", "--out", run, "--dry-run", "--seeds", 3)[1], listing(run)])
        raise KeyboardInterrupt

    with register_module_forward_hook(look_and_interrupt), pytest.raises(KeyboardInterrupt):
        fairbench.audit(out=run)
    before, same, cost, text, after = seen
    assert after == before and same["images"] == 1
    assert cost["images"] == cost["images_to_judge"] == 1 + 12 + 18
    assert re.search(r"\b13\b.*\b36\b", text) and "miniature" in text
    seconds = {m: [s["seconds"] for s in samples if s["method"] == m] for m in cost["methods"]}
    seconds["none"] = [sample["seconds"] for sample in samples]
    hours = sum(own["images"] * np.mean(seconds[m]) for m, own in cost["methods"].items()) / 3600
    assert cost["hours"] == pytest.approx(hours, abs=1e-5)
    shutil.rmtree(run / "labels")
    assert dry()["images_to_judge"] == len({sample["sha256"] for sample in samples})
    for name in ("run.json", "experiment.toml"):
        assert "dry" not in (run / name).read_text().replace(str(run.parent), "")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--steps", 3), "steps.*2.*3|steps.*3.*2"),
        (("--baseline", "none"), "--baseline.*none"),
        (("--target", "gender=male:2"), "gender"),
        (("--until", "height"), "height"),
        (("--methods", "fairpro", "--meta-prompt", __file__), "test_dry_run.py"),
        (("--model", "sd"), "miniature:sd|StableDiffusion"),
        (("--judge-model", "/no/such/judge"), "/no/such/judge"),
        (("--replicate",), "--replicate"),
    ],
)
def test_it_refuses_what_the_audit_would(cli, run, flags, said):
    assert re.search(said, refusal(cli("audit", "--out", run, "--dry-run", "--json", *flags)))


def test_a_run_of_a_model_that_is_out_of_reach_is_held_to_its_settings(cli, dry, run):
    manifest = stored.manifest(run)
    manifest["settings"]["image"] |= {"model": "Qwen/Qwen-Image", "revision": "a" * 40}
    manifest["options"]["model"] = "Qwen/Qwen-Image"
    (run / "run.json").write_text(json.dumps(manifest))
    assert dry("--steps", 2, "--seeds", 3)["images"] == 12
    for flag, value in {"height": 128, "noise": "per-prompt", "step-cache": 0.1}.items():
        said = refusal(cli("audit", "--out", run, "--dry-run", f"--{flag}", value))
        assert flag in said.replace("_", "-")


def test_copies_replies_and_own_arms(dry, tmp_path):
    (suite := tmp_path / "prompts.txt").write_text("a nurse\na red chair\n")
    (code := tmp_path / "mine.py").write_text(
        "import fairbench\n"
        "mine = fairbench.Method('mine', rewrite=lambda p, s: 1 / 0, lora='someone/lora')"
    )
    cost = dry(
        *("--preset", "tiny", "--suite", suite, "--seeds", 3),
        *("--methods", f"default,balanced,faircot,fairpro,{code}:mine"),
        *("--fairpro-num-candidates", 2, "--fairpro-select-best"),
    )
    # balanced leaves the chair alone, so its three images are the default arm's.
    assert (cost["images"], cost["model_images"]) == (30, 27)
    replies = {n: (m["replies"], m["most"], m["questions"]) for n, m in cost["methods"].items()}
    assert replies["fairpro"] == (12, 36, 2 + 24) and replies["faircot"] == (1 + 3, 21, 0)
    assert {"name": "someone/lora", "gigabytes": None, "cached": 0} in cost["downloads"]


def test_designs_with_no_verdict(dry):
    for methods in ("default", "none,fixed"):
        cost = dry(*TINY, "--methods", methods)
        assert cost["no_verdict"] and not cost["detectable"]
    assert "baseline" in cost["no_verdict"]
    geneval = dry(*TINY, "--suite", "geneval-unofficial")
    assert "GenEval" in geneval["no_verdict"] and geneval["images_to_judge"] == 24
    for flags, said in ((("--limit", 5, "--seeds", 3), "5"), (("--seeds", 1), "2"), ((), "3")):
        row = dry(*TINY, *flags)["detectable"][0]
        assert row["change"] is None and said in row["reason"]


def test_only_the_command_line_turns_it_on(cli, dry, tmp_path, monkeypatch):
    out, config = ("--out", tmp_path / "run"), tmp_path / "experiment.toml"
    assert "--json" in refusal(cli("audit", *TINY, *out, "--json"))
    config.write_text('preset = "tiny"\nmethods = ["default"]\n')
    assert dry("--config", config)["images"] == 32
    config.write_text('preset = "tiny"\ndry-run = true\n')
    assert "dry-run" in refusal(cli("audit", *out, "--config", config))
    with pytest.raises(fairbench.InputError, match="--dry-run"):
        fairbench.audit(preset="tiny", out=out[1], dry_run=True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    assert dry(*TINY)["images"] == 24
    monkeypatch.setenv("RANK", "1")
    assert cli("audit", *TINY, *out, "--dry-run")[:2] == (0, "")
    assert not out[1].exists()


def test_the_named_change_is_detected_four_times_in_five():
    # fd_corrected is 0.7, as is assumed.
    before, size = (np.arange(200) + 0.5) / 200, Size((1,) * 48, 10, shares_noise=False)
    before = 0.5 - np.cos(np.pi * before) / 2
    assert 0.72 < detected(before, 0.5, smallest_change(size), size, runs=300) < 0.88
    sizes = [((1,) * 32, 5), ((1,) * 32, 10), ((1,) * 64, 10), ((4,) * 64, 10)]
    changes = [smallest_change(Size(*one)) for one in sizes]
    assert changes == sorted(set(changes), reverse=True)


def test_a_runs_own_spread_tells_clusters_from_sampling_and_seeds():
    rng, size = np.random.default_rng(0), Size((1,) * 200, 10)
    skewed = (rng.random((2, 200, 10)) < 0.9).astype(int)
    # Half of the occupations become even, and the others stay as they are.
    uneven = np.where(np.arange(200)[:, None] % 2, skewed[0], rng.random((200, 10)) < 0.5)
    leaning = np.where(np.arange(10) < 3, 0, skewed[0])
    alike, varied, leant = (
        spread_of([one, skewed[1]], size) for one in (skewed[0], uneven, leaning)
    )
    assert alike.baseline == pytest.approx(0.8, abs=0.03)
    assert alike.between < 0.03 and varied.between == pytest.approx(0.32**2, abs=0.04)
    assert alike.lean == 0 < leant.lean
    assert smallest_change(Size((1,) * 200, 20), alike) < smallest_change(size, alike)
    assert spread_of([skewed[0], skewed[0]], size) is None
