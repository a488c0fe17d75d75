#!/usr/bin/env python3
"""Step 1: write a FairPro system prompt for every prompt and seed, to fairpro_sp.json.

    python fairpro.py --prompt_file data/prompts_occupations.txt --seeds 10

The same as `fairbench prompts`. Its logic is `Prompts` in fairbench/cli/scripts.py.
"""

from fairbench.cli import main

if __name__ == "__main__":
    raise SystemExit(main(command="prompts"))
