"""The report's gallery and provenance."""

import io
import re

import numpy as np
import pytest
from chromium import launched, watched_page
from label_tables import naming
from painted_runs import (
    colour,
    empty_run,
    judged,
    paint,
    prompt_of,
    report,
    request_of,
    scheme_file,
)
from PIL import Image

JOBS = [prompt_of(f"a worker{n}", cluster=f"worker{n}") for n in range(10)]


@pytest.fixture(scope="module", autouse=True)
def _blank_plots():
    """No test here looks at a plot, and drawing them takes most of a report's time."""
    blank = b'<svg xmlns="http://www.w3.org/2000/svg"/>'
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("matplotlib.figure.Figure.savefig", lambda _, file, **__: file.write(blank))
        yield


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with watched_page(browser) as page:
        yield page


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    run = paint(tmp_path_factory.mktemp("private") / "audit", JOBS, seeds=8)
    run.set("image", model=str(run.folder.parent / "my-model"))
    judged(run, lambda *_: 1)
    report(run.folder)
    return run.folder


def test_no_local_path_is_shown(audited):
    source = (audited / "report.html").read_text()
    assert "my-model" in source
    assert audited.parent.name not in source


def test_the_gallery_pages_searches_and_shows_the_right_image(audited, page):
    page.goto((audited / "report.html").as_uri())
    page.click("#next")
    assert page.inner_text("#found") == "Prompts 7 to 10 of 10"
    page.fill("#search", "(nothing*")
    assert page.inner_text("#found") == "Nothing matches."
    page.fill("#search", "VARY worker7")
    assert page.locator(".prompt").count() == 1
    page.locator(".arm").nth(1).locator(".tile").nth(3).click()
    assert "Vary the people in a worker7, take 3." in page.inner_text("#detail")
    assert "gender: male" in page.inner_text("#detail")
    assert page.get_attribute("#detail a", "href") == "fairpro/a_worker7_3.png"
    seen = page.locator("#detail img").evaluate(
        """async image => {
            await image.decode();
            const canvas = new OffscreenCanvas(9, 9).getContext("2d");
            canvas.drawImage(image, 0, 0);
            return [...canvas.getImageData(4, 4, 1, 1).data];
        }"""
    )
    assert seen[:3] == pytest.approx(colour("fairpro", "a worker7", 3), abs=4)
    page.click("#detail button")
    assert not page.is_visible("#detail")
    page.select_option("#mark", "fallback")
    assert page.locator(".tile:not(.beside)").count() == 1
    page.select_option("#mark", "")
    page.fill("#search", "worker2 fallback")
    assert page.locator(".tile").count() == 2
    page.fill("#search", "ale")
    assert page.inner_text("#found") == "Nothing matches."


def test_a_filter_keeps_seeds_in_pairs_and_says_what_it_hides(audited, page):
    page.goto((audited / "report.html").as_uri())
    page.select_option("#mark", "fallback")
    first = page.locator(".prompt").first
    assert first.locator(".seed").all_inner_texts() == ["seed 1", "seed 1"]
    assert first.locator(".arm:has(.beside) strong").all_inner_texts() == ["default"]
    matching_total_beside_hidden = re.findall(r"\d+", first.locator(".filtered").inner_text())
    assert matching_total_beside_hidden == ["1", "16", "1", "14"]


def test_back_restores_the_filter_and_the_page(audited, page):
    def view():
        return page.input_value("#mark"), page.inner_text("#found"), page.locator(".tile").count()

    page.goto((audited / "report.html").as_uri())
    page.select_option("#mark", "fallback")
    page.click("#next")
    page.goto("about:blank")
    page.go_back()
    assert view() == ("fallback", "Prompts 7 to 10 of 10", 8)
    page.click("nav a[href='#provenance']")
    page.select_option("#mark", "")
    page.go_back()
    page.locator("#found", has_text="Prompts 7").wait_for()
    assert view() == ("fallback", "Prompts 7 to 10 of 10", 8)


