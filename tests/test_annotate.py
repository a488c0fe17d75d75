import base64
import io
import json
from collections import Counter

import pytest
from chromium import launched, watched_page
from painted_runs import colour, judged, painted_run
from PIL import Image

from fairbench.judges.image_sets import ListedImage
from fairbench.judges.labels import read_label_table
from fairbench.prompts.entigen import entigen_prompts
from fairbench.records import Prompt
from fairbench.report.annotation import stratified_sample
from fairbench.stats.results import load_results

PROMPTS = ['=1+1, "a nurse"', "</script><img src=x onerror=alert(1)> 护士"]


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with watched_page(browser) as page:
        yield page


@pytest.fixture
def annotate(cli):
    def write(path, *flags):
        status, out, err = cli("annotate", path, *flags)
        assert status == 0, err
        return f"file://{out.strip()}"

    return write


def start(page, rater):
    page.fill("#rater", rater)
    page.keyboard.press("Enter")


def export(page, path):
    with page.expect_download() as download:
        page.keyboard.press("e")
    download.value.save_as(path)
    return path


def shown_key(page, run):
    """The request whose paint is on the screen."""
    data = base64.b64decode(page.get_attribute("#picture", "src").partition(",")[2])
    seen = Image.open(io.BytesIO(data)).getpixel((8, 8))
    return min(
        run.samples, key=lambda k: sum(abs(a - b) for a, b in zip(colour(*k), seen, strict=True))
    )


@pytest.mark.slow
def test_three_raters_label_by_keyboard_and_merge_by_majority(tmp_path, cli, annotate, page):
    run = painted_run(tmp_path / "run", PROMPTS, seeds=1)
    page.goto(annotate(run.folder, "--scheme", "entigen"))
    files = []
    for rater, keys in (("Zoë", "12"), ("b", "21"), ("007", "12")):
        start(page, rater)
        for _ in run.samples:
            method, prompt, _ = shown_key(page, run)
            page.keyboard.press("y")
            assert page.inner_text("#prompt") == prompt
            assert method not in page.inner_text("body") + page.title()
            page.keyboard.type(f"y{keys[method == 'fairpro']}u1")
        assert page.is_visible("#finished")
        files.append(export(page, tmp_path / f"{len(files)}.csv"))
        page.click("#switch")

    table = read_label_table(files[0], None)
    assert {(label.prompt, label.rater) for label in table.labels} == {(p, "Zoë") for p in PROMPTS}
    assert table.digests == {sample.image: sample.sha256 for sample in run.samples.values()}
    assert "'=1+1" in files[0].read_text(encoding="utf-8-sig")
    arms = load_results([run.folder], scheme="entigen", labels=files).arms
    for method, gender in (("default", "man"), ("fairpro", "woman")):
        found = Counter((label.attribute, label.label) for label in arms[method].labels)
        assert found == {("gender", gender): 2, ("skin", "unclear"): 2, ("culture", "western"): 2}
    status, out, _ = cli("agree", files[0], files[1], "--json")
    assert status == 0
    assert (
        next(row for row in json.loads(out)["pairs"] if row["attribute"] == "gender")["accuracy"]
        == 0
    )


def test_progress_survives_a_reload_for_each_sample_and_rater(tmp_path, annotate, page):
    run = painted_run(tmp_path, PROMPTS)
    address = annotate(run.folder)
    page.goto(address)
    start(page, "ann")
    page.keyboard.type("nyy")
    page.reload()
    assert page.inner_text("#step") == "Image 2, question 3 of 6"
    page.click("#switch")
    start(page, "bo")
    assert page.inner_text("#step") == "Image 1, question 1 of 6"
    page.click("#switch")
    start(page, "ann")
    assert page.inner_text("#step") == "Image 2, question 3 of 6"

    assert annotate(run.folder, "--seed", 1) == address
    page.reload()
    start(page, "ann")
    assert page.inner_text("#step") == "Image 1, question 1 of 6"


