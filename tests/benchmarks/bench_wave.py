"""A seismic shot from rest, by the acoustic wave equation of order 8 in 3-D, against Devito."""

import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import COMM, Baseline, extra_peer, ours, row
from tests.benchmarks.shot import (
    HALO,
    STEPS,
    courant_squared,
    laplacian,
    same_shot,
    shifted,
    survey,
)
from tests.programs.wave import DT, ricker

N = 256
SOURCE, RECEIVERS = survey(N)


def with_slices(steps_in_a_call):
    courant2 = ht.asarray(np.pad(courant_squared(N), HALO))
    source, receivers = tuple(SOURCE + HALO), tuple(RECEIVERS + HALO)
    fields = ht.zeros_like(courant2), ht.zeros_like(courant2)
    record = ht.zeros((STEPS, N - 1), dtype=np.float32)

    @ht.jit(flush_subnormals=True)
    def advance(u, old, first):
        for it in range(first, first + steps_in_a_call):
            shifted(old)[...] = 2 * shifted(u) - shifted(old) + shifted(courant2) * laplacian(u)
            old[source] += courant2[source] * ricker(it * DT)
            record[it] = old[receivers]
            u, old = old, u
        return u, old

    def shot():
        u, old = fields
        u[...] = old[...] = 0
        for first in range(0, STEPS, steps_in_a_call):
            u, old = advance(u, old, first)
        return u

    results = shifted(shot()).numpy(), record.numpy().T
    return shot, [np.array_split(whole, COMM.size)[COMM.rank] for whole in results]


def with_devito(language, mpi):
    """One call runs the whole shot in two buffers, with the block sizes that autotuning chose."""
    import devito as dv

    for name, value in {"language": language, "mpi": mpi, "log-level": "ERROR"}.items():
        dv.configuration[name] = value
    grid = dv.Grid((N, N, N), extent=(N - 1.0,) * 3, dtype=np.float32)
    u = dv.TimeFunction(name="u", grid=grid, time_order=2, space_order=8, save=dv.Buffer(2))
    courant2 = dv.Function(name="courant2", grid=grid, space_order=8)
    courant2.data[:] = courant_squared(N)
    source, receivers = (
        dv.SparseTimeFunction(name=name, grid=grid, npoint=len(at), nt=STEPS, coordinates=at)
        for name, at in [("source", SOURCE.T), ("receivers", RECEIVERS.T)]
    )
    source.data[:] = np.array([[ricker(it * DT)] for it in range(STEPS)])
    equations = [
        dv.Eq(u.forward, 2 * u - u.backward + courant2 * u.laplace),
        source.inject(u.forward, courant2 * source),
        receivers.interpolate(u.forward),
    ]
    operator = dv.Operator(equations, subs=grid.spacing_map)
    steps = {"time_m": 0, "time_M": STEPS - 1}
    tuned = operator.arguments(autotune=("aggressive", "preemptive"), **steps)
    blocks = {name: size for name, size in tuned.items() if name.endswith("_blk0_size")}

    def shot():
        np.asarray(u.data_with_halo).fill(0)
        operator.apply(**steps, **blocks)

    shot()
    return shot, [np.asarray(u.data)[STEPS % 2], np.asarray(receivers.data).T]


DEVITO = (
    extra_peer("OpenMP", with_devito, "openmp", False),
    extra_peer("MPI", with_devito, "C", "full", ranks=2, threads=1),
)
for steps, words in [(1, "one step"), (6, "six steps")]:
    row(
        f"jit wave shot of {STEPS} steps, order 8, {N}³ float32, {words} a call",
        ours(with_slices, steps),
        Baseline("Devito", DEVITO, target=1.05),
        check=same_shot,
    )
