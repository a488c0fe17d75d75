"""Build a report of 20,480 images; measure its cost, and its loading and search in Chromium.

Exits 1 if it takes over half the CPU time of the released commit.
"""

import argparse
import hashlib
import io
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))
from chromium import launched, watched_page
from painted_runs import PaintedRun, empty_run, judged
from released import CHECKOUT, cost, unpack_release

from fairbench.prompts.schemes import load_scheme
from fairbench.prompts.suites import load_suite
from fairbench.records import Request, Sample
from fairbench.store.run import writing

SCHEME = load_scheme("fairpro")
SEEDS, TEXTURES, SYSTEM_WORDS = 10, 32, 100
TIMED_SEARCH = """query => {
    const box = document.getElementById("search"), start = performance.now();
    box.value = query;
    box.dispatchEvent(new Event("input"));
    document.body.getBoundingClientRect();
    return performance.now() - start;
}"""


def texture(seed, size):
    """Noise at every scale, so that a thumbnail compresses no better than a photograph's."""
    rng = np.random.default_rng(seed)
    layers = [
        Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).resize((size, size))
        for side in (4, 16, 64, 128, 512)
    ]
    pixels = np.clip(2 * np.mean(layers, axis=0) - 128, 0, 255).astype(np.uint8)
    data = io.BytesIO()
    Image.fromarray(pixels).save(data, "PNG")
    return data.getvalue()


def build_run(folder, size):
    """Images are hard links to a few textures. The report reads and embeds each by itself."""
    prompts, rng = load_suite("fairpro", SCHEME), random.Random(0)
    words = [word for prompt in prompts for word in prompt.text.split()]
    files = [folder.parent / f"{seed}.png" for seed in range(TEXTURES)]
    facts = []
    for seed, file in enumerate(files):
        file.write_bytes(content := texture(seed, size))
        facts.append((hashlib.sha256(content).hexdigest(), len(content)))
    with writing(folder) as run:
        samples = []
        for method in ("default", "fairpro"):
            (folder / method).mkdir()
            for prompt, seed in ((prompt, seed) for prompt in prompts for seed in range(SEEDS)):
                system = " ".join(rng.choices(words, k=SYSTEM_WORDS))
                request = Request(
                    prompt, method, seed, prompt.text, system if method == "fairpro" else None
                )
                name, chosen = run.image_name(request), rng.randrange(TEXTURES)
                os.link(files[chosen], folder / name)
                samples.append(Sample(request, name, *facts[chosen], 1.0))
        run.add_requests(sample.request for sample in samples)
        run.add_samples(samples)
    # Format 1, which the released commit reads too.
    empty_run(folder)
    judged(
        PaintedRun(folder), lambda method, _: 0.7 if method == "default" else 0.3, SCHEME.attributes
    )
    print(f"{len(samples):,} images of {size} px")


def drive(report):
    with launched() as browser, watched_page(browser) as page:
        start = time.perf_counter()
        page.goto(report.as_uri())
        page.wait_for_selector(".tile img")
        print(f"load: {time.perf_counter() - start:.2f} s")
        for note in page.locator("#gallery .notice").all_inner_texts():
            print(note)
        for query in ("nurse", "pilot female", "nothinghasthis"):
            taken = page.evaluate(TIMED_SEARCH, query)
            print(f"search {query!r}: {taken:.0f} ms ({page.inner_text('#found')})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024, help="the images' side in pixels")
    size = parser.parse_args().size
    with tempfile.TemporaryDirectory() as scratch:
        build_run(folder := Path(scratch, "run"), size)
        release = unpack_release(Path(scratch, "release"))
        theirs, ours = (cost(code, "report", folder).seconds for code in (release, CHECKOUT))
        print(f"build: {ours:.1f} CPU-seconds, and {theirs:.1f} by the released commit")
        report = folder / "report.html"
        print(f"size: {report.stat().st_size / 1e6:.1f} MB")
        drive(report)
    print(json.dumps({"ratio": round(ours / theirs, 2)}))
    return int(ours > theirs / 2)


if __name__ == "__main__":
    sys.exit(main())
