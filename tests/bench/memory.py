"""Peak memory of `fairbench generate` at 10 times the prompts, as a ratio to the smaller run.

The miniature's own embeddings are too small to show a pile-up, so each encoded text is given
1 MB of ballast, about what 150 tokens take in Qwen-Image.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path[0] = str(Path(__file__).parent.parent)

from small_runs import generate_arguments, system_prompt_file

PROMPTS, SEEDS = 32, 2
COMMAND = """
import sys, torch
from fairbench.cli import main
from fairbench.images.diffusion import Encoder

encode = Encoder._encode
Encoder._encode = lambda *given: {**encode(*given), "ballast": torch.ones(2**18)}
sys.exit(main(sys.argv[1:]))
"""


def peak(folder, count):
    prompts = [f"a worker in room {number}" for number in range(count)]
    source = system_prompt_file(folder / f"{count}.json", prompts, SEEDS)
    words = map(str, generate_arguments(source, folder / str(count), "--device", "cpu"))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, "-c", COMMAND, *words], **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    print(f"{count} prompts: {usage.ru_maxrss / 1024:.0f} MB", flush=True)
    return usage.ru_maxrss


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        small, large = (peak(Path(name), count) for count in (PROMPTS, 10 * PROMPTS))
    print(json.dumps({"ratio": round(large / small, 3)}))
