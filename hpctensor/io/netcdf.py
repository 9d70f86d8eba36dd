"""NetCDF variables, classic or 4, through the netCDF4 library.

Ranks read on their own. The library has no parallel writer without a special build, so one rank
writes all tiles. What it can't read of a NetCDF-4 file, which is HDF5, is left to h5py.
"""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.tensor import DTensor
from hpctensor.io import cf, hdf5, netcdf_draft
from hpctensor.io.labels import Labels, described
from hpctensor.io.netcdf_header import require_whole
from hpctensor.io.staging import agree, held, updating
from hpctensor.io.stored import (
    Stored,
    blaming,
    by_group,
    choose,
    library,
    read_slices,
    write_slices,
)
from hpctensor.io.tiles import funnel_tiles
from hpctensor.layout.split import Box
from hpctensor_kernels import Array

#: The library's names for the kinds of file.
MODELS = (
    "NETCDF4", "NETCDF4_CLASSIC", "NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA",
)  # fmt: skip


@contextmanager
def _open(path: Path) -> Iterator[tuple[Any, list[Any]]]:
    """Give a file that reads raw values, and the library's warnings about what it leaves out."""
    with ExitStack() as stack:
        with blaming(path, "NetCDF"):
            make = library("netCDF4", "netcdf").Dataset
            with warnings.catch_warnings(record=True, action="always") as skipped, _explaining():
                # A relative name might be taken for a URL.
                file = stack.enter_context(make(os.path.abspath(path)))
            if file.data_model.startswith("NETCDF3"):
                require_whole(path)
        file.set_auto_maskandscale(False)
        file.set_auto_chartostring(False)
        yield file, [w.message for w in skipped or () if "skipping" in str(w.message)]


@contextmanager
def _explaining() -> Iterator[None]:
    """The library has one message for every failure of HDF5."""
    try:
        yield
    except OSError as error:
        if "HDF error" not in str(error):
            raise
        raise ValueError(
            f"{error.strerror}. It may be truncated, or open for writing, or on a file system "
            "without locks, which needs HDF5_USE_FILE_LOCKING=FALSE"
        ) from None


def _variables(file: Any) -> dict[str, Any]:
    return {
        f"{group.path}/{name}".lstrip("/"): variable
        for group in netcdf_draft.groups(file)
        for name, variable in group.variables.items()
    }


def _dtype(variable: Any) -> "np.dtype[Any]":
    ragged = isinstance(variable.datatype, library("netCDF4", "netcdf").VLType)
    return np.dtype(object if ragged else variable.dtype)


def describe(path: Path) -> dict[str, Any]:
    """See :func:`hpctensor.io.describe`."""
    try:
        with _open(path) as (file, _):
            arrays = {
                name: {
                    "shape": variable.shape,
                    "dtype": str(_dtype(variable)),
                    "chunks": netcdf_draft.chunks(variable),
                    "compression": netcdf_draft.compression(variable),
                    **described(variable.dimensions, netcdf_draft.readable_attrs(variable)),
                }
                for name, variable in _variables(file).items()
            }
            return {"version": file.data_model, "arrays": arrays}
    except (ValueError, ImportError) as error:
        with _through_h5py(path, error):
            return hdf5.describe(path)


@contextmanager
def opened(path: Path, name: str | None) -> Iterator[Stored]:
    """Open a variable."""
    with ExitStack() as stack:
        try:
            stored = _stored(path, stack.enter_context(_open(path))[0], name)
        except (KeyError, ValueError, ImportError) as error:
            with _through_h5py(path, error):
                stored = stack.enter_context(hdf5.opened(path, name))
        yield stored


@contextmanager
def _through_h5py(path: Path, error: Exception) -> Iterator[None]:
    """Try again with h5py, and raise the more telling of the two errors."""
    with open(path, "rb") as file:
        if file.read(3) == b"CDF":
            raise error
    try:
        yield
    except (KeyError, ValueError, ImportError) as second:
        missing = isinstance(error, ImportError) and not isinstance(second, ImportError)
        raise second if missing else error from None


def _stored(path: Path, file: Any, name: str | None) -> Stored:
    variables = _variables(file)
    name = choose(path, name and name.removeprefix("/"), variables)
    variable = variables[name]
    if (dtype := _dtype(variable)).kind not in "biufc":
        raise ValueError(f"{path} holds dtype {dtype}, but tensors hold only numbers")
    chunks = netcdf_draft.chunks(variable)

    def read(box: Box, out: Array) -> None:
        try:
            with blaming(path, "NetCDF"):
                read_slices(variable, chunks, box, out)
        except ValueError as error:
            if "undefined filter" not in str(error):
                raise
            library("h5py", "hdf5", f"{name!r} in {path} has a filter that netCDF4 lacks, and")
            with hdf5.opened(path, name) as other:
                other.read(box, out)

    attrs = {key: variable.getncattr(key) for key in variable.ncattrs() if key in cf.ENCODING}
    return Stored(variable.shape, dtype, read, chunks, attrs)


def save(
    peers: AxisGroup,
    path: Path,
    tensors: Mapping[str, DTensor],
    labels: Mapping[str, Labels],
    model: str | None = None,
) -> None:
    """Write variables into a draft that has the file's other contents."""
    by_group(path, tensors)
    with (
        updating(peers, path) as draft,
        held(peers, _defined, path, draft, tensors, labels, model) as variables,
    ):
        chunks = peers.share(
            variables and {n: netcdf_draft.chunks(v) for n, v in variables.items()}
        )
        for name, tensor in tensors.items():
            write = partial(_write, path, variables and variables[name])
            agree(peers, funnel_tiles(peers, tensor, write, chunks[0][name]))


def _write(path: Path, variable: Any, box: Box, values: Array) -> None:
    with blaming(path, "NetCDF", "written"):
        write_slices(variable, box, values)


@contextmanager
def _defined(
    path: Path,
    draft: Path,
    tensors: Mapping[str, DTensor],
    labels: Mapping[str, Labels],
    model: str | None,
) -> Iterator[dict[str, Any]]:
    with ExitStack() as stack:
        old, skipped = None, list[Any]()
        if path.exists() and path.stat().st_size:
            old, skipped = stack.enter_context(_open(path))
            if model not in (None, old.data_model):
                raise ValueError(f"{path} is {old.data_model}, so it is not made {model}")
        model = old.data_model if old else model or MODELS[0]
        plan = netcdf_draft.plan(path, old, model, tensors, labels)
        with (
            blaming(path, "NetCDF", "written"),
            _explaining(),
            netcdf_draft.drafted(path, draft, old, skipped, model, plan) as variables,
        ):
            yield variables
