"""The planner, and `fairbench doctor`, which shows its plans."""

import json
import shutil
from importlib import metadata
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from image_models import claim_gpus

from fairbench import InputError
from fairbench.images.families import Sampling
from fairbench.images.placement import Device, plan
from fairbench.images.sizes import KNOWN

QWEN, SPRINT = KNOWN.values()
FULL = Sampling(1024, 1024)


def gpus(*free):
    return [Device(f"cuda:{number}", size) for number, size in enumerate(free)]


@pytest.fixture
def doctor(cli):
    def call(*arguments):
        status, out, err = cli("doctor", "--json", "--limit", 1, *arguments)
        assert status == 0, err
        return json.loads(out)

    return call


@pytest.mark.parametrize(
    ("cards", "layout", "df11", "denoisers"),
    [
        ("80,80", "replicas", False, 2),
        ("48,48", "replicas", False, 2),
        ("40,40", "replicas", False, 2),
        ("32,32", "replicas", False, 2),
        ("80", "single", False, 1),
        ("24", "single", True, 1),
        ("80,24", "split", False, 1),
        ("80,8", "single", False, 1),
        ("48,32,32,32", "replicas", False, 4),
        ("48,24,24,24", "replicas", True, 4),
    ],
)
def test_plans_for_qwen_image(doctor, cards, layout, df11, denoisers):
    report = doctor("--assume-gpus", cards)
    assert (report["layout"], report["df11"]) == (layout, df11)
    assert len(report["denoiser_devices"]) == denoisers


@pytest.mark.parametrize(("card", "is_aside"), [(32, True), (40, True), (48, False), (80, False)])
def test_bf16_fits_from_32_gb_and_is_whole_where_it_can_be(doctor, card, is_aside):
    report = doctor("--assume-gpus", card)
    assert (report["df11"], report["offload"], report["may_tile"]) == (False, {}, False)
    assert report["modulation_on_cpu"] == ["cuda:0"] * is_aside


def test_doctor_assumes_no_more_than_real_cards_leave_free(doctor):
    report = doctor("--assume-gpus", "48,24")
    l40s, smallest = (device["free"] for device in report["devices"])
    assert l40s <= 47.2 and smallest <= 23.4


@pytest.mark.parametrize("free", [23.4, 24.8])
def test_24_gb_cards_get_batches_of_four(free):
    assert plan(gpus(free), QWEN, FULL).batch_size == 4


@pytest.mark.parametrize("sizes", [QWEN, SPRINT])
def test_the_small_preset_is_only_suggested_where_it_fits(sizes):
    with pytest.raises(InputError) as refusal:
        plan([Device("mps", 4)], sizes, FULL)
    assert "--preset small" not in str(refusal.value)


def test_a_small_card_is_refused_with_advice_that_works(cli, doctor):
    status, out, err = cli("doctor", "--assume-gpus", "8", "--json")
    assert (status, out, len(err.splitlines())) == (2, "", 2)
    assert "--preset small" in err
    assert doctor("--assume-gpus", "8", "--preset", "small")["presets"] == ["small", "tiny"]


def test_offloading_is_said_and_goes_no_further_than_needed(cli):
    chosen = plan(gpus(24, 30, 40), QWEN, FULL)
    assert chosen.offload["cuda:0"] > chosen.offload["cuda:1"] > 0
    assert "cuda:2" not in chosen.offload
    assert "CPU memory" in cli("doctor", "--assume-gpus", 24)[1]
    assert "CPU memory" not in cli("doctor", "--assume-gpus", 80)[1]
    unequal = plan(gpus(80, 8), QWEN, FULL)
    assert unequal.unused == ("cuda:1",) and "cuda:1" in unequal.describe()


def test_interactive_work_is_split_where_the_llm_fits_beside_the_encoder():
    chosen = plan(gpus(48, 48), QWEN, FULL, interactive=True, llm=15.2)
    assert chosen.layout == "split"
    assert (chosen.encoder_device, chosen.denoiser_devices) == ("cuda:0", ("cuda:1",))
    assert plan(gpus(24, 24), QWEN, FULL, interactive=True).layout == "split"
    assert plan(gpus(24, 24), QWEN, FULL, interactive=True, llm=15.2).layout == "replicas"
    assert plan(gpus(80), QWEN, FULL, interactive=True).layout == "single"


def test_flags_override_the_choice(doctor):
    assert doctor("--assume-gpus", "80,80", "--df11", "on")["df11"] is True
    assert doctor("--assume-gpus", "80,80", "--layout", "single")["unused"] == ["cuda:1"]
    assert doctor("--assume-gpus", "80", "--layout", "split")["layout"] == "split"
    assert doctor("--assume-gpus", "32", "--height", "2048", "--width", "2048")["df11"] is True


