"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), for any runs of positions in a stream."""

from functools import cache
from typing import Any

import numpy as np

from hpctensor_kernels.cpu import threads
from hpctensor_kernels.cpu.pool import POOL

_THREAD_VALUES = 1 << 17

_WORDS = ("(x0 | x1 << U(32))", "(x2 | x3 << U(32))")
#: For each form, its dtype and the values that one output ``x0, x1, x2, x3`` gives.
FORMS = {
    "word": (np.uint64, _WORDS),
    "double": (np.float64, [f"np.int64({w} >> U(11)) * 2.0**-53" for w in _WORDS]),
    "open": (np.float64, [f"np.int64({w} >> U(11) | U(1)) * 2.0**-53" for w in _WORDS]),
    "single": (np.float32, [f"F(np.int32(x{i} >> U(8))) * F(2.0**-24)" for i in range(4)]),
}

# The rounds are written out, on 64-bit lanes, so that the loop over counters vectorises.
_ROUND = """
        p, q = U(0xD2511F53) * x0, U(0xCD9E8D57) * x2
        x0 = (q >> U(32)) ^ x1 ^ ((key + U({i} * 0x9E3779B9)) & LOW)
        x2 = (p >> U(32)) ^ x3 ^ (((key >> U(32)) + U({i} * 0xBB67AE85)) & LOW)
        x1, x3 = q & LOW, p & LOW"""

_SOURCE = """
import numpy as np
U, F, LOW = np.uint64, np.float32, np.uint64(0xFFFFFFFF)

def kernel(out, starts, length, at, stop, key, stream):
    def min(a, b):  # Numba can't compile its own under NUMBA_DISABLE_JIT.
        return a if a < b else b

    def values(counter):
        x0, x1, x2, x3 = U(counter) & LOW, U(counter) >> U(32), stream & LOW, stream >> U(32)
        {rounds}
        return {values}

    row, column = at // length, at % length
    while at < stop:
        position, left = starts[row] + column, min(length - column, stop - at)
        counter, skip = position // {n}, position % {n}
        if skip or left < {n}:
            done, made = min({n} - skip, left), values(counter)
            for k, value in enumerate(made):  # Indexing the tuple could raise, which a kernel must not.
                if skip <= k < skip + done:
                    out[at + k - skip] = value
        else:
            done = left - left % {n}
            for k in range(left // {n}):
                made = values(counter + k)
                {stores}
        at, column = at + done, column + done
        if column == length:
            row, column = row + 1, 0
"""


@cache
def _kernel(form: str) -> Any:
    from hpctensor_kernels.cpu import handwritten

    dtype, values = FORMS[form]
    n = len(values)
    source = _SOURCE.format(
        n=n,
        rounds="".join(_ROUND.format(i=i) for i in range(10)),
        values=", ".join(values),
        stores="; ".join(f"out[at + {n} * k + {i}] = made[{i}]" for i in range(n)),
    )
    return handwritten.build(source, (dtype, np.int64), [np.int64] * 3 + [np.uint64] * 2)


def runs(form: str, key: int, stream: int, starts: Any, length: int) -> "np.ndarray[Any, Any]":
    """Return, in one dim, the ``length`` values from each of these positions on.

    ``stream`` is the upper half of the 128-bit counter, and the lower half counts along the stream.
    """
    starts = np.ascontiguousarray(starts, np.int64)
    size = starts.size * length
    out = POOL.empty((size,), FORMS[form][0])
    if size:
        workers = max(1, min(threads.count, size // _THREAD_VALUES))
        calls = [
            (out, starts, length, size * k // workers, size * (k + 1) // workers, key, stream)
            for k in range(workers)
        ]
        threads.run_all(_kernel(form), calls)
    return out
