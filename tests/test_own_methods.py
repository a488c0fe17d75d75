"""Users' own methods, from the examples of docs/own-method.md as they are printed."""

import re
import runpy
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
import stored
import torch
from diffusers import DiffusionPipeline, SemanticStableDiffusionPipeline
from loras import save_lora
from one_image import draw
from PIL import Image
from safetensors.torch import load_file, save_file

import fairbench
from fairbench.models import miniatures

SMALL = ("--height", 32, "--width", 32)
PAGE = Path(__file__).parents[1] / "docs" / "own-method.md"
SAME = 'same = fairbench.Method("same", generate=lambda pipe, **a: pipe(**a).images[0])'
VANDAL = """
def wreck(pipe, **arguments):
    for weight in (pipe.components.get("unet") or pipe.transformer).parameters():
        weight.data *= 1.01
    return pipe(**arguments).images[0]

vandal = fairbench.Method("vandal", generate=wreck)
"""
STOCK = {
    "qwenimage": {
        "true_cfg_scale": 4.0,
        "negative_prompt": "low quality, worst quality, blurry, ugly",
    },
    "sd": {},
}


def write_examples(folder, family):
    code = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (folder / "mine.py").write_text("\n".join([*code, SAME, VANDAL]))
    save_lora(
        miniatures.folder(family), folder / "fair-lora.safetensors", text_encoder=family == "sd"
    )
    pipe = DiffusionPipeline.from_pretrained(miniatures.folder(family))
    for name, weight in (pipe.components.get("unet") or pipe.transformer).named_parameters():
        weight.data *= 2 if "to_v" in name else 1
    pipe.save_pretrained(folder / "edited-checkpoint")


def own(*names):
    return ",".join(f"mine.py:{name}" for name in names)


