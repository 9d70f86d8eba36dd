"""Solve the heat equation with checkpoints: stop on SIGUSR1 or SIGTERM, and resume when run again.

Without --folder, it signals one rank halfway, resumes, and compares with an uninterrupted run.
"""

import signal
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import hpctensor as ht
from hpctensor.examples import console, heat


def solve(
    folder: Path, size: int, steps: int, every: int, *, signal_at: int | None = None
) -> ht.DTensor | None:
    """Carry on from the newest checkpoint. Return the final field, or None if a signal came first."""
    checkpoints = ht.checkpoint.Manager(folder / "checkpoints", keep=3)
    with ht.watch_signals() as watch:
        done, state = checkpoints.restore() or (0, {"u": heat.exact(size, 0.0)})
        u: ht.DTensor = state["u"]
        if u.shape != (size, size) or done > steps:
            ht.print0(
                f"{folder} holds step {done} of a run with --size {len(u)}: pass that size and at "
                "least as many --steps, or another --folder",
                file=sys.stderr,
            )
            sys.exit(2)
        v = u.copy()
        ht.print0(f"starting at step {done}")
        while done < steps:
            heat.step(u, v, heat.K)
            u, v, done = v, u, done + 1
            if done == signal_at:
                signal.raise_signal(signal.SIGUSR1)
            stop = watch.poll()
            # Periodic checkpoints are for the failures that send no signal.
            if stop or done % every == 0:
                checkpoints.save(done, {"u": u})
            if stop and done < steps:
                ht.print0(f"{stop.name}: stopped at step {done}")
                return None
    return u


def run(mesh: ht.ProcessMesh, folder: Path, size: int, steps: int, every: int) -> None:
    """Leave either the result in the folder, or the file that tells the batch script to requeue."""
    # A launcher may repeat the signal after the watch has ended. That must not fail the job.
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if mesh.rank == 0:
        (folder / "interrupted").unlink(missing_ok=True)
    field = solve(folder, size, steps, every)
    if mesh.rank == 0:
        folder.mkdir(parents=True, exist_ok=True)
    if field is not None:
        ht.save(folder / "field.npy", field)
        ht.print0(f"finished: {folder / 'field.npy'}")
    elif mesh.rank == 0:
        (folder / "interrupted").touch()


def check(mesh: ht.ProcessMesh, size: int, steps: int, every: int) -> None:
    """Check that an interrupted run ends with the very bits of an uninterrupted one."""
    # Nodes seldom share their temporary folder.
    parent = None if mesh.context.one_node else Path.cwd()
    with tempfile.TemporaryDirectory(dir=parent) if mesh.rank == 0 else nullcontext() as name:
        top = Path(mesh.comm.bcast(name))
        halfway = steps // 2 if mesh.rank == mesh.size - 1 else None
        stopped = solve(top / "interrupted", size, steps, every, signal_at=halfway)
        resumed = solve(top / "interrupted", size, steps, every)
        whole = solve(top / "whole", size, steps, every)
        if stopped is not None or resumed is None or whole is None:
            sys.exit("FAILED: only the first of the three runs should have stopped early")
        console.check("difference from an uninterrupted run", float(abs(resumed - whole).max()), 0)


def main() -> None:
    """Run the solver."""
    parser = console.Parser("restart", __doc__)
    parser.add_argument("--folder", type=Path, help="for checkpoints and the result, field.npy")
    parser.add_argument("--size", type=console.at_least(8), default=512, help="points a side")
    parser.add_argument("--steps", type=console.at_least(2), default=500, help="time steps")
    parser.add_argument(
        "--every", type=console.at_least(1), default=10_000, help="steps between checkpoints"
    )
    args = parser.parse_args()
    mesh = ht.init_mesh(device=args.device)
    if args.folder is None:
        check(mesh, args.size, args.steps, args.every)
    else:
        run(mesh, args.folder, args.size, args.steps, args.every)


if __name__ == "__main__":
    main()
