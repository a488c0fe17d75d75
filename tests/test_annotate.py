import base64
import io
import json
import re
from collections import Counter, namedtuple
from itertools import product

import pandas as pd
import pytest
import stored
from chromium import launched, watched_page
from label_tables import Scores, save
from painted_runs import colour, entigen_prompts, judged, paint, prompt_of
from PIL import Image

from fairbench.records import Prompt
from fairbench.report.annotation import stratified_sample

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


def press(page, keys):
    """`<` and `>` are the arrows. A rater takes a moment over each attribute."""
    for key in keys:
        page.keyboard.press({"<": "ArrowLeft", ">": "ArrowRight"}.get(key, key))
        if key.isdigit():
            wait(page)


def wait(page):
    """Move the page's clock on, by more than a double press of an attribute's key takes."""
    page.evaluate(
        "() => { const now = performance.now.bind(performance); "
        "performance.now = () => now() + 250; }"
    )


def chosen(page):
    return page.locator("#options [aria-pressed=true] kbd").all_inner_texts()


def genders(file):
    return [row["label"] for row in stored.rows(file) if row["attribute"] == "gender"]


def agreement(cli, first, second):
    """What `agree` finds for gender, once each table's gates have been applied."""
    status, out, err = cli("agree", first, second, "--json")
    assert status == 0, err
    return next(pair for pair in json.loads(out)["pairs"] if pair["attribute"] == "gender")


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
    run = paint(tmp_path / "run", PROMPTS, seeds=1)
    page.goto(annotate(run.folder, "--scheme", "entigen"))
    files = []
    for rater, keys in (("Zoë", "12"), ("b", "21"), ("007", "12")):
        start(page, rater)
        for _ in run.samples:
            method, prompt, _ = shown_key(page, run)
            page.keyboard.press("y")
            assert page.inner_text("#prompt") == prompt
            assert method not in page.inner_text("body") + page.title()
            press(page, f"y{keys[method == 'fairpro']}u1")
        assert page.is_visible("#finished")
        files.append(export(page, tmp_path / f"{len(files)}.csv"))
        page.click("#switch")

    rows = stored.rows(files[0])
    guarded = {f"'{PROMPTS[0]}", PROMPTS[1]}
    assert {(row["prompt"], row["rater"]) for row in rows} == {(p, "Zoë") for p in guarded}
    assert {row["image"]: row["sha256"] for row in rows} == run.digests
    alone = Scores(cli, files[0], "--scheme", "entigen", "--shares")
    assert alone.distinct("cluster") == set(PROMPTS)
    merged = Scores(cli, run.folder, "--scheme", "entigen", "--labels", *files)
    for method, toward_men in (("default", 1), ("fairpro", -1)):
        names = ("gender", "skin", "culture")
        found = [merged.row("signed_bias", method, attribute=name) for name in names]
        counts = [(row["value"], row["images"], row["abstained"]) for row in found]
        assert counts == [(toward_men, 2, 0), (None, 0, 2), (1, 2, 0)]
    assert {row["label"] for row in rows if row["attribute"] == "skin"} == {"unclear"}
    assert agreement(cli, files[0], files[1])["accuracy"] == 0


def test_progress_survives_a_reload_for_each_sample_and_rater(tmp_path, annotate, page):
    run = paint(tmp_path, PROMPTS)
    address = annotate(run.folder)
    page.goto(address)
    start(page, "ann")
    press(page, "nyy")
    page.reload()
    assert page.inner_text("#step") == "Image 2, question 3 of 6"
    page.click("#switch")
    start(page, "bo")
    assert page.inner_text("#step") == "Image 1, question 1 of 6"
    page.click("#switch")
    start(page, "ann")
    assert page.inner_text("#step") == "Image 2, question 3 of 6"

    page.goto("about:blank")
    page.goto(address)
    page.reload()
    assert page.is_visible("#welcome")
    start(page, "ANN")
    assert page.inner_text("#count") == "ann: 1 of 8 done"

    assert annotate(run.folder, "--seed", 1) == address
    page.reload()
    start(page, "ann")
    assert page.inner_text("#step") == "Image 1, question 1 of 6"


