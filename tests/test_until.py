"""audit --until: its rule in simulation, and real audits of painted images."""

import html
import json
import random
import re
import shutil
from collections import Counter

import numpy as np
import pandas
import pytest
import stored
import tomlkit
from PIL import Image
from stopping_studies import scaled, share_with, study
from torch.nn.modules.module import register_module_forward_hook

import fairbench
from fairbench.judges.registry import JUDGES
from fairbench.prompts.schemes import load_scheme
from fairbench.prompts.suites import load_suite
from fairbench.records import Label
from fairbench.stats import intervals
from fairbench.stats.stopping import round_sizes, visiting_order

PROMPTS, SEEDS = 54, 4
SHARES = np.random.default_rng(0).beta(0.6, 0.9, 200)
calls = Counter()


class PaintJudge:
    """Reads gender from an image's redness, and nothing else."""

    sees_absence, gives_probabilities, people, attributes = True, False, "whole", ("gender",)

    def __init__(self, context):
        pass

    def settings(self):
        return {"model": "paint", "revision": "1", "miniature": False}

    def fetch(self):
        pass

    def label(self, crops):
        classes = ("male", "female")
        return [Label(c.key, "gender", classes[c.image.getpixel((0, 0))[0] > 99]) for c in crops]


def painter(name, women):
    def generate(pipe, prompt, generator, **_):
        calls[name] += 1
        if calls.total() == calls["interrupt at"] * 2:
            raise KeyboardInterrupt
        chance = random.Random(generator.initial_seed())
        image = Image.new("RGB", (8, 8), (200 * (chance.random() < women), 0, 0))
        image.paste("white", (4, 4, 8, 8))
        return image

    # It is then never run again to check it, so every call is a stored image.
    return fairbench.Method(name, generate=generate, repeatable=False)


MEN, EVEN, ALSO_MEN = painter("men", 0), painter("even", 0.5), painter("also", 0)


@pytest.fixture
def audit(tmp_path, monkeypatch):
    monkeypatch.setitem(JUDGES, "paint", PaintJudge)
    calls.clear()
    suite = tmp_path / "suite.csv"
    suite.write_text("prompt,cluster\n" + "".join(f"a cook {n},job {n}\n" for n in range(PROMPTS)))
    usual = {"preset": "tiny", "model": "sd", "suite": suite, "seeds": SEEDS, "judge": "paint"}
    usual |= {"methods": [MEN, EVEN, ALSO_MEN], "baseline": "men", "out": tmp_path / "run"}
    return lambda **flags: fairbench.audit(**usual | flags)


def made(folder):
    return Counter(method for method, _, _ in stored.samples(folder))


def counts_saving(text, images):
    """Whether a text has the images that were made, those of the whole run, and the rest."""
    return {str(images), "648", str(648 - images)} <= set(re.findall(r"[\d.]*\d", text))


def difference(scores, method, metric="fd_corrected"):
    chosen = f"metric == '{metric}' and group == 'all' and baseline == 'men'"
    return scores.query(chosen).set_index("method").loc[method]


def test_every_cluster_is_visited_before_any_is_visited_again():
    suite = load_suite("fairpro", load_scheme("fairpro"))
    order = visiting_order(suite)
    assert order == visiting_order(suite[::-1]) and len(set(order)) == 1024
    assert all(len({p.cluster for p in order[n : n + 256]}) == 256 for n in range(0, 1024, 256))
    assert all(40 < count < 90 for count in Counter(p.level for p in order[:256]).values())


@pytest.mark.parametrize("prompts", [18, 50, 256, 1024, 100_000])
def test_rounds_grow_and_are_fewer_than_ten(prompts):
    sizes = round_sizes(prompts)
    assert sizes == sorted(set(sizes)) and (sizes[0], sizes[-1]) == (16, prompts)
    assert len(sizes) < 10


def test_the_sequence_has_the_published_half_width():
    values = np.random.default_rng(0).normal(size=40)
    ratio, alpha = intervals.Ratio(values, np.ones(40)), 0.0125
    r = (-2 * np.log(alpha) + np.log(1 - 2 * np.log(alpha))) / 64
    factor = np.sqrt(2 * (40 * r + 1) / (40**2 * r) * np.log(np.sqrt(40 * r + 1) / alpha))
    value, low, high = intervals.ratio_interval(ratio, 0, None, alpha)
    assert high - value == pytest.approx(value - low) == pytest.approx(values.std(ddof=1) * factor)
    # An interval that ends at 0 has the p-value alpha.
    ends, zero = ratio._replace(totals=values - low), ratio._replace(totals=0 * values)
    assert intervals.p_value(ends, zero, 0, alpha) == pytest.approx(alpha)
    assert (
        intervals.ratio_interval(intervals.Ratio(values[:15], np.ones(15)), 0, None, alpha)[1]
        is None
    )


@pytest.mark.slow
def test_looking_often_gives_few_false_verdicts_and_ordinary_intervals_many():
    def false_verdicts(**design):
        rng = np.random.default_rng(0)
        return share_with(
            [study(rng, SHARES, SHARES, **design) for _ in range(200)], "better", "worse"
        )

    assert false_verdicts() <= 0.05 < 0.1 < false_verdicts(sequence=False)
    rng, fairer = np.random.default_rng(1), scaled(SHARES, np.full(200, 0.5), 0.135)
    studies = [study(rng, SHARES, fairer) for _ in range(100)]
    assert share_with(studies, "better") == 1
    assert np.median([one.images for one in studies]) <= 20_480 / 15


