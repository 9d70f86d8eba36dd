"""What is timed on one process: the import, and planning among simulated ranks."""

import statistics
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
from mpi4py import MPI

import hpctensor as ht
from hpctensor.comm.moves import kind_of
from hpctensor.comm.transfer import Transfer
from hpctensor.layout.grid import Grid
from hpctensor.layout.routes import route
from hpctensor.layout.selection import Selection
from hpctensor.sharding.planner import choose
from hpctensor.sharding.rule import broadcast_rule
from hpctensor_kernels import cpu

RANKS, SHAPE = 4096, (65536, 65536)
IMPORT = "import time, numpy, mpi4py; t = time.time(); import hpctensor; print(time.time() - t)"


def transfer(have, want):
    """Build all that a real rank would, on a mesh that only lends its communicator's methods."""
    mesh = SimpleNamespace(
        context=SimpleNamespace(comm=MPI.COMM_SELF), me=have.mesh.me, backend=cpu
    )
    found = route(have.tiling, want.tiling)
    Transfer(mesh, found, kind_of(have.tiling, want.tiling))
    return sum(peer != mesh.me for peer, _ in found.sends)


def halo(grid):
    """Plan ``u[:-2] + u[2:]``: both views, the choice of layout, and the transfers."""
    u = ht.DTensorSpec(grid, None, SHAPE)
    views = [Selection.indexed(SHAPE, [rows]).spec(u) for rows in (slice(-2), slice(2, None))]
    wanted = choose(broadcast_rule([view.shape for view in views]), views, np.dtype(float)).operands
    assert sum(map(transfer, views, wanted)) == 1


def transpose(grid):
    rows, columns = (ht.DTensorSpec(grid, [ht.Shard(dim)], SHAPE) for dim in (0, 1))
    assert transfer(rows, columns) == RANKS - 1


def first_plan(plan):
    """Time a plan on a new grid, so that no cache knows it."""
    grid = Grid([RANKS], me=RANKS // 3)
    start = time.perf_counter()
    plan(grid)
    return time.perf_counter() - start


def import_seconds():
    command = [sys.executable, "-c", IMPORT]
    return float(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)


if __name__ == "__main__":
    print("\n| work | time | target |\n|---|---|---|")
    for work, measure, target in [
        ("import hpctensor, after NumPy and mpi4py", import_seconds, 150),
        ("first plan of a halo, 4,096 simulated ranks", lambda: first_plan(halo), 50),
        (
            "first plan of Shard(0) to Shard(1), 4,096 simulated ranks",
            lambda: first_plan(transpose),
            50,
        ),
    ]:
        ms = statistics.median(measure() for _ in range(7)) * 1e3
        print(f"| {work} | {ms:.1f} ms | {target} ms{' (missed)' * (ms > target)} |")
