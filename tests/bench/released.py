"""Running a command from this checkout and from the released commit, for a ratio of their costs."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

RELEASE = "e72c6198323dc0748c2ff99c019a7d04347669df"
CHECKOUT = Path(__file__).parents[2]


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def unpack_release(folder):
    folder.mkdir()
    archive = subprocess.check_output(["git", "-C", CHECKOUT, "archive", RELEASE])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def cost(code, *arguments):
    """The CPU time and the peak memory of one command, run from the package in `code`."""
    command, quiet = [sys.executable, "-m", "fairbench", *arguments], subprocess.DEVNULL
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    process = subprocess.Popen(command, cwd=code, env=environment, stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
