"""``hpctensor inspect``: what a checkpoint or an array file holds. It starts no MPI."""

import contextlib
import math
import reprlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpctensor import checkpoint, io
from hpctensor.checkpoint.manifest import MANIFEST, CheckpointError
from hpctensor.checkpoint.tree import Place, spell
from hpctensor.cli.diagnosis import counted
from hpctensor.cli.output import show
from hpctensor.io.cf import ENCODING
from hpctensor_kernels.dtypes import parse_dtype

#: A longer list of plain values is abbreviated on one line.
_LISTED = 8
_DETAILS = ("dims", "order", "chunks", "compression", "error")


def run(path: Path) -> int:
    """Print the description, or one error, and return the exit status."""
    try:
        lines = list(_describe(path))
    except (OSError, ValueError, ImportError) as error:
        reason = str(error)
        if isinstance(error, IsADirectoryError) and error.filename == str(path):
            reason = f"{path} is a folder, but no checkpoint, folder of them, Zarr store or model"
        elif isinstance(error, OSError) and error.filename:
            reason = f"{error.filename}: {error.strerror}"
        print(f"hpctensor inspect: {reason}", file=sys.stderr)
        return 1
    show("\n".join(lines))
    return 0


def _describe(path: Path) -> Iterator[str]:
    if path.is_dir() and (steps := checkpoint.Manager(path).steps()):
        yield f"{path}: checkpoints at step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))}"
        path = checkpoint.Manager(path).path(steps[-1])
    elif path.name == MANIFEST:
        path = path.parent
    facts = checkpoint.describe(path) if (path / MANIFEST).is_file() else io.describe(path)
    arrays = facts["arrays"]
    version = f" version {facts['version']}" if "version" in facts else ""
    yield f"{path}: {facts['format']}{version}, {counted(len(arrays), 'array')}"
    yield from _table([_row(name, array) for name, array in arrays.items()])
    if "state" in facts:
        _check_sizes(path, arrays)
        yield from _values(facts["state"], (), arrays)
    for key, value in facts.get("metadata", {}).items():
        yield f"  {key!r}: {reprlib.repr(value)}"


def _check_sizes(folder: Path, arrays: dict[str, Any]) -> None:
    """Catch an incomplete copy. Checksums would mean reading everything, so loading checks those."""
    for name, array in arrays.items():
        file = folder / array["file"]
        if (size := file.stat().st_size) != array["bytes"]:
            raise CheckpointError(
                f"{file}, which holds {name}, is damaged: it has {size} bytes, not {array['bytes']}"
            )


def _row(name: str, array: dict[str, Any]) -> list[str]:
    size = ""
    with contextlib.suppress(TypeError, ValueError):  # NumPy lacks some stored dtypes.
        size = _size(math.prod(array["shape"]) * parse_dtype(array["dtype"]).itemsize)
    details = [f"{key} {array[key]}" for key in _DETAILS if array.get(key)]
    details += [
        f"{k}={v!r}" for k, v in array.get("attrs", {}).items() if k in ("units", *ENCODING)
    ]
    if array.get("mesh"):
        mesh = ", ".join(f"{axis}={extent}" for axis, extent in array["mesh"])
        dims = ", ".join("+".join(axes) or "-" for axes in array["sharding"])
        layout = f"sharded ({dims})" if any(array["sharding"]) else "replicated"
        details.append(f"{layout} on the mesh ({mesh})")
    name = name if name.isprintable() else repr(name)
    return [name, str(array["shape"]), array["dtype"], size, ", ".join(details)]


def _size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{nbytes} B"


def _table(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width]
        yield "  " + "  ".join(cells).rstrip()


def _values(value: Any, place: Place, arrays: dict[str, Any]) -> Iterator[str]:
    """Yield a line for each value of a state that is not an array."""
    if isinstance(value, dict):
        items = list(value.items())
    elif isinstance(value, list | tuple) and len(value) <= _LISTED:
        items = list(enumerate(value))
    else:
        items = []
    for key, item in items:
        yield from _values(item, (*place, key), arrays)
    if not items and spell(place) not in arrays:
        yield f"  {spell(place)} = {reprlib.repr(value)}"
