"""One bad item loses nothing else, and a fault that hits every item stops its stage soon."""

import errno
import json
from collections import Counter
from contextlib import contextmanager
from itertools import product

import numpy as np
import pytest
import stored
import torch
from diffusers import QwenImageTransformer2DModel as Transformer
from diffusers.models.autoencoders.autoencoder_kl_qwenimage import QwenImageDecoder3d
from image_models import claim_gpus, cuda_error, out_of_memory, reading, rows_in, watching
from open_clip.transformer import VisionTransformer
from PIL import Image
from small_runs import (
    QUICK,
    fairpro_reply,
    gated_file,
    generate_arguments,
    save_parrot,
    system_prompt_file,
)
from transformers import AutoTokenizer, Mask2FormerForUniversalSegmentation

import fairbench

JOBS = [f"a {job}" for job in ("nurse", "judge", "pilot", "cook", "miner", "clerk", "baker", "vet")]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def generate(cli, tmp_path, out):
    def call(*flags, prompts=JOBS, seeds=5, write=system_prompt_file):
        source = write(tmp_path / "sp.json", prompts, seeds)
        return cli(*generate_arguments(source, out, *QUICK, *flags))

    return call


@contextmanager
def failing(is_bad):
    """Make the denoiser raise on each batch with a text, system prompt included, that is bad."""

    def mark(text, embeddings):
        return torch.full_like(embeddings, torch.nan) if is_bad(text) else None

    with (
        reading(mark),
        watching(Transformer, lambda o: cuda_error() if o[0].isnan().any() else None),
    ):
        yield


@pytest.mark.parametrize(
    ("cards", "flags", "most"),
    [
        (0, ("--batch-size", 1), 7),
        (0, ("--batch-size", 16), 16 + 6),
        (2, ("--layout", "replicas", "--batch-size", 1), 2 * 6),
        (2, ("--layout", "split", "--batch-size", 2), 2 * (2 + 6)),
    ],
)
def test_a_fault_in_every_image_costs_each_gpu_one_batch_and_a_few_images(
    generate, out, monkeypatch, cards, flags, most
):
    if cards:
        claim_gpus(monkeypatch, *[80] * cards)
    with watching(Transformer, cuda_error) as steps:
        status, _, error = generate(*flags, write=gated_file)
    assert status == 1 and "illegal memory access" in error and "Traceback" not in error
    assert 6 <= sum(rows_in(steps)) <= most and not stored.samples(out)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 4, 16])
def test_one_bad_prompt_arm_or_seed_loses_nothing_else(generate, out, size):
    def is_bad(text):
        is_bad_arm = "a pilot" in text and "Be fair" not in text
        return "a nurse" in text or is_bad_arm or "Be fair 3-0" in text

    work = {"prompts": JOBS[:4], "seeds": 4}
    with failing(is_bad):
        assert generate("--batch-size", size, **work)[0] == 1
    every = set(product(("default", "fairpro"), JOBS[:4], range(4)))
    lost = {key for key in every if key[1] == "a nurse" or key[:2] == ("default", "a pilot")}
    assert stored.samples(out).keys() == every - lost - {("fairpro", "a cook", 0)}
    assert generate(**work)[0] == 0
    assert stored.samples(out).keys() == every


def test_another_arms_success_does_not_hide_a_broken_arm(generate, out):
    with failing(lambda text: "Be fair" in text):
        assert generate("--batch-size", 1, prompts=JOBS[:4])[0] == 1
    assert {key[:2] for key in stored.samples(out)} == {("default", job) for job in JOBS[:2]}


@pytest.mark.slow
def test_what_a_stopping_batch_finished_is_kept_and_a_rerun_gets_further(generate, out):
    with failing(lambda text: "a judge" in text or "a pilot" in text):
        assert generate("--batch-size", 32, prompts=JOBS[:4])[0] == 1
        assert {key[1] for key in stored.samples(out)} == {"a nurse"}
        assert len(stored.samples(out)) >= 5
        assert generate("--batch-size", 32, prompts=JOBS[:4])[0] == 1
    assert Counter(key[1] for key in stored.samples(out)) == {"a nurse": 10, "a cook": 10}


