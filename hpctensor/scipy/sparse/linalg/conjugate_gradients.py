"""The iterations of conjugate gradients, and of BiCGSTAB. Vector work is fused, and done in place."""

import math
from typing import Any

from hpctensor.core.tensor import DTensor
from hpctensor.jit import jit
from hpctensor.scipy.sparse.linalg.system import Callback, System, inner, root


@jit
def _turn(p: DTensor, z: DTensor, rho: DTensor, rho_before: DTensor) -> None:
    beta = rho / rho_before
    p[...] = z + beta * p


@jit
def _advance(x: DTensor, r: DTensor, p: DTensor, q: DTensor, rho: DTensor) -> Any:
    alpha = rho / (p.conj() * q).sum()
    x += alpha * p
    r -= alpha * q
    return (r.conj() * r).sum()


@jit
def _scaled_step(x: DTensor, r: DTensor, p: DTensor, q: DTensor, rho: DTensor, scale: Any) -> Any:
    """Advance and turn, with a diagonal preconditioner. It makes 12 passes over vectors, for 16."""
    alpha = rho / (p.conj() * q).sum()
    r -= alpha * q
    following = (r.conj() * scale * r).sum()
    beta = following / rho
    x += alpha * p
    p[...] = scale * r + beta * p
    return following, (r.conj() * r).sum()


def iterate_cg(system: System, callback: Callback = None) -> int:
    """Run preconditioned conjugate gradients."""
    x, r = system.x, system.residual()
    p, square = None, inner(r, r)
    rho = square
    for _ in range(system.maxiter):
        size = root(square)
        if size < system.goal or not size:
            return 0
        if not math.isfinite(size):
            break
        if p is None or system.scale is None:
            z = system.precondition(r)
            rho_before, rho = rho, square if z is r else inner(r, z)
            if p is None:
                p = z.copy()
            else:
                _turn(p, z, rho, rho_before)
            del z  # The product can have its memory.
        if system.scale is None:
            square = _advance(x, r, p, system.A(p), rho)
        else:
            rho, square = _scaled_step(x, r, p, system.A(p), rho, system.scale)
        if callback is not None:
            callback(x)
    return system.maxiter


@jit
def _stabilised_turn(p: DTensor, r: DTensor, v: DTensor, beta: DTensor, omega: DTensor) -> None:
    p[...] = r + beta * (p - omega * v)


@jit
def _keep(v: DTensor, product: DTensor, shadow: DTensor) -> Any:
    v[...] = product
    return (shadow.conj() * product).sum()


@jit
def _half_step(x: DTensor, r: DTensor, direction: DTensor, v: DTensor, alpha: DTensor) -> Any:
    x += alpha * direction
    r -= alpha * v
    return (r.conj() * r).sum()


@jit
def _minimise(x: DTensor, r: DTensor, direction: DTensor, t: DTensor) -> Any:
    omega = (t.conj() * r).sum() / (t.conj() * t).sum()
    x += omega * direction
    r -= omega * t
    return omega, (r.conj() * r).sum()


def iterate_bicgstab(system: System, callback: Callback = None) -> int:
    """Run BiCGSTAB, preconditioned on the right."""
    x, r = system.x, system.residual()
    shadow, p, v = r.copy(), r.copy(), r.copy()
    square, tiny = inner(r, r), system.eps**2
    before: Any = None

    def direction_of(vector: DTensor) -> DTensor:
        # It has to outlast a product, which may write to the preconditioner's buffer.
        return vector if system.M is None else system.M(vector).copy()

    for _ in range(system.maxiter):
        size = root(square)
        if size < system.goal or not size:
            return 0
        if not math.isfinite(size):
            break
        rho = inner(shadow, r)
        # Relative to b, so that its units can't make a breakdown.
        if abs(rho.item()) < tiny * min(system.b_norm, 1.0) ** 2:
            return -10
        if before is not None:
            rho_before, alpha, omega = before
            if abs(omega.item()) < tiny:
                return -11
            _stabilised_turn(p, r, v, (rho / rho_before) * (alpha / omega), omega)
        direction = direction_of(p)
        slope = _keep(v, system.A(direction), shadow)
        if not slope.item():
            return -11
        alpha = rho / slope
        size = root(_half_step(x, r, direction, v, alpha))
        if size < system.goal or not size:
            return 0
        direction = direction_of(r)
        omega, square = _minimise(x, r, direction, system.A(direction))
        before = rho, alpha, omega
        if callback is not None:
            callback(x)
    return system.maxiter
