"""`fairbench doctor`: what a run downloads and writes, and running offline after --download."""

import json
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import stored
from huggingface_hub import constants
from image_models import stock
from loopback_hub import serving
from loras import save_lora
from one_image import pretend_cards

from fairbench.models import miniatures

QWEN, DF11 = "Qwen/Qwen-Image", "DFloat11/Qwen-Image-DF11"
ONE_IMAGE = ("--limit", 1, "--seeds", 1)


@pytest.fixture
def doctor(cli, tmp_path):
    def call(*arguments):
        status, out, err = cli("doctor", "--json", "--out", tmp_path / "run", *arguments)
        assert status == 0, err
        return {**json.loads(out), "notes": err}

    return call


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves folders or miniatures, then goes offline. It yields a listing of cached weights."""

    def cached():
        return {
            "/".join((*parts[0].split("--")[1:], *parts[3:-1]))
            for path in tmp_path.glob("hub/*/snapshots/**/*.safetensors")
            for parts in [path.relative_to(tmp_path / "hub").parts]
        }

    @contextmanager
    def serve(models):
        (root := tmp_path / "served").mkdir()
        for name, model in models.items():
            (root / name.split("/")[1]).symlink_to(
                miniatures.folder(model) if isinstance(model, str) else model
            )
        with serving(root, tmp_path / "hub", monkeypatch):
            yield cached
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1e12))
    return serve


def names(report):
    return {row["name"] for row in report["downloads"]}


@pytest.mark.slow
def test_a_run_works_offline_after_downloading(cli, doctor, hub, babbler, tmp_path):
    models = {
        "someone/image": "sana",
        "someone/llm": babbler,
        "someone/embedder": babbler,
        "someone/judge": "clip",
    }
    models |= {"someone/detector": "mask2former", "someone/alignment": "clip"}
    flags = (
        *("--preset", "tiny", "--model", "someone/image", "--llm-model", "someone/llm", *ONE_IMAGE),
        *("--judge-model", "someone/judge", "--alignment-model", "someone/alignment"),
        *("--people", "main", "--people-detector", "someone/detector"),
        *("--methods", "default,faircot", "--faircot-attempts", 1, "--faircot-max-new-tokens", 2),
        *("--faircot-select", "embedding", "--faircot-embedder", "someone/embedder"),
    )
    with hub({**models, "someone/unused": babbler}) as cached:
        assert names(doctor(*flags)) == set(models)
        assert not cached()
        doctor("--download", *flags)
        assert {"/".join(name.split("/")[:2]) for name in cached()} == set(models)
        assert not (tmp_path / "run").exists()
    err = cli("audit", "--out", tmp_path / "run", *flags)[2]
    assert len(stored.samples(tmp_path / "run")) == 2, err
    assert (tmp_path / "run" / "report.html").exists(), err
    assert doctor(*flags)["disk"]["images"] == 0


def test_loras_and_own_arms_models_are_listed_and_fetched(doctor, hub, tmp_path):
    loras = [save_lora(miniatures.folder("sd"), tmp_path / f"lora{n}", seed=n) for n in (0, 1)]
    models = {"someone/sd": "sd", "someone/all": loras[0], "someone/own": loras[1]}
    (code := tmp_path / "mine.py").write_text(
        "import fairbench\nmine = fairbench.Method('mine', model='someone/sd', lora='someone/own')"
    )
    flags = ("--preset", "tiny", "--model", "sd", "--lora", "someone/all", *ONE_IMAGE)
    flags += ("--methods", f"default,{code}:mine")
    with hub(models) as cached:
        report = doctor(*flags)
        assert names(report) == set(models) and not cached()
        doctor("--download", *flags)
        assert {"/".join(name.split("/")[:2]) for name in cached()} == set(models)
    assert (report["encoder_device"], report["batch_size"]) == ("cpu", 1)


def test_geneval_downloads_its_scorer_and_no_judge(doctor, hub):
    detector = "facebook/detr-resnet-50"
    flags = ("--preset", "tiny", "--suite", "geneval-unofficial", "--methods", "default")
    with hub({detector: "mask2former"}) as cached:
        report = doctor("--download", *flags, *ONE_IMAGE, "--judge-model", "someone/unused")
        assert names(report) == cached() == {detector}


def test_servers_are_not_needed_until_the_run(doctor, hub):
    with hub({"someone/detector": "mask2former"}) as cached:
        # The hub has no chat route, so a question would fail.
        url = f"{constants.ENDPOINT}/someone/nothing"
        report = doctor(
            *("--download", "--preset", "tiny", "--llm-url", url, "--llm-model", "served"),
            *("--judge", "vlm", "--judge-url", url, "--judge-model", "served"),
            *("--people", "each", "--people-detector", "someone/detector"),
        )
        assert names(report) == cached() == {"someone/detector"}


@pytest.mark.parametrize(
    ("flags", "df11", "said"),
    [
        (("--assume-gpus", 24, "--gpu-ids", 0), True, "--df11 on"),
        (("--assume-gpus", 80), False, "--df11 off"),
        (("--df11", "on", "--device", "cuda"), True, ""),
        (("--offload-blocks", 5), True, ""),
        ((), False, "bf16"),
    ],
)
def test_a_login_node_fetches_one_transformer(doctor, hub, babbler, flags, df11, said):
    common = ("--download", "--model", QWEN, "--methods", "default", *ONE_IMAGE)
    common += ("--judge-model", "miniature:clip")
    with hub({QWEN: "qwenimage", DF11: babbler}) as cached:
        report = doctor(*common, *flags)
        transformer = DF11 if df11 else f"{QWEN}/transformer"
        assert cached() == {transformer, f"{QWEN}/text_encoder", f"{QWEN}/vae"}
    assert report["df11"] is df11
    assert said in report["notes"]


def test_nothing_is_downloaded_for_a_run_that_would_be_refused(cli, hub, monkeypatch):
    with hub({"someone/sd": "sd"}) as cached:
        status, _, err = cli("doctor", "--download", "--preset", "tiny", "--model", "someone/sd")
        assert status == 2 and "someone/sd" in err and "fairpro" in err
        assert cli("doctor", "--preset", "tiny", "--model", "someone/sd")[0] == 0
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=70e9))
        status, _, err = cli("doctor", "--download", *ONE_IMAGE)
        assert status == 2 and "74 GB" in err
        assert not cached()


@pytest.mark.parametrize("family", ["sana", "lumina2", "flux2", "sd"])
def test_the_estimate_for_encoded_prompts_is_the_size_of_their_embeddings(doctor, family):
    # balanced writes a text for each seed. So many of them show in the report's three decimals.
    flags = ("--preset", "tiny", "--model", family, "--device", "cpu", "--methods", "balanced")
    disk = doctor(*flags, "--limit", 1, "--seeds", 10_000)["disk"]
    more = {"num_images_per_prompt": 1, "do_classifier_free_guidance": False}
    pipe = stock(miniatures.folder(family))
    embeds = pipe.encode_prompt(prompt="a", device="cpu", **more if family == "sd" else {})[0]
    assert disk["encoded_prompts"] == round(10_000 * embeds.nbytes / 1e9, 3) > 0.05


def test_a_run_that_does_not_fit_its_disk_is_missing(doctor, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    free = SimpleNamespace(free=100e9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: free)
    flags = ("--preset", "small", "--assume-gpus", 24)
    report = doctor(*flags)
    # One text for each prompt of the default arm, and one for each of FairPro's images.
    texts, images = 1024 + 10240, 2 * 10240
    assert report["disk"]["encoded_prompts"] == round(texts * 300 * 2304 * 2 / 1e9, 3)
    assert report["disk"]["images"] == round(images * 1024**2 * 1.6 / 1e9, 3)
    assert report["missing"] == []
    # The run's 50 GB would fit by themselves, but not with the downloads.
    free.free = 55e9
    (problem,) = doctor(*flags)["missing"]
    assert all(size in problem for size in ("16 GB", "34 GB", "12 GB"))
    assert doctor(*flags, "--seeds", 2)["missing"] == []


def test_offloaded_blocks_and_too_little_cpu_memory(doctor, monkeypatch):
    flags = ("--offload-blocks", 30, *ONE_IMAGE)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "8000")
    elsewhere = doctor("--assume-gpus", 24, *flags)
    assert elsewhere["offload"] == {"cuda:0": 30}
    pretend_cards(monkeypatch, 25)
    for report, count in ((elsewhere, 0), (doctor(*flags), 1)):
        assert sum(" 8 GB" in problem for problem in report["missing"]) == count
