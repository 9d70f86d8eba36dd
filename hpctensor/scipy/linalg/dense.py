"""SciPy's spellings of ``hpctensor.linalg``. No ``overwrite_*`` ever overwrites, as SciPy allows."""

from typing import Any

import numpy as np

from hpctensor import linalg
from hpctensor.autograd.transforms import no_grad
from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.linalg.adjoints import H
from hpctensor.ops.elementwise.operators import isfinite, where
from hpctensor.ops.shape.diagonals import tril, triu
from hpctensor.scipy.linalg.operands import finite, lapack_operands
from hpctensor.scipy.unsupported import refuse
from hpctensor_kernels.dtypes import is_inexact

#: By SciPy's ``assume_a``: the lowest and the highest diagonal that is read, if not all are.
_BANDS: dict[str | None, tuple[int | None, int | None]] = {
    **dict.fromkeys([None, "gen", "general", "banded"], (None, None)),
    "diagonal": (0, 0),
    "tridiagonal": (-1, 1),
    "upper triangular": (0, None),
    "lower triangular": (None, 0),
}
_DEFINITE = "pos", "positive definite"


def _square(name: str, a: DTensor) -> DTensor:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"{name}: expected a square matrix, not shape {a.shape}")
    return a


def _mirrored(a: DTensor, lower: bool, hermitian: bool = True) -> Any:
    """Return the Hermitian or symmetric matrix that one triangle stands for."""
    strict = tril(a, -1) if lower else triu(a, 1)
    diagonal = triu(tril(a))
    return strict + (H(strict) + diagonal.real if hermitian else strict.mT + diagonal)


def _assumed(name: str, a: DTensor, structure: str | None, lower: bool) -> DTensor:
    """Return the matrix that ``assume_a`` makes of the entries that it reads."""
    if structure in ("sym", "symmetric", "her", "hermitian", *_DEFINITE):
        whole: DTensor = _mirrored(a, lower, not str(structure).startswith("sym"))
        return whole
    if structure not in _BANDS:
        raise ValueError(f"{name}: {structure!r} is not a recognized matrix structure")
    lowest, highest = _BANDS[structure]
    a = a if lowest is None else triu(a, lowest)
    return a if highest is None else tril(a, highest)


def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> DTensor:
    """Solve ``a @ x == b``. It communicates as ``ht.linalg.solve`` does."""
    a, b = lapack_operands("solve", check_finite, a, b)
    a = _assumed(
        "solve",
        _square("solve", a if a.size != 1 or a.ndim > 1 else a.reshape(1, 1)),
        assume_a,
        lower,
    )
    a, b = a.mT if transposed else a, b if b.ndim else b[None]
    if assume_a in _DEFINITE:
        return cho_solve((linalg.cholesky(a), True), b, check_finite=False)
    return linalg.solve(a, b)


def inv(
    a: Any,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    assume_a: str | None = None,
    lower: bool = False,
) -> DTensor:
    """Invert matrices. It communicates as ``ht.linalg.inv`` does."""
    a = _assumed("inv", _square("inv", *lapack_operands("inv", check_finite, a)), assume_a, lower)
    if assume_a in _DEFINITE:
        half = linalg.inv(linalg.cholesky(a))
        return linalg.matmul(H(half), half)
    return linalg.inv(a)


def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> DTensor:
    """Return determinants, in double precision. It communicates as ``ht.linalg.det`` does."""
    a = _square("det", *lapack_operands("det", check_finite, a))
    return linalg.det(a.astype(np.result_type(a.dtype, float), copy=False))


def norm(
    a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True
) -> DTensor:
    """Return a vector or matrix norm. It communicates as ``ht.linalg.norm`` does, and the 2-norm of a
    vector takes one more all-reduce, to keep its squares from overflowing.
    """
    x = finite("norm", as_tensor(a)) if check_finite else as_tensor(a)
    if x.ndim != 1 or ord not in (None, 2) or not is_inexact(x.dtype):
        return linalg.norm(x, ord, axis, keepdims)
    with no_grad():
        largest = abs(x).max(initial=np.finfo(x.dtype).tiny)
        scale = where(isfinite(largest), largest, 1)
    result: DTensor = linalg.norm(x / scale, ord, axis, keepdims) * scale
    return result


