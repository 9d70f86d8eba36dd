"""``save``, ``load`` and ``describe``: finding a file's format, and keeping the ranks in step."""

import errno
import os
import stat
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.comm.sections import enclosing
from hpctensor.core.dispatch import readable
from hpctensor.core.distribute import layout_for
from hpctensor.core.observe.profile import attributed
from hpctensor.core.operands import as_tensors
from hpctensor.core.state import need_values, unrecorded
from hpctensor.core.tensor import DTensor, wrap
from hpctensor.io import hdf5, npy, safetensors, zarr
from hpctensor.io.staging import require_same
from hpctensor.io.stored import Stored
from hpctensor.io.tiles import read_block
from hpctensor.layout.dist_attr import DistAttr
from hpctensor.layout.spec import DTensorSpec

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_FORMATS: dict[str, ModuleType] = {
    "npy": npy,
    "hdf5": hdf5,
    "zarr": zarr,
    "safetensors": safetensors,
}
_EXTENSIONS = {".npy": "npy", ".zarr": "zarr", ".safetensors": "safetensors"}
_EXTENSIONS |= dict.fromkeys([".h5", ".hdf5", ".hdf", ".he5"], "hdf5")
_SIGNATURES = {b"\x93NUMPY": "npy", b"\x89HDF\r\n\x1a\n": "hdf5"}
_FOREIGN = {
    b"PK\x03\x04": "a zip archive, such as .npz or PyTorch's: unpack it, or convert it",
    b"CDF\x01": "classic NetCDF: convert it with nccopy -k nc4",
    b"CDF\x02": "classic NetCDF: convert it with nccopy -k nc4",
    b"CDF\x05": "classic NetCDF: convert it with nccopy -k nc4",
    b"version https://git-lfs": "a Git LFS pointer: fetch the file itself",
    **{bytes([0x80, protocol]): "a pickle, which is never loaded" for protocol in range(2, 6)},
}


@unrecorded("save")
def save(
    path: PathLike,
    tensor: Any,
    *,
    name: str | None = None,
    format: str | None = None,
    chunks: Any = None,
) -> None:
    """Write a tensor to a file. Collective over its mesh, whose ranks must share a file system.

    Whole rows are written where they are; other layouts, and Zarr's chunks, are exchanged a few
    MiB at a time. If the save fails, every rank raises, and the old file is left as it was.

    Parameters
    ----------
    path : str or path-like
    tensor : DTensor, or dict of them
        A dict puts several tensors into a container, under its keys.
    name : str, optional
        The name within an HDF5, safetensors or Zarr container. Its other contents are kept.
    format : {"npy", "hdf5", "zarr", "safetensors"}, optional
        By default the extension decides, in either case.
    chunks : tuple of int, optional
        For Zarr. By default a chunk is at most 4 MiB.
    """
    if isinstance(tensor, Mapping) and (name is not None or not tensor):
        raise ValueError("save takes a tensor, or a dict of one or more tensors and no name=")
    named = tensor if isinstance(tensor, Mapping) else {"" if name is None else name: tensor}
    tensors = dict(zip(named, as_tensors(*named.values()), strict=True))
    meshes = {t.mesh for t in tensors.values()}
    mesh, *others = set(map(enclosing, meshes)) if len(meshes) > 1 else meshes
    if not all(isinstance(key, str) for key in tensors):
        raise TypeError(f"the names of arrays are text, not {list(tensors)}")
    if others:
        raise ValueError("tensors that are saved in one file must be on one mesh, or one Pipe's")
    for t in tensors.values():
        readable(t, "save")
    group, given = AxisGroup(mesh), as_path(path)
    arrays = [(key, t.shape, t.dtype.name) for key, t in tensors.items()]
    require_same(group, "what is saved", (str(given), arrays))
    format = _known(format) or _EXTENSIONS.get(given.suffix.lower())
    if format is None:
        raise ValueError(
            f"the extension of {given} is none of {', '.join(_EXTENSIONS)}: change it, or pass format="
        )
    if chunks is not None and format != "zarr":
        raise ValueError(f"chunks= is for Zarr, and {format} is written in one piece")
    if mesh.rank is not None:
        # A link stays a link, and what it points to is replaced.
        target = Path(group.share(os.path.realpath(given))[0])
        options = () if chunks is None else (chunks,)
        attributed("save", _FORMATS[format].save, group, target, tensors, *options)


