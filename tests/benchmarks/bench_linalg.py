"""Matrix products and factorisations, against code written by hand."""

from functools import partial

import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import COMM, close, ours, peer, row


def factors():
    return np.random.default_rng(0).random((2, 2048, 2048), np.float32)


def product():
    a, b = map(ht.asarray, factors())
    return lambda: a @ b, (a @ b).local


def product_by_hand():
    left, right = (np.split(a, 2)[COMM.rank].copy() for a in factors())
    whole, out = np.empty((2048, 2048), np.float32), np.empty_like(left)

    def step():
        COMM.Allgather(right, whole)
        return np.matmul(left, whole, out=out)

    return step, step()


row(
    "matmul of row-sharded operands, 2048³ float32",
    ours(product),
    peer("Allgather + matmul, reused arrays", product_by_hand, target=1.15),
    check=close(rtol=1e-4),
)


def factorise(library, name):
    """Against NumPy on one rank, a ratio of 0.5 is a perfect speed-up."""
    matrix = np.random.default_rng(0).standard_normal((2048, 2048))
    arrays = [matrix, matrix[0]] if name == "solve" else [matrix @ matrix.T + np.eye(2048)]
    step = partial(getattr(library.linalg, name), *map(library.asarray, arrays))
    return step, step().reshard([ht.Shard(0)]).local if library is ht else step()


for name in ("solve", "cholesky"):
    row(
        f"linalg.{name}, 2048² float64",
        ours(factorise, ht, name),
        peer("serial NumPy", factorise, np, name, ranks=1),
        check=close(rtol=1e-7, atol=1e-8),
    )
