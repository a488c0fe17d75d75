"""The README's main job on two pretend A6000s, plain and under --replicate.

SmolLM2-135M writes the system prompts and SigLIP judges, both with their real weights. The image
model is a miniature, so the scores mean nothing. Each line gives a command's peak GB on each card,
had the models their full size.

    python tests/bench/main_job.py [--replicate CLONE]    # default: a stand-in clone
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from authors_clone import write_clone
from rehearsal import Rehearsal, build_models

from fairbench.presets import PRESETS, SIGLIP

SMOLLM2 = PRESETS["tiny"].llm


def steps(replicate):
    geneval = ("--unofficial", "--end-idx", 6, "--seeds", "0,1", "--fairpro-model", SMOLLM2)
    return [
        ("fairpro.py", "--limit", 2, "--seeds", 2, *replicate),
        ("generate.py", *replicate),
        ("run_geneval.sh", "--model", "qwenimage", "--compare", *geneval, *replicate),
        ("fairbench", "judge", "output"),
        ("fairbench", "report", "output", "outputs/geneval"),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--replicate", type=Path, metavar="CLONE")
    parser.add_argument("--out", type=Path, help="keep the runs here")
    args, peak = parser.parse_args(), 0.0
    with tempfile.TemporaryDirectory() as name:
        models = build_models(Path(name)) | {"llm": SMOLLM2, "clip": SIGLIP}
        clone = (args.replicate or write_clone(Path(name, "clone"))).resolve()
        for way, flags in (("plain", ()), ("replicate", ("--replicate", clone))):
            (folder := (args.out or Path(name)).resolve() / way).mkdir(parents=True)
            for program, *arguments in steps(flags):
                outcome = Rehearsal("two A6000s", folder, models).run(program, *arguments)
                if outcome.status or "out of memory" in outcome.log.lower():
                    sys.exit(outcome.log)
                command = arguments[0] if program == "fairbench" else program
                print(f"{way:10}{command:16}" + "".join(f"{gb:6.1f}" for gb in outcome.peaks))
                peak = max(peak, *outcome.peaks)
            assert "GenEval" in (folder / "output" / "report.html").read_text()
    print(json.dumps({"peak_gb": round(peak, 1)}))


if __name__ == "__main__":
    main()
