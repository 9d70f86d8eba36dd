"""The iterations of GMRES and MINRES. Each rank solves their small least-squares problems alike."""

import math
from typing import Any

import numpy as np

from hpctensor.core.distribute import print0
from hpctensor.core.tensor import DTensor
from hpctensor.jit import jit
from hpctensor.ops.create.creation import zeros_like
from hpctensor.scipy.sparse.linalg.basis import Basis, Small
from hpctensor.scipy.sparse.linalg.pullback import Product
from hpctensor.scipy.sparse.linalg.system import Callback, System, inner, norm, root


class _Hessenberg:
    """The least-squares problem of one GMRES cycle, kept triangular by Givens rotations."""

    def __init__(self, start: float) -> None:
        self._columns: list[list[Any]] = []
        self._rotations: list[tuple[Any, Any]] = []
        self._target: list[Any] = [start]

    def add(self, column: list[Any], below: float) -> float:
        """Add a column with its entry below the diagonal, and return the norm of the residual."""
        for i, (c, s) in enumerate(self._rotations):
            top, bottom = column[i : i + 2]
            column[i : i + 2] = c.conjugate() * top + s * bottom, c * bottom - s * top
        size = math.hypot(abs(column[-1]), below)
        c, s = (column[-1] / size, below / size) if size else (1.0, 0.0)
        self._rotations.append((c, s))
        self._columns.append([*column[:-1], size])
        last = self._target.pop()
        self._target += c.conjugate() * last, -s * last
        return float(abs(self._target[-1]))

    def solution(self) -> Small:
        """Return the weights of the basis. A vector that the operator annihilates gets none."""
        weights = self._target[:-1]
        for j, column in reversed(list(enumerate(self._columns))):
            weights[j] = weights[j] / column[j] if column[j] else 0.0
            weights[:j] = [
                w - weights[j] * entry for w, entry in zip(weights, column[:j], strict=False)
            ]
        return np.array(weights)


def iterate_gmres(
    system: System, restart: int = 20, callback: Callback = None, callback_type: str | None = None
) -> int:
    """Run restarted GMRES, preconditioned on the left."""
    x, r, goal = system.x, system.residual(), system.goal
    if (size := norm(r)) < goal or not size:
        return 0
    restart = min(restart, x.size)
    basis, steps = Basis(x.spec, restart + 1), 0
    # A cycle sees only the preconditioned residual. Its goal for that follows SciPy's rule: it
    # tightens whenever it was met and the true residual still missed its own.
    caution = 1.0
    cycle_goal = norm(system.precondition(system.b)) * min(caution, goal / system.b_norm)
    for _ in range(system.maxiter):
        _, estimate = basis.append(0, system.precondition(r))
        if not estimate > 0:
            break
        problem, below, spent = _Hessenberg(estimate), 0.0, False
        for j in range(restart):
            product = system.A(basis[j])
            # The copy outlasts a preconditioner that writes to the operator's buffer.
            product = product if system.M is None else system.M(product.copy())
            column, below = basis.append(j + 1, product)
            estimate, steps = problem.add(column.tolist(), below), steps + 1
            if callback is not None and callback_type != "x":
                callback(estimate / system.b_norm)
            spent = callback_type == "legacy" and steps == system.maxiter
            if spent or not estimate > cycle_goal or not below:
                break
        x += basis.combination(problem.solution())
        r = system.b - system.A(x)
        size = norm(r)
        if callback is not None and callback_type == "x":
            callback(x)
        if size <= goal:
            return 0
        if spent or not below or not math.isfinite(size):
            break
        caution = max(caution / 4, system.eps) if estimate <= cycle_goal else min(1.5 * caution, 1)
        cycle_goal = estimate * min(caution, goal / size)
    return system.maxiter


@jit
def _subtract_older(older: DTensor, product: DTensor, v: DTensor, weight: float) -> Any:
    older[...] = product - weight * older
    return (v.conj() * older).sum()


