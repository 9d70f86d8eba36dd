"""One iteration of conjugate gradients, against three fused loops written by hand."""

import numba
import numpy as np
from mpi4py import MPI

import hpctensor as ht
from hpctensor.examples.poisson import iterate
from tests.benchmarks.harness import COMM, close, ours, peer, row

compiled = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


@compiled
def row_and_dot(above, here, below, out):
    """Written so that it vectorises, which the same arithmetic as one double loop did not."""
    total = 0.0
    for j in range(len(here) - 2):
        centre = here[j + 1]
        value = 4 * centre - above[j + 1] - below[j + 1] - here[j] - here[j + 2]
        out[j + 1] = value
        total += centre * value
    return total


@compiled
def apply_and_dot(p, q, first, stop):
    total = 0.0
    for i in range(first, stop):
        total += row_and_dot(p[i - 1], p[i], p[i + 1], q[i])
    return total


@compiled
def update_residual(r, q, alpha):
    total = 0.0
    for i in range(len(r)):
        r[i] -= alpha * q[i]
        total += r[i] * r[i]
    return total


@compiled
def update_solution_and_direction(u, p, r, alpha, beta):
    for i in range(len(u)):
        u[i] += alpha * p[i]
        p[i] = r[i] + beta * p[i]


def source(n):
    return np.pad(np.random.default_rng(0).random((n - 2, n - 2)), 1)


def fused(n):
    rhs = ht.asarray(source(n))
    state = [ht.zeros_like(rhs), rhs.copy(), rhs.copy(), ht.zeros_like(rhs), (rhs * rhs).sum()]

    def step():
        state[4] = iterate(*state)
        return float(state[4])

    residuals = [step() for _ in range(4)]
    with ht.profile() as profile:
        residuals.append(step())
    assert profile.collectives == {"halo": 1, "all_reduce": 2}
    return step, np.append(state[0].local, residuals)


def by_hand(n):
    """It has ghost rows, and updates the solution in the loop that reads ``p`` anyway."""
    r = np.pad(np.split(source(n), 2)[COMM.rank], ((1, 1), (0, 0)))
    u, p, q = np.zeros_like(r), r.copy(), np.zeros_like(r)
    top, other = COMM.rank == 0, 1 - COMM.rank
    edge, ghost = (-2, -1) if top else (1, 0)
    first, stop = (2, n // 2 + 1) if top else (1, n // 2)
    flat_u, flat_r, flat_p, flat_q = (a[first:stop].reshape(-1) for a in (u, r, p, q))
    rr, buffer = (source(n) ** 2).sum(), np.empty(1)

    def total(value):
        buffer[0] = value
        COMM.Allreduce(MPI.IN_PLACE, buffer)
        return buffer[0]

    def step():
        nonlocal rr
        COMM.Sendrecv(p[edge], other, 0, p[ghost], other)
        alpha = rr / total(apply_and_dot(p, q, first, stop))
        new = total(update_residual(flat_r, flat_q, alpha))
        update_solution_and_direction(flat_u, flat_p, flat_r, alpha, new / rr)
        rr = new
        return rr

    residuals = [step() for _ in range(5)]
    return step, np.append(u[1:-1], residuals)


row(
    "jit CG iteration, 1024² float64",
    ours(fused, 1024),
    peer("mpi4py + Numba", by_hand, 1024, target=1.25),
    check=close(rtol=1e-9),
)
