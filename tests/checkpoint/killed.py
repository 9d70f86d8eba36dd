"""Jobs that die while they save: ``python -m tests.checkpoint.killed FOLDER [RANK CALL NUMBER WAIT]``."""

import errno
import itertools
import os
import signal
import sys
import warnings
from pathlib import Path

import numpy as np

import hpctensor as ht
from hpctensor.io import tiles
from tests.support.files import FILE_CALLS, before_file_call
from tests.support.forks import killed

FIELD = np.arange(24.0).reshape(6, 4)


def state_at(step):
    u = ht.asarray(FIELD + step, placements=[ht.Shard(1)] * ht.ones(()).mesh.ndim)
    return {"step": step, "u": u, "v": ht.asarray(FIELD - step), "n": np.full(3, step)}


def step_of(state):
    """Check that all of a state is from one step, and return that."""
    step = state["step"]
    assert np.array_equal(state["u"].numpy(), FIELD + step) and state["n"].tolist() == [step] * 3
    assert np.array_equal(state["v"].numpy(), FIELD - step)
    return step


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def killed_at(number, save):
    return killed(number, save, FILE_CALLS)


def full_at(number, save):
    """Save while the n-th call that needs room fails. Return whether there were that many."""

    def refuse():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with before_file_call(
        number, refuse, {"open", "write", "pwrite", "fsync", "mkdir", "replace"}
    ) as calls:
        try:
            save()
        except OSError as error:
            assert error.errno == errno.ENOSPC
    return len(calls) >= number


def sweep(interrupt, save, load):
    """Interrupt a save at each point in turn. Return how often the old and the new state survived."""
    outcomes = [0, 0]
    for number in itertools.count(1):
        save(2 * number)  # Over whatever the last one left.
        if not interrupt(number, lambda number=number: save(2 * number + 1)):
            return outcomes
        found = step_of(load()) - 2 * number
        assert found in (0, 1)
        outcomes[found] += 1


def every_point(folder):
    manager = ht.checkpoint.Manager(folder / "series", keep=1)
    one = (
        lambda step: ht.checkpoint.save(folder / "one", state_at(step)),
        lambda: ht.checkpoint.load(folder / "one"),
    )

    def in_background(step):
        manager.save(step, state_at(step), wait=False)
        manager.wait()

    series = (in_background, lambda: manager.restore()[1])
    print(*sweep(killed_at, *one), *sweep(killed_at, *series), *sweep(full_at, *one))
    assert len(list(folder.rglob("*.*"))) == 2 * 4, "something was left behind"


def one_point(folder, rank, call, number, wait):
    manager = ht.checkpoint.Manager(folder)
    manager.save(0, state_at(0))
    with before_file_call(number if ht.init_mesh().rank == rank else 0, die, {call}):
        manager.save(0, state_at(1), wait=wait)
        manager.wait()


if __name__ == "__main__":
    tiles.TILE_BYTES = 96
    warnings.simplefilter("error", UserWarning)  # What a kill leaves is known for what it is.
    if len(sys.argv) == 2:
        every_point(Path(sys.argv[1]))
    else:
        one_point(
            Path(sys.argv[1]),
            int(sys.argv[2]),
            sys.argv[3],
            int(sys.argv[4]),
            sys.argv[5] == "True",
        )
