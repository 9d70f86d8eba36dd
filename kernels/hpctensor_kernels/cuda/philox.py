"""Philox4x32-10 on the GPU: the same values, bit for bit, as ``cpu.philox``."""

from typing import Any

import numpy as np

from hpctensor_kernels.cuda import compiler, grid_mapping

_FORMS: dict[str, tuple["np.dtype[Any]", str]] = {
    "word": (np.dtype(np.uint64), "draw<Word>"),
    "double": (np.dtype(np.float64), "draw<Uniform<0>>"),
    "open": (np.dtype(np.float64), "draw<Uniform<1>>"),
    "single": (np.dtype(np.float32), "draw<Single>"),
}

UNIT = compiler.Unit("philox.cu", (name for _, name in _FORMS.values()))


def runs(form: str, key: int, stream: int, starts: Any, length: int) -> Any:
    """Return, in one dim, the ``length`` values from each of these positions on."""
    import cupy

    (dtype, name), starts = _FORMS[form], cupy.ascontiguousarray(starts, np.int64)
    out = cupy.empty(starts.size * length, dtype)
    if out.size:
        each = 16 // dtype.itemsize
        outputs = (length + 2 * each - 2) // each
        grid = (-(-starts.size * outputs // grid_mapping.BLOCK),)
        sizes = (
            np.int64(starts.size),
            np.int64(length),
            grid_mapping.struct(grid_mapping.divisor(outputs)),
        )
        UNIT[name](
            grid, (grid_mapping.BLOCK,), (out, starts, *sizes, np.uint64(key), np.uint64(stream))
        )
    return out
