"""SciPy's iterative solvers of ``A @ x == b``."""

import warnings
from functools import partial
from operator import index
from typing import Any

from hpctensor.core.state import user_frame
from hpctensor.core.tensor import DTensor
from hpctensor.scipy.sparse.linalg.conjugate_gradients import iterate_bicgstab, iterate_cg
from hpctensor.scipy.sparse.linalg.minimal_residuals import iterate_gmres, iterate_minres
from hpctensor.scipy.sparse.linalg.solver import Solver
from hpctensor.scipy.sparse.linalg.system import Callback, System


def _general(system: System) -> int:
    """Solve an adjoint system by BiCGSTAB. After a breakdown, GMRES goes on from where that was."""
    if (info := iterate_bicgstab(system)) >= 0:
        return info
    system.starts_at_zero = False
    return iterate_gmres(system)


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
    solver = Solver("cg", method, iterate_cg, _general, rtol, atol, maxiter)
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
    solver = Solver("bicgstab", method, None, _general, rtol, atol, maxiter)
    return solver.solve(A, b, x0, M)


def gmres(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    restart: int | None = None,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callback = None,
    callback_type: str | None = None,
) -> tuple[DTensor, int]:
    """Solve a general system by restarted GMRES. A step takes one product, and two all-reduces of up
    to ``restart`` numbers.

    The other arguments and the results are those of :func:`cg`.

    Parameters
    ----------
    restart : int, optional
        The steps in a cycle, each of which keeps a vector. By default 20.
    maxiter : int, optional
        The number of cycles.
    callback_type : {"x", "pr_norm", "legacy"}, optional
        The callback gets ``x`` after each cycle, or the relative norm of the preconditioned residual
        after each step. "legacy" is the latter, and makes ``maxiter`` count steps.
    """
    if callback_type not in (None, "x", "pr_norm", "legacy"):
        raise ValueError(f"gmres: unknown callback_type {callback_type!r}")
    if callback is not None and callback_type is None:
        message = "gmres: pass callback_type, since SciPy will change its default from 'legacy'"
        warnings.warn(message, DeprecationWarning, user_frame()[1])
    if (restart := 20 if restart is None else index(restart)) < 1:
        raise ValueError(f"gmres: restart must be positive, not {restart}")
    kind = None if callback is None else callback_type or "legacy"
    plain = partial(iterate_gmres, restart=restart)
    method = partial(plain, callback=callback, callback_type=kind)
    return Solver("gmres", method, None, plain, rtol, atol, maxiter).solve(A, b, x0, M)


def minres(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    shift: Any = 0.0,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callback = None,
    show: bool = False,
    check: bool = False,
) -> tuple[DTensor, int]:
    """Solve a Hermitian system, which may be indefinite or singular, by MINRES. An iteration takes one
    product and three all-reduces of a number, or four with a preconditioner.

    The other arguments and the results are those of :func:`cg`.

    Parameters
    ----------
    rtol : float, optional
        As in SciPy, it stops when the residual ``r`` is below ``rtol * norm(A) * norm(x)``, or
        ``A @ r`` below ``rtol * norm(A) * norm(r)``. That is looser than the rule of :func:`cg`.
    shift : float, optional
        Solve with this subtracted from the diagonal.
    maxiter : int, optional
        By default five times the number of unknowns.
    show : bool, optional
        Print a line for each iteration, on the first rank.
    check : bool, optional
        First test that ``A`` and ``M`` are Hermitian.
    """
    method = partial(iterate_minres, callback=callback, show=show, check=check, by_residual=False)
    solver = Solver("minres", method, iterate_minres, _general, rtol, 0.0, maxiter, 5, shift)
    return solver.solve(A, b, x0, M)
