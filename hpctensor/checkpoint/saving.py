"""Saving a checkpoint: check the state, write its arrays in parallel, and commit."""

import hashlib
import json
import warnings
from contextlib import ExitStack, suppress
from itertools import zip_longest
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from hpctensor.checkpoint import manifest
from hpctensor.checkpoint.checksums import Terms
from hpctensor.checkpoint.tree import Encoding, spell
from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.mesh import ProcessMesh, world_ranks
from hpctensor.comm.sections import enclosing
from hpctensor.core.dispatch import readable
from hpctensor.core.observe.profile import attributed
from hpctensor.core.state import unrecorded
from hpctensor.core.tensor import DTensor, Scalar
from hpctensor.core.trees import leaves
from hpctensor.io import npy
from hpctensor.io.files import PathLike, as_path, mesh_for
from hpctensor.io.raw import Raw
from hpctensor.io.staging import agree, led, require_same
from hpctensor.io.tiles import write_tiles


@unrecorded("checkpoint.save")
def save(folder: PathLike, state: Any, *, mesh: ProcessMesh | None = None) -> None:
    """Save nested state in a folder. Collective: each rank writes its part of every tensor.

    A failure or a kill at any moment leaves the folder's previous checkpoint whole. When the call
    returns, the new one is on the disk.

    Parameters
    ----------
    folder : str or path-like
        On a file system that all ranks share. It is made if need be. Other files in it are kept.
    state
        Dicts, lists and tuples of tensors, NumPy arrays and scalars, numbers, text, bytes and
        None. Whatever is no tensor must be the same on every rank.
    mesh : ProcessMesh, optional
        The ranks that save together. By default the tensors' mesh (for a sub-mesh, its parent),
        or the default mesh if they have none or several.
    """
    group = group_for(state, mesh)
    if group.mesh.rank is not None:
        attributed("checkpoint.save", _save, group, as_path(folder), state)


def group_for(state: Any, mesh: ProcessMesh | None) -> AxisGroup:
    """Return the ranks that save a state together."""
    if mesh is None:
        with suppress(RecursionError):  # Encoding explains that.
            meshes = {leaf.mesh for leaf in leaves(state) if isinstance(leaf, DTensor)}
            tops = {enclosing(m.parent[0] if m.parent else m) for m in meshes}
            mesh = tops.pop() if len(tops) == 1 else None
    return AxisGroup(mesh_for(mesh, None))


def _save(group: AxisGroup, folder: Path, state: Any) -> None:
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
    arrays = [array for _, array in encoding.arrays]
    for array in arrays:
        if isinstance(array, DTensor):
            readable(array, "checkpoint.save")
    folder = Path(group.share(folder.absolute())[0])
    name = led(group, manifest.begin, folder)
    try:
        paths = [folder / name / f"{number}.npy" for number in range(len(arrays))]
        led(group, _write_headers, paths, arrays)
        entries = []
        for path, (place, array), (size, crc) in zip(
            paths, encoding.arrays, _write_arrays(group, paths, encoding), strict=True
        ):
            stored = {"file": f"{name}/{path.name}", "bytes": size, "crc32": crc}
            entries.append({"place": spell(place), **stored, **_facts(array)})
        led(group, manifest.commit, folder, name, entries, encoding.tree)
    except Exception:
        manifest.abandon(folder, name)  # On every rank: the first to raise may end the job.
        raise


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


def _write_headers(paths: list[Path], arrays: list[Any]) -> None:
    for path, array in zip(paths, arrays, strict=True):
        if isinstance(array, DTensor):
            header = npy.header(array.shape, array.dtype)
            Raw(path, len(header), array.shape, array.dtype).create(header)


def _write_arrays(group: AxisGroup, paths: list[Path], encoding: Encoding) -> list[tuple[int, int]]:
    """Return each file's size and checksum.

    Every rank has a copy of a NumPy array, and every row of a mesh has one of a tensor on a
    sub-mesh. The first copy is written, and the others are compared with it by their checksums.
    """
    results, failure = [], None
    for path, (place, array) in zip(paths, encoding.arrays, strict=True):
        found = None
        if isinstance(array, DTensor):
            home = None if array.mesh.rank is None else min(world_ranks(array.mesh))
            first = next(other for other in group.share(home) if other is not None)
            if home is not None:
                found, failure = _write_tensor(path, array, home == first)
        else:
            try:
                found = _write_numpy(path, array, group.rank == 0)
            except Exception as error:
                failure = error
        agree(group, failure)
        result, *others = set(group.share(found)) - {None}
        if others or result is None:
            raise _differs(spell(place))
        results.append(result)
    return results


def _write_tensor(
    path: Path, tensor: DTensor, writes: bool
) -> tuple[tuple[int, int], Exception | None]:
    header, terms, group = npy.header(tensor.shape, tensor.dtype), Terms(), AxisGroup(tensor.mesh)
    raw = Raw(path, len(header), tensor.shape, tensor.dtype)
    if group.rank == 0:
        terms.add(0, header)
    if writes:
        failure = raw.write(tensor, sync=True, watch=terms.add)
    else:
        failure = write_tiles(tensor, lambda box, x: terms.add(raw.position(box), x.tobytes()))
    crc = group.all_reduce(np.array(terms.total(raw.end)), np.bitwise_xor)
    return (raw.end, int(crc)), failure


def _write_numpy(path: Path, array: Any, writes: bool) -> tuple[int, int]:
    terms = Terms()
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):  # About header versions.
        file = stack.enter_context(open(path, "xb")) if writes else None

        def write(data: bytes) -> None:
            terms.add(terms.end, data)
            if file:
                file.write(data)

        # An array's memory order may differ between ranks, so it must not reach the file.
        sink: Any = SimpleNamespace(write=write)
        np.lib.format.write_array(sink, np.asarray(array, order="C"), allow_pickle=False)
    return terms.end, terms.total(terms.end)
