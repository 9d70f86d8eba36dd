"""HDF5 datasets, and so NetCDF-4 variables, through h5py.

h5py need not be built with MPI. Ranks read on their own; to write, one rank allocates a contiguous
dataset, and all write at its offset.
"""

import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.tensor import DTensor
from hpctensor.io.raw import Raw
from hpctensor.io.staging import agree, led, replacing
from hpctensor.io.stored import Stored, blaming, choose, library, name_parts
from hpctensor.io.tiles import tiles, whole, within
from hpctensor.layout.split import Box
from hpctensor_kernels import Array


def _open(path: Path) -> Any:
    with blaming(path, "HDF5"):
        return library("h5py", "hdf5").File(path, "r")


def _is_array(node: Any) -> bool:
    """NetCDF keeps each dimension as a dataset too, whose values mean nothing."""
    if not isinstance(node, library("h5py", "hdf5").Dataset) or node.shape is None:
        return False
    return "not a netCDF variable" not in str(node.attrs.get("NAME", ""))


def _datasets(path: Path, file: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    with blaming(path, "HDF5"):
        file.visititems(lambda name, node: found.update({name: node} if _is_array(node) else {}))
    return found


def describe(path: Path) -> dict[str, Any]:
    """See :func:`hpctensor.io.describe`."""
    with _open(path) as file:
        arrays = {
            name: {
                "shape": dataset.shape,
                "dtype": str(dataset.dtype),
                "chunks": dataset.chunks,
                "compression": dataset.compression,
            }
            for name, dataset in _datasets(path, file).items()
        }
    return {"arrays": arrays}


@contextmanager
def opened(path: Path, name: str | None) -> Iterator[Stored]:
    """Open a dataset."""
    with _open(path) as file:
        with blaming(path, "HDF5"):
            dataset: Any = file.get(name) if name else None
        if not _is_array(dataset):
            datasets = _datasets(path, file)
            dataset = datasets[choose(path, name, datasets)]
        if packing := [key for key in ("scale_factor", "add_offset") if key in dataset.attrs]:
            warnings.warn(
                f"{dataset.name} in {path} is packed: its stored values are loaded, and "
                f"{' and '.join(packing)} not applied",
                stacklevel=1,
            )

        def read(box: Box, out: Array) -> None:
            # HDF5 keeps a record for each chunk of a selection, so even this is done in tiles.
            with blaming(path, "HDF5"):
                for tile in tiles(box, out.itemsize, dataset.chunks):
                    out[within(tile, box)] = dataset[within(tile, whole(dataset.shape))]

        yield Stored(dataset.shape, dataset.dtype, read)


def save(peers: AxisGroup, path: Path, tensors: Mapping[str, DTensor]) -> None:
    """Write contiguous datasets into a copy of the file: HDF5 can't undo a change that fails."""
    if "" in tensors:
        raise ValueError(f"a dataset in {path} needs a name: pass name=")
    if len({tuple(name_parts(name)) for name in tensors}) < len(tensors):
        raise ValueError(f"two of the names {list(tensors)} mean the same dataset")
    with replacing(peers, path) as draft:
        offsets = led(peers, _allocate, path, draft, tensors)
        for name, tensor in tensors.items():
            agree(peers, Raw(draft, offsets[name], tensor.shape, tensor.dtype).write(tensor))


def _allocate(path: Path, draft: Path, tensors: Mapping[str, DTensor]) -> dict[str, int]:
    h5py, offsets = library("h5py", "hdf5"), {}
    if path.exists() and path.stat().st_size:
        with _open(path):  # Its lock keeps writers out meanwhile.
            shutil.copyfile(path, draft)
    with h5py.File(draft, "a") as file:
        for name, tensor in tensors.items():
            *groups, last = name_parts(name)
            group = file
            for part in groups:
                group = group[part] if part in group else group.create_group(part)
                if not isinstance(group, h5py.Group) or group.file != file:
                    raise ValueError(f"can't save {name!r}: {part!r} is no group within {path}")
            if last in group:
                if isinstance(group.get(last), h5py.Group):
                    raise ValueError(f"{name!r} in {path} is a group, so it is not replaced")
                del group[last]
            plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            plist.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            plist.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
            # The high-level call ignores these properties for a 0-d dataset.
            kind = h5py.h5t.py_create(tensor.dtype, logical=True)
            made = h5py.h5d.create(
                group.id, None, kind, h5py.h5s.create_simple(tensor.shape), plist
            )
            group[last] = h5py.Dataset(made)
            offsets[name] = made.get_offset() or 0
    return offsets
