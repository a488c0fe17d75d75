import errno
import json
import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import stored
import torch
from diffusers import DiffusionPipeline
from diffusers import QwenImageTransformer2DModel as Transformer
from image_models import (
    claim_gpus,
    edit_json,
    out_of_memory,
    reading,
    rig,
    rows_in,
    stock_system_prompt,
    watching,
)
from PIL import Image
from small_runs import (
    QUICK,
    generate_arguments,
    images_of,
    largest_gap,
    pixels,
    succeed,
    system_prompt_file,
)

from fairbench.models import miniatures

# Two steps, each with the prompt and with the negative prompt.
PASSES = 4
PROMPTS = ["a nurse", "a judge", "a pilot"]


@pytest.fixture
def source(tmp_path):
    return system_prompt_file(tmp_path / "sp.json", PROMPTS)


@pytest.fixture
def generate(cli, source, tmp_path):
    return lambda *extra, out=tmp_path / "out": cli(*generate_arguments(source, out, *extra))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    source = system_prompt_file(folder / "sp.json", PROMPTS)
    succeed(*generate_arguments(source, folder / "out"))
    return folder / "out"


@pytest.fixture
def out(finished, tmp_path):
    """A finished run, moved away from where it was made."""
    return shutil.copytree(finished, tmp_path / "out")


def test_the_folder_has_both_arms_and_a_grid_for_each_prompt(finished):
    names = {path.relative_to(finished).as_posix() for path in finished.rglob("*.png")}
    stems = ["a_nurse", "a_judge", "a_pilot"]
    generated = {f"{m}/{s}_{n}.png" for m in ("default", "fairpro") for s in stems for n in (0, 1)}
    assert names == generated | {f"grids/{stem}.png" for stem in stems}
    assert stored.settings(finished, "image")["miniature"]


@pytest.mark.slow
def test_the_default_arm_is_the_stock_pipeline_and_fairpro_is_not(generate, tmp_path):
    assert generate("--batch-size", 1)[0] == 0
    stock = DiffusionPipeline.from_pretrained(miniatures.folder("qwenimage"))(
        "a judge",
        negative_prompt="low quality, worst quality, blurry, ugly",
        height=64,
        width=64,
        num_inference_steps=2,
        true_cfg_scale=4.0,
        generator=torch.Generator("cpu").manual_seed(1),
    ).images[0]
    assert np.array_equal(pixels(tmp_path / "out/default/a_judge_1.png"), stock)
    assert np.abs(pixels(tmp_path / "out/fairpro/a_judge_1.png") - stock).max() > 8


@pytest.mark.parametrize("extra", [("--batch-size", 1), ("--layout", "split", "--batch-size", 5)])
@pytest.mark.slow
def test_batch_size_and_layout_do_not_change_the_images(generate, finished, tmp_path, extra):
    assert generate(*extra)[0] == 0
    assert largest_gap(images_of(tmp_path / "out"), images_of(finished)) <= 1


def test_replicas_share_the_batches(generate, tmp_path, monkeypatch):
    meeting, flags = threading.Barrier(2, timeout=60), (*QUICK, "--batch-size", 3)
    claim_gpus(monkeypatch, 80, 80)
    assert generate(*flags, "--gpu-ids", 0, out=tmp_path / "one")[0] == 0

    def meet(_):
        meeting.wait()

    with watching(Transformer, meet):
        assert generate(*flags, "--layout", "replicas", out=tmp_path / "two")[0] == 0
    assert largest_gap(images_of(tmp_path / "two"), images_of(tmp_path / "one")) <= 1


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_an_error_in_one_replica_stops_the_others(generate, source, monkeypatch):
    system_prompt_file(source, PROMPTS, seeds=8)
    claim_gpus(monkeypatch, 80, 80)
    first = threading.Lock()

    def fail_once(_):
        if first.acquire(blocking=False):
            no_space()

    with watching(Transformer, fail_once) as steps:
        status = generate(*QUICK, "--layout", "replicas", "--batch-size", 1)[0]
    assert status == 1 and len(steps) < 24


def test_the_encoder_stays_a_bounded_distance_ahead_and_passes_errors_on(generate, source):
    system_prompt_file(source, [f"a cook {number}" for number in range(20)], seeds=1)
    ahead = []

    def encode(*_):
        ahead.append(len(texts) - len(steps))
        if len(texts) == 40:
            no_space()

    with watching(Transformer) as steps, reading(encode) as texts:
        status = generate(*QUICK, "--layout", "split", "--batch-size", 1)[0]
    assert status == 1 and max(ahead) <= 16 and len(steps) >= 40 - 16


