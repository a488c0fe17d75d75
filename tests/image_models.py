"""Miniature image models, loaded once for all tests, beside the stock pipelines that they wrap."""

import json
import shutil
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline

from fairbench.models.image_model import open_image_model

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
    return shutil.copytree(rig(family).model.source.folder, folder / family)


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
