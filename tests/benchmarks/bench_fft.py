"""A 3-D real transform on slabs, against SciPy and MPI's derived datatypes."""

import numpy as np
import scipy.fft
from mpi4py import MPI

import hpctensor as ht
from tests.benchmarks.harness import COMM, row


@row("rfftn, 256³ float64", "scipy.fft + Alltoallw", 1.0)
def rfftn():
    """The baseline keeps its datatypes and its buffer, works in place, and stays transposed."""
    n, ranks = 256, COMM.size
    part, half = n // ranks, n // 2 + 1
    block = np.random.default_rng(COMM.rank).random((part, n, n))
    x = ht.from_local(block, ht.init_mesh(), [ht.Shard(0)])
    turned = np.empty((n, part, half), complex)

    def pieces(shape, dim):
        starts = [[peer * part * (d == dim) for d in range(3)] for peer in range(ranks)]
        make = MPI.C_DOUBLE_COMPLEX.Create_subarray
        return [make(shape, (part, part, half), start).Commit() for start in starts]

    sent, received = pieces((part, n, half), 1), pieces(turned.shape, 0)
    once = [1] * ranks, [0] * ranks

    def by_hand():
        COMM.Alltoallw([scipy.fft.rfftn(block, axes=(1, 2)), once, sent], [turned, once, received])
        return scipy.fft.fft(turned, axis=0, overwrite_x=True)

    np.testing.assert_allclose(ht.fft.rfftn(x).local, by_hand(), atol=1e-7)
    return lambda: ht.fft.rfftn(x), by_hand
