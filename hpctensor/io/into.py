"""Filling tensors that exist from stored arrays, each in the layout that it has."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.comm.sections import enclosing
from hpctensor.core.dispatch import writable
from hpctensor.core.observe.profile import attributed
from hpctensor.core.state import unrecorded, user_frame
from hpctensor.core.tensor import DTensor
from hpctensor.core.trees import leaves
from hpctensor.io import cf
from hpctensor.io.files import _FORMATS, PathLike, _format_of, as_path, mesh_for
from hpctensor.io.staging import agree, require_same
from hpctensor.io.stored import Stored, blaming
from hpctensor.io.tiles import TILE_BYTES, tiles, whole, within
from hpctensor.io.versions import Pin
from hpctensor.layout.split import Box
from hpctensor_kernels import Array, backend_of
from hpctensor_kernels.dtypes import is_number

_LISTED = 10
_SLABS, _LEAST_SLAB_BYTES = 32, 1 << 18
#: Each pin takes a file descriptor, and a Zarr store needs one for each array.
_MOST_PINS = 128


class Target(NamedTuple):
    """A tensor or NumPy array to fill, what messages call it, and how to open what goes into it."""

    array: Any
    name: str
    opened: Callable[[], AbstractContextManager[Stored]]


@unrecorded("load_into")
def load_into(
    state: Any, path: PathLike, *, format: str | None = None, decode: bool | None = None
) -> None:
    """Fill existing tensors from a file. Collective: each rank reads its blocks, and none move.

    A missing name, a wrong shape or a dtype that doesn't fit is raised on every rank before any
    tensor is changed. The file's other arrays are not read.

    Parameters
    ----------
    state : dict of DTensor, or DTensor
        Such as a module's ``state_dict()``. The keys are the arrays' names in the file, and those
        of nested dicts are joined by "/". A lone tensor takes the file's only array.
    path : str or path-like
        Anything that :func:`load` reads, such as the index of sharded safetensors.
    format : str, optional
    decode : bool, optional
        Both as for :func:`load`.
    """
    file, group, ignored = as_path(path), group_for(state, None), dict[str | None, list[str]]()

    @contextmanager
    def opened(name: str | None) -> Iterator[Stored]:
        with reader.opened(file, name) as stored:
            if decode:
                with blaming(file, "CF-encoded"):
                    stored = cf.decoded(stored)
            elif decode is None and (encodings := cf.pending(stored)):
                ignored[name] = encodings
            yield stored

    # This is a barrier too, and one of the ranks may just have written the file.
    with group.agreement():
        named = list(_named(state, None))
    with ExitStack() as stack:
        # Ranks pin what they read before they meet, so a save that overtakes any of them is noticed.
        places = {
            file / name.lstrip("/") if name and file.is_dir() else file: 0 for name, _ in named
        }
        pins = [stack.enter_context(Pin(place)) for place in islice(places, _MOST_PINS)]
        require_same(group, "what is loaded", (str(file), decode))
        targets = [
            Target(x, repr(name) if name else "the tensor", partial(opened, name))
            for name, x in named
        ]
        with group.agreement():
            reader = _FORMATS[_format_of(file, format)]
            check(targets, str(file))
        attributed("load_into", fill, group, targets)
        with group.agreement():
            for pin in pins:
                pin.check()
    for name, encodings in list(ignored.items())[:1]:
        warnings.warn(
            f"{name or 'the array'} in {file} is encoded with {' and '.join(encodings)}, and its stored "
            "values are loaded: pass decode=True for the real ones, or decode=False",
            stacklevel=user_frame()[1],
        )


def _named(state: Any, name: str | None) -> Iterator[tuple[str | None, Any]]:
    if isinstance(state, Mapping):
        for key, inner in state.items():
            yield from _named(inner, str(key) if name is None else f"{name}/{key}")
    elif isinstance(state, DTensor | np.ndarray):
        yield name, state
    else:
        raise TypeError(
            f"load_into fills a tensor or a dict of them, but {name or 'the state'} is a "
            f"{type(state).__name__}" + ": pass its .state_dict()" * hasattr(state, "state_dict")
        )


def group_for(state: Any, mesh: ProcessMesh | None) -> AxisGroup:
    """Return the ranks that save or load a state together, by default those of its tensors."""
    if mesh is None:
        with suppress(RecursionError):  # A state that contains itself is refused later.
            homes = (getattr(leaf, "mesh", None) for leaf in leaves(state))
            meshes = {m for m in homes if isinstance(m, ProcessMesh)}
            tops = {enclosing(m.parent[0] if m.parent else m) for m in meshes}
            mesh = tops.pop() if len(tops) == 1 else None
    return AxisGroup(mesh_for(mesh, None))


def check(targets: Sequence[Target], source: str) -> None:
    """Raise unless every target can be filled, and list those that can't. Nothing communicates."""
    faults: list[tuple[type[Exception], str]] = []
    for array, name, opened in targets:
        try:
            with opened() as stored:
                shape, dtype = tuple(stored.shape), stored.dtype
        except KeyError:
            faults.append((KeyError, f"{name} is missing"))
            continue
        tensor = isinstance(array, DTensor)
        # A cast may round a number, but must not cut a text short.
        casting: Any = "same_kind" if is_number(array.dtype) else "safe"
        if shape != array.shape:
            faults.append((ValueError, f"{name} is stored with shape {shape}, not {array.shape}"))
        elif not np.can_cast(dtype, array.dtype, casting):
            faults.append(
                (TypeError, f"{name} is stored as {dtype}, which {array.dtype} can't hold")
            )
        elif not (array._writeable if tensor else array.flags.writeable):
            faults.append((ValueError, f"{name} is read-only"))
    if faults:
        more = [f"and {len(faults) - _LISTED} more"] * (len(faults) > _LISTED)
        listed = "; ".join([text for _, text in faults[:_LISTED]] + more)
        raise faults[0][0](f"nothing was loaded from {source}: {listed}")


def fill(group: AxisGroup, targets: Sequence[Target]) -> None:
    """Read each rank's block of every target. Collective, and the group agrees on errors."""
    failure = None
    for array, name, opened in targets:
        tensor = isinstance(array, DTensor)
        block = writable(array, "loading into a tensor") if tensor else array
        try:
            if block.size and failure is None:
                with opened() as stored:
                    box = array.spec.box if tensor else whole(array.shape)
                    _read(stored.meant_for(array.dtype), box, block)
        except Exception as error:
            failure = error
            error.add_note(f"This was in filling {name}, so the state is partly loaded.")
        if tensor:
            array._buffer.written()
    agree(group, failure)


def _read(stored: Stored, box: Box, block: Array) -> None:
    """Read a block in slabs, so that what is staged on the way is small beside it."""
    slab_bytes = min(max(block.nbytes // _SLABS, _LEAST_SLAB_BYTES), TILE_BYTES)
    # As if the elements were this large, a slab is as many of them as fill a tile.
    itemsize = -(-max(block.itemsize, stored.dtype.itemsize) * TILE_BYTES // slab_bytes)
    for slab in tiles(box, itemsize, stored.chunks):
        part = block[(*within(slab, box), ...)]
        # Formats read only into dense host arrays of their own dtype.
        if isinstance(part, np.ndarray) and part.flags.c_contiguous and part.dtype == stored.dtype:
            stored.read(slab, part)
        else:
            staged: Array = np.empty(
                part.shape,
                stored.dtype if stored.dtype.isnative else stored.dtype.newbyteorder("="),
            )
            stored.read(slab, staged)
            part[...] = backend_of(block).bring(staged)
