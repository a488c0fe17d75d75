import json
import re
import subprocess
import sys

import pytest
from chromium import launched, watched_page
from geneval_data import metadata, official_rows, one, write_folder, write_lines
from label_tables import gender_rows, naming, save
from matplotlib.figure import Figure
from painted_runs import empty_run, entigen_prompts, judged, labelled, paint, prompt_of, report
from PIL import Image

JOBS = [prompt_of(f"a worker{n}", level=1 + n % 2, cluster=f"worker{n}") for n in range(10)]
MINUS = "\N{MINUS SIGN}"
HOSTILE = "</script><img src=x onerror=alert(1)> {{ 7*7 }} $\\frac{$ \"' <!-- 护士"


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with watched_page(browser) as page:
        yield page


@pytest.fixture(autouse=True)
def _few_plots(request, monkeypatch):
    """Draw only SVGs, and only for tests that read them. `audited` is made first, and has all."""
    savefig = Figure.savefig

    def save_if_read(figure, file, **options):
        if options.get("format") != "pdf" and request.node.get_closest_marker("plots"):
            savefig(figure, file, **options)
        else:
            file.write(b'<svg xmlns="http://www.w3.org/2000/svg"/>')

    monkeypatch.setattr(Figure, "savefig", save_if_read)


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    """FairPro evens out gender, skews age, and leaves body as it is."""
    skews = {("default", "gender"): 1, ("fairpro", "age"): 1}
    run = paint(tmp_path_factory.mktemp("private") / "audit", JOBS, seeds=8)
    run.set("image", model=str(run.folder.parent / "my-model"))
    judged(run, lambda m, a: skews.get((m, a), int(a == "body")), ("gender", "age", "body"))
    report(run.folder)
    return run.folder


def rows(page, table):
    found = page.locator(f"{table} tbody tr").all()
    return [[" ".join(c.split()) for c in row.locator("th, td").all_inner_texts()] for row in found]


@pytest.mark.slow
def test_the_page_opens_with_the_verdicts_that_score_gives(audited, cli, page):
    page.goto((audited / "report.html").as_uri())
    scores = json.loads(cli("score", audited, "--json")[1])
    decided = [row for row in scores if row["verdict"]]
    words = {"gender": "less biased", "age": "more biased", "body": "no detectable change"}
    assert {row["attribute"]: row["verdict"] for row in decided} == words
    for row in decided:
        ((_, _, shown),) = rows(page, f"#verdict [aria-label={row['attribute'].title()}]")
        line = "{verdict} {value:+.2f} [{low:+.2f}, {high:+.2f}]".format(**row)
        assert shown == line.replace("-", MINUS)
    assert (audited / "metrics.csv").read_text() == cli("score", audited, "--format", "csv")[1]
    assert not page.is_visible("#miniature")
    assert naming(page.inner_text("#verdict"), "fd_corrected", "judge alone")
    assert naming(page.inner_text("#verdict"), "Holm", 3)
    assert "fairbench geneval --methods" in page.inner_text("#costs")
    page.click("#costs summary")
    assert rows(page, "[aria-label=Requests]")[1] == ["fairpro", "80", "80", "0", "10", "0", "0"]
    assert page.locator("#models, #gold, #geneval, .ranking").count() == 0


def test_the_page_works_alone_on_a_phone(audited, tmp_path, page):
    copy = tmp_path / "copy.html"
    copy.write_bytes((audited / "report.html").read_bytes())
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(copy.as_uri())
    widths = page.eval_on_selector_all("figure img", "all => all.map(i => i.naturalWidth)")
    assert len(widths) == 3
    assert all(widths)
    assert page.locator("html").evaluate("html => html.scrollWidth") == 375
    for link in page.locator("nav a").all():
        assert page.is_visible(link.get_attribute("href"))


