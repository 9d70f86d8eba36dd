"""A series as a Zarr group of format 3.

All ranks write a step's chunks, beyond the arrays' ends. Then the arrays grow, and last of all the
consolidated metadata, in which xarray sees them all grow at once.
"""

import json
import os
import shutil
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.tensor import DTensor
from hpctensor.io import journal
from hpctensor.io.labels import SERIES_MARK
from hpctensor.io.series.schema import Contents, Schema
from hpctensor.io.staging import agree, led
from hpctensor.io.stored import blaming, library, write_step
from hpctensor.io.tiles import write_tiles
from hpctensor.io.zarr import label_options

LIBRARY = "zarr", "zarr"
_METADATA = "zarr.json"


def create(path: Path, draft: Path, schema: Schema) -> None:
    """Make the group and its arrays."""
    zarr = library(*LIBRARY)
    with blaming(path, "Zarr", "written"), warnings.catch_warnings(action="ignore"):
        group = zarr.create_group(draft, zarr_format=3, attributes={SERIES_MARK: schema.record})
        for name, (values, labels) in schema.arrays().items():
            array = group.create_array(
                name,
                shape=values.shape,
                dtype=values.dtype,
                chunks=schema.fields[name].chunks if name in schema.fields else values.shape,
                **label_options(3, labels.dims, labels.attrs, values.dtype),
            )
            if values.size:
                array[...] = values
        zarr.consolidate_metadata(draft)


@contextmanager
def opened(path: Path) -> Iterator[Contents | None]:
    """Read the metadata of the arrays themselves, which a kill may leave ahead of the group's."""
    if not (path / _METADATA).is_file():
        yield None
        return
    journal.require_settled(path)
    members = {file.parent.name: _read(file.parent) for file in path.glob(f"*/{_METADATA}")}
    arrays = {
        name: _array(path / name, facts)
        for name, facts in members.items()
        if (facts.get("dimension_names") or ())[:1] == ["time"]
    }
    yield Contents(
        _read(path).get("attributes", {}).get(SERIES_MARK),
        {name: (array.shape, array.dtype.itemsize) for name, array in arrays.items()},
        lambda start, stop: arrays["time"][start:stop].tolist(),
    )


def truncate(path: Path, names: Collection[str], count: int) -> None:
    """Shorten the arrays, and delete the chunks past their ends."""
    _resize_consolidated(path, names, count)
    _resize(path, ["time", *names], count)
    for name in names:
        kept = -(-count // _array(path / name, _read(path / name)).chunks[0])
        for entry in (path / name).glob("c/*"):
            if not entry.name.isdigit() or int(entry.name) >= kept:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def append(
    group: AxisGroup, path: Path, index: int, time: float, tensors: Mapping[str, DTensor]
) -> None:
    """Write the chunks, and then the metadata."""

    def commit() -> None:
        _array(path / "time", grown["time"])[index] = time
        _resize(path, names, index + 1)
        _resize_consolidated(path, names, index + 1)

    names = [*tensors, "time"]
    grown = led(group, lambda: {n: _resized(_read(path / n), index + 1) for n in names})
    for name, tensor in tensors.items():
        with group.agreement():
            if not (path / name).is_dir():
                raise FileNotFoundError(f"not every rank sees {path}: use a shared file system")
            array = _array(path / name, grown[name])
        agree(group, write_tiles(tensor, partial(write_step, array, index), array.chunks[1:]))
    led(group, commit)


def _array(folder: Path, metadata: dict[str, Any]) -> Any:
    """Open an array as some metadata describe it, whatever its own say."""
    zarr = library(*LIBRARY)
    # Otherwise the library leaves out chunks that equal the fill value, and may take -0.0 for it.
    with zarr.config.set({"array.write_empty_chunks": True}):
        store = zarr.storage.StorePath(zarr.storage.LocalStore(folder))
        return zarr.Array.from_dict(store, metadata)


def _resized(metadata: dict[str, Any], count: int) -> dict[str, Any]:
    return metadata | {"shape": [count, *metadata["shape"][1:]]}


def _resize(path: Path, names: Iterable[str], count: int) -> None:
    """The library's own ``resize`` lists every chunk of an array."""
    for name in dict.fromkeys(names):
        _replace(path / name, _resized(_read(path / name), count))


def _resize_consolidated(path: Path, names: Iterable[str], count: int) -> None:
    if consolidated := (root := _read(path)).get("consolidated_metadata"):
        members = consolidated["metadata"]
        members |= {name: _resized(members[name], count) for name in names}
        _replace(path, root)


def _read(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / _METADATA).read_bytes()))


def _replace(folder: Path, metadata: dict[str, Any]) -> None:
    (draft := folder / f".{_METADATA}.partial").write_text(json.dumps(metadata))
    os.replace(draft, folder / _METADATA)
