"""The short version of tests/bench/kills.py, and the signals that can be caught."""

import os
import signal
import subprocess
import sys

import faults
import pytest
from conftest import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def stages(tmp_path_factory, babbler):
    return faults.stages(tmp_path_factory.mktemp("inputs"), babbler)


@pytest.fixture(scope="module")
def undisturbed(stages, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    faults.finish(faults.start(stages["images"].arguments, folder), folder)
    return faults.results(folder)


@pytest.mark.parametrize("name", ["prompts", "images", "judging", "geneval", "one rank of two"])
def test_a_killed_stage_resumes_to_the_same_results(stages, name, tmp_path):
    assert faults.survive(stages[name], tmp_path, kills=1, seed=name) <= stages[name].ranks


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_cleanly_and_says_how_to_resume(stages, undisturbed, number, tmp_path):
    stage = stages["images"]
    (process,) = faults.start(stage.arguments, tmp_path, stage.unit)
    faults.wait_for_batches(2, [process], tmp_path)
    os.kill(process.pid, number)
    process.join(60)
    log = (tmp_path / "log").read_text()
    assert process.exitcode == 128 + number
    assert "To resume, run: fairbench generate --preset tiny" in log and "Traceback" not in log
    assert 0 < len(faults.results(tmp_path)) < len(undisturbed)
    faults.finish(faults.start(stage.arguments, tmp_path), tmp_path)
    assert faults.results(tmp_path) == undisturbed


def test_torchrun_shares_the_work_and_gives_the_same_images(stages, undisturbed, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    words = map(str, stages["images"].arguments[1:])
    done = subprocess.run(
        [*launch, *loopback, "--local-addr", "127.0.0.1", ROOT / "generate.py", *words],
        cwd=tmp_path,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert "24/24" in done.stderr and "48/48" not in done.stderr
    assert faults.results(tmp_path) == undisturbed
