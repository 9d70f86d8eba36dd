"""Packs and unpacks messages: one launch, in the widest words that both views are aligned to."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from hpctensor_kernels.cuda import compiler, grid_mapping
from hpctensor_kernels.loops import Nest, Place, sweep

_WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}
#: Room for the usual views, and for any: each digit at least doubles the number of threads.
_DIGITS = (grid_mapping.DIGITS, 40)
_UNROLL = 4


def _name(width: int, digits: int) -> str:
    return f"copy_words<{_WORDS[width]}, {digits}, {_UNROLL}>"


UNIT = compiler.Unit("packing.cu", (_name(w, digits) for w in _WORDS for digits in _DIGITS))


def copy(target: Any, source: Any) -> None:
    """Copy between device arrays of one shape and dtype that don't overlap, with any strides."""
    if target.shape != source.shape or target.dtype != source.dtype:
        raise ValueError(
            f"can't pack {source.dtype}{list(source.shape)} into {target.dtype}{list(target.shape)}"
        )
    if target.size:
        aligned = math.gcd(16, target.data.ptr, source.data.ptr)
        plan = _plan(target.shape, target.strides, source.strides, target.itemsize, aligned)
        launch, grid, table = plan
        launch(grid, (grid_mapping.BLOCK,), (table, target, source))


@lru_cache(maxsize=1024)
def _plan(
    shape: tuple[int, ...], to: tuple[int, ...], out_of: tuple[int, ...], size: int, aligned: int
) -> tuple[compiler.Launcher, tuple[int], Any]:
    # The bytes of an element are one more loop, which joins those that are contiguous.
    axes = tuple(map(tuple, np.eye(len(shape) + 1, dtype=int).tolist()))
    nest = Nest((*shape, size), tuple(Place(k, (0,) * len(axes), axes) for k in (0, 1)))
    loops = sweep(nest, [(*to, 1), (*out_of, 1)], 0)
    extents, strides, width = list(loops.shape), [list(by) for by in loops.strides], 1
    if all(by[-1] == 1 for by in strides):
        width = math.gcd(aligned, extents[-1], *(step for by in strides for step in by[:-1]))
        extents[-1] //= width
        for by in strides:
            by[-1] = width
    kept = [loop for loop, n in enumerate(extents) if n > 1] or [0]
    threads = grid_mapping.pointwise([extents[loop] for loop in kept], _UNROLL, most_turns=1)
    digits = _DIGITS[len(kept) >= grid_mapping.DIGITS]
    table = threads.table([threads.walk([by[loop] for loop in kept]) for by in strides], digits)
    return UNIT[_name(width, digits)], threads.grid, grid_mapping.struct(table)