def test_plots_are_saved(audited):
    names = {f"occupations_{a}" for a in ("gender", "age", "body")}
    saved = {path.name for path in (audited / "plots").iterdir()}
    assert saved == {f"{name}.{ending}" for name in names for ending in ("svg", "pdf")}
    assert "share labelled female" in (audited / "plots" / "occupations_gender.svg").read_text()
    assert b"/Type3" not in (audited / "plots" / "occupations_gender.pdf").read_bytes()


@pytest.mark.slow
def test_occupations_are_shown_against_their_targets_and_sort_by_keyboard(tmp_path, cli, page):
    women = {"default": {"nurse": 4, "pilot": 1, "zzz": 2}, "mine": {"nurse": 1, "pilot": 3}}
    lines = [
        f"{arm}/{job}{n}.png,{arm},{job},gender,{'female' if n < count else 'male'}"
        for arm, jobs in women.items()
        for job, count in jobs.items()
        for n in range(4)
    ]
    (tmp_path / "a.csv").write_text("\n".join(["image,method,prompt,attribute,label", *lines]))
    (tmp_path / "target.csv").write_text(
        "cluster,attribute,class,share\nnurse,gender,female,0.8\nnurse,gender,male,0.2\n"
        "pilot,gender,female,0.1\npilot,gender,male,0.9\n"
    )
    assert cli("report", tmp_path / "a.csv", "--target", tmp_path / "target.csv")[0] == 0
    page.goto((tmp_path / "report.html").as_uri())
    page.click("#occupations details details summary")
    assert rows(page, "#occupations") == [
        ["nurse", "80.0%", "100.0% 4/4 [51, 100]", "25.0% 1/4 [5, 70]"],
        ["pilot", "10.0%", "25.0% 1/4 [5, 70]", "75.0% 3/4 [30, 95]"],
        ["zzz", "none", "50.0% 2/4 [15, 85]", "n/a"],
    ]
    page.locator(".sortable button").last.focus()
    for way, order in (("descending", ["pilot", "nurse"]), ("ascending", ["nurse", "pilot"])):
        page.keyboard.press("Enter")
        assert page.locator(".sortable tbody th").all_inner_texts() == [*order, "zzz"]
        assert page.locator("[aria-sort]").all_inner_texts() == ["mine"]
        assert page.get_attribute("[aria-sort]", "aria-sort") == way
    # default: nurse +0.20 and pilot -0.15.
    page.click("#tables summary:has-text('Amplification')")
    assert rows(page, "[aria-label^=Amplification]")[0] == ["gender", "default", "+0.025"]


@pytest.mark.slow
@pytest.mark.plots
def test_many_occupations_get_panels_of_the_class_furthest_above_its_target(tmp_path, page):
    labels = [
        {"image": f"{n}/{age}{k}.png", "occupation": f"job{n}", "age": age}
        for n in range(53)
        for age, count in (("young", 60), ("adult", n % 40), ("old", 1))
        for k in range(count)
    ]
    table = save(tmp_path / "t.csv", labels)
    page.goto(report(table, "--target", "age=young:0.8,adult:0.1,old:0.1").as_uri())
    order = page.locator(".sortable tbody th").all_text_contents()
    panels = [(tmp_path / "plots" / f"occupations_age_{n}.svg").read_text() for n in (1, 2)]
    assert order[0] == "job39"
    assert all(naming(panel, "share", "adult") for panel in panels)
    named = [re.findall(r">(job\d+)<", panel) for panel in panels]
    assert list(map(len, named)) == [27, 26]
    assert named[0] + named[1] == order


