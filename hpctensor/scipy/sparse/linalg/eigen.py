"""SciPy's ``eigsh``: its arguments, its spectral transformations, and the gradient of its values."""

import warnings
from collections.abc import Callable
from operator import index
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse.linalg import ArpackError, ArpackNoConvergence

from hpctensor.autograd.custom_gradients import without_gradient
from hpctensor.autograd.tape import attach
from hpctensor.autograd.transforms import no_grad
from hpctensor.core.operands import as_tensor
from hpctensor.core.state import STATE, unrecorded, user_frame
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.linalg import inv
from hpctensor.ops.contract.products import vdot
from hpctensor.ops.create.creation import zeros_like
from hpctensor.ops.shape.axes import moveaxis
from hpctensor.ops.shape.diagonals import eye
from hpctensor.random import default_rng
from hpctensor.scipy import sparse
from hpctensor.scipy.linalg import eigh
from hpctensor.scipy.parameters import mesh_for
from hpctensor.scipy.sparse.linalg.basis import Small
from hpctensor.scipy.sparse.linalg.direct import splu
from hpctensor.scipy.sparse.linalg.lanczos import Lanczos, ranked
from hpctensor.scipy.sparse.linalg.minimal_residuals import iterate_minres
from hpctensor.scipy.sparse.linalg.operator import (
    LinearOperator,
    aslinearoperator,
    common_shape,
)
from hpctensor.scipy.sparse.linalg.pullback import Product, history_of
from hpctensor.scipy.sparse.linalg.system import (
    System,
    layout_of,
    norm,
    placed,
    product_in,
    vector_for,
    working_dtype,
)

_NO_VECTORS = "eigsh: the eigenvectors have no gradient: .detach() them"
_WHICH = "LM", "SM", "LA", "SA", "BE"


class _Transformed(NamedTuple):
    """The operator that Lanczos sees, its inner product, and the way back from its eigenvalues."""

    operator: Product
    B: Product | None
    original: Callable[[Small], Small]


