"""NumPy's other functions for files, as collectives that raise an error on every rank."""

import os
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.dispatch import readable
from hpctensor.core.distribute import layout_for
from hpctensor.core.operands import as_tensors
from hpctensor.core.state import unrecorded
from hpctensor.io import npz
from hpctensor.io.files import as_path, collect, mesh_for, read_tensor, real_path, tensor_of
from hpctensor.io.staging import led, replacing, require_same
from hpctensor.io.stored import Stored, refuse_bfloat16
from hpctensor.io.tiles import scattered, tiles, within
from hpctensor.layout.split import Box
from hpctensor.ops.create.creation import mesh_like
from hpctensor_kernels import Array
from hpctensor_kernels.dtypes import dtype_text, is_number, parse_dtype


@unrecorded("loadtxt")
def loadtxt(
    fname: Any,
    *args: Any,
    like: Any = None,
    mesh: Any = None,
    placements: Any = None,
    **options: Any,
) -> Any:
    """Read a text file with ``numpy.loadtxt``, whose arguments it takes. Collective.

    The first rank parses a path, and sends the others their blocks. An open file or a list of
    lines is read by every rank. The default encoding is UTF-8, with or without a byte order mark.
    """
    mesh = mesh_like(like, mesh)
    if len(args) < 9 and options.get("encoding") is None:
        options["encoding"] = "utf-8-sig"
    if "dtype" in options:
        options["dtype"] = parse_dtype(options["dtype"])
    return _parsed(lambda source: np.loadtxt(source, *args, **options), fname, mesh, placements)


@unrecorded("fromfile")
def fromfile(
    file: Any,
    dtype: Any = float,
    count: int = -1,
    sep: str = "",
    offset: int = 0,
    *,
    like: Any = None,
    mesh: Any = None,
    placements: Any = None,
) -> Any:
    """Read a file without a header with ``numpy.fromfile``. Collective.

    Each rank reads its own part of a binary file. Text and open files are read as by ``loadtxt``.
    """
    kind, mesh = parse_dtype(dtype), mesh_like(like, mesh)
    path, group = as_path(file if _is_path(file) else ""), AxisGroup(mesh_for(mesh, placements))
    require_same(group, "what is read", (str(path), kind.str, count, sep, offset))
    if sep or not is_number(kind) or not led(group, path.is_file):
        return _parsed(lambda f: np.fromfile(f, kind, count, sep, offset), file, mesh, placements)

    @contextmanager
    def opened() -> Iterator[Stored]:
        if not 0 <= offset <= (size := path.stat().st_size):
            raise ValueError(f"offset {offset} is outside {path}, which has {size} bytes")
        length = (size - offset) // kind.itemsize
        yield Stored((length if count < 0 else min(count, length),), kind, read)

    def read(box: Box, out: Array) -> None:
        for tile in tiles(box, kind.itemsize):
            [(start, stop)] = tile
            values = np.fromfile(path, kind, stop - start, offset=offset + start * kind.itemsize)
            out[within(tile, box)] = values.reshape(stop - start)

    return read_tensor(group, path, opened, mesh, placements)


def _is_path(file: Any) -> bool:
    return isinstance(file, str | bytes | os.PathLike)


def _is_stream(path: Path) -> bool:
    """Say whether a path is written as it is, like /dev/stdout, and can't be replaced."""
    return str(path.parent) in ("/dev", "/dev/fd") or path.is_fifo()


def _parsed(parse: Callable[[Any], Any], source: Any, mesh: Any, placements: Any) -> Any:
    """Make a tensor of what a function reads from a source, or a list of them if it gives one."""
    home = mesh_for(mesh, placements)
    group, arrays = AxisGroup(home), []
    source = os.fsdecode(source) if _is_path(source) else source
    what = source if isinstance(source, str) else "the input"
    require_same(group, "what is read", what)
    with group.agreement():
        # An open file is read everywhere, to keep its position the same. Only one rank has stdin.
        if group.rank == 0 or not (isinstance(source, str) or source is sys.stdin):
            try:
                found = parse(source)
            except UnicodeError as error:
                raise ValueError(
                    f"{what} is in another encoding, so pass encoding=: {error}"
                ) from None
            except ValueError as error:
                raise ValueError(f"{what} can't be read: {error}") from None
            arrays = found if isinstance(found, list) else [found]
            if odd := [array.dtype for array in arrays if not is_number(array.dtype)]:
                raise ValueError(f"{what} is read as dtype {odd[0]}, but tensors hold only numbers")
    several, kinds = led(
        group, lambda: (arrays is found, [(a.shape, dtype_text(a.dtype)) for a in arrays])
    )
    tensors = []
    for number, (shape, dtype) in enumerate(kinds):
        spec = layout_for(mesh, placements, shape, dtype)
        whole = np.asarray(arrays[number], spec.dtype) if group.rank == 0 else None
        tensors.append(tensor_of(scattered(group, whole, spec), spec))
    return tensors if several else tensors[0]


@unrecorded("savetxt")
def savetxt(fname: Any, X: Any, *args: Any, **options: Any) -> None:
    """Write a text file with ``numpy.savetxt``, whose arguments it takes. Collective.

    The tensor is gathered on the first rank, which alone writes, to an open file too.
    """
    [tensor] = as_tensors(X)
    readable(tensor, "savetxt")
    group, path = AxisGroup(tensor.mesh), as_path(fname) if _is_path(fname) else None
    require_same(group, "what is saved", (str(path), tensor.shape))
    if tensor.mesh.rank is None:
        return
    values = tensor.numpy(root=0)

    def write(target: Any) -> None:
        np.savetxt(target, values, *args, **options)

    if path is None or led(group, lambda: _is_stream(path)):
        return led(group, write, path or fname)
    with replacing(group, real_path(group, path), path.suffix[:8]) as draft:
        led(group, write, draft)  # NumPy compresses by the extension.


def savez(file: Any, *args: Any, allow_pickle: bool = True, **kwds: Any) -> None:
    """Write tensors to a new .npz archive, as ``numpy.savez`` does. Collective."""
    _archive(file, args, kwds, zipfile.ZIP_STORED)


def savez_compressed(file: Any, *args: Any, allow_pickle: bool = True, **kwds: Any) -> None:
    """Like ``savez``, with compression."""
    _archive(file, args, kwds, zipfile.ZIP_DEFLATED)


@unrecorded("savez")
def _archive(file: Any, args: tuple[Any, ...], named: dict[str, Any], compression: int) -> None:
    unnamed = {f"arr_{number}": array for number, array in enumerate(args)}
    if clash := unnamed.keys() & named.keys():
        raise ValueError(f"Cannot use un-named variables and keyword {min(clash)}")
    path = Path(f"{os.fsdecode(file).removesuffix('.npz')}.npz")
    group, tensors = collect(path, named | unnamed)
    refuse_bfloat16(tensors, "npz")
    if group.mesh.rank is not None:
        npz.save(group, real_path(group, path), tensors, compression)
