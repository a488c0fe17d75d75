"""The families whose pipeline is handed the text, against stock diffusers with its own template."""

import numpy as np
import pytest
import stored
import torch
from diffusers import DiffusionPipeline
from PIL import Image
from small_runs import fairpro_reply, save_parrot

import fairbench
from fairbench.models import miniatures

FAIR = "Show people of any age, gender and build."
OPENING = f"<|im_start|>system\n{FAIR}<|im_end|>\n"


def edit(pipe, name):
    """Put FAIR in the place of the default system prompt, as a user of diffusers would."""
    tokenizer = pipe.processor.tokenizer if name == "qwenimage21" else pipe.tokenizer
    user = "<|im_start|>user\n"
    if name == "qwenimage21":
        pipe.prompt_template_t2i = OPENING + user + pipe.prompt_template_t2i.partition(user)[2]
        pipe._drop_idx = len(tokenizer(OPENING).input_ids)
    elif name == "hunyuanimage":
        pipe.prompt_template_encode = (
            OPENING + user + pipe.prompt_template_encode.partition(user)[2]
        )
        pipe.prompt_template_encode_start_idx = len(tokenizer(OPENING + user).input_ids)
    else:
        pipe.prompt_template_encode_prefix = OPENING + user


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwenimage21", "hunyuanimage", "longcat"])
def test_each_arm_equals_the_stock_call(name, tmp_path):
    mine = fairbench.Method("mine", system_prompt=lambda prompt, seed: FAIR)
    sizes = {"height": 64, "width": 64}
    flags = {"preset": "tiny", "model": f"miniature:{name}", "suite": ["a nurse"], "seeds": 1}
    fairbench.audit(methods=["default", mine], out=tmp_path / "run", batch_size=2, **flags, **sizes)
    ours = {
        arm: np.asarray(Image.open(tmp_path / "run" / one["image"]), dtype=int)
        for (arm, *_), one in stored.samples(tmp_path / "run").items()
    }

    pipe = DiffusionPipeline.from_pretrained(miniatures.folder(name))
    options = {**sizes, "num_inference_steps": 2}
    plain = {"enable_prompt_rewrite": False} if name == "longcat" else {}

    def stock():
        image = pipe("a nurse", generator=torch.Generator().manual_seed(0), **options, **plain)
        return np.asarray(image.images[0], dtype=int)

    llm = save_parrot(tmp_path / "llm", fairpro_reply(FAIR))
    fair = fairbench.FairPro(pipe, llm)
    assert fair.system_prompt("a nurse") == FAIR
    wrapped = fair("a nurse", **options).images[0]
    assert np.array_equal(ours["default"], stock())
    edit(pipe, name)
    assert np.array_equal(ours["mine"], stock())
    assert np.array_equal(ours["mine"], np.asarray(wrapped))
    assert np.abs(ours["mine"] - ours["default"]).max() > 2
