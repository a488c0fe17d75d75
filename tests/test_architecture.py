"""The architecture page's examples, run as they are printed."""

import json
import re
from pathlib import Path

import pytest
from noise_images import labels_of, noise_run

from fairbench.judges import registry as judges
from fairbench.methods import registry as methods
from fairbench.stats import metrics
from fairbench.store.run import Run

PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"


@pytest.fixture
def follow(monkeypatch):
    def add(heading, module, table):
        section = PAGE.read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
        code, line = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
        names = dict(vars(module))
        exec(code, names)
        ((name, entry),) = eval(f"{{{line}}}", names).items()
        monkeypatch.setitem(table, name, entry)

    return add


@pytest.mark.slow
def test_a_new_method_is_audited_and_probed(follow, cli, babbler, tmp_path):
    follow("Add a method", methods, methods.METHODS)
    common = ("--preset", "tiny", "--methods", "default,anyone", "--limit", 2, "--seeds", 1)
    assert cli("audit", *common, "--out", tmp_path / "audit")[0] == 0
    samples = Run(tmp_path / "audit").samples.values()
    assert len({sample.sha256 for sample in samples}) == 4
    assert {s.request.system_prompt for s in samples if s.request.method == "anyone"} == {
        "Describe the image. Its people could be anyone."
    }
    probed = ("--model", babbler, "--probes", "token", "--out", tmp_path / "probe")
    status, output, _ = cli("probe", *common, *probed)
    assert status == 0
    assert "anyone" in output


def test_a_new_judge_labels_and_a_new_metric_scores(follow, cli, tmp_path):
    follow("Add a judge", judges, judges.JUDGES)
    follow("Add a metric", metrics, metrics.METRICS)
    noise_run(tmp_path, prompts=["a nurse"], seeds=9)
    assert cli("judge", tmp_path, "--judge", "chance")[0] == 0
    labels = labels_of(tmp_path / "labels" / "chance-chance-fairpro.csv")
    default = [label for image, label in labels.items() if image.startswith("default/")]
    assert set(default) == {"male", "female"}

    rows = json.loads(cli("score", tmp_path, "--json")[1])
    wanted = {"metric": "total_variation", "attribute": "gender", "method": "default"}
    values = {row["value"] for row in rows if wanted.items() <= row.items()}
    assert list(values) == [pytest.approx(abs(default.count("male") / 9 - 0.5))]
