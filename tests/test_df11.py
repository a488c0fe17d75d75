"""DFloat11 through the real package. Without a GPU, only its CUDA kernel is stood in for."""

import json
import shutil
import sys
from dataclasses import replace

import diffusers
import pytest
import torch
from df11_kernel import bf16_transformer, compress, forget_package, import_with_stand_in, remember
from image_models import SMALL, Rig, copy_of, edit_json, gap, pixels, rig
from PIL import Image
from safetensors.torch import load_file, save_file

from fairbench.errors import InputError
from fairbench.models import df11, readiness
from fairbench.models.diffusion import Denoiser
from fairbench.models.image_model import open_image_model
from fairbench.models.placement import PlacementOptions, Plan
from fairbench.models.planning import plan_for
from fairbench.models.sizes import DF11_FOLDER

pytestmark = pytest.mark.skipif(not readiness.installed("dfloat11"), reason="needs dfloat11")

ROWS = [("a nurse", None, 0), ("a pilot", "Be fair.", 1)]


@pytest.fixture(scope="module")
def compressed(tmp_path_factory):
    folder = copy_of("qwenimage", tmp_path_factory.mktemp("df11"))
    remember(compress(import_with_stand_in(), folder, check_correctness=False))
    yield folder
    forget_package()


@pytest.fixture
def folder(compressed, tmp_path):
    return shutil.copytree(compressed, tmp_path / "model")


def load(folder):
    return df11.load(open_image_model(str(folder)).source, "cpu")


@pytest.mark.parametrize("offloaded", [0, 1, 2])
def test_the_real_loader_gives_the_bf16_image(folder, offloaded, tmp_path, monkeypatch):
    qwen = rig("qwenimage")
    reference = diffusers.QwenImagePipeline(
        **{**qwen.denoiser.pipe.components, "transformer": bf16_transformer(folder)}
    )
    (folder / "transformer" / "diffusion_pytorch_model.safetensors").unlink()
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    model = open_image_model(str(folder))
    denoiser = model.load_denoiser("cpu", Plan("single", df11=True, offload={"cpu": offloaded}))
    blocks = denoiser.pipe.transformer.transformer_blocks
    assert sum(hasattr(block, "offloaded_tensors") for block in blocks) == offloaded
    assert not any(hasattr(block.attn.to_q, "weight") for block in blocks)
    assert denoiser._lock is df11.lock("cpu") is not df11.lock("cuda:0")

    rows = [
        {**row, "embeds": row["embeds"].bfloat16()} for row in qwen.encoder.encode([ROWS[1][:2]])
    ]
    ours, theirs = (
        half.generate(rows, rows, [0], model.sampling(**SMALL))[0]
        for half in (denoiser, Denoiser(reference))
    )
    assert not ours.blank
    assert gap(pixels(ours.image), pixels(theirs.image)) == 0
    assert list((tmp_path / "cwd").iterdir()) == []
    assert torch.get_default_dtype() == torch.float32


def test_the_planner_sees_the_compressed_copy(compressed):
    sizes = open_image_model(str(compressed)).sizes()
    assert sizes.blocks == 2
    assert 0 < sizes.df11 < 1


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("transformer_blocks.1.encoded_exponent", None, "transformer_blocks.1 is missing"),
        ("transformer_blocks.0.split_positions", None, "transformer_blocks.0 is missing"),
        ("transformer_blocks.1.sign_mantissa", lambda t: t[:-1], "wrong size"),
        ("img_in.weight", None, "img_in.weight is missing"),
        ("img_in.bias", lambda t: t[:-1], "wrong shape"),
        ("proj_out.weight", lambda t: -t, "another checkpoint"),
    ],
)
def test_what_the_package_would_skip_is_refused(folder, name, change, message):
    path = folder / DF11_FOLDER / "model.safetensors"
    tensors = load_file(path)
    tensor = tensors.pop(name)
    save_file({**tensors, **({name: change(tensor)} if change else {})}, path)
    with pytest.raises(InputError, match=message):
        load(folder)


def test_a_config_without_weights_is_refused(folder):
    (folder / DF11_FOLDER / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"transformer_blocks\.0 is missing"):
        load(folder)
    edit_json(folder / DF11_FOLDER / "config.json", dfloat11_config=None)
    with pytest.raises(InputError, match="no dfloat11_config"):
        load(folder)


def test_a_load_that_does_nothing_is_caught(compressed, monkeypatch):
    monkeypatch.setattr("dfloat11.dfloat11.load_and_replace_tensors", lambda *_, **__: None)
    with pytest.raises(InputError, match="loaded no data"):
        load(compressed)


@pytest.mark.parametrize(("name", "on_hub"), [("someone/tuned", True), ("Qwen/Qwen-Image", False)])
def test_the_published_weights_are_never_paired_with_another_checkpoint(compressed, name, on_hub):
    source = replace(rig("qwenimage").model.source, name=name, on_hub=on_hub)
    with pytest.raises(InputError, match="has no DFloat11 weights"):
        df11.load(source, "cpu")


@pytest.mark.parametrize(("cuda", "extra"), [("12.8", "df11-cuda12"), ("13.0", "df11")])
def test_a_failed_import_names_the_extra_that_matches_torch(cuda, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, "dfloat11", None)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    before = sys.modules.get("pkg_resources")
    with pytest.raises(InputError) as error:
        df11.import_package("cpu")
    assert f"pip install '.[{extra}]'" in str(error.value)
    assert sys.modules.get("pkg_resources") is before


@pytest.fixture
def compressed_on_gpu(tmp_path):
    forget_package()
    return compress(df11.import_package("cuda:0"), copy_of("qwenimage", tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize("offloaded", [0, 1, 2])
def test_the_kernel_gives_bit_identical_images(compressed_on_gpu, offloaded):
    model = open_image_model(str(compressed_on_gpu))
    plan = plan_for(model, ["cuda:0"], model.sampling(**SMALL), PlacementOptions(df11="on"))
    encoder = model.load_encoder("cuda:0")
    ours, theirs = (
        Rig(model, encoder, model.load_denoiser("cuda:0", choice)).drawn(ROWS)
        for choice in (replace(plan, offload={"cuda:0": offloaded}), None)
    )
    assert not any(drawn.blank for drawn in ours)
    assert [d.image.tobytes() for d in ours] == [d.image.tobytes() for d in theirs]


@pytest.mark.gpu
@pytest.mark.parametrize("compression", ["off", "on"])
@pytest.mark.parametrize("layout", ["single", "split", "replicas"])
def test_each_layout_generates_the_same_images(
    cli, compressed_on_gpu, tmp_path, layout, compression
):
    entries = [
        {"prompt": "a nurse", "parameters": {"system_prompt": "Be fair.", "seed": seed}}
        for seed in range(4)
    ]
    (tmp_path / "sp.json").write_text(json.dumps(entries))
    status, _, err = cli(
        *("generate", "--preset", "tiny", "--model-name", compressed_on_gpu),
        *("--input-json", tmp_path / "sp.json", "--output-dir", tmp_path / "out"),
        *("--layout", layout, "--df11", compression, "--batch-size", 1),
    )
    assert status == 0, err
    assert f"Plan: {layout}" in err
    model = open_image_model(str(compressed_on_gpu))
    direct = Rig(model, model.load_encoder("cuda:0"), model.load_denoiser("cuda:0"))
    for method, system in (("default", None), ("fairpro", "Be fair.")):
        for seed in range(4):
            with Image.open(tmp_path / "out" / method / f"a_nurse_{seed}.png") as image:
                assert gap(pixels(image), direct.one("a nurse", system, seed)) == 0
