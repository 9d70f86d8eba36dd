"""Loading a checkpoint: verify its files in parallel, and read them into new or given tensors."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from hpctensor.checkpoint import checksums, manifest, pending, sparse
from hpctensor.checkpoint.manifest import CheckpointError
from hpctensor.checkpoint.tree import PLAIN, Place, decode, spell
from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.distribute import layout_for
from hpctensor.core.observe.profile import attributed
from hpctensor.core.state import unrecorded
from hpctensor.core.tensor import DTensor, Scalar, wrap
from hpctensor.core.trees import WithLayouts, leaves
from hpctensor.io import npy
from hpctensor.io.files import PathLike, as_path, mesh_for
from hpctensor.io.into import Target, check, fill, group_for
from hpctensor.io.staging import led, require_same
from hpctensor.io.stored import Stored, from_bits
from hpctensor.io.tiles import read_block, whole, within
from hpctensor.layout.dist_attr import DistAttr
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Box
from hpctensor_kernels import Array
from hpctensor_kernels.dtypes import bfloat16

_SMALL_BYTES = 1 << 16
_header = lru_cache(maxsize=256)(npy.header)


@unrecorded("checkpoint.load")
def load(
    folder: PathLike, mesh: ProcessMesh | None = None, placements: Any = None, *, into: Any = None
) -> Any:
    """Return the state in a checkpoint. Collective: each rank verifies and reads its part.

    Parameters
    ----------
    folder : str or path-like
    mesh : ProcessMesh, optional
        It may have any shape and size.
    placements : sequence of placements or dict, optional
        By default each tensor gets its saved placements, as far as the mesh allows. A sequence is
        for all tensors that have dims. A dict has some of the state's keys or indices, and under
        each what is meant for that part: placements, another dict, or a DistAttr or DTensorSpec,
        which may be on a part of the mesh.
    into : optional
        A state like the saved one, whose tensors and NumPy arrays are filled in their own layouts.
        The result holds those, and the saved numbers, text and so on. If it is a dict, the saved
        tensors under keys that it lacks are left out. State that an optimizer has yet to make is
        read in the layout that it will want.

    Raises
    ------
    FileNotFoundError
        If no save to this folder was ever finished.
    CheckpointError
        If a file is damaged or missing.
    KeyError, ValueError, TypeError
        If ``into`` has a place, a shape or a dtype that doesn't fit. Nothing has changed then.
    """
    if placements is None and isinstance(mesh, DistAttr | DTensorSpec):
        mesh, placements = None, mesh
    group = loaders(mesh, placements, into)
    return attributed("checkpoint.load", _load, group, as_path(folder), placements, into)


def loaders(mesh: Any, placements: Any, into: Any) -> AxisGroup:
    """Return the ranks that load together."""
    if mesh is None and not isinstance(placements, DistAttr | DTensorSpec):
        return group_for(into, None)
    return AxisGroup(mesh_for(mesh, placements))


def _load(group: AxisGroup, folder: Path, placements: Any, into: Any) -> Any:
    pending.wait_for(folder)
    # This is a barrier too, and some of the ranks may just have saved it.
    require_same(group, "a checkpoint's folder", str(folder))
    contents = led(group, manifest.read, folder)
    entries, tree = contents["arrays"], contents["state"]
    paths = [folder / entry["file"] for entry in entries]
    numbers: dict[Place, int] = {}

    def opened(place: Place) -> AbstractContextManager[Stored]:
        return _opened(paths[numbers[place]], entries[numbers[place]])

    with group.agreement():
        _check_keys(placements, decode(tree, lambda number, place: None), ())
        if isinstance(into, Mapping) and isinstance(tree, dict) and "dict" in tree:
            tree = {"dict": _wanted(tree["dict"], into, entries, folder)}
        saved: dict[Place, sparse.SavedMatrix] = {}
        decode(
            tree,
            lambda number, place: numbers.update({place: number}),
            lambda matrix, place: saved.update({place: matrix}),
        )
        given = dict(_arrays(into, ()))
        matrices = {place: given.pop(place) for place in [*given] if sparse.is_matrix(given[place])}
        for place, target in matrices.items():
            if place not in saved:
                raise KeyError(f"nothing was loaded from {folder}: {spell(place)} is missing")
            saved[place].require_fits(target, spell(place))
        # One object that was saved in two places comes back as one.
        loaded = {numbers[place]: array for place, array in given.items() if place in numbers}
        places = {number: place for place, number in reversed(numbers.items())}
        specs = {
            number: _spec(group.mesh, entries[number], place, placements, into)
            for number, place in sorted(places.items())
            if number not in loaded and entries[number]["kind"] != "numpy"
        }
    # Ranks that verified different files would take each other's terms for their own.
    require_same(group, "the hash of which arrays are loaded", hash(tuple(sorted(places))))
    _verify(group, [(paths[n], entries[n], place) for n, place in sorted(places.items())])
    targets = [
        Target(array, spell(place), partial(opened, place)) for place, array in given.items()
    ]
    with group.agreement():
        check(targets, str(folder))
        for number in places.keys() - loaded.keys():
            loaded[number] = _read(paths[number], entries[number], specs.get(number))
    fill(group, targets)
    for number, spec in specs.items():
        if spec.partial:
            loaded[number] = loaded[number].reshard(spec)
        if entries[number].get("requires_grad"):
            loaded[number].requires_grad_()
    return decode(
        tree,
        lambda number, place: given.get(place, loaded[number]),
        lambda matrix, place: matrix.restore(matrices.get(place)),
    )


def _wanted(pairs: list[Any], into: Mapping[Any, Any], entries: list[Any], folder: Path) -> Any:
    """Return a saved dict's encoded items, less those with tensors under keys that aren't asked for."""
    saved = decode(
        {"dict": pairs}, lambda n, _: DTensor if entries[n]["kind"] == "tensor" else None
    )
    if missing := [spell((key,)) for key in into if key not in saved]:
        raise KeyError(f"nothing was loaded from {folder}: {', '.join(missing[:10])} is missing")
    return [
        pair
        for pair, (key, value) in zip(pairs, saved.items(), strict=True)
        if key in into or not any(leaf is DTensor for leaf in leaves(value))
    ]


def _arrays(into: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    """Yield what can be filled in a state, with its places."""
    if isinstance(into, Mapping | list | tuple):
        for key, inner in into.items() if isinstance(into, Mapping) else enumerate(into):
            yield from _arrays(inner, (*place, key))
    elif isinstance(into, DTensor | np.ndarray) or sparse.is_matrix(into):
        if not isinstance(into, Scalar):
            yield place, into
    elif not isinstance(into, PLAIN):
        raise TypeError(
            f"can't load into a {type(into).__qualname__} at {spell(place)}: pass dicts, lists and "
            "tuples of tensors" + ", such as its .state_dict()" * hasattr(into, "state_dict")
        )


def _verify(group: AxisGroup, files: list[tuple[Path, dict[str, Any], Place]]) -> None:
    def refuse(path: Path, place: Place, fault: str) -> NoReturn:
        raise CheckpointError(f"{path}, which holds {spell(place)}, is {fault}")

    with group.agreement():
        for path, entry, place in files[group.rank :: group.size]:
            if not path.is_file():
                refuse(path, place, "missing")
            if (size := path.stat().st_size) != entry["bytes"]:
                refuse(path, place, f"damaged: it has {size} bytes, not {entry['bytes']}")
    paths, sizes = [path for path, _, _ in files], [entry["bytes"] for _, entry, _ in files]
    for (path, entry, place), crc in zip(
        files, checksums.of_files(group, paths, sizes), strict=True
    ):
        if crc != entry["crc32"]:
            refuse(path, place, "damaged: its checksum is wrong")


def _read(path: Path, entry: dict[str, Any], spec: DTensorSpec | None) -> Any:
    """Return a NumPy array, or a new tensor that is not Partial. Nothing communicates."""
    if spec is None:
        array = np.load(path, allow_pickle=False)
        return array.view(bfloat16()) if entry["dtype"] == "bfloat16" else array
    block = spec.mesh.backend.empty(spec.local_shape, spec.dtype)
    if block.size:
        with _opened(path, entry) as stored:
            if stored.shape != spec.shape:
                raise CheckpointError(
                    f"{path} has shape {stored.shape}, unlike its manifest's entry"
                )
            read_block(stored.read, spec.box, block)
    return wrap(block, spec.replace(partial=()), Scalar if entry["kind"] == "scalar" else DTensor)


def _opened(path: Path, entry: dict[str, Any]) -> AbstractContextManager[Stored]:
    """Open an array. Parsing a small one's header would take longer than reading all of it."""
    if entry["dtype"] == "bfloat16":
        return _as_bfloat16(_opened(path, entry | {"dtype": "uint16"}))
    if entry["kind"] != "numpy" and entry["bytes"] <= _SMALL_BYTES:
        shape, dtype = tuple(entry["shape"]), np.dtype(entry["dtype"])
        with open(path, "rb", buffering=0) as file:
            data, header = file.read(), _header(shape, dtype)
        if data.startswith(header):
            array = np.ndarray(shape, dtype, data, len(header))

            def read(box: Box, out: Array) -> None:
                out[...] = array[within(box, whole(shape))]

            return nullcontext(Stored(shape, dtype, read))
    return npy.opened(path, None)


