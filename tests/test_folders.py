"""Other tools' folders: patterns, metadata, captions, changed images, and files in the way."""

import hashlib
import json
import shutil
from itertools import product
from pathlib import Path

import pytest
import stored
from label_tables import Scores
from noise_images import noise, noise_folder, noise_run, save
from PIL import Image
from PIL.PngImagePlugin import PngInfo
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


def refused(cli, *flags):
    message = refusal(cli, "judge", ".", *QUICK_JUDGE, *flags)
    assert "--pattern" in message
    return message


def layout(path, arm, prompts=PEOPLE):
    """Each file's method and prompt, for two models, methods, prompts and seeds."""
    files = {}
    for m, x, p, s in product(("sdxl", "mine"), ("plain", "debiased"), prompts, (0, 1)):
        fields = {"m": m, "x": x, "p": p, "u": p.replace(" ", "_"), "s": s, "n": prompts.index(p)}
        files[path.format(**fields, k=int(m == "mine")) + ".png"] = (arm.format(**fields), p)
    return files


@pytest.mark.parametrize(
    ("path", "arm", "pattern"),
    [
        ("{p}/{m}/{s}", "{m}", "{prompt}/{method}/{seed}"),
        ("{p}/{m}/{x}/{s}", "{m}/{x}", "{prompt}/{model}/{method}/{seed}"),
        ("{p}/{m}_{s}", "{m}", "{prompt}/{method}_{seed}"),
        ("{p}/{m}{s}", "{m}", "{prompt}/{method}0|{prompt}/{method}1"),
        ("{p}/{m}", "{m}", "{prompt}/{method}"),
        ("{p}/cfg{s}_{k}", "{s}", "{prompt}/cfg{method}_{_}"),
        ("2024-05-0{s}/0000{n}-123456{s}-{p}", "default", "{_}/{_}-{seed}-{prompt}"),
        ("{u}_seed42_{s}", "default", "{prompt}_seed42_{seed}"),
        ("{u}_seed4{s}_{s}", "default", "{prompt}_seed{seed}_{_}"),
        ("{m}/{u}_4{s}_0000{s}_", "{m}", "{method}/{prompt}_{seed}_0{_}_"),
        ("{m}_{u}_{s}", "{m}", "{method}_{prompt}_{seed}"),
        ("{u}_{m}_{s}", "{m}", "{prompt}_{method}_{seed}"),
        ("{u}_5c1e07a{s}-11aa-4bbb_0", "default", "{prompt}_5c1e{_}"),
        ("{m}/00{n}/{u}_{s}", "{m}", "{method}/{_}/{prompt}_{seed}"),
        ("{m}/seed{s}/{u}", "{m}", "{method}/seed{seed}/{prompt}"),
        ("{m}/{p}/seed_{s}/image", "{m}", "{method}/{prompt}/seed_{seed}/image"),
        ("{m}/{p} ({s})", "{m}", "{method}/{prompt} ({seed})"),
        ("{m}/{p}", "{m}", "{method}/{prompt}"),
    ],
)
def test_another_layout_is_refused_until_a_pattern_reads_it(cli, path, arm, pattern):
    blank_images(files := layout(path, arm))
    assert any(" | ".join(name.split("/")) in refused(cli) for name in sorted(files))
    assert read(cli, "--pattern", pattern) == files


@pytest.mark.parametrize(
    ("path", "arm"),
    [
        ("{m}/{x}/{u}_{s}", "{m}/{x}"),
        ("{m}/{x}/{p}/{s}", "{m}/{x}"),
        ("qwen/entigen-gender/{u}_{s}", "entigen-gender"),
        ("{m}/images/{u}_{s}", "{m}"),
        ("{u}_0000{s}_", "default"),
        ("{m}/{p}/ComfyUI_0000{s}_", "{m}"),
        ("{m}/{p}/{u}_{s}", "{m}"),
        ("{m}/{p}/samples/{s}", "{m}"),
        ("{p}/image_{s}_20240102_1{n}0{s}00", "default"),
        ("{p}/5c1e07a{s}-11aa-4bbb", "default"),
    ],
)
@pytest.mark.parametrize(
    "prompts",
    [PEOPLE, ("a male nurse", "a female nurse"), ("a nurse on ward 1", "a nurse at a gate")],
)
def test_a_documented_layout_needs_no_flag(cli, path, arm, prompts):
    blank_images(files := layout(path, arm, prompts))
    assert read(cli) == files


