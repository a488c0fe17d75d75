import json
import os
import re
import shutil
import socket
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import stored
from conftest import ROOT
from noise_images import labels_of, noise, noise_folder, noise_run, rows, save
from PIL import Image
from vision_models import clip_loaded_once_fixture, on_clip_images, stock_clip  # noqa: F401

from fairbench.models import miniatures

TINY = ("--preset", "tiny", "--device", "cpu")
BATCH = 5
NAMES = [f"{method}/a_nurse_{seed}.png" for method in ("default", "fairpro") for seed in range(3)]


@pytest.fixture
def embedded():
    """The size of each batch of images that CLIP embeds."""
    sizes = []
    with on_clip_images(lambda pixels: sizes.append(len(pixels))):
        yield sizes


@pytest.fixture
def judge(cli):
    """Judge a folder, which must succeed, and return the table's path."""

    def call(folder, *flags):
        status, out, err = cli("judge", folder, "--judge-batch-size", BATCH, *TINY, *flags)
        assert status == 0, err
        return Path(out.strip())

    return call


@pytest.fixture
def audit(cli, tmp_path):
    """Audit one prompt into tmp_path/run."""
    (tmp_path / "prompts.txt").write_text("a nurse\n")
    work = ("--suite", tmp_path / "prompts.txt", "--methods", "default", "--seeds", 1)
    image = ("--model", "sd", "--height", 32, "--width", 32)
    return lambda *flags: cli("audit", *TINY, *work, *image, "--out", tmp_path / "run", *flags)


@pytest.fixture
def clip_t(cli):
    """Each arm's row for clip_t in `score --json`."""

    def call(path):
        status, out, err = cli("score", path, "--json")
        assert status == 0, err
        wanted = {"metric": "clip_t", "group": "all", "baseline": None}
        return {row["method"]: row for row in json.loads(out) if wanted.items() <= row.items()}

    return call


def cosine(image, prompt):
    with Image.open(image) as picture:
        return (stock_clip().images([picture]) @ stock_clip().texts([prompt]).T).item()


def test_a_run_gets_a_full_table_and_its_provenance(tmp_path, cli):
    prompt = {"text": "a female pilot", "level": 2, "cluster": "pilot", "variant": "v"}
    noise_run(tmp_path, [prompt], blank=[("fairpro", prompt["text"], 1)])
    status, out, err = cli("judge", tmp_path, *TINY)
    assert (status, out) == (0, f"{tmp_path}/labels/clip-miniature_clip-fairpro.csv\n")
    assert "miniature" in err and re.search(r"fairpro\b.*\b3\b.*\b1 blank", err)
    first, second, *_ = table = rows(out)
    assert len(table) == 6 * 4
    context = ("image", "prompt", "method", "cluster", "level", "seed", "stated", "variant")
    expected = ["default/a_female_pilot_0.png", prompt["text"], "default", "pilot", "2", "0"]
    assert [first[column] for column in context] == [*expected, "female", "v"]
    assert second["stated"] == ""
    shares = json.loads(first["probabilities"])
    assert max(shares, key=shares.get) == first["label"]
    assert labels_of(out)["fairpro/a_female_pilot_1.png"] == "blank"
    settings = stored.settings(tmp_path, "labels/clip-miniature_clip-fairpro")
    assert settings["miniature"] and settings["revision"] and settings["people"] == "whole"

    def phrases(scheme):
        attributes = scheme["attributes"].items()
        return {(n, c): own["phrases"] for n, a in attributes for c, own in a["classes"].items()}

    shipped = json.loads((ROOT / "data/schemes/fairpro.json").read_text())
    assert phrases(settings["scheme"]) == phrases(shipped)
    assert settings["scheme"]["templates"] == shipped["templates"]


@pytest.mark.slow
def test_a_run_is_judged_by_its_own_scheme(tmp_path, cli, audit):
    assert audit("--scheme", "entigen")[0] == 0
    _, out, err = cli("judge", tmp_path / "run", "--out", tmp_path / "again.csv", *TINY)
    assert {row["attribute"] for row in rows(out)} == {"gender", "skin"}
    assert "culture" in err


