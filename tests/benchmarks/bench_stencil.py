"""Several heat steps in one jit call, a step in place, a step's backward, and a kernel's threads."""

import numpy as np

import hpctensor as ht
from hpctensor.examples.heat import step
from tests.benchmarks.bench_heat import (
    CHECKED_STEPS,
    CUBE,
    SQUARE,
    K,
    by_hand,
    eager_step,
    field,
    heat_planes,
    heat_rows,
    updated,
    with_tensors,
)
from tests.benchmarks.harness import ours, peer, row

STEPS = 16


def swapping(u, v, k):
    for _ in range(STEPS):
        eager_step(u, v, k)
        u, v = v, u


def overwriting(u, k):
    u[1:-1, 1:-1] = updated(u, k)


def repeated(shape, function, buffers):
    fields, fused = [ht.asarray(field(shape)) for _ in range(buffers)], ht.jit(function)
    for _ in range(CHECKED_STEPS):
        fused(*fields, K)
    return lambda: fused(*fields, K), fields[0].local


row(
    f"{STEPS} heat steps in one jit call, 4096² float64",
    ours(repeated, SQUARE, swapping, 2),
    peer("mpi4py + Numba, step by step", by_hand, SQUARE, heat_rows, STEPS, target=0.6),
)
row(
    f"{STEPS} heat steps in one jit call, 256³ float64",
    ours(repeated, CUBE, swapping, 2),
    peer("mpi4py + Numba, step by step", by_hand, CUBE, heat_planes, STEPS),
)
row(
    "jit heat step in place, 4096² float64",
    ours(repeated, SQUARE, overwriting, 1),
    ours(with_tensors, SQUARE, step, name="the two-buffer form", target=1.3),
)


def compute_bound():
    @ht.jit
    def chain(x):
        for _ in range(4):
            x = ht.tanh(x) * ht.exp(-x) + 0.5
        return x

    x = ht.linspace(-4, 4, 1 << 22, dtype=np.float32)
    return lambda: chain(x), chain(x).local


row(
    "jit chain of 4 tanh and 4 exp on two threads, 4M float32",
    ours(compute_bound, ranks=1, threads=2),
    ours(compute_bound, name="one thread", ranks=1, threads=1, target=0.6),
)
