"""GB on the card at the peak of one 1024 px image, for Qwen-Image at full size.

The meta device is the card, so nothing is computed and no weights are needed. The figure counts
live tensors, without cuDNN's workspace or the allocator's waste. The baseline is the stock pipeline
without its text encoder. The last line is {"peak_gb": ...}, as planned for a 32 GB card.

    python tests/bench/full_size.py [--configs FOLDER_OR_HUB_NAME]
"""

import argparse
import json
import weakref
from dataclasses import dataclass, replace
from pathlib import Path

import diffusers
import torch
from diffusers.models.modeling_utils import no_init_weights
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fairbench.images.families import QWENIMAGE
from fairbench.images.image_model import ImageModel
from fairbench.images.placement import Device, plan
from fairbench.images.sizes import KNOWN

QWEN = "Qwen/Qwen-Image"
REFERENCE = Path(__file__).resolve().parents[3] / "shared" / "reference" / "qwen-image"
CARD, FREE = "meta", 31.2
# The longest prompt that the pipeline takes.
TOKENS = 512


class Card(TorchDispatchMode):
    """Counts the bytes that are alive on the meta device. What is copied off it is random."""

    def __init__(self):
        super().__init__()
        self.sizes, self.used, self.peak = {}, 0, 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        is_copy = operation is torch.ops.aten._to_copy.default
        if is_copy and arguments[0].is_meta and options.get("device") == torch.device("cpu"):
            return torch.rand(arguments[0].shape, dtype=options.get("dtype") or arguments[0].dtype)
        if operation is torch.ops.aten._local_scalar_dense.default and arguments[0].is_meta:
            return 1
        result = operation(*arguments, **options)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        if (key := storage._cdata) not in self.sizes:
            self.sizes[key] = storage.nbytes()
            self.used += storage.nbytes()
            self.peak = max(self.peak, self.used)
            weakref.finalize(storage, self._forget, key)

    def _forget(self, key):
        self.used -= self.sizes.pop(key)


def fused_attention(query, key, value, *_, **__):
    """A GPU's kernels allocate the output alone. The meta device would build every score."""
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


def empty_pipeline(configs):
    """In bf16 on the CPU. Its weights are never written, so they take no real memory."""
    kinds = {
        "transformer": diffusers.QwenImageTransformer2DModel,
        "vae": diffusers.AutoencoderKLQwenImage,
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler,
    }
    torch.set_default_dtype(torch.bfloat16)
    with no_init_weights():
        parts = {
            name: kind.from_config(kind.load_config(configs, subfolder=name))
            for name, kind in kinds.items()
        }
    torch.set_default_dtype(torch.float32)
    return diffusers.QwenImagePipeline(text_encoder=None, tokenizer=None, **parts)


@dataclass(frozen=True)
class Empty(ImageModel):
    """Placed as any model is, with nothing read from disk."""

    configs: str = QWEN

    def _load(self, names, device):
        return empty_pipeline(self.configs)


def encoded(pipe):
    width = pipe.transformer.config.joint_attention_dim
    embeds = torch.zeros(TOKENS, width, dtype=torch.bfloat16)
    return {"embeds": embeds, "mask": torch.ones(TOKENS, dtype=torch.long)}


def stock(configs, sampling):
    pipe = empty_pipeline(configs).to(CARD)
    pipe.set_progress_bar_config(disable=True)
    embeds, mask = (tensor[None].to(CARD) for tensor in encoded(pipe).values())
    pipe(
        prompt_embeds=embeds,
        prompt_embeds_mask=mask,
        negative_prompt_embeds=embeds,
        negative_prompt_embeds_mask=mask,
        num_inference_steps=sampling.steps,
        generator=torch.Generator("cpu"),
        output_type="np",
    )


def ours(configs, sampling):
    chosen = plan([Device("cuda:0", FREE)], KNOWN[QWEN], sampling)
    print(chosen.describe())
    chosen = replace(chosen, modulation_on_cpu=(CARD,) * len(chosen.modulation_on_cpu))
    source = argparse.Namespace(name=QWEN)
    denoiser = Empty(source, QWENIMAGE, {}, configs=configs).load_denoiser(CARD, chosen)
    rows = [encoded(denoiser.pipe)]
    denoiser.generate(rows, rows, [0], sampling)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--configs", default=str(REFERENCE) if REFERENCE.is_dir() else QWEN)
    parser.add_argument("--steps", type=int, default=2, help="every step has the same peak")
    args = parser.parse_args()
    sampling, peaks = replace(QWENIMAGE.defaults, steps=args.steps), {}
    torch.nn.functional.scaled_dot_product_attention = fused_attention
    for generate in (stock, ours):
        with Card() as card:
            generate(args.configs, sampling)
        peaks[generate] = card.peak / 1e9
        print(f"{generate.__name__}: {peaks[generate]:.2f} GB")
    figures = {
        "peak_gb": peaks[ours],
        "stock_gb": peaks[stock],
        "ratio": peaks[ours] / peaks[stock],
    }
    print(json.dumps({name: round(figure, 2) for name, figure in figures.items()}))


if __name__ == "__main__":
    main()
