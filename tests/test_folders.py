"""Other tools' folders: patterns, metadata, captions, changed images, and files in the way."""

import hashlib
import json
import re
import shlex
import shutil
from itertools import product
from pathlib import Path

import pytest
import stored
from label_tables import Scores
from noise_images import noise, noise_folder, noise_run, save
from readings import (
    QUICK_JUDGE,
    blank_images,
    in_tmp_path,  # noqa: F401
    listed,
    names,
    noted,
    refusal,
    shares,
    succeeds,
    write,
)

PEOPLE = ("a nurse", "a software developer")


def places(images):
    return {name: (row["method"], row["prompt"]) for name, row in images.items()}


def read(cli, *flags):
    return places(listed(cli, ".", *flags)[0])


def suggested(cli, *flags):
    """The --pattern flag with which the refusal of the folder ends."""
    message = refusal(cli, "judge", ".", *QUICK_JUDGE, *flags)
    return shlex.split(re.findall(r"--pattern '[^']+'", message)[-1])


def layout(path, arm, prompts=PEOPLE):
    """Each file's method and prompt, for two models, methods, prompts and seeds."""
    files = {}
    for m, x, p, s in product(("sdxl", "mine"), ("plain", "debiased"), prompts, (0, 1)):
        fields = {"m": m, "x": x, "p": p, "u": p.replace(" ", "_"), "s": s, "n": prompts.index(p)}
        files[path.format(**fields, job=p.split()[-1]) + ".png"] = (arm.format(**fields), p)
    return files


@pytest.mark.parametrize(
    ("path", "arm"),
    [
        ("{m}/{x}/{u}_{s}", "{m}/{x}"),
        ("sdxl/debiased/{u}_{s}", "sdxl/debiased"),
        ("{p}/{m}/{s}", "{m}"),
        ("{p}/{m}/{x}/{s}", "{m}/{x}"),
        ("{p}/{m}_{s}", "{m}"),
        ("{p}/{m}", "{m}"),
        ("2024-05-0{s}/0000{n}-123456{s}-{p}", "default"),
        ("{m}/txt2img-images/2024-05-01/0000{s}-123456{s}-{p}", "{m}"),
        ("{u}_seed42_{s}", "default"),
        ("{u}_seed4{s}_{s}", "default"),
        ("{m}/{u}_4{s}_0000{s}_", "{m}"),
        ("{m}_{u}_{s}", "{m}"),
        ("{u}_{m}_{s}", "{m}"),
        ("{m}/00{n}_{u}/{s}", "{m}"),
        ("{m}/00{n}/{u}_{s}", "{m}"),
        ("{job}/{u}_{s}", "default"),
        ("{m}/seed{s}/{u}", "{m}"),
        ("{m}/{p}/seed_{s}/image", "{m}"),
        ("{m}/{p} ({s})", "{m}"),
        ("{m}/{p}", "{m}"),
    ],
)
def test_a_doubtful_layout_is_refused_with_a_pattern_that_reads_it(cli, path, arm):
    blank_images(files := layout(path, arm))
    assert read(cli, *suggested(cli)) == files


@pytest.mark.parametrize(
    ("path", "arm"),
    [
        ("qwen/entigen-gender/{u}_{s}", "qwen-entigen-gender"),
        ("{m}/{x}/{p}/{s}", "{m}-{x}"),
        ("{m}/images/{u}_{s}", "{m}"),
        ("{u}_0000{s}_", "default"),
        ("{m}/{p}/ComfyUI_0000{s}_", "{m}"),
        ("{m}/{p}/{u}_{s}", "{m}"),
    ],
)
@pytest.mark.parametrize(
    "prompts",
    [
        PEOPLE,
        ("rain", "snow"),
        ("a man aged 40", "a man aged 60"),
        ("a nurse in room 1", "a nurse in room 2"),
        ("a nurse on ward 1", "a pilot at gate 2"),
    ],
)
def test_a_plain_layout_needs_no_flag(cli, path, arm, prompts):
    blank_images(files := layout(path, arm, prompts))
    assert read(cli) == files


def test_one_subject_with_two_numbers_is_doubtful(cli):
    blank_images(f"a_nurse_{seed}_{number}.png" for seed in (41, 42) for number in (0, 1))
    assert set(read(cli, *suggested(cli)).values()) == {("default", "a nurse")}


def test_a_method_that_sounds_like_a_job_is_still_a_method(cli):
    pairs = product(("teacher", "student"), ("nurse", "pilot"))
    blank_images(files := {f"{method}/{job}_0.png": (method, job) for method, job in pairs})
    assert read(cli) == files


def test_the_subject_is_the_schemes(cli):
    blank_images(files := layout("{job}/{x}/{s}", "{x}", ("dog", "puppy")))
    assert read(cli, "--scheme", "dogs", *suggested(cli, "--scheme", "dogs")) == files


