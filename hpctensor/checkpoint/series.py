"""A series of numbered checkpoints, of which the last few are kept."""

import operator
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpctensor.checkpoint import manifest, pending
from hpctensor.checkpoint.loading import load, loaders
from hpctensor.checkpoint.manifest import CheckpointError
from hpctensor.checkpoint.saving import Snapshot
from hpctensor.comm import background
from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.observe.profile import attributed
from hpctensor.core.state import unrecorded, user_frame
from hpctensor.io.files import PathLike, as_path
from hpctensor.io.into import group_for
from hpctensor.io.staging import led, require_same


class Manager:
    """Keeps the last checkpoints of a run, and resumes from the newest good one.

    Making one touches no file, and communicates nothing.

    Parameters
    ----------
    folder : str or path-like
        Each checkpoint is a folder in it, such as ``step-00000100``.
    keep : int or None, optional
        How many to keep, or None for all.
    """

    def __init__(self, folder: PathLike, keep: int | None = 3) -> None:
        if keep is not None and operator.index(keep) < 1:
            raise ValueError(f"keep must be at least 1, or None to keep all, not {keep}")
        self.folder, self.keep = as_path(folder), keep
        self._damaged: set[int] = set()
        self._task: background.Task | None = None

    def path(self, step: int) -> Path:
        """Return the folder of a step's checkpoint."""
        if (number := operator.index(step)) < 0:
            raise ValueError(f"a step must not be negative, and this is {number}")
        return self.folder / _name(number)

    def steps(self) -> list[int]:
        """Return the steps whose saves were finished, in ascending order. Nothing communicates.

        A background save is waited for, and counts if it succeeds.
        """
        pending.wait_for(self.folder)
        begun = _begun(self.folder)
        return [step for step in begun if (self.path(step) / manifest.MANIFEST).is_file()]

    @unrecorded("checkpoint.save")
    def save(
        self, step: int, state: Any, *, mesh: ProcessMesh | None = None, wait: bool = True
    ) -> None:
        """Save a step's state, and then remove earlier steps beyond ``keep``. Collective.

        With ``wait=False``, each rank copies its blocks and returns, and a thread writes them. If
        that fails, the next ``save``, ``restore`` or ``wait`` raises the error and does no more.
        A save that is still being written at exit is finished then.

        See :func:`hpctensor.checkpoint.save`.
        """
        self.wait()
        pending.wait_for(self.folder)  # Another manager's save would look unfinished to this one.
        step, group = operator.index(step), group_for(state, mesh)
        path = self.path(step)
        if group.mesh.rank is None:
            return
        snapshot = attributed("checkpoint.save", Snapshot, group, path, state)

        def write(group: AxisGroup) -> None:
            snapshot.write(group)
            self._damaged.discard(step)
            led(group, self._prune, snapshot.folder.parent, step)

        if wait or not all(group.share(background.possible())):
            attributed("checkpoint.save", write, group)
        else:
            with group.agreement():
                snapshot.copy_blocks()
            self._task = pending.start(group.mesh, snapshot.folder, write)

    def wait(self) -> None:
        """Wait until a background save is on the disk, or raise its error. Call it on every rank."""
        if self._task is not None:
            self._task.join()
            task, self._task = self._task, None
            pending.finish(task)

    def restore(
        self, mesh: ProcessMesh | None = None, placements: Any = None, *, into: Any = None
    ) -> tuple[int, Any] | None:
        """Return the highest step that loads and its state, or None if none was saved. Collective.

        A checkpoint that is damaged or lacks its manifest is passed over with a warning. If all
        are damaged, CheckpointError is raised, so that a run never starts afresh unnoticed. See
        :func:`hpctensor.checkpoint.load`.
        """
        self.wait()
        pending.wait_for(self.folder)
        group, faults, damaged, found = loaders(mesh, placements, into), [], False, None
        # This is a barrier too, and some of the ranks may still be saving.
        require_same(group, "a checkpoint's folder", str(self.folder))
        for step, fault in led(group, self._candidates):
            if fault:
                faults.append(fault)
                continue
            try:
                found = step, load(self.path(step), mesh, placements, into=into)
                break
            except CheckpointError as error:
                self._damaged.add(step)
                faults.append(str(error))
                damaged = True
        if damaged and not found:
            raise CheckpointError(
                f"every checkpoint in {self.folder} is damaged: {'; '.join(faults)}"
            )
        if faults:
            outcome = f"resuming from step {found[0]}" if found else "nothing is restored"
            warnings.warn(f"{outcome}: {'; '.join(faults)}", stacklevel=user_frame()[1])
        return found

    def _candidates(self) -> list[tuple[int, str]]:
        """List the steps that may hold a checkpoint, highest first, with what keeps any from loading."""
        found = []
        for step in reversed(_begun(self.folder)):
            if manifest.is_missing(path := self.path(step)):
                found.append((step, f"{path} has no {manifest.MANIFEST}, and is left as it is"))
            elif (path / manifest.MANIFEST).is_file():
                found.append((step, ""))
        if not found:
            with suppress(OSError, ValueError):
                manifest.read(self.folder)
                return [(0, f"{self.folder} is one checkpoint, which ht.checkpoint.load reads")]
        return found

    def _prune(self, folder: Path, saved: int) -> None:
        """Later steps stay: they may be damaged, and must not push out the one just saved."""
        kept = 1
        for step in reversed(_begun(folder)):
            path = folder / _name(step)
            if step >= saved or path.is_symlink():
                continue
            try:
                manifest.read(path)
            except FileNotFoundError:
                manifest.remove(path)  # This takes only what a killed save or removal left.
            except (OSError, ValueError):
                continue  # What can't be read may not be ours.
            else:
                if self.keep is not None and kept >= self.keep:
                    manifest.remove(path)
                kept += step not in self._damaged


def _name(step: int) -> str:
    return f"step-{step:08d}"


def _begun(folder: Path) -> list[int]:
    with suppress(FileNotFoundError):
        names = {path.name for path in folder.iterdir()}
        steps = {int(name[5:]) for name in names if re.fullmatch("step-[0-9]+", name)}
        return sorted(step for step in steps if _name(step) in names)
    return []
