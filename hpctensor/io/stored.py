"""What the formats have in common: an array that is open for reading, names, and their libraries.

A format is a module with ``describe(path)``, a context manager ``opened(path, name)`` that gives a
``Stored``, and a collective ``save(peers, path, tensors)``. The one array of a file is named "".
"""

import importlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpctensor.layout.split import Box, Shape
from hpctensor_kernels import Array


class Stored(NamedTuple):
    """An array in a file. ``read(box, out)`` fills a block with a box of it that is not empty."""

    shape: Shape
    dtype: "np.dtype[Any]"
    read: Callable[[Box, Array], None]


def library(module: str, extra: str) -> Any:
    """Import a format's library, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this format needs {module}: pip install 'hpctensor[{extra}]' ({error})"
        ) from None


def choose(path: Path, name: str | None, names: Iterable[str]) -> str:
    """Return the name of the array to read. It may be left out if there is only one."""
    names = list(names)
    if name is None and len(names) == 1:
        return names[0]
    if name is not None and name in names:
        return name
    listed = ", ".join(map(repr, names[:20])) + ", ..." * (len(names) > 20) or "none"
    if name is None:
        raise ValueError(f"{path} holds {len(names)} arrays, so choose one with name=: {listed}")
    raise KeyError(f"{path} has no array named {name!r}: it has {listed}")


def name_parts(name: str) -> list[str]:
    """Split a name in a hierarchy into its groups and its last part."""
    parts = name.removeprefix("/").split("/")
    if any(part in ("", ".", "..") or "\0" in part or "\\" in part for part in parts):
        raise ValueError(f"{name!r} is no name for an array: give one such as 'u' or 'fields/u'")
    return parts


@contextmanager
def blaming(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a library raises about a file's contents into a ValueError that names it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError | ImportError) or getattr(error, "errno", None):
            raise
        raise ValueError(f"{path} can't be read as {kind}: {error}") from None
