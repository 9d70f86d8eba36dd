"""Gaussian elimination on some rows of banded systems, which may be a part of longer ones.

A system is a matrix of *packed rows*. Each starts with ``band`` coefficients, from the first column
that it may still have, and goes on with dense columns, of which the last are right-hand sides. Step
``j`` takes its pivot from the rows ``j`` to ``j + depth``, which all start at column ``j``, moves it
to row ``j``, and shifts the others by one as it eliminates. All arrays are C-ordered stacks of systems.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

# Nothing here may raise, as a range with a variable step can: such a kernel is not kept on disk.
_ELIMINATE = """
import numpy as np

def kernel(rows, sizes, systems, count, width, band, coefficients, steps, depth, fixed, tiny):
    smallest, largest = np.inf, 0.0
    for system in range(systems):
        for j in range(steps):
            top = (system * count + j) * width
            candidates = min(depth, count - 1 - j) + 1
            pivot, size = top, -1.0
            if fixed >= 0:
                pivot = top + fixed * width
                size = rows[pivot].real
            else:
                for row in range(candidates):
                    at = top + row * width
                    value = abs(rows[at].real) + abs(rows[at].imag)
                    if not value <= size:
                        pivot, size = at, value
            if size < smallest:
                smallest = size
            if pivot != top:
                for c in range(width):
                    rows[top + c], rows[pivot + c] = rows[pivot + c], rows[top + c]
            for c in range(band, coefficients):
                largest = max(largest, abs(rows[top + c].real) + abs(rows[top + c].imag))
            for row in range(1, candidates):
                at = top + row * width
                factor = np.divide(rows[at], rows[top])
                for c in range(1, band):
                    rows[at + c - 1] = rows[at + c] - factor * rows[top + c]
                rows[at + band - 1] = 0
                for c in range(band, width):
                    rows[at + c] -= factor * rows[top + c]
                if tiny:
                    for c in range(coefficients):
                        if abs(rows[at + c].real) + abs(rows[at + c].imag) < tiny:
                            rows[at + c] = 0
    sizes[0], sizes[1] = smallest, largest
"""

_SUBSTITUTE = """
import numpy as np

def kernel(rows, x, known, systems, count, width, band, coefficients, steps):
    sides = width - coefficients
    for system in range(systems):
        for j in range(steps - 1, -1, -1):
            top = (system * count + j) * width
            at = (system * (steps + band - 1) + j) * sides
            first = system * (coefficients - band) * sides
            for k in range(sides):
                total = rows[top + coefficients + k]
                for c in range(coefficients - band):
                    total -= rows[top + band + c] * known[first + c * sides + k]
                for c in range(band - 1, 0, -1):
                    total -= rows[top + c] * x[at + c * sides + k]
                x[at + k] = np.divide(total, rows[top])
"""


@cache
def _kernels(dtype: "np.dtype[Any]") -> tuple[Callable[..., None], Callable[..., None]]:
    from hpctensor_kernels.cpu import handwritten

    return (
        handwritten.build(_ELIMINATE, [dtype, float], [*[np.int64] * 8, float]),
        handwritten.build(_SUBSTITUTE, [dtype] * 3, [np.int64] * 6),
    )


def eliminate(
    rows: Any, band: int, dense: int, steps: int, depth: int, fixed: int | None
) -> tuple[float, float]:
    """Do some steps in place. ``dense`` columns of coefficients lie before the right-hand sides.

    The pivot is the largest candidate, or else the one ``fixed`` rows down, whose size is then its real
    part. Return the smallest size of a pivot, and the largest of the dense coefficients beside one.
    """
    # Dense coefficients decay along a system, and would end as subnormal numbers, which are slow.
    sizes, tiny = np.empty(2), np.finfo(float).tiny if dense else 0.0
    place = -1 if fixed is None else fixed
    _kernels(rows.dtype)[0](rows, sizes, *rows.shape, band, band + dense, steps, depth, place, tiny)
    return float(sizes[0]), float(sizes[1])


def substitute(rows: Any, band: int, steps: int, known: Any, following: Any) -> Any:
    """Return the unknowns of the eliminated columns, and after them the ``band - 1`` ``following``.

    ``known`` has the unknowns of the dense columns.
    """
    systems, dense, sides = known.shape
    x = np.empty((systems, steps + band - 1, sides), rows.dtype)
    x[:, steps:] = following
    known = np.ascontiguousarray(known)
    _kernels(rows.dtype)[1](rows, x, known, *rows.shape, band, band + dense, steps)
    return x