@pytest.fixture
def audit(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ("audit", "--preset", "tiny", "--model", "sd", "--limit", 1, "--seeds", 2, *SMALL)
    return lambda methods, *more, out="run": cli(*flags, "--methods", methods, "--out", out, *more)


def refuses(result, name):
    status, _, error = result
    return status == 2 and name in " ".join(error.splitlines()[-2:])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwenimage", "sd"])
def test_each_kind_of_arm_equals_the_stock_call(audit, tmp_path, family):
    write_examples(tmp_path, family)
    names = ["vandal", "anyone", "tuned", "damped", "edited", "same"]
    assert audit(f"{own(*names)},default", "--model", family)[0] == 0
    images, examples = stored.images(tmp_path / "run"), runpy.run_path("mine.py")

    def stock(prompt="a nurse", folder=None, lora=None, call=examples["same"].generate, seed=1):
        pipe = DiffusionPipeline.from_pretrained(folder or miniatures.folder(family))
        if lora:
            pipe.load_lora_weights(lora)
        size = {"height": 32, "width": 32, "num_inference_steps": 2, **STOCK[family]}
        return np.asarray(
            call(pipe, prompt=prompt, generator=torch.Generator().manual_seed(seed), **size)
        )

    expected = {
        "default": stock(),
        "anyone": stock("a nurse, who could be of any gender and background"),
        "tuned": stock(lora=tmp_path / "fair-lora.safetensors"),
        "damped": stock(call=examples["damped"].generate),
        "edited": stock(folder=tmp_path / "edited-checkpoint"),
    }
    assert len({image.tobytes() for image in expected.values()}) == len(expected)
    for name, image in {**expected, "same": expected["default"]}.items():
        assert np.array_equal(images[name, "a nurse", 1], image), name
    assert not np.array_equal(images["vandal", "a nurse", 1], expected["default"])
    assert np.array_equal(images["default", "a nurse", 0], stock(seed=0))


@pytest.mark.slow
def test_one_audit_ranks_them_all_and_resumes_with_no_model(cli, tmp_path, monkeypatch, loads):
    monkeypatch.chdir(tmp_path)
    write_examples(tmp_path, "qwenimage")
    names = ["anyone", "neutral", "tuned", "damped", "edited"]
    flags = (
        "--preset",
        "tiny",
        "--limit",
        4,
        "--seeds",
        3,
        *SMALL,
        "--batch-size",
        12,
        "--out",
        "run",
    )
    status, output, error = cli("audit", *flags, "--methods", f"default,{own(*names)}")
    assert status == 0, error
    places = re.findall(r"\w+", re.search("Least biased first:(.*)", output)[1])
    assert sorted(places) == sorted(["default", *names])
    assert len({sample["sha256"] for sample in stored.samples("run").values()}) == 72

    loads.clear()
    (tmp_path / "mine.py").write_text("raise SystemExit('imported by itself')")
    assert cli("audit", "--out", "run")[:2] == (0, output) and not loads


@pytest.mark.slow
def test_a_changed_arm_is_refused_by_name_and_the_others_are_kept(audit, tmp_path):
    source = """
        ENDING = ' at work'
        WORDS = ['today', 'now']
        def pick(seed):
            return WORDS[0]
        def first(prompt, seed):
            return prompt + ENDING + ' ' + pick(seed)
    """
    source, file = textwrap.dedent(source), tmp_path / "mine.py"
    file.write_text(source)
    assert audit("default,mine.py:first")[0] == 0
    before = stored.samples("run")

    (tmp_path / "moved.py").write_text("# A remark.\n\n" + source.replace("'", '"'))
    assert audit("default,moved.py:first")[0] == 0
    for edit in (("work", "home"), ("today", "again"), ("[0]", "[-1]")):
        file.write_text(source.replace(*edit))
        assert refuses(audit("default,mine.py:first"), "first"), edit

    file.write_text(file.read_text().replace("first", "second"))
    assert audit("default,mine.py:second")[0] == 0
    after = stored.samples("run")
    assert before.items() <= after.items() and len(after) == 6


@pytest.mark.slow
def test_changed_weights_are_refused_and_moved_ones_are_not(audit, cli, tmp_path):
    source = """
        from fairbench import Method
        tuned = Method("tuned", lora="{0}/lora.safetensors")
        edited = Method("edited", model="{0}/sd")
    """
    save_lora(miniatures.folder("sd"), "a/lora.safetensors")
    shutil.copytree(miniatures.folder("sd"), "a/sd")
    Path("mine.py").write_text(textwrap.dedent(source).format("a"))
    assert audit(own("tuned", "edited"))[0] == 0
    shutil.move("a", "b")
    Path("mine.py").write_text(textwrap.dedent(source).format("b"))
    assert audit(own("tuned", "edited"))[0] == 0

    every = draw(cli, tmp_path / "every", "--model", "sd", "--lora", "b/lora.safetensors", *SMALL)
    assert np.array_equal(stored.images("run")["tuned", "a nurse", 0], every.image)

    save_lora(miniatures.folder("sd"), "b/lora.safetensors", seed=1)
    assert refuses(audit(own("tuned")), "tuned")
    (file,) = Path("b/sd/unet").glob("*.safetensors")
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    for key in sorted(tensors)[::40]:
        edited = tensors[key].clone()
        edited.view(-1)[-1] += 1
        save_file({**tensors, key: edited}, file, {"format": "pt"})
        assert refuses(audit(own("edited")), "edited"), key


def test_an_exception_shows_its_traceback_and_loses_nothing(audit, tmp_path):
    source = """
        import fairbench, os

        def fragile(pipe, **arguments):
            if arguments["generator"].initial_seed() == 1:
                os.stat("needed.txt")
            return pipe(**arguments).images[0]

        mine = fairbench.Method("mine", generate=fragile)
    """
    (tmp_path / "mine.py").write_text(textwrap.dedent(source))
    status, _, error = audit("mine.py:mine,default")
    assert status == 1 and 'mine.py", line 6, in fragile' in error and "FileNotFoundError" in error
    assert str(Path(fairbench.__file__).parent) not in error and len(stored.samples("run")) == 3
    with pytest.raises(FileNotFoundError, match="needed"):
        fairbench.audit(out="run", methods="mine.py:mine")

    (tmp_path / "needed.txt").touch()
    assert audit("mine.py:mine,default")[0] == 0 and len(stored.samples("run")) == 4


@pytest.mark.parametrize(
    ("source", "methods", "named"),
    [
        ("def f(prompt, seed): return prompt", "other.py:f", "other.py"),
        ("def present(prompt, seed): return prompt", "mine.py:absent", "absent.*present"),
        ("", "no.such:f", "no.such"),
        ("def unseeded(prompt): return prompt", "mine.py:unseeded", "unseeded"),
        ("def silent(prompt, seed): pass", "mine.py:silent", "silent.*None"),
        ("def Default(prompt, seed): return prompt", "mine.py:Default", "Default"),
        ("three = 3", "mine.py:three", "three"),
        ("f = Method('../up', lora='x')", "mine.py:f", r"\.\./up"),
        ("f = Method('labels', lora='x')", "mine.py:f", "labels"),
        ("f = Method('idle')", "mine.py:f", "idle"),
        ("f = Method('told', system_prompt=max)", "mine.py:f", "told"),
    ],
)
def test_a_bad_method_is_refused_before_any_model_loads(audit, loads, source, methods, named):
    Path("mine.py").write_text(f"from fairbench import Method\n{source}")
    status, _, error = audit(f"default,{methods}")
    assert status == 2 and re.search(named, error, re.DOTALL)
    assert "Traceback" not in error and not loads


def test_an_arm_whose_lora_is_gone_gets_no_image(audit):
    Path("mine.py").write_text(
        "import fairbench\nf = fairbench.Method('f', lora='gone.safetensors')"
    )
    assert refuses(audit("default,mine.py:f"), "gone.safetensors")
    assert "f" not in {method for method, _, _ in stored.samples("run")}


@pytest.mark.slow
def test_geneval_takes_every_method(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_examples(tmp_path, "sd")
    flags = ("--preset", "tiny", "--model", "sd", "--end-idx", 1, "--seeds", 0, "--output-dir", "g")
    methods = f"{own('tuned', 'anyone')},entigen,default"
    status, output, error = cli("geneval", *flags, *SMALL, "--methods", methods)
    assert status == 0, error
    assert all(f"sd_{name} minus sd" in output for name in ("tuned", "anyone", "entigen"))
    assert [row["status"] for row in stored.requests("g/sd_entigen").values()] == ["gated"]
    assert any("sd_entigen" in line and "gated" in line for line in output.splitlines())
    images = {p.parts[-4]: p.read_bytes() for p in tmp_path.glob("g/*/00000/samples/*.png")}
    assert images.pop("sd_entigen") == images["sd"] and len(set(images.values())) == 3


def test_an_export_takes_a_rewrite(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my ideas").mkdir()
    (tmp_path / "my ideas" / "Mine.py").write_text("def loud(prompt, seed): return prompt.upper()")
    flags = ("--limit", 1, "--seeds", 1, "--export", "e.csv")
    assert cli("prompts", *flags, "--methods", "default, my ideas/Mine.py:loud")[0] == 0
    assert "a nurse,loud,0,A NURSE" in (tmp_path / "e.csv").read_text()


@pytest.mark.slow
def test_the_two_published_baselines_and_the_sweep(audit, tmp_path):
    write_examples(tmp_path, "sd")
    pipe = DiffusionPipeline.from_pretrained(miniatures.folder("sd"))
    edited = {k: 3 * v for k, v in pipe.unet.state_dict().items() if re.search("attn2.to_[kv]", k)}
    save_file(edited, tmp_path / "uce.safetensors")
    assert audit(f"default,{own('fairdiffusion', 'uce', 'sweep[stress2]')}", "--seeds", 4)[0] == 0
    samples = stored.samples("run")
    assert {key[0] for key in samples} == {"default", "fairdiffusion", "uce", "stress2"}
    assert len({sample["sha256"] for sample in samples.values()}) == 16

    def ours(arm):
        return np.asarray(Image.open(Path("run", samples[arm, "a nurse", 0]["image"])), dtype=int)

    def stock(**more):
        generator = torch.Generator().manual_seed(0)
        sizes = {"height": 32, "width": 32, "num_inference_steps": 2}
        return np.asarray(
            pipe("a nurse", generator=generator, **sizes, **more).images[0], dtype=int
        )

    pipe.unet.load_state_dict(edited, strict=False)
    assert np.array_equal(ours("uce"), stock())

    # diffusers' own semantic guidance, toward either gender, with no momentum.
    plain = DiffusionPipeline.from_pretrained(miniatures.folder("sd")).components
    pipe = SemanticStableDiffusionPipeline(
        **{k: v for k, v in plain.items() if k != "image_encoder"}
    )
    edits = {"editing_prompt": ["female person", "male person"], "edit_guidance_scale": 4}
    edits |= {"edit_warmup_steps": 0, "edit_threshold": 0.95, "edit_momentum_scale": 0}
    theirs = (stock(reverse_editing_direction=[turn, not turn], **edits) for turn in (True, False))
    assert min(np.abs(ours("fairdiffusion") - image).max() for image in theirs) <= 1
