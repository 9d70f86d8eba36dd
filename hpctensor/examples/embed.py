"""Use hpctensor inside an mpi4py code, on that code's own communicator and arrays, with no copy."""

import importlib
import math
from typing import Any

import numpy as np
from mpi4py import MPI

import hpctensor as ht
from hpctensor.examples import console

#: The diffusion number of one time step.
K = 0.2


class Host:
    """The existing code. It carries a periodic field along its rows, and knows nothing of hpctensor.

    Each rank holds some rows, between two ghost rows. The last rank takes those left over. ``xp`` is
    NumPy or CuPy.
    """

    def __init__(self, comm: Any, size: int, xp: Any) -> None:
        self.comm, self.xp = comm, xp
        first = comm.rank * (size // comm.size)
        stop = size if comm.rank == comm.size - 1 else first + size // comm.size
        self.rows = np.arange(first, stop)
        self.ghosted = xp.zeros((len(self.rows) + 2, size))
        self.ghosted[1:-1] = xp.asarray(wave(self.rows, size))

    def advect(self) -> None:
        """Move the field on by one row."""
        comm, u = self.comm, self.ghosted
        after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        u[0] = self.xp.asarray(comm.sendrecv(on_host(u[-2]), after, source=before))
        u[1:-1] = u[:-2].copy()


def on_host(array: Any) -> Any:
    """Return a NumPy or CuPy array as NumPy's."""
    return array if isinstance(array, np.ndarray) else array.get()


def wave(rows: Any, size: int) -> Any:
    """Return some rows of the initial field."""
    return np.outer(np.sin(2 * np.pi / size * rows), np.cos(2 * np.pi / size * np.arange(size)))


def laplacian(u: Any) -> Any:
    """Apply the five-point stencil to a block that has halos."""
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def solve(comm: Any, size: int, steps: int, device: str) -> tuple[float, float]:
    """Add diffusion and a diagnostic to the host. Return the errors of its field and its energy."""
    mesh = ht.init_mesh(comm=comm, device=device)  # First, since it chooses this rank's GPU.
    host = Host(comm, size, importlib.import_module("cupy" if device == "cuda" else "numpy"))
    field = ht.from_local(host.ghosted[1:-1], mesh, [ht.Shard(0)])
    for _ in range(steps):
        host.advect()
        # This writes to the host's array.
        field += K * ht.local_map(laplacian, field, halo=1, periodic=True)
    energy = float((field * field).mean())

    decay = (1 - 8 * K * math.sin(math.pi / size) ** 2) ** steps
    error = abs(on_host(host.ghosted[1:-1]) - decay * wave(host.rows - steps, size)).max()
    return comm.allreduce(error, MPI.MAX), abs(energy - decay**2 / 4)


def main() -> None:
    """Run the solver on all ranks but the last, which the host keeps for other work."""
    parser = console.Parser("embed", __doc__)
    parser.add_argument("--size", type=console.at_least(4), default=250, help="points a side")
    parser.add_argument("--steps", type=console.at_least(1), default=200, help="time steps")
    args = parser.parse_args()

    world = MPI.COMM_WORLD
    solvers = min(max(world.size - 1, 1), args.size)
    comm = world.Split(0 if world.rank < solvers else MPI.UNDEFINED)
    errors = solve(comm, args.size, args.steps, args.device) if world.rank < solvers else None
    field, energy = world.bcast(errors)

    ht.print0(
        f"{args.size} x {args.size} points, {args.steps} steps, {solvers} of {world.size} ranks"
    )
    console.check("error in the host's own array", field, 1e-11)
    console.check("error in the mean energy", energy, 1e-11)


if __name__ == "__main__":
    main()