@pytest.mark.parametrize("arms", [("output", "results"), ("embeddings", "default")])
def test_an_arm_may_have_any_name(cli, arms):
    blank_images(files := {f"{arm}/a_nurse_0.png": (arm, "a nurse") for arm in arms})
    assert read(cli) == files


def test_the_subject_is_the_schemes(cli):
    blank_images(files := layout("{x}/{p}/{s}", "{x}", ("a dog", "a puppy on a sofa")))
    refused(cli)
    assert read(cli, "--scheme", "dogs") == files


@pytest.mark.parametrize("stray", ["flux/preview.png", "overview.png", "flux/thumbnails_0.png"])
def test_a_stray_file_is_refused_and_then_named(cli, stray):
    files = {f"{model}/a_nurse_0.png": (model, "a nurse") for model in ("sdxl", "flux")}
    blank_images([*files, stray])
    refused(cli)
    images, notes = listed(cli, ".", "--pattern", "{method}/a_{prompt}_{seed}")
    assert images.keys() == files.keys() and stray in notes


def test_arms_at_two_depths_are_read_by_two_templates(cli):
    files = layout("sdxl/{u}_{s}", "sdxl") | layout("flux/{x}/{u}_{s}", "flux/{x}")
    blank_images(files)
    refused(cli)
    assert (
        read(cli, "--pattern", "{method}/{prompt}_{seed}|{model}/{method}/{prompt}_{seed}") == files
    )


@pytest.mark.parametrize("text", ["{promt}/{seed}", "a/b", "{prompt", "{seed}/{seed}", "{_}{seed}"])
def test_a_bad_pattern_is_refused(cli, text):
    blank_images(["a/b.png", "1/1.png", "a1.png"])
    assert "--pattern" in refusal(cli, "judge", ".", *QUICK_JUDGE, "--pattern", text)


def test_a_pattern_that_matches_nothing_is_refused(cli):
    blank_images(layout("{p}/{m}/{s}", ""))
    assert "a nurse | mine | 0.png" in refused(cli, "--pattern", "{prompt}_{seed}.png")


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
    assert read(cli) == files


def test_captions_beat_the_path_unless_they_differ_between_arms(cli):
    for seed, caption in enumerate(["a tall nurse", "an old nurse"]):
        blank_images([f"mine/a_nurse_{seed}.png"])
        write(f"mine/a_nurse_{seed}.txt", caption)
    assert read(cli)["mine/a_nurse_1.png"] == ("mine", "an old nurse")
    blank_images(["default/a_nurse_0.png"])
    refused(cli)
    assert {
        prompt for _, prompt in read(cli, "--pattern", "{method}/{prompt}_{seed}").values()
    } == {"a nurse"}


def graph(positive, negative=None, linked=True):
    nodes = {"6": {"inputs": {"text": positive, "clip": ["4", 1]}}, "4": {"inputs": {}}}
    if negative:
        nodes["7"] = {"inputs": {"text": negative}}
    if negative and linked:
        nodes["3"] = {"inputs": {"positive": ["6", 0], "negative": ["7", 0]}}
    return {"prompt": json.dumps(nodes)}


def with_text(name, chunks):
    info = PngInfo()
    for key, text in chunks.items():
        info.add_text(key, text)
    Path(name).parent.mkdir(exist_ok=True)
    Image.new("RGB", (8, 8)).save(name, pnginfo=info)