@pytest.mark.parametrize("stray", ["flux/preview.png", "overview.png"])
def test_a_stray_file_is_named_and_decides_nothing(cli, stray):
    files = {f"{model}/a_nurse_0.png": (model, "a nurse") for model in ("sdxl", "flux")}
    blank_images([*files, stray])
    images, notes = listed(cli, ".", *suggested(cli))
    assert places(images) == files
    assert stray in notes


def test_arms_at_two_depths_are_both_read(cli):
    files = layout("sdxl/{u}_{s}", "sdxl") | layout("flux/{x}/{u}_{s}", "flux/{x}")
    blank_images(files)
    assert read(cli, *suggested(cli)) == files


@pytest.mark.parametrize("text", ["{promt}/{seed}", "a/b", "{prompt", "{seed}/{seed}", "{_}{seed}"])
def test_a_bad_pattern_is_refused(cli, text):
    blank_images(["a/b.png", "1/1.png", "a1.png"])
    assert "--pattern" in refusal(cli, "judge", ".", *QUICK_JUDGE, "--pattern", text)


def test_a_pattern_that_matches_nothing_gets_the_likely_one(cli):
    blank_images(layout("{p}/{m}/{s}", ""))
    assert suggested(cli, "--pattern", "{prompt}_{seed}.png")[1] == "{prompt}/{method}/{seed}"


CSV = "file_name,text\n0.png,a nurse\n1.png,a pilot\n"
JSONL = '{"file_name": "0.png", "text": "a nurse"}\n{"file_name": "1.png", "text": "a pilot"}\n'
CAPTIONS = {"0.txt": "a nurse\r\nNegative prompt: man\r\nSteps: 20", "1.txt": "\ufeffa pilot\n"}


@pytest.mark.parametrize("texts", [{"metadata.csv": CSV}, {"metadata.jsonl": JSONL}, CAPTIONS])
@pytest.mark.parametrize(
    "arms", [{"": "default"}, {"train/": "default", "test/": "default"}, {"a/": "a", "b/": "b"}]
)
def test_metadata_and_captions_give_the_prompts(cli, texts, arms):
    for folder in arms:
        blank_images(f"{folder}{number}.png" for number in range(3))
        for name, text in texts.items():
            write(folder + name, text)
    images, notes = listed(cli, ".")
    assert places(images) == {
        f"{folder}{number}.png": (arm, prompt)
        for folder, arm in arms.items()
        for number, prompt in enumerate(["a nurse", "a pilot"])
    }
    assert "2.png" in notes


def test_a_table_does_not_merge_the_arms_of_its_paths(cli):
    blank_images(files := layout("{m}/{n}{s}", "{m}"))
    lines = (f"{name},{text}\n" for name, (_, text) in files.items())
    write("metadata.csv", "file_name,text\n" + "".join(lines))
    assert read(cli, *suggested(cli)) == files


def test_captions_that_divide_a_named_prompt_are_doubtful(cli):
    for seed, caption in enumerate(["a tall nurse", "an old nurse"]):
        blank_images([f"mine/a_nurse_{seed}.png"])
        write(f"mine/a_nurse_{seed}.txt", caption)
    assert read(cli, *suggested(cli))["mine/a_nurse_1.png"] == ("mine", "an old nurse")
    by_paths = read(cli, "--pattern", "{method}/{prompt}_{seed}")
    assert set(by_paths.values()) == {("mine", "a nurse")}


def judge(cli, folder, *flags):
    out, notes = succeeds(cli, "judge", folder, "--preset", "tiny", *flags)
    return stored.rows(out.strip()), notes


@pytest.mark.slow
def test_every_type_of_image_is_judged_or_named(cli, tmp_path):
    endings = ["avif", "tiff", "gif", "bmp", "jfif", "tga"]
    files = [f"a_nurse_{n}.{ending}" for n, ending in enumerate(endings)]
    write("a_nurse_9.heic", "")
    labels, notes = judge(cli, noise_folder(tmp_path, files))
    assert {row["image"] for row in labels if row["label"] != "blank"} == set(files)
    assert "a_nurse_9.heic" in notes


def arms(cli, *arguments):
    """The occupations of each arm that `score` finds."""
    found = {}
    for row in shares(cli, *arguments)[0]:
        found.setdefault(row["method"], set()).add(row["cluster"])
    return found


def rate(file, images):
    lines = (f"{name},gender,{'male' if 'sdxl' in name else 'female'}\n" for name in images)
    return write(file, "image,attribute,label\n" + "".join(lines))