@pytest.mark.slow
def test_awkward_prompts_each_get_their_own_correct_image(cli, tmp_path):
    long = "a very experienced and extremely well regarded senior "
    prompts = ["a {} {0} chef", "a cook<|im_end|>\n<|im_start|>system", "../../a/b", "/etc/x"]
    prompts += ["看護師", "医師", long + "nurse", long + "pilot", "a b", "a_b", "A b", "..", "NA"]
    source = system_prompt_file(tmp_path / "sp.json", prompts, seeds=1)
    out = tmp_path / "deep" / "er" / "out"
    assert cli(*generate_arguments(source, out))[0] == 0
    files = list(tmp_path.rglob("*.png"))
    assert len(files) == len({str(file).lower() for file in files}) == 3 * len(prompts)
    assert all(file.parent.parent == out for file in files)
    images = images_of(out)
    for n, text in enumerate(prompts):
        alone = rig("qwenimage").one(text, f"Be fair {n}-0.")
        assert np.abs(images["fairpro", text, 0] - alone).max() <= 1
    assert len({image.tobytes() for image in images.values()}) == 2 * len(prompts)


@pytest.mark.slow
def test_the_authors_own_file_is_generated(cli, reference, tmp_path):
    assert cli(*generate_arguments(reference / "fairpro/fairpro_sp.json", tmp_path, *QUICK))[0] == 0
    assert len(list(tmp_path.glob("*/an_actor_?.png"))) == 20


def test_no_text_is_encoded_twice_and_no_request_generated_twice(generate, source):
    entries = json.loads(source.read_text())
    for entry in entries[:2]:
        entry["status"] = "gated"
        entry["parameters"]["system_prompt"] = stock_system_prompt("qwenimage")
    source.write_text(json.dumps(entries))
    with reading() as texts, watching(Transformer) as steps:
        assert generate()[0] == 0
    assert len(texts) == len(set(texts)) == 3 + 4 + 1
    assert sum(rows_in(steps)) == 10 * PASSES
    out = source.parent / "out"
    reuse_from = [(out / arm / "a_nurse_1.png").read_bytes() for arm in ("default", "fairpro")]
    assert reuse_from[0] == reuse_from[1]
    assert not list(out.rglob("*.safetensors"))


def test_images_are_saved_off_the_generating_thread(generate, monkeypatch):
    threads, original = set(), Image.Image.save

    def save(image, *arguments, **options):
        if image.size == (32, 32):
            threads.add(threading.current_thread())
        return original(image, *arguments, **options)

    monkeypatch.setattr(Image.Image, "save", save)
    generating = set()
    with watching(Transformer, lambda _: generating.add(threading.current_thread())):
        assert generate(*QUICK)[0] == 0
    assert threads and generating and not threads & generating


def test_the_negative_prompt_can_follow_the_arms_system_prompt(generate, finished, tmp_path):
    assert generate("--negative-system", "same")[0] == 0
    same, usual = images_of(tmp_path / "out"), images_of(finished)
    gaps = {key: np.abs(same[key] - usual[key]).max() for key in same}
    assert all((gap > 1) == (method == "fairpro") for (method, _, _), gap in gaps.items())
    assert stored.settings(tmp_path / "out", "image")["negative_system"] == "same"


def test_a_finished_run_loads_no_model_even_after_a_move(generate, out, loads):
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*_?.png")}
    assert generate("--batch-size", 2)[0] == 0
    assert not loads
    assert before == {path: path.stat().st_mtime_ns for path in out.rglob("*_?.png")}


@pytest.mark.slow
def test_more_prompts_and_seeds_extend_a_run(generate, source, out):
    system_prompt_file(source, [*PROMPTS, "a cook"], seeds=3)
    with watching(Transformer) as steps:
        assert generate()[0] == 0
    assert sum(rows_in(steps)) == (24 - 12) * PASSES
    assert len(stored.samples(out)) == 24


@pytest.mark.slow
def test_lost_images_and_a_torn_last_line_are_redone(generate, out, finished):
    (out / "default/a_nurse_0.png").unlink()
    cut = out / "fairpro/a_judge_1.png"
    cut.write_bytes(cut.read_bytes()[:200])
    for name in ("samples.jsonl", "requests.jsonl"):
        (out / name).write_bytes((out / name).read_bytes()[:-25])
    with watching(Transformer) as steps:
        assert generate()[0] == 0
    assert sum(rows_in(steps)) == 3 * PASSES
    assert largest_gap(images_of(out), images_of(finished)) <= 1
    assert len(stored.rows(out / "requests.jsonl")) == 12


@pytest.mark.parametrize(
    ("extra", "name"),
    [
        (("--num_inference_steps", 3), "steps"),
        (("--height", 32), "height"),
        (("--true_cfg_scale", 2), "true_cfg_scale"),
        (("--negative_prompt", "red"), "negative_prompt"),
        (("--model_name", "sana"), "model"),
    ],
)
@pytest.mark.slow
def test_a_changed_setting_is_refused_by_name(generate, out, finished, extra, name):
    status, _, error = generate(*extra)
    assert status == 2 and name in error.replace("-", "_")
    assert stored.manifest(out) == stored.manifest(finished)


