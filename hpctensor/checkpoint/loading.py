"""Loading a checkpoint: verify each file in parallel, and read it into any layout."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.checkpoint import manifest
from hpctensor.checkpoint.checksums import share_of
from hpctensor.checkpoint.manifest import CheckpointError
from hpctensor.checkpoint.tree import Place, decode, spell
from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.distribute import layout_for
from hpctensor.core.observe.profile import attributed
from hpctensor.core.state import unrecorded
from hpctensor.core.tensor import Scalar, wrap
from hpctensor.io import npy
from hpctensor.io.files import PathLike, as_path, mesh_for, read_tensor
from hpctensor.io.staging import led, require_same
from hpctensor.layout.dist_attr import DistAttr
from hpctensor.layout.spec import DTensorSpec


@unrecorded("checkpoint.load")
def load(folder: PathLike, mesh: ProcessMesh | None = None, placements: Any = None) -> Any:
    """Return the state in a checkpoint. Collective: each rank verifies and reads its part.

    Parameters
    ----------
    folder : str or path-like
    mesh : ProcessMesh, optional
        It may have any shape and size.
    placements : sequence of placements or dict, optional
        By default each tensor gets its saved placements, as far as the mesh allows. A sequence is
        for all tensors that have dims. A dict has some of the state's keys or indices, and under
        each what is meant for that part: placements, another dict, or a DistAttr or DTensorSpec,
        which may be on a part of the mesh.

    Raises
    ------
    FileNotFoundError
        If no save to this folder was ever finished.
    CheckpointError
        If a file is damaged or missing.
    """
    if placements is None and isinstance(mesh, DistAttr | DTensorSpec):
        mesh, placements = None, mesh
    group = AxisGroup(mesh_for(mesh, placements))
    return attributed("checkpoint.load", _load, group, as_path(folder), placements)


def _load(group: AxisGroup, folder: Path, placements: Any) -> Any:
    # This is a barrier too, and some of the ranks may just have saved it.
    require_same(group, "a checkpoint's folder", str(folder))
    contents = led(group, manifest.read, folder)
    entries, tree = contents["arrays"], contents["state"]
    _check_keys(placements, decode(tree, lambda number, place: None), ())
    loaded: dict[int, Any] = {}

    def array(number: int, place: Place) -> Any:
        if number not in loaded:
            entry = entries[number]
            path = folder / entry["file"]
            if entry["kind"] == "numpy":
                _verify(group, path, entry, place)
                with group.agreement():
                    loaded[number] = np.load(path, allow_pickle=False)
            else:
                spec = _spec(group.mesh, entry, place, placements)
                _verify(group, path, entry, place)
                tensor = read_tensor(group, path, lambda: npy.opened(path, None), None, spec)
                if entry["kind"] == "scalar":
                    tensor = wrap(tensor._local, tensor.spec, Scalar)
                loaded[number] = tensor.requires_grad_() if entry.get("requires_grad") else tensor
        return loaded[number]

    return decode(tree, array)


def _verify(group: AxisGroup, path: Path, entry: dict[str, Any], place: Place) -> None:
    damaged = f"{path}, which holds {spell(place)}, is"
    with group.agreement():
        if not path.is_file():
            raise CheckpointError(f"{damaged} missing")
        if (size := path.stat().st_size) != entry["bytes"]:
            raise CheckpointError(f"{damaged} damaged: it has {size} bytes, not {entry['bytes']}")
        term = share_of(path, size, group.rank, group.size)
    if group.all_reduce(np.array(term), np.bitwise_xor) != entry["crc32"]:
        raise CheckpointError(f"{damaged} damaged: its checksum is wrong")


def _check_keys(placements: Any, state: Any, place: Place) -> None:
    """A misspelt key would otherwise be ignored."""
    if isinstance(placements, Mapping):
        items = dict(enumerate(state)) if isinstance(state, list | tuple) else state
        for key, inner in placements.items():
            if not isinstance(items, dict) or key not in items:
                raise KeyError(
                    f"placements are given for {spell((*place, key))}, which wasn't saved"
                )
            _check_keys(inner, items[key], (*place, key))


def _spec(mesh: ProcessMesh, entry: dict[str, Any], place: Place, placements: Any) -> Any:
    for key in place:
        placements = placements.get(key) if isinstance(placements, Mapping) else placements
    if isinstance(placements, DistAttr | DTensorSpec):
        mesh = mesh_for(None, placements)
    if not entry["shape"]:
        placements = None
    elif placements is None:
        placements = DistAttr(mesh, _restored(mesh, entry))
    try:
        return layout_for(mesh, placements, entry["shape"], entry["dtype"])
    except (TypeError, ValueError) as error:
        raise type(error)(f"{spell(place)}: {error}") from None


def _restored(mesh: ProcessMesh, entry: dict[str, Any]) -> list[list[Any]]:
    """Return the axes of each dim: matched by name, else by position, else over the same dims."""
    names, sharding = [name for name, _ in entry["mesh"]], entry["sharding"]
    if set(names) <= set(mesh.dim_names):
        return list(sharding)
    if len(names) == mesh.ndim:
        return [[names.index(name) for name in axes] for axes in sharding]
    restored: list[list[Any]] = [[] for _ in sharding]
    if dims := [dim for dim, axes in enumerate(sharding) if axes]:
        for axis in range(mesh.ndim):
            restored[dims[min(axis, len(dims) - 1)]].append(axis)
    return restored
