"""How time and memory grow with ten times the size, and whether memory grows over a long run.

Run it as ``mpirun -n 2 -bind-to core python -m tests.benchmarks.growth [WORDS]``. A time that
grows faster than the work is marked. Memory that does, or that leaks, fails the run.
"""

import argparse
import gc
import itertools
import math
import statistics
import sys
import time
from functools import partial

import numpy as np
from mpi4py import MPI

import hpctensor as ht
from hpctensor.examples import heat
from hpctensor.sharding.cache import CACHE, CAPACITY, PROBATION, VIEWS
from hpctensor_kernels.cpu.pool import POOL
from tests.benchmarks.bench_heat import eager_step
from tests.benchmarks.harness import COMM
from tests.benchmarks.report import duration
from tests.benchmarks.scratch import forget_peak, resident
from tests.support.plans import forget_plans

MIB = 1 << 20
#: The elements of the benchmark's own fields, and of those in a long run.
USUAL, SMALL = 4096 * 4096, 1024
#: What noise, and the pages that the allocator keeps, may add.
TIME_SLACK, MEMORY_SLACK, LEAK_BYTES, LEAK_BLOCKS = 1.2, 1.1, 4 * MIB, 5000


def field(size):
    """Ten times the size is ten times the rows."""
    columns = min(4096, math.isqrt(size))
    return ht.random.default_rng(0).random((size // columns, columns))


def stencil(update, size):
    pair, steps = [field(size), field(size)], itertools.count()

    def step():
        update(*pair, 0.2 - 1e-7 * next(steps))  # A scalar that never repeats.
        pair.reverse()

    return step


def reshard(size):
    x = field(size)
    return lambda: x.reshard([ht.Shard(1)]).sum(1).reshard([ht.Replicate()])


def fft(size):
    x = field(size)
    return lambda: ht.fft.rfft2(x)


def sort(size):
    x = field(size).ravel()
    return lambda: ht.sort(x)


def training(size):
    """The hidden layer's values, and so the work, grow with the batch."""
    nn, hidden = ht.nn, min(1024, math.isqrt(size))
    model = nn.Sequential(nn.Linear(hidden // 16, hidden), nn.GELU(), nn.Linear(hidden, 4))
    optimizer, rng = ht.optim.Adam(model.parameters()), ht.random.default_rng(0)
    schedule = ht.optim.lr_scheduler.ExponentialLR(optimizer, 0.99999)
    x, y = (rng.random((size // hidden, n), ht.float32) for n in (hidden // 16, 4))

    def step():
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        schedule.step()

    return step


def changing(size):
    """Shapes seldom repeat, and lie on both sides of the smallest that the pool lends."""
    rng, steps = np.random.default_rng(0), itertools.count()

    def step(shape=None):
        number, x = next(steps), ht.ones(shape or rng.integers(3, size // 3, 2).tolist())
        y = (x[1:] * number).reshard([ht.Shard(1)])
        if number % 50 == 0:
            heat.step(x, x.copy(), 0.2)
        return float(y.sum())

    return step


#: Each makes a step for a size. Beside it is the work of such a step, if it has a size at all.
WORKS = {
    "eager heat step": (partial(stencil, eager_step), float),
    "jit heat step": (partial(stencil, heat.step), float),
    "reshard and reduce": (reshard, float),
    "rfft2": (fft, lambda n: n * math.log(n)),
    "sort": (sort, lambda n: n * math.log(n)),
    "training step": (training, float),
    "changing shapes": (changing, None),
}


def most(value):
    return COMM.allreduce(value, MPI.MAX)


def cost(make, size):
    """Return the time of a step, and the peak of resident memory, its operands included."""
    gc.collect()
    POOL.clear()
    forget_peak()
    before, step, times = resident("VmRSS"), make(size), []
    for _ in range(4 if size > USUAL else 8):
        COMM.Barrier()
        start = time.perf_counter()
        step()
        times.append(most(time.perf_counter() - start))
    return statistics.median(times[1:]), most(resident("VmHWM") - before)


def tenfold(name, make, work):
    make(USUAL // 16)()  # Loads the libraries and the kernels.
    (t1, m1), (t10, m10) = cost(make, USUAL), cost(make, 10 * USUAL)
    more = work(10 * USUAL) / work(USUAL)
    ht.print0(
        f"| {name} | {more:.1f} | {duration(t1)} to {duration(t10)} "
        f"| {t10 / t1:.1f}{' (missed)' * (t10 / t1 > TIME_SLACK * more)} "
        f"| {m1 // MIB} to {m10 // MIB} MiB | {m10 / m1:.1f} |"
    )
    return m10 / m1 <= MEMORY_SLACK * 10


def repeat(step, times):
    """Return the most that the pool had idle, at the end of some part of the run."""
    idle = 0
    for _ in range(4):
        for _ in range(times // 4):
            step()
        idle = max(idle, POOL.idle_bytes)
    return idle


def steady_run(step, steps):
    """The first fifth fills the caches. The collector runs only when it would in any program."""
    marks, idle = [], 0
    for fifths in (1, 4):
        idle = max(idle, repeat(step, fifths * steps // 5))
        marks.append((resident("VmRSS"), sys.getallocatedblocks()))
    return marks, idle


def objects_beside_caches():
    forget_plans()
    gc.collect()
    return sys.getallocatedblocks()


def changing_run(step, steps):
    """Changing shapes take over 100,000 steps to fill the caches, so here some come twice first.

    Segments come and go by generations, so it is the peak of resident memory that must be steady.
    """
    repeat(step, steps // 5)
    objects, rng = objects_beside_caches(), np.random.default_rng(1)
    forget_peak()
    while most(min(len(CACHE.plans), len(VIEWS.plans)) < CAPACITY):
        for shape in rng.integers(3, SMALL // 3, (PROBATION * 3 // 2, 2)).tolist() * 2:
            step(shape)
    repeat(step, 4 * steps // 5)
    before, idle = resident("VmHWM"), repeat(step, 4 * steps // 5)
    return [(before, objects), (resident("VmHWM"), objects_beside_caches())], idle


def long_run(name, make, steps):
    marks, idle = (changing_run if make is changing else steady_run)(make(SMALL), steps)
    grown, blocks = (most(b - a) for a, b in zip(marks[0], marks[-1], strict=True))
    ht.print0(
        f"| {name} | {most(marks[0][0]) / MIB:.1f} MiB | {grown / MIB:+.1f} MiB | {blocks:+} "
        f"| {most(idle) / MIB:.1f} MiB |"
    )
    return grown <= LEAK_BYTES and blocks <= LEAK_BLOCKS and most(idle) <= POOL.limit


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.growth", description=__doc__)
    parser.add_argument("words", nargs="*", help='from the name of a work, or "size" or "steps"')
    parser.add_argument("--steps", type=int, default=100_000, help="the length of a long run")
    args = parser.parse_args()
    sized, long = (
        {name: w for name, w in WORKS.items() if all(x in f"{name} {part}" for x in args.words)}
        for part in ("size", "steps")
    )
    if not sized and not long:
        parser.error(f"no work has the words {' '.join(args.words)}: {', '.join(WORKS)}")
    ht.init_mesh()
    failed = []
    if long:
        ht.print0(
            f"| work | resident after the warm-up | change in {4 * args.steps // 5:,} more steps "
            "| Python objects | idle in the pool |\n|---|---|---|---|---|"
        )
        failed += [name for name, (make, _) in long.items() if not long_run(name, make, args.steps)]
    if sized:
        ht.print0("\n| work | work grows by | time | grows by | a rank's peak memory | grows by |")
        ht.print0("|---|---|---|---|---|---|")
        failed += [name for name, pair in sized.items() if pair[1] and not tenfold(name, *pair)]
    if failed:
        sys.exit(f"memory grew too much: {', '.join(failed)}")


if __name__ == "__main__":
    main()