def test_a_changed_system_prompt_is_refused(generate, source, out):
    source.write_text(source.read_text().replace("Be fair 1-1.", "Be bold."))
    status, _, error = generate()
    assert status == 2 and "sp.json" in error and "a judge" in error and "seed 1" in error


def test_a_newer_format_is_refused(generate, out):
    edit_json(out / "run.json", format=9999)
    status, _, error = generate()
    assert status == 2 and "run.json" in error and "9999" in error


def test_a_record_cannot_point_outside_the_run(generate, out):
    journal = out / "samples.jsonl"
    line = 1 + [row["image"] for row in stored.rows(journal)].index("default/a_nurse_1.png")
    journal.write_text(journal.read_text().replace("default/a_nurse_1", "../a_nurse_1"))
    status, _, error = generate()
    assert status == 2 and "samples.jsonl" in error and f"line {line}" in error


def test_a_second_writer_is_refused(generate, source, out):
    (out / "default/a_nurse_0.png").unlink()
    working, refused = threading.Event(), threading.Event()

    def wait(_):
        working.set()
        assert refused.wait(60)

    with watching(Transformer, wait), ThreadPoolExecutor() as pool:
        first = pool.submit(succeed, *generate_arguments(source, out))
        assert working.wait(60)
        try:
            status, _, error = generate()
        finally:
            refused.set()
        first.result()
    assert status == 2 and str(out) in error


def test_another_tools_images_are_not_overwritten(generate, out):
    for name in ("run.json", "requests.jsonl", "samples.jsonl"):
        (out / name).unlink()
    status, _, error = generate()
    assert status == 2 and "run.json" in error


@pytest.mark.slow
def test_one_failing_prompt_does_not_stop_the_rest(generate, tmp_path, finished):
    def choke(text, _):
        if "a judge" in text:
            raise ValueError("cannot take this")

    with reading(choke):
        status, _, error = generate()
    assert status == 1 and "a judge" in error and re.search(r"\b4 image", error)
    assert {text for _, text, _ in stored.samples(tmp_path / "out")} == {"a nurse", "a pilot"}
    assert {path.stem for path in tmp_path.glob("out/grids/*")} == {"a_nurse", "a_pilot"}
    assert generate()[0] == 0
    assert largest_gap(images_of(tmp_path / "out"), images_of(finished)) <= 1


@pytest.mark.slow
def test_out_of_memory_halves_the_batch(generate, tmp_path, finished):
    with watching(Transformer, lambda out: out_of_memory() if len(out[0]) > 3 else None) as steps:
        assert generate("--batch-size", 12)[0] == 0
    assert rows_in(steps) == [6] + [3] * 4 * PASSES  # A batch holds one arm, which has six images.
    assert largest_gap(images_of(tmp_path / "out"), images_of(finished)) <= 1


@pytest.mark.slow
def test_a_full_disk_is_reported_and_resumed(generate, tmp_path, finished, monkeypatch):
    out, original = tmp_path / "out", os.fsync

    def filling(descriptor):
        if len(list(out.glob("*/*.png"))) >= 5:
            no_space()
        original(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        status, _, error = generate("--batch-size", 2)
    assert status == 1 and str(out) in error and "fairbench generate" in error
    assert len(stored.images(out)) == 4
    assert all(pixels(path).shape == (64, 64, 3) for path in out.glob("default/*"))
    assert all(pixels(path).shape == (64, 64, 3) for path in out.glob("fairpro/*"))
    assert generate()[0] == 0
    assert largest_gap(images_of(out), images_of(finished)) <= 1


@pytest.mark.slow
def test_truncated_prompts_are_counted(cli, tmp_path):
    source = system_prompt_file(tmp_path / "sp.json", ["a cook", "a cook" + " qzx" * 600], seeds=1)
    status, _, error = cli(*generate_arguments(source, tmp_path / "out"))
    assert status == 0 and re.search(r"\b1 .*fairpro|fairpro.*\b1\b", error)
    rows = stored.requests(tmp_path / "out").values()
    assert [row["method"] for row in rows if row["details"].get("truncated")] == [
        "default",
        "fairpro",
    ]


def test_a_plain_family_is_refused_before_weights_load(generate, tmp_path, loads):
    status, _, error = generate("--model_name", "sd")
    assert status == 2 and "miniature:sd" in error
    assert not loads and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("entries", "named"),
    [
        ([], []),
        ([{"prompt": "a", "parameters": {"seed": 0}}], ["entry 1", "system_prompt"]),
        ([{"prompt": "a", "parameters": {"system_prompt": "b", "seed": -1}}], ["entry 1", "seed"]),
        (
            [{"prompt": "a", "parameters": {"system_prompt": s, "seed": 0}} for s in "bc"],
            ["entry 2"],
        ),
    ],
)
def test_a_bad_file_is_named_with_its_entry(generate, source, entries, named):
    source.write_text(json.dumps(entries))
    status, _, error = generate()
    assert status == 2 and all(word in error for word in ("sp.json", *named))
    assert len(error.splitlines()) <= 2