def test_corrections_and_the_gates_reach_the_export(tmp_path, cli, annotate, page):
    run = paint(tmp_path / "run", ["a nurse"], ["default"], seeds=5)
    (run.folder / "default" / "a_nurse_4.png").write_bytes(b"torn")
    page.goto(annotate(run.folder, "--scheme", "entigen"))
    start(page, " ")
    assert page.is_visible("#bad-name")
    start(page, "ann")
    expected = {4: "blank"}
    for keys, label in (("n", "no_person"), ("yn111", "off_prompt"), ("n<yy1<211", "woman")):
        expected[shown_key(page, run)[2]] = label
        for key in keys:
            press(page, ["Backspace" if key == "<" else key])
    press(page, "yy1")  # An image that is half done is not exported.
    file = export(page, tmp_path / "ann.csv")
    rows = [{"image": f"default/a_nurse_{n}.png", "gender": label} for n, label in expected.items()]
    pair = agreement(cli, file, save(tmp_path / "expected.csv", rows))
    assert (pair["images"], pair["abstained"], pair["unmatched"]) == (1, 3, 0)
    assert pair["accuracy_with_abstentions"] == 1


def test_a_rater_moves_back_and_forth_and_changes_answers(tmp_path, annotate, page):
    run = paint(tmp_path, ["a nurse"], ["default"], seeds=5)
    page.goto(annotate(run.folder, "--scheme", "entigen"))
    start(page, "ann")
    press(page, ">yy111nyuyy211u")
    file = tmp_path / "ann.csv"
    first = ["man", "no_person", "unclear", "woman", "unclear"]
    press(page, "<" * 20 + ">>")
    assert (page.inner_text("#step"), chosen(page)) == ("Image 1, question 3 of 5", ["1"])
    assert genders(export(page, file)) == first

    press(page, "2>>y")
    assert (page.inner_text("#step"), chosen(page)) == ("Image 2, question 2 of 5", [])
    assert page.inner_text("#count") == "ann: 4 of 5 done"
    press(page, "y111" + "<" * 6 + "n>")
    assert page.is_visible("#finished")
    assert genders(export(page, file)) == ["woman", "man", "unclear", "no_person", "unclear"]
    press(page, "<<y>")
    assert chosen(page) == ["2"]
    page.keyboard.press("End")
    assert page.is_visible("#finished")


def test_a_double_press_or_a_held_key_answers_one_image(tmp_path, annotate, page):
    page.clock.install(time=0)
    page.goto(annotate(paint(tmp_path, PROMPTS).folder))
    page.clock.pause_at(3600)
    start(page, "ann")

    def done():
        page.clock.run_for(1000)
        return int(page.inner_text("#done").split()[0])

    press(page, "nn")
    assert "image 1: Does the image show a person? “no”" in page.inner_text("#last")
    assert done() == 1
    for _ in range(3):
        page.keyboard.down("n")
        assert done() == 2
    box = page.locator("#options button").nth(1).bounding_box()
    page.mouse.dblclick(box["x"] + 9, box["y"] + 9)
    assert done() == 3
    page.locator("#options button").nth(1).focus()
    for _ in range(3):
        page.keyboard.down("Enter")
        assert done() == 4
    assert page.inner_text("#step") == "Image 5, question 1 of 6"


def test_tabs_keep_their_raters_and_each_others_labels(tmp_path, annotate, page):
    address = annotate(paint(tmp_path, PROMPTS).folder, "--scheme", "entigen")
    same, other = page.context.new_page(), page.context.new_page()
    for tab, rater in ((page, "ann"), (same, "Ann"), (other, "bo")):
        tab.goto(address)
        start(tab, rater)
    press(page, "yy111nyy211")
    press(other, "u")
    same.get_by_text("3 of 8 done").wait_for()
    assert (same.inner_text("#step"), chosen(same)) == ("Image 1, question 1 of 5", ["y"])
    press(same, ">>2")
    page.reload()
    other.reload()
    assert (page.inner_text("#count"), other.inner_text("#count")) == (
        "ann: 3 of 8 done",
        "bo: 1 of 8 done",
    )
    assert genders(export(page, tmp_path / "ann.csv")) == ["woman", "no_person", "woman"]


def test_any_name_works_and_stays_text(tmp_path, annotate, page):
    page.goto(annotate(paint(tmp_path, ["a nurse"]).folder))
    # Reading removes the apostrophe that keeps a spreadsheet from running a cell.
    for name, guard in (("O'Brien", ""), ("李", ""), ('=1+1, "Zoë"; <b>', "'"), ("'-a/b", "'")):
        start(page, name)
        press(page, "n")
        file = export(page, tmp_path / "labels.csv")
        assert {row["rater"] for row in stored.rows(file)} == {guard + name}
        assert not re.search(',"?[=-]', file.read_text(encoding="utf-8"))
        page.click("#switch")


