"""The gradient of a long wave simulation: from 16 snapshots, beside the plain loop's whole tape."""

import gc
import itertools
import tracemalloc
from math import comb

import hpctensor as ht
from hpctensor_kernels.cpu.pool import POOL
from tests.benchmarks.harness import COMM, close, note, ours, row

#: The rows time STEPS. The count and the memory are also checked for MANY_STEPS.
N, STEPS, MANY_STEPS, SNAPSHOTS = 256, 250, 1000, 16


def leapfrog(old, now, speed):
    around = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2]
    inner, new = now[1:-1, 1:-1], ht.zeros_like(now)
    new[1:-1, 1:-1] = 2 * inner - old[1:-1, 1:-1] + speed[1:-1, 1:-1] * (around - 4 * inner)
    return now, new


def oscillate(old, now, speed):
    """A step with few operators, since tracing memory slows Python down."""
    return now, speed * now - old


def plain_loop(step, state, steps, snapshots):
    for i in range(steps):
        state = step(state, i)
    return state


def gradient_of(loop, advance, steps):
    """Return the function that takes the gradient, and a counter of the steps that it runs."""
    x, calls = ht.linspace(-8, 8, N), itertools.count()
    pulse, speed = ht.exp(-(x[:, None] ** 2) - x**2), ht.full((N, N), 0.2)

    def energy(speed):
        def step(state, i):
            next(calls)
            return advance(*state, speed)

        return (loop(step, (pulse, pulse), steps, SNAPSHOTS)[1] ** 2).sum()

    return lambda: ht.grad(energy)(speed), calls


def peak_mib(work):
    gc.collect()
    POOL.clear()
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def note_count_and_memory():
    whole, few = (
        peak_mib(gradient_of(loop, oscillate, STEPS)[0]) for loop in (plain_loop, ht.recompute_loop)
    )
    work, calls = gradient_of(ht.recompute_loop, oscillate, MANY_STEPS)
    many, count = peak_mib(work), next(calls)
    r = next(r for r in itertools.count() if comb(SNAPSHOTS + r, SNAPSHOTS) >= MANY_STEPS)
    bound = r * MANY_STEPS - comb(SNAPSHOTS + r, SNAPSHOTS + 1) + MANY_STEPS
    assert count <= bound, f"{count} steps, where the binomial bound is {bound}"
    assert many < 1.1 * few, f"the peak grows from {few:.1f} to {many:.1f} MiB"
    if not COMM.rank:
        note(
            f"For {MANY_STEPS} steps with {SNAPSHOTS} snapshots, recompute_loop runs {count}, and the "
            f"binomial bound is {bound}. Its peak is {many:.1f} MiB a rank. For {STEPS} steps it is "
            f"{few:.1f} MiB, and the whole tape's {whole:.1f} MiB."
        )


def side(loop, jitted):
    if loop is ht.recompute_loop and not jitted:
        note_count_and_memory()
    step, _ = gradient_of(loop, ht.jit(leapfrog) if jitted else leapfrog, STEPS)
    return step, step().local


for jitted in (False, True):
    row(
        f"gradient of {STEPS} wave steps on {N}², {SNAPSHOTS} snapshots" + ", jit" * jitted,
        ours(side, ht.recompute_loop, jitted),
        ours(side, plain_loop, jitted, name="the whole tape"),
        check=close(rtol=1e-9, atol=1e-12),
    )