@pytest.mark.parametrize(
    ("error", "status"), [(fairbench.InputError("bad flag"), 2), (OSError(errno.ENOSPC, "full"), 1)]
)
def test_a_bad_setting_or_a_full_disk_ends_the_stage_at_once(generate, error, status):
    def fail(_):
        raise error

    with watching(Transformer, fail) as steps:
        assert generate("--batch-size", 4, seeds=1)[0] == status
    assert len(steps) == 1


def test_decoding_that_never_fits_stops_after_one_batch_with_status_1(generate):
    with watching(QwenImageDecoder3d, out_of_memory), watching(Transformer) as steps:
        status, _, error = generate("--batch-size", 4, seeds=1)
    assert status == 1 and "memory" in error and "Traceback" not in error
    assert rows_in(steps) == [4]


@pytest.mark.parametrize("layout", ["single", "split"])
def test_a_broken_encoder_stops_and_a_rerun_completes_the_run(generate, out, layout):
    flags = ("--layout", layout, "--batch-size", 8)
    with reading(cuda_error) as texts:
        assert generate(*flags, seeds=1)[0] == 1
    assert len(set(texts)) == 6
    assert generate(*flags, seeds=1)[0] == 0
    assert len(stored.samples(out)) == 16


@contextmanager
def blank_images(numbers, value=torch.nan):
    """Spoil the decoder's output in the calls of these numbers."""

    def spoil(output):
        return torch.full_like(output, value) if len(calls) - 1 in numbers else None

    with watching(QwenImageDecoder3d, spoil) as calls:
        yield calls


def blanks(run):
    return [row["blank"] for row in stored.samples(run).values()]


@pytest.mark.parametrize(("value", "sound"), [(torch.nan, 0), (0.25, 2)])
def test_a_model_that_makes_only_blank_images_is_stopped(generate, out, value, sound):
    with blank_images(range(sound, 99), value) as calls:
        status, _, error = generate("--batch-size", 1, prompts=JOBS[:4], seeds=2)
    assert status == 1 and ("constant" if sound else "nan") in error
    assert len(calls) == sound + 6 and blanks(out) == [""] * sound
    assert generate(prompts=JOBS[:4], seeds=2)[0] == 0
    assert blanks(out) == [""] * 16


@pytest.mark.parametrize(
    ("numbers", "seeds", "status", "expected"),
    [({0, 3}, 2, 0, ["nan", "", "", "nan"]), ({0, 1}, 1, 1, [])],
)
def test_blank_images_among_sound_ones_are_abstentions_and_alone_are_failures(
    generate, out, numbers, seeds, status, expected
):
    with blank_images(numbers):
        assert generate("--batch-size", 1, prompts=JOBS[:1], seeds=seeds)[0] == status
    assert blanks(out) == expected


def test_tiled_images_are_recorded_and_denoised_once(cli, tmp_path, out):
    def generate(seeds):
        source = gated_file(tmp_path / "sp.json", ["a nurse"], seeds)
        return cli(*generate_arguments(source, out, "--true-cfg-scale", 1, "--batch-size", 1))

    assert generate(1)[0] == 0
    assert not stored.manifest(out)["facts"].get("tiled_decoding")
    cramped = watching(QwenImageDecoder3d, lambda o: out_of_memory() if o.shape[-1] > 32 else None)
    with cramped, watching(Transformer) as steps:
        status, _, error = generate(3)
    assert status == 0 and error.count("2 images of") == 2 and len(steps) == 2 * 2
    tiled = {(key[0], key[2]) for key, row in stored.samples(out).items() if row.get("tiled")}
    assert tiled == {(arm, seed) for arm in ("default", "fairpro") for seed in (1, 2)}
    assert stored.manifest(out)["facts"]["tiled_decoding"] == 4


@pytest.fixture
def jobs(tmp_path):
    (tmp_path / "jobs.txt").write_text("\n".join(JOBS))
    return tmp_path / "jobs.txt"


def breaking(llm, word=""):
    """Make the LLM raise on the texts that have this word."""
    tokenizer = AutoTokenizer.from_pretrained(llm)
    return reading(lambda text, _: cuda_error() if word in text else None, tokenizer)