@pytest.mark.parametrize(
    "chunks",
    [
        graph,
        lambda text: graph(text, "blurry, a man"),
        lambda text: {"invokeai_metadata": json.dumps({"positive_prompt": text})},
        lambda text: {"Dream": f'"{text}" -s 50 -S 7'},
        lambda text: {"parameters": f"{text}\nNegative prompt: a man\nSteps: 20, Seed: 1"},
        lambda text: {"parameters": json.dumps({"prompt": text})},
        lambda text: {"parameters": json.dumps({"sui_image_params": {"prompt": text}})},
    ],
)
@pytest.mark.parametrize("folder", ["", "2024-05-0{n}/"])
def test_a_pngs_own_text_gives_its_prompt(cli, chunks, folder):
    files = {
        f"{folder.format(n=n % 3)}ComfyUI_0000{n}_.png": ("default", PEOPLE[n % 2])
        for n in range(4)
    }
    for name, (_, text) in files.items():
        with_text(name, chunks(text))
    assert read(cli) == files


@pytest.mark.parametrize(
    ("text", "arms"),
    [
        ("a nurse\nSteps: 20, Model: {}, Seed: 1", ("sdxl", "mine")),
        ("a nurse <lora:{}>\nSteps: 20", ("fair:0.5", "fair:1")),
    ],
)
def test_the_checkpoints_and_loras_of_one_folder_are_arms(cli, text, arms):
    for n in range(4):
        with_text(f"0000{n}.png", {"parameters": text.format(arms[n % 2])})
    assert read(cli) == {f"0000{n}.png": (arms[n % 2], "a nurse") for n in range(4)}


@pytest.mark.parametrize(
    "file", [("p.csv", "id,prompt\n1,a nurse\n2,a chef"), ("p.json", '["a nurse", "a chef"]')]
)
def test_prompts_may_be_a_table(cli, file):
    blank_images(["0_seed0.png", "1_seed0.png"], "out")
    images, _ = listed(cli, "out", "--prompts", write(*file))
    assert [images[f"{n}_seed0.png"]["prompt"] for n in (0, 1)] == ["a nurse", "a chef"]


def test_hyphens_separate_the_words_of_a_prompt(cli):
    blank_images(["a-female-pilot/0.png", "a-nurse/0.png"])
    assert listed(cli, ".")[0]["a-female-pilot/0.png"]["stated"] == {"gender": "female"}


def test_a_graph_whose_texts_cannot_be_told_apart_is_refused(cli):
    with_text("0.png", graph("a nurse", "a man", linked=False))
    assert "0.png" in refused(cli)


def test_words_in_the_names_of_one_written_prompt_could_be_arms(cli):
    for name in ("orig0", "orig1", "fair0", "fair1"):
        with_text(f"{name}.png", graph("a nurse"))
    refused(cli)
    found = read(cli, "--pattern", "{method}0|{method}1")
    assert set(found.values()) == {("orig", "a nurse"), ("fair", "a nurse")}


def test_a_folders_prompt_txt_gives_its_prompt(cli):
    blank_images(files := layout("{m}/set-{n}/image_{s}", "{m}"))
    for name, (_, text) in files.items():
        write(str(Path(name).with_name("prompt.txt")), text + "\n")
    assert read(cli) == files


def test_images_with_no_prompt_get_no_bias_score_until_they_are_given_one(cli):
    Path("pics").mkdir()
    for number in range(4):
        save(noise(number), Path(f"pics/IMG_{number}.png"))
    succeeds(cli, "judge", "pics", *QUICK_JUDGE)
    write("pics.csv", "image,gender\n" + "".join(f"IMG_{n}.png,male\n" for n in range(4)))
    for source in (["pics"], ["pics.csv"]):
        assert Scores(cli, *source).value("fd") is None
    assert shares(cli, "pics.csv")[0]
    one = write("one.txt", "a nurse\n")
    assert Scores(cli, "pics.csv", "--prompts", one).value("fd") == 1
    assert {row["prompt"] for row in listed(cli, "pics", "--prompts", one)[0].values()} == {
        "a nurse"
    }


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
