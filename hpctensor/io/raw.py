"""Arrays that lie in a file as plain C-ordered bytes, as in .npy, safetensors and contiguous HDF5."""

import ctypes
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.core.tensor import DTensor
from hpctensor.io.locks import locked_pages
from hpctensor.io.tiles import tiles, within, write_tiles
from hpctensor.layout.split import Box, Shape, box_shape
from hpctensor_kernels import Array

#: Rows up to this long are read whole, and the wanted part picked out: a call costs more than that.
SIEVE_BYTES = 1 << 14


@dataclass(frozen=True)
class Raw:
    """Where an array's bytes are."""

    path: Path
    offset: int
    shape: Shape
    dtype: "np.dtype[Any]"

    @property
    def end(self) -> int:
        """The position after the last byte."""
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def read(self, box: Box, out: Array, convert: Callable[[Array], Array] | None = None) -> None:
        """Fill ``out`` with a box of the array, staging a tile at a time where it must."""
        wide = tuple(
            (0, self.shape[dim]) if dim and self._stride(dim - 1) <= SIEVE_BYTES else bounds
            for dim, bounds in enumerate(box)
        )
        with self._reader() as read_at:
            if wide == box and out.dtype == self.dtype and out.flags.c_contiguous:
                return self._read_runs(read_at, box, out)
            for tile in tiles(wide, self.dtype.itemsize):
                part = tuple(
                    (max(a, c), min(b, d)) for (a, b), (c, d) in zip(tile, box, strict=True)
                )
                if all(a < b for a, b in part):
                    staged: Array = np.empty(box_shape(tile), self.dtype)
                    self._read_runs(read_at, tile, staged)
                    picked = staged[(*within(part, tile), ...)]
                    out[within(part, box)] = convert(picked) if convert else picked

    def create(self, header: bytes) -> None:
        """Make the file with its header, and reserve its room where the file system can.

        Otherwise ext4 allocates the room during a rename, which more than doubles a save's time.
        ``os.posix_fallocate`` won't do: where it isn't supported, it writes to every block.
        """
        with open(self.path, "xb") as file:
            file.write(header)
            if reserve := getattr(ctypes.CDLL(None), "fallocate64", None):
                # If this fails for want of room, so will the writes, which report it.
                reserve(file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(self.end))

    def write(self, tensor: DTensor) -> Exception | None:
        """Write a tensor into the existing file, and return this rank's error. Collective."""
        file = None

        def write_run(box: Box, values: Array) -> None:
            nonlocal file
            file = file or open(self.path, "r+b", buffering=0)  # noqa: SIM115
            data, at = as_bytes(np.asarray(values, self.dtype, order="C")), self.position(box)
            with locked_pages(file.fileno(), at, at + data.size):
                write_at(file.fileno(), data, at)

        failure = write_tiles(tensor, write_run)
        try:
            # A network file system may report a full disk only now.
            if file is not None:
                file.close()
        except OSError as error:
            failure = failure or error
        if isinstance(failure, FileNotFoundError):
            failure.strerror = "Not every rank sees this file, so save on a shared file system"
        if isinstance(failure, OSError) and failure.errno:
            failure.filename = str(self.path)
        return failure

    def position(self, box: Box) -> int:
        """Return where the first element of a box is."""
        return self.offset + sum(start * self._stride(dim) for dim, (start, _) in enumerate(box))

    def _stride(self, dim: int) -> int:
        return math.prod(self.shape[dim + 1 :]) * self.dtype.itemsize

    @contextmanager
    def _reader(self) -> Iterator[Callable[[Array, int], int]]:
        """Give a function that reads into some bytes from a position, and returns how many."""
        with open(self.path, "rb", buffering=0) as file:
            yield lambda run, at: os.preadv(file.fileno(), [run], at)

    def _read_runs(self, read_at: Callable[[Array, int], int], box: Box, out: Array) -> None:
        last = max((dim for dim, n in enumerate(out.shape) if n != self.shape[dim]), default=0)
        starts = [self.position(box)]
        for dim in range(last):
            steps = np.arange(out.shape[dim]) * self._stride(dim)
            starts = np.add.outer(starts, steps).ravel().tolist()
        for run, at in zip(as_bytes(out).reshape(len(starts), -1), starts, strict=True):
            while run.size:
                if not (count := read_at(run, at)):
                    raise ValueError(f"{self.path} is truncated: it ends before byte {at}")
                run, at = run[count:], at + count


def as_bytes(array: Array) -> Array:
    """View a C-ordered array as bytes."""
    return array.reshape(-1).view(np.uint8)


def write_at(descriptor: int, data: Any, at: int) -> None:
    """Write all of some bytes. One call may write only a part."""
    rest = memoryview(data)
    while rest:
        count = os.pwrite(descriptor, rest, at)
        rest, at = rest[count:], at + count
