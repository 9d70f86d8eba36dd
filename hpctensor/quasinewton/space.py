"""Several tensors as one real vector, of which each rank holds its own blocks end to end.

Packing moves nothing between ranks. Elementwise work on vectors is plain array arithmetic, and
only ``Space.reduce`` communicates.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpctensor.autograd.transforms import no_grad
from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.sections import enclosing
from hpctensor.core.dispatch import readable, writable
from hpctensor.core.distribute import shard_tensor
from hpctensor.core.tensor import DTensor, wrap
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor_kernels import Array

#: This rank's part of a vector: a flat, real array on the mesh's device.
Vector = Array
#: A small array on the host.
Small = np.ndarray[Any, Any]


class Segment(NamedTuple):
    """The part of a vector that holds the tensors which are sharded over the same mesh axes.

    The ranks that hold replicas of a segment have equal arrays for it, so BLAS rounds alike on them.
    """

    span: slice
    #: Whether this rank adds it to sums. Of the ranks that hold replicas, only the first does.
    counted: bool


class Space:
    """The vectors that are made of tensors with some specs. Making one is local.

    A complex tensor counts as its real parts followed by its imaginary parts. ``name`` is for errors.
    """

    def __init__(self, name: str, specs: Sequence[DTensorSpec]) -> None:
        self.name, self.specs = name, tuple(specs)
        mesh = enclosing(specs[0].mesh)
        if other := next((s.mesh for s in specs if enclosing(s.mesh) is not mesh), None):
            raise ValueError(f"{name} needs its unknowns on one mesh, not on {mesh} and {other}")
        mesh.require_member(name)
        staged = any(spec.mesh is not mesh for spec in specs)
        axes = sorted(range(mesh.ndim) if staged else {a for s in specs for a in s.tiling.axes})
        self.mesh, self.backend, self._group = mesh, mesh.backend, AxisGroup(mesh, axes)
        self.dtype = np.finfo(np.result_type(np.float32, *(spec.dtype for spec in specs))).dtype

        alike: dict[Any, list[int]] = {}
        for at, spec in enumerate(specs):
            alike.setdefault((spec.mesh, frozenset(spec.tiling.axes)), []).append(at)
        #: The segments of which this rank holds anything, and the length of its part of a vector.
        self.segments: list[Segment] = []
        self.length = 0
        self._starts = [0] * len(specs)
        for (home, sharded), members in alike.items():
            start = self.length
            for at in members:
                self._starts[at] = self.length
                self.length += math.prod(specs[at].local_shape) * (
                    1 + (specs[at].dtype.kind == "c")
                )
            if self.length > start:
                first = not home.part([axis for axis in axes if axis not in sharded])
                self.segments.append(Segment(slice(start, self.length), first))

    def __deepcopy__(self, memo: object) -> "Space":
        return self

    def zeros(self) -> Vector:
        """Return a new vector of zeros."""
        self.backend.activate()
        return self.backend.xp.zeros(self.length, self.dtype)

    def pack(self, values: Sequence[Any]) -> Vector:
        """Copy tensors or arrays into a new vector, with zeros for None. Other layouts are moved."""
        pairs = zip(values, self.specs, strict=True)
        return self._packed([None if x is None else self._block(x, spec) for x, spec in pairs])

    def unpack(self, vector: Vector) -> list[DTensor]:
        """Copy a vector into new tensors."""
        blocks = [self.backend.empty(spec.local_shape, spec.dtype) for spec in self.specs]
        for part, piece in self._pairs(blocks, vector):
            part[...] = piece
        return [wrap(block, spec) for block, spec in zip(blocks, self.specs, strict=True)]

    def write(self, tensors: Sequence[DTensor], vector: Vector, *, add: bool = False) -> None:
        """Store a vector in tensors that have this space's specs, or add it to them."""
        for part, piece in self._pairs([writable(x, self.name) for x in tensors], vector):
            if add:
                part += piece
            else:
                part[...] = piece
        for x in tensors:
            x._buffer.written()

    def stack(self, vectors: Iterable[Vector], count: int) -> list[DTensor]:
        """Copy vectors into new tensors, along a first dim. Those have this space's precision."""
        specs = [self._stacked(spec, count) for spec in self.specs]
        stacks = [self.backend.empty(spec.local_shape, spec.dtype) for spec in specs]
        for row, vector in enumerate(vectors):
            for part, piece in self._pairs(
                [b[row, ...] if b.size else None for b in stacks], vector
            ):
                part[...] = piece
        return [wrap(block, spec) for block, spec in zip(stacks, specs, strict=True)]

    def unstack(self, values: Sequence[Any], count: int) -> Iterator[Vector]:
        """Undo ``stack``, for tensors in any layout or arrays."""
        pairs = zip(values, self.specs, strict=True)
        stacks = [self._block(x, self._stacked(spec, count)) for x, spec in pairs]
        for row in range(count):
            yield self._packed([block[row, ...] if block.size else None for block in stacks])

    def _stacked(self, spec: DTensorSpec, count: int) -> DTensorSpec:
        dtype = np.result_type(spec.dtype, self.dtype)
        return spec.replace(splits=[Split.whole(count), *spec.splits], dtype=dtype)

    def _block(self, value: Any, spec: DTensorSpec) -> Array:
        with no_grad():
            if not isinstance(value, DTensor) or value.spec.tiling != spec.tiling:
                value = shard_tensor(value, spec.mesh, spec)
            if value.mesh is not spec.mesh:
                value = value.reshard(spec)
            if spec.dtype.kind == "c":
                value = value.astype(spec.dtype, copy=False)
        return readable(value, self.name)

    def _packed(self, blocks: Sequence[Array | None]) -> Vector:
        vector = self.zeros()
        for part, piece in self._pairs(blocks, vector):
            piece[...] = part
        return vector

    def _pairs(self, blocks: Sequence[Array | None], vector: Vector) -> Iterator[tuple[Any, Any]]:
        """Yield each real part of each block, with the view of a vector that corresponds to it."""
        for block, start in zip(blocks, self._starts, strict=True):
            if block is not None and block.size:
                for part in (block.real, block.imag) if block.dtype.kind == "c" else (block,):
                    yield part, vector[start : start + part.size].reshape(part.shape)
                    start += part.size

    def dot(self, a: Vector, b: Vector) -> float:
        """Return this rank's addend of an inner product."""
        return sum(float(a[span].dot(b[span])) for span, counted in self.segments if counted)

    def sum(self, a: Vector) -> float:
        """Return this rank's addend of the sum of the elements."""
        return sum(float(a[span].sum()) for span, counted in self.segments if counted)

    def largest(self, a: Vector, initial: float = 0.0) -> float:
        """Return the largest of this rank's elements, or ``initial`` if it has none."""
        return float(a.max()) if a.size else initial

    def reduce(self, sums: Any = (), maxima: Any = ()) -> Small:
        """Return the totals of the ranks' addends, and then their maxima, by one all-reduce."""
        mine = np.concatenate([np.ravel(sums), maxima], dtype=float)
        if not len(maxima):
            return np.asarray(self._group.all_reduce(mine))
        # MPI has no operation that adds some numbers and compares others.
        ranks, count = self._group.all_gather(mine, "all_reduce"), len(mine) - len(maxima)
        with np.errstate(invalid="ignore"):
            return np.concatenate([ranks[:, :count].sum(0), ranks[:, count:].max(0)])
