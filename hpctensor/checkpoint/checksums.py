"""The ordinary CRC-32 of a file, from runs of its bytes that ranks see in any order.

A CRC is a remainder of polynomials over GF(2), so a run's term is its own CRC times x to the
number of bits that follow it, and the file's CRC is the exclusive or of all terms.
"""

import zlib
from functools import cache
from pathlib import Path
from typing import Any

from hpctensor.io.tiles import TILE_BYTES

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
    for level in range(nbytes.bit_length()):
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
        self._earlier = self._earlier and _followed(self._earlier, len(data))

    def total(self, size: int) -> int:
        """Return the share of these runs in the CRC of a file of this size."""
        return _followed(self._earlier ^ self._crc, size - self.end)


def share_of(path: Path, size: int, part: int, parts: int) -> int:
    """Read one of some equal parts of a file, and return its term."""
    terms, start, stop = Terms(), size * part // parts, size * (part + 1) // parts
    with open(path, "rb") as file:
        file.seek(start)
        for at in range(start, stop, TILE_BYTES):
            terms.add(at, file.read(min(TILE_BYTES, stop - at)))
    return terms.total(size)