@contextmanager
def _as_bfloat16(bits: AbstractContextManager[Stored]) -> Iterator[Stored]:
    with bits as stored:
        yield from_bits(stored)


def _check_keys(placements: Any, state: Any, place: Place) -> None:
    """A misspelt key would otherwise be ignored."""
    if isinstance(placements, Mapping):
        items = dict(enumerate(state)) if isinstance(state, list | tuple) else state
        for key, inner in placements.items():
            if not isinstance(items, dict) or key not in items:
                raise KeyError(
                    f"placements are given for {spell((*place, key))}, which wasn't saved"
                )
            _check_keys(inner, items[key], (*place, key))


def _awaited(into: Any, place: Place, shape: tuple[int, ...]) -> DTensorSpec | None:
    """Return the layout that a state wants for a tensor which it doesn't have yet, if it says."""
    for key in place:
        if isinstance(into, WithLayouts):  # Its entries may have been saved in another order.
            own = into.layouts[key : key + 1] if type(key) is int else ()
            return next((spec for spec in chain(own, into.layouts) if spec.shape == shape), None)
        items = dict(enumerate(into)) if isinstance(into, list | tuple) else into
        into = items.get(key) if isinstance(items, Mapping) else None
    return None


def _spec(
    mesh: ProcessMesh, entry: dict[str, Any], place: Place, placements: Any, into: Any
) -> Any:
    for key in place:
        placements = placements.get(key) if isinstance(placements, Mapping) else placements
    if placements is None:
        placements = _awaited(into, place, tuple(entry["shape"]))
    if isinstance(placements, DistAttr | DTensorSpec):
        mesh = mesh_for(None, placements)
    if not entry["shape"]:
        placements = None
    elif placements is None:
        placements = DistAttr(mesh, _restored(mesh, entry))
    try:
        return layout_for(mesh, placements, entry["shape"], entry["dtype"])
    except (TypeError, ValueError) as error:
        raise type(error)(f"{spell(place)}: {error}") from None


def _restored(mesh: ProcessMesh, entry: dict[str, Any]) -> list[list[Any]]:
    """Return the axes of each dim: matched by name, else by position, else over the same dims."""
    names, sharding = [name for name, _ in entry["mesh"]], entry["sharding"]
    if set(names) <= set(mesh.dim_names):
        return list(sharding)
    if len(names) == mesh.ndim:
        return [[names.index(name) for name in axes] for axes in sharding]
    restored: list[list[Any]] = [[] for _ in sharding]
    if dims := [dim for dim, axes in enumerate(sharding) if axes]:
        for axis in range(mesh.ndim):
            restored[dims[min(axis, len(dims) - 1)]].append(axis)
    return restored
