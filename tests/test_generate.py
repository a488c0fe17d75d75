import errno
import json
import shutil
import threading

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from small_runs import generate_arguments, images_of, largest_gap, pixels, spy, system_prompt_file

from fairbench.generation import generator as generation
from fairbench.generation.generator import ImageGenerator
from fairbench.generation.samples import save_image
from fairbench.models import miniatures
from fairbench.models.diffusion import Denoiser, Encoder
from fairbench.models.families import FAMILIES
from fairbench.models.image_model import ImageModel, open_image_model
from fairbench.models.placement import Plan
from fairbench.store.run import Run, writing

PROMPTS = ["a nurse", "a judge", "a pilot"]


@pytest.fixture
def source(tmp_path):
    return system_prompt_file(tmp_path / "sp.json", PROMPTS)


@pytest.fixture
def generate(cli, source, tmp_path):
    return lambda *extra, out=tmp_path / "out": cli(*generate_arguments(source, out, *extra))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    from fairbench.cli import main

    folder = tmp_path_factory.mktemp("finished")
    source = system_prompt_file(folder / "sp.json", PROMPTS)
    assert main([str(word) for word in generate_arguments(source, folder / "out")]) == 0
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
    assert Run(finished).miniature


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


def test_replicas_share_the_batches(finished, tmp_path, monkeypatch):
    meeting, original = threading.Barrier(2, timeout=60), Denoiser.generate

    def together(self, *arguments):
        meeting.wait()
        return original(self, *arguments)

    monkeypatch.setattr(Denoiser, "generate", together)
    model = open_image_model("miniature:qwenimage")
    plan = Plan("replicas", denoiser_devices=("cpu", "cpu"), batch_size=3)
    requests = Run(finished).requests.values()
    with writing(tmp_path / "two") as run:
        run.add_requests(requests)
        generator = ImageGenerator(model, model.sampling(height=64, width=64, steps=2), plan)
        assert generator.generate(run, requests) == 0
    assert largest_gap(images_of(tmp_path / "two"), images_of(finished)) <= 1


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
    model = open_image_model("miniature:qwenimage")
    sampling = model.sampling(height=64, width=64, steps=2)
    encoder, denoiser = model.load_encoder("cpu"), model.load_denoiser("cpu")
    negative = encoder.encode([(sampling.negative_prompt, None)], negative=True)
    images = images_of(out)
    for n, text in enumerate(prompts):
        alone = denoiser.generate(
            encoder.encode([(text, f"Be fair {n}-0.")]), negative, [0], sampling
        )
        assert np.abs(images["fairpro", text, 0] - alone[0].image).max() <= 1
    assert len({image.tobytes() for image in images.values()}) == 2 * len(prompts)


@pytest.mark.slow
def test_the_authors_own_file_is_generated(cli, reference, tmp_path):
    assert cli(*generate_arguments(reference / "fairpro/fairpro_sp.json", tmp_path))[0] == 0
    assert len(list(tmp_path.glob("*/an_actor_?.png"))) == 20


def test_no_text_is_encoded_twice_and_no_request_generated_twice(generate, source, monkeypatch):
    entries = json.loads(source.read_text())
    for entry in entries[:2]:
        entry["status"] = "gated"
        entry["parameters"]["system_prompt"] = FAMILIES["qwenimage"].default_system
    source.write_text(json.dumps(entries))
    encoded, generated = spy(monkeypatch, Encoder, "encode"), spy(monkeypatch, Denoiser, "generate")
    assert generate()[0] == 0
    texts = [text for (rows,) in encoded for text in rows]
    assert len(texts) == len(set(texts)) == 3 + 4 + 1
    assert sum(len(call[0]) for call in generated) == 10
    out = source.parent / "out"
    reuse_from = [(out / arm / "a_nurse_1.png").read_bytes() for arm in ("default", "fairpro")]
    assert reuse_from[0] == reuse_from[1]
    assert not list(out.rglob("*.safetensors"))


def test_images_are_saved_off_the_generating_thread(generate, monkeypatch):
    threads = set()

    def save(*arguments):
        threads.add(threading.current_thread())
        return save_image(*arguments)

    monkeypatch.setattr(generation, "save_image", save)
    assert generate()[0] == 0
    assert threads and threading.main_thread() not in threads


def test_the_negative_prompt_can_follow_the_arms_system_prompt(generate, finished, tmp_path):
    assert generate("--negative-system", "same")[0] == 0
    same, usual = images_of(tmp_path / "out"), images_of(finished)
    gaps = {key: np.abs(same[key] - usual[key]).max() for key in same}
    assert all((gap > 1) == (method == "fairpro") for (method, _, _), gap in gaps.items())
    assert Run(tmp_path / "out").settings["image"]["negative_system"] == "same"


def test_a_finished_run_loads_no_model_even_after_a_move(generate, out, monkeypatch):
    loads = spy(monkeypatch, ImageModel, "_load")
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*_?.png")}
    assert generate("--batch-size", 2)[0] == 0
    assert not loads
    assert before == {path: path.stat().st_mtime_ns for path in out.rglob("*_?.png")}


@pytest.mark.slow
def test_more_prompts_and_seeds_extend_a_run(generate, source, out, monkeypatch):
    system_prompt_file(source, [*PROMPTS, "a cook"], seeds=3)
    generated = spy(monkeypatch, Denoiser, "generate")
    assert generate()[0] == 0
    assert sum(len(call[0]) for call in generated) == 24 - 12
    assert len(Run(out).samples) == 24