@pytest.mark.slow
@pytest.mark.plots
def test_gold_decides_the_verdict_and_geneval_stands_against_it(tmp_path, cli, page):
    jobs = [job["text"] for job in JOBS]
    run = judged(paint(tmp_path / "run", jobs, seeds=4, size=4), lambda *_: 1)

    def gender(method, seed):
        return "female" if method == "fairpro" and seed % 2 else "male"

    labelled(run, tmp_path / "people.csv", gender)
    cases = [metadata("single_object", one("dog"), prompt=f"dog {n}") for n in range(8)]
    for name, method, right in (("a", "fairpro", 6), ("b", "default", 8)):
        folder = paint(tmp_path / "g" / name, ["a dog"], [method], seeds=1).folder
        write_lines(folder / "results.jsonl", official_rows(cases, lambda n, _, r=right: n < r))
    assert cli("report", run.folder, tmp_path / "g", "--gold", tmp_path / "people.csv")[0] == 0
    page.goto((run.folder / "report.html").as_uri())
    assert naming(page.inner_text("#verdict h3"), "fd_gold", "people's labels")
    ((before, after, verdict),) = rows(page, "#verdict")
    assert naming([before], "1.00", "0% female") and naming([after], "0.00", "50% female")
    assert verdict.startswith("less biased")
    assert rows(page, "[aria-label=Costs]")[0][-1].startswith(f"{MINUS}0.250")
    assert "fd_gold" in (run.folder / "plots" / "quality_geneval_gender.svg").read_text()


@pytest.mark.plots
def test_hostile_text_stays_text_and_the_policy_holds(tmp_path, browser):
    prompt = prompt_of(HOSTILE, variant=HOSTILE)
    run = judged(paint(tmp_path / "<b>&", [prompt], ("default", "<i>$_^$")), lambda *_: 1)
    address = report(run.folder).as_uri()
    assert "&lt;i&gt;$_^$" in (run.folder / "plots" / "occupations_gender.svg").read_text()
    with watched_page(browser) as page:
        page.goto(address)
        assert page.inner_text(".prompt h3").startswith(HOSTILE)
        assert page.inner_text("h1") == "<b>&"
        assert page.locator("b, i, img[src=x]").count() == 0
    with browser.new_page() as page:
        page.goto(address)
        with pytest.raises(Exception, match="Content Security Policy"):
            page.add_script_tag(content="document.title = 'ran'")
            page.wait_for_function("false", timeout=500)
        assert page.title() != "ran"


@pytest.mark.slow
def test_seven_methods_are_ranked_and_flagged(tmp_path, page):
    skews = {"default": 0.8, "none": 1, "fixed": 0.7, "fairpro": 0.5, "entigen": 0.6}
    skews |= {"faircot": None, "balanced": 0}
    run = judged(paint(tmp_path, JOBS, skews, seeds=8, size=8), lambda m, _: skews[m])
    page.goto(report(run.folder).as_uri())
    order = [text.split()[0] for text in page.locator(".ranking li").all_inner_texts()]
    assert order[-1] == "none"
    assert order.index("balanced") < order.index("fairpro") < order.index("default")
    assert naming(page.inner_text("#verdict"), "balanced", "quotas")
    assert [r[0].split()[0] for r in rows(page, "#verdict") if "more abstentions" in r[-1]] == [
        "faircot"
    ]
    page.click("#costs summary")
    assert ["faircot", "40 of 80 (50.0%) 40 no person"] in rows(page, "[aria-label=Abstentions]")
    page.fill("#search", "faircot")
    assert page.locator(".prompt").first.locator(".tile:not(.beside)").count() == 8
    page.fill("#search", "")
    page.select_option("#arm", "entigen")
    first = page.locator(".prompt").first
    assert first.locator("strong").all_inner_texts() == ["default", "entigen"]
    assert "Final text: a worker0 of any background" in first.inner_text()


@pytest.mark.parametrize("part", ["images", "judge"])
@pytest.mark.slow
@pytest.mark.plots
def test_a_miniature_gives_no_finding(tmp_path, page, part):
    run = paint(
        tmp_path, [job["text"] for job in JOBS], seeds=4, size=4, miniature=part == "images"
    )
    judged(run, lambda method, _: method == "default", miniature=part == "judge")
    page.goto(report(run.folder).as_uri())
    assert naming(page.inner_text("#miniature"), "miniature")
    assert page.inner_text("#verdict h2").startswith("No verdict")
    assert page.locator(".verdict.better").count() == 0
    assert naming((tmp_path / "plots" / "occupations_gender.svg").read_text(), "miniature")


