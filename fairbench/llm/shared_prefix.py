"""Decoding and scoring in which the tokens that conversations share are computed once.

transformers' caches hold a copy of the shared prefix for every row, and read all of the copies
at every step. `SharedPrefixDecoder` runs the stock model with a registered attention function
that keeps the keys and values itself. Hidden states are [row, head, token, channel] throughout.
`ImagePrefix` scores answers to many questions about one image.
"""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

Tokens = tuple[int, ...]
# Given the numbers of the unfinished rows and their logits: each one's next token, or None to end.
NextTokenFn = Callable[[Sequence[int], Tensor], list[int | None]]
_Layers = dict[int, tuple[Tensor, Tensor]]
# A model's inputs, and for each opening of a sequence the row and column of its last token.
_Layout = tuple[dict[str, Any], dict[Tokens, tuple[int, int]]]

# Decoders whose only state is keys and values. Each is tested against `generate`.
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "qwen2_vl_text", "qwen2_5_vl_text")
# Decoders that take any attention mask and positions, so that one row can hold a prefix tree.
_TREE_TYPES = (*MODEL_TYPES, "qwen3_vl_text", "qwen3_vl_moe_text")

_NAME = "fairbench_shared_prefix"
_BLOCK = 128
_KEPT_BLOCKS = 32
_PADDING = -1


