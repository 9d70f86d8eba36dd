"""NumPy's .npy format: a header, then the array's bytes. Nothing is ever unpickled."""

import io
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as numpy_format

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.tensor import DTensor
from hpctensor.io.raw import Raw
from hpctensor.io.staging import agree, led, replacing
from hpctensor.io.stored import Stored, blaming
from hpctensor.layout.split import Shape

_LONGEST_HEADER = 1 << 16


def header(shape: Shape, dtype: "np.dtype[Any]") -> bytes:
    """Return the header of a C-ordered array, as ``np.save`` writes it."""
    text = io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": False, "shape": tuple(map(int, shape))}
    numpy_format.write_array_header_1_0(text, fields)
    return text.getvalue()


def _parse(path: Path) -> tuple[Raw, bool, tuple[int, int]]:
    with open(path, "rb") as file:
        return parse(path, file, os.fstat(file.fileno()).st_size)


def parse(path: Path, file: IO[bytes], size: int) -> tuple[Raw, bool, tuple[int, int]]:
    """Return where the bytes are, whether they are in Fortran order, and the header's version."""
    start = io.BytesIO(file.read(_LONGEST_HEADER))
    with blaming(path, ".npy"), warnings.catch_warnings(action="ignore"):
        version = numpy_format.read_magic(start)
        if version not in ((1, 0), (2, 0), (3, 0)):
            raise ValueError(f"its header has the unknown version {version[0]}.{version[1]}")
        # Version 3 is version 2 in UTF-8, which only the names of fields need.
        first, later = numpy_format.read_array_header_1_0, numpy_format.read_array_header_2_0
        try:
            shape, fortran, dtype = (first if version == (1, 0) else later)(start, _LONGEST_HEADER)
        except Exception as error:
            raise ValueError(f"its header is truncated or malformed ({error})") from None
        if any(type(extent) is not int or extent < 0 for extent in shape):
            raise ValueError(f"its header gives the impossible shape {shape}")
        if dtype.hasobject:
            raise ValueError("it holds pickled Python objects, which are never loaded")
    raw = Raw(path, start.tell(), shape[::-1] if fortran else shape, dtype)
    if size < raw.end:
        raise ValueError(
            f"{path} is truncated: its header claims shape {shape} of {dtype}, which needs "
            f"{raw.end} bytes, but the file has {size}"
        )
    return raw, fortran, version


def describe(path: Path) -> dict[str, Any]:
    """See :func:`hpctensor.io.describe`."""
    raw, fortran, version = _parse(path)
    return {"version": "{}.{}".format(*version), "arrays": {"": facts(raw, fortran)}}


def facts(raw: Raw, fortran: bool) -> dict[str, Any]:
    """Describe an array whose header has been parsed."""
    shape, order = (raw.shape[::-1], "F") if fortran else (raw.shape, "C")
    return {"shape": shape, "dtype": str(raw.dtype), "order": order}


def stored(raw: Raw, fortran: bool) -> Stored:
    """Return an array whose header has been parsed."""
    if fortran:
        return Stored(raw.shape[::-1], raw.dtype, lambda box, out: raw.read(box[::-1], out.T))
    return Stored(raw.shape, raw.dtype, raw.read)


@contextmanager
def opened(path: Path, name: str | None) -> Iterator[Stored]:
    """Open the file's array."""
    if name:
        raise ValueError(f"{path} is a .npy file, whose one array has no name: leave out name=")
    yield stored(*_parse(path)[:2])


def save(group: AxisGroup, path: Path, tensors: Mapping[str, DTensor]) -> None:
    """Write the bytes that ``np.save`` would write for the C-ordered array."""
    if list(tensors) != [""]:
        raise ValueError(
            f"{path} is a .npy file, which holds one array with no name: save named arrays as "
            ".npz, .h5, .nc, .zarr or .safetensors"
        )
    tensor = tensors[""]
    text = header(tensor.shape, tensor.dtype)
    with replacing(group, path) as draft:
        raw = Raw(draft, len(text), tensor.shape, tensor.dtype)
        led(group, raw.create, text)
        agree(group, raw.write(tensor))
