"""Kernels on a block of compressed sparse rows (CSR): its products, and its incomplete LU factors."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from hpctensor_kernels.cpu import threads

#: Fewer entries than this are not worth a second thread.
_THREADED = 1 << 17

# {value} is entry k's value, and {zero} a zero of the result's type. A row's terms are added in the
# order of its entries, as SciPy adds them, so the result doesn't depend on the number of ranks.
_VECTOR = """
from numpy import {zero} as zero

def kernel(runs, indptr, indices, places, data, x, ghosts, out, count, owned, width):
    for run in range(count):
        first, last = runs[2 * run], runs[2 * run + 1]
        if owned < 0:
            for row in range(first, last):
                total = zero(0)
                k, stop = indptr[row] + 0, indptr[row + 1] + 0
                while k < stop - 1:
                    total += {value} * x[indices[k]]
                    k += 1
                    total += {value} * x[indices[k]]
                    k += 1
                if k < stop:
                    total += {value} * x[indices[k]]
                out[row] = total
        else:
            for row in range(first, last):
                total = zero(0)
                for k in range(indptr[row], indptr[row + 1]):
                    column = indices[k]
                    total += {value} * (x[column] if column < owned else ghosts[column - owned])
                out[row] = total
"""

_MATRIX = """
def kernel(runs, indptr, indices, places, data, x, ghosts, out, count, owned, width):
    for run in range(count):
        for row in range(runs[2 * run], runs[2 * run + 1]):
            to = row * width
            for c in range(width):
                out[to + c] = 0
            for k in range(indptr[row], indptr[row + 1]):
                value, column = {value}, indices[k]
                ghost = 0 <= owned <= column
                source, at = ghosts if ghost else x, (column - owned * ghost) * width
                for c in range(width):
                    out[to + c] += value * source[at + c]
"""

# Row by row, each entry left of the diagonal is eliminated, and what would fill in is dropped.
# `marks` holds where the current row has each column. The diagonal is stored as its reciprocal.
_FACTOR = """
def kernel(indptr, indices, diagonal, data, marks, failed, count):
    for row in range(count):
        for k in range(indptr[row], indptr[row + 1]):
            marks[indices[k]] = k
        for k in range(indptr[row], diagonal[row]):
            above = indices[k]
            data[k] *= data[diagonal[above]]
            for q in range(diagonal[above] + 1, indptr[above + 1]):
                if marks[indices[q]] >= indptr[row]:
                    data[marks[indices[q]]] -= data[k] * data[q]
        if data[diagonal[row]] == 0:
            failed[0] = row
            return
        data[diagonal[row]] = 1 / data[diagonal[row]]
"""

_SUBSTITUTE = """
def kernel(indptr, indices, diagonal, data, b, x, count):
    for row in range(count):
        total = b[row]
        for k in range(indptr[row], diagonal[row]):
            total -= data[k] * x[indices[k]]
        x[row] = total
    for row in range(count - 1, -1, -1):
        total = x[row]
        for k in range(indptr[row + 1] - 1, diagonal[row], -1):
            total -= data[k] * x[indices[k]]
        x[row] = total * data[diagonal[row]]
"""


@cache
def _kernel(source: str, arrays: tuple[Any, ...], scalars: int) -> Callable[..., None]:
    from hpctensor_kernels.cpu import handwritten

    return handwritten.build(source, arrays, [np.int64] * scalars)


@cache
def _product(index: Any, data: Any, result: Any, placed: bool, wide: bool) -> Callable[..., None]:
    zero = result.name if result.kind in "fc" else "uint64" if result.kind == "u" else "int64"
    value = "data[places[k]]" if placed else "data[k]"
    source = (_MATRIX if wide else _VECTOR).format(value=value, zero=zero)
    return _kernel(source, (np.dtype(np.int64), *[index] * 3, data, *[result] * 3), 3)


class Product:
    """A block's product with dense rows, in parts that can run at different times.

    Parameters
    ----------
    indptr, indices
        The block's pattern, in host arrays of one dtype.
    places
        Where each entry's value is, if the values are not in the entries' order.
    parts
        For each, the ranges of its rows, as an array of starts and stops.
    """

    def __init__(self, indptr: Any, indices: Any, places: Any, parts: Sequence[Any]) -> None:
        self._placed = places is not None
        self._pattern = indptr, indices, places if self._placed else indices
        self._parts = [_shared_out(runs, indptr) for runs in parts]

    def __call__(self, part: int, data: Any, x: Any, ghosts: Any, out: Any) -> None:
        """Fill a part's rows of ``out``. If there are ``ghosts``, they are the rows after ``x``'s.

        All are C-ordered, and all but ``data`` have one dtype.
        """
        if data.dtype != out.real.dtype:
            data = data.astype(out.dtype, copy=False)
        width = out.shape[1] if out.ndim > 1 else 1
        kernel = _product(self._pattern[0].dtype, data.dtype, out.dtype, self._placed, width != 1)
        owned, ghosts = (-1, x) if ghosts is None else (len(x), ghosts)
        arrays = *self._pattern, data, x, ghosts, out
        if calls := [(runs, *arrays, len(runs), owned, width) for runs in self._parts[part]]:
            threads.run_all(kernel, calls)


def _shared_out(runs: Any, indptr: Any) -> list[Any]:
    """Cut ranges of rows into a share for each thread that has any."""
    count = threads.count if indptr[-1] >= _THREADED else 1
    cuts = [0, *np.searchsorted(indptr, np.arange(1, count) * (indptr[-1] / count)), len(indptr)]
    shares = (np.clip(runs, low, high, dtype=np.int64) for low, high in pairwise(cuts))
    return [kept for share in shares if len(kept := share[share[:, 0] < share[:, 1]])]


class IncompleteLU:
    """The factors of a square SciPy CSR block with no fill-in: ILU(0). Its indices must be sorted."""

    def __init__(self, block: Any) -> None:
        count, index = block.shape[0], block.indptr.dtype
        rows = np.repeat(np.arange(count, dtype=index), np.diff(block.indptr))
        diagonal = np.flatnonzero(rows == block.indices).astype(index)
        self._arrays = block.indptr, block.indices, diagonal, block.data.copy()
        self._dtypes = tuple(array.dtype for array in self._arrays)
        failed = np.append(np.setdiff1d(np.arange(count), rows[diagonal], True), -1)
        if failed[0] < 0:
            factor = _kernel(_FACTOR, (*self._dtypes, index, failed.dtype), 1)
            factor(*self._arrays, np.full(count, -1, index), failed, count)
        #: The first row whose pivot is zero, if there is one. Then there is nothing to solve with.
        self.zero_pivot = int(failed[0]) if failed[0] >= 0 else None

    def solve(self, b: Any, x: Any) -> None:
        """Write the solution for ``b`` to ``x``. They are contiguous vectors of the block's dtype."""
        _kernel(_SUBSTITUTE, (*self._dtypes, b.dtype, x.dtype), 1)(*self._arrays, b, x, len(b))
