#!/usr/bin/env python3
"""Step 2: generate default and FairPro images, from the same noise, for a system prompt file.

    python generate.py --input_json fairpro_sp.json --output_dir output

The same as `fairbench generate`. Its logic is `Generate` in fairbench/cli/scripts.py.
"""

from fairbench.cli import main

if __name__ == "__main__":
    raise SystemExit(main(command="generate"))