@pytest.mark.parametrize(
    ("cards", "flags"),
    [
        ("24,24", ("--df11", "off")),
        ("24", ("--layout", "split")),
        ("80", ("--df11", "on", "--preset", "small")),
        ("80", ("--layout", "both")),
    ],
)
def test_an_impossible_plan_is_refused(cli, cards, flags):
    status, _, error = cli("doctor", "--limit", 1, "--assume-gpus", cards, *flags)
    assert status == 2 and flags[0] in error


@pytest.mark.parametrize(
    ("device", "options", "named"),
    [
        (Device("mps", 100), {"df11": "on"}, "--df11"),
        (Device("mps", 36), {}, "36"),
        (Device("cpu", 64), {}, "64"),
    ],
)
def test_qwen_image_is_refused_where_it_needs_cuda(device, options, named):
    with pytest.raises(InputError, match=named):
        plan([device], QWEN, FULL, **options)


@pytest.mark.parametrize("layout", [None, "split", "replicas", "single"])
@pytest.mark.parametrize("name", ["cpu", "mps"])
def test_every_layout_can_be_planned_without_cuda(name, layout):
    chosen = plan([Device(name, 32)], SPRINT, FULL, layout=layout)
    assert (chosen.layout, chosen.df11) == (layout or "single", False)
    assert {chosen.encoder_device, *chosen.denoiser_devices} == {name}


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.floats(1, 150), min_size=1, max_size=4),
    st.sampled_from([None, "split", "replicas", "single"]),
    st.booleans(),
)
def test_weights_always_fit_their_gpu_with_room_to_spare(free, layout, interactive):
    devices = gpus(*free)
    try:
        chosen = plan(devices, QWEN, FULL, layout=layout, interactive=interactive)
    except InputError:
        assert layout == "split" or max(free) < 20
        return
    left = {device.name: device.free for device in devices}
    assert left[chosen.encoder_device] > 16.6
    if chosen.layout == "split":
        left[chosen.encoder_device] -= 16.6
    for name in chosen.denoiser_devices:
        weights = 28.4 * (1 - chosen.offload.get(name, 0) / 60) if chosen.df11 else 40.9
        weights -= 13.6 * (name in chosen.modulation_on_cpu)
        decoding = 1.41 if chosen.may_tile else 3.38
        assert left[name] - weights > max(decoding, 2 * 0.38 * chosen.batch_size)


def test_df11_downloads_leave_out_the_bf16_transformer(doctor):
    sizes = {row["name"]: row["gigabytes"] for row in doctor("--assume-gpus", "24")["downloads"]}
    assert (sizes["Qwen/Qwen-Image"], sizes["DFloat11/Qwen-Image-DF11"]) == (16.8, 28.4)
    assert sizes["Qwen/Qwen2.5-7B-Instruct"] == 15.2


def test_doctor_names_a_missing_cupy_and_a_full_disk(doctor, monkeypatch, tmp_path):
    def without_cupy(name):
        if name.startswith("cupy"):
            raise metadata.PackageNotFoundError(name)
        return "1" if name == "dfloat11" else version(name)

    version = metadata.version
    monkeypatch.setattr(metadata, "version", without_cupy)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "not" / "yet"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=70e9))
    (cupy,) = doctor("--assume-gpus", "24")["missing"]
    assert ".[df11]" in cupy
    (disk,) = doctor("--assume-gpus", "80")["missing"]
    assert "74 GB" in disk


def test_doctor_names_a_cupy_and_a_driver_that_do_not_match_torch(doctor, monkeypatch):
    claim_gpus(monkeypatch, 24, cupy="cupy-cuda13x")
    monkeypatch.setattr("torch.version.cuda", "12.8")
    assert any(".[df11-cuda12]" in line for line in doctor()["missing"])
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    assert any("CUDA 12.8" in line for line in doctor()["missing"])


def test_doctor_describes_this_machine(cli):
    status, out, _ = cli("doctor", "--preset", "tiny", "--device", "cpu")
    assert status == 0
    assert all(word in out for word in ("single", "fp32", "miniature:qwenimage"))


@pytest.mark.parametrize("text", ["", "48,", "big", "0", "nan", "inf"])
def test_doctor_refuses_sizes_that_are_not_numbers(cli, text):
    status, _, err = cli("doctor", "--assume-gpus", text)
    assert status == 2
    assert "--assume-gpus" in err