@jit
def _subtract_last(new: DTensor, last: DTensor, weight: float) -> Any:
    new -= weight * last
    return (new.conj() * new).sum()


@jit
def _step(x: Any, older: Any, last: Any, v: Any, z: Any, weights: tuple[float, ...]) -> Any:
    far, near, scale, length, inverse = weights
    older[...] = (v - far * older - near * last) * scale
    x += length * older
    v[...] = z * inverse
    return (x.conj() * x).sum()


def _require_hermitian(product: Product, x: DTensor, eps: float, what: str) -> None:
    once = product(x).copy()
    square, other = inner(once, once).item(), inner(x, product(once)).item()
    if abs(square - other) > (abs(square) + eps) * eps ** (1 / 3):
        raise ValueError(f"minres: non-symmetric {what}")


def iterate_minres(
    system: System,
    callback: Callback = None,
    *,
    show: bool = False,
    check: bool = False,
    by_residual: bool = True,
) -> int:
    """Run MINRES: Lanczos' recurrence, with a QR factorisation of its tridiagonal matrix.

    It stops when the residual has shrunk by ``rtol``, if ``by_residual``. Otherwise it follows
    SciPy, which compares the residual with ``norm(A) * norm(x)`` and accepts a least-squares solution.
    """
    x, r, eps = system.x, system.residual(), system.eps

    def preconditioned(r: DTensor, square: DTensor, error: str) -> tuple[DTensor, float]:
        z = system.precondition(r)
        if (value := (square if z is r else inner(r, z)).item().real) < 0:
            raise ValueError(f"minres: {error}")
        return z, math.sqrt(value)

    z, start = preconditioned(r, inner(r, r), "indefinite preconditioner")
    if not start:
        return 0
    v = z * (1 / start)
    if check:
        _require_hermitian(system.A, v * start, eps, "matrix")
        _require_hermitian(system.precondition, r, eps, "preconditioner")
    r_older, w, w_older = (zeros_like(r) for _ in range(3))
    beta = beta_before = residual = start
    # The last two rotations, and the entry above the diagonal in the next column.
    (c_older, s_older), (c, s), above = (1.0, 0.0), (1.0, 0.0), 0.0
    matrix_norm, smallest, largest = 0.0, math.inf, 0.0
    for step in range(1, system.maxiter + 1):
        alpha = _subtract_older(r_older, system.A(v), v, beta / beta_before).item().real
        square = _subtract_last(r_older, r, alpha / beta)
        r, r_older, beta_before = r_older, r, beta
        z, beta = preconditioned(r, square, "non-symmetric matrix, or indefinite preconditioner")

        far, near = s_older * above, c_older * above
        near, diagonal = c * near + s * alpha, c * alpha - s * near
        image = math.hypot(diagonal, c * beta)  # The norm of A @ r, over that of r.
        pivot = math.hypot(diagonal, beta) or eps
        (c_older, s_older), (c, s), above = (c, s), (diagonal / pivot, beta / pivot), beta
        weights = far, near, 1 / pivot, c * residual, 1 / beta if beta else 0.0
        x_norm = root(_step(x, w_older, w, v, z, weights))
        w, w_older, residual = w_older, w, -s * residual

        matrix_norm = math.hypot(matrix_norm, alpha, beta, 0 if by_residual else beta_before)
        smallest, largest = min(smallest, pivot), max(largest, pivot)
        if show:
            print0(f"minres {step:6}: residual {abs(residual):.3e}, norm(x) {x_norm:.3e}")
        if callback is not None:
            callback(x)
        if not math.isfinite(x_norm):
            break
        tolerance, scale = max(system.rtol, eps / 2), matrix_norm * x_norm
        singular = smallest <= 10 * eps * largest
        if by_residual:
            if abs(residual) <= tolerance * start and c:
                return 0
            if singular or image <= eps * matrix_norm:
                break
        elif abs(residual) <= tolerance * scale and scale and c:
            return 0
        elif image <= tolerance * matrix_norm or singular or eps * scale >= start:
            system.is_unsolved = True
            return 0
    return system.maxiter