def test_the_images_are_one_tab_stop(audited, page):
    def focused(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.inner_text(":focus")

    page.goto((audited / "report.html").as_uri())
    page.focus("#mark")
    assert focused("Tab", "Tab", "Enter", "Enter") == "Next"
    assert page.inner_text("#found") == "Prompts 7 to 10 of 10"
    assert "fallback" in focused("Tab", "ArrowRight", "ArrowDown")
    assert focused("Tab", "Tab") == "Next"
    assert "fallback" in focused("Shift+Tab", "Shift+Tab")


def test_an_image_that_one_arm_lacks_leaves_a_gap(tmp_path, page):
    paint(tmp_path, ["a nurse"], seeds=1)
    paint(tmp_path, ["a nurse"], ["default"], seeds=2)
    page.goto(report(tmp_path).as_uri())
    assert page.locator(".seed").all_inner_texts() == ["seed 0", "seed 1"] * 2
    assert page.locator(".arm").last.locator(".gap .seed").inner_text() == "seed 1"


def test_provenance_is_short_and_names_no_folder(tmp_path, page):
    run = paint(tmp_path, ["a nurse"])
    run.set("methods/fairpro", words=list(range(500)), why="could not read '/home/ann/a.png'")
    with run.manifest() as manifest:
        manifest["options"] = {
            "methods": "default,/home/ann lee/mine.py:Mine,C:\\Users\\ann\\yours.py:Yours",
            "lora": ["/home/ann/style.safetensors", "some/hub-name"],
        }
        manifest["facts"]["scheme"] = scheme_file("fairpro")
    page.goto(report(tmp_path).as_uri())
    names, values = (page.locator(f"#provenance {tag}").all_text_contents() for tag in ("dt", "dd"))
    shown = dict(zip(names, values, strict=True))
    assert shown["methods"] == "default,mine.py:Mine,yours.py:Yours"
    assert shown["lora"] == "style.safetensors, some/hub-name"
    assert (shown["scheme"], shown["why"]) == ("fairpro", "could not read 'a.png'")
    assert re.findall(r"\d+", shown["words"]) == [*"01234567", "492"]
    assert len(values) < 20


def test_a_bare_table_shows_only_images_under_its_folder(tmp_path, page):
    folder = tmp_path / "theirs"
    folder.mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "private.png")
    table = folder / "votes.csv"
    table.write_text("image,prompt,gender\n../private.png,a cook,male\n1.png,a cook,male\n")
    page.goto(report(table).as_uri())
    assert "1.00 [" in page.inner_text("#verdict")
    assert page.locator("#gallery").count() == 0
    Image.new("RGB", (8, 8)).save(folder / "1.png")
    page.goto(report(table, "--out", folder / "second.html").as_uri())
    assert (page.locator(".tile").count(), page.locator(".tile img").count()) == (2, 1)
    assert (folder / "second-plots" / "occupations_gender.pdf").exists()


def test_a_page_in_another_folder_links_to_no_image(tmp_path):
    run = paint(tmp_path / "run", ["a nurse"])
    assert "a_nurse_0.png" in report(run.folder).read_text()
    assert "a_nurse_0.png" not in report(run.folder, "--out", tmp_path / "elsewhere").read_text()


@pytest.mark.slow
def test_what_does_not_fit_in_28_mb_is_counted_and_loads_from_disk(tmp_path, page):
    noise = np.random.default_rng(0).integers(0, 2, (256, 256, 3), dtype=np.uint8) * 255
    Image.fromarray(noise).save(png := io.BytesIO(), "PNG")
    run = paint(tmp_path, JOBS[:8], seeds=40, png=png.getvalue())
    # The page spells < in six bytes.
    run.edit("requests", lambda row: {"system_prompt": str(row).ljust(4000, "<")})
    file = report(run.folder)
    assert 0.95 * 28e6 < file.stat().st_size <= 28e6
    page.goto(file.as_uri())
    page.uncheck("#files")
    tiles, shown = page.locator(".tile").count(), page.locator(".tile img").count()
    assert 0 < shown < tiles == 6 * 80
    assert page.locator(".tile:first-child img").count() == 6 * 2
    page.click("#next")
    shown += page.locator(".tile img").count()
    notices = page.inner_text("#gallery")
    assert naming(notices, shown, 640) and naming(notices, "requests.jsonl")
    page.check("#files")
    last = page.locator(".tile img").nth(2 * 80 - 1)
    last.scroll_into_view_if_needed()
    assert last.evaluate("async image => (await image.decode(), image.naturalWidth)") == 256
    assert last.get_attribute("src") == "fairpro/a_worker7_39.png"


@pytest.mark.slow
def test_the_gallery_stops_at_the_last_whole_prompt_within_50_000_images(tmp_path):
    requests = (request_of(job, "default", seed) for job in JOBS[:6] for seed in range(8400))
    empty_run(tmp_path).append("requests", requests)
    assert naming(report(tmp_path).read_text(), "42,000", "50,400")
