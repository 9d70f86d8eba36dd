"""Zarr arrays and groups in a folder, of format 2 or 3, through the zarr library."""

import base64
import json
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.tensor import DTensor
from hpctensor.io import journal
from hpctensor.io.labels import Dims, Labels, described, is_default, name_dims, plain
from hpctensor.io.locks import exclusive
from hpctensor.io.staging import agree, draft_beside, held, led, require_folder
from hpctensor.io.stored import (
    Stored,
    blaming,
    by_group,
    choose,
    library,
    name_parts,
    read_slices,
    write_slices,
)
from hpctensor.io.tiles import tile_shape, write_tiles
from hpctensor.io.versions import Pin
from hpctensor.layout.spec import as_ints
from hpctensor.layout.split import Box, Shape
from hpctensor_kernels import Array

MARKERS = ("zarr.json", ".zarray", ".zgroup")
#: The attribute in which xarray keeps dimension names in format 2.
_DIMS = "_ARRAY_DIMENSIONS"


def _store_of(path: Path) -> Path:
    """Return the outermost group that a path is in, or else the path."""
    path = Path(os.path.realpath(path))
    while path != path.parent and any(
        (path.parent / m).is_file() for m in ("zarr.json", ".zgroup")
    ):
        path = path.parent
    return path


@contextmanager
def settled(path: Path) -> Iterator[Path]:
    """Keep other saves out of a path's store, settle one that was killed, and give the store."""
    require_folder(path)
    with exclusive(store := _store_of(path)):
        journal.recover(store)
        yield store


def _open(path: Path) -> Any:
    """Open an array or a group. Consolidated metadata may be stale, so it is not used."""
    zarr = library("zarr", "zarr")
    journal.require_settled(_store_of(path))
    if not any((path / marker).is_file() for marker in MARKERS):
        raise ValueError(f"{path} is no Zarr array or group: it has none of {', '.join(MARKERS)}")
    with blaming(path, "Zarr"):
        node = zarr.open(path, mode="r")
        return node if _is_array(node) else zarr.open_group(path, mode="r", use_consolidated=False)


def _is_array(node: Any) -> bool:
    return isinstance(node, library("zarr", "zarr").Array)


def _arrays(path: Path, node: Any) -> dict[str, Any]:
    """Return each array by its name, or the error for one that the library can't open."""
    if _is_array(node):
        return {"": node}
    found: dict[str, Any] = {}
    for name in sorted(os.listdir(path / node.path)):
        if any((path / node.path / name / marker).is_file() for marker in MARKERS):
            try:
                with blaming(path, "Zarr"):
                    member = node.get(name)
                below = {} if member is None else _arrays(path, member)
            except ValueError as error:
                below = {"": error}
            found |= {f"{name}/{rest}".rstrip("/"): array for rest, array in below.items()}
    return found


def _labels(array: Any) -> tuple[Any, dict[str, Any]]:
    """Return an array's dimension names, if any, and its attributes as xarray reads them."""
    attrs = dict(array.attrs)
    dims = attrs.pop(_DIMS, None)
    if array.metadata.zarr_format == 2:
        # To the zarr library alone, a fill value is only that of a chunk that was never written.
        if dims is not None and array.fill_value is not None:
            attrs["_FillValue"] = array.fill_value
        return dims, attrs
    fill = attrs.get("_FillValue")
    with suppress(TypeError, ValueError, struct.error):  # Other writers use plain numbers.
        if fill is not None and array.dtype.kind in "fc":
            parts = [struct.unpack("<d", base64.b64decode(p))[0] for p in np.ravel(fill).tolist()]
            attrs["_FillValue"] = complex(*parts) if array.dtype.kind == "c" else parts[0]
    return array.metadata.dimension_names or dims, attrs


def label_options(version: int, dims: Any, attrs: dict[str, Any], dtype: Any) -> dict[str, Any]:
    """The inverse of ``_labels``: return the arguments for ``create_array``."""
    attrs = plain(attrs)
    if version == 2:
        if dims is None:
            return {"attributes": attrs}
        # With the library's default, xarray would take every zero for a missing value.
        return {"fill_value": attrs.pop("_FillValue", None), "attributes": {**attrs, _DIMS: dims}}
    if (fill := attrs.get("_FillValue")) is not None and dtype.kind in "fc":
        parts = [base64.b64encode(struct.pack("<d", p)).decode() for p in (fill.real, fill.imag)]
        attrs["_FillValue"] = parts if dtype.kind == "c" else parts[0]
    return {"dimension_names": dims, "attributes": attrs}


def describe(path: Path) -> dict[str, Any]:
    """See :func:`hpctensor.io.describe`."""
    node = _open(path)
    arrays = {name: _facts(array) for name, array in _arrays(path, node).items()}
    return {"version": str(node.metadata.zarr_format), "arrays": arrays}


def _facts(array: Any) -> dict[str, Any]:
    if isinstance(array, Exception):
        return {"shape": (), "dtype": "unknown", "error": str(array)}
    return {
        "shape": array.shape,
        "dtype": str(array.dtype),
        "chunks": array.chunks,
        "compression": ", ".join(type(codec).__name__ for codec in array.compressors) or None,
        **described(*_labels(array)),
    }


@contextmanager
def opened(path: Path, name: str | None) -> Iterator[Stored]:
    """Open an array."""
    array = top = _open(path)
    if name:
        member = "/".join(name_parts(name))
        with blaming(path, "Zarr"):
            array = None if _is_array(top) else top.get(member)
    if not _is_array(array):
        arrays = _arrays(path, top)
        if isinstance(array := arrays[choose(path, name, arrays)], Exception):
            raise array

    def read(box: Box, out: Array) -> None:
        with blaming(path, "Zarr"):
            read_slices(array, array.chunks, box, out)

    # The chunks of an array that a save has moved away would read as the fill value.
    with Pin(path / array.path) as pin:
        yield Stored(array.shape, array.dtype, read, array.chunks, _labels(array)[1])
        pin.check()


