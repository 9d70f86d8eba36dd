"""Matrix products, against code written by hand."""

import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import COMM, row


@row("matmul of row-sharded operands, 2048³ float32", "Allgather + matmul, reused arrays", 1.15)
def row_sharded_matmul():
    rng = np.random.default_rng(0)
    a, b = (ht.asarray(rng.random((2048, 2048), np.float32)) for _ in range(2))
    left, right = a.local, b.local
    whole, out = np.empty(b.shape, b.dtype), np.empty_like(left)

    def by_hand():
        COMM.Allgather(right, whole)
        return np.matmul(left, whole, out=out)

    np.testing.assert_allclose((a @ b).local, by_hand(), rtol=1e-4)
    return lambda: a @ b, by_hand
