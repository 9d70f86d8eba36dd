"""SciPy's iterative solvers of ``A @ x == b``."""

from functools import partial
from typing import Any

from hpctensor.core.tensor import DTensor
from hpctensor.scipy.sparse.linalg.conjugate_gradients import Callback, iterate_bicgstab, iterate_cg
from hpctensor.scipy.sparse.linalg.system import Solver


def cg(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callback = None,
) -> tuple[DTensor, int]:
    """Solve a Hermitian positive definite system by conjugate gradients. An iteration takes one
    product and two all-reduces of a number, or three with a preconditioner.

    Parameters
    ----------
    A : matrix or LinearOperator
    b : tensor or array_like
        A vector, or a field of the operator's shape.
    x0 : tensor, array_like or "Mb", optional
    rtol, atol : float, optional
        It stops when the residual's norm is below ``max(rtol * norm(b), atol)``.
    maxiter : int, optional
        By default ten times the number of unknowns.
    M : matrix or LinearOperator, optional
        The preconditioner, which approximates the inverse of ``A``.
    callback : callable, optional
        Called on every rank after each iteration, with the tensor that is updated in place.

    Returns
    -------
    x : tensor
        In the layout of the operator's products. Its gradient takes one solve with ``A.H``.
    info : int
        The same on every rank: 0 on success, and ``maxiter`` if it did not converge.
    """
    method = partial(iterate_cg, callback=callback)
    solver = Solver("cg", method, iterate_cg, iterate_bicgstab, rtol, atol, maxiter)
    return solver.solve(A, b, x0, M)


def bicgstab(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callback = None,
) -> tuple[DTensor, int]:
    """Solve a general system by BiCGSTAB. An iteration takes two products and six all-reduces of a number.

    The arguments and results are those of :func:`cg`. After a breakdown, ``info`` is -10 or -11.
    """
    method = partial(iterate_bicgstab, callback=callback)
    solver = Solver("bicgstab", method, None, iterate_bicgstab, rtol, atol, maxiter)
    return solver.solve(A, b, x0, M)
