"""The short version of tests/bench/kills.py, the signals that can be caught, and unlike ranks."""

import os
import signal

import faults
import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def stages(tmp_path_factory, babbler):
    return faults.stages(tmp_path_factory.mktemp("inputs"), babbler)


@pytest.fixture(scope="module")
def calm(stages, tmp_path_factory):
    return faults.undisturbed(stages["images"], tmp_path_factory.mktemp("images"))


@pytest.mark.parametrize(
    "name", ["prompts", "images", "judging", "geneval", "one rank of two", "own arms"]
)
def test_a_killed_stage_resumes_to_the_same_results(stages, calm, name, tmp_path):
    stage = stages[name]
    shared = calm if stage.arguments == stages["images"].arguments else None
    assert faults.survive(stage, tmp_path, kills=1, seed=name, calm=shared) <= stage.ranks


def test_two_ranks_killed_in_a_later_round_stop_where_one_does(stages, tmp_path):
    stage, rough = stages["until"], tmp_path / "rough"
    calm = faults.undisturbed(stage, tmp_path)
    processes = faults.start(stage.arguments, rough, stage.unit, ranks=2)
    faults.wait_for_batches(16 * 2 + 4, processes, rough)
    for process in processes:
        process.kill()
        process.join()
    faults.finish(faults.start(stage.arguments, rough, stage.unit, ranks=2), rough)
    assert faults.results(rough) == faults.results(calm)
    assert len(faults.batches_done(calm)) == 30 * 2
    assert "within 0.05 of the baseline" in (rough / "log").read_text()


def test_a_signal_stops_cleanly_and_says_how_to_resume(stages, calm, tmp_path):
    stage, stored = stages["images"], 0
    for number in (signal.SIGINT, signal.SIGTERM):
        done = len(faults.batches_done(tmp_path))
        (process,) = faults.start(stage.arguments, tmp_path, stage.unit)
        faults.wait_for_batches(done + 2, [process], tmp_path)
        os.kill(process.pid, number)
        process.join(60)
        log = (tmp_path / "log").read_text()
        (tmp_path / "log").unlink()
        assert process.exitcode == 128 + number
        assert "fairbench generate --preset tiny" in log and "Traceback" not in log
        assert stored < (stored := len(faults.results(tmp_path))) < len(faults.results(calm))
    faults.finish(faults.start(stage.arguments, tmp_path), tmp_path)
    assert faults.results(tmp_path) == faults.results(calm)


def test_unlike_ranks_share_all_the_work_and_the_fast_one_does_more(stages, calm, tmp_path):
    stage, unlike = stages["images"], {"extra": {0: ["--batch-size", 7]}}
    unlike["hooks"] = {1: faults.dawdle}
    faults.finish(faults.start(stage.arguments, tmp_path, stage.unit, 2, **unlike), tmp_path)
    assert 1 <= len(faults.batches_done(tmp_path, rank=1)) <= 3
    assert len(faults.batches_done(tmp_path)) == 12
    assert faults.results(tmp_path) == faults.results(calm)


def test_a_rank_that_stops_leaves_no_other_waiting(stages, tmp_path):
    stage = stages["images"]
    hooks = {0: faults.outlast, 1: faults.crash}
    processes = faults.start(stage.arguments, tmp_path, stage.unit, 2, hooks=hooks)
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [1, 1]
    log = (tmp_path / "log").read_text()
    assert "illegal memory access" in log and "Traceback" not in log
    assert 24 <= len(list(tmp_path.glob("out/*/a_*_?.png"))) < 48
