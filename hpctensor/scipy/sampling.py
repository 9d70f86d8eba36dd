"""Evaluating a field on a grid at arbitrary points, where both may be sharded.

The field stays where it is. A point whose cell is on another rank travels there, and its value
travels back. Only points near a block's edge read a halo, so the block is never copied. A
``Sampler`` says how to interpolate, and which cell a point is in.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from itertools import product
from operator import and_, mul
from typing import Any, NamedTuple

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.halo import Halo
from hpctensor.comm.index_transfer import IndexTransfer
from hpctensor.core.op import Plan, operator, with_steps
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Box, Split
from hpctensor.ops.create.creation import zeros
from hpctensor.ops.elementwise.operators import where
from hpctensor.ops.shape.joining import stack
from hpctensor.sharding.planner import choose
from hpctensor.sharding.rule import Rule
from hpctensor_kernels import Array

#: Up to this many replicated points give a replicated result. More are shared out among the ranks.
_FEW_POINTS = 4096
#: A rank sends at most this many points at once, which bounds the memory of a crowded cell's owner.
ROUND_POINTS = 1 << 18


class Node(NamedTuple):
    """For each point, one of the grid's nodes along a dim that its value depends on."""

    position: Any
    weight: Any
    #: The derivative of the weight with respect to the point's coordinate.
    slope: Any
    #: False where the node lies outside the grid, and has ``fill`` for a value.
    exists: Any = True
    fill: complex = 0


class Sampler(ABC):
    """A method of interpolation. Its ``points`` have a row for each dim of the grid."""

    @abstractmethod
    def evaluate(self, window: Array, box: Box, points: Array) -> Array:
        """Interpolate in the part of the field at ``box``. Points in other cells get any value."""

    def check(self, points: Array) -> None:  # noqa: B027
        """Raise if any of a rank's points is not allowed."""

    def coordinates(self, dim: int, nodes: Any) -> Any:
        """Return the ascending coordinates of some nodes along a dim."""
        return nodes

    def folded(self, dim: int, x: Array) -> Array:
        """Replace coordinates that have images in the grid, as periodic ones do, by those images."""
        return x

    @abstractmethod
    def stencil(self, points: DTensor) -> tuple[list[list[Node]], Any]:
        """For gradients: return each dim's nodes, and which points depend on the field at all."""


def _layouts(field: DTensorSpec, points: DTensorSpec) -> tuple[DTensorSpec, DTensorSpec]:
    """Return specs in which a rank has all components of a node's value, and of a point."""

    def keeping_whole(spec: DTensorSpec, dims: range) -> DTensorSpec:
        labels = tuple(range(spec.ndim))
        return choose(Rule((labels,), labels, frozenset(dims)), [spec], spec.dtype).operands[0]

    ndim, shape = points.shape[0], points.shape[1:]
    field, points = keeping_whole(field, range(ndim, field.ndim)), keeping_whole(points, range(1))
    if points.tiling.axes or not field.tiling.axes or math.prod(shape) <= _FEW_POINTS:
        return field, points
    if shape == field.shape[:ndim]:  # As in advection, where most points stay near their own node.
        return field, points.replace(splits=(points.splits[0], *field.splits[:ndim]))
    longest = 1 + shape.index(max(shape))
    cut = Split.balanced(field.mesh, field.tiling.axes, max(shape))
    return field, points.replace(splits=points.tiling.replace(longest, cut).splits)


