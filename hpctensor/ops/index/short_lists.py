"""Gather and scatter by short replicated index arrays, such as a source's and the receivers' points.

Every rank has all the positions, so it finds its own without asking, and remembers them by the
indices' values. Rows travel in one all-reduce, whose size follows from the specs alone. It also
tells whether the indices are in range and equal on all ranks. If not, the routed plan takes over.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.op import Plan, with_steps
from hpctensor.layout.lookup import Lookup
from hpctensor.layout.spec import DTensorSpec
from hpctensor_kernels import Array, cpu

#: The most bytes of indices, and of the rows that they name.
SHORT_BYTES = 1 << 18
#: Under jit, a table with blocks this large doesn't end the segment.
DEFERRED_POINTS = 1 << 19
_WORD = np.dtype(np.uint64)


def is_short(lookup: Lookup, table: DTensorSpec, indices: Sequence[DTensorSpec]) -> bool:
    """Tell whether the indices are short and replicated, and alone decide who holds a row."""
    rows, listed = (
        math.prod(lookup.shape) * table.dtype.itemsize,
        8 * lookup.positions * len(indices),
    )
    return (
        table.mesh.backend is cpu
        and all(index.is_replicated for index in indices)
        and list(lookup.varying) == lookup.listed
        and 0 < len(lookup.owners(table)) == len(table.tiling.axes)
        and 0 < rows <= 2 * listed <= 2 * SHORT_BYTES  # Long rows go only to where they are needed.
    )


class _Share(NamedTuple):
    """The positions that this rank holds."""

    #: Their numbers in the list, and their offsets in the block.
    mine: Array
    offsets: tuple[Array, ...]
    #: For the all-reduce: whether an index is out of range, a checksum of all, and its square.
    status: Array


@lru_cache(maxsize=64)
def _share(
    lookup: Lookup, table: DTensorSpec, specs: tuple[DTensorSpec, ...], values: tuple[bytes, ...]
) -> _Share:
    arrays = [
        np.frombuffer(v, s.dtype).reshape(s.shape) for v, s in zip(values, specs, strict=True)
    ]
    held, bad, offsets = np.ones(lookup.positions, bool), False, []
    for array, dim in zip(np.broadcast_arrays(*arrays), lookup.indexed, strict=True):
        index, extent, (start, stop) = (
            array.astype(np.intp).ravel(),
            table.shape[dim],
            table.box[dim],
        )
        bad |= index.min() < -extent or index.max() >= extent
        index[index < 0] += extent
        held &= (start <= index) & (index < stop)
        offsets.append(index - start)
    mine, checksum = np.flatnonzero(held), zlib.crc32(b"".join(values)) >> 10
    status = np.array([bad, checksum, checksum**2], _WORD)
    return _Share(mine, tuple(offset[mine] for offset in offsets), status)


def _finder(
    lookup: Lookup, table: DTensorSpec, indices: tuple[DTensorSpec, ...]
) -> Callable[[Sequence[Array]], _Share]:
    return lambda blocks: _share(lookup, table, indices, tuple([b.tobytes() for b in blocks]))


def _checker(
    lookup: Lookup, table: DTensorSpec, indices: tuple[DTensorSpec, ...]
) -> Callable[[Sequence[Any]], None] | None:
    """Plan the check that lets jit put an operator off, which sends nothing.

    That saves storing a time step's temporaries, which outweighs its cost only on large blocks.
    """
    find = _finder(lookup, table, indices)

    def check(operands: Sequence[Any]) -> None:
        blocks = [index._local for index in operands[-len(indices) :]]
        if table.mesh.rank is not None and find(blocks).status[0]:
            for block, n in zip(blocks, (table.shape[dim] for dim in lookup.indexed), strict=True):
                for bad in block[(block < -n) | (block >= n)]:
                    raise IndexError(f"index {bad} is out of bounds for an axis with size {n}")

    return check if table.largest_block >= DEFERRED_POINTS else None


def _joiner(
    table: DTensorSpec, shape: Sequence[int], dtype: "np.dtype[Any]"
) -> Callable[[_Share, Any, Array], Array]:
    """Plan joining the parts of an array, of which one rank has each. It gives None on a bad status.

    Adding their bits to zeros keeps those exactly, whatever the dtype.
    """
    group, size = AxisGroup(table.mesh, table.tiling.axes), math.prod(shape)
    words = -(-size * dtype.itemsize // _WORD.itemsize) + 3
    total = group.all_reducer((words,), _WORD, np.add, scratch=True)

    def join(share: _Share, where: Any, part: Array) -> Array:
        message = np.zeros(words, _WORD)
        np.ndarray(shape, dtype, message)[where], message[-3:] = part, share.status
        message = total(message)
        bad, checksums, squares = message[-3:].tolist()
        equal = checksums**2 == group.size * squares  # Their variance is zero.
        return np.ndarray(shape, dtype, message) if equal and not bad else None

    return join


def _layout(lookup: Lookup) -> tuple[list[int], list[int], list[int]]:
    """Return the dims of the table and of the selection with a row's last, and the shape of the rows."""
    carried = lookup.carried
    shape = [lookup.positions, *(lookup.shape[r] for r in carried)]
    return [*lookup.indexed, *map(lookup.kept.index, carried)], [*lookup.varying, *carried], shape


def short_gather(
    lookup: Lookup, table: DTensorSpec, indices: tuple[DTensorSpec, ...], routed: Plan
) -> Plan:
    """Plan a gather with the result of the plan ``routed``."""
    assert isinstance(routed.result, DTensorSpec)
    order, dims, shape = _layout(lookup)
    find, join = _finder(lookup, table, indices), _joiner(table, shape, table.dtype)
    turned, back = [lookup.shape[r] for r in dims], np.argsort(dims).tolist()
    part = routed.result.local_slices

    def kernel(block: Array, *given: Array) -> Array:
        share = find(given)
        if (rows := join(share, share.mine, block.transpose(order)[share.offsets])) is None:
            return routed.run(block, *given)
        return rows.reshape(turned).transpose(back)[part].copy()

    with_steps(kernel, AxisGroup(table.mesh, table.tiling.axes))
    return Plan(kernel, routed.result, check=_checker(lookup, table, indices))


def short_scatter(
    lookup: Lookup,
    table: DTensorSpec,
    values: DTensorSpec,
    indices: tuple[DTensorSpec, ...],
    combine: np.ufunc | None,
    routed: Plan,
) -> Plan:
    """Plan a scatter of values that are replicated, and so need no message, or cut by the table's axes."""
    order, dims, shape = _layout(lookup)
    find, part = _finder(lookup, table, indices), values.local_slices
    join = None if values.is_replicated else _joiner(table, values.shape, values.dtype)

    def kernel(block: Array, given: Array, *blocks: Array) -> None:
        share = find(blocks)
        whole = join(share, part, given) if join else None if share.status[0] else given
        if whole is None:
            routed.run(block, given, *blocks)
        elif len(share.mine):
            whole = whole if whole.shape == lookup.shape else np.broadcast_to(whole, lookup.shape)
            rows = whole.transpose(dims).reshape(shape)[share.mine]
            if combine is None:
                block.transpose(order)[share.offsets] = rows
            else:
                combine.at(block.transpose(order), share.offsets, rows)

    with_steps(kernel, AxisGroup(table.mesh, values.tiling.axes))
    return Plan(kernel, None, check=_checker(lookup, table, indices))
