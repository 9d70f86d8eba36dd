"""Packing truth values into the bits of bytes, and back."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.ops.shape.axes import moveaxis
from hpctensor.ops.shape.padding import pad

__all__ = ["packbits", "unpackbits"]


def _lines(x: DTensor, axis: int | None) -> tuple[DTensor, int]:
    """Return a view with the axis last, and where that was."""
    x = x.reshape(-1) if axis is None or not x.ndim else x
    dim = normalize_axis_index(axis or 0, x.ndim)
    return moveaxis(x, dim, -1), dim


def _shifts(bitorder: str) -> "np.ndarray[Any, Any]":
    if bitorder not in ("big", "little"):
        raise ValueError(f"bitorder must be 'big' or 'little', not {bitorder!r}")
    return np.arange(8, dtype=np.uint8)[:: -1 if bitorder == "big" else 1].copy()


def _extended(lines: DTensor, extra: int) -> DTensor:
    return pad(lines, [(0, 0)] * (lines.ndim - 1) + [(0, extra)]) if extra > 0 else lines


def packbits(a: Any, /, axis: int | None = None, bitorder: str = "big") -> DTensor:
    """Pack each eight truth values into a byte. It communicates as ``pad`` and ``reshape`` do."""
    x = as_tensor(a)
    if x.dtype.kind not in "biu":
        raise TypeError(f"packbits takes integers or bools, not {x.dtype}")
    lines, dim = _lines((x != 0).astype(np.uint8), axis)
    lines = _extended(lines, -lines.shape[-1] % 8)
    octets = lines.reshape(*lines.shape[:-1], lines.shape[-1] // 8, 8)
    return moveaxis((octets << _shifts(bitorder)).sum(-1, np.uint8), -1, dim).copy()


def unpackbits(
    a: Any, /, axis: int | None = None, count: int | None = None, bitorder: str = "big"
) -> DTensor:
    """Unpack each byte into eight zeros and ones. It communicates as ``reshape`` and ``pad`` do."""
    x = as_tensor(a)
    if x.dtype != np.uint8:
        raise TypeError(f"unpackbits takes uint8, not {x.dtype}")
    lines, dim = _lines(x, axis)
    length = 8 * lines.shape[-1]
    count = length if count is None else operator.index(count)
    if count < -length:
        raise ValueError(f"unpackbits: count {count} drops more than the {length} bits")
    bits = ((lines[..., None] >> _shifts(bitorder)) & 1).reshape(*lines.shape[:-1], length)
    return moveaxis(_extended(bits, count - length)[..., :count], -1, dim).copy()