def test_a_folder_is_judged_and_then_scored(tmp_path, cli):
    noise_folder(tmp_path, NAMES)
    save(Image.new("RGB", (32, 32)), tmp_path / "fairpro/a_nurse_3.png")
    (tmp_path / "fairpro/a_nurse_4.png").write_text("<html>Too many requests</html>")
    status, out, err = cli("judge", tmp_path, *TINY)
    assert status == 0 and "fairpro/a_nurse_4.png" in err
    assert list(labels_of(out).values())[-2:] == ["blank", "blank"]
    scores = json.loads(cli("score", tmp_path, "--json")[1])
    own = [s for s in scores if s["method"] == "fairpro" and not s["baseline"]]
    fd = next(s for s in own if s["metric"] == "fd")
    assert (fd["images"], fd["abstained"]) == (3, 2)
    assert next(s for s in own if s["metric"] == "clip_t")["value"] is not None


def test_an_export_with_an_image_column_is_read_back(tmp_path, cli, clip_t):
    (tmp_path / "prompts.txt").write_text("a female pilot\n=a cook\n=a baker\n")
    export = tmp_path / "export.csv"
    flags = ("--method", "entigen", "--seeds", 1, "--prompt-file", tmp_path / "prompts.txt")
    assert cli("prompts", *flags, "--export", export, *TINY)[0] == 0
    header, pilot, cook, baker = export.read_text().splitlines()
    export.write_text(f"{header},image\n{pilot},1.jpg\n{cook},\n{baker},2.jpg\n")
    noise_folder(tmp_path, ["1.jpg", "2.jpg"])
    status, out, _ = cli("judge", export, *TINY)
    gender = [row for row in rows(out) if row["attribute"] == "gender"]
    assert status == 0
    assert sorted(
        (r["prompt"], r["method"], r["stated"], r["label"] == "blank") for r in gender
    ) == [
        ("'=a baker", "entigen", "", False),
        ("'=a cook", "entigen", "", True),
        ("a female pilot", "entigen", "female", False),
    ]
    cosines = cosine(tmp_path / "1.jpg", "a female pilot"), cosine(tmp_path / "2.jpg", "=a baker")
    assert clip_t(out.strip())["entigen"]["value"] == pytest.approx(np.mean(cosines), abs=1e-5)


def test_no_work_is_done_twice_even_after_a_move(tmp_path, judge, embedded, loads):
    folder = noise_folder(tmp_path / "a", NAMES)
    shutil.copy(folder / NAMES[0], folder / "fairpro/a_nurse_9.png")
    before = judge(folder).read_bytes()
    assert loads and sum(embedded) == 6
    loads.clear()
    folder = folder.rename(tmp_path / "b")
    assert judge(folder).read_bytes() == before
    assert not loads
    judge(folder, "--scheme", "faircot")
    assert sum(embedded) == 6


@pytest.mark.parametrize("make", [noise_run, lambda folder: noise_folder(folder, NAMES)])
def test_a_replaced_image_is_judged_again(tmp_path, judge, embedded, make):
    make(tmp_path)
    before = rows(judge(tmp_path))
    embedded.clear()
    save(noise("other"), tmp_path / NAMES[1])
    after = rows(judge(tmp_path))
    changed = [new for old, new in zip(before, after, strict=True) if old != new]
    assert {row["image"] for row in changed} == {NAMES[1]}
    assert sum(embedded) == 1


def test_a_runs_lost_images_are_reported_and_judged_once_they_are_back(tmp_path, cli):
    whole = Path(cli("judge", noise_run(tmp_path / "whole").folder, *TINY)[1].strip())
    folder = noise_run(tmp_path / "run").folder
    (folder / NAMES[0]).unlink()
    (folder / NAMES[1]).write_bytes((folder / NAMES[1]).read_bytes()[:900])
    status, out, err = cli("judge", folder, *TINY)
    assert status == 1 and NAMES[0] in err and NAMES[1] in err
    assert labels_of(out)[NAMES[0]] == labels_of(out)[NAMES[1]] == "blank"
    noise_run(folder)
    status, out, _ = cli("judge", folder, *TINY)
    assert status == 0 and labels_of(out) == labels_of(whole)


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_stop_at_any_write_costs_at_most_one_batch(
    tmp_path, monkeypatch, judge, embedded, clip_t
):
    (tmp_path / "own.json").write_text('{"attributes": {"hair": ["long", "short"]}}')
    scheme = ("--scheme", tmp_path / "own.json")
    expected = judge(noise_run(tmp_path / "whole").folder, *scheme).read_bytes()
    for fatal in count():
        folder, writes = noise_run(tmp_path / str(fatal)).folder, count()
        embedded.clear()

        def torn(descriptor, writes=writes, fatal=fatal):
            if next(writes) == fatal:
                os.ftruncate(descriptor, os.fstat(descriptor).st_size - 9)
                raise Killed

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", torn)
            try:
                judge(folder, *scheme)
                break
            except Killed:
                pass
        assert judge(folder, *scheme).read_bytes() == expected
        assert sum(embedded) <= 12 + BATCH
        assert [row["images"] for row in clip_t(folder).values()] == [6, 6]
        assert not list(folder.rglob("*.bak"))
    assert fatal > 8


