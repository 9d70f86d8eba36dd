"""Stencils, fused chains and dispatch, against code written by hand."""

from functools import partial

import numba
import numpy as np
from mpi4py import MPI

import hpctensor as ht
from hpctensor.examples.heat import step
from tests.benchmarks.harness import COMM, row


@numba.njit(nogil=True, error_model="numpy")
def heat_rows(u, v, k, first, stop):
    for i in range(first, stop):
        above, here, below, out = u[i - 1], u[i], u[i + 1], v[i]
        for j in range(u.shape[1] - 2):  # Indices that can't be negative let this vectorise.
            c = here[j + 1]
            out[j + 1] = c + k * (above[j + 1] + below[j + 1] + here[j] + here[j + 2] - 4 * c)


def heat_numpy(u, v, k, first, stop):
    c = u[first:stop, 1:-1]
    v[first:stop, 1:-1] = c + k * (
        u[first - 1 : stop - 1, 1:-1]
        + u[first + 1 : stop + 1, 1:-1]
        + u[first:stop, :-2]
        + u[first:stop, 2:]
        - 4 * c
    )


def heat(n, kernel):
    """The baseline keeps ghost rows, and exchanges them in one Sendrecv with its only neighbour."""
    field = np.random.default_rng(0).random((n, n))
    ours = [ht.asarray(field), ht.asarray(field)]
    theirs = [np.pad(ours[0].local, ((1, 1), (0, 0))) for _ in range(2)]
    top, peer = COMM.rank == 0, 1 - COMM.rank
    edge, ghost = (-2, -1) if top else (1, 0)
    first, stop = (2, n // 2 + 1) if top else (1, n // 2)

    def fused():
        step(ours[0], ours[1], 0.2)
        ours.reverse()

    def by_hand():
        u, v = theirs
        COMM.Sendrecv(u[edge], peer, 0, u[ghost], peer)
        kernel(u, v, 0.2, first, stop)
        theirs.reverse()

    for _ in range(3):
        with ht.profile() as p:
            fused()
        by_hand()
    assert np.array_equal(ours[0].local, theirs[0][1:-1])
    assert (p.messages, p.bytes_sent) == (1, (n - 2) * 8)
    return fused, by_hand


row("jit heat step, 4096² float64", "mpi4py + Numba", 1.15)(partial(heat, 4096, heat_rows))
row("jit heat step, 4096² float64", "mpi4py + NumPy", None)(partial(heat, 4096, heat_numpy))
row("jit heat step, 256² float64", "mpi4py + Numba", 2)(partial(heat, 256, heat_rows))


def chain(x, y):
    return ((x + y) * (x - y) + 2.0 * x) / (y * y + 1.5)


@numba.njit(nogil=True, error_model="numpy")
def chain_loop(xs, ys, out):
    for i in range(len(out)):
        x, y = xs[i], ys[i]
        out[i] = ((x + y) * (x - y) + 2.0 * x) / (y * y + 1.5)


@row("jit chain of 8 operators, 16M float64", "Numba, into a reused array", 1.1)
def arithmetic_chain():
    x, y = ht.linspace(0, 1, 1 << 24), ht.linspace(3, -2, 1 << 24)
    a, b, fused = x.local.copy(), y.local.copy(), ht.jit(chain)
    out = np.empty_like(a)
    chain_loop(a, b, out)
    assert np.array_equal(fused(x, y).local, out)
    return lambda: fused(x, y), lambda: chain_loop(a, b, out)


@row("jit tanh(x) * exp(-x), 16M float32", "NumPy on the block, into reused arrays", 1.0)
def transcendental():
    x = ht.linspace(-8, 8, 1 << 24, dtype=np.float32)
    a, fused = x.local, ht.jit(lambda x: ht.tanh(x) * ht.exp(-x))
    out, scratch = np.empty_like(a), np.empty_like(a)

    def by_hand():
        np.exp(np.negative(a, out=scratch), out=scratch)
        return np.multiply(np.tanh(a, out=out), scratch, out=out)

    np.testing.assert_allclose(fused(x).local, by_hand(), rtol=1e-6)
    return lambda: fused(x), by_hand


@row("eager add, 8x8", "NumPy on the block", 4)
def small_add():
    x, y = ht.arange(64.0).reshape(8, 8).copy(), ht.ones((8, 8))
    a, b = x.local, y.local
    assert np.array_equal((x + y).local, a + b)
    return lambda: x + y, lambda: a + b


@row("float(x.sum()), 64 elements", "NumPy sum + Allreduce", 2)
def small_sum():
    x, buffer = ht.arange(64.0), np.empty(1)
    a, allreduce, in_place = x.local, COMM.Allreduce, MPI.IN_PLACE

    def by_hand():
        buffer[0] = a.sum()
        allreduce(in_place, buffer)
        return float(buffer[0])

    assert float(x.sum()) == by_hand() == 2016
    return lambda: float(x.sum()), by_hand
