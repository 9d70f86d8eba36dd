"""Rosenbrock's function, the usual test of a minimiser, and its derivatives. Each is a stencil."""

from typing import Any

from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.ops.create.creation import zeros_like
from hpctensor.ops.shape.diagonals import diag
from hpctensor_kernels.dtypes import is_inexact


def _inexact(x: Any) -> DTensor:
    tensor = as_tensor(x)
    return tensor if is_inexact(tensor.dtype) else tensor.astype(float)


def rosen(x: Any) -> Any:
    """Return the sum of ``100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2`` along the first dim."""
    x = _inexact(x)
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum(0)


def rosen_der(x: Any) -> DTensor:
    """Return the gradient of :func:`rosen`."""
    x = _inexact(x)
    gradient, pull = zeros_like(x), 200 * (x[1:] - x[:-1] ** 2)
    gradient[:-1] = 2 * (x[:-1] * (1 - pull) - 1)
    gradient[1:] += pull
    return gradient


def _bands(x: Any) -> tuple[DTensor, DTensor]:
    """Return the Hessian's diagonal, and the band on either side of it."""
    x = _inexact(x)
    diagonal = zeros_like(x)
    diagonal[:-1] = 1200 * x[:-1] ** 2 - 400 * x[1:] + 2
    diagonal[1:] += 200
    return diagonal, -400 * x[:-1]


def rosen_hess(x: Any) -> Any:
    """Return the Hessian of :func:`rosen`, as a dense matrix."""
    diagonal, band = _bands(x)
    return diag(diagonal) + diag(band, 1) + diag(band, -1)


def rosen_hess_prod(x: Any, p: Any) -> DTensor:
    """Return the product of the Hessian of :func:`rosen` with a vector."""
    diagonal, band = _bands(x)
    p = as_tensor(p, diagonal.mesh)
    product: DTensor = diagonal * p
    product[:-1] += band * p[1:]
    product[1:] += band * p[:-1]
    return product
