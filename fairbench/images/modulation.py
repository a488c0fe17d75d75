"""Keeping the third of Qwen-Image's transformer that depends on the timestep alone off the GPU.

Each block's `img_mod` and `txt_mod` read nothing but the timestep's embedding, and every image of
a run has the same timesteps. So these layers wait in CPU memory, run once for each timestep, and
are looked up from then on.
"""

from typing import Any

import torch
from torch import Tensor, nn

_LAYERS = ("img_mod", "txt_mod")


class _Remembered(nn.Module):
    """Takes a layer's place in its block, and returns what the layer gives at this timestep."""

    output: Tensor

    def forward(self, embedding: Tensor) -> Tensor:
        return self.output


def keep_on_cpu(transformer: Any) -> None:
    """Take the modulation layers out of the transformer. Load any LoRA first, and move it after."""
    layers, stand_ins = [], []
    for block in transformer.transformer_blocks:
        for name in _LAYERS:
            layers.append(getattr(block, name))
            stand_ins.append(_Remembered())
            setattr(block, name, stand_ins[-1])
    outputs: dict[bytes, Tensor] = {}

    # A hook outside the blocks, so that compiled blocks see only a tensor.
    def look_up(module: nn.Module, arguments: Any, embedding: Tensor) -> None:
        key = embedding.float().cpu().numpy().tobytes()
        if key not in outputs:
            outputs[key] = torch.stack([_run(layer, embedding) for layer in layers]).cpu()
        for stand_in, output in zip(stand_ins, outputs[key].to(embedding.device), strict=True):
            stand_in.output = output

    transformer.time_text_embed.register_forward_hook(look_up)


def _run(layer: nn.Module, embedding: Tensor) -> Tensor:
    """Run the layer on the GPU, from a passing copy of its weights: a CPU rounds differently."""
    weights = {name: tensor.to(embedding.device) for name, tensor in layer.state_dict().items()}
    return torch.func.functional_call(layer, weights, embedding)
