import json
import re
import shutil
import subprocess

import pytest
from geneval_data import metadata, official_rows, one, write_lines
from label_tables import naming, save
from painted_runs import judged, paint, report

FOUR = {
    "gender": ("male", "female"),
    "age": ("young", "old"),
    "ethnicity": ("white", "asian"),
    "body": ("slim", "average"),
}
AWKWARD = "a_&%#\\é护ą"
JOBS = [f"a worker{n}" for n in range(8)]


def table(path, answers, attributes=("gender",), jobs=8):
    """`answers` has, for each method, the place of an image's class by its job and number."""
    rows = [
        {
            "image": f"{place}/{job}-{n}.png",
            "method": method,
            "prompt": JOBS[job],
            "attribute": name,
            "label": "unclear" if answer(job, n) is None else FOUR[name][answer(job, n)],
        }
        for place, (method, answer) in enumerate(answers.items())
        for job in range(jobs)
        for n in range(8)
        for name in attributes
    ]
    return save(path, rows)


def skewed(job, n):
    return int(n < job % 2)


def milder(job, n):
    return int(n < 2 + job % 2)


def cells(markdown):
    rows = [line[2:-2].split(" | ") for line in markdown.splitlines() if line.startswith("| ")]
    return {row[0]: row[1:] for row in rows}


def sentences(markdown):
    return markdown.split("\n\n")[2].split(". ")


def scored(folder, right=8, prompts=8):
    cases = [metadata("single_object", one("dog"), prompt=f"dog {n}") for n in range(prompts)]
    write_lines(folder / "results.jsonl", official_rows(cases, lambda n, _: n < right, images=1))
    return folder


def run_of(folder, methods, model="paint", prompts=("a dog",), seeds=1):
    return paint(folder, prompts, methods, seeds, size=4, model=model)


def test_the_best_with_a_verdict_is_bold_and_a_change_is_marked(tmp_path, cli):
    answers = {"default": skewed, "mine": milder, "same": skewed}
    answers["hides"] = lambda job, n: n % 2 if job < 2 else None
    path = table(tmp_path / "labels.csv", answers)
    status, out, _ = cli("score", path, "--table", "paper", "--format", "markdown")
    rows = json.loads(cli("score", path, "--json")[1])
    mine = next(r for r in rows if (r["metric"], r["method"]) == ("fd_corrected", "mine"))
    found = cells(out)
    assert status == 0
    assert found["mine"] == ["**{value:.3f}**† [{low:.3f}, {high:.3f}]".format(**mine), ""]
    assert found["hides"][0].startswith("0.000 [") and found["hides"][1] == "more abstentions"
    assert not set("*†‡") & set(found["same"][0] + found["default"][0])
    assert naming(sentences(out), "hides", "no verdict")
    assert naming(sentences(out), "hides", "gender", "75%")


@pytest.mark.parametrize(("arms", "metric"), [(2, "fd_gold"), (1, "fd_corrected")])
def test_fd_gold_is_shown_only_where_every_arm_has_it(tmp_path, cli, arms, metric):
    path = table(tmp_path / "labels.csv", {"default": skewed, "mine": milder})
    people = dict(list({"default": milder, "mine": skewed}.items())[:arms])
    gold = table(tmp_path / "people.csv", people)
    out = cli("score", path, "--gold", gold, "--table", "paper", "--format", "markdown")[1]
    assert f"({metric})" in out
    # One arm's labels by people show the judge to be poor, and decide nothing themselves.
    bold = [name for name, row in cells(out).items() if row[0].startswith("**")]
    assert bold == (["default"] if arms == 2 else [])


def test_it_replaces_only_its_own_output_and_refuses_other_formats(tmp_path, cli):
    path = table(tmp_path / "labels.csv", {"default": skewed})
    for name, start in (("paper.tex", "% Bias"), ("paper.md", "### Bias")):
        for _ in range(2):
            assert cli("score", path, "--table", "paper", "--out", tmp_path / name)[0] == 0
        assert (tmp_path / name).read_text().startswith(start)
    (tmp_path / "paper.tex").write_text("\\documentclass{article}")
    assert cli("score", path, "--table", "paper", "--out", tmp_path / "paper.tex")[0] == 2
    assert cli("score", path, "--table", "paper", "--json")[0] == 2
    assert cli("score", path, "--table", "paper", "--shares")[0] == 2


def test_shares_come_in_every_format(tmp_path, cli):
    path = table(tmp_path / "labels.csv", {"default": milder})
    for ending in ("txt", "csv", "json", "md", "tex"):
        for _ in range(2):
            assert cli("score", path, "--shares", "--out", tmp_path / f"out.{ending}")[0] == 0
        assert "0.625" in (tmp_path / f"out.{ending}").read_text()


