"""Planning and resuming 10 times the full benchmark, as a ratio to the full benchmark.

Planning reads a prompt file and stores every request. Resuming opens the folder, in which every
image is a one-byte stand-in, and finds that nothing is left to generate.
"""

import json
import tempfile
import time
from pathlib import Path

from fairbench.generation import Generation
from fairbench.images.options import ImageOptions
from fairbench.methods.method import DEFAULT, FIXED
from fairbench.methods.registry import choose_methods
from fairbench.methods.requests import Arms, request_stage
from fairbench.models.devices import Runtime
from fairbench.prompts.schemes import load_scheme
from fairbench.prompts.suites import load_suite
from fairbench.records import Sample
from fairbench.stage import run_stage
from fairbench.store.run import writing

ARMS, SEEDS = Arms([DEFAULT, FIXED]), range(10)


def measure(folder, copies):
    scheme, options = load_scheme("fairpro"), ImageOptions(runtime=Runtime("tiny", "cpu"))
    generation = Generation(options, choose_methods(ARMS.names))
    texts = [
        f"{p.text}, take {copies}-{n}" for n in range(copies) for p in load_suite("fairpro", scheme)
    ]
    (folder / "prompts.txt").write_text("\n".join(texts))
    start = time.process_time()
    prompts = load_suite(folder / "prompts.txt", scheme)
    with writing(folder / str(copies)) as run:
        generation.require(run, ARMS)
        run_stage(request_stage(run, ARMS, prompts, SEEDS))
        planning = time.process_time() - start
        samples = [Sample(r, run.image_name(r), "", 1, 0.0) for r in run.requests.values()]
        for name in ARMS.names:
            (run.folder / name).mkdir()
        for sample in samples:
            (run.folder / sample.image).write_bytes(b"0")
        run.add_samples(samples)
    count = len(samples)
    del run, samples
    start = time.process_time()
    with writing(folder / str(copies)) as run:
        assert generation.produce(run, ARMS, ARMS.names, prompts, SEEDS) == 0
    resuming = time.process_time() - start
    print(f"{count:,} images: planning {planning:.1f} s, resuming {resuming:.1f} s of CPU time")
    return planning, resuming


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        small, large = (measure(Path(name), copies) for copies in (1, 10))
    print(f"Planning {large[0] / small[0]:.1f}x, resuming {large[1] / small[1]:.1f}x")
    print(json.dumps({"ratio": round(sum(large) / sum(small), 1)}))
