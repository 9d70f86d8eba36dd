"""The frequencies that go with a spectrum, and moving the zero frequency to its centre."""

from typing import Any

import numpy as np

from hpctensor.core.operands import as_tensor
from hpctensor.core.table import FUNCTIONS
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import as_ints
from hpctensor.ops.create.creation import arange
from hpctensor_kernels.dtypes import is_float, parse_dtype


def _spacing(name: str, n: Any, d: Any) -> Any:
    if not isinstance(n, int | np.integer):
        raise ValueError(f"{name}: n should be an integer, not {type(n).__name__}")
    return 1.0 / (n * d)


def _scaled(counts: DTensor, spacing: Any, dtype: Any) -> DTensor:
    values: DTensor = counts * spacing
    if dtype is not None and not is_float(parse_dtype(dtype)):
        raise ValueError(f"frequencies need a real floating-point dtype, not {parse_dtype(dtype)}")
    return values if dtype is None else values.astype(dtype, copy=False)


def fftfreq(
    n: int,
    d: Any = 1.0,
    device: Any = None,
    *,
    dtype: Any = None,
    mesh: Any = None,
    placements: Any = None,
) -> DTensor:
    """Return the frequencies of ``fft`` for ``n`` samples ``d`` apart. Nothing communicates."""
    spacing = _spacing("fftfreq", n, d)
    if n < 0:
        raise ValueError(f"fftfreq: negative dimensions are not allowed: n is {n}")
    half = int(n) // 2
    counts = arange(half, half + int(n), device=device, mesh=mesh, placements=placements)
    return _scaled(counts % int(n) - half, spacing, dtype)


def rfftfreq(
    n: int,
    d: Any = 1.0,
    device: Any = None,
    *,
    dtype: Any = None,
    mesh: Any = None,
    placements: Any = None,
) -> DTensor:
    """Return the frequencies of ``rfft`` for ``n`` samples ``d`` apart. Nothing communicates."""
    spacing = _spacing("rfftfreq", n, d)
    counts = arange(int(n) // 2 + 1, device=device, mesh=mesh, placements=placements)
    return _scaled(counts, spacing, dtype)


def _rolled(x: Any, axes: Any, sign: int) -> DTensor:
    x = as_tensor(x)
    dims = tuple(range(x.ndim)) if axes is None else as_ints(axes)
    shifts = [sign * (x.shape[dim] // 2) for dim in dims]
    rolled: DTensor = FUNCTIONS["roll"](x, shifts, dims) if dims else x.copy()
    return rolled


def fftshift(x: Any, axes: Any = None) -> DTensor:
    """Move the zero frequency to the centre. Along a sharded dim, ranks exchange their parts."""
    return _rolled(x, axes, 1)


def ifftshift(x: Any, axes: Any = None) -> DTensor:
    """Undo :func:`fftshift`. Along a sharded dim, ranks exchange their parts."""
    return _rolled(x, axes, -1)