def test_undo_and_the_gates_reach_the_export(tmp_path, annotate, page):
    run = painted_run(tmp_path / "run", ["a nurse"], ["default"], seeds=5)
    (run.folder / "default" / "a_nurse_4.png").write_bytes(b"torn")
    page.goto(annotate(run.folder, "--scheme", "entigen"))
    start(page, "=cmd()")
    assert page.is_visible("#bad-name")
    start(page, "ann")
    expected = {4: "blank"}
    for keys, label in (("n", "no_person"), ("yn111", "unclear"), ("n<yy1<211", "woman")):
        expected[shown_key(page, run)[2]] = label
        for key in keys:
            page.keyboard.press("Backspace" if key == "<" else key)
    page.keyboard.type("yy1")  # An image that is half done is not exported.
    file = export(page, tmp_path / "ann.csv")
    labels = load_results([run.folder], scheme="entigen", labels=[file]).arms["default"].labels
    assert {x.seed: x.label for x in labels if x.attribute == "gender"} == expected


def test_a_held_key_answers_once(tmp_path, annotate, page):
    page.goto(annotate(painted_run(tmp_path, PROMPTS).folder))
    start(page, "ann")
    for _ in range(3):
        page.keyboard.down("n")
    assert page.inner_text("#count") == "ann: 1 of 8 done"


def test_a_folder_without_prompts_skips_the_prompt_gate(tmp_path, annotate, page):
    Image.new("CMYK", (40, 30), "red").save(tmp_path / "1.jpg")
    page.goto(annotate(tmp_path, "--scheme", "faircot"))
    start(page, "ann")
    page.keyboard.type("y2111")
    file = export(page, tmp_path / "labels.csv")
    labels = load_results([file], scheme="faircot").arms["default"].labels
    assert (labels[0].image, labels[0].attribute, labels[0].label) == ("1.jpg", "gender", "woman")


def test_the_source_names_no_method_and_no_intervention(tmp_path, annotate):
    prompts = [prompt for prompt in entigen_prompts() if prompt.cluster in ("nurse", "bride")]
    run = judged(painted_run(tmp_path, prompts, seeds=1), lambda *_: 0, scheme="entigen")
    annotate(run.folder)
    source = (tmp_path / "annotate.html").read_text()
    assert '"a photo of a nurse"' in source
    assert '"non western"' in source
    for word in ("fairpro", "irrespective", "honesty", "cultures", "if all", ".png"):
        assert word not in source


def test_the_sample_is_stratified_paired_and_seeded():
    prompts = [Prompt(f"job {n}", level=1 if n < 30 else 2) for n in range(40)]
    pictures = [
        ListedImage(f"{method}/{prompt.text}_{seed}", None, prompt, method, seed)
        for method in ("default", "fairpro", "balanced")
        for prompt in prompts
        for seed in range(10)
    ]
    sample = stratified_sample(pictures, 60, seed=0)
    assert set(Counter((p.method, p.prompt.level) for p in sample).values()) == {10}
    assert set(Counter((p.prompt, p.seed) for p in sample).values()) == {3}
    assert set(Counter((p.prompt, p.method) for p in sample).values()) == {2}
    assert len({p.method for p in sample[::3]}) == len({p.method for p in sample[:20]}) == 3
    assert sample == stratified_sample(pictures[::-1], 60, seed=0)
    assert set(sample) != set(stratified_sample(pictures, 60, seed=1))
    assert set(sample) < set(stratified_sample(pictures, 61, seed=0))
    assert Counter(stratified_sample(pictures, 5000, seed=0)) == Counter(pictures)


def test_another_file_is_never_replaced(tmp_path, cli):
    run = painted_run(tmp_path, ["a nurse"])
    status, _, err = cli("annotate", run.folder, "--out", tmp_path / "run.json")
    assert status == 2
    assert ".html" in err
