"""A series of numbered checkpoints, of which the last few are kept."""

import operator
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpctensor.checkpoint import manifest
from hpctensor.checkpoint.loading import load
from hpctensor.checkpoint.manifest import CheckpointError
from hpctensor.checkpoint.saving import group_for, save
from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.io.files import PathLike, as_path, mesh_for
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

    def path(self, step: int) -> Path:
        """Return the folder of a step's checkpoint."""
        if (number := operator.index(step)) < 0:
            raise ValueError(f"a step must not be negative, and this is {number}")
        return self.folder / f"step-{number:08d}"

    def steps(self) -> list[int]:
        """Return the steps whose saves were finished, in ascending order. Nothing communicates."""
        return [step for step in self._begun() if (self.path(step) / manifest.MANIFEST).is_file()]

    def save(self, step: int, state: Any, *, mesh: ProcessMesh | None = None) -> None:
        """Save a step's state, and then remove earlier steps beyond ``keep``. Collective.

        See :func:`hpctensor.checkpoint.save`.
        """
        step, group = operator.index(step), group_for(state, mesh)
        save(self.path(step), state, mesh=group.mesh)
        self._damaged.discard(step)
        if group.mesh.rank is not None:
            led(group, self._prune, step)

    def restore(
        self, mesh: ProcessMesh | None = None, placements: Any = None
    ) -> tuple[int, Any] | None:
        """Return the highest step that loads and its state, or None if none was saved. Collective.

        A damaged checkpoint is passed over with a warning. If all are damaged, CheckpointError is
        raised, so that a run never starts afresh unnoticed. See :func:`hpctensor.checkpoint.load`.
        """
        group, errors = AxisGroup(mesh_for(mesh, placements)), []
        # This is a barrier too, and some of the ranks may still be saving.
        require_same(group, "a checkpoint's folder", str(self.folder))
        for step in reversed(led(group, self.steps)):
            try:
                state = load(self.path(step), mesh, placements)
            except CheckpointError as error:
                self._damaged.add(step)
                errors.append(str(error))
                continue
            if errors:
                warnings.warn(f"resuming from step {step}: {'; '.join(errors)}", stacklevel=2)
            return step, state
        if errors:
            raise CheckpointError(
                f"every checkpoint in {self.folder} is damaged: {'; '.join(errors)}"
            )
        return None

    def _begun(self) -> list[int]:
        with suppress(FileNotFoundError):
            names = {path.name for path in self.folder.iterdir()}
            steps = {int(name[5:]) for name in names if re.fullmatch("step-[0-9]+", name)}
            return sorted(step for step in steps if self.path(step).name in names)
        return []

    def _prune(self, saved: int) -> None:
        """Later steps stay: they may be damaged, and must not push out the one just saved."""
        kept = 1
        for step in reversed(self._begun()):
            path = self.path(step)
            if step >= saved or path.is_symlink():
                continue
            try:
                manifest.read(path)
            except FileNotFoundError:
                manifest.remove(path)  # A killed save or removal left it.
            except (OSError, ValueError):
                continue  # What can't be read may not be ours.
            else:
                if self.keep is not None and kept >= self.keep:
                    manifest.remove(path)
                kept += step not in self._damaged