def save(
    peers: AxisGroup,
    path: Path,
    tensors: Mapping[str, DTensor],
    labels: Mapping[str, Labels],
    chunks: Any = None,
) -> None:
    """Write each array beside the store, and move them in once all are whole."""
    if list(tensors) != [""]:
        by_group(path, tensors)
    shapes = {name: _chunks(tensor, chunks) for name, tensor in tensors.items()}
    with held(peers, settled, path) as store:
        store = peers.share(store)[0]
        above = path.relative_to(store).parts
        places = {n: "/".join([*above, *(name_parts(n) if n else ())]) for n in tensors}
        arrays = {places[n]: (tensors[n], labels[n], shapes[n]) for n in tensors}
        with draft_beside(peers, store) as draft:
            moved = led(peers, _create, store, draft, arrays)
            for place, (tensor, _, extents) in arrays.items():
                _write(peers, draft / place, tensor, extents)
            led(peers, journal.commit, store, draft, moved)


def _chunks(tensor: DTensor, chunks: Any) -> Shape:
    if chunks is None:
        return tile_shape(tensor.shape, tensor.itemsize)
    extents = as_ints(chunks)
    if len(extents) != tensor.ndim or any(extent < 1 for extent in extents):
        raise ValueError(f"chunks needs a positive extent for each dim of {tensor.shape}: {chunks}")
    return extents


def _create(
    store: Path, draft: Path, arrays: dict[str, tuple[DTensor, Labels, Shape]]
) -> list[str]:
    """Make empty arrays in a draft. Return what is to move: each, or its highest group that is new."""
    zarr, old, moved = library("zarr", "zarr"), {}, dict[str, None]()
    for place in arrays:
        for above in [*reversed(Path(place).parents), Path(place)]:
            folder, last = store / above, above == Path(place)
            if not occupied(folder):
                break
            if _is_array(node := _open(folder)) != last:
                advice = "a group, so it is not replaced" if last else "an array, and not a group"
                raise ValueError(f"can't save {place or 'an array'!r}: {folder} is {advice}")
            if last:
                old[place] = _labels(node)
        moved["/".join(above.parts)] = None
    version = _open(store).metadata.zarr_format if occupied(store) else 3
    dims = _dims(store, arrays, {place: labels[0] for place, labels in old.items()})
    for place, (tensor, labels, chunks) in arrays.items():
        attrs = labels.over(old[place][1] if place in old else {}, tensor.dtype)
        with blaming(store / place, "Zarr", "written"):
            zarr.create_array(
                draft,
                name=place or None,
                shape=tensor.shape,
                dtype=tensor.dtype,
                chunks=chunks,
                zarr_format=version,
                **label_options(version, dims[place], attrs, tensor.dtype),
            )
    return list(moved)


def _dims(
    store: Path, arrays: dict[str, tuple[DTensor, Labels, Shape]], old: dict[str, Any]
) -> dict[str, Any]:
    """Name the dims of each array. One that is the whole store needs no names."""
    if "" in arrays:
        tensor, labels, _ = arrays[""]
        kept = old.get("") if len(old.get("") or ()) == tensor.ndim else None
        return {"": labels.dims or kept}
    named: dict[str, Dims] = {}
    for group, places in by_group(store, arrays).items():
        new = {name: (arrays[p][0].shape, arrays[p][1].dims) for name, p in places.items()}
        # Listing a large group is slow, and made-up names can't clash with it.
        inherited = [dim for p in places.values() for dim in old.get(p) or () if dim]
        listed = any(d or len(s) < 2 for s, d in new.values()) or not all(
            map(is_default, inherited)
        )
        members = dict(_members(store / group)) if listed else {}
        extents = {
            d: n for name in members.keys() - new for d, n in zip(*members[name], strict=False)
        }
        found = name_dims(new, {name: dims for name, (dims, _) in members.items()}, extents)
        named |= {places[name]: dims for name, dims in found.items()}
    return named


def _members(group: Path) -> Iterator[tuple[str, tuple[Dims, Shape]]]:
    """Yield the dims and the shape of a group's arrays. The library takes 30 times as long."""
    for folder in group.iterdir() if group.is_dir() else ():
        facts: dict[str, Any] = {}
        for file in (".zattrs", ".zarray", "zarr.json"):
            with suppress(OSError, ValueError), open(f"{folder}/{file}", "rb") as text:
                facts |= json.load(text)
        if "shape" in facts and "zarr_format" in facts:
            dims = facts.get("dimension_names") or facts.get(_DIMS) or [""] * len(facts["shape"])
            yield folder.name, (tuple(dims), facts["shape"])


def occupied(path: Path) -> bool:
    """Say whether there is anything but an empty folder at a path."""
    return path.exists() and not (path.is_dir() and not any(path.iterdir()))


def _write(peers: AxisGroup, folder: Path, tensor: DTensor, chunks: Shape) -> None:
    zarr = library("zarr", "zarr")
    # Otherwise the library leaves out chunks that equal the fill value, and may take -0.0 for it.
    with peers.agreement(), zarr.config.set({"array.write_empty_chunks": True}):
        array = zarr.open_array(folder, mode="r+")
    agree(peers, write_tiles(tensor, partial(write_slices, array), chunks))
