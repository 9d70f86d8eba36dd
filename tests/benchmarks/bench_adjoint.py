"""A seismic shot's misfit and its gradient for the velocity, against Devito's hand-derived adjoint."""

from functools import partial

import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import COMM, Baseline, extra_peer, note, ours, row
from tests.benchmarks.scratch import resident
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

N = 128
SOURCE, RECEIVERS = survey(N)


def misfit_function():
    source, receivers = tuple(SOURCE + HALO), tuple(RECEIVERS + HALO)

    @ht.jit(flush_subnormals=True)
    def step(u, old, courant2, record, it):
        shifted(old)[...] = 2 * shifted(u) - shifted(old) + shifted(courant2) * laplacian(u)
        old[source] += courant2[source] * ricker(it * DT)
        record[it] = old[receivers]

    def misfit(courant2):
        u, old = ht.zeros_like(courant2), ht.zeros_like(courant2)
        record = ht.zeros((STEPS, N - 1), dtype=np.float32)
        for it in range(STEPS):
            step(u, old, courant2, record, it)
            u, old = old, u
        return (record**2).sum() / 2

    return misfit


def with_peak(results):
    """Add the peak resident memory of the whole job, in MiB, to a side's results."""
    peak = COMM.reduce(resident("VmHWM") / 2**20)
    return [*results, [] if COMM.rank else [peak]]


def with_autograd():
    courant2 = ht.asarray(np.pad(courant_squared(N), HALO))
    run = partial(ht.value_and_grad(misfit_function()), courant2)
    run()
    value, gradient = run()
    return run, with_peak([[] if COMM.rank else [float(value)], shifted(gradient).local])


def with_devito(language, mpi, fused):
    """The forward run saves the field. The adjoint runs backward, and sums the gradient.

    With c the squared Courant number, v is c times the adjoint field, so that it obeys the wave
    equation too. The gradient is the sum over time of u times v's second difference, over c squared.
    Devito's tutorials sum that in a sweep of its own. If ``fused``, the equation's right side takes
    the difference's place, so that one sweep does both, in two buffers.
    """
    import devito as dv

    for name, value in {"language": language, "mpi": mpi, "log-level": "ERROR"}.items():
        dv.configuration[name] = value
    grid = dv.Grid((N, N, N), extent=(N - 1.0,) * 3, dtype=np.float32)
    field = partial(dv.TimeFunction, grid=grid, time_order=2, space_order=(8, HALO, HALO))
    u, v = field(name="u", save=STEPS + 2), field(name="v", save=dv.Buffer(2 if fused else 3))
    c, total = (dv.Function(name=name, grid=grid, space_order=1) for name in ("c", "total"))
    c.data[:] = courant_squared(N)
    source, receivers = (
        dv.SparseTimeFunction(name=name, grid=grid, npoint=len(at), nt=STEPS + 2, coordinates=at)
        for name, at in [("source", SOURCE.T), ("receivers", RECEIVERS.T)]
    )
    source.data[1:-1] = np.array([[ricker(it * DT)] for it in range(STEPS)])
    forward = [
        dv.Eq(u.forward, 2 * u - u.backward + c * u.laplace),
        source.inject(u.forward, c * source),
    ]
    # Within the forward operator, this makes Devito 4.8 write C for MPI that doesn't compile.
    record = [receivers.interpolate(u.forward)]
    adjoint = [
        dv.Eq(v.backward, 2 * v - v.forward + c * v.laplace),
        receivers.inject(v.backward, c * receivers),
    ]
    if fused:  # At the receivers, u is the record.
        adjoint = [dv.Inc(total, u.forward * v.laplace), *adjoint]
        adjoint.append(receivers.inject(total, receivers * receivers))
    else:
        adjoint.append(dv.Inc(total, u.forward * (v.backward - 2 * v + v.forward)))
    steps, calls = {"time_m": 1, "time_M": STEPS}, []
    for equations in (forward, record, adjoint):
        operator = dv.Operator(equations, subs=grid.spacing_map)
        tuned = operator.arguments(autotune=("aggressive", "destructive"), **steps)
        blocks = {name: size for name, size in tuned.items() if name.endswith("_blk0_size")}
        calls.append(partial(operator.apply, **steps, **blocks))

    def run():
        for array in (v, total):
            np.asarray(array.data_with_halo).fill(0)
        for call in calls:
            call()
        value = COMM.allreduce(np.square(np.asarray(receivers.data)[1:-1], dtype=float).sum() / 2)
        return value, np.asarray(total.data) / np.asarray(c.data) ** (1 if fused else 2)

    value, gradient = run()
    return run, with_peak([[] if COMM.rank else [value], gradient])


def same_values(mine, theirs):
    same_shot(mine[:2], theirs[:2])


def same_gradient(mine, theirs):
    same_values(mine, theirs)
    (ours_peak,), (their_peak,) = mine[2], theirs[2]
    note(
        f"The wave's gradient peaks at {ours_peak:.0f} MiB over both ranks, which is "
        f"{ours_peak / their_peak:.2f} of Devito's {their_peak:.0f} MiB in one process (target 1.3)."
    )


def shot(tangent):
    """Scaling the velocity's square by 1 + h changes the misfit as a difference of shots does."""
    misfit, courant2 = misfit_function(), ht.asarray(np.pad(courant_squared(N), HALO))
    if tangent:
        run = partial(ht.jvp, misfit, (courant2,), (courant2.copy(),))
        return run, float(run()[1])
    ahead, behind = (float(misfit(courant2 * (1 + h))) for h in (1e-2, -1e-2))
    return partial(misfit, courant2), (ahead - behind) / 2e-2


def devito(name, fused):
    """The peak is noted beside that of the side that takes the least memory."""
    check = same_gradient if fused else same_values
    sides = (
        extra_peer(
            "OpenMP" + ", 2 buffers" * fused, with_devito, "openmp", False, fused, check=check
        ),
        extra_peer(
            "MPI" + ", 2 buffers" * fused, with_devito, "C", "diag2", fused, ranks=2, threads=1
        ),
    )
    return Baseline(name, sides, target=1.5)


WORK = f"{STEPS} wave steps, order 8, {N}³ float32"
row(
    f"value and gradient of {WORK}",
    ours(with_autograd),
    devito("Devito", False),
    devito("Devito in one sweep", True),
    check=same_values,
)
row(
    f"jvp of {WORK}",
    ours(shot, True),
    ours(shot, False, name="the forward run", target=2.5),
    check=partial(np.testing.assert_allclose, rtol=1e-2),
)