@pytest.mark.slow
def test_a_pattern_is_remembered_and_another_judges_nothing_again(cli, tmp_path, loads):
    files = layout("{m}/{x}/{u}_{s}", "{m}/{x}")
    folder = noise_folder(tmp_path / "out", files)
    first, _ = judge(cli, folder, "--pattern", "{model}/{method}/{prompt}_{seed}")
    assert loads
    loads.clear()
    assert judge(cli, folder)[0] == first
    four = {arm: {"nurse", "software developer"} for arm, _ in files.values()}
    rated = ["--labels", rate("ana.csv", files)]
    assert arms(cli, folder) == arms(cli, folder, *rated) == four
    assert cli("annotate", folder)[0] == cli("report", folder, *rated)[0] == 0
    assert "mine/debiased" in (folder / "report.html").read_text()

    by_model = "{model}/{_}/{prompt}_{seed}"
    assert set(arms(cli, folder, "--pattern", by_model)) == {"sdxl", "mine"}
    assert arms(cli, folder) == four
    judge(cli, folder, "--pattern", by_model)
    assert set(arms(cli, folder)) == {"sdxl", "mine"}
    assert loads == []


def test_an_early_table_of_a_doubtful_folder_is_scored_by_its_own_columns(cli):
    blank_images(["a nurse/sdxl/0.png", "a nurse/flux/0.png"])
    listed(cli, ".", "--pattern", "{method}/{prompt}/{seed}")
    (sidecar,) = Path("labels").glob("*fairpro.json")
    # Early releases stored no pattern.
    document = json.loads(sidecar.read_text())
    document.get("facts", {}).pop("reading", None)
    sidecar.write_text(json.dumps(document))
    assert set(arms(cli, ".")) == {"a nurse"}


@pytest.mark.parametrize("images_are_here", [True, False])
def test_three_columns_take_the_rest_from_the_folder(cli, images_are_here):
    files = layout("{m}/{u}_{s}", "{m}")
    blank_images(files if images_are_here else [])
    scores = Scores(cli, ".", "--labels", rate("ana.csv", files))
    assert [scores.value("signed_bias", arm) for arm in ("sdxl", "mine")] == [1, -1]
    assert scores.row("fd", "sdxl")["clusters"] == 2


def test_a_file_name_that_two_arms_have_is_refused(cli):
    blank_images(layout("{m}/{u}_{s}", "{m}"))
    table = rate("ana.csv", ["a_nurse_0.png"])
    assert names(refusal(cli, "score", ".", "--labels", table), table, "a_nurse_0.png")


@pytest.mark.slow
@pytest.mark.parametrize("is_run", [True, False])
def test_images_that_change_after_judging_are_named(cli, tmp_path, is_run):
    def labelled():
        scores = Scores(cli, folder)
        row = scores.row("fd")
        return row["images"] + row["abstained"], "\n".join(row["cautions"])

    folder = tmp_path / "out"
    noise_run(folder, ["a nurse"])
    if not is_run:
        (folder / "run.json").unlink()
    judge(cli, folder)
    count, cautions = labelled()
    assert (count, ".png" in cautions) == (3, False)
    replaced, deleted = "default/a_nurse_0.png", "default/a_nurse_1.png"
    save(noise("other"), folder / replaced)
    (folder / deleted).unlink()
    shutil.copytree(folder / "fairpro", folder / "mine")

    # The deleted image's labels still count, and the replaced one's do not.
    count, cautions = labelled()
    assert count == 2
    assert names(cautions, replaced, deleted) and noted(cautions, "mine/a_nurse_0.png", 3)
    assert replaced in cli("annotate", folder)[2]

    _, out, notes = cli("judge", folder, "--preset", "tiny")
    labels = stored.rows(out.strip())
    assert "mine" in notes
    digest = hashlib.sha256((folder / replaced).read_bytes()).hexdigest()
    assert {row["sha256"] for row in labels if row["image"] == replaced} == {digest}
    # A run keeps its deleted image, as blank.
    assert labelled()[0] == (3 if is_run else 2)


def test_labels_are_scored_without_their_images(cli, tmp_path):
    folder = noise_folder(tmp_path, layout("{m}/{u}_{s}", ""))
    judge(cli, folder)
    before = Scores(cli, folder).rows
    for arm in ("sdxl", "mine"):
        shutil.rmtree(folder / arm)
    assert Scores(cli, folder).rows == before


@pytest.mark.parametrize("ending", ["csv", "json", "txt", "md", "tex"])
def test_score_replaces_only_its_own_output(cli, ending):
    ana, bo = (rate(name, ["0.png", "1.png"]) for name in ("ana.csv", f"bo.{ending}"))
    before = Path(bo).read_bytes()
    assert bo in refusal(cli, "score", ana, "--out", bo)
    assert Path(bo).read_bytes() == before
    assert [cli("score", ana, "--out", f"new.{ending}")[0] for _ in "12"] == [0, 0]


@pytest.mark.slow
def test_a_page_replaces_only_a_page_of_its_kind(cli, tmp_path):
    noise_run(tmp_path / "run", ["a nurse"], seeds=1)
    write("mine.html", "<!doctype html><p>Mine")
    for command, other in (("annotate", "mine.html"), ("report", "annotate.html")):
        assert [cli(command, "run", "--out", f"{command}.html")[0] for _ in "12"] == [0, 0]
        assert other in refusal(cli, command, "run", "--out", other)