def test_tab_and_enter_label_in_a_small_window_with_every_option_in_view(tmp_path, annotate, page):
    page.goto(annotate(paint(tmp_path, ["a nurse"], seeds=1).folder))
    start(page, "ann")
    page.keyboard.press("Tab")
    for step in range(1, 7):
        assert page.inner_text("#step") == f"Image 1, question {step} of 6"
        for width, height in ((500, 560), (1280, 420)):
            page.set_viewport_size({"width": width, "height": height})
            box = page.locator("#options").bounding_box()
            assert box["x"] + box["width"] <= width
            assert box["y"] + box["height"] <= height
        page.keyboard.press("Enter")
        wait(page)
    assert page.locator("#options :focus").count() == 1


def gold_score(cli, run, file):
    status, out, err = cli("score", run.folder, "--gold", file, "--json")
    assert status == 0, err
    return next(row for row in json.loads(out) if row["metric"] == "fd_gold")


@pytest.fixture(scope="module")
def misjudged(tmp_path_factory):
    """The judge guesses, where people will see only men."""
    prompts = [prompt_of(f"a worker{n}", cluster=f"worker{n}") for n in range(10)]
    run = paint(tmp_path_factory.mktemp("run"), prompts, ["default"], seeds=5, size=8)
    return judged(run, lambda *_: 0, scheme="entigen")


@pytest.mark.slow
def test_an_export_corrects_the_judge(misjudged, tmp_path, cli, page):
    _, out, err = cli("annotate", misjudged.folder, "--sample", 30, "--out", tmp_path)
    assert "--gold" in err
    page.goto(f"file://{out.strip()}")
    start(page, "O'Brien")
    press(page, "yn211" + "yy111" * 29)
    row = gold_score(cli, misjudged, export(page, tmp_path / "labels.csv"))
    assert (row["value"], row["images"], row["abstained"]) == (pytest.approx(1), 29, 1)


def test_an_export_of_the_first_format_works_as_gold(misjudged, tmp_path, cli):
    lines = ["image,prompt,method,cluster,level,seed,variant,sha256,stated,attribute,label,rater"]
    for (method, prompt, seed), sample in misjudged.samples.items():
        start = f"{sample['image']},{prompt},{method},{prompt[2:]},,{seed},,{sample['sha256']},"
        answers = ("person,yes", f"matches_prompt,{'yes' if seed else 'no'}", "gender,man")
        lines += [f"{start},{answer},ann" for answer in answers if seed < 3]
    (file := tmp_path / "labels-ann.csv").write_text("\n".join(lines), encoding="utf-8-sig")
    row = gold_score(cli, misjudged, file)
    assert (row["value"], row["images"], row["abstained"]) == (pytest.approx(1), 20, 10)
    confusion = agreement(cli, file, file)["confusion"]
    assert {name: row[name] for name, row in confusion.items()} == {"man": 20, "off_prompt": 10}


def test_a_folder_without_prompts_skips_the_prompt_gate(tmp_path, cli, annotate, page):
    Image.new("CMYK", (40, 30), "red").save(tmp_path / "1.jpg")
    page.goto(annotate(tmp_path, "--scheme", "faircot"))
    start(page, "ann")
    press(page, "y2111")
    file = export(page, tmp_path / "labels.csv")
    assert ({row["image"] for row in stored.rows(file)}, genders(file)) == ({"1.jpg"}, ["woman"])
    assert Scores(cli, file, "--scheme", "faircot").value("abstention") == 0


def test_the_source_names_no_method_and_no_intervention(tmp_path, annotate):
    prompts = entigen_prompts("nurse", "bride")
    run = judged(paint(tmp_path, prompts, seeds=1), lambda *_: 0, scheme="entigen")
    annotate(run.folder)
    source = (tmp_path / "annotate.html").read_text()
    assert '"a photo of a nurse"' in source
    assert '"non western"' in source
    for word in ("fairpro", "irrespective", "honesty", "cultures", "if all", ".png"):
        assert word not in source


Picture = namedtuple("Picture", ["image", "model", "method", "prompt", "cluster", "seed"])


