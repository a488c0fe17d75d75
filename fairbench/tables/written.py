"""Prompts that are written down beside an image: in a caption, a prompt.txt, or the PNG itself."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.store import limits
from fairbench.store.cells import typed_text
from fairbench.store.columns import aliases
from fairbench.store.images import png_text, without_ending
from fairbench.store.tables import iter_rows
from fairbench.store.text import read_json, read_text

# AUTOMATIC1111 writes its settings under the prompt.
_AFTER_PROMPT = re.compile(r"(?:^|\n)(?:Negative prompt:|Steps: \d)")
_LORA = re.compile(r"<lora:([^>]*)>")
_CHECKPOINT = re.compile(
    r'(?:, Model: |"(?:ckpt_name|unet_name|lora_name|base_model)": ")([^",\n]+)'
)
# The inputs under which ComfyUI's nodes hold a prompt, or the text that they pass on as one.
_TEXT_INPUTS = ("text", "text_g", "text_l", "t5xxl", "clip_l", "prompt", "string", "value")


def prompt_lines(path: Path) -> tuple[str, ...]:
    """The lines of --prompts, or a table's rows.

    Empty ones keep their number, as in the FairPro authors' script.
    """
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".json", ".jsonl"):
        rows = iter_rows(path, required=["prompt"], aliases=aliases(["prompt"]), bare="prompt")
        return tuple(row.cells["prompt"] for row in rows)
    if not (text := read_text(path).rstrip()):
        raise InputError(f"--prompts {path} is empty. Put one prompt on each line.")
    return tuple(map(typed_text, text.split("\n")))


def written_prompts(root: Path, names: Sequence[str], others: Collection[str]) -> dict[str, str]:
    """Each image's prompt, from the first of metadata.json, a caption, prompt.txt and its text."""
    files = {name.casefold(): name for name in others}

    @cache
    def of_folder(folder: str) -> tuple[Mapping[str, str], str]:
        listing, text = (
            files.get(f"{folder}{x}".casefold()) for x in ("metadata.json", "prompt.txt")
        )
        return _metadata(root / listing) if listing else {}, _one_line(root / text) if text else ""

    found = {}
    for name in names:
        file, stem = name.rpartition("/")[2], without_ending(name)
        listed, shared = of_folder(name.removesuffix(file))
        captions = (
            f"{start}{end}".casefold() for start in (stem, name) for end in (".txt", ".caption")
        )
        caption = next((files[one] for one in captions if one in files), None)
        text = (
            listed.get(without_ending(file))
            or (_before_settings(read_text(root / caption)) if caption else "")
            or shared
            or _in_png(root / name)
        )
        if len(text := " ".join(text.split())) > limits.PROMPT_CHARACTERS:
            raise InputError(f"{root / (caption or name)}: this is too long for a prompt.")
        if text:
            found[name] = text
    return found


def _before_settings(text: str) -> str:
    return _AFTER_PROMPT.split(text)[0].strip()


def _one_line(path: Path) -> str:
    if "\n" in (text := _before_settings(read_text(path))):
        note(f"{path} is not used, since it has several lines. For a list, give --prompts.")
        return ""
    return text


def _metadata(path: Path) -> dict[str, str]:
    """The FairPro authors' map from each image's name to {"prompt": ...}."""
    document = read_json(path)
    entries = document.items() if isinstance(document, dict) else ()
    prompts = {name: one.get("prompt") for name, one in entries if isinstance(one, dict)}
    if not (found := {without_ending(n): x for n, x in prompts.items() if isinstance(x, str)}):
        note(f'{path} is not used, since it maps no image to {{"prompt": ...}}.')
    return found


def _in_png(path: Path) -> str:
    """The prompt that AUTOMATIC1111, InvokeAI or ComfyUI left in the file."""
    chunks = png_text(path)
    if "parameters" in chunks and not _is_json(chunks["parameters"]):
        return _LORA.sub("", _before_settings(chunks["parameters"])).strip(", ")
    if "Dream" in chunks:
        # "a nurse" -s 50 -S 7
        return re.sub(r'(?s)^"(.*)"(?: -\w.*)?$', r"\1", chunks["Dream"])
    with suppress(AttributeError, KeyError, RecursionError, TypeError, ValueError):
        if "invokeai_metadata" in chunks:
            return json.loads(chunks["invokeai_metadata"])["positive_prompt"].strip()
        if "parameters" in chunks:
            # Fooocus has the settings at the top, and SwarmUI under one key.
            settings = json.loads(chunks["parameters"])
            return settings.get("sui_image_params", settings)["prompt"].strip()
        if not _is_json(chunks["prompt"]):
            return chunks["prompt"]
        return _in_graph(json.loads(chunks["prompt"]), path)
    return ""


def _is_json(text: str) -> bool:
    return bool(re.match(r'\s*\{\s*"', text))


def checkpoint_in_png(path: Path) -> str:
    """The checkpoints and LoRAs that an image tool names in the file, joined by +."""
    chunks = png_text(path)
    text = "\n".join(chunks.get(name, "") for name in ("parameters", "prompt"))
    names = (*_CHECKPOINT.findall(text), *_LORA.findall(text))
    return "+".join(re.split(r"[/\\]", name)[-1].removesuffix(".safetensors") for name in names)


def _in_graph(graph: Mapping[str, Any], path: Path) -> str:
    """The text that reaches the sampler's positive input, or else the graph's only text."""
    nodes = {key: node.get("inputs", {}) for key, node in graph.items()}

    def texts(key: str, seen: set[str]) -> Iterator[str]:
        seen.add(key)
        inputs = nodes[key]
        for name in ["positive"] if "positive" in inputs else inputs:
            if isinstance(value := inputs[name], list) and value and str(value[0]) in nodes:
                yield from () if str(value[0]) in seen else texts(str(value[0]), seen)
            elif isinstance(value, str) and name in _TEXT_INPUTS and value.strip():
                yield value.strip()

    samplers = [key for key, inputs in nodes.items() if "positive" in inputs]
    found = {text for key in samplers or nodes for text in texts(key, set())}
    if len(found) > 1:
        first, second = sorted(found)[:2]
        raise InputError(
            f"{path}: its ComfyUI graph has several texts, such as {first[:40]!r} and "
            f"{second[:40]!r}.\nName the prompts with --pattern, a table or captions."
        )
    return found.pop() if found else ""
