"""The gradients of the factorisations, as formulas in their factors. None assembles a tall matrix."""

from typing import Any

import numpy as np

from hpctensor.autograd.custom_gradients import PROVIDED, differentiable_if, without_gradient
from hpctensor.autograd.tape import wanted
from hpctensor.autograd.transforms import no_grad
from hpctensor.core.dispatch import apply
from hpctensor.core.table import FUNCTIONS
from hpctensor.core.tensor import DTensor
from hpctensor.ops.contract.products import conjugated
from hpctensor.ops.create.creation import arange, zeros_like
from hpctensor.ops.elementwise.operators import where
from hpctensor.ops.shape.diagonals import diagonal, tril, triu
from hpctensor.ops.shape.joining import concatenate


def H(x: DTensor) -> Any:
    """Return the conjugate transposes of matrices."""
    return conjugated(x).mT


def filled(gradients: Any, results: Any) -> list[Any]:
    """Return gradients with zeros for the results that had none."""
    return [zeros_like(x) if g is None else g for g, x in zip(gradients, results, strict=True)]


def _on_diagonal(values: DTensor, others: Any) -> Any:
    index = arange(values.shape[-1], mesh=values.mesh)
    return where(index[:, None] == index, values[..., None, :], others)


def _diagonal(x: DTensor) -> DTensor:
    return diagonal(x, 0, -2, -1)


def _over_gaps(x: DTensor, values: Any) -> Any:
    """Divide element ``i, j`` by ``values[j] - values[i]``, and leave the diagonal."""
    return x / _on_diagonal(0 * values + 1, values[..., None, :] - values[..., None])


def _distinct(name: str, vectors: DTensor, values: DTensor) -> DTensor:
    """Return the vectors for the gradient of values. Its derivatives raise if any values repeat."""
    if not wanted(vectors):
        return vectors
    with no_grad():
        least = 1e-10 * abs(values).max(-1, keepdims=True, initial=0)[..., None]
        near = abs(values[..., None, :] - values[..., None]) <= least
    message = f"{name} has no second derivative where its values repeat"
    return differentiable_if(vectors, near.sum() <= values.size, message)


def _divided(x: Any, triangle: DTensor, lower: bool) -> Any:
    """Return ``inv(H(triangle)) @ x``."""
    return FUNCTIONS["linalg.solve_triangular"](triangle, x, "C", lower, check_finite=False)


def folded(g: DTensor, lower: bool = True) -> Any:
    """Turn the gradient of a Hermitian matrix into that of the one triangle which was read."""
    both = g + H(g)
    return _on_diagonal(_diagonal(g).real, tril(both) if lower else triu(both))


def _provided(g: DTensor, holds: DTensor, message: str) -> Any:
    return apply(PROVIDED, g, holds.all(), error=NotImplementedError, message=message)


def _phase_free(name: str, g: Any, turns: DTensor, *gradients: DTensor) -> Any:
    """Refuse a loss that changes as a complex vector turns, since LAPACK's choice of phase is arbitrary."""
    if g.dtype.kind != "c":
        return g
    size = sum(abs(x).max((-2, -1), initial=0) for x in gradients)
    message = f"{name} has no gradient for a loss that depends on the phases of its complex vectors"
    # The loss may have been worked out in single precision.
    return _provided(g, ~(abs(turns.imag).max(-1, initial=0) > 1e-4 * size), message)


def leading(name: str, g: DTensor, count: int) -> Any:
    """Return the gradient of the columns that a matrix determines. The others must have none."""
    if g.shape[-1] == count:
        return g
    message = (
        f"{name} has no gradient for the vectors that only complete a basis: use the reduced form"
    )
    kept = _provided(g[..., :count], g[..., count:] == 0, message)
    return without_gradient(message, kept, g)  # Their tangents would otherwise seem to be zero.


def from_cholesky(g: DTensor, out: DTensor, upper: bool) -> Any:
    """Return the gradient of the triangle that was read."""
    g, factor = (H(g), H(out)) if upper else (g, out)
    inner = H(factor) @ tril(g)
    inner = _on_diagonal(_diagonal(inner) / 2, tril(inner))
    return folded(_divided(H(_divided(inner, factor, True)), factor, True), not upper)


def from_qr(gq: Any, gr: Any, q: DTensor, r: DTensor) -> Any:
    """Return the gradient of a matrix of full rank, from those of its reduced factors."""
    k = q.shape[-1]
    if r.shape[-1] > k:  # The columns after the first square are only projected on Q.
        rest = gr[..., k:]
        first = from_qr(gq + q @ (r[..., k:] @ H(rest)), gr[..., :k], q, r[..., :k])
        return concatenate([first, q @ rest], -1)
    inner = triu(triu(gr) @ H(r) - H(q) @ gq)
    inner = _on_diagonal(_diagonal(inner).real, inner + H(inner))
    solve = FUNCTIONS["linalg.solve_triangular"]
    return H(solve(r, H(q @ inner + gq), check_finite=False))


