"""The saves that are being written in the background, and the errors that they have yet to report."""

import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path

from hpctensor.comm.background import Task
from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.job.failure import fail_at_exit
from hpctensor.comm.job.runtime import before_finalize
from hpctensor.comm.mesh import ProcessMesh

#: Each save whose outcome nobody has asked for, with its folder.
_SAVES: dict[Task, Path] = {}


def start(mesh: ProcessMesh, folder: Path, write: Callable[[AxisGroup], None]) -> Task:
    """Start writing a checkpoint. Collective."""
    _watch_exit()
    _SAVES[task := Task(mesh, write)] = folder.resolve()
    return task


def wait_for(folder: Path) -> None:
    """Wait for the saves to a folder, or below it. Nothing communicates, and errors are kept."""
    for task, target in _SAVES.copy().items():
        if target.is_relative_to(folder.resolve()):
            task.join()


def finish(task: Task) -> None:
    """Wait for a save, and raise its error unless that has been done."""
    task.join()
    if (folder := _SAVES.pop(task, None)) is not None and task.error is not None:
        error, task.error = task.error, None  # Its traceback holds the copies of the blocks.
        error.add_note(f"This was in the background save to {folder}.")
        raise error


@cache
def _watch_exit() -> None:
    def leave() -> None:
        for task in list(_SAVES):
            try:
                finish(task)
            except Exception:
                fail_at_exit(traceback.format_exc())

    before_finalize(leave)