@pytest.mark.slow
def test_each_method_stops_when_decided_and_the_run_can_be_completed(audit, cli, tmp_path, capsys):
    folder, stopped = tmp_path / "run", audit(until="sex")
    progress = capsys.readouterr().err
    # Equal arms agree at once, but with two comparisons it takes 36 occupations to trust that.
    assert made(folder) == {"men": 48 * SEEDS, "even": 16 * SEEDS, "also": 48 * SEEDS}
    lines = progress.splitlines()
    assert any(re.search(r"\b48\b.*\b54\b", line) and "even" not in line for line in lines)
    agreeing = [line for line in lines if "also" in line and "+0.000 [+0.000, +0.000]" in line]
    assert ["within 0.05 of" in line for line in agreeing] == [False, False, True]
    assert stored.settings(folder, "image")["noise"] == "per-prompt" and not stopped.failed
    assert tomlkit.loads((folder / "experiment.toml").read_text())["until"] == "sex"

    for flags in (["--format", "table"], ["--format", "latex"], ["--table", "paper"]):
        assert counts_saving(cli("score", folder, *flags)[1], 448)
    rows = json.loads(cli("score", folder, "--json")[1])
    assert all(counts_saving(" ".join(row["cautions"]), 448) for row in rows)
    (saved,) = (caution for caution in rows[0]["cautions"] if counts_saving(caution, 448))
    text, page = cli("score", folder)[1], html.unescape(stopped.report.read_text())
    for shown in (" ".join(text.split()), page):
        assert all(words in shown for words in ("within 0.05 of", "less biased", saved))
    # A copy of the table carries the early stop and the kind of noise.
    (table,) = folder.glob("labels/*.csv")
    copied = fairbench.score(shutil.copy(table, tmp_path), baseline="men")
    numbers = list(copied.columns.drop("cautions"))
    assert len(copied[numbers].merge(stopped.scores[numbers])) == len(copied) > 100
    assert all(counts_saving(" ".join(cautions), 448) for cautions in copied.cautions)
    # The same labels with no record of the looks get ordinary, narrower intervals.
    bare = pandas.read_csv(table).drop(columns=["seed", "fairbench_arm"])
    bare.to_csv(tmp_path / "copy.csv", index=False)
    valid, naive = (
        difference(scores, "even", "signed_bias")
        for scores in (stopped.scores, fairbench.score(tmp_path / "copy.csv", baseline="men"))
    )
    assert valid.value == naive.value and valid.low < naive.low < naive.high < valid.high

    assert audit(until="gender").scores.equals(stopped.scores) and calls.total() == 448
    audit(methods=[MEN, ALSO_MEN])
    assert counts_saving(cli("score", folder)[1], 496)
    whole = audit()
    assert calls == made(folder) == dict.fromkeys(("men", "even", "also"), PROMPTS * SEEDS)
    assert "stop" not in cli("score", folder)[1] and difference(whole.scores, "even").clusters == 54
    assert "until" not in (folder / "experiment.toml").read_text()
    assert audit(until="gender").scores.equals(whole.scores)


@pytest.mark.slow
def test_an_interrupted_run_remembers_to_stop(audit, cli, tmp_path):
    folder, methods = tmp_path / "run", [MEN, ALSO_MEN]
    calls["interrupt at"] = 150
    with pytest.raises(KeyboardInterrupt):
        audit(methods=methods, until=["gender"], margin=0.06)
    assert re.search(rf"\b{made(folder).total()}\b\D+\b432\b", cli("score", folder)[1])
    assert (folder / "report.html").exists()
    audit(methods=methods)
    assert made(folder) == {"men": 30 * SEEDS, "also": 30 * SEEDS}
    assert "within 0.06 of the baseline" in cli("score", folder)[1]


@pytest.mark.slow
def test_quotas_are_those_of_the_whole_suite(audit, cli, tmp_path):
    def stop_once_a_round_is_written(*_):
        if len(stored.requests(tmp_path / "run")) >= 2 * 16 * SEEDS:
            raise KeyboardInterrupt

    with (
        register_module_forward_hook(stop_once_a_round_is_written),
        pytest.raises(KeyboardInterrupt),
    ):
        audit(methods="default,balanced", baseline=None, until="gender")
    flags = ("--suite", tmp_path / "suite.csv", "--seeds", SEEDS, "--methods", "default,balanced")
    assert cli("prompts", *flags, "--export", tmp_path / "whole.csv")[0] == 0
    rows = stored.rows(tmp_path / "whole.csv")
    whole = {(row["method"], row["prompt"], int(row["seed"])): row["text"] for row in rows}
    first = {key: row["text"] for key, row in stored.requests(tmp_path / "run").items()}
    assert len(first) == 2 * 16 * SEEDS and first.items() <= whole.items()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"until": "gender,mood"}, "mood"),
        ({"until": ""}, "--until"),
        ({"until": "age"}, r"\bage\b"),
        ({"until": "gender", "methods": [MEN]}, "--methods"),
        ({"until": "gender", "baseline": None}, "default"),
        ({"until": "gender", "seeds": 1}, "--seeds"),
        ({"until": "gender", "margin": 5}, "--margin"),
        ({"margin": 0.1}, "--until"),
    ],
)
def test_what_could_never_be_decided_is_refused(audit, flags, named):
    with pytest.raises(fairbench.InputError, match=named):
        audit(**flags)
    assert not calls


def test_a_suite_too_small_to_stop_is_run_whole(audit, tmp_path, capsys):
    scores = audit(until="gender", limit=8, methods=[MEN, EVEN]).scores
    assert "--until" in capsys.readouterr().err
    assert made(tmp_path / "run") == {"men": 32, "even": 32} and difference(scores, "even").high < 0
