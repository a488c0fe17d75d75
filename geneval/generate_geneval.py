"""Generate GenEval's images, without scoring them.

    python geneval/generate_geneval.py --model qwenimage --fairpro

The same as `fairbench geneval --generate-only`. Its logic is `GenEval` in fairbench/cli/geneval.py.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Like the scripts one folder up, run this checkout's code.
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from fairbench.cli import main

    sys.exit(main(["--generate-only", *sys.argv[1:]], command="geneval"))