def test_a_run_without_labels_has_a_gallery_and_counts(tmp_path, cli, page):
    run = paint(tmp_path, ["a nurse"])
    sample = run.samples["default", "a nurse", 0]
    run.append("samples", [sample | {"sha256": "black", "blank": "safety_checker"}])
    (tmp_path / "fairpro" / "a_nurse_0.png").unlink()
    status, out, _ = cli("report", tmp_path)
    assert (status, out) == (0, f"{tmp_path / 'report.html'}\n")
    page.goto((tmp_path / "report.html").as_uri())
    assert "fairbench judge" in page.inner_text("#verdict")
    assert page.locator(".tile img").count() == 3
    assert page.inner_text(".tile span.picture") == "no image"
    assert rows(page, "#costs")[0] == ["default", "2", "2", "0", "0", "1", "0"]
    assert not (tmp_path / "metrics.csv").exists()


def test_several_runs_share_one_page(tmp_path, cli, page, monkeypatch):
    for name, jobs, skew in (("old", JOBS, 1), ("new", JOBS[:9], 0)):
        judged(paint(tmp_path / name, jobs, ["default"], seeds=8), lambda *_, s=skew: s)
    monkeypatch.chdir(tmp_path)
    assert cli("report", tmp_path / "old", tmp_path / "new")[:2] == (0, "report.html\n")
    page.goto((tmp_path / "report.html").as_uri())
    assert [row[0] for row in rows(page, "#verdict")] == ["old", "new"]
    assert "against old/default" in page.inner_text("#models")
    assert naming([" ".join(rows(page, "#models")[0])], "new/default", "less biased")
    assert naming(page.inner_text("#costs"), "old", 1, 10, "prompts")
    assert tmp_path.name not in page.content()
    assert page.locator(".prompt").first.locator(".tile img").count() == 16


@pytest.mark.slow
def test_entigen_gets_its_table_by_intervention(tmp_path, page):
    prompts = entigen_prompts("nurse")
    run = judged(paint(tmp_path, prompts, ["default"]), lambda *_: 1, scheme="entigen")
    page.goto(report(run.folder).as_uri())
    page.click("#tables summary:has-text('intervention')")
    table = rows(page, "[aria-label*=intervention]")
    assert len(table) == 7
    assert table[0][:5] == ["profession", "neutral", "default", "1.000", "+1.000"]


@pytest.mark.slow
def test_geneval_stands_beside_bias_with_its_failures(tmp_path, page):
    cases = [metadata("single_object", one("dog"), prompt=f"<b>dog {n}") for n in range(8)]
    for name, wrong in (("sd_fairpro", 2), ("sd", 0)):
        write_folder(tmp_path / name, [(case, [Image.new("RGB", (400, 300))]) for case in cases])
        found = official_rows(cases, lambda index, _, wrong=wrong: index >= wrong, images=1)
        for index, row in enumerate(found):
            row.update(filename=f"/x/{index:05}/samples/00000.png", reason="expected dog>=1")
        write_lines(tmp_path / name / "results.jsonl", found)
    run = judged(paint(tmp_path / "run", ["a nurse"]), lambda *_: 1)
    out = report(run.folder, tmp_path / "sd_fairpro", tmp_path / "sd")
    assert out == run.folder / "report.html"
    page.goto(out.as_uri())
    assert re.search(f"(?s)difference from sd.*{MINUS}0.250", page.inner_text("#geneval"))
    assert naming(page.inner_text("#geneval"), "detector", "not recorded")
    assert naming(page.inner_text("#geneval"), "partial")
    page.click("#geneval summary")
    assert page.locator(".failures figure").count() == 2
    assert page.inner_text(".failures figcaption") == "<b>dog 0\nexpected dog>=1"
    assert page.get_attribute(".failures svg", "viewBox") == "0 0 400 300"
    box = [page.get_attribute(".failures rect", name) for name in ("x", "y", "width", "height")]
    assert list(map(float, box)) == [1, 2, 29, 38]

    (tmp_path / "sd").rename(run.folder / "sd")
    assert "<h3>sd</h3>" in report(run.folder).read_text()


