"""``save``, ``load`` and ``describe``: finding a file's format, and keeping the ranks in step."""

import errno
import os
import stat
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.mesh import ProcessMesh, default_mesh
from hpctensor.comm.sections import enclosing
from hpctensor.core.dispatch import readable
from hpctensor.core.distribute import layout_for
from hpctensor.core.observe.profile import attributed
from hpctensor.core.operands import as_tensors
from hpctensor.core.state import need_values, unrecorded
from hpctensor.core.tensor import DTensor, wrap
from hpctensor.io import cf, hdf5, netcdf, npy, npz, regions, safetensors, zarr
from hpctensor.io.labels import labels_for, plain
from hpctensor.io.locks import exclusive
from hpctensor.io.staging import agree, held, require_same
from hpctensor.io.stored import Stored, blaming, refuse_bfloat16
from hpctensor.io.tiles import read_block
from hpctensor.io.versions import ChangedError, Pin
from hpctensor.layout.dist_attr import DistAttr
from hpctensor.layout.spec import DTensorSpec, as_dtype
from hpctensor_kernels import Array
from hpctensor_kernels.dtypes import dtype_text, is_number

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_FORMATS: dict[str, ModuleType] = {
    "npy": npy,
    "npz": npz,
    "hdf5": hdf5,
    "netcdf": netcdf,
    "zarr": zarr,
    "safetensors": safetensors,
}
_EXTENSIONS = {".npy": "npy", ".npz": "npz", ".zarr": "zarr", ".safetensors": "safetensors"}
_EXTENSIONS |= dict.fromkeys([".h5", ".hdf5", ".hdf", ".he5"], "hdf5")
_EXTENSIONS |= dict.fromkeys([".nc", ".nc4"], "netcdf")
_SIGNATURES = {b"\x93NUMPY": "npy", hdf5.SIGNATURE: "hdf5"}
_SIGNATURES |= dict.fromkeys([b"PK\3\4", b"PK\5\6"], "npz")
_SIGNATURES |= dict.fromkeys([b"CDF\1", b"CDF\2", b"CDF\5"], "netcdf")
#: The formats that have dimension names and attributes.
_LABELLED = ("hdf5", "netcdf", "zarr")
_FOREIGN = {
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
    dims: Any = None,
    attrs: Mapping[str, Any] | None = None,
) -> None:
    """Write a tensor to a file. Collective over its mesh, whose ranks must share a file system.

    Whole rows are written where they are; other layouts, Zarr's chunks, and all of NetCDF and
    .npz are exchanged a few MiB at a time. If the save fails, every rank raises, and the old file
    is left as it was. An array that is replaced keeps its dimension names and attributes, except
    those that encode its old values, such as ``scale_factor``.

    Parameters
    ----------
    path : str or path-like
    tensor : DTensor, or dict of them
        A dict puts several tensors into a container, under its keys.
    name : str, optional
        The name within a container, which is any format but .npy. Its other contents are kept.
    format : {"npy", "npz", "hdf5", "netcdf", "zarr", "safetensors"}, optional
        By default the extension decides, in either case. A new NetCDF file is NetCDF-4, unless
        this is one of the netCDF4 library's formats, such as "NETCDF3_CLASSIC".
    chunks : tuple of int, optional
        For Zarr. By default a chunk is at most 4 MiB.
    dims : tuple of str, or dict of them by name, optional
        Dimension names, for HDF5, NetCDF and Zarr.
    attrs : dict, or dict of them by name, optional
        Attributes, for the same formats. They describe the values as given, and don't change them.
    """
    if isinstance(tensor, Mapping) and (name is not None or not tensor):
        raise ValueError("save takes a tensor, or a dict of one or more tensors and no name=")
    named = tensor if isinstance(tensor, Mapping) else {"" if name is None else name: tensor}
    given = as_path(path)
    group, tensors = collect(given, named)
    options: dict[str, Any] = {}
    if format in netcdf.MODELS:
        options["model"] = format
    format = _known(format) or _EXTENSIONS.get(given.suffix.lower())
    if format is None:
        raise ValueError(
            f"the extension of {given} is none of {', '.join(_EXTENSIONS)}: change it, or pass format="
        )
    if format != "safetensors":
        refuse_bfloat16(tensors, format)
    if chunks is not None:
        if format != "zarr":
            raise ValueError(f"chunks= is for Zarr, and {format} is written in one piece")
        options["chunks"] = chunks
    if format in _LABELLED:
        attrs = on_host(attrs)
        with group.agreement():
            options["labels"] = labels_for(tensors, dims, attrs)
        require_same(group, "dims= and attrs=", repr(plain(options["labels"])))
    elif dims is not None or attrs:
        raise ValueError(f"{format} has no place for dims= or attrs=: use {', '.join(_LABELLED)}")
    if group.mesh.rank is not None:
        write = partial(_FORMATS[format].save, **options)
        attributed("save", write, group, real_path(group, given), tensors)


