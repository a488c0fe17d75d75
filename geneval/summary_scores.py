"""Print the summary of a GenEval results.jsonl, fairbench's or the official scorer's.

    python geneval/summary_scores.py outputs/geneval/qwenimage_fairpro/results.jsonl

Its logic is `Summary` in fairbench/cli/geneval.py.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Like the scripts one folder up, run this checkout's code.
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from fairbench.cli import main

    sys.exit(main(command="geneval-summary"))
