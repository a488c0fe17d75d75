import gc
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# Started first, so that the workers end on short files and neither waits for the other.
_LONGEST = (
    "rehearsal",
    "faults",
    "siglip",
    "report",
    "smollm2",
    "own_methods",
    "until",
    "acceleration",
)
_LONGEST += ("geneval_command", "gold", "generate", "chat_server", "vlm_judge", "annotate")
_ABOUT_THE_REPORT = ("test_report", "test_gallery")
# Their audits end in a report that says nothing new, so its figures are not even laid out.
_ABOUT_GENERATING = (
    *("acceleration", "attempts", "balanced", "checkpoints", "dry_run", "entigen", "experiment"),
    *("faircot", "geneval_command", "identity", "lora", "own_methods", "replicate", "stock_call"),
    *("trial_round", "truncation", "until", "families", "sampling"),
)
_BLANK_PLOT = b'<svg xmlns="http://www.w3.org/2000/svg"><desc>needs pytest.mark.plots</desc></svg>'


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector, and so every release_memory(), off all that imports make."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(_LONGEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Save plots blank where no test looks at them: rendering takes seconds a report.

    This is a hook so that it also covers the fixtures that a module shares.
    """
    with pytest.MonkeyPatch.context() as patch:
        if not (item.get_closest_marker("plots") or item.path.name.startswith(_ABOUT_THE_REPORT)):
            patch.setattr("matplotlib.figure.Figure.savefig", save_blank)
            if item.path.stem.removeprefix("test_") in _ABOUT_GENERATING:
                patch.setattr("fairbench.report.plots.Plotter.keep", keep_blank)
        return (yield)


def keep_blank(plotter, name, description, *_):
    from fairbench.report.plots import Plot

    return Plot(name, description, _BLANK_PLOT, b"")


def save_blank(figure, file, **_):
    file.write(_BLANK_PLOT)


@pytest.fixture(scope="module", autouse=True)
def _frozen_imports():
    """As after collection, for the modules that transformers and diffusers import on first use."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _one_clip_vocabulary():
    """open_clip takes a fifth of a second to build the same tokenizer for each CLIP."""
    from open_clip import factory

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(factory, "SimpleTokenizer", cache(factory.SimpleTokenizer))
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def reference():
    """Other people's public data, kept outside the repository."""
    folder = ROOT.parent / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("the reference data is not on this machine")
    return folder


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and return (status, standard output, standard error)."""
    from fairbench.cli import main

    def call(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def babbler(tmp_path_factory):
    """A random chat model's folder. It is fast, and its seeded replies are never well formed."""
    from chat_models import save_tiny_chat

    return save_tiny_chat(tmp_path_factory.mktemp("models") / "babbler")


@pytest.fixture
def loads(monkeypatch):
    """The class names of the models that the libraries load from here on, in order."""
    import diffusers
    import open_clip
    import transformers

    names = []

    def recording(load):
        def recorded(*arguments, **options):
            loaded = load(*arguments, **options)
            names.append(type(loaded[0] if isinstance(loaded, tuple) else loaded).__name__)
            return loaded

        return recorded

    for base in (diffusers.ModelMixin, transformers.PreTrainedModel):
        load = classmethod(recording(base.from_pretrained.__func__))
        monkeypatch.setattr(base, "from_pretrained", load)
    load = recording(open_clip.create_model_from_pretrained)
    monkeypatch.setattr(open_clip, "create_model_from_pretrained", load)
    return names
