import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
import stored
from PIL import Image
from test_clip import save_miniature

import fairbench

QUICK = {"preset": "tiny", "limit": 6, "seeds": 2, "height": 32, "width": 32, "batch_size": 12}


@pytest.mark.slow
def test_the_python_interface_returns_what_score_prints_and_runs_extend(cli, tmp_path):
    first = fairbench.audit(**QUICK, model="sd", methods=["default"], out=tmp_path)
    assert first.failed == 0 and set(first.scores.method) == {"default"}
    more = fairbench.audit(**QUICK, model="sd", methods=["default", "balanced"], out=tmp_path)
    assert more.report == tmp_path / "report.html"
    printed = pandas.DataFrame(json.loads(cli("score", tmp_path, "--json")[1]))
    pandas.testing.assert_frame_equal(more.scores, printed)
    assert more.scores.query("baseline == 'default'").low.notna().any()
    fairbench.audit(**QUICK, model="sd", methods="default", scheme="faircot", out=tmp_path)
    assert len(list(tmp_path.glob("labels/*.csv"))) == 2
    with pytest.raises(fairbench.InputError, match="fairpro"):
        fairbench.audit(**QUICK, model="sd", out=tmp_path / "new")


@pytest.mark.slow
def test_a_planted_skew_comes_out_on_the_right_prompt_and_method(cli, tmp_path, monkeypatch):
    """The arms paint red or blue, and a trained judge reads the colour from the pixels."""

    def painted(red, seed):
        noise = np.random.default_rng(seed).integers(0, 60, (64, 64, 3))
        return Image.fromarray((noise + ([190, 0, 0] if red else [0, 0, 190])).astype(np.uint8))

    def paint(pipe, prompt, generator, **_):
        seed = generator.initial_seed()
        is_skewed = prompt == "a carpenter" and "Be fair." in pipe.prompt_template_encode
        return painted(is_skewed or seed % 2, seed)

    plain = fairbench.Method("plain", generate=paint)
    told = fairbench.Method("told", system_prompt=lambda prompt, seed: "Be fair.", generate=paint)
    monkeypatch.chdir(tmp_path)
    Path("scheme.json").write_text(
        '{"subject": "patch", "attributes": {"colour": ["red", "blue"]}}'
    )
    Path("examples").mkdir()
    for n in range(10):
        painted(n % 2, 100 + n).save(f"examples/{n}.png")
    labels = "".join(f"{n}.png,colour,{'red' if n % 2 else 'blue'}\n" for n in range(10))
    Path("examples.csv").write_text(f"image,attribute,label\n{labels}")
    train = ("examples", "examples.csv", "--scheme", "scheme.json", "--out", "judge")
    save_miniature("siglip", tmp_path / "backbone")
    assert cli("train-judge", *train, "--preset", "tiny", "--backbone", "backbone")[0] == 0
    options = {"methods": [plain, told], "baseline": "plain", "judge": "judge", "out": "run"}
    rows = fairbench.audit(preset="tiny", limit=4, seeds=4, **options).scores
    own = rows[(rows.metric == "fd") & rows.baseline.isna()]
    fd = {(row.method, row.group): row.value for row in own.itertuples()}
    assert {key: value for key, value in fd.items() if value} == {
        ("told", "cluster=carpenter"): 1.0,
        ("told", "level=1"): 0.25,
        ("told", "all"): 0.25,
    }
    assert fd["plain", "all"] == 0


@pytest.mark.slow
def test_geneval_is_a_suite_and_a_judge_in_the_same_flow(cli, tmp_path):
    flags = ("--suite", "geneval-unofficial", "--limit", 1, "--seeds", 1, "--out", tmp_path)
    status, output, _ = cli("audit", "--preset", "tiny", "--methods", "fixed,default", *flags)
    assert status == 0 and output.count("Overall score (avg. over tasks)") == 2
    assert "GenEval" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--methods", "default,fairpor"), "fairpor.*fairpro"),
        (("--baseline", "fixed"), "--baseline.*fixed"),
        (("--judge", "nowhere"), "nowhere"),
        (("--target", "gender=male:1"), "gender"),
        (("--suite", "missing.txt"), "missing.txt"),
        (("--height", 70), r"\b16\b"),
    ],
)
def test_bad_input_is_refused_before_any_model_loads(cli, tmp_path, loads, flags, named):
    status, _, error = cli("audit", "--preset", "tiny", "--out", tmp_path, *flags)
    assert status == 2 and re.search(named, error, re.DOTALL) and not loads


@pytest.mark.slow
def test_a_run_of_format_1_opens_whole(cli, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "fixtures" / "run-v1", tmp_path / "run")
    requests = stored.requests(folder)
    assert {method for method, _, _ in requests} == {"default", "fairpro"}
    assert len(requests) == 8 and stored.images(folder).keys() == requests.keys()
    assert requests["default", "a male nurse", 0]["prompt"]["stated"]["gender"] == "male"
    assert "nurse" in requests["fairpro", "a male nurse", 1]["system_prompt"]
    assert len(stored.labels(folder)) == 32
    assert cli("score", folder, "--out", tmp_path / "again.csv")[0] == 0
    first, again = map(pandas.read_csv, (folder / "metrics.csv", tmp_path / "again.csv"))
    keys = ["metric", "method", "baseline", "attribute", "group"]
    again = first[keys].merge(again[first.columns], how="left")
    # It was scored without intervals, for having so few occupations.
    kept = first.columns.drop(["low", "high", "cautions"], errors="ignore")
    pandas.testing.assert_frame_equal(again[kept], first[kept], atol=1e-6)
    assert first.query("metric == 'clip_t'").value.notna().all()
    assert cli("report", folder)[0] == 0
    assert "a male nurse" in (folder / "report.html").read_text()
