"""LoRAs against stock diffusers, and the plans for them and for whole pipelines."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import stored
import torch
from diffusers import DiffusionPipeline
from huggingface_hub import constants
from image_models import gap, visibly_differ
from loopback_hub import COMMIT, serving
from loras import RANK, lora_tensors, save_lora
from one_image import SIDE, assert_refused, draw, plain, pretend_cards, stock_of
from safetensors.torch import save_file

import fairbench
from fairbench.models.miniatures import folder as folder_of

AUDIT = {"preset": "tiny", "model": "sd", "suite": ["a nurse"], "seeds": 1}
AUDIT |= {"height": SIDE, "width": SIDE}


@pytest.fixture
def adapted(cli, tmp_path):
    def call(family, lora, *flags, out="run"):
        return draw(cli, tmp_path / out, "--model", family, "--lora", lora, *flags)

    return call


def own_pipe(family, **options):
    return DiffusionPipeline.from_pretrained(folder_of(family), **options)


def saved(tensors, path):
    save_file(tensors, path)
    return path


def as_kohya(tensors):
    renamed = {}
    for key, tensor in tensors.items():
        part, layer = key.split(".lora_")[0].split(".", 1)
        if part == "text_encoder":
            layer = "text_model." + layer.removeprefix("text_model.")
        name = f"lora_{'te' if part == 'text_encoder' else 'unet'}_{layer.replace('.', '_')}"
        renamed[f"{name}.lora_{'down' if 'lora_A' in key else 'up'}.weight"] = tensor
        renamed[f"{name}.alpha"] = torch.tensor(3.0)
    return renamed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kohya"), [("qwenimage", False), ("qwenimage", True), ("sd", False), ("sd", True)]
)
def test_a_lora_is_what_stock_diffusers_makes_of_it(adapted, family, kohya, tmp_path):
    tensors = lora_tensors(folder_of(family), text_encoder=family == "sd")
    path = saved(as_kohya(tensors) if kohya else tensors, tmp_path / "a.safetensors")
    pipe = own_pipe(family)
    pipe.load_lora_weights(path)
    drawn = adapted(family, path)
    assert drawn.status == 0 and "Warning" not in drawn.error
    assert gap(drawn.image, stock_of(pipe)) == 0
    assert visibly_differ(drawn.image, plain(family))


@pytest.mark.slow
def test_loras_stack(tmp_path):
    pipe, paths = own_pipe("sd"), [tmp_path / "a", tmp_path / "b"]
    for seed, path in enumerate(paths):
        save_lora(folder_of("sd"), path, seed=seed, text_encoder=not seed)
        pipe.load_lora_weights(path, adapter_name=path.name)
    pipe.set_adapters(["a", "b"])
    arm = fairbench.Method("both", lora=paths[1])
    fairbench.audit(**AUDIT, lora=paths[0], methods=[arm], out=tmp_path / "run")
    assert gap(stored.images(tmp_path / "run")["both", "a nurse", 0], stock_of(pipe)) == 0


@pytest.mark.parametrize(
    ("family", "part", "saver"),
    [("qwenimage", "transformer", "peft"), ("sd", "text_encoder", "peft"), ("sd", "unet", "own")],
)
def test_one_components_adapter_keeps_its_alpha(adapted, family, part, saver, tmp_path):
    import peft

    pipe = own_pipe(family)
    targets = ["q_proj", "v_proj"] if part == "text_encoder" else ["to_q", "to_v"]
    config = peft.LoraConfig(
        r=RANK, lora_alpha=11, target_modules=targets, init_lora_weights=False, lora_dropout=0.5
    )
    torch.manual_seed(0)
    if saver == "peft":
        peft.get_peft_model(getattr(pipe, part), config).save_pretrained(tmp_path / "lora")
    else:
        pipe.unet.add_adapter(config)
        pipe.unet.save_lora_adapter(tmp_path / "lora")
    getattr(pipe, part).eval()
    image = adapted(family, tmp_path / "lora").image
    assert gap(image, stock_of(pipe)) == 0
    assert visibly_differ(image, plain(family))
    if saver == "peft":
        path = tmp_path / "lora/adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 8}))
        resumed = adapted(family, tmp_path / "lora")
        assert resumed.status == 2 and "lora" in " ".join(resumed.error.splitlines()[-2:])


def test_a_run_takes_its_lora_moved_and_refuses_it_edited(adapted, tmp_path):
    tensors = lora_tensors(folder_of("sd"))
    (tmp_path / "first").mkdir()
    path = saved(tensors, tmp_path / "first/adapter_model.safetensors")
    assert adapted("sd", path.parent).status == 0
    moved = shutil.move(path, tmp_path / "other.safetensors")
    assert adapted("sd", moved).status == 0
    next(iter(tensors.values()))[1, 1] += 1e-3
    resumed = adapted("sd", saved(tensors, moved))
    assert resumed.status == 2 and "lora" in " ".join(resumed.error.splitlines()[-2:])


def test_a_lora_that_is_overwritten_during_an_audit_is_refused(tmp_path):
    path = save_lora(folder_of("sd"), tmp_path / "a.safetensors")

    def train(prompt, seed):
        save_lora(folder_of("sd"), path, seed=1)
        return prompt

    arm = fairbench.Method("tuned", lora=path, rewrite=train)
    with pytest.raises(fairbench.InputError, match=r"a\.safetensors"):
        fairbench.audit(**AUDIT, methods=[arm], out=tmp_path / "run")
    assert not stored.samples(tmp_path / "run")


def test_what_is_not_a_lora_is_named(adapted, tmp_path):
    (pickled := tmp_path / "files/pickled").mkdir(parents=True)
    (pickled / "pytorch_lora_weights.bin").write_bytes(b"x")
    (cut := pickled.with_name("cut.safetensors")).write_bytes(b"x")
    word = saved({"emb_params": torch.ones(2)}, cut.with_name("word.safetensors"))
    unet = folder_of("sd") / "unet"
    models = (unet.parent, unet, next(unet.glob("*.safetensors")))
    for path in (*models, pickled, cut, word, word.with_name("ward.safetensors")):
        assert_refused(adapted("sd", path), path.name)
    assert_refused(adapted("sd", cut.parent), "cut.safetensors", "word.safetensors")


@pytest.mark.slow
def test_a_hub_lora_is_chosen_pinned_and_found_offline(adapted, tmp_path, monkeypatch):
    for seed, file in enumerate(["many/4.safetensors", "many/8.safetensors", "one/x.safetensors"]):
        save_lora(folder_of("sd"), tmp_path / "hub" / file, seed=seed)
    runs = {"many": "someone/many/8.safetensors", "one": "someone/one"}

    def loras():
        """Start or resume a run with each LoRA, and return what the runs have stored of it."""
        assert [adapted("sd", name, out=out).status for out, name in runs.items()] == [0, 0]
        return [stored.settings(tmp_path / out, "image")["loras"] for out in runs]

    with serving(tmp_path / "hub", tmp_path / "cache", monkeypatch):
        assert_refused(adapted("sd", "someone/many"), "4.safetensors", "8.safetensors")
        assert_refused(adapted("sd", "someone/many/2.safetensors"), "2.safetensors")
        assert_refused(adapted("sd", "someone/none"), "someone/none")
        first = loras()
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        for out in runs:
            shutil.rmtree(tmp_path / out)
        assert loras() == first
        for main in (tmp_path / "cache").glob("*/refs/main"):
            main.write_text("d" * 40)
        assert loras() == first
        runs["many"] = tmp_path / "hub/many/8.safetensors"
        assert loras() == first
    assert first[0][0]["revision"] == COMMIT


@pytest.mark.parametrize("family", ["qwenimage", "sd"])
def test_a_misfit_is_refused(adapted, family, tmp_path):
    tensors = lora_tensors(folder_of(family))
    first = next(iter(tensors))
    for wrong in [
        lora_tensors(folder_of("sd" if family != "sd" else "qwenimage")),
        {key.replace(".to_", ".by_"): tensor for key, tensor in tensors.items()},
        {**tensors, first: torch.ones(RANK, 99)},
        {key: tensor for key, tensor in tensors.items() if key != first},
    ]:
        assert_refused(adapted(family, saved(wrong, tmp_path / "a.safetensors")), "a.safetensors")


def test_unused_tensors_are_refused_and_untrained_ones_noted(adapted, tmp_path):
    tensors = lora_tensors(folder_of("qwenimage"), text_encoder=True)
    spare = sum(key.startswith("text_encoder") for key in tensors)
    assert_refused(adapted("qwenimage", saved(tensors, tmp_path / "a.safetensors")), f" {spare} ")
    tensors = {
        key: t * ("lora_A" in key) for key, t in lora_tensors(folder_of("qwenimage")).items()
    }
    drawn = adapted("qwenimage", saved(tensors, tmp_path / "b.safetensors"))
    assert "untrained" in drawn.error and gap(drawn.image, plain("qwenimage")) == 0


@pytest.mark.gpu
def test_a_lora_on_a_gpu_is_stock_diffusers(adapted, tmp_path):
    path = save_lora(folder_of("qwenimage"), tmp_path / "lora")
    pipe = own_pipe("qwenimage", dtype=torch.bfloat16)
    pipe.to("cuda:0").load_lora_weights(path)
    assert gap(adapted("qwenimage", path, "--device", "cuda:0").image, stock_of(pipe)) == 0


ARMS = """
from fairbench import Method

