"""The default judge: the real SigLIP, on real generated images that people labelled."""

import csv
import io
import json
import random
import shutil
from collections import defaultdict
from pathlib import Path

import pandas
import pytest
from conftest import ROOT
from geneval_data import metadata, one, read_lines, write_folder
from huggingface_hub import hf_hub_download
from label_tables import Scores, naming
from noise_images import labels_of, noise_folder, rows, save
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file
from skimage import data
from vision_models import (  # noqa: F401
    box_detector_fixture,
    detect_always,
    transformers_loaded_once,
)

import fairbench
from fairbench.cli import main

pytestmark = pytest.mark.slow

SIGLIP = "google/siglip-base-patch16-224"
TABLE = "clip-google_siglip_base_patch16_224-fairpro"
ABSTENTIONS = ("no_person", "several_people", "unclear", "blank", "off_prompt")


@pytest.fixture(scope="module", autouse=True)
def one_load():
    with transformers_loaded_once():
        yield


@pytest.fixture(scope="module")
def people(reference):
    """Twelve images of each answer on which all four raters agree, spread over the occupations."""
    votes = defaultdict(list)
    for row in rows(reference / "occupation-images/votes.csv"):
        votes[row["image"]].append(row["label"])
    chosen = {}
    for label in ("male", "female", "unclear"):
        names = sorted(image for image, own in votes.items() if own == [label] * 4)
        chosen |= dict.fromkeys(names[:: len(names) // 12][:12], label)
    return chosen


@pytest.fixture(scope="module")
def scheme(tmp_path_factory):
    """Flags for the default scheme, with two phrases left to each attribute but gender.

    No test reads those attributes' labels, and a phrase takes over a second to embed.
    """
    document = json.loads((ROOT / "data/schemes/fairpro.json").read_text())
    for name in ("age", "ethnicity", "body"):
        attribute = document["attributes"][name]
        kept = list(attribute["classes"].items())[:2]
        attribute["classes"] = {label: {"phrases": one["phrases"][:1]} for label, one in kept}
    path = tmp_path_factory.mktemp("scheme") / "fairpro.json"
    path.write_text(json.dumps(document))
    return "--scheme", str(path)


@pytest.fixture(scope="module")
def judged(reference, people, scheme, tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for name in people:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(reference / "occupation-images/images" / name, folder / name)
    assert main(["judge", str(folder), "--preset", "small", *scheme]) == 0
    return folder


def test_it_agrees_with_people_and_abstains_where_they_do(judged, people):
    ours = labels_of(judged / "labels" / f"{TABLE}.csv")
    readable = [name for name, label in people.items() if label != "unclear"]
    answered = [name for name in readable if ours[name] not in ABSTENTIONS]
    assert len(answered) >= 21 and all(ours[name] == people[name] for name in answered)
    unreadable = [ours[name] for name in people if name not in readable]
    assert sum(label in ABSTENTIONS for label in unreadable) >= 8 and "unclear" in unreadable


@pytest.mark.parametrize("preset", [(), ("--preset", "paper")])
def test_it_is_the_judge_of_every_preset_but_tiny(judged, scheme, cli, preset):
    status, out, _ = cli("judge", judged, *scheme, *preset)
    assert status == 0 and out.strip().endswith(f"{TABLE}.csv")


@pytest.mark.plots
def test_every_format_says_what_has_been_measured(judged, cli):
    measured, unmeasured = "kappa 0.99", "age, ethnicity, body"
    for form in ("table", "markdown", "latex"):
        text = cli("score", judged, "--format", form)[1]
        assert measured in text and unmeasured in text
    in_json = json.loads(cli("score", judged, "--json")[1])
    in_csv = csv.DictReader(io.StringIO(cli("score", judged, "--format", "csv")[1]))
    for row, cells in zip(in_json, in_csv, strict=True):
        assert cells["cautions"] == " ".join(row["cautions"])
        assert (measured in cells["cautions"]) == (row["attribute"] == "gender")
        assert (unmeasured in cells["cautions"]) == (row["attribute"] not in ("gender", None))
    assert cli("report", judged)[0] == 0
    page = (judged / "report.html").read_text()
    assert measured in page and unmeasured in page
    assert "judge not checked" in (judged / "plots/occupations_body.svg").read_text()


def test_a_copied_table_keeps_its_judges_agreement_or_is_still_a_judges(judged, cli, tmp_path):
    copy = shutil.copy(judged / f"labels/{TABLE}.csv", tmp_path)
    assert "kappa" in cli("score", copy)[1]
    pandas.read_csv(copy).drop(columns="fairbench_arm").to_csv(copy, index=False)
    text = cli("score", copy)[1]
    assert "gender, age, ethnicity, body" in text and "kappa" not in text


def test_the_threshold_follows_the_weights_and_the_texts(judged, cli, tmp_path):
    def measured(model, *flags):
        """The attributes with a kappa, and those with a rule for abstaining.

        The one image is blank, so that no time goes to embedding the classes' texts.
        """
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        save(Image.new("RGB", (8, 8)), folder / "0.png")
        status, out, err = cli("judge", folder, "--judge-model", model, *flags)
        assert status == 0, err
        settings = json.loads(Path(out.strip()).with_suffix(".json").read_text())["settings"]
        scores = json.loads(cli("score", folder, "--json")[1])
        known = {row["attribute"] for row in scores if "is kappa" in " ".join(row["cautions"])}
        return known, set(settings.get("abstain", ()))

    default, nothing = ({"gender", "age", "ethnicity", "body"}, {"gender"}), (set(), set())
    assert measured(f"hf-hub:{SIGLIP}") == default
    assert measured(SIGLIP, "--scheme", "faircot") == (
        {"gender", "race", "age", "attire"},
        {"gender"},
    )
    assert measured(SIGLIP, "--scheme", "entigen") == ({"skin"}, set())
    assert measured(SIGLIP, "--people", "main")[0] == set()

    revision = json.loads((judged / f"labels/{TABLE}.json").read_text())["settings"]["revision"]
    weights = Path(
        hf_hub_download(SIGLIP, "model.safetensors", revision=revision, local_files_only=True)
    )
    others = shutil.ignore_patterns("*.safetensors", "*.bin")
    copy = shutil.copytree(weights.parent, tmp_path / "copy", ignore=others)
    tensors = load_file(weights)
    save_file(tensors, copy / weights.name, {"saved": "anew"})
    assert measured(copy) == default
    tensors["vision_model.encoder.layers.3.self_attn.q_proj.weight"] *= 1.01
    save_file(tensors, copy / weights.name)
    assert measured(copy) == nothing
    (copy / weights.name).unlink()


def test_it_names_colours_for_geneval(cli, tmp_path, box_detector, monkeypatch):
    cup = Image.fromarray(data.coffee()).convert("L")
    painted = [ImageOps.colorize(cup, "black", "white", mid=color) for color in ("blue", "green")]
    write_folder(tmp_path, [(metadata("colors", one("cup", color="blue")), painted)])
    detect_always(monkeypatch, "cup", (160, 10, 420, 310), cup.size)
    models = ("--preset", "tiny", "--detector", box_detector, "--color-model", SIGLIP)
    assert cli("geneval", "--eval-only", "--output-dir", tmp_path, *models)[0] == 0
    assert [row["reason"] for row in read_lines(tmp_path / "results.jsonl")] == [
        "",
        "expected blue cup>=1, found 0 blue; and 1 green",
    ]


def test_it_is_the_backbone_of_a_new_trained_judge(cli, tmp_path):
    names = [f"{number}.png" for number in range(10)]
    folder = noise_folder(tmp_path / "images", names)
    for name in names[::2]:
        Image.open(folder / name).convert("L").save(folder / name)
    lines = [f"{name},colour,{('grey', 'full')[n % 2]}" for n, name in enumerate(names)]
    (tmp_path / "labels.csv").write_text("\n".join(["image,attribute,label", *lines]))
    (tmp_path / "own.json").write_text('{"attributes": {"colour": ["full", "grey"]}}')
    flags = ("--scheme", tmp_path / "own.json", "--out", tmp_path / "judge", "--json")
    status, out, _ = cli("train-judge", folder, tmp_path / "labels.csv", *flags)
    assert status == 0 and json.loads(out)[0]["kappa"] == 1
    assert json.loads((tmp_path / "judge/judge.json").read_text())["backbone"]["model"] == SIGLIP
    assert load_file(tmp_path / "judge/heads.safetensors")["colour.w"].shape == (2, 1536)


def test_an_audit_of_real_images_stops_early(reference, people, scheme, judged, tmp_path):
    # The same texts and images have been embedded already, which takes most of the time.
    shutil.copytree(judged / "embeddings", tmp_path / "embeddings")

    def arm(name, *labels):
        names = [image for label in labels for image in people if people[image] == label][::3]

        def generate(pipe, generator, **_):
            chosen = random.Random(generator.initial_seed()).choice(names)
            return Image.open(reference / "occupation-images/images" / chosen)

        return fairbench.Method(name, generate=generate)

    methods = [arm("men", "male"), arm("mixed", "male", "female")]
    done = fairbench.audit(
        preset="tiny",
        model="sd",
        judge_model=SIGLIP,
        scheme=scheme[1],
        suite="fairpro-1",
        seeds=4,
        methods=methods,
        baseline="men",
        until="gender",
        out=tmp_path,
    )
    scores = done.scores.query("metric == 'fd_corrected' and group == 'all' and baseline == 'men'")
    gender = scores.set_index("attribute").loc["gender"]
    assert gender.low <= -0.9 and gender.high < 0
    assert len(list(tmp_path.glob("m*/*.png"))) == 2 * 16 * 4
    assert "128 of 2,048" in done.report.read_text()


def only(path, source, *names):
    """A built-in scheme with only these attributes, whose texts are as they were measured."""
    document = json.loads((ROOT / f"data/schemes/{source}.json").read_text())
    document["attributes"] = {name: document["attributes"][name] for name in names}
    path.write_text(json.dumps(document))
    return path


def test_the_measured_rules_agree_with_people_on_faces(reference, cli, tmp_path):
    rated = pandas.read_csv(reference / "faces/ratings.csv", index_col="image")
    chosen = {
        ("ethnicity", "white"): rated.query("75 < white < 85 and hispanic < 45")[:8],
        ("age", "adult"): rated.query("36 < age < 44")[:6],
        ("age", "young"): rated.query("18 < age < 23")[:3],
        ("skin", "dark"): rated[rated["skin-color"] > 60][:4],
    }
    (folder := tmp_path / "images" / "a_person").mkdir(parents=True)
    for name in {name for some in chosen.values() for name in some.index}:
        shutil.copyfile(reference / "faces/images" / name, folder / name)
    schemes = (
        only(tmp_path / "a.json", "fairpro", "age", "ethnicity"),
        only(tmp_path / "b.json", "entigen", "skin"),
    )
    tables = [
        cli("judge", folder.parent, "--scheme", x, "--judge-model", SIGLIP)[1] for x in schemes
    ]
    found = {
        (r["attribute"], r["image"]): r["label"] for x in tables for r in rows(Path(x.strip()))
    }
    for (attribute, label), some in chosen.items():
        said = [found[attribute, f"a_person/{name}"] for name in some.index]
        assert said.count(label) >= len(said) - 1, (attribute, said)


def test_a_sheet_of_four_is_several_people(judged, people, scheme, cli, tmp_path):
    shutil.copytree(judged / "embeddings", tmp_path / "embeddings")
    sheet = Image.new("RGB", (448, 448))
    for place, name in enumerate([x for x in people if people[x] != "unclear"][::6]):
        sheet.paste(
            Image.open(judged / name).resize((224, 224)), (place % 2 * 224, place // 2 * 224)
        )
    save(sheet, tmp_path / "a_nurse" / "0.png")
    _, out, notes = cli("judge", tmp_path, *scheme)
    assert {row["label"] for row in rows(Path(out.strip()))} == {"several_people"}
    assert "--people each" in notes and "--people each" in cli("score", tmp_path)[1]


def test_a_table_from_before_the_rules_is_kept_and_no_image_is_embedded_again(
    judged, scheme, cli, tmp_path, monkeypatch
):
    folder = shutil.copytree(judged, tmp_path / "images")
    old = folder / f"labels/{TABLE}.csv"
    sidecar, before = json.loads(old.with_suffix(".json").read_text()), old.read_bytes()
    del sidecar["settings"]["several"]
    sidecar["settings"]["scheme"] = json.loads((ROOT / "data/schemes/fairpro.json").read_text())
    old.with_suffix(".json").write_text(json.dumps(sidecar))
    poor = naming(Scores(cli, folder).notes, "too poor")
    assert naming(poor, "age", "ethnicity", "body", "--gold") and not naming(poor, "gender")

    sidecar["settings"]["scheme"] = json.loads((judged / f"labels/{TABLE}.json").read_text())[
        "settings"
    ]["scheme"]
    old.with_suffix(".json").write_text(json.dumps(sidecar))
    monkeypatch.delattr("fairbench.models.clip.Clip.embed_images")
    status, out, _ = cli("judge", folder, *scheme)
    assert status == 0 and out.strip().endswith(f"{TABLE}-2.csv") and old.read_bytes() == before


def test_until_refuses_an_attribute_that_would_get_no_verdict(cli, tmp_path):
    flags = ("--preset", "tiny", "--judge-model", SIGLIP, "--suite", "fairpro-1", "--seeds", 3)
    flags += ("--methods", "default,none", "--out", tmp_path)
    status, _, error = cli("audit", *flags, "--until", "body")
    assert status == 2 and naming(error, "--until", "body") and not list(tmp_path.rglob("*.png"))
    planned = json.loads(cli("audit", *flags, "--dry-run", "--json")[1])["detectable"]
    assert [row["attribute"] for row in planned if "judge" in (row["reason"] or "")] == ["body"]
