"""Matrix products and factorisations, against code written by hand."""

from functools import partial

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


def against_one_rank(name):
    """The baseline is NumPy on rank 0, so a ratio of 0.5 is a perfect speed-up."""
    matrix = np.random.default_rng(0).standard_normal((2048, 2048))
    arrays = [matrix, matrix[0]] if name == "solve" else [matrix @ matrix.T + np.eye(2048)]
    tensors = [ht.asarray(array) for array in arrays]
    ours, serial = getattr(ht.linalg, name), getattr(np.linalg, name)
    np.testing.assert_allclose(ours(*tensors).numpy(), serial(*arrays), atol=1e-8)
    return lambda: ours(*tensors), lambda: COMM.rank or serial(*arrays)


for name in ("solve", "cholesky"):
    row(f"linalg.{name}, 2048² float64", "serial NumPy", None)(partial(against_one_rank, name))
