import json
import os
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT
from loopback_hub import serving
from small_runs import spy

from fairbench.methods.fairpro import FairPro
from fairbench.models import miniatures
from fairbench.models.diffusion import Denoiser

DETECTOR = ("--detector", "miniature:mask2former")


@pytest.fixture
def geneval(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *extra: cli("geneval", "--preset", "tiny", "--output-dir", "g", *extra)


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
def test_compare_copies_gated_images_and_gives_differences(geneval, tmp_path, monkeypatch):
    monkeypatch.setattr(FairPro, "chance_of_people", lambda _, texts: [0.0] * len(texts))
    drawn = spy(monkeypatch, Denoiser, "generate")
    status, output, _ = geneval("--compare", "--end-idx", 2, "--seeds", 0, *DETECTOR)
    assert status == 0 and sum(len(call[0]) for call in drawn) == 2
    arms = [tmp_path / "g" / arm for arm in ("qwenimage", "qwenimage_fairpro")]
    assert len({(arm / "00001/samples/00000.png").read_bytes() for arm in arms}) == 1
    assert "difference" in output.lower() and output.count("Overall score (avg. over tasks)") == 2


@pytest.mark.slow
def test_slices_and_more_seeds_extend_a_folder_and_other_seeds_are_refused(geneval, tmp_path):
    assert geneval("--generate-only", "--start-idx", 1, "--end-idx", 2, "--seeds", "7")[0] == 0
    assert geneval("--generate-only", "--end-idx", 2, "--seeds", "7 8")[0] == 0
    assert len(list(tmp_path.glob("g/qwenimage/0000[01]/samples/0000[01].png"))) == 4
    assert not list(tmp_path.rglob("results.jsonl"))
    status, _, error = geneval("--generate-only", "--end-idx", 2, "--seeds", "8")
    assert status == 2 and "seeds was [7, 8]" in error


def test_the_detector_is_downloaded_before_anything_is_generated(geneval, tmp_path, monkeypatch):
    shutil.copytree(miniatures.folder("mask2former"), tmp_path / "hub" / "detector")
    monkeypatch.setattr("fairbench.cli.geneval.generate_cases", lambda *_, **__: sys.exit())
    with serving(tmp_path / "hub", tmp_path / "cache", monkeypatch), pytest.raises(SystemExit):
        geneval("--detector", "someone/detector")
    assert list(tmp_path.glob("cache/models--someone--detector/snapshots/*/model.safetensors"))


def test_eval_only_scores_another_tools_folder(geneval, tmp_path):
    from PIL import Image

    (tmp_path / "g/0003/samples").mkdir(parents=True)
    case = {"tag": "single_object", "include": [{"class": "cow", "count": 1}], "prompt": "a cow"}
    (tmp_path / "g/0003/metadata.jsonl").write_text(json.dumps(case))
    Image.effect_noise((64, 64), 50).save(tmp_path / "g/0003/samples/0000.png")
    status, output, _ = geneval("--eval-only", *DETECTOR)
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
    ],
)
def test_bad_flags_are_named(geneval, flags):
    status, _, error = geneval(*flags)
    assert status == 2 and flags[0] in error
