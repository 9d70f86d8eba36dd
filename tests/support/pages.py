"""Runs the Python blocks of Markdown pages: ``python -m tests.support.pages FOLDER PAGE...``."""

import os
import re
import sys
import textwrap
import types
import warnings
from pathlib import Path

import hpctensor as ht

BLOCK = re.compile(r"^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def run(page, folder):
    """Run a page as one script, in an empty folder, and return the number of its blocks."""
    # A real module, in which remote calls can find the page's functions by name.
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    text, namespace = page.read_text(), vars(script)
    blocks = list(BLOCK.finditer(text))
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    with warnings.catch_warnings():
        for block in blocks:
            # Blank lines in front make tracebacks give the page's own line numbers.
            source = "\n" * text.count("\n", 0, block.start(1)) + textwrap.dedent(block[1])
            exec(compile(source, str(page), "exec"), namespace)
    ht.init_mesh().comm.Barrier()  # The next page starts with the usual default mesh.
    return len(blocks)


if __name__ == "__main__":
    top, *pages = (Path(argument).resolve() for argument in sys.argv[1:])
    ht.print0(sum(run(page, top / page.stem) for page in pages), "blocks ran")
