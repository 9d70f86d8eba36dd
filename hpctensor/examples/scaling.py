"""Measure strong and weak scaling of a stencil, an FFT and a matrix product, on 1, 2, 4, ... ranks.

Strong scaling keeps the problem's size. Weak scaling grows it, so that each rank keeps its work.
Efficiency is the work that a rank does in a second, over the same on the fewest ranks.
"""

import argparse
import csv
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mpi4py import MPI
from scipy.fft import next_fast_len

import hpctensor as ht
from hpctensor.examples import console, heat

#: What to time, and a function that gives the relative error of what it computed.
Problem = tuple[Callable[[], ht.DTensor], Callable[[], float]]


def stencil(n: int) -> Problem:
    """Halos only. A sine mode keeps its shape, and each step shrinks it by a known factor."""
    wave = ht.sin(ht.linspace(0, math.pi, n))
    mode = ht.zeros((n, n))
    mode += wave[:, None] * wave
    pair, steps = [mode.copy(), mode.copy()], 0

    def step() -> ht.DTensor:
        nonlocal steps
        heat.step(pair[0], pair[1], heat.K)
        pair.reverse()
        steps += 1
        return pair[0]

    factor = 1 - 8 * heat.K * math.sin(math.pi / (2 * n - 2)) ** 2
    return step, lambda: float(abs(pair[0] - factor**steps * mode).max())


def fourier(n: int) -> Problem:
    """All-to-all transposes between pencils. The inverse has to give the field back."""
    x = ht.random.default_rng(0).random((n, n, n))

    def error() -> float:
        return float(abs(ht.fft.irfftn(ht.fft.rfftn(x), x.shape, (0, 1, 2)) - x).max())

    return lambda: ht.fft.rfftn(x), error


def product(n: int) -> Problem:
    """Mostly arithmetic. The product's row sums are also a matrix-vector product."""
    a, b = (ht.random.default_rng(seed).random((n, n)) for seed in range(2))

    def step() -> ht.DTensor:
        c: ht.DTensor = a @ b
        return c if c.placements == a.placements else c.reshard(a.placements)

    return step, lambda: float(abs(step().sum(1) / (a @ b.sum(1)) - 1).max())


class Work(NamedTuple):
    """A problem, the power of its side that its work goes with, and that work in full."""

    problem: Callable[[int], Problem]
    power: int
    amount: Callable[[int], float]


WORKS = {
    "heat": Work(stencil, 2, lambda n: n**2),
    "fft": Work(fourier, 3, lambda n: n**3 * math.log(n)),
    "matmul": Work(product, 3, lambda n: n**3),
}


class Point(NamedTuple):
    """A line of the table."""

    scaling: str
    work: str
    ranks: int
    nodes: int
    side: int
    seconds: float
    efficiency: float


def timed(step: Callable[[], ht.DTensor], comm: Any, budget: float) -> float:
    """Return the slowest rank's time for a step: the median of five batches."""

    def batch(calls: int) -> float:
        comm.Barrier()
        start = time.perf_counter()
        for _ in range(calls):
            block = step().local
        block[(slice(1),) * block.ndim].tolist()  # Waits for a GPU.
        return float(comm.allreduce(time.perf_counter() - start, MPI.MAX) / calls)

    batch(2)  # Plans and compiles.
    calls = math.ceil(budget / 5 / batch(1))
    return statistics.median(batch(calls) for _ in range(5))


def meshes(smallest: int, device: str) -> Iterator[ht.ProcessMesh]:
    """Yield ever larger meshes of the first ranks, to those ranks. The others sleep meanwhile."""
    world = MPI.COMM_WORLD
    doubled = (smallest << k for k in range(world.size.bit_length()))
    for ranks in [*(n for n in doubled if n < world.size), world.size]:
        comm = world.Split(0 if world.rank < ranks else MPI.UNDEFINED)
        if world.rank < ranks:
            yield ht.init_mesh(MPI.Compute_dims(ranks, 2), comm=comm, device=device)
        done = world.Ibarrier()
        while not done.Test():
            time.sleep(0.01)