@unrecorded("load")
def load(
    path: PathLike,
    mesh: ProcessMesh | None = None,
    placements: Any = None,
    *,
    name: str | None = None,
    format: str | None = None,
) -> DTensor:
    """Read a tensor from a file. Collective: each rank reads its part, and all agree on errors.

    The result is C-ordered and in native byte order. Nothing is ever unpickled.

    Parameters
    ----------
    path : str or path-like
    mesh : ProcessMesh, optional
    placements : sequence of placements, DistAttr or DTensorSpec, optional
        By default the leading dims are sharded.
    name : str, optional
        The name within a container, unless that holds only one array.
    format : {"npy", "hdf5", "zarr", "safetensors"}, optional
        By default the contents decide.
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be text, not {name!r}")
    file, group = as_path(path), AxisGroup(mesh_for(mesh, placements))
    # This is a barrier too, and one of the ranks may just have written the file.
    require_same(group, "what is loaded", (str(file), name))

    def opened() -> Any:
        return _FORMATS[_format_of(file, format)].opened(file, name)

    tensor: DTensor = attributed("load", read_tensor, group, file, opened, mesh, placements)
    return tensor


def describe(path: PathLike, *, format: str | None = None) -> dict[str, Any]:
    """Say what an array file holds, from its metadata alone. It needs no MPI.

    Returns
    -------
    dict
        ``"format"``, and ``"arrays"``, which maps each name to a dict of its ``"shape"``, its
        stored ``"dtype"`` as text, and details such as ``"order"``, ``"chunks"`` and
        ``"compression"``. An array that is the whole file has the name "". Some formats add a
        ``"version"`` or ``"metadata"``.
    """
    file = as_path(path)
    format = _format_of(file, format)
    return {"format": format, **_FORMATS[format].describe(file)}


def read_tensor(
    group: AxisGroup,
    path: Path,
    opened: Callable[[], AbstractContextManager[Stored]],
    mesh: Any,
    placements: Any,
) -> DTensor:
    """Read each rank's block of a stored array. The group agrees on errors."""
    with group.agreement(), ExitStack() as stack:
        stored = stack.enter_context(opened())
        if stored.dtype.kind not in "biufc":
            raise ValueError(f"{path} holds dtype {stored.dtype}, but tensors hold only numbers")
        spec = layout_for(mesh, placements, stored.shape, stored.dtype.str)
        block = spec.mesh.backend.empty(spec.local_shape, spec.dtype)
        if block.size:
            read_block(stored.read, spec.box, block)
    require_same(group, f"the array in {path}", (spec.shape, spec.dtype.name))
    tensor = wrap(block, spec.replace(partial=()))
    return tensor.reshard(spec) if spec.partial else tensor


def mesh_for(mesh: Any, placements: Any) -> ProcessMesh:
    """Return the mesh that ``mesh=`` and ``placements=`` ask for, before any shape is known."""
    if isinstance(layout := placements if mesh is None else mesh, DistAttr | DTensorSpec):
        mesh = layout.mesh
    found: ProcessMesh = layout_for(mesh, None, (), bool).mesh
    need_values("a file", found)
    return found


def as_path(path: PathLike) -> Path:
    """Read a path that is given as text, as bytes or as an object."""
    return Path(os.fsdecode(path))


def _known(format: str | None) -> str | None:
    if format is not None and format not in _FORMATS:
        raise ValueError(f"format must be one of {', '.join(_FORMATS)}, not {format!r}")
    return format


def _format_of(path: Path, format: str | None) -> str:
    """Tell a file's format by its first bytes, and failing that by its extension."""
    format, mode = _known(format), path.stat().st_mode
    expected = format or _EXTENSIONS.get(path.suffix.lower())
    if stat.S_ISDIR(mode):
        if format in (None, "zarr") and any((path / name).exists() for name in zarr.MARKERS):
            return "zarr"
        if expected == "zarr":
            return expected
        reason = "Is a folder, and no Zarr store (ht.checkpoint.load reads checkpoints)"
        raise IsADirectoryError(errno.EISDIR, reason, str(path))
    if not stat.S_ISREG(mode):  # Opening a pipe would wait for ever.
        raise ValueError(f"{path} is not a regular file")
    with open(path, "rb") as file:
        start = file.read(32)
    if not start:
        raise ValueError(f"{path} is empty")
    found = next((kind for sign, kind in _SIGNATURES.items() if start.startswith(sign)), None)
    if found is None and start[5:9] == b"\0\0\0{":  # A modest length, and then JSON.
        found = "safetensors"
    if found and expected not in (None, found) and format is None:
        raise ValueError(f"{path} is named as {expected}, but holds {found}: pass format={found!r}")
    for sign, what in _FOREIGN.items():
        if not found and start.startswith(sign):
            raise ValueError(f"{path} is {what}")
    # HDF5's signature may follow a user block, as it does in MATLAB's files.
    netcdf = "hdf5" if path.suffix.lower() in (".nc", ".nc4", ".mat") else None
    if chosen := expected or found or netcdf:
        return chosen
    raise ValueError(f"{path} is in none of the formats {', '.join(_FORMATS)}")