def collect(path: Path, named: Mapping[str, Any]) -> tuple[AxisGroup, dict[str, DTensor]]:
    """Return the ranks that save some values to a path, and the values as settled tensors."""
    tensors = dict(zip(named, as_tensors(*named.values()), strict=True))
    meshes = {t.mesh for t in tensors.values()} or {mesh_for(None, None)}
    mesh, *others = set(map(enclosing, meshes)) if len(meshes) > 1 else meshes
    if not all(isinstance(key, str) for key in tensors):
        raise TypeError(f"the names of arrays are text, not {list(tensors)}")
    if others:
        raise ValueError("tensors that are saved in one file must be on one mesh, or one Pipe's")
    for t in tensors.values():
        readable(t, "save")
    group, arrays = AxisGroup(mesh), [(key, t.shape, t.dtype.name) for key, t in tensors.items()]
    require_same(group, "what is saved", (str(path), arrays))
    return group, tensors


def real_path(group: AxisGroup, path: Path) -> Path:
    """Return what a save replaces: a link stays a link. Collective."""
    return Path(group.share(os.path.realpath(path))[0])


def on_host(attrs: Any) -> Any:
    """Gather the tensors among attributes, such as a mean. Collective."""
    if isinstance(attrs, Mapping):
        return {key: on_host(value) for key, value in attrs.items()}
    here = isinstance(attrs, DTensor) and attrs.mesh.rank is not None
    return attrs.numpy()[()] if here else attrs


