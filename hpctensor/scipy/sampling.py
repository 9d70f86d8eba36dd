"""Evaluating a field on a grid at arbitrary points, where both may be sharded.

The field stays where it is, and gains a halo. A point whose cell is on another rank travels there,
and its value travels back. A ``Sampler`` says how to interpolate, and which cell a point is in.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.halo import Halo
from hpctensor.comm.index_transfer import IndexTransfer
from hpctensor.core.op import LAUNCH, Plan, operator, with_steps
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

    A value depends on at most ``reach`` nodes on either side of the one at or below its point.
    """
    field, points = _layouts(field, points)
    mesh, ndim, backend = field.mesh, points.shape[0], field.mesh.backend
    components = field.shape[ndim:]
    result = DTensorSpec.of(mesh, (*points.splits[1:], *field.splits[ndim:]), dtype)
    cut = [dim for dim, split in enumerate(field.splits) if split.axes]
    owners, askers = AxisGroup(mesh, field.tiling.axes), AxisGroup(mesh, points.tiling.axes)
    halo = Halo.around(field, [reach] * field.ndim, cut if periodic else ())
    count, most = math.prod(points.local_shape[1:]), points.largest_block // ndim

    def owner(sampler: Sampler, chosen: Array) -> Array:
        """Fold points into the grid, in place, and return the member of ``owners`` for each."""
        members = backend.xp.zeros(chosen.shape[1], np.intp)
        for dim in cut:
            split = field.splits[dim]
            chosen[dim] = sampler.folded(dim, chosen[dim])
            bounds = sampler.coordinates(dim, split.table[split.ascending[1:], 0]).astype(float)
            part = np.searchsorted(backend.bring(bounds), chosen[dim], "right")
            members *= len(split.table)
            members += backend.bring(np.array(split.ascending)).take(part)
        return members.astype(np.min_scalar_type(mesh.size))  # NumPy sorts short integers by radix.

    def at_home(sampler: Sampler, some: Array) -> Array:
        """Tell which points surely lie in this rank's cells."""
        home = backend.xp.full(some.shape[1], 0 not in field.local_shape[:ndim])
        for dim in cut if 0 not in field.local_shape[:ndim] else ():
            start, stop = field.box[dim]
            low, high = sampler.coordinates(dim, np.array([start, min(stop, field.shape[dim] - 1)]))
            home &= some[dim] >= low
            home &= some[dim] < high
        return home

    def one_round(sampler: Sampler, window: Array, some: Array, out: Array) -> None:
        def evaluate(chosen: Array) -> Array:
            if not chosen.size:
                return backend.empty((0, *components), dtype)
            return sampler.evaluate(window, halo.box, chosen)

        if owners.size == 1:
            out[...] = evaluate(some)
            return
        home = at_home(sampler, some)
        away = np.flatnonzero(~home)
        leaving = some.take(away, 1)
        transfer = IndexTransfer(owners, owner(sampler, leaving), leaving.T)
        if 8 * len(away) < len(home):  # Picking the others out would cost more than these few do.
            out[...] = evaluate(some)
        else:
            staying = np.flatnonzero(home)
            out[staying] = evaluate(some.take(staying, 1))
        out[away[transfer.order]] = transfer.fetch(evaluate(transfer.asked.T))

    def kernel(sampler: Sampler, block: Array, given: Array) -> Array:
        flat = given.astype(float, copy=False).reshape(ndim, count)
        if checked:
            with askers.agreement():
                sampler.check(flat)
        window = halo(block) if owners.size > 1 else block
        out = backend.empty(result.local_shape, dtype)
        rows = out.reshape(count, *components)
        for start in range(0, most if result.size else 0, ROUND_POINTS):
            turn = slice(start, start + ROUND_POINTS)
            one_round(sampler, window, flat[:, turn], rows[turn])
        return out

    with_steps(kernel, *[askers] * checked, *([halo, owners] if owners.size > 1 else [LAUNCH]))
    return Plan(kernel, result, (field, points), scalar=False, trusted=True)


def _product(factors: Sequence[Any]) -> Any:
    return reduce(lambda a, b: a * b, factors, 1.0)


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
        exists = reduce(lambda a, b: a & b, (node.exists for node in corner), depends)[spread]
        if needs[0]:
            np.add.at(to_field, index, where(exists, g * _product(weights)[spread], 0))
        if needs[1]:
            gain = (g.conj() * where(exists, field[index], corner[0].fill)).real.sum(components)
            for dim, node in enumerate(corner):
                to_points[dim] += gain * _product([*weights[:dim], node.slope, *weights[dim + 1 :]])
    return [to_field if needs[0] else None, where(depends, stack(to_points), 0) if needs[1] else None]


SAMPLE.differentiate_jointly(_gradients, "field", "points")
