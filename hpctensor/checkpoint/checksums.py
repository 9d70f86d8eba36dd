"""The ordinary CRC-32 of a file, from runs of its bytes that ranks see in any order.

A CRC is a remainder of polynomials over GF(2), so a run's term is its own CRC times x to the
number of bits that follow it, and the file's CRC is the exclusive or of all terms.
"""

import os
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from hpctensor.comm.collectives import AxisGroup

_READ_BYTES = 1 << 20
# Bits are reflected: the highest stands for 1.
_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31


def _times(a: int, b: int) -> int:
    product = 0
    for power in range(32):
        if a & (_ONE >> power):
            product ^= b
        b = (b >> 1) ^ (_POLYNOMIAL if b & 1 else 0)
    return product


@cache
def _shift(level: int) -> int:
    """Return x to the number of bits in ``2**level`` bytes."""
    return _times(_shift(level - 1), _shift(level - 1)) if level else _ONE >> 8


def _followed(crc: int, nbytes: int) -> int:
    for level in range(nbytes.bit_length() if crc else 0):
        if nbytes >> level & 1:
            crc = _times(crc, _shift(level))
    return crc


class Terms:
    """The exclusive or of the terms of some runs."""

    def __init__(self) -> None:
        self.end = self._crc = self._earlier = 0

    def add(self, at: int, data: Any) -> None:
        """Take in bytes at a position that is not before the end of the last run."""
        if at != self.end:
            self._earlier = _followed(self._earlier ^ self._crc, at - self.end)
            self._crc = 0
        self._crc, self.end = zlib.crc32(data, self._crc), at + len(data)
        self._earlier = _followed(self._earlier, len(data))

    def total(self, size: int) -> int:
        """Return the share of these runs in the CRC of a file of this size."""
        return _followed(self._earlier ^ self._crc, size - self.end)


def of_files(
    group: AxisGroup, paths: Sequence[Path], sizes: Sequence[int], *, uncached: bool = False
) -> list[int]:
    """Return the CRC-32 of files of known sizes. Collective, and the group agrees on errors.

    The files are laid end to end, and each rank reads an equal stretch. If ``uncached``, it first
    has the system drop its cached copy of that, so that the bytes come from the disk.
    """
    total, found = sum(sizes), []
    start, stop = (total * (group.rank + i) // group.size for i in (0, 1))
    with group.agreement():
        for path, size in zip(paths, sizes, strict=True):
            first, last = max(start, 0), min(stop, size)
            found.append(_term(path, size, first, last, uncached) if first < last else 0)
            start, stop = start - size, stop - size
    return group.xor(found)


def _term(path: Path, size: int, start: int, stop: int, uncached: bool) -> int:
    terms = Terms()
    with open(path, "rb") as file:
        if uncached and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), start, stop - start, os.POSIX_FADV_DONTNEED)
        file.seek(start)
        for at in range(start, stop, _READ_BYTES):
            terms.add(at, file.read(min(_READ_BYTES, stop - at)))
    return terms.total(size)
