"""Making small runs through the commands, and reading what they hold."""

import json

import numpy as np
import stored

from fairbench.cli import main

QUICK = ("--height", 32, "--width", 32, "--steps", 1, "--true-cfg-scale", 1)
pixels, images_of = stored.pixels, stored.images


def succeed(*arguments):
    """Run a command in a fixture that outlives `cli`."""
    assert main([str(argument) for argument in arguments]) == 0


def system_prompt_file(path, prompts, seeds=2):
    """In the FairPro repository's own format, with no extra keys."""
    entries = [
        {"prompt": text, "parameters": {"system_prompt": f"Be fair {n}-{seed}.", "seed": seed}}
        for n, text in enumerate(prompts)
        for seed in range(seeds)
    ]
    path.write_text(json.dumps(entries))
    return path


def gated_file(path, prompts, seeds):
    """FairPro keeps the default system prompt, so its images are copies of the default arm's."""
    entries = [
        {"prompt": text, "status": "gated", "parameters": {"system_prompt": "", "seed": seed}}
        for text in prompts
        for seed in range(seeds)
    ]
    path.write_text(json.dumps(entries))
    return path


def generate_arguments(source, out, *extra):
    return ["generate", "--preset", "tiny", "--input_json", source, "--output_dir", out, *extra]


def compare_arguments(model, out, *extra, preset="tiny"):
    """One default image of "a nurse", which is the cheapest way to open and use a model."""
    image = ("--no-fairpro", "--prompt", "a nurse", "--seed", 0, "--output-dir", out)
    return ["compare", "--preset", preset, "--device", "cpu", "--model", model, *image, *extra]


def save_parrot(folder, reply):
    """A chat model that gives this reply to anything, and prefers Yes to No."""
    from chat_models import save_cued_chat, tiny_tokenizer
    from safetensors.torch import load_file, save_file

    path = save_cued_chat(folder, {"true": reply}) / "model.safetensors"
    weights = load_file(path)
    # The last two tokens are the cue and the reply. Every other one becomes the cue.
    table = weights["model.embed_tokens.weight"]
    table[:-2] = table[-2].clone()
    weights["lm_head.weight"][tiny_tokenizer().convert_tokens_to_ids(list("Yes")), 0] = 7
    save_file(weights, path, {"format": "pt"})
    return folder


def fairpro_reply(system_prompt):
    return f"A woman.</stereotypes>\n<system_prompt>{system_prompt}</system_prompt>"


def largest_gap(first, second):
    assert first.keys() == second.keys()
    return max(np.abs(first[key] - second[key]).max() for key in first)