def measure(args: argparse.Namespace) -> tuple[list[Point], float]:
    """Return the table and the largest error, which are complete on rank 0."""
    points, errors, first = [], [0.0], dict[tuple[str, str], float]()
    for mesh in meshes(args.smallest, args.device):
        node = mesh.comm.Split_type(MPI.COMM_TYPE_SHARED)
        nodes = mesh.comm.allreduce(int(node.rank == 0))
        node.Free()
        for name, work in WORKS.items():
            given = getattr(args, name)
            grown = round(given * (mesh.size / args.smallest) ** (1 / work.power))
            sides = {"strong": given, "weak": grown}
            if name == "fft":  # A large prime factor would slow the transform itself.
                sides = {key: next_fast_len(side, real=True) for key, side in sides.items()}
            times = {}
            for side in dict.fromkeys(sides.values()):
                step, error = work.problem(side)
                times[side] = timed(step, mesh.comm, args.seconds)
                errors.append(error())
                del step, error
            for scaling, side in sides.items():
                rate = work.amount(side) / times[side] / mesh.size
                efficiency = rate / first.setdefault((scaling, name), rate)
                points.append(Point(scaling, name, mesh.size, nodes, side, times[side], efficiency))
        ht.print0(f"measured {mesh.size} of {MPI.COMM_WORLD.size} ranks", flush=True)
        if args.table and mesh.rank == 0:  # A job that runs out of time keeps what it has.
            with open(args.table, "w", newline="") as file:
                csv.writer(file).writerows([Point._fields, *sorted(points)])
    return sorted(points), max(errors, key=lambda error: math.inf if math.isnan(error) else error)


def draw(points: list[Point], path: str) -> None:
    """Plot efficiency against ranks: strong scaling in solid lines, and weak in dashed ones."""
    picture, axes = console.figure("Strong and weak scaling")
    for colour, name in enumerate(WORKS):
        for scaling, style in [("strong", "o-"), ("weak", "s--")]:
            mine = [(p.ranks, p.efficiency) for p in points if p[:2] == (scaling, name)]
            axes.plot(*zip(*mine, strict=True), f"{style}C{colour}", label=f"{name}, {scaling}")
    counts = sorted({point.ranks for point in points})
    axes.set_xscale("log", base=2)
    axes.set_xticks(counts, map(str, counts))
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set(xlabel="ranks", ylabel="efficiency", ylim=(0, None))
    axes.legend()
    picture.savefig(path)


def main() -> None:
    """Run the measurements."""
    parser = console.Parser("scaling", __doc__, plot=True)
    for name, side in zip(WORKS, (2048, 96, 768), strict=True):
        text = f"the side of the {name} problem on the fewest ranks"
        parser.add_argument(f"--{name}", type=console.at_least(8), default=side, help=text)
    parser.add_argument("--smallest", type=console.at_least(1), default=1, help="the fewest ranks")
    parser.add_argument("--seconds", type=float, default=0.25, help="the time of a measurement")
    parser.add_argument("--table", metavar="FILE.csv", help="save the table")
    args = parser.parse_args()

    world = ht.init_mesh(device=args.device)
    if args.smallest > world.size:
        parser.error(f"--smallest is {args.smallest}, but the job has {world.size} ranks")
    if not 0 < args.seconds < math.inf:
        parser.error(f"--seconds must be positive, not {args.seconds}")
    if args.table and (
        os.path.isdir(args.table) or not os.path.isdir(os.path.dirname(args.table) or ".")
    ):
        parser.error(f"--table must name a file in a folder that exists, not {args.table!r}")

    points, error = measure(args)
    ht.print0("scaling  work    ranks  nodes    side   ms a step  efficiency")
    for p in points:
        sizes = f"{p.ranks:5}  {p.nodes:5}  {p.side:6}"
        ht.print0(f"{p.scaling:9}{p.work:8}{sizes}  {p.seconds * 1e3:10.3f}  {p.efficiency:10.0%}")
    if args.plot and world.rank == 0:
        draw(points, args.plot)
    console.check("largest relative error", world.comm.bcast(error), 1e-9)


if __name__ == "__main__":
    main()