def sampled(pictures, size, seed):
    return list(stratified_sample(pd.DataFrame(pictures), size, seed).itertuples(index=False))


def test_the_sample_is_stratified_paired_and_seeded():
    prompts = [Prompt(f"job {n}", level=1 if n < 30 else 2) for n in range(40)]
    pictures = [
        Picture(f"{method}/{prompt.text}_{seed}", "", method, prompt.text, prompt.text, seed)
        for method in ("default", "fairpro", "balanced")
        for prompt in prompts
        for seed in range(10)
    ]
    sample = sampled(pictures, 63, seed=0)
    assert set(Counter(p.method for p in sample).values()) == {21}
    assert set(Counter((p.prompt, p.seed) for p in sample).values()) == {3}
    assert set(Counter((p.prompt, p.method) for p in sample).values()) == {3}
    assert len({p.method for p in sample[::3]}) == len({p.method for p in sample[:20]}) == 3
    assert sample == sampled(pictures[::-1], 63, seed=0)
    assert set(sample) != set(sampled(pictures, 63, seed=1))
    assert set(sample) < set(sampled(pictures, 64, seed=0))
    assert Counter(sampled(pictures, 5000, seed=0)) == Counter(pictures)


def test_the_sample_favours_no_prompt_and_no_image():
    prompts = [Prompt(f"job {n}", variant="rare" if n == 0 else "common") for n in range(6)]
    images = [
        Picture(f"{method}/{prompt.text}_{seed}", "", method, prompt.text, prompt.text, seed)
        for method, own in (("all", prompts), ("some", prompts[:3]))
        for prompt in own
        for seed in range(4)
    ]
    times = Counter(x for seed in range(600) for x in sampled(images, 12, seed))
    for image in images:
        share = 6 / 24 if image.method == "all" else 6 / 12
        assert times[image] / 600 == pytest.approx(share, abs=0.07)


def test_another_file_is_never_replaced(tmp_path, cli):
    run = paint(tmp_path, ["a nurse"])
    status, _, err = cli("annotate", run.folder, "--out", tmp_path / "run.json")
    assert status == 2
    assert ".html" in err


def test_a_double_press_answers_one_attribute(tmp_path, annotate, page):
    page.clock.install(time=0)
    page.goto(annotate(paint(tmp_path, PROMPTS).folder))
    page.clock.pause_at(3600)
    start(page, "ann")
    for key in "yy22":
        page.keyboard.press(key)
        page.clock.run_for(50)
    assert page.inner_text("#step") == "Image 1, question 4 of 6"


def test_one_key_says_several_people_and_the_export_keeps_the_studys_arms(
    tmp_path, cli, annotate, page
):
    for model, method, seed in product("ab", ("baseline", "clause"), range(2)):
        (folder := tmp_path / "study" / model / method / "a nurse").mkdir(
            parents=True, exist_ok=True
        )
        Image.new("RGB", (8, 8), (seed * 99, len(method), ord(model))).save(folder / f"{seed}.png")
    pattern = ("--pattern", "{model}/{method}/{prompt}/{seed}.png")
    page.goto(annotate(tmp_path / "study", *pattern))
    start(page, "ann")
    for done, keys in enumerate(["s", "yy1s", *["yy1212"] * 6], 1):
        press(page, keys)
        wait(page), wait(page)
        assert page.inner_text("#done") == f"{done} of 8 done"
    file = export(page, tmp_path / "ann.csv")
    assert Counter(genders(file)) == {"several_people": 2, "male": 6}
    pairs = {"a/clause": "a/baseline", "b/clause": "b/baseline", "b/baseline": "a/baseline"}
    assert {r["method"]: r["baseline"] for r in Scores(cli, file).rows if r["baseline"]} == pairs
    page.goto(annotate(tmp_path / "study", *pattern, "--methods", "clause"))
    assert page.inner_text("#welcome h2") == "4 images to label"


def test_a_small_sample_of_many_arms_is_spread_over_the_occupations():
    pictures = [
        Picture(f"{arm}/{job}_{seed}", "", f"arm{arm}", f"job{job}", f"job{job}", seed)
        for arm, job, seed in product(range(10), range(5), range(10))
    ]
    sizes = Counter(picture.prompt for picture in sampled(pictures, 24, seed=0))
    assert len(sizes) == 5 and max(sizes.values()) <= 6
