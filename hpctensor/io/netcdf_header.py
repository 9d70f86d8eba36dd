"""Where a classic NetCDF file keeps its values, which the library doesn't tell."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpctensor.io.raw import Raw

#: Each type, by its number in the header.
_TYPES = ("V0", "i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8")
#: The number of records follows the signature.
RECORDS_AT = 4


class Header(NamedTuple):
    """A record holds one step of each ``repeated`` variable, whose first step is listed."""

    version: int
    records: int
    attrs: dict[str, bytes]
    fixed: dict[str, Raw]
    repeated: dict[str, Raw]

    @property
    def stride(self) -> int:
        """The bytes of a record. Each variable is padded unless it is the only one."""
        sizes = [raw.end - raw.offset for raw in self.repeated.values()]
        return sum(n + -n % 4 * (len(sizes) > 1) for n in sizes)

    def step(self, name: str, record: int) -> Raw:
        """Return where a variable's values are in a record."""
        first = self.repeated[name]
        return Raw(first.path, first.offset + record * self.stride, first.shape, first.dtype)

    def end(self, records: int) -> int:
        """Return the position after the last value, if there are so many records."""
        last = max((raw.end for raw in self.repeated.values()), default=0)
        ends = [last + (records - 1) * self.stride] if records else []
        return max([0, *ends, *(raw.end for raw in self.fixed.values())])


def read_header(path: Path) -> Header:
    """Parse the header of a file that starts with "CDF"."""
    with open(path, "rb") as file:
        version = file.read(RECORDS_AT)[3]

        def padded(nbytes: int) -> bytes:
            if len(data := file.read(nbytes + -nbytes % 4)) < nbytes:
                raise ValueError("its header is truncated")
            return data[:nbytes]

        def number(width: int = 8 if version == 5 else 4) -> int:
            return int.from_bytes(padded(width), "big")

        def name() -> str:
            return padded(number()).decode(errors="surrogateescape")

        def dtype() -> "np.dtype[Any]":
            return np.dtype(_TYPES[number(4)])

        def items() -> range:
            number(4)  # The list's tag.
            return range(number())

        def attributes() -> dict[str, bytes]:
            return {name(): padded(dtype().itemsize * number()) for _ in items()}

        records = number()
        extents = [(name(), number())[1] for _ in items()]  # The record dimension has 0.
        header = Header(version, records, attributes(), {}, {})
        for _ in items():
            key, shape = name(), [extents[number()] for _ in range(number())]
            attributes()
            kind = dtype()
            number()  # The size, rounded, and wrong from 4 GiB on.
            raw = Raw(path, number(4 if version == 1 else 8), tuple(filter(None, shape)), kind)
            (header.fixed if math.prod(shape) else header.repeated)[key] = raw
    return header


def require_whole(path: Path) -> Header:
    """Raise if a file ends before its last value. The library would read the rest as zeros."""
    header = read_header(path)
    if (size := path.stat().st_size) < (end := header.end(header.records)):
        raise ValueError(f"it is truncated: it needs {end} bytes, but has {size}")
    return header