@unrecorded("load")
def load(
    path: PathLike,
    mesh: ProcessMesh | None = None,
    placements: Any = None,
    *,
    name: str | None = None,
    format: str | None = None,
    region: Any = None,
    decode: bool | None = None,
    dtype: Any = None,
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
    format : {"npy", "npz", "hdf5", "netcdf", "zarr", "safetensors"}, optional
        By default the contents decide.
    region : basic index, optional
        The part to read, such as ``np.s_[3, ::2]``. ``placements`` are those of that part.
    decode : bool, optional
        True applies ``_FillValue``, ``missing_value``, ``scale_factor``, ``add_offset``,
        ``_Unsigned`` and ``dtype="bool"`` as xarray does. False gives the stored values. So does
        the default, with a warning if decoding could change one.
    dtype : dtype, optional
        Cast to this, which may round but must be of the same kind or a wider one. By default it is
        the stored dtype, except that bfloat16 is widened to float32.
    """
    dtype = None if dtype is None else as_dtype(dtype)
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be text, not {name!r}")
    if decode not in (None, True, False):
        raise TypeError(f"decode must be True, False or None, not {decode!r}")
    file, group = as_path(path), _everyone(mesh_for(mesh, placements))
    index, ignored = None if region is None else regions.as_index(region), list[str]()
    extents: list[int] = []

    @contextmanager
    def opened(pin: Pin) -> Iterator[Stored]:
        try:
            with _FORMATS[_format_of(file, format)].opened(file, name) as stored:
                extents[:], stored = stored.shape, stored.meant_for(dtype)
                if decode:
                    with blaming(file, "CF-encoded"):
                        stored = cf.decoded(stored)
                elif decode is None and stored.attrs:
                    ignored[:] = cf.pending(stored)
                yield stored if index is None else regions.restricted(stored, index)
        finally:
            pin.check()

    def attempt(last: bool) -> DTensor:
        # Each rank pins the array before they meet and checks it afterwards, so all read one version.
        with Pin(file / name.removeprefix("/") if name and os.path.isdir(file) else file) as pin:
            # This is a barrier too, and one of the ranks may just have written the file.
            require_same(group, "what is loaded", (str(file), name, index, decode, str(dtype)))
            try:
                tensor = read_tensor(group, file, partial(opened, pin), mesh, placements)
            except (ValueError, KeyError) as error:
                # A series grows in place, and a reader can fail in the middle of a step.
                if not last and any(group.share(pin.written())):
                    raise ChangedError from error
                raise
            # Its last step must be the same one for all.
            if index is not None and len(set(group.share(tuple(extents)))) > 1:
                raise ChangedError(f"the array in {file} must be the same on every rank")
            return tensor

    tensor: DTensor = attributed("load", _between_saves, group, file, attempt)
    if ignored:
        warnings.warn(
            f"{f'{name!r} in ' if name else ''}{file} is encoded with {' and '.join(ignored)}, and "
            "its stored values are loaded: pass decode=True for the real ones, or decode=False",
            stacklevel=3,
        )
    return tensor if dtype is None else tensor.astype(dtype, casting="same_kind", copy=False)


def _between_saves(group: AxisGroup, path: Path, read: Callable[[bool], DTensor]) -> DTensor:
    """Read without a lock, and if saves keep getting in the way, then for a last time with theirs."""
    for _ in range(2):
        with suppress(ChangedError):
            return read(False)
    real = real_path(group, path)
    with held(group, settled_if_permitted, real):
        return read(True)


@contextmanager
def settled_if_permitted(path: Path) -> Iterator[None]:
    """Keep writers out of a path, if this user may take their lock."""
    with ExitStack() as stack:
        try:
            stack.enter_context(zarr.settled(path) if path.is_dir() else exclusive(path))
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
        yield


def describe(path: PathLike, *, format: str | None = None) -> dict[str, Any]:
    """Say what an array file holds, from its metadata alone. It needs no MPI.

    Returns
    -------
    dict
        ``"format"``, and ``"arrays"``, which maps each name to a dict of its ``"shape"``, its
        stored ``"dtype"`` as text, and details such as ``"order"``, ``"chunks"``,
        ``"compression"``, ``"dims"``, ``"attrs"``, or the ``"error"`` that hides the rest. An array
        that is the whole file has the name "". Some formats add a ``"version"`` or ``"metadata"``.
    """
    file = as_path(path)
    format = _format_of(file, format)
    with suppress(ChangedError):
        return {"format": format, **_FORMATS[format].describe(file)}
    with settled_if_permitted(Path(os.path.realpath(file))):
        return {"format": format, **_FORMATS[format].describe(file)}


def read_tensor(
    group: AxisGroup,
    path: Path,
    opened: Callable[[], AbstractContextManager[Stored]],
    mesh: Any,
    placements: Any,
) -> DTensor:
    """Read each rank's block of a stored array. The group agrees on errors."""
    failure, found = None, None
    try:
        with opened() as stored:
            if not is_number(stored.dtype):
                raise ValueError(
                    f"{path} holds dtype {stored.dtype}, but tensors hold only numbers"
                )
            spec = layout_for(mesh, placements, stored.shape, dtype_text(stored.dtype))
            block = spec.mesh.backend.empty(spec.local_shape, spec.dtype)
            if block.size:
                read_block(stored.read, spec.box, block)
        found = spec.shape, dtype_text(spec.dtype)
    except Exception as error:
        failure = error
    # One message says that all is well, which counts when a file has thousands of small arrays.
    if set(group.share(found)) != {found} or failure:
        agree(group, failure)
        require_same(group, f"the array in {path}", (spec.shape, spec.dtype.name))
    return tensor_of(block, spec)


def tensor_of(block: Array, spec: DTensorSpec) -> DTensor:
    """Make a tensor of this rank's box of the values, even if the spec has a pending sum."""
    tensor = wrap(block, spec.replace(partial=()))
    return tensor.reshard(spec) if spec.partial else tensor


def mesh_for(mesh: Any, placements: Any) -> ProcessMesh:
    """Return the mesh that ``mesh=`` and ``placements=`` ask for, before any shape is known."""
    if isinstance(layout := placements if mesh is None else mesh, DistAttr | DTensorSpec):
        mesh = layout.mesh
    found = default_mesh() if mesh is None else mesh
    if not isinstance(found, ProcessMesh):
        raise TypeError(f"mesh must be a ProcessMesh, not {mesh!r}")
    need_values("a file", found)
    return found


def as_path(path: PathLike) -> Path:
    """Read a path that is given as text, as bytes or as an object."""
    return _parsed_path(os.fsdecode(path))


_parsed_path = lru_cache(maxsize=64)(Path)  # Parsing one takes as long as reading a small array.
_everyone = lru_cache(maxsize=16)(AxisGroup)


def _known(format: str | None) -> str | None:
    if format in netcdf.MODELS:
        return "netcdf"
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
        if format in (None, "safetensors") and any(path.glob(safetensors.INDEX_NAMES)):
            return "safetensors"
        reason = (
            "Is a folder, and has no Zarr store or safetensors index (ht.checkpoint.load reads "
            "checkpoints)"
        )
        raise IsADirectoryError(errno.EISDIR, reason, str(path))
    if not stat.S_ISREG(mode):  # Opening a pipe would wait for ever.
        raise ValueError(f"{path} is not a regular file")
    with open(path, "rb", buffering=0) as file:
        start = file.read(32)
    if not start:
        raise ValueError(f"{path} is empty")
    found = next((kind for sign, kind in _SIGNATURES.items() if start.startswith(sign)), None)
    if found is None and start[5:9] == b"\0\0\0{":  # A modest length, and then JSON.
        found = "safetensors"
    if format is None and found == "hdf5" and expected in (None, "netcdf"):
        return _kind_of_hdf5(path, expected)
    if found and expected not in (None, found) and format is None:
        raise ValueError(f"{path} is named as {expected}, but holds {found}: pass format={found!r}")
    for sign, what in _FOREIGN.items():
        if not found and start.startswith(sign):
            raise ValueError(f"{path} is {what}")
    # HDF5's signature may follow a user block, as it does in MATLAB's files.
    likely = {".mat": "hdf5", ".json": "safetensors"}.get(path.suffix.lower())
    if chosen := expected or found or likely:
        return chosen
    raise ValueError(f"{path} is in none of the formats {', '.join(_FORMATS)}")


def _kind_of_hdf5(path: Path, expected: str | None) -> str:
    """NetCDF-4 is HDF5, but plain HDF5 is not always safe to give to NetCDF's library."""
    try:
        return "netcdf" if hdf5.is_netcdf(path) else "hdf5"
    except ImportError:
        return expected or ("netcdf" if find_spec("netCDF4") else "hdf5")
