"""A periodic stencil written with roll, against code written by hand."""

import numba
import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import COMM, ours, peer, row


@ht.jit
def step(u, v, k):
    v[...] = u + k * (
        ht.roll(u, 1, 0) + ht.roll(u, -1, 0) + ht.roll(u, 1, 1) + ht.roll(u, -1, 1) - 4 * u
    )


@numba.njit(nogil=True, error_model="numpy")
def periodic_rows(u, v, k):
    n = u.shape[1]
    for i in range(1, u.shape[0] - 1):
        above, here, below, out = u[i - 1], u[i], u[i + 1], v[i]
        for j in range(n - 2):  # Indices that can't be negative let this vectorise.
            c = here[j + 1]
            out[j + 1] = c + k * (above[j + 1] + below[j + 1] + here[j] + here[j + 2] - 4 * c)
        for j, left, right in ((0, n - 1, 1), (n - 1, n - 2, 0)):
            c = here[j]
            out[j] = c + k * (above[j] + below[j] + here[left] + here[right] - 4 * c)


def field():
    return np.random.default_rng(0).random((2048, 2048))


def fused():
    pair = [ht.asarray(field()), ht.asarray(field())]

    def advance():
        step(*pair, 0.2)
        pair.reverse()

    advance()
    return advance, pair[0].local


def by_hand():
    pair = [np.pad(np.split(field(), 2)[COMM.rank], ((1, 1), (0, 0))) for _ in range(2)]
    other = 1 - COMM.rank

    def advance():
        u, v = pair
        COMM.Sendrecv(u[1], other, 0, u[-1], other)
        COMM.Sendrecv(u[-2], other, 0, u[0], other)
        periodic_rows(u, v, 0.2)
        pair.reverse()

    advance()
    return advance, pair[0][1:-1]


row("jit periodic heat step with roll, 2048²", ours(fused), peer("mpi4py + Numba", by_hand))
