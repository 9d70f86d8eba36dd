"""Lists that are spread over all ranks of a mesh, such as a matrix's entries, and moving their items.

A list's split gives each rank a range of any length. Indices are this rank's part, as a host array.
Values are 1-D tensors, and move only through operators, which gives them their gradients.
"""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.dispatch import readable
from hpctensor.core.operands import as_tensor, first_tensor
from hpctensor.core.state import need_values
from hpctensor.core.tensor import DTensor, wrap
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor.ops.create.creation import zeros
from hpctensor.ops.elementwise.operators import add
from hpctensor_kernels import Array, cpu

#: How many of an array's indices are compared between ranks.
_SAMPLE = 1 << 16


def index_dtype(*extents: int) -> "np.dtype[Any]":
    """Return the narrower of SciPy's two index types that holds these numbers."""
    return np.dtype(np.int32 if max(extents) < 1 << 31 else np.int64)


def balanced(mesh: ProcessMesh, length: int) -> Split:
    """Return the split of a vector with the default placements."""
    return Split.balanced(mesh, range(mesh.ndim), length)


def following(mesh: ProcessMesh, length: int) -> Split:
    """Return the split in which the ranks' parts, with these lengths, follow each other. Collective."""
    need_values("building a sparse matrix")
    lengths = AxisGroup(mesh).all_gather(np.asarray(length, np.int64), "metadata")
    return Split.from_lengths(range(mesh.ndim), lengths.tolist())


def start_of(mesh: ProcessMesh, split: Split) -> int:
    """Return how many items the ranks before this one have, even if it has none itself."""
    return int(split.lengths[: mesh.rank].sum())


def numbers(mesh: ProcessMesh, split: Split) -> Array:
    """Return the positions of this rank's items."""
    return np.arange(*split.mine(mesh), dtype=index_dtype(split.extent))


def anywhere(mesh: ProcessMesh, condition: Any) -> bool:
    """Tell whether a condition holds on any rank. Collective."""
    return bool(AxisGroup(mesh).union(int(bool(condition)), 1))


def ranges(starts: Array, counts: Array) -> Array:
    """Return the integers of some ranges, one range after the other."""
    stops = counts.cumsum(dtype=np.int64)
    listed = np.repeat(starts - (stops - counts), counts)
    listed += np.arange(len(listed))
    return listed


def listed(mesh: ProcessMesh, split: Split, part: Array) -> DTensor:
    """Return the tensor of each rank's part. On the CPU it shares its memory."""
    splits = split, *map(Split.whole, part.shape[1:])
    return wrap(mesh.backend.bring(part), DTensorSpec.of(mesh, splits, part.dtype))


def as_index(mesh: ProcessMesh, split: Split, part: Array) -> DTensor:
    """Like ``listed``, for indices, whose dtypes may differ between ranks."""
    return listed(mesh, split, part.astype(np.intp, copy=False))


def laid(values: DTensor, split: Split) -> DTensor:
    """Return a tensor with its first dim cut by a split, and the others whole."""
    splits = split, *map(Split.whole, values.shape[1:])
    spec = DTensorSpec.of(values.mesh, splits, values.dtype)
    return values if values.spec is spec else values.reshard(spec)


def split_of(values: Any, mesh: ProcessMesh) -> Split:
    """Return a vector's own split if no two ranks hold the same items, and else the default."""
    if isinstance(values, DTensor) and values.spec.splits[0].axes == tuple(range(mesh.ndim)):
        return values.spec.splits[0]
    return balanced(mesh, len(values))


def part_of(values: Any, mesh: ProcessMesh, split: Split) -> Array:
    """Return this rank's part of a tensor, or of an array that all ranks have, on the host."""
    if not isinstance(values, DTensor):
        return cpu.bring(values[slice(*split.mine(mesh))])
    need_values("building a sparse matrix")
    if values.mesh is not mesh and not values.mesh.is_twin(mesh):
        raise ValueError(f"a tensor on {values.mesh} does not fit a sparse matrix on {mesh}")
    return cpu.bring(readable(laid(values, split), "building a sparse matrix"))


def values_of(values: Any, mesh: ProcessMesh, split: Split) -> DTensor:
    """Return a tensor, or a copy of an array that all ranks have, as a list with a split."""
    if not isinstance(values, DTensor):
        return listed(mesh, split, np.array(part_of(values, mesh, split)))
    if values.mesh is not mesh:
        raise ValueError(f"a tensor on {values.mesh} does not fit a sparse matrix on {mesh}")
    return laid(values, split)


def as_array(value: Any, mesh: ProcessMesh) -> Any:
    """Return a tensor if a value holds any, and else a host array, of which a rank needs only a part."""
    return cpu.bring(value) if first_tensor(value) is None else as_tensor(value, mesh)


def taken(values: DTensor, positions: Array, split: Split) -> DTensor:
    """Return the items at each rank's positions, as a list with the split of those. Collective."""
    return laid(values[as_index(values.mesh, split, positions)], split)


def summed(
    mesh: ProcessMesh, split: Split, dtype: Any, parts: Iterable[tuple[Array, DTensor]]
) -> DTensor:
    """Return the list to which each part's values are added, at its positions. Collective."""
    total = zeros(split.extent, dtype, placements=DTensorSpec.of(mesh, [split], dtype))
    for positions, values in parts:
        index = as_index(mesh, values.spec.splits[0], positions)
        add.at(total, index, values.astype(dtype, copy=False))
    return total


def require_shared(mesh: ProcessMesh, what: str, shape: Any, *indices: Any) -> None:
    """Raise on all ranks if each seems to have given its own host arrays, in place of the whole."""
    need_values("building a sparse matrix")
    arrays = [index for index in indices if isinstance(index, np.ndarray)]
    samples = [a[:: len(a) // _SAMPLE + 1].astype(np.int64).tobytes() for a in arrays]
    text = repr([shape, *map(len, indices)]).encode()
    mine = np.asarray(zlib.crc32(b"".join([text, *samples])))
    if (AxisGroup(mesh).all_gather(mine, "status") != mine).any():
        raise ValueError(
            f"{what} must be the same on every rank, but the ranks differ. Wrap each rank's own "
            "triplets with ht.from_local, or its own rows with sparse.from_local"
        )
