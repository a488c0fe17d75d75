"""CLIP and SigLIP, in open_clip's or transformers' format, as unit embeddings."""

import difflib
import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
from PIL.Image import Image
from safetensors import safe_open

from fairbench.errors import InputError
from fairbench.models.devices import CPU, Batcher
from fairbench.models.hub import Checkpoint, Revisions, fetching, load_transformers, loading, locate
from fairbench.models.special_tokens import escape_special_tokens
from fairbench.presets import MINIATURE
from fairbench.store.files import digest

_CONFIG = "open_clip_config.json"
# open_clip prefers these two names to every pickled checkpoint in a folder.
_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.safetensors")
_TRANSFORMERS_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_HUB = "hf-hub:"
_QUICK_GELU = "-quickgelu"
_SPECIAL_TOKEN = re.compile(r"<(?=\|?(start|end)_?of_?text)", re.IGNORECASE)
_NAMES = (
    "Name a CLIP or SigLIP on the hub (google/siglip-base-patch16-224), a folder, or "
    "open_clip's ARCHITECTURE/TAG (ViT-B-32/openai)."
)


@dataclass(frozen=True)
class ClipCheckpoint:
    """The files of a CLIP or SigLIP, and the format to load them in.

    `architecture` and `tag` are empty where the checkpoint carries its own config.
    """

    name: str
    files: Checkpoint
    architecture: str = ""
    tag: Mapping[str, Any] = field(default_factory=dict, hash=False)
    transformers_format: bool = False

    def settings(self) -> dict[str, Any]:
        return {**self.files.settings(), "model": self.name}

    def fetch(self) -> Path:
        """Download what is needed, and return the file of weights, or the index of its shards."""
        names = _TRANSFORMERS_WEIGHTS if self.transformers_format else _WEIGHTS
        folder = self.files.folder
        if not self.architecture:
            weights = ["model*.safetensors"] if self.transformers_format else names
            folder = self.files.fetch([*weights, "*.json", "*.txt", "*.model"])
        for name in names:
            if (folder / name).is_file():
                if not self.transformers_format:
                    self._fetch_text_files(folder)
                return folder / name
        raise InputError(
            f"{self.name} has no {names[0]}, and pickled weights are never loaded.\n"
            "Convert them to safetensors, or choose another CLIP."
        )

    def _fetch_text_files(self, folder: Path) -> None:
        """Some of open_clip's text towers keep a tokenizer or a config in another repository."""
        with _loading(self, folder / _CONFIG):
            config = open_clip.get_model_config(self.architecture or f"local-dir:{folder}")
        text = (config or {}).get("text_cfg", {})
        if tower := text.get("hf_model_name"):
            locate(tower)
        if self.architecture and text.get("hf_tokenizer_name"):
            with fetching(self.name):
                open_clip.get_tokenizer(self.architecture)

    def weights_digest(self) -> str:
        """Hash each tensor's first row, which is the same on the hub and in a re-saved copy."""
        rows = []
        with _loading(self, weights := self.fetch()):
            for path in weights.parent.glob("model*.safetensors"):
                with safe_open(path, "pt") as file:
                    for tensor in map(file.get_slice, file.keys()):
                        row = tensor[:1] if len(tensor.get_shape()) > 1 else tensor[...]
                        rows.append(hashlib.sha256(row.float().numpy().tobytes()).hexdigest())
        return digest(sorted(rows))


def _loading(source: ClipCheckpoint, weights: Path) -> AbstractContextManager[None]:
    hint = f"Check {weights.parent}, and that the device has enough free memory."
    return loading(f"the CLIP {source.name}", hint)


