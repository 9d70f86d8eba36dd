"""A series as HDF5 datasets that can grow, with the dimension scales that NetCDF's readers need.

The first rank writes all chunks, and has the file open only during a step.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.tensor import DTensor
from hpctensor.io import hdf5
from hpctensor.io.hdf5_datasets import set_attrs
from hpctensor.io.labels import SERIES_MARK
from hpctensor.io.series import vtkhdf
from hpctensor.io.series.schema import Contents, Schema
from hpctensor.io.series.transactions import TransactedFile
from hpctensor.io.staging import agree, held
from hpctensor.io.stored import blaming, library, write_step
from hpctensor.io.tiles import funnel_tiles

LIBRARY = "h5py", "hdf5"
#: The oldest structures that will do. Newer ones mark a file as open, and a kill leaves the mark.
_VERSIONS = ("earliest", "v110")
_BARE = "This is a netCDF dimension but not a netCDF variable."


def create(path: Path, draft: Path, schema: Schema, image: bool = False) -> None:
    """Make the datasets, and for an ``image`` VTK's view of them."""
    arrays, h5py = schema.arrays(), library(*LIBRARY)
    if image:
        arrays = vtkhdf.storable(arrays)
    with h5py.File(draft, "x", libver=_VERSIONS, locking=False) as file:
        file.attrs[SERIES_MARK] = schema.record
        for name, (values, labels) in arrays.items():
            options = {}
            if field := schema.fields.get(name):
                options = {"maxshape": (None, *field.shape), "chunks": field.chunks}
            set_attrs(file.create_dataset(name, data=values, **options), labels.attrs)
            if labels.dims == (name,):
                file[name].make_scale(name)
        for name, (values, labels) in arrays.items():
            for axis, dim, n in zip(file[name].dims, labels.dims or (), values.shape, strict=True):
                if dim not in file:
                    file.create_dataset(dim, (n,), "f4").make_scale(f"{_BARE}{n:10}")
                if dim != name:
                    axis.attach_scale(file[dim])
                axis.label = dim
        if image:
            vtkhdf.create(file, schema)


@contextmanager
def opened(path: Path) -> Iterator[Contents | None]:
    """Open the file for reading."""
    with hdf5.open_file(path) as file:
        arrays = {
            name: (node.shape, node.dtype.itemsize)
            for name, node in file.items()
            if (getattr(node, "maxshape", None) or ())[:1] == (None,)
        }
        yield Contents(file.attrs.get(SERIES_MARK), arrays, lambda a, b: file["time"][a:b].tolist())


@contextmanager
def _changing(path: Path, shrinking: bool) -> Iterator[tuple[Any, Callable[[], None]]]:
    """Give the open file, and a function that commits the changes so far."""

    def commit() -> None:
        file.flush()
        bytes_.commit(shrinking)

    make = partial(library(*LIBRARY).File, libver=_VERSIONS, rdcc_nbytes=0)
    with TransactedFile(path) as bytes_:
        with blaming(path, "HDF5", "written"):
            file = make(bytes_, "r+")
        with file:
            yield file, commit
        bytes_.commit(shrinking)


def truncate(path: Path, names: Collection[str], count: int) -> None:
    """Shorten the datasets. HDF5 gives back the room that is then free at the file's end."""
    with _changing(path, shrinking=True) as (file, commit):
        vtkhdf.show(file, count, commit)
        file["time"].resize(count, axis=0)
        commit()
        for name in [*names, *vtkhdf.extra_arrays(file)]:
            file[name].resize(count, axis=0)


def append(
    group: AxisGroup, path: Path, index: int, time: float, tensors: Mapping[str, DTensor]
) -> None:
    """Commit the fields, and then the time."""
    with held(group, _growing, path, index, time, tensors) as datasets:
        chunks = group.share(datasets and {name: d.chunks[1:] for name, d in datasets.items()})[0]
        for name, tensor in tensors.items():
            write = partial(write_step, datasets and datasets[name], index)
            agree(group, funnel_tiles(group, tensor, write, chunks[name]))


@contextmanager
def _growing(
    path: Path, index: int, time: float, names: Collection[str]
) -> Iterator[dict[str, Any]]:
    """Give the datasets with room for a step. It counts unless the body fails."""

    def grown(name: str) -> Any:
        (dataset := file[name]).resize(index + 1, axis=0)
        return dataset

    with _changing(path, shrinking=False) as (file, commit):
        yield {name: grown(name) for name in names}
        for name in vtkhdf.extra_arrays(file):
            grown(name)[index] = index
        commit()
        grown("time")[index] = time
        commit()
        vtkhdf.show(file, index + 1, commit)
