"""Zarr arrays and groups in a folder, of format 2 or 3, through the zarr library."""

import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.tensor import DTensor
from hpctensor.io.staging import agree, draft_beside, led
from hpctensor.io.stored import Stored, blaming, choose, library, name_parts
from hpctensor.io.tiles import tile_shape, tiles, whole, within, write_tiles
from hpctensor.layout.spec import as_ints
from hpctensor.layout.split import Box, Shape
from hpctensor_kernels import Array

MARKERS = ("zarr.json", ".zarray", ".zgroup")


def _open(path: Path) -> Any:
    """Open an array or a group. Consolidated metadata may be stale, so it is not used."""
    zarr = library("zarr", "zarr")
    if not any((path / marker).is_file() for marker in MARKERS):
        raise ValueError(f"{path} is no Zarr array or group: it has none of {', '.join(MARKERS)}")
    with blaming(path, "Zarr"):
        node = zarr.open(path, mode="r")
        return node if _is_array(node) else zarr.open_group(path, mode="r", use_consolidated=False)


def _is_array(node: Any) -> bool:
    return isinstance(node, library("zarr", "zarr").Array)


def _arrays(path: Path, node: Any) -> dict[str, Any]:
    if _is_array(node):
        return {"": node}
    with blaming(path, "Zarr"), warnings.catch_warnings(action="ignore"):  # About foreign files.
        members = dict(node.members(max_depth=None))
    return {name: members[name] for name in sorted(members) if _is_array(members[name])}


def describe(path: Path) -> dict[str, Any]:
    """See :func:`hpctensor.io.describe`."""
    node = _open(path)
    arrays = {
        name: {
            "shape": array.shape,
            "dtype": str(array.dtype),
            "chunks": array.chunks,
            "compression": ", ".join(type(codec).__name__ for codec in array.compressors) or None,
        }
        for name, array in _arrays(path, node).items()
    }
    return {"version": str(node.metadata.zarr_format), "arrays": arrays}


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
        array = arrays[choose(path, name, arrays)]

    def read(box: Box, out: Array) -> None:
        with blaming(path, "Zarr"):
            for tile in tiles(box, out.itemsize, array.chunks):
                out[within(tile, box)] = array[within(tile, whole(array.shape))]

    yield Stored(array.shape, array.dtype, read)


def save(peers: AxisGroup, path: Path, tensors: Mapping[str, DTensor], chunks: Any = None) -> None:
    """Write each array beside the store, and move them in once all are whole."""
    if "" in tensors and len(tensors) > 1:
        raise ValueError(f"each of several arrays in {path} needs a name")
    places = {name: name_parts(name) if name else [] for name in tensors}
    shapes = {name: _chunks(tensor, chunks) for name, tensor in tensors.items()}
    with draft_beside(peers, path) as draft:
        led(peers, _create, path, draft, tensors, places, shapes)
        for name, tensor in tensors.items():
            _write(peers, draft.joinpath(*places[name]), tensor, shapes[name])
        led(peers, _move_in, path, draft, list(places.values()))


def _chunks(tensor: DTensor, chunks: Any) -> Shape:
    if chunks is None:
        return tile_shape(tensor.shape, tensor.itemsize)
    extents = as_ints(chunks)
    if len(extents) != tensor.ndim or any(extent < 1 for extent in extents):
        raise ValueError(f"chunks needs a positive extent for each dim of {tensor.shape}: {chunks}")
    return extents


def _create(
    path: Path,
    draft: Path,
    tensors: Mapping[str, DTensor],
    places: dict[str, list[str]],
    chunks: dict[str, Shape],
) -> None:
    zarr = library("zarr", "zarr")
    for name, parts in places.items():
        for depth in range(len(parts) + 1):
            folder, last = path.joinpath(*parts[:depth]), depth == len(parts)
            if _occupied(folder) and _is_array(_open(folder)) != last:
                advice = "a group, so it is not replaced" if last else "an array, and not a group"
                raise ValueError(f"can't save {name or 'an array'!r}: {folder} is {advice}")
    version = _open(path).metadata.zarr_format if _occupied(path) else 3
    for name, tensor in tensors.items():
        zarr.create_array(
            draft,
            name="/".join(places[name]) or None,
            shape=tensor.shape,
            dtype=tensor.dtype,
            chunks=chunks[name],
            zarr_format=version,
        )


def _occupied(path: Path) -> bool:
    return path.exists() and not (path.is_dir() and not any(path.iterdir()))


def _write(peers: AxisGroup, folder: Path, tensor: DTensor, chunks: Shape) -> None:
    zarr = library("zarr", "zarr")
    # Otherwise the library leaves out chunks that equal the fill value, and may take -0.0 for it.
    with peers.agreement(), zarr.config.set({"array.write_empty_chunks": True}):
        array = zarr.open_array(folder, mode="r+")

    def write(box: Box, values: Array) -> None:
        array[within(box, whole(tensor.shape))] = values

    agree(peers, write_tiles(tensor, write, chunks))


def _move_in(path: Path, draft: Path, places: list[list[str]]) -> None:
    """A folder can't replace another in one rename, so the old one steps aside, and back on failure."""
    asides = [draft.with_suffix(f".old{number}") for number in range(len(places))]
    renames: list[tuple[Path, Path]] = []
    try:
        for parts, aside in zip(places, asides, strict=True):
            # The array moves, or with it the highest of its groups that the store lacks.
            above = [parts[:depth] for depth in range(len(parts))]
            top = next((group for group in above if not _occupied(path.joinpath(*group))), parts)
            source, target = draft.joinpath(*top), path.joinpath(*top)
            if source.exists():
                for pair in [(target, aside)] * target.exists() + [(source, target)]:
                    os.rename(*pair)
                    renames.append(pair)
    except BaseException:
        for source, target in reversed(renames):
            os.rename(target, source)
        raise
    for folder in (draft, *asides):
        shutil.rmtree(folder, ignore_errors=True)
    zarr = library("zarr", "zarr")
    if places != [[]] and zarr.open_group(path, mode="r").metadata.consolidated_metadata:
        with warnings.catch_warnings(action="ignore"):  # That format 3 doesn't specify it yet.
            zarr.consolidate_metadata(path)
