"""HDF5 datasets, through h5py.

h5py need not be built with MPI. Ranks read on their own; to write, one rank allocates a contiguous
dataset, and all write at its offset.
"""

import importlib
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.tensor import DTensor
from hpctensor.io import cf, hdf5_datasets
from hpctensor.io.labels import SERIES_MARK, STRUCTURAL, Labels, described
from hpctensor.io.locks import NO_LOCKS
from hpctensor.io.raw import Raw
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
from hpctensor.layout.split import Box, Shape
from hpctensor_kernels import Array

SIGNATURE = b"\x89HDF\r\n\x1a\n"
#: The usual filters that are no part of HDF5 or h5py, by their registered numbers.
_PLUGINS = {307: "bzip2", 32001: "Blosc", 32004: "LZ4", 32008: "bitshuffle", 32013: "ZFP"}
_PLUGINS |= {32015: "Zstandard", 32017: "SZ", 32024: "SZ3", 32026: "Blosc2"}


def _h5py() -> Any:
    return library("h5py", "hdf5")


@contextmanager
def open_file(path: Path) -> Iterator[Any]:
    """Open a file for reading, even where there are no locks."""
    h5py = _h5py()
    with ExitStack() as stack:
        with blaming(path, "HDF5"):
            try:
                file = stack.enter_context(h5py.File(path, "r"))
            except OSError as error:
                if error.errno not in NO_LOCKS:
                    raise
                file = stack.enter_context(h5py.File(path, "r", locking=False))
            # Handles to one file share a cache, which misses the later steps of a series.
            if h5py.h5f.get_obj_count(file.id, h5py.h5f.OBJ_FILE) > 1 and SERIES_MARK in file.attrs:
                file = stack.enter_context(h5py.File(stack.enter_context(open(path, "rb"))))
        yield file


def is_netcdf(path: Path) -> bool:
    """Say whether NetCDF wrote an HDF5 file. Before version 4.4 it left a mark only on dimensions."""
    with open_file(path) as file, suppress(Exception):
        if "_NCProperties" in file.attrs or "_nc3_strict" in file.attrs:
            return True
        nodes = (file.get(name) for name in islice(file, 64))
        return any(node is not None and "_Netcdf4Dimid" in node.attrs for node in nodes)
    return False


def _is_array(node: Any) -> bool:
    if not isinstance(node, _h5py().Dataset) or node.shape is None:
        return False
    return not hdf5_datasets.is_bare_dimension(node)


def _datasets(path: Path, file: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}

    def visit(name: bytes) -> None:
        with suppress(OSError, KeyError):  # An object that can't be opened hides no other.
            if _is_array(node := file[name]):
                found[name.decode(errors="replace")] = node

    with blaming(path, "HDF5"):
        _h5py().h5o.visit(file.id, visit)
    return found


def _attrs(dataset: Any, keys: Iterable[str]) -> dict[str, Any]:
    """Return attributes as NetCDF gives them: text as str, and one number as a scalar."""
    attrs = {}
    for key in keys:
        if key in dataset.attrs:
            with suppress(OSError, TypeError, ValueError):  # A type that h5py lacks.
                value = dataset.attrs[key]
                if isinstance(value, np.ndarray) and all(
                    isinstance(v, str) for v in value.flat[:1]
                ):
                    value = np.array(value.tolist())
                if (kind := np.asarray(value).dtype.kind) in "biufcSU":
                    value = np.ravel(value)[0] if np.size(value) == 1 else value
                    attrs[key] = (
                        np.strings.decode(value, "utf-8").tolist() if kind == "S" else value
                    )
    return attrs


class _Layout(NamedTuple):
    """How a dataset is stored."""

    chunks: Shape | None
    #: The number and the name of each filter that needs a plug-in.
    filters: list[tuple[int, str]]
    #: The name, offset and size of each file of plain bytes that has a part of it.
    external: list[tuple[bytes, int, int]]
    #: For a virtual dataset: the file and the name of each source, and a box around what it fills.
    sources: list[tuple[str, str, Box | None]]


def _layout(dataset: Any) -> _Layout:
    """h5py's own properties keep the property list, and HDF5 can crash at exit on a virtual one."""
    h5py, plist = _h5py(), dataset.id.get_create_plist()
    kind, filters = plist.get_layout(), map(plist.get_filter, range(plist.get_nfilters()))
    return _Layout(
        plist.get_chunk() if kind == h5py.h5d.CHUNKED else None,
        [
            (number, _PLUGINS.get(number) or name.decode(errors="replace").partition(";")[0])
            for number, _, _, name in filters
            if number >= 256 and number != h5py.h5z.FILTER_LZF
        ],
        [plist.get_external(i) for i in range(plist.get_external_count())],
        [
            (
                plist.get_virtual_filename(i),
                plist.get_virtual_dsetname(i),
                _bounds(plist.get_virtual_vspace(i)),
            )
            for i in range(plist.get_virtual_count() if kind == h5py.h5d.VIRTUAL else 0)
        ],
    )


def _bounds(space: Any) -> Box | None:
    if space.get_select_type() == _h5py().h5s.SEL_HYPERSLABS:
        with suppress(RuntimeError, ValueError, TypeError):  # It is unlimited, or empty.
            return tuple((a, b + 1) for a, b in zip(*space.get_select_bounds(), strict=True))
    return None


