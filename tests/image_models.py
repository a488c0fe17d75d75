"""Miniature image models, loaded once for all tests, beside the stock pipelines that they wrap.

This is the one test file that knows how the package opens and loads an image model.
"""

import inspect
import json
import shutil
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline
from huggingface_hub import constants
from transformers import AutoTokenizer

from fairbench.images.diffusion import Denoiser, Encoder
from fairbench.images.image_model import open_image_model
from fairbench.images.placement import Plan
from fairbench.models import miniatures

WITH_SYSTEM = ["qwenimage", "sana", "sana_sprint", "lumina2", "flux2"]
FAMILY_NAMES = [*WITH_SYSTEM, "sd"]
SMALL = {"height": 64, "width": 64, "steps": 2}


@dataclass
class Rig:
    model: Any
    encoder: Any
    denoiser: Any

    @classmethod
    def load(cls, name, **options):
        model = open_image_model(str(name), **options)
        return cls(model, model.load_encoder("cpu"), model.load_denoiser("cpu"))

    @classmethod
    def placed(cls, model, device="cpu", **plan):
        denoiser = model.load_denoiser(device, Plan("single", **plan))
        return cls(model, model.load_encoder(device), denoiser)

    def around(self, pipe):
        """The same model, with new halves around a pipeline that is already loaded."""
        encoder = Encoder(pipe) if pipe.text_encoder else self.encoder
        return Rig(self.model, encoder, Denoiser(pipe))

    def called(self, function, text, system=None):
        """The image of a user's function, for placements that no command reaches on a CPU."""
        from fairbench.images.stock_call import stock_generate

        sampling = self.model.sampling(**SMALL)
        return pixels(stock_generate(self.denoiser, function, text, system, 0, sampling).image)

    def drawn(self, rows, **overrides):
        """Draw (text, system prompt, seed) rows in one batch."""
        sampling = self.model.sampling(**{**SMALL, **overrides})
        positives = self.encoder.encode([row[:2] for row in rows])
        negatives = None
        if self.model.needs_negative(sampling):
            negative = [(sampling.negative_prompt, None)]
            negatives = self.encoder.encode(negative, negative=True) * len(rows)
        return self.denoiser.generate(positives, negatives, [row[2] for row in rows], sampling)

    def generate(self, rows, **overrides):
        return [pixels(drawn.image) for drawn in self.drawn(rows, **overrides)]

    def one(self, text, system=None, seed=0, **overrides):
        return self.generate([(text, system, seed)], **overrides)[0]


def opened(name):
    """A model whose configs are read, and whose weights are neither fetched nor loaded."""
    return open_image_model(str(name))


def dfloat11_package(device):
    """dfloat11 cannot be imported without the stand-in for pkg_resources that the package has."""
    from fairbench.images.df11 import import_package

    return import_package(device)


def printed_sampling(model, **given):
    return model.rules.describe(model.sampling(**given))


@cache
def rig(family):
    return Rig.load(f"miniature:{family}")


@cache
def stock(folder):
    pipe = DiffusionPipeline.from_pretrained(folder)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def stock_image(pipe, seed=0, **arguments):
    options = {"height": 64, "width": 64, "num_inference_steps": 2}
    if "Sana" in type(pipe).__name__:
        options["use_resolution_binning"] = False
    generator = torch.Generator("cpu").manual_seed(seed)
    return pixels(pipe(**{**options, **arguments}, generator=generator).images[0])


def pixels(image):
    return np.asarray(image).astype(int)


def gap(first, second):
    """The largest difference, in 8-bit levels."""
    return np.abs(first - second).max()


def visibly_differ(first, second):
    return np.abs(first - second).mean() > 1 and gap(first, second) > 16


def copy_of(family, folder):
    return shutil.copytree(miniatures.folder(family), folder / family)


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def stock_system_prompt(family):
    """The system prompt that the stock pipeline uses."""
    pipe = stock(miniatures.folder(family))
    if family == "qwenimage":
        return pipe.prompt_template_encode.split("system\n")[1].split("<|im_end|>")[0]
    if family.startswith("sana"):
        parameters = inspect.signature(pipe.__call__).parameters
        return "\n".join(parameters["complex_human_instruction"].default)
    return pipe.system_prompt if family == "lumina2" else pipe.system_message


@contextmanager
def watching(kind, hook=lambda output: None):
    """Collect each output of the modules of a class. `hook(output)` may raise or replace it."""
    outputs = []

    def watch(module, _, output):
        if not isinstance(module, kind):
            return None
        outputs.append(output)
        return hook(output)

    with torch.nn.modules.module.register_module_forward_hook(watch):
        yield outputs


def rows_in(outputs):
    """The batch size of each of a denoiser's outputs."""
    return [len(output[0]) for output in outputs]


def cuda_error(*_):
    raise RuntimeError("CUDA error: an illegal memory access")


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


@cache
def _qwen_tokenizer():
    return AutoTokenizer.from_pretrained(miniatures.folder("qwenimage") / "tokenizer")


@contextmanager
def reading(hook=lambda text, output: None, tokenizer=None):
    """Collect each text that Qwen-Image's encoder, or the model with this tokenizer, embeds.

    `hook(text, output)` may raise, or replace the embeddings.
    """
    tokenizer, texts = tokenizer or _qwen_tokenizer(), []

    def watch(module, inputs, output):
        if not isinstance(module, torch.nn.Embedding) or module.num_embeddings < len(tokenizer):
            return None
        texts.append(tokenizer.decode(inputs[0].flatten()))
        return hook(texts[-1], output)

    with torch.nn.modules.module.register_module_forward_hook(watch):
        yield texts


def claim_gpus(monkeypatch, *free, cupy="cupy-cuda13x"):
    """Make torch report CUDA cards with these GB free, on a machine that has DFloat11.

    Models stay on the CPU. pretend_gpus.py is stricter, and needs a process of its own.
    """
    move, version = torch.nn.Module.to, metadata.version

    def stay(module, *arguments, **options):
        return move(module, dtype=torch._C._nn._parse_to(*arguments, **options)[1])

    def installed(name):
        if name.startswith("cupy") and name != cupy:
            raise metadata.PackageNotFoundError(name)
        return "1" if name in (cupy, "dfloat11") else version(name)

    answers = {
        "is_available": lambda: True,
        "device_count": lambda: len(free),
        "current_device": lambda: 0,
        "mem_get_info": lambda device: (free[torch.device(device).index] * 1e9, None),
        "memory_reserved": lambda device=None: 0,
        "memory_allocated": lambda device=None: 0,
        "device": lambda device: nullcontext(),
        "is_current_stream_capturing": lambda: False,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.nn.Module, "to", stay)
    monkeypatch.setattr(metadata, "version", installed)
    monkeypatch.setitem(sys.modules, "dfloat11", ModuleType("dfloat11"))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=64e9))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1e12))


def cache_as(name, folder, monkeypatch):
    """Go offline, with the Qwen-Image miniature in the hub's cache under this name."""
    repository, commit = folder / f"models--{name.replace('/', '--')}", "c" * 40
    shutil.copytree(miniatures.folder("qwenimage"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