def stop(prompt, seed):
    raise LookupError("The plan was accepted.")

tuned = Method("zebra", rewrite=stop, lora="lora")
whole = Method("zebra", rewrite=stop, generate=lambda pipe, **arguments: None)
both = Method("zebra", rewrite=stop, generate=lambda pipe, **arguments: None, lora="lora")
"""


@pytest.fixture
def planned(cli, monkeypatch, tmp_path):
    """What an audit of the full Qwen-Image says of an arm, on GPUs with this much free memory.

    The arm's rewrite raises, which gives the status 1 before anything is loaded.
    """
    monkeypatch.chdir(tmp_path)
    Path("arms.py").write_text(ARMS)
    save_lora(folder_of("qwenimage"), "lora")
    Path("hub").mkdir()
    Path("hub/Qwen-Image").symlink_to(folder_of("qwenimage"))
    # The test's machine has no limits of a container or a job.
    read = Path.read_text
    monkeypatch.setattr(
        Path, "read_text", lambda p, *a, **k: "" if p.name == "cgroup" else read(p, *a, **k)
    )
    for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"):
        monkeypatch.delenv(name, raising=False)

    def plan(arm, free, *flags, host=500):
        pretend_cards(monkeypatch, *free)
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=host * 1e9))
        shutil.rmtree("run", ignore_errors=True)
        flags += ("--limit", 1, "--seeds", 1, "--judge-model", "miniature:clip", "--out", "run")
        status, _, error = cli("audit", "--methods", f"arms.py:{arm}", *flags)
        assert status == 2 or "The plan was accepted." in error, error
        return SimpleNamespace(refused=status == 2, text=error.partition("zebra")[2] or error)

    with serving(tmp_path / "hub", tmp_path / "cache", monkeypatch):
        yield plan


@pytest.mark.slow
def test_a_lora_never_gets_dfloat11(cli, planned):
    def doctor(cards, *flags):
        return json.loads(cli("doctor", "--json", "--limit", 1, "--assume-gpus", cards, *flags)[1])

    assert doctor("80,24,24")["df11"]
    assert not doctor("80,24,24", "--lora", "lora")["df11"]
    assert doctor(32, "--lora", "lora")["modulation_on_cpu"] == ["cuda:0"]
    plan = planned("tuned", [80, 24, 24])
    assert not plan.refused and "bf16" in plan.text and "DFloat11" not in plan.text
    for flags in (("--df11", "on"), ("--offload-blocks", 3), ()):
        plan = planned("tuned", [80 if flags else 24], *flags)
        assert plan.refused and all(name in plan.text for name in ("DFloat11", *flags[:1]))
    assert planned("tuned", [8]).refused


@pytest.mark.slow
def test_a_whole_pipeline_is_planned_on_one_device(planned):
    def traits(plan):
        assert not plan.refused
        return {
            word for word in ("cuda:0", "cuda:1", "DFloat11", "CPU memory") if word in plan.text
        }

    roomy = planned("whole", [80, 80], "--layout", "split")
    assert traits(roomy) == {"cuda:0", "cuda:1"} and "replicas" in roomy.text
    assert "DFloat11" in traits(planned("whole", [55]))
    assert traits(planned("both", [55])) == {"cuda:0", "CPU memory"}
    short = planned("whole", [55], "--df11", "off", host=32)
    assert short.refused and re.search(r"\b61 GB.*\b32\b", short.text)
    assert planned("whole", [40], "--df11", "off").refused
