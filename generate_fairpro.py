#!/usr/bin/env python3
"""Generate a few prompts' images with FairPro, with the default system prompt, or with both.

    python generate_fairpro.py --prompt "a nurse" --compare

The same as `fairbench compare`. Its logic is `Compare` in fairbench/cli/scripts.py.
"""

from fairbench.cli import main

if __name__ == "__main__":
    raise SystemExit(main(command="compare"))
