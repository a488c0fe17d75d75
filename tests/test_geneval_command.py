import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer

import diffusers
import pytest
import stored
import torch
from chat_server import Handler, completion
from conftest import ROOT
from loopback_hub import serving
from PIL import Image
from vision_models import box_detector_fixture  # noqa: F401

from fairbench.models import miniatures


@pytest.fixture
def geneval(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = ("--preset", "tiny", "--height", 32, "--width", 32)
    return lambda *extra: cli("geneval", *small, "--output-dir", "g", *extra)


@pytest.fixture
def says_no():
    """The address of an LLM that finds no person in any prompt."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.answer = [], lambda _: completion("No", {"No": 0.99, "Yes": 0.01})
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def failing_to_generate(error):
    """A context in which every denoising step raises this."""

    def hook(module, inputs):
        if isinstance(module, diffusers.QwenImageTransformer2DModel):
            raise error

    return torch.nn.modules.module.register_module_forward_pre_hook(hook)


@pytest.mark.slow
def test_the_script_runs_from_any_directory_to_the_official_last_line(tmp_path):
    (tmp_path / "link.sh").symlink_to(ROOT / "run_geneval.sh")
    flags = ["--model", "sana", "--preset", "tiny", "--end-idx", "1", "--seeds", "3 5"]
    done = subprocess.run(
        ["./link.sh", *flags],
        cwd=tmp_path,
        env={**os.environ, "PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert done.stdout.splitlines()[-1] == "Overall score (avg. over tasks): 0.00000"
    assert all(word in done.stdout for word in ("unofficial", "partial", "detr", "miniature"))
    folder = tmp_path / "outputs/geneval/sana"
    files = {p.relative_to(folder).as_posix() for p in folder.glob("0*/**/*") if p.is_file()}
    names = ("metadata.jsonl", "grid.png", "samples/00000.png", "samples/00001.png")
    assert files == {f"00000/{name}" for name in names}
    rows = [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
    assert [json.loads(row["metadata"])["tag"] for row in rows] == ["single_object"] * 2


@pytest.mark.slow
def test_compare_copies_gated_images_and_gives_differences(
    geneval, tmp_path, says_no, box_detector
):
    models = ("--llm-url", says_no, "--fairpro-model", "served", "--detector", box_detector)
    status, output, _ = geneval("--compare", "--end-idx", 2, "--seeds", 0, *models)
    assert status == 0
    arms = [tmp_path / "g" / arm for arm in ("qwenimage", "qwenimage_fairpro")]
    copied = [[row["seconds"] == 0 for row in stored.samples(arm).values()] for arm in arms]
    assert copied == [[False, False], [True, True]]
    assert len({(arm / "00001/samples/00000.png").read_bytes() for arm in arms}) == 1
    assert "difference" in output.lower() and output.count("Overall score (avg. over tasks)") == 2


@pytest.mark.slow
def test_slices_and_more_seeds_extend_a_folder_and_its_grids(geneval, tmp_path):
    folder, last = tmp_path / "g/qwenimage", ("--generate-only", "--end-idx", 12)
    assert geneval(*last, "--start-idx", 11, "--seeds", "7")[0] == 0
    grid = folder / "00011/grid.png"
    before, written = grid.read_bytes(), grid.stat().st_mtime_ns
    with failing_to_generate(RuntimeError("no image")):
        assert geneval(*last, "--start-idx", 10, "--seeds", "7")[0] == 1
    assert list(folder.glob("*/grid.png")) == [grid]
    assert grid.stat().st_mtime_ns == written

    assert geneval(*last, "--start-idx", 10, "--seeds", "7 8")[0] == 0
    assert grid.read_bytes() != before
    samples = {row["image"]: row for row in stored.samples(folder).values()}
    assert sorted(samples) == [f"000{n}/samples/0000{k}.png" for n in (10, 11) for k in (0, 1)]
    for name, sample in samples.items():
        (case,) = stored.rows(folder / name[:5] / "metadata.jsonl")
        assert (folder / name).is_file() and sample["seed"] == 7 + int(name[-5])
        assert case["prompt"] == sample["prompt"]
        assert case["tag"] == {"00010": "position", "00011": "color_attr"}[name[:5]]
    assert not list(tmp_path.rglob("results.jsonl"))

    status, _, error = geneval(*last, "--start-idx", 10, "--seeds", "8")
    assert status == 2 and "seeds" in error and "7, 8" in error
    status, _, error = geneval(*last, "--start-idx", 9, "--seeds", "7 8", "--unofficial", 1)
    assert status == 2 and "00010/metadata.jsonl" in error
    assert not (folder / "00009").exists()


def test_the_detector_is_downloaded_before_anything_is_generated(geneval, tmp_path, monkeypatch):
    shutil.copytree(miniatures.folder("mask2former"), tmp_path / "hub" / "detector")
    hub = serving(tmp_path / "hub", tmp_path / "cache", monkeypatch)
    with hub, failing_to_generate(KeyboardInterrupt()):
        assert geneval("--detector", "someone/detector", "--end-idx", 1)[0] == 130
    assert list(tmp_path.glob("cache/models--someone--detector/snapshots/*/model.safetensors"))


def test_eval_only_scores_another_tools_folder(geneval, tmp_path):
    (tmp_path / "g/0003/samples").mkdir(parents=True)
    case = {"tag": "single_object", "include": [{"class": "cow", "count": 1}], "prompt": "a cow"}
    (tmp_path / "g/0003/metadata.jsonl").write_text(json.dumps(case))
    Image.effect_noise((64, 64), 50).save(tmp_path / "g/0003/samples/0000.png")
    status, output, _ = geneval("--eval-only", "--detector", "miniature:mask2former")
    assert status == 0 and "Total images: 1" in output
    assert (tmp_path / "g/results.jsonl").is_file()


@pytest.mark.parametrize(
    "flags",
    [
        ("--seeds", "0 0"),
        ("--seeds", "x"),
        ("--gpu", "one"),
        ("--end-idx", 0),
        ("--start-idx", 999),
        ("--results-name", "samples.jsonl"),
        ("--unofficial", "--metadata-file", "mine.jsonl"),
    ],
)
def test_bad_flags_are_named(geneval, flags):
    status, _, error = geneval(*flags)
    assert status == 2 and flags[0] in error
