"""What the rows about files share: a folder for a side's ranks, and a rank's resident memory."""

import atexit
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

from tests.benchmarks.harness import COMM


@cache
def folder():
    path = COMM.bcast(tempfile.mkdtemp() if COMM.rank == 0 else None)
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return Path(path)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def forget_peak():
    """Start VmHWM again from the present resident memory."""
    Path("/proc/self/clear_refs").write_text("5")
