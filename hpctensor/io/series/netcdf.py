"""A series as classic NetCDF with 64-bit sizes (CDF-5).

A step is a record at the file's end, which all ranks write at once. It counts when the number of
records in the header does, and that is one write of 8 bytes.
"""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.tensor import DTensor
from hpctensor.io import netcdf
from hpctensor.io.labels import SERIES_MARK
from hpctensor.io.locks import locked_pages
from hpctensor.io.netcdf_header import RECORDS_AT, Header, read_header, require_whole
from hpctensor.io.raw import write_at
from hpctensor.io.series.schema import Contents, Schema
from hpctensor.io.staging import agree, led

LIBRARY = "netCDF4", "netcdf"


def create(path: Path, draft: Path, schema: Schema) -> None:
    """Define the variables. A dimension of extent 0 becomes the unlimited one."""
    arrays = schema.arrays()
    values = {name: pair[0] for name, pair in arrays.items()}
    labels = {name: pair[1] for name, pair in arrays.items()}
    with netcdf.defined(path, draft, values, labels, "NETCDF3_64BIT_DATA") as variables:
        (file := variables["time"].group()).setncattr(SERIES_MARK, schema.record)
        file.sync()
        for dim, coordinate in schema.coords.items():
            variables[dim][:] = coordinate


@contextmanager
def opened(path: Path) -> Iterator[Contents | None]:
    """Read the header."""
    with open(path, "rb", buffering=0) as file:
        if file.read(RECORDS_AT) != b"CDF\5":
            yield None
            return
        header = require_whole(path)
        first, stride = header.repeated.get("time"), header.stride

        def times(start: int, stop: int) -> list[float]:
            assert first is not None
            places = range(first.offset + start * stride, first.offset + stop * stride, stride)
            data = b"".join(os.pread(file.fileno(), 8, at) for at in places)
            return list(map(float, np.frombuffer(data, first.dtype)))

        arrays = {
            name: ((header.records, *raw.shape), raw.dtype.itemsize)
            for name, raw in header.repeated.items()
        }
        yield Contents(header.attrs.get(SERIES_MARK, b"").decode(), arrays, times)


def truncate(path: Path, names: Collection[str], count: int) -> None:
    """Uncount the later records, and give their room back."""
    _write(path, RECORDS_AT, count.to_bytes(8, "big"))
    os.truncate(path, _size(read_header(path), count))


def append(
    group: AxisGroup, path: Path, index: int, time: float, tensors: Mapping[str, DTensor]
) -> None:
    """Write a record, and then count it."""

    def begin() -> Header:
        header = read_header(path)
        os.truncate(path, _size(header, index + 1))
        _write(path, header.step("time", index).offset, np.array(time, ">f8").tobytes())
        return header

    header = led(group, begin)
    for name, tensor in tensors.items():
        agree(group, header.step(name, index).write(tensor))
    led(group, _write, path, RECORDS_AT, (index + 1).to_bytes(8, "big"))


def _size(header: Header, records: int) -> int:
    return min(raw.offset for raw in header.repeated.values()) + records * header.stride


def _write(path: Path, at: int, data: bytes) -> None:
    with open(path, "r+b", buffering=0) as file, locked_pages(file.fileno(), at, at + len(data)):
        write_at(file.fileno(), data, at)
