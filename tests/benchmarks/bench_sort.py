"""The distributed sort, against NumPy's vectorised one on a single core."""

import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import alone, row


@row("sort of 16M float64", "serial NumPy, the other rank asleep", 0.8)
def sort():
    values = np.random.default_rng(0).random(1 << 24)
    x = ht.asarray(values)
    ordered = ht.sort(x)
    assert np.array_equal(ordered.local, np.sort(values)[ordered.local_slices])

    return lambda: ht.sort(x), alone(lambda: np.sort(values))