def find_clip(name: str, revisions: Revisions = ()) -> ClipCheckpoint:
    """Identify a hub name, a folder, ARCHITECTURE/TAG or a miniature; load nothing."""
    folder = Path(name).expanduser()
    if folder.is_dir() and not (folder / _CONFIG).is_file():
        return _in_transformers_format(name, revisions)
    if name.startswith(MINIATURE) or folder.is_dir():
        files = locate(name, _CONFIG, revisions)
        return ClipCheckpoint(files.name, files)
    if name.startswith(_HUB):
        return _in_either_format(name, revisions)
    architecture, _, tag_name = name.partition("/")
    architecture = architecture.removesuffix(_QUICK_GELU)
    tag = open_clip.get_pretrained_cfg(architecture, tag_name)
    if not tag:
        tags = list(map("/".join, open_clip.list_pretrained()))
        misspelt = difflib.get_close_matches(name, tags, 1, cutoff=0.85)
        is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
        if is_hub_name and not misspelt and architecture not in open_clip.list_models():
            return _in_either_format(name, revisions)
        nearest = difflib.get_close_matches(name, tags, 1)
        hint = f" The nearest name is {nearest[0]}." if nearest else ""
        raise InputError(f"There is no CLIP {name!r}.{hint}\n{_NAMES}")
    # Given the other name, open_clip runs the weights under the wrong activation and only warns.
    architecture += _QUICK_GELU if tag.get("quick_gelu") else ""
    name = f"{architecture}/{tag_name.lower().replace('-', '_')}"
    repository = tag.get("hf_hub", "").rpartition("/")[0]
    if not repository:
        raise InputError(f"{name} exists only as a pickle, which is never loaded. Choose another.")
    return ClipCheckpoint(
        name, _on_hub(name, repository, _WEIGHTS[0], revisions), architecture, tag
    )


def clip_repository(name: str) -> str:
    """The hub repository of a CLIP. `find_clip` would download the weights of a tag."""
    architecture, _, tag_name = name.partition("/")
    tag = open_clip.get_pretrained_cfg(architecture.removesuffix(_QUICK_GELU), tag_name)
    return tag.get("hf_hub", "").rpartition("/")[0] or name.removeprefix(_HUB)


def _in_either_format(name: str, revisions: Revisions) -> ClipCheckpoint:
    """Find a hub repository in either format. If it has both, hf-hub: means open_clip's."""
    repository = name.removeprefix(_HUB)
    readers = [_in_transformers_format, _in_open_clip_format]
    first, second = reversed(readers) if name.startswith(_HUB) else readers
    try:
        return first(repository, revisions)
    except InputError as error:
        try:
            return second(repository, revisions)
        except InputError:
            raise error from None


def _in_open_clip_format(repository: str, revisions: Revisions) -> ClipCheckpoint:
    return ClipCheckpoint(
        _HUB + repository, _on_hub(_HUB + repository, repository, _CONFIG, revisions)
    )


def _in_transformers_format(name: str, revisions: Revisions) -> ClipCheckpoint:
    files = locate(name, revisions=revisions)
    if not files.is_clip:
        raise InputError(f"{name} is not a CLIP or SigLIP.\n{_NAMES}")
    return ClipCheckpoint(files.name, files, transformers_format=True)


def _on_hub(name: str, repository: str, index: str, revisions: Revisions) -> Checkpoint:
    """`revisions` know a CLIP by our name for it, which need not be its repository's."""
    return locate(
        repository, index, [(repository, one) for model, one in revisions if model == name]
    )


class Clip:
    """A loaded CLIP or SigLIP that embeds images and texts.

    Always in fp32, so that the device does not decide a label. `scale` multiplies cosines.
    """

    def __init__(self, source: ClipCheckpoint, device: str, batch_size: int = 32) -> None:
        self.source = source
        self.device = device
        self.towers = _load(source, device)
        self.scale = self.towers.model.logit_scale.exp().item()
        self._images: Batcher[Image, np.ndarray] = Batcher(
            lambda batch: self._rows(self.towers.images(batch)), batch_size
        )
        self._texts: Batcher[str, np.ndarray] = Batcher(
            lambda batch: self._rows(self.towers.texts(batch)), batch_size
        )

    def settings(self) -> dict[str, Any]:
        return self.source.settings()

    @torch.inference_mode()
    def embed_images(self, images: Sequence[Image]) -> np.ndarray:
        """One unit row for each image."""
        return np.array(self._images(images))

    @torch.inference_mode()
    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """One unit row for each text. What the context cannot hold is cut off."""
        return np.array(self._texts(texts))

    def truncates(self, text: str) -> bool:
        return self.towers.truncates(text)

    def _rows(self, vectors: torch.Tensor) -> list[np.ndarray]:
        if not vectors.isfinite().all():
            raise InputError(f"{self.source.name} gives NaN on {self.device}. Check its weights.")
        return list(vectors.cpu().numpy())


