"""DFloat11 through the real package. Without a GPU, only its CUDA kernel is stood in for."""

import json
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import groupby

import diffusers
import pytest
import torch
from df11_kernel import bf16_transformer, compress, forget_package, import_with_stand_in, remember
from image_models import (
    SMALL,
    Rig,
    cache_as,
    claim_gpus,
    copy_of,
    dfloat11_package,
    edit_json,
    gap,
    opened,
    pixels,
    rig,
    watching,
)
from PIL import Image
from safetensors.torch import load_file, save_file
from small_runs import generate_arguments, system_prompt_file

from fairbench import InputError

pytestmark = pytest.mark.skipif(not find_spec("dfloat11"), reason="needs dfloat11")

DF11_FOLDER = "transformer_df11"
FAIR = ("a pilot", "Be fair.")
ROWS = [("a nurse", None, 0), (*FAIR, 1)]


@pytest.fixture(scope="module")
def compressed(tmp_path_factory):
    folder = copy_of("qwenimage", tmp_path_factory.mktemp("df11"))
    remember(compress(import_with_stand_in(), folder, check_correctness=False))
    yield folder
    forget_package()


@pytest.fixture
def folder(compressed, tmp_path):
    return shutil.copytree(compressed, tmp_path / "model")


@pytest.fixture
def generate(cli, tmp_path):
    source = system_prompt_file(tmp_path / "sp.json", ["a nurse"], seeds=1)
    return lambda *flags: cli(*generate_arguments(source, tmp_path / "out", "--df11", "on", *flags))


def load(folder, offloaded=0):
    """No command puts DFloat11 on a CPU."""
    return Rig.placed(opened(folder), df11=True, offload={"cpu": offloaded})


def bf16_image(loaded):
    rows = [{**row, "embeds": row["embeds"].bfloat16()} for row in loaded.encoder.encode([FAIR])]
    return loaded.denoiser.generate(rows, rows, [0], loaded.model.sampling(**SMALL))[0]


@pytest.mark.parametrize("offloaded", [0, 1, 2])
def test_the_real_loader_gives_the_bf16_image(folder, offloaded, tmp_path, monkeypatch):
    qwen = rig("qwenimage")
    reference = diffusers.QwenImagePipeline(
        **{**qwen.denoiser.pipe.components, "transformer": bf16_transformer(folder)}
    )
    (folder / "transformer" / "diffusion_pytorch_model.safetensors").unlink()
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    loaded = load(folder, offloaded)
    blocks = loaded.denoiser.pipe.transformer.transformer_blocks
    assert sum(hasattr(block, "offloaded_tensors") for block in blocks) == offloaded
    assert not any(hasattr(block.attn.to_q, "weight") for block in blocks)
    ours, theirs = bf16_image(loaded), bf16_image(qwen.around(reference))
    assert not ours.blank
    assert gap(pixels(ours.image), pixels(theirs.image)) == 0
    assert list((tmp_path / "cwd").iterdir()) == []
    assert torch.get_default_dtype() == torch.float32


def test_models_on_one_device_take_turns_since_they_unpack_into_one_buffer(compressed):
    models, threads = [load(compressed), load(compressed)], []

    def linger(_):
        threads.append(threading.get_ident())
        time.sleep(0.02)

    with watching(diffusers.QwenImageTransformer2DModel, linger), ThreadPoolExecutor(2) as pool:
        list(pool.map(bf16_image, models))
    assert len(list(groupby(threads))) == 2


def test_the_planner_sees_the_compressed_copy(compressed):
    sizes = opened(compressed).sizes()
    assert sizes.blocks == 2
    assert 0 < sizes.df11 < 1


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("transformer_blocks.1.encoded_exponent", None, "transformer_blocks.1"),
        ("transformer_blocks.0.split_positions", None, "transformer_blocks.0"),
        ("transformer_blocks.1.sign_mantissa", lambda t: t[:-1], "transformer_blocks.1"),
        ("img_in.weight", None, "img_in.weight"),
        ("img_in.bias", lambda t: t[:-1], "img_in.bias"),
        ("proj_out.weight", lambda t: -t, "proj_out.weight"),
    ],
)
def test_what_the_package_would_skip_is_refused(folder, name, change, named):
    path = folder / DF11_FOLDER / "model.safetensors"
    tensors = load_file(path)
    tensor = tensors.pop(name)
    save_file({**tensors, **({name: change(tensor)} if change else {})}, path)
    with pytest.raises(InputError, match=named):
        load(folder)


def test_a_config_without_weights_is_refused(folder):
    (folder / DF11_FOLDER / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"transformer_blocks\.0"):
        load(folder)
    edit_json(folder / DF11_FOLDER / "config.json", dfloat11_config=None)
    with pytest.raises(InputError, match="dfloat11_config"):
        load(folder)


def test_a_load_that_does_nothing_is_caught(compressed, monkeypatch):
    monkeypatch.setattr("dfloat11.dfloat11.load_and_replace_tensors", lambda *_, **__: None)
    with pytest.raises(InputError, match=DF11_FOLDER):
        load(compressed)


@pytest.mark.parametrize(("name", "on_hub"), [("someone/tuned", True), ("Qwen/Qwen-Image", False)])
def test_the_published_weights_are_never_paired_with_another_checkpoint(
    generate, loads, name, on_hub, tmp_path, monkeypatch
):
    cache_as("someone/tuned", tmp_path / "hub", monkeypatch)
    monkeypatch.chdir(tmp_path)
    if not on_hub:
        copy_of("qwenimage", tmp_path / "Qwen").rename(name)
    claim_gpus(monkeypatch, 80)
    status, _, error = generate("--model", name)
    assert status == 2 and "--df11" in error and not loads


@pytest.mark.parametrize(("cuda", "extra"), [("12.8", "df11-cuda12"), ("13.0", "df11")])
def test_a_failed_import_names_the_extra_that_matches_torch(
    generate, compressed, cuda, extra, monkeypatch
):
    claim_gpus(monkeypatch, 80)
    monkeypatch.setitem(sys.modules, "dfloat11", None)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    before = sys.modules.get("pkg_resources")
    status, _, error = generate("--model", compressed)
    assert status == 2 and f".[{extra}]" in error
    assert sys.modules.get("pkg_resources") is before


@pytest.fixture
def compressed_on_gpu(tmp_path):
    forget_package()
    return compress(dfloat11_package("cuda:0"), copy_of("qwenimage", tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize("offloaded", [0, 1, 2])
def test_the_kernel_gives_bit_identical_images(compressed_on_gpu, offloaded):
    model = opened(compressed_on_gpu)
    ours = Rig.placed(model, "cuda:0", df11=True, offload={"cuda:0": offloaded}).drawn(ROWS)
    theirs = Rig.placed(model, "cuda:0").drawn(ROWS)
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
    assert layout in err
    direct = Rig.placed(opened(compressed_on_gpu), "cuda:0")
    for method, system in (("default", None), ("fairpro", "Be fair.")):
        for seed in range(4):
            with Image.open(tmp_path / "out" / method / f"a_nurse_{seed}.png") as image:
                assert gap(pixels(image), direct.one("a nurse", system, seed)) == 0