def describe(path: Path) -> dict[str, Any]:
    """See :func:`hpctensor.io.describe`."""
    arrays = {}
    with open_file(path) as file:
        for name, dataset in _datasets(path, file).items():
            arrays[name] = facts = {"shape": dataset.shape, "dtype": "unknown"}
            try:
                layout = _layout(dataset)
                plugins = ", ".join(what or f"filter {n}" for n, what in layout.filters)
                facts |= {
                    "chunks": layout.chunks,
                    "compression": layout.chunks and (plugins or dataset.compression),
                }
                facts["dtype"] = str(dataset.dtype)
                attrs = _attrs(dataset, [key for key in dataset.attrs if key not in STRUCTURAL])
                facts |= described(hdf5_datasets.dim_names(dataset), attrs)
            except Exception as error:
                facts["error"] = str(error)
    return {"arrays": arrays}


@contextmanager
def opened(path: Path, name: str | None) -> Iterator[Stored]:
    """Open a dataset."""
    with open_file(path) as file:
        with blaming(path, "HDF5"):
            dataset: Any = file.get(name) if name else None
        if not _is_array(dataset):
            datasets = _datasets(path, file)
            dataset = datasets[choose(path, name, datasets)]

        def read(box: Box, out: Array) -> None:
            with blaming(path, "HDF5"):
                filters = _require_sources(dataset, box)
                if filters:
                    with suppress(ImportError):  # Importing it registers the filters.
                        importlib.import_module("hdf5plugin")
                try:
                    read_slices(dataset, chunks, box, out)
                except OSError:
                    _require_filters(path, filters)
                    raise

        with blaming(path, "HDF5"):
            attrs, chunks = _attrs(dataset, cf.ENCODING), _layout(dataset).chunks
            stored = Stored(dataset.shape, dataset.dtype, read, chunks, attrs)
        yield stored


def _require_filters(path: Path, filters: Iterable[tuple[int, str]]) -> None:
    for number, name in filters:
        if not _h5py().h5z.filter_avail(number):
            remedy = "pip install hdf5plugin, or " * (number in _PLUGINS)
            raise (ImportError if remedy else ValueError)(
                f"{path} needs HDF5's filter {number} ({name or 'unnamed'}): {remedy}put its "
                "plug-in in a folder of HDF5_PLUGIN_PATH"
            ) from None


def _require_sources(dataset: Any, box: Box = (), seen: Any = ()) -> set[tuple[int, str]]:
    """Raise if a box has data in other files that are missing, which HDF5 reads as the fill value.

    Return the filters that the data pass through.
    """
    layout, here = _layout(dataset), Path(dataset.file.filename)
    filters, rest = set(layout.filters), dataset.nbytes
    if (key := (here.resolve(), dataset.name)) in seen:
        raise ValueError(f"the virtual dataset {dataset.name} is its own source")
    for raw, offset, size in layout.external:
        part, rest = min(size, rest), rest - min(size, rest)
        if os.path.isfile(raw) and os.path.getsize(raw) < offset + part:
            raise ValueError(f"{dataset.name} has data in {os.fsdecode(raw)}, which is truncated")
    for file_name, name in dict.fromkeys(
        (file_name, name)
        for file_name, name, bounds in layout.sources
        if all(a < d and c < b for (a, b), (c, d) in zip(bounds or (), box, strict=False))
        and "%b" not in file_name + name  # That stands for as many sources as there are.
    ):
        file_name, name = file_name.replace("%%", "%"), name.replace("%%", "%")
        found = here if file_name == "." else _find_source(here, Path(file_name))
        missing = f"the virtual dataset {dataset.name} has data in {name} of {file_name}, which is"
        if found is None:
            raise ValueError(f"{missing} missing: restore it, or read around it with region=")
        with open_file(found) as file:
            if not isinstance(source := file.get(name), _h5py().Dataset):
                raise ValueError(f"{missing} no dataset")
            filters |= _require_sources(source, (), (*seen, key))
    return filters


def _find_source(virtual: Path, name: Path) -> Path | None:
    """Look for a source file where HDF5 does."""
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(virtual.parent))
    folders = [Path(prefix) for prefix in prefixes.split(":") if prefix]
    folders += [virtual.parent, Path(), virtual.resolve().parent]
    short = name.name if name.is_absolute() else name
    places = [name] * name.is_absolute() + [folder / short for folder in folders]
    return next((place for place in places if place.is_file()), None)


def save(
    peers: AxisGroup, path: Path, tensors: Mapping[str, DTensor], labels: Mapping[str, Labels]
) -> None:
    """Write datasets into a copy of the file: HDF5 can't undo a change that fails."""
    by_group(path, tensors)
    with updating(peers, path) as draft:
        with held(peers, _allocated, path, draft, tensors, labels) as datasets:
            places = datasets and {name: _place(dataset) for name, dataset in datasets.items()}
            places = peers.share(places)[0]
            for name, (_, chunks) in places.items():
                if chunks:
                    write = partial(write_slices, datasets and datasets[name])
                    agree(peers, funnel_tiles(peers, tensors[name], write, chunks))
        for name, (offset, chunks) in places.items():
            if not chunks:
                tensor = tensors[name]
                agree(peers, Raw(draft, offset, tensor.shape, tensor.dtype).write(tensor))


def _place(dataset: Any) -> tuple[int, Any]:
    return dataset.id.get_offset() or 0, dataset.chunks


@contextmanager
def _allocated(
    path: Path, draft: Path, tensors: Mapping[str, DTensor], labels: Mapping[str, Labels]
) -> Iterator[dict[str, Any]]:
    if path.exists() and path.stat().st_size:
        with open_file(path):
            shutil.copyfile(path, draft)
    with _h5py().File(draft, "a", locking=False) as file:  # Nobody else knows the draft.
        yield hdf5_datasets.replace(path, file, tensors, labels)
