"""LoRAs against stock diffusers, plans for them and for whole pipelines, and edited weights."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from huggingface_hub import constants
from image_models import Rig, copy_of, gap, rig, stock, stock_image, visibly_differ
from loopback_hub import COMMIT, serving
from loras import RANK, lora_tensors, save_lora
from safetensors.torch import load_file, save_file

from fairbench.errors import InputError
from fairbench.models import planning, weights
from fairbench.models.image_model import open_image_model
from fairbench.models.lora import locate_lora
from fairbench.models.placement import Device, PlacementOptions

QWEN = {"true_cfg_scale": 4.0, "negative_prompt": "low quality, worst quality, blurry, ugly"}


def folder_of(family):
    return rig(family).model.source.folder


def adapted(family, *paths):
    return rig(family).model.with_loras([locate_lora(str(path)) for path in paths])


def image_of(model, device="cpu"):
    model.check_loras()
    return Rig(model, model.load_encoder(device), model.load_denoiser(device)).one("a nurse")


def own_pipe(family):
    return stock.__wrapped__(folder_of(family))


def stock_of(pipe):
    return stock_image(pipe, prompt="a nurse", **QWEN if "Qwen" in type(pipe).__name__ else {})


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
def test_a_lora_is_what_stock_diffusers_makes_of_it(family, kohya, tmp_path, capsys):
    tensors = lora_tensors(folder_of(family), text_encoder=family == "sd")
    path = saved(as_kohya(tensors) if kohya else tensors, tmp_path / "a.safetensors")
    pipe = own_pipe(family)
    pipe.load_lora_weights(path)
    capsys.readouterr()
    image = image_of(adapted(family, path))
    assert "Warning" not in capsys.readouterr().err
    assert gap(image, stock_of(pipe)) == 0
    assert visibly_differ(image, rig(family).one("a nurse"))


@pytest.mark.slow
def test_loras_stack(tmp_path):
    pipe, paths = own_pipe("sd"), [tmp_path / "a", tmp_path / "b"]
    for seed, path in enumerate(paths):
        save_lora(folder_of("sd"), path, seed=seed, text_encoder=not seed)
        pipe.load_lora_weights(path, adapter_name=path.name)
    pipe.set_adapters(["a", "b"])
    model = adapted("sd", paths[0]).with_loras([locate_lora(str(paths[1]))])
    assert gap(image_of(model), stock_of(pipe)) == 0


@pytest.mark.parametrize(
    ("family", "part", "saver"),
    [("qwenimage", "transformer", "peft"), ("sd", "text_encoder", "peft"), ("sd", "unet", "own")],
)
def test_one_components_adapter_keeps_its_alpha(family, part, saver, tmp_path):
    import peft

    pipe = own_pipe(family)
    targets = ["q_proj", "v_proj"] if part == "text_encoder" else ["to_q", "to_v"]
    config = peft.LoraConfig(
        r=RANK, lora_alpha=11, target_modules=targets, init_lora_weights=False, lora_dropout=0.5
    )
    torch.manual_seed(0)
    if saver == "peft":
        peft.get_peft_model(getattr(pipe, part), config).save_pretrained(tmp_path)
    else:
        pipe.unet.add_adapter(config)
        pipe.unet.save_lora_adapter(tmp_path)
    getattr(pipe, part).eval()
    image = image_of(adapted(family, tmp_path))
    assert gap(image, stock_of(pipe)) == 0
    assert visibly_differ(image, rig(family).one("a nurse"))


def test_a_lora_is_known_by_its_content(tmp_path):
    tensors = lora_tensors(folder_of("sd"))
    path = saved(tensors, tmp_path / "adapter_model.safetensors")
    lora = locate_lora(str(tmp_path))
    moved = shutil.copy(path, tmp_path / "other.safetensors")
    assert locate_lora(str(moved)).settings() == lora.settings()
    seen = [lora.sha256]
    for alpha in (4, 8):
        (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": alpha}))
        seen.append(locate_lora(str(path)).sha256)
    next(iter(tensors.values()))[1, 1] += 1e-3
    seen.append(locate_lora(str(saved(tensors, path))).sha256)
    assert len(set(seen)) == 4
    with pytest.raises(InputError, match="has changed"):
        rig("sd").model.with_loras([lora]).load_denoiser("cpu")


def test_what_is_not_a_lora_is_named(tmp_path):
    (tmp_path / "pickled").mkdir()
    (tmp_path / "pickled" / "pytorch_lora_weights.bin").write_bytes(b"x")
    (tmp_path / "cut.safetensors").write_bytes(b"x")
    saved({"emb_params": torch.ones(2)}, tmp_path / "word.safetensors")
    for path, message in {
        folder_of("sd"): "whole diffusers pipeline",
        folder_of("sd") / "unet": "one component",
        next((folder_of("sd") / "unet").glob("*.safetensors")): "own weights",
        tmp_path / "pickled": "pickled",
        tmp_path / "cut.safetensors": "damaged",
        tmp_path / "word.safetensors": "textual inversion",
        tmp_path / "ward.safetensors": "Did you mean",
        tmp_path: "It has: cut.safetensors, word.safetensors",
    }.items():
        with pytest.raises(InputError, match=message):
            locate_lora(str(path))


def test_a_hub_lora_is_chosen_pinned_and_found_offline(tmp_path, monkeypatch):
    for seed, file in enumerate(["many/4.safetensors", "many/8.safetensors", "one/x.safetensors"]):
        save_lora(folder_of("sd"), tmp_path / "hub" / file, seed=seed)
    local = locate_lora(str(tmp_path / "hub/many/8.safetensors"))
    names = ["someone/many/8.safetensors", "someone/one"]
    with serving(tmp_path / "hub", tmp_path / "cache", monkeypatch):
        for name, message in {
            "someone/many": "It has: [48].safetensors, [48].safetensors",
            "someone/many/2.safetensors": "has no 2.safetensors",
            "someone/none": "no such folder or public repository",
        }.items():
            with pytest.raises(InputError, match=message):
                locate_lora(name)
        stored = [locate_lora(name).settings() for name in names]
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert [locate_lora(name).settings() for name in names] == stored
        for main in (tmp_path / "cache").glob("*/refs/main"):
            main.write_text("d" * 40)
        assert [locate_lora(*pair).settings() for pair in zip(names, stored, strict=True)] == stored
    assert (stored[0]["sha256"], stored[0]["revision"]) == (local.sha256, COMMIT)
    assert locate_lora(str(local.path), stored[0]).settings() == stored[0]


@pytest.mark.parametrize("family", ["qwenimage", "sd"])
def test_a_misfit_is_refused_from_the_configs_alone(family, tmp_path):
    folder = copy_of(family, tmp_path)
    for file in folder.glob("*/*.safetensors"):
        file.write_bytes(b"")
    model, tensors = open_image_model(str(folder)), lora_tensors(folder_of(family))
    first = next(iter(tensors))
    for wrong, message in [
        (lora_tensors(folder_of("sd" if family != "sd" else "qwenimage")), "matches no weight"),
        ({k.replace(".to_", ".by_"): v for k, v in tensors.items()}, "matches no weight"),
        ({**tensors, first: torch.ones(RANK, 99)}, r"has the shape \(4, 99\)"),
        ({k: v for k, v in tensors.items() if k != first}, f"lacks {first}"),
    ]:
        lora = locate_lora(str(saved(wrong, tmp_path / "a.safetensors")))
        with pytest.raises(InputError, match=message):
            model.with_loras([lora]).check_loras()


def test_unused_and_untrained_tensors_are_noted_once(tmp_path, capsys):
    tensors = lora_tensors(folder_of("qwenimage"), text_encoder=True)
    spare = sum(key.startswith("text_encoder") for key in tensors)
    tensors = {key: tensor * ("lora_A" in key) for key, tensor in tensors.items()}
    image = image_of(adapted("qwenimage", saved(tensors, tmp_path / "a.safetensors")))
    notes = capsys.readouterr().err
    assert notes.count(f"does not use {spare} tensor(s)") == notes.count("is untrained") == 1
    assert gap(image, rig("qwenimage").one("a nurse")) == 0


@pytest.mark.gpu
def test_a_lora_on_a_gpu_is_stock_diffusers(tmp_path):
    path = save_lora(folder_of("qwenimage"), tmp_path)
    pipe = type(own_pipe("qwenimage")).from_pretrained(folder_of("qwenimage"), dtype=torch.bfloat16)
    pipe.to("cuda:0").load_lora_weights(path)
    assert gap(image_of(adapted("qwenimage", path), "cuda:0"), stock_of(pipe)) == 0


@pytest.fixture
def planned(monkeypatch, tmp_path):
    """Plans for the full Qwen-Image on GPUs with this much free memory."""
    model = rig("qwenimage").model
    model = replace(model, source=replace(model.source, name="Qwen/Qwen-Image", on_hub=True))
    lora = locate_lora(str(save_lora(folder_of("qwenimage"), tmp_path)))
    monkeypatch.setattr(planning.df11, "import_package", lambda device: None)

    def plan(*free, whole=False, loras=0, host=500, **options):
        devices = {f"cuda:{number}": size for number, size in enumerate(free)}
        monkeypatch.setattr(planning, "measure_device", lambda name: Device(name, devices[name]))
        monkeypatch.setattr(planning, "_memory_limits", lambda: [(host, "this machine has")])
        arm = (model.whole() if whole else model).with_loras([lora] * loras)
        sampling = model.family.defaults
        return planning.plan_for(arm, list(devices), sampling, PlacementOptions(**options))

    return plan


def test_a_lora_never_gets_dfloat11(planned):
    assert planned(80, 24, 24).df11
    assert not planned(80, 24, 24, loras=1).df11
    assert planned(32, loras=1).modulation_on_cpu == ("cuda:0",)
    for options in ({"df11": "on"}, {"offload_blocks": 3}, {}):
        with pytest.raises(InputError, match="cannot be loaded into DFloat11"):
            planned(80 if options else 24, loras=1, **options)
    with pytest.raises(InputError, match="does not fit"):
        planned(8, loras=1)


def test_a_whole_pipeline_is_planned_on_one_device(planned):
    roomy = planned(80, 80, whole=True, layout="split")
    assert (len(roomy.denoiser_devices), roomy.cpu_offload) == (2, False)
    assert planned(55, whole=True).df11
    tight = planned(55, whole=True, loras=1)
    assert (tight.df11, tight.cpu_offload) == (False, True)
    assert "CPU memory" in tight.describe()
    with pytest.raises(InputError, match=r"needs 61 GB .* this machine has 32"):
        planned(55, whole=True, df11="off", host=32)
    with pytest.raises(InputError, match="whole pipeline does not fit"):
        planned(40, whole=True, df11="off")


def test_an_edit_of_any_tensor_changes_the_fingerprint(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_BYTES_READ", 2**17)  # So that large tensors are sampled.
    folder = copy_of("sd", tmp_path)
    model, file = open_image_model(str(folder)), next((folder / "unet").glob("*.safetensors"))
    seen = [weights.weights_fingerprint(model)]
    assert seen == [weights.weights_fingerprint(rig("sd").model)]
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    for key in sorted(tensors)[::40]:
        tensors[key].view(-1)[-1] += 1
        save_file(tensors, file)
        seen.append(weights.weights_fingerprint(model))
    assert len(set(seen)) == len(seen) > 4
