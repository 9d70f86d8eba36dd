"""Products, factorisations and Fourier transforms on CuPy's arrays, with NumPy's rules and errors."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import cupyx
import numpy as np

from hpctensor_kernels.cosines import CosineTransform
from hpctensor_kernels.cpu import blas, convolution, pooling, solvers, sparse
from hpctensor_kernels.cuda import windows
from hpctensor_kernels.cuda.sparse import Product
from hpctensor_kernels.cuda.ufuncs import Array
from hpctensor_kernels.tap_convolution import TapConvolution


def _raising(function: Callable[..., Any]) -> Callable[..., Any]:
    """Unless it is asked to, CuPy doesn't look at cuSOLVER's status."""

    def checked(*args: Any, **options: Any) -> Any:
        with cupyx.errstate(linalg="raise"):
            return function(*args, **options)

    return checked


def _matmul(a: Array, b: Array, out: Array = None, dtype: Any = None) -> Array:
    dtype = np.result_type(a.dtype, b.dtype) if dtype is None else dtype
    return cupy.matmul(a.astype(dtype, copy=False), b.astype(dtype, copy=False), out=out)


def _add_product(target: Array, a: Array, b: Array, sign: int = 1) -> None:
    if target.size and a.shape[-1]:
        a, b = (x.astype(target.dtype, copy=False) for x in (a, b))
        blas.add_in_strips(target, a, b, sign)


def _solve(a: Array, b: Array) -> Array:
    """CuPy doesn't broadcast stacks."""
    if b.ndim > 1:
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (cupy.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, b))
    if not a.size or not b.size:
        return cupy.empty(b.shape if b.ndim > 1 else a.shape[:-1], a.dtype)
    return cupy.linalg.solve(a, b)


def _cholesky(a: Array, upper: bool = False) -> Array:
    return cupy.linalg.cholesky(a.mT).mT if upper else cupy.linalg.cholesky(a)


def _svd(a: Array, full_matrices: bool, compute_uv: bool, hermitian: bool) -> Any:
    if cupy.isnan(a).any():
        raise np.linalg.LinAlgError("SVD did not converge")
    if not hermitian:
        return cupy.linalg.svd(a, full_matrices, compute_uv)
    if not compute_uv:
        return cupy.sort(abs(cupy.linalg.eigvalsh(a)))[..., ::-1]
    values, vectors = cupy.linalg.eigh(a)
    order = abs(values).argsort()[..., ::-1]
    values = cupy.take_along_axis(values, order, -1)
    u = cupy.take_along_axis(vectors, order[..., None, :], -1)
    return u, abs(values), (u * cupy.copysign(1.0, values)[..., None, :]).mT.conj()


def _of_finite(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    def checked(a: Array) -> Any:
        if not cupy.isfinite(a).all():
            raise np.linalg.LinAlgError("Array must not contain infs or NaNs")
        return function(a)

    return checked


def _solve_triangular(
    a: Array, b: Array, trans: str = "N", lower: bool = False, unit: bool = False
) -> Array:
    import cupyx.scipy.linalg

    return cupyx.scipy.linalg.solve_triangular(a, b, trans, lower, unit) if b.size else b


def _factor_panel(panel: Array) -> "np.ndarray[Any, Any]":
    import cupyx.scipy.linalg

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Of a zero pivot.
        panel.T[...], pivots = cupyx.scipy.linalg.lu_factor(panel.T, check_finite=False)
    return np.asarray(pivots.get())


def _swap_columns(rows: Array, pivots: "np.ndarray[Any, Any]", start: int, stop: int) -> None:
    sources: dict[int, int] = {}
    for i, j in enumerate(pivots[start:stop].tolist(), start):
        sources[i], sources[j] = sources.get(j, j), sources.get(i, i)
    rows[:, list(sources)] = rows[:, list(sources.values())]


def _transform(name: str, block: Array, n: int, dim: int, norm: str, overwrite: bool) -> Array:
    dtype, to_real = np.result_type(block.dtype, 1j), name in ("irfft", "hfft")
    if not block.size:
        length = n // 2 + 1 if name in ("rfft", "ihfft") else n
        shape = (*block.shape[:dim], length, *block.shape[dim + 1 :])
        return cupy.zeros(shape, np.finfo(dtype).dtype if to_real else dtype)
    if to_real:
        # NumPy ignores the imaginary parts that a real signal's spectrum can't have. cuFFT doesn't.
        block = block.astype(dtype, copy=not overwrite)
        cupy.moveaxis(block.imag, dim, 0)[: n // 2 + 1 : n if n % 2 else n // 2] = 0
    return getattr(cupy.fft, name)(block, n, dim, norm)


def _cosine_transform(work: CosineTransform, block: Array, dim: int, overwrite: bool) -> Array:
    """CuPy has only types 2 and 3, and no ``orthogonalize``."""
    kept = (*[slice(None)] * dim, slice(work.n))

    def fft(terms: Array) -> Array:
        return _transform("fft", terms, work.period, dim, "backward", True)[kept]

    block = block[kept]
    return work.through_fft(block, dim, fft, cupy.arange(block.shape[dim]), cupy.arange(work.n))


COUNTERPARTS: dict[Any, Callable[..., Any]] = {
    np.matmul: _matmul,
    blas.add_product: _add_product,
    np.linalg.solve: _raising(_solve),
    np.linalg.inv: _raising(cupy.linalg.inv),
    np.linalg.cholesky: _raising(_cholesky),
    np.linalg.svd: _raising(_svd),
    np.linalg.eigh: _raising(cupy.linalg.eigh),
    np.linalg.eigvalsh: _raising(cupy.linalg.eigvalsh),
    np.linalg.eig: _raising(_of_finite(cupy.linalg.eig)),
    np.linalg.eigvals: _raising(_of_finite(cupy.linalg.eigvals)),
    solvers.solve_triangular: _solve_triangular,
    solvers.factor_panel: _factor_panel,
    solvers.swap_columns: _swap_columns,
    solvers.transform: _transform,
    sparse.Product: Product,
    convolution.products: partial(TapConvolution, cupy),
    pooling.sums: windows.sums,
    pooling.maxima: windows.maxima,
    solvers.cosine_transform: _cosine_transform,
}
