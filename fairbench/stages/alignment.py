"""Storing the CLIP embeddings of whole images and original prompts that clip_t needs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fairbench.judges.clip import ClipJudge, Embedder
from fairbench.judges.examiner import Examiner
from fairbench.judges.judge import View
from fairbench.store.embeddings import read_alignment_index, write_alignment
from fairbench.store.images import opened_batches


def alignment_embedder(examiner: Examiner, table: Path) -> Embedder | None:
    """The CLIP that was asked for, else the judge's own, else none."""
    options = examiner.setup.options
    if isinstance(examiner.judge, ClipJudge) and not options.alignment_model:
        return examiner.judge.embedder
    if not (options.alignment or options.alignment_model):
        return None
    stored = read_alignment_index(table).get("model") or {}
    first = replace(options, defaults=1).preset_clip
    usual = first if stored.get("model") == first else options.preset_clip
    return Embedder(options.alignment_model or usual, examiner.setup, stored)


def store_alignment(
    embedder: Embedder,
    table: Path,
    keys: Mapping[str, str],
    files: Mapping[str, Path],
    prompts: Sequence[str],
    batch_size: int,
) -> None:
    """`keys` maps each `image` cell to its SHA-256, and `files` that to the file."""
    missing = {key: files[key] for key in keys.values() if key not in embedder.cache.arrays}
    for batch in opened_batches(missing, batch_size, "Embedding"):
        embedder.images([View(file.key, file.image) for file in batch if file.image is not None])
    embedder.store_prompts(prompts)
    write_alignment(table, embedder.cache, keys, prompts, embedder.source.settings())