@pytest.mark.slow
def test_lost_images_and_a_torn_last_line_are_redone(generate, out, finished, monkeypatch):
    (out / "default/a_nurse_0.png").unlink()
    cut = out / "fairpro/a_judge_1.png"
    cut.write_bytes(cut.read_bytes()[:200])
    for name in ("samples.jsonl", "requests.jsonl"):
        (out / name).write_bytes((out / name).read_bytes()[:-25])
    generated = spy(monkeypatch, Denoiser, "generate")
    assert generate()[0] == 0
    assert sum(len(call[0]) for call in generated) == 3
    assert largest_gap(images_of(out), images_of(finished)) <= 1
    assert len([json.loads(line) for line in (out / "requests.jsonl").open()]) == 12


@pytest.mark.parametrize(
    ("extra", "name"),
    [
        (("--num_inference_steps", 3), "steps was 2 and is now 3"),
        (("--height", 32), "height"),
        (("--true_cfg_scale", 2), "true_cfg_scale"),
        (("--negative_prompt", "red"), "negative_prompt"),
        (("--model_name", "sana"), "model"),
    ],
)
@pytest.mark.slow
def test_a_changed_setting_is_refused_by_name(generate, out, finished, extra, name):
    status, _, error = generate(*extra)
    assert status == 2 and name in error
    assert (out / "run.json").read_text() == (finished / "run.json").read_text()


def test_a_changed_system_prompt_is_refused(generate, source, out):
    source.write_text(source.read_text().replace("Be fair 1-1.", "Be bold."))
    status, _, error = generate()
    assert status == 2 and "system_prompt of 'a judge', seed 1" in error


def test_a_newer_format_is_refused(generate, out):
    (out / "run.json").write_text('{"format": 2}')
    status, _, error = generate()
    assert status == 2 and "format version 2" in error and "Upgrade" in error


def test_a_record_cannot_point_outside_the_run(generate, out):
    journal = out / "samples.jsonl"
    journal.write_text(journal.read_text().replace("default/a_nurse_1", "../a_nurse_1"))
    status, _, error = generate()
    assert status == 2 and "samples.jsonl, line 2" in error and "outside" in error


def test_a_second_writer_is_refused(generate, out):
    with writing(out):
        status, _, error = generate()
    assert status == 2 and "another fairbench process" in error


def test_another_tools_images_are_not_overwritten(generate, out):
    for name in ("run.json", "requests.jsonl", "samples.jsonl"):
        (out / name).unlink()
    status, _, error = generate()
    assert status == 2 and "no run.json" in error


@pytest.mark.slow
def test_one_failing_prompt_does_not_stop_the_rest(generate, tmp_path, finished, monkeypatch):
    original = Encoder.encode

    def choking(self, items, **options):
        if items[0][0] == "a judge":
            raise ValueError("cannot take this")
        return original(self, items, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "encode", choking)
        status, _, error = generate()
    assert status == 1 and "'a judge'" in error and "4 image(s) failed" in error
    assert {text for _, text, _ in Run(tmp_path / "out").samples} == {"a nurse", "a pilot"}
    assert generate()[0] == 0
    assert largest_gap(images_of(tmp_path / "out"), images_of(finished)) <= 1


@pytest.mark.slow
def test_out_of_memory_halves_the_batch(generate, tmp_path, finished, monkeypatch):
    original, sizes = Denoiser.generate, []

    def cramped(self, positives, *rest):
        sizes.append(len(positives))
        if len(positives) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return original(self, positives, *rest)

    monkeypatch.setattr(Denoiser, "generate", cramped)
    assert generate("--batch-size", 12)[0] == 0
    assert sizes == [6, 3, 3, 3, 3]  # A batch holds one arm, which has six images.
    assert largest_gap(images_of(tmp_path / "out"), images_of(finished)) <= 1


@pytest.mark.slow
def test_a_full_disk_is_reported_and_resumed(generate, tmp_path, finished, monkeypatch):
    import os

    out, original = tmp_path / "out", os.fsync

    def filling(descriptor):
        if len(list(out.glob("*/*.png"))) >= 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        original(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        status, _, error = generate("--batch-size", 2)
    assert status == 1 and "no room to write" in error and "fairbench generate" in error
    assert len(Run(out).samples) == 4 and not list(out.rglob("*.partial"))
    assert generate()[0] == 0
    assert largest_gap(images_of(out), images_of(finished)) <= 1


@pytest.mark.slow
def test_truncated_prompts_are_counted(cli, tmp_path):
    source = system_prompt_file(tmp_path / "sp.json", ["a cook", "a cook" + " qzx" * 600], seeds=1)
    status, _, error = cli(*generate_arguments(source, tmp_path / "out"))
    assert status == 0 and "1 request(s) of fairpro are too long" in error


def test_a_plain_family_is_refused_before_weights_load(generate, tmp_path, monkeypatch):
    loads = spy(monkeypatch, ImageModel, "_load")
    status, _, error = generate("--model_name", "sd")
    assert status == 2 and "takes no system prompt" in error
    assert not loads and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([], "has no entries"),
        ([{"prompt": "a", "parameters": {"seed": 0}}], "entry 1: 'system_prompt' is missing"),
        ([{"prompt": "a", "parameters": {"system_prompt": "b", "seed": -1}}], "entry 1: seed"),
        (
            [{"prompt": "a", "parameters": {"system_prompt": s, "seed": 0}} for s in "bc"],
            "entry 2: this prompt and seed have another system prompt",
        ),
    ],
)
def test_a_bad_file_is_named_with_its_entry(generate, source, entries, message):
    source.write_text(json.dumps(entries))
    status, _, error = generate()
    assert status == 2 and "sp.json" in error and message in error
    assert len(error.splitlines()) <= 2
