"""Printing a command's report."""

import os
import sys


def show(text: str) -> None:
    """Print at once. If the reader has left, as ``head`` does, drop this and all later output.

    The command goes on, since other ranks may wait for this one, and its exit status still counts.
    """
    try:
        print(text, flush=True)
    except BrokenPipeError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
