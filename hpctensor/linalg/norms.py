"""Norms and condition numbers, as composites of reductions and factorisations."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.linalg import LinAlgError

from hpctensor.autograd.tape import wanted
from hpctensor.core.operands import as_tensor
from hpctensor.core.state import consuming
from hpctensor.core.tensor import DTensor
from hpctensor.linalg.solvers import inv, slogdet
from hpctensor.linalg.stacks import in_double, matrices, rounded
from hpctensor.linalg.svd_eig import svdvals
from hpctensor.ops.contract.products import vdot
from hpctensor.ops.create.creation import arange
from hpctensor.ops.elementwise.operators import ROOT, where
from hpctensor.ops.shape.axes import expand_dims, moveaxis
from hpctensor_kernels.dtypes import FLOAT32, is_half, is_inexact


def _inexact(value: Any) -> DTensor:
    x = as_tensor(value)
    return x if is_inexact(x.dtype) else x.astype(float)


def _power(sizes: Any, exponent: float) -> Any:
    """Raise sizes to a power. Where its slope at zero is infinite, the gradient is zero."""
    if not (0 < exponent < 1 and wanted(sizes)):
        return sizes**exponent
    return (sizes + (sizes == 0)) ** exponent * (sizes != 0)


def _of_vectors(x: DTensor, ord: Any, dims: tuple[int, ...]) -> Any:
    if isinstance(ord, str):
        raise ValueError(f"norm: invalid norm order {ord!r} for vectors")
    if ord is None or ord == 2:
        if len(dims) == x.ndim:
            return ROOT(vdot(x, x).real)
        squares = x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x
        return ROOT(squares.sum(dims))
    if ord == 0:
        return (x != 0).sum(dims).astype(np.finfo(x.dtype).dtype)
    sizes = abs(x)
    if math.isinf(ord):
        return sizes.max(dims, initial=0) if ord > 0 else sizes.min(dims)
    if ord == 1:
        return sizes.sum(dims)
    return _power(_power(sizes, float(ord)).sum(dims), 1 / float(ord))


def _of_matrices(x: DTensor, ord: Any, dims: tuple[int, ...]) -> Any:
    if ord in (None, "fro", "f"):
        return _of_vectors(x, 2, dims)
    x = moveaxis(x, dims, (-2, -1))
    if ord == "nuc":
        return svdvals(x).sum(-1)
    if ord not in (1, -1, 2, -2, math.inf, -math.inf):
        raise ValueError(f"norm: invalid norm order {ord!r} for matrices")
    sizes = svdvals(x) if abs(ord) == 2 else abs(x).sum(-2 if abs(ord) == 1 else -1)
    return sizes.max(-1, initial=0) if ord > 0 else sizes.min(-1)


def _shaped(result: DTensor, dims: tuple[int, ...], keepdims: bool) -> DTensor:
    return expand_dims(result, dims) if keepdims and dims else result


@consuming
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> DTensor:
    """Return a vector or matrix norm. Along sharded dims it takes an all-reduce or two.

    The matrix orders 2, -2 and "nuc" communicate as :func:`svd` does.
    """
    if is_half((x := _inexact(x)).dtype):
        return norm(x.astype(FLOAT32), ord, axis, keepdims).astype(x.dtype)
    if isinstance(axis, list):
        raise TypeError("norm: axis must be None, an integer or a tuple of integers")
    dims = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(dims) == 1 or (axis is None and ord is None):
        return _shaped(_of_vectors(x, ord, dims), dims, keepdims)
    if len(dims) != 2:
        raise ValueError(f"norm: improper number of dimensions, {len(dims)}: it takes 1 or 2")
    return _shaped(_of_matrices(x, ord, dims), dims, keepdims)


@consuming
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> DTensor:
    """Return the norm over any dims, taken as one vector. Along sharded dims it takes an all-reduce."""
    if is_half((x := _inexact(x)).dtype):
        return vector_norm(x.astype(FLOAT32), axis=axis, keepdims=keepdims, ord=ord).astype(x.dtype)
    dims = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return _shaped(_of_vectors(x, ord, dims), dims, keepdims)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> DTensor:
    """Return the norm of each matrix in a stack. It communicates as :func:`norm` does."""
    return norm(x, ord, (-2, -1), keepdims)


def cond(x: Any, p: Any = None) -> DTensor:
    """Return condition numbers. It communicates as :func:`svd` for orders 2 and -2, else as :func:`inv`."""
    spectral = p in (None, 2, -2)
    (a,), dtype = in_double("cond", matrices(x, "cond", square=not spectral))
    if 0 in a.shape[-2:]:
        raise LinAlgError("cond is not defined on empty arrays")
    if spectral:
        s = svdvals(a)
        above, below = (s[..., -1], s[..., 0]) if p == -2 else (s[..., 0], s[..., -1])
        singular = below == 0
        ratio = above / where(singular, 1, below)
    else:
        # A singular matrix would make inv raise, so it is made regular, and its result ignored.
        singular, index = slogdet(a).sign == 0, arange(a.shape[-1], mesh=a.mesh)
        a = where(singular[..., None, None], index[:, None] == index, a)
        ratio = matrix_norm(a, ord=p) * matrix_norm(inv(a), ord=p)
    result: DTensor = rounded(where(singular, math.inf, ratio), dtype)
    return result if result.ndim else result[()]