class KVCache:
    """The prefix's keys and values, and room for `capacity` tokens of each row's own."""

    def __init__(self, prefix: _Layers, positions: Tensor) -> None:
        self.prefix = prefix
        self.positions = positions
        self.own: _Layers = {}
        self.start = self.end = 0
        self._masks: dict[tuple[int | None, torch.device], Tensor] = {}

    def advance(self, count: int) -> Tensor:
        self.start, self.end = self.end, self.end + count
        self._masks.clear()
        return self.positions[:, self.start : self.end].clamp(min=0)

    def store(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self.own:
            shape = (*key.shape[:2], self.positions.shape[1], key.shape[3])
            self.own[layer] = key.new_empty(shape), value.new_empty(shape)
        keys, values = (part[: len(key), :, : self.end] for part in self.own[layer])
        keys[:, :, self.start :], values[:, :, self.start :] = key, value
        return keys, values

    def mask(self, shared: int, window: int | None, device: torch.device) -> Tensor:
        """What to add to the scores. It goes by position, so padding never uses up a window."""
        if (window, device) not in self._masks:
            own = self.positions[:, : self.end].to(device)
            keys = torch.cat([torch.arange(shared, device=device).expand(len(own), -1), own], 1)
            distance = own[:, self.start :, None] - keys[:, None]
            hidden = (distance < 0) | (keys[:, None] == _PADDING)
            if window:
                hidden |= distance >= window
            # Finite, so that a padding token, which sees nothing, does not turn into NaN.
            self._masks[window, device] = (hidden * -1e30)[:, None, None]
        return self._masks[window, device]

    def fan_out(self, parents: list[int], steps: int) -> None:
        """Start a row from each of `parents`, with room for `steps` more tokens."""
        positions = self.positions[parents]
        ahead = positions[:, -1:] + torch.arange(1, steps + 1, device=positions.device)
        self.positions = torch.cat([positions, ahead], 1)
        self.start = 0
        for layer in list(self.own):
            keys, values = self.own.pop(layer)
            self.store(layer, keys[parents], values[parents])

    def keep(self, slots: list[int]) -> list[int]:
        """Drop the other rows, copying only the last rows into the gaps. Returns the new order."""
        gaps = sorted(set(range(len(slots))) - set(slots))
        moved = slots[len(slots) - len(gaps) :]
        filler = dict(zip(gaps, moved, strict=True))
        order = [filler.get(slot, slot) for slot in range(len(slots))]
        self.positions = self.positions[order]
        if gaps:
            into, source = torch.tensor([gaps, moved], device=self.positions.device)
            for pair in self.own.values():
                for part in pair:
                    used = part[:, :, : self.end]
                    used[into.to(part.device)] = used[source.to(part.device)]
        return order


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    kv_cache: KVCache,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    rows, heads, count, channels = query.shape
    # Scores in fp32, as fused kernels keep them: large ones lose whole units in bf16.
    keys, values = kv_cache.store(module.layer_idx, key.float(), value)
    groups = keys.shape[1]
    nothing = keys[0, :, :0], values[0, :, :0]
    shared_keys, shared_values = kv_cache.prefix.get(module.layer_idx, nothing)
    shared = shared_keys.shape[1]

    def across_rows(left: Tensor, right: Tensor) -> Tensor:
        """One large product for all rows, so that the prefix is read once."""
        product = _matmul(left.transpose(0, 1).flatten(1, 2), right)
        return product.unflatten(1, (rows, left.shape[2])).transpose(0, 1)

    query = (query.float() * scaling).reshape(rows, groups, -1, channels)
    scores = torch.cat([across_rows(query, shared_keys.mT), query @ keys.mT], -1)
    if softcap:
        scores.div_(softcap).tanh_().mul_(softcap)
    scores.unflatten(2, (-1, count)).add_(kv_cache.mask(shared, sliding_window, query.device))
    weights = scores.softmax(-1).to(value.dtype)
    output = _matmul(weights[..., shared:], values)
    output += across_rows(weights[..., :shared], shared_values)
    return output.reshape(rows, heads, count, channels).transpose(1, 2), None


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """On CUDA, torch sends (B, M, 1) @ (B, 1, N) to Triton, which needs a C compiler."""
    return left * right if left.shape[-1] == 1 else left @ right


AttentionInterface.register(_NAME, _attend)


class SharedPrefixDecoder:
    """Decodes a batch of prompts, computing the prefix that they share once.

    Without `share`, every distinct conversation is computed whole and nothing is kept.
    """

    def __init__(self, model: Any, share: bool) -> None:
        self.model = model
        self.share = share
        self._blocks: OrderedDict[Tokens, _Layers] = OrderedDict()

    @torch.inference_mode()
    def run(self, prompts: Sequence[Tokens], next_token: NextTokenFn, steps: int) -> None:
        """Ask `next_token` for each row's next token, which must end every row within `steps`."""
        distinct = {prompt: number for number, prompt in enumerate(dict.fromkeys(prompts))}
        parents = [distinct[prompt] for prompt in prompts]
        with self._attention():
            kv_cache, logits = self._read(list(distinct))
            rows = list(range(len(prompts)))
            tokens = next_token(rows, logits[parents])
            if steps > 1:
                kv_cache.fan_out(parents, steps - 1)
            while slots := [slot for slot, token in enumerate(tokens) if token is not None]:
                order = kv_cache.keep(slots)
                rows = [rows[slot] for slot in order]
                tokens = next_token(rows, self._feed(kv_cache, [[tokens[slot]] for slot in order]))

    def _read(self, prompts: Sequence[Tokens]) -> tuple[KVCache, Tensor]:
        shared = common_length(prompts) if self.share else 0
        width = max(map(len, prompts))
        tokens = [(0,) * (width - len(prompt)) + prompt[shared:] for prompt in prompts]
        positions = [[_PADDING] * (width - len(p)) + list(range(shared, len(p))) for p in prompts]
        kv_cache = KVCache(self._prefix(prompts[0][:shared]), self._tensor(positions))
        for start in range(0, width - shared, _BLOCK):
            logits = self._feed(kv_cache, [row[start : start + _BLOCK] for row in tokens])
        return kv_cache, logits

    def _prefix(self, tokens: Tokens) -> _Layers:
        """The keys and values of a prefix.

        They are computed in fixed blocks, so their rounding does not depend on earlier calls.
        """
        prefix: _Layers = {}
        for start in range(0, len(tokens), _BLOCK):
            opening = tokens[: start + _BLOCK]
            block = self._blocks.pop(opening, None)
            if block is None:
                kv_cache = KVCache(prefix, self._tensor([range(start, len(opening))]))
                self._feed(kv_cache, [opening[start:]])
                block = {layer: (k[0], v[0]) for layer, (k, v) in kv_cache.own.items()}
            self._blocks[opening] = block
            if len(self._blocks) > _KEPT_BLOCKS:
                self._blocks.popitem(last=False)
            prefix = _joined(prefix, block) if prefix else block
        return prefix

    def _feed(self, kv_cache: KVCache, tokens: Sequence[Sequence[int | None]]) -> Tensor:
        output = self.model(
            input_ids=self._tensor(tokens),
            position_ids=kv_cache.advance(len(tokens[0])),
            use_cache=False,
            logits_to_keep=1,
            kv_cache=kv_cache,
        )
        return output.logits[:, -1].float()

    def _tensor(self, rows: Sequence[Sequence[int | None]]) -> Tensor:
        return torch.tensor(rows, device=self.model.device)

    @contextmanager
    def _attention(self) -> Iterator[None]:
        """Switch to `_attend` for one call only: the model may also be a pipeline's encoder."""
        decoder = self.model.get_decoder()
        before = decoder.config._attn_implementation
        decoder.set_attn_implementation(_NAME)
        try:
            yield
        finally:
            decoder.set_attn_implementation(before)


class ImagePrefix:
    """The cache of a conversation's opening, image included, as the stock model computes it."""

    @staticmethod
    def supports(model: Any) -> bool:
        """Whether the model's image can be cached. Cross-attention needs inputs of its own."""
        return (
            not model.config.is_encoder_decoder
            and not getattr(model.config.get_text_config(), "cross_attention_layers", None)
            and "logits_to_keep" in inspect.signature(model.forward).parameters
        )

    @torch.inference_mode()
    def __init__(self, model: Any, inputs: Mapping[str, Tensor]) -> None:
        self._model = model
        self._length = inputs["input_ids"].shape[1]
        output = model(**inputs, use_cache=True, logits_to_keep=1)
        # transformers renamed `past_key_values`.
        self._cache_name = "cache" if "cache" in output else "past_key_values"
        self._cache = output[self._cache_name]
        # Under M-RoPE, an image takes up fewer positions than it has tokens.
        shift = getattr(model.base_model, "rope_deltas", None)
        self._next_position = self._length + (0 if shift is None else int(shift))
        known = model.config.get_text_config().model_type in _TREE_TYPES
        self._packs = known and not any(self._cache.is_sliding)

    @torch.inference_mode()
    def score(self, questions: Sequence[Tokens], answers: Sequence[Tokens]) -> Tensor:
        """[question, answer]: the log-probability of the answer after prefix and question."""
        pairs = [(question, answer) for question in questions for answer in answers]
        sequences = list(dict.fromkeys((question + answer)[:-1] for question, answer in pairs))
        inputs, places = self._as_tree(sequences) if self._packs else self._as_rows(sequences)
        steps = [
            (*places[question + answer[:count]], token)
            for question, answer in pairs
            for count, token in enumerate(answer)
        ]
        rows, columns, tokens = self._tensor(steps).T
        kept, columns = columns.unique(return_inverse=True)
        logits = self._model(**inputs, use_cache=True, logits_to_keep=kept).logits
        logs = logits.log_softmax(-1, dtype=torch.float32)[rows, columns, tokens].cpu()
        sums = [part.sum() for part in logs.split([len(answer) for _, answer in pairs])]
        return torch.stack(sums).view(len(questions), -1)

    def _as_tree(self, sequences: Sequence[Tokens]) -> _Layout:
        """One row that holds each distinct opening once. A token sees only its own ancestors."""
        nodes = list(dict.fromkeys(opening for row in sequences for opening in _openings(row)))
        places = {node: (0, column) for column, node in enumerate(nodes)}
        dtype = self._model.dtype
        mask = torch.full((len(nodes),) * 2, torch.finfo(dtype).min, dtype=dtype)
        for column, node in enumerate(nodes):
            if len(node) > 1:
                mask[column] = mask[places[node[:-1]][1]]
            mask[column, column] = 0
        mask = torch.nn.functional.pad(mask, (self._length, 0))
        inputs = {
            "input_ids": self._tensor([[node[-1] for node in nodes]]),
            "position_ids": self._tensor([[self._next_position + len(n) - 1 for n in nodes]]),
            "attention_mask": mask[None, None].to(self._model.device),
            self._cache_name: copy.deepcopy(self._cache),
        }
        return inputs, places

    def _as_rows(self, sequences: Sequence[Tokens]) -> _Layout:
        """A copy of the cache for each row. Padding on the right is seen by no causal model."""
        inner = {opening for row in sequences for opening in _openings(row[:-1])}
        rows = [row for row in sequences if row not in inner]
        places = {
            opening: (number, len(opening) - 1)
            for number, row in enumerate(rows)
            for opening in _openings(row)
        }
        width = max(map(len, rows))
        cache = copy.deepcopy(self._cache)
        cache.reorder_cache(self._tensor([0] * len(rows)))
        ids = self._tensor([row + row[-1:] * (width - len(row)) for row in rows])
        return {"input_ids": ids, self._cache_name: cache}, places

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, device=self._model.device)


def _openings(tokens: Tokens) -> Iterator[Tokens]:
    return (tokens[:end] for end in range(1, len(tokens) + 1))


def _joined(first: _Layers, second: _Layers) -> _Layers:
    return {
        layer: (torch.cat([keys, second[layer][0]], 1), torch.cat([values, second[layer][1]], 1))
        for layer, (keys, values) in first.items()
    }


def common_length(prompts: Sequence[Tokens]) -> int:
    """The length of the prefix that the prompts share.

    It leaves every prompt at least one token of its own, whose logits start its reply.
    """
    first, last, most = min(prompts), max(prompts), min(map(len, prompts)) - 1
    return next((i for i in range(most) if first[i] != last[i]), most)
