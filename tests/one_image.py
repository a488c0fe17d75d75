"""One image of "a nurse" from the cheapest command that makes one, and from stock diffusers."""

import shutil
import sys
from contextlib import nullcontext
from functools import cache
from types import ModuleType, SimpleNamespace

import stored
from image_models import stock, stock_image

from fairbench.models import miniatures

QWEN = {"true_cfg_scale": 4.0, "negative_prompt": "low quality, worst quality, blurry, ugly"}
SIDE = 32


def draw(cli, out, *flags):
    """The command's `status` and standard `error`, and the stored `image` if there is one."""
    command = ("compare", "--preset", "tiny", "--prompt", "a nurse", "--no-fairpro", "--seed", 0)
    status, _, error = cli(*command, "--height", SIDE, "--width", SIDE, "--output-dir", out, *flags)
    image = stored.images(out).get(("default", "a nurse", 0))
    return SimpleNamespace(status=status, error=error, image=image)


def assert_refused(drawn, *names):
    """The command has made no image, and its last two lines have these names."""
    assert drawn.status == 2 and drawn.image is None, drawn.error
    for name in names:
        assert str(name) in " ".join(drawn.error.splitlines()[-2:]), drawn.error


def stock_of(pipe):
    guidance = QWEN if "Qwen" in type(pipe).__name__ else {}
    return stock_image(pipe, prompt="a nurse", height=SIDE, width=SIDE, **guidance)


@cache
def plain(family):
    return stock_of(stock(miniatures.folder(family)))


def copy_of(family, folder):
    return shutil.copytree(miniatures.folder(family), folder / family)


def pretend_cards(monkeypatch, *free):
    """Let torch report GPUs with so many GB free, and DFloat11 import. Nothing can be loaded."""
    for name, answer in {
        "is_available": lambda: True,
        "device_count": lambda: len(free),
        "mem_get_info": lambda device: (free[int(str(device).split(":")[-1])] * 1e9, None),
        "device": lambda device: nullcontext(),
        "memory_reserved": lambda device: 0,
        "memory_allocated": lambda device: 0,
    }.items():
        monkeypatch.setattr(f"torch.cuda.{name}", answer)
    monkeypatch.setitem(sys.modules, "dfloat11", ModuleType("dfloat11"))
