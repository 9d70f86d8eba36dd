"""The shared libraries that this process has loaded."""

import os
import re
from pathlib import Path


def loaded(pattern: str) -> str:
    """Return the path of a library whose file name starts with a regular expression.

    It is empty if there is none, or if the system doesn't tell (Linux does).
    """
    try:
        maps = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    except OSError:
        return ""
    paths = (line.split(maxsplit=5)[-1] for line in maps)
    return next((path for path in paths if re.match(pattern, os.path.basename(path))), "")