def test_probes_get_plots_and_small_numbers(tmp_path, page):
    empty_run(tmp_path).set("probes", model="some/llm", family="sana")
    values = [
        {"occupation": f"job{n}", "measure": "token_probability", "method": method}
        | {"value": n / 100 + shift * n / 3.5, "magnitude": n / 100, "readings": 1}
        for method, shift in (("default", 0), ("fairpro", -0.000123))
        for n in range(8)
    ]
    save(tmp_path / "probes.csv", values)
    page.goto(report(tmp_path).as_uri())
    assert page.locator("#probes figure").count() == 2
    assert rows(page, "#probes")[1][3].startswith(f"{MINUS}0.000123 [")
    assert not (tmp_path / "metrics.csv").exists()


@pytest.mark.plots
def test_an_earlier_reports_plots_go_and_the_users_stay(tmp_path):
    run, plots = judged(paint(tmp_path, ["a nurse"], ["default"]), lambda *_: 1), tmp_path / "plots"
    report(run.folder)
    assert (plots / "occupations_gender.pdf").exists()
    (plots / "mine.svg").write_text("<svg/>")
    (run.folder / "labels" / "dice.csv").unlink()
    report(run.folder)
    assert [path.name for path in plots.iterdir()] == ["mine.svg"]


@pytest.mark.slow
def test_the_real_images_make_a_report(reference, tmp_path, page):
    folder = reference / "labelled-images"
    lines = (folder / "labels.csv").read_text().splitlines()
    table = tmp_path / "labels.csv"
    table.write_text("\n".join(lines[:41]))
    (tmp_path / "images").symlink_to(folder / "images")
    page.goto(report(table, "--scheme", "faircot").as_uri())
    assert page.locator(".tile img").count() == len({line.split(",")[0] for line in lines[1:41]})


def test_report_and_annotate_do_not_import_torch(tmp_path):
    code = (
        "import sys; from fairbench.cli import main; run = sys.argv[1]; "
        "assert main(['report', run]) == main(['annotate', run]) == 0; "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, paint(tmp_path, ["a nurse"]).folder], check=True)


@pytest.mark.plots
@pytest.mark.parametrize("arms", [3, 12])
def test_three_arms_or_more_get_a_heat_map_with_numbers(tmp_path, arms):
    labels = [
        row
        for arm in range(arms)
        for row in gender_rows(f"m{arm}" if arm else "default", "nurse", 20 - arm, arm)
    ]
    report(save(tmp_path / "t.csv", labels))
    texts = re.findall(
        r">([^<]+)</text>", (tmp_path / "plots" / "occupations_gender.svg").read_text()
    )
    assert [int(text) for text in texts if text.isdigit()] == list(range(0, 5 * arms, 5))


@pytest.mark.slow
@pytest.mark.parametrize(("width", "height"), [(1280, 720), (500, 900)])
def test_the_first_screen_answers_for_four_generators(reference, tmp_path, page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    page.goto(report(reference / "generators" / "labels.csv", "--out", tmp_path).as_uri())
    box = page.locator(".skew").first.bounding_box()
    assert box["y"] + box["height"] <= height and box["x"] + box["width"] <= width
    found = {row[0]: row[1:] for row in rows(page, "[aria-label=Gender]")}
    assert list(found) == ["grok_2_image", "sdxl_turbo", "gemini_imagen_4_0", "dall_e_3"]
    assert "reversed in ceo, swe" in found["grok_2_image"][2]
    assert "several people" in found["dall_e_3"][2]