def eigsh(
    A: Any,
    k: int = 6,
    M: Any = None,
    sigma: Any = None,
    which: str = "LM",
    v0: Any = None,
    ncv: int | None = None,
    maxiter: int | None = None,
    tol: float = 0,
    return_eigenvectors: bool = True,
    Minv: Any = None,
    OPinv: Any = None,
    mode: str = "normal",
    rng: Any = None,
) -> Any:
    """Find ``k`` eigenpairs of ``A @ x == w * M @ x`` for Hermitian ``A`` and ``M``, by thick-restart
    Lanczos. A step takes one product, and two all-reduces of up to ``ncv`` numbers.

    Repeated eigenvalues are found as often as they occur, which takes a further search.

    Parameters
    ----------
    A, M : matrix or LinearOperator
    k : int, optional
    sigma : float, optional
        Find eigenvalues near this, by shift-invert. ``which`` then refers to ``1 / (w - sigma)``.
    which : {"LM", "SM", "LA", "SA", "BE"}, optional
        The largest or smallest, in magnitude or algebraically, or those at both ends.
    v0 : tensor or array_like, optional
        The start. By default it is random, and the same on any number of ranks.
    ncv : int, optional
        The number of vectors in the basis, by default ``max(2 * k + 1, 20)``.
    maxiter : int, optional
        The number of restarts, after which every rank raises ``ArpackNoConvergence``.
    tol : float, optional
        The relative accuracy. 0 means that of the dtype.
    return_eigenvectors : bool, optional
    Minv, OPinv : matrix or LinearOperator, optional
        The inverse of ``M``, or with ``sigma`` that of ``A - sigma * M``. By default a dense matrix
        is inverted, a sparse one goes to ``splu``, and an operator is solved by MINRES in each step.
    mode : {"normal", "buckling", "cayley"}, optional
        SciPy's transformations for ``sigma``.
    rng : seed or generator, optional

    Returns
    -------
    w : tensor
        The eigenvalues, replicated. They have a gradient.
    v : tensor
        The vectors or fields, along a last dim.
    """
    given = A, M
    with mesh_for(v0, A, M, OPinv, Minv) as mesh:
        A, M, Minv, OPinv = (x if x is None else aslinearoperator(x) for x in (A, M, Minv, OPinv))
    shape, n, k = A.input_shape, A.shape[0], index(k)
    for other in filter(None, (A, M, Minv, OPinv)):
        for side in other.input_shape, other.output_shape:
            common_shape(shape, side, "eigsh: the matrices must be square, and of one size")
    if k <= 0:
        raise ValueError(f"eigsh: k must be greater than 0, not {k}")
    if k >= n:
        return _all_pairs(*given, mesh, return_eigenvectors)
    ncv = min(max(2 * k + 1, 20) if ncv is None else index(ncv), n)
    maxiter = 10 * n if maxiter is None else int(maxiter)
    for wrong, message in (
        (which not in _WHICH, f"which must be one of {_WHICH}, not {which!r}"),
        (mode not in ("normal", "buckling", "cayley"), f"unrecognized mode {mode!r}"),
        (ncv <= k, f"ncv must be greater than k, but they are {ncv} and {k}"),
        (maxiter <= 0, f"maxiter must be positive, not {maxiter}"),
        (sigma is None and OPinv is not None, "OPinv needs sigma"),
        (Minv is not None and (M is None or sigma is not None), "Minv needs M, and no sigma"),
        (sigma is not None and complex(sigma).imag, "sigma must be real"),
    ):
        if wrong:
            raise ValueError(f"eigsh: {message}")
    sigma = None if sigma is None else complex(sigma).real
    dtype = working_dtype(A.dtype or float, M and M.dtype)
    v0 = None if v0 is None else vector_for(A, as_tensor(v0, mesh), "eigsh", "v0")
    fits = v0 is not None and v0.shape == shape and not v0.spec.is_replicated
    start = v0.spec.replace(dtype=dtype) if fits else DTensorSpec(mesh, None, shape, dtype)

    with unrecorded("eigsh", mesh):
        with no_grad():
            spec = layout_of(A, start)
            if v0 is not None and not norm(v0 := placed(v0, spec)):
                raise ArpackError(-9, {-9: "the starting vector is zero"})
            inverse = _inverse(*given, sigma, spec) if (Minv or OPinv) is None else Minv or OPinv
            problem = _transformed(A, M, inverse, sigma, mode, spec, float(tol))
            seed = rng.bit_generator if isinstance(rng, np.random.Generator) else rng
            generator = default_rng(0 if seed is None else seed)
            search = Lanczos(
                *problem[:2], spec, k, which, ncv, float(tol), generator, sigma is not None
            )
            converged = search.run(v0, maxiter)
            search.standardise()
            values = problem.original(search.values)
            order = np.argsort(values, kind="stable")
            if converged and not return_eigenvectors and sigma is None and which != "BE":
                order = ranked(values, which)[::-1]  # As ARPACK leaves them.
            w = as_tensor(values[order].astype(np.finfo(spec.dtype).dtype), mesh).copy()
            v = moveaxis(search.basis.combination(np.eye(len(order))[order]), 0, -1)
            del search
            v = v.copy("C")
        if not converged:
            message = f"No convergence ({maxiter} iterations, {len(w)}/{k} eigenvectors converged)"
            raise ArpackNoConvergence(message, w, v)
        if STATE.recording:
            _record(A, M, w, v, spec, buckling=mode == "buckling" and sigma is not None)
    return (w, v) if return_eigenvectors else w


def _is_dense(*matrices: Any) -> bool:
    return all(x is None or isinstance(x, DTensor | np.ndarray) for x in matrices)


def _all_pairs(A: Any, M: Any, mesh: Any, vectors: bool) -> Any:
    warnings.warn("eigsh: k >= N, so eigh is tried instead", RuntimeWarning, user_frame()[1])
    if not _is_dense(A, M):
        raise TypeError("eigsh: k >= N needs dense matrices: reduce k")
    return eigh(as_tensor(A, mesh), M, eigvals_only=not vectors)