def cholesky(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> DTensor:
    """Return the Cholesky factor, by default the upper. It communicates as ``ht.linalg.cholesky`` does."""
    a = _square("cholesky", *lapack_operands("cholesky", check_finite, a))
    return linalg.cholesky(a, upper=not lower)


def cho_factor(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[DTensor, bool]:
    """Return the pair that :func:`cho_solve` takes. It communicates as :func:`cholesky` does."""
    return cholesky(a, lower, overwrite_a, check_finite), lower


def cho_solve(
    c_and_lower: tuple[Any, bool], b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> DTensor:
    """Solve with a Cholesky factor. It communicates as two calls of :func:`solve_triangular` do."""
    factor, lower = c_and_lower
    factor, x = lapack_operands("cho_solve", check_finite, factor, b)
    vector = x.ndim == 1
    x = x[:, None] if vector else x
    for trans in "NC" if lower else "CN":
        x = linalg.solve_triangular(factor, x, trans, lower, check_finite=False)
    return x[..., 0] if vector else x


def eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: str | None = None,
) -> Any:
    """Solve ``a @ v == w * b @ v`` for Hermitian matrices. A sharded matrix is assembled.

    All eigenvalues are computed, by one algorithm whatever the ``driver``, and a subset is cut from them.
    """
    if type != 1:
        refuse("eigh", f"type={type!r}")
    if driver not in (None, "ev", "evd", "evr", "evx", "gv", "gvd", "gvx"):
        raise ValueError(f"eigh: unknown driver {driver!r}")
    if subset_by_index is not None and subset_by_value is not None:
        raise ValueError("eigh: give subset_by_index or subset_by_value, not both")
    a, *mass = lapack_operands("eigh", check_finite, a, *[b] * (b is not None))
    n, triangle = _square("eigh", a).shape[-1], "L" if lower else "U"
    first, last = (0, n - 1) if subset_by_index is None else map(int, subset_by_index)
    if subset_by_index is not None and not 0 <= first <= last < n:
        raise ValueError(f"eigh: subset_by_index {subset_by_index} is not within 0 and {n - 1}")
    if mass:
        factor = linalg.cholesky(_mirrored(_square("eigh", *mass), lower))
        half = linalg.solve_triangular(factor, _mirrored(a, lower), lower=True, check_finite=False)
        a = linalg.solve_triangular(factor, H(half), lower=True, check_finite=False)
    w, v = (linalg.eigvalsh(a, triangle), None) if eigvals_only else linalg.eigh(a, triangle)
    if subset_by_value is not None:
        low, high = subset_by_value
        if a.ndim > 2:
            refuse("eigh", "subset_by_value for a stack of matrices")
        if not low < high:
            raise ValueError(f"eigh: subset_by_value {subset_by_value} must ascend")
        first, last = int((w <= low).sum()), int((w <= high).sum()) - 1
    w = w[..., first : last + 1]
    if v is None:
        return w
    v = v[..., first : last + 1]
    return w, linalg.solve_triangular(factor, v, "C", True, check_finite=False) if mass else v


def eigvalsh(a: Any, b: Any = None, **options: Any) -> DTensor:
    """Return the eigenvalues of :func:`eigh`, whose options it takes. A sharded matrix is assembled."""
    values: DTensor = eigh(a, b, eigvals_only=True, **options)
    return values


def svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    """Return the singular value decomposition. It communicates as ``ht.linalg.svd`` does."""
    if lapack_driver == "gesvd":
        refuse("svd", "lapack_driver='gesvd'", "leave it out")
    if lapack_driver != "gesdd":
        raise ValueError(f"svd: unknown lapack_driver {lapack_driver!r}")
    (a,) = lapack_operands("svd", check_finite, a)
    return linalg.svd(a, full_matrices, compute_uv)


def svdvals(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> DTensor:
    """Return the singular values. It communicates as ``ht.linalg.svd`` does."""
    return linalg.svdvals(*lapack_operands("svdvals", check_finite, a))


def qr(
    a: Any,
    overwrite_a: bool = False,
    lwork: int | None = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[DTensor, ...]:
    """Return the QR factors. It communicates as ``ht.linalg.qr`` does, so only "economic" stays sharded."""
    if pivoting or mode == "raw" or lwork not in (None, -1):
        refuse("qr", "pivoting, lwork or mode='raw'")
    if mode not in ("full", "economic", "r"):
        raise ValueError(f"qr: mode must be 'full', 'economic' or 'r', not {mode!r}")
    (a,) = lapack_operands("qr", check_finite, a)
    q, r = linalg.qr(a, "reduced" if mode == "economic" else "complete")
    return (r,) if mode == "r" else (q, r)


def pinv(
    a: Any,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    return_rank: bool = False,
    check_finite: bool = True,
) -> Any:
    """Return the pseudo-inverse. It communicates as ``ht.linalg.svd`` does."""
    if (atol or 0) < 0 or (rtol or 0) < 0:
        raise ValueError("pinv: atol and rtol must not be negative")
    (a,) = lapack_operands("pinv", check_finite, a)
    ratio: Any = max(a.shape[-2:]) * float(np.finfo(a.dtype).eps) if rtol is None else rtol
    with no_grad():
        if atol:
            largest = linalg.svdvals(a).max(-1, initial=0)
            ratio = ratio + atol / where(largest > 0, largest, 1)
        rank = linalg.matrix_rank(a, rtol=ratio) if return_rank else None
    inverse = linalg.pinv(a, rtol=ratio)
    return inverse if rank is None else (inverse, rank)