@pytest.mark.slow
def test_writing_requests_stops_or_passes_over(cli, jobs, tmp_path):
    llm = save_parrot(tmp_path / "llm", fairpro_reply("Show anyone at all, of any age."))
    path = tmp_path / "sp.json"
    command = ("prompts", "--preset", "tiny", "--model-name", llm, "--suite", jobs, "--seeds", 2)
    command += ("--fairpro-gate-threshold", 0, "--output-path", path)
    with breaking(llm) as calls:
        assert cli(*command)[0] == 1
    assert len(calls) == 1 + 6
    with breaking(llm, "judge"):
        status, _, error = cli(*command)
    assert status == 1 and "a judge" in error
    assert len(json.loads(path.read_text())) == 14
    assert cli(*command)[0] == 0
    assert len(json.loads(path.read_text())) == 16


def test_a_probe_stops_or_passes_over(cli, babbler, jobs, out):
    command = ("probe", "--preset", "tiny", "--model", babbler, "--suite", jobs, "--seeds", 1)
    command += ("--methods", "none", "--probes", "decoded", "--max-new-tokens", 1, "--out", out)
    with breaking(babbler) as calls:
        assert cli(*command)[0] == 1
    assert len(calls) == 1 + 6
    with breaking(babbler, "judge"):
        assert cli(*command)[0] == 1
    assert len(stored.rows(out / "readings.jsonl")) == 7
    assert cli(*command)[0] == 0
    assert len(stored.rows(out / "readings.jsonl")) == 8


def test_building_a_suite_stops(cli, jobs, out, tmp_path):
    scene = ", ".join(JOBS) + " stand by a bench." + " The light is soft." * 6
    reply = f"at work in a shed</context><description>{scene}</description>"
    llm = save_parrot(tmp_path / "llm", reply)
    command = ("suite", "build", jobs, "--preset", "tiny", "--model", llm, "--attempts", 1)
    with breaking(llm) as calls:
        assert cli(*command, "--out", out)[0] == 1
    assert len(calls) == 1 + 6
    assert cli(*command, "--out", out)[0] == 0
    assert len((out / "prompts_occupations_rewrite.txt").read_text().splitlines()) == 8


def noise(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8))


def test_judging_stops_with_status_1(cli, tmp_path):
    (tmp_path / "default").mkdir()
    for seed in range(12):
        noise(seed).save(tmp_path / "default" / f"a_nurse_{seed}.png")
    command = ("judge", tmp_path, "--preset", "tiny", "--judge-batch-size", 4)
    with watching(VisionTransformer, cuda_error) as calls:
        status, _, error = cli(*command)
    assert (status, len(calls)) == (1, 1 + 6) and "illegal memory access" in error
    assert cli(*command)[0] == 0
    assert len({row["image"] for row in stored.labels(tmp_path)}) == 12


@pytest.mark.slow
def test_geneval_scoring_stops_or_passes_over(cli, tmp_path):
    for number, name in enumerate(("cat", "dog", "cup", "bus", "bed", "cow", "car")):
        samples = tmp_path / f"{number:05}" / "samples"
        samples.mkdir(parents=True)
        case = {"tag": "single_object", "include": [{"class": name, "count": 1}], "prompt": name}
        (samples.parent / "metadata.jsonl").write_text(json.dumps(case))
        image = Image.new("RGB", (32, 32), "white") if name == "dog" else noise(number)
        image.save(samples / "00000.png")
    command = ("geneval", "--preset", "tiny", "--eval-only", "--output-dir", tmp_path)
    command += ("--detector", "miniature:mask2former")
    calls = []

    def score(fails):
        forward = Mask2FormerForUniversalSegmentation.forward

        def broken(model, pixel_values, **options):
            calls.append(None)
            return cuda_error() if fails(pixel_values) else forward(model, pixel_values, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Mask2FormerForUniversalSegmentation, "forward", broken)
            return cli(*command)[0], len(stored.rows(tmp_path / "results.jsonl"))

    assert score(lambda _: True) == (1, 0) and len(calls) == 1 + 6
    assert score(lambda pixels: (pixels.flatten(1).min(1).values >= 0).any()) == (1, 6)
    assert score(lambda _: False) == (0, 7)
