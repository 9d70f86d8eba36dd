"""Saving a checkpoint: check the state, write its arrays, read them back, and commit."""

import errno
import hashlib
import json
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.checkpoint import checksums, manifest, pending
from hpctensor.checkpoint.tree import Encoding, spell
from hpctensor.checkpoint.writing import Part, write_parts
from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.mesh import ProcessMesh, world_ranks
from hpctensor.core.observe.profile import attributed
from hpctensor.core.state import unrecorded
from hpctensor.core.tensor import DTensor, Scalar
from hpctensor.io.files import PathLike, as_path
from hpctensor.io.into import group_for
from hpctensor.io.staging import led, require_same

#: In place of a world rank, on a rank that is outside an array's mesh.
_NOWHERE = 1 << 62


@unrecorded("checkpoint.save")
def save(folder: PathLike, state: Any, *, mesh: ProcessMesh | None = None) -> None:
    """Save nested state in a folder. Collective: each rank writes its part of every tensor.

    A failure or a kill at any moment leaves the folder's previous checkpoint whole. When the call
    returns, the new one is on the disk, and has been read back from there.

    Parameters
    ----------
    folder : str or path-like
        On a file system that all ranks share. It is made if need be. Other files in it are kept.
    state
        Dicts, lists and tuples of tensors, sparse matrices, NumPy arrays and scalars, numbers,
        text, bytes and None. Whatever is no tensor must be the same on every rank.
    mesh : ProcessMesh, optional
        The ranks that save together. By default the tensors' mesh (for a sub-mesh, its parent),
        or the default mesh if they have none or several.
    """
    group = group_for(state, mesh)
    if group.mesh.rank is not None:
        snapshot = attributed("checkpoint.save", Snapshot, group, as_path(folder), state)
        attributed("checkpoint.save", snapshot.write, group)


class Snapshot:
    """A state that the ranks agree on, ready to be written. Making one is collective."""

    def __init__(self, group: AxisGroup, folder: Path, state: Any) -> None:
        pending.wait_for(folder)
        require_same(group, "a checkpoint's folder", str(folder))
        with group.agreement():
            encoding, saving = Encoding(state), world_ranks(group.mesh)
            for place, array in encoding.arrays:
                if isinstance(array, DTensor) and not world_ranks(array.mesh) <= saving:
                    raise ValueError(
                        f"{spell(place)} is on {array.mesh}, which has ranks outside {group.mesh}: "
                        "pass a mesh= that spans all tensors"
                    )
        _require_one_state(group, encoding)
        self.folder = Path(group.share(folder.absolute())[0])
        self._tree, self._places = encoding.tree, [spell(place) for place, _ in encoding.arrays]
        self._version = encoding.version
        self._parts = [Part.of(array, group.mesh) for _, array in encoding.arrays]
        self._facts = [_facts(array) for _, array in encoding.arrays]
        # Every rank has a copy of a NumPy array, and every row of a mesh has one of a tensor on a
        # sub-mesh. A copy is known by its lowest rank. Only the first is written.
        meshes = [part.spec.mesh for part in self._parts]
        homes = {m: _NOWHERE if m.rank is None else min(world_ranks(m)) for m in set(meshes)}
        self._homes = [homes[mesh] for mesh in meshes]
        first = group.all_reduce(np.array(self._homes, np.int64), np.minimum)
        self._writes: list[bool] = (first == self._homes).tolist()
        for number in np.flatnonzero(first == _NOWHERE):
            raise _differs(self._places[number])

    def copy_blocks(self) -> None:
        """Stop sharing memory with the state, which may then change."""
        self._parts = [part.copied() for part in self._parts]

    def write(self, group: AxisGroup) -> None:
        """Write the checkpoint and commit it. Collective, over the same ranks."""
        name = led(group, manifest.begin, self.folder)
        try:
            files = [f"{name}/{number}.npy" for number in range(len(self._parts))]
            paths, sizes = [self.folder / file for file in files], [p.size for p in self._parts]
            crcs = self._combined(group, write_parts(group, paths, self._parts, self._writes))
            on_disk = checksums.of_files(group, paths, sizes, uncached=True)
            entries = []
            for n, (place, crc) in enumerate(zip(self._places, crcs, strict=True)):
                if on_disk[n] != crc:
                    reason = (
                        f"The disk doesn't hold what was written of {place}, so nothing is saved"
                    )
                    raise OSError(errno.EIO, reason, str(paths[n]))
                stored = {"file": files[n], "bytes": sizes[n], "crc32": crc}
                entries.append({"place": place, **stored, **self._facts[n]})
            led(group, manifest.commit, self.folder, name, entries, self._tree, self._version)
        except Exception:
            manifest.abandon(
                self.folder, name
            )  # On every rank: the first to raise may end the job.
            raise

    def _combined(self, group: AxisGroup, terms: list[int]) -> list[int]:
        """Return each array's checksum, and raise if that of another copy of it differs."""
        crcs = group.xor([term * writes for term, writes in zip(terms, self._writes, strict=True)])
        unwritten = {
            (number, home): terms[number]
            for number, home in enumerate(self._homes)
            if home != _NOWHERE and not self._writes[number]
        }
        copies: dict[tuple[int, int], int] = {}
        for theirs in group.share(unwritten):
            copies.update({copy: copies.get(copy, 0) ^ term for copy, term in theirs.items()})
        for (number, _), crc in sorted(copies.items()):
            if crc != crcs[number]:
                raise _differs(self._places[number])
        return crcs


def _require_one_state(group: AxisGroup, encoding: Encoding) -> None:
    """Ranks with different tensors would hang, and one rank's plain values would stand for all."""
    digest = hashlib.sha256(json.dumps([encoding.tree, encoding.leaves]).encode()).digest()
    digests = group.share(digest)
    if odd := next((rank for rank, other in enumerate(digests) if other != digests[0]), 0):
        views = group.share(encoding.leaves if group.rank in (0, odd) else [])
        pairs = zip_longest(views[0], views[odd])
        place = next(((a or b)[0] for a, b in pairs if repr(a) != repr(b)), "the state")
        raise _differs(place)


def _differs(place: str) -> ValueError:
    return ValueError(
        f"{place} differs between ranks, and a checkpoint holds one value for all: make it the "
        "same everywhere, or make a tensor of the ranks' values with ht.from_local"
    )


def _facts(array: Any) -> dict[str, Any]:
    facts: dict[str, Any] = {"kind": "numpy", "shape": list(array.shape), "dtype": str(array.dtype)}
    if isinstance(array, Scalar):
        facts["kind"] = "scalar"
    elif isinstance(array, DTensor):
        names = array.mesh.dim_names
        facts["kind"] = "tensor"
        facts["mesh"] = [list(axis) for axis in zip(names, array.mesh.shape, strict=True)]
        facts["sharding"] = [[names[axis] for axis in split.axes] for split in array.spec.splits]
        facts["requires_grad"] = array.requires_grad and array.is_leaf
    return facts