class _Exchange:
    """Gets the values of a rank's points, wherever their cells are. Planning is local."""

    def __init__(self, field: DTensorSpec, ndim: int, reach: int, periodic: bool) -> None:
        self.field, self.ndim, self.reach, self.backend = field, ndim, reach, field.mesh.backend
        self.owners = AxisGroup(field.mesh, field.tiling.axes)
        wrapped = range(ndim) if periodic else ()
        self.halo = Halo.around(field, [reach] * field.ndim, wrapped, shell=2 * reach)

    def fill(self, out: Array, sampler: Sampler, block: Array, edges: Array, points: Array) -> None:
        """Interpolate into ``out``, given the block and what ``halo`` made of it. Collective."""
        if self.owners.size == 1:
            if points.size:
                out[...] = sampler.evaluate(block, self.field.box, points)
            return
        others = self._fill_inner(out, sampler, block, points)
        leaving = points[:, others]
        transfer = IndexTransfer(self.owners, self._owner(sampler, leaving), leaving.T)
        asked = transfer.asked.T
        answers = self.backend.empty((asked.shape[1], *out.shape[1:]), out.dtype)
        if len(near_edge := self._fill_inner(answers, sampler, block, asked)):
            answers[near_edge] = sampler.evaluate(edges, self.halo.box, asked[:, near_edge])
        out[others[transfer.order]] = transfer.fetch(answers)

    def _fill_inner(self, out: Array, sampler: Sampler, block: Array, points: Array) -> Array:
        """Interpolate at the points that read only this rank's block, and return which are left."""
        inner = self.backend.xp.full(points.shape[1], block.size > 0)
        for dim, (start, stop) in enumerate(self.field.box[: self.ndim]):
            if stop - start == self.field.shape[dim]:
                continue
            if stop - start < 2 * self.reach:
                inner[...] = False
                break
            ends = np.array([start + self.reach - 1, stop - self.reach])
            low, high = sampler.coordinates(dim, ends).tolist()
            inner &= points[dim] >= low
            inner &= points[dim] < high
        others = np.flatnonzero(~inner)
        if 8 * len(others) < len(
            inner
        ):  # Picking the inner ones would cost more than these few do.
            out[...] = sampler.evaluate(block, self.field.box, points)
        elif len(chosen := np.flatnonzero(inner)):
            out[chosen] = sampler.evaluate(block, self.field.box, points.take(chosen, 1))
        return others

    def _owner(self, sampler: Sampler, points: Array) -> Array:
        """Fold points into the grid, in place, and return the member of ``owners`` for each."""
        bring, members = self.backend.bring, self.backend.xp.zeros(points.shape[1], np.intp)
        for dim, split in enumerate(self.field.splits):
            if split.axes and points.size:
                points[dim] = sampler.folded(dim, points[dim])
                bounds = sampler.coordinates(dim, split.table[split.ascending[1:], 0]).astype(float)
                part = np.searchsorted(bring(bounds), points[dim], "right")
                members *= len(split.table)
                members += bring(np.array(split.ascending)).take(part)
        # NumPy sorts short integers by radix.
        return members.astype(np.min_scalar_type(self.owners.size))


@operator("interpolate")
def SAMPLE(
    sampler: type,
    field: DTensorSpec,
    points: DTensorSpec,
    *,
    dtype: "np.dtype[Any]",
    reach: int,
    periodic: bool,
    checked: bool,
) -> Plan:
    """Interpolate over a field's leading dims, at points whose coordinates lie along dim 0.

    A value depends on at most ``reach`` nodes on either side of its point. With ``checked``, the
    ranks first agree on the sampler's ``check``.
    """
    field, points = _layouts(field, points)
    mesh, ndim = field.mesh, points.shape[0]
    result = DTensorSpec.of(mesh, (*points.splits[1:], *field.splits[ndim:]), dtype)
    exchange, askers = _Exchange(field, ndim, reach, periodic), AxisGroup(mesh, points.tiling.axes)
    sharded = exchange.owners.size > 1
    count, most = math.prod(points.local_shape[1:]), points.largest_block // ndim

    def kernel(sampler: Sampler, block: Array, given: Array) -> Array:
        flat = given.astype(float, copy=False).reshape(ndim, count)
        if checked:
            with askers.agreement():
                sampler.check(flat)
        edges = exchange.halo(block) if sharded else None
        out = mesh.backend.empty(result.local_shape, dtype)
        rows = out.reshape(count, *field.shape[ndim:])
        for start in range(0, most if result.size else 0, ROUND_POINTS):
            turn = slice(start, start + ROUND_POINTS)
            exchange.fill(rows[turn], sampler, block, edges, flat[:, turn])
        return out

    with_steps(kernel, *[askers] * checked, *[exchange.halo] * sharded, exchange.owners)
    return Plan(kernel, result, (field, points), scalar=False, trusted=True)


def _gradients(
    g: DTensor, sampler: Sampler, field: DTensor, points: DTensor, needs: Sequence[bool]
) -> list[Any]:
    """Return the gradients of the field and the points, as sums over the corners of each cell."""
    nodes, depends = sampler.stencil(points.astype(float, copy=False))
    components = tuple(range(points.ndim - 1, g.ndim))
    spread = (..., *[None] * len(components))
    to_field = zeros(field.shape, g.dtype, placements=field.spec.replace(dtype=g.dtype, partial=()))
    to_points: list[Any] = [0.0] * len(nodes)
    for corner in product(*nodes):
        index, weights = tuple(node.position for node in corner), [node.weight for node in corner]
        exists = reduce(and_, (node.exists for node in corner), depends)[spread]
        if needs[0]:
            np.add.at(to_field, index, where(exists, g * reduce(mul, weights)[spread], 0))
        if needs[1]:
            gain = (g.conj() * where(exists, field[index], corner[0].fill)).real.sum(components)
            for dim, node in enumerate(corner):
                to_points[dim] += gain * math.prod(
                    [*weights[:dim], node.slope, *weights[dim + 1 :]]
                )
    return [
        to_field if needs[0] else None,
        where(depends, stack(to_points), 0) if needs[1] else None,
    ]


SAMPLE.differentiate_jointly(_gradients, "field", "points")