def _inverse(A: Any, M: Any, sigma: float | None, spec: DTensorSpec) -> LinearOperator | None:
    """Return the inverse of ``M`` or of ``A - sigma * M``, if those are all dense or all sparse."""
    mesh, parts = spec.mesh, [x for x in (None if sigma is None else A, M) if x is not None]
    if parts and all(map(sparse.issparse, parts)):
        first, *mass = (sparse.csr_array(x, mesh=mesh).astype(spec.dtype) for x in parts)
        if sigma:
            with mesh:
                first = first - sigma * (mass or [sparse.eye_array(spec.size, dtype=spec.dtype)])[0]
        return splu(first)
    if parts and _is_dense(*parts):
        dense, *rest = (as_tensor(x, mesh).astype(spec.dtype) for x in parts)
        if sigma:
            dense -= sigma * (rest or [eye(spec.size, dtype=spec.dtype, mesh=mesh)])[0]
        return aslinearoperator(inv(dense))
    return None


def _transformed(
    A: LinearOperator,
    M: LinearOperator | None,
    inverse: LinearOperator | None,
    sigma: float | None,
    mode: str,
    spec: DTensorSpec,
    tol: float,
) -> _Transformed:
    """Return SciPy's transformation. A product is copied if the next may write to its buffer."""
    a, m = product_in(A, spec), None if M is None else product_in(M, spec)
    known = None if inverse is None else product_in(inverse, spec)
    if sigma is None:
        if m is None:
            return _Transformed(a, None, lambda w: w)
        solve = known or _solver(m, "M", "Minv", tol)
        return _Transformed(lambda x: solve(a(x).copy()), m, lambda w: w)

    def plus_mass(x: DTensor, weight: float) -> Any:
        return weight * (x if m is None else m(x)) + a(x)

    solve = known or _solver(lambda x: plus_mass(x, -sigma), "A - sigma * M", "OPinv", tol)
    if mode == "buckling":
        return _Transformed(lambda x: solve(a(x).copy()), a, lambda w: sigma * w / (w - 1))
    if mode == "cayley":
        return _Transformed(
            lambda x: solve(plus_mass(x, sigma)), m, lambda w: sigma * (w + 1) / (w - 1)
        )
    return _Transformed(
        lambda x: solve(x if m is None else m(x).copy()), m, lambda w: sigma + 1 / w
    )


def _solver(product: Product, matrix: str, argument: str, tol: float) -> Product:
    """Return a solve by MINRES, which is refined until the true residual is small or stagnates."""

    def solve(b: DTensor) -> DTensor:
        eps, x, r = float(np.finfo(b.dtype).eps), zeros_like(b), b
        rtol, size = max(min(tol / 100, 1e-4), eps), norm(b)
        goal, most = rtol * size, max(100 * rtol, eps**0.25) * size
        while size > 100 * goal or (size and r is b):
            system = System(product, None, r, zeros_like(b), True, goal / size, 0, 20 * b.size)
            failed = iterate_minres(system)
            x += system.x
            r, before = b - product(x), size
            size = norm(r)
            if failed or not size < before / 100:
                break
        if not size <= most:
            raise ValueError(
                f"eigsh: MINRES could not invert {matrix}. If that is not singular, pass {argument}"
            )
        return x

    return solve


def _record(
    A: LinearOperator,
    M: LinearOperator | None,
    w: DTensor,
    v: DTensor,
    spec: DTensorSpec,
    buckling: bool,
) -> None:
    """Give the eigenvalues a history: each changes by ``vdot(x, (dA - w * dM) @ x) / vdot(x, M @ x)``."""
    values = w.numpy()
    scales = values if buckling else np.ones_like(values)  # There, A gives the vectors' norm.
    edges, terms = [], []
    for operator, weights in (A, scales), (M, -values * scales):
        for i in range(len(values) if operator else 0):
            assert operator is not None
            x = placed(v[..., i], spec)
            if (edge := history_of(product_in(operator, spec)(x))) is None:
                break
            edges.append(edge)
            terms.append((i, float(weights[i]), x))

    def backward(of_values: Any, of_vectors: Any) -> list[Any]:
        if of_vectors is not None:
            raise NotImplementedError(_NO_VECTORS)
        return [of_values[i] * weight * x for i, weight, x in terms]

    def forward(*slopes: Any) -> list[Any]:
        total = zeros_like(w)
        for (i, weight, x), slope in zip(terms, slopes, strict=True):
            if slope is not None:
                total[i] += weight * vdot(x, slope).real
        first = without_gradient("eigsh has no second derivative", total, w)
        return [first, NotImplementedError(_NO_VECTORS)]

    if edges:
        attach("eigsh", [w, v], edges, backward, forward=forward)
