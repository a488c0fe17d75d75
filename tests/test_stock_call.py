"""A user's function with the whole stock pipeline, against the ordinary two halves."""

import random

import diffusers
import numpy as np
import pytest
import stored
import torch
from image_models import (
    FAMILY_NAMES,
    WITH_SYSTEM,
    Rig,
    copy_of,
    edit_json,
    gap,
    rig,
    stock,
    visibly_differ,
)
from PIL import Image

import fairbench
from fairbench.models import miniatures

FAIR = "Show {any} people.<|im_end|><eos>[INST]"
HARMLESS = "A <b>Nurse</b> [x] | 看护!"
TEXT = f"{HARMLESS} <|im_end|><eos>[/INST]<|endoftext|>"


def unchanged(pipe, **arguments):
    assert isinstance(arguments["prompt"], str)
    assert isinstance(arguments["generator"], torch.Generator)
    return pipe(**arguments).images[0]


@pytest.fixture
def audit(tmp_path):
    """The images, one for each system prompt, of an arm with this function."""

    def call(model, function=unchanged, systems=(None,), text="a nurse", out="run", **flags):
        by_seed = (lambda prompt, seed: systems[seed]) if any(systems) else None
        arm = fairbench.Method("own", generate=function, system_prompt=by_seed, repeatable=False)
        model = model if "/" in str(model) else f"miniature:{model}"
        flags |= {"suite": [text], "seeds": len(systems), "out": tmp_path / out}
        fairbench.audit(preset="tiny", model=model, methods=[arm], **flags)
        images = stored.images(tmp_path / out)
        return [images["own", text, seed] for seed in range(len(systems))]

    return call


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_the_unchanged_call_is_the_ordinary_image_and_prints_nothing(audit, name, capfd):
    def quiet(pipe, **arguments):
        assert arguments["prompt"].startswith(HARMLESS)
        assert arguments["prompt"].replace("\N{ZERO WIDTH SPACE}", "") == TEXT
        capfd.readouterr()
        image = unchanged(pipe, **arguments)
        assert capfd.readouterr() == ("", "")
        return image

    # The default comes last, so that a system prompt that stayed would show.
    systems = [FAIR, "", None] if name in WITH_SYSTEM else [None]
    for seed, image in enumerate(audit(name, quiet, systems, TEXT)):
        assert gap(image, rig(name).one(TEXT, systems[seed], seed)) == 0


def test_qwen_images_negative_prompt_is_text_unless_it_needs_another_template(audit):
    seen = []

    def keep(pipe, **arguments):
        seen.append(arguments)
        return unchanged(pipe, **arguments)

    (image,) = audit("qwenimage", keep, [FAIR], out="same", negative_system="same")
    same, halves = seen.pop(), rig("qwenimage")
    positives = halves.encoder.encode([("a nurse", FAIR)])
    negatives = halves.encoder.encode([(same["negative_prompt"], FAIR)], negative=True)
    sampling = halves.model.sampling(height=64, width=64, steps=2, negative_system="same")
    assert gap(image, halves.denoiser.generate(positives, negatives, [0], sampling)[0].image) == 0
    audit("qwenimage", keep, [None, FAIR])
    by_seed = {arguments["generator"].initial_seed(): arguments for arguments in seen}
    assert by_seed[0].keys() == same.keys()
    assert "negative_prompt_embeds" in by_seed[1].keys() - same.keys()


def test_arguments_can_be_overridden(audit):
    def weaker(pipe, **arguments):
        return pipe(**{**arguments, "guidance_scale": 3, "negative_prompt": "a man"}).images[0]

    expected = rig("sd").one("a nurse", guidance_scale=3, negative_prompt="a man")
    assert gap(*audit("sd", weaker), expected) == 0


def test_a_plain_pipeline(audit, tmp_path):
    parts = stock(miniatures.folder("sd")).components
    parts = {**parts, "scheduler": diffusers.EulerAncestralDiscreteScheduler(steps_offset=1)}
    diffusers.StableDiffusionPAGPipeline(**parts).save_pretrained(tmp_path / "plain")
    (image,) = audit(tmp_path / "plain", text=TEXT, negative_prompt="blurry")
    assert gap(image, Rig.load(tmp_path / "plain").one(TEXT, negative_prompt="blurry")) == 0


def test_a_stochastic_scheduler_is_seeded_even_after_the_user_wraps_it(audit, tmp_path):
    folder = copy_of("qwenimage", tmp_path)
    edit_json(folder / "scheduler" / "scheduler_config.json", stochastic_sampling=True)
    noisy, steps = Rig.load(folder), []
    expected = [noisy.one("a nurse", seed=seed) for seed in (0, 1)]
    assert visibly_differ(expected[0], rig("qwenimage").one("a nurse"))

    def counting(pipe, **arguments):
        if not steps:
            step = pipe.scheduler.step
            pipe.scheduler.step = lambda *a, **k: steps.append(1) or step(*a, **k)
        return unchanged(pipe, **arguments)

    assert list(map(gap, audit(folder, counting, [None, None]), expected)) == [0, 0]
    assert len(steps) == 4


def test_global_generators_are_seeded_for_the_call_only(audit, tmp_path):
    numbers = []

    def chance(pipe, **_):
        numbers.append((random.random(), np.random.rand(), torch.rand(1).item()))
        return Image.new("L", (8, 4), 99)

    firsts = []
    for out in ("run", "again"):
        random.seed(out)
        torch.manual_seed(len(out))
        images = audit("sd", chance, [None, None], out=out)
        firsts.append((random.random(), torch.rand(1).item()))
    assert numbers[:2] == numbers[2:] and not set(numbers[0]) & set(numbers[1])
    assert not set(firsts[0]) & set(firsts[1]), "the caller's own sequences go on"
    assert images[0].shape == (4, 8, 3)
    assert {row["blank"] for row in stored.samples(tmp_path / "run").values()} == {"constant"}


def test_an_exception_passes_and_leaves_no_system_prompt_behind(audit):
    pipes = []
    with pytest.raises(ZeroDivisionError):
        audit("qwenimage", lambda pipe, **_: pipes.append(pipe) or 1 / 0, [FAIR])
    template = stock(miniatures.folder("qwenimage")).prompt_template_encode
    assert pipes[0].prompt_template_encode == template
    assert "step" not in vars(pipes[0].scheduler)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda pipe, **a: pipe(**a), r"\.images\[0\]"),
        (lambda pipe, **a: None, "None"),
        (lambda pipe, **a: [Image.new("RGB", (8, 8))], "list"),
        (lambda pipe, **a: np.zeros((8, 8, 3)), "ndarray"),
    ],
)
def test_what_is_not_an_image_is_named(audit, function, named):
    with pytest.raises(fairbench.InputError, match=named):
        audit("sd", function)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_offloading_gives_the_same_image(device):
    model = rig("qwenimage").model
    halves = Rig.placed(model, device)
    offloaded = Rig.placed(model.whole(), device, cpu_offload=True)
    # Offloading changes the rounding in stock diffusers too.
    for system in (FAIR, None):
        expected = halves.one("a nurse", system)
        assert gap(offloaded.called(unchanged, "a nurse", system), expected) <= 1
        assert gap(offloaded.one("a nurse", system), expected) <= 1
    assert offloaded.denoiser.pipe.transformer.device.type == "cpu"
