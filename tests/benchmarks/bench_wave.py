"""A seismic shot from rest, by the acoustic wave equation of order 8 in 3-D, against Devito."""

import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import COMM, Baseline, extra_peer, ours, row
from tests.programs.wave import DT, DX, WEIGHTS, ricker

N, STEPS, HALO = 256, 48, 4
#: Grid indices along each axis. The line of receivers passes the source, and crosses both ranks.
SOURCE = np.array([[N // 2 - 2], [N // 2], [N // 2 - 2]])
RECEIVERS = np.stack(np.broadcast_arrays(np.arange(1, N), N // 2 + 1, N // 2 - 4))


def courant_squared():
    """Two layers, one above the other."""
    velocity = np.full((N, N, N), 1500, np.float32)
    velocity[:, :, N // 2 :] = 2500
    return (velocity * DT / DX) ** 2


def shifted(u, axis=0, k=0):
    """The points inside the border of zeros, moved by ``k`` along an axis."""
    index = [slice(HALO, N + HALO)] * 3
    index[axis] = slice(HALO + k, N + HALO + k)
    return u[tuple(index)]


def laplacian(u):
    total = 3 * WEIGHTS[0] * shifted(u)
    for k in range(1, HALO + 1):
        x, y, z = (shifted(u, axis, -k) + shifted(u, axis, k) for axis in range(3))
        total += WEIGHTS[k] * (x + y + z)
    return total


def with_slices(steps_in_a_call):
    courant2 = ht.asarray(np.pad(courant_squared(), HALO))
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
    courant2.data[:] = courant_squared()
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


def same_shot(mine, theirs):
    """Compare the last field and the record. Devito reorders the float32 arithmetic."""
    for a, b in zip(mine, theirs, strict=True):
        assert b.any(), "the wave has not arrived"
        np.testing.assert_allclose(a, b, 0, 1e-4 * np.abs(b).max(), equal_nan=False)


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
