"""A 3-D real transform on slabs, against SciPy and MPI's derived datatypes."""

import numpy as np
import scipy.fft
from mpi4py import MPI

import hpctensor as ht
from tests.benchmarks.harness import COMM, close, ours, peer, row

N = 256


def slab():
    return np.random.default_rng(COMM.rank).random((N // COMM.size, N, N))


def transform():
    x = ht.from_local(slab(), ht.init_mesh(), [ht.Shard(0)])
    return lambda: ht.fft.rfftn(x), ht.fft.rfftn(x).local


def by_hand():
    """It keeps its datatypes and its buffer, works in place, and stays transposed."""
    block, ranks = slab(), COMM.size
    part, half = N // ranks, N // 2 + 1
    turned = np.empty((N, part, half), complex)

    def pieces(shape, dim):
        starts = [[rank * part * (d == dim) for d in range(3)] for rank in range(ranks)]
        make = MPI.C_DOUBLE_COMPLEX.Create_subarray
        return [make(shape, (part, part, half), start).Commit() for start in starts]

    sent, received = pieces((part, N, half), 1), pieces(turned.shape, 0)
    once = [1] * ranks, [0] * ranks

    def step():
        COMM.Alltoallw([scipy.fft.rfftn(block, axes=(1, 2)), once, sent], [turned, once, received])
        return scipy.fft.fft(turned, axis=0, overwrite_x=True)

    return step, step()


row(
    "rfftn, 256³ float64",
    ours(transform),
    peer("scipy.fft + Alltoallw", by_hand, target=1.0),
    check=close(rtol=1e-7, atol=1e-7),
)