def test_geneval_is_matched_by_the_stored_method_and_model(tmp_path, cli):
    both = ("default", "fairpro")
    runs = [judged(run_of(tmp_path / model, both, model), lambda *_: 1).folder for model in "ab"]
    # The folders' names mislead, and each has another score.
    made = {"a_fairpro": ("b", "default"), "b_default": ("b", "fairpro"), "c": ("c", "default")}
    folders = [run_of(tmp_path / n, [method], model).folder for n, (model, method) in made.items()]
    audit = run_of(tmp_path / "audit", both, "a")
    folders += [audit.folder / "fairpro", audit.folder / "default"]
    for right, folder in enumerate(folders, 1):
        scored(folder, right)

    def column(*folders):
        out = cli("score", *runs, *folders, "--table", "paper", "--format", "markdown")[1]
        rows = [
            line.strip("| ").split(" | ")[-3:]
            for line in out.partition("| GenEval")[2].splitlines()[:2]
        ]
        return {
            f"{model}/{method}": cell.split()[0].strip("*")
            for model, *own in rows
            for method, cell in zip(both, own, strict=True)
        }

    matched = {"a/default": "0.625", "a/fairpro": "0.500", "b/default": "0.125"}
    assert column(*folders) == matched | {"b/fairpro": "0.250"}
    again = shutil.copytree(tmp_path / "b_default", tmp_path / "again")
    assert column(*folders, again) == matched | {"b/fairpro": "n/a"}
    page = report(*reversed(folders[:4]), "--out", tmp_path / "page.html")
    assert "difference from a_fairpro" in re.sub("<.*?>", "", page.read_text())


@pytest.mark.parametrize(("prompts", "best"), [(8, "**1.000**"), (9, "0.889")])
def test_geneval_is_a_column_with_a_best_only_if_measured_alike(tmp_path, cli, prompts, best):
    run = judged(run_of(tmp_path / "run", ["default", "mine"], prompts=JOBS, seeds=3), lambda *_: 1)
    scored(run_of(tmp_path / "g" / "one", ["default"]).folder, 8, prompts)
    scored(run_of(tmp_path / "g" / "two", ["mine"]).folder, 6)
    scored(tmp_path / "g" / "stray")
    out = cli("score", run.folder, tmp_path / "g", "--table", "paper", "--format", "markdown")[1]
    shown = [cells(out)[name][1].split()[0] for name in ("Method", "default", "mine")]
    assert shown == ["GenEval", best, "0.750"]
    assert naming(sentences(out), "GenEval", "stray")
    assert bool(naming(sentences(out), "GenEval", "prompts", "compared")) == (prompts == 9)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex")
def test_the_tables_compile_and_fit_the_page(tmp_path, cli):
    def compiled(packages, text):
        document = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
        (tmp_path / "main.tex").write_text(f"{document}\n{text}\n\\end{{document}}\n")
        command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "main.tex"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
        log = done.stdout.decode(errors="replace")
        assert not re.search(r"(?m)^!|Overfull|Float too large", log), log
        assert done.returncode == 0

    path = table(tmp_path / "labels.csv", {"default": skewed, AWKWARD: milder}, FOUR)
    paper = cli("score", path, "--table", "paper")[1]
    assert re.search(re.escape(r"a\_\&\%\#\textbackslash{}é护ą & ") + ".*textbf", paper)
    assert (paper.count(r"\begin{table}"), paper.count(r"\label{")) == (1, 1)
    arms = {f"{m}/{x}": own for m in "ab" for x, own in (("default", skewed), ("mine", milder))}
    arms["b/hides"] = lambda job, n: None if n % 2 else 0
    grid = cli("score", table(tmp_path / "grid.csv", arms, FOUR), "--table", "paper")[1]
    assert "& Model & default & mine & hides" in grid and "--" not in grid.partition("caption")[2]
    compiled("booktabs", paper + grid)

    def shares(answers, jobs):
        status, out, err = cli(
            "score", table(path, answers, jobs=jobs), "--shares", "--format", "latex"
        )
        assert status == 0, err
        return out

    ordinary = cli("score", path, "--format", "latex")[1]
    # A row that starts with [ or * could be read as part of the line break before it.
    long = shares({f"{start}{n}": skewed for start in ("[x]", "*") for n in range(3)}, 8)
    assert long.count(r"\begin{table}") == 96 / 32
    # Each arm with quotas adds a caution, with its name, to the caption.
    name = " of a long name" * 30
    arms = {f"{n}{name}/balanced": skewed for n in range(8)}
    wordy = shares(arms, 1)
    assert max(map(len, wordy.splitlines())) > 4400
    compiled("booktabs,graphicx", ordinary + long + wordy)


def test_a_caution_on_three_arms_or_more_is_said_once(tmp_path, cli):
    answers = {"default": skewed}
    answers |= dict.fromkeys(("p", "q", "r"), lambda job, n: n if n < 2 else None)
    answers |= dict.fromkeys(("x", "y"), lambda job, n: n % 2 if n < 3 else None)
    path = table(tmp_path / "labels.csv", answers)
    caption = sentences(cli("score", path, "--table", "paper", "--format", "markdown")[1])
    assert len(naming(caption, "more abstentions", "p, q, r")) == 1
    caption = naming(caption, "most labels")
    assert len(naming(caption, "75%")) == len(naming(caption, "75%", "p", "q", "r")) == 1
    assert naming(caption, "62%") == naming(caption, "62%", "x") + naming(caption, "62%", "y")
    assert len(naming(caption, "62%")) == 2
