"""Making small runs through the commands, and reading what they hold."""

import json

import numpy as np
from PIL import Image

from fairbench.store.run import Run


def system_prompt_file(path, prompts, seeds=2):
    """In the FairPro repository's own format, with no extra keys."""
    entries = [
        {"prompt": text, "parameters": {"system_prompt": f"Be fair {n}-{seed}.", "seed": seed}}
        for n, text in enumerate(prompts)
        for seed in range(seeds)
    ]
    path.write_text(json.dumps(entries))
    return path


def generate_arguments(source, out, *extra):
    return ["generate", "--preset", "tiny", "--input_json", source, "--output_dir", out, *extra]


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image).astype(int)


def images_of(folder):
    return {key: pixels(folder / s.image) for key, s in Run(folder).samples.items()}


def largest_gap(first, second):
    assert first.keys() == second.keys()
    return max(np.abs(first[key] - second[key]).max() for key in first)


def spy(monkeypatch, owner, name):
    """Let a method run as it is, and return the list that collects its calls' arguments."""
    calls, original = [], getattr(owner, name)

    def watched(self, *arguments, **options):
        calls.append(arguments)
        return original(self, *arguments, **options)

    monkeypatch.setattr(owner, name, watched)
    return calls
