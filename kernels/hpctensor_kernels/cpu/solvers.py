"""SciPy's transforms, and the steps of a factorisation. SciPy loads on first use."""

from typing import Any

import numpy as np

from hpctensor_kernels.cosines import CosineTransform
from hpctensor_kernels.cpu import threads


def transform(name: str, block: Any, n: int, dim: int, norm: str, overwrite: bool) -> Any:
    """Apply the 1-D Fourier transform that has this name in ``numpy.fft``."""
    import scipy.fft

    return getattr(scipy.fft, name)(block, n, dim, norm, overwrite, threads.count)


def cosine_transform(work: CosineTransform, block: Any, dim: int, overwrite: bool) -> Any:
    """Apply a 1-D discrete cosine or sine transform."""
    import scipy.fft

    return getattr(scipy.fft, work.name)(
        block, work.type, work.n, dim, work.norm, overwrite, threads.count, work.orthogonalize
    )


def solve_triangular(
    a: Any, b: Any, trans: str = "N", lower: bool = False, unit: bool = False
) -> Any:
    """Solve for matrices, or a vector, without checking that they are finite."""
    import scipy.linalg

    return (
        scipy.linalg.solve_triangular(a, b, trans, lower, unit, check_finite=False) if b.size else b
    )


def factor_panel(panel: Any) -> "np.ndarray[Any, Any]":
    """Overwrite a C-ordered panel with the LU factors of its transpose. The pivots are on the host."""
    from scipy.linalg import get_lapack_funcs

    panel.T[...], pivots, _ = get_lapack_funcs("getrf", dtype=panel.dtype)(
        panel.T, overwrite_a=True
    )
    return np.asarray(pivots)


def swap_columns(rows: Any, pivots: "np.ndarray[Any, Any]", start: int, stop: int) -> None:
    """Swap each column from ``start`` to ``stop`` of a C-ordered matrix with its pivot, in turn."""
    from scipy.linalg import get_lapack_funcs

    if len(rows):
        get_lapack_funcs("laswp", dtype=rows.dtype)(
            rows.T, pivots, start, stop - 1, overwrite_a=True
        )