def from_eigh(gw: Any, gv: Any, w: DTensor, v: DTensor) -> Any:
    """Return the gradient of a Hermitian matrix. That of vectors needs distinct eigenvalues."""
    if gv is None:
        v = _distinct("eigh", v, w)
        return (v * gw[..., None, :]) @ H(v)
    inner = H(v) @ gv
    inner = _phase_free("eigh", inner, _diagonal(inner), gv)
    inner = _over_gaps(inner - H(inner), w) / 2
    return v @ _on_diagonal(zeros_like(w) if gw is None else gw, inner) @ H(v)


def from_eig(gw: Any, gv: Any, w: DTensor, v: DTensor) -> Any:
    """Return the gradient of a matrix with a basis of eigenvectors, each of length 1."""
    inner: Any = 0
    if gv is None:
        v = _distinct("eig", v, w)
    else:
        inner = H(v) @ gv
        inner = _phase_free("eig", inner, _diagonal(inner), gv)
        inner = _over_gaps(inner - H(v) @ (v * _diagonal(inner).real[..., None, :]), w.conj())
    inner = _on_diagonal(zeros_like(w) if gw is None else gw, inner)
    return FUNCTIONS["linalg.solve"](H(v), inner @ H(v))


def _outside(u: DTensor, vh: DTensor, inner: Any, left: Any, right: Any) -> Any:
    """Return ``u @ inner @ vh``, plus the parts of ``left @ vh`` and ``u @ right`` beyond both spans."""
    total = u @ (inner @ vh)
    if u.shape[-2] > u.shape[-1]:
        return total + (left - u @ (H(u) @ left)) @ vh
    if vh.shape[-1] > vh.shape[-2]:
        return total + u @ (right - (right @ H(vh)) @ vh)
    return total


def from_svd(gradients: Any, u: DTensor, s: DTensor, vh: DTensor) -> Any:
    """Return the gradient of a matrix. That of vectors needs distinct singular values above zero."""
    k = s.shape[-1]
    if gradients[0] is None and gradients[2] is None:
        return (_distinct("svd", u[..., :k], s) * gradients[1][..., None, :]) @ vh[..., :k, :]
    gu, gs, gvh = filled(gradients, (u, s, vh))
    gu, gvh, u, vh = leading("svd", gu, k), leading("svd", gvh.mT, k).mT, u[..., :k], vh[..., :k, :]
    left, right, rows, columns = H(u) @ gu, vh @ H(gvh), s[..., None], s[..., None, :]
    left = _phase_free("svd", left, _diagonal(left) + _diagonal(right), gu, gvh)
    if left.dtype.kind == "c":
        gs = gs + 1j * _diagonal(left).imag / s
    inner = _over_gaps((left - H(left)) * columns + rows * (right - H(right)), s * s)
    safe = where(s == 0, np.nan, s)
    return _outside(u, vh, _on_diagonal(gs, inner), gu / safe[..., None, :], gvh / safe[..., None])


def from_pinv(g: DTensor, u: DTensor, s: DTensor, vh: DTensor, f: DTensor) -> Any:
    """Return the gradient of a matrix from that of ``H(vh) * f @ H(u)``, where ``f`` is ``1 / s`` or 0.

    Only gaps between a value that is kept and one that is dropped divide, so values may repeat.
    """
    left, right = H(g) @ H(vh), H(u) @ H(g)
    inner = H(u) @ left
    (fi, fj), (si, sj) = ((x[..., None], x[..., None, :]) for x in (f, s))
    mixed = (fi == 0) != (fj == 0)
    even = where(mixed, (fi - fj) / where(mixed, si - sj, 1), -fi * fj)
    odd = where(mixed, (fi + fj) / where(mixed, si + sj, 1), fi * fj)
    inner = (even * (inner + H(inner)) + odd * (inner - H(inner))) / 2
    return _outside(u, vh, inner, left * (fj * fj), right * (fi * fi))


def from_full_pinv(g: DTensor, a: DTensor, inverse: DTensor) -> Any:
    """Return the gradient of a matrix of full rank, from that of its pseudo-inverse."""
    if a.shape[-2] < a.shape[-1]:
        return H(from_full_pinv(H(g), H(a), H(inverse)))
    total = -H(inverse) @ (g @ H(inverse))
    if a.shape[-2] == a.shape[-1]:
        return total
    spare = H(g) @ (inverse @ H(inverse))
    return total + spare - a @ (inverse @ spare)
