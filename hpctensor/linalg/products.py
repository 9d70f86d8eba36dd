"""Chains and powers of matrices, tensor equations, and the standard's spellings of products."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple
from numpy.linalg import LinAlgError

from hpctensor.core.operands import as_tensor, as_tensors
from hpctensor.core.tensor import DTensor
from hpctensor.linalg.solvers import inv, solve
from hpctensor.linalg.stacks import matrices
from hpctensor.ops.contract import outer as outers
from hpctensor.ops.contract import products
from hpctensor.ops.create.creation import zeros_like
from hpctensor.ops.elementwise.ufunc import deliver
from hpctensor.ops.shape import axes as views
from hpctensor.ops.shape import diagonals
from hpctensor.ops.shape.diagonals import eye


def matmul(x1: Any, x2: Any, /) -> DTensor:
    """Multiply matrices. It communicates as :func:`hpctensor.matmul` does."""
    return products.matmul(x1, x2)


def matrix_transpose(x: Any, /) -> DTensor:
    """Return a view with the last two dims exchanged. Nothing communicates."""
    return views.matrix_transpose(x)


def tensordot(x1: Any, x2: Any, /, *, axes: Any = 2) -> DTensor:
    """Sum products over pairs of dims. It communicates as :func:`hpctensor.matmul` does."""
    return products.tensordot(x1, x2, axes)


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> DTensor:
    """Return dot products along a dim, conjugating ``x1``. If it is sharded, the result is Partial."""
    return products.vecdot(x1, x2, axis=axis)


def outer(x1: Any, x2: Any, /) -> Any:
    """Return the outer product of two vectors. It communicates as :func:`hpctensor.outer` does."""
    a, b = as_tensors(x1, x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(f"outer: the arrays must be one-dimensional, not {a.shape} and {b.shape}")
    return outers.outer(a, b)


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    """Return cross products of 3-vectors. It communicates as :func:`hpctensor.cross` does."""
    a, b = as_tensors(x1, x2)
    if a.shape[axis] != 3 or b.shape[axis] != 3:
        raise ValueError(f"cross: dim {axis} of shapes {a.shape} and {b.shape} must have extent 3")
    return outers.cross(a, b, axis=axis)


def diagonal(x: Any, /, *, offset: int = 0) -> Any:
    """Return a diagonal of each matrix. It communicates as :func:`hpctensor.diagonal` does."""
    return diagonals.diagonal(x, offset, -2, -1)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    """Sum a diagonal of each matrix. It communicates as :func:`hpctensor.trace` does."""
    return diagonals.trace(x, offset, -2, -1, dtype)


def matrix_power(a: Any, n: int, /) -> DTensor:
    """Raise matrices to an integer power by squaring. Each product communicates as :func:`matmul`."""
    x, n = matrices(a, "matrix_power", square=True), operator.index(n)
    if n == 0:
        identity = zeros_like(x)
        identity[...] = eye(x.shape[-1], dtype=x.dtype, mesh=x.mesh)
        return identity
    result = base = inv(x) if n < 0 else x
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result
        result = result @ base if bit == "1" else result
    return result


def multi_dot(arrays: Sequence[Any], *, out: Any = None) -> DTensor:
    """Multiply a chain of matrices in the cheapest order. Each product communicates as :func:`matmul`."""
    chain = as_tensors(*arrays)
    if len(chain) < 2:
        raise ValueError("multi_dot: expecting at least two arrays")
    first, *middle, last = chain
    if not middle:
        return products.dot(first, last, out)
    if {first.ndim, last.ndim} - {1, 2} or any(x.ndim != 2 for x in middle):
        raise LinAlgError(
            "multi_dot: the arrays must be two-dimensional, but for vectors at the ends"
        )
    sizes = [math.prod(first.shape[:-1]), *map(len, chain[1:]), math.prod(last.shape[1:])]
    # For each run of the chain, its least cost and where to cut it.
    best = {(i, i + 1): (0, i) for i in range(len(chain))}
    for length in range(2, len(chain) + 1):
        for i, j in enumerate(range(length, len(chain) + 1)):
            best[i, j] = min(
                (best[i, k][0] + best[k, j][0] + sizes[i] * sizes[k] * sizes[j], k)
                for k in range(i + 1, j)
            )

    # The chain is an argument, as a closure that calls itself would keep it until a collection.
    def product(run: list[DTensor], i: int) -> DTensor:
        if len(run) == 1:
            return run[0]
        cut = best[i, i + len(run)][1]
        return products.matmul(product(run[: cut - i], i), product(run[cut - i :], cut))

    return deliver(product(list(chain), 0), out, "multi_dot")


def tensorinv(a: Any, ind: int = 2) -> Any:
    """Invert a tensor whose first ``ind`` dims are the rows. It communicates as reshape and :func:`inv`."""
    x = as_tensor(a)
    if ind <= 0:
        raise ValueError(f"tensorinv: ind must be positive, not {ind}")
    rows, columns = x.shape[:ind], x.shape[ind:]
    return inv(x.reshape(math.prod(rows), math.prod(columns))).reshape(columns + rows)


def tensorsolve(a: Any, b: Any, axes: Sequence[int] | None = None) -> Any:
    """Solve ``tensordot(a, x, x.ndim) == b``. It communicates as reshape and :func:`solve` do."""
    a, b = as_tensors(a, b)
    if axes is not None:
        moved = normalize_axis_tuple(axes, a.ndim)
        a = a.transpose([*(dim for dim in range(a.ndim) if dim not in moved), *moved])
    shape = a.shape[b.ndim - a.ndim :]
    n = math.prod(shape)
    if a.size != n * n:
        raise LinAlgError(f"tensorsolve: shapes {a.shape} and {b.shape} don't make a square system")
    return solve(a.reshape(n, n), b.ravel()).reshape(shape)