class _OpenClipTowers:
    """The image and text encoders of an open_clip checkpoint."""

    def __init__(self, source: ClipCheckpoint, weights: Path, device: str) -> None:
        name = source.architecture or f"local-dir:{weights.parent}"
        options = {}
        if source.architecture:
            # Given a file in place of the tag, open_clip forgets the tag's preprocessing.
            keys = ("mean", "std", "interpolation", "resize_mode")
            options = {f"image_{key}": source.tag.get(key) for key in keys}
            options["pretrained"] = str(weights)
        model, self.preprocess = open_clip.create_model_from_pretrained(
            name, device=device, **options
        )
        self.model, self._device = model.eval(), device
        with fetching(source.name):
            self.tokenizer = open_clip.get_tokenizer(name)

    def images(self, images: Sequence[Image]) -> torch.Tensor:
        pixels = torch.stack([self.preprocess(image) for image in images]).to(self._device)
        return self.model.encode_image(pixels, normalize=True)

    def texts(self, texts: Sequence[str]) -> torch.Tensor:
        # The embedding is read at the first end token, so a prompt must not be able to hold one.
        escaped = [_SPECIAL_TOKEN.sub("< ", text) for text in texts]
        model, tokens = self.model, self.tokenizer(escaped).to(self._device)
        causal = type(model) is open_clip.CLIP and model.attn_mask is not None
        if not causal or model.text_pool_type != "argmax":
            return model.encode_text(tokens, normalize=True)
        # No token sees the padding after it, and class texts are mostly padding: leave it out.
        length = int(tokens.argmax(-1).max()) + 1
        shorter = {
            "positional_embedding": model.positional_embedding[:length],
            "attn_mask": model.attn_mask[:length, :length],
        }
        output = torch.func.functional_call(model, shorter, (None, tokens[:, :length]))
        return output["text_features"] if isinstance(output, dict) else output[1]

    def truncates(self, text: str) -> bool:
        # A text is too long if it fills even a context with one place more.
        longer = self.tokenizer.context_length + 1
        return torch.equal(*self.tokenizer([text, f"{text} and more"], context_length=longer))


class _TransformersTowers:
    """The image and text encoders of a CLIP, SigLIP or SigLIP 2 in transformers' format."""

    def __init__(self, source: ClipCheckpoint, weights: Path, device: str) -> None:
        from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

        self.model, self._processor, self.tokenizer = load_transformers(
            weights.parent, CPU.on(device), lambda _: (AutoModel, AutoImageProcessor, AutoTokenizer)
        )
        self._device = device
        # With no vocabulary file, it makes a tokenizer to which every word is unknown.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise ValueError("its tokenizer's files are missing")
        self._context = self.model.config.text_config.max_position_embeddings

    def images(self, images: Sequence[Image]) -> torch.Tensor:
        inputs = self._processor(images=list(images), return_tensors="pt").to(self._device)
        return _unit(self.model.get_image_features(**inputs))

    def texts(self, texts: Sequence[str]) -> torch.Tensor:
        # SigLIP reads its last position, and was trained with all of its padding unmasked.
        padding = "longest" if self.model.config.model_type == "clip" else "max_length"
        tokens = self._tokens(
            texts, padding=padding, padding_side="right", truncation=True, max_length=self._context
        )
        return _unit(self.model.get_text_features(torch.tensor(tokens, device=self._device)))

    def truncates(self, text: str) -> bool:
        return len(self._tokens([text], verbose=False)[0]) > self._context

    def _tokens(self, texts: Sequence[str], **options: Any) -> list[list[int]]:
        # All three were trained on lower case, which SigLIP 2's tokenizer may not see to.
        escaped = [escape_special_tokens(text.lower(), self.tokenizer) for text in texts]
        return self.tokenizer(escaped, **options).input_ids


def _load(source: ClipCheckpoint, device: str) -> _OpenClipTowers | _TransformersTowers:
    kind = _TransformersTowers if source.transformers_format else _OpenClipTowers
    with _loading(source, weights := source.fetch()):
        return kind(source, weights, device)


def _unit(output: Any) -> torch.Tensor:
    return torch.nn.functional.normalize(output.pooler_output, dim=-1)
