"""Arithmetic on the coefficients of polynomials, highest power first.

Coefficients are few, so every rank assembles them and calls NumPy. The results are replicated.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from hpctensor.autograd.custom_gradients import without_gradient
from hpctensor.core.op import gathers, warn_of_gather
from hpctensor.core.operands import as_tensor, first_tensor, mesh_of, replicated
from hpctensor.core.trees import map_leaves
from hpctensor.layout.spec import DTensorSpec
from hpctensor_kernels.dtypes import FLOAT32, is_bfloat16

__all__ = ["poly", "polyadd", "polyder", "polydiv", "polyint", "polymul", "polysub", "roots"]


def _on_every_rank(function: Callable[..., Any], *args: Any) -> Any:
    mesh, name = mesh_of(*args), function.__name__

    def assembled(value: Any) -> Any:
        if first_tensor(value) is None:
            return value
        x = as_tensor(value, mesh)
        if gathers(x.spec, DTensorSpec.replicated(mesh, x.shape, x.dtype)):
            warn_of_gather(name, x.spec)
        return x.numpy().astype(FLOAT32 if is_bfloat16(x.dtype) else x.dtype, copy=False)

    def tensor(value: Any) -> Any:
        if not isinstance(value, np.ndarray):  # A poly1d gives a poly1d.
            return value
        return without_gradient(f"{name} has no gradient", replicated(value, mesh).copy(), args)

    return map_leaves(tensor, function(*map(assembled, args)))


def poly(seq_of_zeros: Any) -> Any:
    """Return the polynomial with these roots, or a matrix's characteristic one."""
    return _on_every_rank(np.poly, seq_of_zeros)


def roots(p: Any) -> Any:
    """Return the roots of a polynomial."""
    return _on_every_rank(np.roots, p)


def polyadd(a1: Any, a2: Any) -> Any:
    """Return the sum of two polynomials."""
    return _on_every_rank(np.polyadd, a1, a2)


def polysub(a1: Any, a2: Any) -> Any:
    """Return the difference of two polynomials."""
    return _on_every_rank(np.polysub, a1, a2)


def polymul(a1: Any, a2: Any) -> Any:
    """Return the product of two polynomials. For long ones, use ``convolve``."""
    return _on_every_rank(np.polymul, a1, a2)


def polydiv(u: Any, v: Any) -> Any:
    """Return the quotient and the remainder of two polynomials."""
    return _on_every_rank(np.polydiv, u, v)


def polyder(p: Any, m: int = 1) -> Any:
    """Return a polynomial's derivative of order ``m``."""
    return _on_every_rank(np.polyder, p, m)


def polyint(p: Any, m: int = 1, k: Any = None) -> Any:
    """Return a polynomial's antiderivative of order ``m``, with the constants ``k``."""
    return _on_every_rank(np.polyint, p, m, k)
