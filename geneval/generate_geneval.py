"""Generate GenEval's images: the same as `fairbench geneval --generate-only`. See --help."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Like the scripts one folder up, run this checkout's code.
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from fairbench.cli import main

    sys.exit(main(["--generate-only", *sys.argv[1:]], command="geneval"))