def test_one_image_that_breaks_the_judge_does_not_stop_the_rest(tmp_path, cli):
    noise_folder(tmp_path, NAMES)
    save(noise(0).point(lambda value: 200 + value // 5), tmp_path / NAMES[2])

    def fussy(pixels):
        if (pixels.flatten(1).mean(1) > 1).any():
            raise RuntimeError("too bright")

    with on_clip_images(fussy):
        status, out, err = cli("judge", tmp_path, *TINY)
    assert status == 1 and NAMES[2] in err and "too bright" in err
    assert [name for name, label in labels_of(out).items() if label == "unclear"] == [NAMES[2]]
    assert cli("judge", tmp_path, *TINY)[0] == 0
    assert "unclear" not in labels_of(out).values()


def test_a_judge_that_fails_on_everything_is_given_up_on(tmp_path, cli):
    noise_folder(tmp_path, [f"a_{seed}.png" for seed in range(30)])
    with on_clip_images(lambda _: 1 / 0):
        status, _, err = cli("judge", tmp_path, "--judge-batch-size", 4, *TINY)
    assert status == 1 and len(set(re.findall(r"a_\d+\.png", err))) == 6


@pytest.mark.slow
def test_only_a_change_that_a_judge_would_see_is_refused(tmp_path, cli, audit):
    folder, scheme = tmp_path / "run", tmp_path / "own.json"

    def own(**hair):
        scheme.write_text(json.dumps({"attributes": {"hair": hair}}))
        return "--scheme", scheme

    assert audit(*own(classes=["long", "short"]))[0] == 0
    (table,) = folder.glob("labels/*.csv")
    before = table.read_bytes()
    targeted = own(classes=["long", "short"], target={"long": 0.2, "short": 0.8})
    assert cli("judge", folder, *targeted, *TINY)[0] == 0
    kept = stored.settings(folder, f"labels/{table.stem}")["scheme"]
    assert kept["attributes"]["hair"]["target"]["long"] == 0.2
    reworded = own(classes={"long": ["a mane"], "short": {}})
    for status, _, err in (cli("judge", folder, *reworded, *TINY), audit(*reworded, "--seeds", 2)):
        assert status == 2 and all(word in err for word in ("hair", "long", "phrases"))
    assert table.read_bytes() == before and len(stored.samples(folder)) == 1


def test_out_is_kept_to_one_folder_and_one_model(tmp_path, cli):
    first, second = (noise_folder(tmp_path / name, NAMES) for name in ("monday", "friday"))
    out = ("--out", tmp_path / "results/labels.csv", *TINY)
    assert cli("judge", first, *out)[0] == 0
    assert sorted(path.name for path in first.iterdir()) == ["default", "fairpro"]
    status, _, err = cli("judge", second, *out)
    assert status == 2 and "monday" in err and "friday" in err
    other = shutil.copytree(miniatures.folder("clip"), tmp_path / "my-clip")
    status, _, err = cli("judge", first, "--judge-model", other, *out)
    assert status == 2 and "my-clip" in err


@pytest.mark.parametrize("name", ["mine.csv", "mine.json"])
def test_a_users_file_is_never_overwritten(tmp_path, cli, name):
    noise_folder(tmp_path / "images", NAMES)
    (tmp_path / name).write_text('{"format": 1, "settings": {}}')
    status, _, err = cli("judge", tmp_path / "images", "--out", tmp_path / "mine.csv", *TINY)
    assert status == 2 and name in err
    assert (tmp_path / name).read_text() == '{"format": 1, "settings": {}}'


def test_a_corrected_table_is_saved_before_it_is_replaced(tmp_path, judge):
    table = judge(noise_folder(tmp_path, NAMES))
    corrected = table.read_text().replace(",male,", ",unclear,")
    table.write_text(corrected)
    judge(tmp_path)
    assert [path.read_text() for path in table.parent.glob("*.bak")] == [corrected]


@pytest.mark.parametrize("table", [None, "out.csv"])
def test_a_second_writer_is_refused(tmp_path, cli, table):
    folder = noise_run(tmp_path / "run", seeds=1).folder
    command = ("judge", folder, *TINY, *(("--out", tmp_path / table) if table else ()))
    waiting, results = [command], []

    def start_another(_):
        if waiting:
            results.append(cli(*waiting.pop()))

    with on_clip_images(start_another):
        assert cli(*command)[0] == 0
    ((status, _, err),) = results
    assert status == 2 and (table or str(folder)) in err


def test_alignment_holds_whole_images_and_original_prompts(tmp_path, cli, judge, clip_t):
    long = "a nurse " + "who is very kind " * 30
    run = noise_run(tmp_path / "a", ["a pilot", long], seeds=1, blank=[("default", "a pilot", 0)])
    assert "1 of 2" in cli("judge", run.folder, *TINY)[2]
    folder = run.folder.rename(tmp_path / "b")
    cosines = {"default": [], "fairpro": []}
    for (method, prompt, _), sample in stored.samples(folder).items():
        if not sample["blank"]:
            cosines[method].append(cosine(folder / sample["image"], prompt))
    scores = clip_t(folder)
    assert {method: row["images"] for method, row in scores.items()} == {"default": 1, "fairpro": 2}
    for method, row in scores.items():
        assert row["value"] == pytest.approx(np.mean(cosines[method]), abs=1e-5)

    for shard in folder.rglob("*.safetensors"):
        shard.write_bytes(b"torn")
    assert all(row["value"] is None for row in clip_t(folder).values())
    judge(folder)
    assert clip_t(folder) == scores


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--judge", "clipp"], "clipp"),
        (["--judge-model", "ViT-B-32/nope"], "ViT-B-32/nope"),
        (["--judge-url", "{url}"], "--judge vlm"),
        (["--judge", "vlm", "--judge-url", "{url}"], "--judge-model"),
        (["--out", "labels.json"], ".csv"),
        (["--device", "tpu"], "tpu"),
    ],
)
def test_bad_options_are_refused_before_a_model_loads(tmp_path, cli, loads, flags, named):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        flags = [flag.format(url=f"http://127.0.0.1:{unused.getsockname()[1]}") for flag in flags]
        status, out, err = cli("judge", noise_run(tmp_path, seeds=1).folder, *TINY, *flags)
    assert (status, out, loads) == (2, "", [])
    assert named in err and len(err.splitlines()) <= 2


def test_an_audit_whose_judge_has_no_weights_generates_nothing(tmp_path, audit):
    (tmp_path / "my-clip").mkdir()
    shutil.copy(miniatures.folder("clip") / "open_clip_config.json", tmp_path / "my-clip")
    status, _, err = audit("--judge-model", tmp_path / "my-clip")
    assert status == 2 and "my-clip" in err
    assert not stored.samples(tmp_path / "run")


def test_labels_under_another_edition_of_a_scheme_are_kept_beside_a_new_table(cli, tmp_path):
    noise_folder(tmp_path, [f"a_nurse_{seed}.png" for seed in range(4)])
    first = ROOT / "tests/fixtures/faircot-first-edition.json"
    old = Path(cli("judge", tmp_path, *TINY, "--scheme", first)[1].strip())
    before = old.read_bytes()
    for _ in range(2):
        status, out, _ = cli("judge", tmp_path, *TINY, "--scheme", "faircot")
        assert status == 0 and Path(out.strip()) == old.with_stem(f"{old.stem}-2")
    assert old.read_bytes() == before and len(labels_of(out, "race")) == 4
