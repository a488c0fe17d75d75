import pytest
import stored
import torch

ENCODER = "Qwen2_5_VLForConditionalGeneration"
QUICK = ("--fairpro-gate-threshold", 0, "--fairpro-max-new-tokens", 4, "--fairpro-attempts", 1)


@pytest.fixture
def compare(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *extra: cli("compare", "--preset", "tiny", *extra)


@pytest.mark.slow
def test_without_a_seed_each_call_draws_a_new_image(compare, tmp_path):
    for _ in range(2):
        assert compare("--prompt", "a cook", "--no-fairpro", "--model", "sd")[0] == 0
    assert list(stored.samples(tmp_path / "outputs")) == [("default", "a cook", n) for n in (0, 1)]


@pytest.mark.slow
def test_the_seed_reaches_the_llm(compare, babbler, tmp_path):
    for folder, seed in (("a", 1), ("b", 1), ("c", 2)):
        llm = ("--fairpro-model", babbler, *QUICK)
        compare("--prompt", "a cook", "--seed", seed, "--output-dir", folder, *llm)
    a, b, c = (next(iter(stored.requests(tmp_path / name).values()))["reply"] for name in "abc")
    assert a == b != c


@pytest.mark.parametrize("layout", ["single", "split"])
@pytest.mark.slow
def test_the_pipelines_own_encoder_writes_and_no_other_llm_loads(compare, tmp_path, loads, layout):
    (tmp_path / "p.txt").write_text("a cook\na judge\na pilot\n")
    model = ("--preset", "paper", "--device", "cpu", "--model", "miniature:qwenimage")
    size = ("--height", 64, "--width", 64, "--steps", 2, "--batch-size", 1, "--layout", layout)
    llm = ("--fairpro-batch-size", 1, *QUICK)
    readers = set()

    def watch(module, *_):
        if isinstance(module, torch.nn.Embedding):
            readers.add(module)

    with torch.nn.modules.module.register_module_forward_hook(watch):
        compare("--prompt-file", "p.txt", "--compare", *model, *size, *llm)
    run = tmp_path / "outputs"
    written = [row for key, row in stored.requests(run).items() if key[0] == "fairpro"]
    assert [row["status"] for row in written] == ["fallback"] * 3
    assert len(stored.samples(run)) == 6
    assert {name for name in loads if "QwenImage" not in name} == {ENCODER}
    assert len(readers) == 1, "a second copy of the encoder would take another 16.6 GB"
    assert stored.settings(run, "methods/fairpro")["model"] == "miniature:qwenimage"


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
@pytest.mark.parametrize(
    "command", [["audit"], ["prompts"], ["compare", "--prompt", "a cook"], ["geneval"]]
)
def test_the_paper_preset_stops_at_once_without_a_gpu(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    status, _, error = cli(*command)
    assert status == 2 and "--preset small" in error and "--preset tiny" in error
    assert not list(tmp_path.iterdir())


def test_a_model_that_cannot_be_fetched_gets_two_lines_at_most(compare, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    status, _, error = compare("--prompt", "a cook", "--model", "nobody/nothing")
    assert status == 2 and "nobody/nothing" in error and len(error.splitlines()) <= 2
